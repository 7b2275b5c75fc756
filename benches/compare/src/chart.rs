//! The chart: a panel of bars for each workload, each panel on its own linear scale from zero.

use walq_benches::{
    measurement::count,
    workload::{Callers, Workload},
};

use crate::{report::Results, systems::Name};

/// Each peer is drawn once, direct or grouped, whichever was faster.
const BARS: [(&str, &[Name], &str); 6] = [
    ("walq", &[Name::Walq], "#0b62d6"),
    ("walq, new store", &[Name::WalqNew], "#7fb0ee"),
    ("SQLite", &[Name::Sqlite, Name::SqliteGrouped], "#8c959f"),
    ("sled", &[Name::Sled, Name::SledGrouped], "#8c959f"),
    ("fjall", &[Name::Fjall, Name::FjallGrouped], "#8c959f"),
    ("queue-file", &[Name::QueueFile, Name::QueueFileGrouped], "#c4cad1"),
];

const TOP: usize = 62;
const PANEL_WIDTH: usize = 420;
const PANEL_HEIGHT: usize = 152;
const BAR_START: f64 = 104.0;
const LONGEST_BAR: f64 = 240.0;

pub fn svg(all: &[Results]) -> String {
    let (width, height) = (2 * PANEL_WIDTH + 20, TOP + all.len().div_ceil(2) * PANEL_HEIGHT);
    let panels: String = all.iter().enumerate().map(panel).collect();
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12" fill="#1f2328">
<rect width="100%" height="100%" fill="#fff"/>
<text x="20" y="26" font-size="16" font-weight="bold">Messages enqueued, leased and acked a second</text>
<text x="20" y="44" fill="#59636e">Equal durability. Each peer at its best, with or without a grouping writer thread. queue-file has no leases.</text>
{panels}</svg>
"##
    )
}

fn panel((place, results): (usize, &Results)) -> String {
    let bars = BARS.iter().filter_map(|&(label, systems, colour)| {
        results.best(systems).map(|(_, rate)| (label, rate, colour))
    });
    let fastest = bars.clone().map(|(_, rate, _)| rate).fold(0.0, f64::max);
    let bars = bars.enumerate().map(|(row, (label, rate, colour))| {
        let (y, length) = (22 + row * 19, rate / fastest * LONGEST_BAR);
        let (baseline, end, rate) = (y + 11, BAR_START + length + 6.0, count(rate));
        format!(
            r#"<text y="{baseline}">{label}</text><rect x="{BAR_START}" y="{y}" width="{length:.1}" height="14" fill="{colour}"/><text x="{end:.1}" y="{baseline}">{rate}</text>
"#
        )
    });
    let (x, y) = (20 + place % 2 * PANEL_WIDTH, TOP + place / 2 * PANEL_HEIGHT);
    let (title, bars) = (title(&results.workload), bars.collect::<String>());
    format!(
        r#"<g transform="translate({x} {y})"><text y="12" font-weight="bold">{title}</text>
{bars}</g>
"#
    )
}

fn title(workload: &Workload) -> String {
    let callers = match workload.callers {
        Callers::Threads { count, batch } => format!("{count} thread, {batch} a call"),
        Callers::Pairs(count) => format!("{count} + {count} threads"),
        Callers::Tasks(count) => format!("{count} async tasks"),
    };
    format!("{}: {callers}, {} B", workload.name, workload.body_bytes)
}

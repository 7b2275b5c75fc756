//! `stats`.

use std::{thread, time::Duration};

use anstyle::Style;
use anyhow::Result;
use bytesize::ByteSize;
use serde::Serialize;
use walq_admin::{QueueStats, Request, Stats};

use crate::{
    context::{Context, Usage},
    output::{Out, RED, age, escape, or_dash},
    parse,
    table::Table,
};

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  walq stats --watch
  walq stats jobs --json | jq .dead")]
pub struct Args {
    /// Only this queue
    queue: Option<String>,
    /// Print again and again, until interrupted
    #[arg(short, long)]
    watch: bool,
    /// The time between two looks of --watch
    #[arg(long, value_name = "TIME", value_parser = parse::positive_duration)]
    #[arg(default_value = "1s", requires = "watch")]
    interval: Duration,
    /// Print Prometheus's text format
    #[arg(long, conflicts_with = "watch")]
    prometheus: bool,
}

#[derive(Serialize)]
struct Line<'a> {
    #[serde(flatten)]
    queue: &'a QueueStats,
    /// Of the whole store, as is the next.
    disk_bytes: u64,
    max_disk_bytes: Option<u64>,
}

pub fn run(args: Args, context: &mut Context) -> Result<()> {
    if args.prometheus && context.json {
        return Err(Usage("--prometheus and --json exclude each other").into());
    }
    loop {
        let stats: Stats = context.call(Request::Stats(args.queue.clone()))?;
        // A watcher must not lock out the application that it waits to see come back.
        context.client.let_go()?;
        let out = &mut context.out;
        if args.prometheus {
            for line in stats.prometheus().split_terminator('\n') {
                // A scraper must get each name as it is.
                out.line(if out.terminal { escape(line) } else { line.into() })?;
            }
        } else if context.json {
            let (disk_bytes, max_disk_bytes) = (stats.store.disk_bytes, stats.store.max_disk_bytes);
            for queue in &stats.queues {
                out.json(&Line { queue, disk_bytes, max_disk_bytes })?;
            }
        } else {
            if args.watch {
                out.line(if out.terminal { CLEAR_SCREEN } else { "" })?;
            }
            print(&stats, out)?;
        }
        if !args.watch {
            return Ok(());
        }
        out.flush()?;
        thread::sleep(args.interval);
    }
}

fn print(Stats { store, queues }: &Stats, out: &mut Out) -> Result<()> {
    let mut table = Table::new(&[
        "QUEUE", ">READY", ">DELAYED", ">HELD", ">LEASED", ">DEAD", ">DROPPED", ">OLDEST", ">SIZE",
        "",
    ]);
    for q in queues {
        let counts = [q.ready, q.delayed, q.held, q.leased, q.dead, q.dead_dropped];
        let cells = [q.queue.clone()].into_iter().chain(counts.map(|n| n.to_string())).chain([
            or_dash(q.oldest_ready_age_ms.map(age)),
            ByteSize(q.bytes).to_string(),
            if q.paused { "paused" } else { "" }.to_owned(),
        ]);
        table.styled_row(out, if q.dead > 0 { RED } else { Style::new() }, cells)?;
    }
    table.finish(out)?;
    let budget = store.max_disk_bytes.map(|bytes| format!(" of a budget of {}", ByteSize(bytes)));
    let (used, live) = (ByteSize(store.disk_bytes), ByteSize(store.live_bytes));
    out.line(format_args!("disk: {used}{}, {live} live", budget.unwrap_or_default()))?;
    let red = out.style(RED);
    if store.full {
        out.line(format_args!("{red}The store is full, and refuses new messages.{red:#}"))?;
    }
    if store.failed {
        out.line(format_args!("{red}A write or sync failed; the store must be reopened.{red:#}"))?;
    }
    Ok(())
}

//! Standard output and standard error. Users' text never reaches a terminal as control codes.

use std::{
    borrow::Cow,
    fmt::{self, Display},
    io::{self, BufWriter, IsTerminal, Stdout, Write},
    time::Duration,
};

use anstyle::{AnsiColor, Style};
use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

pub const BOLD: Style = Style::new().bold();
pub const RED: Style = AnsiColor::Red.on_default();

/// Nobody reads standard output any more, which is no failure.
#[derive(Debug)]
pub struct PipeClosed;

impl Display for PipeClosed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("standard output is closed")
    }
}

impl std::error::Error for PipeClosed {}

pub struct Out {
    writer: BufWriter<Stdout>,
    pub terminal: bool,
    colour: bool,
}

impl Out {
    pub fn new() -> Self {
        let stdout = io::stdout();
        let colour = anstream::AutoStream::choice(&stdout) != anstream::ColorChoice::Never;
        let terminal = stdout.is_terminal();
        Self { writer: BufWriter::with_capacity(64 << 10, stdout), terminal, colour }
    }

    /// Writes `text` as it is: whatever in it came from a user must have been escaped.
    pub fn line(&mut self, text: impl Display) -> Result<()> {
        writeln!(self.writer, "{text}").map_err(failure)
    }

    pub fn json(&mut self, value: &impl Serialize) -> Result<()> {
        if self.terminal {
            // JSON must escape only the ASCII controls, and a terminal obeys others too.
            let text = serde_json::to_string(value)?;
            return self.line(replace_controls(&text, |c| format!("\\u{:04x}", u32::from(c))));
        }
        serde_json::to_writer(&mut self.writer, value).map_err(|error| failure(error.into()))?;
        self.writer.write_all(b"\n").map_err(failure)
    }

    pub fn flush(&mut self) -> Result<()> {
        self.writer.flush().map_err(failure)
    }

    /// `style` if the output takes colour, else the plain style.
    pub fn style(&self, style: Style) -> Style {
        if self.colour { style } else { Style::new() }
    }
}

fn failure(error: io::Error) -> anyhow::Error {
    match error.kind() {
        io::ErrorKind::BrokenPipe => PipeClosed.into(),
        _ => anyhow::Error::new(error).context("cannot write to standard output"),
    }
}

/// For a command whose work, or whose exit status, matters even if nobody reads its output.
pub fn even_if_unread(printed: Result<()>) -> Result<()> {
    printed.or_else(|error| if error.is::<PipeClosed>() { Ok(()) } else { Err(error) })
}

/// Tells the user something on standard error.
pub fn note(text: impl Display) {
    let line = format!("walq: {}\n", escape(&text.to_string()));
    let _ = io::stderr().write_all(line.as_bytes());
}

/// Spells out the characters that would move the cursor or reorder the line.
pub fn escape(text: &str) -> Cow<'_, str> {
    replace_controls(text, |c| c.escape_default().to_string())
}

fn replace_controls(text: &str, spell: impl Fn(char) -> String) -> Cow<'_, str> {
    let is_control =
        |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    if !text.contains(is_control) {
        return text.into();
    }
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if is_control(c) { safe += &spell(c) } else { safe.push(c) }
    }
    safe.into()
}

/// The first `max_chars` of `text`.
pub fn shorten(text: &str, max_chars: usize) -> String {
    match text.char_indices().nth(max_chars) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

/// A duration, exactly, as a flag would take it.
pub fn span(millis: u64) -> String {
    humantime::format_duration(Duration::from_millis(millis)).to_string().replace(' ', "")
}

/// A duration in its two largest units, seconds at the least.
pub fn age(millis: u64) -> String {
    let text = humantime::format_duration(Duration::from_secs(millis / 1000)).to_string();
    text.split(' ').take(2).collect()
}

/// A number of things, such as `1 file` or `2 files`.
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// What stands in a cell for a value that is not there.
pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or_else(|| "-".to_owned(), |value| value.to_string())
}

/// Counts messages on standard error, if that is a terminal.
pub fn progress(verb: &'static str, total: Option<u64>) -> ProgressBar {
    let (bar, template) = match total {
        Some(total) => (ProgressBar::new(total), "{msg} {wide_bar} {human_pos}/{human_len} {eta}"),
        None => (ProgressBar::no_length(), "{msg} {human_pos}"),
    };
    let style = ProgressStyle::with_template(template);
    bar.with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
        .with_message(verb)
        .with_finish(ProgressFinish::AndClear)
}

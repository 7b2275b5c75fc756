//! `log` and `history`.

use std::{
    fs,
    path::Path,
    thread,
    time::{Duration, SystemTime},
};

use anstyle::Style;
use anyhow::Result;
use serde_json::json;
use walq::Transitions;
use walq_admin::{Event, LogPage, Request, Story};

use crate::{
    context::Context,
    output::{Out, RED, note, or_dash, shorten},
    parse,
    table::Table,
};

/// How long `--follow` waits before it looks again.
const POLL: Duration = Duration::from_millis(250);
/// How much earlier than a write its file's time can be.
const FILE_TIME_SLACK: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  walq log --id 42
  walq log --follow --new --json | jq 'select(.kind == \"died\")'")]
pub struct Args {
    /// Only this queue's
    #[arg(long)]
    queue: Option<String>,
    /// Only this message's
    #[arg(long)]
    id: Option<u64>,
    /// Keep printing transitions as they become durable
    #[arg(short, long)]
    follow: bool,
    /// Leave out what happened before this command began
    #[arg(long, requires = "follow")]
    new: bool,
}

/// Reads the log from its holder, or from its files while there is none. It never opens the store.
pub fn run(args: Args, context: &mut Context) -> Result<()> {
    let wait = if args.follow { POLL } else { Duration::ZERO };
    let mut reader = Reader { args, printer: Printer::new(context.json), next: None };
    let mut end = None;
    loop {
        let looked = SystemTime::now();
        let request =
            Request::Log(reader.next, if reader.next.is_some() { wait } else { Duration::ZERO });
        match context.client.ask_or(request, |options, path| options.transitions(path))? {
            Ok::<LogPage, _>(page) => {
                let done = page.events.is_empty() || page.next >= *end.get_or_insert(page.end);
                reader.take_page(page, &mut context.out)?;
                if done && !reader.args.follow {
                    return Ok(());
                }
            }
            Err(log) => {
                reader.take_files(log, &mut context.out)?;
                if !reader.args.follow {
                    return Ok(());
                }
                thread::sleep(POLL);
                while !written_since(context.path(), looked - FILE_TIME_SLACK) {
                    thread::sleep(POLL);
                }
            }
        }
    }
}

struct Reader {
    args: Args,
    printer: Printer,
    next: Option<u64>,
}

impl Reader {
    fn skips(&self) -> bool {
        self.args.new && self.next.is_none()
    }

    fn take_page(&mut self, page: LogPage, out: &mut Out) -> Result<()> {
        if self.skips() {
            self.next = Some(page.end);
            return Ok(());
        }
        if page.reclaimed {
            note_gap();
        }
        self.next = Some(page.next);
        page.events.into_iter().try_for_each(|event| self.print(event, out))?;
        self.printer.flush(out)
    }

    fn take_files(&mut self, mut log: Transitions, out: &mut Out) -> Result<()> {
        match self.next.map_or(Ok(()), |next| log.seek(next.into())) {
            Err(walq::Error::Reclaimed { .. }) => note_gap(),
            result => result?,
        }
        let read = log.by_ref().try_for_each(|transition| match transition? {
            _ if self.skips() => Ok(()),
            transition => self.print(transition.into(), out),
        });
        self.next = Some(log.resume_at().get());
        drop(log);
        // What came before a damaged place is worth seeing.
        read.and(self.printer.flush(out))
    }

    fn print(&mut self, event: Event, out: &mut Out) -> Result<()> {
        let Args { queue, id, .. } = &self.args;
        let wanted = queue.as_ref().is_none_or(|queue| *queue == event.queue)
            && (id.is_none() || *id == event.id);
        if wanted { self.printer.print(event, out) } else { Ok(()) }
    }
}

fn note_gap() {
    note("some transitions were reclaimed before they could be printed");
}

/// In doubt it says yes, so that the next look reports what is wrong.
fn written_since(store: &Path, time: SystemTime) -> bool {
    fs::read_dir(store).map_or(true, |mut files| {
        files.any(|file| file.and_then(|f| f.metadata()?.modified()).map_or(true, |at| at >= time))
    })
}

#[derive(clap::Args)]
#[command(after_help = "\
The history is opt-in: whichever process holds the store must be built with the feature `history`.

Examples:
  walq history --keep 7d
  walq history order-42")]
#[group(required = true, multiple = false)]
pub struct History {
    /// A message's key, or its id; a number is looked up as both
    #[arg(value_name = "KEY_OR_ID")]
    name: Option<String>,
    /// Only a key
    #[arg(long)]
    key: Option<String>,
    /// Only an id
    #[arg(long)]
    id: Option<u64>,
    /// Start the history, remembering each message this long after it has gone
    #[arg(long, value_name = "TIME", value_parser = parse::positive_duration)]
    keep: Option<Duration>,
}

pub fn history(args: History, context: &mut Context) -> Result<()> {
    if let Some(retention) = args.keep {
        return context.call(Request::KeepHistory(retention));
    }
    let id = args.id.or(args.name.as_ref().and_then(|name| name.parse().ok()));
    let Story { events, gaps } = context.call(Request::History(id, args.key.or(args.name)))?;
    if events.is_empty() {
        note("the history knows no such message");
    }
    let (mut printer, out) = (Printer::new(context.json), &mut context.out);
    events.into_iter().try_for_each(|event| printer.print(event, out))?;
    printer.flush(out)?;
    for gap in gaps {
        if context.json {
            out.json(&json!({ "kind": "gap", "from": gap.from, "to": gap.to }))?;
        } else if let Some(from) = gap.from {
            note(format!("the history has a gap from {from} to {}", gap.to));
        } else {
            note(format!("the history begins at {}", gap.to));
        }
    }
    Ok(())
}

struct Printer {
    json: bool,
    table: Table,
}

impl Printer {
    fn new(json: bool) -> Self {
        Self { json, table: Table::new(&["TIME", "QUEUE", ">ID", "EVENT", "DETAIL"]) }
    }

    fn print(&mut self, event: Event, out: &mut Out) -> Result<()> {
        if self.json {
            return out.json(&event);
        }
        let details = [
            event.key.map(|key| format!("key {key}")),
            event.reason.map(|reason| reason.to_string()),
            event.due_at.filter(|&due| due > event.at).map(|due| format!("due {due}")),
            event.error.map(|error| shorten(&error, 200)),
        ];
        let details = details.into_iter().flatten().collect::<Vec<_>>().join(", ");
        let style = if event.reason.is_some() { RED } else { Style::new() };
        let cells = [event.at.to_string(), event.queue, or_dash(event.id), event.kind, details];
        self.table.styled_row(out, style, cells)
    }

    fn flush(&mut self, out: &mut Out) -> Result<()> {
        self.table.finish(out)?;
        out.flush()
    }
}

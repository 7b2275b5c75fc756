//! `export` and `import`.

use std::{
    fs::File,
    io::{Read, Seek, Write},
    path::PathBuf,
    sync::mpsc,
    thread,
};

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use indicatif::ProgressBar;
use serde::{Deserialize, de::IgnoredAny};
use walq_admin::{Record, Request};

use crate::{
    context::Context,
    input::{self, Convert, Lines},
    output::progress,
    signals::Stop,
};

const SPOOL: &str = "cannot keep the checked input in the temporary directory ($TMPDIR)";

/// The longest JSON of a message: a byte can take six to spell, and more comes with the body.
pub fn max_json_bytes(context: &Context) -> u64 {
    context.max_body_bytes.saturating_add(1 << 20).saturating_mul(6)
}

#[derive(clap::Args)]
#[command(after_help = "\
Messages come in the order of their ids. Settings and exchanges are not exported; `walq backup`
copies everything, as of one moment.

Example:
  walq export jobs | zstd > jobs.jsonl.zst")]
pub struct Export {
    /// Only these queues
    #[arg(value_name = "QUEUE")]
    queues: Vec<String>,
}

impl Export {
    pub fn run(self, Context { client, out, .. }: &mut Context) -> Result<()> {
        let bar = if out.terminal { ProgressBar::hidden() } else { progress("exported", None) };
        let (pages, read) = mpsc::sync_channel::<Vec<Record>>(2);
        thread::scope(|scope| {
            let writer = thread::Builder::new().spawn_scoped(scope, || {
                read.into_iter().try_for_each(|page| {
                    bar.inc(page.len() as u64);
                    page.iter().try_for_each(|record| out.json(record))
                })
            })?;
            let request = Request::Export(self.queues, 0);
            let sent = client.stream(request, move |page| anyhow::Ok(pages.send(page)?));
            // If the writer failed, that is why the stream stopped.
            writer.join().map_err(|_| anyhow!("the writer panicked"))?.and(sent)
        })
    }
}

#[derive(clap::Args)]
#[command(after_help = "\
The whole input is checked first; one bad line, and nothing is imported. A line needs only `queue`
and `body`. Missing queues are created. An id is kept if it is above all that the store has used.

Example:
  zstdcat jobs.jsonl.zst | walq import -s new-store")]
pub struct Import {
    /// The JSON Lines to read [default: standard input]
    file: Option<PathBuf>,
    /// Put every message in this queue, whatever its line says
    #[arg(long)]
    queue: Option<String>,
}

/// The checked records, kept because the input may be a pipe, or may change.
struct Spool {
    file: File,
    /// The number of each batch's first line, and its length in the file.
    batches: Vec<(u64, usize)>,
    messages: u64,
}

impl Import {
    pub fn run(self, context: &mut Context) -> Result<()> {
        let input = match self.file.filter(|path| path.as_os_str() != "-") {
            Some(path) => {
                File::open(&path).with_context(|| format!("cannot read {}", path.display()))?
            }
            None => input::stdin()?,
        };
        let stop = Stop::install()?;
        context.may_create();
        // A store that cannot be reached fails the command before it has taken any of its input.
        context.call::<Option<(usize, String)>>(Request::CheckImport(Vec::new()))?;
        let convert: Convert = Box::new(move |line, to| encode(line, self.queue.as_deref(), to));
        let lines = Lines::read(input, max_json_bytes(context), stop.clone(), convert)?;
        let spool = check(lines, context).context("nothing was imported")?;
        let count = load(spool, &stop, context)?;
        context.out.line(count)
    }
}

/// Turns a line of JSON into the compact form of its record.
fn encode(line: &[u8], queue: Option<&str>, to: &mut Vec<u8>) -> Result<()> {
    let line = str::from_utf8(line).context("it is not UTF-8")?;
    match line.trim_start().chars().next() {
        None => return Ok(()),
        Some('{') => {}
        Some(_) => bail!("each line must be one JSON object (`jq -c '.[]'` splits an array)"),
    }
    let mut record = parse(line).map_err(|error| {
        // The parser sees one line at a time, so the line that it names is always the first.
        anyhow!("{}", error.to_string().replace(" at line 1 column ", " at column "))
    })?;
    if let Some(queue) = queue {
        queue.clone_into(&mut record.queue);
    }
    bincode::encode_into_std_write(&record, to, bincode::config::standard())?;
    Ok(())
}

fn parse(line: &str) -> serde_json::Result<Record> {
    /// What `show` prints. It is tried second, because flattening buffers the whole line.
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Shown {
        #[serde(rename = "why")]
        _why: IgnoredAny,
        #[serde(flatten)]
        record: Record,
    }
    match serde_json::from_str(line) {
        Err(error) if error.to_string().starts_with("unknown field `why`") => {
            serde_json::from_str(line).map(|shown: Shown| shown.record)
        }
        parsed => parsed,
    }
}

fn decode(mut bytes: &[u8]) -> Result<Vec<Record>> {
    let mut records = Vec::new();
    while !bytes.is_empty() {
        let (record, read) = bincode::decode_from_slice(bytes, bincode::config::standard())?;
        records.push(record);
        bytes = &bytes[read..];
    }
    Ok(records)
}

fn check(mut lines: Lines, context: &mut Context) -> Result<Spool> {
    let bar = progress("checked", None);
    let file = tempfile::tempfile().context(SPOOL)?;
    let mut spool = Spool { file, batches: Vec::new(), messages: 0 };
    while let Some(batch) = lines.next_batch()? {
        let Some(first_line) = batch.number(0) else { continue };
        let request = Request::CheckImport(decode(&batch.bytes)?);
        if let Some::<(usize, String)>((index, problem)) = context.call(request)? {
            bail!("line {}: {problem}", batch.number(index).unwrap_or(first_line));
        }
        spool.file.write_all(&batch.bytes).context(SPOOL)?;
        spool.batches.push((first_line, batch.bytes.len()));
        spool.messages += batch.len() as u64;
        bar.set_position(spool.messages);
    }
    spool.file.rewind().context(SPOOL)?;
    Ok(spool)
}

fn load(
    Spool { mut file, batches, messages }: Spool,
    stop: &Stop,
    context: &mut Context,
) -> Result<u64> {
    let bar = progress("imported", Some(messages));
    let (mut bytes, mut count) = (Vec::new(), 0);
    for (line, length) in batches {
        let so_far = || format!("stopped at line {line}, after {count} of {messages} messages");
        ensure!(!stop.requested(), "interrupted: {}", so_far());
        bytes.resize(length, 0);
        file.read_exact(&mut bytes).context(SPOOL).with_context(so_far)?;
        count += context.call::<u64>(Request::Import(decode(&bytes)?)).with_context(so_far)?;
        bar.set_position(count);
    }
    Ok(count)
}

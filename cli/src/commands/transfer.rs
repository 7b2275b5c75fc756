//! `export` and `import`.

use std::{
    fs::File,
    io::{self, BufReader, BufWriter, Read, Seek},
    path::PathBuf,
    sync::mpsc,
    thread,
};

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use indicatif::ProgressBar;
use walq_admin::{Record, Request};

use crate::{context::Context, input::Lines, output::progress, signals::Stop};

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

/// Checked batches, each with the number of its first line. The input may be a pipe, or may change.
struct Spool {
    file: File,
    batches: u64,
    messages: u64,
}

impl Import {
    pub fn run(self, context: &mut Context) -> Result<()> {
        let input: Box<dyn Read + Send> = match self.file.filter(|path| path.as_os_str() != "-") {
            Some(path) => Box::new(
                File::open(&path).with_context(|| format!("cannot read {}", path.display()))?,
            ),
            None => Box::new(io::stdin()),
        };
        let stop = Stop::install()?;
        context.may_create();
        // A store that cannot be reached fails the command before it has taken any of its input.
        context.call::<Option<(usize, String)>>(Request::CheckImport(Vec::new()))?;
        let parse = move |line: &[u8]| parse(line, self.queue.as_deref());
        let lines = Lines::read(input, max_json_bytes(context), stop.clone(), parse)?;
        let spool = check(lines, context).context("nothing was imported")?;
        let count = load(spool, &stop, context)?;
        context.out.line(count)
    }
}

fn parse(line: &[u8], queue: Option<&str>) -> Result<Option<Record>> {
    match line.trim_ascii_start().first() {
        None => return Ok(None),
        Some(b'{') => {}
        Some(_) => bail!("each line must be one JSON object"),
    }
    let mut record: Record = serde_json::from_slice(line).map_err(|error| {
        // The parser sees one line at a time, so the line that it names is always the first.
        anyhow!("{}", error.to_string().replace(" at line 1 column ", " at column "))
    })?;
    if let Some(queue) = queue {
        queue.clone_into(&mut record.queue);
    }
    Ok(Some(record))
}

fn check(mut lines: Lines<Record>, context: &mut Context) -> Result<Spool> {
    let bar = progress("checked", None);
    let mut writer = BufWriter::with_capacity(1 << 20, tempfile::tempfile().context(SPOOL)?);
    let (mut batches, mut messages) = (0, 0);
    while let Some(batch) = lines.next_batch()? {
        let Some(first_line) = batch.numbers.first() else { continue };
        let config = bincode::config::standard();
        bincode::encode_into_std_write((first_line, &batch.items), &mut writer, config)
            .context(SPOOL)?;
        batches += 1;
        messages += batch.items.len() as u64;
        let bad: Option<(usize, String)> = context.call(Request::CheckImport(batch.items))?;
        if let Some((index, problem)) = bad {
            bail!("line {}: {problem}", batch.numbers.get(index).unwrap_or(first_line));
        }
        bar.set_position(messages);
    }
    let mut file = writer.into_inner().context(SPOOL)?;
    file.rewind().context(SPOOL)?;
    Ok(Spool { file, batches, messages })
}

fn load(
    Spool { file, batches, messages }: Spool,
    stop: &Stop,
    context: &mut Context,
) -> Result<u64> {
    let (sender, decoded) = mpsc::sync_channel(1);
    thread::Builder::new().spawn(move || {
        let mut reader = BufReader::with_capacity(1 << 20, file);
        let mut next = || bincode::decode_from_reader(&mut reader, bincode::config::standard());
        (0..batches).try_for_each(|_| sender.send(next()))
    })?;
    let bar = progress("imported", Some(messages));
    let mut count = 0;
    for _ in 0..batches {
        let (line, records): (u64, Vec<Record>) = decoded.recv()?.context(SPOOL)?;
        let so_far = || format!("stopped at line {line}, after {count} of {messages} messages");
        ensure!(!stop.requested(), "interrupted: {}", so_far());
        count += context.call::<u64>(Request::Import(records)).with_context(so_far)?;
        bar.set_position(count);
    }
    Ok(count)
}

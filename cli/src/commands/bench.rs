//! `bench`: what a disk allows, and how close walq gets.

use std::{
    fs::File,
    os::unix::fs::FileExt,
    path::{self, Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, anyhow, ensure};
use serde::Serialize;
use tempfile::TempDir;
use walq::{Queue, Store};

use crate::{context::Context, output::note, parse, signals::Stop, table::Table};

#[derive(clap::Args)]
#[command(after_help = "\
A lifecycle is one message of 256 bytes enqueued, leased and acked, safe from a power cut. The
disk's limit is the same bytes written over a plain file with the fewest syncs possible.
Everything happens in a temporary directory of under 200 MiB; your store is not opened.

Example:
  walq bench /var/lib/myapp")]
pub struct Args {
    /// A directory on the disk to measure [default: the one that holds the store]
    dir: Option<PathBuf>,
    /// The length of each of the seven runs
    #[arg(long, value_name = "TIME", value_parser = parse::positive_duration, default_value = "2s")]
    time: Duration,
}

const BODY_BYTES: usize = 256;
const FILE_BYTES: usize = 16 << 20;

/// No device stores a write this quickly.
const IMPLAUSIBLE_SYNC: Duration = Duration::from_micros(5);

/// The name of each workload, its threads, and the messages in one call.
const WORKLOADS: [(&str, usize, usize); 3] =
    [("single", 1, 1), ("concurrent", 64, 1), ("batch", 1, 256)];

#[derive(Serialize)]
struct Line {
    workload: &'static str,
    threads: usize,
    batch: usize,
    lifecycles_per_second: u64,
    disk_limit_per_second: u64,
    sync_micros: u64,
}

pub fn run(args: Args, context: &mut Context) -> Result<()> {
    let store = path::absolute(context.path())?;
    let parent = args.dir.as_deref().or(store.parent()).unwrap_or(&store);
    // Ctrl-C must not leave the directory behind.
    let timer = Timer { time: args.time, stop: Stop::install()? };
    let dir = TempDir::with_prefix_in("walq-bench-", parent)
        .with_context(|| format!("cannot make a directory in {}", parent.display()))?;
    note(format_args!("Measuring the disk of {}", parent.display()));

    // Random, so that a file system that compresses gains nothing.
    let bytes: Vec<_> = std::iter::repeat_with(|| fastrand::u8(..)).take(FILE_BYTES).collect();
    let file = written_file(dir.path(), &bytes)?;
    let store = Store::open(dir.path().join("store"))?;
    let queue = store.queue("bench")?;
    // A store in use recycles its files, which is faster than making them.
    timer.lifecycles(&queue, &bytes, 1, 4096)?;

    let mut lines = Vec::new();
    for (workload, threads, batch) in WORKLOADS {
        let sync = timer.sync(&file, &bytes, threads * batch * BODY_BYTES)?;
        lines.push(Line {
            workload,
            threads,
            batch,
            lifecycles_per_second: timer.lifecycles(&queue, &bytes, threads, batch)? as u64,
            disk_limit_per_second: ((threads * batch) as f64 / (2.0 * sync.as_secs_f64())) as u64,
            sync_micros: sync.as_micros() as u64,
        });
    }
    store.close()?;
    print(&lines, context)
}

fn print(lines: &[Line], context: &mut Context) -> Result<()> {
    if lines.iter().any(|line| Duration::from_micros(line.sync_micros) < IMPLAUSIBLE_SYNC) {
        note("Syncs here take almost no time: this may be memory, which a power cut would empty.");
    }
    if context.json {
        return lines.iter().try_for_each(|line| context.out.json(line));
    }
    let mut table = Table::new(&[
        "WORKLOAD",
        ">THREADS",
        ">PER CALL",
        ">SYNC",
        ">DISK LIMIT",
        ">LIFECYCLES",
        ">OF LIMIT",
    ]);
    for line in lines {
        let (limit, rate) = (line.disk_limit_per_second, line.lifecycles_per_second);
        let cells = [
            line.workload.to_owned(),
            line.threads.to_string(),
            line.batch.to_string(),
            format!("{} µs", line.sync_micros),
            format!("{limit}/s"),
            format!("{rate}/s"),
            format!("{}%", 100 * rate / limit.max(1)),
        ];
        table.row(&mut context.out, cells)?;
    }
    table.finish(&mut context.out)
}

/// A file whose blocks all exist, so that syncing a write to it stores no metadata.
fn written_file(dir: &Path, bytes: &[u8]) -> Result<File> {
    const PIECE: usize = 64 << 10;
    let file = tempfile::tempfile_in(dir)?;
    for (piece, offset) in bytes.chunks(PIECE).zip((0..).step_by(PIECE)) {
        file.write_all_at(piece, offset).context("cannot write the test file")?;
    }
    file.sync_all()?;
    Ok(file)
}

struct Timer {
    time: Duration,
    stop: Stop,
}

impl Timer {
    /// Runs `step`, given its number, until the time is up, and returns how often.
    fn repeat(&self, mut step: impl FnMut(usize) -> Result<()>) -> Result<usize> {
        let (start, mut steps) = (Instant::now(), 0);
        while steps == 0 || start.elapsed() < self.time {
            ensure!(!self.stop.requested(), "interrupted");
            step(steps)?;
            steps += 1;
        }
        Ok(steps)
    }

    /// The mean time of a write and a sync, for `len` bytes of enqueues and then for their acks.
    fn sync(&self, file: &File, bytes: &[u8], len: usize) -> Result<Duration> {
        let start = Instant::now();
        let steps = self.repeat(|step| {
            let offset = step * len % FILE_BYTES;
            for part in [len, 32] {
                file.write_all_at(&bytes[offset..][..part], offset as u64)?;
                file.sync_data()?;
            }
            Ok(())
        })?;
        Ok(start.elapsed().div_f64(2.0 * steps as f64))
    }

    /// Lifecycles a second, when each thread enqueues a batch and then leases and acks as many.
    fn lifecycles(&self, queue: &Queue, bytes: &[u8], threads: usize, batch: usize) -> Result<f64> {
        let cycle = |step: usize| {
            let bodies = bytes[step * batch * BODY_BYTES % FILE_BYTES..].chunks(BODY_BYTES);
            queue.enqueue_batch(bodies.take(batch))?;
            let leases = queue.try_lease_batch(batch)?;
            ensure!(leases.len() == batch, "{batch} messages went in, {} came out", leases.len());
            ensure!(queue.ack_batch(leases)?.is_empty(), "the disk stalled for a whole lease");
            Ok(())
        };
        let start = Instant::now();
        let steps = thread::scope(|scope| {
            let spawn = |_| thread::Builder::new().spawn_scoped(scope, || self.repeat(cycle));
            let callers = (0..threads).map(spawn).collect::<Result<Vec<_>, _>>()?;
            let steps = callers
                .into_iter()
                .map(|caller| caller.join().map_err(|_| anyhow!("a thread panicked"))?);
            steps.sum::<Result<usize>>()
        })?;
        Ok((steps * batch) as f64 / start.elapsed().as_secs_f64())
    }
}

//! Disk space, bytes written and memory.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::Path,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use anyhow::{Result, anyhow};
use clap::ValueEnum;
use walq::{Backoff, Options, QueueConfig};
use walq_benches::{
    body::{Tally, USUAL_BYTES},
    child::{proc_bytes, run_and_kill},
    measurement::{count, size},
    scratch::scratch,
    store::{QUEUE, Walq},
};

use crate::{
    bench::{BATCH, Bench, Target::*, YEAR, drain, fill, nack, plain, reject, settle_many, times},
    children::Kind,
    features::key,
};

const MIB: f64 = (1 << 20) as f64;

/// Enough usual bodies to pass the allowance of 256 MiB several times over.
const TRAFFIC: usize = 6_000_000;

/// What the file system says that the files take, whatever the store says.
fn disk_bytes(dir: &Path) -> Result<u64> {
    // A file may be renamed or removed between the listing and the look at it.
    let files = fs::read_dir(dir)?.filter_map(|entry| entry.ok()?.metadata().ok());
    Ok(files.map(|file| file.len().max(file.blocks() * 512)).sum())
}

pub fn new_store(bench: &Bench) -> Result<()> {
    let dir = bench.dir()?;
    let open_and_close = || -> Result<f64> {
        let walq = Walq::open(Options::new(), &dir)?;
        // Leaves the background time to prepare whatever it means to.
        thread::sleep(bench.time / 50);
        let open = disk_bytes(&dir)?;
        walq.store.close()?;
        Ok(open.max(disk_bytes(&dir)?) as f64)
    };
    let new = open_and_close()?;
    bench.judge("a new store", new, AtMost(2.0 * MIB), size);
    let most = (0..50).try_fold(new, |most, _| open_and_close().map(|now| now.max(most)))?;
    bench.judge("growth over 50 opens", most - new, AtMost(0.0), size);
    Ok(())
}

/// Judges the peak size of the store during `traffic`, which leaves `live` usual bodies alone.
fn bounded(
    bench: &Bench,
    walq: &Walq,
    live: usize,
    traffic: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let (dir, before) = (walq.store.path(), walq.store.stats());
    let (running, ended) = mpsc::channel::<()>();
    let peak = thread::scope(|scope| {
        let watcher = scope.spawn(move || -> Result<u64> {
            let mut peak = disk_bytes(dir)?;
            while ended.recv_timeout(Duration::from_millis(5)) == Err(RecvTimeoutError::Timeout) {
                peak = peak.max(disk_bytes(dir)?);
            }
            Ok(peak)
        });
        let result = traffic();
        drop(running);
        result.and(watcher.join().map_err(|_| anyhow!("the watcher panicked"))?)
    })?;
    let (live_bytes, after) = ((live * USUAL_BYTES) as f64, walq.store.stats());
    let label = format!("peak, with {} live", size(live_bytes));
    bench.judge(label, peak as f64, AtMost(2.0 * live_bytes + 256.0 * MIB), size);
    let written = size((after.bytes_written - before.bytes_written) as f64);
    let copied = size((after.bytes_copied - before.bytes_copied) as f64);
    let checkpoints = after.checkpoints - before.checkpoints;
    bench.note(
        "meanwhile",
        format!("{written} written, {copied} copied, {checkpoints} checkpoints"),
    );
    Ok(())
}

/// Passes `count` messages through, with consumers keeping up.
pub fn pass_through(walq: &Walq, count: usize) -> Result<()> {
    for _ in 0..count.div_ceil(BATCH) {
        let sent = fill(&walq.queue, BATCH, plain)?;
        drain(walq, BATCH)?.check(&sent)?;
    }
    Ok(())
}

fn steady_after(bench: &Bench, live: usize, prepare: fn(&Walq) -> Result<()>) -> Result<()> {
    let walq = bench.open(Options::new())?;
    prepare(&walq)?;
    bounded(bench, &walq, live, || pass_through(&walq, bench.scaled(TRAFFIC)))
}

pub fn steady(bench: &Bench) -> Result<()> {
    steady_after(bench, 0, |_| Ok(()))
}

pub fn dead_letter(bench: &Bench) -> Result<()> {
    steady_after(bench, 1, |walq| {
        fill(&walq.queue, 1, plain)?;
        settle_many(&walq.queue, 1, &reject())
    })
}

pub fn next_year(bench: &Bench) -> Result<()> {
    steady_after(bench, 1, |walq| fill(&walq.queue, 1, |message, _| message.delay(YEAR)).map(drop))
}

pub fn stalled(bench: &Bench) -> Result<()> {
    let busy = bench.open(Options::new())?;
    let stalled = Walq::on(&busy.store, "stalled")?;
    // The backlog arrives among the traffic, so that every segment holds a little of it.
    let rounds = bench.scaled(TRAFFIC / BATCH / 8);
    let mut backlog = Tally::default();
    for _ in 0..rounds {
        backlog += fill(&stalled.queue, BATCH, plain)?;
        pass_through(&busy, 7 * BATCH)?;
    }
    let live = rounds * BATCH;
    bounded(bench, &busy, live, || pass_through(&busy, bench.scaled(TRAFFIC)))?;
    let copies = busy.store.stats().bytes_copied as f64 / (live * USUAL_BYTES) as f64;
    // Once out of the segments, with room for each record's header and for messages in flight.
    bench.judge("copies made of the backlog", copies, AtMost(1.5), times);
    drain(&stalled, live)?.check(&backlog)
}

pub fn nacks(bench: &Bench) -> Result<()> {
    const LIVE: usize = 1000;
    let walq = bench.open(Options::new())?;
    walq.store
        .declare(QUEUE, QueueConfig::new().max_attempts(u32::MAX).backoff(Backoff::none()))?;
    let sent = fill(&walq.queue, LIVE, plain)?;
    let long = walq::Outcome::Nack("a long error text. ".repeat(50));
    bounded(bench, &walq, LIVE, || {
        settle_many(&walq.queue, bench.scaled(TRAFFIC), &nack())?;
        settle_many(&walq.queue, bench.scaled(TRAFFIC / 6), &long)
    })?;
    drain(&walq, LIVE)?.check(&sent)
}

pub fn writes(bench: &Bench) -> Result<()> {
    let walq = bench.open_recycling(Options::new())?;
    let messages = bench.scaled(TRAFFIC / 2).next_multiple_of(BATCH);
    let written = || -> Result<[f64; 2]> {
        Ok([proc_bytes("io", "wchar")?, proc_bytes("io", "write_bytes")?])
    };
    let before = written()?;
    pass_through(&walq, messages)?;
    let after = written()?;
    let [calls, pages] = [0, 1].map(|i| (after[i] - before[i]) / (messages * USUAL_BYTES) as f64);
    bench.judge("passed to write calls", calls, AtMost(1.3), times);
    bench.note("dirtied in the page cache", times(pages));
    Ok(())
}

pub fn memory(bench: &Bench) -> Result<()> {
    for &kind in Kind::value_variants() {
        let (messages, limit) = match kind {
            Kind::Plain | Kind::PlainInTurn => (bench.scaled(8_000_000), 8),
            Kind::Keyed => (bench.scaled(1_000_000), 128 + key(0).len()),
            _ => (bench.scaled(1_000_000), 128),
        };
        let name = kind.to_possible_value().unwrap_or_default();
        let dir = scratch(bench.root())?;
        let [fixed, growth] =
            run_and_kill(dir.path(), ["hold", name.get_name(), &messages.to_string()])?;
        let label = format!("{} {}, over {}", count(messages as f64), name.get_name(), size(fixed));
        bench.judge(label, growth / messages as f64, AtMost(limit as f64), size);
    }
    Ok(())
}

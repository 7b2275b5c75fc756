//! What every scenario is given, and the steps that several share.

use std::{
    fmt::Display,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use tempfile::TempDir;
use walq::{Lease, Message, Options, Outcome, Queue};
use walq_benches::{
    body::{self, Tally, USUAL_BYTES},
    measurement::Measurement,
    scratch::{scratch, settle},
    store::Walq,
    workload::{System, Workload},
};

/// How many messages go in one call while a scenario is being set up.
pub const BATCH: usize = 256;

pub const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);

pub enum Target {
    AtLeast(f64),
    AtMost(f64),
}

pub struct Bench {
    root: TempDir,
    /// How long a timed run lasts.
    pub time: Duration,
    shrink: usize,
}

impl Bench {
    pub fn new(root: TempDir, time: Duration, shrink: usize) -> Bench {
        Bench { root, time, shrink }
    }

    /// How many to use where the full scenario has `count`.
    pub fn scaled(&self, count: usize) -> usize {
        count.div_ceil(self.shrink)
    }

    pub fn root(&self) -> &Path {
        self.root.path()
    }

    /// A new directory, which lasts until the scenario ends.
    pub fn dir(&self) -> Result<PathBuf> {
        Ok(scratch(self.root())?.keep())
    }

    /// A new store.
    pub fn open(&self, options: Options) -> Result<Walq> {
        Walq::open(options, &self.dir()?)
    }

    /// A store that already recycles its segments, unless this is only a quick look.
    pub fn open_recycling(&self, options: Options) -> Result<Walq> {
        let walq = self.open(options)?;
        if self.shrink == 1 { walq.recycling() } else { Ok(walq) }
    }

    pub fn run(&self, walq: &Walq, workload: &Workload) -> Result<Measurement> {
        settle(self.root())?;
        walq.run(workload, self.time)
    }

    /// Prints a figure that has no target.
    pub fn note(&self, label: impl Display, figure: impl Display) {
        println!("  {:<44}{figure}", label.to_string());
    }

    /// Prints a figure and its target, both written by `show`.
    pub fn judge(&self, label: impl Display, value: f64, target: Target, show: fn(f64) -> String) {
        let (side, bound, met) = match target {
            Target::AtLeast(bound) => ("least", bound, value >= bound),
            Target::AtMost(bound) => ("most", bound, value <= bound),
        };
        let verdict = match (self.shrink, met) {
            (1, true) => "met",
            (1, false) => "MISSED",
            _ => "not judged",
        };
        self.note(
            label,
            format!("{:<10} target at {side} {}: {verdict}", show(value), show(bound)),
        );
    }
}

pub fn times(ratio: f64) -> String {
    format!("{ratio:.2}x")
}

pub fn seconds(seconds: f64) -> String {
    walq_benches::measurement::time(Duration::from_secs_f64(seconds))
}

pub fn per_second(rate: f64) -> String {
    walq_benches::measurement::count(rate) + "/s"
}

/// The seconds that `work` takes, and its result.
pub fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(f64, T)> {
    let start = Instant::now();
    let result = work()?;
    Ok((start.elapsed().as_secs_f64(), result))
}

/// Enqueues `count` usual bodies in batches, each shaped by `shape`, which is given its number.
pub fn fill(
    queue: &Queue,
    count: usize,
    shape: impl Fn(Message, usize) -> Message,
) -> Result<Tally> {
    let mut sent = Tally::default();
    let bodies = body::bodies(USUAL_BYTES, 0).inspect(|body| sent.send(body));
    let mut messages = (0..count).zip(bodies).map(|(number, body)| shape(body.into(), number));
    for _ in 0..count.div_ceil(BATCH) {
        queue.enqueue_batch(messages.by_ref().take(BATCH))?;
    }
    Ok(sent)
}

pub fn plain(message: Message, _number: usize) -> Message {
    message
}

/// Leases and acks `count` messages in batches.
pub fn drain(walq: &Walq, count: usize) -> Result<Tally> {
    let mut received = Tally::default();
    while received.count < count as u64 {
        received += walq.consume(BATCH.min(count - received.count as usize))?;
    }
    Ok(received)
}

/// Leases `count` times in batches, and ends each lease with `outcome`.
pub fn settle_many(queue: &Queue, count: usize, outcome: &Outcome) -> Result<()> {
    let mut left = count;
    while left > 0 {
        let leases = queue.lease_batch(BATCH.min(left))?;
        let lost = queue.store().settle(leases.iter().map(Lease::token), outcome.clone())?;
        ensure!(lost.is_empty(), "{} leases were lost", lost.len());
        left -= leases.len();
    }
    Ok(())
}

pub fn nack() -> Outcome {
    Outcome::Nack("connection refused".into())
}

pub fn reject() -> Outcome {
    Outcome::Reject("unknown customer".into())
}

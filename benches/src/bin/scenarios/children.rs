//! What the scenarios' child processes do before they are killed.

use std::path::Path;

use anyhow::{Result, ensure};
use clap::{Subcommand, ValueEnum};
use walq::{Backoff, Durability, ManualClock, Options, QueueConfig};
use walq_benches::{
    body::{self, USUAL_BYTES},
    child::{self, Restart, proc_bytes, report},
    store::{QUEUE, Walq},
    workload::System,
};

use crate::{
    bench::{YEAR, fill, nack, plain, reject, settle_many},
    features::{key, scattered},
    footprint::pass_through,
};

/// A checkpoint floor that no scenario reaches.
pub const NEVER: u64 = 1 << 40;

#[derive(Subcommand)]
pub enum Role {
    /// Enqueues a backlog.
    Fill { count: usize },
    /// Times opening the store up to its first lease.
    Restart,
    /// Enqueues, `batch` a call, with no checkpoint to shorten recovery.
    Log { count: usize, batch: usize },
    /// Passes messages through, `batch` a call, until `percent` of the way between two checkpoints.
    Work { percent: u64, batch: usize },
    /// Reports its memory before it has `count` messages of `kind`, and what they add.
    Hold { kind: Kind, count: usize },
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Kind {
    Plain,
    PlainInTurn,
    Delayed,
    Retried,
    Keyed,
    Dead,
}

impl Role {
    pub fn play(self, dir: &Path) -> Result<()> {
        // The log is the same in both modes, and one message a call would take minutes with syncs.
        let unsynced = Options::new().durability(Durability::ProcessCrash);
        match self {
            Role::Fill { count } => {
                let walq = Walq::open(Options::new(), dir)?;
                child::fill(&walq, count)?;
                report(&[])
            }
            Role::Restart => Restart::report(|| Walq::first_lease(Options::new(), dir)),
            Role::Log { count, batch } => {
                let walq = Walq::open(unsynced.checkpoint_bytes(NEVER), dir)?;
                let bodies: Vec<_> = body::bodies(USUAL_BYTES, 0).take(count).collect();
                bodies.chunks(batch).try_for_each(|bodies| walq.enqueue(bodies))?;
                walq.store.sync()?;
                report(&[])
            }
            Role::Work { percent, batch } => work(&Walq::open(unsynced, dir)?, percent, batch),
            Role::Hold { kind, count } => hold(dir, kind, count),
        }
    }
}

fn work(walq: &Walq, percent: u64, batch: usize) -> Result<()> {
    let bodies: Vec<_> = body::bodies(USUAL_BYTES, 0).take(batch).collect();
    let step = || -> Result<()> {
        for _ in 0..256 / batch {
            walq.enqueue(&bodies)?;
            walq.consume(batch)?;
        }
        Ok(())
    };
    let steps_to_checkpoint = || -> Result<u64> {
        let (before, mut steps) = (walq.store.stats().checkpoints, 0);
        while walq.store.stats().checkpoints == before {
            ensure!(steps < 100_000, "the store takes no checkpoint");
            step()?;
            steps += 1;
        }
        Ok(steps)
    };
    steps_to_checkpoint()?;
    (0..steps_to_checkpoint()? * percent / 100).try_for_each(|_| step())?;
    walq.store.sync()?;
    report(&[])
}

fn hold(dir: &Path, kind: Kind, count: usize) -> Result<()> {
    let resident = || proc_bytes("status", "RssAnon");
    // The pool of bodies is the harness's memory, not the store's.
    body::bodies(0, 0).next();
    let harness = resident()?;
    let walq = Walq::open(Options::new().clock(ManualClock::new()), dir)?;
    let queue = walq.store.declare(QUEUE, QueueConfig::new().backoff(Backoff::fixed(YEAR)))?;
    // Fills the buffers and caches whose size does not follow the backlog.
    pass_through(&walq, count.min(250_000))?;
    let before = resident()?;
    match kind {
        Kind::Plain => _ = fill(&queue, count, plain)?,
        Kind::PlainInTurn => {
            let queues = (0..8).map(|number| walq.store.queue(&key(number)));
            let queues = queues.collect::<Result<Vec<_>, _>>()?;
            let mut messages = queues.iter().cycle().zip(body::bodies(USUAL_BYTES, 0)).take(count);
            for _ in 0..count.div_ceil(256) {
                let mut transaction = walq.store.transaction();
                messages
                    .by_ref()
                    .take(256)
                    .for_each(|(to, body)| _ = transaction.enqueue(to, body));
                transaction.commit()?;
            }
        }
        Kind::Delayed => _ = fill(&queue, count, |message, n| message.delay(scattered(n)))?,
        Kind::Keyed => _ = fill(&queue, count, |message, n| message.key(key(n)))?,
        Kind::Retried | Kind::Dead => {
            fill(&queue, count, plain)?;
            settle_many(
                &queue,
                count,
                &if matches!(kind, Kind::Dead) { reject() } else { nack() },
            )?;
        }
    }
    report(&[before - harness, resident()? - before])
}

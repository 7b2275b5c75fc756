//! The systems under comparison, and how each is set up for a run.

use std::{fmt, path::Path, sync::Arc, time::Duration};

use anyhow::{Result, bail};
use clap::ValueEnum;
use walq::{Durability::PowerLoss, Options};
use walq_benches::{
    bare,
    child::{self, Restart},
    measurement::Measurement,
    scratch::settle,
    store::Walq,
    workload::{System, Workload},
};

use crate::{
    peers::{Backend, Direct, Fifo, Fjall, Grouped, Sled, Sqlite},
    syncs,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Name {
    Walq,
    WalqNew,
    Sqlite,
    SqliteGrouped,
    Sled,
    SledGrouped,
    Fjall,
    FjallGrouped,
    QueueFile,
    QueueFileGrouped,
    Disk,
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

impl Name {
    pub const WITH_LEASES: [Name; 6] = {
        use Name::*;
        [Sqlite, SqliteGrouped, Sled, SledGrouped, Fjall, FjallGrouped]
    };

    /// The others would only open the same files again.
    pub const WITH_BACKLOG: [Name; 5] =
        [Name::Walq, Name::Sqlite, Name::Sled, Name::Fjall, Name::QueueFile];

    /// Runs `workload` once, on a store of its own in the empty directory `dir`.
    pub fn run(self, workload: &Workload, dir: &Path, time: Duration) -> Result<Measurement> {
        let durability = workload.durability;
        let walq = || Walq::open(Options::new().durability(durability), dir);
        let run = Run { workload, dir, time, warm_up: self != Name::WalqNew };
        match self {
            Name::Walq => run.on(walq()?.recycling()?),
            Name::WalqNew => run.on(walq()?),
            Name::Sqlite => run.on(Direct::<Sqlite>::open(dir, durability)?),
            Name::SqliteGrouped => run.on(Grouped::open::<Sqlite>(dir, durability)?),
            Name::Sled => run.on(Direct::<Sled>::open(dir, durability)?),
            Name::SledGrouped => run.on(Grouped::open::<Sled>(dir, durability)?),
            Name::Fjall => run.on(Direct::<Fjall>::open(dir, durability)?),
            Name::FjallGrouped => run.on(Grouped::open::<Fjall>(dir, durability)?),
            Name::QueueFile => run.on(Direct::<Fifo>::open(dir, durability)?),
            Name::QueueFileGrouped => run.on(Grouped::open::<Fifo>(dir, durability)?),
            Name::Disk => settle(dir).and_then(|()| bare::run(workload, dir, time)),
        }
    }

    /// In a child process: enqueues `fill` messages, or else times a restart.
    pub fn backlog(self, dir: &Path, fill: Option<usize>) -> Result<()> {
        match (self, fill) {
            (Name::Walq, Some(count)) => fill_and_wait(&Walq::open(Options::new(), dir)?, count),
            (Name::Walq, None) => Restart::report(|| Walq::first_lease(Options::new(), dir)),
            (Name::Sqlite, _) => peer_backlog::<Sqlite>(dir, fill),
            (Name::Sled, _) => peer_backlog::<Sled>(dir, fill),
            (Name::Fjall, _) => peer_backlog::<Fjall>(dir, fill),
            (Name::QueueFile, _) => peer_backlog::<Fifo>(dir, fill),
            _ => bail!("{self} takes no part in the backlog workload"),
        }
    }
}

struct Run<'a> {
    workload: &'a Workload,
    dir: &'a Path,
    time: Duration,
    warm_up: bool,
}

impl Run<'_> {
    fn on(&self, system: impl System) -> Result<Measurement> {
        let system = Arc::new(system);
        if self.warm_up {
            self.workload.run(&system, self.time / 4, syncs::count)?;
        }
        settle(self.dir)?;
        self.workload.run(&system, self.time, syncs::count)
    }
}

fn fill_and_wait(system: &impl System, count: usize) -> Result<()> {
    child::fill(system, count)?;
    child::report(&[])
}

fn peer_backlog<B: Backend>(dir: &Path, fill: Option<usize>) -> Result<()> {
    if let Some(count) = fill {
        return fill_and_wait(&Direct::<B>::open(dir, PowerLoss)?, count);
    }
    Restart::report(|| {
        let (peer, mut first) = (Direct::<B>::open(dir, PowerLoss)?, Vec::new());
        peer.lease(1, |body| first = body.to_vec())?;
        Ok((peer, first))
    })
}

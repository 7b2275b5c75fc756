//! `move`, `purge`, `cancel` and `delete`.

use anyhow::{Result, ensure};
use walq_admin::{Error, Request, Stats};

use crate::{
    context::{Context, Usage},
    filter::{Deletion, Pace, Waiting},
    output::{counted, note},
};

#[derive(clap::Args)]
#[command(after_help = "\
Each message moves in one atomic step, gets a new id, and starts its attempts afresh.

Example:
  walq move quarantine jobs --rate 100")]
pub struct Move {
    /// The queue to take from
    from: String,
    /// The queue to add to
    to: String,
    #[command(flatten)]
    waiting: Waiting,
    #[command(flatten)]
    pace: Pace,
}

impl Move {
    pub fn run(self, context: &mut Context) -> Result<()> {
        if self.from == self.to {
            return Err(Usage("FROM and TO are the same queue").into());
        }
        // A dry run, too, should find a mistyped destination.
        context.call::<Stats>(Request::Stats(Some(self.to.clone())))?;
        let request = |chosen| Request::Move(chosen, self.to.clone());
        self.pace.run(context, self.waiting.select(self.from), request)
    }
}

#[derive(clap::Args)]
#[command(after_help = "\
Leased messages and dead letters stay.

Example:
  walq purge readings --older-than 7d --yes")]
pub struct Purge {
    /// The queue
    queue: String,
    #[command(flatten)]
    waiting: Waiting,
    #[command(flatten)]
    purge: Deletion,
}

impl Purge {
    pub fn run(self, context: &mut Context) -> Result<()> {
        self.purge.run(context, self.waiting.select(self.queue), "waiting message")
    }
}

pub fn cancel(ids: &[u64], context: &mut Context) -> Result<()> {
    let mut failures = 0;
    for &id in ids {
        match context.client.call(Request::Cancel(id)) {
            Err(Error::Refused(reason)) => {
                note(reason);
                failures += 1;
            }
            result => result?,
        }
    }
    ensure!(failures == 0, "{failures} of {} could not be cancelled", ids.len());
    Ok(())
}

#[derive(clap::Args)]
pub struct Delete {
    /// The queue
    queue: String,
    /// Do not ask first
    #[arg(short, long)]
    yes: bool,
}

impl Delete {
    pub fn run(self, context: &mut Context) -> Result<()> {
        if !self.yes {
            let stats: Stats = context.call(Request::Stats(Some(self.queue.clone())))?;
            let counts =
                stats.queues.iter().map(|q| q.ready + q.delayed + q.held + q.leased + q.dead);
            context.confirm(&format!(
                "Delete {:?} and its {}?",
                self.queue,
                counted(counts.sum(), "message")
            ))?;
        }
        let count: u64 = context.call(Request::Delete(self.queue))?;
        context.out.line(count)
    }
}

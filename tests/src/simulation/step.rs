//! What a run is made of: its setup and its steps.

use std::time::Duration;

use fastrand::Rng;
use walq::sim::{Fault, Op};
use walq::{Chore, Durability};

use crate::model::{Call, Name};

pub(super) const QUEUES: [Name; 3] = ["a", "b", "c"];

/// What stays the same through a run. Each run leaves some features out, because a run that has
/// everything at once seldom builds up a state in which any one of them is under strain.
#[derive(Clone, Debug)]
pub struct Setup {
    pub(super) seed: u64,
    pub(super) durability: Durability,
    pub(super) segment_bytes: u64,
    pub(super) checkpoint_bytes: u64,
    /// The disk fills up now and then.
    pub(super) tight: bool,
    /// The store has the smallest disk budget that it accepts.
    pub(super) budget: bool,
    pub(super) queues: usize,
    pub(super) routing: bool,
    pub(super) bounds: bool,
    /// Messages have keys, groups, priorities, delays and TTLs.
    pub(super) options: bool,
    pub(super) clock_steps_back: bool,
    pub(super) largest_body: usize,
}

/// How a call is made.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Style {
    /// It returns before the next step.
    Blocking,
    /// Its future is polled now, and again after each later step.
    Async,
    /// As `Async`, through `Transaction::submit`.
    Submitted,
}

/// One step. Tickets and serials in a step are picks from those that exist when it is taken, so
/// any list of steps can be run, whichever were taken out of it.
#[derive(Clone, Debug)]
pub enum Step {
    /// Makes a call.
    Call(Call, Style),
    /// Drops one of the calls in flight.
    Abandon(usize),
    /// Does some background work.
    Chore(Chore),
    /// `Store::sync`.
    Sync,
    /// `Store::checkpoint`.
    Checkpoint,
    /// Lets time pass.
    Advance(Duration),
    /// Steps the wall clock by this many seconds.
    StepClock(i64),
    /// Plans a fault for a later disk operation.
    Inject(Option<Op>, u64, Fault),
    /// Leaves the disk this much free space, or any amount.
    Squeeze(Option<u64>),
    /// Cuts the power.
    PowerCut,
    /// Kills the process.
    Kill,
    /// Closes the store and opens it again.
    Reopen,
    /// Compares everything with the model.
    Compare,
    /// Verifies the store, and compares a backup of it with the model.
    Audit,
    /// Damages a copy of the store, then opens, verifies and repairs that.
    Rot(u64),
}

impl Setup {
    /// The setup of the run with this seed.
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(!seed);
        let (routing, tight) = (rng.bool(), rng.u8(..3) == 0);
        let budget = tight && !routing && rng.bool();
        Self {
            seed,
            durability: [Durability::PowerLoss, Durability::ProcessCrash][rng.usize(..3) / 2],
            segment_bytes: 4096 << (rng.u32(..5) / 3),
            checkpoint_bytes: 4096 << rng.u32(..3),
            tight,
            budget,
            queues: rng.usize(1..=3),
            routing,
            bounds: rng.u8(..3) == 0,
            options: rng.u8(..4) != 0,
            clock_steps_back: rng.u8(..4) == 0,
            // The model has a queue's letters forwarded in one step, which has a limit in bytes.
            largest_body: match (routing, budget) {
                (true, _) => 200,
                (_, true) => 40_000,
                _ => [300, 1500, 9000][rng.usize(..3)],
            },
        }
    }
}

//! An open store: the state behind one lock, the log beside it, and the threads that tend them.
//!
//! Every call has the same two halves. [`Core::change`] decides and records under the lock, and
//! [`Core::confirm`] waits, without it, until the log has come far enough. Both are async and take
//! a [`Mode`]; a blocking call runs them on its own thread.

mod chores;
mod close;
mod delivery;
mod fetch;
pub mod line;
mod open;
pub mod pages;
mod reclaim;
pub mod recover;
mod request;
mod room;
pub mod seat;
mod upkeep;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::Waker;

use parking_lot::{Mutex, MutexGuard};

use crate::bell::{Mode, block_on, wake_all};
use crate::clock::Clock;
use crate::decide::{Aftermath, Change, Halt, Session};
use crate::ids::QueueId;
use crate::limits::Limits;
use crate::log::{Goal, Log};
use crate::state::State;
use crate::state::queue::Queue;
use crate::time::{Now, Time};
use crate::{Durability, Error, MessageId, Position, Reason, Recovery, Result};
pub use chores::Chore;
use chores::Crew;
pub(crate) use delivery::{Delivery, Origin};
pub(crate) use fetch::{describe, error_text};
use line::Lines;
pub(crate) use open::lock;
use reclaim::{Churn, Reclaimer, Trigger};
pub(crate) use reclaim::{Snapshot, write_parts};
pub(crate) use request::{Patience, Request};

pub(crate) struct Core {
    inner: Mutex<Inner>,
    pub log: Log,
    pub clock: Clock,
    pub limits: Limits,
    pub recovery: Recovery,
    pub disk: Arc<dyn crate::disk::Disk>,
    durability: Durability,
    closed: AtomicBool,
    closing: Mutex<Option<Result<()>>>,
    /// The last call that wanted room for new messages did not get it.
    refusing: AtomicBool,
    reclaimer: Mutex<Reclaimer>,
    pub reclaimed: reclaim::Shared,
    crew: Crew,
}

pub(crate) struct Inner {
    pub state: State,
    pub lines: Lines,
    session: Session,
    /// The clock, as it was last checked for a step.
    checked: Now,
    /// The deadline for which the deadlines' thread sleeps.
    alarm: Time,
    trigger: Trigger,
}

/// What a change has to wait for, and to finish.
#[derive(Clone, Debug, Default)]
pub(crate) struct Receipt {
    pub end: Position,
    /// Must be durable whatever the durability.
    gate: Position,
    /// The queues that it left with letters to forward, or over a bound.
    behind: Vec<QueueId>,
    owed: usize,
}

impl Receipt {
    pub fn is_paid(&self) -> bool {
        self.behind.is_empty()
    }

    /// The receipt for this change and a later one together.
    #[inline]
    pub fn join(&mut self, later: Self) {
        (self.end, self.gate) = (later.end, later.gate);
        self.owed = self.owed.saturating_add(later.owed);
        if !later.behind.is_empty() {
            self.behind.extend(later.behind);
            self.behind.dedup();
        }
    }
}

impl Core {
    pub fn is_closed(&self) -> bool {
        self.closed.load(SeqCst)
    }

    /// Fails if the store takes no more changes.
    #[inline]
    pub fn check(&self) -> Result<()> {
        if self.is_closed() { Err(Error::Closed) } else { self.log.check() }
    }

    /// The state, to look at.
    pub fn look(&self) -> MutexGuard<'_, Inner> {
        self.inner.lock()
    }

    /// Runs a command, and runs it again whenever it stops for room that can be made.
    pub async fn change<T>(
        self: &Arc<Self>,
        mode: Mode,
        mut command: impl FnMut(&mut Change, &mut Lines) -> Result<T, Halt>,
    ) -> Result<(T, Receipt)> {
        loop {
            match self.try_change(false, &mut command) {
                Ok(done) => return Ok(done),
                Err(Halt::Error(error)) => return Err(error),
                Err(Halt::Room(need)) => Box::pin(self.wait_for_room(mode, need)).await?,
            }
        }
    }

    /// Runs a command and waits until it is confirmed.
    pub async fn commit<T>(
        self: &Arc<Self>,
        mode: Mode,
        mut command: impl FnMut(&mut Change) -> Result<T, Halt>,
    ) -> Result<T> {
        let (result, receipt) = self.change(mode, |change, _| command(change)).await?;
        self.confirm(mode, receipt).await.map(|()| result)
    }

    pub fn commit_blocking<T>(
        self: &Arc<Self>,
        command: impl FnMut(&mut Change) -> Result<T, Halt>,
    ) -> Result<T> {
        block_on(self.commit(Mode::Blocking, command))
    }

    /// Runs a command once, without I/O. Only the close itself may run one on a closed store.
    pub fn try_change<T>(
        &self,
        closing: bool,
        command: impl FnOnce(&mut Change, &mut Lines) -> Result<T, Halt>,
    ) -> Result<(T, Receipt), Halt> {
        let mut guard = self.inner.lock();
        if closing { self.log.check() } else { self.check() }?;
        let Inner { state, lines, session, checked, alarm, trigger } = &mut *guard;
        let mut tail = self.log.tail();
        let (skew_ms, now, start) = (checked.skew_ms, self.clock.read(checked), tail.end());
        let (space, aftermath) = (&self.log.space, Aftermath::default());
        let mut change =
            Change { state, session, tail: &mut tail, space, now, time: now.time(), aftermath };
        let stepped = now.skew_ms != skew_ms;
        if stepped {
            change.follow_clock(now.skew_ms.saturating_sub(skew_ms));
        }
        let result = command(&mut change, lines);
        upkeep::tidy(&mut change, lines);
        let Aftermath { deaths, wakers, behind, unattended, owed, fault, .. } = change.aftermath;
        if let Some(fault) = fault {
            // Still under the tail's lock, so the record that was refused is never written.
            self.log.poison(Error::invalid(format!("internal error: {fault}")));
        }
        let receipt = Receipt { end: tail.end(), gate: session.ids_reserved_at, behind, owed };
        let reclaim = trigger.fires(Churn { appended: tail.appended(), freed: state.freed_bytes });
        drop(tail);
        let deadline = state.next_deadline();
        let sooner = stepped || deadline < *alarm;
        *alarm = deadline.min(*alarm);
        let deleted = std::mem::take(&mut state.deleted);
        // The steps of a long job let waiting callers in between them.
        if owed >= crate::decide::STEP {
            MutexGuard::unlock_fair(guard)
        } else {
            drop(guard)
        }

        self.crew.ring_if(sooner, Chore::Deadlines);
        self.crew.ring_if(reclaim, Chore::Reclaim);
        if receipt.end > start && (unattended || self.durability == Durability::ProcessCrash) {
            self.log.sync_soon();
        }
        if !(deleted.is_empty() && wakers.is_empty() && deaths.is_empty()) {
            announce(deleted, wakers, deaths);
        }
        if fault.is_some() {
            self.log.check()?;
        }
        result.map(|result| (result, receipt))
    }

    /// Finishes what a change began, and waits until it is as safe as the durability promises.
    pub async fn confirm(self: &Arc<Self>, mode: Mode, mut receipt: Receipt) -> Result<()> {
        if !receipt.behind.is_empty() {
            Box::pin(self.pay(mode, &mut receipt)).await;
        }
        self.reach(mode, &receipt, receipt.end).await
    }

    /// Waits until a change has reached the OS, and `builds_on` is as safe as is promised.
    #[inline]
    pub fn reach(
        &self,
        mode: Mode,
        receipt: &Receipt,
        builds_on: Position,
    ) -> impl Future<Output = Result<()>> + use<'_> {
        self.log.reach(self.goal(receipt, builds_on), mode)
    }

    pub fn is_confirmed(&self, receipt: &Receipt) -> bool {
        self.log.has_reached(self.goal(receipt, receipt.end))
    }

    #[inline]
    fn goal(&self, receipt: &Receipt, builds_on: Position) -> Goal {
        let durable = match self.durability {
            Durability::PowerLoss => builds_on,
            Durability::ProcessCrash => receipt.gate,
        };
        Goal { written: receipt.end, durable }
    }
}

/// Does what must wait until the lock is free.
fn announce(deleted: Vec<Queue>, wakers: Vec<Waker>, deaths: Vec<(Arc<str>, MessageId, Reason)>) {
    drop(deleted);
    wake_all(wakers);
    for (queue, id, reason) in deaths {
        tracing::warn!(%queue, %id, %reason, "a message died");
    }
}

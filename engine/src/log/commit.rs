//! Group commit: who writes and syncs for whom, and waking those who wait.
//!
//! A blocking caller that finds no sync under way leads one, for everything appended so far. When
//! it is done, it wakes the callers that it covered, and one that it did not, to lead the next.
//! Async callers never lead; they ring for one of the store's threads. Writes go on during a sync.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::task::{Poll, Waker, ready};
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;

use super::Log;
use super::line::{Line, Waiter};
use super::mark::Mark;
use super::sync_times::SyncTimes;
use crate::bell::{Mode, block_on, wake_all};
use crate::{Error, Position, Result};

/// How long async callers may gather for a write.
const GATHER_WRITE: Duration = Duration::from_micros(30);
/// For a sync it is half of the last one's time, but no more than this.
const GATHER_SYNC: Duration = Duration::from_millis(3);

/// How far a caller needs the log to have come.
#[derive(Clone, Copy)]
pub(crate) struct Goal {
    /// To the OS.
    pub written: Position,
    /// To stable storage.
    pub durable: Position,
}

impl Goal {
    pub fn written(written: Position) -> Self {
        Self { written, durable: Position::default() }
    }

    pub fn durable(durable: Position) -> Self {
        Self { written: durable, durable }
    }
}

#[derive(Default)]
pub(super) struct Waiting {
    syncing: bool,
    for_write: Line,
    for_sync: Line,
    /// Readers that follow the durable end.
    watchers: Vec<Waker>,
    /// How far to sync for the changes that nobody waits for, and when.
    unattended: Position,
    sync_at: Option<Instant>,
    times: SyncTimes,
}

fn wake(waiters: Vec<Waiter>) {
    wake_all(waiters.into_iter().map(|waiter| waiter.waker));
}

impl Log {
    /// Waits until the log has come as far as `goal`.
    #[inline]
    pub fn reach(&self, goal: Goal, mode: Mode) -> impl Future<Output = Result<()>> + use<'_> {
        // A task may be polled for its other futures, and must not join the same line each time.
        let mut in_line: Option<(Waker, bool)> = None;
        std::future::poll_fn(move |context| {
            let (waker, for_sync) = (context.waker(), self.durable() < goal.durable);
            let same = |(known, line): &(Waker, bool)| *line == for_sync && known.will_wake(waker);
            if in_line.as_ref().is_some_and(same) && !self.has_reached(goal) && self.check().is_ok()
            {
                return Poll::Pending;
            }
            let polled = self.poll_reach(goal, mode, waker);
            if mode == Mode::Async && polled.is_pending() {
                in_line = Some((waker.clone(), for_sync));
            }
            polled
        })
    }

    #[inline]
    fn poll_reach(&self, goal: Goal, mode: Mode, waker: &Waker) -> Poll<Result<()>> {
        if self.durable() < goal.durable {
            ready!(self.poll_durable(goal, mode, waker))?;
        }
        match mode {
            _ if self.written() >= goal.written => Poll::Ready(Ok(())),
            Mode::Blocking => Poll::Ready(self.write_up_to(goal.written)),
            Mode::Async => self.poll_written(goal.written, waker),
        }
    }

    pub fn has_reached(&self, goal: Goal) -> bool {
        self.durable() >= goal.durable && self.written() >= goal.written
    }

    fn poll_written(&self, target: Position, waker: &Waker) -> Poll<Result<()>> {
        let mut waiting = self.waiting.lock();
        if self.written() >= target {
            return Poll::Ready(Ok(()));
        }
        self.check()?;
        waiting.for_write.waiters.push(Waiter {
            target,
            waker: waker.clone(),
            mode: Mode::Async,
            commits: true,
        });
        self.arrive(&mut waiting.for_write);
        drop(waiting);
        self.bells.write.ring();
        Poll::Pending
    }

    fn poll_durable(&self, goal: Goal, mode: Mode, waker: &Waker) -> Poll<Result<()>> {
        let (target, commits) = (goal.durable, goal.durable >= goal.written);
        while self.durable() < target {
            let mut waiting = self.waiting.lock();
            if self.durable() >= target {
                break;
            }
            let idle = !waiting.syncing;
            // A sync that is under way may still cover the target, whatever has failed since.
            if idle {
                self.check()?;
            }
            if commits {
                self.arrive(&mut waiting.for_sync);
            }
            if idle && mode == Mode::Blocking {
                self.lead_sync(waiting, commits.into());
                continue;
            }
            waiting.for_sync.waiters.push(Waiter { target, waker: waker.clone(), mode, commits });
            drop(waiting);
            if idle {
                self.bells.sync.ring();
            }
            return Poll::Pending;
        }
        Poll::Ready(Ok(()))
    }

    /// Makes everything appended so far durable.
    pub fn sync(&self) -> Result<()> {
        block_on(self.reach(Goal::durable(self.end()), Mode::Blocking))
    }

    /// Sees to it that a sync starts soon, for a change that nobody waits for.
    pub fn sync_soon(&self) {
        if !self.sync_planned.load(SeqCst) && !self.sync_planned.swap(true, SeqCst) {
            self.waiting.lock().sync_at = Some(Instant::now() + self.sync_delay);
            self.bells.sync.ring();
        }
    }

    /// Wakes `waker` when the log is durable past `position`, without asking for a sync.
    pub fn watch(&self, position: Position, waker: &Waker) {
        let mut waiting = self.waiting.lock();
        if self.durable() > position || self.check().is_err() {
            return waker.wake_by_ref();
        }
        if !waiting.watchers.iter().any(|known| known.will_wake(waker)) {
            waiting.watchers.push(waker.clone());
        }
    }

    /// The write that async callers are waiting for. Says whether there was one.
    pub fn write_for_others(&self) -> bool {
        let waiting = self.waiting.lock();
        let wanted = !waiting.for_write.waiters.is_empty();
        if wanted {
            self.gather(waiting, |waiting| &mut waiting.for_write);
            // An error wakes the waiters, who report it.
            let _ = self.write_up_to(self.end());
            self.wake_written();
        }
        wanted
    }

    /// The sync that async callers are waiting for, or that is planned for `now` or earlier. Says
    /// whether there was one, and when the next is planned.
    pub fn sync_for_others(&self, now: Option<Instant>) -> (bool, Option<Instant>) {
        let due = |at: &mut Instant| now.is_none_or(|now| *at <= now);
        let planned = self.waiting.lock().sync_at.take_if(due).is_some();
        if planned {
            // Cleared before the end is read, so that a later change plans a sync of its own.
            self.sync_planned.store(false, SeqCst);
        }
        let (end, pressing) = {
            let tail = self.tail();
            (tail.end(), tail.wants_sync())
        };
        let mut waiting = self.waiting.lock();
        if planned || pressing {
            waiting.unattended = end;
        }
        let wanted = !waiting.for_sync.waiters.is_empty() || self.lags(&waiting);
        let lead = wanted && !waiting.syncing;
        let next = waiting.sync_at;
        if lead {
            self.lead_sync(waiting, 0);
        }
        (lead, next)
    }

    /// Whether changes that nobody waits for are owed a sync.
    fn lags(&self, waiting: &Waiting) -> bool {
        self.durable() < waiting.unattended && self.check().is_ok()
    }

    fn wake_written(&self) {
        let mut waiting = self.waiting.lock();
        let reached = waiting.for_write.take_reached(self.written());
        if reached.len() > 1 {
            waiting.for_write.expect(reached.len(), Instant::now() + GATHER_WRITE);
        }
        drop(waiting);
        wake(reached);
    }

    /// Writes and syncs, for all who wait and for `own` more callers. No sync is under way.
    fn lead_sync(&self, mut waiting: MutexGuard<Waiting>, own: usize) {
        waiting.syncing = true;
        // One that only follows a change may itself be the caller who is expected.
        match own > 0 || waiting.for_sync.waiters.iter().any(|waiter| waiter.commits) {
            true => self.gather(waiting, |waiting| &mut waiting.for_sync),
            false => drop(waiting),
        }
        let synced = self.guarded(|| {
            let unsynced = self.write_for_sync()?;
            let started = Instant::now();
            unsynced.segments.iter().try_for_each(|segment| segment.file.sync())?;
            let ended = Instant::now();
            // The mark is only a witness, so the commit stands even if this write fails.
            let _ = Mark { durable: unsynced.end, ..self.mark }.write(&self.mark_file);
            Ok((unsynced.end, unsynced.appended, ended - started, ended))
        });
        let mut waiting = self.waiting.lock();
        waiting.syncing = false;
        if let Ok((target, appended, took, _)) = synced {
            self.synced_bytes.store(appended, Relaxed);
            self.durable.store(target.0, SeqCst);
            waiting.times.add(took);
        }
        let reached = if self.check().is_ok() { self.durable() } else { Position(u64::MAX) };
        let mut woken = waiting.for_sync.take_reached(reached);
        let lags = self.lags(&waiting);
        let left = &mut waiting.for_sync.waiters;
        // A blocking caller cannot be cancelled, so it is sure to come and lead.
        let leader = left.iter().position(|waiter| waiter.mode == Mode::Blocking);
        let unled = leader.is_none() && (lags || !left.is_empty());
        woken.splice(..0, leader.map(|place| left.remove(place)));
        if let Ok((_, _, took, ended)) = synced {
            let callers = own + woken.iter().filter(|waiter| waiter.commits).count();
            waiting.for_sync.expect(callers, ended + GATHER_SYNC.min(took / 2));
        }
        let watchers = std::mem::take(&mut waiting.watchers);
        drop(waiting);
        if unled {
            self.bells.sync.ring();
        }
        wake(woken);
        wake_all(watchers);
    }

    /// Wakes all who wait, and gives the error that every caller gets from now on: the first.
    pub(super) fn stop(&self, error: Error) -> Error {
        let error = self.failure.get_or_init(|| error).clone();
        self.dismiss_waiters();
        // That thread tells the callers who are waiting for messages.
        self.bells.write.ring();
        error
    }

    /// Wakes all who wait for the log, to find that it has stopped.
    pub fn dismiss_waiters(&self) {
        let mut waiting = self.waiting.lock();
        let mut all = std::mem::take(&mut waiting.for_write.waiters);
        all.append(&mut waiting.for_sync.waiters);
        let watchers = std::mem::take(&mut waiting.watchers);
        drop(waiting);
        wake(all);
        wake_all(watchers);
    }

    /// Returns when no sync is under way. The log has stopped, so none can follow.
    pub(super) fn await_idle(&self) {
        drop(block_on(self.reach(Goal::durable(Position(u64::MAX)), Mode::Async)));
    }

    pub fn sync_times(&self) -> SyncTimes {
        self.waiting.lock().times
    }
}

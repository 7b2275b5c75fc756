//! Group commit: getting drafts to the OS and to stable storage, and waking those who wait.
//!
//! A blocking caller that finds no sync under way leads one, for everything appended so far. When
//! it is done, it wakes the callers that it covered, and one that it did not, to lead the next.
//! Async callers never lead; they ring for one of the store's threads. Writes go on during a sync.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use super::frame::{FrameHeader, Stamp};
use super::mark::Mark;
use super::sync_times::SyncTimes;
use super::tail::Draft;
use super::{Log, Segment};
use crate::bell::{Mode, block_on, yield_now};
use crate::{Error, Position, Result};

#[derive(Default)]
pub(super) struct Writer {
    drafts: Vec<Draft>,
    /// The segments written to since the last sync began.
    dirty: Vec<Arc<Segment>>,
    appended: u64,
}

struct Waiter {
    target: Position,
    waker: Waker,
    mode: Mode,
}

#[derive(Default)]
pub(super) struct Waiting {
    syncing: bool,
    /// Counts the callers that have come to wait.
    arrivals: u64,
    /// How long the next sync, and the next write for async callers, may let callers gather.
    gather_sync: Duration,
    gather_write: Duration,
    for_write: Vec<Waiter>,
    for_sync: Vec<Waiter>,
    /// Readers that follow the durable end.
    watchers: Vec<Waker>,
    /// When to sync for the changes that nobody waits for.
    sync_at: Option<Instant>,
    times: SyncTimes,
}

fn take_reached(waiters: &mut Vec<Waiter>, reached: Position) -> Vec<Waiter> {
    waiters.extract_if(.., |waiter| waiter.target <= reached).collect()
}

fn wake(waiters: Vec<Waiter>) {
    waiters.into_iter().for_each(|waiter| waiter.waker.wake());
}

impl Log {
    /// Waits until the log up to `target` has reached the OS.
    pub async fn wait_written(&self, target: Position, mode: Mode) -> Result<()> {
        if self.written() >= target {
            return Ok(());
        }
        if mode == Mode::Blocking {
            return self.write_up_to(target);
        }
        std::future::poll_fn(|context| {
            let mut waiting = self.waiting.lock();
            if self.written() >= target {
                return Poll::Ready(Ok(()));
            }
            self.check()?;
            waiting.for_write.push(Waiter { target, waker: context.waker().clone(), mode });
            waiting.arrivals += 1;
            drop(waiting);
            self.bells.write.ring();
            Poll::Pending
        })
        .await
    }

    /// Waits until the log up to `target` is on stable storage.
    pub async fn wait_durable(&self, target: Position, mode: Mode) -> Result<()> {
        std::future::poll_fn(|context| self.poll_durable(target, mode, context.waker())).await
    }

    fn poll_durable(&self, target: Position, mode: Mode, waker: &Waker) -> Poll<Result<()>> {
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
            if idle && mode == Mode::Blocking {
                waiting.syncing = true;
                let patience = waiting.gather_sync;
                drop(waiting);
                self.lead_sync(patience);
                continue;
            }
            waiting.for_sync.push(Waiter { target, waker: waker.clone(), mode });
            waiting.arrivals += 1;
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
        block_on(self.wait_durable(self.end(), Mode::Blocking))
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
        let (wanted, patience) = {
            let waiting = self.waiting.lock();
            (!waiting.for_write.is_empty(), waiting.gather_write)
        };
        if wanted {
            self.gather(patience);
            // An error wakes the waiters, who report it.
            let _ = self.write_up_to(self.end());
        }
        wanted
    }

    /// After a commit that woke a crowd, lets those who are about to append do so, for as long as
    /// somebody does. Fewer and fuller commits leave the cores to the callers. A lone caller never
    /// comes here, and nobody sleeps.
    fn gather(&self, patience: Duration) {
        if patience.is_zero() {
            return;
        }
        let calls = || self.waiting.lock().arrivals;
        let (started, mut seen) = (Instant::now(), calls());
        while yield_now(calls) && started.elapsed() < patience {
            if std::mem::replace(&mut seen, calls()) == seen {
                break;
            }
        }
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
        if (planned || pressing) && self.durable() < end && self.check().is_ok() {
            let waker = Waker::noop().clone();
            waiting.for_sync.push(Waiter { target: end, waker, mode: Mode::Async });
        }
        let (lead, next) = (!waiting.syncing && !waiting.for_sync.is_empty(), waiting.sync_at);
        waiting.syncing |= lead;
        let patience = waiting.gather_sync;
        drop(waiting);
        if lead {
            self.lead_sync(patience);
        }
        (lead, next)
    }

    fn write_up_to(&self, target: Position) -> Result<()> {
        let mut writer = self.writer.lock();
        if self.written() < target {
            let written = self.guarded(|| self.write(&mut writer));
            drop(writer);
            self.wake_written();
            written?;
        }
        Ok(())
    }

    fn write(&self, writer: &mut Writer) -> Result<()> {
        let mut tail = self.tail();
        // Checked under the lock, as a change that went wrong stops the log before it lets go.
        self.check()?;
        tail.take(&mut writer.drafts);
        let end = tail.end();
        writer.appended = tail.appended();
        drop(tail);
        for Draft { segment, at, mut bytes, seal, has_blobs } in writer.drafts.drain(..) {
            let stamp = Stamp { epoch: self.epoch(), durable: self.durable(), seal };
            FrameHeader::write(&mut bytes, &segment.header, at.offset(), stamp);
            segment.file.write_at(&bytes, at.offset())?;
            if has_blobs {
                self.files.cache.lock().remember(at, bytes);
            }
            if !writer.dirty.last().is_some_and(|last| Arc::ptr_eq(last, &segment)) {
                writer.dirty.push(segment);
            }
        }
        self.written.store(end.0, SeqCst);
        Ok(())
    }

    fn wake_written(&self) {
        let mut waiting = self.waiting.lock();
        if waiting.for_write.is_empty() {
            return;
        }
        let reached = take_reached(&mut waiting.for_write, self.written());
        waiting.gather_write = Duration::from_micros(if reached.len() > 1 { 30 } else { 0 });
        drop(waiting);
        wake(reached);
    }

    /// Writes and syncs. The caller has set `syncing`.
    fn lead_sync(&self, patience: Duration) {
        self.gather(patience);
        let synced = self.guarded(|| {
            let mut writer = self.writer.lock();
            // The log must stop before the next writer gets the lock, or it would write on.
            self.guarded(|| self.write(&mut writer))?;
            let (dirty, target) = (std::mem::take(&mut writer.dirty), self.written());
            let appended = writer.appended;
            drop(writer);
            self.wake_written();
            let started = Instant::now();
            dirty.iter().try_for_each(|segment| segment.file.sync())?;
            let took = started.elapsed();
            // The mark is only a witness, so the commit stands even if this write fails.
            let _ = Mark { durable: target, ..self.mark }.write(&self.mark_file);
            Ok((target, appended, took))
        });
        let mut waiting = self.waiting.lock();
        waiting.syncing = false;
        if let Ok((target, appended, took)) = synced {
            self.synced_bytes.store(appended, Relaxed);
            self.durable.store(target.0, SeqCst);
            waiting.times.add(took);
        }
        let reached = if self.check().is_ok() { self.durable() } else { Position(u64::MAX) };
        let covered = take_reached(&mut waiting.for_sync, reached);
        let took = synced.as_ref().ok().filter(|_| covered.len() > 1).map(|(_, _, took)| *took);
        waiting.gather_sync = took.unwrap_or_default() / 2;
        let watchers = std::mem::take(&mut waiting.watchers);
        // A blocking caller cannot be cancelled, so it is sure to come and lead.
        let leader = waiting.for_sync.iter().find(|waiter| waiter.mode == Mode::Blocking);
        let leader = leader.map(|waiter| waiter.waker.clone());
        let unled = leader.is_none() && !waiting.for_sync.is_empty();
        drop(waiting);
        if unled {
            self.bells.sync.ring();
        }
        leader.into_iter().for_each(Waker::wake);
        wake(covered);
        watchers.into_iter().for_each(Waker::wake);
    }

    /// Wakes all who wait, and gives the error that every caller gets from now on: the first.
    pub(super) fn stop(&self, error: Error) -> Error {
        let error = self.failure.get_or_init(|| error).clone();
        let mut waiting = self.waiting.lock();
        let mut all = std::mem::take(&mut waiting.for_write);
        all.append(&mut waiting.for_sync);
        let watchers = std::mem::take(&mut waiting.watchers);
        drop(waiting);
        wake(all);
        watchers.into_iter().for_each(Waker::wake);
        // That thread tells the callers who are waiting for messages.
        self.bells.write.ring();
        error
    }

    /// Returns when no sync is under way. The log has stopped, so none can follow.
    pub(super) fn await_idle(&self) {
        drop(block_on(self.wait_durable(Position(u64::MAX), Mode::Async)));
    }

    pub fn sync_times(&self) -> SyncTimes {
        self.waiting.lock().times
    }
}

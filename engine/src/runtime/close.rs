//! Closing a store.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::Core;
use super::room::unless_full;
use crate::Result;
use crate::bell::in_waker;
use crate::decide::{Change, Halt, STEP};
use crate::state::entry::Ending;

impl Core {
    /// The first call closes the store. Later ones wait for it, and give the same result.
    ///
    /// A waker's own thread may be what the close has to wait for, so a new thread does the work.
    pub fn close(self: &Arc<Self>) -> Result<()> {
        // Under the lock, so that every change either sees this or is covered by the last sync.
        let inner = self.look();
        self.closed.store(true, SeqCst);
        drop(inner);
        if in_waker() {
            let core = self.clone();
            return self.spawn("close", move || core.close_or_log()).map(drop);
        }
        let close = || {
            self.dismiss_waiters();
            self.stop_threads();
            let tidied = self.tidy_up();
            let closed = self.log.close();
            self.await_reclaimer();
            self.log.files.folder.unlock();
            closed.and(tidied)
        };
        self.closing.lock().get_or_insert_with(close).clone()
    }

    /// Closes the store when there is no caller to tell of an error.
    pub fn close_or_log(self: &Arc<Self>) {
        if let Err(error) = self.close() {
            tracing::error!(%error, "the store did not close cleanly");
        }
    }

    fn tidy_up(&self) -> Result<()> {
        self.last_change(|change| {
            change.abandon_all(Ending::Released);
            Ok(())
        })?;
        let step = |change: &mut Change| {
            let due = change.state.due_queues(change.time);
            due.into_iter().try_fold(false, |more, queue| Ok(change.tick(queue)? == STEP || more))
        };
        let released = (|| {
            while self.last_change(step)? {}
            self.last_change(|change| match change.state.next_id {
                next_id if next_id < change.state.id_limit => change.limit_ids(next_id),
                _ => Ok(()),
            })?;
            // A program that runs briefly must not put off its checkpoint for ever.
            self.reclaim(true)
        })();
        // Without room, the next open ends the leases as a crash would; nothing is lost.
        unless_full(released)
    }

    fn last_change<T>(&self, command: impl Fn(&mut Change) -> Result<T, Halt>) -> Result<T> {
        loop {
            match self.try_change(true, |change, _| command(change)) {
                Ok((result, _)) => return Ok(result),
                Err(Halt::Room(need)) => self.make_room(need)?,
                Err(Halt::Error(error)) => return Err(error),
            }
        }
    }
}

//! Named consumers.

use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use parking_lot::Mutex;

use super::queue::FOREVER;
use super::store::check_new_name;
use super::twins;
use crate::bell::{Mode, block_on, wake_all};
use crate::decide::LeaseTerms;
use crate::runtime::seat::Seat;
use crate::runtime::{Origin, Patience, Request};
use crate::state::entry::Ending;
use crate::{Error, Few, Lease, Queue, Result, Store};

/// A named taker of a queue's messages, which holds no more than its prefetch limit at a time.
///
/// Idle consumers take turns. A lease counts against the limit until it is settled or dropped.
/// Dropping the consumer releases the leases that it still has out, without using their attempts.
///
/// ```
/// # let dir = tempfile::tempdir().unwrap();
/// # let jobs = walq::Store::open(dir.path())?.queue("jobs")?;
/// jobs.enqueue_batch(["a", "b"])?;
/// let consumer = jobs.consumer("mailer", 1)?;
/// let first = consumer.lease()?;
/// assert!(consumer.try_lease()?.is_none());
/// first.ack()?;
/// assert_eq!(consumer.lease()?.body(), b"b");
/// # Ok::<(), walq::Error>(())
/// ```
pub struct Consumer {
    origin: Arc<Origin>,
    seat: Arc<Seat>,
    /// The place in line of [`Consumer::poll_lease_batch`].
    polling: Mutex<Request<'static>>,
    _store: Store,
}

impl std::fmt::Debug for Consumer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Consumer").field(&self.name()).finish()
    }
}

impl Queue {
    /// Adds a consumer that holds up to `prefetch` leases. The name shows in the queue's stats.
    pub fn consumer(&self, name: &str, prefetch: usize) -> Result<Consumer> {
        check_new_name("consumer name", name)?;
        if prefetch == 0 {
            return Err(Error::invalid("a consumer's prefetch limit must be at least 1"));
        }
        let (core, queue) = (self.core().clone(), self.origin.queue.clone());
        let seat = Arc::new(Seat::new(name.into(), prefetch));
        let mut inner = core.look();
        core.check()?;
        inner.state.queue(queue.id).ok_or_else(|| queue.missing())?;
        inner.lines.add_consumer(queue.id, Arc::downgrade(&seat));
        drop(inner);
        let origin = Arc::new(Origin { core, queue, seat: Some(seat.clone()) });
        Ok(Consumer {
            polling: Mutex::new(Request::lasting(origin.clone())),
            origin,
            seat,
            _store: self.store(),
        })
    }
}

impl Consumer {
    /// Its name.
    pub fn name(&self) -> &str {
        &self.seat.name
    }

    /// Changes its limit. Leases that it holds beyond the new one stay valid.
    pub fn set_prefetch(&self, prefetch: usize) {
        self.seat.set_prefetch(prefetch);
    }

    twins! {
        /// Waits until it has room and its turn comes, and leases a message.
        fn lease / lease_async(&self) -> Result<Lease> {
            |mode| self.origin.lease(mode)
        }
        dropped: "no message is lost and no attempt is used."

        /// Leases a message if it has room, and one is ready for which no other consumer waits.
        fn try_lease / try_lease_async(&self) -> Result<Option<Lease>> {
            |mode| self.origin.try_lease(mode, Patience::None)
        }
        dropped: "no message is lost and no attempt is used."

        /// As [`lease`](Self::lease), but takes up to `max` messages, as far as it has room.
        fn lease_batch / lease_batch_async(&self, max: usize) -> Result<Vec<Lease>> {
            |mode| self.origin.lease_batch(mode, max, FOREVER)
        }
        dropped: "no message is lost and no attempt is used."
    }

    /// As [`lease`](Self::lease), but gives `None` after `timeout`.
    pub fn lease_timeout(&self, timeout: Duration) -> Result<Option<Lease>> {
        self.origin.lease_timeout(timeout)
    }

    /// For a thread with an event loop of its own: leases what it can now, up to `max` messages or
    /// until they come to `max_bytes`, and does the I/O for that on this thread.
    ///
    /// If it gives none, the consumer stays in line and `waker` is woken when its turn comes. The
    /// caller must then poll again or call [`stop_waiting`](Self::stop_waiting).
    pub fn poll_lease_batch(
        &self,
        waker: &Waker,
        max: usize,
        max_bytes: usize,
    ) -> Result<Vec<Lease>> {
        let usual = self.origin.terms(max);
        let terms = LeaseTerms { max_bytes: max_bytes.min(usual.max_bytes), ..usual };
        let (mut request, mut taken) = (self.polling.lock(), Few::new());
        loop {
            block_on(request.take(Mode::Blocking, terms, Patience::None, &mut taken))?;
            if !taken.is_empty() || max == 0 || !request.has_turn(waker) {
                return Ok(Lease::hand_over_all(taken));
            }
        }
    }

    /// Gives up the place in line that [`poll_lease_batch`](Self::poll_lease_batch) took.
    pub fn stop_waiting(&self) {
        self.polling.lock().leave();
    }

    /// Takes no more messages: its calls, waiting ones too, give [`Error::Closed`]. The leases that
    /// it holds stay valid.
    pub fn stop(&self) {
        // Under the store's lock, so that no call is between finding room and joining the line.
        let wakers = {
            let _inner = self.origin.core.look();
            self.seat.stop()
        };
        self.stop_waiting();
        wake_all(wakers);
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        self.stop_waiting();
        let Origin { core, queue, .. } = &*self.origin;
        core.look().lines.remove_consumer(queue.id, &Arc::downgrade(&self.seat));
        core.abandon(self.seat.take_held(), Ending::Released);
    }
}

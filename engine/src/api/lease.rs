//! A leased message.

use std::fmt::{self, Display};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::twins;
use crate::bell::{Mode, block_on};
use crate::runtime::{Core, Delivery};
use crate::state::entry::Ending;
use crate::time::Time;
use crate::{Death, Error, Few, MessageId, Outcome, Result, Token};

/// One attempt at one message, which no one else gets until the lease's deadline.
///
/// End it with [`ack`](Self::ack), [`nack`](Self::nack), [`reject`](Self::reject) or
/// [`release`](Self::release). Each gives [`Error::LeaseLost`] and changes nothing if the lease
/// has already ended. Dropping it is a nack that does not wait.
///
/// ```
/// # let dir = tempfile::tempdir().unwrap();
/// # let jobs = walq::Store::open(dir.path())?.queue("jobs")?;
/// # jobs.enqueue("17")?;
/// let lease = jobs.lease()?;
/// match String::from_utf8_lossy(lease.body()).parse::<u32>() {
///     Ok(_photo) => lease.ack()?,
///     Err(error) => lease.reject(error)?,
/// }
/// # Ok::<(), walq::Error>(())
/// ```
#[must_use = "dropping a lease fails its attempt"]
pub struct Lease {
    delivery: Delivery,
    /// The deadline, if it was moved.
    extended: Option<Time>,
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Lease");
        fields
            .field("queue", &self.queue())
            .field("id", &self.id())
            .field("attempt", &self.attempt());
        fields.finish_non_exhaustive()
    }
}

impl Lease {
    /// From here on, the caller has seen the message, and dropping it fails its attempt.
    #[inline]
    pub(super) fn hand_over(mut delivery: Delivery) -> Self {
        delivery.ending = Some(Ending::Dropped);
        Self { delivery, extended: None }
    }

    pub(super) fn hand_over_all(deliveries: Few<Delivery>) -> Vec<Self> {
        deliveries.into_iter().map(Self::hand_over).collect()
    }

    #[inline]
    fn core(&self) -> &Arc<Core> {
        &self.delivery.origin().core
    }

    pub(super) fn disarm(&mut self) {
        self.delivery.ending = None;
    }

    /// Its token, if it is a lease of this store.
    #[inline]
    pub(super) fn token_in(&self, core: &Arc<Core>) -> Result<Token> {
        match Arc::ptr_eq(self.core(), core) {
            true => Ok(self.token()),
            // It may be of this directory, opened before. Either way, it does not hold here.
            false if self.core().is_closed() => {
                Ok(Token { serial: !self.token().serial, ..self.token() })
            }
            false => Err(Error::invalid("the lease belongs to another store")),
        }
    }

    /// The message's id.
    pub fn id(&self) -> MessageId {
        self.delivery.entry().id
    }

    /// The message's body.
    #[inline]
    pub fn body(&self) -> &[u8] {
        self.delivery.stored().parts().body
    }

    /// Which attempt this is. The first is 1.
    pub fn attempt(&self) -> u32 {
        self.delivery.entry().attempts
    }

    /// Whether the message has been delivered before, even if that attempt was not counted.
    pub fn redelivered(&self) -> bool {
        self.delivery.entry().delivered
    }

    /// The name of the message's queue.
    pub fn queue(&self) -> &str {
        &self.delivery.origin().queue.name
    }

    /// Names this lease for [`Store::settle`](crate::Store::settle) and
    /// [`Store::extend`](crate::Store::extend). Dropping the lease still ends it.
    pub fn token(&self) -> Token {
        self.delivery.token()
    }

    /// When the lease ends by itself.
    pub fn deadline(&self) -> SystemTime {
        self.extended.unwrap_or(self.delivery.entry().at).into()
    }

    /// The message's key.
    pub fn key(&self) -> Option<&str> {
        self.delivery.envelope().key.as_deref()
    }

    /// The message's group.
    pub fn group(&self) -> Option<&str> {
        self.delivery.envelope().group.as_deref()
    }

    /// The message's priority.
    pub fn priority(&self) -> u8 {
        self.delivery.entry().priority
    }

    /// The message's own TTL.
    pub fn ttl(&self) -> Option<Duration> {
        self.delivery.entry().ttl()
    }

    /// When the message entered the queue.
    pub fn enqueued_at(&self) -> SystemTime {
        self.delivery.entry().enqueued.into()
    }

    /// The value of the first header with this name.
    pub fn header(&self, name: &str) -> Option<&[u8]> {
        self.headers().iter().find(|(known, _)| known == name).map(|(_, value)| value.as_slice())
    }

    /// The message's headers, in the order in which they were added.
    pub fn headers(&self) -> &[(String, Vec<u8>)] {
        &self.delivery.envelope().headers
    }

    /// The message's opaque properties.
    pub fn properties(&self) -> &[u8] {
        &self.delivery.envelope().properties
    }

    /// The exchange that the message came through; empty if it was enqueued.
    pub fn exchange(&self) -> &str {
        self.delivery.envelope().route(self.queue()).0
    }

    /// The routing key that the message came under; the queue's name if it was enqueued.
    pub fn routing_key(&self) -> &str {
        self.delivery.envelope().route(self.queue()).1
    }

    /// The message's deaths in queues with a dead-letter exchange, newest first.
    pub fn deaths(&self) -> &[Death] {
        &self.delivery.envelope().deaths
    }

    twins! {
        /// The message is done, and gone.
        fn ack / ack_async(move self) -> Result<()> {
            |mode| self.end(mode, Outcome::Ack)
        }
        dropped: "either this takes effect or the lease is dropped, which fails its attempt. Once it has \
            been polled, it takes effect unless it had to wait for disk space."

        /// The attempt failed. The message waits out its backoff, or dies as `max_attempts` if
        /// this was its last. The first 4 KiB of `error` are kept.
        fn nack / nack_async(move self, error: impl Display) -> Result<()> {
            |mode| self.end(mode, Outcome::Nack(error.to_string()))
        }
        dropped: "the attempt fails all the same, but perhaps without this error."

        /// The message can never succeed, and dies at once as `rejected`.
        fn reject / reject_async(move self, error: impl Display) -> Result<()> {
            |mode| self.end(mode, Outcome::Reject(error.to_string()))
        }
        dropped: "either this takes effect or the lease is dropped, which fails its attempt. Once it has \
            been polled, it takes effect unless it had to wait for disk space."

        /// The message goes back, and this attempt is not counted.
        fn release / release_async(move self) -> Result<()> {
            |mode| self.end(mode, Outcome::Release)
        }
        dropped: "either this takes effect or the lease is dropped, which fails its attempt. Once it has \
            been polled, it takes effect unless it had to wait for disk space."

        /// As [`release`](Self::release), but the message is not delivered again for `delay`.
        fn release_after / release_after_async(move self, delay: Duration) -> Result<()> {
            |mode| self.end(mode, Outcome::ReleaseAfter(delay))
        }
        dropped: "either this takes effect or the lease is dropped, which fails its attempt. Once it has \
            been polled, it takes effect unless it had to wait for disk space."

        /// Ends the lease in the given way.
        fn settle / settle_async(move self, outcome: Outcome) -> Result<()> {
            |mode| self.end(mode, outcome)
        }
        dropped: "either this takes effect or the lease is dropped, which fails its attempt. Once it has \
            been polled, it takes effect unless it had to wait for disk space."
    }

    /// Moves the deadline to `time` from now. It does not wait for a sync.
    pub fn extend(&mut self, time: Duration) -> Result<()> {
        block_on(self.prolong(Mode::Blocking, time))
    }

    /// As [`extend`](Self::extend), on any executor. If the future is dropped, the deadline has
    /// moved or it has not.
    pub async fn extend_async(&mut self, time: Duration) -> Result<()> {
        self.prolong(Mode::Async, time).await
    }

    async fn prolong(&mut self, mode: Mode, time: Duration) -> Result<()> {
        self.extended = Some(self.core().extend(mode, self.token(), Some(time), false).await?);
        Ok(())
    }

    /// Turns the lease into a token with which any process can settle it. It then lasts until its
    /// deadline, even across restarts.
    ///
    /// ```
    /// # let dir = tempfile::tempdir().unwrap();
    /// # let store = walq::Store::open(dir.path())?;
    /// # let jobs = store.queue("jobs")?;
    /// # jobs.enqueue("job")?;
    /// let token = jobs.lease()?.detach()?;
    /// store.close()?;
    ///
    /// walq::Store::open(dir.path())?.ack(token)?;
    /// # Ok::<(), walq::Error>(())
    /// ```
    pub fn detach(self) -> Result<Token> {
        block_on(self.core().extend(Mode::Blocking, self.token(), None, true))?;
        Ok(self.token())
    }

    async fn end(mut self, mode: Mode, outcome: Outcome) -> Result<()> {
        let (lost, receipt) = self.core().record_settle(mode, &[self.token()], &outcome).await?;
        self.disarm();
        self.core().confirm(mode, receipt).await?;
        if lost.is_empty() { Ok(()) } else { Err(Error::LeaseLost) }
    }
}

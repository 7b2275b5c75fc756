//! A queue: enqueueing and leasing.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::twins;
use crate::bell::{Mode, block_on, block_on_with_alarm};
use crate::decide::{Change, Halt, LeaseTerms, Rules, To};
use crate::envelope::Prepared;
use crate::ids::QueueRef;
use crate::limits::LEASE_BATCH;
use crate::runtime::{Core, Origin, Patience, Request, describe};
use crate::{
    Enqueued, Error, Few, Lease, MessageId, MessageInfo, Outcome, Payload, Result, Store, Token,
};

/// A handle to one queue of a [`Store`]. It keeps the store open.
///
/// ```
/// # let dir = tempfile::tempdir().unwrap();
/// # let store = walq::Store::open(dir.path())?;
/// let jobs = store.queue("jobs")?;
/// let sent = jobs.enqueue("resize photo 17")?;
///
/// let lease = jobs.lease()?;
/// assert_eq!((lease.id(), lease.body()), (sent.id, &b"resize photo 17"[..]));
/// lease.ack()?;
/// # Ok::<(), walq::Error>(())
/// ```
#[derive(Clone)]
pub struct Queue {
    pub(super) store: Store,
    pub(crate) origin: Arc<Origin>,
}

impl std::fmt::Debug for Queue {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Queue").field(&self.name()).finish()
    }
}

pub(super) const FOREVER: Patience = Patience::Until(None);

impl Origin {
    pub(super) fn terms(&self, max: usize) -> LeaseTerms {
        let (max, max_bytes) = (max.min(LEASE_BATCH), self.core.limits.batch_bytes);
        LeaseTerms { max, max_bytes, time: None, detached: false }
    }

    pub(super) async fn lease_batch(
        self: &Arc<Self>,
        mode: Mode,
        max: usize,
        patience: Patience,
    ) -> Result<Vec<Lease>> {
        let mut taken = Few::new();
        Request::new(self).take(mode, self.terms(max), patience, &mut taken).await?;
        Ok(Lease::hand_over_all(taken))
    }

    pub(super) async fn try_lease(
        self: &Arc<Self>,
        mode: Mode,
        patience: Patience,
    ) -> Result<Option<Lease>> {
        let mut taken = Few::new();
        Request::new(self).take(mode, self.terms(1), patience, &mut taken).await?;
        Ok(taken.pop().map(Lease::hand_over))
    }

    pub(super) async fn lease(self: &Arc<Self>, mode: Mode) -> Result<Lease> {
        self.try_lease(mode, FOREVER).await?.ok_or(Error::Closed)
    }

    pub(super) fn lease_timeout(self: &Arc<Self>, timeout: Duration) -> Result<Option<Lease>> {
        let deadline = Instant::now().checked_add(timeout);
        let lease = self.try_lease(Mode::Blocking, Patience::Until(deadline));
        block_on_with_alarm(std::pin::pin!(lease), deadline)
    }
}

impl Queue {
    pub(crate) fn new(store: Store, queue: QueueRef) -> Self {
        Self { origin: Arc::new(Origin { core: store.core().clone(), queue, seat: None }), store }
    }

    pub(super) fn core(&self) -> &Arc<Core> {
        &self.origin.core
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.origin.queue.name
    }

    /// The store that holds it.
    pub fn store(&self) -> Store {
        self.store.clone()
    }

    twins! {
        /// Adds a message, and returns when it is as safe as the
        /// [`Durability`](crate::Durability) promises.
        ///
        /// # Errors
        ///
        /// [`Error::Full`] or [`Error::QueueFull`] without room, [`Error::TooLarge`] past a limit,
        /// and [`Error::KeyConflict`] if its key stands for a different body.
        fn enqueue / enqueue_async(&self, message: impl Payload) -> Result<Enqueued> {
            |mode| self.send_one(mode, &[self.prepare(message, &mut 0)?])
        }
        dropped: "the message is enqueued wholly or not at all. A key makes it safe to try again."

        /// Adds messages, all or none, for the price of one sync.
        ///
        /// ```
        /// # let dir = tempfile::tempdir().unwrap();
        /// # let jobs = walq::Store::open(dir.path())?.queue("jobs")?;
        /// let sent = jobs.enqueue_batch(["first", "second"])?;
        /// assert!(sent[0].id < sent[1].id);
        /// # Ok::<(), walq::Error>(())
        /// ```
        ///
        /// # Errors
        ///
        /// As [`enqueue`](Self::enqueue).
        fn enqueue_batch / enqueue_batch_async(&self, messages: impl IntoIterator<Item: Payload>) -> Result<Vec<Enqueued>> {
            |mode| self.send_all(mode, &self.prepare_all(messages)?)
        }
        dropped: "the batch is enqueued wholly or not at all."

        /// Waits for a message and leases it.
        ///
        /// # Errors
        ///
        /// [`Error::Closed`] or [`Error::NoQueue`] if the store closes or the queue is deleted.
        fn lease / lease_async(&self) -> Result<Lease> {
            |mode| self.origin.lease(mode)
        }
        dropped: "no message is lost and no attempt is used."

        /// Leases a message if one is ready.
        fn try_lease / try_lease_async(&self) -> Result<Option<Lease>> {
            |mode| self.origin.try_lease(mode, Patience::None)
        }
        dropped: "no message is lost and no attempt is used."

        /// Waits for a message, then leases as [`try_lease_batch`](Self::try_lease_batch) does.
        fn lease_batch / lease_batch_async(&self, max: usize) -> Result<Vec<Lease>> {
            |mode| self.origin.lease_batch(mode, max, FOREVER)
        }
        dropped: "no message is lost and no attempt is used."

        /// Leases up to `max` ready messages. It stops at 65,536, and at the store's batch limit.
        fn try_lease_batch / try_lease_batch_async(&self, max: usize) -> Result<Vec<Lease>> {
            |mode| self.origin.lease_batch(mode, max, Patience::None)
        }
        dropped: "no message is lost and no attempt is used."

        /// Acks the leases that still hold, for the price of one sync, and names those that were
        /// lost.
        ///
        /// ```
        /// # let dir = tempfile::tempdir().unwrap();
        /// # let jobs = walq::Store::open(dir.path())?.queue("jobs")?;
        /// # jobs.enqueue_batch(["first", "second"])?;
        /// let leases = jobs.try_lease_batch(256)?;
        /// let lost = jobs.ack_batch(leases)?;
        /// assert!(lost.is_empty());
        /// # Ok::<(), walq::Error>(())
        /// ```
        fn ack_batch / ack_batch_async(&self, leases: impl IntoIterator<Item = Lease>) -> Result<Vec<MessageId>> {
            |mode| self.ack_all(mode, Vec::from_iter(leases))
        }
        dropped: "each lease is either acked or dropped, which fails its attempt."
    }

    /// As [`lease`](Self::lease), but gives `None` after `timeout`.
    pub fn lease_timeout(&self, timeout: Duration) -> Result<Option<Lease>> {
        self.origin.lease_timeout(timeout)
    }

    /// Leases up to `max` ready messages for `time`, or for the queue's lease time, as
    /// [detached](Lease::detach) leases.
    pub fn lease_detached(
        &self,
        max: usize,
        time: Option<Duration>,
    ) -> Result<Vec<(Token, MessageInfo)>> {
        if time.is_some_and(|time| time.is_zero()) {
            return Err(Error::invalid("the lease time must be above zero"));
        }
        let terms = LeaseTerms { time, detached: true, ..self.origin.terms(max) };
        let (mut request, mut deliveries) = (Request::new(&self.origin), Few::new());
        block_on(request.take(Mode::Blocking, terms, Patience::None, &mut deliveries))?;
        let errors =
            self.origin.errors_of(deliveries.iter().map(|delivery| delivery.entry().id))?;
        let detach = |(mut delivery, error): (crate::runtime::Delivery, _)| {
            delivery.ending = None;
            (delivery.token(), describe(self.name(), delivery.entry(), &delivery.stored(), error))
        };
        Ok(deliveries.into_iter().zip(errors).map(detach).collect())
    }

    #[inline(always)]
    fn prepare<'a>(&self, message: impl Payload + 'a, total: &mut usize) -> Result<Prepared<'a>> {
        Prepared::checked(message, None, &self.core().limits, total)
    }

    fn prepare_all<'a>(
        &self,
        messages: impl IntoIterator<Item: Payload + 'a>,
    ) -> Result<Vec<Prepared<'a>>> {
        let (messages, mut total) = (messages.into_iter(), 0);
        let mut prepared = Vec::with_capacity(messages.size_hint().0.min(LEASE_BATCH));
        for message in messages {
            prepared.push(self.prepare(message, &mut total)?);
        }
        Ok(prepared)
    }

    async fn send_one(&self, mode: Mode, message: &[Prepared<'_>; 1]) -> Result<Enqueued> {
        self.core().commit(mode, |change| Ok(self.send(change, message)?[0])).await
    }

    async fn send_all(&self, mode: Mode, messages: &[Prepared<'_>]) -> Result<Vec<Enqueued>> {
        self.core().commit(mode, |change| self.send(change, messages).map(Few::into_vec)).await
    }

    /// Gives one result for each message.
    fn send(&self, change: &mut Change, messages: &[Prepared]) -> Result<Few<Enqueued>, Halt> {
        let messages = messages.iter().map(|message| (To::Queue(&self.origin.queue), message));
        let plan = change.plan(messages, Rules::default(), 0)?;
        Ok(change.send(&plan))
    }

    async fn ack_all(&self, mode: Mode, mut leases: Vec<Lease>) -> Result<Vec<MessageId>> {
        let mut tokens = Vec::with_capacity(leases.len());
        for lease in &leases {
            tokens.push(lease.token_in(self.core())?);
        }
        let (lost, receipt) = self.core().record_settle(mode, &tokens, &Outcome::Ack).await?;
        leases.iter_mut().for_each(Lease::disarm);
        drop(leases);
        self.core().confirm(mode, receipt).await?;
        Ok(lost.iter().map(Token::id).collect())
    }
}

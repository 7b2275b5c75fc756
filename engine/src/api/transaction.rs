//! Transactions, and changes that are not waited for at once.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use super::twins;
use crate::bell::{Mode, block_on};
use crate::decide::{Change, Halt, Rules, To, settle_bytes};
use crate::envelope::{Envelope, Prepared};
use crate::ids::QueueRef;
use crate::limits::{ERROR_BYTES, LEASE_BATCH, check_name};
use crate::runtime::{Core, Receipt};
use crate::{Enqueued, Error, Lease, Message, Outcome, Queue, Result, Store, Token};

/// Acks and enqueues, across queues, that happen entirely or not at all. So a stage of a pipeline
/// hands on its result exactly once.
///
/// Nothing happens until [`commit`](Self::commit), which also reports any step that was invalid.
/// If it fails or is dropped, so are its leases, which fails their attempts.
///
/// ```
/// # let dir = tempfile::tempdir().unwrap();
/// # let store = walq::Store::open(dir.path())?;
/// # let (orders, shipments) = (store.queue("orders")?, store.queue("shipments")?);
/// # orders.enqueue("order 42")?;
/// let order = orders.lease()?;
/// let mut step = store.transaction();
/// step.enqueue(&shipments, "ship order 42").ack(order);
/// step.commit()?;
/// # assert_eq!((orders.stats().leased, shipments.stats().ready), (0, 1));
/// # Ok::<(), walq::Error>(())
/// ```
#[must_use = "a transaction does nothing until it is committed"]
pub struct Transaction {
    core: Arc<Core>,
    sends: Vec<(Target, Prepared<'static>)>,
    settles: Vec<(Token, Outcome)>,
    leases: Vec<Lease>,
    bytes: usize,
    allow_unroutable: bool,
    allow_lost: bool,
    invalid: Option<Error>,
}

enum Target {
    Queue(QueueRef),
    Exchange(String, String),
}

impl std::fmt::Debug for Transaction {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut fields = f.debug_struct("Transaction");
        fields
            .field("messages", &self.sends.len())
            .field("leases", &self.settles.len())
            .finish_non_exhaustive()
    }
}

impl Store {
    /// Begins a transaction.
    pub fn transaction(&self) -> Transaction {
        Transaction {
            core: self.core().clone(),
            sends: Vec::new(),
            settles: Vec::new(),
            leases: Vec::new(),
            bytes: 0,
            allow_unroutable: false,
            allow_lost: false,
            invalid: None,
        }
    }
}

impl Transaction {
    fn step(&mut self, step: impl FnOnce(&mut Self) -> Result<()>) -> &mut Self {
        if self.invalid.is_none() {
            self.invalid = step(self).err();
        }
        self
    }

    fn add(&mut self, target: Target, message: Message) -> Result<()> {
        let route = match &target {
            Target::Queue(_) => None,
            Target::Exchange(name, routing_key) => Envelope::route_of(name, routing_key),
        };
        self.sends
            .push((target, Prepared::checked(message, route, &self.core.limits, &mut self.bytes)?));
        Ok(())
    }

    /// Adds a message to a queue.
    pub fn enqueue(&mut self, queue: &Queue, message: impl Into<Message>) -> &mut Self {
        self.step(|this| match Arc::ptr_eq(&this.core, queue.core()) {
            true => this.add(Target::Queue(queue.origin.queue.clone()), message.into()),
            false => Err(Error::invalid("the queue belongs to another store")),
        })
    }

    /// Publishes a message, as [`Store::publish`] does.
    pub fn publish(
        &mut self,
        exchange: &str,
        routing_key: &str,
        message: impl Into<Message>,
    ) -> &mut Self {
        self.step(|this| {
            check_name("routing key", routing_key)?;
            this.add(Target::Exchange(exchange.into(), routing_key.into()), message.into())
        })
    }

    /// Acks a lease.
    pub fn ack(&mut self, lease: Lease) -> &mut Self {
        self.settle(lease, Outcome::Ack)
    }

    /// Ends a lease in the given way.
    pub fn settle(&mut self, lease: Lease, outcome: Outcome) -> &mut Self {
        let token = lease.token_in(&self.core);
        self.leases.push(lease);
        self.step(|this| this.add_settle(token?, outcome))
    }

    /// Ends a lease by its token. If the transaction fails, that lease stays as it was.
    pub fn settle_token(&mut self, token: Token, outcome: Outcome) -> &mut Self {
        self.step(|this| this.add_settle(token, outcome))
    }

    fn add_settle(&mut self, token: Token, outcome: Outcome) -> Result<()> {
        self.core.limits.add_to_batch(&mut self.bytes, settle_bytes(&outcome, ERROR_BYTES))?;
        if self.settles.len() == LEASE_BATCH {
            return Err(Error::invalid("a transaction settles at most 65,536 leases"));
        }
        self.settles.push((token, outcome));
        Ok(())
    }

    /// A published message that matches no queue is left out, rather than [`Error::NoRoute`].
    pub fn allow_unroutable(&mut self) -> &mut Self {
        self.allow_unroutable = true;
        self
    }

    /// A lease that has ended is left out, rather than [`Error::LeaseLost`].
    pub fn allow_lost(&mut self) -> &mut Self {
        self.allow_lost = true;
        self
    }

    twins! {
        /// Carries out all the steps, and gives a result for each message in each queue, in order.
        ///
        /// # Errors
        ///
        /// [`Error::LeaseLost`] if any lease has ended, and whatever an enqueue or a publish gives.
        fn commit / commit_async(move self) -> Result<Vec<Enqueued>> {
            |mode| self.commit_as(mode)
        }
        dropped: "the transaction happens wholly or not at all."

        /// As [`commit`](Self::commit), but does not wait for the disk. The transaction takes its
        /// place in the log at once, and is confirmed when the [`Pending`] says so.
        fn submit / submit_async(move self) -> Result<Pending> {
            |mode| self.submit_as(mode)
        }
        dropped: "the transaction happens wholly or not at all."
    }

    pub(super) async fn commit_as(mut self, mode: Mode) -> Result<Vec<Enqueued>> {
        let (enqueued, receipt) = self.record(mode).await?;
        self.core.confirm(mode, receipt).await.map(|()| enqueued)
    }

    async fn submit_as(mut self, mode: Mode) -> Result<Pending> {
        let (enqueued, receipt) = self.record(mode).await?;
        self.core.log.sync_soon();
        Ok(Pending { core: self.core, enqueued, receipt, waiting: None })
    }

    async fn record(&mut self, mode: Mode) -> Result<(Vec<Enqueued>, Receipt)> {
        self.invalid.take().map_or(Ok(()), Err)?;
        let recorded = self.core.change(mode, |change, _| self.decide(change)).await?;
        self.leases.iter_mut().for_each(Lease::disarm);
        self.leases.clear();
        Ok(recorded)
    }

    fn decide(&self, change: &mut Change) -> Result<Vec<Enqueued>, Halt> {
        let mut held: Vec<_> =
            self.settles.iter().filter(|(token, _)| change.held(*token).is_some()).collect();
        // Of two steps that name the same lease, the second finds it ended.
        held.sort_by_key(|(token, _)| *token);
        held.dedup_by_key(|(token, _)| *token);
        if held.len() < self.settles.len() && !self.allow_lost {
            return Err(Error::LeaseLost.into());
        }
        let acks =
            held.iter().filter(|(_, outcome)| *outcome == Outcome::Ack && !self.sends.is_empty());
        let (acked, limit) = (Vec::from_iter(acks.map(|(token, _)| *token)), change.error_limit());
        let sends = self.sends.iter().map(|(target, message)| match target {
            Target::Queue(queue) => (To::Queue(queue), message),
            Target::Exchange(name, routing_key) => (To::Exchange { name, routing_key }, message),
        });
        let rules =
            Rules { allow_unroutable: self.allow_unroutable, acked: &acked, ..Rules::default() };
        let plan = change.plan(
            sends,
            rules,
            held.iter().map(|(_, outcome)| settle_bytes(outcome, limit)).sum(),
        )?;
        change.settle(self.settles.iter().map(|(token, outcome)| (*token, outcome)), limit);
        Ok(change.send(&plan).into_vec())
    }
}

/// A transaction that has its place in the log and may not be confirmed yet. Await it, or call
/// [`wait`](Self::wait). When one is confirmed, so are all that were submitted before it.
///
/// If it is dropped, the transaction is synced within a few milliseconds all the same.
///
/// ```
/// # let dir = tempfile::tempdir().unwrap();
/// # let store = walq::Store::open(dir.path())?;
/// # let jobs = store.queue("jobs")?;
/// let submit = |body: &str| {
///     let mut step = store.transaction();
///     step.enqueue(&jobs, body);
///     step.submit()
/// };
/// let (first, second) = (submit("first")?, submit("second")?);
/// second.wait()?;
/// assert!(first.is_done());
/// # Ok::<(), walq::Error>(())
/// ```
pub struct Pending {
    core: Arc<Core>,
    enqueued: Vec<Enqueued>,
    receipt: Receipt,
    waiting: Option<Pin<Box<dyn Future<Output = Result<()>> + Send>>>,
}

impl std::fmt::Debug for Pending {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Pending").field("done", &self.is_done()).finish_non_exhaustive()
    }
}

impl Pending {
    /// What the transaction's messages will have become once it is confirmed. Until then, a crash
    /// may lose them and give their ids to others.
    pub fn enqueued(&self) -> &[Enqueued] {
        &self.enqueued
    }

    /// Whether [`wait`](Self::wait) would not have to wait for a sync: it is confirmed, or failed.
    pub fn is_done(&self) -> bool {
        self.core.is_confirmed(&self.receipt) || self.core.log.check().is_err()
    }

    /// Waits until it is confirmed, doing the sync on this thread if no other is.
    pub fn wait(self) -> Result<Vec<Enqueued>> {
        block_on(self.core.confirm(Mode::Blocking, self.receipt)).map(|()| self.enqueued)
    }
}

impl Future for Pending {
    type Output = Result<Vec<Enqueued>>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { core, enqueued, receipt, waiting } = self.get_mut();
        let confirm = waiting.get_or_insert_with(|| {
            let (core, receipt) = (core.clone(), receipt.clone());
            Box::pin(async move { core.confirm(Mode::Async, receipt).await })
        });
        let confirmed = std::task::ready!(confirm.as_mut().poll(context));
        *waiting = None;
        Poll::Ready(confirmed.map(|()| std::mem::take(enqueued)))
    }
}

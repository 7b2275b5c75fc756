//! The store.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use super::twins;
use crate::bell::{Mode, block_on};
use crate::decide::{Change, Imported, settle_bytes};
use crate::ids::QueueRef;
use crate::limits::{ERROR_BYTES, check_name};
use crate::log::SYNC_BOUNDS;
use crate::runtime::{Core, Receipt};
use crate::time::Time;
use crate::{
    Error, MessageId, MessageInfo, Options, Outcome, Queue, QueueConfig, Recovery, Result, Select,
    StoreStats, Token,
};

/// A directory of queues that share one log. Clones are handles to the same store, and dropping
/// the last one, queues and consumers included, closes it.
///
/// ```
/// # let dir = tempfile::tempdir().unwrap();
/// let store = walq::Store::open(dir.path())?;
/// store.queue("jobs")?.enqueue("resize photo 17")?;
/// store.close()?;
///
/// let store = walq::Store::open(dir.path())?;
/// assert_eq!(store.queue("jobs")?.stats().ready, 1);
/// # Ok::<(), walq::Error>(())
/// ```
#[derive(Clone)]
pub struct Store(Arc<Owner>);

/// Leases and threads keep the core alive; only handles keep it open.
struct Owner(Arc<Core>);

impl Drop for Owner {
    fn drop(&mut self) {
        if !self.0.is_closed() {
            self.0.close_or_log();
        }
    }
}

impl std::fmt::Debug for Store {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Store").field(&self.path()).finish()
    }
}

pub(super) fn check_new_name(what: &'static str, name: &str) -> Result<()> {
    if name.is_empty() {
        Err(Error::invalid(format!("the {what} is empty")))
    } else {
        check_name(what, name)
    }
}

impl Store {
    pub(crate) fn new(core: Arc<Core>) -> Self {
        Self(Arc::new(Owner(core)))
    }

    pub(crate) fn core(&self) -> &Arc<Core> {
        &self.0.0
    }

    /// Creates or recovers the store in the directory `path`, with the default [`Options`].
    ///
    /// # Errors
    ///
    /// As [`Options::open`].
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Options::new().open(path)
    }

    /// Releases the leases that are not detached, wakes waiting callers with [`Error::Closed`],
    /// makes everything durable and frees the lock. Inside a [`Waker`](std::task::Waker) that a
    /// store wakes, it only starts this; call it again elsewhere to wait for the result.
    ///
    /// # Errors
    ///
    /// [`Error::Failed`] if the log had failed. The store is closed all the same.
    pub fn close(&self) -> Result<()> {
        self.core().close()
    }

    /// Whether the store has been closed.
    pub fn is_closed(&self) -> bool {
        self.core().is_closed()
    }

    /// The directory, as it was given.
    pub fn path(&self) -> &Path {
        &self.core().log.files.folder.path
    }

    /// The time on the store's clock.
    pub fn now(&self) -> SystemTime {
        self.core().clock.time().into()
    }

    /// What opening the store found, such as a torn tail.
    pub fn recovery(&self) -> &Recovery {
        &self.core().recovery
    }

    /// The largest body that it takes.
    pub fn max_body_bytes(&self) -> usize {
        self.core().limits.body_bytes
    }

    /// The queue of this name, which is created with the default settings if it is missing.
    pub fn queue(&self, name: &str) -> Result<Queue> {
        self.declare_as(name, None)
    }

    /// Creates a queue, or replaces all the settings of one that exists.
    ///
    /// ```
    /// # let dir = tempfile::tempdir().unwrap();
    /// # let store = walq::Store::open(dir.path())?;
    /// store.declare("jobs", walq::QueueConfig::new().max_attempts(4))?;
    /// assert_eq!(store.queue("jobs")?.config()?.max_attempts, 4);
    /// # Ok::<(), walq::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] or [`Error::TooLarge`] for a name or a setting that cannot be used.
    pub fn declare(&self, name: &str, config: QueueConfig) -> Result<Queue> {
        config.check()?;
        self.declare_as(name, Some(&config))
    }

    fn declare_as(&self, name: &str, config: Option<&QueueConfig>) -> Result<Queue> {
        check_new_name("queue name", name)?;
        let core = self.core();
        block_on(async {
            let declare = |change: &mut Change, _: &mut _| {
                let queue = change.declare(name, config)?;
                Ok((change.queue(&queue)?.changed, queue))
            };
            let ((changed, queue), mut receipt) = core.change(Mode::Blocking, declare).await?;
            // Finding a queue as it should be must not cost a sync for the changes of others.
            if changed < receipt.end && receipt.is_paid() {
                receipt.end = changed;
            }
            core.confirm(Mode::Blocking, receipt).await?;
            Ok(Queue::new(self.clone(), queue))
        })
    }

    /// The queue of this name, or [`Error::NoQueue`].
    pub fn find_queue(&self, name: &str) -> Result<Queue> {
        if self.is_closed() {
            return Err(Error::Closed);
        }
        let queue = self.core().look().state.find(name)?;
        Ok(Queue::new(self.clone(), queue))
    }

    /// Every queue, by name.
    pub fn queues(&self) -> Vec<Queue> {
        let names = self.core().look().state.names.clone();
        names
            .into_iter()
            .map(|(name, id)| Queue::new(self.clone(), QueueRef { id, name }))
            .collect()
    }

    /// Deletes a queue with its messages, dead letters and bindings, and gives the number of
    /// messages. Its handles then give [`Error::NoQueue`], and its leases are lost.
    pub fn delete_queue(&self, name: &str) -> Result<u64> {
        self.core().commit_blocking(|change| change.delete(name))
    }

    twins! {
        /// Ends leases by their tokens. Those that still hold are settled, and the others are
        /// given back.
        fn settle / settle_async(&self, tokens: impl IntoIterator<Item = Token>, outcome: Outcome) -> Result<Vec<Token>> {
            |mode| self.core().settle(mode, &Vec::from_iter(tokens), &outcome)
        }
        dropped: "each lease is either settled or left as it was."
    }

    /// Acks one lease by its token, or gives [`Error::LeaseLost`].
    pub fn ack(&self, token: Token) -> Result<()> {
        if self.settle([token], Outcome::Ack)?.is_empty() { Ok(()) } else { Err(Error::LeaseLost) }
    }

    /// Moves a lease's deadline to `time` from now, or gives [`Error::LeaseLost`].
    pub fn extend(&self, token: Token, time: Duration) -> Result<()> {
        block_on(self.core().extend(Mode::Blocking, token, Some(time), false)).map(drop)
    }

    /// The message with this id, in whatever queue and state.
    pub fn message(&self, id: MessageId) -> Result<Option<MessageInfo>> {
        let holder = {
            let inner = self.core().look();
            let found = inner.state.queues.iter().find(|(_, queue)| queue.get(id).is_some());
            found.map(|(id, queue)| QueueRef { id: *id, name: queue.name.clone() })
        };
        let Some(queue) = holder else { return Ok(None) };
        Queue::new(self.clone(), queue).list(Select::ids([id]).any_state()).next().transpose()
    }

    /// Adds messages as [`Queue::list`] gave them, with their state and past, all or none. Gives
    /// their ids: each keeps its own if that is above every id that the store has used.
    ///
    /// A leased message comes back ready. None is taken for a duplicate or refused by a bound.
    ///
    /// # Errors
    ///
    /// [`Error::NoQueue`] unless their queues exist; [`Error::TooLarge`] past the batch limit.
    pub fn import(
        &self,
        messages: impl IntoIterator<Item = MessageInfo>,
    ) -> Result<Vec<MessageId>> {
        let (core, mut total) = (self.core(), 0);
        let messages =
            messages.into_iter().map(|info| Imported::new(info, &core.limits, &mut total));
        let messages = messages.collect::<Result<Vec<_>>>()?;
        core.commit_blocking(|change| change.import(&messages))
    }

    /// Says whether [`import`](Self::import) would take this message, if its queue exists.
    pub fn check_import(&self, message: &MessageInfo) -> Result<()> {
        Imported::new(message.clone(), &self.core().limits, &mut 0).map(drop)
    }

    /// Makes every change so far durable, whatever the [`Durability`](crate::Durability).
    pub fn sync(&self) -> Result<()> {
        self.core().check().and_then(|()| self.core().log.sync())
    }

    /// Writes a checkpoint and reclaims space now. The store does so by itself when it is due.
    pub fn checkpoint(&self) -> Result<()> {
        self.core().check().and_then(|()| self.core().reclaim(false))
    }

    /// Disk use and counters.
    pub fn stats(&self) -> StoreStats {
        let core = self.core();
        let (space, syncs) = (&core.log.space, core.log.sync_times());
        let live_bytes = core.look().state.queues.values().map(|queue| queue.stored_bytes()).sum();
        StoreStats {
            disk_bytes: space.used(),
            max_disk_bytes: space.sizes.budget,
            live_bytes,
            bytes_written: space.folder.bytes_written(),
            syncs: syncs.count,
            sync_time: syncs.total,
            sync_latency: SYNC_BOUNDS.into_iter().zip(syncs.within).collect(),
            checkpoints: core.reclaimed.checkpoints.load(Relaxed),
            compactions: core.reclaimed.compactions.load(Relaxed),
            bytes_copied: core.reclaimed.bytes_copied.load(Relaxed),
            segments_recycled: space.recycled.load(Relaxed),
            full: core.is_full(),
            failed: matches!(core.log.check(), Err(Error::Failed { .. })),
        }
    }

    /// Does one piece of background work on this thread, and says whether there was any. It is for
    /// a store that was opened with [`Options::background`] off.
    #[cfg(feature = "sim")]
    pub fn step(&self, chore: crate::Chore) -> bool {
        self.core().do_chore(chore, None).0
    }
}

impl Core {
    /// Settles the leases that hold, and gives the lost ones.
    async fn settle(
        self: &Arc<Self>,
        mode: Mode,
        tokens: &[Token],
        outcome: &Outcome,
    ) -> Result<Vec<Token>> {
        let (lost, receipt) = self.record_settle(mode, tokens, outcome).await?;
        self.confirm(mode, receipt).await.map(|()| lost)
    }

    /// The first half of that, in steps that the reserve can carry.
    pub(super) async fn record_settle(
        self: &Arc<Self>,
        mode: Mode,
        tokens: &[Token],
        outcome: &Outcome,
    ) -> Result<(Vec<Token>, Receipt)> {
        let per_step =
            (self.log.space.step_bytes() / settle_bytes(outcome, ERROR_BYTES)).clamp(1, 4096);
        let (mut lost, mut receipt) = (Vec::new(), Receipt::default());
        for tokens in tokens.chunks(per_step) {
            let settle = |change: &mut Change, _: &mut _| {
                let limit = change.error_limit();
                change.require(tokens.len() * settle_bytes(outcome, limit))?;
                Ok(change.settle(tokens.iter().map(|token| (*token, outcome)), limit))
            };
            let (missed, later) = self.change(mode, settle).await?;
            lost.extend(missed);
            receipt.join(later);
        }
        Ok((lost, receipt))
    }

    /// Only a detached lease outlives the process, so only its deadline has to be durable.
    pub(super) async fn extend(
        self: &Arc<Self>,
        mode: Mode,
        token: Token,
        time: Option<Duration>,
        detach: bool,
    ) -> Result<Time> {
        let extend = |change: &mut Change, _: &mut _| change.extend(token, time, detach);
        let ((until, detached), receipt) = self.change(mode, extend).await?;
        match detached {
            true => self.confirm(mode, receipt).await?,
            false => self.log.sync_soon(),
        }
        Ok(until)
    }
}

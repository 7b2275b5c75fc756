//! A queue as an operator sees it: looking, and acting on chosen messages.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use crate::bell::{Mode, block_on};
use crate::decide::{Change, Rules, To};
use crate::envelope::{Envelope, Prepared, Wishes};
use crate::runtime::Receipt;
use crate::runtime::pages::{Scope, Walk};
use crate::state::entry::Entry;
use crate::state::record::{Event, Ids, RECORD_BYTES, Removal};
use crate::time::Time;
use crate::{
    DeadLetter, Error, MessageId, MessageInfo, Queue, QueueConfig, QueueStats, Result, Select,
};

impl Queue {
    /// Its settings.
    pub fn config(&self) -> Result<QueueConfig> {
        self.core().with_queue(&self.origin.queue, |_, queue| QueueConfig::clone(&queue.config))
    }

    /// Its counts; all zero once it has been deleted.
    ///
    /// ```
    /// # let dir = tempfile::tempdir().unwrap();
    /// # let jobs = walq::Store::open(dir.path())?.queue("jobs")?;
    /// jobs.enqueue_batch(["first", "second"])?;
    /// jobs.lease()?.ack()?;
    /// let stats = jobs.stats();
    /// assert_eq!((stats.ready, stats.totals.acked), (1, 1));
    /// # Ok::<(), walq::Error>(())
    /// ```
    pub fn stats(&self) -> QueueStats {
        let (now, id) = (self.core().clock.time(), self.origin.queue.id);
        let inner = self.core().look();
        let Some(queue) = inner.state.queue(id) else { return QueueStats::default() };
        let (index, seats) =
            (&queue.index, inner.lines.consumers(id).iter().filter_map(Weak::upgrade));
        QueueStats {
            ready: queue.ready(),
            delayed: index.delayed + index.outbound.len() as u64,
            held: index.held,
            leased: index.leased,
            dead: index.dead.len() as u64,
            dead_dropped: queue.totals.dropped,
            bytes: queue.backlog.body_bytes + index.body_bytes,
            oldest_ready_age: queue.oldest_ready().map(|since| now.since(since)),
            paused: queue.paused,
            consumers: seats.map(|seat| seat.stats()).collect(),
            totals: queue.totals,
        }
    }

    /// Stops deliveries, across restarts too. Enqueues, running leases and TTLs go on.
    pub fn pause(&self) -> Result<()> {
        self.core().commit_blocking(|change| change.pause(&self.origin.queue, true))
    }

    /// Starts deliveries again.
    pub fn resume(&self) -> Result<()> {
        self.core().commit_blocking(|change| change.pause(&self.origin.queue, false))
    }

    /// The chosen messages by id, without consuming them. Dead letters are left out unless
    /// `select` asks for them. It reads a page at a time, and ends after an error.
    pub fn list(&self, select: Select) -> impl Iterator<Item = Result<MessageInfo>> + Send + use<> {
        self.walk(Scope::Listed, select)
    }

    /// The chosen dead letters, oldest death first, a page at a time.
    ///
    /// ```
    /// # use walq::{Reason, Select};
    /// # let dir = tempfile::tempdir().unwrap();
    /// # let jobs = walq::Store::open(dir.path())?.queue("jobs")?;
    /// jobs.enqueue("order 42")?;
    /// jobs.lease()?.reject("no such customer")?;
    ///
    /// for letter in jobs.dead_letters(Select::all()) {
    ///     assert_eq!(letter?.reason, Reason::Rejected);
    /// }
    /// assert_eq!(jobs.replay_dead(Select::all().error_contains("customer"))?, 1);
    /// # Ok::<(), walq::Error>(())
    /// ```
    pub fn dead_letters(
        &self,
        select: Select,
    ) -> impl Iterator<Item = Result<DeadLetter>> + Send + use<> {
        self.walk(Scope::Dead, select).filter_map(|message| message.map(DeadLetter::of).transpose())
    }

    fn walk(
        &self,
        scope: Scope,
        select: Select,
    ) -> impl Iterator<Item = Result<MessageInfo>> + Send + use<> {
        // The store stays open for as long as the listing is in use.
        let (mut walk, _store) = (Some(Walk::new(&self.origin, scope, select)), self.store());
        let mut page = VecDeque::new();
        std::iter::from_fn(move || {
            let _ = &_store;
            while page.is_empty() {
                let read = walk.take()?.and_then(|mut rest| {
                    page.extend(rest.read(true)?.into_iter().filter_map(|(_, info)| info));
                    Ok(rest)
                });
                match read {
                    Ok(rest) => walk = (!rest.is_done()).then_some(Ok(rest)),
                    Err(error) => return Some(Err(error)),
                }
            }
            page.pop_front().map(Ok)
        })
    }

    /// How many dead letters `select` chooses.
    pub fn count_dead(&self, select: Select) -> Result<u64> {
        let (mut walk, mut count) = (Walk::new(&self.origin, Scope::Dead, select)?, 0);
        while !walk.is_done() {
            count += walk.read(false)?.len() as u64;
        }
        Ok(count)
    }

    /// Makes the chosen dead letters ready, as attempt 1 with a fresh TTL, and gives their number.
    /// A letter that dies again meanwhile is not replayed twice.
    ///
    /// It commits in steps, so after an error or a crash, some may have been replayed.
    ///
    /// ```
    /// # let dir = tempfile::tempdir().unwrap();
    /// # let jobs = walq::Store::open(dir.path())?.queue("jobs")?;
    /// jobs.enqueue(walq::Message::new("job").key("job-1"))?;
    /// jobs.lease()?.reject("no such customer")?;
    ///
    /// assert_eq!(jobs.replay_dead(walq::Select::keys(["job-1"]))?, 1);
    /// assert_eq!(jobs.lease()?.attempt(), 1);
    /// # Ok::<(), walq::Error>(())
    /// ```
    pub fn replay_dead(&self, select: Select) -> Result<u64> {
        let replay = |change: &mut Change, ids| {
            _ = change.event(self.origin.queue.id, Event::Replay { ids }, None)
        };
        Walk::new(&self.origin, Scope::Dead, select)?.act(replay)
    }

    /// Deletes the chosen dead letters, in steps, and gives their number.
    pub fn purge_dead(&self, select: Select) -> Result<u64> {
        self.remove(Scope::Dead, select, Removal::Purged)
    }

    /// Deletes the chosen messages that are delayed, ready or held, in steps, and gives their
    /// number.
    pub fn purge(&self, select: Select) -> Result<u64> {
        self.remove(Scope::Waiting, select, Removal::Purged)
    }

    /// Deletes one message if it is delayed, ready or held, and says whether it was.
    ///
    /// ```
    /// # let dir = tempfile::tempdir().unwrap();
    /// # let jobs = walq::Store::open(dir.path())?.queue("jobs")?;
    /// let day = std::time::Duration::from_secs(86_400);
    /// let reminder = jobs.enqueue(walq::Message::new("still there?").delay(day))?;
    /// assert!(jobs.cancel(reminder.id)?);
    /// # Ok::<(), walq::Error>(())
    /// ```
    pub fn cancel(&self, id: MessageId) -> Result<bool> {
        self.remove(Scope::Waiting, Select::ids([id]), Removal::Cancelled).map(|count| count > 0)
    }

    fn remove(&self, scope: Scope, select: Select, cause: Removal) -> Result<u64> {
        Walk::new(&self.origin, scope, select)?
            .act(|change, ids| change.remove(self.origin.queue.id, ids, cause))
    }

    /// Moves the chosen messages that are delayed, ready or held to another queue, and gives their
    /// number. Each is in exactly one of the two at any time. It arrives with a new id, no attempts
    /// and no history, and is never taken for a duplicate. A damaged message stays where it is.
    ///
    /// # Errors
    ///
    /// [`Error::QueueFull`] once `to` is at its bound; those before that have been moved.
    pub fn move_to(&self, to: &Self, select: Select) -> Result<u64> {
        if !Arc::ptr_eq(self.core(), to.core()) || self.origin.queue.id == to.origin.queue.id {
            return Err(Error::invalid("messages move to another queue of the same store"));
        }
        let (mut walk, mut count) = (Walk::new(&self.origin, Scope::Waiting, select)?, 0);
        let mut receipt = Receipt::default();
        let mut move_all = || {
            while !walk.is_done() {
                let page = walk
                    .read(true)?
                    .into_iter()
                    .filter_map(|(entry, info)| Some((entry, afresh(info?)?)));
                let page: Vec<_> = page.collect();
                let mut step = |page: &[_]| {
                    let (moved, later) = self.move_page(to, &walk, page)?;
                    count += moved;
                    receipt.join(later);
                    Ok(())
                };
                match step(&page) {
                    Err(Error::QueueFull { .. }) => page.chunks(1).try_for_each(step)?,
                    stepped => stepped?,
                }
            }
            Ok(())
        };
        let moved = move_all();
        block_on(self.core().confirm(Mode::Blocking, receipt)).and(moved).map(|()| count)
    }

    fn move_page(
        &self,
        to: &Self,
        walk: &Walk,
        page: &[(Entry, Prepared)],
    ) -> Result<(u64, Receipt)> {
        block_on(self.core().change(Mode::Blocking, |change, _| {
            let queue = change.queue(&self.origin.queue)?;
            let page: Vec<_> = page.iter().filter(|(entry, _)| walk.still(queue, entry)).collect();
            let ids: Ids = page.iter().map(|(entry, _)| entry.id).collect();
            let copies = page.iter().map(|(_, message)| (To::Queue(&to.origin.queue), message));
            let rules = Rules { never_duplicates: true, ..Rules::default() };
            let plan = change.plan(copies, rules, RECORD_BYTES + ids.record_bytes())?;
            change.remove(self.origin.queue.id, ids, Removal::Moved);
            Ok(change.send(&plan).len() as u64)
        }))
    }
}

/// The message as a producer would send it.
fn afresh(info: MessageInfo) -> Option<Prepared<'static>> {
    let MessageInfo { key, group, headers, properties, ttl, priority, .. } = info;
    let route = Envelope::route_of(&info.exchange, &info.routing_key);
    let envelope = Envelope { key, group, headers, properties, route, deaths: Vec::new() };
    let wishes = Wishes {
        due: info.due_at.map_or(Time::ALWAYS, Time::from),
        ttl,
        priority,
        ..Wishes::default()
    };
    (!info.damaged).then(|| Prepared::new(&envelope, info.body, wishes))
}

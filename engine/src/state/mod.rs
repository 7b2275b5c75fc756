//! The queues as a pure state machine: no I/O, no clock and no lock.
//!
//! [`State::apply`] carries out one [`Record`](record::Record), for live calls and for recovery
//! alike. Whatever had to be decided is in the record. The only changes without a record are those
//! that recovery can derive from the time: a delay that ends, and a key that is forgotten.

mod apply;
pub mod backlog;
pub mod due;
pub mod entry;
mod entry_rows;
pub mod exchange;
pub mod image;
mod index;
pub mod keys;
mod paged;
pub mod queue;
pub mod record;
mod rows;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::ids::{QueueId, QueueRef};
use crate::time::Time;
use crate::{Error, Result};
use exchange::Exchange;
use queue::Queue;

/// What a message may come to take in a checkpoint, whatever happens to it.
pub(crate) const CHECKPOINT_BYTES_PER_MESSAGE: u64 = 20;

pub(crate) struct State {
    /// The time of the latest record.
    pub now: Time,
    pub next_id: u64,
    pub id_limit: u64,
    pub next_queue: u64,
    pub queues: BTreeMap<QueueId, Box<Queue>>,
    pub names: BTreeMap<Arc<str>, QueueId>,
    pub exchanges: BTreeMap<String, Arc<Exchange>>,
    /// The queues by a time that is no later than their next deadline.
    schedule: BTreeSet<(Time, QueueId)>,
    /// The size that a checkpoint may reach without any new message.
    pub index_bytes: u64,
    /// The stored bytes that have become garbage since the state was loaded.
    pub freed_bytes: u64,
    /// Deleted queues, for the caller to drop once it holds no lock.
    pub deleted: Vec<Queue>,
}

impl Default for State {
    fn default() -> Self {
        Self {
            now: Time::default(),
            next_id: 1,
            id_limit: 0,
            next_queue: 1,
            queues: BTreeMap::new(),
            names: BTreeMap::new(),
            exchanges: BTreeMap::new(),
            schedule: BTreeSet::new(),
            index_bytes: 0,
            freed_bytes: 0,
            deleted: Vec::new(),
        }
    }
}

impl Queue {
    #[inline]
    fn index_bytes(&self) -> u64 {
        // A group's hash does not pack.
        let groups = 10 * self.index.members.len() as u64;
        self.settings_bytes + groups + self.len() * CHECKPOINT_BYTES_PER_MESSAGE + self.keys.bytes
    }
}

impl State {
    #[inline]
    pub fn queue(&self, id: QueueId) -> Option<&Queue> {
        self.queues.get(&id).map(Box::as_ref)
    }

    pub fn find(&self, name: &str) -> Result<QueueRef> {
        let found = self
            .names
            .get_key_value(name)
            .map(|(name, id)| QueueRef { id: *id, name: name.clone() });
        found.ok_or_else(|| Error::NoQueue { queue: name.into() })
    }

    pub fn exchange(&self, name: &str) -> Result<&Exchange> {
        self.exchanges
            .get(name)
            .map(Arc::as_ref)
            .ok_or_else(|| Error::NoExchange { exchange: name.into() })
    }

    /// Changes a queue, and keeps the totals over all queues true.
    #[inline(always)]
    pub fn edit<T>(&mut self, id: QueueId, edit: impl FnOnce(&mut Queue) -> T) -> Option<T> {
        let queue = self.queues.get_mut(&id)?;
        let (index_bytes, stored_bytes) = (queue.index_bytes(), queue.stored_bytes());
        let result = edit(queue);
        self.index_bytes = self.index_bytes - index_bytes + queue.index_bytes();
        self.freed_bytes += stored_bytes.saturating_sub(queue.stored_bytes());
        Some(result)
    }

    fn insert(&mut self, id: QueueId, queue: Queue) {
        self.next_queue = self.next_queue.max(id.0.saturating_add(1));
        self.index_bytes += queue.index_bytes();
        self.names.insert(queue.name.clone(), id);
        self.queues.insert(id, Box::new(queue));
    }

    /// The queues that a published message reaches. The exchange with the empty name routes by queue name.
    pub fn route(&self, exchange: &str, routing_key: &str) -> Result<Vec<QueueId>> {
        if exchange.is_empty() {
            return Ok(self.names.get(routing_key).copied().into_iter().collect());
        }
        self.exchange(exchange).map(|exchange| exchange.route(routing_key))
    }

    /// Puts a queue in its place in the schedule. Unless `exactly`, it only ever moves forward,
    /// which spares the usual call any work: an early visit finds nothing to do and corrects it.
    #[inline]
    pub fn schedule(&mut self, id: QueueId, exactly: bool) {
        let Some(queue) = self.queues.get_mut(&id) else { return };
        let deadline = queue.next_deadline();
        if deadline < queue.scheduled || (exactly && deadline > queue.scheduled) {
            self.schedule.remove(&(std::mem::replace(&mut queue.scheduled, deadline), id));
            if deadline != Time::NEVER {
                self.schedule.insert((deadline, id));
            }
        }
    }

    /// No queue has anything to do before this time.
    #[inline]
    pub fn next_deadline(&self) -> Time {
        self.schedule.first().map_or(Time::NEVER, |(time, _)| *time)
    }

    /// The queues that may have something to do at `now`.
    pub fn due_queues(&self, now: Time) -> Vec<QueueId> {
        self.schedule.iter().take_while(|(time, _)| *time <= now).map(|(_, id)| *id).collect()
    }
}

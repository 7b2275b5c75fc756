//! Walking the messages that a [`Select`] chooses, a page at a time, without holding the lock in
//! between. A walk covers only the messages, or the deaths, from before it began.

use std::collections::VecDeque;
use std::sync::Arc;

use super::fetch::{Fetch, describe, error_text};
use super::{Core, Origin, Receipt};
use crate::bell::{Mode, block_on, give_way};
use crate::decide::{Change, Halt, STEP};
use crate::state::entry::{Entry, Phase};
use crate::state::queue::Queue;
use crate::state::record::{Ids, RECORD_BYTES};
use crate::time::Time;
use crate::{Error, MessageId, MessageInfo, Result, Select, State};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scope {
    /// By id.
    Listed,
    /// By id, and neither leased nor dead.
    Waiting,
    /// By death.
    Dead,
}

type Key = (u64, MessageId);

pub(crate) struct Walk {
    origin: Arc<Origin>,
    scope: Scope,
    select: Select,
    began: Time,
    /// What is left of the messages that were named by id or key, in order.
    named: Option<VecDeque<Key>>,
    next: Option<Key>,
    last: Key,
    left: u64,
}

/// The entries up to the one with which their stored bytes reach `bytes`.
pub(super) fn bounded(entries: impl Iterator<Item = Entry>, bytes: usize) -> Vec<Entry> {
    let mut total = 0;
    let fits = |entry: &Entry| {
        let before = total;
        total += entry.blob.shape.len();
        before < bytes
    };
    entries.take_while(fits).collect()
}

impl Walk {
    pub fn new(origin: &Arc<Origin>, scope: Scope, mut select: Select) -> Result<Self> {
        let Origin { core, queue, .. } = &**origin;
        let (ids, keys) = (select.ids.take(), select.keys.take());
        let last = core.with_queue(queue, |inner, found| match scope {
            Scope::Dead => (found.last_death, MessageId(inner.state.next_id - 1)),
            Scope::Listed | Scope::Waiting => (0, MessageId(inner.state.next_id - 1)),
        })?;
        let after = select.after.filter(|_| scope != Scope::Dead).unwrap_or_default();
        let (left, began) = (select.limit.unwrap_or(u64::MAX), core.clock.time());
        let mut walk = Self {
            origin: origin.clone(),
            scope,
            select,
            began,
            named: None,
            next: Some((0, after)),
            last,
            left,
        };
        walk.named = walk.resolve(ids, keys)?;
        Ok(walk)
    }

    fn resolve(
        &self,
        mut ids: Option<Vec<MessageId>>,
        keys: Option<Vec<String>>,
    ) -> Result<Option<VecDeque<Key>>> {
        let Origin { core, queue, .. } = &*self.origin;
        ids.iter_mut().for_each(|ids| ids.sort_unstable());
        if let Some(keys) = keys {
            let mut keyed = Vec::new();
            for keys in keys.chunks(STEP) {
                core.with_queue(queue, |_, queue| {
                    keyed.extend(
                        keys.iter()
                            .flat_map(|key| queue.keys.find(key, self.began))
                            .map(|key| key.id),
                    );
                })?;
            }
            keyed.retain(|id| ids.as_ref().is_none_or(|ids| ids.binary_search(id).is_ok()));
            ids = Some(keyed);
        }
        let Some(ids) = ids else { return Ok(None) };
        let mut named = Vec::with_capacity(ids.len());
        for ids in ids.chunks(STEP) {
            core.with_queue(queue, |_, queue| {
                named
                    .extend(ids.iter().map(|id| {
                        queue.entries.get(*id).map_or((0, *id), |entry| self.key(entry))
                    }));
            })?;
        }
        named.sort_unstable();
        named.dedup();
        Ok(Some(named.into()))
    }

    fn key(&self, entry: &Entry) -> Key {
        (if self.scope == Scope::Dead { entry.stamp } else { 0 }, entry.id)
    }

    pub fn is_done(&self) -> bool {
        self.left == 0 || self.next.is_none()
    }

    /// Whether it meets every condition that the index can tell.
    fn admits(&self, entry: &Entry) -> bool {
        let select = &self.select;
        let age = self.began.since(if entry.is_dead() { entry.at } else { entry.enqueued });
        let in_scope = match self.scope {
            Scope::Listed => {
                !entry.is_dead() || select.any_state || select.state == Some(State::Dead)
            }
            Scope::Waiting => entry.is_waiting(),
            Scope::Dead => entry.is_dead(),
        };
        in_scope
            && self.key(entry) <= self.last
            && select.after.is_none_or(|after| entry.id > after)
            && select.state.is_none_or(|state| entry.state() == state)
            && select.reason.is_none_or(|reason| entry.phase == Phase::Dead(reason))
            && select.since.is_none_or(|since| age <= since)
            && select.older_than.is_none_or(|older_than| age >= older_than)
    }

    /// Looks at the next messages, no more of them than come to `bytes`, and gives those it admits.
    fn advance(&mut self, queue: &Queue, bytes: usize) -> Vec<Entry> {
        let Some(from) = self.next.take() else { return Vec::new() };
        let plain_may_match = self.select.state.is_none_or(|state| state == State::Ready)
            && self.select.reason.is_none()
            && self.select.error_contains.is_none();
        let (mut named, count) =
            (self.named.take(), STEP.min(self.left.try_into().unwrap_or(STEP)));
        let seen: Box<dyn Iterator<Item = (Key, Option<Entry>)>> = match (&named, self.scope) {
            (Some(named), _) => Box::new(named.iter().map(|key| (*key, queue.get(key.1)))),
            (None, Scope::Dead) => {
                Box::new(queue.index.dead.iter_from(from).map(|key| (*key, queue.get(key.1))))
            }
            (None, _) if plain_may_match => {
                Box::new(queue.iter_from(from.1).map(|e| ((0, e.id), Some(e))))
            }
            (None, _) => Box::new(queue.entries.iter_from(from.1).map(|e| ((0, e.id), Some(*e)))),
        };
        let (mut page, mut total, mut looked) = (Vec::new(), 0, 0);
        for (key, entry) in seen.take_while(|(key, _)| *key <= self.last) {
            if looked == STEP || page.len() == count || total >= bytes {
                self.next = Some(key);
                break;
            }
            looked += 1;
            if let Some(entry) = entry.filter(|entry| self.admits(entry)) {
                total += entry.stored_bytes() as usize;
                page.push(entry);
            }
        }
        named.iter_mut().for_each(|named| drop(named.drain(..looked)));
        self.named = named;
        page
    }

    /// The next page, each entry with its last error and, if `whole`, with all the rest.
    pub fn read(&mut self, whole: bool) -> Result<Vec<(Entry, Option<MessageInfo>)>> {
        let origin = self.origin.clone();
        let Origin { core, queue, .. } = &*origin;
        let bytes = if whole { core.log.space.step_bytes() } else { usize::MAX };
        let (entries, heads, bodies, notes, gate) = core.with_queue(queue, |inner, queue| {
            let entries = self.advance(queue, bytes);
            let head = |entry: &Entry| {
                queue.index.head(entry.group).filter(|_| entry.phase == Phase::Held)
            };
            let heads: Vec<_> = entries.iter().map(head).collect();
            let noted = whole || self.select.error_contains.is_some();
            let bodies = Fetch::bodies(core, if whole { &entries } else { &[] });
            let notes = Fetch::notes(core, if noted { &entries } else { &[] });
            (entries, heads, bodies, notes, inner.session.ids_reserved_at)
        })?;
        let (bodies, notes) =
            (core.load_confirmed(bodies, gate)?, core.load_confirmed(notes, gate)?);
        let (mut bodies, mut notes) = (bodies.iter(), notes.iter());
        let mut page = Vec::with_capacity(entries.len());
        for (entry, held_by) in entries.into_iter().zip(heads) {
            let (stored, wanted) = (bodies.next(), self.select.error_contains.as_deref());
            let error =
                (whole || wanted.is_some()).then(|| error_text(&entry, &mut notes)).flatten();
            if wanted
                .is_none_or(|wanted| error.as_ref().is_some_and(|error| error.contains(wanted)))
            {
                let info = stored.map(|stored| MessageInfo {
                    held_by,
                    ..describe(&queue.name, &entry, &stored, error)
                });
                page.push((entry, info));
            }
        }
        self.left -= page.len() as u64;
        Ok(page)
    }

    /// Whether an entry of an earlier page is still there to be acted on.
    pub fn still(&self, queue: &Queue, entry: &Entry) -> bool {
        queue
            .get(entry.id)
            .is_some_and(|now| self.admits(&now) && self.key(&now) == self.key(entry))
    }

    /// Has `act` record something for each page, and gives the number of messages once all of it
    /// is confirmed.
    pub fn act(mut self, act: impl Fn(&mut Change, Ids)) -> Result<u64> {
        let origin = self.origin.clone();
        let Origin { core, queue, .. } = &*origin;
        let (mut count, mut receipt) = (0, Receipt::default());
        while !self.is_done() {
            // Only an error text has to be read first. Otherwise, choosing and acting are one step.
            let read =
                self.select.error_contains.is_some().then(|| self.read(false)).transpose()?;
            let step = |change: &mut Change, _: &mut _| -> Result<u64, Halt> {
                change.require(RECORD_BYTES + 12 * STEP)?;
                let found = change.queue(queue)?;
                let page = match &read {
                    Some(read) => read
                        .iter()
                        .map(|(entry, _)| *entry)
                        .filter(|e| self.still(found, e))
                        .collect(),
                    None => self.advance(found, usize::MAX),
                };
                self.left -= if read.is_none() { page.len() as u64 } else { 0 };
                change.aftermath.owed += STEP;
                if !page.is_empty() {
                    act(change, page.iter().map(|entry| entry.id).collect());
                }
                Ok(page.len() as u64)
            };
            let (done, later) = block_on(core.change(Mode::Blocking, step))?;
            count += done;
            receipt.join(later);
            if !self.is_done() {
                give_way();
            }
        }
        block_on(core.confirm(Mode::Blocking, receipt)).map(|()| count)
    }
}

impl Core {
    /// Looks at one queue of a store that is open.
    pub fn with_queue<T>(
        &self,
        queue: &crate::ids::QueueRef,
        look: impl FnOnce(&super::Inner, &Queue) -> T,
    ) -> Result<T> {
        let inner = self.look();
        let found = match inner.state.queue(queue.id) {
            _ if self.is_closed() => Err(Error::Closed),
            Some(found) => Ok(look(&inner, found)),
            None => Err(queue.missing()),
        };
        parking_lot::MutexGuard::unlock_fair(inner);
        found
    }
}

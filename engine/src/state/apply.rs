//! Carrying out records.
//!
//! A record is refused only if what it names is not there. It may find a message in any phase,
//! because recovery does not see delays end, and because repair reads logs with gaps.

use std::sync::Arc;

use super::State;
use super::backlog::Slot;
use super::entry::{Entry, Note, Phase};
use super::exchange::{Exchange, binding_bytes};
use super::keys::{Key, KeyEntry};
use super::queue::{Moment, Queue};
use super::record::{Event, Ids, Record, Removal, Return, Standing, Terms};
use crate::log::blob::Blob;
use crate::time::{self, Time};
use crate::{MessageId, Position, Reason};

/// What is wrong with a record.
pub(crate) type Fault = &'static str;

const NO_QUEUE: Fault = "a record names a queue that does not exist";
const NO_EXCHANGE: Fault = "a record names an exchange that does not exist";
const NO_MESSAGE: Fault = "a record names a message that does not exist";

impl Event {
    /// The id of the message that the event brings into being.
    #[inline]
    pub fn new_id(&self) -> Option<MessageId> {
        match self {
            Self::Enqueue { id, .. } | Self::Copy { id, .. } | Self::Restore { id, .. } => {
                Some(*id)
            }
            _ => None,
        }
    }

    /// Gives that message another id.
    pub fn renumber(&mut self, new: MessageId) {
        if let Self::Enqueue { id, .. } | Self::Copy { id, .. } | Self::Restore { id, .. } = self {
            *id = new;
        }
    }

    /// Asks `keep` about each message that the event expects to find, and narrows a list of them.
    pub fn retain_ids(&mut self, mut keep: impl FnMut(MessageId) -> bool) {
        match self {
            Self::Lease { ids, .. } | Self::Remove { ids, .. } | Self::Replay { ids } => {
                *ids = ids.iter().filter(|id| keep(*id)).collect();
            }
            Self::Return { id, .. }
            | Self::Die { id, .. }
            | Self::Keep { id, .. }
            | Self::Extend { id, .. }
            | Self::Annotate { id, .. } => drop(keep(*id)),
            Self::Enqueue { .. } | Self::Copy { .. } | Self::Restore { .. } | Self::Pause(_) => {}
        }
    }
}

impl State {
    /// `blob_at` is where the record's blob lies, and `end` is where that ends.
    ///
    /// It is inlined down to the arm of each event, as a live call knows its kind of record.
    #[inline(always)]
    pub fn apply(
        &mut self,
        record: &Record,
        blob_at: Position,
        end: Position,
    ) -> Result<(), Fault> {
        let moment = Moment { now: self.now, end };
        match *record {
            Record::Time(now) => self.now = now,
            Record::Queue(queue, ref event) => {
                if let Some(MessageId(id)) = event.new_id() {
                    if !(self.next_id..MessageId::LIMIT).contains(&id) {
                        return Err("a record uses a message id out of turn");
                    }
                    self.next_id = id + 1;
                }
                self.edit(
                    queue,
                    #[inline(always)]
                    |queue| queue.apply(event, blob_at, moment),
                )
                .ok_or(NO_QUEUE)??;
            }
            Record::IdLimit(limit) => self.id_limit = limit.min(MessageId::LIMIT),
            Record::ClockStep(step_ms) => self.step_clock(step_ms, moment),
            _ => self.apply_topology(record.clone(), end)?,
        }
        Ok(())
    }

    fn step_clock(&mut self, step_ms: i64, moment: Moment) {
        for id in Vec::from_iter(self.queues.keys().copied()) {
            self.edit(id, |queue| queue.move_leases(step_ms, moment));
            self.schedule(id, true);
        }
    }

    fn take_exchange(&mut self, name: &str) -> Option<Exchange> {
        let exchange = Arc::unwrap_or_clone(self.exchanges.remove(name)?);
        self.index_bytes -= exchange.index_bytes(name);
        Some(exchange)
    }

    fn apply_topology(&mut self, record: Record, end: Position) -> Result<(), Fault> {
        match record {
            Record::Declare { queue: id, name, config } => {
                config.check().map_err(|_| "a queue's settings are out of range")?;
                match (self.names.get(&name), self.queues.contains_key(&id)) {
                    (None, false) => self.insert(id, Queue::new(name, config.clone())),
                    (Some(named), true) if *named == id => {}
                    _ => return Err("a record declares a queue twice"),
                }
                self.edit(id, |queue| {
                    queue.configure(config);
                    queue.changed = end;
                });
            }
            Record::Delete(id) => {
                let queue = self.queues.remove(&id).ok_or(NO_QUEUE)?;
                self.names.remove(&queue.name);
                self.schedule.remove(&(queue.scheduled, id));
                self.index_bytes -= queue.index_bytes();
                self.freed_bytes += queue.stored_bytes();
                for (name, exchange) in &mut self.exchanges {
                    if exchange.bindings.iter().any(|(_, bound)| *bound == id) {
                        let gone = Arc::make_mut(exchange)
                            .bindings
                            .extract_if(.., |(_, bound)| *bound == id);
                        self.index_bytes -=
                            gone.map(|(key, _)| binding_bytes(name, &key)).sum::<u64>();
                    }
                }
                self.deleted.push(*queue);
            }
            Record::Exchange { name, kind, metadata } => {
                let bindings =
                    self.take_exchange(&name).map(|old| old.bindings).unwrap_or_default();
                let exchange = Exchange { kind, metadata, bindings };
                self.index_bytes += exchange.index_bytes(&name);
                self.exchanges.insert(name, Arc::new(exchange));
            }
            Record::DeleteExchange(name) => drop(self.take_exchange(&name).ok_or(NO_EXCHANGE)?),
            Record::Bind { exchange, queue, key, bound } => {
                self.queue(queue).ok_or(NO_QUEUE)?;
                let bytes = binding_bytes(&exchange, &key);
                let exchange = Arc::make_mut(self.exchanges.get_mut(&exchange).ok_or(NO_EXCHANGE)?);
                match bound {
                    true => {
                        self.index_bytes +=
                            bytes * u64::from(exchange.bindings.insert((key, queue)))
                    }
                    false => {
                        self.index_bytes -=
                            bytes * u64::from(exchange.bindings.remove(&(key, queue)))
                    }
                }
            }
            _ => return Err("a record is out of place"),
        }
        Ok(())
    }
}

fn bump(total: &mut u64) {
    *total = total.saturating_add(1);
}

/// The entry as it waits for `due`. Its group may then hold it.
#[inline]
fn waiting(entry: Entry, due: Time, moment: Moment) -> Entry {
    let phase = if due > moment.now { Phase::Delayed } else { Phase::Ready };
    Entry { phase, at: due, stamp: moment.end.0, ..entry }
}

fn noted(entry: Entry, note: Note, note_at: Position) -> Entry {
    if note == Note::None { entry } else { Entry { note, note_at, ..entry } }
}

/// A place in the box is the time of death times this, so that an imported letter finds its own.
const PLACES_PER_MS: u64 = 1 << 16;

impl Queue {
    #[inline(always)]
    pub fn apply(&mut self, event: &Event, blob_at: Position, moment: Moment) -> Result<(), Fault> {
        match *event {
            Event::Enqueue { id, shape, terms: None } if self.backlog.takes(id) => {
                self.backlog.push(Slot {
                    id,
                    blob: Blob { at: blob_at, shape },
                    enqueued: moment.now,
                });
                self.count_in(id, None);
            }
            Event::Enqueue { id, shape, ref terms } => {
                self.enqueue(id, Blob { at: blob_at, shape }, terms.as_deref(), moment);
            }
            Event::Copy { id, blob, ref terms } => self.enqueue(id, blob, terms.as_deref(), moment),
            Event::Restore { id, shape, ref standing, ref key } => {
                self.restore(id, Blob { at: blob_at, shape }, **standing, moment);
                self.count_in(id, key.clone());
            }
            Event::Lease { ref ids, until, serial, detached } => {
                for id in ids.iter() {
                    self.change(id, moment, |entry| entry.leased(until, serial, detached))?;
                    bump(&mut self.totals.leased);
                }
            }
            Event::Extend { id, until, detached } => {
                let phase = Phase::leased(detached);
                self.change(id, moment, |entry| Entry { phase, at: until, ..entry })?;
            }
            Event::Remove { ref ids, cause } => self.remove_all(ids, cause, moment)?,
            Event::Return { id, due, cause, note } => {
                self.change(id, moment, |entry| {
                    let attempts = entry.attempts.saturating_sub((cause != Return::Failed).into());
                    let delivered = entry.delivered || cause != Return::Undelivered;
                    waiting(
                        noted(Entry { attempts, delivered, ..entry }, note, blob_at),
                        due,
                        moment,
                    )
                })?;
                match cause {
                    Return::Failed => bump(&mut self.totals.nacked),
                    Return::Released | Return::Undelivered => bump(&mut self.totals.released),
                }
            }
            Event::Die { id, reason, outbound, note } => {
                let phase = if outbound { Phase::Outbound(reason) } else { Phase::Dead(reason) };
                let stamp = self.next_place(moment.now);
                self.change(id, moment, |entry| {
                    let delivered = entry.delivered || entry.is_leased();
                    noted(Entry { phase, at: moment.now, stamp, delivered, ..entry }, note, blob_at)
                })?;
                bump(&mut self.totals.deaths[reason as usize]);
            }
            Event::Keep { id, damaged } => self.change(id, moment, |entry| match entry.phase {
                _ if damaged => {
                    Entry { phase: Phase::Dead(Reason::Corrupt), note: Note::Damaged, ..entry }
                }
                Phase::Outbound(reason) => Entry { phase: Phase::Dead(reason), ..entry },
                _ => entry,
            })?,
            Event::Replay { ref ids } => {
                for id in ids.iter() {
                    let fresh = |entry| Entry { attempts: 0, since: moment.now, ..entry };
                    self.change(id, moment, |entry| waiting(fresh(entry), Time::ALWAYS, moment))?;
                    bump(&mut self.totals.replayed);
                }
            }
            Event::Annotate { id, len } => {
                self.change(id, moment, |entry| noted(entry, Note::Text(len), blob_at))?;
            }
            Event::Pause(paused) => (self.paused, self.changed) = (paused, moment.end),
        }
        Ok(())
    }

    fn remove_all(&mut self, ids: &Ids, cause: Removal, moment: Moment) -> Result<(), Fault> {
        let acked = cause == Removal::Acked;
        // Only a leased message is acked, and none of those is in the backlog.
        let plain = if acked { Vec::new() } else { self.backlog.remove_behind_front(ids.iter()) };
        for id in ids.iter().filter(|id| plain.binary_search(id).is_err()) {
            self.remove(id, moment).ok_or(NO_MESSAGE)?;
        }
        let count = ids.len() as u64;
        match cause {
            Removal::Acked => self.totals.acked = self.totals.acked.saturating_add(count),
            Removal::Dropped => self.totals.dropped = self.totals.dropped.saturating_add(count),
            _ => {}
        }
        if !self.keys.by_id.is_empty() {
            let forget = moment.now.plus_ms(time::ms(self.config.dedup_window));
            match acked && forget > moment.now {
                true => ids.iter().for_each(|id| self.keys.keep_until(id, forget)),
                false => ids.iter().for_each(|id| self.keys.remove(id)),
            }
        }
        Ok(())
    }

    #[inline]
    fn change(
        &mut self,
        id: MessageId,
        moment: Moment,
        change: impl FnOnce(Entry) -> Entry,
    ) -> Result<(), Fault> {
        self.update(id, moment, change).ok_or(NO_MESSAGE)
    }

    fn enqueue(&mut self, id: MessageId, blob: Blob, terms: Option<&Terms>, moment: Moment) {
        let plain = Entry::from(Slot { id, blob, enqueued: moment.now });
        let Terms { due, ttl_ms, priority, group, key } = terms.cloned().unwrap_or_default();
        let (since, ttl_ms) = (due.max(moment.now), ttl_ms.unwrap_or(Entry::NO_TTL));
        self.admit(waiting(Entry { since, ttl_ms, priority, group, ..plain }, due, moment), moment);
        self.count_in(id, key);
    }

    #[inline]
    fn count_in(&mut self, id: MessageId, key: Option<Key>) {
        bump(&mut self.totals.enqueued);
        if let Some(key) = key {
            self.keys.insert(KeyEntry { id, key, until: Time::NEVER });
        }
    }

    fn restore(&mut self, id: MessageId, blob: Blob, standing: Standing, moment: Moment) {
        let Standing { phase, enqueued, since, at, priority, group, attempts, delivered, .. } =
            standing;
        let (ttl_ms, note) = (standing.ttl_ms.unwrap_or(Entry::NO_TTL), standing.note);
        let plain = Entry::from(Slot { id, blob, enqueued });
        let entry =
            Entry { phase, since, at, ttl_ms, priority, group, attempts, delivered, note, ..plain };
        let entry = match phase {
            Phase::Dead(_) | Phase::Outbound(_) => {
                let stamp = at.0.saturating_mul(PLACES_PER_MS);
                self.last_death = self.last_death.max(stamp);
                Entry { stamp, ..entry }
            }
            _ => waiting(entry, if phase == Phase::Delayed { at } else { Time::ALWAYS }, moment),
        };
        // The backlog expires from its front, so it must stay in order of time.
        if self.backlog.len > 0 && enqueued < self.backlog.back.enqueued {
            return self.track(entry, moment);
        }
        self.admit(entry, moment);
    }

    /// Places only rise, whatever the clock does.
    fn next_place(&mut self, now: Time) -> u64 {
        self.last_death =
            self.last_death.saturating_add(1).max(now.0.saturating_mul(PLACES_PER_MS));
        self.last_death
    }

    /// Ends a delay. It needs no record, and what the message builds on stays as it was.
    pub fn end_delay(&mut self, id: MessageId, moment: Moment) {
        self.update(id, moment, |entry| Entry { phase: Phase::Ready, ..entry });
    }

    /// The leased entries.
    pub fn leases(&self) -> Vec<Entry> {
        let leased = self.entries.iter().filter(|entry| entry.is_leased());
        leased.take(self.index.leased as usize).copied().collect()
    }

    fn move_leases(&mut self, step_ms: i64, moment: Moment) {
        for Entry { id, at, .. } in self.leases() {
            let at = Time(at.0.saturating_add_signed(step_ms));
            self.update(id, moment, |entry| Entry { at, ..entry });
        }
    }
}

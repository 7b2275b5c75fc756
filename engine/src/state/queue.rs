//! One queue's messages.
//!
//! Invariants:
//! - A message is in `backlog` or in `entries`, never in both.
//! - `index` reflects `entries` exactly. Every change goes through [`Queue::track`],
//!   [`Queue::update`] or [`Queue::remove`], which keep it so.
//! - Of a group's members, only its [head](Index::head) is ever ready.

use std::sync::Arc;

use super::backlog::Backlog;
use super::entry::{Entry, Phase};
use super::index::{Index, Rules, of_group};
use super::keys::Keys;
use super::paged::Paged;
use crate::time::Time;
use crate::{Backoff, MessageId, Position, QueueConfig, Totals};

/// When and where in the log a transition happens.
#[derive(Clone, Copy)]
pub(crate) struct Moment {
    pub now: Time,
    /// The end of its record.
    pub end: Position,
}

/// A blob of a message that compaction has copied.
#[derive(Clone, Copy)]
pub(crate) struct Move {
    pub id: MessageId,
    pub from: Position,
    pub to: Position,
}

pub(crate) struct Queue {
    pub name: Arc<str>,
    pub config: Arc<QueueConfig>,
    pub paused: bool,
    pub totals: Totals,
    /// The place in the box of the latest death.
    pub last_death: u64,
    pub backlog: Backlog,
    pub entries: Paged<Entry>,
    pub keys: Keys,
    pub index: Index,
    /// Its last change of settings, on which every delivery builds.
    pub changed: Position,
    /// Its place in the state's schedule. No deadline of the queue is earlier.
    pub scheduled: Time,
    /// What its name and settings may take in a checkpoint.
    pub(super) settings_bytes: u64,
}

/// They stand in the catalog as well.
fn settings_bytes(name: &str, config: &QueueConfig) -> u64 {
    let steps = if let Backoff::Steps(steps) = &config.backoff { steps.len() } else { 0 };
    2 * (128 + name.len() + config.metadata.len() + 10 * steps) as u64
}

impl Queue {
    pub fn new(name: Arc<str>, config: Arc<QueueConfig>) -> Self {
        Self {
            settings_bytes: settings_bytes(&name, &config),
            name,
            index: Index { rules: Rules::of(&config), ..Index::default() },
            config,
            paused: false,
            totals: Totals::default(),
            last_death: 0,
            backlog: Backlog::default(),
            entries: Paged::default(),
            keys: Keys::default(),
            changed: Position::default(),
            scheduled: Time::NEVER,
        }
    }

    pub fn configure(&mut self, config: Arc<QueueConfig>) {
        self.settings_bytes = settings_bytes(&self.name, &config);
        self.config = config;
        if Rules::of(&self.config) != self.index.rules {
            self.reindex();
        }
    }

    /// Builds the index from the entries.
    pub fn reindex(&mut self) {
        let rules = Rules::of(&self.config);
        self.index = Index { rules, ..Index::default() };
        for entry in self.entries.iter() {
            self.index.add(entry);
            if rules.is_member(entry) {
                self.index.members.insert((entry.group, entry.id));
            }
        }
        let members = self.index.members.share();
        members.iter().for_each(|(group, id)| self.align(*id, self.index.head(*group), None));
    }

    #[inline]
    pub fn get(&self, id: MessageId) -> Option<Entry> {
        self.entries.get(id).copied().or_else(|| self.backlog.get(id).map(Entry::from))
    }

    /// Adds a message that the queue does not hold.
    #[inline]
    pub fn admit(&mut self, entry: Entry, moment: Moment) {
        if entry.is_plain() && self.backlog.takes(entry.id) {
            return self.backlog.push(entry.slot());
        }
        self.track(entry, moment);
    }

    /// As `admit`, but with a full entry even if it is plain.
    #[inline]
    pub fn track(&mut self, entry: Entry, moment: Moment) {
        self.entries.insert(entry);
        self.index.add(&entry);
        self.regroup(None, Some(&entry), moment);
    }

    /// Replaces a message by what `change` makes of it. Gives `None` if the queue does not hold it.
    #[inline]
    pub fn update(
        &mut self,
        id: MessageId,
        moment: Moment,
        change: impl FnOnce(Entry) -> Entry,
    ) -> Option<()> {
        let plain = match self.backlog.remove_front(id) {
            Some(first) => first,
            None => match self.entries.get_mut(id) {
                None => self.backlog.remove(id)?,
                Some(stored) => {
                    let (old, new) = (*stored, change(*stored));
                    *stored = new;
                    self.index.remove(&old);
                    self.index.add(&new);
                    self.regroup(Some(&old), Some(&new), moment);
                    return Some(());
                }
            },
        };
        self.track(change(plain.into()), moment);
        Some(())
    }

    /// Gives `None` if the queue does not hold the message.
    #[inline]
    pub fn remove(&mut self, id: MessageId, moment: Moment) -> Option<()> {
        let Some(old) = self.entries.remove(id) else { return self.backlog.remove(id).map(drop) };
        self.index.remove(&old);
        self.regroup(Some(&old), None, moment);
        Some(())
    }

    /// Restores a group's invariant after one of its messages changed.
    #[inline]
    fn regroup(&mut self, old: Option<&Entry>, new: Option<&Entry>, moment: Moment) {
        if let Some(&Entry { group: group @ 1.., id, .. }) = old.or(new) {
            self.line_up((group, id), [old, new], moment);
        }
    }

    fn line_up(&mut self, member: (u64, MessageId), change: [Option<&Entry>; 2], moment: Moment) {
        let ((group, id), [old, new]) = (member, change);
        let [was, is] =
            [old, new].map(|entry| entry.is_some_and(|e| self.index.rules.is_member(e)));
        match (was, is) {
            (false, true) => self.index.members.insert((group, id)),
            (true, false) => drop(self.index.members.remove((group, id))),
            _ => {}
        }
        if new.is_some_and(Entry::is_leased) {
            return;
        }
        // The next member must not go out before the end of this one is durable.
        let advanced = was && (!is || old.is_some_and(Entry::is_leased));
        // Only this message, the first member and the one that was first can be out of line.
        let mut line = of_group(&self.index.members, group);
        let (first, second) = (line.next(), line.next());
        drop(line);
        let head = of_group(&self.index.busy, group).next().or(first);
        let this = Some(id).filter(|id| is && Some(*id) != first);
        let displaced = second.filter(|_| first == Some(id));
        for member in [first, this, displaced].into_iter().flatten() {
            self.align(member, head, advanced.then_some(moment.end));
        }
    }

    /// Makes a due member ready if it is its group's head, and held if it is not.
    fn align(&mut self, id: MessageId, head: Option<MessageId>, after: Option<Position>) {
        let Some(entry) = self.entries.get_mut(id).filter(|entry| entry.is_waiting()) else {
            return;
        };
        entry.stamp = entry.stamp.max(after.unwrap_or_default().0);
        let phase = if head == Some(id) { Phase::Ready } else { Phase::Held };
        if entry.phase != Phase::Delayed && entry.phase != phase {
            self.index.remove(entry);
            entry.phase = phase;
            self.index.add(entry);
        }
    }

    pub fn len(&self) -> u64 {
        self.backlog.len + self.entries.len() as u64
    }

    pub fn ready(&self) -> u64 {
        self.backlog.len + self.index.ready.len() as u64
    }

    /// How many messages a consumer could take now.
    pub fn deliverable(&self) -> u64 {
        if self.paused { 0 } else { self.ready() }
    }

    pub fn stored_bytes(&self) -> u64 {
        self.backlog.stored_bytes + self.index.stored_bytes
    }

    /// The ready messages in the order of delivery.
    #[inline]
    pub fn in_line(&self) -> impl Iterator<Item = Entry> {
        let entry = |rank: &u64| self.entries.get(MessageId(rank % MessageId::LIMIT)).copied();
        let plain = self.backlog.iter_from(MessageId(0)).map(Entry::from);
        merge(self.index.ready.iter().filter_map(entry), plain, Entry::rank)
    }

    /// The messages whose id is `from` or higher, by id.
    pub fn iter_from(&self, from: MessageId) -> impl Iterator<Item = Entry> {
        by_id(&self.backlog, &self.entries, from)
    }

    /// Points messages and errors to their copies. `moves` is sorted by id.
    pub fn relocate(&mut self, moves: &[Move]) {
        let mut plain = Vec::new();
        let moved = |id: MessageId, at: Position| {
            let from = moves.partition_point(|step| step.id < id);
            let mut same = moves[from..].iter().take_while(|step| step.id == id);
            same.find(|step| step.from == at).map_or(at, |step| step.to)
        };
        for Move { id, .. } in moves {
            match self.entries.get_mut(*id) {
                Some(entry) => {
                    (entry.blob.at, entry.note_at) =
                        (moved(*id, entry.blob.at), moved(*id, entry.note_at))
                }
                None => plain.push(*id),
            }
        }
        self.backlog.relocate(&plain, |slot| moved(slot.id, slot.blob.at));
    }

    /// When the first in line, at any priority, first became due.
    pub fn oldest_ready(&self) -> Option<Time> {
        let first_from = |rank: u64| self.index.ready.iter_from(rank).next().copied();
        let next_priority =
            |rank: &u64| first_from((rank | (MessageId::LIMIT - 1)).checked_add(1)?);
        let firsts = std::iter::successors(first_from(0), next_priority);
        let entries =
            firsts.filter_map(|rank| self.entries.get(MessageId(rank % MessageId::LIMIT)));
        entries.map(|entry| entry.since).chain(self.backlog.front().map(|slot| slot.enqueued)).min()
    }

    /// The length and the body bytes that count against the queue's bounds.
    pub fn load(&self) -> (u64, u64) {
        let index = &self.index;
        let (others, bytes) = match index.rules.ready_only {
            true => (0, index.ready_bytes),
            false => (index.delayed + index.held + index.leased, index.body_bytes),
        };
        (self.ready() + others, self.backlog.body_bytes + bytes)
    }

    pub fn is_bounded(&self) -> bool {
        self.config.max_length.is_some() || self.config.max_bytes.is_some()
    }

    pub fn exceeds_bounds(&self, (length, bytes): (u64, u64)) -> bool {
        self.config.max_length.is_some_and(|max| length > max)
            || self.config.max_bytes.is_some_and(|max| bytes > max)
    }
}

pub(super) fn by_id<'a>(
    backlog: &'a Backlog,
    entries: &'a Paged<Entry>,
    from: MessageId,
) -> impl Iterator<Item = Entry> + 'a {
    let plain = backlog.iter_from(from).map(Entry::from);
    merge(entries.iter_from(from).copied(), plain, |entry| entry.id.0)
}

/// Merges two sequences that are sorted by `key`.
#[inline]
fn merge(
    left: impl Iterator<Item = Entry>,
    right: impl Iterator<Item = Entry>,
    key: impl Fn(&Entry) -> u64,
) -> impl Iterator<Item = Entry> {
    let (mut left, mut right) = (left.peekable(), right.peekable());
    std::iter::from_fn(move || match left.peek() {
        Some(a) if right.peek().is_none_or(|b| key(a) < key(b)) => left.next(),
        _ => right.next(),
    })
}

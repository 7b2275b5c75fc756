//! The orders in which a queue needs its entries. All of it is derived, so none is checkpointed.

use super::entry::{Entry, Phase};
use super::paged::{Keyed, Paged};
use crate::time::{self, Time};
use crate::{MessageId, Overflow, QueueConfig};

/// The settings on which the index depends. When they change, it is rebuilt.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Rules {
    ttl_ms: u64,
    drops_oldest: bool,
    pub ready_only: bool,
    dead_holds_group: bool,
}

impl Rules {
    pub fn of(config: &QueueConfig) -> Self {
        Self {
            ttl_ms: config.ttl.map_or(Entry::NO_TTL, time::ms),
            drops_oldest: config.overflow == Overflow::DropOldest,
            ready_only: config.limit_ready_only,
            dead_holds_group: config.dead_letter_holds_group,
        }
    }

    pub fn expiry(&self, since: Time, own_ttl_ms: u64) -> Time {
        since.plus_ms(own_ttl_ms.min(self.ttl_ms))
    }

    /// Whether the entry takes a place in its group's line.
    pub fn is_member(&self, entry: &Entry) -> bool {
        entry.group != 0 && (entry.is_waiting() || entry.is_leased() || self.dead_holds_group)
    }

    /// When something next happens to the entry by itself.
    #[inline]
    fn timer(&self, entry: &Entry) -> Time {
        match entry.phase {
            Phase::Delayed => entry.at.min(self.expiry(entry.since, entry.ttl_ms)),
            Phase::Ready | Phase::Held => self.expiry(entry.since, entry.ttl_ms),
            Phase::Leased(_) => entry.at,
            Phase::Dead(_) | Phase::Outbound(_) => Time::NEVER,
        }
    }
}

#[derive(Default)]
pub(crate) struct Index {
    pub rules: Rules,
    /// By [`Entry::rank`].
    pub ready: Paged<u64>,
    pub timers: Paged<(Time, MessageId)>,
    /// By [`Entry::stamp`], which is the order of death.
    pub dead: Paged<(u64, MessageId)>,
    pub outbound: Paged<(u64, MessageId)>,
    /// The ids that may die as the oldest, in a queue that drops those.
    pub droppable: Paged<u64>,
    /// Each group's line. The queue keeps this itself, as it changes less often than the rest.
    pub members: Paged<(u64, MessageId)>,
    /// The members that are leased.
    pub busy: Paged<(u64, MessageId)>,
    pub delayed: u64,
    pub held: u64,
    pub leased: u64,
    pub ready_bytes: u64,
    /// The body bytes of all that are not dead.
    pub body_bytes: u64,
    pub stored_bytes: u64,
}

#[inline]
fn set<const ADD: bool, T: Keyed<Key = T>>(paged: &mut Paged<T>, item: T) {
    if ADD { paged.insert(item) } else { drop(paged.remove(item)) }
}

#[inline]
fn count<const ADD: bool>(counter: &mut u64, amount: u64) {
    if ADD { *counter += amount } else { *counter -= amount }
}

impl Index {
    #[inline]
    pub fn add(&mut self, entry: &Entry) {
        self.update::<true>(entry);
    }

    #[inline]
    pub fn remove(&mut self, entry: &Entry) {
        self.update::<false>(entry);
    }

    #[inline]
    fn update<const ADD: bool>(&mut self, entry: &Entry) {
        let (id, body) = (entry.id, entry.blob.shape.body.into());
        match entry.phase {
            Phase::Ready => {
                set::<ADD, _>(&mut self.ready, entry.rank());
                count::<ADD>(&mut self.ready_bytes, body);
            }
            Phase::Delayed => count::<ADD>(&mut self.delayed, 1),
            Phase::Held => count::<ADD>(&mut self.held, 1),
            Phase::Leased(_) => {
                count::<ADD>(&mut self.leased, 1);
                if entry.group != 0 {
                    set::<ADD, _>(&mut self.busy, (entry.group, id));
                }
            }
            Phase::Dead(_) => set::<ADD, _>(&mut self.dead, (entry.stamp, id)),
            Phase::Outbound(_) => set::<ADD, _>(&mut self.outbound, (entry.stamp, id)),
        }
        let timer = self.rules.timer(entry);
        if timer != Time::NEVER {
            set::<ADD, _>(&mut self.timers, (timer, id));
        }
        let counted = entry.phase == Phase::Ready || (entry.is_waiting() && !self.rules.ready_only);
        if self.rules.drops_oldest && counted {
            set::<ADD, _>(&mut self.droppable, id.0);
        }
        if entry.is_waiting() || entry.is_leased() {
            count::<ADD>(&mut self.body_bytes, body);
        }
        count::<ADD>(&mut self.stored_bytes, entry.stored_bytes());
    }

    /// The member that a group is waiting for: the leased one, or else the first.
    pub fn head(&self, group: u64) -> Option<MessageId> {
        of_group(&self.busy, group).next().or_else(|| of_group(&self.members, group).next())
    }
}

pub(super) fn of_group(
    set: &Paged<(u64, MessageId)>,
    group: u64,
) -> impl Iterator<Item = MessageId> {
    set.iter_from((group, MessageId(0))).take_while(move |item| item.0 == group).map(|item| item.1)
}

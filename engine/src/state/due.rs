//! What a queue does by itself: when a deadline passes, and when it is over a bound.

use super::entry::{Entry, Phase};
use super::queue::Queue;
use crate::time::Time;
use crate::{MessageId, Overflow};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Due {
    /// A delay or backoff is over.
    Delay,
    Lease,
    Ttl,
    Overflow,
    /// The box is over its cap.
    Cap,
    /// The dedup window is over.
    Key,
}

impl Queue {
    fn next_timer(&self) -> Option<(Time, MessageId)> {
        // The backlog is in order of time as well, unless the clock was stepped back.
        let expiry = |enqueued| self.index.rules.expiry(enqueued, Entry::NO_TTL);
        let plain = self.backlog.front().map(|slot| (expiry(slot.enqueued), slot.id));
        plain.into_iter().chain(self.index.timers.first().copied()).min()
    }

    pub fn over_bound(&self) -> Option<(Due, MessageId)> {
        if self.config.max_dead_letters.is_some_and(|cap| self.index.dead.len() as u64 > cap) {
            return self.index.dead.first().map(|(_, id)| (Due::Cap, *id));
        }
        if self.config.overflow != Overflow::DropOldest || !self.exceeds_bounds(self.load()) {
            return None;
        }
        let plain = self.backlog.front().map(|slot| slot.id);
        let oldest = self.index.droppable.first().map(|id| MessageId(*id)).into_iter().chain(plain);
        oldest.min().map(|id| (Due::Overflow, id))
    }

    /// The next thing to do at `now`.
    #[inline]
    pub fn next_due(&self, now: Time) -> Option<(Due, MessageId)> {
        if let Some((time, id)) = self.next_timer().filter(|(time, _)| *time <= now) {
            return Some(match self.entries.get(id).map(|entry| (entry.phase, entry.at)) {
                Some((Phase::Leased(_), _)) => (Due::Lease, id),
                Some((Phase::Delayed, due)) if due == time => (Due::Delay, id),
                _ => (Due::Ttl, id),
            });
        }
        let key = || self.keys.next_forgotten().filter(|(time, _)| *time <= now);
        self.over_bound().or_else(|| key().map(|(_, id)| (Due::Key, id)))
    }

    /// When there is next something to do.
    #[inline]
    pub fn next_deadline(&self) -> Time {
        if !self.index.outbound.is_empty() || self.over_bound().is_some() {
            return Time::ALWAYS;
        }
        let times = self.next_timer().into_iter().chain(self.keys.next_forgotten());
        times.map(|(time, _)| time).min().unwrap_or(Time::NEVER)
    }
}

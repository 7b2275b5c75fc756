//! What a store in the model's state must show.

use walq::{ExchangeKind, MessageInfo, QueueConfig, QueueStats, Reason, State};

use super::*;

/// The numbers in a queue's [`QueueStats`].
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counts {
    paused: bool,
    /// In the order of [`State::ALL`].
    states: [u64; 5],
    bytes: u64,
    pub(super) dead_dropped: u64,
    pub(super) enqueued: u64,
    pub(super) leased: u64,
    pub(super) acked: u64,
    pub(super) nacked: u64,
    pub(super) released: u64,
    pub(super) replayed: u64,
    /// In the order of [`Reason::ALL`].
    pub(super) died: [u64; Reason::ALL.len()],
}

impl From<QueueStats> for Counts {
    fn from(stats: QueueStats) -> Self {
        let totals = stats.totals;
        Self {
            paused: stats.paused,
            states: [stats.delayed, stats.ready, stats.held, stats.leased, stats.dead],
            bytes: stats.bytes,
            dead_dropped: stats.dead_dropped,
            enqueued: totals.enqueued,
            leased: totals.leased,
            acked: totals.acked,
            nacked: totals.nacked,
            released: totals.released,
            replayed: totals.replayed,
            died: Reason::ALL.map(|reason| totals.died(reason)),
        }
    }
}

impl Model {
    /// The time.
    pub fn now(&self) -> SystemTime {
        self.now
    }

    /// Each queue's name and settings.
    pub fn queues(&self) -> impl Iterator<Item = (Name, &QueueConfig)> {
        self.queues.iter().map(|queue| (queue.name, &*queue.config))
    }

    /// Each exchange's name and kind, by name.
    pub fn exchanges(&self) -> impl Iterator<Item = (Name, ExchangeKind)> {
        self.exchanges.iter().map(|(name, kind)| (*name, *kind))
    }

    /// Each binding's exchange, queue and key, sorted.
    pub fn bindings(&self) -> impl Iterator<Item = (Name, Name, Name)> {
        self.bindings.iter().copied()
    }

    /// A queue's stats, if it exists.
    pub fn counts(&self, name: &str) -> Option<Counts> {
        let queue = self.queue(name).ok()?;
        let mut counts = Counts { paused: queue.paused, ..queue.totals };
        for entry in self.entries_of(name) {
            counts.states[self.state(entry) as usize] += 1;
            if !matches!(entry.phase, Phase::Dead { .. }) {
                counts.bytes += entry.content.body.len() as u64;
            }
        }
        Some(counts)
    }

    /// A queue's messages, in the order of their ids.
    pub fn serials(&self, queue: &str) -> impl Iterator<Item = Serial> {
        self.entries_of(queue).map(|entry| entry.serial)
    }

    /// A queue's box, oldest death first.
    pub fn letters(&self, queue: &str) -> Vec<Serial> {
        self.dead(queue, false)
    }

    pub(super) fn dead(&self, queue: &str, travelling: bool) -> Vec<Serial> {
        let letters = self.entries_of(queue).filter_map(|entry| match entry.phase {
            Phase::Dead { order, forwarding, .. } if forwarding == travelling => {
                Some((order, entry.serial))
            }
            _ => None,
        });
        letters.collect::<BTreeMap<_, _>>().into_values().collect()
    }

    /// Every message, in the order of the ids.
    pub fn messages(&self) -> impl ExactSizeIterator<Item = Serial> {
        self.entries.iter().map(|entry| entry.serial)
    }

    /// Whether the lease holds, and outlasts the process.
    pub fn is_detached(&self, wanted: Ticket) -> bool {
        self.entries.iter().any(|entry| {
            matches!(entry.phase, Phase::Leased { ticket, holder: Holder::Token, .. } if ticket == wanted)
        })
    }

    /// The leases that hold.
    pub fn leases(&self) -> impl Iterator<Item = (Ticket, Serial)> {
        self.entries.iter().filter_map(|entry| match entry.phase {
            Phase::Leased { ticket, .. } => Some((ticket, entry.serial)),
            _ => None,
        })
    }

    /// Whether the store holds the message, or remembers its key.
    pub fn knows(&self, serial: Serial) -> bool {
        self.entry(serial).is_some() || self.acked_keys.iter().any(|key| key.serial == serial)
    }

    /// Whether the store holds the message, with nothing of its group before it.
    pub fn is_at_head(&self, serial: Serial) -> bool {
        self.entry(serial).is_some_and(|entry| self.blocker(entry).is_none())
    }

    /// All about a message, with serials in place of ids. Of an error that the store words itself,
    /// only a telling part is given.
    pub fn info(&self, serial: Serial) -> Option<MessageInfo> {
        let entry = self.entry(serial)?;
        let content = &entry.content;
        let mut info = MessageInfo::default();
        info.id = serial.0.into();
        info.queue = entry.queue.to_owned();
        info.state = self.state(entry);
        info.attempts = entry.attempts;
        info.delivered = entry.delivered || info.state == State::Leased;
        info.body = content.body.clone();
        info.headers = content.headers.clone();
        info.key = content.key.clone();
        info.group = content.group.clone();
        info.properties = content.properties.clone();
        info.priority = entry.priority;
        info.ttl = entry.ttl;
        info.exchange = entry.exchange.to_string();
        info.routing_key = entry.routing_key.to_string();
        info.deaths = entry.deaths.to_vec();
        info.enqueued_at = entry.enqueued_at;
        info.waiting_since = entry.waiting_since;
        info.error = entry.error.as_deref().map(str::to_owned);
        match entry.phase {
            Phase::Waiting { due } if due > self.now => info.due_at = Some(due),
            Phase::Waiting { .. } => info.held_by = self.blocker(entry).map(|head| head.0.into()),
            Phase::Leased { deadline, .. } => info.lease_deadline = Some(deadline),
            Phase::Dead { reason, at, .. } => {
                (info.reason, info.died_at) = (Some(reason), Some(at))
            }
        }
        Some(info)
    }
}

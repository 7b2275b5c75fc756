//! The reference model: how a store behaves, with no disk, no index and no thought for speed.
//!
//! It takes only plain data types from `walq`. All messages lie in one list, and every question is
//! answered by reading that list.

mod apply;
mod call;
mod enqueue;
mod routing;
mod tend;
mod view;

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
    time::{Duration, SystemTime},
};

use walq::{Death, ExchangeKind, Message, QueueConfig, Reason, State};

pub use call::{Bulk, Call, Choice, Name, Part, Refusal, Reply, Sent, Serial, Ticket};
pub use tend::{Sequels, TooManyOrders};
pub use view::Counts;

/// A whole store at one moment.
#[derive(Clone, Debug, PartialEq)]
pub struct Model {
    now: SystemTime,
    /// The last number given to a message or a lease.
    last_number: u64,
    /// Oldest first.
    queues: Vec<Queue>,
    exchanges: BTreeMap<Name, ExchangeKind>,
    /// Exchange, queue and key.
    bindings: BTreeSet<(Name, Name, Name)>,
    /// By serial.
    entries: Vec<Entry>,
    acked_keys: Vec<AckedKey>,
    /// When the latest dedup window that is over ended.
    forgotten_at: SystemTime,
}

#[derive(Clone, Debug, PartialEq)]
struct Queue {
    name: Name,
    config: Rc<QueueConfig>,
    paused: bool,
    /// Only the running totals are kept here.
    totals: Counts,
}

#[derive(Clone, Debug, PartialEq)]
struct Entry {
    serial: Serial,
    queue: Name,
    content: Rc<Message>,
    priority: u8,
    ttl: Option<Duration>,
    exchange: Rc<str>,
    routing_key: Rc<str>,
    deaths: Rc<[Death]>,
    enqueued_at: SystemTime,
    waiting_since: SystemTime,
    attempts: u32,
    delivered: bool,
    /// For the errors that the store words itself, a telling part.
    error: Option<Rc<str>>,
    phase: Phase,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    Waiting { due: SystemTime },
    Leased { ticket: Ticket, deadline: SystemTime, holder: Holder },
    Dead { reason: Reason, at: SystemTime, order: u64, forwarding: bool },
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Holder {
    Process,
    Token,
    /// The lease is over for this reason, and the message has yet to go back.
    Gone(Loss),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Loss {
    Dropped,
    Crashed,
    Closed,
    /// The call that took the lease never returned it.
    Undelivered,
}

#[derive(Clone, Debug, PartialEq)]
struct AckedKey {
    queue: Name,
    serial: Serial,
    content: Rc<Message>,
    until: SystemTime,
}

impl Model {
    /// An empty store.
    pub fn new(now: SystemTime) -> Self {
        Self {
            now,
            last_number: 0,
            queues: Vec::new(),
            exchanges: BTreeMap::new(),
            bindings: BTreeSet::new(),
            entries: Vec::new(),
            acked_keys: Vec::new(),
            forgotten_at: SystemTime::UNIX_EPOCH,
        }
    }

    fn fresh_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    fn queue(&self, name: &str) -> Result<&Queue, Refusal> {
        self.queues.iter().find(|queue| queue.name == name).ok_or(Refusal::NoQueue)
    }

    fn queue_mut(&mut self, name: &str) -> Result<&mut Queue, Refusal> {
        self.queues.iter_mut().find(|queue| queue.name == name).ok_or(Refusal::NoQueue)
    }

    /// For a queue that is known to exist.
    fn config(&self, name: &str) -> &QueueConfig {
        &self.queue(name).expect("the queue exists").config
    }

    fn totals(&mut self, name: &str) -> &mut Counts {
        &mut self.queue_mut(name).expect("the queue exists").totals
    }

    fn entries_of(&self, queue: &str) -> impl Iterator<Item = &Entry> + Clone {
        self.entries.iter().filter(move |entry| entry.queue == queue)
    }

    fn entry(&self, serial: Serial) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.serial == serial)
    }

    fn entry_mut(&mut self, serial: Serial) -> &mut Entry {
        self.entries.iter_mut().find(|entry| entry.serial == serial).expect("the message exists")
    }

    fn remove(&mut self, serial: Serial) -> Entry {
        let index = self.entries.iter().position(|entry| entry.serial == serial);
        self.entries.remove(index.expect("the message exists"))
    }

    /// The message that `entry` must wait for: its group's leased one, or else the first.
    fn blocker(&self, entry: &Entry) -> Option<Serial> {
        entry.content.group.as_ref()?;
        let dead_holds = self.config(entry.queue).dead_letter_holds_group;
        let mut line = self.entries_of(entry.queue).filter(|other| {
            other.content.group == entry.content.group
                && (dead_holds || !matches!(other.phase, Phase::Dead { .. }))
        });
        let leased = line.clone().find(|other| matches!(other.phase, Phase::Leased { .. }));
        leased.or(line.next()).map(|head| head.serial).filter(|head| *head != entry.serial)
    }

    fn state(&self, entry: &Entry) -> State {
        match entry.phase {
            Phase::Waiting { due } if due > self.now => State::Delayed,
            Phase::Waiting { .. } if self.blocker(entry).is_some() => State::Held,
            Phase::Waiting { .. } => State::Ready,
            Phase::Leased { .. } => State::Leased,
            Phase::Dead { forwarding: true, .. } => State::Delayed,
            Phase::Dead { .. } => State::Dead,
        }
    }

    /// The messages that count against a queue's bounds.
    fn load(&self, queue: &str) -> impl Iterator<Item = &Entry> {
        let ready_only = self.config(queue).limit_ready_only;
        self.entries_of(queue).filter(move |entry| match entry.phase {
            Phase::Dead { .. } => false,
            _ => !ready_only || self.state(entry) == State::Ready,
        })
    }

    /// Whether these messages are more than the queue may hold.
    fn exceed_bounds<'a>(
        &self,
        queue: &str,
        messages: impl Iterator<Item = &'a Rc<Message>>,
    ) -> bool {
        let config = self.config(queue);
        let (length, bytes) =
            messages.fold((0, 0), |(n, sum), m| (n + 1, sum + m.body.len() as u64));
        config.max_length.is_some_and(|max| length > max)
            || config.max_bytes.is_some_and(|max| bytes > max)
    }
}

//! What can be asked of a store, and what it answers.

use std::{rc::Rc, time::Duration};

use walq::{ExchangeKind, Message, Outcome, QueueConfig, Select};

/// The name of a queue or an exchange, or a routing key.
pub type Name = &'static str;

/// The model's number for a message. A store's ids may skip, but rise in the same order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Serial(pub u64);

/// The model's number for a lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(pub u64);

/// One call. Each is the store's method of the like name.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub enum Call {
    Declare(Name, Rc<QueueConfig>),
    DeleteQueue(Name),
    Pause(Name, bool),
    DeclareExchange(Name, ExchangeKind),
    DeleteExchange(Name),
    Bind { exchange: Name, queue: Name, key: Name, bound: bool },
    Commit(Vec<Part>),
    Import { queue: Name, message: Rc<Message>, attempts: u32, age: Duration },
    Lease { queue: Name, max: usize, detached: bool },
    Settle(Vec<Ticket>, Outcome),
    Extend(Ticket, Duration),
    Detach(Ticket),
    Drop(Ticket),
    Cancel(Name, Serial),
    Bulk(Name, Bulk, Choice),
}

/// One part of an atomic commit.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub enum Part {
    Enqueue(Name, Rc<Message>),
    Publish(Name, Name, Rc<Message>),
    Settle(Ticket, Outcome),
}

/// What to do with each chosen message.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Bulk {
    Replay,
    PurgeDead,
    Purge,
    MoveTo(Name),
}

/// A [`Select`] whose ids are given as serials.
#[derive(Clone, Debug, Default)]
pub struct Choice {
    /// Stands for [`Select::ids`].
    pub serials: Option<Vec<Serial>>,
    /// The other conditions.
    pub select: Select,
}

/// The answer to a [`Call`] that succeeds.
#[derive(Clone, Debug, PartialEq)]
pub enum Reply {
    /// There is nothing to tell.
    Done,
    /// This many messages were affected.
    Count(u64),
    /// What became of each new message.
    Sent(Vec<Sent>),
    /// The imported message.
    Imported(Serial),
    /// The new leases, in order.
    Leased(Vec<(Ticket, Serial)>),
    /// The leases that had already ended.
    Lost(Vec<Ticket>),
}

/// As [`walq::Enqueued`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Sent {
    pub serial: Serial,
    pub duplicate: bool,
    pub overflowed: bool,
}

/// The errors that follow from a store's content. A refused call changes nothing.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Refusal {
    NoQueue,
    NoExchange,
    NoRoute,
    KeyConflict,
    QueueFull,
    LeaseLost,
    Invalid,
}

impl Refusal {
    /// The refusal that an error stands for, if any.
    pub fn of(error: &walq::Error) -> Option<Self> {
        use walq::Error;
        Some(match error {
            Error::NoQueue { .. } => Self::NoQueue,
            Error::NoExchange { .. } => Self::NoExchange,
            Error::NoRoute { .. } => Self::NoRoute,
            Error::KeyConflict { .. } => Self::KeyConflict,
            Error::QueueFull { .. } => Self::QueueFull,
            Error::LeaseLost => Self::LeaseLost,
            Error::Invalid { .. } => Self::Invalid,
            _ => return None,
        })
    }
}

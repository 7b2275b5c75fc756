//! A message on its way in, and what a store tells about one.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::{MessageId, Reason, State};

/// A message to enqueue or publish. Text and bytes convert into one.
///
/// ```
/// # use {std::time::Duration, walq::Message};
/// let message = Message::new("ship it").key("order-42").delay(Duration::from_secs(60));
/// assert_eq!(message.body, b"ship it");
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// The content, which walq does not interpret.
    pub body: Vec<u8>,
    /// Names with values, at most 64 KiB together with `properties`.
    pub headers: Vec<(String, Vec<u8>)>,
    /// The caller's name for it. While the queue holds the key, and for its `dedup_window` after
    /// the ack, the same body under it is a duplicate and a different one is an error.
    pub key: Option<String>,
    /// Messages of one group go out one at a time, in id order.
    pub group: Option<String>,
    /// Higher goes first.
    pub priority: u8,
    /// It is not delivered until this long after it was enqueued.
    pub delay: Option<Duration>,
    /// It is not delivered before this time.
    pub due_at: Option<SystemTime>,
    /// It dies if it is still waiting this long after it first became due. The shorter of this
    /// and the queue's TTL counts.
    pub ttl: Option<Duration>,
    /// Bytes for a protocol front, which walq does not interpret.
    pub properties: Vec<u8>,
}

impl Message {
    /// A message with this body and no options.
    pub fn new(body: impl Into<Vec<u8>>) -> Self {
        Self { body: body.into(), ..Self::default() }
    }

    /// Adds a header.
    #[must_use]
    pub fn header(mut self, name: impl Into<String>, value: impl Into<Vec<u8>>) -> Self {
        self.headers.push((name.into(), value.into()));
        self
    }

    setters! {
        key: impl Into<String> as String,
        group: impl Into<String> as String,
        priority: u8,
        delay: Duration,
        due_at: SystemTime,
        ttl: Duration,
        properties: impl Into<Vec<u8>> as Vec<u8>,
    }
}

/// What [`Queue::enqueue`](crate::Queue::enqueue) takes: a [`Message`], text or bytes.
///
/// A type of your own that converts into a message needs only an empty `impl`.
pub trait Payload: Into<Message> {
    /// The body, if this is nothing but a borrowed one. It then goes to the log without a copy of
    /// its own.
    fn borrowed_body<'a>(&self) -> Option<&'a [u8]>
    where
        Self: 'a,
    {
        None
    }
}

impl Payload for Message {}

macro_rules! owned_bodies {
    ($([$($generics:tt)*] $body:ty),+) => {$(
        impl<$($generics)*> From<$body> for Message {
            fn from(body: $body) -> Self {
                Self::new(body)
            }
        }

        impl<$($generics)*> Payload for $body {}
    )+};
}

macro_rules! borrowed_bodies {
    ($([$($generics:tt)*] $body:ty),+) => {$(
        impl<$($generics)*> From<&$body> for Message {
            fn from(body: &$body) -> Self {
                Self::new(AsRef::<[u8]>::as_ref(body))
            }
        }

        impl<$($generics)*> Payload for &$body {
            fn borrowed_body<'a>(&self) -> Option<&'a [u8]>
            where
                Self: 'a,
            {
                Some((*self).as_ref())
            }
        }
    )+};
}

owned_bodies!([] String, [] Vec<u8>, [const N: usize] [u8; N]);
borrowed_bodies!([] str, [] String, [] [u8], [] Vec<u8>, [const N: usize] [u8; N]);

/// What became of an enqueued message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Enqueued {
    /// Its id; for a duplicate, the first message's.
    pub id: MessageId,
    /// The queue already knew this key and body, so nothing was added.
    pub duplicate: bool,
    /// The queue was at its bound, so the message died as `overflow`.
    pub overflowed: bool,
}

/// One line of the history that a message gathers when it passes through dead-letter exchanges.
#[derive(Clone, Debug, PartialEq, Eq, bincode::Encode, bincode::Decode)]
pub struct Death {
    /// Where it died.
    pub queue: String,
    /// Why.
    pub reason: Reason,
    /// How often it died there for that reason.
    pub count: u64,
    /// When it first did.
    pub time: SystemTime,
    /// The exchange through which it had come that time.
    pub exchange: String,
    /// The routing key under which it had come that time.
    pub routing_key: String,
    /// The TTL of its own that it had that time.
    pub ttl: Option<Duration>,
    /// This was the first death of all.
    pub first: bool,
}

/// All that a store knows about a message.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MessageInfo {
    /// Its id.
    pub id: MessageId,
    /// The queue that holds it.
    pub queue: String,
    /// Where it stands.
    pub state: State,
    /// The attempts used so far, a current lease included.
    pub attempts: u32,
    /// It has been delivered, even if that attempt was not counted.
    pub delivered: bool,
    /// Its body.
    pub body: Vec<u8>,
    /// Its headers.
    pub headers: Vec<(String, Vec<u8>)>,
    /// Its key.
    pub key: Option<String>,
    /// Its group.
    pub group: Option<String>,
    /// Its priority.
    pub priority: u8,
    /// Its own TTL.
    pub ttl: Option<Duration>,
    /// Its opaque properties.
    pub properties: Vec<u8>,
    /// The exchange it came through; empty if it was enqueued.
    pub exchange: String,
    /// The routing key it came under; the queue's name if it was enqueued.
    pub routing_key: String,
    /// Its deaths in other queues, newest first.
    pub deaths: Vec<Death>,
    /// When it entered the queue.
    pub enqueued_at: SystemTime,
    /// When it first became due or was last replayed. Its TTL counts from here.
    pub waiting_since: SystemTime,
    /// When it becomes ready, if it is delayed.
    pub due_at: Option<SystemTime>,
    /// When its lease ends, if it is leased.
    pub lease_deadline: Option<SystemTime>,
    /// The message of its group that it waits behind, if it is held.
    pub held_by: Option<MessageId>,
    /// The last error.
    pub error: Option<String>,
    /// Why it died, if it is dead.
    pub reason: Option<Reason>,
    /// When it died, if it is dead.
    pub died_at: Option<SystemTime>,
    /// Its stored bytes fail their checksum: `body` is what the disk gave, and the key, group,
    /// headers and history are left out.
    pub damaged: bool,
}

impl Default for MessageInfo {
    fn default() -> Self {
        Self {
            id: MessageId::default(),
            queue: String::new(),
            state: State::Ready,
            attempts: 0,
            delivered: false,
            body: Vec::new(),
            headers: Vec::new(),
            key: None,
            group: None,
            priority: 0,
            ttl: None,
            properties: Vec::new(),
            exchange: String::new(),
            routing_key: String::new(),
            deaths: Vec::new(),
            enqueued_at: UNIX_EPOCH,
            waiting_since: UNIX_EPOCH,
            due_at: None,
            lease_deadline: None,
            held_by: None,
            error: None,
            reason: None,
            died_at: None,
            damaged: false,
        }
    }
}

/// A message in a queue's dead-letter box.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeadLetter {
    /// The message's id.
    pub id: MessageId,
    /// Why it died.
    pub reason: Reason,
    /// The last error, if there was one.
    pub error: Option<String>,
    /// The attempts it used.
    pub attempts: u32,
    /// When it died.
    pub died_at: SystemTime,
    /// The message, whole.
    pub message: MessageInfo,
}

impl DeadLetter {
    /// The message's body.
    pub fn body(&self) -> &[u8] {
        &self.message.body
    }

    /// The message's key.
    pub fn key(&self) -> Option<&str> {
        self.message.key.as_deref()
    }

    pub(crate) fn of(message: MessageInfo) -> Option<Self> {
        Some(Self {
            id: message.id,
            reason: message.reason?,
            error: message.error.clone(),
            attempts: message.attempts,
            died_at: message.died_at?,
            message,
        })
    }
}

/// How a lease ends.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The message is done, and gone.
    Ack,
    /// The attempt failed with this error. The message waits out its backoff, or dies as
    /// `max_attempts` if that was its last.
    Nack(String),
    /// The message dies at once as `rejected`, with this error.
    Reject(String),
    /// The message dies at once as `undecodable`, with this error.
    Undecodable(String),
    /// The message goes back, and the attempt is not counted.
    Release,
    /// As `Release`, but it is not delivered again for this long.
    ReleaseAfter(Duration),
}

impl Outcome {
    pub(crate) fn error(&self) -> &str {
        match self {
            Self::Nack(error) | Self::Reject(error) | Self::Undecodable(error) => error,
            Self::Ack | Self::Release | Self::ReleaseAfter(_) => "",
        }
    }
}

//! Messages as operators see them: on the socket, in `--json` and in an export.

use std::time::{Duration, SystemTime};

use bincode::{Decode, Encode};
use serde::{Deserialize, Serialize};
use walq::{Message, MessageId, MessageInfo, Reason, State, Token};

use crate::{Bytes, Error, Headers, Result, Text, Time, values::millis};

/// Everything that the store knows of one message. An import needs only a queue and a body.
#[derive(Clone, Debug, Default, PartialEq, Encode, Decode, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a JSON object that describes a message")]
pub struct Record {
    /// The message's id; 0 in an import asks for a new one.
    pub id: u64,
    /// The queue that holds it.
    pub queue: String,
    /// Its state. An import without one goes by `due_at`.
    pub state: Option<Text<State>>,
    /// The attempts used so far, a current lease included.
    pub attempt: u32,
    /// The producer's own name for it.
    pub key: Option<String>,
    /// The token of the lease that this request took.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token: Option<Text<Token>>,
    /// The body, if it is UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub body: Option<String>,
    /// The body, if it is not.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub body_base64: Option<Bytes>,
    /// Its headers.
    #[serde(skip_serializing_if = "Headers::is_empty")]
    pub headers: Headers,
    /// Its group.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
    /// Its priority.
    pub priority: u8,
    /// Whether it has been delivered before, even if the attempt was not counted.
    pub delivered: bool,
    /// Its own TTL.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ttl_ms: Option<u64>,
    /// The opaque properties that a protocol front keeps with it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub properties_base64: Option<Bytes>,
    /// The exchange that it was published to.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub exchange: String,
    /// The routing key that it was published with; empty if it was enqueued.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub routing_key: String,
    /// When it was enqueued.
    pub enqueued_at: Option<Time>,
    /// When its TTL began to count, if not at `enqueued_at`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub waiting_since: Option<Time>,
    /// When its delay or backoff ends.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub due_at: Option<Time>,
    /// When its lease ends.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lease_deadline: Option<Time>,
    /// The message of its group that it waits behind.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub held_by: Option<u64>,
    /// Why it died.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<Text<Reason>>,
    /// The error of its last failed attempt.
    pub error: Option<String>,
    /// When it died.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub died_at: Option<Time>,
    /// Its deaths in queues that sent it on to an exchange, newest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub deaths: Vec<Death>,
    /// Whether its stored bytes fail their checksum.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub damaged: bool,
}

/// A message's deaths in one queue for one reason.
#[derive(Clone, Debug, PartialEq, Encode, Decode, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Death {
    /// Where it died.
    pub queue: String,
    /// Why.
    pub reason: Text<Reason>,
    /// How often.
    pub count: u64,
    /// The first time.
    pub time: Time,
    /// The exchange that it had come through.
    pub exchange: String,
    /// The routing key that it had.
    pub routing_key: String,
    /// The TTL that it had.
    pub ttl_ms: Option<u64>,
    /// Whether this was its first death of all.
    pub first: bool,
}

impl Record {
    /// The body, whichever field holds it.
    pub fn bytes(&self) -> &[u8] {
        let binary = self.body_base64.as_ref().map_or(&[][..], |bytes| &bytes.0);
        self.body.as_ref().map_or(binary, String::as_bytes)
    }

    /// About how much memory the record takes, for bounding a page of them.
    pub(crate) fn weight(&self) -> usize {
        let headers = self.headers.0.iter().map(|(name, value)| name.len() + value.len());
        size_of::<Self>()
            + self.bytes().len()
            + headers.sum::<usize>()
            + self.properties_base64.as_ref().map_or(0, |bytes| bytes.0.len())
            + self.error.as_ref().map_or(0, String::len)
    }

    /// The message to import. Times that the record leaves out are `now`.
    pub(crate) fn into_message(self, now: SystemTime) -> Result<MessageInfo> {
        let body = match (self.body, self.body_base64) {
            (Some(text), None) => text.into_bytes(),
            (None, Some(bytes)) => bytes.0,
            _ => return Err(Error::refused("a message needs either `body` or `body_base64`")),
        };
        if self.queue.is_empty() {
            return Err(Error::refused("a message needs a `queue`"));
        }
        let waiting = if self.due_at.is_some() { State::Delayed } else { State::Ready };
        let state = self.state.map_or(waiting, |state| state.0);
        let dead = state == State::Dead;
        if dead != self.reason.is_some() {
            return Err(Error::refused("a `reason` and the `state` \"dead\" go together"));
        }
        let enqueued_at = self.enqueued_at.map_or(now, Into::into);
        let waiting_since = match (self.waiting_since, self.enqueued_at, self.due_at) {
            (Some(time), ..) | (None, None, Some(time)) => time.into(),
            _ => enqueued_at,
        };
        let direct = self.exchange.is_empty() && self.routing_key.is_empty();
        let routing_key = if direct { self.queue.clone() } else { self.routing_key };
        let mut message = MessageInfo::default();
        message.id = self.id.into();
        message.queue = self.queue;
        message.state = state;
        message.attempts = self.attempt;
        message.delivered = self.delivered;
        message.body = body;
        message.headers = self.headers.0;
        message.key = self.key;
        message.group = self.group;
        message.priority = self.priority;
        message.ttl = self.ttl_ms.map(Duration::from_millis);
        message.properties = self.properties_base64.unwrap_or_default().0;
        message.exchange = self.exchange;
        message.routing_key = routing_key;
        message.deaths = self.deaths.into_iter().map(Into::into).collect();
        message.enqueued_at = enqueued_at;
        message.waiting_since = waiting_since;
        message.due_at = self.due_at.map(Into::into);
        message.error = self.error;
        message.reason = self.reason.map(|reason| reason.0);
        message.died_at = dead.then(|| self.died_at.map_or(now, Into::into));
        message.damaged = self.damaged;
        Ok(message)
    }
}

impl From<MessageInfo> for Record {
    fn from(message: MessageInfo) -> Self {
        let (body, body_base64) = match String::from_utf8(message.body) {
            Ok(text) => (Some(text), None),
            Err(error) => (None, Some(Bytes(error.into_bytes()))),
        };
        let direct = message.exchange.is_empty() && message.routing_key == message.queue;
        Self {
            id: message.id.get(),
            queue: message.queue,
            state: Some(Text(message.state)),
            attempt: message.attempts,
            key: message.key,
            token: None,
            body,
            body_base64,
            headers: Headers(message.headers),
            group: message.group,
            priority: message.priority,
            delivered: message.delivered,
            ttl_ms: message.ttl.map(millis),
            properties_base64: Some(Bytes(message.properties)).filter(|bytes| !bytes.0.is_empty()),
            exchange: message.exchange,
            routing_key: if direct { String::new() } else { message.routing_key },
            enqueued_at: Some(message.enqueued_at.into()),
            waiting_since: (message.waiting_since != message.enqueued_at)
                .then(|| message.waiting_since.into()),
            due_at: message.due_at.map(Into::into),
            lease_deadline: message.lease_deadline.map(Into::into),
            held_by: message.held_by.map(MessageId::get),
            reason: message.reason.map(Text),
            error: message.error,
            died_at: message.died_at.map(Into::into),
            deaths: message.deaths.into_iter().map(Into::into).collect(),
            damaged: message.damaged,
        }
    }
}

impl From<walq::Death> for Death {
    fn from(death: walq::Death) -> Self {
        let walq::Death { queue, reason, count, time, exchange, routing_key, ttl, first } = death;
        let (reason, time, ttl_ms) = (Text(reason), time.into(), ttl.map(millis));
        Self { queue, reason, count, time, exchange, routing_key, ttl_ms, first }
    }
}

impl From<Death> for walq::Death {
    fn from(death: Death) -> Self {
        let Death { queue, reason, count, time, exchange, routing_key, ttl_ms, first } = death;
        let (reason, time, ttl) = (reason.0, time.into(), ttl_ms.map(Duration::from_millis));
        Self { queue, reason, count, time, exchange, routing_key, ttl, first }
    }
}

/// What a producer sets on a message besides its body; see [`walq::Message`].
#[derive(Clone, Debug, Default, Encode, Decode)]
pub struct Draft {
    /// The producer's own name for it.
    pub key: Option<String>,
    /// Its group.
    pub group: Option<String>,
    /// Its priority.
    pub priority: u8,
    /// How long until it is due.
    pub delay: Option<Duration>,
    /// When it is due.
    pub due_at: Option<Time>,
    /// How long it may wait once it is due.
    pub ttl: Option<Duration>,
    /// Its headers.
    pub headers: Headers,
}

impl Draft {
    pub(crate) fn with_body(&self, body: Vec<u8>) -> Message {
        let mut message = Message::new(body).priority(self.priority);
        message.headers = self.headers.0.clone();
        message.key = self.key.clone();
        message.group = self.group.clone();
        message.delay = self.delay;
        message.due_at = self.due_at.map(Into::into);
        message.ttl = self.ttl;
        message
    }
}

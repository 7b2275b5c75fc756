//! What is stored with a body, and making a message ready for the log before any lock is taken.

use std::borrow::Cow;
use std::time::Duration;

use bincode::{Decode, Encode};
use xxhash_rust::xxh3::xxh3_64;

use crate::error::at_most;
use crate::limits::{self, Limits, check_name};
use crate::log::blob::{Loaded, Parts};
use crate::state::keys::Key;
use crate::state::record::Terms;
use crate::time::{self, Now, Time};
use crate::{Death, Message, Payload, Result, codec};

/// The most entries in a message's history of deaths.
pub(crate) const DEATHS: usize = 4096;

/// An envelope with nothing in it is stored as no bytes at all.
#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub(crate) struct Envelope {
    pub key: Option<String>,
    pub group: Option<String>,
    pub headers: Vec<(String, Vec<u8>)>,
    pub properties: Vec<u8>,
    /// The exchange and routing key, unless it came straight to its queue.
    pub route: Option<(String, String)>,
    pub deaths: Vec<Death>,
}

pub(crate) static EMPTY: Envelope = Envelope {
    key: None,
    group: None,
    headers: Vec::new(),
    properties: Vec::new(),
    route: None,
    deaths: Vec::new(),
};

impl Envelope {
    /// The envelope of a stored message, or `Err` if the message is damaged.
    #[inline]
    pub fn open(stored: &Loaded) -> Result<Option<Box<Self>>, ()> {
        match stored.parts().envelope {
            _ if !stored.is_intact() => Err(()),
            [] => Ok(None),
            mut bytes => codec::decode(&mut bytes).map(Some).ok_or(()),
        }
    }

    #[inline(always)]
    fn is_empty(&self) -> bool {
        let Self { key, group, headers, properties, route, deaths } = self;
        (key.is_none() && group.is_none() && route.is_none())
            && (headers.is_empty() && properties.is_empty() && deaths.is_empty())
    }

    pub fn route_of(exchange: &str, routing_key: &str) -> Option<(String, String)> {
        (!exchange.is_empty()).then(|| (exchange.into(), routing_key.into()))
    }

    /// The exchange and routing key of a message in `queue`.
    pub fn route<'a>(&'a self, queue: &'a str) -> (&'a str, &'a str) {
        self.route.as_ref().map_or(("", queue), |(exchange, key)| (exchange, key))
    }

    pub fn check(&self) -> Result<()> {
        check_name("key", self.key.as_deref())?;
        check_name("group", self.group.as_deref())?;
        let mut bytes = self.properties.len();
        for (name, value) in &self.headers {
            check_name("header name", name.as_str())?;
            bytes += (name.len() + value.len()).max(1);
            at_most("headers", bytes, limits::HEADER_BYTES)?;
        }
        at_most("headers", bytes, limits::HEADER_BYTES)?;
        let routes = self.deaths.iter().map(|death| (&death.exchange, &death.routing_key));
        for (exchange, routing_key) in routes.chain(self.route.iter().map(|(a, b)| (a, b))) {
            check_name("exchange name", exchange.as_str())?;
            check_name("routing key", routing_key.as_str())?;
        }
        at_most("history of deaths", self.deaths.len(), DEATHS)?;
        self.deaths.iter().try_for_each(|death| check_name("queue name", death.queue.as_str()))
    }
}

/// The options of a message that are not in its envelope.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Wishes {
    pub delay: Duration,
    pub due: Time,
    pub ttl: Option<Duration>,
    pub priority: u8,
}

/// A message that is encoded and checksummed.
pub(crate) struct Prepared<'a> {
    envelope: Vec<u8>,
    body: Cow<'a, [u8]>,
    crc: u32,
    /// With the delay, which counts from the moment of the enqueue.
    terms: Option<Box<(Terms, Duration)>>,
}

impl<'a> Prepared<'a> {
    /// Checks a caller's message against the limits, as part of a batch of `total` bytes so far.
    #[inline(always)]
    pub fn checked(
        message: impl Payload + 'a,
        route: Option<(String, String)>,
        limits: &Limits,
        total: &mut usize,
    ) -> Result<Self> {
        let (body, options) = match message.borrowed_body() {
            Some(body) => (Cow::Borrowed(body), Message::default()),
            None => {
                let mut message = message.into();
                (Cow::Owned(std::mem::take(&mut message.body)), message)
            }
        };
        let Message { body: _, headers, key, group, priority, delay, due_at, ttl, properties } =
            options;
        at_most("body", body.len(), limits.body_bytes)?;
        let envelope = Envelope { key, group, headers, properties, route, deaths: Vec::new() };
        let (delay, due) = (delay.unwrap_or_default(), due_at.map_or(Time::ALWAYS, Time::from));
        let wishes = Wishes { delay, due, ttl, priority };
        let prepared = if envelope.is_empty() && wishes == Wishes::default() {
            Self::with(Vec::new(), body, None)
        } else {
            Self::checked_with_options(envelope, body, wishes)?
        };
        limits.add_to_batch(total, prepared.len())?;
        Ok(prepared)
    }

    fn checked_with_options(
        envelope: Envelope,
        body: Cow<'a, [u8]>,
        wishes: Wishes,
    ) -> Result<Self> {
        envelope.check().map(|()| Self::new(&envelope, body, wishes))
    }

    #[inline(always)]
    fn with(envelope: Vec<u8>, body: Cow<'a, [u8]>, terms: Option<Box<(Terms, Duration)>>) -> Self {
        Self { crc: Parts::new(&envelope, &body).crc, envelope, body, terms }
    }

    pub fn new(envelope: &Envelope, body: impl Into<Cow<'a, [u8]>>, wishes: Wishes) -> Self {
        let (body, mut encoded) = (body.into(), Vec::new());
        if !envelope.is_empty() {
            codec::encode(envelope, &mut encoded);
        }
        let plain =
            wishes == Wishes::default() && envelope.key.is_none() && envelope.group.is_none();
        let terms = (!plain).then(|| {
            let terms = Terms {
                due: wishes.due,
                ttl_ms: wishes.ttl.map(time::ms),
                priority: wishes.priority,
                // Groups whose names collide share one line, which keeps each in order.
                group: envelope.group.as_ref().map_or(0, |name| xxh3_64(name.as_bytes()).max(1)),
                key: envelope.key.as_ref().map(|key| Key::new(key, &body)),
            };
            Box::new((terms, wishes.delay))
        });
        Self::with(encoded, body, terms)
    }

    pub fn len(&self) -> usize {
        self.envelope.len() + self.body.len()
    }

    pub fn body_len(&self) -> u64 {
        self.body.len() as u64
    }

    pub fn parts(&self) -> Parts<'_> {
        Parts { envelope: &self.envelope, body: &self.body, crc: self.crc }
    }

    pub fn key(&self) -> Option<&Key> {
        self.terms.as_ref()?.0.key.as_ref()
    }

    /// The most that its terms take in a record, and its key in a checkpoint.
    pub fn terms_bytes(&self) -> usize {
        self.terms.as_ref().map_or(0, |_| 48 + self.key().map_or(0, |key| key.text.len()))
    }

    #[inline(always)]
    pub fn terms(&self, now: Now, max_priority: u8) -> Option<Box<Terms>> {
        let (terms, delay) = self.terms.as_deref()?;
        let (due, priority) = (terms.due.max(now.after(*delay)), terms.priority.min(max_priority));
        Some(Box::new(Terms { due, priority, ..terms.clone() }))
    }
}

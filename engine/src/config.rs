//! A queue's durable settings.

use std::time::Duration;

use bincode::{Decode, Encode};

use crate::error::at_most;
use crate::limits::{self, check_name};
use crate::{Error, Overflow, Result, time};

/// How long a message waits after a failed attempt.
///
/// ```
/// # use {std::time::Duration, walq::Backoff};
/// let patient = Backoff::exponential(Duration::from_secs(5), Duration::from_secs(600));
/// let listed = Backoff::steps([1, 60, 3600].map(Duration::from_secs));
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub enum Backoff {
    /// Doubles with each failed attempt.
    Exponential {
        /// The wait after the first attempt.
        first: Duration,
        /// The longest wait, before jitter.
        max: Duration,
        /// Each wait is moved at random by up to this much of itself, either way. At most 100.
        jitter_percent: u8,
    },
    /// One wait for each attempt. The last repeats; with none, a retry is immediate.
    Steps(Vec<Duration>),
}

impl Backoff {
    /// Retries at once.
    pub fn none() -> Self {
        Self::Steps(Vec::new())
    }

    /// The same wait every time.
    pub fn fixed(wait: Duration) -> Self {
        Self::Steps(vec![wait])
    }

    /// One wait for each attempt, at most 1,000. The last repeats.
    pub fn steps(waits: impl IntoIterator<Item = Duration>) -> Self {
        Self::Steps(waits.into_iter().take(limits::BACKOFF_STEPS + 1).collect())
    }

    /// Doubles from `first` up to `max`, with 20% jitter.
    pub fn exponential(first: Duration, max: Duration) -> Self {
        Self::Exponential { first, max, jitter_percent: 20 }
    }

    /// Sets the jitter of an exponential backoff. Listed waits are always exact.
    #[must_use]
    pub fn jitter(mut self, percent: u8) -> Self {
        if let Self::Exponential { jitter_percent, .. } = &mut self {
            *jitter_percent = percent;
        }
        self
    }

    /// The wait after attempt number `attempt` failed.
    pub(crate) fn wait(&self, attempt: u32, rng: &mut fastrand::Rng) -> Duration {
        let earlier = attempt.saturating_sub(1);
        match self {
            Self::Steps(waits) => {
                waits.get(earlier as usize).or(waits.last()).copied().unwrap_or_default()
            }
            Self::Exponential { first, max, jitter_percent } => {
                let factor = 1u64.checked_shl(earlier).unwrap_or(u64::MAX);
                let wait = time::ms(*first).saturating_mul(factor).min(time::ms(*max));
                let spread = wait.saturating_mul((*jitter_percent).into()) / 100;
                let range = wait.saturating_sub(spread)..=wait.saturating_add(spread);
                Duration::from_millis(rng.u64(range))
            }
        }
    }
}

impl Default for Backoff {
    /// One second, doubling up to an hour, with 20% jitter.
    fn default() -> Self {
        Self::exponential(Duration::from_secs(1), Duration::from_secs(3600))
    }
}

/// A queue's settings. They are stored with it, and also apply to the messages it already holds.
/// No default discards a message.
///
/// ```
/// # use {std::time::Duration, walq::{Backoff, QueueConfig}};
/// let config = QueueConfig::new().max_attempts(4).backoff(Backoff::fixed(Duration::from_secs(5)));
/// assert_eq!(config.lease_time, Duration::from_secs(30));
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
#[non_exhaustive]
pub struct QueueConfig {
    /// How long a lease lasts unless it is extended. Default: 30 s.
    pub lease_time: Duration,
    /// How many attempts a message gets, the first included; `u32::MAX` is no limit. Default: 20.
    pub max_attempts: u32,
    /// The wait after a failed attempt.
    pub backoff: Backoff,
    /// A message dies if it is still waiting this long after it first became due.
    pub ttl: Option<Duration>,
    /// A message's priority is lowered to this as it enters the queue. Default: 255.
    pub max_priority: u8,
    /// How long a key is remembered after its message was acked. Default: 10 min.
    pub dedup_window: Duration,
    /// The box drops its oldest letters beyond this many, and counts them.
    pub max_dead_letters: Option<u64>,
    /// The bound on messages that are not dead.
    pub max_length: Option<u64>,
    /// The bound on the body bytes of messages that are not dead.
    pub max_bytes: Option<u64>,
    /// What happens at a bound.
    pub overflow: Overflow,
    /// The bounds count ready messages only, as RabbitMQ's do.
    pub limit_ready_only: bool,
    /// A dead letter holds back its group until it is replayed or purged.
    pub dead_letter_holds_group: bool,
    /// Dead letters are published to this exchange instead of going to the box.
    pub dead_letter_exchange: Option<String>,
    /// They are published under this key instead of their own.
    pub dead_letter_routing_key: Option<String>,
    /// Bytes that walq stores and does not interpret. At most 64 KiB.
    pub metadata: Vec<u8>,
}

impl Default for QueueConfig {
    fn default() -> Self {
        Self {
            lease_time: Duration::from_secs(30),
            max_attempts: 20,
            backoff: Backoff::default(),
            ttl: None,
            max_priority: u8::MAX,
            dedup_window: Duration::from_secs(600),
            max_dead_letters: None,
            max_length: None,
            max_bytes: None,
            overflow: Overflow::Refuse,
            limit_ready_only: false,
            dead_letter_holds_group: false,
            dead_letter_exchange: None,
            dead_letter_routing_key: None,
            metadata: Vec::new(),
        }
    }
}

impl QueueConfig {
    /// The default settings.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        lease_time: Duration,
        max_attempts: u32,
        backoff: Backoff,
        ttl: Duration,
        max_priority: u8,
        dedup_window: Duration,
        max_dead_letters: u64,
        max_length: u64,
        max_bytes: u64,
        overflow: Overflow,
        limit_ready_only: bool,
        dead_letter_holds_group: bool,
        dead_letter_exchange: impl Into<String> as String,
        dead_letter_routing_key: impl Into<String> as String,
        metadata: impl Into<Vec<u8>> as Vec<u8>,
    }

    pub(crate) fn check(&self) -> Result<()> {
        let fault = match &self.backoff {
            _ if self.lease_time.is_zero() => "the lease time must be above zero",
            _ if self.max_attempts == 0 => "max_attempts must be at least 1",
            _ if self.dead_letter_routing_key.is_some() && self.dead_letter_exchange.is_none() => {
                "a dead-letter routing key needs a dead-letter exchange"
            }
            Backoff::Exponential { jitter_percent: 101.., .. } => "jitter is at most 100%",
            Backoff::Steps(waits) if waits.len() > limits::BACKOFF_STEPS => {
                "a backoff lists at most 1,000 waits"
            }
            _ => {
                check_name("exchange name", self.dead_letter_exchange.as_deref())?;
                check_name("routing key", self.dead_letter_routing_key.as_deref())?;
                return at_most("metadata", self.metadata.len(), limits::HEADER_BYTES);
            }
        };
        Err(Error::invalid(fault))
    }
}

//! A queue's settings, and changes to some of them.

use std::time::Duration;

use bincode::{Decode, Encode};
use serde::Serialize;
use walq::{Overflow, Queue, QueueConfig};

use crate::{Error, Result, Text, values::millis};

/// The settings of one queue; see [`walq::QueueConfig`]. `None` means no limit.
#[derive(Clone, Debug, PartialEq, Encode, Decode, Serialize)]
pub struct Settings {
    /// The queue's name.
    pub queue: String,
    /// How long a lease lasts.
    pub lease_ms: u64,
    /// The attempts that a message gets.
    pub max_attempts: Option<u32>,
    /// The wait after a failed attempt.
    pub backoff: Backoff,
    /// How long a message may wait.
    pub ttl_ms: Option<u64>,
    /// The highest priority that a message can have in it.
    pub max_priority: u8,
    /// How long a key is remembered after its ack.
    pub dedup_window_ms: u64,
    /// The dead letters kept.
    pub max_dead_letters: Option<u64>,
    /// The bound on messages.
    pub max_length: Option<u64>,
    /// The bound on body bytes.
    pub max_bytes: Option<u64>,
    /// What happens at a bound.
    pub overflow: Text<Overflow>,
    /// Whether the bounds count only ready messages.
    pub limit_ready_only: bool,
    /// Whether a dead letter holds back its group.
    pub dead_letter_holds_group: bool,
    /// Where dead letters go instead of the box.
    pub dead_letter_exchange: Option<String>,
    /// The routing key that they go under, if not their own.
    pub dead_letter_routing_key: Option<String>,
}

/// The wait after a failed attempt; see [`walq::Backoff`].
#[derive(Clone, Debug, PartialEq, Encode, Decode, Serialize)]
#[serde(untagged)]
pub enum Backoff {
    /// A wait that doubles.
    Exponential {
        /// The first wait.
        first_ms: u64,
        /// The longest wait.
        max_ms: u64,
        /// How far a wait strays, either way.
        jitter_percent: u8,
    },
    /// A list of waits.
    Steps {
        /// The last one repeats; an empty list means no wait.
        steps_ms: Vec<u64>,
    },
}

impl Settings {
    pub(crate) fn of(queue: &Queue) -> Result<Self> {
        let config = queue.config()?;
        Ok(Self {
            queue: queue.name().to_owned(),
            lease_ms: millis(config.lease_time),
            max_attempts: Some(config.max_attempts).filter(|&limit| limit != u32::MAX),
            backoff: match config.backoff {
                walq::Backoff::Exponential { first, max, jitter_percent } => Backoff::Exponential {
                    first_ms: millis(first),
                    max_ms: millis(max),
                    jitter_percent,
                },
                walq::Backoff::Steps(steps) => {
                    Backoff::Steps { steps_ms: steps.into_iter().map(millis).collect() }
                }
            },
            ttl_ms: config.ttl.map(millis),
            max_priority: config.max_priority,
            dedup_window_ms: millis(config.dedup_window),
            max_dead_letters: config.max_dead_letters,
            max_length: config.max_length,
            max_bytes: config.max_bytes,
            overflow: Text(config.overflow),
            limit_ready_only: config.limit_ready_only,
            dead_letter_holds_group: config.dead_letter_holds_group,
            dead_letter_exchange: config.dead_letter_exchange,
            dead_letter_routing_key: config.dead_letter_routing_key,
        })
    }
}

/// Changes to a queue's [`Settings`]. `None` leaves a setting, and `Some(None)` clears it.
#[derive(Clone, Debug, Default, Encode, Decode)]
pub struct Changes {
    /// How long a lease lasts.
    pub lease: Option<Duration>,
    /// The attempts that a message gets.
    pub max_attempts: Option<Option<u32>>,
    /// The first wait of a doubling backoff; zero means no backoff.
    pub backoff: Option<Duration>,
    /// The longest wait of a doubling backoff.
    pub backoff_max: Option<Duration>,
    /// The jitter of a doubling backoff.
    pub jitter_percent: Option<u8>,
    /// A list of waits, in place of a doubling backoff.
    pub backoff_steps: Option<Vec<Duration>>,
    /// How long a message may wait.
    pub ttl: Option<Option<Duration>>,
    /// The highest priority that a message can have in it.
    pub max_priority: Option<u8>,
    /// How long a key is remembered after its ack.
    pub dedup_window: Option<Duration>,
    /// The dead letters kept.
    pub max_dead_letters: Option<Option<u64>>,
    /// The bound on messages.
    pub max_length: Option<Option<u64>>,
    /// The bound on body bytes.
    pub max_bytes: Option<Option<u64>>,
    /// What happens at a bound.
    pub overflow: Option<Text<Overflow>>,
    /// Whether the bounds count only ready messages.
    pub limit_ready_only: Option<bool>,
    /// Whether a dead letter holds back its group.
    pub dead_letter_holds_group: Option<bool>,
    /// Where dead letters go instead of the box.
    pub dead_letter_exchange: Option<Option<String>>,
    /// The routing key that they go under.
    pub dead_letter_routing_key: Option<Option<String>>,
}

impl Changes {
    pub(crate) fn apply(self, mut config: QueueConfig) -> Result<QueueConfig> {
        fn set<T>(setting: &mut T, change: Option<T>) {
            if let Some(value) = change {
                *setting = value;
            }
        }
        config.backoff = self.backoff_from(config.backoff)?;
        set(&mut config.lease_time, self.lease);
        set(&mut config.max_attempts, self.max_attempts.map(|limit| limit.unwrap_or(u32::MAX)));
        set(&mut config.ttl, self.ttl);
        set(&mut config.max_priority, self.max_priority);
        set(&mut config.dedup_window, self.dedup_window);
        set(&mut config.max_dead_letters, self.max_dead_letters);
        set(&mut config.max_length, self.max_length);
        set(&mut config.max_bytes, self.max_bytes);
        set(&mut config.overflow, self.overflow.map(|overflow| overflow.0));
        set(&mut config.limit_ready_only, self.limit_ready_only);
        set(&mut config.dead_letter_holds_group, self.dead_letter_holds_group);
        set(&mut config.dead_letter_exchange, self.dead_letter_exchange);
        set(&mut config.dead_letter_routing_key, self.dead_letter_routing_key);
        Ok(config)
    }

    fn backoff_from(&self, current: walq::Backoff) -> Result<walq::Backoff> {
        use walq::Backoff::{Exponential, Steps};
        let base = match (&self.backoff_steps, self.backoff, current) {
            (Some(steps), ..) => Steps(steps.clone()),
            (None, Some(Duration::ZERO), _) => walq::Backoff::none(),
            (None, Some(_), Steps(_)) => QueueConfig::new().backoff,
            (None, _, current) => current,
        };
        let Exponential { first, max, jitter_percent } = base else {
            if self.backoff_max.is_some() || self.jitter_percent.is_some() {
                return Err(Error::refused(
                    "a longest wait and jitter belong to a doubling backoff; give its first wait too",
                ));
            }
            return Ok(base);
        };
        let first = self.backoff.unwrap_or(first);
        let max = self.backoff_max.unwrap_or(max.max(first));
        if max < first {
            return Err(Error::refused("the longest wait of a backoff is below its first"));
        }
        let jitter_percent = self.jitter_percent.unwrap_or(jitter_percent);
        Ok(Exponential { first, max, jitter_percent })
    }
}

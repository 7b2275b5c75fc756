//! From a queue's declaration to the engine's settings.

use std::time::Duration;

use amq_protocol::protocol::{AMQPSoftError as Soft, queue::Declare};
use amq_protocol::types::{AMQPValue, FieldTable};
use walq::{Backoff, Overflow, QueueConfig};

use crate::refusal::{Refusal, Result};

const CONSUMER_TIMEOUT: Duration = Duration::from_secs(30 * 60);
const MAX_DEAD_LETTERS: u64 = 10_000;
const BACKOFF_MAX: Duration = Duration::from_secs(60 * 60);
/// RabbitMQ hands a message to a waiting consumer before it looks at the TTL, even one of zero.
/// Here the consumer comes for it, and this is the time it has to do so.
const SHORTEST_TTL: Duration = Duration::from_millis(20);

pub(crate) fn ttl_of(asked: Duration) -> Duration {
    asked.max(SHORTEST_TTL)
}

/// What a declaration asks for. Two are equivalent if these are equal.
pub(super) struct Settings {
    pub config: QueueConfig,
    pub expires: Option<Duration>,
    pub quorum: bool,
}

impl Settings {
    pub fn of(declare: &Declare) -> Result<Self> {
        let mut config = QueueConfig::new()
            .lease_time(CONSUMER_TIMEOUT)
            .max_attempts(u32::MAX)
            .backoff(Backoff::none());
        config.max_dead_letters = Some(MAX_DEAD_LETTERS);
        config.overflow = Overflow::DropOldest;
        config.limit_ready_only = true;
        config.max_priority = 0;
        let (mut expires, mut quorum, mut backoff, mut backoff_max) = (None, false, None, None);

        for (name, value) in &declare.arguments {
            let argument = Argument { name: name.as_str(), value };
            match argument.name {
                "x-message-ttl" => config.ttl = Some(ttl_of(argument.millis(0)?)),
                "x-expires" => expires = Some(argument.millis(1)?),
                "x-consumer-timeout" => config.lease_time = argument.millis(1)?,
                "x-max-length" => config.max_length = Some(argument.number()?),
                "x-max-length-bytes" => config.max_bytes = Some(argument.number()?),
                "x-max-priority" => config.max_priority = argument.number()?,
                "x-overflow" => {
                    config.overflow = argument.choice(&[
                        ("drop-head", Overflow::DropOldest),
                        ("reject-publish", Overflow::Refuse),
                        ("reject-publish-dlx", Overflow::DropNew),
                    ])?;
                }
                "x-delivery-limit" => {
                    // A negative limit is RabbitMQ's way to say none.
                    let limit = u32::try_from(argument.number::<i64>()?);
                    config.max_attempts = limit.map_or(u32::MAX, |limit| limit.saturating_add(1));
                }
                "x-dead-letter-exchange" => config.dead_letter_exchange = Some(argument.text()?),
                "x-dead-letter-routing-key" => {
                    config.dead_letter_routing_key = Some(argument.text()?);
                }
                "x-queue-type" => {
                    quorum = argument.choice(&[("classic", false), ("quorum", true)])?
                }
                "x-walq-backoff" => backoff = Some(argument.millis(1)?),
                "x-walq-backoff-max" => backoff_max = Some(argument.millis(1)?),
                "x-dead-letter-strategy" => {
                    config.max_dead_letters = argument.choice(&[
                        ("at-most-once", Some(MAX_DEAD_LETTERS)),
                        ("at-least-once", None),
                    ])?;
                }
                // Whatever these ask for already holds of a single node with its messages on disk.
                "x-queue-mode" => argument.choice(&[("default", ()), ("lazy", ())])?,
                "x-queue-version" | "x-queue-leader-locator" | "x-queue-master-locator" => {}
                "x-single-active-consumer" if *value == AMQPValue::Boolean(false) => {}
                _ => return Err(unsupported("queue", argument.name)),
            }
        }

        let conflict =
            if config.dead_letter_routing_key.is_some() && config.dead_letter_exchange.is_none() {
                "x-dead-letter-routing-key needs x-dead-letter-exchange"
            } else if backoff_max.is_some() && (backoff.is_none() || backoff > backoff_max) {
                "x-walq-backoff-max needs an x-walq-backoff that is no longer"
            } else if quorum && (!declare.durable || declare.exclusive || declare.auto_delete) {
                "a quorum queue is durable, and neither exclusive nor auto-delete"
            } else if quorum && declare.arguments.contains_key("x-max-priority") {
                "a quorum queue takes no x-max-priority"
            } else {
                if let Some(first) = backoff {
                    let max = backoff_max.unwrap_or(BACKOFF_MAX.max(first));
                    config.backoff = Backoff::exponential(first, max);
                }
                return Ok(Self { config, expires, quorum });
            };
        Err(Refusal::new(Soft::PRECONDITIONFAILED, conflict))
    }

    /// For each argument that matters, whether `other` agrees on it.
    pub fn agreement(&self, other: &Self) -> [(&'static str, bool); 13] {
        let (a, b) = (&self.config, &other.config);
        [
            ("x-queue-type", self.quorum == other.quorum),
            ("x-expires", self.expires == other.expires),
            ("x-message-ttl", a.ttl == b.ttl),
            ("x-consumer-timeout", a.lease_time == b.lease_time),
            ("x-max-length", a.max_length == b.max_length),
            ("x-max-length-bytes", a.max_bytes == b.max_bytes),
            ("x-max-priority", a.max_priority == b.max_priority),
            ("x-overflow", a.overflow == b.overflow),
            ("x-delivery-limit", a.max_attempts == b.max_attempts),
            ("x-dead-letter-exchange", a.dead_letter_exchange == b.dead_letter_exchange),
            ("x-dead-letter-routing-key", a.dead_letter_routing_key == b.dead_letter_routing_key),
            ("x-dead-letter-strategy", a.max_dead_letters == b.max_dead_letters),
            ("x-walq-backoff", a.backoff == b.backoff),
        ]
    }
}

struct Argument<'a> {
    name: &'a str,
    value: &'a AMQPValue,
}

impl Argument<'_> {
    fn invalid(&self, expected: &str) -> Refusal {
        let reason = format!("invalid arg '{}': expected {expected}", self.name);
        Refusal::new(Soft::PRECONDITIONFAILED, reason)
    }

    fn number<T: TryFrom<i64>>(&self) -> Result<T> {
        let number = integer(self.value).and_then(|number| number.try_into().ok());
        number.ok_or_else(|| self.invalid("an integer within its range"))
    }

    fn millis(&self, least: u64) -> Result<Duration> {
        match self.number() {
            Ok(millis) if millis >= least => Ok(Duration::from_millis(millis)),
            _ => Err(self.invalid(&format!("milliseconds, {least} or more"))),
        }
    }

    fn text(&self) -> Result<String> {
        let text = self.value.as_long_string().and_then(|s| str::from_utf8(s.as_bytes()).ok());
        text.map(String::from).ok_or_else(|| self.invalid("a string"))
    }

    fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Result<T> {
        let text = self.text()?;
        let chosen = choices.iter().find(|(name, _)| *name == text).map(|(_, value)| *value);
        let names = || choices.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(" or ");
        chosen.ok_or_else(|| self.invalid(&names()))
    }
}

/// Clients send an integer in whichever width holds it.
pub(crate) fn integer(value: &AMQPValue) -> Option<i64> {
    match *value {
        AMQPValue::ShortShortInt(n) => Some(n.into()),
        AMQPValue::ShortShortUInt(n) => Some(n.into()),
        AMQPValue::ShortInt(n) => Some(n.into()),
        AMQPValue::ShortUInt(n) => Some(n.into()),
        AMQPValue::LongInt(n) => Some(n.into()),
        AMQPValue::LongUInt(n) => Some(n.into()),
        AMQPValue::LongLongInt(n) => Some(n),
        _ => None,
    }
}

/// Refuses the arguments of a `kind` of thing for which walq honours none.
pub(crate) fn refuse_arguments(kind: &str, arguments: &FieldTable) -> Result {
    arguments.into_iter().next().map_or(Ok(()), |(name, _)| Err(unsupported(kind, name.as_str())))
}

fn unsupported(kind: &str, name: &str) -> Refusal {
    let reason = format!("walq does not support the {kind} argument '{name}'");
    Refusal::new(Soft::PRECONDITIONFAILED, reason)
}

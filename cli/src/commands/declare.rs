//! `declare` and `queues`.

use std::{num::NonZeroU32, time::Duration};

use anyhow::Result;
use bytesize::ByteSize;
use walq::Overflow;
use walq_admin::{Backoff, Changes, Request, Settings, Text};

use crate::{
    context::Context,
    output::{or_dash, span},
    parse::{self, Limit},
    table::Table,
};

#[derive(clap::Args)]
#[command(after_help = "\
Settings that are not named stay as they are. `none` lifts a limit.

Examples:
  walq declare jobs --max-attempts 5 --backoff 2s --lease 1m
  walq declare readings --max-length 1000000 --overflow drop-oldest --max-dead-letters 0
  walq declare jobs --ttl none")]
pub struct Args {
    /// The queue
    queue: String,
    /// How long a lease lasts [at first: 30s]
    #[arg(long, value_name = "TIME", value_parser = parse::positive_duration)]
    lease: Option<Duration>,
    /// The attempts that a message gets, the first included [at first: 20]
    #[arg(long, value_name = "N", value_parser = parse::limit(parse::number::<NonZeroU32>))]
    max_attempts: Option<Limit<NonZeroU32>>,
    /// The wait after the first failure, which then doubles; 0s means no wait [at first: 1s]
    #[arg(long, value_name = "TIME", value_parser = parse::duration)]
    backoff: Option<Duration>,
    /// The longest wait that the doubling reaches [at first: 1h]
    #[arg(long, value_name = "TIME", value_parser = parse::duration)]
    backoff_max: Option<Duration>,
    /// How far each wait strays, either way [at first: 20]
    #[arg(long, value_name = "PERCENT", value_parser = clap::value_parser!(u8).range(..=100))]
    jitter: Option<u8>,
    /// Exact waits instead of doubling; the last repeats, so one is a fixed backoff
    #[arg(long, value_name = "TIME,...", value_parser = parse::duration, value_delimiter = ',')]
    #[arg(conflicts_with_all = ["backoff", "backoff_max", "jitter"])]
    backoff_steps: Option<Vec<Duration>>,
    /// A message dies if it still waits this long after it became due
    #[arg(long, value_name = "TIME", value_parser = parse::limit(parse::duration))]
    ttl: Option<Limit<Duration>>,
    /// Lower higher priorities to this as messages come in [at first: 255]
    #[arg(long, value_name = "N")]
    max_priority: Option<u8>,
    /// How long a key is remembered after its ack [at first: 10m]
    #[arg(long, value_name = "TIME", value_parser = parse::duration)]
    dedup_window: Option<Duration>,
    /// Keep only the newest N dead letters
    #[arg(long, value_name = "N", value_parser = parse::limit(parse::number::<u64>))]
    max_dead_letters: Option<Limit<u64>>,
    /// Hold at most N messages
    #[arg(long, value_name = "N", value_parser = parse::limit(parse::number::<u64>))]
    max_length: Option<Limit<u64>>,
    /// Hold at most this much in bodies
    #[arg(long, value_name = "SIZE", value_parser = parse::limit(parse::size))]
    max_bytes: Option<Limit<u64>>,
    /// What happens at those bounds [at first: refuse]
    #[arg(long, value_parser = parse::one_of(&Overflow::ALL, Overflow::as_str))]
    overflow: Option<Overflow>,
    /// Count only ready messages against those bounds
    #[arg(long, value_name = "BOOL", num_args = ..=1, require_equals = true)]
    #[arg(default_missing_value = "true")]
    limit_ready_only: Option<bool>,
    /// Let a dead letter hold back its group
    #[arg(long, value_name = "BOOL", num_args = ..=1, require_equals = true)]
    #[arg(default_missing_value = "true")]
    dead_letter_holds_group: Option<bool>,
    /// Send dead letters to this exchange instead of the box; '' routes by queue name
    #[arg(long, value_name = "EXCHANGE", value_parser = parse::limit(parse::number::<String>))]
    dead_letter_exchange: Option<Limit<String>>,
    /// Send them under this routing key instead of their own
    #[arg(long, value_name = "KEY", value_parser = parse::limit(parse::number::<String>))]
    dead_letter_routing_key: Option<Limit<String>>,
}

pub fn run(args: Args, context: &mut Context) -> Result<()> {
    let changes = Changes {
        lease: args.lease,
        max_attempts: args.max_attempts.map(|limit| limit.0.map(NonZeroU32::get)),
        backoff: args.backoff,
        backoff_max: args.backoff_max,
        jitter_percent: args.jitter,
        backoff_steps: args.backoff_steps,
        ttl: args.ttl.map(|limit| limit.0),
        max_priority: args.max_priority,
        dedup_window: args.dedup_window,
        max_dead_letters: args.max_dead_letters.map(|limit| limit.0),
        max_length: args.max_length.map(|limit| limit.0),
        max_bytes: args.max_bytes.map(|limit| limit.0),
        overflow: args.overflow.map(Text),
        limit_ready_only: args.limit_ready_only,
        dead_letter_holds_group: args.dead_letter_holds_group,
        dead_letter_exchange: args.dead_letter_exchange.map(|name| name.0),
        dead_letter_routing_key: args.dead_letter_routing_key.map(|key| key.0),
    };
    context.may_create();
    let settings: Vec<Settings> = context.call(Request::Declare(args.queue, changes))?;
    if context.json { print(&settings, context) } else { Ok(()) }
}

pub fn queues(queue: Option<String>, context: &mut Context) -> Result<()> {
    let settings: Vec<Settings> = context.call(Request::Settings(queue))?;
    print(&settings, context)
}

fn print(queues: &[Settings], Context { out, json, .. }: &mut Context) -> Result<()> {
    if *json {
        return queues.iter().try_for_each(|settings| out.json(settings));
    }
    let mut table =
        Table::new(&["QUEUE", "LEASE", ">ATTEMPTS", "BACKOFF", "TTL", "DEDUP", "OTHER"]);
    for settings in queues {
        let cells = [
            settings.queue.clone(),
            span(settings.lease_ms),
            settings.max_attempts.map_or("unlimited".to_owned(), |limit| limit.to_string()),
            backoff(&settings.backoff),
            or_dash(settings.ttl_ms.map(span)),
            span(settings.dedup_window_ms),
            other(settings),
        ];
        table.row(out, cells)?;
    }
    table.finish(out)
}

fn backoff(backoff: &Backoff) -> String {
    match backoff {
        Backoff::Exponential { first_ms, max_ms, jitter_percent } => {
            format!("{} to {} ±{jitter_percent}%", span(*first_ms), span(*max_ms))
        }
        Backoff::Steps { steps_ms } if steps_ms.is_empty() => "none".to_owned(),
        Backoff::Steps { steps_ms } => {
            steps_ms.iter().copied().map(span).collect::<Vec<_>>().join(",")
        }
    }
}

/// The settings that most queues do not use, by the names of their flags.
fn other(settings: &Settings) -> String {
    let set = [
        (settings.max_priority < u8::MAX)
            .then(|| format!("max-priority {}", settings.max_priority)),
        settings.max_dead_letters.map(|n| format!("max-dead-letters {n}")),
        settings.max_length.map(|n| format!("max-length {n}")),
        settings.max_bytes.map(|n| format!("max-bytes {}", ByteSize(n))),
        (settings.overflow.0 != Overflow::Refuse)
            .then(|| format!("overflow {}", settings.overflow)),
        settings.limit_ready_only.then(|| "limit-ready-only".to_owned()),
        settings.dead_letter_holds_group.then(|| "dead-letter-holds-group".to_owned()),
        settings.dead_letter_exchange.as_ref().map(|name| format!("dead-letter-exchange {name:?}")),
        settings.dead_letter_routing_key.as_ref().map(|k| format!("dead-letter-routing-key {k:?}")),
    ];
    set.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

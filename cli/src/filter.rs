//! The flags that choose messages, and acting on the chosen.

use std::{
    num::NonZeroU32,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, ensure};
use walq::{Reason, State};
use walq_admin::{Request, Scope, Selection, Text};

use crate::{
    context::Context,
    output::{counted, progress},
    parse,
    signals::Stop,
};

#[derive(clap::Args)]
pub struct Conditions {
    /// Only these messages
    #[arg(value_name = "ID")]
    ids: Vec<u64>,
    /// Only those with this key (repeatable)
    #[arg(long = "key", value_name = "KEY")]
    keys: Vec<String>,
    /// Only those whose last error contains this
    #[arg(long, value_name = "TEXT")]
    error: Option<String>,
    /// Only those enqueued (dead letters: that died) within this time
    #[arg(long, value_name = "TIME", value_parser = parse::duration)]
    since: Option<Duration>,
    /// Only those enqueued (dead letters: that died) longer ago than this
    #[arg(long, value_name = "TIME", value_parser = parse::duration)]
    older_than: Option<Duration>,
    /// At most this many
    #[arg(long, value_name = "N")]
    limit: Option<u64>,
}

impl Conditions {
    pub fn select(self, queue: String, scope: Scope) -> Selection {
        let Self { ids, keys, error, since, older_than, limit } = self;
        Selection {
            queue,
            scope,
            ids,
            keys,
            error,
            since,
            older_than,
            limit,
            ..Selection::default()
        }
    }
}

/// Chooses among dead letters.
#[derive(clap::Args)]
pub struct Letters {
    /// The queue whose box to use
    queue: String,
    /// Only those that died for this reason
    #[arg(long, value_parser = parse::one_of(&Reason::ALL, Reason::as_str))]
    reason: Option<Reason>,
    #[command(flatten)]
    conditions: Conditions,
}

impl Letters {
    pub fn select(self) -> Selection {
        let reason = self.reason.map(Text);
        Selection { reason, ..self.conditions.select(self.queue, Scope::Dead) }
    }
}

/// Chooses among the messages that wait.
#[derive(clap::Args)]
pub struct Waiting {
    /// Only those in this state
    #[arg(long)]
    #[arg(value_parser = parse::one_of(&[State::Delayed, State::Ready, State::Held], State::as_str))]
    state: Option<State>,
    #[command(flatten)]
    conditions: Conditions,
}

impl Waiting {
    pub fn select(self, queue: String) -> Selection {
        Selection { state: self.state.map(Text), ..self.conditions.select(queue, Scope::Waiting) }
    }
}

/// How to put messages back to work.
#[derive(clap::Args)]
pub struct Pace {
    /// Only count them
    #[arg(long)]
    pub dry_run: bool,
    /// At most this many a second
    #[arg(long, value_name = "N")]
    rate: Option<NonZeroU32>,
}

impl Pace {
    /// Runs `request` on the chosen messages, and prints how many it covered.
    pub fn run(
        self,
        context: &mut Context,
        chosen: Selection,
        request: impl Fn(Selection) -> Request,
    ) -> Result<()> {
        let count = match self.rate {
            _ if self.dry_run => context.call(Request::Count(chosen))?,
            None => context.call(request(chosen))?,
            Some(rate) => paced(context, chosen, rate.get(), request)?,
        };
        context.out.line(count)
    }
}

fn paced(
    context: &mut Context,
    chosen: Selection,
    rate: u32,
    request: impl Fn(Selection) -> Request,
) -> Result<u64> {
    const STEPS_PER_SECOND: u32 = 10;
    let stop = Stop::install()?;
    // Fixing the ids first keeps out whatever dies or arrives while this runs.
    let ids: Vec<u64> = context.call(Request::Ids(chosen.clone()))?;
    let bar = progress("done", Some(ids.len() as u64));
    let (mut count, mut due) = (0, Instant::now());
    for step in ids.chunks(rate.div_ceil(STEPS_PER_SECOND) as usize) {
        thread::sleep(due.saturating_duration_since(Instant::now()));
        ensure!(!stop.requested(), "interrupted after {count} of {}", ids.len());
        // Time lost to a stall is not made up in a burst.
        due = Instant::now() + Duration::from_secs(step.len() as u64) / rate;
        let done = context.call::<u64>(request(just(step, &chosen)));
        count += done.with_context(|| format!("stopped after {count} of {}", ids.len()))?;
        bar.inc(step.len() as u64);
    }
    Ok(count)
}

/// Those of `ids` that are still where `chosen` found them. No ids at all would mean every message.
fn just(ids: &[u64], chosen: &Selection) -> Selection {
    let (queue, scope) = (chosen.queue.clone(), chosen.scope);
    Selection { queue, scope, ids: ids.to_vec(), ..Selection::default() }
}

/// How to delete messages.
#[derive(clap::Args)]
pub struct Deletion {
    /// Only count them
    #[arg(long)]
    dry_run: bool,
    /// Do not ask first
    #[arg(short, long)]
    yes: bool,
}

impl Deletion {
    /// Deletes the chosen messages, and prints how many.
    pub fn run(self, context: &mut Context, chosen: Selection, noun: &str) -> Result<()> {
        let count = match (self.dry_run, self.yes) {
            (true, _) => context.call(Request::Count(chosen))?,
            (false, true) => context.call(Request::Purge(chosen))?,
            (false, false) => purge_if_confirmed(context, &chosen, noun)?,
        };
        context.out.line(count)
    }
}

fn purge_if_confirmed(context: &mut Context, chosen: &Selection, noun: &str) -> Result<u64> {
    const STEP: usize = 10_000;
    // Fixing the ids first spares whatever dies or arrives while the user thinks.
    let ids: Vec<u64> = context.call(Request::Ids(chosen.clone()))?;
    context.confirm(&format!(
        "Delete {} of {:?}?",
        counted(ids.len() as u64, noun),
        chosen.queue
    ))?;
    ids.chunks(STEP).try_fold(0, |count, step| {
        let done = context.call::<u64>(Request::Purge(just(step, chosen)));
        Ok(count + done.with_context(|| format!("stopped after {count} of {}", ids.len()))?)
    })
}

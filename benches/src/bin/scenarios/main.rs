//! Named scenarios on walq alone, each printing its figures beside their targets.

mod bench;
mod children;
mod features;
mod footprint;
mod pauses;
mod restart;
mod speed;
mod wide;

use std::{path::PathBuf, time::Duration};

use anyhow::{Result, ensure};
use clap::{Parser, Subcommand};
use walq_benches::{
    scratch::{DEFAULT_DIR, scratch},
    workload,
};

use crate::{bench::Bench, children::Role};

type Scenario = (&'static str, &'static str, fn(&Bench) -> Result<()>);

#[rustfmt::skip]
const SCENARIOS: &[Scenario] = &[
    ("speed/single", "1 thread, 1 message a call", |b| speed::standard(b, workload::SINGLE)),
    ("speed/concurrent", "32 + 32 threads", |b| speed::standard(b, workload::CONCURRENT)),
    ("speed/tasks", "1,024 tokio tasks", |b| speed::standard(b, workload::TASKS)),
    ("speed/batch", "1 thread, 256 a call", |b| speed::standard(b, workload::BATCH)),
    ("speed/batch16k", "the same with 16 KiB bodies", |b| speed::standard(b, workload::BATCH_16K)),
    ("speed/nosync", "single, surviving only a kill", |b| speed::standard(b, workload::NOSYNC)),
    ("speed/harness", "what making, timing and checking a message costs", speed::harness),
    ("features/worker", "workers with an empty handler drain a backlog", features::worker),
    ("features/options", "a million groups, delays, keys and more, against plain", features::options),
    ("features/held", "traffic beside a million held behind one group", features::held),
    ("disk/new", "the size of a new store, and after reopening", footprint::new_store),
    ("disk/steady", "disk use under steady traffic", footprint::steady),
    ("disk/dead-letter", "the same with one old dead letter", footprint::dead_letter),
    ("disk/next-year", "the same with one message due next year", footprint::next_year),
    ("disk/stalled", "the same beside a stalled backlog, and what is copied", footprint::stalled),
    ("disk/nacks", "disk use under endless nacks", footprint::nacks),
    ("disk/writes", "bytes written for each body byte", footprint::writes),
    ("memory/messages", "memory for each plain, delayed, retried, keyed and dead message", footprint::memory),
    ("restart/backlog", "time and peak memory to open 2 and 20 million", restart::backlog),
    ("restart/kill", "restart after SIGKILL at points between checkpoints", restart::kill),
    ("restart/scan", "the rate at which recovery reads the log", restart::scan),
    ("pauses/checkpoint", "enqueue during checkpoints and compaction of 10 million", pauses::checkpoint),
    ("pauses/deadlines", "enqueue while a million deadlines fall due", pauses::deadlines),
    ("pauses/dead-letters", "enqueue during a replay and a purge of a million", pauses::dead_letters),
    ("wide/bodies", "bodies from 0 B to 16 MiB", speed::bodies),
    ("wide/callers", "1 to 256 callers, blocking and async", speed::callers),
    ("wide/slow-disk", "a simulated disk whose sync takes 5 ms", speed::slow_disk),
    ("wide/queues", "1 to 10,000 queues", wide::queues),
    ("wide/backlogs", "traffic through backlogs of up to 20 million, warm and cold", wide::backlogs),
    ("wide/storm", "every message fails until it dies, and is replayed", wide::storm),
    ("wide/fanout", "publishing to 1 to 1,000 queues", wide::fanout),
];

/// Measures walq against its targets. Without a name, lists the scenarios.
#[derive(Parser)]
struct Args {
    /// Scenarios such as speed/single, groups such as speed, or all
    names: Vec<String>,
    /// How long each timed run lasts
    #[arg(short, long, default_value = "1s", value_parser = humantime::parse_duration)]
    time: Duration,
    /// Divides every count of messages and queues, for a quick look; targets are then not judged
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    shrink: u32,
    /// A directory on the disk to measure; the stores made in it are removed
    #[arg(long, default_value = DEFAULT_DIR)]
    dir: PathBuf,
    #[command(subcommand)]
    child: Option<Child>,
}

#[derive(Subcommand)]
enum Child {
    #[command(hide = true)]
    Child {
        dir: PathBuf,
        #[command(subcommand)]
        role: Role,
    },
}

fn selects(pattern: &str, name: &str) -> bool {
    ["all", name].contains(&pattern) || name.split('/').next() == Some(pattern)
}

fn main() -> Result<()> {
    let args = Args::parse();
    if let Some(Child::Child { dir, role }) = args.child {
        return role.play(&dir);
    }
    if args.names.is_empty() {
        SCENARIOS.iter().for_each(|(name, about, _)| println!("{name:<22}{about}"));
    }
    for pattern in &args.names {
        let known = SCENARIOS.iter().any(|(name, ..)| selects(pattern, name));
        ensure!(known, "there is no scenario {pattern:?}; run without a name to list them");
    }
    let mut failed = Vec::new();
    for (name, about, run) in SCENARIOS {
        if args.names.iter().any(|pattern| selects(pattern, name)) {
            let bench = Bench::new(scratch(&args.dir)?, args.time, args.shrink as usize);
            println!("{name}: {about}");
            if let Err(error) = run(&bench) {
                println!("  FAILED: {error:#}");
                failed.push(*name);
            }
        }
    }
    ensure!(failed.is_empty(), "these scenarios failed: {}", failed.join(", "));
    Ok(())
}

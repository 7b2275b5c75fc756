//! The classic broker pipeline of work, delay and quarantine queues, and the line that replaces it.
//!
//! `cargo run --release --example three_tiers`

use std::{error::Error, time::Duration};

use walq::{Backoff, ExchangeKind, Lease, QueueConfig, Select, Store, Worker};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const DELAY: Duration = Duration::from_millis(50);
const RETRIES: u32 = 3;
const JOBS: [&str; 3] = ["good", "flaky", "poison"];

fn main() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let store = Store::open(dir.path())?;
    println!("With three queues and an exchange:");
    assert_eq!(three_tiers(&store)?, ["poison"]);
    println!("With backoff:");
    assert_eq!(built_in(&store)?, ["poison"]);
    Ok(())
}

fn process(job: &Lease, attempt: u32) -> std::result::Result<(), &'static str> {
    let name = String::from_utf8_lossy(job.body());
    let works = name == "good" || (name == "flaky" && attempt == 3);
    println!("  {name}, attempt {attempt}: {}", if works { "done" } else { "failed" });
    works.then_some(()).ok_or("it did not work")
}

/// `work` dead-letters into `delay`, which has a TTL and no consumer, and dead-letters back.
fn three_tiers(store: &Store) -> Result<Vec<String>> {
    store.declare_exchange("tiers", ExchangeKind::Direct)?;
    let dying_to =
        |key: &str| QueueConfig::new().dead_letter_exchange("tiers").dead_letter_routing_key(key);
    let work = store.declare("work", dying_to("delay"))?;
    store.declare("delay", dying_to("work").ttl(DELAY))?;
    let quarantine = store.queue("quarantine")?;
    for tier in ["work", "delay", "quarantine"] {
        store.bind("tiers", tier, tier)?;
    }
    for job in JOBS {
        store.publish("tiers", "work", job)?;
    }

    while work.stats().totals.acked < JOBS.len() as u64 {
        let job = work.lease()?;
        // Each lap makes a new message, so the count is kept in its history of deaths.
        let laps = job.deaths().iter().find(|death| death.queue == "work");
        let retries = u32::try_from(laps.map_or(0, |death| death.count))?;
        match process(&job, retries + 1) {
            Ok(()) => job.ack()?,
            Err(error) if retries < RETRIES => job.reject(error)?,
            Err(_) => {
                let mut park = store.transaction();
                park.publish("tiers", "quarantine", job.body()).ack(job);
                park.commit()?;
            }
        }
    }
    quarantine.list(Select::all()).map(|job| Ok(String::from_utf8(job?.body)?)).collect()
}

/// The queue counts the attempts and does the waiting, and its dead letters are the quarantine.
fn built_in(store: &Store) -> Result<Vec<String>> {
    let config = QueueConfig::new().max_attempts(1 + RETRIES).backoff(Backoff::fixed(DELAY));

    let jobs = store.declare("jobs", config)?;
    jobs.enqueue_batch(JOBS)?;
    Worker::new(&jobs).until_empty().run(|job| Ok(process(job, job.attempt())?))?;
    jobs.dead_letters(Select::all()).map(|job| Ok(String::from_utf8(job?.message.body)?)).collect()
}

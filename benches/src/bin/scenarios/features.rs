//! What workers and the options of a message cost.

use std::{
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use anyhow::{Result, ensure};
use walq::{Job, ManualClock, Message, Options, Worker};
use walq_benches::{
    body::Tally,
    workload::{self, SINGLE},
};

use crate::bench::{Bench, Target::*, drain, fill, per_second, plain, timed, times};

pub fn worker(bench: &Bench) -> Result<()> {
    let walq = bench.open_recycling(Options::new())?;
    let single = bench.run(&walq, &SINGLE)?.rate;
    bench.note("single", per_second(single));
    let count = bench.scaled(200_000);
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_time().build()?;
    let shapes = [("threads", 1), ("threads", 8), ("threads", 256), ("tasks", 1), ("tasks", 256)];
    for (kind, handlers) in shapes {
        let sent = fill(&walq.queue, count, plain)?;
        let received = Arc::new(Mutex::new(Tally::default()));
        let tally = received.clone();
        let handle = move |job: &Job| {
            tally.lock().unwrap_or_else(PoisonError::into_inner).receive(job.body());
            Ok(())
        };
        let worker = Worker::new(&walq.queue).concurrency(handlers).until_empty();
        let (seconds, ()) =
            timed(|| match kind {
                "threads" => Ok(worker.run(handle)?),
                _ => Ok(runtime
                    .block_on(worker.run_async(move |job| std::future::ready(handle(&job))))?),
            })?;
        received.lock().unwrap_or_else(PoisonError::into_inner).check(&sent)?;
        let rate = count as f64 / seconds;
        bench.note(format!("{handlers} {kind}"), per_second(rate));
        if (kind, handlers) == shapes[0] {
            bench.judge("the same, against single", rate / single, AtLeast(10.0), times);
        }
    }
    Ok(())
}

const HOUR: Duration = Duration::from_secs(3600);

/// Up to an hour, different for each message, and not in the order of their numbers.
pub fn scattered(number: usize) -> Duration {
    Duration::from_millis(1 + number as u64 * 1_000_003 % HOUR.as_millis() as u64)
}

pub fn key(number: usize) -> String {
    format!("order-{number:010}")
}

pub fn options(bench: &Bench) -> Result<()> {
    let count = bench.scaled(1_000_000);
    let cost = |shape: fn(Message, usize) -> Message| -> Result<(f64, String)> {
        let clock = ManualClock::new();
        let walq = bench.open_recycling(Options::new().clock(clock.clone()))?;
        let (filling, sent) = timed(|| fill(&walq.queue, count, shape))?;
        let (draining, received) = timed(|| {
            clock.advance(HOUR);
            drain(&walq, count)
        })?;
        received.check(&sent)?;
        let [into, out] = [filling, draining].map(|seconds| per_second(count as f64 / seconds));
        Ok((filling + draining, format!("in at {into}, out at {out}")))
    };
    let (base, rates) = cost(plain)?;
    bench.note("plain", rates);
    let compare = |label: &str, limit: Option<f64>, shape| -> Result<()> {
        let (seconds, rates) = cost(shape)?;
        bench.note(label, rates);
        match limit {
            Some(limit) => {
                bench.judge("  time against plain", seconds / base, AtMost(limit), times)
            }
            None => bench.note("  time against plain", times(seconds / base)),
        }
        Ok(())
    };
    compare("a group each", Some(3.0), |message, number| message.group(key(number)))?;
    compare("a delay each", Some(3.0), |message, number| message.delay(scattered(number)))?;
    compare("a key each", Some(3.0), |message, number| message.key(key(number)))?;
    compare("1,000 groups", None, |message, number| message.group(key(number % 1000)))?;
    compare("a TTL each", None, |message, number| message.ttl(HOUR + scattered(number)))?;
    compare("256 priorities", None, |message, number| message.priority(number as u8))?;
    compare("a header", None, |message, _| message.header("content-type", "application/json"))
}

pub fn held(bench: &Bench) -> Result<()> {
    let walq = bench.open(Options::new().clock(ManualClock::new()))?;
    let before = bench.run(&walq, &workload::BATCH)?;
    bench.note("batch, on an empty queue", &before);
    let count = bench.scaled(1_000_000);
    fill(&walq.queue, count + 1, |message, _| message.group("stalled"))?;
    let _head = walq.queue.lease()?;
    ensure!(walq.queue.stats().held == count as u64, "the group is not held");
    let after = bench.run(&walq, &workload::BATCH)?;
    bench.note("batch, past the held messages", &after);
    bench.judge("time against the empty queue", before.rate / after.rate, AtMost(3.0), times);
    Ok(())
}

//! How long one caller's enqueue takes while the store does something large.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow, ensure};
use walq::{ManualClock, Options, Select};
use walq_benches::{
    body::{self, USUAL_BYTES},
    child,
    measurement::{Latency, size},
    scratch::settle,
    store::Walq,
};

use crate::{
    bench::{BATCH, Bench, Target::*, fill, plain, reject, seconds, settle_many, timed, times},
    children::NEVER,
    footprint::pass_through,
};

/// A caller that waits this long has been stalled.
const STALL_SECONDS: f64 = 0.05;

/// Times enqueues on a queue of their own for as long as `work` runs.
fn probe(walq: &Walq, work: impl FnOnce() -> Result<()>) -> Result<Latency> {
    let (queue, done) = (walq.store.queue("probe")?, AtomicBool::new(false));
    thread::scope(|scope| {
        let caller = scope.spawn(|| {
            let mut latency = Latency::default();
            for body in body::bodies(USUAL_BYTES, 0).take_while(|_| !done.load(Relaxed)) {
                let called = Instant::now();
                queue.enqueue(body)?;
                latency.record(called.elapsed());
            }
            Ok(latency)
        });
        let result = work();
        done.store(true, Relaxed);
        result.and(caller.join().map_err(|_| anyhow!("the caller panicked"))?)
    })
}

fn probe_idle(walq: &Walq, time: Duration) -> Result<Latency> {
    probe(walq, || {
        thread::sleep(time);
        Ok(())
    })
}

pub fn checkpoint(bench: &Bench) -> Result<()> {
    const ROUNDS: u32 = 10;
    // Checkpoints come only when asked for, so that it is known which calls ran beside one.
    let walq = bench.open(Options::new().checkpoint_bytes(NEVER))?;
    child::fill(&walq, bench.scaled(10_000_000))?;
    let busy = Walq::on(&walq.store, "busy")?;
    let (mut without, mut during) = (Latency::default(), Latency::default());
    for _ in 0..ROUNDS {
        // Leaves mostly dead segments, whose survivors compaction must copy.
        for _ in 0..bench.scaled(100) {
            fill(&walq.queue, BATCH, plain)?;
            pass_through(&busy, 19 * BATCH)?;
        }
        settle(bench.root())?;
        without.merge(&probe_idle(&walq, bench.time * 2 / ROUNDS)?);
        during.merge(&probe(&walq, || Ok(walq.store.checkpoint()?))?);
    }
    let stats = walq.store.stats();
    let copied = size(stats.bytes_copied as f64);
    bench.note("in all", format!("{} checkpoints, {copied} copied", stats.checkpoints));
    bench.note(format!("{} calls without", without.calls()), &without);
    bench.note(format!("{} calls during", during.calls()), &during);
    let ratio = during.percentile(99.9).div_duration_f64(without.percentile(99.9));
    bench.judge("p99.9 during against without", ratio, AtMost(5.0), times);
    Ok(())
}

fn without_stall(
    bench: &Bench,
    walq: &Walq,
    label: &str,
    work: impl FnOnce() -> Result<()>,
) -> Result<()> {
    settle(bench.root())?;
    let (took, latency) = timed(|| probe(walq, work))?;
    bench.note(format!("{label}, in {}", seconds(took)), &latency);
    let longest = latency.percentile(100.0).as_secs_f64();
    bench.judge(
        format!("  the longest of {} calls", latency.calls()),
        longest,
        AtMost(STALL_SECONDS),
        seconds,
    );
    Ok(())
}

pub fn deadlines(bench: &Bench) -> Result<()> {
    const MINUTE: Duration = Duration::from_secs(60);
    let (count, clock) = (bench.scaled(1_000_000), ManualClock::new());
    let walq = bench.open(Options::new().clock(clock.clone()))?;
    bench.note("idle", probe_idle(&walq, bench.time)?);
    let pass = |label, time, state: fn(walq::QueueStats) -> u64| {
        without_stall(bench, &walq, label, || {
            clock.advance(time);
            ensure!(state(walq.queue.stats()) == count as u64, "not every deadline has fired");
            Ok(())
        })
    };
    fill(&walq.queue, count, |message, _| message.delay(MINUTE).ttl(60 * MINUTE))?;
    pass("delays end", MINUTE, |stats| stats.ready)?;
    while !walq.queue.lease_detached(4096, None)?.is_empty() {}
    // To the deadline exactly, so that the messages stay in backoff.
    pass("leases expire", walq.queue.config()?.lease_time, |stats| stats.delayed)?;
    pass("TTLs expire", 120 * MINUTE, |stats| stats.dead)
}

pub fn dead_letters(bench: &Bench) -> Result<()> {
    let (count, walq) = (bench.scaled(1_000_000), bench.open(Options::new())?);
    bench.note("idle", probe_idle(&walq, bench.time)?);
    fill(&walq.queue, count, plain)?;
    let on_all = |label, action: fn(&walq::Queue, Select) -> walq::Result<u64>| {
        settle_many(&walq.queue, count, &reject())?;
        without_stall(bench, &walq, label, || {
            let covered = action(&walq.queue, Select::all())?;
            ensure!(covered == count as u64, "{label} covered {covered} letters of {count}");
            Ok(())
        })
    };
    on_all("replay", |queue, all| queue.replay_dead(all))?;
    on_all("purge", |queue, all| queue.purge_dead(all))
}

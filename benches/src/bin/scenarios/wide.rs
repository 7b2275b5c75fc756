//! Many queues, long backlogs, failure storms and fan-out.

use std::{
    fs::{self, File},
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Instant,
};

use anyhow::{Result, ensure};
use rustix::fs::{Advice, fadvise};
use walq::{Backoff, ExchangeKind, Options, QueueConfig, Select};
use walq_benches::{
    body::{self, Tally, USUAL_BYTES},
    child,
    measurement::{self, count},
    scratch::{scratch, settle},
    store::{QUEUE, Walq},
    workload::{self, System},
};

use crate::{
    bench::{BATCH, Bench, drain, fill, nack, per_second, plain, seconds, settle_many, timed},
    features::key,
};

/// Sends each call to the next queue. No consumer gets ahead of the producers, so each finds a
/// message where its turn falls.
struct InTurn {
    queues: Vec<Arc<Walq>>,
    enqueues: AtomicUsize,
    consumes: AtomicUsize,
}

impl InTurn {
    fn next(&self, calls: &AtomicUsize) -> &Arc<Walq> {
        &self.queues[calls.fetch_add(1, Relaxed) % self.queues.len()]
    }
}

impl System for InTurn {
    fn enqueue(&self, bodies: &[&'static [u8]]) -> Result<()> {
        self.next(&self.enqueues).enqueue(bodies)
    }

    fn consume(&self, max: usize) -> Result<Tally> {
        self.next(&self.consumes).consume(max)
    }

    async fn enqueue_async(self: &Arc<Self>, body: &'static [u8]) -> Result<()> {
        self.next(&self.enqueues).enqueue_async(body).await
    }

    async fn consume_async(self: &Arc<Self>) -> Result<Tally> {
        self.next(&self.consumes).consume_async().await
    }
}

fn declare_many(walq: &Walq, count: usize) -> Result<Vec<Arc<Walq>>> {
    (0..count).map(|number| Walq::on(&walq.store, &key(number)).map(Arc::new)).collect()
}

pub fn queues(bench: &Bench) -> Result<()> {
    for number in [1, 100, 10_000].map(|number| bench.scaled(number)) {
        let walq = bench.open_recycling(Options::new())?;
        let (took, queues) = timed(|| declare_many(&walq, number))?;
        bench.note(format!("{number} queues, declared in"), seconds(took));
        let system = Arc::new(InTurn { queues, enqueues: 0.into(), consumes: 0.into() });
        for workload in [workload::SINGLE, workload::TASKS, workload::BATCH] {
            let run = workload.run(&system, bench.time, || walq.store.stats().syncs)?;
            bench.note(format!("  {}", workload.name), run);
        }
        walq.store.close()?;
        let (took, _store) = timed(|| Ok(Options::new().open(walq.store.path())?))?;
        bench.note("  reopened in", seconds(took));
    }
    Ok(())
}

/// Drops the files in `dir` from the page cache.
fn evict(dir: &Path) -> Result<()> {
    settle(dir)?;
    for entry in fs::read_dir(dir)? {
        fadvise(File::open(entry?.path())?, 0, None, Advice::DontNeed)?;
    }
    Ok(())
}

/// Lifecycles a second when each message that comes out is an older one than went in.
fn through_backlog(bench: &Bench, walq: &Walq, batch: usize, most: usize) -> Result<String> {
    let bodies: Vec<_> = body::bodies(USUAL_BYTES, 0).take(batch).collect();
    let (start, mut received) = (Instant::now(), Tally::default());
    while start.elapsed() < bench.time && received.count < most as u64 {
        walq.enqueue(&bodies)?;
        received += walq.consume(batch)?;
    }
    received.intact()?;
    Ok(per_second(received.count as f64 / start.elapsed().as_secs_f64()))
}

pub fn backlogs(bench: &Bench) -> Result<()> {
    for waiting in [0, 20_000, 2_000_000, 20_000_000].map(|waiting| bench.scaled(waiting)) {
        let dir = scratch(bench.root())?;
        let walq = Walq::open(Options::new(), dir.path())?;
        let (took, ()) = timed(|| child::fill(&walq, waiting))?;
        bench.note(format!("{} waiting, filled in", count(waiting as f64)), seconds(took));
        walq.store.close()?;
        for cache in ["warm", "cold"] {
            // A cold run ends before it reaches what it wrote itself.
            let most =
                if cache == "cold" && waiting > 0 { waiting.div_ceil(2) } else { usize::MAX };
            if cache == "cold" {
                evict(dir.path())?;
            }
            let (took, walq) = timed(|| Walq::open(Options::new(), dir.path()))?;
            let single = through_backlog(bench, &walq, 1, most)?;
            let batch = through_backlog(bench, &walq, BATCH, most)?;
            let figures = format!("open {}, single {single}, batch {batch}", seconds(took));
            bench.note(format!("  {cache}"), figures);
        }
    }
    Ok(())
}

pub fn storm(bench: &Bench) -> Result<()> {
    const ATTEMPTS: usize = 4;
    let (messages, walq) = (bench.scaled(1_000_000), bench.open_recycling(Options::new())?);
    let config = QueueConfig::new().max_attempts(ATTEMPTS as u32).backoff(Backoff::none());
    let queue = walq.store.declare(QUEUE, config)?;
    let sent = fill(&queue, messages, plain)?;
    let step = |label, expected: usize, work: &dyn Fn() -> Result<u64>| -> Result<()> {
        let (took, done) = timed(work)?;
        ensure!(done == expected as u64, "{label}: {done} instead of {expected}");
        bench.note(label, per_second(done as f64 / took));
        Ok(())
    };
    step("failed attempts", messages * ATTEMPTS, &|| {
        settle_many(&queue, messages * ATTEMPTS, &nack())?;
        Ok(queue.stats().dead * ATTEMPTS as u64)
    })?;
    step("letters listed", messages, &|| {
        Ok(queue
            .dead_letters(Select::all())
            .try_fold(0, |seen, letter| letter.map(|_| seen + 1))?)
    })?;
    step("letters searched by error text", messages, &|| {
        Ok(queue.count_dead(Select::all().error_contains("refused"))?)
    })?;
    step("letters replayed", messages, &|| Ok(queue.replay_dead(Select::all())?))?;
    step("acked after the replay", messages, &|| {
        drain(&walq, messages)?.check(&sent)?;
        Ok(sent.count)
    })
}

pub fn fanout(bench: &Bench) -> Result<()> {
    // The last is a topic exchange on which only one binding of many matches.
    let shapes = [1, 10, 1000].map(|bound| (ExchangeKind::Fanout, bound));
    for (kind, bound) in shapes.into_iter().chain([(ExchangeKind::Topic, 1000)]) {
        let (bound, walq) = (bench.scaled(bound), bench.open_recycling(Options::new())?);
        walq.store.declare_exchange("events", kind)?;
        let queues = declare_many(&walq, bound)?;
        for name in queues.iter().map(|walq| walq.queue.name()) {
            walq.store.bind("events", name, &format!("{name}.*"))?;
        }
        let (route, mut sent, mut copies) = (format!("{}.paid", key(0)), Tally::default(), 0);
        let (start, written) = (Instant::now(), walq.store.stats().bytes_written);
        for body in body::bodies(USUAL_BYTES, 0).take_while(|_| start.elapsed() < bench.time) {
            copies += walq.store.publish("events", &route, body)?.len();
            sent.send(body);
        }
        let [publishes, rate] = [sent.count as f64, copies as f64]
            .map(|n| per_second(n / start.elapsed().as_secs_f64()));
        let each =
            measurement::size((walq.store.stats().bytes_written - written) as f64 / copies as f64);
        let figures = format!("publishes {publishes}, copies {rate}, {each} written for each copy");
        bench.note(format!("{kind} to {bound} queues"), figures);
        for queue in &queues[..copies / sent.count.max(1) as usize] {
            drain(queue, sent.count as usize)?.check(&sent)?;
        }
    }
    Ok(())
}

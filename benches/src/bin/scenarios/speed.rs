//! Throughput of the plain lifecycle, beside what the disk allows.

use std::{
    collections::VecDeque,
    path::Path,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use anyhow::Result;
use walq::{Options, sim::SimDisk};
use walq_benches::{
    bare,
    body::{MAX_BYTES, Tally},
    measurement::size,
    store::Walq,
    workload::{BATCH, BATCH_16K, CONCURRENT, Callers, SINGLE, System, TASKS, Workload},
};

use crate::bench::{Bench, Target::*, per_second, seconds, times};

pub fn standard(bench: &Bench, workload: Workload) -> Result<()> {
    let options = || Options::new().durability(workload.durability);
    bench.note("new store", bench.run(&bench.open(options())?, &workload)?);
    let walq = bench.run(&bench.open_recycling(options())?, &workload)?;
    bench.note("recycling store", &walq);
    let disk = bare::run(&workload, bench.root(), bench.time)?;
    bench.note("bare disk", &disk);
    let share = walq.rate / disk.rate;
    match workload {
        SINGLE => {
            bench.judge("share of the disk's limit", share, AtLeast(0.95), times);
            // Housekeeping syncs now and then too.
            bench.judge("syncs for a lifecycle", walq.syncs, AtMost(2.02), |n| format!("{n:.2}"));
        }
        TASKS => bench.judge("lifecycles", walq.rate, AtLeast(400e3), per_second),
        _ => bench.note("share of the disk's limit", times(share)),
    }
    Ok(())
}

/// A queue that stores nothing, so that a run on it is nearly all harness.
#[derive(Default)]
struct InMemory(Mutex<VecDeque<&'static [u8]>>);

impl System for InMemory {
    fn enqueue(&self, bodies: &[&'static [u8]]) -> Result<()> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).extend(bodies);
        Ok(())
    }

    fn consume(&self, max: usize) -> Result<Tally> {
        let mut tally = Tally::default();
        let mut bodies = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        // Comparing a body with itself would be quicker than any real check.
        bodies.drain(..max).for_each(|body| tally.receive(&std::hint::black_box(body.to_vec())));
        Ok(tally)
    }
}

pub fn harness(bench: &Bench) -> Result<()> {
    for workload in [SINGLE, BATCH, BATCH_16K] {
        let run = workload.run(&Arc::new(InMemory::default()), bench.time, || 0)?;
        bench
            .note(format!("{}, with one copy of the body", workload.name), seconds(1.0 / run.rate));
    }
    Ok(())
}

fn beside_disk(bench: &Bench, walq: &Walq, label: String, workload: Workload) -> Result<()> {
    let run = bench.run(walq, &workload)?;
    let disk = bare::run(&workload, bench.root(), bench.time / 4)?;
    bench.note(label, format!("{} of the disk: {run}", times(run.rate / disk.rate)));
    Ok(())
}

pub fn bodies(bench: &Bench) -> Result<()> {
    let walq = bench.open_recycling(Options::new())?;
    for body_bytes in [0, 16, 256, 4 << 10, 64 << 10, 1 << 20, MAX_BYTES] {
        let most = (MAX_BYTES / body_bytes.max(1)).min(256);
        for batch in [1].into_iter().chain((most > 1).then_some(most)) {
            let callers = Callers::Threads { count: 1, batch };
            let label = format!("{}, {batch} a call", size(body_bytes as f64));
            beside_disk(bench, &walq, label, Workload { callers, body_bytes, ..SINGLE })?;
        }
    }
    Ok(())
}

pub fn callers(bench: &Bench) -> Result<()> {
    let walq = bench.open_recycling(Options::new())?;
    for count in [1, 2, 8, 256] {
        for (callers, label) in [
            (Callers::Threads { count, batch: 1 }, format!("{count} threads")),
            (Callers::Pairs(count), format!("{count} + {count} threads")),
            (Callers::Tasks(count), format!("{count} tasks")),
        ] {
            beside_disk(bench, &walq, label, Workload { callers, ..SINGLE })?;
        }
    }
    Ok(())
}

pub fn slow_disk(bench: &Bench) -> Result<()> {
    const SYNC: Duration = Duration::from_millis(5);
    // With each workload goes the number of lifecycles that one sync can complete at best.
    for (workload, per_sync) in [(SINGLE, 0.5), (CONCURRENT, 32.0), (TASKS, 512.0), (BATCH, 128.0)]
    {
        let disk = SimDisk::new(1);
        let walq = Walq::open(Options::new().disk(disk.clone()), Path::new("store"))?;
        disk.set_sync_delay(SYNC);
        let run = walq.run(&workload, bench.time)?;
        let share = run.rate * SYNC.as_secs_f64() / per_sync;
        bench.note(workload.name, format!("{} of the disk: {run}", times(share)));
    }
    Ok(())
}

//! The dispatch path: enqueue, lease and ack, each timed apart, and whole lifecycles under load.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use criterion::{Criterion, Throughput};
use walq::{Durability, Options, Queue};
use walq_benches::{
    body::{self, USUAL_BYTES},
    scratch::{DEFAULT_DIR, scratch},
    store::Walq,
    workload::{CONCURRENT, TASKS},
};

const STEPS: [&str; 3] = ["enqueue", "lease", "ack"];

/// One lifecycle of `bodies`, and the time of each of its [`STEPS`].
fn lifecycle(queue: &Queue, bodies: &[&[u8]]) -> Result<[Duration; 3]> {
    let start = Instant::now();
    let (enqueued, leased);
    if let [body] = bodies {
        queue.enqueue(*body)?;
        enqueued = Instant::now();
        let lease = queue.lease()?;
        leased = Instant::now();
        lease.ack()?;
    } else {
        queue.enqueue_batch(bodies.iter().copied())?;
        enqueued = Instant::now();
        let leases = queue.lease_batch(bodies.len())?;
        leased = Instant::now();
        ensure!(leases.len() == bodies.len() && queue.ack_batch(leases)?.is_empty());
    }
    Ok([enqueued - start, leased - enqueued, leased.elapsed()])
}

fn main() -> Result<()> {
    let mut criterion = Criterion::default().configure_from_args();
    let modes =
        [("power-loss", Durability::PowerLoss), ("process-crash", Durability::ProcessCrash)];
    for (mode, durability) in modes {
        let dir = scratch(DEFAULT_DIR)?;
        let walq = Walq::open(Options::new().durability(durability), dir.path())?.recycling()?;
        let mut group = criterion.benchmark_group(mode);
        for (name, batch) in [("single", 1), ("batch", 256)] {
            let bodies: Vec<_> = body::bodies(USUAL_BYTES, 0).take(batch).collect();
            group.throughput(Throughput::Elements(batch as u64));
            for (step, step_name) in STEPS.iter().enumerate() {
                let once = |_| lifecycle(&walq.queue, &bodies).expect("a lifecycle failed")[step];
                group.bench_function(format!("{name}/{step_name}"), |bencher| {
                    bencher.iter_custom(|count| (0..count).map(once).sum());
                });
            }
        }
        group.finish();

        // A run under load is bounded by time, not by count: one iteration is the mean time of
        // `LIFECYCLES` of them, taken over a millisecond.
        const LIFECYCLES: u64 = 1000;
        let mut group = criterion.benchmark_group(format!("{mode}-lifecycles"));
        group.sample_size(10).throughput(Throughput::Elements(LIFECYCLES));
        for workload in [CONCURRENT, TASKS] {
            group.bench_function(workload.name, |bencher| {
                bencher.iter_custom(|count| {
                    let run =
                        walq.run(&workload, Duration::from_millis(count)).expect("a run failed");
                    Duration::from_secs_f64((count * LIFECYCLES) as f64 / run.rate)
                });
            });
        }
    }
    criterion.final_summary();
    Ok(())
}

//! Opening a store that was never closed, from its log alone and from a checkpoint.

use std::{thread, time::Duration};

use anyhow::{Result, ensure};
use criterion::{BatchSize, Criterion, SamplingMode, Throughput};
use tempfile::TempDir;
use walq::Options;
use walq_benches::{
    child::fill,
    scratch::{DEFAULT_DIR, copy, scratch},
    store::Walq,
};

const WAITING: usize = 100_000;

fn recover(options: &Options, dir: TempDir) -> Result<(Walq, TempDir)> {
    let walq = Walq::open(options.clone(), dir.path())?;
    ensure!(walq.queue.stats().ready == WAITING as u64, "recovery lost messages");
    Ok((walq, dir))
}

fn main() -> Result<()> {
    let options = Options::new().checkpoint_bytes(1 << 40);
    let dir = scratch(DEFAULT_DIR)?;
    let walq = Walq::open(options.clone(), dir.path())?;
    fill(&walq, WAITING)?;

    let mut criterion = Criterion::default().configure_from_args();
    let mut group = criterion.benchmark_group("recovery");
    group.sample_size(10).sampling_mode(SamplingMode::Flat);
    group.throughput(Throughput::Elements(WAITING as u64));
    for source in ["log", "checkpoint"] {
        if source == "checkpoint" {
            walq.store.checkpoint()?;
        }
        // Once the store is idle, its files are what a kill would leave.
        thread::sleep(Duration::from_millis(500));
        let crashed = copy(dir.path())?;
        group.bench_function(source, |bencher| {
            bencher.iter_batched(
                || copy(crashed.path()).expect("cannot copy the store"),
                |dir| recover(&options, dir).expect("cannot open the store"),
                BatchSize::PerIteration,
            );
        });
    }
    group.finish();
    criterion.final_summary();
    Ok(())
}

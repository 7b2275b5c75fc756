//! walq as a system under test.

use std::{path::Path, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use walq::{Options, Queue, Store};

use crate::{
    body::Tally,
    measurement::Measurement,
    workload::{BATCH_16K, System, Workload},
};

/// The name of the queue that benchmarks use.
pub const QUEUE: &str = "bench";

/// One queue with default settings, and its store.
#[derive(Clone)]
pub struct Walq {
    /// The store.
    pub store: Store,
    /// The queue.
    pub queue: Queue,
}

impl Walq {
    /// Opens or creates the store in `dir`.
    pub fn open(options: Options, dir: &Path) -> Result<Walq> {
        Walq::on(&options.open(dir)?, QUEUE)
    }

    /// Uses the queue `name` of `store`.
    pub fn on(store: &Store, name: &str) -> Result<Walq> {
        Ok(Walq { queue: store.queue(name)?, store: store.clone() })
    }

    /// Runs `workload`, counting the syncs that the store reports.
    pub fn run(&self, workload: &Workload, time: Duration) -> Result<Measurement> {
        workload.run(&Arc::new(self.clone()), time, || self.store.stats().syncs)
    }

    /// Passes messages through until the log runs in recycled segments, as it does in a store that
    /// has been working for a while.
    pub fn recycling(self) -> Result<Walq> {
        while self.store.stats().segments_recycled < 8 {
            let written = self.store.stats().bytes_written;
            ensure!(written < 4 << 30, "the store does not recycle its segments");
            self.run(&BATCH_16K, Duration::from_millis(10))?;
        }
        Ok(self)
    }

    /// Opens the store in `dir` and leases its first message, which is not settled.
    pub fn first_lease(options: Options, dir: &Path) -> Result<((Walq, walq::Lease), Vec<u8>)> {
        let walq = Walq::open(options, dir)?;
        let lease = walq.queue.try_lease()?.context("the backlog is gone")?;
        let body = lease.body().to_vec();
        Ok(((walq, lease), body))
    }
}

impl System for Walq {
    fn enqueue(&self, bodies: &[&'static [u8]]) -> Result<()> {
        match bodies {
            [body] => _ = self.queue.enqueue(*body)?,
            _ => _ = self.queue.enqueue_batch(bodies.iter().copied())?,
        }
        Ok(())
    }

    fn consume(&self, max: usize) -> Result<Tally> {
        let mut tally = Tally::default();
        if max == 1 {
            let lease = self.queue.lease()?;
            tally.receive(lease.body());
            lease.ack()?;
        } else {
            let leases = self.queue.lease_batch(max)?;
            leases.iter().for_each(|lease| tally.receive(lease.body()));
            ensure!(self.queue.ack_batch(leases)?.is_empty(), "a lease was lost");
        }
        Ok(tally)
    }

    async fn enqueue_async(self: &Arc<Self>, body: &'static [u8]) -> Result<()> {
        self.queue.enqueue_async(body).await?;
        Ok(())
    }

    async fn consume_async(self: &Arc<Self>) -> Result<Tally> {
        let mut tally = Tally::default();
        let lease = self.queue.lease_async().await?;
        tally.receive(lease.body());
        lease.ack_async().await?;
        Ok(tally)
    }
}

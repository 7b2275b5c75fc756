//! The disk's own limit for a workload: the fewest writes and syncs that it could need.

use std::{
    fs::File,
    os::unix::fs::FileExt,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::Result;
use walq::Durability;

use crate::{
    body::{self, MAX_BYTES},
    measurement::{Latency, Measurement},
    workload::{Callers, Workload},
};

const FILE_BYTES: u64 = 32 << 20;

/// Stands for the record of a lease or an ack.
const RECORD_BYTES: usize = 32;

/// A file that is overwritten round and round, so that a sync never has metadata to store.
struct Ring {
    file: File,
    bytes: &'static [u8],
    offset: u64,
    syncs: u64,
    durability: Durability,
}

impl Ring {
    fn write(&mut self, len: usize) -> Result<()> {
        if self.offset + len as u64 > FILE_BYTES {
            self.offset = 0;
        }
        self.file.write_all_at(&self.bytes[..len], self.offset)?;
        self.offset += len as u64;
        Ok(())
    }

    fn commit(&mut self, len: usize) -> Result<()> {
        self.write(len)?;
        if self.durability == Durability::PowerLoss {
            self.file.sync_data()?;
            self.syncs += 1;
        }
        Ok(())
    }
}

/// Writes the bytes of `workload` to a file in `dir` for `time`, as if all its callers moved in
/// step and shared every sync.
pub fn run(workload: &Workload, dir: &Path, time: Duration) -> Result<Measurement> {
    let file = tempfile::tempfile_in(dir)?;
    let bytes = body::bodies(MAX_BYTES, 0).next().unwrap_or_default();
    let mut ring = Ring { file, bytes, offset: 0, syncs: 0, durability: workload.durability };
    // Larger pieces would make the page cache's units larger, and small writes slower.
    while ring.offset < FILE_BYTES {
        ring.write(64 << 10)?;
    }
    ring.file.sync_all()?;

    let (messages, acks_ride_along) = match workload.callers {
        Callers::Threads { count, batch } => (count * batch, false),
        Callers::Tasks(count) => (count, false),
        Callers::Pairs(count) => (count, true),
    };
    let (start, mut latency) = (Instant::now(), Latency::default());
    while latency.calls() == 0 || start.elapsed() < time {
        let called = Instant::now();
        ring.commit((messages * workload.body_bytes).max(RECORD_BYTES))?;
        latency.record(called.elapsed());
        ring.write(RECORD_BYTES)?;
        if !acks_ride_along {
            ring.commit(RECORD_BYTES)?;
        }
    }
    let lifecycles = latency.calls() as f64 * messages as f64;
    let rate = lifecycles / start.elapsed().as_secs_f64();
    Ok(Measurement { rate, latency, fairness: 1.0, syncs: ring.syncs as f64 / lifecycles })
}

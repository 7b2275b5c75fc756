//! queue-file, a plain FIFO. It has no leases: taking a message removes it, and an ack is free.

use std::{ops::Range, path::Path};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use queue_file::QueueFile;
use walq::Durability;

use super::Backend;

/// Enough that the file is not shrunk and grown again each time that it is drained.
const CAPACITY_BYTES: u64 = 16 << 20;

pub struct Fifo(Mutex<QueueFile>);

impl Backend for Fifo {
    fn open(dir: &Path, durability: Durability) -> Result<(Self, Range<u64>)> {
        let mut file = QueueFile::with_capacity(dir.join("queue"), CAPACITY_BYTES)?;
        file.set_sync_writes(durability == Durability::PowerLoss);
        file.set_overwrite_on_remove(false);
        let ids = 0..file.size() as u64;
        Ok((Fifo(Mutex::new(file)), ids))
    }

    fn commit(&self, _first: u64, bodies: &[&[u8]], _acks: &[u64]) -> Result<()> {
        if !bodies.is_empty() {
            self.0.lock().add_n(bodies)?;
        }
        Ok(())
    }

    fn lease(&self, ids: Range<u64>, mut visit: impl FnMut(&[u8])) -> Result<()> {
        let (mut file, count) = (self.0.lock(), ids.count());
        let mut bodies = file.iter();
        for _ in 0..count {
            visit(bodies.borrowed_next().context("queue-file lost a message")?);
        }
        drop(bodies);
        Ok(file.remove_n(count)?)
    }
}

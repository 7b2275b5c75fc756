//! A peer that each caller drives on its own thread.

use std::{
    ops::Range,
    path::Path,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use anyhow::Result;
use parking_lot::{Condvar, Mutex};
use walq::Durability;
use walq_benches::{body::Tally, workload::System};

use super::{Backend, Ready};

pub struct Direct<B> {
    backend: B,
    next_id: AtomicU64,
    ready: Mutex<Ready>,
    arrived: Condvar,
}

impl<B: Backend> Direct<B> {
    pub fn open(dir: &Path, durability: Durability) -> Result<Self> {
        let (backend, ids) = B::open(dir, durability)?;
        let direct = Direct {
            backend,
            next_id: ids.end.into(),
            ready: <_>::default(),
            arrived: Condvar::new(),
        };
        direct.ready.lock().push(ids);
        Ok(direct)
    }

    /// Waits for a message, and leases up to `max`.
    pub fn lease(&self, max: usize, visit: impl FnMut(&[u8])) -> Result<Range<u64>> {
        let mut ready = self.ready.lock();
        let ids = loop {
            match ready.take(max) {
                Some(ids) => break ids,
                None => self.arrived.wait(&mut ready),
            }
        };
        drop(ready);
        self.backend.lease(ids.clone(), visit)?;
        Ok(ids)
    }
}

impl<B: Backend> System for Direct<B> {
    fn enqueue(&self, bodies: &[&'static [u8]]) -> Result<()> {
        let count = bodies.len() as u64;
        let first = self.next_id.fetch_add(count, Relaxed);
        self.backend.commit(first, bodies, &[])?;
        self.ready.lock().push(first..first + count);
        match count {
            1 => _ = self.arrived.notify_one(),
            _ => _ = self.arrived.notify_all(),
        }
        Ok(())
    }

    fn consume(&self, max: usize) -> Result<Tally> {
        let mut tally = Tally::default();
        let ids = self.lease(max, |body| tally.receive(body))?;
        self.backend.commit(0, &[], &ids.collect::<Vec<_>>())?;
        Ok(tally)
    }
}

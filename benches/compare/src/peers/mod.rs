//! Queues built on other embedded stores, as a careful user of each would build them.
//!
//! A [`Backend`] only stores. Which messages are ready is kept in memory, so that no peer polls,
//! maintains an index on disk or scans over deleted rows.

mod direct;
mod fjall;
mod grouped;
mod queue_file;
mod sled;
mod sqlite;

use std::{
    collections::VecDeque,
    ops::Range,
    path::Path,
    time::{Duration, SystemTime},
};

use anyhow::Result;
use walq::Durability;

pub use self::{
    direct::Direct, fjall::Fjall, grouped::Grouped, queue_file::Fifo, sled::Sled, sqlite::Sqlite,
};

/// The storage of a queue. Messages are numbered by the caller.
pub trait Backend: Sized + Send + Sync + 'static {
    /// Opens or creates a queue in `dir`, and gives the ids from its first message to its last.
    fn open(dir: &Path, durability: Durability) -> Result<(Self, Range<u64>)>;

    /// Durably adds `bodies`, all or none, under ids from `first` on, and removes `acks`.
    fn commit(&self, first: u64, bodies: &[&[u8]], acks: &[u64]) -> Result<()>;

    /// Records a lease on each of `ids`, without a sync, and shows each body to `visit`.
    fn lease(&self, ids: Range<u64>, visit: impl FnMut(&[u8])) -> Result<()>;
}

/// The ids of the messages that are durable and not yet leased.
#[derive(Default)]
struct Ready(VecDeque<Range<u64>>);

impl Ready {
    fn push(&mut self, ids: Range<u64>) {
        match self.0.back_mut() {
            Some(last) if last.end == ids.start => last.end = ids.end,
            _ if ids.is_empty() => {}
            _ => self.0.push_back(ids),
        }
    }

    fn take(&mut self, max: usize) -> Option<Range<u64>> {
        let ids = self.0.pop_front()?;
        let end = ids.end.min(ids.start + max as u64);
        if end < ids.end {
            self.0.push_front(end..ids.end);
        }
        Some(ids.start..end)
    }
}

fn now_ms() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or(Duration::ZERO).as_millis() as i64
}

fn deadline_ms() -> i64 {
    now_ms() + 30_000
}

/// In a key-value store a lease has a key of its own, so that taking one does not rewrite the body.
fn lease_key(id: u64) -> [u8; 9] {
    let mut key = [1; 9];
    key[..8].copy_from_slice(&body_key(id));
    key
}

fn body_key(id: u64) -> [u8; 8] {
    id.to_be_bytes()
}

/// The deadline, then the attempt.
fn lease_value() -> [u8; 9] {
    lease_key(deadline_ms() as u64)
}

/// The ids between the first key of a key-value store and its last.
fn ids_between(first: Option<&[u8]>, last: Option<&[u8]>) -> Range<u64> {
    let id = |key: Option<&[u8]>| Some(u64::from_be_bytes(*key?.first_chunk()?));
    id(first).zip(id(last)).map_or(0..0, |(first, last)| first..last + 1)
}

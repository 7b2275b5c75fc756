//! Counts and reports.

use std::{path::PathBuf, time::Duration};

use bincode::{Decode, Encode};

use crate::Reason;

/// A queue at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueStats {
    /// Messages waiting for a consumer.
    pub ready: u64,
    /// Messages waiting for a time, or just now passing to a dead-letter exchange.
    pub delayed: u64,
    /// Messages waiting behind their group.
    pub held: u64,
    /// Messages with a consumer.
    pub leased: u64,
    /// Letters in the box.
    pub dead: u64,
    /// Letters that `max_dead_letters` has dropped.
    pub dead_dropped: u64,
    /// The body bytes of the messages that are not dead.
    pub bytes: u64,
    /// How long ago the ready message that is first in line, at any priority, first became due.
    pub oldest_ready_age: Option<Duration>,
    /// Nothing is being delivered.
    pub paused: bool,
    /// The named consumers.
    pub consumers: Vec<ConsumerStats>,
    /// What has happened since the queue was created.
    pub totals: Totals,
}

/// A named consumer at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConsumerStats {
    /// Its name.
    pub name: String,
    /// The most leases that it may hold.
    pub prefetch: usize,
    /// The leases that it holds.
    pub leased: usize,
}

/// A queue's transitions since it was created. They are as durable as its messages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Encode, Decode)]
#[non_exhaustive]
pub struct Totals {
    /// Messages that entered the queue.
    pub enqueued: u64,
    /// Leases.
    pub leased: u64,
    /// Acks.
    pub acked: u64,
    /// Failed attempts that led to a retry.
    pub nacked: u64,
    /// Releases.
    pub released: u64,
    /// Dead letters that were replayed.
    pub replayed: u64,
    pub(crate) dropped: u64,
    pub(crate) deaths: [u64; Reason::ALL.len()],
}

impl Totals {
    /// The deaths for one reason.
    pub fn died(&self, reason: Reason) -> u64 {
        self.deaths[reason as usize]
    }
}

/// A store at one moment. Its counters start at zero when it is opened.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct StoreStats {
    /// The size of all its files.
    pub disk_bytes: u64,
    /// Its disk budget.
    pub max_disk_bytes: Option<u64>,
    /// The stored size of the bodies, headers and errors that it still needs.
    pub live_bytes: u64,
    /// The bytes written to all its files.
    pub bytes_written: u64,
    /// Syncs of the log.
    pub syncs: u64,
    /// The time that they took together.
    pub sync_time: Duration,
    /// Rising durations, each with the number of syncs that took no longer.
    pub sync_latency: Vec<(Duration, u64)>,
    /// Checkpoints written.
    pub checkpoints: u64,
    /// Times that survivors were copied out of mostly dead files.
    pub compactions: u64,
    /// The bytes that compaction wrote.
    pub bytes_copied: u64,
    /// Segments that were used again.
    pub segments_recycled: u64,
    /// The last enqueue was refused for lack of room, and none has been freed since.
    pub full: bool,
    /// A write or sync of the log failed, and the store must be reopened.
    pub failed: bool,
}

/// What opening a store found.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Recovery {
    /// The unfinished commit that was cut from the end of the log.
    pub torn_tail: Option<TornTail>,
    /// The bytes of log that were read after the checkpoint.
    pub log_bytes: u64,
    /// The leases that a crash had left, and that were ended as failed attempts.
    pub ended_leases: u64,
    /// The checkpoint was damaged, but the log was complete without it.
    pub ignored_checkpoint: bool,
}

/// Where a crash interrupted a write. Nothing from here on had been confirmed as durable.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TornTail {
    /// The segment.
    pub path: PathBuf,
    /// Where the log now ends in it.
    pub offset: u64,
}

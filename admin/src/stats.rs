//! The numbers of a store and its queues.

use std::{collections::BTreeMap, time::Duration};

use bincode::{Decode, Encode};
use serde::Serialize;
use walq::{Queue, Reason, Store};

use crate::values::millis;

/// The numbers of a store and of some of its queues.
#[derive(Clone, Debug, Encode, Decode)]
pub struct Stats {
    /// The store as a whole.
    pub store: StoreStats,
    /// The queues, by name.
    pub queues: Vec<QueueStats>,
}

/// The numbers of a store. Its counters start when the store is opened.
#[derive(Clone, Debug, Encode, Decode)]
pub struct StoreStats {
    /// The size of its files.
    pub disk_bytes: u64,
    /// Its disk budget.
    pub max_disk_bytes: Option<u64>,
    /// The bytes that belong to messages which it still holds.
    pub live_bytes: u64,
    /// The bytes written.
    pub bytes_written: u64,
    /// The syncs of the log.
    pub syncs: u64,
    /// The time that they took together.
    pub sync_time: Duration,
    /// How many of them took no longer than each bound.
    pub sync_latency: Vec<(Duration, u64)>,
    /// The checkpoints written.
    pub checkpoints: u64,
    /// The compactions run.
    pub compactions: u64,
    /// Whether it refuses new messages for lack of room.
    pub full: bool,
    /// Whether it refuses every change after a failed write or sync.
    pub failed: bool,
}

/// The numbers of one queue. Its totals start when the queue is made.
#[derive(Clone, Debug, Encode, Decode, Serialize)]
pub struct QueueStats {
    /// The queue's name.
    pub queue: String,
    /// Messages that can be leased now.
    pub ready: u64,
    /// Messages that wait for a time.
    pub delayed: u64,
    /// Messages that wait behind their group.
    pub held: u64,
    /// Messages out on a lease.
    pub leased: u64,
    /// Letters in the box.
    pub dead: u64,
    /// Letters that the box dropped to stay within its cap.
    pub dead_dropped: u64,
    /// The bytes of its bodies.
    pub bytes: u64,
    /// How long its oldest ready message has waited.
    pub oldest_ready_age_ms: Option<u64>,
    /// Whether it hands out no leases.
    pub paused: bool,
    /// Its named consumers.
    pub consumers: Vec<Consumer>,
    /// Messages enqueued.
    pub enqueued_total: u64,
    /// Leases handed out.
    pub leased_total: u64,
    /// Leases acked.
    pub acked_total: u64,
    /// Attempts that failed.
    pub nacked_total: u64,
    /// Leases released.
    pub released_total: u64,
    /// Dead letters replayed.
    pub replayed_total: u64,
    /// Deaths, by reason.
    pub died_total: BTreeMap<String, u64>,
}

/// A named consumer.
#[derive(Clone, Debug, Encode, Decode, Serialize)]
pub struct Consumer {
    /// Its name.
    pub name: String,
    /// The leases that it may hold.
    pub prefetch: u64,
    /// The leases that it holds.
    pub leased: u64,
}

impl Stats {
    pub(crate) fn of(store: &Store, queues: &[Queue]) -> Self {
        let stats = store.stats();
        let store = StoreStats {
            disk_bytes: stats.disk_bytes,
            max_disk_bytes: stats.max_disk_bytes,
            live_bytes: stats.live_bytes,
            bytes_written: stats.bytes_written,
            syncs: stats.syncs,
            sync_time: stats.sync_time,
            sync_latency: stats.sync_latency,
            checkpoints: stats.checkpoints,
            compactions: stats.compactions,
            full: stats.full,
            failed: stats.failed,
        };
        Self { store, queues: queues.iter().map(QueueStats::of).collect() }
    }
}

impl QueueStats {
    fn of(queue: &Queue) -> Self {
        let stats = queue.stats();
        let consumers = stats.consumers.into_iter().map(|consumer| Consumer {
            name: consumer.name,
            prefetch: consumer.prefetch as u64,
            leased: consumer.leased as u64,
        });
        let deaths = Reason::ALL.iter().map(|&why| (why.to_string(), stats.totals.died(why)));
        Self {
            queue: queue.name().to_owned(),
            ready: stats.ready,
            delayed: stats.delayed,
            held: stats.held,
            leased: stats.leased,
            dead: stats.dead,
            dead_dropped: stats.dead_dropped,
            bytes: stats.bytes,
            oldest_ready_age_ms: stats.oldest_ready_age.map(millis),
            paused: stats.paused,
            consumers: consumers.collect(),
            enqueued_total: stats.totals.enqueued,
            leased_total: stats.totals.leased,
            acked_total: stats.totals.acked,
            nacked_total: stats.totals.nacked,
            released_total: stats.totals.released,
            replayed_total: stats.totals.replayed,
            died_total: deaths.collect(),
        }
    }
}

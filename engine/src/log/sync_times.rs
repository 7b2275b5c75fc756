//! How long syncs take.

use std::time::Duration;

/// The upper bounds of the buckets in which sync times are counted.
pub(crate) const SYNC_BOUNDS: [Duration; 10] = [
    Duration::from_micros(100),
    Duration::from_micros(250),
    Duration::from_micros(500),
    Duration::from_millis(1),
    Duration::from_micros(2500),
    Duration::from_millis(5),
    Duration::from_millis(10),
    Duration::from_millis(50),
    Duration::from_millis(250),
    Duration::from_secs(1),
];

#[derive(Clone, Copy, Default)]
pub(crate) struct SyncTimes {
    pub count: u64,
    pub total: Duration,
    /// For each of [`SYNC_BOUNDS`], the syncs that took no longer.
    pub within: [u64; SYNC_BOUNDS.len()],
}

impl SyncTimes {
    pub(super) fn add(&mut self, took: Duration) {
        self.count += 1;
        self.total += took;
        for (within, bound) in self.within.iter_mut().zip(SYNC_BOUNDS) {
            *within += u64::from(took <= bound);
        }
    }
}

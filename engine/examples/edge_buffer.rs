//! An edge agent buffers readings through an outage, on a disk budget, and drops the oldest.
//!
//! `cargo run --release --example edge_buffer`

use std::error::Error;

use walq::{Durability, Options, Overflow, QueueConfig};

const MIB: u64 = 1 << 20;
const DISK_BUDGET: u64 = 32 * MIB;
const READINGS: u64 = 400_000;

fn main() -> Result<(), Box<dyn Error>> {
    let dir = tempfile::tempdir()?;
    let store = Options::new()
        .durability(Durability::ProcessCrash) // A power cut may cost the last 100 ms of readings.
        .max_disk_bytes(DISK_BUDGET)
        .open(dir.path())?;
    // The budget refuses and never drops. The queue's own bound, set well inside it, makes the
    // oldest readings give way first, and with no dead letters kept they free their room.
    let config =
        QueueConfig::new().max_bytes(4 * MIB).overflow(Overflow::DropOldest).max_dead_letters(0);
    let readings = store.declare("readings", config)?;

    let mut peak_disk_bytes = 0;
    for first in (0..READINGS).step_by(500) {
        readings.enqueue_batch((first..first + 500).map(|number| format!("{number:0128}")))?;
        peak_disk_bytes = peak_disk_bytes.max(store.stats().disk_bytes);
    }
    let stats = readings.stats();
    println!("outage: {READINGS} readings, {} kept, {} dropped", stats.ready, stats.dead_dropped);
    println!("disk: at most {} MiB of {} MiB", peak_disk_bytes.div_ceil(MIB), DISK_BUDGET / MIB);

    let mut uploaded = Vec::new();
    while let batch = readings.try_lease_batch(1000)?
        && !batch.is_empty()
    {
        for lease in &batch {
            uploaded.push(str::from_utf8(lease.body())?.parse::<u64>()?);
        }
        readings.ack_batch(batch)?;
    }
    println!("online: uploaded the newest {}, in order", uploaded.len());

    assert!(uploaded.into_iter().eq(stats.dead_dropped..READINGS));
    assert!(peak_disk_bytes <= DISK_BUDGET);
    Ok(store.close()?)
}

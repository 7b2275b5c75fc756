//! Bugs that the simulation, the fuzzers and reviews found.

use std::time::Duration;

use testresult::TestResult;
use walq::{ManualClock, Options, Reason, Store, sim::Fault, sim::SimDisk};

#[test]
fn a_clock_step_at_the_end_of_a_segment_still_moves_detached_leases() -> TestResult {
    for padding in (3400..4096).step_by(8) {
        let clock = ManualClock::new();
        let options = Options::new().disk(SimDisk::new(0)).clock(clock.clone());
        let options = options.segment_bytes(4096).background(false);
        let store = options.open("store")?;
        let jobs = store.queue("jobs")?;
        jobs.enqueue(vec![0; padding])?;
        let (token, _) = jobs.lease_detached(1, None)?.remove(0);

        clock.set_wall(clock.now() + Duration::from_secs(3600));
        store.close()?;

        assert!(options.open("store")?.ack(token).is_ok(), "after {padding} bytes");
    }
    Ok(())
}

#[test]
fn a_checkpoint_that_points_past_the_log_does_not_make_a_lease_sync_for_ever() -> TestResult {
    let options =
        |disk: &SimDisk| Options::new().disk(disk.clone()).segment_bytes(4096).background(false);
    let sound = SimDisk::new(0);
    let store = options(&sound).open("store")?;
    store.queue("jobs")?.enqueue_batch(["one", "two", "three"])?;
    store.checkpoint()?;
    let checkpoint = sound.read("store/checkpoint")?;
    let mut condemned = 0;
    for (at, mask) in (0..checkpoint.len()).flat_map(|at| [(at, 0x13), (at, 0x60)]) {
        let (disk, mut bytes) = (sound.fork(), checkpoint.clone());
        bytes[at] ^= mask;
        walq::fuzzing::reseal("checkpoint", &mut bytes);
        disk.write("store/checkpoint", &bytes)?;
        // Unlike an error, which the store may pass over, a panic stops its log and so any loop.
        disk.inject(None, 1000, Fault::Panic);

        for queue in options(&disk).open("store").iter().flat_map(Store::queues) {
            let _ = queue.try_lease_batch(3);
            condemned += queue.stats().totals.died(Reason::Corrupt);
        }

        assert_eq!(disk.take_strikes(), [], "endless I/O after a change at byte {at}");
    }
    assert!(condemned > 0, "no change hit the position of a body");
    Ok(())
}

#[test]
fn leasing_small_messages_that_lie_far_apart_reads_no_byte_twice() -> TestResult {
    let disk = SimDisk::new(0);
    let options = Options::new().disk(disk.clone()).background(false);
    let store = options.open("store")?;
    let (small, large) = (store.queue("small")?, store.queue("large")?);
    for _ in 0..256 {
        small.enqueue([0; 50])?;
        large.enqueue([0; 750])?;
    }
    store.close()?;
    let small = options.open("store")?.queue("small")?;
    let before = disk.count(walq::sim::Op::Read);
    assert_eq!(small.try_lease_batch(256)?.len(), 256);
    assert!(disk.count(walq::sim::Op::Read) - before <= 4);
    Ok(())
}

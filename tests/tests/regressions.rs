//! Bugs that the simulation and the fuzzers found.

use std::time::Duration;

use testresult::TestResult;
use walq::{ManualClock, Options, sim::SimDisk};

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

//! When the budget or the volume is used up, the store stays healthy.

mod common;

use common::*;
use walq::{Error, ManualClock, Options, Outcome, Select, sim::SimDisk};

const ROOM: u64 = 8 * MIB;

/// Runs a scenario on a full store: once by its budget, and once on a volume that is really full.
fn when_full(scenario: impl Fn(&mut Rig, u64) -> Test) -> Test {
    for by_budget in [true, false] {
        println!("full by budget: {by_budget}");
        let (disk, mut options) = (SimDisk::new(1), Options::new());
        if by_budget {
            options = options.max_disk_bytes(ROOM);
        } else {
            disk.set_capacity(ROOM);
        }
        let mut rig = Rig::on(disk, ManualClock::new(), options)?;
        rig.store.declare("jobs", no_backoff().max_attempts(u32::MAX))?;
        let count = fill(&rig)?;
        assert!(count * 1000 > ROOM / 3, "only {count} messages fit");
        scenario(&mut rig, count)?;
        assert!(rig.disk.used_bytes() <= ROOM && !rig.store.stats().failed);
    }
    Ok(())
}

/// Enqueues until the store is full, and gives the count.
fn fill(rig: &Rig) -> Test<u64> {
    let mut count = 0;
    loop {
        match rig.jobs.enqueue_batch((count..count + 10).map(|number| padded(number, 1000))) {
            Err(Error::Full) => return Ok(count),
            sent => count += sent?.len() as u64,
        }
        assert!(rig.disk.used_bytes() <= ROOM, "{} bytes are used", rig.disk.used_bytes());
    }
}

#[test]
fn a_full_store_drains_and_takes_messages_again_without_a_restart() -> Test {
    when_full(|rig, mut count| {
        for _ in 0..3 {
            // A round in the background may yet find a little room.
            eventually(|| {
                count += fill(rig).unwrap_or(0);
                rig.store.stats().full
            });
            assert_eq!(discard(&rig.jobs)?, count);
            let before = std::mem::replace(&mut count, fill(rig)?);
            assert!(count > before * 3 / 4, "{count} fit where {before} did");
        }
        Ok(())
    })
}

#[test]
fn a_full_store_opens_after_a_crash_and_drains_and_takes_messages_again() -> Test {
    when_full(|rig, count| {
        let _leases = rig.jobs.try_lease_batch(100)?;
        for _ in 0..3 {
            rig.power_cut()?;
            rig.reopen()?;
        }
        assert_eq!(drain(&rig.jobs)?, (0..count).map(|n| padded(n, 1000)).collect::<Vec<_>>());
        rig.jobs.enqueue(padded(0, 100_000))?;
        Ok(())
    })
}

#[test]
fn a_full_store_lets_every_message_be_nacked_again_and_again() -> Test {
    when_full(|rig, count| {
        for _ in 0..4 {
            let leases = rig.jobs.lease_detached(usize::MAX, None)?;
            assert_eq!(leases.len() as u64, count);
            for some in leases.chunks(20) {
                let nack = Outcome::Nack("a long story ".repeat(300));
                assert_eq!(rig.store.settle(some.iter().map(|lease| lease.0), nack)?, []);
            }
        }
        rig.kill()?;
        assert_eq!(discard(&rig.jobs)?, count);
        assert!(fill(rig)? > count / 2);
        Ok(())
    })
}

#[test]
fn when_dead_letters_fill_the_store_none_is_dropped_and_purging_half_makes_room() -> Test {
    // The older half frees whole files; every other letter frees none until it is compacted.
    for every_other in [false, true] {
        when_full(|rig, count| {
            reject_all(&rig.jobs)?;
            let stats = rig.jobs.stats();
            assert_eq!((stats.dead, stats.dead_dropped), (count, 0));
            let ids = letters(&rig.jobs)?.into_iter().map(|letter| letter.id);
            let half = ids.step_by(1 + usize::from(every_other)).take(count as usize / 2);
            assert_eq!(rig.jobs.purge_dead(Select::ids(half))?, count / 2);
            let refilled = fill(rig)?;
            assert!(refilled > count / 5, "{refilled} fit after {} went", count / 2);
            assert_eq!(letters(&rig.jobs)?.len() as u64, count / 2);
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn purging_or_deleting_a_queue_makes_room() -> Test {
    when_full(|rig, count| {
        assert_eq!(rig.jobs.purge(Select::all())?, count);
        assert!(fill(rig)? > count / 2);
        rig.store.delete_queue("jobs")?;
        rig.jobs = rig.store.queue("jobs")?;
        assert!(fill(rig)? > count / 2);
        Ok(())
    })
}

#[test]
fn a_store_drains_on_a_volume_that_something_else_has_filled() -> Test {
    let mut rig = Rig::new(no_backoff())?;
    rig.jobs.enqueue_batch((0..1000).map(|number| padded(number, 1000)))?;
    rig.disk.set_capacity(rig.disk.used_bytes());
    let count = 1000 + fill(&rig)?;
    rig.power_cut()?;
    assert_eq!(discard(&rig.jobs)?, count);
    rig.disk.set_capacity(None);
    rig.jobs.enqueue(padded(0, 60_000))?;
    Ok(())
}

#[test]
fn a_message_larger_than_the_budget_is_refused_and_smaller_ones_go_on() -> Test {
    let rig = Rig::with(Options::new().max_disk_bytes(ROOM), no_backoff())?;
    assert_err!(rig.jobs.enqueue(vec![0; 10 << 20]), Error::Full | Error::TooLarge { .. });
    rig.jobs.enqueue("small")?;
    Ok(())
}

#[test]
fn a_budget_too_small_to_work_is_refused_at_open() {
    let options = Options::new().disk(SimDisk::new(1)).max_disk_bytes(10 * KIB);
    assert_err!(options.open(DIR), Error::Invalid { .. });
}

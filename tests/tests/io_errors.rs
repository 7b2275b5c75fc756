//! Reads, writes and syncs that fail.

mod common;

use std::thread;

use common::*;
use futures_lite::future::block_on;
use walq::{
    Error, ManualClock, Options,
    sim::{Fault, Op, SimDisk},
};

#[test]
fn a_read_that_fails_during_recovery_is_that_error_and_nothing_is_written() -> Test {
    let rig = Rig::with(tiny().background(false), no_backoff())?;
    let sent: Vec<_> = (0..30).map(|number| padded(number, 300)).collect();
    for (number, body) in sent.iter().enumerate() {
        rig.jobs.enqueue(body.as_str())?;
        if number == 10 {
            rig.store.checkpoint()?;
        }
    }
    for reads in 0.. {
        println!("after {reads} reads");
        let disk = rig.disk.fork();
        let before = files(&disk)?;
        disk.inject(Op::Read, reads, Fault::Error);
        let opened = rig.options_on(&disk).open(DIR);
        if disk.take_strikes().is_empty() {
            assert!(reads > 2);
            break;
        }
        assert_err!(opened, Error::Io { .. });
        assert!(files(&disk)? == before, "a file was changed");
        assert_eq!(bodies(&rig.options_on(&disk).open(DIR)?.queue("jobs")?)?, sent);
    }
    Ok(())
}

#[test]
fn a_read_that_fails_during_a_lease_costs_neither_the_message_nor_an_attempt() -> Test {
    let mut rig = Rig::with(Options::new().background(false), no_backoff().max_attempts(1))?;
    rig.jobs.enqueue("job")?;
    rig.store.checkpoint()?;
    rig.reopen()?;
    rig.disk.inject(Op::Read, 0, Fault::Error);
    assert_err!(rig.jobs.try_lease(), Error::Io { .. });
    do_chores(&rig.store);
    assert_eq!(take(&rig.jobs).attempt(), 1);
    Ok(())
}

#[test]
fn nothing_is_confirmed_behind_a_write_that_stopped_halfway() -> Test {
    let mut rig = threadless()?;
    rig.jobs.enqueue_batch(["leased", "waiting"])?;
    let lease = take(&rig.jobs);
    rig.disk.inject(Op::Write, 0, Fault::HalfWrite);
    assert_err!(rig.jobs.enqueue(padded(0, 1000)), Error::Failed { .. });

    assert_err!(rig.jobs.enqueue("behind the fragment"), Error::Failed { .. });
    assert_err!(rig.jobs.try_lease(), Error::Failed { .. });
    assert_err!(lease.ack(), Error::Failed { .. });
    assert!(rig.store.stats().failed);
    rig.open()?;
    rig.jobs.enqueue("after reopening")?;
    rig.power_cut()?;
    assert_eq!(bodies(&rig.jobs)?, ["leased", "waiting", "after reopening"]);
    Ok(())
}

#[test]
fn a_failed_sync_is_never_retried_or_built_upon() -> Test {
    for seed in 0..20 {
        println!("seed {seed}");
        let options = Options::new().background(false);
        let mut rig = Rig::on(SimDisk::new(seed), ManualClock::new(), options)?;
        rig.jobs.enqueue("before")?;
        rig.disk.inject(Op::Sync, 0, Fault::Error);
        assert_err!(rig.jobs.enqueue(padded(0, 3000)), Error::Failed { .. });
        assert_err!(rig.store.sync(), Error::Failed { .. });

        // Its pages can still be read, so recovery may well keep it, and must then store it.
        rig.open()?;
        rig.jobs.enqueue("after")?;
        let promised = bodies(&rig.jobs)?;
        rig.power_cut()?;
        assert_eq!(bodies(&rig.jobs)?, promised);
        assert_eq!([&promised[0], &promised[promised.len() - 1]], ["before", "after"]);
    }
    Ok(())
}

#[test]
fn every_waiter_is_woken_with_an_error_when_a_sync_fails_or_its_thread_panics() -> Test {
    for fault in [Fault::Error, Fault::Panic] {
        for async_syncer in [false, true] {
            let rig = Rig::new(no_backoff())?;
            let idle = rig.store.queue("idle")?;
            let consumer = thread::spawn(move || idle.lease().map(drop));
            let enqueue = |in_future: bool| {
                let jobs = rig.jobs.clone();
                thread::spawn(move || match in_future {
                    true => block_on(jobs.enqueue_async("job")).map(drop),
                    false => jobs.enqueue("job").map(drop),
                })
            };
            rig.jobs.enqueue("first")?;
            rig.disk.hold_syncs();
            let syncer = enqueue(async_syncer);
            assert!(rig.disk.wait_for_held_sync(PATIENCE));
            let waiters = [enqueue(false), enqueue(true), enqueue(false), enqueue(true), consumer];
            eventually(|| rig.jobs.stats().ready == 6);
            // The background may be syncing a new file too, so no sync gets through.
            (0..10).for_each(|_| rig.disk.inject(Op::Sync, 0, fault));
            rig.disk.release_syncs();

            // The panic itself goes to whichever caller was doing the sync.
            let mut panics = 0;
            for waiter in waiters.into_iter().chain([syncer]) {
                eventually(|| waiter.is_finished());
                match waiter.join() {
                    Ok(result) => assert_err!(result, Error::Failed { .. }),
                    Err(_) => panics += 1,
                }
            }
            assert!(panics <= u32::from(fault == Fault::Panic));
            rig.disk.clear_faults();
        }
    }
    Ok(())
}

#[test]
fn an_error_at_any_step_of_a_checkpoint_loses_nothing() -> Test {
    let rig = Rig::with(tiny().checkpoint_bytes(MIB).background(false), no_backoff())?;
    rig.jobs.enqueue("kept")?;
    take(&rig.jobs).release_after(HOUR)?;
    for number in 0..20 {
        rig.jobs.enqueue(padded(number, 800))?;
        discard(&rig.jobs)?;
    }
    for operations in 0.. {
        let mut copy = rig.fork()?;
        copy.disk.inject(None, operations, Fault::HalfWrite);
        let checkpointed = copy.store.checkpoint();
        let strikes = copy.disk.take_strikes();
        println!("{strikes:?} gave {checkpointed:?}");
        if strikes.is_empty() {
            return Ok(checkpointed?);
        }
        if copy.store.stats().failed {
            copy.open()?;
        }
        copy.jobs.enqueue("after")?;
        copy.store.checkpoint()?;
        copy.power_cut()?;
        assert_eq!(bodies(&copy.jobs)?, ["kept", "after"]);
    }
    Ok(())
}

//! What has reached the disk when a call returns, and how many syncs that takes.

mod common;

use std::{pin::pin, thread};

use common::*;
use futures_lite::future::block_on;
use walq::{Durability, Message, Options, sim::Op};

#[test]
fn a_lifecycle_costs_two_syncs() -> Test {
    let rig = threadless()?;
    let lifecycle = || rig.jobs.enqueue("job").and_then(|_| rig.jobs.lease()?.ack());
    lifecycle()?;
    let syncs = || rig.disk.count(Op::Sync) + rig.disk.count(Op::SyncDir);
    let before = syncs();
    (0..50).try_for_each(|_| lifecycle())?;
    assert_eq!(syncs() - before, 100);
    Ok(())
}

#[test]
fn calls_that_wait_together_share_a_sync() -> Test {
    let rig = Rig::new(no_backoff())?;
    rig.jobs.enqueue("first")?;
    rig.disk.hold_syncs();
    let before = rig.store.stats().syncs;
    let producers = Vec::from_iter((0..32).map(|_| {
        let jobs = rig.jobs.clone();
        thread::spawn(move || jobs.enqueue("job"))
    }));
    eventually(|| rig.jobs.stats().ready == 33);
    assert!(!producers.iter().any(|producer| producer.is_finished()));
    rig.disk.release_syncs();
    producers.into_iter().try_for_each(|producer| joined(producer).map(drop))?;
    assert!(rig.store.stats().syncs - before <= 4);
    Ok(())
}

#[test]
fn a_lease_waits_for_no_sync_but_has_reached_the_os() -> Test {
    let mut rig = Rig::new(no_backoff())?;
    rig.jobs.enqueue("durable")?;
    rig.disk.hold_syncs();
    let (producer, consumer) = (rig.jobs.clone(), rig.jobs.clone());
    thread::spawn(move || producer.enqueue("stuck in its sync"));
    assert!(rig.disk.wait_for_held_sync(PATIENCE));
    let _lease = joined(thread::spawn(move || consumer.lease()))?;
    rig.disk.kill();
    rig.disk.release_syncs();
    rig.open()?;
    assert_eq!(take(&rig.jobs).attempt(), 2);
    Ok(())
}

/// Holds the sync of `change`, and asserts that `call` does not return until that is over.
fn assert_waits_for<T: Send>(
    rig: &Rig,
    change: walq::Transaction,
    call: impl FnOnce() -> walq::Result<T> + Send,
) -> Test<T> {
    rig.disk.hold_syncs();
    drop(change.submit()?);
    thread::scope(|scope| {
        let caller = scope.spawn(call);
        assert!(rig.disk.wait_for_held_sync(PATIENCE));
        thread::sleep(30 * MS);
        let early = caller.is_finished();
        rig.disk.release_syncs();
        assert!(!early, "it built on a change that was not durable");
        Ok(caller.join().map_err(|_| "it panicked")??)
    })
}

#[test]
fn nothing_builds_on_a_change_that_is_not_yet_durable() -> Test {
    let rig = Rig::new(no_backoff())?;
    let enqueueing = |message: Message| {
        let mut change = rig.store.transaction();
        change.enqueue(&rig.jobs, message);
        change
    };
    let first = Message::new("first").group("g");
    let delivered = assert_waits_for(&rig, enqueueing(first), || rig.jobs.lease())?;

    let second = Message::new("second").group("g").key("k");
    let again = assert_waits_for(&rig, enqueueing(second.clone()), || rig.jobs.enqueue(second))?;
    assert!(again.duplicate);

    let mut advancing = rig.store.transaction();
    advancing.ack(delivered);
    let next_in_group = assert_waits_for(&rig, advancing, || rig.jobs.lease())?;

    assert_waits_for(&rig, rig.store.transaction(), || next_in_group.detach())?;
    Ok(())
}

#[test]
fn an_async_enqueue_is_confirmed_only_by_its_sync() -> Test {
    let mut rig = Rig::new(no_backoff())?;
    rig.disk.hold_syncs();
    let jobs = rig.jobs.clone();
    let mut enqueue = pin!(jobs.enqueue_async("job"));
    assert!(poll_once(&mut enqueue).is_none());
    assert!(rig.disk.wait_for_held_sync(PATIENCE));
    assert!(poll_once(&mut enqueue).is_none());
    rig.disk.release_syncs();
    block_on(enqueue)?;
    rig.power_cut()?;
    assert_eq!(drain(&rig.jobs)?, ["job"]);
    Ok(())
}

#[test]
fn a_batch_is_whole_or_absent_wherever_the_power_is_cut() -> Test {
    let rig = Rig::with(tiny().background(false), no_backoff())?;
    let batch: Vec<_> = (0..30).map(|number| padded(number, 300)).collect();
    rig.at_every_power_cut(
        10,
        |rig| rig.jobs.enqueue_batch(batch.clone()).map(drop),
        |rig, confirmed| {
            let found = bodies(&rig.jobs)?;
            assert!(found == batch || (found.is_empty() && !confirmed), "{} found", found.len());
            Ok(())
        },
    )
}

fn process_crash() -> Options {
    Options::new().durability(Durability::ProcessCrash)
}

#[test]
fn in_process_crash_mode_a_call_waits_for_no_sync_and_survives_a_kill() -> Test {
    let mut rig = Rig::with(process_crash(), no_backoff())?;
    rig.jobs.enqueue("acked")?;
    rig.disk.hold_syncs();
    let jobs = rig.jobs.clone();
    joined(thread::spawn(move || jobs.enqueue("kept").and_then(|_| jobs.lease()?.ack())))?;
    rig.disk.kill();
    rig.disk.release_syncs();
    rig.open()?;
    assert_eq!(drain(&rig.jobs)?, ["kept"]);
    Ok(())
}

#[test]
fn in_process_crash_mode_a_sync_follows_by_itself() -> Test {
    let rig = Rig::with(process_crash(), no_backoff())?;
    rig.jobs.enqueue("job")?;
    let survives_a_power_cut = || -> Test<bool> {
        let copy = rig.disk.fork();
        copy.power_cut();
        Ok(rig.options_on(&copy).open(DIR)?.queue("jobs")?.stats().ready == 1)
    };
    eventually(|| (0..20).all(|_| survives_a_power_cut().is_ok_and(|survives| survives)));
    Ok(())
}

#[test]
fn in_process_crash_mode_steady_traffic_does_not_put_off_the_sync() -> Test {
    let rig = Rig::with(process_crash(), no_backoff())?;
    rig.jobs.enqueue("first")?;
    let syncs = rig.store.stats().syncs;
    eventually(|| rig.jobs.enqueue("").is_ok() && rig.store.stats().syncs > syncs + 10);
    Ok(())
}

#[test]
fn in_process_crash_mode_unsynced_bytes_are_bounded() -> Test {
    let rig = Rig::with(process_crash(), no_backoff())?;
    rig.disk.hold_syncs();
    let jobs = rig.jobs.clone();
    let flood =
        thread::spawn(move || (0..256).try_for_each(|_| jobs.enqueue(vec![0; 1 << 20]).map(drop)));
    let mut taken = u64::MAX;
    eventually(|| {
        thread::sleep(100 * MS);
        std::mem::replace(&mut taken, rig.jobs.stats().ready) == taken
    });
    rig.disk.kill();
    assert!(joined(flood).is_err(), "256 MiB were taken without a sync");
    Ok(())
}

#[test]
fn in_process_crash_mode_a_power_cut_goes_back_to_an_earlier_point_whole() -> Test {
    let options = tiny().durability(Durability::ProcessCrash).background(false);
    let rig = Rig::with(options, no_backoff())?;
    rig.store.sync()?;
    let sent: Vec<_> = (0..60).map(|number| padded(number, 200)).collect();
    let mut ids = Vec::new();
    for pair in sent.chunks(2) {
        ids.extend(rig.jobs.enqueue_batch(pair.to_vec())?.iter().map(|sent| sent.id));
        let disk = rig.disk.fork();
        disk.power_cut();
        let jobs = rig.options_on(&disk).open(DIR)?.find_queue("jobs")?;
        let found = bodies(&jobs)?;
        assert!(found.len() % 2 == 0 && sent.starts_with(&found), "{found:?}");
        assert!(Some(&jobs.enqueue("new")?.id) > ids.last(), "an id was used twice");
    }
    Ok(())
}

#[test]
fn each_sync_of_the_log_is_counted_and_timed() -> Test {
    let rig = threadless()?;
    let before = rig.store.stats();
    rig.disk.set_sync_delay(2 * MS);
    (0..3).try_for_each(|_| rig.jobs.enqueue("job").map(drop))?;
    let after = rig.store.stats();
    assert_eq!(after.syncs, before.syncs + 3);
    let took = after.sync_time - before.sync_time;
    assert!(took >= 6 * MS);
    for (&(bound, now), (_, earlier)) in after.sync_latency.iter().zip(before.sync_latency) {
        assert!(bound >= 2 * MS || now == earlier, "a sync was counted within {bound:?}");
        assert!(bound < took || now == earlier + 3, "a sync is missing within {bound:?}");
    }
    Ok(())
}

#[test]
fn an_async_call_that_arrives_during_a_blocking_callers_sync_gets_the_next() -> Test {
    let rig = Rig::new(no_backoff())?;
    rig.jobs.enqueue("first")?;
    rig.disk.hold_syncs();
    let jobs = rig.jobs.clone();
    let leader = thread::spawn(move || jobs.enqueue("blocking"));
    assert!(rig.disk.wait_for_held_sync(PATIENCE));
    let mut late = pin!(rig.jobs.enqueue_async("async"));
    assert!(poll_once(&mut late).is_none());
    let before = rig.store.stats().syncs;
    rig.disk.release_syncs();
    joined(leader)?;
    // Not by polling, which would ask for the sync again.
    eventually(|| rig.store.stats().syncs >= before + 2);
    block_on(late)?;
    Ok(())
}

#[test]
fn a_sync_that_falls_due_during_a_slow_one_still_happens() -> Test {
    let rig = Rig::with(Options::new().durability(Durability::ProcessCrash), no_backoff())?;
    rig.jobs.enqueue("first")?;
    rig.store.sync()?;
    rig.disk.hold_syncs();
    rig.jobs.enqueue("in the slow sync")?;
    assert!(rig.disk.wait_for_held_sync(PATIENCE));
    rig.jobs.enqueue("overdue")?;
    thread::sleep(100 * MS);
    rig.disk.release_syncs();
    eventually(|| rig.store.end_position().get() as u32 as usize == log_end(&rig));
    Ok(())
}

#[test]
fn an_async_call_that_needs_no_sync_still_waits_for_its_write() -> Test {
    let mut rig = unhurried(1, 4 * KIB)?;
    let jobs = rig.jobs.clone();
    let mut enqueue = pin!(jobs.enqueue_async("written"));
    assert!(poll_once(&mut enqueue).is_none());
    assert!(rig.store.step(walq::Chore::Write));
    poll_once(&mut enqueue).ok_or("it still waits")??;
    rig.kill()?;
    assert_eq!(bodies(&rig.jobs)?, ["synced", "written"]);
    Ok(())
}

//! Corners in which room, or a write, runs out at the worst moment.

mod common;

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use common::*;
use walq::sim::{Fault, Op, SimDisk};
use walq::{Durability, Error, ExchangeKind, ManualClock, Message, Options, Queue, Select};

fn on_budget(bytes: u64) -> Test<Rig> {
    Rig::with(Options::new().max_disk_bytes(bytes).background(false), no_backoff())
}

/// Repeats a call until the store is full, and says how often it worked.
fn until_full<T>(mut call: impl FnMut(u64) -> walq::Result<T>) -> Test<u64> {
    for count in 0.. {
        match call(count) {
            Err(Error::Full) => return Ok(count),
            result => drop(result?),
        }
    }
    unreachable!()
}

fn drains_and_refills(queue: &Queue, count: u64) -> Test {
    assert_eq!(discard(queue)?, count);
    queue.enqueue(padded(0, 1000))?;
    Ok(())
}

#[test]
fn nothing_is_confirmed_behind_a_write_that_failed_within_a_sync() -> Test {
    for round in 0..100 {
        let options = Options::new().durability(Durability::ProcessCrash).background(false);
        let mut rig = Rig::with(options, no_backoff())?;
        rig.jobs.enqueue("first")?;
        let mut unwritten = rig.store.transaction();
        unwritten.enqueue(&rig.jobs, "unwritten");
        drop(unwritten.submit()?);
        rig.disk.before_each(|_| thread::sleep(MS / 4));
        rig.disk.inject(Op::Write, 0, Fault::HalfWrite);
        let confirmed = thread::scope(|scope| {
            scope.spawn(|| rig.store.sync());
            let callers = [0; 4].map(|_| scope.spawn(|| rig.jobs.enqueue("behind").is_ok()));
            callers.map(|caller| caller.join().ok())
        });
        assert_eq!(confirmed, [Some(false); 4], "round {round}");
        rig.disk.before_each(|_| {});
        rig.kill()?;
        assert_eq!(bodies(&rig.jobs)?[0], "first");
    }
    Ok(())
}

#[test]
fn compaction_leaves_room_for_its_checkpoint_whatever_share_survives() -> Test {
    for surviving in 1..10 {
        let rig = on_budget(2 * MIB)?;
        let other = rig.store.queue("other")?;
        let to = |number: u64| if number % 10 < surviving { &rig.jobs } else { &other };
        until_full(|number| to(number).enqueue(padded(number, 200)))?;
        rig.store.delete_queue("other")?;
        do_chores(&rig.store);
        drains_and_refills(&rig.jobs, rig.jobs.stats().ready)?;
    }
    Ok(())
}

#[test]
fn the_reserve_covers_exchanges_and_grouped_messages_that_all_fail() -> Test {
    let rig = on_budget(2 * MIB)?;
    for name in ["a", "b", "c"] {
        rig.store.declare_exchange_with(name, ExchangeKind::Fanout, vec![1; 64 << 10])?;
    }
    let count = until_full(|number| rig.jobs.enqueue(Message::new("").group(number.to_string())))?;
    reject_all(&rig.jobs)?;
    assert_eq!(rig.jobs.replay_dead(Select::all())?, count);
    drains_and_refills(&rig.jobs, count)
}

#[test]
fn a_message_that_cannot_fit_is_refused_while_other_traffic_runs() -> Test {
    let rig = Rig::with(Options::new().max_disk_bytes(2 * MIB), no_backoff())?;
    let done = AtomicBool::new(false);
    let refused = thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(SeqCst) {
                drop((rig.jobs.enqueue(padded(0, 2000)), discard(&rig.jobs)));
            }
        });
        let refused = rig.jobs.enqueue(vec![0; 2000 << 10]);
        done.store(true, SeqCst);
        refused
    });
    assert!(matches!(refused, Err(Error::Full)), "{refused:?}");
    Ok(())
}

#[test]
fn deleting_the_spares_and_the_reserve_of_an_open_store_is_harmless() -> Test {
    let mut rig = Rig::on(SimDisk::new(1), ManualClock::new(), tiny().background(false))?;
    rig.compact()?;
    let mut files = rig.disk.list(DIR)?;
    files.retain(|(name, _)| name.ends_with(".spare") || name == "reserve");
    assert!(files.len() > 1, "{files:?}");
    files.iter().try_for_each(|(name, _)| rig.disk.remove(format!("{DIR}/{name}")))?;
    (0..40).try_for_each(|number| rig.jobs.enqueue(padded(number, 500)).map(drop))?;
    rig.kill()?;
    drains_and_refills(&rig.jobs, 40)
}

#[test]
fn a_checkpoint_that_failed_is_tried_again() -> Test {
    let rig = Rig::with(tiny().background(false), no_backoff())?;
    rig.jobs.enqueue(padded(0, 20_000))?;
    rig.disk.inject(Op::SyncDir, 0, Fault::Error);
    while rig.store.step(walq::Chore::Reclaim) {}
    assert_eq!(rig.store.stats().checkpoints, 0);
    do_chores(&rig.store);
    assert_eq!(rig.store.stats().checkpoints, 1);
    Ok(())
}

#[test]
fn a_lease_that_names_more_messages_than_one_record_may_comes_in_parts() -> Test {
    let mut rig = Rig::new(no_backoff())?;
    rig.jobs.enqueue_batch(std::iter::repeat_n("", 400_000))?;
    assert_eq!(rig.jobs.try_lease_batch(usize::MAX).map(|leases| rig.jobs.ack_batch(leases))??, []);
    assert_eq!(rig.jobs.purge(Select::all())?, 400_000 - 65_536);
    rig.kill()?;
    assert_eq!(rig.jobs.stats().ready, 0);
    Ok(())
}

#[test]
fn a_panic_in_background_work_fails_the_store_and_leaves_no_caller_waiting() -> Test {
    for chore in [walq::Chore::Provision, walq::Chore::Reclaim] {
        let rig = Rig::with(tiny().background(false), no_backoff())?;
        rig.jobs.enqueue(padded(0, 20_000))?;
        let mut needs_room = Box::pin(rig.jobs.enqueue_async(padded(1, 20_000)));
        assert!(poll_once(&mut needs_room).is_none());
        rig.disk.inject(Op::Sync, 0, Fault::Panic);
        while rig.store.step(chore) {}
        do_chores(&rig.store);
        let answer = poll_once(&mut needs_room);
        assert!(matches!(answer, Some(Err(Error::Failed { .. }))), "{chore:?}: {answer:?}");
    }
    Ok(())
}

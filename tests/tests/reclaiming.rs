//! Disk use follows the live bytes, and reclaiming never disturbs a message.

mod common;

use std::{
    sync::{Mutex, mpsc},
    thread,
};

use common::*;
use walq::{Chore, Message, Options, Outcome, Store, sim::Op};

/// The default sizes, scaled down 256 times, and with them the allowance of 256 MiB.
fn scaled_down() -> Options {
    Options::new().segment_bytes(64 * KIB).checkpoint_bytes(128 * KIB).background(false)
}
const ALLOWANCE: u64 = MIB;

/// Repeats `traffic`, and asserts that the disk stays within twice the live bytes and the allowance.
fn assert_bounded(rig: &Rig, rounds: u32, traffic: impl Fn() -> Test) -> Test {
    let fresh = Rig::with(scaled_down(), no_backoff())?.disk.used_bytes();
    let written = rig.store.stats().bytes_written;
    for _ in 0..rounds {
        traffic()?;
        let live: u64 = rig.store.queues().iter().map(|queue| queue.stats().bytes).sum();
        let used = rig.disk.used_bytes();
        assert!(used <= fresh + 2 * live + ALLOWANCE, "{used} bytes on disk for {live} live");
        do_chores(&rig.store);
    }
    assert!(
        rig.store.stats().bytes_written - written > 4 * ALLOWANCE,
        "too little traffic to tell"
    );
    Ok(())
}

fn pass(queue: &walq::Queue, count: u64, bytes: usize) -> Test {
    queue.enqueue_batch((0..count).map(|_| vec![7; bytes]))?;
    assert_eq!(discard(queue)?, count);
    Ok(())
}

#[test]
fn one_dead_letter_and_one_message_due_next_year_pin_nothing_while_a_million_pass() -> Test {
    let mut rig = Rig::with(scaled_down(), no_backoff())?;
    rig.jobs.enqueue_batch([Message::new("dead"), Message::new("next year").delay(YEAR)])?;
    reject_all(&rig.jobs)?;
    assert_bounded(&rig, 1000, || pass(&rig.jobs, 1000, 8))?;
    rig.power_cut()?;
    assert_eq!([dead_bodies(&rig.jobs)?, bodies(&rig.jobs)?], [["dead"], ["next year"]]);
    Ok(())
}

#[test]
fn the_same_thousand_nacked_for_ever_take_bounded_room() -> Test {
    let rig = Rig::with(scaled_down(), no_backoff().max_attempts(u32::MAX))?;
    rig.jobs.enqueue_batch((0..1000).map(|number| padded(number, 100)))?;
    assert_bounded(&rig, 100, || {
        let leases = rig.jobs.try_lease_batch(1000)?;
        let mut step = rig.store.transaction();
        for (number, lease) in (0..).zip(leases) {
            step.settle(lease, Outcome::Nack(padded(number, 50)));
        }
        Ok(step.commit().map(drop)?)
    })?;
    assert_eq!(take(&rig.jobs).attempt(), 101);
    Ok(())
}

#[test]
fn a_stalled_backlog_beside_a_busy_queue_takes_bounded_room_and_is_not_copied_again() -> Test {
    let rig = Rig::with(scaled_down(), no_backoff())?;
    let stalled = rig.store.queue("stalled")?;
    assert_bounded(&rig, 200, || {
        stalled.enqueue_batch((0..10).map(|number| padded(number, 256)))?;
        pass(&rig.jobs, 100, 256)
    })?;
    assert_bounded(&rig, 200, || pass(&rig.jobs, 100, 256))?;
    let (copied, backlog) = (rig.store.stats().bytes_copied, stalled.stats().bytes);
    assert!(copied < 2 * backlog, "{copied} bytes copied for a backlog of {backlog}");
    assert_eq!(discard(&stalled)?, 2000);
    Ok(())
}

#[test]
fn a_drained_backlog_gives_its_room_back_by_itself() -> Test {
    let rig = Rig::with(scaled_down().background(true), no_backoff())?;
    let fresh = rig.disk.used_bytes();
    for _ in 0..200 {
        rig.jobs.enqueue_batch((0..10).map(|_| vec![7; 4000]))?;
    }
    discard(&rig.jobs)?;
    eventually(|| rig.disk.used_bytes() <= fresh + ALLOWANCE);
    Ok(())
}

#[test]
fn a_new_store_is_under_2_mib_and_reopening_does_not_grow_it() -> Test {
    let dir = tempfile::tempdir()?;
    let size_after_opening = || -> Test<u64> {
        Store::open(dir.path())?.queue("jobs")?;
        std::fs::read_dir(dir.path())?.map(|entry| Ok(entry?.metadata()?.len())).sum()
    };
    let new = size_after_opening()?;
    assert!(new < 2 * MIB, "{new} bytes");
    for _ in 0..30 {
        assert!(size_after_opening()? <= new);
    }
    Ok(())
}

#[test]
fn an_idle_store_leaves_the_disk_alone() -> Test {
    let rig = Rig::new(no_backoff())?;
    rig.jobs.enqueue(Message::new("next year").delay(YEAR))?;
    eventually(|| {
        let before = rig.disk.operations();
        thread::sleep(300 * MS);
        rig.disk.operations() == before
    });
    Ok(())
}

#[test]
fn a_body_being_read_while_its_segment_is_compacted_and_recycled_is_the_right_body() -> Test {
    let mut rig = Rig::with(tiny(), no_backoff())?;
    rig.jobs.enqueue("the right body")?;
    rig.store.checkpoint()?;
    rig.reopen()?;

    let ((reading, is_reading), (go_on, gate)) = (mpsc::channel(), mpsc::channel::<()>());
    let gate = Mutex::new(gate);
    rig.disk.before_each(move |op| {
        if op == Op::Read && thread::current().name() == Some("reader") {
            let _ = reading.send(());
            let _ = gate.lock().map(|gate| gate.recv());
        }
    });
    let jobs = rig.jobs.clone();
    let reader = thread::Builder::new().name("reader".into()).spawn(move || jobs.lease())?;
    is_reading.recv_timeout(PATIENCE)?;
    let other = rig.store.queue("other")?;
    for _ in 0..10 {
        (0..10).try_for_each(|_| pass(&other, 1, 1500))?;
        rig.store.checkpoint()?;
    }
    let stats = rig.store.stats();
    assert!(stats.bytes_copied > 0 && stats.segments_recycled > 0);
    drop(go_on);
    assert_eq!(joined(reader)?.body(), b"the right body");
    Ok(())
}

#[test]
fn a_message_acked_at_any_phase_of_its_compaction_stays_gone() -> Test {
    for phases in 0.. {
        let mut rig = Rig::with(tiny().background(false), no_backoff())?;
        rig.jobs.enqueue_batch(["acked", "first", "second"])?;
        let acked = take(&rig.jobs);
        take(&rig.jobs).nack("once")?;
        let other = rig.store.queue("other")?;
        (0..5).try_for_each(|_| pass(&other, 1, 1500))?;
        rig.store.checkpoint()?;
        (0..20).try_for_each(|_| pass(&other, 1, 1500))?;
        assert_eq!(rig.store.stats().bytes_copied, 0);

        let done = (0..phases).take_while(|_| rig.store.step(Chore::Reclaim)).count();
        acked.ack()?;
        let crashed_at_once = rig.fork()?;
        do_chores(&rig.store);
        assert!(rig.store.stats().bytes_copied > 0);
        rig.power_cut()?;
        for rig in [&rig, &crashed_at_once] {
            let leases = rig.jobs.try_lease_batch(10)?;
            let found: Vec<_> = leases.iter().map(|l| (text(l.body()), l.attempt())).collect();
            assert_eq!(found, [("first".to_owned(), 2), ("second".to_owned(), 1)]);
        }
        if done < phases {
            assert!(done > 1, "compaction had no phases");
            break;
        }
    }
    Ok(())
}

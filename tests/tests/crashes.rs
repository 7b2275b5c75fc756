//! Kills and power cuts lose nothing that was confirmed and bring back nothing that was acked.

mod common;

use std::{thread, time::Duration};

use common::*;
use walq::{Durability, ManualClock, Message, Select, Store, sim::SimDisk};

/// Creates a store, turns its files over and closes it, until the power is cut.
fn short_run(options: &walq::Options, ledger: &mut Ledger) -> walq::Result<()> {
    let store = options.clone().open(DIR)?;
    let jobs = store.declare("jobs", no_backoff())?;
    for number in 0..24 {
        // A few small messages stay, so that compaction has something to copy.
        let (bytes, delay) = if number % 9 == 0 { (10, YEAR) } else { (900, Duration::ZERO) };
        let body = padded(number, bytes);
        ledger.enqueued(jobs.enqueue(Message::new(body.as_str()).delay(delay))?.id, &body);
        if let Some(lease) = jobs.try_lease()? {
            let id = lease.id();
            match number % 8 {
                3 => lease.nack("again")?,
                5 => lease.reject("no")?,
                _ => {
                    ledger.acking(id);
                    lease.ack()?;
                    ledger.acked(id);
                }
            }
        }
        do_chores(&store);
        if number % 10 == 9 {
            jobs.replay_dead(Select::all().limit(1))?;
            store.checkpoint()?;
        }
    }
    assert!(store.stats().compactions > 0, "the run is too short to compact");
    store.close()
}

#[test]
fn a_power_cut_at_every_disk_operation_of_a_run_breaks_no_promise() -> Test {
    for operations in 0.. {
        let seed = operations;
        println!("power cut after {operations} operations, seed {seed}");
        let (disk, mut ledger) = (SimDisk::new(seed), Ledger::default());
        let options = tiny().background(false).disk(disk.clone()).clock(ManualClock::new());
        disk.power_cut_after(operations);
        let run = short_run(&options, &mut ledger);
        if disk.crashes() == 0 {
            return Ok(run?);
        }
        // Twice, since recovery writes too.
        for _ in 0..2 {
            let store = options.clone().open(DIR)?;
            ledger.check(&store.queue("jobs")?)?;
            disk.power_cut();
        }
    }
    Ok(())
}

#[test]
fn a_power_cut_at_every_step_of_creating_a_store_leaves_one_that_opens() -> Test {
    for operations in 0.. {
        for seed in 0..10 {
            println!("power cut after {operations} operations, seed {seed}");
            let disk = SimDisk::new(seed);
            let options = tiny().background(false).disk(disk.clone());
            disk.power_cut_after(operations);
            drop(options.clone().open(DIR));
            if disk.crashes() == 0 {
                return Ok(());
            }
            options.clone().open(DIR)?.queue("jobs")?.enqueue("job")?;
            disk.power_cut();
            assert_eq!(bodies(&options.open(DIR)?.queue("jobs")?)?, ["job"]);
        }
    }
    Ok(())
}

#[test]
fn a_power_cut_at_every_step_of_recovery_loses_nothing() -> Test {
    let rig = Rig::with(tiny().background(false), no_backoff())?;
    rig.jobs.enqueue_batch(["leased", "waiting"])?;
    let _lease = take(&rig.jobs);
    rig.disk.inject(walq::sim::Op::Write, 0, walq::sim::Fault::Kill);
    assert!(rig.jobs.enqueue(padded(0, 1500)).is_err());
    for operations in 0.. {
        let disk = rig.disk.fork();
        let crashes = disk.crashes();
        disk.power_cut_after(operations);
        drop(rig.options_on(&disk).open(DIR));
        if disk.crashes() == crashes {
            break;
        }
        let jobs = rig.options_on(&disk).open(DIR)?.find_queue("jobs")?;
        assert_eq!(bodies(&jobs)?[..2], ["leased", "waiting"]);
    }
    Ok(())
}

#[test]
fn a_crash_between_any_two_steps_of_checkpointing_and_compacting_keeps_each_message_once() -> Test {
    let rig = Rig::with(tiny().checkpoint_bytes(MIB).background(false), no_backoff())?;
    let mut kept = Vec::new();
    for number in 0..40 {
        rig.jobs.enqueue(padded(number, 600))?;
        discard(&rig.jobs)?;
        if number % 8 == 0 {
            rig.jobs.enqueue(padded(number, 10))?;
            take(&rig.jobs).nack("once")?;
            take(&rig.jobs).release_after(HOUR)?;
            kept.push((padded(number, 10), 1, Some("once".to_owned())));
        }
    }
    let compact = |rig: &Rig| {
        rig.store.checkpoint()?;
        rig.store.checkpoint()?;
        assert!(rig.store.stats().bytes_copied > 0, "nothing was compacted");
        Ok(())
    };
    rig.at_every_power_cut(4, compact, |rig, _| {
        let found = rig.jobs.list(Select::all()).collect::<Result<Vec<_>, _>>()?;
        let found = found.into_iter().map(|found| (text(&found.body), found.attempts, found.error));
        assert_eq!(found.collect::<Vec<_>>(), kept);
        Ok(())
    })
}

#[test]
fn messages_confirmed_in_a_new_file_survive_a_power_cut() -> Test {
    let rig = Rig::with(tiny().background(false), no_backoff())?;
    let first_file = locate(&rig.disk, "jobs")?.0;
    for number in 0..12 {
        rig.jobs.enqueue(padded(number, 1500))?;
        for _ in 0..8 {
            let disk = rig.disk.fork();
            disk.power_cut();
            assert_eq!(rig.options_on(&disk).open(DIR)?.queue("jobs")?.stats().ready, number + 1);
        }
    }
    assert_ne!(locate(&rig.disk, "<11>")?.0, first_file);
    Ok(())
}

#[test]
fn after_everything_is_acked_and_reclaimed_the_next_id_is_still_higher() -> Test {
    let mut rig = Rig::with(tiny(), no_backoff())?;
    let last = rig.jobs.enqueue_batch((0..100).map(|_| "job"))?[99].id;
    discard(&rig.jobs)?;
    rig.compact()?;
    rig.kill()?;
    assert!(rig.jobs.enqueue("job")?.id > last);
    Ok(())
}

fn work_until_killed(store: &Store) -> Test {
    let jobs = store.declare("jobs", no_backoff().max_attempts(u32::MAX))?;
    for number in 0.. {
        let body = padded(number, 400);
        say(format!("enqueued {} {body}", jobs.enqueue(body.as_str())?.id));
        if number % 8 != 0 {
            let lease = jobs.lease()?;
            let id = lease.id();
            say(format!("acking {id}"));
            lease.ack()?;
            say(format!("acked {id}"));
        }
    }
    Ok(())
}

fn survives_sigkill(durability: Durability) -> Test {
    let options = tiny().durability(durability);
    if let Some(dir) = child_store() {
        return work_until_killed(&options.open(dir)?);
    }
    let (dir, mut ledger) = (tempfile::tempdir()?, Ledger::default());
    let mut random = fastrand::Rng::with_seed(2);
    for round in 0..12 {
        let (mut child, mut said) = spawn_child(dir.path())?;
        // Some kills fall while it is still opening the store.
        let wanted = if round % 4 == 3 { 0 } else { random.usize(1..300) };
        let mut lines: Vec<_> = said.by_ref().take(wanted).collect();
        assert_eq!(lines.len(), wanted, "the child ended by itself");
        thread::sleep(Duration::from_micros(random.u64(..5000)));
        child.kill()?;
        child.wait()?;
        lines.extend(said);
        for line in lines {
            match line.split(' ').collect::<Vec<_>>()[..] {
                ["enqueued", id, body] => ledger.enqueued(id.parse()?, body),
                ["acking", id] => ledger.acking(id.parse()?),
                ["acked", id] => ledger.acked(id.parse()?),
                _ => panic!("the child said {line}"),
            }
        }
        ledger.check(&options.clone().open(dir.path())?.queue("jobs")?)?;
    }
    Ok(())
}

#[test]
fn sigkill_at_random_moments_breaks_no_promise() -> Test {
    survives_sigkill(Durability::PowerLoss)
}

#[test]
fn sigkill_at_random_moments_breaks_no_promise_in_process_crash_mode() -> Test {
    survives_sigkill(Durability::ProcessCrash)
}

#[test]
fn a_message_that_aborts_its_process_is_delivered_three_times_and_then_dead() -> Test {
    if let Some(dir) = child_store() {
        let jobs = Store::open(dir)?.queue("jobs")?;
        return Ok(walq::Worker::new(&jobs).until_empty().run(|job| {
            say(job.attempt());
            std::process::abort()
        })?);
    }
    let dir = tempfile::tempdir()?;
    Store::open(dir.path())?.declare("jobs", no_backoff().max_attempts(3))?.enqueue("poison")?;
    let mut deliveries = Vec::new();
    for round in 1..=4 {
        let (mut child, said) = spawn_child(dir.path())?;
        deliveries.extend(said);
        assert_eq!(child.wait()?.success(), round == 4);
    }
    assert_eq!(deliveries, ["1", "2", "3"]);
    let letter = only_letter(&Store::open(dir.path())?.queue("jobs")?);
    assert_eq!((letter.reason, letter.attempts), (walq::Reason::MaxAttempts, 3));
    Ok(())
}

#[test]
fn a_batch_that_takes_many_writes_is_all_or_nothing() -> Test {
    let rig = threadless()?;
    rig.jobs.enqueue("before")?;
    let batch: Vec<_> = (0..9).map(|number| padded(number, 40_000)).collect();
    let enqueue = |rig: &Rig| rig.jobs.enqueue_batch(&batch).map(drop);
    rig.at_every_power_cut(4, enqueue, |rig, confirmed| {
        let found = drain(&rig.jobs)?;
        assert_eq!(found[0], "before");
        assert!(found[1..] == batch || (found.len() == 1 && !confirmed), "{} came", found.len());
        Ok(())
    })
}

//! The last, unconfirmed write before a crash, and old bytes that could pass for new ones.

mod common;

use std::path::PathBuf;

use common::*;
use walq::sim::{Fault, Op, SimDisk};

fn rig_with_one_confirmed() -> Test<Rig> {
    let rig = threadless()?;
    rig.jobs.enqueue("confirmed")?;
    Ok(rig)
}

/// Writes each body as a commit of its own, and is killed before any sync. Gives the file, and its
/// bytes as they were before.
fn write_unsynced(rig: &Rig, bodies: &[String]) -> Test<(PathBuf, Vec<u8>)> {
    let (path, other) = (locate(&rig.disk, "confirmed")?.0, rig.store.queue("other")?);
    other.enqueue_batch(bodies.iter().map(|_| ""))?;
    let mut leases = Vec::new();
    let before = rig.disk.read(&path)?;
    for body in bodies {
        let mut step = rig.store.transaction();
        step.enqueue(&rig.jobs, body.as_str());
        drop(step.submit()?);
        // A lease writes the log out, and does not sync it.
        leases.push(take(&other));
    }
    rig.disk.kill();
    assert_eq!(locate(&rig.disk, bodies.last().ok_or("no bodies")?)?.0, path);
    Ok((path, before))
}

#[test]
fn any_subset_of_the_sectors_of_the_last_write_may_be_kept() -> Test {
    let rig = rig_with_one_confirmed()?;
    let unconfirmed = [padded(1, 1200), padded(2, 1200)];
    let (path, before) = write_unsynced(&rig, &unconfirmed)?;
    let after = rig.disk.read(&path)?;
    let sectors = (0..after.len()).step_by(512).map(|start| start..(start + 512).min(after.len()));
    let changed: Vec<_> = sectors.filter(|at| before[at.clone()] != after[at.clone()]).collect();
    assert!(changed.len() >= 5);

    for lost in 0..1_u32 << changed.len() {
        println!("lost sectors: {lost:b}");
        let disk = rig.disk.fork();
        edit(&disk, &path, |bytes| {
            for (_, at) in changed.iter().enumerate().filter(|(bit, _)| lost >> bit & 1 == 1) {
                bytes[at.clone()].copy_from_slice(&before[at.clone()]);
            }
        })?;
        let found = bodies(&rig.options_on(&disk).open(DIR)?.queue("jobs")?)?;
        assert!(found[0] == "confirmed" && unconfirmed.starts_with(&found[1..]));
    }
    Ok(())
}

#[test]
fn opening_reports_the_tail_that_it_cuts_once() -> Test {
    let mut rig = rig_with_one_confirmed()?;
    write_unsynced(&rig, &[padded(1, 300)])?;
    let (path, offset) = flip_bit_in(&rig.disk, "<1>")?;
    let verified = rig.options.clone().verify(DIR)?;
    assert!(verified.damage.is_empty() && verified.torn_tail.is_some());

    rig.open()?;
    let tail = rig.store.recovery().torn_tail.clone().ok_or("nothing was reported")?;
    assert_eq!(tail.path, path);
    assert!((offset as u64 - 100..=offset as u64).contains(&tail.offset));
    assert_eq!(bodies(&rig.jobs)?, ["confirmed"]);
    rig.kill()?;
    assert!(rig.store.recovery().torn_tail.is_none());
    Ok(())
}

#[test]
fn nothing_that_was_cut_comes_back_after_more_work_and_a_second_crash() -> Test {
    // Recovery may write frames of its own, so try every length that could end the new record
    // just where the intact old one begins.
    for length in 200..=310 {
        let mut rig = rig_with_one_confirmed()?;
        write_unsynced(&rig, &[padded(1, 300), padded(2, 300)])?;
        flip_bit_in(&rig.disk, "<1>")?;
        rig.open()?;
        rig.jobs.enqueue(padded(3, length))?;
        rig.power_cut()?;
        assert_eq!(bodies(&rig.jobs)?, ["confirmed".to_owned(), padded(3, length)]);
    }
    Ok(())
}

#[test]
fn the_old_records_of_a_recycled_segment_are_not_recovered() -> Test {
    let mut rig = Rig::with(tiny().background(false), no_backoff())?;
    // Records of one length, so that old ones begin where new ones end.
    for number in 100..400 {
        rig.jobs.enqueue(padded(number, 300))?;
        if number % 5 == 0 {
            assert_eq!(bodies(&rig.fork()?.jobs)?, [padded(number, 300)]);
        }
        take(&rig.jobs).ack()?;
        do_chores(&rig.store);
    }
    assert!(rig.store.stats().segments_recycled > 5);
    rig.power_cut()?;
    assert_eq!(census(&rig.jobs), "empty");
    Ok(())
}

#[test]
fn a_body_that_is_a_copy_of_a_segment_is_not_recovered_as_records() -> Test {
    let rig = rig_with_one_confirmed()?;
    rig.jobs.enqueue("acked")?;
    take(&rig.jobs).release_after(HOUR)?;
    take(&rig.jobs).ack()?;
    let path = locate(&rig.disk, "confirmed")?.0;
    let copy = [b"<copy>", &rig.disk.read(&path)?[..4096]].concat();
    rig.disk.inject(Op::Sync, 0, Fault::Kill);
    assert!(rig.jobs.enqueue(copy.clone()).is_err());

    let recovered = |disk: &SimDisk| bodies(&rig.options_on(disk).open(DIR)?.queue("jobs")?);
    assert_eq!(recovered(&rig.disk.fork())?, ["confirmed".to_owned(), text(&copy)]);
    // Once its own frame is torn, recovery searches through the copy for later frames.
    flip_bit_in(&rig.disk, "<copy>")?;
    assert_eq!(recovered(&rig.disk)?, ["confirmed"]);
    Ok(())
}

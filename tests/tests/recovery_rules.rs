//! The rules of recovery in `wal-format.md`, each with nothing else to fall back on.

mod common;

use common::*;
use walq::{
    Error,
    sim::{Fault, Op},
};

#[test]
fn without_the_mark_any_later_header_vouches_wherever_it_lies() -> Test {
    // The search reads 4 KiB at first, so some of these put the header across two reads.
    for length in 3760..3960 {
        let rig = unhurried(1, 8 * KIB)?;
        let wiped = frame_of(&rig, "wiped")?;
        frame_of(&rig, padded(0, length))?;
        rig.store.sync()?;
        frame_of(&rig, "the only witness")?;
        let disk = edited(&rig, FIRST_LOG, |bytes| bytes[wiped.clone()].fill(0))?;
        disk.remove(path_of("mark"))?;
        assert_corrupt(&disk, FIRST_LOG, wiped.start);
    }
    Ok(())
}

#[test]
fn without_the_mark_a_later_segment_vouches() -> Test {
    let rig = unhurried(1, 4 * KIB)?;
    let wiped = frame_of(&rig, padded(1, 3000))?;
    rig.store.sync()?;
    rig.jobs.enqueue(padded(2, 3000))?;
    let disk = edited(&rig, FIRST_LOG, |bytes| bytes[wiped.start..].fill(0))?;
    disk.remove(path_of("mark"))?;
    assert_corrupt(&disk, FIRST_LOG, wiped.start);
    Ok(())
}

#[test]
fn a_tail_is_torn_if_a_tag_lies_at_the_end_or_a_header_of_the_last_epoch_behind_it() -> Test {
    let rig = unhurried(1, 4 * KIB)?;
    let (first, second) = (frame_of(&rig, "first")?, frame_of(&rig, "second")?);
    let (tag_left, header_left) = (first.start + 4..second.end, first.clone());
    for (lost, torn) in [(tag_left, true), (header_left, true), (first.start..second.end, false)] {
        let disk = edited(&rig, FIRST_LOG, |bytes| bytes[lost].fill(0))?;
        for torn in [torn, false] {
            let store = open_on(&disk)?;
            let cut = store.recovery().torn_tail.as_ref().map(|tail| tail.offset as usize);
            assert_eq!(cut, torn.then_some(first.start));
            assert_eq!(bodies(&store.queue("jobs")?)?, ["synced"]);
            disk.kill();
        }
    }
    Ok(())
}

#[test]
fn the_search_is_skipped_only_if_the_store_was_closed_at_this_very_end() -> Test {
    let mut rig = unhurried(1, 4 * KIB)?;
    rig.store.close()?;
    let older_mark = rig.disk.read(path_of("mark"))?;
    rig.open()?;
    rig.jobs.enqueue("job")?;
    rig.store.close()?;
    for stale in [false, true] {
        let tagged = edited(&rig, FIRST_LOG, |bytes| bytes.copy_within(32..36, log_end(&rig)))?;
        if stale {
            tagged.write(path_of("mark"), &older_mark)?;
        }
        assert_eq!(open_on(&tagged)?.recovery().torn_tail.is_some(), stale);
    }
    Ok(())
}

#[test]
fn a_mark_that_is_cut_or_fails_its_checksum_is_ignored() -> Test {
    let rig = unhurried(1, 4 * KIB)?;
    for at in 0..36 {
        let flipped = edited(&rig, "mark", |bytes| bytes[at] ^= 0x40)?;
        for disk in [flipped, edited(&rig, "mark", |bytes| bytes.truncate(at))?] {
            assert_eq!(bodies(&open_on(&disk)?.queue("jobs")?)?, ["synced"]);
        }
    }
    Ok(())
}

#[test]
fn the_mark_says_closed_only_after_a_close_and_its_epoch_rises_even_if_it_was_lost() -> Test {
    let mut rig = unhurried(1, 4 * KIB)?;
    for epoch in 1..4 {
        rig.jobs.enqueue("job")?;
        let mark = rig.disk.read(path_of("mark"))?;
        assert_eq!((field(&mark, 12, 4), field(&mark, 20, 4)), (epoch, 0));
        rig.store.close()?;
        let mark = rig.disk.read(path_of("mark"))?;
        assert_eq!((field(&mark, 20, 4), field(&mark, 24, 4)), (1, log_end(&rig) as u64));
        rig.disk.remove(path_of("mark"))?;
        rig.open()?;
    }
    Ok(())
}

#[test]
fn a_new_mark_outlasts_a_power_cut() -> Test {
    for seed in 0..16 {
        let rig = unhurried(seed, 4 * KIB)?;
        let last = frame_of(&rig, "the last commit")?;
        rig.store.close()?;
        rig.disk.power_cut();
        assert_corrupt(
            &edited(&rig, FIRST_LOG, |bytes| bytes[last.end - 1] ^= 1)?,
            FIRST_LOG,
            last.start,
        );
    }
    Ok(())
}

#[test]
fn what_recovery_keeps_is_durable_in_every_segment_even_after_a_failed_sync() -> Test {
    for seed in 0..16 {
        let mut rig = unhurried(seed, 4 * KIB)?;
        let sent: Vec<_> = (0..6).map(|number| padded(number, 1500)).collect();
        sent.iter().try_for_each(|body| rig.jobs.enqueue(body.as_str()).map(drop))?;
        rig.disk.inject(Op::Sync, seed % 3, Fault::Error);
        assert_err!(rig.store.sync(), Error::Failed { .. });
        rig.open()?;
        rig.power_cut()?;
        assert_eq!(bodies(&rig.jobs)?[1..], sent);
    }
    Ok(())
}

#[test]
fn a_file_that_cannot_be_opened_or_read_is_that_error_and_not_damage() -> Test {
    let rig = unhurried(1, 4 * KIB)?;
    rig.jobs.enqueue(padded(0, 4000))?;
    rig.store.checkpoint()?;
    for op in [Op::Open, Op::Read] {
        for skip in 0.. {
            let disk = edited(&rig, "checkpoint", |bytes| bytes[40] ^= 1)?;
            disk.inject(op, skip, Fault::Error);
            let opened = open_on(&disk);
            if disk.take_strikes().is_empty() {
                assert!(opened?.recovery().ignored_checkpoint);
                break;
            }
            assert_err!(opened, Error::Io { .. });
        }
    }
    Ok(())
}

#[test]
fn a_missing_file_is_named() -> Test {
    let young = unhurried(1, 4 * KIB)?;
    young.disk.kill();
    young.disk.remove(path_of(FIRST_LOG))?;
    assert_corrupt(&young.disk, FIRST_LOG, 0);

    let rig = unhurried(1, 4 * KIB)?;
    rig.store.checkpoint()?;
    let whole_log = rig.disk.fork();
    whole_log.remove(path_of("checkpoint"))?;
    assert_eq!(bodies(&open_on(&whole_log)?.queue("jobs")?)?, ["synced"]);
    discard(&rig.jobs)?;
    rig.compact()?;
    rig.disk.kill();
    rig.disk.remove(path_of("checkpoint"))?;
    assert_corrupt(&rig.disk, "checkpoint", 0);
    Ok(())
}

#[test]
fn files_that_nothing_names_go_but_archives_outlast_a_damaged_checkpoint() -> Test {
    let rig = unhurried(1, 4 * KIB)?;
    rig.store.checkpoint()?;
    for damaged in [false, true] {
        let disk = edited(&rig, "checkpoint", |bytes| bytes[40] ^= u8::from(damaged))?;
        let strays = ["00000009.log", "80000005.arc", "checkpoint.draft", "notes.txt"];
        strays.iter().try_for_each(|name| disk.write(path_of(name), b"left over"))?;
        let store = open_on(&disk)?;
        assert_eq!(store.recovery().ignored_checkpoint, damaged);
        let kept = strays.map(|name| disk.read(path_of(name)).is_ok());
        assert_eq!(kept, [false, damaged, false, true]);
    }
    Ok(())
}

#[test]
fn recovery_counts_the_bytes_after_the_checkpoint() -> Test {
    let mut rig = unhurried(1, 4 * KIB)?;
    rig.store.checkpoint()?;
    let (first, second) = (frame_of(&rig, "first")?, frame_of(&rig, "second")?);
    rig.kill()?;
    assert_eq!(rig.store.recovery().log_bytes as usize, first.len() + second.len());
    Ok(())
}

#[test]
fn a_lease_runs_on_while_the_store_is_closed_but_gains_nothing_if_the_clock_goes_back() -> Test {
    for stepped_back in [false, true] {
        let mut rig = Rig::new(no_backoff().lease_time(10 * SECOND))?;
        rig.jobs.enqueue("job")?;
        take(&rig.jobs).detach()?;
        rig.store.close()?;
        match stepped_back {
            true => rig.clock.set_wall(rig.clock.now() - HOUR),
            false => rig.clock.advance(4 * SECOND),
        }
        rig.open()?;
        rig.clock.advance(SECOND * if stepped_back { 9 } else { 5 });
        assert_eq!(census(&rig.jobs), "1 leased");
        rig.clock.advance(2 * SECOND);
        assert_eq!(census(&rig.jobs), "1 ready");
    }
    Ok(())
}

#[test]
fn opening_a_closed_store_does_not_write_to_its_log() -> Test {
    let rig = unhurried(1, 4 * KIB)?;
    rig.store.close()?;
    let disk = edited(&rig, FIRST_LOG, |bytes| bytes[log_end(&rig)..].fill(0xaa))?;
    let before = disk.read(path_of(FIRST_LOG))?;
    let _store = open_on(&disk)?;
    assert!(disk.read(path_of(FIRST_LOG))? == before);
    Ok(())
}

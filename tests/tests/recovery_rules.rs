//! The rules of recovery in `wal-format.md`, each with nothing else to fall back on.

mod common;

use common::*;
use walq::{
    Durability, Error, ManualClock, Options, Store,
    sim::{Fault, Op, SimDisk},
};

const FIRST: &str = "00000001.log";

/// A store that syncs only when it is told to, and has just done so.
fn unhurried(seed: u64, segment_bytes: u64) -> Test<Rig> {
    let options = Options::new().durability(Durability::ProcessCrash).background(false);
    let rig =
        Rig::on(SimDisk::new(seed), ManualClock::new(), options.segment_bytes(segment_bytes))?;
    rig.jobs.enqueue("synced")?;
    rig.store.sync()?;
    Ok(rig)
}

/// The offset at which the frames of the first segment end, synced or not.
fn end(rig: &Rig) -> usize {
    let (bytes, mut offset) = (rig.disk.read(path_of(FIRST)).expect("the first segment"), 32);
    while bytes[offset] != 0 {
        offset += 28 + field(&bytes, offset + 4, 4) as usize;
    }
    offset
}

/// Enqueues a body, and gives the offsets of its frame.
fn commit(rig: &Rig, body: impl Into<walq::Message>) -> Test<std::ops::Range<usize>> {
    let start = end(rig);
    rig.jobs.enqueue(body)?;
    Ok(start..end(rig))
}

/// A copy of the disk, with one file changed.
fn edited(rig: &Rig, name: &str, change: impl FnOnce(&mut Vec<u8>)) -> Test<SimDisk> {
    let disk = rig.disk.fork();
    edit(&disk, &path_of(name), change)?;
    Ok(disk)
}

fn open(disk: &SimDisk) -> walq::Result<Store> {
    tiny().background(false).disk(disk.clone()).clock(ManualClock::new()).open(DIR)
}

#[track_caller]
fn assert_corrupt(disk: &SimDisk, name: &str, at: usize) {
    let place = (path_of(name), at as u64);
    assert_err!(open(disk), Error::Corrupt { path, offset, .. } if (path.clone(), offset) == place);
}

#[test]
fn without_the_mark_any_later_header_vouches_wherever_it_lies() -> Test {
    // The search reads 4 KiB at first, so some of these put the header across two reads.
    for length in 3760..3960 {
        let rig = unhurried(1, 8 * KIB)?;
        let wiped = commit(&rig, "wiped")?;
        commit(&rig, padded(0, length))?;
        rig.store.sync()?;
        commit(&rig, "the only witness")?;
        let disk = edited(&rig, FIRST, |bytes| bytes[wiped.clone()].fill(0))?;
        disk.remove(path_of("mark"))?;
        assert_corrupt(&disk, FIRST, wiped.start);
    }
    Ok(())
}

#[test]
fn without_the_mark_a_later_segment_vouches() -> Test {
    let rig = unhurried(1, 4 * KIB)?;
    let wiped = commit(&rig, padded(1, 3000))?;
    rig.store.sync()?;
    rig.jobs.enqueue(padded(2, 3000))?;
    let disk = edited(&rig, FIRST, |bytes| bytes[wiped.start..].fill(0))?;
    disk.remove(path_of("mark"))?;
    assert_corrupt(&disk, FIRST, wiped.start);
    Ok(())
}

#[test]
fn a_tail_is_torn_if_a_tag_lies_at_the_end_or_a_header_of_the_last_epoch_behind_it() -> Test {
    let rig = unhurried(1, 4 * KIB)?;
    let (first, second) = (commit(&rig, "first")?, commit(&rig, "second")?);
    let (tag_left, header_left) = (first.start + 4..second.end, first.clone());
    for (lost, torn) in [(tag_left, true), (header_left, true), (first.start..second.end, false)] {
        let disk = edited(&rig, FIRST, |bytes| bytes[lost].fill(0))?;
        for torn in [torn, false] {
            let store = open(&disk)?;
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
        let tagged = edited(&rig, FIRST, |bytes| bytes.copy_within(32..36, end(&rig)))?;
        if stale {
            tagged.write(path_of("mark"), &older_mark)?;
        }
        assert_eq!(open(&tagged)?.recovery().torn_tail.is_some(), stale);
    }
    Ok(())
}

#[test]
fn a_mark_that_is_cut_or_fails_its_checksum_is_ignored() -> Test {
    let rig = unhurried(1, 4 * KIB)?;
    for at in 0..36 {
        let flipped = edited(&rig, "mark", |bytes| bytes[at] ^= 0x40)?;
        for disk in [flipped, edited(&rig, "mark", |bytes| bytes.truncate(at))?] {
            assert_eq!(bodies(&open(&disk)?.queue("jobs")?)?, ["synced"]);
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
        assert_eq!((field(&mark, 20, 4), field(&mark, 24, 4)), (1, end(&rig) as u64));
        rig.disk.remove(path_of("mark"))?;
        rig.open()?;
    }
    Ok(())
}

#[test]
fn a_new_mark_outlasts_a_power_cut() -> Test {
    for seed in 0..16 {
        let rig = unhurried(seed, 4 * KIB)?;
        let last = commit(&rig, "the last commit")?;
        rig.store.close()?;
        rig.disk.power_cut();
        assert_corrupt(&edited(&rig, FIRST, |bytes| bytes[last.end - 1] ^= 1)?, FIRST, last.start);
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
fn a_segment_must_have_room_for_its_seal() -> Test {
    let rig = unhurried(1, 4 * KIB)?;
    let leaving = |room: usize| {
        edited(&rig, FIRST, |bytes| {
            bytes[16..20].copy_from_slice(&((end(&rig) + room) as u32).to_le_bytes());
            walq::fuzzing::reseal(FIRST, bytes);
        })
    };
    assert_corrupt(&leaving(35)?, FIRST, end(&rig));
    open(&leaving(36)?)?.queue("jobs")?.enqueue("in the next segment")?;
    Ok(())
}

#[test]
fn salts_are_odd_and_a_segment_with_another_is_refused() -> Test {
    let (second, mut copies) = (path_of("00000002.log"), Vec::new());
    for seed in 0..16 {
        let rig = unhurried(seed, 4 * KIB)?;
        rig.jobs.enqueue(padded(0, 4000))?;
        rig.disk.kill();
        let own = rig.disk.read(&second)?;
        assert_eq!(field(&own, 20, 8) % 2, 1);
        if let Some(other) = copies.last() {
            rig.disk.write(&second, Vec::as_slice(other))?;
            assert_corrupt(&rig.disk, "00000002.log", 0);
        }
        copies.push(own);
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
            let opened = open(&disk);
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
    young.disk.remove(path_of(FIRST))?;
    assert_corrupt(&young.disk, FIRST, 0);

    let rig = unhurried(1, 4 * KIB)?;
    rig.store.checkpoint()?;
    let whole_log = rig.disk.fork();
    whole_log.remove(path_of("checkpoint"))?;
    assert_eq!(bodies(&open(&whole_log)?.queue("jobs")?)?, ["synced"]);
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
        let store = open(&disk)?;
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
    let (first, second) = (commit(&rig, "first")?, commit(&rig, "second")?);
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
fn repair_reads_a_segment_whose_header_is_damaged() -> Test {
    for seed in 0..4 {
        let rig = unhurried(seed, 4 * KIB)?;
        // All of it, its magic, its number, and each half of its salt.
        for lost in [0..32, 0..8, 12..16, 20..24, 24..28] {
            let disk = edited(&rig, FIRST, |bytes| bytes[lost].fill(0))?;
            assert_corrupt(&disk, FIRST, 0);
            rig.options_on(&disk).repair(DIR, "/salvage")?;
            let salvaged = rig.options_on(&disk).open("/salvage")?;
            assert_eq!(bodies(&salvaged.find_queue("jobs")?)?, ["synced"]);
        }
    }
    Ok(())
}

#[test]
fn a_checkpoint_must_list_its_own_segment_and_sealed_files_before_it() -> Test {
    let (sealed, active) = (Forged::sealed(1), Forged::active(2));
    let (later, archive) = (Forged::sealed(3), Forged::sealed(0x8000_0000));
    let store =
        |position, listed: &[Forged]| forge(&[sealed, active, later, archive], position, listed);
    open(&store((2, 32), &[sealed, active, archive])?)?;
    for (position, listed) in [
        ((2, 32), &[sealed][..]),
        ((2, 31), &[active]),
        ((2, 32), &[active, later]),
        ((archive.number, 32), &[archive]),
    ] {
        assert_corrupt(&store(position, listed)?, "checkpoint", 32);
    }

    let resized = Forged { size: sealed.size + 1, ..sealed };
    assert_corrupt(&store((2, 32), &[resized, active])?, FIRST, 32);
    let unsealed = store((2, 32), &[sealed, active])?;
    edit(&unsealed, &path_of(FIRST), |bytes| {
        bytes[39] = 0;
        walq::fuzzing::reseal(FIRST, bytes);
    })?;
    assert_err!(open(&unsealed), Error::Corrupt { path, .. } if path == path_of(FIRST));
    Ok(())
}

#[test]
fn the_log_never_runs_on_into_the_numbers_of_archives() -> Test {
    let last = Forged::active(0x7fff_ffff);
    let jobs = open(&forge(&[last], (last.number, 32), &[last])?)?.queue("jobs")?;
    jobs.enqueue("fits")?;
    assert_err!(jobs.enqueue(padded(0, 5000)), Error::Full);

    let files = [Forged::sealed(last.number), Forged::active(last.number + 1)];
    assert_corrupt(&forge(&files, (last.number, 32), &[last])?, "7fffffff.log", 32);
    Ok(())
}

#[test]
fn opening_a_closed_store_does_not_write_to_its_log() -> Test {
    let rig = unhurried(1, 4 * KIB)?;
    rig.store.close()?;
    let disk = edited(&rig, FIRST, |bytes| bytes[end(&rig)..].fill(0xaa))?;
    let before = disk.read(path_of(FIRST))?;
    let _store = open(&disk)?;
    assert!(disk.read(path_of(FIRST))? == before);
    Ok(())
}

#[test]
fn a_checkpoint_that_fails_leaves_no_draft_and_every_byte_is_accounted_for() -> Test {
    let rig = unhurried(1, 4 * KIB)?;
    for fails in [false, true, false] {
        rig.jobs.enqueue("job")?;
        if fails {
            rig.disk.inject(Op::Rename, 0, Fault::Error);
        }
        assert_eq!(rig.store.checkpoint().is_err(), fails);
        assert!(rig.disk.read(path_of("checkpoint.draft")).is_err());
        let sizes = rig.disk.list(DIR)?.into_iter().filter(|(name, _)| name != "mark");
        let unaccounted =
            sizes.map(|(_, size)| size).sum::<u64>().abs_diff(rig.store.stats().disk_bytes);
        assert!(unaccounted <= 36, "{unaccounted} bytes, which is more than the mark has");
    }
    Ok(())
}

#[test]
fn an_archive_names_the_position_whose_state_it_shows() -> Test {
    let rig = Rig::with(tiny().background(false), no_backoff())?;
    for number in 0..8 {
        rig.jobs.enqueue(padded(number, 3000))?;
        take(&rig.jobs).ack()?;
        rig.store.queue("kept")?.enqueue("survivor")?;
    }
    let before = rig.store.end_position().get();
    rig.store.checkpoint()?;
    let shown = field(&rig.disk.read(path_of("80000000.arc"))?, 32 + 12, 8);
    assert!((before..=rig.store.end_position().get()).contains(&shown));
    Ok(())
}

#[test]
fn each_sync_of_the_log_is_counted_and_timed() -> Test {
    let rig = Rig::with(Options::new().background(false), no_backoff())?;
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
    let leader = std::thread::spawn(move || jobs.enqueue("blocking"));
    assert!(rig.disk.wait_for_held_sync(PATIENCE));
    let mut late = std::pin::pin!(rig.jobs.enqueue_async("async"));
    assert!(poll_once(&mut late).is_none());
    let before = rig.store.stats().syncs;
    rig.disk.release_syncs();
    joined(leader)?;
    // Not by polling, which would ask for the sync again.
    eventually(|| rig.store.stats().syncs >= before + 2);
    futures_lite::future::block_on(late)?;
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
    std::thread::sleep(100 * MS);
    rig.disk.release_syncs();
    eventually(|| rig.store.end_position().get() as u32 as usize == end(&rig));
    Ok(())
}

#[test]
fn a_new_segment_has_the_size_in_its_header_and_does_not_count_as_recycled() -> Test {
    let rig = unhurried(1, 100 * KIB)?;
    let first = rig.disk.read(path_of(FIRST))?;
    assert_eq!((field(&first, 16, 4), first.len() as u64), (100 * KIB, 100 * KIB));
    rig.jobs.enqueue(padded(0, first.len()))?;
    assert_eq!(rig.store.stats().segments_recycled, 0);
    Ok(())
}

#[test]
fn an_async_call_that_needs_no_sync_still_waits_for_its_write() -> Test {
    let mut rig = unhurried(1, 4 * KIB)?;
    let jobs = rig.jobs.clone();
    let mut enqueue = std::pin::pin!(jobs.enqueue_async("written"));
    assert!(poll_once(&mut enqueue).is_none());
    assert!(rig.store.step(walq::Chore::Write));
    poll_once(&mut enqueue).ok_or("it still waits")??;
    rig.kill()?;
    assert_eq!(bodies(&rig.jobs)?, ["synced", "written"]);
    Ok(())
}

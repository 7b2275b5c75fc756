//! What `wal-format.md` demands of segments, archives and checkpoints.

mod common;

use common::*;
use walq::{
    Error,
    sim::{Fault, Op},
};

#[test]
fn a_new_segment_has_the_size_in_its_header_and_does_not_count_as_recycled() -> Test {
    let rig = unhurried(1, 100 * KIB)?;
    let first = rig.disk.read(path_of(FIRST_LOG))?;
    assert_eq!((field(&first, 16, 4), first.len() as u64), (100 * KIB, 100 * KIB));
    rig.jobs.enqueue(padded(0, first.len()))?;
    assert_eq!(rig.store.stats().segments_recycled, 0);
    Ok(())
}

#[test]
fn a_segment_must_have_room_for_its_seal() -> Test {
    let rig = unhurried(1, 4 * KIB)?;
    let leaving = |room: usize| {
        edited(&rig, FIRST_LOG, |bytes| {
            bytes[16..20].copy_from_slice(&((log_end(&rig) + room) as u32).to_le_bytes());
            walq::fuzzing::reseal(FIRST_LOG, bytes);
        })
    };
    assert_corrupt(&leaving(35)?, FIRST_LOG, log_end(&rig));
    open_on(&leaving(36)?)?.queue("jobs")?.enqueue("in the next segment")?;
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
fn the_log_never_runs_on_into_the_numbers_of_archives() -> Test {
    let last = Forged::active(0x7fff_ffff);
    let jobs = open_on(&forge(&[last], (last.number, 32), &[last])?)?.queue("jobs")?;
    jobs.enqueue("fits")?;
    assert_err!(jobs.enqueue(padded(0, 5000)), Error::Full);

    let files = [Forged::sealed(last.number), Forged::active(last.number + 1)];
    assert_corrupt(&forge(&files, (last.number, 32), &[last])?, "7fffffff.log", 32);
    Ok(())
}

#[test]
fn a_checkpoint_must_list_its_own_segment_and_sealed_files_before_it() -> Test {
    let (sealed, active) = (Forged::sealed(1), Forged::active(2));
    let (later, archive) = (Forged::sealed(3), Forged::sealed(0x8000_0000));
    let store =
        |position, listed: &[Forged]| forge(&[sealed, active, later, archive], position, listed);
    open_on(&store((2, 32), &[sealed, active, archive])?)?;
    for (position, listed) in [
        ((2, 32), &[sealed][..]),
        ((2, 31), &[active]),
        ((2, 32), &[active, later]),
        ((archive.number, 32), &[archive]),
    ] {
        assert_corrupt(&store(position, listed)?, "checkpoint", 32);
    }

    let resized = Forged { size: sealed.size + 1, ..sealed };
    assert_corrupt(&store((2, 32), &[resized, active])?, FIRST_LOG, 32);
    let unsealed = store((2, 32), &[sealed, active])?;
    edit(&unsealed, &path_of(FIRST_LOG), |bytes| {
        bytes[39] = 0;
        walq::fuzzing::reseal(FIRST_LOG, bytes);
    })?;
    assert_err!(open_on(&unsealed), Error::Corrupt { path, .. } if path == path_of(FIRST_LOG));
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

//! Damage to confirmed data is never passed over in silence.

mod common;

use common::*;
use walq::{Error, Options, Reason, sim::SimDisk};

/// Opening fails as corrupt, and changes no file.
#[track_caller]
fn refusal(rig: &Rig, disk: &SimDisk) -> Test<Error> {
    let before = files(disk)?;
    let error = rig.options_on(disk).open(DIR).err().ok_or("it opened")?;
    assert!(matches!(error, Error::Corrupt { .. }), "{error:?}");
    assert!(files(disk)? == before, "a file was changed");
    Ok(error)
}

/// Opening gives all 100 messages, or is refused.
#[track_caller]
fn whole_or_refused(rig: &Rig, disk: &SimDisk) -> Test {
    match rig.options_on(&disk.fork()).open(DIR) {
        Ok(store) => assert_eq!(bodies(&store.queue("jobs")?)?, numbered(100)),
        Err(Error::NewerFormat { .. }) => {}
        Err(_) => drop(refusal(rig, disk)?),
    }
    Ok(())
}

#[test]
fn a_bit_flipped_in_the_40th_of_100_messages_is_an_error_with_file_and_offset() -> Test {
    let rig = hundred(Options::new())?;
    rig.disk.kill();
    let (damaged, at) = flip_bit_in(&rig.disk, "<40>")?;
    let error = refusal(&rig, &rig.disk)?;
    let Error::Corrupt { path, offset, .. } = &error else { unreachable!() };
    assert_eq!(*path, damaged);
    assert!((at as u64 - 100..=at as u64).contains(offset));
    let text = error.to_string();
    assert!(text.contains(&*damaged.to_string_lossy()) && text.contains(&offset.to_string()));
    Ok(())
}

#[test]
fn damage_to_the_last_commit_is_noticed_once_the_log_was_idle_or_closed() -> Test {
    let rig = Rig::new(no_backoff())?;
    rig.jobs.enqueue("the last commit")?;
    let noticed = || -> Test<bool> {
        let disk = rig.disk.fork();
        flip_bit_in(&disk, "the last commit")?;
        match rig.options_on(&disk).open(DIR) {
            Ok(store) => {
                let jobs = store.queue("jobs")?;
                Ok(jobs.try_lease()?.is_none() && jobs.stats().dead == 1)
            }
            Err(error) => Ok(matches!(error, Error::Corrupt { .. })),
        }
    };
    eventually(|| noticed().is_ok_and(|noticed| noticed));
    rig.store.close()?;
    assert!(noticed()?);
    Ok(())
}

#[test]
fn a_needed_segment_that_is_deleted_is_an_error() -> Test {
    let rig = hundred(tiny())?;
    for body in ["<1>", "<50>", "<100>"] {
        let disk = rig.disk.fork();
        disk.remove(locate(&disk, body)?.0)?;
        refusal(&rig, &disk)?;
    }
    Ok(())
}

#[test]
fn a_needed_segment_that_is_cut_or_zeroed_from_any_byte_is_an_error() -> Test {
    let rig = hundred(tiny())?;
    let (path, start) = locate(&rig.disk, "<40>")?;
    assert_ne!(path, locate(&rig.disk, "<100>")?.0);
    // More than a record's length, so one of these falls exactly between two.
    for end in (start.saturating_sub(100)..start + 99).chain([0]) {
        let (cut, zeroed) = (rig.disk.fork(), rig.disk.fork());
        edit(&cut, &path, |bytes| bytes.truncate(end))?;
        refusal(&rig, &cut)?;
        edit(&zeroed, &path, |bytes| bytes[end..].fill(0))?;
        refusal(&rig, &zeroed)?;
    }
    Ok(())
}

#[test]
fn a_segment_that_only_the_checkpoint_needs_is_missed_too() -> Test {
    let rig = hundred(tiny())?;
    rig.store.checkpoint()?;
    let (path, offset) = locate(&rig.disk, "<40>")?;
    let (deleted, cut) = (rig.disk.fork(), rig.disk.fork());
    deleted.remove(&path)?;
    refusal(&rig, &deleted)?;
    edit(&cut, &path, |bytes| bytes.truncate(offset))?;
    refusal(&rig, &cut).map(drop)
}

#[test]
fn zero_huge_or_random_length_fields_give_a_typed_error() -> Test {
    let rig = hundred(Options::new())?;
    let (path, body) = locate(&rig.disk, "<40>")?;
    let frame = locate(&rig.disk, "<39>")?.1 + 100;
    let mut random = fastrand::Rng::with_seed(3);
    // Every field of the file's header and of one frame's, wherever they lie.
    for offset in (0..64).chain(frame..body) {
        for field in [0, u32::MAX, i32::MAX as u32, random.u32(..)] {
            let disk = rig.disk.fork();
            edit(&disk, &path, |bytes| bytes[offset..][..4].copy_from_slice(&field.to_le_bytes()))?;
            whole_or_refused(&rig, &disk)?;
        }
    }
    Ok(())
}

#[test]
fn a_damaged_or_missing_checkpoint_opens_only_if_the_rest_is_complete() -> Test {
    let (whole_log, compacted) = (hundred(tiny())?, hundred(tiny())?);
    whole_log.store.checkpoint()?;
    compacted.compact()?;
    let path = path_of("checkpoint");
    for rig in [whole_log, compacted] {
        let length = rig.disk.read(&path)?.len();
        for offset in (0..length).step_by(length / 20) {
            let (flipped, cut) = (rig.disk.fork(), rig.disk.fork());
            edit(&flipped, &path, |bytes| bytes[offset] ^= 0x80)?;
            whole_or_refused(&rig, &flipped)?;
            edit(&cut, &path, |bytes| bytes.truncate(offset))?;
            whole_or_refused(&rig, &cut)?;
        }
        rig.disk.kill();
        rig.disk.remove(&path)?;
        whole_or_refused(&rig, &rig.disk)?;
    }
    Ok(())
}

#[test]
fn losing_any_one_file_never_gives_a_shorter_queue() -> Test {
    let rig = hundred(tiny())?;
    rig.compact()?;
    for path in files(&rig.disk)?.keys() {
        println!("without {}", path.display());
        let (removed, zeroed) = (rig.disk.fork(), rig.disk.fork());
        removed.remove(path)?;
        whole_or_refused(&rig, &removed)?;
        if path.extension().is_none() {
            edit(&zeroed, path, |bytes| bytes.fill(0))?;
            whole_or_refused(&rig, &zeroed)?;
        }
    }
    Ok(())
}

#[test]
fn a_body_that_fails_its_checksum_dies_as_corrupt_and_the_queue_carries_on() -> Test {
    for compact_first in [false, true] {
        let mut rig = Rig::with(tiny(), no_backoff())?;
        let sent = rig.jobs.enqueue_batch(["before", "a body to damage", "after"])?;
        rig.store.checkpoint()?;
        rig.reopen()?;
        flip_bit_in(&rig.disk, "a body to damage")?;
        if compact_first {
            rig.compact()?;
        }
        assert_eq!(drain(&rig.jobs)?, ["before", "after"]);
        rig.power_cut()?;
        let letter = only_letter(&rig.jobs);
        assert_eq!((letter.id, letter.reason), (sent[1].id, Reason::Corrupt));
        assert!(letter.message.damaged);
    }
    Ok(())
}

//! Verify finds all that is wrong, and repair saves all that can be read.

mod common;

use std::collections::BTreeSet;

use common::*;
use walq::{Options, Store, sim::SimDisk};

fn repaired(rig: &Rig, disk: &SimDisk) -> Test<Store> {
    assert!(!rig.options_on(disk).repair(DIR, "/salvage")?.damage.is_empty());
    Ok(rig.options_on(disk).open("/salvage")?)
}

fn all_bodies(store: &Store) -> Test<BTreeSet<String>> {
    let each = store.queues().iter().map(bodies).collect::<Test<Vec<_>>>()?;
    Ok(each.into_iter().flatten().collect())
}

#[test]
fn verify_finds_damage_that_opening_does_not_read_and_writes_nothing() -> Test {
    let rig = hundred(tiny())?;
    rig.store.checkpoint()?;
    let sound = rig.store.verify()?;
    assert_eq!((sound.messages, sound.damage.len()), (100, 0));

    let damaged = [flip_bit_in(&rig.disk, "<10>")?.0, flip_bit_in(&rig.disk, "<70>")?.0];
    let live = rig.store.verify()?;
    rig.store.close()?;
    let before = files(&rig.disk)?;
    for verified in [live, rig.options.clone().verify(DIR)?] {
        let mut paths: Vec<_> = verified.damage.into_iter().map(|damage| damage.path).collect();
        paths.dedup();
        assert_eq!(paths, damaged);
    }
    assert!(files(&rig.disk)? == before);
    Ok(())
}

#[test]
fn repair_salvages_the_rest_into_a_new_store_and_keeps_the_ids() -> Test {
    let rig = hundred(tiny())?;
    take(&rig.jobs).ack()?;
    take(&rig.jobs).reject("no good")?;
    let ids = |jobs: &walq::Queue| -> Test<Vec<_>> {
        jobs.list(walq::Select::all()).map(|m| Ok(m.map(|m| (m.id, text(&m.body)))?)).collect()
    };
    let mut expected = ids(&rig.jobs)?;
    expected.retain(|(_, body)| !body.starts_with("<40>"));
    rig.disk.kill();
    let (path, _) = flip_bit_in(&rig.disk, "<40>")?;
    let before = files(&rig.disk)?;

    let repaired = rig.options.clone().repair(DIR, "/salvage")?;
    assert_eq!((repaired.queues, repaired.messages, repaired.lost.len()), (1, 98, 1));
    assert!(!repaired.damage.is_empty() && repaired.damage.iter().all(|found| found.path == path));
    assert!(files(&rig.disk)? == before);
    assert!(rig.options.clone().repair(DIR, "/salvage").is_err(), "it wrote over a store");

    rig.disk.power_cut();
    let jobs = rig.options.clone().open("/salvage")?.find_queue("jobs")?;
    assert_eq!((ids(&jobs)?, jobs.config()?), (expected.clone(), no_backoff()));
    assert_eq!(only_letter(&jobs).error.as_deref(), Some("no good"));
    assert!(expected.iter().all(|(id, _)| jobs.enqueue("new").is_ok_and(|new| new.id > *id)));
    Ok(())
}

#[test]
fn repair_salvages_the_messages_of_a_store_that_has_lost_its_checkpoint() -> Test {
    let rig = hundred(tiny())?;
    rig.compact()?;
    rig.disk.kill();
    edit(&rig.disk, &path_of("checkpoint"), |bytes| bytes.fill(0))?;
    assert!(!rig.options.clone().repair(DIR, "/salvage")?.damage.is_empty());
    assert_eq!(bodies(&rig.options.clone().open("/salvage")?.find_queue("jobs")?)?, numbered(100));
    Ok(())
}

#[test]
fn repair_reads_a_segment_whose_header_is_damaged() -> Test {
    for seed in 0..4 {
        let rig = unhurried(seed, 4 * KIB)?;
        // All of it, its magic, its number, and each half of its salt.
        for lost in [0..32, 0..8, 12..16, 20..24, 24..28] {
            let disk = edited(&rig, FIRST_LOG, |bytes| bytes[lost].fill(0))?;
            assert_corrupt(&disk, FIRST_LOG, 0);
            rig.options_on(&disk).repair(DIR, "/salvage")?;
            let salvaged = rig.options_on(&disk).open("/salvage")?;
            assert_eq!(bodies(&salvaged.find_queue("jobs")?)?, ["synced"]);
        }
    }
    Ok(())
}

#[test]
fn a_wiped_first_sector_costs_only_the_messages_in_it() -> Test {
    // The salt is then in the frames that follow, in the seal before, or in the checkpoint.
    for (name, checkpoint) in [(FIRST_LOG, false), ("00000002.log", false), ("00000002.log", true)]
    {
        let rig = hundred(tiny())?;
        if checkpoint {
            rig.store.checkpoint()?;
            edit(&rig.disk, &path_of(FIRST_LOG), |bytes| bytes.fill(0))?;
        }
        rig.disk.kill();
        edit(&rig.disk, &path_of(name), |bytes| bytes[..512].fill(0))?;
        let left = text(&Vec::from_iter(files(&rig.disk)?.into_values().flatten()));
        let readable = numbered(100).iter().filter(|body| left.contains(*body)).count();
        let saved = all_bodies(&repaired(&rig, &rig.disk)?)?.len();
        assert!(saved + 1 >= readable, "{saved} of {readable}");
    }
    Ok(())
}

#[test]
fn a_damaged_id_costs_no_message_and_takes_no_others_id() -> Test {
    let rig = hundred(Options::new())?;
    rig.disk.kill();
    // Between an id and its body lie the shape, the terms and the checksum.
    let id_at = locate(&rig.disk, "<7>")?.1 - 8;
    for wrong_id in [5, 39] {
        let disk = edited(&rig, FIRST_LOG, |bytes| {
            assert_eq!(std::mem::replace(&mut bytes[id_at], wrong_id), 7);
        })?;
        let store = repaired(&rig, &disk)?;
        assert_eq!(all_bodies(&store)?, BTreeSet::from_iter(numbered(100)));
        let owner = store.message(u64::from(wrong_id).into())?.ok_or("its owner is gone")?;
        assert_eq!(text(&owner.body), padded(wrong_id.into(), 100));
    }
    Ok(())
}

#[test]
fn the_ack_of_one_message_does_not_take_another_that_damage_gave_its_id() -> Test {
    let rig = threadless()?;
    rig.jobs.enqueue_batch(numbered(100))?;
    let mut leases = rig.jobs.lease_batch(39)?;
    leases.remove(38).ack()?;
    rig.disk.kill();
    let id_at = locate(&rig.disk, "<7>")?.1 - 8;
    let disk = edited(&rig, FIRST_LOG, |bytes| {
        assert_eq!(std::mem::replace(&mut bytes[id_at], 39), 7);
    })?;
    assert_eq!(all_bodies(&repaired(&rig, &disk)?)?, BTreeSet::from_iter(numbered(100)));
    Ok(())
}

#[test]
fn garbage_that_passes_for_a_frame_does_not_hide_the_later_segments() -> Test {
    let rig = hundred(tiny())?;
    rig.disk.kill();
    // A frame of 16 bytes from the last possible epoch, in a file whose salt must be guessed.
    let disk = edited(&rig, FIRST_LOG, |bytes| {
        bytes.fill(0xff);
        bytes[36..40].copy_from_slice(&16_u32.to_le_bytes());
    })?;
    assert!(all_bodies(&repaired(&rig, &disk)?)?.contains(&padded(100, 100)));
    Ok(())
}

#[test]
fn with_neither_checkpoint_nor_catalog_every_queue_is_saved() -> Test {
    let rig = Rig::with(tiny().background(false), no_backoff())?;
    let second = rig.store.queue("second")?;
    rig.compact()?;
    second.enqueue("for the second")?;
    rig.jobs.enqueue("for the first")?;
    rig.disk.kill();
    for name in ["checkpoint", "catalog"] {
        edit(&rig.disk, &path_of(name), |bytes| bytes.fill(0))?;
    }
    let saved = all_bodies(&repaired(&rig, &rig.disk)?)?;
    assert!(saved.contains("for the first") && saved.contains("for the second"), "{saved:?}");
    Ok(())
}

#[test]
fn settings_in_an_old_segment_do_not_replace_the_catalogs() -> Test {
    let rig = Rig::with(tiny().background(false), no_backoff().max_length(1000))?;
    rig.jobs.pause()?;
    numbered(100).into_iter().try_for_each(|body| rig.jobs.enqueue(body).map(drop))?;
    let passing = rig.store.queue("passing")?;
    for round in 0..40 {
        if round == 10 {
            rig.store.declare("jobs", no_backoff())?.resume()?;
        }
        passing.enqueue(padded(round, 1500))?;
        discard(&passing)?;
        rig.store.checkpoint()?;
    }
    rig.disk.kill();
    assert_eq!(locate(&rig.disk, "<1>")?.0, path_of(FIRST_LOG));
    edit(&rig.disk, &path_of("checkpoint"), |bytes| bytes.fill(0))?;
    let jobs = repaired(&rig, &rig.disk)?.find_queue("jobs")?;
    assert_eq!((jobs.config()?, drain(&jobs)?), (no_backoff(), numbered(100)));
    Ok(())
}

#[test]
fn what_lay_behind_a_torn_tail_does_not_come_back() -> Test {
    let mut rig = unhurried(1, 64 * KIB)?;
    // From here on the first segment is needed only for "synced".
    rig.jobs.enqueue(padded(0, 65_200))?;
    rig.jobs.enqueue(padded(1, 1000))?;
    rig.store.sync()?;
    rig.jobs.enqueue(padded(2, 1000))?;
    rig.jobs.enqueue("behind the tear")?;
    rig.disk.kill();
    flip_bit_in(&rig.disk, "<2>")?;
    rig.open()?;
    rig.store.checkpoint()?;
    rig.disk.kill();
    rig.disk.remove(path_of(FIRST_LOG))?;
    let saved = all_bodies(&repaired(&rig, &rig.disk)?)?;
    assert!(saved.contains(&padded(1, 1000)) && !saved.contains("behind the tear"));
    Ok(())
}

#[test]
fn verify_names_every_segment_that_is_gone_or_has_lost_its_end() -> Test {
    let rig = hundred(tiny())?;
    rig.disk.kill();
    let [first, second, third] = ["<10>", "<40>", "<70>"].map(|body| locate(&rig.disk, body));
    let (wiped, removed) = ([first?, second?], third?.0);
    for (path, at) in &wiped {
        edit(&rig.disk, path, |bytes| bytes[at + 100..].fill(0))?;
    }
    rig.disk.remove(&removed)?;
    let paths = rig.options.verify(DIR)?.damage.into_iter().map(|damage| damage.path);
    assert_eq!(Vec::from_iter(paths), [wiped[0].0.clone(), wiped[1].0.clone(), removed]);
    Ok(())
}

#[test]
fn verify_names_each_of_several_missing_segments_in_a_row() -> Test {
    let rig = hundred(tiny())?;
    rig.disk.kill();
    let removed = ["00000002.log", "00000003.log"].map(path_of);
    removed.iter().try_for_each(|path| rig.disk.remove(path))?;
    let paths = rig.options.verify(DIR)?.damage.into_iter().map(|damage| damage.path);
    assert_eq!(Vec::from_iter(paths), removed);
    Ok(())
}

#[test]
fn verifying_a_live_store_reports_a_checkpoint_that_is_gone() -> Test {
    let rig = hundred(tiny())?;
    rig.compact()?;
    rig.disk.remove(path_of("checkpoint"))?;
    let paths = rig.store.verify()?.damage.into_iter().map(|damage| damage.path);
    assert_eq!(Vec::from_iter(paths), [path_of("checkpoint")]);
    Ok(())
}

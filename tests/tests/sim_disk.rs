//! The simulated disk is as harsh as it claims, and no harsher.
#![cfg(test)]

use std::{collections::BTreeSet, io::ErrorKind, path::Path, thread, time::Duration};

use walq::Options;
use walq::disk::{Access, Dir, Disk, File};
use walq::sim::{Fault, Op, SimDisk};

/// A disk with one durable file, `d/f`.
fn disk_with(seed: u64, bytes: &[u8]) -> (SimDisk, Box<dyn Dir>, Box<dyn File>) {
    let disk = SimDisk::new(seed);
    disk.write("d/f", bytes).unwrap();
    let dir = disk.open_dir(Path::new("d"), false).unwrap();
    let file = dir.open("f", Access::Write).unwrap();
    (disk, dir, file)
}

/// Everything that `look` sees after many different power cuts.
fn outcomes<T: Ord>(disk: &SimDisk, look: impl Fn(&SimDisk) -> T) -> BTreeSet<T> {
    let cut = |_| {
        let fork = disk.fork();
        fork.power_cut();
        look(&fork)
    };
    (0..20_000).map(cut).collect()
}

fn contents(disk: &SimDisk) -> BTreeSet<Vec<u8>> {
    outcomes(disk, |disk| disk.read("d/f").unwrap())
}

fn names(disk: &SimDisk) -> BTreeSet<String> {
    outcomes(disk, |disk| disk.list("d").unwrap().into_iter().map(|(name, _)| name).collect())
}

#[test]
fn a_power_cut_loses_tears_and_reorders_only_what_was_being_written() {
    let (disk, _, file) = disk_with(1, &[1; 1024]);
    file.write_at(&[2; 4], 510).unwrap();
    let seen = contents(&disk);
    assert!(seen.iter().all(|bytes| bytes[..510] == [1; 510] && bytes[514..] == [1; 510]));
    assert_eq!(seen.len(), 16, "each of the four bytes is old or new");
    file.sync().unwrap();
    assert_eq!(contents(&disk), [disk.read("d/f").unwrap()].into());
}

#[test]
fn a_power_cut_forgets_length_changes_apart_from_bytes() {
    let (disk, _, file) = disk_with(1, b"a");
    file.write_at(b"b", 1).unwrap();
    assert_eq!(contents(&disk), [&b"a"[..], b"a\0", b"ab"].map(Vec::from).into());
    file.sync().unwrap();
    file.resize(0).unwrap();
    assert_eq!(contents(&disk), [&b""[..], b"ab"].map(Vec::from).into());
}

#[test]
fn a_power_cut_forgets_any_subset_of_name_changes() {
    let (disk, dir, _) = disk_with(1, b"");
    disk.write("d/x", b"").unwrap();
    dir.open("a", Access::Create).unwrap().sync().unwrap();
    dir.rename("f", "g").unwrap();
    dir.remove("x").unwrap();
    assert_eq!(
        names(&disk),
        ["f", "g", "fx", "gx", "af", "ag", "afx", "agx"].map(Into::into).into()
    );
    dir.sync().unwrap();
    assert_eq!(names(&disk), ["ag".into()].into());
}

#[test]
fn a_renamed_file_survives_the_reuse_of_its_old_name() {
    let (disk, dir, _) = disk_with(1, b"old");
    dir.rename("f", "g").unwrap();
    dir.open("f", Access::Create).unwrap();
    let copies = |disk: &SimDisk| disk.list("d").unwrap().iter().filter(|file| file.1 == 3).count();
    assert_eq!(outcomes(&disk, copies), [1].into());
}

#[test]
fn a_kill_keeps_the_cache_ends_handles_and_frees_the_lock() {
    let (disk, dir, file) = disk_with(1, b"a");
    let open = || disk.open_dir(Path::new("d"), false).unwrap();
    assert!(dir.try_lock().unwrap());
    assert!(!open().try_lock().unwrap());
    file.write_at(b"b", 0).unwrap();
    disk.kill();
    assert!(file.sync().is_err() && dir.list().is_err());
    let next = open();
    assert!(next.try_lock().unwrap());
    drop(dir);
    assert!(!open().try_lock().unwrap());
    assert_eq!(disk.read("d/f").unwrap(), b"b");
    assert_eq!(contents(&disk).len(), 2);
}

#[test]
fn what_a_failed_sync_covered_is_stored_only_when_written_again() {
    let (disk, _, file) = disk_with(1, b"a");
    file.write_at(b"b", 0).unwrap();
    disk.inject(Op::Sync, 0, Fault::Error);
    assert!(file.sync().is_err());
    file.sync().unwrap();
    assert_eq!(disk.read("d/f").unwrap(), b"b");
    assert_eq!(contents(&disk), [b"a".to_vec()].into());
    file.write_at(b"b", 0).unwrap();
    file.sync().unwrap();
    assert_eq!(contents(&disk), [b"b".to_vec()].into());
}

#[test]
fn a_fault_hits_the_chosen_operation_once() {
    let (disk, _, file) = disk_with(1, b"....");
    disk.inject(Op::Write, 1, Fault::HalfWrite);
    disk.power_cut_after(4);
    file.write_at(b"aaaa", 0).unwrap();
    file.sync().unwrap();
    assert!(file.write_at(b"bbbb", 0).is_err());
    file.write_at(b"c", 0).unwrap();
    assert_eq!((disk.read("d/f").unwrap(), disk.crashes()), (b"cbaa".to_vec(), 0));
    assert!(file.read_at(&mut [0], 0).is_err());
    assert_eq!((disk.crashes(), disk.count(Op::Write), disk.operations()), (1, 3, 6));
    let hit: Vec<_> = disk.take_strikes().iter().map(|strike| strike.op).collect();
    assert_eq!(hit, [Op::Write, Op::Read]);
}

#[test]
fn a_full_disk_allows_overwrites_and_frees_room_at_the_last_close() {
    let (disk, dir, file) = disk_with(1, b"aaaa");
    disk.set_capacity(6);
    assert_eq!(file.resize(7).unwrap_err().kind(), ErrorKind::StorageFull);
    assert_eq!(file.write_at(b"bbbb", 4).unwrap_err().kind(), ErrorKind::StorageFull);
    file.write_at(b"c", 5).unwrap();
    assert_eq!(disk.read("d/f").unwrap(), b"aaaabc");
    dir.remove("f").unwrap();
    assert_eq!(disk.used_bytes(), 6);
    drop(file);
    assert_eq!(disk.used_bytes(), 0);
}

#[test]
fn a_sync_does_not_cover_what_is_written_while_it_runs() {
    let (disk, _, file) = disk_with(1, b"..");
    file.write_at(b"a", 0).unwrap();
    disk.hold_syncs();
    thread::scope(|scope| {
        scope.spawn(|| file.sync().unwrap());
        assert!(disk.wait_for_held_sync(Duration::from_secs(60)));
        file.write_at(b"b", 1).unwrap();
        disk.release_syncs();
    });
    assert_eq!(contents(&disk), [b"a.", b"ab"].map(Vec::from).into());
}

#[test]
fn an_application_can_cut_the_power_at_every_moment_of_a_run() {
    for moment in 0..50 {
        let disk = SimDisk::new(moment);
        let open = || Options::new().disk(disk.clone()).open("data")?.queue("jobs");

        let jobs = open().unwrap();
        disk.power_cut_after(moment);
        let confirmed = (0..100).take_while(|n| jobs.enqueue(format!("job {n}")).is_ok()).count();

        assert!(confirmed < 100 && open().unwrap().stats().ready >= confirmed as u64);
    }
}

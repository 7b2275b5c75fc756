//! A store whose first segment is written frame by frame, and then looked into or changed.

use walq::{Durability, Error, ManualClock, Options, Store, sim::SimDisk};

use super::{DIR, Rig, Test, edit, field, path_of, tiny};

pub const FIRST_LOG: &str = "00000001.log";

/// A store that syncs only when it is told to, and has just done so.
pub fn unhurried(seed: u64, segment_bytes: u64) -> Test<Rig> {
    let options = Options::new().durability(Durability::ProcessCrash).background(false);
    let rig =
        Rig::on(SimDisk::new(seed), ManualClock::new(), options.segment_bytes(segment_bytes))?;
    rig.jobs.enqueue("synced")?;
    rig.store.sync()?;
    Ok(rig)
}

/// The offset at which the frames of the first segment end, synced or not.
pub fn log_end(rig: &Rig) -> usize {
    let (bytes, mut offset) = (rig.disk.read(path_of(FIRST_LOG)).expect("the first segment"), 32);
    while bytes[offset] != 0 {
        offset += 28 + field(&bytes, offset + 4, 4) as usize;
    }
    offset
}

/// Enqueues a body, and gives the offsets of its frame.
pub fn frame_of(rig: &Rig, body: impl walq::Payload) -> Test<std::ops::Range<usize>> {
    let start = log_end(rig);
    rig.jobs.enqueue(body)?;
    Ok(start..log_end(rig))
}

/// A copy of the disk, with one file changed.
pub fn edited(rig: &Rig, name: &str, change: impl FnOnce(&mut Vec<u8>)) -> Test<SimDisk> {
    let disk = rig.disk.fork();
    edit(&disk, &path_of(name), change)?;
    Ok(disk)
}

pub fn open_on(disk: &SimDisk) -> walq::Result<Store> {
    tiny().background(false).disk(disk.clone()).clock(ManualClock::new()).open(DIR)
}

#[track_caller]
pub fn assert_corrupt(disk: &SimDisk, name: &str, at: usize) {
    let place = (path_of(name), at as u64);
    crate::assert_err!(open_on(disk), Error::Corrupt { path, offset, .. } if (path.clone(), offset) == place);
}

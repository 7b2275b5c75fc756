//! Power cuts on a real file system: ext4 in an image file, stopped without flushing its journal.
//!
//! Needs root and loop devices, so it runs only on request:
//! `cargo test -p walq-tests --test power_cut -- --ignored --nocapture`.
//! `WALQ_POWER_CUTS` sets the number of cuts.
#![cfg(test)]
#![cfg(target_os = "linux")]

use std::{
    fs::{self, File},
    io,
    os::{fd::AsRawFd, unix::fs::MetadataExt},
    path::PathBuf,
    process::Command,
    thread,
    time::Duration,
};

use tempfile::TempDir;
use walq::{Backoff, Error, Options, Outcome, QueueConfig, Store};
use walq_tests::load::{Load, await_that};

const EXT4_IOC_SHUTDOWN: u32 = 0x8004_587d;
const EXT4_GOING_FLAGS_NOLOGFLUSH: u32 = 2;

struct Volume {
    image: PathBuf,
    root: PathBuf,
    _scratch: TempDir,
}

fn run(command: &mut Command) {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
}

impl Volume {
    fn new() -> Self {
        let scratch = TempDir::new().unwrap();
        let base = scratch.path().canonicalize().unwrap();
        let volume = Self { image: base.join("image"), root: base.join("root"), _scratch: scratch };
        File::create(&volume.image).unwrap().set_len(256 << 20).unwrap();
        fs::create_dir(&volume.root).unwrap();
        run(Command::new("mkfs.ext4").args(["-q", "-b", "4096"]).arg(&volume.image));
        volume.mount();
        volume
    }

    fn mount(&self) {
        run(Command::new("mount")
            .args(["-t", "ext4", "-o", "loop"])
            .arg(&self.image)
            .arg(&self.root));
    }

    fn cut_power(&self) {
        // The ioctl stops whichever file system the handle is on. So the handle itself must be
        // shown to be on the loop device of this image, or a failed mount would stop the host's.
        let root = File::open(&self.root).unwrap();
        let device = root.metadata().unwrap().dev();
        let (major, minor) = (libc::major(device), libc::minor(device));
        let backing =
            fs::read_to_string(format!("/sys/dev/block/{major}:{minor}/loop/backing_file"));
        assert_eq!(PathBuf::from(backing.expect("not a loop device").trim_end()), self.image);

        // SAFETY: the handle is open, and this request reads one `u32` through the pointer.
        #[allow(unsafe_code)]
        let status = unsafe {
            libc::ioctl(root.as_raw_fd(), EXT4_IOC_SHUTDOWN as _, &EXT4_GOING_FLAGS_NOLOGFLUSH)
        };
        assert_eq!(status, 0, "{}", io::Error::last_os_error());
    }

    fn restart(&self) {
        run(Command::new("umount").arg(&self.root));
        self.mount();
    }
}

impl Drop for Volume {
    fn drop(&mut self) {
        // Lazily, because after a failure threads may still have files open.
        let _ = Command::new("umount").arg("--lazy").arg(&self.root).status();
    }
}

#[test]
#[ignore = "needs root and loop devices"]
fn everything_confirmed_survives_power_cuts_on_ext4() {
    let cuts: u64 = std::env::var("WALQ_POWER_CUTS").map_or(20, |text| text.parse().unwrap());
    let volume = Volume::new();
    let (mut confirmed, mut torn_tails, mut lost_controls) = (0, 0, 0);
    for cut in 0..cuts {
        // Most cuts hit a store that has been through others; every tenth hits a new one.
        let path = volume.root.join(format!("{}/store", cut / 10));
        let options = Options::new().segment_bytes(4096 << fastrand::u32(..9));
        let options = options.checkpoint_bytes(8192 << fastrand::u32(..6));
        let store = options.clone().open(&path).unwrap();
        let load = Load::start(&store, cut, u64::MAX).unwrap();
        let ended = fastrand::u64(..400);
        await_that("work is under way", || load.ended() >= ended);
        thread::sleep(Duration::from_micros(fastrand::u64(..2000)));

        let control = volume.root.join(format!("unsynced-{cut}"));
        fs::write(&control, "unsynced").unwrap();
        load.freeze();
        volume.cut_power();
        let _ = store.close();
        confirmed += load.ended();
        let account = load.join();
        assert_eq!(account.panics, [""; 0]);
        drop(store);
        volume.restart();

        lost_controls += u64::from(fs::read(&control).unwrap_or_default() != b"unsynced");
        assert!(options.clone().verify(&path).unwrap().damage.is_empty(), "cut {cut}");
        let store = options.open(&path).unwrap();
        torn_tails += u64::from(store.recovery().torn_tail.is_some());
        account.audit(&store).unwrap_or_else(|loss| panic!("cut {cut}: {loss}"));
    }
    println!(
        "{cuts} power cuts passed: {confirmed} messages confirmed as settled, {torn_tails} torn \
         tails cut, {lost_controls} unsynced control files lost"
    );
    assert!(lost_controls > 0, "the cuts lost no unsynced data, so they show nothing");
}

#[test]
#[ignore = "needs root and loop devices"]
fn a_store_on_a_full_ext4_volume_opens_and_drains_and_takes_messages_again() {
    let volume = Volume::new();
    let open = || {
        let store = Store::open(volume.root.join("store")).unwrap();
        store.declare("jobs", QueueConfig::new().backoff(Backoff::none())).unwrap()
    };
    let (jobs, batch, mut count) = (open(), || vec![[7; 1000]; 100], 0);
    let refused = loop {
        match jobs.enqueue_batch(batch()) {
            Ok(sent) => count += sent.len(),
            Err(error) => break error,
        }
    };
    assert!(matches!(refused, Error::Full) && count > 100_000, "{refused} after {count}");
    let mut neighbour = File::create(volume.root.join("neighbour")).unwrap();
    let filled = io::copy(&mut io::repeat(1), &mut neighbour).unwrap_err();
    assert_eq!(filled.kind(), io::ErrorKind::StorageFull);
    neighbour.sync_all().unwrap();
    volume.cut_power();
    drop((jobs, neighbour));
    volume.restart();

    let (jobs, mut acked) = (open(), 0);
    while let leases @ [_, ..] = jobs.try_lease_batch(500).unwrap().as_slice() {
        let tokens = || leases.iter().map(walq::Lease::token);
        let first_try = leases[0].attempt() == 1;
        let outcome = if first_try { Outcome::Nack("e".repeat(200)) } else { Outcome::Ack };
        assert_eq!(jobs.store().settle(tokens(), outcome).unwrap(), []);
        acked += if first_try { 0 } else { leases.len() };
    }
    assert_eq!(acked, count);
    jobs.enqueue_batch(batch()).unwrap();
}

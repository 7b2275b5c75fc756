//! A disk in memory that can lose power, for testing an application against crashes.
//!
//! ```
//! use walq::{Options, sim::SimDisk};
//!
//! let disk = SimDisk::new(7);
//! let store = Options::new().disk(disk.clone()).open("data")?;
//! store.queue("jobs")?.enqueue("send the invoice")?;
//!
//! disk.power_cut();
//!
//! let store = Options::new().disk(disk.clone()).open("data")?;
//! assert_eq!(store.queue("jobs")?.lease()?.body(), b"send the invoice");
//! # Ok::<(), walq::Error>(())
//! ```
//!
//! To cut the power in the middle of a call, use [`SimDisk::power_cut_after`]. Looping over its
//! argument tries every moment of a run.

mod directory;
mod fault;
mod handle;
mod inode;
mod machine;

use std::{
    fmt, io,
    path::{Path, PathBuf, absolute},
    sync::Arc,
    time::Duration,
};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::disk::{Dir, Disk};
use directory::InodeId;
pub use fault::{Fault, Op, Strike};
use handle::{Process, SimDir};
use machine::Machine;

/// A simulated disk. Its clones are the same disk.
///
/// All its choices follow from the seed and the order of the operations.
#[derive(Clone)]
pub struct SimDisk(Arc<Shared>);

struct Shared {
    machine: Mutex<Machine>,
    /// Signals a crash, and each change to held syncs.
    changed: Condvar,
}

impl SimDisk {
    /// An empty disk of unlimited size.
    pub fn new(seed: u64) -> Self {
        let mut machine = Machine::default();
        machine.rng.seed(seed);
        Self::of(machine)
    }

    fn of(machine: Machine) -> Self {
        Self(Arc::new(Shared { machine: Mutex::new(machine), changed: Condvar::new() }))
    }

    fn machine(&self) -> MutexGuard<'_, Machine> {
        self.0.machine.lock()
    }

    /// A separate copy, as [`kill`](Self::kill) would leave this disk: what is unsynced here is
    /// unsynced there. Each copy makes different random choices, and starts with no planned
    /// faults, held syncs or hook.
    pub fn fork(&self) -> Self {
        let mut machine = self.machine();
        let mut copy = machine.clone();
        copy.rng = machine.rng.fork();
        copy.plan = Default::default();
        (copy.syncs_held, copy.waiting_syncs, copy.hook) = (false, 0, None);
        copy.kill();
        Self::of(copy)
    }

    /// Ends the process. Every handle made so far fails for good and every lock is freed, but all
    /// that was written stays readable, and what was unsynced stays unsynced.
    pub fn kill(&self) {
        self.machine().kill();
        self.0.changed.notify_all();
    }

    /// As [`kill`](Self::kill), and each unsynced 512-byte sector is kept, lost or torn, in no
    /// order. A torn sector mixes old and new bytes. Any subset of the unsynced creates, renames,
    /// removes and length changes is forgotten.
    pub fn power_cut(&self) {
        self.machine().power_cut();
        self.0.changed.notify_all();
    }

    /// Lets `operations` more pass, and cuts the power during the next.
    pub fn power_cut_after(&self, operations: u64) {
        self.inject(None, operations, Fault::PowerCut);
    }

    /// Lets `skip` operations of the kind `op` pass (of any kind, for `None`), and puts `fault` in
    /// place of the next. Several faults can be planned; each happens once, and outlasts crashes.
    pub fn inject(&self, op: impl Into<Option<Op>>, skip: u64, fault: Fault) {
        self.machine().plan.add(op.into(), skip, fault);
    }

    /// Forgets the planned faults that have not happened.
    pub fn clear_faults(&self) {
        self.machine().plan = Default::default();
    }

    /// The planned faults that have happened since the last call, oldest first.
    pub fn take_strikes(&self) -> Vec<Strike> {
        std::mem::take(&mut self.machine().strikes)
    }

    /// The number of kills and power cuts so far.
    pub fn crashes(&self) -> u64 {
        self.machine().crashes
    }

    /// The number of operations so far, failed ones included.
    pub fn operations(&self) -> u64 {
        self.machine().counts.values().sum()
    }

    /// The number of operations of one kind so far.
    pub fn count(&self, op: Op) -> u64 {
        self.machine().counts.get(&op).copied().unwrap_or(0)
    }

    /// Limits the total length of all files, or with `None` lifts the limit. Growing past it is
    /// [`io::ErrorKind::StorageFull`]. A limit below what is used takes nothing away.
    pub fn set_capacity(&self, bytes: impl Into<Option<u64>>) {
        self.machine().capacity = bytes.into();
    }

    /// The total length of all files, including removed ones that are still open.
    pub fn used_bytes(&self) -> u64 {
        self.machine().used_bytes()
    }

    /// Makes each file sync take this much real time. Other operations go on meanwhile.
    pub fn set_sync_delay(&self, delay: Duration) {
        self.machine().sync_delay = delay;
    }

    /// Makes file syncs wait until [`release_syncs`](Self::release_syncs) or a crash. A fault
    /// that is planned while a sync waits can still hit it.
    pub fn hold_syncs(&self) {
        self.machine().syncs_held = true;
    }

    /// Waits until a sync is being held. False if none is within `timeout`.
    #[must_use]
    pub fn wait_for_held_sync(&self, timeout: Duration) -> bool {
        let mut machine = self.machine();
        self.0.changed.wait_while_for(&mut machine, |m| m.waiting_syncs == 0, timeout);
        machine.waiting_syncs > 0
    }

    /// Lets held syncs, and later ones, go on.
    pub fn release_syncs(&self) {
        self.machine().syncs_held = false;
        self.0.changed.notify_all();
    }

    /// Calls `hook` before each operation, on its thread. It may sleep, to vary how threads meet.
    pub fn before_each(&self, hook: impl Fn(Op) + Send + Sync + 'static) {
        self.machine().hook = Some(Arc::new(hook));
    }

    /// Makes file syncs report success and store nothing, to show that a test can fail.
    pub fn ignore_file_syncs(&self, ignore: bool) {
        self.machine().ignore_file_syncs = ignore;
    }

    /// Makes directory syncs report success and store nothing, to show that a test can fail.
    pub fn ignore_dir_syncs(&self, ignore: bool) {
        self.machine().ignore_dir_syncs = ignore;
    }
}

/// Access behind the store's back, for looking at files and damaging them. These calls are not
/// counted and meet no faults, and their changes are durable at once.
///
/// # Errors
///
/// Each gives [`io::ErrorKind::NotFound`] if what it needs is missing.
impl SimDisk {
    /// The name and length of each file in a directory, by name.
    pub fn list(&self, dir: impl AsRef<Path>) -> io::Result<Vec<(String, u64)>> {
        self.machine().list(&absolute(dir)?)
    }

    /// A file's bytes, as a read would see them.
    pub fn read(&self, path: impl AsRef<Path>) -> io::Result<Vec<u8>> {
        let (dir, name) = split(path.as_ref())?;
        let mut machine = self.machine();
        let id = machine.find(&dir, name)?;
        Ok(machine.inode(id).bytes().to_vec())
    }

    /// Replaces a file's bytes, for its open handles too. A missing file or directory is created.
    pub fn write(&self, path: impl AsRef<Path>, bytes: &[u8]) -> io::Result<()> {
        let (dir, name) = split(path.as_ref())?;
        let mut machine = self.machine();
        let id = machine.find(&dir, name).unwrap_or_else(|_| InodeId(machine.fresh_number()));
        machine.inode(id).replace(bytes);
        machine.directories.entry(dir).or_default().relink_durably(id, Some(name));
        Ok(())
    }

    /// Removes a file.
    pub fn remove(&self, path: impl AsRef<Path>) -> io::Result<()> {
        let (dir, name) = split(path.as_ref())?;
        let mut machine = self.machine();
        let id = machine.find(&dir, name)?;
        machine.directory(&dir)?.relink_durably(id, None);
        Ok(())
    }
}

fn split(path: &Path) -> io::Result<(PathBuf, &str)> {
    let name = path.file_name().and_then(|name| name.to_str()).ok_or(io::ErrorKind::NotFound)?;
    let mut dir = absolute(path)?;
    dir.pop();
    Ok((dir, name))
}

impl Disk for SimDisk {
    fn open_dir(&self, path: &Path, create: bool) -> io::Result<Box<dyn Dir>> {
        let path = absolute(path)?;
        let mut machine = self.machine();
        if create {
            machine.directories.entry(path.clone()).or_default();
        }
        machine.directory(&path)?;
        let process = Process { disk: self.clone(), crashes: machine.crashes };
        Ok(Box::new(SimDir { process, path, number: machine.fresh_number() }))
    }

    fn entropy(&self) -> u64 {
        self.machine().rng.u64(..)
    }
}

impl fmt::Debug for SimDisk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SimDisk").finish_non_exhaustive()
    }
}

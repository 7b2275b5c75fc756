//! How a store is opened.

use std::{path::Path, sync::Arc, time::Duration};

use crate::disk::{Disk, OsDisk};
use crate::limits::{CEILING_BYTES, Limits};
use crate::log::space::Sizes;
use crate::runtime::Core;
use crate::{Error, ManualClock, Result, Store};

/// What a call that returns `Ok` has survived.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Durability {
    /// A power cut: its change is on stable storage. A lease alone has only reached the OS, so a
    /// power cut may give its attempt back.
    #[default]
    PowerLoss,
    /// The death of the process: its change has reached the OS. A sync starts within 100 ms, and
    /// after a power cut the store opens at some earlier point, whole.
    ProcessCrash,
}

/// The settings of one open store. None of them is stored.
///
/// ```
/// # use walq::{Durability, Options};
/// # let dir = tempfile::tempdir().unwrap();
/// let store = Options::new()
///     .durability(Durability::ProcessCrash)
///     .max_disk_bytes(64 << 20)
///     .open(dir.path())?;
/// # Ok::<(), walq::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(crate) durability: Durability,
    pub(crate) clock: Option<ManualClock>,
    pub(crate) disk: Arc<dyn Disk>,
    pub(crate) create: bool,
    pub(crate) lock_timeout: Duration,
    pub(crate) background: bool,
    max_disk_bytes: Option<u64>,
    max_body_bytes: usize,
    max_batch_bytes: usize,
    segment_bytes: u64,
    checkpoint_bytes: u64,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            durability: Durability::PowerLoss,
            clock: None,
            disk: Arc::new(OsDisk),
            create: true,
            lock_timeout: Duration::from_secs(2),
            background: true,
            max_disk_bytes: None,
            max_body_bytes: 16 << 20,
            max_batch_bytes: 64 << 20,
            segment_bytes: 16 << 20,
            checkpoint_bytes: 32 << 20,
        }
    }
}

impl Options {
    /// The default settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// What a confirmed change survives. Default: [`Durability::PowerLoss`].
    pub fn durability(self, durability: Durability) -> Self {
        Self { durability, ..self }
    }

    /// Reads this clock instead of the system's.
    pub fn clock(self, clock: ManualClock) -> Self {
        Self { clock: Some(clock), ..self }
    }

    /// Keeps the store on this disk instead of the file system.
    pub fn disk(self, disk: impl Disk) -> Self {
        Self { disk: Arc::new(disk), ..self }
    }

    /// Whether a missing store is created, rather than [`Error::NoStore`]. Default: `true`.
    pub fn create(self, create: bool) -> Self {
        Self { create, ..self }
    }

    /// How long to wait for a store that is open elsewhere. Default: 2 s.
    pub fn lock_timeout(self, lock_timeout: Duration) -> Self {
        Self { lock_timeout, ..self }
    }

    /// The most that all the store's files may take; at least 1 MiB. At the budget, enqueueing
    /// gives [`Error::Full`], and the store can still be drained. Default: none.
    ///
    /// ```
    /// # let dir = tempfile::tempdir().unwrap();
    /// let jobs = walq::Options::new().max_disk_bytes(8 << 20).open(dir.path())?.queue("jobs")?;
    /// let photo = vec![0; 1 << 20];
    /// while jobs.enqueue(photo.clone()).is_ok() {}
    /// assert!(matches!(jobs.enqueue(photo), Err(walq::Error::Full)));
    /// jobs.lease()?.ack()?; // draining goes on
    /// # Ok::<(), walq::Error>(())
    /// ```
    pub fn max_disk_bytes(self, bytes: u64) -> Self {
        Self { max_disk_bytes: Some(bytes), ..self }
    }

    /// The largest body, up to 1 GiB. Default: 16 MiB.
    pub fn max_body_bytes(self, max_body_bytes: usize) -> Self {
        Self { max_body_bytes, ..self }
    }

    /// The most bytes that one call enqueues or leases, up to 1 GiB. A single message may always
    /// be as large as its own limit. Default: 64 MiB.
    pub fn max_batch_bytes(self, max_batch_bytes: usize) -> Self {
        Self { max_batch_bytes, ..self }
    }

    /// The size to which segments grow as the store does, from 4 KiB to 1 GiB. Default: 16 MiB.
    pub fn segment_bytes(self, segment_bytes: u64) -> Self {
        Self { segment_bytes, ..self }
    }

    /// The least log between two checkpoints. More keeps more history for
    /// [`Store::transitions`], and makes recovery longer. Default: 32 MiB.
    pub fn checkpoint_bytes(self, checkpoint_bytes: u64) -> Self {
        Self { checkpoint_bytes, ..self }
    }

    /// With `false`, the store starts no threads, and [`Store::step`] does their work. On a
    /// simulated disk with a manual clock, it then behaves the same on every run.
    #[cfg(feature = "sim")]
    pub fn background(self, background: bool) -> Self {
        Self { background, ..self }
    }

    /// Opens the store in the directory `path`: creates it, or recovers it.
    ///
    /// # Errors
    ///
    /// [`Error::Locked`] if it is open elsewhere. [`Error::Corrupt`] or [`Error::NewerFormat`] if
    /// it cannot be read; then no file was changed.
    pub fn open(&self, path: impl AsRef<Path>) -> Result<Store> {
        Core::open(self, path.as_ref()).map(Store::new)
    }

    pub(crate) fn on(disk: Arc<dyn Disk>) -> Self {
        Self { disk, ..Self::new() }
    }

    pub(crate) fn limits(&self) -> Result<Limits> {
        if self.max_body_bytes.max(self.max_batch_bytes) > CEILING_BYTES {
            return Err(Error::invalid("the limits on a body and a batch are at most 1 GiB"));
        }
        Ok(Limits { body_bytes: self.max_body_bytes, batch_bytes: self.max_batch_bytes })
    }

    pub(crate) fn sizes(&self) -> Result<Sizes> {
        if !(4096..=CEILING_BYTES as u64).contains(&self.segment_bytes) {
            return Err(Error::invalid("the size of a segment must be from 4 KiB to 1 GiB"));
        }
        let budget = self.max_disk_bytes.unwrap_or(u64::MAX);
        let least = (16 * self.segment_bytes).clamp(256 << 10, 1 << 20);
        if budget < least {
            let reason =
                format!("a disk budget of {budget} bytes is too small: the least is {least}");
            return Err(Error::invalid(reason));
        }
        let max_segment = self.segment_bytes.min(budget / 16);
        let checkpoint = self.checkpoint_bytes.clamp(1, (budget / 8).min(1 << 50));
        Ok(Sizes { budget: self.max_disk_bytes, max_segment, checkpoint })
    }
}

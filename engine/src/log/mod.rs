//! The write-ahead log: frames in segments, group commit, and the space they take. It knows
//! nothing of queues.
//!
//! Invariants:
//! - `durable <= written <= end`, and each is the end of a frame or the start of a segment.
//! - What is appended between two calls of [`Tail::make_fit`] lands in one frame, so it is atomic.
//! - Nothing is appended unless its segment already has the room.
//! - A segment is durable, under its name, before the seal that names it is appended.
//! - After a failed write or sync, nothing more is written, synced or confirmed.
//!
//! Locks are taken in this order: `provision`, `writer`, `tail`, then any one other.

pub mod blob;
pub mod cache;
mod commit;
mod failure;
pub mod files;
pub mod folder;
pub mod frame;
mod line;
pub mod mark;
pub mod read;
pub mod reader;
pub mod scan;
pub mod sealed;
mod segment;
pub mod space;
mod sync_times;
mod tail;
mod writer;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::bell::Bell;
use crate::{Error, Position, Result};
pub(crate) use commit::Goal;
use commit::Waiting;
use files::Files;
use folder::Handle;
use mark::Mark;
pub(crate) use segment::Segment;
use space::Space;
pub(crate) use sync_times::SYNC_BOUNDS;
pub(crate) use tail::Tail;
use writer::Writer;

/// Rung when the log has work for the store's threads.
#[derive(Clone, Default)]
pub(crate) struct Bells {
    pub write: Arc<Bell>,
    pub sync: Arc<Bell>,
    pub provision: Arc<Bell>,
}

pub(crate) struct Log {
    pub files: Arc<Files>,
    pub space: Space,
    pub bells: Bells,
    tail: Mutex<Tail>,
    writer: Mutex<Writer>,
    waiting: Mutex<Waiting>,
    /// The last of the callers whom a commit expected has come.
    gathered: Condvar,
    /// Held while a segment is made ready. It draws the salts.
    provision: Mutex<fastrand::Rng>,
    /// A caller is waiting for a segment.
    hurried: AtomicBool,
    written: AtomicU64,
    durable: AtomicU64,
    /// How much of [`Tail::appended`] is durable.
    synced_bytes: Arc<AtomicU64>,
    /// How long a change that nobody waits for may go without a sync.
    sync_delay: Duration,
    sync_planned: AtomicBool,
    failure: OnceLock<Error>,
    mark: Mark,
    mark_file: Handle,
}

impl Log {
    /// Continues a log that is durable up to `end`, in `active`.
    pub fn resume(
        (files, space): (Arc<Files>, Space),
        (active, end): (Segment, Position),
        epoch: u32,
        sync_delay: Duration,
        rng: fastrand::Rng,
    ) -> Result<Self> {
        let mark = Mark { epoch, pid: std::process::id(), closed: false, durable: end };
        let mark_file = mark.create(&files.folder).map_err(space::full_if_no_space)?;
        files.cache.lock().written = end;
        let (bells, synced_bytes) = (Bells::default(), Arc::<AtomicU64>::default());
        let active = Arc::new(active);
        let tail =
            Tail::new(active.clone(), end, files.clone(), bells.clone(), synced_bytes.clone());
        Ok(Self {
            files,
            space,
            bells,
            tail: Mutex::new(tail),
            writer: Mutex::new(Writer::new(active)),
            waiting: Mutex::default(),
            gathered: Condvar::new(),
            provision: Mutex::new(rng),
            hurried: false.into(),
            written: end.0.into(),
            durable: end.0.into(),
            synced_bytes,
            sync_delay,
            sync_planned: false.into(),
            failure: OnceLock::new(),
            mark,
            mark_file,
        })
    }

    pub fn tail(&self) -> MutexGuard<'_, Tail> {
        self.tail.lock()
    }

    pub fn end(&self) -> Position {
        self.tail().end()
    }

    pub fn written(&self) -> Position {
        Position(self.written.load(SeqCst))
    }

    pub fn durable(&self) -> Position {
        Position(self.durable.load(SeqCst))
    }

    pub fn epoch(&self) -> u32 {
        self.mark.epoch
    }

    /// Fails once the log has failed or closed.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Syncs the log, marks it as whole, and ends all its use of the directory.
    pub fn close(&self) -> Result<()> {
        let synced = self.sync().and_then(|()| self.check());
        self.stop(Error::Closed);
        // Whoever was at work on a file finishes first, and finds the log stopped next time.
        drop((self.provision.lock(), self.writer.lock()));
        self.await_idle();
        synced?;
        Mark { closed: true, durable: self.durable(), ..self.mark }.write(&self.mark_file)?;
        self.mark_file.sync()
    }
}

//! Checkpoints, and giving up the files that they make unnecessary.
//!
//! A round goes: take a snapshot; if some files are mostly dead, copy their survivors to an archive,
//! point the state at the copies and take a new snapshot; write the checkpoint; retire the files
//! that it does not list. Nothing is retired before that checkpoint and its name are durable, so a
//! crash at any point finds one checkpoint with all of its files.

mod checkpoint;
mod compact;
mod trigger;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;

use super::Core;
use crate::decide::reserve_for;
use crate::log::files::{DataFile, FileInfo, Pins};
use crate::log::folder::{FIRST_ARCHIVE, Listing, Name};
use crate::log::frame::FileHeader;
use crate::log::space::{Claim, Space};
use crate::{Error, Result};
pub(crate) use checkpoint::{Snapshot, write_parts};
use compact::{Moves, Usage};
pub(super) use trigger::{Churn, Trigger};

/// What others need to know, or to tell, while a round is under way.
#[derive(Default)]
pub(crate) struct Shared {
    pub checkpoints: AtomicU64,
    pub compactions: AtomicU64,
    pub bytes_copied: AtomicU64,
    /// Files that were given up.
    pub(super) freed_files: AtomicU64,
    /// Room has run out, so the next round compacts whatever is worth anything.
    pub(super) pressed: AtomicBool,
    /// The positions of those who read the transitions.
    pub followers: Mutex<Vec<Weak<AtomicU64>>>,
}

#[derive(Default)]
enum Phase {
    #[default]
    Idle,
    Snapped(Snapshot),
    Copied(Moves),
    Compacted,
    /// The checkpoint is durable, and does not list these files.
    Written(Pins),
}

pub(super) struct Reclaimer {
    phase: Phase,
    pressed: bool,
    /// The last round left work that another would do.
    again: bool,
    /// The churn at the last round under pressure, which found all there was to find.
    squeezed: Option<Churn>,
    /// The segment in which the last checkpoint stands.
    checkpointed: u32,
    checkpoint_bytes: u64,
    /// What the catalog is known to hold.
    catalog: Vec<u8>,
    catalog_bytes: u64,
    next_archive: u32,
    /// Retired, but a reader may still hold them.
    retired: Vec<Arc<DataFile>>,
    rng: fastrand::Rng,
}

impl Reclaimer {
    pub fn new(listing: &Listing, checkpointed: u32, again: bool, rng: fastrand::Rng) -> Self {
        let size = |name| listing.get(&name).copied().unwrap_or(0);
        let last = listing
            .keys()
            .filter_map(|name| if let Name::Data(n) = name { Some(*n) } else { None })
            .max();
        Self {
            phase: Phase::Idle,
            pressed: false,
            again,
            squeezed: None,
            checkpointed,
            checkpoint_bytes: size(Name::Checkpoint),
            catalog: Vec::new(),
            catalog_bytes: size(Name::Catalog),
            next_archive: last.unwrap_or(0).saturating_add(1).max(FIRST_ARCHIVE),
            retired: Vec::new(),
            rng,
        }
    }

    /// The churn after which a checkpoint is due. It keeps checkpoints a small part of all writes.
    pub fn threshold(&self, space: &Space) -> u64 {
        space.sizes.checkpoint.max(4 * self.checkpoint_bytes)
    }
}

impl Core {
    fn churn(&self, inner: &super::Inner) -> Churn {
        Churn { appended: self.log.tail().appended(), freed: inner.state.freed_bytes }
    }

    /// Does the next phase of a round, if one is under way or due.
    pub(super) fn reclaim_step(&self) -> Result<(bool, Option<Instant>)> {
        let mut reclaimer = self.reclaimer.lock();
        self.log.check()?;
        let pinned = self.recycle_retired(&mut reclaimer)?;
        if matches!(reclaimer.phase, Phase::Idle) {
            let pressed =
                self.reclaimed.pressed.swap(false, Relaxed) && self.can_squeeze(&reclaimer, false);
            if !(pressed || reclaimer.again || self.is_due(&reclaimer)) {
                return Ok((false, pinned.then(|| Instant::now() + super::chores::REST)));
            }
            reclaimer.pressed = pressed || (reclaimer.again && reclaimer.pressed);
        }
        // The snapshot has reset the trigger. Without room, though, only new churn is worth a retry.
        let advanced = self.advance(&mut reclaimer);
        reclaimer.again |= matches!(advanced, Err(Error::Io { .. }));
        advanced.map(|()| (true, None))
    }

    fn is_due(&self, reclaimer: &Reclaimer) -> bool {
        let mut inner = self.look();
        let now = self.churn(&inner);
        inner.trigger.reset(now, reclaimer.threshold(&self.log.space))
    }

    /// Whether enough has happened since the last round under pressure to try another. A round
    /// costs as much as the index is large, so a producer that keeps trying must not cause many.
    fn can_squeeze(&self, reclaimer: &Reclaimer, desperate: bool) -> bool {
        let Some(squeezed) = reclaimer.squeezed else { return true };
        let enough = (self.log.space.segment_bytes() / 8).min(reclaimer.checkpoint_bytes);
        reclaimer.again
            || self.churn(&self.look()).since(squeezed) > if desperate { 0 } else { enough }
    }

    /// Reclaims what it can on behalf of a caller that found no room.
    pub(super) fn reclaim_under_pressure(&self, desperate: bool) -> Result<()> {
        let mut reclaimer = self.reclaimer.lock();
        self.log.check()?;
        self.finish_round(&mut reclaimer)?;
        self.recycle_retired(&mut reclaimer)?;
        if self.can_squeeze(&reclaimer, desperate) {
            self.whole_round(&mut reclaimer, true)
        } else {
            Ok(())
        }
    }

    /// Does a whole round now; with `only_if_due`, only if the background would.
    pub fn reclaim(&self, only_if_due: bool) -> Result<()> {
        let mut reclaimer = self.reclaimer.lock();
        self.log.check()?;
        self.finish_round(&mut reclaimer)?;
        if only_if_due && !self.is_due(&reclaimer) {
            return Ok(());
        }
        let result = self.whole_round(&mut reclaimer, false);
        self.crew.ring_if(true, super::Chore::Reclaim);
        result
    }

    /// Returns when no round is touching a file. The log has stopped, so none will again.
    pub(super) fn await_reclaimer(&self) {
        self.reclaimer.lock().phase = Phase::Idle;
    }

    fn whole_round(&self, reclaimer: &mut Reclaimer, pressed: bool) -> Result<()> {
        reclaimer.pressed = pressed;
        self.advance(reclaimer)?;
        self.finish_round(reclaimer)
    }

    fn finish_round(&self, reclaimer: &mut Reclaimer) -> Result<()> {
        while !matches!(reclaimer.phase, Phase::Idle) {
            self.advance(reclaimer)?;
        }
        Ok(())
    }

    /// Does one phase. After an error, the round is given up.
    fn advance(&self, reclaimer: &mut Reclaimer) -> Result<()> {
        reclaimer.phase = match std::mem::take(&mut reclaimer.phase) {
            Phase::Idle => {
                reclaimer.again = false;
                if reclaimer.pressed {
                    reclaimer.squeezed = Some(self.churn(&self.look()));
                }
                Phase::Snapped(self.snapshot(true)?)
            }
            Phase::Snapped(snapshot) => {
                let usage = compact::usage(&snapshot.image);
                match self.compact(reclaimer, &snapshot, &usage) {
                    Some(moves) => Phase::Copied(moves),
                    None => Phase::Written(self.write_checkpoint(reclaimer, snapshot, &usage)?),
                }
            }
            Phase::Copied(moves) => {
                for (queue, moves) in
                    moves.iter().flat_map(|(queue, all)| all.chunks(1024).map(move |m| (queue, m)))
                {
                    let mut inner = self.look();
                    inner.state.edit(*queue, |queue| queue.relocate(moves));
                    parking_lot::MutexGuard::unlock_fair(inner);
                    crate::bell::give_way();
                }
                Phase::Compacted
            }
            Phase::Compacted => {
                let snapshot = self.snapshot(true)?;
                let usage = compact::usage(&snapshot.image);
                Phase::Written(self.write_checkpoint(reclaimer, snapshot, &usage)?)
            }
            Phase::Written(unlisted) => {
                unlisted.iter().for_each(|file| self.log.files.remove(file.header.number));
                reclaimer.retired.extend(unlisted);
                self.recycle_retired(reclaimer)?;
                self.refill_reserve()?;
                self.refusing.store(false, Relaxed);
                Phase::Idle
            }
        };
        Ok(())
    }

    /// Copies the survivors of the files that are worth it. A failure only costs this chance.
    fn compact(
        &self,
        reclaimer: &mut Reclaimer,
        snapshot: &Snapshot,
        usage: &Usage,
    ) -> Option<Moves> {
        let space = &self.log.space;
        // Copies must leave the room for the checkpoint that makes them count, and some for the log.
        let leave = reserve_for(self.look().state.index_bytes) / 2 + space.step_bytes() as u64;
        let (allowance, effort, claim) = match reclaimer.pressed {
            true => (None, space.segment_bytes(), Claim::Upkeep { leave }),
            false => (Some(space.sizes.checkpoint), 2 * reclaimer.threshold(space), Claim::Growth),
        };
        let (victims, more) =
            compact::choose(snapshot, usage, reclaimer.checkpointed, allowance, effort);
        if victims.is_empty() {
            return None;
        }
        let mut archives = || {
            reclaimer.next_archive = reclaimer.next_archive.checked_add(1)?;
            Some((reclaimer.next_archive - 1, FileHeader::salt(&mut reclaimer.rng)))
        };
        match compact::copy(&self.log, snapshot, &victims, claim, &mut archives) {
            Ok((moves, bytes)) => {
                reclaimer.again = more;
                self.reclaimed.compactions.fetch_add(1, Relaxed);
                self.reclaimed.bytes_copied.fetch_add(bytes, Relaxed);
                Some(moves)
            }
            Err(error) => {
                // The dead files that this round retires may be the room that was lacking.
                let dead =
                    |file: &FileInfo| file.seal != 0 && !usage.contains_key(&file.header.number);
                match error {
                    Error::Full if reclaimer.pressed => {
                        reclaimer.again = snapshot.anchor.files.iter().any(dead)
                    }
                    Error::Full => self.reclaimed.pressed.store(true, Relaxed),
                    error => tracing::warn!(%error, "compaction failed"),
                }
                None
            }
        }
    }

    /// Recycles the retired files that no reader holds. Says whether any are left.
    fn recycle_retired(&self, reclaimer: &mut Reclaimer) -> Result<bool> {
        while let Some(index) =
            reclaimer.retired.iter().position(|file| Arc::strong_count(file) == 1)
        {
            let FileHeader { number, size, .. } = reclaimer.retired[index].header;
            match number {
                FIRST_ARCHIVE.. => self.log.space.remove(Name::Data(number), size.into())?,
                _ => self.log.space.recycle(Name::Data(number), size.into())?,
            }
            reclaimer.retired.swap_remove(index);
            self.reclaimed.freed_files.fetch_add(1, SeqCst);
        }
        Ok(!reclaimer.retired.is_empty())
    }
}

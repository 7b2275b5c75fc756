//! Checkpoints, and giving up the files that they make unnecessary.
//!
//! A round goes: take a snapshot; if some files are mostly dead, copy their survivors to an archive,
//! point the state at the copies and take a new snapshot; write the checkpoint; retire the files
//! that it does not list. Nothing is retired before that checkpoint and its name are durable, so a
//! crash at any point finds one checkpoint with all of its files.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;

use super::Core;
use super::compact::{self, Moves, Usage};
use crate::bell::{Mode, block_on};
use crate::log::files::{DataFile, FileInfo, Pins};
use crate::log::folder::{FIRST_ARCHIVE, Listing, Name};
use crate::log::frame::FileHeader;
use crate::log::sealed::SealedWriter;
use crate::log::space::Space;
use crate::state::image::{Anchor, Image, Part};
use crate::{Error, Position, Result, codec};

/// The state at one position of the log, with the files that it points into.
pub(crate) struct Snapshot {
    pub image: Image,
    pub anchor: Anchor,
    pub files: Pins,
}

/// Bytes appended to the log, and bytes that became garbage. Either makes a round worth its cost.
#[derive(Clone, Copy, Default)]
struct Churn {
    appended: i64,
    freed: i64,
}

/// Tells a change when to ring for a round.
#[derive(Default)]
pub(super) struct Trigger {
    last: Churn,
    threshold: i64,
    rung: bool,
}

impl Trigger {
    /// `behind` bytes of log already follow the checkpoint.
    pub fn new(behind: u64, threshold: u64) -> Self {
        let last = Churn { appended: -(behind as i64), freed: 0 };
        Self { last, threshold: threshold as i64, rung: false }
    }

    fn churn(&self, appended: u64, freed: u64) -> i64 {
        (appended as i64 - self.last.appended).max(freed as i64 - self.last.freed)
    }

    #[inline]
    pub fn fires(&mut self, appended: u64, freed: u64) -> bool {
        self.churn(appended, freed) >= self.threshold && !std::mem::replace(&mut self.rung, true)
    }
}

/// What others need to know, or to tell, while a round is under way.
#[derive(Default)]
pub(crate) struct Shared {
    pub checkpoints: AtomicU64,
    pub compactions: AtomicU64,
    pub bytes_copied: AtomicU64,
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
    squeezed: Option<(u64, u64)>,
    /// The segment in which the last checkpoint stands.
    checkpointed: u32,
    checkpoint_bytes: u64,
    catalog: (Vec<u8>, u64),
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
            catalog: (Vec::new(), size(Name::Catalog)),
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

/// Writes a checkpoint or a catalog under `name`, in place of one of `replaced` bytes.
pub(crate) fn write_parts(
    space: &Space,
    (name, replaced): (Name, u64),
    salt: u64,
    parts: impl Iterator<Item = Part>,
) -> Result<u64> {
    let mut writer = SealedWriter::create(space, Name::Draft, salt, Position::default())?;
    for part in parts {
        writer.append(&part);
        writer.end_full_frame()?;
    }
    Ok(writer.finish(name, replaced)?.header.size.into())
}

impl Core {
    /// Takes a snapshot, and waits until the log is durable up to it.
    pub fn snapshot(&self, starts_round: bool) -> Result<Snapshot> {
        let mut inner = self.look();
        let mut tail = self.log.tail();
        tail.end_frame();
        let (position, appended, files) = (tail.end(), tail.appended(), self.log.files.all());
        let infos = files.iter().map(|file| file.info()).collect();
        drop(tail);
        if starts_round {
            inner.trigger.last =
                Churn { appended: appended as i64, freed: inner.state.freed_bytes as i64 };
        }
        let image = inner.state.image();
        drop(inner);
        self.log.check()?;
        block_on(self.log.wait_durable(position, Mode::Blocking))?;
        Ok(Snapshot {
            image,
            anchor: Anchor { position, epoch: self.log.epoch(), files: infos },
            files,
        })
    }

    fn churn(&self) -> (i64, (u64, u64)) {
        let inner = self.look();
        let totals = (self.log.tail().appended(), inner.state.freed_bytes);
        (inner.trigger.churn(totals.0, totals.1), totals)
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
        self.advance(&mut reclaimer).map(|()| (true, None))
    }

    fn is_due(&self, reclaimer: &Reclaimer) -> bool {
        let threshold = reclaimer.threshold(&self.log.space) as i64;
        let mut inner = self.look();
        (inner.trigger.threshold, inner.trigger.rung) = (threshold, false);
        inner.trigger.churn(self.log.tail().appended(), inner.state.freed_bytes) >= threshold
    }

    /// Whether enough has happened since the last round under pressure to try another. A round
    /// costs as much as the index is large, so a producer that keeps trying must not cause many.
    fn can_squeeze(&self, reclaimer: &Reclaimer, desperate: bool) -> bool {
        let Some((appended, freed)) = reclaimer.squeezed else { return true };
        let (_, now) = self.churn();
        let enough = (self.log.space.segment_bytes() / 8).min(reclaimer.checkpoint_bytes);
        reclaimer.again
            || (now.0 - appended) + (now.1 - freed) >= if desperate { 1 } else { enough.max(1) }
    }

    /// Reclaims on behalf of a caller that found no room. Says whether trying again is worth it.
    pub(super) fn reclaim_under_pressure(&self, desperate: bool) -> Result<bool> {
        let mut reclaimer = self.reclaimer.lock();
        self.log.check()?;
        let before = (self.reclaimed.checkpoints.load(Relaxed), reclaimer.retired.len());
        let result = self.finish_round(&mut reclaimer).and_then(|()| {
            self.recycle_retired(&mut reclaimer)?;
            if self.can_squeeze(&reclaimer, desperate) {
                self.whole_round(&mut reclaimer, true)
            } else {
                Ok(())
            }
        });
        match result {
            Ok(()) | Err(Error::Full) => {
                Ok(before != (self.reclaimed.checkpoints.load(Relaxed), reclaimer.retired.len()))
            }
            Err(error) => Err(error),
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
                    reclaimer.squeezed = Some(self.churn().1);
                }
                Phase::Snapped(self.snapshot(true)?)
            }
            Phase::Snapped(snapshot) => {
                let usage = compact::usage(&snapshot.image);
                match self.compact(reclaimer, &snapshot, &usage) {
                    Some(moves) => Phase::Copied(moves),
                    None => self.write_checkpoint(reclaimer, snapshot, &usage)?,
                }
            }
            Phase::Copied(moves) => {
                for (queue, moves) in
                    moves.iter().flat_map(|(queue, all)| all.chunks(1024).map(move |m| (queue, m)))
                {
                    let mut inner = self.look();
                    inner.state.edit(*queue, |queue| queue.relocate(moves));
                    parking_lot::MutexGuard::unlock_fair(inner);
                }
                Phase::Compacted
            }
            Phase::Compacted => {
                let snapshot = self.snapshot(true)?;
                let usage = compact::usage(&snapshot.image);
                self.write_checkpoint(reclaimer, snapshot, &usage)?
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
        let (allowance, effort) = match reclaimer.pressed {
            true => (None, space.segment_bytes()),
            false => (Some(space.sizes.checkpoint), 2 * reclaimer.threshold(space)),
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
        match compact::copy(&self.log, snapshot, &victims, &mut archives) {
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
                reclaimer.again = reclaimer.pressed
                    && matches!(error, Error::Full)
                    && snapshot.anchor.files.iter().any(dead);
                tracing::warn!(%error, "compaction failed");
                None
            }
        }
    }

    fn write_checkpoint(
        &self,
        reclaimer: &mut Reclaimer,
        snapshot: Snapshot,
        usage: &Usage,
    ) -> Result<Phase> {
        let Snapshot { image, mut anchor, files } = snapshot;
        let (space, position) = (&self.log.space, anchor.position);
        let from = if reclaimer.pressed { position.file() } else { self.followed_from(&anchor) };
        let needed =
            |number: u32| usage.contains_key(&number) || (from..FIRST_ARCHIVE).contains(&number);
        anchor.files.retain(|file| needed(file.header.number));

        // Repair needs the queues' names, which the segments about to go may be the last to hold.
        let mut catalog = Vec::new();
        image.catalog().for_each(|part| codec::encode(&part, &mut catalog));
        if catalog != reclaimer.catalog.0 {
            let salt = FileHeader::salt(&mut reclaimer.rng);
            reclaimer.catalog = (
                catalog,
                write_parts(space, (Name::Catalog, reclaimer.catalog.1), salt, image.catalog())?,
            );
            // Both go through one draft, whose name must not lead to the catalog after a power cut.
            space.folder.sync().inspect_err(|_| reclaimer.catalog.0.clear())?;
        }
        let (target, salt) =
            ((Name::Checkpoint, reclaimer.checkpoint_bytes), FileHeader::salt(&mut reclaimer.rng));
        reclaimer.checkpoint_bytes = write_parts(space, target, salt, image.checkpoint(anchor))?;
        space.folder.sync()?;
        reclaimer.checkpointed = position.file();
        self.reclaimed.checkpoints.fetch_add(1, Relaxed);
        tracing::debug!(%position, bytes = reclaimer.checkpoint_bytes, "wrote a checkpoint");
        Ok(Phase::Written(files.into_iter().filter(|file| !needed(file.header.number)).collect()))
    }

    /// The first segment to keep for readers of the transitions. They may hold back as much log
    /// as lies between two checkpoints, twice over.
    fn followed_from(&self, anchor: &Anchor) -> u32 {
        let mut followers = self.reclaimed.followers.lock();
        followers.retain(|follower| follower.strong_count() > 0);
        let positions =
            followers.iter().filter_map(Weak::upgrade).map(|at| Position(at.load(Relaxed)));
        let segments: BTreeMap<_, _> =
            anchor.files.iter().map(|file| (file.header.number, file.header.size)).collect();
        let within_reach = |first: &u32| {
            let behind = segments
                .range(*first..anchor.position.file().max(*first))
                .map(|(_, size)| u64::from(*size));
            segments.contains_key(first)
                && behind.sum::<u64>() <= 2 * self.log.space.sizes.checkpoint
        };
        positions.map(Position::file).filter(within_reach).fold(anchor.position.file(), u32::min)
    }

    /// Recycles the retired files that no reader holds. Says whether any are left.
    fn recycle_retired(&self, reclaimer: &mut Reclaimer) -> Result<bool> {
        while let Some(index) =
            reclaimer.retired.iter().position(|file| Arc::strong_count(file) == 1)
        {
            let FileHeader { number, size, .. } = reclaimer.retired.swap_remove(index).header;
            match number {
                FIRST_ARCHIVE.. => self.log.space.remove(Name::Data(number), size.into())?,
                _ => self.log.space.recycle(Name::Data(number), size.into())?,
            }
        }
        Ok(!reclaimer.retired.is_empty())
    }
}

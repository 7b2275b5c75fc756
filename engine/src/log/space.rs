//! Disk space: the budget, the spare segments and the reserve.
//!
//! A file gets its room before anything that depends on it is decided, so running out is never a
//! failed write. The reserve is an empty file that holds room back from new messages, and gives it
//! up to the work that drains the store. The budget and a full volume look the same from here.

use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use super::folder::{Folder, Handle, Listing, Name};
use super::mark::MARK_BYTES;
use crate::disk::Access;
use crate::{Error, Result};

const FIRST_SEGMENT_BYTES: u64 = 256 << 10;
/// The least that the reserve holds, and that a bounded step may write.
const STEP_BYTES: u64 = 16 << 10;

/// Whether work may eat into the reserve.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Claim {
    /// It adds to the store, so it may not.
    Growth,
    /// It leases, settles or reclaims, so it may, as long as it leaves this many bytes.
    Upkeep { leave: u64 },
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Sizes {
    pub budget: Option<u64>,
    pub max_segment: u64,
    /// The least log between two checkpoints.
    pub checkpoint: u64,
}

pub(crate) struct Space {
    pub folder: Arc<Folder>,
    pub sizes: Sizes,
    /// A store that is opened over its budget may stay at that size while it drains.
    upkeep_ceiling: u64,
    used: AtomicU64,
    reserve: AtomicU64,
    /// The part of the reserve that does not depend on the number of messages.
    reserve_base: AtomicU64,
    /// Spare segments with their sizes. The lock also orders every change of a file's size.
    spares: Mutex<Vec<(u32, u64)>>,
    last_spare: AtomicU32,
    pub recycled: AtomicU64,
}

impl Space {
    pub fn new(folder: Arc<Folder>, sizes: Sizes, listing: &Listing) -> Self {
        let others = listing.iter().filter(|(name, _)| **name != Name::Mark);
        let used = others.map(|(_, size)| size).sum::<u64>() + MARK_BYTES as u64;
        let spares = listing.iter().filter_map(|(name, size)| match name {
            Name::Spare(number) => Some((*number, *size)),
            _ => None,
        });
        let space = Self {
            folder,
            sizes,
            upkeep_ceiling: sizes.budget.map_or(u64::MAX, |budget| budget.max(used)),
            used: used.into(),
            reserve: listing.get(&Name::Reserve).copied().unwrap_or(0).into(),
            reserve_base: 0.into(),
            last_spare: spares.clone().map(|(number, _)| number).max().unwrap_or(0).into(),
            spares: Mutex::new(spares.collect()),
            recycled: 0.into(),
        };
        space.reserve_base.store(space.wanted_base(), Relaxed);
        space
    }

    pub fn used(&self) -> u64 {
        self.used.load(Relaxed)
    }

    /// The size of a new segment. It follows the store's, so a small store stays small and a small
    /// volume is never asked for more than it has shown that it can give.
    pub fn segment_bytes(&self) -> u64 {
        ((self.used() / 8).max(FIRST_SEGMENT_BYTES) & !4095).min(self.sizes.max_segment)
    }

    /// The most that one step of a long job should write, so that the reserve can carry it.
    pub fn step_bytes(&self) -> usize {
        (self.segment_bytes() / 4).max(STEP_BYTES) as usize
    }

    /// Room for the survivors of one segment, and as much again for the log.
    fn wanted_base(&self) -> u64 {
        (2 * self.segment_bytes()).max(4 * STEP_BYTES)
    }

    /// How much of the reserve is there, in percent, for an index that needs `index_bytes` of it.
    pub fn reserve_percent(&self, index_bytes: u64) -> u64 {
        let (held, needed) =
            (self.reserve.load(Relaxed), self.reserve_base.load(Relaxed) + index_bytes);
        if held >= needed { 100 } else { held * 100 / needed }
    }

    /// Brings the reserve to its proper size.
    pub fn hold_reserve(&self, index_bytes: u64) -> Result<()> {
        let mut spares = self.spares.lock();
        let base = self.wanted_base();
        let needed = base + index_bytes;
        if !(needed..=needed + needed / 4).contains(&self.reserve.load(Relaxed)) {
            let (file, mut held) = self.open_reserve()?;
            // Some more than is needed, so that a growing backlog seldom comes here. Failing that,
            // whatever fits, or another program on the volume would take it.
            let missing = needed.saturating_sub(held);
            let smaller = [1, 2, 4, 8].map(|part| held + missing / part);
            for size in [needed + needed / 8].into_iter().chain(smaller) {
                match self.resize_with(&mut spares, &file, held, size, Claim::Growth) {
                    Err(Error::Full) => continue,
                    resized => resized?,
                }
                held = size;
                break;
            }
            self.reserve.store(held, Relaxed);
            if held < needed {
                return Err(Error::Full);
            }
        }
        self.reserve_base.store(base, Relaxed);
        Ok(())
    }

    fn open_reserve(&self) -> Result<(Handle, u64)> {
        let (file, size) = self.open(Name::Reserve, self.reserve.load(Relaxed))?;
        self.reserve.store(size, Relaxed);
        Ok((file, size))
    }

    /// Opens or creates a file that holds no data, and gives its real size. An operator who needs
    /// room may have deleted it.
    pub fn open(&self, name: Name, expected: u64) -> Result<(Handle, u64)> {
        let file = self.folder.file(name, Access::Create).map_err(full_if_no_space)?;
        let size = file.size()?;
        self.account(expected, size);
        Ok((file, size))
    }

    /// Changes the size of a file from `from` to `to`.
    pub fn resize(&self, file: &Handle, from: u64, to: u64, claim: Claim) -> Result<()> {
        self.resize_with(&mut self.spares.lock(), file, from, to, claim)
    }

    fn resize_with(
        &self,
        spares: &mut Vec<(u32, u64)>,
        file: &Handle,
        from: u64,
        to: u64,
        claim: Claim,
    ) -> Result<()> {
        let ceiling = match claim {
            Claim::Growth => self.sizes.budget.unwrap_or(u64::MAX),
            Claim::Upkeep { .. } => self.upkeep_ceiling,
        };
        loop {
            if to <= from || self.used() + (to - from) <= ceiling {
                match file.resize(to).map_err(full_if_no_space) {
                    Err(Error::Full) if to > from => {}
                    resized => return resized.map(|()| self.account(from, to)),
                }
            }
            let held = self.reserve.load(Relaxed);
            if let Some(&(number, size)) = spares.last() {
                self.remove(Name::Spare(number), size)?;
                spares.pop();
            } else if let Claim::Upkeep { leave } = claim
                && held > leave
            {
                let (reserve, held) = self.open_reserve()?;
                let left = held.saturating_sub((to - from).max(4096)).max(leave).min(held);
                reserve.resize(left)?;
                self.reserve.store(left, Relaxed);
                self.account(held, left);
            } else {
                return Err(Error::Full);
            }
        }
    }

    /// Notes that a file went from `from` bytes to `to`.
    pub fn account(&self, from: u64, to: u64) {
        let _ =
            self.used.fetch_update(Relaxed, Relaxed, |used| Some((used + to).saturating_sub(from)));
    }

    pub fn remove(&self, name: Name, size: u64) -> Result<()> {
        match self.folder.remove(name) {
            Err(error) if !error.is_io(ErrorKind::NotFound) => return Err(error),
            _ => self.account(size, 0),
        }
        Ok(())
    }

    fn new_spare(&self) -> u32 {
        self.last_spare.fetch_add(1, Relaxed).wrapping_add(1)
    }

    /// A spare segment with its size, of `size` or more if there is one. Failing any, the name for
    /// a new one.
    pub fn take_spare(&self, size: u64) -> (Name, u64) {
        let mut spares = self.spares.lock();
        let best = (0..spares.len()).max_by_key(|&index| spares[index].1.min(size));
        let (number, size) =
            best.map_or_else(|| (self.new_spare(), 0), |at| spares.swap_remove(at));
        (Name::Spare(number), size)
    }

    /// Gives up a segment that nothing needs any more. Overwriting a file is far cheaper than
    /// growing one, so enough of them are kept to last from one checkpoint to the next.
    pub fn recycle(&self, name: Name, size: u64) -> Result<()> {
        let mut spares = self.spares.lock();
        let kept: u64 = spares.iter().map(|(_, size)| size).sum();
        let usual = self.segment_bytes();
        if size < usual / 4 || kept + size > self.sizes.checkpoint + 2 * self.sizes.max_segment {
            return self.remove(name, size);
        }
        let number = self.new_spare();
        self.folder.rename(name, Name::Spare(number))?;
        spares.push((number, size));
        Ok(())
    }
}

pub(super) fn full_if_no_space(error: Error) -> Error {
    if error.is_io(ErrorKind::StorageFull) { Error::Full } else { error }
}

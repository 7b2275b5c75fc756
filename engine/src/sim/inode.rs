//! One file: what reads see, what is stored, and the changes that lie between the two.

use std::collections::{BTreeSet, VecDeque};

use fastrand::Rng;

const SECTOR_BYTES: usize = 512;

#[derive(Clone)]
enum Change {
    Length(usize),
    /// Lies within the length: a write that grows the file follows its own `Length`.
    Bytes(usize, Vec<u8>),
}

#[derive(Clone, Default)]
pub(super) struct Inode {
    cached: Vec<u8>,
    stored: Vec<u8>,
    unsynced: VecDeque<(u64, Change)>,
    version: u64,
    pub handles: usize,
}

impl Inode {
    pub fn bytes(&self) -> &[u8] {
        &self.cached
    }

    /// Counts changes, so that a sync can cover just those that came before it began.
    pub fn version(&self) -> u64 {
        self.version
    }

    pub fn resize(&mut self, length: usize) {
        self.cached.resize(length, 0);
        self.note(Change::Length(length));
    }

    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        if bytes.is_empty() {
            return;
        }
        if offset + bytes.len() > self.cached.len() {
            self.resize(offset + bytes.len());
        }
        copy_clipped(&mut self.cached, offset, bytes);
        self.note(Change::Bytes(offset, bytes.to_vec()));
    }

    fn note(&mut self, change: Change) {
        self.version += 1;
        self.unsynced.push_back((self.version, change));
    }

    /// Makes `bytes` the whole content, both cached and stored.
    pub fn replace(&mut self, bytes: &[u8]) {
        self.cached = bytes.to_vec();
        self.stored = bytes.to_vec();
        self.unsynced.clear();
    }

    pub fn sync(&mut self, version: u64) {
        while let Some((_, change)) = self.unsynced.pop_front_if(|(at, _)| *at <= version) {
            match change {
                Change::Length(length) => self.stored.resize(length, 0),
                Change::Bytes(offset, bytes) => copy_clipped(&mut self.stored, offset, &bytes),
            }
        }
    }

    /// As Linux does after a failed write-back: the pages count as clean and stay readable.
    pub fn fail_sync(&mut self, version: u64) {
        self.unsynced.retain(|(at, change)| *at > version || matches!(change, Change::Length(_)));
    }

    pub fn power_cut(&mut self, rng: &mut Rng) {
        let keep = survival_rate(rng);
        // A sector is written back whole, so it cannot hold a later write without an earlier one.
        let mut stale = BTreeSet::new();
        for (_, change) in self.unsynced.drain(..) {
            let (mut offset, bytes) = match change {
                Change::Bytes(offset, bytes) => (offset, bytes),
                Change::Length(length) => {
                    if rng.f32() < keep {
                        self.stored.resize(length, 0);
                    }
                    continue;
                }
            };
            let (head, rest) =
                bytes.split_at(bytes.len().min(SECTOR_BYTES - offset % SECTOR_BYTES));
            for piece in [head].into_iter().chain(rest.chunks(SECTOR_BYTES)) {
                let sector = offset / SECTOR_BYTES;
                if !stale.contains(&sector) {
                    let kept = if rng.f32() < keep {
                        0..piece.len()
                    } else {
                        stale.insert(sector);
                        match rng.u8(..8) {
                            0 if keep > 0.0 => 0..rng.usize(..piece.len()),
                            1 if keep > 0.0 => rng.usize(..piece.len())..piece.len(),
                            _ => 0..0,
                        }
                    };
                    copy_clipped(&mut self.stored, offset + kept.start, &piece[kept]);
                }
                offset += piece.len();
            }
        }
        self.cached.clone_from(&self.stored);
    }
}

/// The share of unsynced changes that a power cut keeps. One fixed rate would almost never give
/// the telling cases: nothing kept, everything kept, and everything but one.
pub(super) fn survival_rate(rng: &mut Rng) -> f32 {
    [0.0, 0.0, 0.2, 0.5, 0.5, 0.8, 0.95, 1.0][rng.usize(..8)]
}

fn copy_clipped(target: &mut [u8], offset: usize, bytes: &[u8]) {
    if let Some(room) = target.get_mut(offset..) {
        let count = bytes.len().min(room.len());
        room[..count].copy_from_slice(&bytes[..count]);
    }
}

//! Making room for a command that stopped for it.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::{Chore, Core};
use crate::decide::{Need, reserve_for};
use crate::log::space::Claim;
use crate::{Error, Result};

/// For work that can wait until there is room.
pub(super) fn unless_full(result: Result<()>) -> Result<()> {
    result.or_else(|error| if matches!(error, Error::Full) { Ok(()) } else { Err(error) })
}

impl Core {
    /// Tries, in order: free space; for upkeep, the reserve; and reclaiming garbage right away.
    pub(super) fn make_room(&self, need: Need) -> Result<()> {
        let grows = need.claim == Claim::Growth;
        loop {
            let progress = self.reclaimed.progress.load(SeqCst);
            let mut provided =
                self.log.provide(need.bytes, Claim::Growth, grows.then_some(need.reserve));
            if !grows && matches!(provided, Err(Error::Full)) {
                provided = self.log.provide(need.bytes, Claim::Upkeep, None);
                self.reclaimed.pressed.store(true, Relaxed);
                self.crew.ring_if(true, Chore::Reclaim);
            }
            let full = matches!(provided, Err(Error::Full));
            if full {
                unless_full(self.reclaim_under_pressure(!grows))?;
                // The background may have got there first.
                if self.reclaimed.progress.load(SeqCst) != progress {
                    continue;
                }
            }
            if grows && self.refusing.swap(full, Relaxed) != full && full {
                tracing::warn!(store = %self.log.files.folder.path.display(), "the store is full");
            }
            return provided;
        }
    }

    /// Brings the reserve to its proper size, if there is room for that.
    pub(super) fn refill_reserve(&self) -> Result<()> {
        let reserve = reserve_for(self.look().state.index_bytes);
        unless_full(self.log.space.hold_reserve(reserve))
    }

    pub fn is_full(&self) -> bool {
        let reserve = reserve_for(self.look().state.index_bytes);
        self.refusing.load(Relaxed) || self.log.space.reserve_percent(reserve) < 100
    }
}

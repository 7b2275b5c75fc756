//! Making room for a command that stopped for it.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::{Chore, Core};
use crate::bell::Mode;
use crate::decide::{Need, reserve_for};
use crate::log::space::Claim;
use crate::{Error, Result};

/// The most rounds of reclaiming that one caller waits for, however much each of them frees.
const ROUNDS: u32 = 32;

/// For work that can wait until there is room.
pub(super) fn unless_full(result: Result<()>) -> Result<()> {
    result.or_else(|error| if matches!(error, Error::Full) { Ok(()) } else { Err(error) })
}

impl Core {
    pub(super) async fn wait_for_room(&self, mode: Mode, need: Need) -> Result<()> {
        self.log.hurry();
        self.offload(mode, Chore::Provision, move |core| core.make_room(need)).await
    }

    /// Tries, in order: free space; for upkeep, the reserve; and reclaiming garbage right away.
    pub(super) fn make_room(&self, need: Need) -> Result<()> {
        let hopeless = self.log.space.sizes.budget.is_some_and(|budget| need.bytes as u64 > budget);
        let mut rounds = if hopeless { 0 } else { ROUNDS };
        loop {
            let freed = self.reclaimed.freed_files.load(SeqCst);
            // The room for one checkpoint goes last, as only a checkpoint can free any more.
            let provided = self.provide(need, if rounds > 0 { need.reserve / 2 } else { 0 });
            let full = matches!(provided, Err(Error::Full));
            if !full || rounds == 0 {
                if need.grows && self.refusing.swap(full, Relaxed) != full && full {
                    tracing::warn!(store = %self.log.files.folder.path.display(), "the store is full");
                }
                return provided;
            }
            unless_full(self.reclaim_under_pressure(!need.grows))?;
            rounds = if self.reclaimed.freed_files.load(SeqCst) == freed { 0 } else { rounds - 1 };
        }
    }

    fn provide(&self, need: Need, leave: u64) -> Result<()> {
        match self.log.provide(need.bytes, Claim::Growth, need.grows.then_some(need.reserve)) {
            Err(Error::Full) if !need.grows => {
                self.reclaimed.pressed.store(true, Relaxed);
                self.crew.ring_if(true, Chore::Reclaim);
                self.log.provide(need.bytes, Claim::Upkeep { leave }, None)
            }
            provided => provided,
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

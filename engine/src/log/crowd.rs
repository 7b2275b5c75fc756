//! Letting callers gather before a commit.
//!
//! Those whom a commit confirms tend to come straight back. A commit that starts without them is
//! half empty, and they then wait for two. So the next one waits while they are coming, and no
//! longer. A lone caller never waits.

use std::time::{Duration, Instant};

/// The most spells that one commit waits.
const SPELLS: u32 = 4;
/// After waiting in vain, this many commits do not wait.
const REST: u32 = 8;

/// The callers who are expected back.
#[derive(Default)]
pub(super) struct Crowd {
    expected: usize,
    pub arrivals: u64,
    resting: u32,
}

/// The wait before one commit.
pub(super) struct Gathering {
    spell: Duration,
    /// The end of the commit before, from which the first spell counts.
    since: Instant,
    spells: u32,
    arrivals: u64,
}

impl Gathering {
    /// For the commit after one that has just ended.
    pub fn new(spell: Duration) -> Self {
        Self { spell, since: Instant::now(), spells: 0, arrivals: 0 }
    }
}

impl Crowd {
    pub fn expect(&mut self, callers: usize) {
        self.expected += callers;
    }

    pub fn is_expected(&self) -> bool {
        self.expected > 0
    }

    /// Says whether this caller was the last one expected.
    pub fn arrive(&mut self) -> bool {
        self.arrivals += 1;
        let last = self.expected == 1;
        self.expected = self.expected.saturating_sub(1);
        last
    }

    /// Until when a commit for `present` callers should wait for more, if at all.
    pub fn wait_until(&mut self, gathering: &mut Gathering, present: usize) -> Option<Instant> {
        let came = std::mem::replace(&mut gathering.arrivals, self.arrivals) != self.arrivals;
        if self.expected == 0 || (gathering.spells > 0 && came && present >= self.expected) {
            // The rest keep the cores busy while the disk works.
            return None;
        }
        let now = Instant::now();
        let until = if gathering.spells == 0 { gathering.since } else { now } + gathering.spell;
        let wanted = match gathering.spells {
            0 => self.resting == 0 && until > now,
            spells => came && spells < SPELLS,
        };
        if wanted {
            gathering.spells += 1;
            return Some(until);
        }
        let in_vain = gathering.spells == 1 && !came;
        self.resting = if in_vain { REST } else { self.resting.saturating_sub(1) };
        self.expected = 0;
        None
    }
}

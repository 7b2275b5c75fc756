//! When a round of reclaiming is worth its cost.

/// Running totals of the bytes appended to the log, and of those that became garbage.
#[derive(Clone, Copy, Default)]
pub(crate) struct Churn {
    pub appended: u64,
    pub freed: u64,
}

impl Churn {
    pub fn since(self, earlier: Self) -> u64 {
        self.appended.wrapping_sub(earlier.appended).max(self.freed - earlier.freed)
    }
}

/// Tells a change when to ring for a round.
pub(crate) struct Trigger {
    /// At the last round.
    pub last: Churn,
    threshold: u64,
    rung: bool,
}

impl Trigger {
    /// `behind` bytes of log already follow the checkpoint.
    pub fn new(behind: u64, threshold: u64) -> Self {
        Self { last: Churn { appended: behind.wrapping_neg(), freed: 0 }, threshold, rung: false }
    }

    #[inline]
    pub fn fires(&mut self, now: Churn) -> bool {
        now.since(self.last) >= self.threshold && !std::mem::replace(&mut self.rung, true)
    }

    /// Says whether a round is due, and if none is, has `fires` say when one becomes so.
    pub fn reset(&mut self, now: Churn, threshold: u64) -> bool {
        (self.threshold, self.rung) = (threshold, false);
        now.since(self.last) >= threshold
    }
}

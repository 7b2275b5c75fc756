//! Letting callers gather before a commit.
//!
//! Those whom a commit confirms tend to come straight back. A commit that starts without them is
//! half empty, and they then wait for two. So the next one waits for them, but only until a
//! deadline that counts from the end of the last. A lone caller never waits.

use std::time::{Duration, Instant};

use parking_lot::MutexGuard;

use super::Log;
use super::commit::Waiting;
use crate::bell::yield_now;

/// A shorter wait is spent yielding, as sleeping and waking would take much of it.
const BRIEF: Duration = Duration::from_micros(150);
/// After a wait in which nobody came, this many commits do not wait.
const REST: u32 = 8;

#[derive(Default)]
pub(super) struct Crowd {
    /// The callers who were woken and have not come back.
    pub expected: usize,
    arrivals: u64,
    resting: u32,
}

impl Log {
    pub(super) fn arrive(&self, crowd: &mut Crowd) {
        if crowd.expected == 1 {
            self.gathered.notify_all();
        }
        crowd.expected = crowd.expected.saturating_sub(1);
        crowd.arrivals += 1;
    }

    /// Waits for the callers who are expected.
    pub(super) fn gather(&self, mut waiting: MutexGuard<Waiting>, until: Option<Instant>) {
        let Crowd { expected: 1.., arrivals: before, resting } = waiting.crowd else { return };
        let until = until.filter(|until| resting == 0 && *until > Instant::now());
        while let Some(left) = until.and_then(|until| until.checked_duration_since(Instant::now()))
            && waiting.crowd.expected > 0
        {
            let arrivals = || self.waiting.lock().crowd.arrivals;
            if left > BRIEF || !MutexGuard::unlocked(&mut waiting, || yield_now(arrivals)) {
                self.gathered.wait_while_for(&mut waiting, |now| now.crowd.expected > 0, left);
            }
        }
        let crowd = &mut waiting.crowd;
        let in_vain = until.is_some() && crowd.arrivals == before;
        crowd.resting = if in_vain { REST } else { resting.saturating_sub(1) };
        crowd.expected = 0;
    }
}

//! The callers who wait for one kind of commit, and letting them gather before it.
//!
//! Those whom a commit confirms tend to come straight back. A commit that starts without them is
//! half empty, and they then wait for two. So the next one waits for them, but only until a
//! deadline that counts from the end of the last. A lone caller never waits.

use std::task::Waker;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;

use super::Log;
use super::commit::Waiting;
use crate::Position;
use crate::bell::{Mode, yield_now};

/// A shorter wait is spent yielding, as sleeping and waking would take much of it.
const BRIEF: Duration = Duration::from_micros(150);
/// After a wait in which nobody came, this many commits do not wait.
const REST: u32 = 8;

pub(super) struct Waiter {
    pub target: Position,
    pub waker: Waker,
    pub mode: Mode,
    /// It waits for a change of its own. One that waits for another's adds nothing to a commit.
    pub commits: bool,
}

#[derive(Default)]
pub(super) struct Line {
    pub waiters: Vec<Waiter>,
    /// The callers whom the last commit woke, and who have not come back.
    expected: usize,
    until: Option<Instant>,
    arrivals: u64,
    resting: u32,
}

impl Line {
    pub fn take_reached(&mut self, reached: Position) -> Vec<Waiter> {
        self.waiters.extract_if(.., |waiter| waiter.target <= reached).collect()
    }

    /// Has the next commit wait for as many callers, or until then.
    pub fn expect(&mut self, callers: usize, until: Instant) {
        (self.expected, self.until) = (callers, Some(until));
    }
}

impl Log {
    pub(super) fn arrive(&self, line: &mut Line) {
        if line.expected == 1 {
            self.gathered.notify_all();
        }
        line.expected = line.expected.saturating_sub(1);
        line.arrivals += 1;
    }

    /// Waits for the callers whom `line` expects.
    pub(super) fn gather(
        &self,
        mut waiting: MutexGuard<Waiting>,
        line: fn(&mut Waiting) -> &mut Line,
    ) {
        let Line { expected: 1.., until, arrivals: before, resting, .. } = *line(&mut waiting)
        else {
            return;
        };
        let until = until.filter(|until| resting == 0 && *until > Instant::now());
        let expects = |waiting: &mut Waiting| line(waiting).expected > 0;
        while let Some(left) = until.and_then(|until| until.checked_duration_since(Instant::now()))
            && expects(&mut waiting)
        {
            let arrivals = || line(&mut self.waiting.lock()).arrivals;
            if left > BRIEF || !MutexGuard::unlocked(&mut waiting, || yield_now(arrivals)) {
                self.gathered.wait_while_for(&mut waiting, expects, left);
            }
        }
        let line = line(&mut waiting);
        let in_vain = until.is_some() && line.arrivals == before;
        line.resting = if in_vain { REST } else { resting.saturating_sub(1) };
        line.expected = 0;
    }
}

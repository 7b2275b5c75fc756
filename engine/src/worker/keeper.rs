//! Keeps the leases of running handlers alive, and ends those whose handler takes too long.
//!
//! It has a thread of its own, so a busy executor cannot cost a lease. It sleeps until the next
//! thing falls due; a quick handler comes and goes without waking it.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::{Failure, Stopper, Worker};
use crate::{Error, Lease, Queue, Result, Token};

/// Messages also leave by TTL, purge and other consumers, none of which the worker sees.
const EMPTY_CHECK_INTERVAL: Duration = Duration::from_millis(10);
/// The wait after the store has refused to renew or end a lease that still holds.
const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// All times are real, and counted from `started`.
pub(super) struct Keeper {
    queue: Queue,
    stopper: Stopper,
    timeout: Duration,
    until_empty: bool,
    started: Instant,
    schedule: Mutex<Schedule>,
    changed: Condvar,
}

#[derive(Default)]
struct Schedule {
    running: HashMap<Token, Times>,
    /// No later than anything in `running` falls due.
    wake_at: Duration,
    dismissed: bool,
}

#[derive(Clone, Copy)]
struct Times {
    renew_at: Duration,
    give_up_at: Duration,
}

impl Times {
    fn due_at(self) -> Duration {
        self.renew_at.min(self.give_up_at)
    }
}

/// Renewing after a third of the time leaves two thirds for a stall.
fn renewal_time(now: Duration, remaining: Duration) -> Duration {
    now.saturating_add((remaining / 3).max(Duration::from_millis(1)))
}

impl Keeper {
    pub(super) fn new(worker: &Worker) -> Self {
        Self {
            queue: worker.queue.clone(),
            stopper: worker.stopper(),
            timeout: worker.timeout,
            until_empty: worker.until_empty,
            started: Instant::now(),
            schedule: Mutex::default(),
            changed: Condvar::new(),
        }
    }

    pub(super) fn watch(&self, lease: &Lease) {
        let now = self.started.elapsed();
        let remaining = lease.deadline().duration_since(self.queue.store().now());
        let times = Times {
            renew_at: renewal_time(now, remaining.unwrap_or_default()),
            give_up_at: now.saturating_add(self.timeout),
        };
        let mut schedule = self.schedule.lock();
        schedule.running.insert(lease.token(), times);
        if times.due_at() < schedule.wake_at {
            schedule.wake_at = times.due_at();
            self.changed.notify_one();
        }
    }

    pub(super) fn forget(&self, token: Token) {
        self.schedule.lock().running.remove(&token);
    }

    /// Makes [`run`](Self::run) return.
    pub(super) fn dismiss(&self) {
        self.schedule.lock().dismissed = true;
        self.changed.notify_one();
    }

    pub(super) fn run(&self) {
        let mut schedule = self.schedule.lock();
        while !schedule.dismissed {
            let now = self.started.elapsed();
            if now < schedule.wake_at {
                let pause = schedule.wake_at - now;
                self.changed.wait_for(&mut schedule, pause);
                continue;
            }
            let running = schedule.running.iter().map(|(&token, &times)| (token, times));
            let due: Vec<_> = running.filter(|(_, times)| times.due_at() <= now).collect();
            for (token, times) in due {
                let tended = MutexGuard::unlocked(&mut schedule, || self.tend(token, times));
                match tended {
                    Ok(renew_at) => {
                        schedule.running.entry(token).and_modify(|times| times.renew_at = renew_at);
                    }
                    Err(Error::LeaseLost | Error::Closed) => drop(schedule.running.remove(&token)),
                    // The fault may pass. If not, the handler's own settling will report it.
                    Err(_) => {
                        let retry_at = self.started.elapsed() + RETRY_PAUSE;
                        schedule.running.entry(token).and_modify(|times| {
                            times.renew_at = retry_at;
                            times.give_up_at = times.give_up_at.max(retry_at);
                        });
                    }
                }
            }
            let next_check = MutexGuard::unlocked(&mut schedule, || self.stop_if_empty(now));
            let due_times = schedule.running.values().map(|times| times.due_at());
            schedule.wake_at = due_times.fold(next_check, Duration::min);
        }
    }

    /// Renews a lease and says when to do so again. [`Error::LeaseLost`] means it is over.
    fn tend(&self, token: Token, times: Times) -> Result<Duration> {
        let (store, now) = (self.queue.store(), self.started.elapsed());
        if times.give_up_at <= now {
            store.settle([token], Failure::timed_out(self.timeout).0)?;
            tracing::warn!(queue = self.queue.name(), id = %token.id(), "a handler timed out");
            return Err(Error::LeaseLost);
        }
        let lease_time = self.queue.config()?.lease_time;
        store.extend(token, lease_time)?;
        Ok(renewal_time(now, lease_time))
    }

    /// Says when to look again.
    fn stop_if_empty(&self, now: Duration) -> Duration {
        if !self.until_empty {
            return Duration::MAX;
        }
        let stats = self.queue.stats();
        // Held messages do not count: with nothing else left, they wait behind dead letters.
        if stats.ready + stats.delayed + stats.leased == 0 {
            self.stopper.stop();
        }
        now + EMPTY_CHECK_INTERVAL
    }
}

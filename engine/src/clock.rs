//! The clock that a store reads.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use parking_lot::Mutex;

use crate::runtime::Core;
use crate::time::{Now, Time};

/// A clock for tests, which moves only when it is told to. It starts at 2030-01-01 00:00 UTC.
///
/// It governs delays, backoff, TTLs and leases. The timeouts of calls that wait are in real time.
///
/// ```
/// # use {std::time::Duration, walq::{ManualClock, Message, Options}};
/// # let dir = tempfile::tempdir().unwrap();
/// let clock = ManualClock::new();
/// let store = Options::new().clock(clock.clone()).open(dir.path())?;
/// let jobs = store.queue("jobs")?;
/// jobs.enqueue(Message::new("later").delay(Duration::from_secs(3600)))?;
/// clock.advance(Duration::from_secs(3600));
/// assert_eq!(jobs.stats().ready, 1);
/// # Ok::<(), walq::Error>(())
/// ```
#[derive(Clone)]
pub struct ManualClock(Arc<Mutex<Manual>>);

struct Manual {
    now: Now,
    stores: Vec<Weak<Core>>,
}

impl ManualClock {
    /// A clock at its starting time.
    pub fn new() -> Self {
        let now = Now { wall: Duration::from_secs(1_893_456_000), skew_ms: 0 };
        Self(Arc::new(Mutex::new(Manual { now, stores: Vec::new() })))
    }

    /// The wall time.
    pub fn now(&self) -> SystemTime {
        self.0.lock().now.time().into()
    }

    /// Lets time pass. Returns when every store on this clock has met the deadlines that fell due.
    pub fn advance(&self, time: Duration) {
        self.change(|now| now.wall = now.wall.saturating_add(time));
    }

    /// Steps the wall clock, as an administrator or a time service would. No time passes, so
    /// running leases keep their length; delays and TTLs follow the new date.
    pub fn set_wall(&self, time: SystemTime) {
        self.change(|now| {
            let before = now.time();
            now.wall = time.duration_since(UNIX_EPOCH).unwrap_or_default();
            now.skew_ms = now.skew_ms.saturating_add(difference_ms(now.time(), before));
        });
    }

    fn change(&self, change: impl FnOnce(&mut Now)) {
        let mut manual = self.0.lock();
        change(&mut manual.now);
        let stores = manual.stores.clone();
        drop(manual);
        // A store that is closed, failed or full says so to its own callers.
        stores.iter().filter_map(Weak::upgrade).for_each(|core| drop(core.catch_up()));
    }

    pub(crate) fn attach(&self, core: &Arc<Core>) {
        let stores = &mut self.0.lock().stores;
        stores.retain(|store| store.strong_count() > 0);
        stores.push(Arc::downgrade(core));
    }
}

impl Default for ManualClock {
    fn default() -> Self {
        Self::new()
    }
}

impl std::fmt::Debug for ManualClock {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("ManualClock").field(&self.now()).finish()
    }
}

pub(crate) fn difference_ms(to: Time, from: Time) -> i64 {
    (i128::from(to.0) - i128::from(from.0)).clamp(i64::MIN.into(), i64::MAX.into()) as i64
}

/// Drift below this is not taken for a step of the system's clock.
const STEP_MS: u64 = 100;

pub(crate) enum Clock {
    System { started: Instant },
    Manual(ManualClock),
}

impl Clock {
    fn wall(&self) -> Duration {
        match self {
            Self::Manual(manual) => manual.0.lock().now.wall,
            Self::System { .. } => SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default(),
        }
    }

    pub fn time(&self) -> Time {
        Now { wall: self.wall(), skew_ms: 0 }.time()
    }

    /// Reads the clock. `checked` is the last reading that was compared with the monotonic clock;
    /// its skew comes back unless the wall clock was stepped.
    #[inline]
    pub fn read(&self, checked: &mut Now) -> Now {
        let started = match self {
            Self::System { started } => started,
            Self::Manual(manual) => {
                *checked = manual.0.lock().now;
                return *checked;
            }
        };
        let wall = self.wall();
        // A step would have moved it further than this.
        if wall.abs_diff(checked.wall) < Duration::from_millis(STEP_MS / 10) {
            return Now { wall, ..*checked };
        }
        let skew = |wall: Duration| {
            (wall.as_millis() as i64).saturating_sub(started.elapsed().as_millis() as i64)
        };
        let stepped = |skew_ms: &i64| skew_ms.abs_diff(checked.skew_ms) > STEP_MS;
        // A thread that was put aside between the two clocks sees a step that is not there.
        let step = Some(skew(wall)).filter(stepped).map(|_| skew(self.wall())).filter(stepped);
        *checked = Now { wall, skew_ms: step.unwrap_or(checked.skew_ms) };
        *checked
    }

    /// When to look again for a deadline. The wait is capped, in case the clock is stepped.
    pub fn alarm(&self, deadline: Time) -> Option<Instant> {
        let real = matches!(self, Self::System { .. }) && deadline != Time::NEVER;
        let left = || Duration::from_millis(deadline.0).saturating_sub(self.wall());
        real.then(|| Instant::now() + left().min(Duration::from_secs(10)))
    }
}

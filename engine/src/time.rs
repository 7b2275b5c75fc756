//! Time as the store keeps it. All arithmetic saturates.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bincode::{Decode, Encode};

/// Whole milliseconds since 1970 on the wall clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
pub(crate) struct Time(pub u64);

impl Time {
    /// Due whatever the clock says.
    pub const ALWAYS: Self = Self(0);
    pub const NEVER: Self = Self(u64::MAX);
    /// The end of the year 9999, past which date libraries give up.
    const LAST_SHOWN: Self = Self(253_402_300_799_999);

    pub fn plus_ms(self, ms: u64) -> Self {
        Self(self.0.saturating_add(ms))
    }

    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }
}

/// A span in milliseconds, rounded up so that nothing happens early.
pub(crate) fn ms(span: Duration) -> u64 {
    let part = span.subsec_nanos().div_ceil(1_000_000);
    span.as_secs().saturating_mul(1000).saturating_add(part.into())
}

impl From<SystemTime> for Time {
    fn from(time: SystemTime) -> Self {
        Self(ms(time.duration_since(UNIX_EPOCH).unwrap_or_default()))
    }
}

impl From<Time> for SystemTime {
    fn from(time: Time) -> Self {
        UNIX_EPOCH + Duration::from_millis(time.min(Time::LAST_SHOWN).0)
    }
}

/// One reading of the clock.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Now {
    /// The exact wall time since 1970.
    pub wall: Duration,
    /// Wall time less monotonic time. It changes only when the wall clock is stepped.
    pub skew_ms: i64,
}

impl Now {
    pub fn time(self) -> Time {
        let time = Time(self.wall.as_secs().saturating_mul(1000));
        // However far a clock is turned, `NEVER` does not come.
        time.plus_ms(self.wall.subsec_millis().into()).min(Time(Time::NEVER.0 - 1))
    }

    /// The first time at which all of `span` will have passed.
    pub fn after(self, span: Duration) -> Time {
        if span.is_zero() { Time::ALWAYS } else { Time(ms(self.wall.saturating_add(span))) }
    }
}

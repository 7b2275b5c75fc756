//! What one timed run found, and how figures are written.

use std::{fmt, time::Duration};

use hdrhistogram::Histogram;

/// The times that calls took, to within 1%.
#[derive(Clone, Debug)]
pub struct Latency(Histogram<u64>);

impl Default for Latency {
    fn default() -> Self {
        Latency(Histogram::new(2).expect("two digits are a valid precision"))
    }
}

impl Latency {
    /// Adds one call.
    pub fn record(&mut self, time: Duration) {
        self.0.record(time.as_nanos() as u64).expect("the histogram grows as needed");
    }

    /// Adds the calls of `other`.
    pub fn merge(&mut self, other: &Latency) {
        self.0 += &other.0;
    }

    /// The number of calls.
    pub fn calls(&self) -> u64 {
        self.0.len()
    }

    /// The time within which `percent` of the calls returned.
    pub fn percentile(&self, percent: f64) -> Duration {
        Duration::from_nanos(self.0.value_at_percentile(percent))
    }
}

impl fmt::Display for Latency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [p50, p99, p999, max] = [50.0, 99.0, 99.9, 100.0].map(|p| time(self.percentile(p)));
        write!(f, "p50 {p50}, p99 {p99}, p99.9 {p999}, max {max}")
    }
}

/// One run of one workload on one system.
#[derive(Clone, Debug)]
pub struct Measurement {
    /// Lifecycles (enqueue, lease, ack) a second.
    pub rate: f64,
    /// The times of the enqueue calls.
    pub latency: Latency,
    /// What the least served caller got, as a share of the mean for its role: 1 is even.
    pub fairness: f64,
    /// Syncs for each lifecycle.
    pub syncs: f64,
}

impl fmt::Display for Measurement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Measurement { rate, latency, fairness, syncs } = self;
        write!(f, "{}/s, {syncs:.3} syncs each, fairness {fairness:.2}, {latency}", count(*rate))
    }
}

/// The middle one of `runs` by `key`, or the lower of the middle two.
pub fn median<T>(runs: &[T], key: impl Fn(&T) -> f64) -> Option<&T> {
    let mut sorted: Vec<_> = runs.iter().collect();
    sorted.sort_by(|a, b| key(a).total_cmp(&key(b)));
    sorted.get(runs.len().saturating_sub(1) / 2).copied()
}

/// A count or a rate in three digits, such as `6.72k`.
pub fn count(value: f64) -> String {
    three_digits(value, ["", "k", "M", "G"])
}

/// A time in three digits, such as `73.1 µs`.
pub fn time(value: Duration) -> String {
    three_digits(value.as_nanos() as f64, [" ns", " µs", " ms", " s"])
}

/// A number of bytes in three digits, such as `31.5 MB`.
pub fn size(value: f64) -> String {
    three_digits(value, [" B", " kB", " MB", " GB"])
}

fn three_digits(mut value: f64, units: [&str; 4]) -> String {
    let mut unit = 0;
    while value >= 999.5 && unit < 3 {
        (value, unit) = (value / 1000.0, unit + 1);
    }
    let whole = value.fract() == 0.0;
    let decimals = if whole { 0 } else { usize::from(value < 99.95) + usize::from(value < 9.995) };
    format!("{value:.decimals$}{}", units[unit])
}

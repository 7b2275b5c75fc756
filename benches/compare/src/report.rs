//! The tables.

use std::collections::BTreeMap;

use walq_benches::{
    child::Restart,
    measurement::{Measurement, count, median, size, time},
    workload::Workload,
};

use crate::systems::Name;

/// Every run of one workload.
pub struct Results {
    pub workload: Workload,
    pub runs: BTreeMap<Name, Vec<Measurement>>,
}

impl Results {
    /// The run of `system` that has the median rate.
    pub fn median(&self, system: Name) -> Option<&Measurement> {
        median(self.runs.get(&system)?, |run| run.rate)
    }

    /// The fastest of `systems`, and its median rate.
    pub fn best(&self, systems: &[Name]) -> Option<(Name, f64)> {
        let rates = systems.iter().filter_map(|&system| Some((system, self.median(system)?.rate)));
        rates.max_by(|a, b| a.1.total_cmp(&b.1))
    }
}

pub fn throughput(results: &Results) {
    let row = |cells: [&str; 10]| {
        let [system, rest @ ..] = cells;
        println!("{system:<20}{}", rest.map(|cell| format!("{cell:>10}")).concat());
    };
    println!();
    let name = results.workload.name;
    row([name, "a second", "spread", "walq is", "p50", "p99", "p99.9", "max", "fairness", "syncs"]);
    for (&system, runs) in &results.runs {
        let Some(run) = results.median(system) else { continue };
        let rates = || runs.iter().map(|run| run.rate);
        let spread = (rates().fold(0.0, f64::max) - rates().fold(f64::MAX, f64::min)) / run.rate;
        let ratio = results.median(Name::Walq).map(|walq| format!("{:.2}x", walq.rate / run.rate));
        let [p50, p99, p999, max] =
            [50.0, 99.0, 99.9, 100.0].map(|percent| time(run.latency.percentile(percent)));
        row([
            &format!("  {system}"),
            &count(run.rate),
            &format!("{:.0}%", spread * 100.0),
            &ratio.unwrap_or_default(),
            &p50,
            &p99,
            &p999,
            &max,
            &format!("{:.2}", run.fairness),
            &format!("{:.4}", run.syncs),
        ]);
    }
}

fn median_restart(runs: &[Restart]) -> Option<&Restart> {
    median(runs, |run| run.time.as_secs_f64())
}

pub fn backlog(waiting: u32, restarts: &BTreeMap<Name, Vec<Restart>>) {
    let title = format!("backlog of {}", count(waiting.into()));
    println!("\n{title:<20}{:>20}{:>10}{:>14}", "open to first lease", "slowest", "peak memory");
    for (system, runs) in restarts {
        let Some(run) = median_restart(runs) else { continue };
        let slowest = time(runs.iter().map(|run| run.time).fold(run.time, Ord::max));
        println!("  {system:<18}{:>20}{slowest:>10}{:>14}", time(run.time), size(run.peak_bytes));
    }
}

/// walq in one workload, the workload and systems that it is held against, and the ratio it aims for.
const TARGETS: [(&str, &str, &[Name], f64); 16] = {
    const PEERS: &[Name] = &Name::WITH_LEASES;
    const FIFO: &[Name] = &[Name::QueueFile];
    const SQLITE: &[Name] = &[Name::Sqlite];
    [
        ("single", "single", PEERS, 1.0),
        ("single", "single", &[Name::Disk], 0.95),
        ("single", "single", SQLITE, 1.2),
        ("single", "single", FIFO, 1.3),
        ("concurrent", "concurrent", PEERS, 3.0),
        ("concurrent", "concurrent", SQLITE, 15.0),
        ("concurrent", "concurrent", FIFO, 25.0),
        ("tasks", "concurrent", PEERS, 10.0),
        ("tasks", "tasks", PEERS, 1.0),
        ("batch", "batch", PEERS, 3.5),
        ("batch", "batch", SQLITE, 3.0),
        ("batch", "batch", FIFO, 2.0),
        ("batch16k", "batch16k", PEERS, 2.5),
        ("batch16k", "batch16k", FIFO, 1.1),
        ("nosync", "nosync", PEERS, 2.2),
        ("nosync", "nosync", FIFO, 1.4),
    ]
};

/// Prints each target for which both sides were run.
pub fn targets(all: &[Results], restarts: &BTreeMap<Name, Vec<Restart>>) {
    let row = |workload: &str, against: String, ratio: f64, target: f64| {
        let verdict = if ratio >= target { "met" } else { "MISSED" };
        println!("  {workload:<12}{against:<42}{ratio:>7.2}x{target:>7.2}x  {verdict}");
    };
    let best = |workload, systems: &[Name]| {
        all.iter().find(|results| results.workload.name == workload)?.best(systems)
    };
    println!("\n{:<14}{:<42}{:>8}{:>8}", "targets", "against", "walq is", "target");
    for (workload, theirs, systems, target) in TARGETS {
        if let Some(((_, walq), (peer, rate))) =
            best(workload, &[Name::Walq]).zip(best(theirs, systems))
        {
            let label = if systems.len() > 1 { "best peer, " } else { "" };
            let place = if theirs == workload { String::new() } else { format!(", {theirs}") };
            row(workload, format!("{label}{peer}{place}"), walq / rate, target);
        }
    }
    let restart = |system| Some(median_restart(restarts.get(&system)?)?.time);
    if let Some((walq, fjall)) = restart(Name::Walq).zip(restart(Name::Fjall)) {
        row("backlog", Name::Fjall.to_string(), fjall.div_duration_f64(walq), 4.0);
    }
}

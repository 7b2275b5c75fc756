//! walq side by side with queues built on SQLite, sled, fjall and queue-file, and the bare disk.

mod chart;
mod peers;
mod report;
mod syncs;
mod systems;

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use clap::{Parser, Subcommand, ValueEnum, builder::PossibleValuesParser};
use walq_benches::{
    child::{self, Restart},
    scratch::{DEFAULT_DIR, copy, scratch},
    workload::{STANDARD, Workload},
};

use crate::{report::Results, systems::Name};

const BACKLOG: &str = "backlog";

fn workload_names() -> impl Iterator<Item = &'static str> {
    STANDARD.iter().map(|workload| workload.name).chain([BACKLOG])
}

/// Compares walq with queues built on other embedded stores, at equal durability.
#[derive(Parser)]
struct Args {
    /// The workloads to run [default: all]
    #[arg(short, long, value_delimiter = ',', value_parser = PossibleValuesParser::new(workload_names()))]
    workloads: Vec<String>,
    /// The systems to run them on [default: all]
    #[arg(short, long, value_delimiter = ',')]
    systems: Vec<Name>,
    /// How long each run enqueues
    #[arg(short, long, default_value = "600ms", value_parser = humantime::parse_duration)]
    time: Duration,
    /// How many runs to take the median of
    #[arg(short, long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    repeats: u32,
    /// How many messages wait in the backlog workload
    #[arg(long, default_value_t = 2_000_000, value_parser = clap::value_parser!(u32).range(1000..))]
    backlog: u32,
    /// A directory on the disk to measure; the stores made in it are removed
    #[arg(long, default_value = DEFAULT_DIR)]
    dir: PathBuf,
    /// Where to write the chart
    #[arg(long, default_value = concat!(env!("CARGO_MANIFEST_DIR"), "/target/comparison.svg"))]
    chart: PathBuf,
    #[command(subcommand)]
    child: Option<Child>,
}

#[derive(Subcommand)]
enum Child {
    #[command(hide = true)]
    Child { dir: PathBuf, system: Name, fill: Option<usize> },
}

fn main() -> Result<()> {
    let args = Args::parse();
    if let Some(Child::Child { dir, system, fill }) = &args.child {
        return system.backlog(dir, *fill);
    }
    let root = scratch(&args.dir)?;
    let mut all = Vec::new();
    for workload in STANDARD.into_iter().filter(|workload| args.wants(workload.name)) {
        let results = args.compare(workload, root.path())?;
        report::throughput(&results);
        all.push(results);
    }
    let mut restarts = BTreeMap::new();
    if args.wants(BACKLOG) {
        restarts = args.restart(root.path())?;
        report::backlog(args.backlog, &restarts);
    }
    report::targets(&all, &restarts);
    if !all.is_empty() {
        let path = args.chart.display();
        fs::write(&args.chart, chart::svg(&all)).with_context(|| format!("cannot write {path}"))?;
        println!("\nThe chart is in {path}");
    }
    Ok(())
}

impl Args {
    fn wants(&self, workload: &str) -> bool {
        self.workloads.is_empty() || self.workloads.iter().any(|name| name == workload)
    }

    fn chosen(&self, among: &[Name]) -> Vec<Name> {
        let wanted = |name: &Name| self.systems.is_empty() || self.systems.contains(name);
        among.iter().copied().filter(wanted).collect()
    }

    /// The systems take turns, each round starting with another, so that a slow spell of the
    /// machine cannot fall on all the runs of one.
    fn interleave<T>(
        &self,
        systems: &[Name],
        run: impl Fn(Name) -> Result<T>,
    ) -> Result<BTreeMap<Name, Vec<T>>> {
        let mut runs = BTreeMap::<_, Vec<_>>::new();
        for round in 0..self.repeats as usize {
            for &system in systems.iter().cycle().skip(round).take(systems.len()) {
                runs.entry(system).or_default().push(run(system).context(system)?);
            }
        }
        Ok(runs)
    }

    fn compare(&self, workload: Workload, root: &Path) -> Result<Results> {
        let run = |system: Name| system.run(&workload, scratch(root)?.path(), self.time);
        let runs = self.interleave(&self.chosen(Name::value_variants()), run);
        Ok(Results { workload, runs: runs.context(workload.name)? })
    }

    fn restart(&self, root: &Path) -> Result<BTreeMap<Name, Vec<Restart>>> {
        let systems = self.chosen(&Name::WITH_BACKLOG);
        for system in systems.iter().map(Name::to_string) {
            fs::create_dir(root.join(&system))?;
            let [] = child::run_and_kill(&root.join(&system), [system, self.backlog.to_string()])?;
        }
        // Each run opens a copy, since an open may leave less for the next one to do.
        self.interleave(&systems, |system| {
            let name = system.to_string();
            Restart::measure(copy(&root.join(&name))?.path(), &[&name])
        })
    }
}

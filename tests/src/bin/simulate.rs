//! Runs the crash simulation for a given time, and prints what it covered.

use std::{error::Error, process::ExitCode, time::Duration, time::Instant};

use walq_tests::simulation::{Coverage, Run};

const USAGE: &str = "\
Usage: simulate [--time DURATION] [--from SEED]
       simulate --seed SEED

  --time DURATION  how long to run, such as 90s or 2h (default: 1m)
  --from SEED      the first of the consecutive seeds to run (default: a random one)
  --seed SEED      run this one seed";

struct Plan {
    time: Duration,
    from: u64,
    only: Option<u64>,
}

fn plan() -> Result<Plan, Box<dyn Error>> {
    let mut args = pico_args::Arguments::from_env();
    let time = args.opt_value_from_fn("--time", humantime::parse_duration)?;
    let plan = Plan {
        time: time.unwrap_or(Duration::from_secs(60)),
        from: args.opt_value_from_str("--from")?.unwrap_or_else(|| fastrand::u64(..1 << 48)),
        only: args.opt_value_from_str("--seed")?,
    };
    match args.finish().first() {
        Some(extra) => Err(format!("unexpected argument {extra:?}").into()),
        None => Ok(plan),
    }
}

fn main() -> ExitCode {
    let Ok(plan) = plan().inspect_err(|error| eprintln!("{error}\n\n{USAGE}")) else {
        return ExitCode::from(2);
    };
    let (start, mut coverage) = (Instant::now(), Coverage::default());
    let first = plan.only.unwrap_or(plan.from);
    let mut seed = first;
    loop {
        if let Err(failure) = Run::new(seed).check(&mut coverage) {
            eprintln!("seed {seed} failed: {}\n\nShrinking the run...\n", failure.reason);
            eprintln!("{}\nTo repeat it: simulate --seed {seed}", failure.shrink());
            return ExitCode::FAILURE;
        }
        if plan.only.is_some() || start.elapsed() >= plan.time {
            break;
        }
        seed = seed.wrapping_add(1);
    }
    println!("Seeds {first} to {seed} passed in {:.1?}.\n{coverage}", start.elapsed());
    if plan.only.is_none() && !coverage.gaps().is_empty() {
        eprintln!("The run was too short to meet: {}", coverage.gaps().join("; "));
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

//! Opening a store whose process was killed.

use anyhow::Result;
use walq::Options;
use walq_benches::{
    child::{Restart, run_and_kill},
    measurement::{count, size, time},
    scratch::{scratch, settle},
};

use crate::{
    bench::{Bench, Target::*, seconds, timed},
    children::NEVER,
};

pub fn backlog(bench: &Bench) -> Result<()> {
    for (waiting, limit) in [(2_000_000, 32e6), (20_000_000, 200e6)] {
        let (waiting, dir) = (bench.scaled(waiting), scratch(bench.root())?);
        let [] = run_and_kill(dir.path(), ["fill", &waiting.to_string()])?;
        let restart = Restart::measure(dir.path(), &["restart"])?;
        bench.note(format!("{}: open to first lease", count(waiting as f64)), time(restart.time));
        bench.judge("  peak memory", restart.peak_bytes, AtMost(limit), size);
    }
    Ok(())
}

pub fn kill(bench: &Bench) -> Result<()> {
    let dir = bench.dir()?;
    let [] = run_and_kill(&dir, ["fill", &bench.scaled(2_000_000).to_string()])?;
    let mut peak = 0.0_f64;
    for batch in ["256", "1"] {
        // The last kill falls while the next checkpoint is being taken.
        for percent in ["0", "25", "50", "75", "95", "99"].into_iter().take(bench.scaled(6)) {
            let [] = run_and_kill(&dir, ["work", percent, batch])?;
            let restart = Restart::measure(&dir, &["restart"])?;
            let label = format!("{batch} a call, {percent}% to the next checkpoint");
            bench.judge(label, restart.time.as_secs_f64(), AtMost(0.085), seconds);
            peak = peak.max(restart.peak_bytes);
        }
    }
    bench.judge("peak memory", peak, AtMost(32e6), size);
    Ok(())
}

pub fn scan(bench: &Bench) -> Result<()> {
    for batch in ["256", "1"] {
        let dir = scratch(bench.root())?;
        let [] = run_and_kill(dir.path(), ["log", &bench.scaled(2_000_000).to_string(), batch])?;
        settle(dir.path())?;
        let (seconds, store) =
            timed(|| Ok(Options::new().checkpoint_bytes(NEVER).open(dir.path())?))?;
        let bytes = store.recovery().log_bytes as f64;
        let label = format!("{}, written {batch} a call", size(bytes));
        bench.judge(label, bytes / seconds, AtLeast(1e9), |rate| size(rate) + "/s");
    }
    Ok(())
}

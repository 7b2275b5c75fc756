//! Child processes, for what one process cannot measure of itself: its death, and the memory that
//! one job takes.

use std::{
    env,
    ffi::OsStr,
    fs,
    io::{self, BufRead, BufReader, Read},
    path::Path,
    process::{self, Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};

use crate::{
    body::{self, USUAL_BYTES},
    workload::System,
};

/// Runs this program as `child DIR ARGS...` until it calls [`report`], then sends it SIGKILL.
pub fn run_and_kill<const N: usize>(
    dir: &Path,
    args: impl IntoIterator<Item: AsRef<OsStr>>,
) -> Result<[f64; N]> {
    let mut command = Command::new(env::current_exe()?);
    command.arg("child").arg(dir).args(args).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = command.spawn()?;
    let mut line = String::new();
    let read = BufReader::new(child.stdout.take().context("no pipe")?).read_line(&mut line);
    child.kill()?;
    let status = child.wait()?;
    ensure!(read? > 0, "{command:?} ended without a report: {status}");
    let figures = line.split_whitespace().map(str::parse).collect::<Result<Vec<f64>, _>>()?;
    figures.try_into().map_err(|_| anyhow!("{command:?} reported {line:?}"))
}

/// Hands `figures` to the parent and waits to be killed, with every store still open.
pub fn report(figures: &[f64]) -> ! {
    println!("{}", figures.iter().map(f64::to_string).collect::<Vec<_>>().join(" "));
    // This returns only if the parent has died first.
    let _ = io::stdin().read(&mut [0]);
    process::exit(1)
}

/// A number of bytes from a file in `/proc/self`, such as `VmHWM` from `status`.
pub fn proc_bytes(file: &str, field: &str) -> Result<f64> {
    let text = fs::read_to_string(Path::new("/proc/self").join(file))?;
    let value = text.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    let value = value.with_context(|| format!("no {field} in /proc/self/{file}"))?.trim();
    Ok(match value.strip_suffix(" kB") {
        Some(kib) => kib.parse::<f64>()? * 1024.0,
        None => value.parse()?,
    })
}

/// Enqueues `count` usual bodies, in batches.
pub fn fill(system: &impl System, count: usize) -> Result<()> {
    let mut bodies = body::bodies(USUAL_BYTES, 0).take(count);
    (0..count.div_ceil(1024))
        .try_for_each(|_| system.enqueue(&bodies.by_ref().take(1024).collect::<Vec<_>>()))
}

/// What it cost a new process to open a store and lease one message.
#[derive(Clone, Copy, Debug)]
pub struct Restart {
    /// From before the open to after the lease.
    pub time: Duration,
    /// The peak resident memory of the whole process, in bytes.
    pub peak_bytes: f64,
}

impl Restart {
    /// In the child: times `first_lease`, which opens a store and returns it with a leased body.
    pub fn report<S>(first_lease: impl FnOnce() -> Result<(S, Vec<u8>)>) -> Result<()> {
        let start = Instant::now();
        let (_store, body) = first_lease()?;
        // The check comes last because it brings the pool of bodies into memory.
        let figures = [start.elapsed().as_secs_f64(), proc_bytes("status", "VmHWM")?];
        let mut received = body::Tally::default();
        received.receive(&body);
        received.intact()?;
        ensure!(body.len() == USUAL_BYTES, "the first body has {} bytes", body.len());
        report(&figures)
    }

    /// In the parent: runs a child that calls [`Restart::report`].
    pub fn measure(dir: &Path, args: &[&str]) -> Result<Restart> {
        let [seconds, peak_bytes] = run_and_kill(dir, args)?;
        Ok(Restart { time: Duration::from_secs_f64(seconds), peak_bytes })
    }
}

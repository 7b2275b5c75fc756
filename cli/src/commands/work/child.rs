//! One run of the worker's command.

use std::{
    io::{self, Read, Write},
    os::unix::process::{CommandExt, ExitStatusExt},
    process::{self, ChildStderr, Command, Stdio},
    sync::{
        Arc, Mutex, PoisonError,
        mpsc::{self, Sender},
    },
    thread,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions};
use walq::Token;
use walq_admin::Settlement;

/// `EX_DATAERR` of sysexits.h: the input was wrong.
const REJECT_STATUS: i32 = 65;
/// How much of the end of standard error goes into the error text.
const TAIL_BYTES: usize = 2 << 10;
/// The time between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(2);
/// How long to wait for standard error to end, which a process left behind may keep open.
const LINGER: Duration = Duration::from_millis(500);

/// The command for this lease has ended.
pub struct Exited {
    pub token: Token,
}

/// Why the worker ended a command.
#[derive(Clone, Copy)]
enum Cut {
    TimedOut(Duration),
    Interrupted,
}

/// A command in a process group of its own, out of reach of the terminal's Ctrl-C. Dropping it
/// while it runs kills the group, since nobody would renew its lease.
pub struct Child {
    process: process::Child,
    started: Instant,
    tail: Arc<Mutex<Vec<u8>>>,
    cut: Option<Cut>,
    /// Until then the process id cannot be reused, so a signal cannot reach a stranger.
    reaped: bool,
}

impl Child {
    pub fn start(
        mut command: Command,
        token: Token,
        body: Vec<u8>,
        exits: Sender<Exited>,
    ) -> io::Result<Self> {
        let mut process =
            command.stdin(Stdio::piped()).stderr(Stdio::piped()).process_group(0).spawn()?;
        let (pid, stdin, stderr) =
            (Pid::from_child(&process), process.stdin.take(), process.stderr.take());
        let child = Self {
            process,
            started: Instant::now(),
            tail: Arc::default(),
            cut: None,
            reaped: false,
        };

        // A command is free not to read its input.
        thread::Builder::new().spawn(move || stdin.map(|mut stdin| stdin.write_all(&body)))?;
        let (copying, copied) = mpsc::channel::<()>();
        let tail = Arc::clone(&child.tail);
        thread::Builder::new().spawn(move || {
            let _copying = copying;
            stderr.map(|stderr| copy(stderr, &tail))
        })?;
        thread::Builder::new().spawn(move || {
            let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
            let _ =
                rustix::io::retry_on_intr(|| rustix::process::waitid(WaitId::Pid(pid), options));
            let _ = copied.recv_timeout(LINGER);
            exits.send(Exited { token })
        })?;
        Ok(child)
    }

    /// Asks the command to end once it has run for `timeout`, and kills it if it does not.
    pub fn enforce(&mut self, timeout: Duration) {
        let Some(overdue) = self.started.elapsed().checked_sub(timeout) else { return };
        if self.cut.is_none() && !self.has_exited() {
            self.cut = Some(Cut::TimedOut(timeout));
            self.signal(Signal::TERM);
        } else if self.cut.is_some() && overdue >= GRACE {
            self.signal(Signal::KILL);
        }
    }

    pub fn interrupt(&mut self) {
        if !self.has_exited() {
            self.cut.get_or_insert(Cut::Interrupted);
            self.signal(Signal::KILL);
        }
    }

    /// What the end of the command means for its message. It must have [`Exited`].
    pub fn settlement(mut self) -> io::Result<Settlement> {
        if self.cut.is_some() {
            // Whatever it started must not run beside the next attempt.
            self.signal(Signal::KILL);
        }
        self.reaped = true;
        let status = self.process.wait()?;
        let tail = self.tail.lock().unwrap_or_else(PoisonError::into_inner);
        let error = |how: String| match String::from_utf8_lossy(&tail).trim() {
            "" => how,
            tail => format!("{how}: {tail}"),
        };
        Ok(match (self.cut, status.code()) {
            (Some(Cut::Interrupted), _) => Settlement::Release(Duration::ZERO),
            (Some(Cut::TimedOut(timeout)), _) => Settlement::Nack(error(format!(
                "timed out after {}",
                humantime::format_duration(timeout)
            ))),
            (None, Some(0)) => Settlement::Ack,
            (None, Some(REJECT_STATUS)) => {
                Settlement::Reject(error(format!("exit status {REJECT_STATUS}")))
            }
            (None, Some(code)) => Settlement::Nack(error(format!("exit status {code}"))),
            (None, None) => Settlement::Nack(error(format!(
                "killed by signal {}",
                status.signal().unwrap_or(0)
            ))),
        })
    }

    fn has_exited(&self) -> bool {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT | WaitIdOptions::NOHANG;
        let status = rustix::process::waitid(WaitId::Pid(Pid::from_child(&self.process)), options);
        matches!(status, Ok(Some(_)))
    }

    fn signal(&self, signal: Signal) {
        // It fails only if the whole group has gone.
        let _ = rustix::process::kill_process_group(Pid::from_child(&self.process), signal);
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if !self.reaped {
            self.signal(Signal::KILL);
        }
    }
}

/// Passes the command's standard error on, and keeps its end.
fn copy(mut stderr: ChildStderr, tail: &Mutex<Vec<u8>>) -> io::Result<()> {
    let mut buffer = [0; 8 << 10];
    loop {
        let read = match stderr.read(&mut buffer) {
            Ok(0) => return Ok(()),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            read => &buffer[..read?],
        };
        let mut tail = tail.lock().unwrap_or_else(PoisonError::into_inner);
        tail.extend_from_slice(read);
        let excess = tail.len().saturating_sub(TAIL_BYTES);
        tail.drain(..excess);
        drop(tail);
        let _ = io::stderr().write_all(read);
    }
}

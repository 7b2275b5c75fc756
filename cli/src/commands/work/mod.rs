//! `work`: any program as a consumer.
//!
//! One thread talks to the store, so `-j` costs the holder one connection. It never waits long for
//! anything, because it also renews the leases and watches the clock and the signals.

mod child;
mod notes;

use std::{
    collections::HashMap,
    ffi::OsString,
    io::ErrorKind,
    num::NonZeroUsize,
    process::Command,
    sync::mpsc::{self, Sender},
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use walq::Token;
use walq_admin::{Draft, Error, Job, Request, Sent, Settlement, Stats, Text};

use crate::{context::Context, parse, signals::Stop};
use child::{Child, Exited};
use notes::Notes;

/// How soon a worker with commands running notices a signal or a new message.
const TICK: Duration = Duration::from_millis(50);
/// How soon an idle worker notices a signal. A message wakes it at once.
const IDLE_WAIT: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
#[command(after_help = "\
The command is run directly, with no shell. It gets the body on its standard input, and WALQ_ID,
WALQ_QUEUE, WALQ_ATTEMPT, WALQ_KEY, WALQ_GROUP and WALQ_STORE in its environment. Its status 0 acks,
65 rejects, and anything else nacks with the end of its standard error.

There is no timeout unless you give --timeout: a command that hangs keeps its message for ever.

Ctrl-C, SIGTERM or SIGHUP lets the running commands finish; a further Ctrl-C or SIGTERM kills them
and releases their messages.

Examples:
  walq work mail -j 4 --timeout 1m -- sendmail -t
  walq work jobs --until-empty -- sh -c 'cat > \"out/$WALQ_ID\"'")]
pub struct Args {
    /// The queue, which is created if it is missing
    queue: String,
    /// How many commands run at a time
    #[arg(short, long, value_name = "N", default_value = "1")]
    jobs: NonZeroUsize,
    /// Stop when only dead letters are left
    #[arg(long)]
    until_empty: bool,
    /// End a command that runs longer than this, and nack its message [default: no timeout]
    #[arg(long, value_name = "TIME", value_parser = parse::positive_duration)]
    timeout: Option<Duration>,
    /// The program and its arguments
    #[arg(last = true, required = true, value_name = "CMD")]
    command: Vec<OsString>,
}

struct Running {
    child: Child,
    attempt: u32,
    lease_time: Duration,
    /// When the lease was taken or last renewed; `None` once it is lost.
    renewed: Option<Instant>,
}

impl Running {
    /// Renewing after a third of the lease leaves time to find a new holder.
    fn until_renewal(&self) -> Option<Duration> {
        Some((self.lease_time / 3).saturating_sub(self.renewed?.elapsed()))
    }
}

struct Worker<'a> {
    args: Args,
    context: &'a mut Context,
    notes: &'a Notes,
    stop: Stop,
    running: HashMap<Token, Running>,
    exits: Sender<Exited>,
    /// Why no more commands can be started.
    failure: Option<anyhow::Error>,
}

pub fn run(args: Args, context: &mut Context) -> Result<()> {
    let notes = Notes::start()?;
    let worked = work(args, context, &notes);
    // The store need not wait for the reader of the last notes.
    let closed = context.client.let_go();
    notes.finish();
    worked.and(closed.map_err(Into::into))
}

fn work(args: Args, context: &mut Context, notes: &Notes) -> Result<()> {
    let stop = Stop::install_for_parent()?;
    context.may_create();
    context.call::<Vec<Sent>>(Request::Enqueue(
        args.queue.clone(),
        Draft::default(),
        Vec::new(),
    ))?;
    let (exits, exited) = mpsc::channel();
    let mut worker =
        Worker { args, context, notes, stop, running: HashMap::new(), exits, failure: None };
    let (mut found_none, mut announced) = (false, false);
    loop {
        let taking = worker.failure.is_none() && !worker.stop.requested();
        let idle = worker.running.is_empty();
        if idle && (!taking || (worker.args.until_empty && worker.is_drained()?)) {
            return worker.failure.map_or(Ok(()), Err);
        }
        if worker.stop.requested() && !std::mem::replace(&mut announced, true) {
            notes.add("stopping when the running commands end; signal again to kill them");
        }
        let has_room = taking && worker.running.len() < worker.args.jobs.get();
        if has_room {
            found_none = !worker.take(if idle { IDLE_WAIT } else { Duration::ZERO })?;
        }
        let renewals = worker.running.values().filter_map(Running::until_renewal);
        let rests = !worker.running.is_empty() && (found_none || !has_room);
        let wait = if rests { renewals.fold(TICK, Duration::min) } else { Duration::ZERO };
        for exit in exited.recv_timeout(wait).into_iter().chain(exited.try_iter()) {
            worker.finish(exit)?;
        }
        worker.tend()?;
    }
}

impl Worker<'_> {
    /// Held messages do not count: with nothing else left, they wait behind dead letters.
    fn is_drained(&mut self) -> Result<bool> {
        let stats: Stats = self.context.call(Request::Stats(Some(self.args.queue.clone())))?;
        Ok(stats.queues.iter().all(|queue| queue.ready + queue.delayed + queue.leased == 0))
    }

    /// Starts a command if a message comes within `wait`. Gives whether one came.
    fn take(&mut self, wait: Duration) -> Result<bool> {
        let job: Option<Job> = self.context.call(Request::Take(self.args.queue.clone(), wait))?;
        let Some(job) = job else { return Ok(false) };
        let Job { token: Text(token), lease_time, attempt, .. } = job;
        let give_back = Settlement::Release(Duration::ZERO);
        if self.stop.requested() {
            return self.settle(token, give_back);
        }
        let renewed = Some(Instant::now());
        match Child::start(self.command(&job), token, job.body, self.exits.clone()) {
            Ok(child) => {
                self.running.insert(token, Running { child, attempt, lease_time, renewed });
            }
            Err(error) if error.kind() == ErrorKind::InvalidInput => {
                let error = "its key or group holds a NUL, which no environment can".to_owned();
                self.conclude(token, attempt, Settlement::Reject(error))?;
            }
            // No fault of the message's, and the next one would fare no better.
            Err(error) => {
                self.failure = Some(anyhow!("cannot run {:?}: {error}", self.args.command[0]));
                self.settle(token, give_back)?;
            }
        }
        Ok(true)
    }

    fn command(&self, job: &Job) -> Command {
        let mut command = Command::new(&self.args.command[0]);
        let store = self.context.path();
        command
            .args(&self.args.command[1..])
            .env("WALQ_STORE", std::path::absolute(store).as_deref().unwrap_or(store))
            .env("WALQ_QUEUE", &self.args.queue)
            .env("WALQ_ID", job.token.0.id().to_string())
            .env("WALQ_ATTEMPT", job.attempt.to_string())
            .env("WALQ_KEY", job.key.as_deref().unwrap_or_default())
            .env("WALQ_GROUP", job.group.as_deref().unwrap_or_default());
        command
    }

    fn finish(&mut self, exit: Exited) -> Result<()> {
        let Some(running) = self.running.remove(&exit.token) else { return Ok(()) };
        let settlement = running.child.settlement()?;
        self.conclude(exit.token, running.attempt, settlement)
    }

    fn conclude(&mut self, token: Token, attempt: u32, settlement: Settlement) -> Result<()> {
        let id = token.id();
        match &settlement {
            Settlement::Nack(error) => {
                self.notes.add(format!("message {id}, attempt {attempt}: {}", head(error)))
            }
            Settlement::Reject(error) => {
                self.notes.add(format!("message {id} is rejected: {}", head(error)))
            }
            _ => {}
        }
        if !self.settle(token, settlement)? {
            self.notes
                .add(format!("the lease on message {id} had ended, so it may be delivered again"));
        }
        Ok(())
    }

    /// Renews the leases that are due, and ends the commands that must end.
    fn tend(&mut self) -> Result<()> {
        let mut due = Vec::new();
        for (&token, running) in &mut self.running {
            if self.stop.insisted() {
                running.child.interrupt();
            } else if let Some(timeout) = self.args.timeout {
                running.child.enforce(timeout);
            }
            if running.until_renewal() == Some(Duration::ZERO) {
                due.push((token, running.lease_time));
            }
        }
        for (token, lease_time) in due {
            let asked = Instant::now();
            let held = self.settle(token, Settlement::Extend(lease_time))?;
            self.running.entry(token).and_modify(|running| running.renewed = held.then_some(asked));
        }
        Ok(())
    }

    /// Gives whether the lease still held.
    fn settle(&mut self, token: Token, settlement: Settlement) -> Result<bool> {
        let request = Request::Settle(vec![Text(token)], settlement);
        let lost: Vec<Text<Token>> = match self.context.client.call(request.clone()) {
            // A token settles once at most, so asking again is safe and removes the doubt.
            Err(Error::OutcomeUnknown) => self.context.call(request)?,
            result => result?,
        };
        Ok(lost.is_empty())
    }
}

/// How a command ended, without its standard error, which the user has already seen.
fn head(error: &str) -> &str {
    error.split_once(": ").map_or(error, |(head, _)| head)
}

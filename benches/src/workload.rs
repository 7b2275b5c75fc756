//! The timed workloads, which drive every system through the same code.

use std::{
    process,
    sync::{Arc, OnceLock, mpsc},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use walq::Durability;

use crate::{
    body::{self, STOP, Tally},
    measurement::{Latency, Measurement},
};

/// A queue under test. The async calls default to what a tokio user does with a blocking library.
pub trait System: Send + Sync + 'static {
    /// Adds `bodies`, and returns when they are as durable as the workload asks.
    fn enqueue(&self, bodies: &[&'static [u8]]) -> Result<()>;

    /// Waits for a message, leases up to `max`, tallies their bodies and acks them.
    fn consume(&self, max: usize) -> Result<Tally>;

    /// As [`System::enqueue`], of one body.
    fn enqueue_async(
        self: &Arc<Self>,
        body: &'static [u8],
    ) -> impl Future<Output = Result<()>> + Send {
        let system = self.clone();
        async move { tokio::task::spawn_blocking(move || system.enqueue(&[body])).await? }
    }

    /// As [`System::consume`], of one message.
    fn consume_async(self: &Arc<Self>) -> impl Future<Output = Result<Tally>> + Send {
        let system = self.clone();
        async move { tokio::task::spawn_blocking(move || system.consume(1)).await? }
    }
}

/// Who calls the queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Callers {
    /// Threads that each enqueue a batch, then lease and ack as many.
    Threads {
        /// How many threads.
        count: usize,
        /// How many messages go in one call.
        batch: usize,
    },
    /// This many threads that only enqueue and as many that only lease and ack, one message a call.
    Pairs(usize),
    /// This many tokio tasks that each enqueue a message, then lease and ack one.
    Tasks(usize),
}

/// A way of using a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Workload {
    /// Its name in flags and tables.
    pub name: &'static str,
    /// Who calls.
    pub callers: Callers,
    /// The size of each body.
    pub body_bytes: usize,
    /// What a confirmed enqueue or ack must survive.
    pub durability: Durability,
}

/// One thread, one message a call.
pub const SINGLE: Workload = Workload {
    name: "single",
    callers: Callers::Threads { count: 1, batch: 1 },
    body_bytes: body::USUAL_BYTES,
    durability: Durability::PowerLoss,
};
/// 32 producers and 32 consumers.
pub const CONCURRENT: Workload =
    Workload { name: "concurrent", callers: Callers::Pairs(32), ..SINGLE };
/// 1,024 async tasks.
pub const TASKS: Workload = Workload { name: "tasks", callers: Callers::Tasks(1024), ..SINGLE };
/// One thread, 256 messages a call.
pub const BATCH: Workload =
    Workload { name: "batch", callers: Callers::Threads { count: 1, batch: 256 }, ..SINGLE };
/// As [`BATCH`], with bodies of 16 KiB.
pub const BATCH_16K: Workload = Workload { name: "batch16k", body_bytes: 16 << 10, ..BATCH };
/// As [`SINGLE`], surviving only the death of the process.
pub const NOSYNC: Workload =
    Workload { name: "nosync", durability: Durability::ProcessCrash, ..SINGLE };

/// The workloads on which systems are compared.
pub const STANDARD: [Workload; 6] = [SINGLE, CONCURRENT, TASKS, BATCH, BATCH_16K, NOSYNC];

/// How long after its end a run may go on before it counts as hung.
const PATIENCE: Duration = Duration::from_secs(120);

impl Workload {
    /// Enqueues for `time`, drains the queue, and checks that what went in came out. `syncs`
    /// gives the number of syncs so far.
    pub fn run<S: System>(
        &self,
        system: &Arc<S>,
        time: Duration,
        syncs: impl Fn() -> u64,
    ) -> Result<Measurement> {
        let _watchdog = watchdog(self.name, time + PATIENCE);
        let syncs_before = syncs();
        let (start, callers) = match self.callers {
            Callers::Threads { count, batch } => self.threads(&**system, count, batch, time),
            Callers::Pairs(count) => self.pairs(&**system, count, time),
            Callers::Tasks(count) => self.tasks(system, count, time),
        }?;
        let elapsed = start.elapsed();

        let (mut sent, mut received) = (Tally::default(), Tally::default());
        let mut latency = Latency::default();
        for caller in &callers {
            sent += caller.sent;
            received += caller.received;
            caller.seconds.iter().for_each(|time| latency.record(Duration::from_secs_f32(*time)));
        }
        received.check(&sent)?;
        let lifecycles = sent.count as f64;
        let least = callers.iter().map(|c| c.sent.count.max(c.received.count)).min().unwrap_or(0);
        let producers = callers.iter().filter(|caller| caller.sent.count > 0).count();
        Ok(Measurement {
            rate: lifecycles / elapsed.as_secs_f64(),
            latency,
            fairness: least as f64 * producers as f64 / lifecycles,
            syncs: (syncs() - syncs_before) as f64 / lifecycles,
        })
    }

    fn threads(
        &self,
        system: &impl System,
        count: usize,
        batch: usize,
        time: Duration,
    ) -> Result<(Instant, Vec<Caller>)> {
        let start = OnceLock::new();
        let cycle = |number| {
            self.produce(system, number, batch, *start.wait() + time, |caller| {
                while caller.received.count < caller.sent.count {
                    let owed = caller.sent.count - caller.received.count;
                    caller.received += system.consume(owed as usize)?;
                }
                Ok(())
            })
        };
        thread::scope(|scope| {
            let threads = (0..count).map(|number| scope.spawn(move || cycle(number))).collect();
            Ok((*start.get_or_init(Instant::now), join(threads)?))
        })
    }

    fn pairs(
        &self,
        system: &impl System,
        count: usize,
        time: Duration,
    ) -> Result<(Instant, Vec<Caller>)> {
        let start = OnceLock::new();
        let produce = |number| self.produce(system, number, 1, *start.wait() + time, |_| Ok(()));
        let consume = || {
            let mut caller = Caller::default();
            while caller.received.stops == 0 {
                caller.received += system.consume(1)?;
            }
            Ok(caller)
        };
        thread::scope(|scope| {
            let consumers = (0..count).map(|_| scope.spawn(consume)).collect();
            let producers = (0..count).map(|number| scope.spawn(move || produce(number))).collect();
            let start = *start.get_or_init(Instant::now);
            let producers = join(producers);
            system.enqueue(&vec![STOP; count])?;
            Ok((start, producers?.into_iter().chain(join(consumers)?).collect()))
        })
    }

    fn tasks<S: System>(
        &self,
        system: &Arc<S>,
        count: usize,
        time: Duration,
    ) -> Result<(Instant, Vec<Caller>)> {
        let runtime = tokio::runtime::Builder::new_multi_thread().build()?;
        let all_bodies: Vec<_> = (0..count).map(|number| self.bodies(number)).collect();
        let start = Instant::now();
        let spawn = |bodies| {
            let (system, mut caller) = (system.clone(), Caller::default());
            runtime.spawn(async move {
                for body in bodies {
                    caller.sent.send(body);
                    let called = Instant::now();
                    system.enqueue_async(body).await?;
                    caller.seconds.push(called.elapsed().as_secs_f32());
                    caller.received += system.consume_async().await?;
                    if called >= start + time {
                        break;
                    }
                }
                Ok(caller)
            })
        };
        let tasks: Vec<_> = all_bodies.into_iter().map(spawn).collect();
        let callers = tasks.into_iter().map(|task| runtime.block_on(task)?);
        Ok((start, callers.collect::<Result<_>>()?))
    }

    /// Enqueues batches until `end`, at least one, and runs `then` after each.
    fn produce(
        &self,
        system: &impl System,
        number: usize,
        batch: usize,
        end: Instant,
        then: impl Fn(&mut Caller) -> Result<()>,
    ) -> Result<Caller> {
        let (mut caller, mut source, mut bodies) = (Caller::default(), self.bodies(number), vec![]);
        loop {
            bodies.clear();
            bodies.extend(source.by_ref().take(batch).inspect(|body| caller.sent.send(body)));
            let called = Instant::now();
            system.enqueue(&bodies)?;
            let returned = Instant::now();
            caller.seconds.push((returned - called).as_secs_f32());
            then(&mut caller)?;
            if returned >= end {
                return Ok(caller);
            }
        }
    }

    /// Callers start far apart, so that they do not send the same bodies at the same time.
    fn bodies(&self, caller: usize) -> impl Iterator<Item = &'static [u8]> + Send + use<> {
        body::bodies(self.body_bytes, caller as u64 * 100_003)
    }
}

/// What one thread or task did.
#[derive(Default)]
struct Caller {
    sent: Tally,
    received: Tally,
    /// The time of each enqueue. A histogram for each caller would crowd the CPU's caches.
    seconds: Vec<f32>,
}

fn join(threads: Vec<thread::ScopedJoinHandle<'_, Result<Caller>>>) -> Result<Vec<Caller>> {
    threads.into_iter().map(|t| t.join().map_err(|_| anyhow!("a caller panicked"))?).collect()
}

/// Ends the process unless the returned value is dropped within `limit`: a lost message or a lost
/// wake-up would leave a consumer waiting for ever.
fn watchdog(name: &'static str, limit: Duration) -> mpsc::Sender<()> {
    let (guard, dropped) = mpsc::channel();
    thread::spawn(move || {
        if dropped.recv_timeout(limit) == Err(mpsc::RecvTimeoutError::Timeout) {
            eprintln!("Error: {name} hangs: a caller is still waiting after {limit:?}");
            process::exit(1);
        }
    });
    guard
}

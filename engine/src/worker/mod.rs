//! Workers: a handler run over a queue, several messages at a time.
//!
//! [`crew`] holds what a worker does with each message, and [`keeper`] keeps its leases alive.
//! [`threads`] and `tasks` only differ in how they wait.

mod crew;
mod job;
mod keeper;
#[cfg(feature = "tokio")]
mod tasks;
mod threads;

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;

pub use job::{Failure, Job};

use crate::{Consumer, Error, Queue, Result};

/// Runs a handler on the messages of a queue, and settles each by what the handler returns.
///
/// | The handler | The message |
/// |---|---|
/// | returns `Ok(())` | is acked |
/// | returns any error, as with `?` | is nacked with the text of the error and of its causes |
/// | returns [`Failure::reject`] | dies at once |
/// | returns [`Failure::later`] | comes back after a delay, and the attempt is not counted |
/// | panics, or outlasts the [`timeout`](Self::timeout) | is nacked, and the worker carries on |
///
/// Leases are renewed while the handler runs. The next message starts without waiting for the
/// last one's ack to be synced, so a crash may repeat the messages of the last few milliseconds.
///
/// ```
/// # let dir = tempfile::tempdir()?;
/// # let jobs = walq::Store::open(dir.path())?.queue("jobs")?;
/// use walq::{Failure, Worker};
///
/// jobs.enqueue_batch(["1", "2", "three"])?;
/// Worker::new(&jobs).concurrency(4).until_empty().run(|job| {
///     let number: u32 = str::from_utf8(job.body())?.parse().map_err(Failure::reject)?;
///     println!("{number}");
///     Ok(())
/// })?;
/// assert_eq!(jobs.stats().dead, 1);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
#[must_use = "a worker does nothing until it is run"]
pub struct Worker {
    queue: Queue,
    name: String,
    concurrency: usize,
    timeout: Duration,
    until_empty: bool,
    stopper: Stopper,
}

impl Worker {
    /// A worker for `queue` that handles one message at a time and allows each 15 minutes.
    pub fn new(queue: &Queue) -> Self {
        Self {
            queue: queue.clone(),
            name: "worker".to_owned(),
            concurrency: 1,
            timeout: Duration::from_secs(15 * 60),
            until_empty: false,
            stopper: Stopper(Arc::default()),
        }
    }

    /// The name under which it appears among the queue's consumers.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }

    /// How many messages it handles at once, from 1 to 10,000. It never leases more than that.
    pub fn concurrency(mut self, handlers: usize) -> Self {
        self.concurrency = handlers;
        self
    }

    /// How long, in real time, the handler may take over one message before that is nacked.
    ///
    /// A task is cancelled then. A thread cannot be: it takes no other message until its handler
    /// returns, and what it returns is ignored.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Makes it stop once the queue holds nothing but dead letters and what they hold back.
    pub fn until_empty(mut self) -> Self {
        self.until_empty = true;
        self
    }

    /// A handle that stops this worker from a handler, another thread or another task.
    pub fn stopper(&self) -> Stopper {
        self.stopper.clone()
    }
}

/// Shuts a [`Worker`] down gracefully.
///
/// ```
/// # let dir = tempfile::tempdir()?;
/// # let jobs = walq::Store::open(dir.path())?.queue("jobs")?;
/// let worker = walq::Worker::new(&jobs);
/// let stopper = worker.stopper();
/// let running = std::thread::spawn(move || worker.run(|_job| Ok(())));
///
/// stopper.stop();
/// running.join().unwrap()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Stopper(Arc<Mutex<Switch>>);

#[derive(Debug, Default)]
struct Switch {
    stopped: bool,
    /// Weak, so that a stopper which outlives its worker does not keep the store open.
    consumer: Weak<Consumer>,
}

impl Stopper {
    /// Tells the worker to take no more messages, and returns at once. The worker's `run` returns
    /// when the handlers under way have finished and their outcomes are durable.
    pub fn stop(&self) {
        let mut switch = self.0.lock();
        switch.stopped = true;
        if let Some(consumer) = switch.consumer.upgrade() {
            consumer.stop();
        }
    }

    /// Whether the worker has been told to stop. A long handler can look, and finish early.
    pub fn is_stopped(&self) -> bool {
        self.0.lock().stopped
    }

    fn connect(&self, consumer: &Arc<Consumer>) {
        let mut switch = self.0.lock();
        switch.consumer = Arc::downgrade(consumer);
        if switch.stopped {
            consumer.stop();
        }
    }
}

/// A lease that ended before it was settled is no reason to stop: the store has already decided
/// what becomes of its message.
pub(crate) fn unless_lost<T>(settled: Result<T>) -> Result<()> {
    match settled {
        Ok(_) | Err(Error::LeaseLost) => Ok(()),
        Err(error) => Err(error),
    }
}

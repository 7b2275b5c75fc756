//! What the threads or tasks of one running worker share, and the steps each takes.
//!
//! For each message: [`Crew::begin`], the handler, [`Crew::end`], and [`Crew::nack_if_refused`].
//! None of these waits; the caller submits the transactions that they give.

use std::{io, sync::Arc, thread};

use parking_lot::Mutex;

use super::{Failure, Job, Stopper, Worker, keeper::Keeper, unless_lost};
use crate::{Consumer, Error, Lease, Outcome, Pending, Result, Store, Transaction};

/// Every thread or task is started at the outset, so this bounds the worker's memory.
const MAX_CONCURRENCY: usize = 10_000;

pub(super) struct Crew {
    pub(super) consumer: Arc<Consumer>,
    store: Store,
    stopper: Stopper,
    keeper: Arc<Keeper>,
    keeper_thread: Option<thread::JoinHandle<()>>,
    first_error: Mutex<Option<Error>>,
}

impl Crew {
    pub(super) fn start(worker: &Worker) -> Result<Self> {
        if !(1..=MAX_CONCURRENCY).contains(&worker.concurrency) {
            let reason = format!("a worker's concurrency must be from 1 to {MAX_CONCURRENCY}");
            return Err(Error::Invalid { reason });
        }
        let mut crew = Self {
            consumer: Arc::new(worker.queue.consumer(&worker.name, worker.concurrency)?),
            store: worker.queue.store(),
            stopper: worker.stopper(),
            keeper: Arc::new(Keeper::new(worker)),
            keeper_thread: None,
            first_error: Mutex::default(),
        };
        crew.stopper.connect(&crew.consumer);
        let keeper = crew.keeper.clone();
        let spawned = crew.thread().spawn(move || keeper.run());
        crew.keeper_thread = Some(spawned.map_err(|error| crew.no_thread(error))?);
        Ok(crew)
    }

    pub(super) fn thread(&self) -> thread::Builder {
        thread::Builder::new().name("walq-worker".to_owned())
    }

    pub(super) fn no_thread(&self, error: io::Error) -> Error {
        let path = self.store.path().into();
        Error::Io { action: "start a worker thread for", path, source: error.into() }
    }

    pub(super) fn begin(&self, lease: Lease) -> Job {
        self.keeper.watch(&lease);
        Job::new(lease)
    }

    /// The transaction that carries out what the handler decided.
    pub(super) fn end(
        &self,
        job: &Job,
        result: thread::Result<Result<(), Failure>>,
    ) -> Transaction {
        self.keeper.forget(job.token());
        match result {
            Ok(Ok(())) => {
                let mut transaction = self.settling(job, Outcome::Ack);
                for (queue, message) in job.0.follow_ups.lock().drain(..) {
                    transaction.enqueue(&queue, message);
                }
                transaction
            }
            Ok(Err(failure)) => self.settling(job, failure.0),
            Err(payload) => {
                tracing::warn!(queue = job.queue(), id = %job.id(), "a handler panicked");
                self.settling(job, Failure::panicked(&*payload).0)
            }
        }
    }

    /// A follow-up that its queue refuses fails the job and not the worker. If the store itself is
    /// at fault, the nack fails too, and that ends the worker.
    pub(super) fn nack_if_refused(
        &self,
        job: &Job,
        answer: Result<Pending>,
    ) -> Option<Transaction> {
        let refusal = unless_lost(answer).err()?;
        Some(self.settling(job, Failure::from(refusal).0))
    }

    fn settling(&self, job: &Job, outcome: Outcome) -> Transaction {
        let mut transaction = self.store.transaction();
        transaction.settle_token(job.token(), outcome);
        transaction
    }

    /// Records how a thread or task ended. One that fails stops the others.
    pub(super) fn leave(&self, result: Result<()>) {
        match result {
            Err(Error::Closed) if self.stopper.is_stopped() => {}
            Err(error) => drop(self.first_error.lock().get_or_insert(error)),
            Ok(()) => {}
        }
        self.stopper.stop();
    }

    /// Waits until every outcome is durable. All threads or tasks have left.
    pub(super) fn finish(&self) -> Result<()> {
        let synced = self.store.sync();
        self.first_error.lock().take().map_or(synced, Err)
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        self.keeper.dismiss();
        // The keeper holds the store open, and the caller may be about to open it again.
        if let Some(thread) = self.keeper_thread.take() {
            drop(thread.join());
        }
    }
}

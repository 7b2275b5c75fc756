//! A worker on tokio tasks.

use std::{
    future::poll_fn,
    panic::{AssertUnwindSafe, catch_unwind},
    pin::pin,
    sync::Arc,
    task::Poll,
    thread,
    time::Duration,
};

use tokio::task::{self, JoinSet};

use super::{Failure, Job, Worker, crew::Crew, unless_lost};
use crate::{Error, Result};

impl Worker {
    /// Runs `handler` as tasks of the current tokio runtime until the worker is stopped.
    ///
    /// Dropping the future cancels the handlers under way, which counts as a failed attempt for
    /// their messages. A [`Stopper`](crate::Stopper) lets them finish.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let dir = tempfile::tempdir()?;
    /// # let jobs = walq::Store::open(dir.path())?.queue("jobs")?;
    /// jobs.enqueue_async("hello").await?;
    /// let worker = walq::Worker::new(&jobs).concurrency(64).until_empty();
    /// worker
    ///     .run_async(|job| async move {
    ///         println!("{}", str::from_utf8(job.body())?);
    ///         Ok(())
    ///     })
    ///     .await?;
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`run`](Self::run).
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime, or in one without timers.
    pub async fn run_async<H, F>(self, handler: H) -> Result<()>
    where
        H: Fn(Job) -> F + Send + Sync + 'static,
        F: Future<Output = Result<(), Failure>> + Send + 'static,
    {
        let (crew, handler) = (Arc::new(Crew::start(&self)?), Arc::new(handler));
        let mut members = JoinSet::new();
        for _ in 0..self.concurrency {
            let (crew, handler, timeout) = (crew.clone(), handler.clone(), self.timeout);
            members.spawn(async move { crew.leave(work(&crew, &*handler, timeout).await) });
        }
        members.join_all().await;
        // This only fails to run if the runtime is shutting down.
        task::spawn_blocking(move || crew.finish()).await.unwrap_or(Err(Error::Closed))
    }
}

async fn work<F>(crew: &Crew, handler: impl Fn(Job) -> F, timeout: Duration) -> Result<()>
where
    F: Future<Output = Result<(), Failure>>,
{
    loop {
        let job = crew.begin(crew.consumer.lease_async().await?);
        let handled = catching_panics(async { handler(Job(job.0.clone())).await });
        let result = tokio::time::timeout(timeout, handled).await;
        let result = result.unwrap_or_else(|_| Ok(Err(Failure::timed_out(timeout))));
        let answer = crew.end(&job, result).submit_async().await;
        if let Some(nack) = crew.nack_if_refused(&job, answer) {
            unless_lost(nack.submit_async().await)?;
        }
        // On a backlog nothing above need ever wait, which would starve the other tasks.
        task::coop::consume_budget().await;
    }
}

async fn catching_panics<T>(future: impl Future<Output = T>) -> thread::Result<T> {
    let mut future = pin!(future);
    poll_fn(|context| match catch_unwind(AssertUnwindSafe(|| future.as_mut().poll(context))) {
        Ok(poll) => poll.map(Ok),
        Err(payload) => Poll::Ready(Err(payload)),
    })
    .await
}

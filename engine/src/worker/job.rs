//! What a handler is given, and what it gives back.

use std::{any::Any, error::Error, ops::Deref, sync::Arc, time::Duration};

use parking_lot::Mutex;

use crate::{Lease, Message, Outcome, Queue};

/// One message in the hands of a [`Worker`](crate::Worker)'s handler.
///
/// It can be read like a [`Lease`]. Settling it is left to the worker. A task that keeps its job
/// after it has returned keeps one of the worker's places occupied, so copy out what is needed.
#[derive(Debug)]
pub struct Job(pub(super) Arc<Shared>);

#[derive(Debug)]
pub(super) struct Shared {
    pub(super) lease: Lease,
    pub(super) follow_ups: Mutex<Vec<(Queue, Message)>>,
}

impl Job {
    pub(super) fn new(lease: Lease) -> Self {
        Self(Arc::new(Shared { lease, follow_ups: Mutex::default() }))
    }

    /// Enqueues `message` in one transaction with this job's ack, so that a pipeline stage hands
    /// on its result exactly once. If the handler fails, nothing is enqueued; if `queue` refuses
    /// the message, the job is nacked with that error.
    ///
    /// ```
    /// # let dir = tempfile::tempdir()?;
    /// # let store = walq::Store::open(dir.path())?;
    /// let (words, shouts) = (store.queue("words")?, store.queue("shouts")?);
    /// words.enqueue("hello")?;
    /// walq::Worker::new(&words).until_empty().run(|job| {
    ///     job.enqueue_on_ack(&shouts, job.body().to_ascii_uppercase());
    ///     Ok(())
    /// })?;
    /// assert_eq!(shouts.lease()?.body(), b"HELLO");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn enqueue_on_ack(&self, queue: &Queue, message: impl Into<Message>) {
        self.0.follow_ups.lock().push((queue.clone(), message.into()));
    }
}

impl Deref for Job {
    type Target = Lease;

    fn deref(&self) -> &Lease {
        &self.0.lease
    }
}

/// Why a handler did not finish its message, and so what becomes of that message.
///
/// Any error or string converts into a failure that nacks, so `?` means "try again after the
/// backoff".
///
/// ```
/// # use std::time::Duration;
/// use walq::Failure;
///
/// fn judge(status: u16) -> Result<(), Failure> {
///     match status {
///         200..300 => Ok(()),
///         429 => Err(Failure::later(Duration::from_secs(60))),
///         400..500 => Err(Failure::reject(format!("HTTP {status}"))),
///         _ => Err(format!("HTTP {status}").into()),
///     }
/// }
/// # Ok::<(), walq::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Failure(pub(super) Outcome);

impl Failure {
    /// Trying again would not help: the message dies as [`Rejected`](crate::Reason::Rejected).
    pub fn reject(error: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        Self(Outcome::Reject(with_causes(&*error.into())))
    }

    /// The body makes no sense: the message dies as [`Undecodable`](crate::Reason::Undecodable).
    pub fn undecodable(error: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        Self(Outcome::Undecodable(with_causes(&*error.into())))
    }

    /// Nothing is wrong with the message, but this is not the time, as under a rate limit. It
    /// comes back after `delay`, and the attempt is not counted.
    pub fn later(delay: Duration) -> Self {
        Self(Outcome::ReleaseAfter(delay))
    }

    pub(super) fn panicked(payload: &(dyn Any + Send)) -> Self {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        match text.or_else(|| payload.downcast_ref::<&str>().copied()) {
            Some(text) => format!("the handler panicked: {text}").into(),
            None => "the handler panicked".into(),
        }
    }

    pub(super) fn timed_out(timeout: Duration) -> Self {
        format!("the handler timed out after {timeout:?}").into()
    }
}

impl<E: Into<Box<dyn Error + Send + Sync>>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self(Outcome::Nack(with_causes(&*error.into())))
    }
}

/// The error and its chain of causes, as `outer: inner: innermost`.
fn with_causes(error: &dyn Error) -> String {
    /// Nothing stops an error from naming itself as its cause.
    const MAX_CAUSES: usize = 32;

    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |&cause| cause.source()).take(MAX_CAUSES) {
        let cause = cause.to_string();
        // Many errors already print their cause.
        if !text.ends_with(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}

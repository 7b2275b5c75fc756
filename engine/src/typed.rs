//! Messages that are Rust values, stored as JSON so that operators can read them.

use std::{
    fmt,
    marker::PhantomData,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    Enqueued, Error, Failure, Job, Lease, Message, Outcome, Queue, Result, worker::unless_lost,
};

impl Message {
    /// A message whose body is `value` as JSON. This is how a value gets a key, a delay or any
    /// other option, and how it goes into a [`Transaction`](crate::Transaction).
    ///
    /// JSON has no NaN or infinity: they are written as `null`, which does not decode as a float.
    ///
    /// ```
    /// let message = walq::Message::json(&[1, 2, 3])?.key("order-42");
    /// assert_eq!(message.body, b"[1,2,3]");
    /// # Ok::<(), walq::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if JSON cannot express the value, such as a map with tuples for keys.
    pub fn json(value: &(impl Serialize + ?Sized)) -> Result<Self> {
        serde_json::to_vec(value).map(Self::new).map_err(|error| Error::Invalid {
            reason: format!("the value cannot be written as JSON: {error}"),
        })
    }
}

impl Job {
    /// Reads the body as JSON.
    ///
    /// # Errors
    ///
    /// [`Failure::undecodable`], so `job.json()?` makes a dead letter of a body that is no `T`.
    pub fn json<'a, T: Deserialize<'a>>(&'a self) -> Result<T, Failure> {
        serde_json::from_slice(self.body()).map_err(Failure::undecodable)
    }
}

impl Queue {
    /// This queue as a queue of `T`.
    pub fn typed<T>(&self) -> TypedQueue<T> {
        TypedQueue { queue: self.clone(), values: PhantomData }
    }
}

/// A [`Queue`] of values of one type.
///
/// Each lease comes with its decoded value. A body that does not decode dies as
/// [`Undecodable`](crate::Reason::Undecodable), bytes intact, and the call goes on to the next.
///
/// ```
/// # let dir = tempfile::tempdir()?;
/// # let store = walq::Store::open(dir.path())?;
/// #[derive(serde::Serialize, serde::Deserialize)]
/// struct Order {
///     number: u32,
/// }
///
/// let orders = store.queue("orders")?.typed::<Order>();
/// orders.enqueue(&Order { number: 42 })?;
///
/// let (order, lease) = orders.lease()?;
/// assert_eq!(order.number, 42);
/// lease.ack()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Errors
///
/// Each call fails as its namesake on [`Queue`] does, or as [`Message::json`].
pub struct TypedQueue<T> {
    queue: Queue,
    values: PhantomData<fn(T) -> T>,
}

impl<T> TypedQueue<T> {
    /// The queue itself, for its stats and dead letters, a worker or a transaction.
    pub fn queue(&self) -> &Queue {
        &self.queue
    }
}

impl<T: Serialize> TypedQueue<T> {
    /// Adds a value.
    pub fn enqueue(&self, value: &T) -> Result<Enqueued> {
        self.queue.enqueue(Message::json(value)?)
    }

    /// The async twin of [`enqueue`](Self::enqueue).
    pub async fn enqueue_async(&self, value: &T) -> Result<Enqueued> {
        self.queue.enqueue_async(Message::json(value)?).await
    }

    /// Adds all of the values or none.
    pub fn enqueue_batch(&self, values: &[T]) -> Result<Vec<Enqueued>> {
        self.queue.enqueue_batch(encode_all(values)?)
    }

    /// The async twin of [`enqueue_batch`](Self::enqueue_batch).
    pub async fn enqueue_batch_async(&self, values: &[T]) -> Result<Vec<Enqueued>> {
        self.queue.enqueue_batch_async(encode_all(values)?).await
    }
}

fn encode_all(values: &[impl Serialize]) -> Result<Vec<Message>> {
    values.iter().map(Message::json).collect()
}

impl<T: DeserializeOwned> TypedQueue<T> {
    /// Waits for the next value.
    pub fn lease(&self) -> Result<(T, Lease)> {
        loop {
            if let Some(found) = self.first_decodable(|| self.queue.lease().map(Some))? {
                return Ok(found);
            }
        }
    }

    /// The next value, if one is ready.
    pub fn try_lease(&self) -> Result<Option<(T, Lease)>> {
        self.first_decodable(|| self.queue.try_lease())
    }

    /// Waits up to `timeout` for the next value.
    pub fn lease_timeout(&self, timeout: Duration) -> Result<Option<(T, Lease)>> {
        let started = Instant::now();
        self.first_decodable(|| self.queue.lease_timeout(timeout.saturating_sub(started.elapsed())))
    }

    /// The async twin of [`lease`](Self::lease). Dropping it loses nothing.
    pub async fn lease_async(&self) -> Result<(T, Lease)> {
        loop {
            let lease = self.queue.lease_async().await?;
            let outcome = match decode(&lease) {
                Ok(value) => return Ok((value, lease)),
                Err(outcome) => outcome,
            };
            unless_lost(lease.settle_async(outcome).await)?;
        }
    }

    fn first_decodable(
        &self,
        next: impl Fn() -> Result<Option<Lease>>,
    ) -> Result<Option<(T, Lease)>> {
        while let Some(lease) = next()? {
            match decode(&lease) {
                Ok(value) => return Ok(Some((value, lease))),
                Err(outcome) => unless_lost(lease.settle(outcome))?,
            }
        }
        Ok(None)
    }
}

fn decode<T: DeserializeOwned>(lease: &Lease) -> Result<T, Outcome> {
    serde_json::from_slice(lease.body()).map_err(|error| Outcome::Undecodable(error.to_string()))
}

// Deriving these would ask the same of `T`.
impl<T> Clone for TypedQueue<T> {
    fn clone(&self) -> Self {
        self.queue.typed()
    }
}

impl<T> fmt::Debug for TypedQueue<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("TypedQueue").field(&self.queue.name()).finish()
    }
}

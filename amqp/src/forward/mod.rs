//! Drains a queue into a RabbitMQ cluster.
//!
//! A message is acked here only after the broker has confirmed it. Whenever its fate is unknown it
//! is released, uncounted, to the place it had, so an outage can repeat a message but neither lose
//! it, use up its attempts nor let a later one arrive first.

mod remote;

use std::fmt;
use std::pin::pin;
use std::time::{Duration, Instant};

use amq_protocol::types::MAX_SHORT_STRING_LENGTH;
use amq_protocol::uri::AMQPUri;
use tokio::runtime::{Builder, Runtime};
use tokio::time::timeout;
use walq::{Backoff, Consumer, Lease, Outcome, Queue};

use self::remote::{Remote, Trouble, Verdict};
use crate::{Error, properties};

/// What a forwarder is called among its queue's consumers.
const CONSUMER_NAME: &str = "walq forward";
/// The most messages in flight, and the bytes after which no more are added.
const WINDOW: usize = 256;
const WINDOW_BYTES: usize = 16 << 20;
/// How often `stop` and the leases in flight are looked at.
const TICK: Duration = Duration::from_millis(50);
/// How long a stopping forwarder waits for confirms, which saves sending those messages again.
const STOP_GRACE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// The pause after a window of which the broker turned down everything.
const REST: Duration = Duration::from_millis(250);
const LEASE_EXTENSION: Duration = Duration::from_secs(60 * 60);

/// Moves the messages of a queue to a RabbitMQ broker, at least once and in order.
///
/// ```no_run
/// # fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let outbox = walq::Store::open("data")?.queue("outbox")?;
/// let forwarder = walq_amqp::Forwarder::new("amqps://app:secret@rabbit.internal/%2F")?;
/// std::thread::spawn(move || forwarder.routing_key("orders").run(&outbox, || false));
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
#[must_use]
pub struct Forwarder {
    uri: AMQPUri,
    exchange: String,
    routing_key: Option<String>,
    until_empty: bool,
}

impl Forwarder {
    /// Forwards to the `amqp://` or `amqps://` `url`, into the queue there of the same name.
    ///
    /// # Errors
    /// If `url` is not such a URL.
    pub fn new(url: &str) -> Result<Self, Error> {
        let uri = url.parse().map_err(|why| Error::invalid(format!("not an AMQP URL: {why}")))?;
        Ok(Self { uri, exchange: String::new(), routing_key: None, until_empty: false })
    }

    /// Publishes to this exchange, by default under each message's own routing key.
    pub fn exchange(self, exchange: impl Into<String>) -> Self {
        Self { exchange: exchange.into(), ..self }
    }

    /// Publishes every message under this routing key.
    pub fn routing_key(self, key: impl Into<String>) -> Self {
        Self { routing_key: Some(key.into()), ..self }
    }

    /// Whether to return once only dead letters are left.
    pub fn until_empty(self, until_empty: bool) -> Self {
        Self { until_empty, ..self }
    }

    /// Forwards until `stop` returns true or the store is closed, and returns how many messages
    /// the broker confirmed. It blocks, so async programs give it a thread.
    ///
    /// # Errors
    /// If the store fails, or if the broker refuses the login, the virtual host or the exchange
    /// before it has confirmed anything. All other trouble is logged and waited out.
    pub fn run(&self, queue: &Queue, stop: impl Fn() -> bool) -> Result<u64, Error> {
        if self
            .routing_key
            .iter()
            .chain([&self.exchange])
            .any(|s| s.len() > MAX_SHORT_STRING_LENGTH)
        {
            return Err(Error::invalid("an exchange or a routing key has at most 255 bytes"));
        }
        let consumer = match queue.consumer(CONSUMER_NAME, WINDOW) {
            Err(walq::Error::Closed) => return Ok(0),
            consumer => consumer?,
        };
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build();
        let runtime = runtime.map_err(Error::io("start the forwarder's threads"))?;
        let mut run =
            Run { to: self, queue, consumer, stop: &stop, runtime, forwarded: 0, suspects: 0 };
        let result = run.forward();
        // Dropping it would wait for a name lookup that may be hanging.
        run.runtime.shutdown_background();
        match result {
            Ok(()) | Err(Error::Store(walq::Error::Closed)) => Ok(run.forwarded),
            Err(error) => Err(error),
        }
    }

    fn key_for<'a>(&'a self, lease: &'a Lease) -> &'a str {
        match &self.routing_key {
            Some(key) => key,
            None if self.exchange.is_empty() => lease.queue(),
            None => properties::routing_key(lease),
        }
    }
}

impl fmt::Debug for Forwarder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Forwarder").field("host", &self.uri.authority.host).finish_non_exhaustive()
    }
}

fn backs_off(backoff: &Backoff) -> bool {
    match backoff {
        Backoff::Exponential { first, .. } => !first.is_zero(),
        Backoff::Steps(waits) => waits.last().is_some_and(|wait| !wait.is_zero()),
    }
}

struct Run<'a> {
    to: &'a Forwarder,
    queue: &'a Queue,
    consumer: Consumer,
    stop: &'a dyn Fn() -> bool,
    runtime: Runtime,
    forwarded: u64,
    /// This many go one at a time, because the broker refused one of them.
    suspects: usize,
}

impl Run<'_> {
    fn forward(&mut self) -> Result<(), Error> {
        let mut pause = TICK;
        while !self.is_done()? {
            let before = self.forwarded;
            let Err(trouble) = self.session()? else { break };
            if matches!(trouble, Trouble::Settings(_)) && self.forwarded == 0 {
                return Err(Error::Refused { reason: trouble.to_string() });
            }
            let at_once = self.forwarded > before || matches!(trouble, Trouble::Message(_));
            pause = if at_once { TICK } else { LONGEST_PAUSE.min(2 * pause) };
            tracing::warn!(reason = ?trouble.to_string(), "cannot forward; trying again in {pause:?}");
            self.pause(pause)?;
        }
        Ok(())
    }

    fn pause(&self, time: Duration) -> walq::Result<()> {
        self.attend(async { tokio::time::sleep(time).await }, &[], Duration::ZERO).map(drop)
    }

    fn is_done(&self) -> walq::Result<bool> {
        // Fails if the store is closed or the queue deleted, which no outage should hide.
        self.queue.config()?;
        let left = self.queue.stats();
        // Held messages do not count: with nothing else left, they wait behind dead letters.
        let empty = left.ready + left.delayed + left.leased == 0;
        Ok((self.stop)() || self.to.until_empty && empty)
    }

    /// Forwards over one connection, until done or in trouble.
    fn session(&mut self) -> walq::Result<Result<(), Trouble>> {
        let remote = match self.attend(Remote::connect(self.to.uri.clone()), &[], Duration::ZERO)? {
            Some(Ok(remote)) => remote,
            Some(Err(trouble)) => return Ok(Err(trouble)),
            None => return Ok(Ok(())),
        };
        let mut ending = Ok(());
        while ending.is_ok() && !self.is_done()? {
            let leases = self.next_window()?;
            if !leases.is_empty() {
                ending = self.send(leases, &remote)?;
            }
        }
        self.runtime.block_on(remote.close());
        Ok(ending)
    }

    fn next_window(&self) -> walq::Result<Vec<Lease>> {
        let (mut leases, mut bytes) = (Vec::new(), 0);
        let mut next = self.consumer.lease_timeout(TICK)?;
        while let Some(lease) = next {
            bytes += lease.body().len();
            leases.push(lease);
            let room = self.suspects == 0 && leases.len() < WINDOW && bytes < WINDOW_BYTES;
            next = if room { self.consumer.try_lease()? } else { None };
        }
        Ok(leases)
    }

    fn send(&mut self, leases: Vec<Lease>, remote: &Remote) -> walq::Result<Result<(), Trouble>> {
        let answer = self.attend(remote.publish(&leases, self.to), &leases, STOP_GRACE)?;
        self.suspects = self.suspects.saturating_sub(1);
        let mut outcomes = vec![Outcome::Release; leases.len()];
        let mut ending = Ok(());
        match answer {
            None => {}
            Some(Ok(verdicts)) => {
                for (outcome, verdict) in outcomes.iter_mut().zip(verdicts) {
                    match verdict {
                        Verdict::Stored => {
                            *outcome = Outcome::Ack;
                            self.forwarded += 1;
                        }
                        Verdict::Returned => {
                            *outcome = Outcome::Nack("returned by the broker: NO_ROUTE".into());
                        }
                        Verdict::Nacked => {
                            ending = Err(Trouble::Outage("a queue is full or unavailable".into()));
                        }
                    }
                }
            }
            Some(Err(trouble)) => {
                match (&trouble, &mut outcomes[..]) {
                    (Trouble::Message(reason), [only]) => *only = Outcome::Nack(reason.clone()),
                    (Trouble::Message(_), _) => self.suspects = leases.len(),
                    _ => {}
                }
                ending = Err(trouble);
            }
        }

        let failed = self.spare_failures(&mut outcomes)?;
        let all_failed = failed == outcomes.len();
        let mut transaction = self.queue.store().transaction();
        transaction.allow_lost();
        for (lease, outcome) in leases.into_iter().zip(outcomes) {
            transaction.settle(lease, outcome);
        }
        transaction.commit()?;
        if all_failed {
            self.pause(REST)?;
        }
        Ok(ending)
    }

    /// Turns the nacks among `outcomes` into delays where a nack would do harm, and counts them.
    /// Without a backoff it would use up the attempts at once, and a capped box drops letters.
    fn spare_failures(&self, outcomes: &mut [Outcome]) -> walq::Result<usize> {
        let mut nacks: Vec<_> =
            outcomes.iter_mut().filter(|o| matches!(o, Outcome::Nack(_))).collect();
        let failed = nacks.len();
        let Some(Outcome::Nack(reason)) = nacks.first() else { return Ok(0) };
        let config = self.queue.config()?;
        if backs_off(&config.backoff) && config.max_dead_letters.is_none() {
            tracing::warn!(?reason, "nacked {failed} messages");
        } else {
            // Twice as long as it takes to retry all that wait, so those behind them get a turn.
            let windows = self.queue.stats().delayed / WINDOW as u64;
            let delay = LONGEST_PAUSE + 2 * REST * windows.try_into().unwrap_or(u32::MAX);
            tracing::warn!(?reason, "keeping {failed} messages to try again in {delay:?}");
            nacks.iter_mut().for_each(|nack| **nack = Outcome::ReleaseAfter(delay));
        }
        Ok(failed)
    }

    /// Drives `work`, and keeps `leases` from running out however long the broker takes. `None` if
    /// it was still unfinished `grace` after the request to stop.
    fn attend<T>(
        &self,
        work: impl Future<Output = T>,
        leases: &[Lease],
        grace: Duration,
    ) -> walq::Result<Option<T>> {
        let (store, mut work) = (self.queue.store(), pin!(work));
        // Halfway to the deadline, which spares the usual quick window any extension.
        let halfway = |left: Duration| Instant::now() + left / 2;
        let left =
            leases.first().and_then(|lease| lease.deadline().duration_since(store.now()).ok());
        let (mut extend_at, mut stopped) = (halfway(left.unwrap_or_default()), None);
        loop {
            if let Ok(done) = self.runtime.block_on(async { timeout(TICK, work.as_mut()).await }) {
                return Ok(Some(done));
            }
            if (self.stop)() && stopped.get_or_insert_with(Instant::now).elapsed() >= grace {
                return Ok(None);
            }
            if Instant::now() >= extend_at {
                for lease in leases {
                    match store.extend(lease.token(), LEASE_EXTENSION) {
                        Ok(()) | Err(walq::Error::LeaseLost) => {}
                        Err(error) => return Err(error),
                    }
                }
                extend_at = halfway(LEASE_EXTENSION);
            }
        }
    }
}

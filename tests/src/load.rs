//! Producers and consumers on real threads, and a ledger of what the store confirmed to them.
//!
//! Threads give no single order of calls for the reference model to follow, so the ledger keeps
//! only what must be true of each message whatever the order was.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::Arc,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use fastrand::Rng;
use futures_lite::future::block_on;
use parking_lot::Mutex;
use walq::{Backoff, Error, Lease, MessageId, Outcome, Queue, QueueConfig, Select, State, Store};

use crate::body::body;

const QUEUE: &str = "load";

/// Far longer than any correct run needs, even on a crowded machine.
const PATIENCE: Duration = Duration::from_secs(120);

/// Waits for something that other threads are to bring about.
///
/// # Panics
///
/// If it does not come, which means that a thread hangs.
pub fn await_that(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "hung while waiting until {what}");
        thread::sleep(Duration::from_micros(200));
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fate {
    /// Its enqueue is not confirmed.
    Sent,
    Waiting,
    Leased,
    /// A consumer has asked for this end, which is not confirmed.
    Ending(End),
    Ended(End),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum End {
    Acked,
    Dead,
}

#[derive(Default)]
struct Ledger {
    /// By the number that the body starts with.
    fates: Mutex<BTreeMap<u64, Fate>>,
    ids: Mutex<BTreeMap<MessageId, u64>>,
    batches: Mutex<Vec<Range<u64>>>,
    next_number: AtomicU64,
    ended: AtomicU64,
    frozen: AtomicBool,
}

impl Ledger {
    fn note_id(&self, id: MessageId, number: u64) {
        let earlier = self.ids.lock().insert(id, number);
        assert!(earlier.is_none_or(|other| other == number), "id {id} was used twice");
    }

    fn produce(&self, queue: &Queue, rng: &mut Rng) -> walq::Result<()> {
        let count = if rng.bool() { 1 } else { rng.u64(2..6) };
        let first = self.next_number.fetch_add(count, SeqCst);
        let numbers = first..first + count;
        self.fates.lock().extend(numbers.clone().map(|number| (number, Fate::Sent)));
        self.batches.lock().push(numbers.clone());
        // A large commit is written in pieces, which go to the device before its sync.
        let length = |number| if number % 64 == 33 { 600_000 } else { number as usize * 97 % 600 };
        let bodies = numbers.clone().map(|number| body(number, length(number)));
        let sent = match rng.u8(..3) {
            0 => queue.enqueue_batch(bodies)?,
            1 => block_on(queue.enqueue_batch_async(bodies))?,
            _ => {
                let mut transaction = queue.store().transaction();
                for body in bodies {
                    transaction.enqueue(queue, body);
                }
                transaction.submit()?.wait()?
            }
        };
        if !self.frozen.load(SeqCst) {
            for (number, sent) in numbers.zip(sent) {
                self.note_id(sent.id, number);
                if let Some(fate @ Fate::Sent) = self.fates.lock().get_mut(&number) {
                    *fate = Fate::Waiting;
                }
            }
        }
        Ok(())
    }

    fn consume(&self, lease: Lease, rng: &mut Rng) -> walq::Result<()> {
        if self.frozen.load(SeqCst) {
            return Ok(());
        }
        let number = number_of(lease.body());
        self.note_id(lease.id(), number);
        let before = self.fates.lock().insert(number, Fate::Leased);
        let free = matches!(before, Some(Fate::Sent | Fate::Waiting));
        assert!(free, "message {number} was delivered while {before:?}");
        let (outcome, fate) = match rng.u8(..32) {
            0 => (Outcome::Reject("no".into()), Fate::Ending(End::Dead)),
            1..4 => (Outcome::Nack("later".into()), Fate::Waiting),
            4..6 => (Outcome::Release, Fate::Waiting),
            _ => (Outcome::Ack, Fate::Ending(End::Acked)),
        };
        self.fates.lock().insert(number, fate);
        if rng.bool() { lease.settle(outcome) } else { block_on(lease.settle_async(outcome)) }?;
        if let (Fate::Ending(end), false) = (fate, self.frozen.load(SeqCst)) {
            self.fates.lock().insert(number, Fate::Ended(end));
            self.ended.fetch_add(1, SeqCst);
        }
        Ok(())
    }
}

fn number_of(bytes: &[u8]) -> u64 {
    crate::body::number_of(bytes).expect("a body has changed")
}

/// Threads at work on one queue. Each stops at its first error.
pub struct Load {
    ledger: Arc<Ledger>,
    threads: Vec<JoinHandle<walq::Result<()>>>,
}

impl Load {
    /// Starts three producers, which enqueue about `messages` in all, and three consumers.
    pub fn start(store: &Store, seed: u64, messages: u64) -> walq::Result<Self> {
        let config = QueueConfig::new().max_attempts(u32::MAX).backoff(Backoff::none());
        let queue = store.declare(QUEUE, config.lease_time(PATIENCE * 10))?;
        let ledger = Arc::new(Ledger::default());
        let mut seeds = Rng::with_seed(seed);
        let start = |role| {
            let (ledger, queue, mut rng) = (ledger.clone(), queue.clone(), seeds.fork());
            thread::spawn(move || {
                while role < 3 && ledger.next_number.load(SeqCst) < messages {
                    ledger.produce(&queue, &mut rng)?;
                }
                if role < 3 {
                    return Ok(());
                }
                loop {
                    let lease = match role {
                        3 => queue.lease()?,
                        4 => block_on(queue.lease_async())?,
                        _ => queue.consumer("one at a time", 1).and_then(|consumer| {
                            ledger.consume(consumer.lease()?, &mut rng)?;
                            queue.lease()
                        })?,
                    };
                    ledger.consume(lease, &mut rng)?;
                }
            })
        };
        Ok(Self { threads: (0..6).map(start).collect(), ledger })
    }

    /// The number of messages whose ack or reject is confirmed.
    pub fn ended(&self) -> u64 {
        self.ledger.ended.load(SeqCst)
    }

    /// Whether the producers are done and every message has been acked or rejected.
    pub fn is_drained(&self) -> bool {
        self.threads[..3].iter().all(JoinHandle::is_finished)
            && self.ended() == self.ledger.next_number.load(SeqCst)
    }

    /// Takes nothing as confirmed from now on. A process would not outlive a real power cut.
    pub fn freeze(&self) {
        self.ledger.frozen.store(true, SeqCst);
    }

    /// Waits for all threads, which the caller has given cause to stop.
    pub fn join(self) -> Account {
        await_that("all callers have returned", || {
            self.threads.iter().all(JoinHandle::is_finished)
        });
        let mut account = Account { ledger: self.ledger, errors: Vec::new(), panics: Vec::new() };
        for thread in self.threads {
            match thread.join() {
                Ok(result) => account.errors.extend(result.err()),
                Err(panic) => account.panics.push(crate::panic_text(&*panic)),
            }
        }
        account
    }
}

/// How a [`Load`] ended.
pub struct Account {
    ledger: Arc<Ledger>,
    /// The errors that stopped threads.
    pub errors: Vec<Error>,
    /// The panics that stopped threads.
    pub panics: Vec<String>,
}

impl Account {
    /// Compares a reopened store with what was confirmed, and empties it for the next load.
    pub fn audit(&self, store: &Store) -> Result<(), String> {
        let found = self.take_all(store).map_err(|error| error.to_string())?;
        let fates = self.ledger.fates.lock();
        for (number, fate) in fates.iter() {
            let states = found.get(number).map_or(&[][..], Vec::as_slice);
            let right = match states {
                [] => {
                    matches!(fate, Fate::Sent | Fate::Ending(End::Acked) | Fate::Ended(End::Acked))
                }
                [State::Ready] => !matches!(fate, Fate::Ended(_)),
                [State::Dead] => matches!(fate, Fate::Ending(End::Dead) | Fate::Ended(End::Dead)),
                _ => false,
            };
            if !right {
                return Err(format!("message {number} was {fate:?} and came back as {states:?}"));
            }
        }
        for batch in self.ledger.batches.lock().iter() {
            let lost = |number| fates[&number] == Fate::Sent && !found.contains_key(&number);
            if batch.clone().any(lost) && !batch.clone().all(lost) {
                return Err(format!("only a part of batch {batch:?} came back"));
            }
        }
        match found.keys().find(|number| !fates.contains_key(number)) {
            Some(number) => Err(format!("message {number} was never enqueued")),
            None => Ok(()),
        }
    }

    fn take_all(&self, store: &Store) -> walq::Result<BTreeMap<u64, Vec<State>>> {
        let queue = store.find_queue(QUEUE)?;
        let mut found = BTreeMap::<_, Vec<_>>::new();
        for message in queue.list(Select::all()).chain(queue.list(Select::all().state(State::Dead)))
        {
            let message = message?;
            let number = number_of(&message.body);
            self.ledger.note_id(message.id, number);
            found.entry(number).or_default().push(message.state);
        }
        queue.purge(Select::all())?;
        queue.purge_dead(Select::all())?;
        Ok(found)
    }
}

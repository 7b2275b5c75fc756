//! Fixtures of the behaviour tests.
#![allow(dead_code, unused_imports, reason = "each test file uses a part")]

mod child;
mod files;
mod forged;
mod ledger;
mod rig;
mod segment;

use std::{
    thread,
    time::{Duration, Instant},
};

pub use child::*;
pub use files::*;
pub use forged::*;
pub use ledger::*;
pub use rig::*;
pub use segment::*;
use walq::{Backoff, DeadLetter, Lease, Queue, QueueConfig, Select, State};

/// `?` on this panics at its line, as `unwrap` would.
pub type Test<T = ()> = testresult::TestResult<T>;

pub const MS: Duration = Duration::from_millis(1);
pub const SECOND: Duration = Duration::from_secs(1);
pub const HOUR: Duration = Duration::from_secs(3600);
pub const DAY: Duration = Duration::from_secs(24 * 3600);
pub const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);
pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
/// How long, in real time, another thread gets before a test calls it stuck.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Asserts that a result is an error of the given shape.
#[macro_export]
macro_rules! assert_err {
    ($result:expr, $pattern:pat $(if $guard:expr)?) => {
        match $result {
            Err($pattern) $(if $guard)? => {}
            Err(other) => panic!("expected {}, got {other:?}", stringify!($pattern)),
            Ok(_) => panic!("expected {}, got Ok", stringify!($pattern)),
        }
    };
}

/// Settings under which a failed message is ready again at once.
pub fn no_backoff() -> QueueConfig {
    QueueConfig::new().backoff(Backoff::none())
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

/// A body of about `bytes` bytes that no other number gives.
pub fn padded(number: u64, bytes: usize) -> String {
    let mark = format!("<{number}>");
    mark.clone() + &".".repeat(bytes.saturating_sub(mark.len()))
}

/// The counts by state, such as `"2 ready, 1 dead"`, checked against what can be listed.
#[track_caller]
pub fn census(queue: &Queue) -> String {
    let stats = queue.stats();
    let counts = [
        (State::Delayed, stats.delayed),
        (State::Ready, stats.ready),
        (State::Held, stats.held),
        (State::Leased, stats.leased),
        (State::Dead, stats.dead),
    ];
    let mut parts = Vec::new();
    for (state, count) in counts {
        let listed = queue.list(Select::all().state(state));
        let listed = listed.filter(|message| message.as_ref().is_ok_and(|m| m.state == state));
        assert_eq!(listed.count() as u64, count, "the {state} messages that can be listed");
        parts.extend((count > 0).then(|| format!("{count} {state}")));
    }
    if parts.is_empty() { "empty".to_owned() } else { parts.join(", ") }
}

/// Leases a message that must be ready.
#[track_caller]
pub fn take(queue: &Queue) -> Lease {
    queue.try_lease().expect("leasing").expect("a message should be ready")
}

/// Leases and acks all that is ready, one by one, and gives the bodies in that order.
pub fn drain(queue: &Queue) -> Test<Vec<String>> {
    let mut bodies = Vec::new();
    while let Some(lease) = queue.try_lease()? {
        bodies.push(text(lease.body()));
        lease.ack()?;
    }
    Ok(bodies)
}

/// Leases and acks all that is ready, in batches, and gives the count.
pub fn discard(queue: &Queue) -> Test<u64> {
    let mut count = 0;
    while let batch = queue.try_lease_batch(500)?
        && !batch.is_empty()
    {
        count += batch.len() as u64;
        assert_eq!(queue.ack_batch(batch)?, []);
    }
    Ok(count)
}

/// The bodies of the messages that are not dead, by id.
pub fn bodies(queue: &Queue) -> Test<Vec<String>> {
    queue.list(Select::all()).map(|message| Ok(text(&message?.body))).collect()
}

pub fn letters(queue: &Queue) -> Test<Vec<DeadLetter>> {
    Ok(queue.dead_letters(Select::all()).collect::<Result<_, _>>()?)
}

/// The bodies of the dead letters, oldest death first.
pub fn dead_bodies(queue: &Queue) -> Test<Vec<String>> {
    Ok(letters(queue)?.iter().map(|letter| text(letter.body())).collect())
}

#[track_caller]
pub fn only_letter(queue: &Queue) -> DeadLetter {
    let mut letters = letters(queue).expect("listing");
    assert_eq!(letters.len(), 1, "dead letters");
    letters.remove(0)
}

/// Rejects all that is ready.
pub fn reject_all(queue: &Queue) -> Test {
    let leases = queue.try_lease_batch(usize::MAX)?;
    let outcome = walq::Outcome::Reject("no good".to_owned());
    assert_eq!(queue.store().settle(leases.iter().map(Lease::token), outcome)?, []);
    if leases.is_empty() { Ok(()) } else { reject_all(queue) }
}

/// Waits for something that another thread is bound to do.
#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < PATIENCE, "it never happened");
        thread::sleep(MS);
    }
}

/// What a thread returned. Its panic, if it had one, goes on in this thread.
#[track_caller]
pub fn joined<T>(thread: thread::JoinHandle<T>) -> T {
    eventually(|| thread.is_finished());
    thread.join().unwrap_or_else(|payload| std::panic::resume_unwind(payload))
}

/// Polls a future once, and gives its output if that was enough.
pub fn poll_once<F: Future + Unpin>(future: &mut F) -> Option<F::Output> {
    futures_lite::future::block_on(futures_lite::future::poll_once(future))
}

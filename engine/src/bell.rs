//! How threads sleep, and how a blocking call runs the future that it shares with its async twin.

use std::cell::Cell;
use std::panic::catch_unwind;
use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, OnceLock};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

/// Who waits for a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    /// A thread, which does the I/O itself when nobody else is doing it.
    Blocking,
    /// A task, which leaves all I/O to the store's threads.
    Async,
}

impl Mode {
    /// Between the steps of a long job, lets other threads or tasks run.
    pub async fn pause(self) {
        if self == Self::Blocking {
            return give_way();
        }
        let mut paused = false;
        std::future::poll_fn(|context| match std::mem::replace(&mut paused, true) {
            true => Poll::Ready(()),
            false => {
                context.waker().wake_by_ref();
                Poll::Pending
            }
        })
        .await;
    }
}

/// Called often by a thread with a long job. A caller whose sync has just ended may be waiting for
/// this very core, and the OS would let it wait for milliseconds. The job keeps at least two thirds
/// of its time, however busy the machine is.
pub(crate) fn give_way() {
    thread_local! {
        static NOT_BEFORE: Cell<Option<Instant>> = const { Cell::new(None) };
    }
    let before = Instant::now();
    if NOT_BEFORE.get().is_none_or(|time| time <= before) {
        thread::yield_now();
        NOT_BEFORE.set(Some(before + (3 * before.elapsed()).max(Duration::from_micros(50))));
    }
}

/// Yields before a caller parks. With more callers than cores, the ring usually comes meanwhile,
/// and both sides save a system call.
const YIELDS: usize = 8;

/// Lets other threads run, and says whether that is worth doing again. `turns` counts the turns
/// that the store's other callers take.
///
/// Among those, a yield is time well spent. Beside threads that compute, it gives away a whole time
/// slice, where a parked thread would be woken at once; after one such, nobody yields for a while.
pub(crate) fn yield_now(turns: impl Fn() -> u64) -> bool {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    static SHUNNED_UNTIL_US: AtomicU64 = AtomicU64::new(0);
    let now_us = || START.elapsed().as_micros() as u64;
    let before = now_us();
    if before < SHUNNED_UNTIL_US.load(Relaxed) {
        return false;
    }
    let turns_before = turns();
    thread::yield_now();
    let after = now_us();
    let short =
        after - before < 1_000 || after - before < 20 * turns().saturating_sub(turns_before);
    if !short {
        SHUNNED_UNTIL_US.store(after + 50_000, Relaxed);
    }
    short
}

thread_local! {
    static IN_WAKER: Cell<bool> = const { Cell::new(false) };
}

/// A waker is a caller's code. If it panics, that must not keep the others waiting.
pub(crate) fn wake_all(wakers: impl IntoIterator<Item = Waker>) {
    let outer = IN_WAKER.replace(true);
    wakers.into_iter().for_each(|waker| drop(catch_unwind(|| waker.wake())));
    IN_WAKER.set(outer);
}

/// Whether this thread is inside [`wake_all`]. It may then hold locks, and owe others their wake.
pub(crate) fn in_waker() -> bool {
    IN_WAKER.get()
}

/// Wakes the one thread that waits on it. A ring that comes first is not lost.
#[derive(Default)]
pub(crate) struct Bell {
    rung: AtomicBool,
    thread: OnceLock<Thread>,
}

impl Bell {
    pub fn ring(&self) {
        if !self.rung.swap(true, SeqCst)
            && let Some(thread) = self.thread.get()
        {
            thread.unpark();
        }
    }

    /// Returns after a ring, or at the deadline. It yields up to `yields` times before it parks.
    pub fn wait(&self, deadline: Option<Instant>, mut yields: usize) {
        self.thread.get_or_init(thread::current);
        while !self.rung.swap(false, SeqCst) {
            match deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())) {
                Some(left) if left.is_zero() => return,
                _ if yields > 0 => {
                    static TURNS: AtomicU64 = AtomicU64::new(0);
                    yields = if yield_now(|| TURNS.fetch_add(1, Relaxed)) { yields - 1 } else { 0 };
                }
                Some(left) => thread::park_timeout(left),
                None => thread::park(),
            }
        }
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.ring();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.ring();
    }
}

#[inline(always)]
pub(crate) fn block_on<F: Future>(future: F) -> F::Output {
    block_on_with_alarm(pin!(future), None)
}

/// Runs `future` to its end, and polls it once more when `alarm` comes.
pub(crate) fn block_on_with_alarm<F: Future>(
    mut future: Pin<&mut F>,
    mut alarm: Option<Instant>,
) -> F::Output {
    fn bell() -> (Arc<Bell>, Waker) {
        let bell = Arc::new(Bell::default());
        (bell.clone(), bell.into())
    }
    thread_local! {
        static BELL: (Arc<Bell>, Waker) = bell();
    }

    let mut run = |(bell, waker): &(Arc<Bell>, Waker)| loop {
        alarm = alarm.filter(|alarm| *alarm > Instant::now());
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(waker)) {
            return output;
        }
        bell.wait(alarm, YIELDS);
    };
    // A store may be dropped by another thread-local's destructor, after this one is gone.
    BELL.try_with(&mut run).unwrap_or_else(|_| run(&bell()))
}

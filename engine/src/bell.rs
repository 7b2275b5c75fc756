//! How threads sleep, and how a blocking call runs the future that it shares with its async twin.

use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Instant;

/// Who waits for a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    /// A thread, which does the I/O itself when nobody else is doing it.
    Blocking,
    /// A task, which leaves all I/O to the store's threads.
    Async,
}

impl Mode {
    /// Between the steps of a long job, lets the executor run its other tasks.
    pub async fn pause(self) {
        let mut paused = self == Self::Blocking;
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

/// Yields before a thread parks. With more callers than cores, the ring usually comes meanwhile,
/// and both sides save a system call.
const YIELDS: usize = 8;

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

    /// Returns after a ring, or at the deadline.
    pub fn wait(&self, deadline: Option<Instant>) {
        self.thread.get_or_init(thread::current);
        let mut yields = 0;
        while !self.rung.swap(false, SeqCst) {
            match deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())) {
                Some(left) if left.is_zero() => return,
                _ if yields < YIELDS => thread::yield_now(),
                Some(left) => thread::park_timeout(left),
                None => thread::park(),
            }
            yields += 1;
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

pub(crate) fn block_on<F: Future>(future: F) -> F::Output {
    block_on_with_alarm(future, None)
}

/// Runs `future` to its end, and polls it once more when `alarm` comes.
pub(crate) fn block_on_with_alarm<F: Future>(future: F, mut alarm: Option<Instant>) -> F::Output {
    fn bell() -> (Arc<Bell>, Waker) {
        let bell = Arc::new(Bell::default());
        (bell.clone(), bell.into())
    }
    thread_local! {
        static BELL: (Arc<Bell>, Waker) = bell();
    }
    let mut future = pin!(future);
    let mut run = |(bell, waker): &(Arc<Bell>, Waker)| loop {
        alarm = alarm.filter(|alarm| *alarm > Instant::now());
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(waker)) {
            return output;
        }
        bell.wait(alarm);
    };
    // A store may be dropped by another thread-local's destructor, after this one is gone.
    BELL.try_with(&mut run).unwrap_or_else(|_| run(&bell()))
}

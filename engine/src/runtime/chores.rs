//! The store's background threads. Each sleeps until there is work, so an idle store uses no CPU.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Poll, Waker};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Core;
use crate::bell::{Bell, Mode, wake_all};
use crate::log::Bells;
use crate::{Error, Result};

/// A kind of background work. Each has its own thread, so that none waits for another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chore {
    /// Writing the log and reading bodies for async callers.
    Write,
    /// Syncing the log for async callers, and for changes that nobody waits for.
    Sync,
    /// Meeting deadlines and forwarding dead letters.
    Deadlines,
    /// Making the next segment ready.
    Provision,
    /// Checkpoints, compaction and recycling.
    Reclaim,
}

impl Chore {
    /// Every kind.
    pub const ALL: [Self; 5] =
        [Self::Write, Self::Sync, Self::Deadlines, Self::Provision, Self::Reclaim];
}

/// How long work that failed rests before it is tried again.
pub(super) const REST: Duration = Duration::from_millis(250);

type Job = Box<dyn FnOnce(&Core) + Send>;

struct Lane {
    bell: Arc<Bell>,
    /// I/O that async callers have handed over; `None` once the store has closed.
    jobs: Mutex<Option<VecDeque<Job>>>,
}

pub(super) struct Crew {
    lanes: [Lane; Chore::ALL.len()],
    stopping: AtomicBool,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

impl Crew {
    pub fn new(Bells { write, sync, provision }: Bells) -> Self {
        let bells = [write, sync, Arc::default(), provision, Arc::default()];
        let lanes = bells.map(|bell| Lane { bell, jobs: Mutex::new(Some(VecDeque::new())) });
        Self { lanes, stopping: false.into(), threads: Mutex::default() }
    }

    #[inline]
    pub fn ring_if(&self, wanted: bool, chore: Chore) {
        if wanted {
            self.lanes[chore as usize].bell.ring();
        }
    }
}

/// What a chore did, and when it wants to run again without being rung for.
type Turn = (bool, Option<Instant>);

impl Core {
    pub(super) fn start_threads(self: &Arc<Self>) -> Result<()> {
        for chore in Chore::ALL {
            let core = self.clone();
            let thread = self.spawn(&format!("{chore:?}").to_lowercase(), move || {
                while !core.crew.stopping.load(SeqCst) {
                    if let (false, until) = core.do_chore(chore, Some(Instant::now())) {
                        core.crew.lanes[chore as usize].bell.wait(until, 0);
                    }
                }
            })?;
            self.crew.threads.lock().push(thread);
        }
        Ok(())
    }

    pub(super) fn spawn(
        &self,
        name: &str,
        run: impl FnOnce() + Send + 'static,
    ) -> Result<JoinHandle<()>> {
        let failed = |error| Error::io("start a thread for", &self.log.files.folder.path, error);
        thread::Builder::new().name(format!("walq-{name}")).spawn(run).map_err(failed)
    }

    pub(super) fn stop_threads(&self) {
        self.crew.stopping.store(true, SeqCst);
        self.crew.lanes.iter().for_each(|lane| lane.bell.ring());
        for handle in std::mem::take(&mut *self.crew.threads.lock()) {
            // A tracing subscriber that runs on one of them may be what closes the store.
            if handle.thread().id() != thread::current().id() {
                let _ = handle.join();
            }
        }
        for lane in &self.crew.lanes {
            let jobs = lane.jobs.lock().take();
            jobs.into_iter().flatten().for_each(|job| job(self));
        }
    }

    /// Does one piece of a chore. With no `now`, work that is planned for later is done at once.
    pub fn do_chore(self: &Arc<Self>, chore: Chore, now: Option<Instant>) -> Turn {
        let job =
            self.crew.lanes[chore as usize].jobs.lock().as_mut().and_then(VecDeque::pop_front);
        let had_job = job.map(|job| job(self)).is_some();
        let turn = self.log.contain_panic(|| match chore {
            Chore::Write => {
                if self.log.check().is_err() {
                    self.log.dismiss_waiters();
                    self.dismiss_waiters();
                }
                Ok((self.log.write_for_others(), None))
            }
            Chore::Sync => Ok(self.log.sync_for_others(now)),
            Chore::Deadlines => {
                self.meet_deadlines().map(|met| (met, self.clock.alarm(self.set_alarm())))
            }
            Chore::Provision => self.log.provide_ahead().map(|provided| (provided, None)),
            Chore::Reclaim => self.reclaim_step(),
        });
        let (worked, until) = turn.unwrap_or_else(|error| match (error, chore) {
            // A caller that needs the segment tries for itself, and is told.
            (Error::Closed | Error::Failed { .. }, _) | (Error::Full, Chore::Provision) => {
                (false, None)
            }
            (error, _) => {
                tracing::warn!(?chore, %error, "background work failed, and will be tried again");
                (false, Some(Instant::now() + REST))
            }
        });
        (worked || had_job, until)
    }

    /// Wakes all who wait for messages, to find that the store has closed or failed.
    pub(super) fn dismiss_waiters(&self) {
        let wakers = self.look().lines.dismiss_all();
        wake_all(wakers);
    }

    /// Runs I/O on the caller's thread if it may block, and otherwise on the thread of `chore`.
    pub(super) async fn offload<T: Send + 'static>(
        &self,
        mode: Mode,
        chore: Chore,
        io: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        if mode == Mode::Blocking {
            return io(self);
        }
        let outcome = Arc::new(Mutex::new((None, Waker::noop().clone())));
        let shared = outcome.clone();
        let job = move |core: &Self| {
            let result = core.log.contain_panic(|| io(core));
            let waker =
                std::mem::replace(&mut *shared.lock(), (Some(result), Waker::noop().clone())).1;
            wake_all([waker]);
        };
        self.crew.lanes[chore as usize]
            .jobs
            .lock()
            .as_mut()
            .ok_or(Error::Closed)?
            .push_back(Box::new(job));
        self.crew.ring_if(true, chore);
        std::future::poll_fn(|context| {
            let (result, waker) = &mut *outcome.lock();
            waker.clone_from(context.waker());
            result.take().map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

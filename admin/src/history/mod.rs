//! What happened to each message, kept after the log has been reclaimed.
//!
//! The index is derived from the log, and the queue never reads it. One thread owns it and does all
//! that touches it, so whatever goes wrong there, a panic included, ends only the history.

mod index;

use std::{
    fs,
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::PathBuf,
    sync::mpsc::{self, RecvTimeoutError, Sender},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use walq::Store;

use crate::{Error, Result, Story, event::LogReader};
use index::Index;

/// How often the log is looked at once the index has caught up.
const FEED_INTERVAL: Duration = Duration::from_millis(200);
/// How long a closing holder lets the index catch up. The next holder does the rest.
const LAST_FEED: Duration = Duration::from_secs(1);

type Task = Box<dyn FnOnce(Result<&mut Index>) + Send>;

pub(crate) struct History {
    store: Store,
    feeder: Mutex<Option<(Sender<Task>, JoinHandle<()>)>>,
}

impl History {
    /// Goes on with the store's history, if it has one.
    pub fn resume(store: &Store) -> Self {
        let history = Self { store: store.clone(), feeder: Mutex::default() };
        if folder(store).exists()
            && let Err(error) = history.feeder()
        {
            tracing::warn!(%error, "the history is not being kept");
        }
        history
    }

    pub fn keep(&self, retention: Duration) -> Result<()> {
        self.ask(move |index| index.set_retention(retention))
    }

    pub fn story(&self, id: Option<u64>, key: Option<&str>) -> Result<Story> {
        if !folder(&self.store).exists() {
            return Err(Error::refused(
                "this store keeps no history; start one with `walq history --keep 7d`",
            ));
        }
        let key = key.map(str::to_owned);
        self.store.sync()?;
        let end = self.store.end_position().get();
        self.ask(move |index| {
            while index.position() < Some(end) && index.feed()? {}
            while index.expire()? {}
            index.story(id, key.as_deref())
        })
    }

    fn ask<T: Send + 'static>(
        &self,
        task: impl FnOnce(&mut Index) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (answer, answered) = mpsc::channel();
        // A feeder that has died drops the task, and with it `answer`.
        let _ = self.feeder()?.send(Box::new(move |index| drop(answer.send(index.and_then(task)))));
        answered.recv().unwrap_or_else(|_| Err(broken(&self.store, "its thread panicked")))
    }

    fn feeder(&self) -> Result<Sender<Task>> {
        let mut feeder = self.feeder.lock();
        if let Some((tasks, _)) = feeder.as_ref().filter(|(_, thread)| !thread.is_finished()) {
            return Ok(tasks.clone());
        }
        // sled makes its own files, so root's could not be handed to the owner as they appear.
        let owner = fs::metadata(self.store.path()).map_err(Error::refused)?.uid();
        if rustix::process::geteuid().is_root() && owner != 0 {
            return Err(Error::refused(
                "root does not open another user's history; run as the owner",
            ));
        }
        let (tasks, queue) = mpsc::channel();
        // The log that a crash left unread must not be reclaimed while the index opens.
        let (store, log) = (self.store.clone(), LogReader::at_start(&self.store));
        let thread = thread::Builder::new().name("walq-history".to_owned());
        let thread = thread.spawn(move || feed(&store, log, &queue)).map_err(Error::refused)?;
        Ok(feeder.insert((tasks, thread)).0.clone())
    }
}

impl Drop for History {
    fn drop(&mut self) {
        if let Some((tasks, thread)) = self.feeder.get_mut().take() {
            drop(tasks);
            let _ = thread.join();
        }
    }
}

fn folder(store: &Store) -> PathBuf {
    store.path().join("history")
}

fn broken(store: &Store, cause: impl std::fmt::Display) -> Error {
    let folder = folder(store);
    Error::refused(format!(
        "the history failed: {cause}; the queues are not affected, and removing {} starts afresh",
        folder.display()
    ))
}

fn open(store: &Store, log: LogReader) -> Result<Index> {
    let folder = folder(store);
    let made = fs::DirBuilder::new().recursive(true).mode(0o700).create(&folder);
    made.map_err(|error| broken(store, error))?;
    Index::open(store, &folder, log).map_err(|error| broken(store, error))
}

/// Feeds the index and runs tasks on it. After a failure it rests until a task gives cause to try
/// again.
fn feed(store: &Store, log: LogReader, tasks: &mpsc::Receiver<Task>) {
    let warn = |error: &Error| tracing::warn!(%error, "the history is not being kept");
    let mut index = open(store, log).inspect_err(warn).ok();
    while !store.is_closed() {
        let wait = match index.as_mut().map(|index| Ok(index.feed()? | index.expire()?)) {
            Some(Ok(true)) => Duration::ZERO,
            Some(Ok(false)) => FEED_INTERVAL,
            Some(Err(error)) => {
                warn(&error);
                index = None;
                continue;
            }
            None => Duration::MAX,
        };
        match (tasks.recv_timeout(wait), &mut index) {
            (Ok(task), Some(index)) => task(Ok(index)),
            (Ok(task), None) => {
                task(open(store, LogReader::default()).map(|opened| index.insert(opened)))
            }
            (Err(RecvTimeoutError::Timeout), _) => {}
            (Err(RecvTimeoutError::Disconnected), _) => break,
        }
    }
    if let Some(mut index) = index {
        let start = Instant::now();
        while start.elapsed() < LAST_FEED && index.feed().unwrap_or(false) {}
    }
}

//! Notes for the user from a thread that must not wait for standard error's reader.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
        mpsc::{self, SyncSender},
    },
    thread::{self, JoinHandle},
};

use crate::output::{counted, note};

/// The notes that can wait to be printed. Any more are only counted.
const BACKLOG: usize = 1024;

pub struct Notes {
    backlog: SyncSender<String>,
    dropped: Arc<AtomicU64>,
    printer: JoinHandle<()>,
}

impl Notes {
    pub fn start() -> io::Result<Self> {
        let (backlog, waiting) = mpsc::sync_channel(BACKLOG);
        let dropped = Arc::new(AtomicU64::new(0));
        let unreported = Arc::clone(&dropped);
        let printer = thread::Builder::new().spawn(move || {
            for text in waiting {
                note(text);
                let count = unreported.swap(0, Ordering::Relaxed);
                if count > 0 {
                    note(format!("dropped {}: standard error is slow", counted(count, "note")));
                }
            }
        })?;
        Ok(Self { backlog, dropped, printer })
    }

    pub fn add(&self, text: impl Into<String>) {
        if self.backlog.try_send(text.into()).is_err() {
            self.dropped.fetch_add(1, Ordering::Relaxed);
        }
    }

    /// Waits until the backlog is printed.
    pub fn finish(self) {
        drop(self.backlog);
        let _ = self.printer.join();
    }
}

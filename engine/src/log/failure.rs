//! Stopping the log for good when it cannot be trusted any more.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::Log;
use crate::{Error, Result};

impl Log {
    /// Runs I/O on the log. If it fails or panics, the log stops for good: after a failed sync the
    /// OS may have dropped the pages, and a retry would report success without storing them.
    pub(super) fn guarded<T>(&self, io: impl FnOnce() -> Result<T>) -> Result<T> {
        self.contain_panic(io).map_err(|cause| self.fail(cause))
    }

    /// Runs work on which others depend. A panic, such as in a disk's code, stops the log, so
    /// that they get an error rather than wait for a thread that is gone.
    pub fn contain_panic<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| {
            let cause = std::io::Error::other("the thread that did it panicked");
            Err(self.fail(Error::io("work on", &self.files.folder.path, cause)))
        })
    }

    /// Stops the log without waking anybody, for a caller that holds locks. The thread that writes
    /// for others does that.
    pub fn poison(&self, cause: Error) {
        self.failure.get_or_init(|| Error::Failed { cause: Box::new(cause) });
        self.bells.write.ring();
    }

    /// Stops the log because of `cause`, and gives the error that all callers get from now on.
    fn fail(&self, cause: Error) -> Error {
        let first = self.check().is_ok();
        let error = self.stop(Error::Failed { cause: Box::new(cause) });
        if first {
            tracing::error!(store = %self.files.folder.path.display(), %error, "the log failed");
        }
        error
    }
}

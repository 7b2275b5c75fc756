//! What can go wrong.

use std::{fmt, io, path::PathBuf, sync::Arc};

use crate::{MessageId, Position};

/// The result of a call into walq.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Unless a variant says otherwise, the call changed nothing.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Error {
    /// The operating system refused an operation.
    Io {
        /// What walq tried to do, such as `read`.
        action: &'static str,
        /// The file or directory.
        path: PathBuf,
        /// The operating system's error.
        source: Arc<io::Error>,
    },
    /// Confirmed data is damaged or missing. No file was changed.
    Corrupt {
        /// The damaged file.
        path: PathBuf,
        /// Where in the file the damage starts.
        offset: u64,
        /// What is wrong there.
        detail: String,
    },
    /// A later release of walq wrote the store. No file was changed.
    NewerFormat {
        /// The file that says so.
        path: PathBuf,
        /// Its format version.
        version: u32,
    },
    /// There is no store at the path, and none was to be created.
    NoStore {
        /// The directory.
        path: PathBuf,
    },
    /// The store is open elsewhere.
    Locked {
        /// The store's directory.
        path: PathBuf,
        /// The process that opened it last, if that can be read.
        pid: Option<u32>,
    },
    /// The disk budget or the volume has no room. The store is healthy and can be drained.
    Full,
    /// The queue is at its bound on length or bytes.
    QueueFull {
        /// The queue's name.
        queue: String,
    },
    /// The store, or the consumer, was closed.
    Closed,
    /// A write or sync of the log failed, so the store takes no changes until it is reopened. A
    /// call that was waiting at the time happened wholly or not at all; reopening shows which.
    Failed {
        /// The first failure.
        cause: Box<Error>,
    },
    /// The lease has ended, so the message may be with another holder.
    LeaseLost,
    /// The queue knows the key with a different body.
    KeyConflict {
        /// The queue's name.
        queue: String,
        /// The key.
        key: String,
        /// The message that has it.
        id: MessageId,
    },
    /// No queue is bound to receive the published message.
    NoRoute {
        /// The exchange's name.
        exchange: String,
        /// The key that matched no binding.
        routing_key: String,
    },
    /// The queue does not exist, or was deleted.
    NoQueue {
        /// The queue's name.
        queue: String,
    },
    /// The exchange does not exist.
    NoExchange {
        /// The exchange's name.
        exchange: String,
    },
    /// Something is past its size limit.
    TooLarge {
        /// What it is, such as `body`.
        what: &'static str,
        /// Its size in bytes, as far as it was read.
        size: u64,
        /// The limit in bytes.
        limit: u64,
    },
    /// An argument or setting cannot be used.
    Invalid {
        /// What is wrong with it.
        reason: String,
    },
    /// The log no longer reaches back to the position asked for.
    Reclaimed {
        /// The oldest position that can still be read.
        oldest: Position,
    },
}

impl Error {
    pub(crate) fn invalid(reason: impl Into<String>) -> Self {
        Self::Invalid { reason: reason.into() }
    }

    pub(crate) fn io(action: &'static str, path: impl Into<PathBuf>, source: io::Error) -> Self {
        Self::Io { action, path: path.into(), source: Arc::new(source) }
    }

    pub(crate) fn is_io(&self, kind: io::ErrorKind) -> bool {
        matches!(self, Self::Io { source, .. } if source.kind() == kind)
    }
}

/// Refuses `size` bytes of `what` if they are more than `limit`.
#[inline]
pub(crate) fn at_most(what: &'static str, size: usize, limit: usize) -> Result<()> {
    if size > limit {
        return Err(Error::TooLarge { what, size: size as u64, limit: limit as u64 });
    }
    Ok(())
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Io { action, path, source } => {
                write!(f, "cannot {action} {}: {source}", path.display())
            }
            Self::Corrupt { path, offset, detail } => write!(
                f,
                "{} is damaged at offset {offset}: {detail}; `walq verify` lists the damage, and \
                 `walq repair --to DIR` saves what can be read",
                path.display()
            ),
            Self::NewerFormat { path, version } => {
                write!(f, "{} has format {version}; upgrade walq to open it", path.display())
            }
            Self::NoStore { path } => write!(f, "there is no store at {}", path.display()),
            Self::Locked { path, pid: Some(pid) } => {
                write!(f, "the store at {} is held by process {pid}", path.display())
            }
            Self::Locked { path, pid: None } => {
                write!(f, "the store at {} is held by another process", path.display())
            }
            Self::Full => f.write_str(
                "the store has no room: drain or purge messages, free disk space or raise the budget",
            ),
            Self::QueueFull { queue } => {
                write!(f, "queue {queue:?} is at its bound: drain it or raise the bound")
            }
            Self::Closed => f.write_str("the store or consumer is closed"),
            Self::Failed { cause } => write!(f, "the store must be reopened: {cause}"),
            Self::LeaseLost => f.write_str("the lease has ended; the message may be delivered again"),
            Self::KeyConflict { queue, key, id } => {
                write!(f, "queue {queue:?} has key {key:?} with a different body, as message {id}")
            }
            Self::NoRoute { exchange, routing_key } => {
                write!(f, "no queue is bound to exchange {exchange:?} for key {routing_key:?}")
            }
            Self::NoQueue { queue } => write!(f, "there is no queue {queue:?}"),
            Self::NoExchange { exchange } => write!(f, "there is no exchange {exchange:?}"),
            Self::TooLarge { what, size, limit } => {
                write!(f, "{what} too large: {size} bytes, and the limit is {limit}")
            }
            Self::Invalid { reason } => f.write_str(reason),
            Self::Reclaimed { oldest } => {
                write!(f, "that part of the log was reclaimed; it now starts at position {oldest}")
            }
        }
    }
}

// The text already includes the cause, so `source` would make reports repeat it.
impl std::error::Error for Error {}

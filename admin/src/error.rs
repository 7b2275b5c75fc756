//! Why a request failed.

use std::{fmt, path::PathBuf};

/// The result of a request.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a request failed.
#[derive(Debug)]
#[non_exhaustive]
pub enum Error {
    /// The store, opened by this process, gave an error.
    Store(walq::Error),
    /// The request was turned down, here or by the process that holds the store, for this reason.
    Refused(String),
    /// Another process holds the store and takes no requests.
    Unreachable {
        /// The store's directory.
        path: PathBuf,
        /// The holder, if the store names it.
        pid: Option<u32>,
        /// What went wrong with its socket; `None` if it serves none.
        cause: Option<String>,
    },
    /// The holder went away after it was sent a change, which may or may not have been made.
    OutcomeUnknown,
    /// The receiver of a reply stopped listening.
    Abandoned,
}

impl Error {
    pub(crate) fn refused(reason: impl fmt::Display) -> Self {
        Self::Refused(reason.to_string())
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Store(error) => error.fmt(f),
            Self::Refused(reason) => f.write_str(reason),
            Self::Unreachable { path, pid, cause } => {
                write!(f, "the store {} is locked by ", path.display())?;
                match pid {
                    Some(pid) => write!(f, "process {pid}")?,
                    None => f.write_str("another process")?,
                }
                match cause {
                    Some(cause) => write!(f, ", whose operator socket is of no use: {cause}"),
                    None => f.write_str(
                        ", which serves no operator socket, or is still opening it; stop it, or add \
                         `let _admin = walq_admin::serve(&store)?;` where it opens the store",
                    ),
                }
            }
            Self::OutcomeUnknown => f.write_str(
                "the process that held the store went away before it answered, so the outcome of \
                 the last change is unknown; look at the store before repeating it",
            ),
            Self::Abandoned => f.write_str("the reply was abandoned"),
        }
    }
}

impl std::error::Error for Error {}

impl From<walq::Error> for Error {
    fn from(error: walq::Error) -> Self {
        Self::Store(error)
    }
}

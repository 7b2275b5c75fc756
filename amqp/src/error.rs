//! Why a server or a forwarder could not start or go on.

use std::{fmt, io};

/// Why a server or a forwarder could not start or go on.
#[derive(Debug)]
#[non_exhaustive]
pub enum Error {
    /// The store failed.
    Store(walq::Error),
    /// The operating system refused something.
    Io {
        /// What was being done.
        action: String,
        /// The refusal.
        source: io::Error,
    },
    /// A setting, a users file, a certificate or a URL cannot be used.
    Invalid {
        /// What is wrong with it.
        reason: String,
    },
    /// The remote broker refused the login or the exchange, and waiting will not change that.
    Refused {
        /// What the broker said.
        reason: String,
    },
}

impl Error {
    pub(crate) fn io(action: impl Into<String>) -> impl FnOnce(io::Error) -> Self {
        |source| Self::Io { action: action.into(), source }
    }

    pub(crate) fn invalid(reason: impl Into<String>) -> Self {
        Self::Invalid { reason: reason.into() }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Store(error) => error.fmt(f),
            Self::Io { action, source } => write!(f, "cannot {action}: {source}"),
            Self::Invalid { reason } => f.write_str(reason),
            Self::Refused { reason } => write!(f, "the broker refused: {}", reason.escape_debug()),
        }
    }
}

impl std::error::Error for Error {}

impl From<walq::Error> for Error {
    fn from(error: walq::Error) -> Self {
        Self::Store(error)
    }
}

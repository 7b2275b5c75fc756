//! The numbers that name things, each with a type of its own.

use std::{fmt, str::FromStr};

use bincode::{Decode, Encode};

use crate::Error;

macro_rules! number {
    ($(#[$doc:meta])* $name:ident, $what:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Encode, Decode)]
        pub struct $name(pub(crate) u64);

        impl $name {
            /// The number itself.
            pub const fn get(self) -> u64 {
                self.0
            }
        }

        impl From<u64> for $name {
            fn from(number: u64) -> Self {
                Self(number)
            }
        }

        impl From<$name> for u64 {
            fn from(number: $name) -> Self {
                number.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }

        impl FromStr for $name {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self, Error> {
                let invalid = |_| Error::invalid(format!("{text:?} is not {}", $what));
                text.parse().map(Self).map_err(invalid)
            }
        }
    };
}

number!(
    /// Names a message within its store. Ids rise, may skip, and are never used twice.
    MessageId,
    "a message id"
);

number!(
    /// A place in the log. Later commits have higher positions.
    Position,
    "a log position"
);

impl MessageId {
    /// Ids stay below this, which leaves the top byte of a sort key for the priority.
    pub(crate) const LIMIT: u64 = 1 << 56;
}

impl Position {
    pub(crate) const fn new(file: u32, offset: u32) -> Self {
        Self((file as u64) << 32 | offset as u64)
    }

    pub(crate) const fn file(self) -> u32 {
        (self.0 >> 32) as u32
    }

    pub(crate) const fn offset(self) -> u32 {
        self.0 as u32
    }

    pub(crate) const fn plus(self, bytes: usize) -> Self {
        Self(self.0.saturating_add(bytes as u64))
    }
}

/// Names a queue in the log. A queue that is deleted and declared again gets a new one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Encode, Decode)]
pub(crate) struct QueueId(pub u64);

/// A queue as a caller holds it. The name outlives the queue, for errors.
#[derive(Clone, Debug)]
pub(crate) struct QueueRef {
    pub id: QueueId,
    pub name: std::sync::Arc<str>,
}

impl QueueRef {
    pub fn missing(&self) -> Error {
        Error::NoQueue { queue: self.name.to_string() }
    }
}

/// Names one lease of one message. Its text form can be handed to another process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Token {
    pub(crate) queue: QueueId,
    pub(crate) id: MessageId,
    /// Counts up from a random value that is drawn each time the store is opened.
    pub(crate) serial: u64,
}

impl Token {
    /// The leased message.
    pub fn id(&self) -> MessageId {
        self.id
    }
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}-{:016x}", self.id, self.queue.0, self.serial)
    }
}

impl FromStr for Token {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parse = || {
            let (id, rest) = text.split_once('-')?;
            let (queue, serial) = rest.split_once('-')?;
            Some(Self {
                queue: QueueId(queue.parse().ok()?),
                id: id.parse().ok()?,
                serial: u64::from_str_radix(serial, 16).ok()?,
            })
        };
        parse().ok_or_else(|| Error::invalid(format!("{text:?} is not a lease token")))
    }
}

//! What an operator can ask of a store, and what comes back.

use std::{path::PathBuf, time::Duration};

use bincode::{Decode, Encode};
use serde::Serialize;
use walq::{ExchangeKind, Outcome, Token};

use crate::{Changes, Draft, Error, LogPage, Record, Selection, Settings, Stats, Story, Text};

/// What an operator can ask of a store. Each variant names the [`Reply`] that it gives; one that
/// gives *pages* is for [`Client::stream`](crate::Client::stream).
#[derive(Clone, Debug, Encode, Decode)]
pub enum Request {
    /// Creates or updates a queue. Gives its `Vec<Settings>`.
    Declare(String, Changes),
    /// The `Vec<Settings>` of one queue, or of all.
    Settings(Option<String>),
    /// Pauses (`true`) or resumes a queue. Gives `()`.
    Pause(String, bool),
    /// Deletes a queue. Gives the `u64` count of messages that went with it.
    Delete(String),
    /// Enqueues one message for each body, in order, until one is refused; a missing queue is
    /// created. Gives pages of `Vec<Sent>`.
    Enqueue(String, Draft, Vec<Vec<u8>>),
    /// Publishes a body to an exchange under a routing key. Gives `Vec<Sent>`.
    Publish(String, String, Draft, Vec<u8>),
    /// Takes up to so many detached leases, for the queue's lease time or another. Gives pages of
    /// `Vec<Record>`.
    Lease(String, usize, Option<Duration>),
    /// Waits up to so long for a lease that is nacked if this client dies. Gives `Option<Job>`.
    Take(String, Duration),
    /// Settles or extends leases. Gives the `Vec<Text<Token>>` of those that were lost.
    Settle(Vec<Text<Token>>, Settlement),
    /// The [`Stats`] of the store with one queue, or with all.
    Stats(Option<String>),
    /// One message by id, as [`Shown`].
    Show(u64),
    /// The chosen messages, as pages of `Vec<Record>`.
    List(Selection),
    /// The `Vec<u64>` of their ids.
    Ids(Selection),
    /// Their `u64` count.
    Count(Selection),
    /// Replays the chosen dead letters. Gives the `u64` count.
    Replay(Selection),
    /// Deletes the chosen dead letters or waiting messages. Gives the `u64` count.
    Purge(Selection),
    /// Moves the chosen waiting messages to another queue. Gives the `u64` count.
    Move(Selection, String),
    /// Deletes one waiting message by id. Gives `()`.
    Cancel(u64),
    /// Creates an exchange. Gives `()`.
    DeclareExchange(String, Text<ExchangeKind>),
    /// Deletes an exchange. Gives `()`.
    DeleteExchange(String),
    /// Binds an exchange to a queue under a key. Gives `()`.
    Bind(String, String, String),
    /// Removes such a binding. Gives `()`.
    Unbind(String, String, String),
    /// Gives `Vec<Exchange>`.
    Exchanges,
    /// Every message of these queues (none: of all) with an id above the one given, by id, as pages
    /// of `Vec<Record>`.
    Export(Vec<String>, u64),
    /// Checks records as an import would. Gives `Option<(usize, String)>`: the index of the first
    /// bad one, and what is wrong with it.
    CheckImport(Vec<Record>),
    /// Imports records in one atomic step, creating missing queues. Gives the `u64` count.
    Import(Vec<Record>),
    /// Has the holder copy the store to an absolute path. Gives `()`.
    Backup(PathBuf),
    /// Checks every checksum. Gives a [`Verdict`].
    Verify,
    /// Reads the log from a position or its start, waiting up to so long at its end. Gives a
    /// [`LogPage`].
    Log(Option<u64>, Duration),
    /// Starts the history, or changes its retention. Gives `()`.
    KeepHistory(Duration),
    /// The [`Story`] of the message with this id and of those with this key.
    History(Option<u64>, Option<String>),
}

impl Request {
    /// Whether it may be sent again when nobody knows if it ran.
    pub(crate) fn is_repeatable(&self) -> bool {
        use Request::*;
        match self {
            Settings(_) | Stats(_) | Show(_) | List(_) | Ids(_) | Count(_) | Exchanges => true,
            Export(..) | CheckImport(_) | Verify | Log(..) | History(..) => true,
            // A lease that nobody received runs out by itself.
            Take(..) => true,
            Enqueue(_, _, bodies) => bodies.is_empty(),
            _ => false,
        }
    }

    /// Makes a listing go on after `page`, should it have to be sent again.
    pub(crate) fn resume_after(&mut self, page: &[Record]) {
        match (self, page.last()) {
            (Self::List(selection), _) => selection.resume_after(page),
            (Self::Export(_, after), Some(last)) => *after = last.id,
            _ => {}
        }
    }
}

/// What to do with a lease; see [`walq::Outcome`].
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub enum Settlement {
    /// The message is done.
    Ack,
    /// The attempt failed with this error.
    Nack(String),
    /// The message dies with this error.
    Reject(String),
    /// It goes back after this delay, and the attempt is not counted.
    Release(Duration),
    /// The lease goes on, for this long from now.
    Extend(Duration),
}

impl Settlement {
    /// The outcome that ends the lease, or else the time to extend it by.
    pub(crate) fn into_outcome(self) -> Result<Outcome, Duration> {
        match self {
            Self::Ack => Ok(Outcome::Ack),
            Self::Nack(error) => Ok(Outcome::Nack(error)),
            Self::Reject(error) => Ok(Outcome::Reject(error)),
            Self::Release(Duration::ZERO) => Ok(Outcome::Release),
            Self::Release(delay) => Ok(Outcome::ReleaseAfter(delay)),
            Self::Extend(time) => Err(time),
        }
    }
}

macro_rules! replies {
    ($($(#[$doc:meta])* $name:ident($type:ty),)*) => {
        /// The answer to a [`Request`], or one page of it. It converts to the type that it holds.
        #[derive(Debug, Encode, Decode)]
        pub enum Reply {
            $($(#[$doc])* $name($type),)*
        }

        $(impl From<$type> for Reply {
            fn from(value: $type) -> Self {
                Self::$name(value)
            }
        }

        impl TryFrom<Reply> for $type {
            type Error = Error;

            fn try_from(reply: Reply) -> Result<Self, Error> {
                match reply {
                    Reply::$name(value) => Ok(value),
                    _ => Err(Error::refused("the reply is not of the kind that was expected")),
                }
            }
        })*
    };
}

replies! {
    /// Nothing to tell.
    Done(()),
    /// A number of messages.
    Count(u64),
    /// Ids of messages.
    Ids(Vec<u64>),
    /// Messages that were enqueued.
    Sent(Vec<Sent>),
    /// Messages.
    Records(Vec<Record>),
    /// One message.
    Shown(Box<Shown>),
    /// A message to work on, if one came.
    Job(Option<Job>),
    /// Leases that had ended.
    Lost(Vec<Text<Token>>),
    /// Settings of queues.
    Settings(Vec<Settings>),
    /// Numbers.
    Stats(Stats),
    /// Exchanges.
    Exchanges(Vec<Exchange>),
    /// The first bad record of an import.
    Checked(Option<(usize, String)>),
    /// The result of a verification.
    Verdict(Verdict),
    /// Transitions from the log.
    Log(LogPage),
    /// Transitions from the history.
    Story(Story),
}

/// The result of enqueueing one message.
#[derive(Clone, Copy, Debug, Encode, Decode, Serialize)]
pub struct Sent {
    /// Its id.
    pub id: u64,
    /// Whether the queue already knew its key, so that nothing was added.
    pub duplicate: bool,
    /// Whether the queue was full, so that it went straight to the dead letters.
    pub overflowed: bool,
}

impl From<walq::Enqueued> for Sent {
    fn from(sent: walq::Enqueued) -> Self {
        Self { id: sent.id.get(), duplicate: sent.duplicate, overflowed: sent.overflowed }
    }
}

/// One message, explained.
#[derive(Clone, Debug, Encode, Decode, Serialize)]
pub struct Shown {
    /// The message.
    #[serde(flatten)]
    pub record: Record,
    /// Why it is not being delivered.
    pub why: String,
}

/// A leased message for a worker.
#[derive(Clone, Debug, Encode, Decode)]
pub struct Job {
    /// The lease.
    pub token: Text<Token>,
    /// How long the lease lasts unless it is extended.
    pub lease_time: Duration,
    /// Which attempt this is; the first is 1.
    pub attempt: u32,
    /// The message's key.
    pub key: Option<String>,
    /// The message's group.
    pub group: Option<String>,
    /// The message's body.
    pub body: Vec<u8>,
}

/// An exchange.
#[derive(Clone, Debug, Encode, Decode)]
pub struct Exchange {
    /// Its name.
    pub name: String,
    /// How it matches routing keys.
    pub kind: Text<ExchangeKind>,
    /// The queue and the key of each binding.
    pub bindings: Vec<(String, String)>,
}

/// What a verification found; see [`walq::Verified`].
#[derive(Clone, Debug, Encode, Decode, Serialize)]
pub struct Verdict {
    /// The files read.
    pub files: u64,
    /// The bytes read.
    pub bytes: u64,
    /// The messages that the store holds.
    pub messages: u64,
    /// What is damaged.
    pub damage: Vec<Damage>,
    /// A write that a crash cut short. It is not damage, and the next open removes it.
    pub torn_tail: Option<Damage>,
}

/// A bad place in a file.
#[derive(Clone, Debug, Encode, Decode, Serialize)]
pub struct Damage {
    /// The file.
    pub path: String,
    /// The offset in it.
    pub offset: u64,
    /// What is wrong there.
    pub detail: String,
}

impl From<walq::Damage> for Damage {
    fn from(walq::Damage { path, offset, detail, .. }: walq::Damage) -> Self {
        Self { path: path.display().to_string(), offset, detail }
    }
}

impl From<walq::Verified> for Verdict {
    fn from(verified: walq::Verified) -> Self {
        Self {
            files: verified.files,
            bytes: verified.bytes,
            messages: verified.messages,
            damage: verified.damage.into_iter().map(Into::into).collect(),
            torn_tail: verified.torn_tail.map(|tail| Damage {
                path: tail.path.display().to_string(),
                offset: tail.offset,
                detail: "a crash cut the last write short; the next open removes it".to_owned(),
            }),
        }
    }
}

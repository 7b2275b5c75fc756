//! Lets operators inspect and repair a [`walq::Store`] while your program holds it.
//!
//! ```
//! # let dir = tempfile::tempdir()?;
//! let store = walq::Store::open(dir.path())?;
//! let _admin = walq_admin::serve(&store)?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! While `_admin` lives, the `walq` command works on the store through a Unix socket in its
//! directory. [`metrics`] renders the store for Prometheus. With the feature `history`,
//! [`Admin::keep_history`] records what happens to each message.
//!
//! A program does what the command does by giving a [`Request`] to a [`Client`].

mod client;
mod connection;
mod error;
mod event;
#[cfg_attr(feature = "history", path = "history/mod.rs")]
#[cfg_attr(not(feature = "history"), path = "history/absent.rs")]
mod history;
mod listing;
mod metrics;
mod record;
mod request;
mod server;
mod session;
mod settings;
mod socket;
mod stats;
mod values;
mod wire;

pub use client::{Client, Held, Opener};
pub use error::{Error, Result};
pub use event::{Event, Gap, LogPage, Story};
pub use listing::{Scope, Selection};
pub use metrics::metrics;
pub use record::{Death, Draft, Record};
pub use request::{Damage, Exchange, Job, Reply, Request, Sent, Settlement, Shown, Verdict};
pub use server::{Admin, serve};
pub use session::find_queue;
pub use settings::{Backoff, Changes, Settings};
pub use stats::{Consumer, QueueStats, Stats, StoreStats};
pub use values::{Bytes, Headers, Text, Time};

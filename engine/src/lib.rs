#![doc = include_str!("guide.md")]
#![forbid(unsafe_code)]

// From the top down; each layer knows only those below it:
//   worker      with typed: conveniences, built on the public API alone
//   api, audit  what callers hold
//   runtime     the lock, the threads, opening and closing
//   decide      commands: what a call does, as records
//   state       the queues as a pure state machine
//   log         frames, segments, group commit and space
//   disk        files and directories, real or simulated
#[macro_use]
mod setters;

mod api;
mod audit;
mod bell;
mod clock;
mod codec;
mod config;
mod decide;
pub mod disk;
mod envelope;
mod error;
#[cfg(feature = "sim")]
#[doc(hidden)]
pub mod fuzzing;
mod ids;
mod limits;
mod log;
mod message;
mod runtime;
mod select;
#[cfg(feature = "sim")]
pub mod sim;
mod state;
mod stats;
mod time;
#[cfg(feature = "serde")]
mod typed;
mod words;
mod worker;

pub use api::consumer::Consumer;
pub use api::lease::Lease;
pub use api::options::{Durability, Options};
pub use api::queue::Queue;
pub use api::routing::{Binding, Exchange};
pub use api::store::Store;
pub use api::transaction::{Pending, Transaction};
pub use api::transition::{Transition, TransitionKind};
pub use api::transitions::Transitions;
pub use audit::{Damage, Repaired, Verified};
pub use clock::ManualClock;
pub use config::{Backoff, QueueConfig};
pub use error::{Error, Result};
pub use ids::{MessageId, Position, Token};
pub use message::{DeadLetter, Death, Enqueued, Message, MessageInfo, Outcome, Payload};
#[cfg(feature = "sim")]
pub use runtime::Chore;
pub use select::Select;
pub use stats::{ConsumerStats, QueueStats, Recovery, StoreStats, TornTail, Totals};
#[cfg(feature = "serde")]
pub use typed::TypedQueue;
pub use words::{ExchangeKind, Overflow, Reason, State};
pub use worker::{Failure, Job, Stopper, Worker};

/// A list that needs no allocation for one item, which is what most calls handle.
type Few<T> = smallvec::SmallVec<[T; 1]>;

//! Queues and exchanges as AMQP sees them.
//!
//! The store holds all that lasts: a declaration is kept, as its own frame, in the metadata of
//! what it made. Held here is only what ends with the server: who owns and who consumes a queue.

mod arguments;
mod exchanges;
mod queues;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use amq_protocol::frame::{AMQPFrame, gen_frame, parse_frame};
use amq_protocol::protocol::{AMQPClass, AMQPSoftError as Soft};
use amq_protocol::types::ShortString;
use parking_lot::{Mutex, RwLock};
use walq::Store;

pub(crate) use self::arguments::{integer, refuse_arguments, ttl_of};
pub(crate) use self::queues::{Source, count};
use crate::output::encode;
use crate::refusal::{Result, refuse};

const RESERVED_PREFIX: &str = "amq.";

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct ConnectionId(u64);

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct ConsumerId(u64);

pub(crate) struct Topology {
    pub store: Store,
    /// Also held across every change of a queue, an exchange or a binding, so that what was
    /// checked beforehand still holds.
    usage: Mutex<HashMap<String, queues::Usage>>,
    /// Apart from `usage`, because every publish asks and must not wait for a declaration's sync.
    internal_exchanges: RwLock<HashSet<String>>,
    ids: AtomicU64,
}

impl Topology {
    /// Deletes what was not to outlive the last server, and adds the built-in exchanges.
    pub fn recover(store: &Store) -> walq::Result<Arc<Self>> {
        let topology = Self {
            store: store.clone(),
            usage: Mutex::default(),
            internal_exchanges: RwLock::default(),
            ids: AtomicU64::default(),
        };
        topology.recover_queues()?;
        match topology.recover_exchanges() {
            // Consumers are what will make room, so they must be able to connect.
            Err(walq::Error::Full) => {
                tracing::warn!("the store has no room for the amq.* exchanges")
            }
            other => other?,
        }
        Ok(topology.into())
    }

    pub fn next_connection(&self) -> ConnectionId {
        ConnectionId(self.ids.fetch_add(1, Ordering::Relaxed))
    }
}

/// A name for a queue or a consumer whose client gave none.
pub(crate) fn generated_name(kind: &str) -> ShortString {
    let random: String = std::iter::repeat_with(fastrand::alphanumeric).take(22).collect();
    format!("{RESERVED_PREFIX}{kind}-{random}").into()
}

fn to_metadata(declaration: AMQPClass) -> Result<Vec<u8>> {
    encode(Vec::new(), gen_frame(&AMQPFrame::Method(1, declaration)))
}

/// `None` for what the library or the command line made.
fn from_metadata(metadata: &[u8]) -> Option<AMQPClass> {
    match parse_frame(metadata) {
        Ok((_, AMQPFrame::Method(_, declaration))) => Some(declaration),
        _ => None,
    }
}

fn check_not_reserved(kind: &str, name: &str) -> Result {
    if name.starts_with(RESERVED_PREFIX) {
        refuse!(Soft::ACCESSREFUSED, "{kind} name '{name}' contains reserved prefix 'amq.*'");
    }
    Ok(())
}

/// Refuses a second declaration unless it agrees with the first on every one of `settings`.
fn check_equivalent<'a>(
    kind: &str,
    name: &str,
    settings: impl IntoIterator<Item = (&'a str, bool)>,
) -> Result {
    if let Some((setting, _)) = settings.into_iter().find(|(_, agrees)| !agrees) {
        refuse!(
            Soft::PRECONDITIONFAILED,
            "inequivalent arg '{setting}' for {kind} '{name}' in vhost '/'"
        );
    }
    Ok(())
}

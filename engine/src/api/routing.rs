//! Exchanges, bindings and publishing.

use super::store::check_new_name;
use super::twins;
use crate::error::at_most;
use crate::limits::{HEADER_BYTES, check_name};
use crate::state::State;
use crate::{Enqueued, ExchangeKind, Message, Result, Store, Transaction};

/// An exchange as it is now.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Exchange {
    /// Its name.
    pub name: String,
    /// How it matches routing keys.
    pub kind: ExchangeKind,
    /// Bytes that walq stores and does not interpret.
    pub metadata: Vec<u8>,
    /// Its bindings, by key.
    pub bindings: Vec<Binding>,
}

/// Leads the messages that match a key from an exchange to a queue.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Binding {
    /// The queue's name.
    pub queue: String,
    /// The key or pattern.
    pub key: String,
}

fn describe(state: &State, name: &str) -> Result<Exchange> {
    let exchange = state.exchange(name)?;
    let bindings = exchange.bindings.iter().filter_map(|(key, queue)| {
        Some(Binding { queue: state.queue(*queue)?.name.to_string(), key: key.clone() })
    });
    let (kind, metadata) = (exchange.kind, exchange.metadata.clone());
    Ok(Exchange { name: name.into(), kind, metadata, bindings: bindings.collect() })
}

impl Store {
    /// Creates an exchange, unless it exists.
    ///
    /// ```
    /// # use walq::ExchangeKind;
    /// # let dir = tempfile::tempdir().unwrap();
    /// # let store = walq::Store::open(dir.path())?;
    /// let audit = store.queue("audit")?;
    /// store.declare_exchange("events", ExchangeKind::Topic)?;
    /// store.bind("events", "audit", "order.#")?;
    /// store.publish("events", "order.paid", "42")?;
    /// assert_eq!(audit.lease()?.routing_key(), "order.paid");
    /// # Ok::<(), walq::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`](crate::Error::Invalid) if it exists as another kind.
    pub fn declare_exchange(&self, name: &str, kind: ExchangeKind) -> Result<()> {
        check_new_name("exchange name", name)?;
        self.core().commit_blocking(|change| change.declare_exchange(name, kind, None))
    }

    /// As [`declare_exchange`](Self::declare_exchange), and sets its metadata: at most 64 KiB.
    pub fn declare_exchange_with(
        &self,
        name: &str,
        kind: ExchangeKind,
        metadata: Vec<u8>,
    ) -> Result<()> {
        check_new_name("exchange name", name)?;
        at_most("metadata", metadata.len(), HEADER_BYTES)?;
        self.core().commit_blocking(|change| change.declare_exchange(name, kind, Some(&metadata)))
    }

    /// Deletes an exchange with its bindings.
    pub fn delete_exchange(&self, name: &str) -> Result<()> {
        self.core().commit_blocking(|change| change.delete_exchange(name))
    }

    /// The exchange of this name, or [`Error::NoExchange`](crate::Error::NoExchange).
    pub fn exchange(&self, name: &str) -> Result<Exchange> {
        describe(&self.core().look().state, name)
    }

    /// Every exchange that was declared, by name.
    pub fn exchanges(&self) -> Vec<Exchange> {
        let state = &self.core().look().state;
        state.exchanges.keys().filter_map(|name| describe(state, name).ok()).collect()
    }

    /// Binds a queue to an exchange under a key, unless it is.
    pub fn bind(&self, exchange: &str, queue: &str, key: &str) -> Result<()> {
        check_name("binding key", key)?;
        self.core().commit_blocking(|change| change.bind(exchange, queue, key, true))
    }

    /// Removes a binding, if there is one.
    pub fn unbind(&self, exchange: &str, queue: &str, key: &str) -> Result<()> {
        self.core().commit_blocking(|change| change.bind(exchange, queue, key, false))
    }

    /// Whether a message published now would reach any queue.
    pub fn routes(&self, exchange: &str, routing_key: &str) -> Result<bool> {
        check_name("routing key", routing_key)?;
        self.core().look().state.route(exchange, routing_key).map(|queues| !queues.is_empty())
    }

    twins! {
        /// Copies a message to every queue that the exchange matches, or to none. The results are
        /// in the order in which those queues were created. The exchange with the empty name always
        /// exists, and routes by queue name.
        ///
        /// # Errors
        ///
        /// [`Error::NoRoute`](crate::Error::NoRoute) if no queue matches; otherwise as
        /// [`Queue::enqueue`](crate::Queue::enqueue), for any of the queues.
        fn publish / publish_async(&self, exchange: &str, routing_key: &str, message: impl Into<Message>) -> Result<Vec<Enqueued>> {
            |mode| self.publication(exchange, routing_key, message.into()).commit_as(mode)
        }
        dropped: "the message reaches all its queues or none."
    }

    fn publication(&self, exchange: &str, routing_key: &str, message: Message) -> Transaction {
        let mut transaction = self.transaction();
        transaction.publish(exchange, routing_key, message);
        transaction
    }
}

//! Declaring and deleting exchanges, and binding queues to them.

use amq_protocol::protocol::exchange::{AMQPMethod, Declare, Delete};
use amq_protocol::protocol::{AMQPClass, AMQPSoftError as Soft};
use walq::{Exchange, ExchangeKind};

use super::{
    ConnectionId, RESERVED_PREFIX, Topology, check_equivalent, check_not_reserved, from_metadata,
    refuse_arguments, to_metadata,
};
use crate::refusal::{Result, refuse};

/// The declaration that made `exchange`, or one that would have.
fn declaration(exchange: &Exchange) -> Declare {
    match from_metadata(&exchange.metadata) {
        Some(AMQPClass::Exchange(AMQPMethod::Declare(declare))) => declare,
        _ => Declare { durable: true, ..Declare::default() },
    }
}

fn check_not_default(name: &str) -> Result {
    if name.is_empty() {
        refuse!(Soft::ACCESSREFUSED, "operation not permitted on the default exchange");
    }
    Ok(())
}

impl Topology {
    pub(super) fn recover_exchanges(&self) -> walq::Result<()> {
        for exchange in self.store.exchanges() {
            let declare = declaration(&exchange);
            if !declare.durable {
                self.store.delete_exchange(&exchange.name)?;
            } else if declare.internal {
                self.internal_exchanges.write().insert(exchange.name);
            }
        }
        for kind in ExchangeKind::ALL {
            let name = format!("{RESERVED_PREFIX}{kind}");
            if self.store.exchange(&name).is_err() {
                self.store.declare_exchange(&name, kind)?;
            }
        }
        Ok(())
    }

    pub fn declare_exchange(&self, declare: Declare) -> Result {
        let name = declare.exchange.to_string();
        check_not_default(&name)?;
        let _changing = self.usage.lock();
        let existing = self.store.exchange(&name);
        if declare.passive {
            return Ok(existing.map(drop)?);
        }
        let Ok(kind) = declare.kind.as_str().parse::<ExchangeKind>() else {
            refuse!(
                Soft::PRECONDITIONFAILED,
                "unknown exchange type '{}': walq has direct, fanout and topic",
                declare.kind
            );
        };
        refuse_arguments("exchange", &declare.arguments)?;
        if let Ok(existing) = existing {
            let first = declaration(&existing);
            let agreement = [
                ("type", existing.kind == kind),
                ("durable", first.durable == declare.durable),
                ("auto_delete", first.auto_delete == declare.auto_delete),
                ("internal", first.internal == declare.internal),
            ];
            return check_equivalent("exchange", &name, agreement);
        }
        check_not_reserved("exchange", &name)?;
        let internal = declare.internal;
        let metadata = to_metadata(AMQPClass::Exchange(AMQPMethod::Declare(declare)))?;
        self.store.declare_exchange_with(&name, kind, metadata)?;
        if internal {
            self.internal_exchanges.write().insert(name);
        }
        Ok(())
    }

    /// An exchange that does not exist counts as deleted.
    pub fn delete_exchange(&self, delete: &Delete) -> Result {
        let name = delete.exchange.as_str();
        check_not_default(name)?;
        check_not_reserved("exchange", name)?;
        let _changing = self.usage.lock();
        let Ok(exchange) = self.store.exchange(name) else { return Ok(()) };
        if delete.if_unused && !exchange.bindings.is_empty() {
            refuse!(Soft::PRECONDITIONFAILED, "exchange '{name}' in vhost '/' in use");
        }
        Ok(self.remove_exchange(name)?)
    }

    fn remove_exchange(&self, name: &str) -> walq::Result<()> {
        self.store.delete_exchange(name)?;
        self.internal_exchanges.write().remove(name);
        Ok(())
    }

    pub fn check_publishable(&self, exchange: &str) -> Result {
        if !exchange.is_empty()
            && self.internal_exchanges.read().contains(exchange)
            // An operator may have replaced it, so its own declaration has the last word.
            && declaration(&self.store.exchange(exchange)?).internal
        {
            refuse!(Soft::ACCESSREFUSED, "cannot publish to internal exchange '{exchange}'");
        }
        Ok(())
    }

    pub fn bind(&self, exchange: &str, queue: &str, key: &str, client: ConnectionId) -> Result {
        check_not_default(exchange)?;
        let usages = self.usage.lock();
        self.access(&usages, queue, client)?;
        Ok(self.store.bind(exchange, queue, key)?)
    }

    /// A binding that does not exist counts as removed.
    pub fn unbind(&self, exchange: &str, queue: &str, key: &str, client: ConnectionId) -> Result {
        check_not_default(exchange)?;
        let usages = self.usage.lock();
        let bindings =
            self.store.exchange(exchange).map(|found| found.bindings).unwrap_or_default();
        if bindings.iter().any(|binding| binding.queue == queue && binding.key == key) {
            self.access(&usages, queue, client)?;
            self.store.unbind(exchange, queue, key)?;
            self.lost_a_binding(exchange)?;
        }
        Ok(())
    }

    pub(super) fn lost_a_binding(&self, name: &str) -> walq::Result<()> {
        let exchange = self.store.exchange(name)?;
        if exchange.bindings.is_empty() && declaration(&exchange).auto_delete {
            self.remove_exchange(name)?;
        }
        Ok(())
    }
}

//! The methods of the queue and exchange classes.

use amq_protocol::protocol::{AMQPHardError as Hard, AMQPSoftError as Soft, exchange, queue};
use amq_protocol::types::ShortString;
use walq::Select;

use super::{Channel, not_for_a_server};
use crate::connection::Link;
use crate::refusal::{Result, refuse};
use crate::topology::{count, refuse_arguments};

impl Channel {
    pub(super) fn queue_name<'a>(&'a self, given: &'a ShortString) -> Result<&'a str> {
        match (given.as_str(), &self.last_declared) {
            ("", Some(last)) => Ok(last),
            ("", None) => refuse!(Soft::NOTFOUND, "no previously declared queue"),
            (name, _) => Ok(name),
        }
    }

    /// With no queue named, an empty key also stands for the queue declared last.
    fn binding<'a>(
        &'a self,
        queue: &'a ShortString,
        key: &'a ShortString,
    ) -> Result<(&'a str, &'a str)> {
        let name = self.queue_name(queue)?;
        Ok((name, if queue.is_empty() && key.is_empty() { name } else { key.as_str() }))
    }

    pub(super) fn on_queue(
        &mut self,
        method: queue::AMQPMethod,
        link: &Link,
    ) -> Result<Option<queue::AMQPMethod>> {
        use queue::AMQPMethod::*;
        let (topology, client) = (&link.topology, link.id);
        let (nowait, reply) = match method {
            Declare(mut declare) => {
                if declare.passive {
                    declare.queue = self.queue_name(&declare.queue)?.into();
                }
                let (nowait, declared) = (declare.nowait, topology.declare_queue(declare, client)?);
                self.last_declared = Some(declared.queue.to_string());
                (nowait, DeclareOk(declared))
            }
            Bind(bind) => {
                refuse_arguments("binding", &bind.arguments)?;
                let (queue, key) = self.binding(&bind.queue, &bind.routing_key)?;
                topology.bind(bind.exchange.as_str(), queue, key, client)?;
                (bind.nowait, BindOk(queue::BindOk {}))
            }
            Unbind(unbind) => {
                refuse_arguments("binding", &unbind.arguments)?;
                let (queue, key) = self.binding(&unbind.queue, &unbind.routing_key)?;
                topology.unbind(unbind.exchange.as_str(), queue, key, client)?;
                (false, UnbindOk(queue::UnbindOk {}))
            }
            Purge(purge) => {
                let queue = topology.queue(self.queue_name(&purge.queue)?, client)?;
                let message_count = count(queue.purge(Select::all())?);
                (purge.nowait, PurgeOk(queue::PurgeOk { message_count }))
            }
            Delete(delete) => {
                let name = self.queue_name(&delete.queue)?;
                let message_count = topology.delete_queue(name, &delete, client)?;
                (delete.nowait, DeleteOk(queue::DeleteOk { message_count }))
            }
            _ => return not_for_a_server(),
        };
        Ok((!nowait).then_some(reply))
    }
}

pub(super) fn on_exchange(
    method: exchange::AMQPMethod,
    link: &Link,
) -> Result<Option<exchange::AMQPMethod>> {
    use exchange::AMQPMethod::*;
    let (nowait, reply) = match method {
        Declare(declare) => {
            let nowait = declare.nowait;
            link.topology.declare_exchange(declare)?;
            (nowait, DeclareOk(exchange::DeclareOk {}))
        }
        Delete(delete) => {
            link.topology.delete_exchange(&delete)?;
            (delete.nowait, DeleteOk(exchange::DeleteOk {}))
        }
        Bind(_) | Unbind(_) => {
            refuse!(Hard::NOTIMPLEMENTED, "walq binds only queues to exchanges, not exchanges")
        }
        _ => return not_for_a_server(),
    };
    Ok((!nowait).then_some(reply))
}

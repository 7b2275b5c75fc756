//! Declaring and deleting queues, and the rules of exclusive, auto-delete and expiring ones.

use std::collections::HashMap;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use amq_protocol::protocol::queue::{AMQPMethod, Declare, DeclareOk, Delete};
use amq_protocol::protocol::{AMQPClass, AMQPSoftError as Soft};
use parking_lot::MutexGuard;
use walq::Queue;

use super::arguments::Settings;
use super::{
    ConnectionId, ConsumerId, Topology, check_equivalent, check_not_reserved, from_metadata,
    generated_name, to_metadata,
};
use crate::refusal::{Result, refuse};

type Usages = HashMap<String, Usage>;

/// How clients are using one queue.
pub(super) struct Usage {
    owner: Option<ConnectionId>,
    consumers: Vec<ConsumerId>,
    exclusive_consumer: bool,
    expires: Option<Duration>,
    /// Not a date, or a step of the clock would delete the queue.
    last_used: Instant,
}

fn touch<'a>(usages: &'a mut Usages, name: &str) -> &'a mut Usage {
    let now = Instant::now();
    let usage = usages.entry(name.into()).or_insert_with(|| Usage {
        owner: None,
        consumers: Vec::new(),
        exclusive_consumer: false,
        expires: None,
        last_used: now,
    });
    usage.last_used = now;
    usage
}

/// A queue to take deliveries from.
pub(crate) struct Source {
    pub queue: Queue,
    /// RabbitMQ's classic queues add no `x-delivery-count`; any that limits attempts needs it.
    pub count_deliveries: bool,
}

/// The declaration that made `queue`, unless the library or the command line did.
fn declaration(queue: &Queue) -> walq::Result<Option<Declare>> {
    Ok(match from_metadata(&queue.config()?.metadata) {
        Some(AMQPClass::Queue(AMQPMethod::Declare(declare))) => Some(declare),
        _ => None,
    })
}

impl Topology {
    pub(super) fn recover_queues(&self) -> walq::Result<()> {
        let mut usages = self.usage.lock();
        for queue in self.store.queues() {
            let Some(declare) = declaration(&queue)? else { continue };
            if declare.exclusive || !declare.durable {
                self.remove_queue(&mut usages, queue.name())?;
            } else if let Ok(Settings { expires: Some(expires), .. }) = Settings::of(&declare) {
                touch(&mut usages, queue.name()).expires = Some(expires);
            }
        }
        Ok(())
    }

    /// Finds a queue that `client` may use.
    pub(super) fn access(
        &self,
        usages: &Usages,
        name: &str,
        client: ConnectionId,
    ) -> Result<Queue> {
        let queue = self.store.find_queue(name)?;
        let owner = usages.get(name).and_then(|usage| usage.owner);
        // An operator may have replaced the queue, so its own declaration has the last word.
        if owner.is_some_and(|owner| owner != client) && declaration(&queue)?.is_some() {
            refuse!(
                Soft::RESOURCELOCKED,
                "cannot obtain exclusive access to locked queue '{name}' in vhost '/'"
            );
        }
        Ok(queue)
    }

    pub fn queue(&self, name: &str, client: ConnectionId) -> Result<Queue> {
        self.access(&self.usage.lock(), name, client)
    }

    pub fn declare_queue(&self, mut declare: Declare, client: ConnectionId) -> Result<DeclareOk> {
        let mut usages = self.usage.lock();
        let name = declare.queue.as_str();
        let queue = if declare.passive {
            self.access(&usages, name, client)?
        } else if self.store.find_queue(name).is_ok() {
            let queue = self.access(&usages, name, client)?;
            check_redeclaration(&queue, &declare)?;
            queue
        } else {
            check_not_reserved("queue", name)?;
            if name.is_empty() {
                declare.queue = generated_name("gen");
            }
            self.create_queue(&mut usages, declare, client)?
        };
        Ok(DeclareOk {
            queue: queue.name().into(),
            message_count: count(queue.stats().ready),
            consumer_count: touch(&mut usages, queue.name()).consumers.len() as u32,
        })
    }

    fn create_queue(
        &self,
        usages: &mut Usages,
        declare: Declare,
        client: ConnectionId,
    ) -> Result<Queue> {
        let Settings { mut config, expires, .. } = Settings::of(&declare)?;
        let (name, owner) = (declare.queue.to_string(), declare.exclusive.then_some(client));
        config.metadata = to_metadata(AMQPClass::Queue(AMQPMethod::Declare(declare)))?;
        let queue = self.store.declare(&name, config)?;
        usages.remove(&name);
        let usage = touch(usages, &name);
        (usage.owner, usage.expires) = (owner, expires);
        Ok(queue)
    }

    /// Returns how many messages were waiting. A queue that does not exist counts as deleted.
    pub fn delete_queue(&self, name: &str, delete: &Delete, client: ConnectionId) -> Result<u32> {
        let mut usages = self.usage.lock();
        if self.store.find_queue(name).is_err() {
            return Ok(0);
        }
        let queue = self.access(&usages, name, client)?;
        let stats = queue.stats();
        let waiting = stats.ready + stats.delayed + stats.held;
        if delete.if_unused && usages.get(name).is_some_and(|usage| !usage.consumers.is_empty()) {
            refuse!(Soft::PRECONDITIONFAILED, "queue '{name}' in vhost '/' in use");
        }
        // A box with no cap is there to keep its letters. RabbitMQ would have dropped the others.
        let keeps_letters = stats.dead > 0 && queue.config()?.max_dead_letters.is_none();
        if delete.if_empty && (waiting > 0 || keeps_letters) {
            refuse!(Soft::PRECONDITIONFAILED, "queue '{name}' in vhost '/' not empty");
        }
        self.remove_queue(&mut usages, name)?;
        Ok(count(waiting))
    }

    fn remove_queue(&self, usages: &mut Usages, name: &str) -> walq::Result<()> {
        let mut bound = self.store.exchanges();
        bound.retain(|exchange| exchange.bindings.iter().any(|binding| binding.queue == name));
        self.store.delete_queue(name)?;
        usages.remove(name);
        bound.iter().try_for_each(|exchange| self.lost_a_binding(&exchange.name))
    }

    /// Deletes a queue that nobody asked to delete, if its declaration says that it goes.
    fn retire(&self, usages: &mut Usages, name: &str, goes: impl Fn(Declare) -> bool) {
        let retired = self.store.find_queue(name).and_then(|queue| {
            if declaration(&queue)?.is_some_and(goes) {
                self.remove_queue(usages, name)
            } else {
                Ok(())
            }
        });
        match retired {
            Ok(()) | Err(walq::Error::NoQueue { .. } | walq::Error::Closed) => {}
            Err(error) => tracing::warn!(queue = name, %error, "cannot delete a temporary queue"),
        }
    }

    fn retire_all(&self, is_over: impl Fn(&Usage) -> bool) {
        let mut usages = self.usage.lock();
        let over = usages.iter().filter(|(_, usage)| is_over(usage));
        for name in over.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
            if usages.get(&name).is_some_and(&is_over) {
                self.retire(&mut usages, &name, |_| true);
                usages.remove(&name);
            }
            // Each deletion is a sync, so others get in between, and may use the next queue.
            MutexGuard::bump(&mut usages);
        }
    }

    pub fn delete_exclusive_queues(&self, client: ConnectionId) {
        self.retire_all(|usage| usage.owner == Some(client));
    }

    pub fn delete_expired_queues(&self) {
        let now = Instant::now();
        for (name, usage) in self.usage.lock().iter_mut() {
            if usage.expires.is_some()
                && usage.consumers.is_empty()
                && self.has_other_consumers(name)
            {
                usage.last_used = now;
            }
        }
        self.retire_all(|usage| {
            let idle = now.duration_since(usage.last_used);
            usage.consumers.is_empty() && usage.expires.is_some_and(|expires| idle >= expires)
        });
    }

    /// Such as a worker or a forwarder.
    fn has_other_consumers(&self, name: &str) -> bool {
        self.store.find_queue(name).is_ok_and(|queue| !queue.stats().consumers.is_empty())
    }

    /// A queue for one `basic.get`.
    pub fn source(&self, name: &str, client: ConnectionId) -> Result<Source> {
        let mut usages = self.usage.lock();
        let queue = self.access(&usages, name, client)?;
        touch(&mut usages, name);
        Source::new(queue)
    }

    /// A queue for a consumer, which counts as using it until [`Self::unsubscribe`].
    pub fn subscribe(
        &self,
        name: &str,
        client: ConnectionId,
        exclusive: bool,
    ) -> Result<(ConsumerId, Source)> {
        let mut usages = self.usage.lock();
        let source = Source::new(self.access(&usages, name, client)?)?;
        let usage = touch(&mut usages, name);
        if !usage.consumers.is_empty() && (exclusive || usage.exclusive_consumer) {
            refuse!(Soft::ACCESSREFUSED, "queue '{name}' in vhost '/' in exclusive use");
        }
        usage.exclusive_consumer = exclusive;
        let id = ConsumerId(self.ids.fetch_add(1, Ordering::Relaxed));
        usage.consumers.push(id);
        Ok((id, source))
    }

    /// Ends a subscription. Its queue goes with it, if it is the last of an auto-delete one.
    pub fn unsubscribe(&self, name: &str, consumer: ConsumerId) {
        let mut usages = self.usage.lock();
        let Some(usage) = usages.get_mut(name) else { return };
        let Some(index) = usage.consumers.iter().position(|id| *id == consumer) else {
            return;
        };
        usage.consumers.swap_remove(index);
        if touch(&mut usages, name).consumers.is_empty() {
            self.retire(&mut usages, name, |declare| declare.auto_delete);
        }
    }
}

impl Source {
    fn new(queue: Queue) -> Result<Self> {
        let quorum = match declaration(&queue)? {
            Some(declare) => Settings::of(&declare)?.quorum,
            None => false,
        };
        Ok(Self { count_deliveries: quorum || queue.config()?.max_attempts != u32::MAX, queue })
    }
}

fn check_redeclaration(queue: &Queue, again: &Declare) -> Result {
    let (name, settings) = (queue.name(), Settings::of(again)?);
    let Some(first) = declaration(queue)? else {
        let only_the_type = again.arguments.into_iter().all(|(k, _)| k.as_str() == "x-queue-type");
        if again.exclusive || again.auto_delete || !only_the_type {
            refuse!(
                Soft::PRECONDITIONFAILED,
                "a queue made outside AMQP keeps its own settings; declare '{name}' without any"
            );
        }
        return Ok(());
    };
    if first.exclusive != again.exclusive {
        refuse!(Soft::RESOURCELOCKED, "queue '{name}' was declared with another 'exclusive' flag");
    }
    let flags = [
        ("durable", first.durable == again.durable || first.exclusive),
        ("auto_delete", first.auto_delete == again.auto_delete),
    ];
    check_equivalent(
        "queue",
        name,
        flags.into_iter().chain(Settings::of(&first)?.agreement(&settings)),
    )
}

/// A number of messages as the protocol carries it.
pub(crate) fn count(messages: u64) -> u32 {
    messages.try_into().unwrap_or(u32::MAX)
}

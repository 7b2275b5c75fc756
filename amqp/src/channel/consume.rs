//! Consumers and `basic.get`: leases become deliveries.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Wake, Waker};

use amq_protocol::protocol::basic::{self, AMQPMethod};
use amq_protocol::protocol::{AMQPHardError as Hard, AMQPSoftError as Soft};
use amq_protocol::types::ShortString;
use walq::{Consumer, Error, Lease, Outcome};

use super::{Channel, not_for_a_server, settle};
use crate::connection::Link;
use crate::output::{DELIVERY_BACKLOG_BYTES, short};
use crate::properties;
use crate::refusal::{Result, refuse};
use crate::topology::{ConsumerId, Source, count, generated_name, integer, refuse_arguments};

/// The most that a client can ask for, and what it gets if it asks for no limit.
pub(super) const MAX_PREFETCH: usize = u16::MAX as usize;
/// On a connection; enough for one on every channel.
const MAX_CONSUMERS: usize = 2048;
/// The most that one consumer leases in one turn.
const BATCH: usize = 256;
const DIRECT_REPLY_TO: &str = "amq.rabbitmq.reply-to";

/// Rung when a consumer may have something to lease, so that a turn asks only those that do.
struct Bell {
    rung: AtomicBool,
    connection: Waker,
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.rung.store(true, Ordering::SeqCst);
        self.connection.wake_by_ref();
    }
}

pub(super) struct Subscription {
    id: ConsumerId,
    tag: ShortString,
    source: Source,
    /// Shared with its deliveries, so that it can tell when the last is settled.
    consumer: Arc<Consumer>,
    bell: Arc<Bell>,
    no_ack: bool,
    /// False while the engine holds its waker and will say when to ask again.
    asks: bool,
}

impl Subscription {
    pub fn stop(&self) {
        self.consumer.stop();
    }

    pub fn leave(&self, link: &mut Link) {
        link.consumers -= 1;
        link.topology.unsubscribe(self.source.queue.name(), self.id);
    }

    /// With no `room` it still asks, which passes its turn on and finds out if the queue is gone.
    fn lease(&mut self, room: usize) -> walq::Result<Vec<Lease>> {
        if !self.bell.rung.swap(false, Ordering::SeqCst) && !self.asks {
            return Ok(Vec::new());
        }
        let waker = self.bell.clone().into();
        let leases = self.consumer.poll_lease_batch(&waker, room, DELIVERY_BACKLOG_BYTES)?;
        self.asks = room == 0 || !leases.is_empty();
        Ok(leases)
    }
}

impl Channel {
    pub(super) fn on_basic(
        &mut self,
        method: AMQPMethod,
        link: &mut Link,
    ) -> Result<Option<AMQPMethod>> {
        use AMQPMethod::*;
        Ok(match method {
            Qos(qos) => {
                let asked = (qos.prefetch_count > 0).then_some(qos.prefetch_count.into());
                if qos.global || link.client.prefetch_is_global {
                    self.global_prefetch = asked.unwrap_or(usize::MAX);
                } else {
                    self.prefetch = asked.unwrap_or(MAX_PREFETCH);
                }
                Some(QosOk(basic::QosOk {}))
            }
            Consume(consume) => {
                let consumer_tag = self.subscribe(&consume, link)?;
                (!consume.nowait).then_some(ConsumeOk(basic::ConsumeOk { consumer_tag }))
            }
            Cancel(basic::Cancel { consumer_tag, nowait }) => {
                let index = self.subscriptions.iter().position(|known| known.tag == consumer_tag);
                if let Some(subscription) = index.and_then(|i| self.subscriptions.remove(i)) {
                    self.unsubscribe(subscription, link);
                }
                (!nowait).then_some(CancelOk(basic::CancelOk { consumer_tag }))
            }
            // Some clients answer the notice that their consumer was cancelled.
            CancelOk(_) => None,
            Get(get) => (!self.get(&get, link)?).then_some(GetEmpty(basic::GetEmpty {})),
            Recover(basic::Recover { requeue }) | RecoverAsync(basic::RecoverAsync { requeue }) => {
                if !requeue {
                    refuse!(Hard::NOTIMPLEMENTED, "requeue=false");
                }
                self.unacked.settle_all(&settle::failure(true), link);
                matches!(method, Recover(_)).then_some(RecoverOk(basic::RecoverOk {}))
            }
            _ => return not_for_a_server(),
        })
    }

    fn subscribe(&mut self, consume: &basic::Consume, link: &mut Link) -> Result<ShortString> {
        let mut arguments = consume.arguments.inner().clone();
        arguments.retain(|name, value| (name.as_str(), integer(value)) != ("x-priority", Some(0)));
        refuse_arguments("consumer", &arguments.into())?;
        let name = self.queue_name(&consume.queue)?;
        if consume.no_local {
            refuse!(Soft::PRECONDITIONFAILED, "walq does not support no-local consumers");
        }
        if name == DIRECT_REPLY_TO {
            refuse!(Soft::NOTFOUND, "walq has no direct reply-to: use an exclusive reply queue");
        }
        let given = &consume.consumer_tag;
        let tag = if given.is_empty() { generated_name("ctag") } else { given.clone() };
        if self.subscriptions.iter().any(|known| known.tag == tag) {
            refuse!(Hard::NOTALLOWED, "attempt to reuse consumer tag '{tag}'");
        }
        if link.consumers >= MAX_CONSUMERS {
            refuse!(
                Hard::NOTALLOWED,
                "reached maximum ({MAX_CONSUMERS}) of consumers per connection"
            );
        }

        let bell = Arc::new(Bell { rung: false.into(), connection: link.waker.clone() });
        let (id, source) = link.topology.subscribe(name, link.id, consume.exclusive)?;
        let prefetch = if consume.no_ack { MAX_PREFETCH } else { self.prefetch };
        let consumer = source.queue.consumer(tag.as_str(), prefetch);
        let consumer = consumer.inspect_err(|_| link.topology.unsubscribe(name, id))?;
        link.consumers += 1;
        self.subscriptions.push_back(Subscription {
            id,
            tag: tag.clone(),
            source,
            consumer: consumer.into(),
            bell,
            no_ack: consume.no_ack,
            asks: true,
        });
        Ok(tag)
    }

    fn unsubscribe(&mut self, subscription: Subscription, link: &mut Link) {
        subscription.stop();
        subscription.leave(link);
        self.unacked.cancelled.push(subscription.consumer);
    }

    /// False if the queue had nothing ready.
    fn get(&mut self, get: &basic::Get, link: &mut Link) -> Result<bool> {
        let source = link.topology.source(self.queue_name(&get.queue)?, link.id)?;
        if link.unacked_room() == 0 && !get.no_ack {
            refuse!(
                Soft::PRECONDITIONFAILED,
                "too many unacknowledged messages on this connection"
            );
        }
        let Some(lease) = source.queue.try_lease()? else { return Ok(false) };
        let (delivery_tag, (exchange, routing_key)) = (self.unacked.next_tag(), route(&lease));
        let got = basic::GetOk {
            delivery_tag,
            redelivered: lease.redelivered(),
            exchange,
            routing_key,
            message_count: count(source.queue.stats().ready),
        };
        self.send(AMQPMethod::GetOk(got), &lease, &source, link)?;
        if get.no_ack {
            link.settle(lease, Outcome::Ack);
        } else {
            self.unacked.hold(delivery_tag, lease, source.queue, None, link);
        }
        Ok(true)
    }

    /// Serves each consumer once. True if there may be more as soon as the output has room.
    /// Settlements must have been submitted.
    pub fn deliver(&mut self, link: &mut Link) -> Result<bool> {
        self.unacked.cancelled.retain(|consumer| Arc::strong_count(consumer) > 1);
        let (mut more, mut last_served, mut index) = (false, None, 0);
        while let Some(subscription) = self.subscriptions.get_mut(index) {
            let allowed = match subscription.no_ack {
                true => BATCH,
                false => BATCH
                    .min(link.unacked_room())
                    .min(self.global_prefetch.saturating_sub(self.unacked.consumed)),
            };
            let room = if link.out.has_room_for_deliveries() { allowed } else { 0 };
            let leases = match subscription.lease(room) {
                Err(Error::NoQueue { .. }) => {
                    self.cancel_for_lost_queue(index, link)?;
                    continue;
                }
                leases => leases?,
            };
            more |= subscription.asks && allowed > 0;
            for lease in leases {
                last_served = Some(index);
                self.deliver_to(index, lease, link)?;
            }
            index += 1;
        }
        // Whoever came after the last one served goes first next time.
        self.subscriptions.rotate_left(last_served.map_or(0, |last| last + 1));
        Ok(more)
    }

    fn deliver_to(&mut self, index: usize, lease: Lease, link: &mut Link) -> Result {
        let (delivery_tag, (exchange, routing_key)) = (self.unacked.next_tag(), route(&lease));
        let Subscription { tag, source, consumer, no_ack, .. } = &self.subscriptions[index];
        let deliver = basic::Deliver {
            consumer_tag: tag.clone(),
            delivery_tag,
            redelivered: lease.redelivered(),
            exchange,
            routing_key,
        };
        self.send(AMQPMethod::Deliver(deliver), &lease, source, link)?;
        if *no_ack {
            link.settle(lease, Outcome::Ack);
        } else {
            self.unacked.hold(
                delivery_tag,
                lease,
                source.queue.clone(),
                Some(consumer.clone()),
                link,
            );
        }
        Ok(())
    }

    fn cancel_for_lost_queue(&mut self, index: usize, link: &mut Link) -> Result {
        let Some(subscription) = self.subscriptions.remove(index) else { return Ok(()) };
        let cancel = basic::Cancel { consumer_tag: subscription.tag.clone(), nowait: true };
        self.unsubscribe(subscription, link);
        if link.client.hears_of_cancels {
            link.out.basic(self.id, AMQPMethod::Cancel(cancel))?;
        }
        Ok(())
    }

    fn send(&self, method: AMQPMethod, lease: &Lease, source: &Source, link: &mut Link) -> Result {
        let properties = properties::for_delivery(lease, source.count_deliveries)?;
        link.out.basic(self.id, method)?;
        link.out.content(self.id, &properties, lease.body());
        Ok(())
    }
}

fn route(lease: &Lease) -> (ShortString, ShortString) {
    (short(lease.exchange()), short(properties::routing_key(lease)))
}

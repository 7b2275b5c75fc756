//! Deliveries that await their ack, nack or reject.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use amq_protocol::protocol::AMQPSoftError as Soft;
use walq::{Consumer, Error, Lease, Outcome, Queue};

use super::{Channel, Mode};
use crate::connection::Link;
use crate::refusal::{Result, refuse};

pub(super) struct Delivery {
    tag: u64,
    lease: Lease,
    /// The lease's own is a date, which a step of the clock makes wrong.
    deadline: Instant,
    queue: Queue,
    /// `None` if it was fetched with `basic.get`.
    consumer: Option<Arc<Consumer>>,
}

impl Delivery {
    pub fn lost_its_queue(&self) -> bool {
        matches!(self.queue.config(), Err(Error::NoQueue { .. }))
    }
}

/// A delivery is counted here until it is finished, even while a transaction has taken it out.
#[derive(Default)]
pub(super) struct Unacked {
    by_tag: BTreeMap<u64, Delivery>,
    last_tag: u64,
    count: usize,
    bytes: usize,
    /// How many went to consumers, which is what a prefetch limits.
    pub consumed: usize,
    /// No deadline is earlier than this.
    next_deadline: Option<Instant>,
    /// Dropping the engine's consumer releases its leases, so cancelled ones stay until theirs
    /// have been settled and submitted.
    pub cancelled: Vec<Arc<Consumer>>,
}

pub(super) fn failure(requeue: bool) -> Outcome {
    if requeue {
        Outcome::Nack("requeued by an AMQP consumer".into())
    } else {
        Outcome::Reject("rejected by an AMQP consumer".into())
    }
}

/// The memory that holding `lease` takes.
fn weight(lease: &Lease) -> usize {
    size_of::<Delivery>() + lease.properties().len() + lease.body().len()
}

impl Unacked {
    pub fn next_tag(&mut self) -> u64 {
        self.last_tag += 1;
        self.last_tag
    }

    pub fn hold(
        &mut self,
        tag: u64,
        lease: Lease,
        queue: Queue,
        consumer: Option<Arc<Consumer>>,
        link: &mut Link,
    ) {
        link.unacked_budget = link.unacked_budget.saturating_sub(weight(&lease));
        link.unacked_slots = link.unacked_slots.saturating_sub(1);
        self.count += 1;
        self.bytes += weight(&lease);
        self.consumed += usize::from(consumer.is_some());
        let left = lease.deadline().duration_since(link.topology.store.now()).unwrap_or_default();
        self.put_back(Delivery { tag, lease, deadline: Instant::now() + left, queue, consumer });
    }

    pub fn put_back(&mut self, delivery: Delivery) {
        let deadline = delivery.deadline;
        self.next_deadline = Some(self.next_deadline.map_or(deadline, |next| next.min(deadline)));
        self.by_tag.insert(delivery.tag, delivery);
    }

    /// Stops counting a delivery, whose lease the caller settles.
    pub fn finish(&mut self, delivery: Delivery) -> Lease {
        self.count -= 1;
        self.bytes -= weight(&delivery.lease);
        self.consumed -= usize::from(delivery.consumer.is_some());
        delivery.lease
    }

    pub fn settle_all(&mut self, outcome: &Outcome, link: &mut Link) {
        for delivery in std::mem::take(&mut self.by_tag).into_values() {
            link.settle(self.finish(delivery), outcome.clone());
        }
    }
}

impl Channel {
    pub(super) fn settle(
        &mut self,
        tag: u64,
        multiple: bool,
        outcome: Outcome,
        link: &mut Link,
    ) -> Result {
        let last = match (tag, multiple) {
            (0, true) => u64::MAX,
            _ if self.unacked.by_tag.contains_key(&tag) => tag,
            _ => refuse!(Soft::PRECONDITIONFAILED, "unknown delivery tag {tag}"),
        };
        let first = if multiple { 0 } else { tag };
        while let Some((_, delivery)) =
            self.unacked.by_tag.extract_if(first..=last, |_, _| true).next()
        {
            match &mut self.mode {
                Mode::Transaction(open) => open.settlements.push((delivery, outcome.clone())),
                _ => link.settle(self.unacked.finish(delivery), outcome.clone()),
            }
        }
        Ok(())
    }

    pub fn unacked_count(&self) -> usize {
        self.unacked.count
    }

    pub fn unacked_bytes(&self) -> usize {
        self.unacked.bytes
    }

    /// Whether a delivery has outlived its lease.
    pub fn is_overdue(&mut self, now: Instant) -> bool {
        let unacked = &mut self.unacked;
        let passed = |deadline: Option<Instant>| deadline.is_some_and(|deadline| deadline <= now);
        if passed(unacked.next_deadline) {
            unacked.next_deadline = unacked.by_tag.values().map(|held| held.deadline).min();
        }
        passed(unacked.next_deadline)
    }
}

//! Publishing: plain, with confirms, or in a transaction.

use amq_protocol::frame::AMQPContentHeader;
use amq_protocol::protocol::basic::{self, AMQPMethod, Publish};
use amq_protocol::protocol::{AMQPHardError as Hard, AMQPSoftError as Soft, confirm, tx};
use walq::{Error, Message, Outcome};

use super::settle::Delivery;
use super::{Channel, not_for_a_server};
use crate::connection::Link;
use crate::properties;
use crate::refusal::{Result, refuse};

#[derive(Clone)]
pub(crate) struct Publication {
    method: Publish,
    message: Message,
}

/// The frame that a publish waits for next.
pub(super) enum Incoming {
    Nothing,
    Header(Publish),
    /// With the size that the body will have.
    Body(Publication, usize),
}

pub(super) enum Mode {
    Plain,
    Confirm {
        /// How many publishes have been answered.
        answered: u64,
        /// For each since then, whether the store took it.
        taken: Vec<bool>,
    },
    Transaction(Uncommitted),
}

#[derive(Default)]
pub(super) struct Uncommitted {
    publications: Vec<Publication>,
    bytes: usize,
    pub settlements: Vec<(Delivery, Outcome)>,
}

impl Publication {
    fn bytes(&self) -> usize {
        let Self { method, message } = self;
        let route = method.exchange.len() + method.routing_key.len();
        size_of::<Self>() + route + message.properties.len() + message.body.len()
    }

    /// Tells the publisher that no queue took this, if it asked to know.
    fn give_back(&self, channel: u16, link: &mut Link) -> Result {
        if self.method.mandatory {
            let returned = basic::Return {
                reply_code: Soft::NOROUTE.get_id(),
                reply_text: "NO_ROUTE".into(),
                exchange: self.method.exchange.clone(),
                routing_key: self.method.routing_key.clone(),
            };
            link.out.basic(channel, AMQPMethod::Return(returned))?;
            link.out.content(channel, properties::as_published(&self.message), &self.message.body);
        }
        Ok(())
    }

    fn has_route(&self, link: &Link) -> Result<bool> {
        let Publish { exchange, routing_key, .. } = &self.method;
        Ok(link.topology.store.routes(exchange.as_str(), routing_key.as_str())?)
    }

    fn add_to(self, transaction: &mut walq::Transaction) {
        let Publish { exchange, routing_key, .. } = &self.method;
        transaction.publish(exchange.as_str(), routing_key.as_str(), self.message);
    }
}

impl Channel {
    pub(super) fn on_publish(&mut self, method: Publish, link: &Link) -> Result {
        if method.immediate {
            refuse!(Hard::NOTIMPLEMENTED, "immediate=true");
        }
        link.topology.check_publishable(method.exchange.as_str())?;
        self.incoming = Incoming::Header(method);
        Ok(())
    }

    pub(super) fn on_header(
        &mut self,
        method: Publish,
        header: &AMQPContentHeader,
        encoded: &[u8],
        link: &mut Link,
    ) -> Result {
        let (size, limit) = (header.body_size, link.topology.store.max_body_bytes());
        if size > limit as u64 {
            refuse!(
                Soft::PRECONDITIONFAILED,
                "message size {size} is larger than configured max size {limit}"
            );
        }
        let message = properties::message(&header.properties, encoded, &link.client.user)?;
        self.on_body(Publication { method, message }, size as usize, &[], link)
    }

    /// The body grows as it arrives: a size that is only claimed takes no memory.
    pub(super) fn on_body(
        &mut self,
        mut publication: Publication,
        size: usize,
        bytes: &[u8],
        link: &mut Link,
    ) -> Result {
        let body = &mut publication.message.body;
        body.extend_from_slice(bytes);
        if body.len() > size {
            refuse!(Hard::FRAMEERROR, "the body is longer than its header says");
        }
        if body.len() < size {
            self.incoming = Incoming::Body(publication, size);
            return Ok(());
        }
        self.publish(publication, link)
    }

    pub fn publish(&mut self, publication: Publication, link: &mut Link) -> Result {
        let taken = match &mut self.mode {
            Mode::Transaction(uncommitted) => {
                // A missing exchange is reported now, not at the commit.
                publication.has_route(link)?;
                uncommitted.bytes += publication.bytes();
                uncommitted.publications.push(publication);
                return Ok(());
            }
            Mode::Confirm { taken, .. } => Some(taken),
            Mode::Plain => None,
        };
        // The store keeps what it is given even when it refuses it.
        let copy = (publication.method.mandatory || taken.is_none()).then(|| publication.clone());
        let mut transaction = link.topology.store.transaction();
        publication.add_to(&mut transaction);
        let stored = match transaction.submit() {
            Ok(pending) => {
                let overflowed = pending.enqueued().iter().any(|copy| copy.overflowed);
                if taken.is_some() {
                    link.unconfirmed = Some(pending);
                }
                !overflowed
            }
            Err(Error::NoRoute { .. }) => {
                copy.map_or(Ok(()), |copy| copy.give_back(self.id, link))?;
                true
            }
            Err(Error::Full) if taken.is_none() => {
                link.stalled = copy.map(|copy| (self.id, copy));
                false
            }
            Err(Error::Full | Error::QueueFull { .. }) => false,
            Err(error) => return Err(error.into()),
        };
        taken.into_iter().for_each(|taken| taken.push(stored));
        Ok(())
    }

    /// Answers the publishes since the last call, with one frame for each run of like answers.
    /// Unless they are `durable`, all are nacked.
    pub fn send_confirms(&mut self, durable: bool, link: &mut Link) -> Result {
        let Mode::Confirm { answered, taken } = &mut self.mode else { return Ok(()) };
        for run in taken.chunk_by(bool::eq) {
            *answered += run.len() as u64;
            let (delivery_tag, multiple) = (*answered, run.len() > 1);
            let answer = if durable && run[0] {
                AMQPMethod::Ack(basic::Ack { delivery_tag, multiple })
            } else {
                AMQPMethod::Nack(basic::Nack { delivery_tag, multiple, requeue: false })
            };
            link.out.basic(self.id, answer)?;
        }
        taken.clear();
        Ok(())
    }

    pub(super) fn on_confirm(
        &mut self,
        method: confirm::AMQPMethod,
    ) -> Result<Option<confirm::AMQPMethod>> {
        let confirm::AMQPMethod::Select(select) = method else { return not_for_a_server() };
        match self.mode {
            Mode::Plain => self.mode = Mode::Confirm { answered: 0, taken: Vec::new() },
            Mode::Confirm { .. } => {}
            Mode::Transaction(_) => {
                refuse!(Soft::PRECONDITIONFAILED, "cannot switch from tx to confirm mode")
            }
        }
        Ok((!select.nowait).then_some(confirm::AMQPMethod::SelectOk(confirm::SelectOk {})))
    }

    pub(super) fn on_tx(
        &mut self,
        method: tx::AMQPMethod,
        link: &mut Link,
    ) -> Result<tx::AMQPMethod> {
        use tx::AMQPMethod::*;
        Ok(match (method, &mut self.mode) {
            (Select(_), Mode::Confirm { .. }) => {
                refuse!(Soft::PRECONDITIONFAILED, "cannot switch from confirm to tx mode")
            }
            (Select(_), mode) => {
                if matches!(mode, Mode::Plain) {
                    *mode = Mode::Transaction(Uncommitted::default());
                }
                SelectOk(tx::SelectOk {})
            }
            (Commit(_), Mode::Transaction(uncommitted)) => {
                let uncommitted = std::mem::take(uncommitted);
                self.commit(uncommitted, link)?;
                CommitOk(tx::CommitOk {})
            }
            (Rollback(_), Mode::Transaction(_)) => {
                self.roll_back();
                RollbackOk(tx::RollbackOk {})
            }
            (Commit(_) | Rollback(_), _) => {
                refuse!(Soft::PRECONDITIONFAILED, "channel is not transactional")
            }
            _ => return not_for_a_server(),
        })
    }

    fn commit(&mut self, uncommitted: Uncommitted, link: &mut Link) -> Result {
        let mut transaction = link.topology.store.transaction();
        transaction.allow_unroutable();
        for (delivery, outcome) in uncommitted.settlements {
            // A lease that ended any other way must fail the commit: its message will come again.
            let moot = delivery.lost_its_queue();
            let lease = self.unacked.finish(delivery);
            if !moot {
                transaction.settle(lease, outcome);
            }
        }
        for publication in uncommitted.publications {
            if publication.has_route(link)? {
                publication.add_to(&mut transaction);
            } else {
                publication.give_back(self.id, link)?;
            }
        }
        if transaction.commit()?.iter().any(|copy| copy.overflowed) {
            refuse!(Soft::PRECONDITIONFAILED, "partial tx completion");
        }
        Ok(())
    }

    pub(super) fn roll_back(&mut self) {
        if let Mode::Transaction(uncommitted) = &mut self.mode {
            for (delivery, _) in std::mem::take(uncommitted).settlements {
                self.unacked.put_back(delivery);
            }
        }
    }

    /// The memory taken by publishes that the store does not have yet.
    pub fn unfinished_bytes(&self) -> usize {
        let partial =
            if let Incoming::Body(partial, _) = &self.incoming { partial.bytes() } else { 0 };
        partial
            + if let Mode::Transaction(uncommitted) = &self.mode { uncommitted.bytes } else { 0 }
    }
}

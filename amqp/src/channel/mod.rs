//! One channel: each method becomes a call on the store, and a reply.

mod consume;
mod declare;
mod publish;
mod settle;

use std::collections::VecDeque;

use amq_protocol::frame::AMQPContentHeader;
use amq_protocol::protocol::{AMQPClass, AMQPHardError as Hard, access, basic, channel};
use walq::Outcome;

use self::consume::Subscription;
pub(crate) use self::publish::Publication;
use self::publish::{Incoming, Mode};
use self::settle::Unacked;
use crate::connection::Link;
use crate::refusal::{Result, refuse};

/// A frame for a channel.
pub(crate) enum Input<'a> {
    Method(AMQPClass),
    /// A content header, and its properties as they were encoded.
    Header(&'a AMQPContentHeader, &'a [u8]),
    Body(&'a [u8]),
}

pub(crate) struct Channel {
    id: u16,
    /// What the empty queue name stands for.
    last_declared: Option<String>,
    incoming: Incoming,
    mode: Mode,
    /// In the order in which they are next served.
    subscriptions: VecDeque<Subscription>,
    unacked: Unacked,
    /// For each consumer made from now on.
    prefetch: usize,
    /// For all the channel's consumers together.
    global_prefetch: usize,
}

impl Channel {
    pub fn new(id: u16) -> Self {
        Self {
            id,
            last_declared: None,
            incoming: Incoming::Nothing,
            mode: Mode::Plain,
            subscriptions: VecDeque::new(),
            unacked: Unacked::default(),
            prefetch: consume::MAX_PREFETCH,
            global_prefetch: usize::MAX,
        }
    }

    pub fn receive(&mut self, input: Input, link: &mut Link) -> Result {
        match (std::mem::replace(&mut self.incoming, Incoming::Nothing), input) {
            (Incoming::Nothing, Input::Method(method)) => self.on_method(method, link),
            (Incoming::Header(publish), Input::Header(header, properties)) => {
                self.on_header(publish, header, properties, link)
            }
            (Incoming::Body(publication, size), Input::Body(bytes)) => {
                self.on_body(publication, size, bytes, link)
            }
            _ => refuse!(Hard::UNEXPECTEDFRAME, "a publish is a method, a header, then its body"),
        }
    }

    fn on_method(&mut self, method: AMQPClass, link: &mut Link) -> Result {
        use basic::AMQPMethod::{Ack, Nack, Publish, Reject};
        match method {
            AMQPClass::Basic(Publish(publish)) => self.on_publish(publish, link),
            AMQPClass::Basic(Ack(ack)) => {
                self.settle(ack.delivery_tag, ack.multiple, Outcome::Ack, link)
            }
            AMQPClass::Basic(Nack(nack)) => {
                self.settle(nack.delivery_tag, nack.multiple, settle::failure(nack.requeue), link)
            }
            AMQPClass::Basic(Reject(reject)) => {
                self.settle(reject.delivery_tag, false, settle::failure(reject.requeue), link)
            }
            request => {
                // Its answer must take account of the settlements sent before it.
                link.submit_settlements()?;
                let reply = self.on_request(request, link)?;
                reply.map_or(Ok(()), |reply| link.out.method(self.id, reply))
            }
        }
    }

    fn on_request(&mut self, request: AMQPClass, link: &mut Link) -> Result<Option<AMQPClass>> {
        use AMQPClass::*;
        Ok(match request {
            Basic(method) => self.on_basic(method, link)?.map(Basic),
            Queue(method) => self.on_queue(method, link)?.map(Queue),
            Exchange(method) => declare::on_exchange(method, link)?.map(Exchange),
            Confirm(method) => self.on_confirm(method)?.map(Confirm),
            Tx(method) => Some(Tx(self.on_tx(method, link)?)),
            Channel(channel::AMQPMethod::Flow(channel::Flow { active })) => {
                if !active {
                    refuse!(Hard::NOTIMPLEMENTED, "active=false: use basic.qos or basic.cancel");
                }
                Some(Channel(channel::AMQPMethod::FlowOk(channel::FlowOk { active })))
            }
            Access(access::AMQPMethod::Request(_)) => {
                Some(Access(access::AMQPMethod::RequestOk(access::RequestOk {})))
            }
            _ => return not_for_a_server(),
        })
    }

    /// Puts back what is unacknowledged, and cancels the consumers. The attempts count, as on
    /// RabbitMQ, so that a message which kills its consumers reaches the delivery limit.
    pub fn close(mut self, link: &mut Link) -> Result {
        self.subscriptions.iter().for_each(Subscription::stop);
        self.roll_back();
        let outcome = match link.stopping {
            true => Outcome::Release,
            false => Outcome::Nack("the AMQP channel closed without acknowledging it".into()),
        };
        self.unacked.settle_all(&outcome, link);
        let settled = link.submit_settlements();
        // A server that stops must not take auto-delete queues, and their messages, with it.
        if !link.stopping {
            self.subscriptions.iter().for_each(|subscription| subscription.leave(link));
        }
        settled
    }
}

fn not_for_a_server<T>() -> Result<T> {
    refuse!(Hard::COMMANDINVALID, "this method is not one that a client sends")
}

//! One client's conversation: bytes in, bytes out, and no socket.
//!
//! Work is done in turns. A turn applies every whole frame that has arrived, waits once for the
//! disk if a publish among them needs confirming, and then delivers what is ready.

mod frames;
mod handshake;
mod link;

use std::collections::{BTreeMap, HashSet};
use std::net::IpAddr;
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use amq_protocol::frame::AMQPFrame;
use amq_protocol::protocol::connection::{AMQPMethod, Blocked, Close, Unblocked};
use amq_protocol::protocol::{AMQPHardError as Hard, AMQPSoftError as Soft};

use self::handshake::Handshake;
pub(crate) use self::link::Link;
use crate::ServerOptions;
use crate::channel::Channel;
use crate::output::Output;
use crate::refusal::{Refusal, Result, refuse};
use crate::topology::Topology;

pub(crate) const FRAME_MAX: usize = 128 << 10;
/// Requests pause while this much output is unread. Deliveries alone stay below it, unless bodies
/// are allowed to be larger, so a consumer's acks are still heard.
const OUTPUT_BYTES: usize = 32 << 20;
/// Of publishes that are partly received or not yet committed, over all channels.
const UNFINISHED_BYTES: usize = 128 << 20;
/// Deliveries pause while the bodies that await an ack come to this much.
const UNACKED_BYTES: usize = 256 << 20;
/// Or while there are this many. One frame can settle them all, and they must then fit in one of
/// the store's transactions.
const UNACKED_DELIVERIES: usize = u16::MAX as usize;
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
/// The longest between turns, and so how late a timer may fire.
const TICK: Duration = Duration::from_millis(400);

enum Phase {
    Header(Handshake),
    Handshake(Handshake),
    Open,
    /// The client was told why; its input is dropped until it agrees.
    Closing,
    /// Only unsent output is left.
    Closed,
}

pub(crate) struct Connection {
    link: Link,
    peer: IpAddr,
    phase: Phase,
    channels: BTreeMap<u16, Channel>,
    /// Channels closed from this side, whose input is dropped until the client agrees.
    closing_channels: HashSet<u16>,
    /// Deliveries resume after this channel, so that one cannot take all the output.
    last_served: u16,
    /// Whether the last turn left work that only needs room in the output.
    unfinished_turn: bool,
    /// When the connection is given up, unless it is open. `None` is never.
    deadline: Option<Instant>,
    now: Instant,
    last_heard: Instant,
    last_heartbeat: Instant,
}

impl Connection {
    pub fn new(
        topology: Arc<Topology>,
        options: &ServerOptions,
        peer: IpAddr,
        waker: Waker,
    ) -> Self {
        let now = Instant::now();
        Self {
            link: Link::new(topology, Output::new(FRAME_MAX), waker),
            peer,
            phase: Phase::Header(Handshake::new(options.users.clone(), peer)),
            channels: BTreeMap::new(),
            closing_channels: HashSet::new(),
            last_served: 0,
            unfinished_turn: false,
            deadline: now.checked_add(options.handshake_timeout),
            now,
            last_heard: now,
            last_heartbeat: now,
        }
    }

    pub fn output(&mut self) -> &mut Output {
        &mut self.link.out
    }

    pub fn wants_input(&self) -> bool {
        self.link.stalled.is_none()
            && self.link.out.unsent().len() < OUTPUT_BYTES
            && !matches!(self.phase, Phase::Closed)
    }

    pub fn heard_from_peer(&mut self) {
        self.last_heard = Instant::now();
    }

    /// How long to wait for the socket or the waker before the next turn.
    pub fn idle_time(&self) -> Duration {
        let busy = self.unfinished_turn && self.link.out.has_room_for_deliveries();
        if busy { Duration::ZERO } else { TICK }
    }

    /// Whether to close the socket, given whether it has taken all the output.
    pub fn is_over(&self, flushed: bool) -> bool {
        match self.phase {
            Phase::Open => false,
            Phase::Closed if flushed => true,
            _ => self.deadline.is_some_and(|deadline| self.now >= deadline),
        }
    }

    /// Does all that can be done now. Returns how much of `input` was used.
    pub fn turn(&mut self, input: &[u8], now: Instant) -> usize {
        (self.now, self.unfinished_turn) = (now, false);
        if let Err(refusal) = self.retry_stalled_publish() {
            self.refuse(&refusal, (0, 0));
        }
        let used = self.receive(input);
        if let Err(refusal) = self.finish_turn() {
            self.refuse(&refusal, (0, 0));
        }
        used
    }

    fn finish_turn(&mut self) -> Result {
        if !matches!(self.phase, Phase::Open) {
            return Ok(());
        }
        self.confirm()?;
        self.check_limits()?;
        self.deliver()?;
        self.keep_alive()
    }

    /// Makes this turn's settlements take effect and its publishes durable, then confirms those.
    fn confirm(&mut self) -> Result {
        let durable = self.link.submit_settlements().and_then(|()| {
            Ok(self.link.unconfirmed.take().map(walq::Pending::wait).transpose()?.map(drop))
        });
        for channel in self.channels.values_mut() {
            channel.send_confirms(durable.is_ok(), &mut self.link)?;
        }
        durable.map(drop)
    }

    fn check_limits(&mut self) -> Result {
        let limit = UNFINISHED_BYTES.max(2 * self.link.topology.store.max_body_bytes());
        if self.channels.values().map(Channel::unfinished_bytes).sum::<usize>() > limit {
            refuse!(Hard::RESOURCEERROR, "over {limit} bytes of publishes are unfinished");
        }
        let overdue =
            self.channels.iter_mut().filter_map(|(id, c)| c.is_overdue(self.now).then_some(*id));
        for id in overdue.collect::<Vec<_>>() {
            let reason = format!("delivery acknowledgement on channel {id} timed out");
            self.refuse_channel(id, Refusal::new(Soft::PRECONDITIONFAILED, reason), (0, 0))?;
        }
        Ok(())
    }

    fn deliver(&mut self) -> Result {
        let unacked = self.channels.values().map(Channel::unacked_bytes).sum();
        self.link.unacked_budget = UNACKED_BYTES.saturating_sub(unacked);
        let unacked = self.channels.values().map(Channel::unacked_count).sum();
        self.link.unacked_slots = UNACKED_DELIVERIES.saturating_sub(unacked);
        let last = self.last_served;
        for range in [(Excluded(last), Unbounded), (Unbounded, Included(last))] {
            for (id, channel) in self.channels.range_mut(range) {
                if self.link.out.has_room_for_deliveries() {
                    self.last_served = *id;
                }
                self.unfinished_turn |= channel.deliver(&mut self.link)?;
            }
        }
        self.link.submit_settlements()
    }

    fn keep_alive(&mut self) -> Result {
        let Some(interval) = self.link.client.heartbeat else { return Ok(()) };
        if self.link.stalled.is_some() {
            // Its heartbeats wait unread behind the publish.
            self.last_heard = self.now;
        }
        if self.now.duration_since(self.last_heard) > 2 * interval + TICK {
            tracing::warn!(peer = %self.peer, "an AMQP client missed its heartbeats");
            self.end(Phase::Closed);
        } else if self.now.duration_since(self.last_heartbeat) >= interval / 2 {
            self.last_heartbeat = self.now;
            self.link.out.frame(&AMQPFrame::Heartbeat)?;
        }
        Ok(())
    }

    fn retry_stalled_publish(&mut self) -> Result {
        let Some((id, publication)) = self.link.stalled.take() else { return Ok(()) };
        if let Some(channel) = self.channels.get_mut(&id)
            && let Err(refusal) = channel.publish(publication, &mut self.link)
        {
            self.refuse_channel(id, refusal, (0, 0))?;
        }
        if self.link.stalled.is_none() && self.link.client.hears_of_blocking {
            self.link.out.connection(AMQPMethod::Unblocked(Unblocked {}))?;
        }
        Ok(())
    }

    fn announce_stall(&mut self) -> Result {
        tracing::warn!(peer = %self.peer, "blocking an AMQP publisher until the store has room");
        if !self.link.client.hears_of_blocking {
            return Ok(());
        }
        self.link.out.connection(AMQPMethod::Blocked(Blocked { reason: "low on disk".into() }))
    }

    /// Closes the connection because the server is stopping.
    pub fn shut_down(&mut self) {
        if self.link.stopping {
            return;
        }
        if !matches!(self.phase, Phase::Open) {
            self.deadline = Some(self.now);
            return;
        }
        self.link.stopping = true;
        self.end(Phase::Closed);
        let reason = "broker forced connection closure with reason 'shutdown'";
        self.send_close(&Refusal::new(Hard::CONNECTIONFORCED, reason), (0, 0));
    }

    /// Closes the connection because of the method with these class and method ids.
    fn refuse(&mut self, refusal: &Refusal, cause: (u16, u16)) {
        tracing::warn!(peer = %self.peer, reason = ?refusal.text().as_str(), "closing an AMQP connection");
        self.end(Phase::Closing);
        self.send_close(refusal, cause);
    }

    fn send_close(&mut self, refusal: &Refusal, (class_id, method_id): (u16, u16)) {
        let close =
            Close { reply_code: refusal.code(), reply_text: refusal.text(), class_id, method_id };
        if self.link.out.connection(AMQPMethod::Close(close)).is_err() {
            self.phase = Phase::Closed;
        }
    }

    /// Lets go of everything that the client held.
    fn end(&mut self, next: Phase) {
        let was_open = matches!(std::mem::replace(&mut self.phase, next), Phase::Open);
        self.deadline = Some(self.now + CLOSE_TIMEOUT);
        if !was_open {
            return;
        }
        self.link.stalled = None;
        let mut result = self.confirm();
        for channel in std::mem::take(&mut self.channels).into_values() {
            result = result.and(channel.close(&mut self.link));
        }
        if let Err(refusal) = result {
            tracing::warn!(reason = ?refusal.text().as_str(), "cannot settle a client's deliveries");
        }
        self.link.topology.delete_exclusive_queues(self.link.id);
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.end(Phase::Closed);
    }
}

//! What a connection's channels share: who the client is, and the work gathered in this turn.

use std::sync::Arc;
use std::task::Waker;

use walq::{Lease, Outcome, Pending, Transaction};

use super::handshake::Client;
use crate::channel::Publication;
use crate::output::Output;
use crate::refusal::Result;
use crate::topology::{ConnectionId, Topology};

pub(crate) struct Link {
    pub topology: Arc<Topology>,
    pub id: ConnectionId,
    pub client: Client,
    pub out: Output,
    /// Gives the connection another turn.
    pub waker: Waker,
    /// The latest publish that awaits a confirm. Once it is durable, so are those before it.
    pub unconfirmed: Option<Pending>,
    /// A publish that met a full disk and cannot be nacked, and its channel. No input is taken
    /// until it is stored.
    pub stalled: Option<(u16, Publication)>,
    /// How many more bytes of deliveries may await an ack, as of the last turn.
    pub unacked_budget: usize,
    /// How many more deliveries may, likewise.
    pub unacked_slots: usize,
    /// Over all channels.
    pub consumers: usize,
    /// The connection ends because the server does, which is no consumer's fault.
    pub stopping: bool,
    settlements: Option<Transaction>,
}

impl Link {
    pub fn new(topology: Arc<Topology>, out: Output, waker: Waker) -> Self {
        Self {
            id: topology.next_connection(),
            topology,
            client: Client::default(),
            out,
            waker,
            unconfirmed: None,
            stalled: None,
            unacked_budget: super::UNACKED_BYTES,
            unacked_slots: super::UNACKED_DELIVERIES,
            consumers: 0,
            stopping: false,
            settlements: None,
        }
    }

    /// How many deliveries that need an ack may go out now. None while the connection is blocked:
    /// its acks are not read, so it would only keep messages from consumers that can make room.
    pub fn unacked_room(&self) -> usize {
        if self.unacked_budget == 0 || self.stalled.is_some() { 0 } else { self.unacked_slots }
    }

    /// Takes effect at the next [`Self::submit_settlements`].
    pub fn settle(&mut self, lease: Lease, outcome: Outcome) {
        let settlements = self.settlements.get_or_insert_with(|| {
            let mut transaction = self.topology.store.transaction();
            // An ack for a message whose queue was deleted is no reason to fail the others.
            transaction.allow_lost();
            transaction
        });
        settlements.settle(lease, outcome);
    }

    /// AMQP has no reply to an ack, so nobody waits for these to reach the disk.
    pub fn submit_settlements(&mut self) -> Result {
        if let Some(settlements) = self.settlements.take() {
            settlements.submit()?;
        }
        Ok(())
    }
}

//! The forwarder's connection to the broker.

use std::collections::HashSet;
use std::fmt;
use std::time::{Duration, UNIX_EPOCH};

use amq_protocol::protocol::{AMQPErrorKind, AMQPHardError as Hard, AMQPSoftError as Soft};
use amq_protocol::uri::AMQPUri;
use lapin::options::{BasicPublishOptions, ConfirmSelectOptions};
use lapin::{BasicProperties, Channel, Connection, ConnectionProperties, ErrorKind};
use tokio::time::timeout;
use walq::Lease;
use xxhash_rust::xxh3::Xxh3;

use super::Forwarder;
use crate::properties;

const ID_HEADER: &str = "x-walq-id";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A node whose queue has lost its leader still sends heartbeats; another node may do better.
const CONFIRM_TIMEOUT: Duration = Duration::from_secs(5 * 60);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

/// What the broker made of one message.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Verdict {
    Stored,
    /// No queue is bound for it.
    Returned,
    /// A queue is full or unavailable, which is not the message's fault.
    Nacked,
}

/// Why a connection ended, by who is to blame.
pub(super) enum Trouble {
    /// The network, or the state of the broker.
    Outage(String),
    /// The credentials, the virtual host or the exchange.
    Settings(String),
    /// One of the messages in flight; the broker does not say which.
    Message(String),
}

impl From<lapin::Error> for Trouble {
    fn from(error: lapin::Error) -> Self {
        let blame = match error.kind() {
            ErrorKind::SerialisationError(_) => Self::Message,
            ErrorKind::ProtocolError(refusal) => match refusal.kind() {
                AMQPErrorKind::Soft(Soft::PRECONDITIONFAILED) => Self::Message,
                AMQPErrorKind::Soft(Soft::ACCESSREFUSED | Soft::NOTFOUND)
                | AMQPErrorKind::Hard(Hard::NOTALLOWED) => Self::Settings,
                _ => Self::Outage,
            },
            _ => Self::Outage,
        };
        blame(error.to_string())
    }
}

impl fmt::Display for Trouble {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Outage(reason) | Self::Settings(reason) | Self::Message(reason)) = self;
        f.write_str(reason)
    }
}

pub(super) struct Remote {
    connection: Connection,
    channel: Channel,
}

impl Remote {
    pub async fn connect(uri: AMQPUri) -> Result<Self, Trouble> {
        within(CONNECT_TIMEOUT, "connecting", Self::open(uri)).await
    }

    async fn open(uri: AMQPUri) -> Result<Self, Trouble> {
        let properties =
            ConnectionProperties::default().with_connection_name("walq forward".into());
        let connection = Connection::connect_uri(uri, properties).await?;
        let channel = connection.create_channel().await?;
        channel.confirm_select(ConfirmSelectOptions::default()).await?;
        Ok(Self { connection, channel })
    }

    pub async fn close(self) {
        // Everything has been confirmed or released, so there is nothing that this could lose.
        let _ = timeout(CLOSE_TIMEOUT, self.connection.close(200, "OK".into())).await;
    }

    /// Publishes all of `leases` without waiting, then collects a verdict for each.
    pub async fn publish(&self, leases: &[Lease], to: &Forwarder) -> Result<Vec<Verdict>, Trouble> {
        within(CONFIRM_TIMEOUT, "waiting for confirms", self.round_trip(leases, to)).await
    }

    async fn round_trip(&self, leases: &[Lease], to: &Forwarder) -> Result<Vec<Verdict>, Trouble> {
        let mandatory = BasicPublishOptions { mandatory: true, ..Default::default() };
        let ids: Vec<_> = leases.iter().map(stable_id).collect();
        let (mut confirms, mut unsent) = (Vec::new(), None);
        for (lease, id) in leases.iter().zip(&ids) {
            let (exchange, key) = (to.exchange.as_str().into(), to.key_for(lease).into());
            let properties = outgoing_properties(lease, id);
            match self
                .channel
                .basic_publish(exchange, key, mandatory, lease.body(), properties)
                .await
            {
                Ok(confirm) => confirms.push(confirm),
                Err(error) => {
                    unsent = Some(error);
                    break;
                }
            }
        }

        // The client library hangs a return on whichever confirm comes next, not on its own. So
        // returns are matched by id, and no verdict stands until every confirm is in.
        let (mut acked, mut returned) = (Vec::new(), HashSet::new());
        for confirm in confirms {
            // If the channel was closed, a confirm has the reason; a later publish does not.
            let confirmation = confirm.await?;
            acked.push(confirmation.is_ack());
            returned.extend(confirmation.take_message().and_then(|back| id_in(&back.properties)));
        }
        if let Some(error) = unsent {
            return Err(error.into());
        }
        let verdict = |(id, acked): (&String, bool)| match acked {
            _ if returned.contains(id) => Verdict::Returned,
            true => Verdict::Stored,
            false => Verdict::Nacked,
        };
        Ok(ids.iter().zip(acked).map(verdict).collect())
    }
}

async fn within<T>(
    limit: Duration,
    what: &str,
    work: impl Future<Output = Result<T, Trouble>>,
) -> Result<T, Trouble> {
    timeout(limit, work).await.unwrap_or_else(|_| Err(Trouble::Outage(format!("{what} timed out"))))
}

/// The same on every attempt. Many stores feed one cluster and all count from the same first id,
/// so the id alone would not do.
fn stable_id(lease: &Lease) -> String {
    let enqueued = lease.enqueued_at().duration_since(UNIX_EPOCH).unwrap_or_default();
    let mut hash = Xxh3::new();
    for part in [&enqueued.as_millis().to_be_bytes(), lease.queue().as_bytes(), lease.body()] {
        hash.update(part);
    }
    format!("{:016x}-{}", hash.digest(), lease.id())
}

fn outgoing_properties(lease: &Lease, id: &str) -> BasicProperties {
    // RabbitMQ refuses a user_id that is not that of the connection.
    let mut outgoing = properties::without("user_id", &properties::of(lease));
    if outgoing.message_id().is_none() {
        outgoing = outgoing.with_message_id(id.into());
    }
    properties::with_header(outgoing, ID_HEADER, properties::text(id))
        .with_delivery_mode(properties::PERSISTENT)
}

fn id_in(properties: &BasicProperties) -> Option<String> {
    Some(properties.headers().as_ref()?.inner().get(ID_HEADER)?.as_long_string()?.to_string())
}

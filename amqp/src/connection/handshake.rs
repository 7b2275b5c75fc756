//! From the protocol header to an open connection.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use amq_protocol::protocol::connection::{AMQPMethod, OpenOk, Start, StartOk, Tune};
use amq_protocol::protocol::{AMQPHardError as Hard, AMQPSoftError as Soft};
use amq_protocol::types::AMQPValue;
use amq_protocol::types::parsing::parse_field_table;

use super::{FRAME_MAX, Link};
use crate::Users;
use crate::properties::{table, text};
use crate::refusal::{Result, refuse};

const OFFER: Tune = Tune { channel_max: 2047, frame_max: FRAME_MAX as u32, heartbeat: 60 };
/// The least that the specification lets a client ask for.
const FRAME_MIN: u32 = 4096;
const CAPABILITIES: [&str; 6] = [
    "authentication_failure_close",
    "basic.nack",
    "connection.blocked",
    "consumer_cancel_notify",
    "per_consumer_qos",
    "publisher_confirms",
];

/// What the handshake settled.
#[derive(Default)]
pub(crate) struct Client {
    pub user: String,
    pub channel_max: u16,
    pub heartbeat: Option<Duration>,
    pub hears_of_cancels: bool,
    pub hears_of_blocking: bool,
    /// Celery raises its prefetch while tasks wait for their time. Of a server that does not call
    /// itself RabbitMQ, it expects that to reach running consumers without the `global` flag.
    pub prefetch_is_global: bool,
}

pub(super) struct Handshake {
    users: Arc<Users>,
    peer: IpAddr,
    expects: Step,
}

#[derive(Clone, Copy)]
enum Step {
    Login,
    Tuning,
    Opening,
}

impl Handshake {
    pub fn new(users: Arc<Users>, peer: IpAddr) -> Self {
        Self { users, peer, expects: Step::Login }
    }

    pub fn greeting() -> AMQPMethod {
        let capabilities = table(CAPABILITIES.map(|name| (name, AMQPValue::Boolean(true))));
        AMQPMethod::Start(Start {
            version_major: 0,
            version_minor: 9,
            server_properties: table([
                ("product", text("walq")),
                ("version", text(env!("CARGO_PKG_VERSION"))),
                ("capabilities", AMQPValue::FieldTable(capabilities)),
            ]),
            mechanisms: "PLAIN AMQPLAIN".into(),
            locales: "en_US".into(),
        })
    }

    /// True once the connection is open.
    pub fn advance(&mut self, method: AMQPMethod, link: &mut Link) -> Result<bool> {
        match (self.expects, method) {
            (Step::Login, AMQPMethod::StartOk(start)) => {
                link.client = self.log_in(&start)?;
                link.out.connection(AMQPMethod::Tune(OFFER))?;
                self.expects = Step::Tuning;
            }
            (Step::Tuning, AMQPMethod::TuneOk(asked)) => {
                let frame_max =
                    if asked.frame_max == 0 { OFFER.frame_max } else { asked.frame_max };
                if !(FRAME_MIN..=OFFER.frame_max).contains(&frame_max) {
                    refuse!(Hard::NOTALLOWED, "frame_max must be {FRAME_MIN} to {FRAME_MAX}");
                }
                link.out.frame_max = frame_max as usize;
                link.client.channel_max = OFFER.negotiate(&asked).channel_max;
                link.client.heartbeat =
                    (asked.heartbeat > 0).then(|| Duration::from_secs(asked.heartbeat.into()));
                self.expects = Step::Opening;
            }
            (Step::Opening, AMQPMethod::Open(open)) => {
                if open.virtual_host.as_str() != "/" {
                    refuse!(
                        Hard::NOTALLOWED,
                        "vhost {} not found: walq has only /",
                        open.virtual_host
                    );
                }
                link.out.connection(AMQPMethod::OpenOk(OpenOk {}))?;
                return Ok(true);
            }
            _ => refuse!(Hard::COMMANDINVALID, "method out of order in the handshake"),
        }
        Ok(false)
    }

    fn log_in(&self, start: &StartOk) -> Result<Client> {
        let admitted = credentials(start)
            .filter(|(user, password)| self.users.admit(user, password, self.peer));
        let Some((user, _)) = admitted else {
            refuse!(
                Soft::ACCESSREFUSED,
                "Login was refused using authentication mechanism {}: wrong name or password, \
                 or guest from an address that is not loopback",
                start.mechanism
            );
        };
        let properties = start.client_properties.inner();
        let capabilities = properties.get("capabilities").and_then(AMQPValue::as_field_table);
        let can =
            |name| capabilities.and_then(|all| all.inner().get(name)?.as_bool()) == Some(true);
        Ok(Client {
            user,
            hears_of_cancels: can("consumer_cancel_notify"),
            hears_of_blocking: can("connection.blocked"),
            prefetch_is_global: properties.get("product") == Some(&text("py-amqp")),
            ..Client::default()
        })
    }
}

fn credentials(start: &StartOk) -> Option<(String, Vec<u8>)> {
    let response = start.response.as_bytes();
    let owned = |user: &[u8], password: &[u8]| {
        Some((str::from_utf8(user).ok()?.to_owned(), password.to_vec()))
    };
    match start.mechanism.as_str() {
        "PLAIN" => {
            let mut fields = response.splitn(3, |byte| *byte == 0).skip(1);
            owned(fields.next()?, fields.next()?)
        }
        "AMQPLAIN" => {
            // The response is a table without its leading length.
            let encoded = [&(response.len() as u32).to_be_bytes(), response].concat();
            let (_, fields) = parse_field_table(&encoded[..]).ok()?;
            let field = |name| Some(fields.inner().get(name)?.as_long_string()?.as_bytes());
            owned(field("LOGIN")?, field("PASSWORD")?)
        }
        _ => None,
    }
}

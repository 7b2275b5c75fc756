//! An AMQP 0-9-1 front for a walq store, and a forwarder from a walq queue to RabbitMQ.
//!
//! ```no_run
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let store = walq::Store::open("data")?;
//! let server = walq_amqp::ServerOptions::new().start(&store, "127.0.0.1:5672")?;
//! // RabbitMQ clients are served until `server` is dropped.
//! # Ok(())
//! # }
//! ```
//!
//! The front only translates: routing, expiry and dead-lettering are the engine's. From the
//! network inwards, `server` accepts, `socket` moves one connection's bytes on its own thread,
//! `connection` turns them into frames, `channel` turns frames into calls on the store, and
//! `topology` holds the little that connections share.

mod channel;
mod connection;
mod error;
mod forward;
mod output;
mod properties;
mod refusal;
mod server;
mod socket;
mod tls;
mod topology;
mod users;

pub use amq_protocol::protocol::BasicProperties;
pub use error::Error;
pub use forward::Forwarder;
pub use properties::published_properties;
pub use server::{Server, ServerOptions};
pub use tls::Tls;
pub use users::Users;

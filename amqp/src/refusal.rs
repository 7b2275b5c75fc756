//! What a client is told when its request is not carried out.

use amq_protocol::protocol::{AMQPErrorKind, AMQPHardError as Hard, AMQPSoftError as Soft};
use amq_protocol::types::ShortString;

pub(crate) type Result<T = ()> = std::result::Result<T, Refusal>;

/// A reply code and its reason. A soft code closes the channel, a hard one the connection.
#[derive(Debug)]
pub(crate) struct Refusal {
    kind: AMQPErrorKind,
    reason: String,
}

/// Returns a [`Refusal`] with the given code and a formatted reason.
macro_rules! refuse {
    ($code:expr, $($reason:tt)+) => {
        return Err($crate::refusal::Refusal::new($code, format!($($reason)+)))
    };
}
pub(crate) use refuse;

impl Refusal {
    pub fn new(code: impl Into<AMQPErrorKind>, reason: impl Into<String>) -> Self {
        Self { kind: code.into(), reason: reason.into() }
    }

    pub fn closes_connection(&self) -> bool {
        matches!(self.kind, AMQPErrorKind::Hard(_))
    }

    pub fn code(&self) -> u16 {
        self.kind.get_id()
    }

    /// The reply text, which clients match on: `NOT_FOUND - ...`, as RabbitMQ spells it.
    pub fn text(&self) -> ShortString {
        let name = match &self.kind {
            AMQPErrorKind::Soft(code) => code.to_string(),
            AMQPErrorKind::Hard(code) => code.to_string(),
        };
        crate::output::short(&format!("{} - {}", name.replace('-', "_"), self.reason))
    }
}

impl From<walq::Error> for Refusal {
    fn from(error: walq::Error) -> Self {
        use walq::Error::*;
        match error {
            NoQueue { queue } => {
                Self::new(Soft::NOTFOUND, format!("no queue '{queue}' in vhost '/'"))
            }
            NoExchange { exchange } => {
                Self::new(Soft::NOTFOUND, format!("no exchange '{exchange}' in vhost '/'"))
            }
            Full | QueueFull { .. } | LeaseLost | TooLarge { .. } | Invalid { .. } => {
                Self::new(Soft::PRECONDITIONFAILED, error.to_string())
            }
            Closed => Self::new(Hard::CONNECTIONFORCED, error.to_string()),
            _ => Self::new(Hard::INTERNALERROR, error.to_string()),
        }
    }
}

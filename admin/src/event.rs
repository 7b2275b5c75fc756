//! Transitions as operators see them, in the log and in the history.

use std::time::Duration;

use bincode::{Decode, Encode};
use serde::Serialize;
use walq::{MessageId, Reason, Store, Transition, TransitionKind};

use crate::{Result, Text, Time};

/// One transition; see [`walq::Transition`].
#[derive(Clone, Debug, PartialEq, Encode, Decode, Serialize)]
pub struct Event {
    /// Where it stands in the log.
    pub position: u64,
    /// When it happened.
    pub at: Time,
    /// The queue that it happened in.
    pub queue: String,
    /// The message, unless it concerns the whole queue.
    pub id: Option<u64>,
    /// What happened, such as `enqueued` or `acked`.
    pub kind: String,
    /// The key of an enqueued message.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    /// The reason of a death.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<Text<Reason>>,
    /// The error of a nack or a death.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// When a message that went back is due again.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub due_at: Option<Time>,
}

impl From<Transition> for Event {
    fn from(transition: Transition) -> Self {
        let mut event = Self {
            position: transition.position.get(),
            at: transition.at.into(),
            queue: transition.queue.to_string(),
            id: transition.id.map(MessageId::get),
            kind: transition.kind.as_str().to_owned(),
            key: None,
            reason: None,
            error: None,
            due_at: None,
        };
        match transition.kind {
            TransitionKind::Enqueued { key, .. } => event.key = key,
            TransitionKind::Nacked { error, due_at, .. } => {
                (event.error, event.due_at) = (error, Some(due_at.into()));
            }
            TransitionKind::Released { due_at, .. } => event.due_at = Some(due_at.into()),
            TransitionKind::Died { reason, error, .. } => {
                (event.reason, event.error) = (Some(Text(reason)), error);
            }
            _ => {}
        }
        event
    }
}

/// A run of whole commits from the log.
#[derive(Clone, Debug, Encode, Decode)]
pub struct LogPage {
    /// Whether the position asked for had been reclaimed, so that the page starts later.
    pub reclaimed: bool,
    /// Their transitions. There are none only at the end of the log.
    pub events: Vec<Event>,
    /// The position to ask for next.
    pub next: u64,
    /// Where the log ended when the page was asked for.
    pub end: u64,
}

impl LogPage {
    /// Reads from a position, or from the oldest that is kept, waiting up to `wait` at the end.
    pub(crate) fn read(store: &Store, from: Option<u64>, wait: Duration) -> Result<Self> {
        let end = store.end_position().get();
        let mut start = from.map_or_else(|| store.first_position(), Into::into);
        loop {
            let read = store.transitions(start).and_then(|mut log| Ok((log.read(wait)?, log)));
            match read {
                Err(walq::Error::Reclaimed { oldest }) if oldest > start => start = oldest,
                Err(error) => return Err(error.into()),
                Ok((transitions, log)) => {
                    return Ok(Self {
                        reclaimed: from.is_some_and(|from| from < start.get()),
                        events: transitions.into_iter().map(Into::into).collect(),
                        next: log.position().get(),
                        end,
                    });
                }
            }
        }
    }
}

/// What the history knows of some messages.
#[derive(Clone, Debug, Default, Encode, Decode)]
pub struct Story {
    /// Their transitions, oldest first.
    pub events: Vec<Event>,
    /// The periods of which the history knows nothing, oldest first.
    pub gaps: Vec<Gap>,
}

/// A period whose log was reclaimed before the history had read it.
#[derive(Clone, Copy, Debug, PartialEq, Encode, Decode, Serialize)]
pub struct Gap {
    /// The last transition before it, if the history has any.
    pub from: Option<Time>,
    /// The first transition after it.
    pub to: Time,
}

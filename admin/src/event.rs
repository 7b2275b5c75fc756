//! Transitions as operators see them, in the log and in the history.

use std::time::Duration;

use bincode::{Decode, Encode};
use serde::Serialize;
use walq::{MessageId, Position, Reason, Store, Transition, TransitionKind, Transitions};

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

/// Reads the log a page at a time. Between pages it keeps its place, so that the store holds on to
/// what it has yet to read, within the store's own bound.
#[derive(Default)]
pub(crate) struct LogReader(Option<Transitions>);

impl LogReader {
    /// A reader that holds on to all of the log that is left.
    #[cfg(feature = "history")]
    pub fn at_start(store: &Store) -> Self {
        Self(store.transitions(store.first_position()).ok())
    }

    /// Reads from a position, or from the oldest that is kept, waiting up to `wait` at the end.
    pub fn page(&mut self, store: &Store, from: Option<u64>, wait: Duration) -> Result<LogPage> {
        let end = store.end_position().get();
        let mut start = from.map_or_else(|| store.first_position(), Into::into);
        let mut reclaimed = false;
        let (transitions, next) = loop {
            match self.read(store, start, wait) {
                Err(walq::Error::Reclaimed { oldest }) if oldest > start => {
                    (start, reclaimed) = (oldest, from.is_some());
                }
                read => break read?,
            }
        };
        let events = transitions.into_iter().map(Into::into).collect();
        Ok(LogPage { reclaimed, events, next: next.get(), end })
    }

    fn read(
        &mut self,
        store: &Store,
        from: Position,
        wait: Duration,
    ) -> walq::Result<(Vec<Transition>, Position)> {
        let kept = self.0.take().filter(|log| log.resume_at() == from);
        let mut log = kept.map_or_else(|| store.transitions(from), Ok)?;
        let page = (log.read(wait)?, log.resume_at());
        self.0 = Some(log);
        Ok(page)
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

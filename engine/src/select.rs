//! Choosing messages.

use std::time::Duration;

use crate::{MessageId, Reason, State};

/// Chooses messages to list, replay, purge or move. A message must meet every condition that is
/// set. A dead letter's age counts from its death, any other message's from its enqueue.
///
/// ```
/// # use {std::time::Duration, walq::{Reason, Select}};
/// let recent_timeouts = Select::all()
///     .reason(Reason::MaxAttempts)
///     .error_contains("timed out")
///     .since(Duration::from_secs(3600));
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Select {
    /// It has one of these ids.
    pub ids: Option<Vec<MessageId>>,
    /// It has one of these keys.
    pub keys: Option<Vec<String>>,
    /// It died for this reason.
    pub reason: Option<Reason>,
    /// Its last error contains this text.
    pub error_contains: Option<String>,
    /// It is at most this old.
    pub since: Option<Duration>,
    /// It is at least this old.
    pub older_than: Option<Duration>,
    /// It is in this state.
    pub state: Option<State>,
    /// Its id is above this one.
    pub after: Option<MessageId>,
    /// [`Queue::list`](crate::Queue::list) includes dead letters.
    pub any_state: bool,
    /// No more than this many are chosen.
    pub limit: Option<u64>,
}

impl Select {
    /// Every message.
    pub fn all() -> Self {
        Self::default()
    }

    /// The messages with these ids.
    pub fn ids(ids: impl IntoIterator<Item: Into<MessageId>>) -> Self {
        Self { ids: Some(ids.into_iter().map(Into::into).collect()), ..Self::all() }
    }

    /// The messages with these keys.
    pub fn keys(keys: impl IntoIterator<Item: Into<String>>) -> Self {
        Self { keys: Some(keys.into_iter().map(Into::into).collect()), ..Self::all() }
    }

    /// Sets [`any_state`](#structfield.any_state).
    #[must_use]
    pub fn any_state(self) -> Self {
        Self { any_state: true, ..self }
    }

    setters! {
        reason: Reason,
        error_contains: impl Into<String> as String,
        since: Duration,
        older_than: Duration,
        state: State,
        after: MessageId,
        limit: u64,
    }
}

//! The records of the log, as applications see them.

use std::sync::Arc;
use std::time::SystemTime;

use crate::log::blob::Parts;
use crate::state::entry::{Note, Phase};
use crate::state::record::{Event, Ids, Removal, Return};
use crate::time::Time;
use crate::{MessageId, Position, Reason};

/// One thing that happened to a queue or to one of its messages.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Transition {
    /// Where the commit that holds it starts. Reading from here gives it again.
    pub position: Position,
    /// When it happened.
    pub at: SystemTime,
    /// The queue's name; for a deleted queue whose name is no longer known, `#` and a number.
    pub queue: Arc<str>,
    /// The message, unless it happened to the whole queue.
    pub id: Option<MessageId>,
    /// What happened.
    pub kind: TransitionKind,
}

/// What happened.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TransitionKind {
    /// The queue was created, or its settings changed.
    Declared,
    /// The queue was deleted with all that it held.
    Deleted,
    /// The queue was paused.
    Paused,
    /// The queue was resumed.
    Resumed,
    /// The message entered the queue.
    Enqueued {
        /// Its key.
        key: Option<String>,
        /// The size of its body.
        bytes: u64,
    },
    /// It was leased.
    Leased,
    /// Its lease was extended or detached.
    Extended {
        /// The lease is a detached one.
        detached: bool,
    },
    /// It was acked.
    Acked,
    /// An attempt failed, and it will be tried again.
    Nacked {
        /// Why.
        error: Option<String>,
        /// When it is ready again.
        due_at: SystemTime,
    },
    /// It went back without using an attempt.
    Released {
        /// When it is ready again.
        due_at: SystemTime,
    },
    /// It died.
    Died {
        /// Why.
        reason: Reason,
        /// The error that it died of, if it did of one.
        error: Option<String>,
        /// It goes to a dead-letter exchange, and a `Forwarded` follows.
        forwarding: bool,
    },
    /// It was published to its queue's dead-letter exchange.
    Forwarded {
        /// It did not reach every destination, or had none, so the box keeps it.
        kept: bool,
    },
    /// It was replayed from the box.
    Replayed,
    /// It was purged.
    Purged,
    /// It was cancelled.
    Cancelled,
    /// The box dropped it to stay within its cap.
    Dropped,
    /// It was moved to another queue, where it has a new id.
    Moved,
}

impl TransitionKind {
    /// One word for it, such as `enqueued`.
    pub fn as_str(&self) -> &'static str {
        match self {
            Self::Declared => "declared",
            Self::Deleted => "deleted",
            Self::Paused => "paused",
            Self::Resumed => "resumed",
            Self::Enqueued { .. } => "enqueued",
            Self::Leased => "leased",
            Self::Extended { .. } => "extended",
            Self::Acked => "acked",
            Self::Nacked { .. } => "nacked",
            Self::Released { .. } => "released",
            Self::Died { .. } => "died",
            Self::Forwarded { .. } => "forwarded",
            Self::Replayed => "replayed",
            Self::Purged => "purged",
            Self::Cancelled => "cancelled",
            Self::Dropped => "dropped",
            Self::Moved => "moved",
        }
    }
}

/// Tells `emit` what an event at `now`, with its blob, did to each message.
pub(super) fn expand(
    event: Event,
    blob: Option<Parts>,
    now: Time,
    mut emit: impl FnMut(Option<MessageId>, TransitionKind),
) {
    use TransitionKind as Kind;
    let text = || blob.map(|blob| String::from_utf8_lossy(blob.body).into_owned());
    let error = |note: Note| note.fixed_text().map(Into::into).or_else(text);
    let enqueued = |key: Option<crate::state::keys::Key>, bytes: u32| Kind::Enqueued {
        key: key.map(|key| key.text.into()),
        bytes: bytes.into(),
    };
    let mut each = |ids: Ids, kind: Kind| ids.iter().for_each(|id| emit(Some(id), kind.clone()));
    let (id, kind) = match event {
        Event::Lease { ids, .. } => return each(ids, Kind::Leased),
        Event::Replay { ids } => return each(ids, Kind::Replayed),
        Event::Remove { ids, cause } => {
            let kind = match cause {
                Removal::Acked => Kind::Acked,
                Removal::Purged => Kind::Purged,
                Removal::Cancelled => Kind::Cancelled,
                Removal::Dropped => Kind::Dropped,
                Removal::Moved => Kind::Moved,
                Removal::Forwarded => Kind::Forwarded { kept: false },
            };
            return each(ids, kind);
        }
        Event::Pause(paused) => {
            return emit(None, if paused { Kind::Paused } else { Kind::Resumed });
        }
        Event::Annotate { .. } => return,
        Event::Enqueue { id, shape, terms } => {
            (id, enqueued(terms.and_then(|t| t.key), shape.body))
        }
        Event::Copy { id, blob, terms } => {
            (id, enqueued(terms.and_then(|t| t.key), blob.shape.body))
        }
        Event::Restore { id, shape, key, standing } => {
            emit(Some(id), enqueued(key, shape.body));
            let Phase::Dead(reason) = standing.phase else { return };
            (id, Kind::Died { reason, error: None, forwarding: false })
        }
        Event::Return { id, due, cause: Return::Failed, note } => {
            (id, Kind::Nacked { error: error(note), due_at: due.max(now).into() })
        }
        Event::Return { id, due, .. } => (id, Kind::Released { due_at: due.max(now).into() }),
        Event::Die { id, reason, outbound, note } => {
            (id, Kind::Died { reason, error: error(note), forwarding: outbound })
        }
        Event::Keep { id, .. } => (id, Kind::Forwarded { kept: true }),
        Event::Extend { id, detached, .. } => (id, Kind::Extended { detached }),
    };
    emit(Some(id), kind);
}

//! What the index holds for a message that has options or a past.

use bincode::{Decode, Encode};

use super::backlog::Slot;
use super::paged::Keyed;
use crate::log::blob::{Blob, Shape};
use crate::time::Time;
use crate::{MessageId, Position, Reason, State};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub(crate) enum Phase {
    Ready,
    Delayed,
    Held,
    Leased(Hold),
    Dead(Reason),
    /// Dead, and about to be published to the queue's dead-letter exchange.
    Outbound(Reason),
}

impl Phase {
    pub fn leased(detached: bool) -> Self {
        Self::Leased(if detached { Hold::Detached } else { Hold::Owned })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub(crate) enum Hold {
    /// By a `Lease` in this process.
    Owned,
    /// By whoever has the token.
    Detached,
    /// By nobody any more. Its deadline has been moved to that moment, and will record the end.
    Ended(Ending),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub(crate) enum Ending {
    Dropped,
    Panicked,
    Crashed,
    /// Its consumer left, or the store closed.
    Released,
    /// The call that took it was cancelled or failed, so no caller ever saw it.
    Undelivered,
}

/// The last error. Those that walq itself gives take no room in the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub(crate) enum Note {
    None,
    /// A blob with a body of this many bytes.
    Text(u16),
    Expired,
    Dropped,
    Panicked,
    Crashed,
    Omitted,
    Damaged,
}

impl Note {
    pub fn shape(self) -> Option<Shape> {
        if let Self::Text(len) = self {
            Some(Shape { envelope: 0, body: len.into() })
        } else {
            None
        }
    }

    pub fn fixed_text(self) -> Option<&'static str> {
        Some(match self {
            Self::None | Self::Text(_) => return None,
            Self::Expired => "the lease expired: its deadline passed before it was settled",
            Self::Dropped => "the lease was dropped without being settled",
            Self::Panicked => "the handler panicked while it held the lease",
            Self::Crashed => "the process died while it held the lease",
            Self::Omitted => "(the error text was not kept, because the store was full)",
            Self::Damaged => "the stored message fails its checksum",
        })
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Entry {
    pub id: MessageId,
    pub blob: Blob,
    pub enqueued: Time,
    /// When it first became due, or was last replayed. The TTL counts from here.
    pub since: Time,
    /// Waiting: when it is due. Leased: the deadline. Dead: when it died.
    pub at: Time,
    /// Waiting: the log position that must be durable before it is delivered. Leased: the token's
    /// serial. Dead: its place in the box.
    pub stamp: u64,
    /// Its own TTL; [`Entry::NO_TTL`] for none.
    pub ttl_ms: u64,
    /// The hash of its group's name; zero for none.
    pub group: u64,
    pub note_at: Position,
    pub note: Note,
    pub attempts: u32,
    pub priority: u8,
    pub phase: Phase,
    /// It was delivered by a lease that has ended.
    pub delivered: bool,
}

impl Entry {
    pub const NO_TTL: u64 = u64::MAX;

    pub fn slot(&self) -> Slot {
        Slot { id: self.id, blob: self.blob, enqueued: self.enqueued }
    }

    /// Whether a [`Slot`] says all that there is to say about it.
    pub fn is_plain(&self) -> bool {
        (self.phase, self.note, self.delivered) == (Phase::Ready, Note::None, false)
            && (self.attempts, self.priority, self.group, self.ttl_ms) == (0, 0, 0, Self::NO_TTL)
            && self.since == self.enqueued
    }

    /// The entry as a new lease makes it.
    #[inline]
    pub fn leased(self, until: Time, serial: u64, detached: bool) -> Self {
        let (phase, attempts) = (Phase::leased(detached), self.attempts.saturating_add(1));
        Self { phase, at: until, stamp: serial, attempts, ..self }
    }

    pub fn is_waiting(&self) -> bool {
        matches!(self.phase, Phase::Ready | Phase::Delayed | Phase::Held)
    }

    pub fn is_leased(&self) -> bool {
        matches!(self.phase, Phase::Leased(_))
    }

    /// Leased, by a `Lease` of this process or of one that has died.
    pub fn is_owned(&self) -> bool {
        self.phase == Phase::Leased(Hold::Owned)
    }

    pub fn is_dead(&self) -> bool {
        matches!(self.phase, Phase::Dead(_))
    }

    pub fn state(&self) -> State {
        match self.phase {
            Phase::Ready => State::Ready,
            Phase::Delayed | Phase::Outbound(_) => State::Delayed,
            Phase::Held => State::Held,
            Phase::Leased(_) => State::Leased,
            Phase::Dead(_) => State::Dead,
        }
    }

    pub fn ttl(&self) -> Option<std::time::Duration> {
        (self.ttl_ms != Self::NO_TTL).then(|| std::time::Duration::from_millis(self.ttl_ms))
    }

    pub fn note_blob(&self) -> Option<Blob> {
        self.note.shape().map(|shape| Blob { at: self.note_at, shape })
    }

    /// The message's blob, then its error's if it has one, each with the entry.
    pub fn blobs(self) -> impl Iterator<Item = (Self, Blob)> {
        [self.blob].into_iter().chain(self.note_blob()).map(move |blob| (self, blob))
    }

    pub fn stored_bytes(&self) -> u64 {
        (self.blob.shape.len() + self.note.shape().map_or(0, Shape::len)) as u64
    }

    /// Sorts ready messages: by priority, highest first, then by id.
    pub fn rank(&self) -> u64 {
        u64::from(u8::MAX - self.priority) * MessageId::LIMIT + self.id.0
    }
}

impl From<Slot> for Entry {
    #[inline]
    fn from(Slot { id, blob, enqueued }: Slot) -> Self {
        Self {
            id,
            blob,
            enqueued,
            since: enqueued,
            at: Time::ALWAYS,
            // An archive holds only what is durable. Any place inside a frame stands for the frame.
            stamp: if blob.at.is_archived() { 0 } else { blob.at.0 },
            ttl_ms: Self::NO_TTL,
            group: 0,
            note_at: Position::default(),
            note: Note::None,
            attempts: 0,
            priority: 0,
            phase: Phase::Ready,
            delivered: false,
        }
    }
}

impl Keyed for Entry {
    type Key = MessageId;
    #[inline]
    fn key(&self) -> MessageId {
        self.id
    }

    #[inline]
    fn guess(first: MessageId, id: MessageId) -> usize {
        id.0.wrapping_sub(first.0) as usize
    }
}

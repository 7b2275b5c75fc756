//! The records of the log. `wal-format.md` gives their bytes, which follow from the order of the
//! variants and fields here.

use std::sync::Arc;

use bincode::error::{DecodeError, EncodeError};
use bincode::{Decode, Encode, de::Decoder, enc::Encoder};

use super::entry::{Entry, Note, Phase};
use super::keys::Key;
use crate::ids::QueueId;
use crate::log::blob::{Blob, Parts, Shape};
use crate::log::frame::FRAME_HEADER;
use crate::log::reader::Frame;
use crate::time::Time;
use crate::{ExchangeKind, Few, MessageId, Position, QueueConfig, Reason, codec};

#[derive(Clone, Debug, Encode, Decode)]
pub(crate) enum Record {
    /// The time of the records that follow. Every frame starts with one.
    Time(Time),
    Queue(QueueId, Event),
    /// Creates a queue or changes its settings.
    Declare {
        queue: QueueId,
        name: Arc<str>,
        config: Arc<QueueConfig>,
    },
    Delete(QueueId),
    Exchange {
        name: String,
        kind: ExchangeKind,
        metadata: Vec<u8>,
    },
    DeleteExchange(String),
    Bind {
        exchange: String,
        queue: QueueId,
        key: String,
        bound: bool,
    },
    /// Ids below this may have been handed out, even if a power cut lost their records.
    IdLimit(u64),
    /// The wall clock was stepped by this many milliseconds, and lease deadlines move with it.
    ClockStep(i64),
}

/// What happens to the messages of one queue.
#[derive(Clone, Debug, Encode, Decode)]
pub(crate) enum Event {
    /// Followed by the message's blob.
    Enqueue {
        id: MessageId,
        shape: Shape,
        terms: Option<Box<Terms>>,
    },
    Lease {
        ids: Ids,
        until: Time,
        serial: u64,
        detached: bool,
    },
    Remove {
        ids: Ids,
        cause: Removal,
    },
    /// A lease ends and the message waits again. Followed by the note's blob, if it has one.
    Return {
        id: MessageId,
        due: Time,
        cause: Return,
        note: Note,
    },
    /// Followed by the note's blob, if it has one. With no note, the last error stays.
    Die {
        id: MessageId,
        reason: Reason,
        outbound: bool,
        note: Note,
    },
    /// An outbound letter goes to the box after all.
    Keep {
        id: MessageId,
        damaged: bool,
    },
    Replay {
        ids: Ids,
    },
    Extend {
        id: MessageId,
        until: Time,
        detached: bool,
    },
    /// As `Enqueue`, for a published message whose blob another queue's record holds.
    Copy {
        id: MessageId,
        blob: Blob,
        terms: Option<Box<Terms>>,
    },
    /// A message with a past, imported or archived. Followed by its blob.
    Restore {
        id: MessageId,
        shape: Shape,
        standing: Box<Standing>,
        key: Option<Key>,
    },
    /// The last error of such a message. Followed by its blob.
    Annotate {
        id: MessageId,
        len: u16,
    },
    Pause(bool),
}

/// The options of a message that the index needs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub(crate) struct Terms {
    pub due: Time,
    pub ttl_ms: Option<u64>,
    pub priority: u8,
    pub group: u64,
    pub key: Option<Key>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub(crate) enum Removal {
    Acked,
    Purged,
    Cancelled,
    Dropped,
    Moved,
    Forwarded,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub(crate) enum Return {
    Failed,
    Released,
    Undelivered,
}

/// An entry without its positions.
#[derive(Clone, Copy, Debug, Encode, Decode)]
pub(crate) struct Standing {
    pub phase: Phase,
    pub enqueued: Time,
    pub since: Time,
    pub at: Time,
    pub ttl_ms: Option<u64>,
    pub priority: u8,
    pub group: u64,
    pub attempts: u32,
    pub delivered: bool,
    /// Never a text; that comes in a record of its own.
    pub note: Note,
}

impl Standing {
    pub fn of(entry: &Entry) -> Self {
        let Entry { phase, enqueued, since, at, priority, group, attempts, delivered, .. } = *entry;
        let ttl_ms = Some(entry.ttl_ms).filter(|ttl| *ttl != Entry::NO_TTL);
        let note = if entry.note.shape().is_some() { Note::None } else { entry.note };
        Self { phase, enqueued, since, at, ttl_ms, priority, group, attempts, delivered, note }
    }
}

/// A list of ids, as runs of consecutive ones: the first, and how many.
#[derive(Clone, Debug, Default)]
pub(crate) struct Ids(Few<(MessageId, u16)>);

impl Encode for Ids {
    fn encode<E: Encoder>(&self, encoder: &mut E) -> Result<(), EncodeError> {
        self.0.as_slice().encode(encoder)
    }
}

impl<Context> Decode<Context> for Ids {
    fn decode<D: Decoder<Context = Context>>(decoder: &mut D) -> Result<Self, DecodeError> {
        Vec::decode(decoder).map(|runs| Self(Few::from_vec(runs)))
    }
}

bincode::impl_borrow_decode!(Ids);

impl Ids {
    #[inline]
    pub fn push(&mut self, id: MessageId) {
        match self.0.last_mut() {
            Some((first, count)) if first.0 + u64::from(*count) == id.0 && *count < u16::MAX => {
                *count += 1;
            }
            _ => self.0.push((id, 1)),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = MessageId> {
        let run =
            |(first, count): &(MessageId, u16)| first.0..first.0.saturating_add((*count).into());
        self.0.iter().flat_map(run).map(MessageId)
    }

    pub fn len(&self) -> usize {
        self.0.iter().map(|(_, count)| usize::from(*count)).sum()
    }

    /// The most that a record with these ids takes.
    pub fn record_bytes(&self) -> usize {
        RECORD_BYTES + 12 * self.0.len()
    }
}

impl FromIterator<MessageId> for Ids {
    fn from_iter<I: IntoIterator<Item = MessageId>>(ids: I) -> Self {
        let mut list = Self::default();
        ids.into_iter().for_each(|id| list.push(id));
        list
    }
}

/// The most that a record takes besides its names, lists, terms and blob.
pub(crate) const RECORD_BYTES: usize = 48;

/// A frame's lists name no more ids than this, plus one for each of its bytes. A run of a few bytes
/// can stand for thousands, and this keeps a reader's memory in proportion to what it reads.
pub(crate) const FRAME_IDS: usize = 1 << 18;

impl Record {
    #[inline]
    pub fn listed_ids(&self) -> usize {
        match self {
            Self::Queue(
                _,
                Event::Lease { ids, .. } | Event::Remove { ids, .. } | Event::Replay { ids },
            ) => ids.len(),
            _ => 0,
        }
    }

    /// The blob that follows the record, if one does.
    pub fn shape(&self) -> Option<Shape> {
        let Self::Queue(_, event) = self else { return None };
        match *event {
            Event::Enqueue { shape, .. } | Event::Restore { shape, .. } => Some(shape),
            Event::Return { note, .. } | Event::Die { note, .. } => note.shape(),
            Event::Annotate { len, .. } => Note::Text(len).shape(),
            _ => None,
        }
    }
}

/// A record as it was read.
pub(crate) struct Logged<'a> {
    pub record: Record,
    /// Where its blob lies, or would.
    pub blob_at: Position,
    pub end: Position,
    blob: &'a [u8],
}

impl<'a> Logged<'a> {
    pub fn parts(&self) -> Option<Parts<'a>> {
        self.record.shape().map(|shape| Parts::stored(Blob { at: self.blob_at, shape }, self.blob))
    }
}

/// The records in the body of a frame. After one that is malformed, there are no more.
pub(crate) struct Records<'a> {
    rest: &'a [u8],
    /// How many more ids its lists may name.
    ids_left: usize,
    end: Position,
}

impl<'a> Records<'a> {
    pub fn new(body: &'a [u8], at: Position) -> Self {
        Self { rest: body, ids_left: FRAME_IDS + body.len(), end: at.plus(body.len()) }
    }

    pub fn of(frame: &Frame<'a>) -> Self {
        Self::new(frame.body(), frame.at.plus(FRAME_HEADER))
    }

    fn reached(&self) -> Position {
        Position(self.end.0 - self.rest.len() as u64)
    }

    #[inline]
    fn decode(&mut self) -> Option<Logged<'a>> {
        let record: Record = codec::decode(&mut self.rest)?;
        self.ids_left = self.ids_left.checked_sub(record.listed_ids())?;
        let blob_at = self.reached();
        let blob = self.rest.split_off(..record.shape().map_or(0, Shape::len))?;
        Some(Logged { record, blob_at, end: self.reached(), blob })
    }
}

impl<'a> Iterator for Records<'a> {
    type Item = Result<Logged<'a>, &'static str>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        if self.rest.is_empty() {
            return None;
        }
        Some(self.decode().ok_or_else(|| {
            self.rest = &[];
            "a record is malformed"
        }))
    }
}

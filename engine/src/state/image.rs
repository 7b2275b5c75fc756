//! The state at one moment, and its form in a checkpoint.

use std::collections::BTreeMap;
use std::sync::Arc;

use bincode::{Decode, Encode};

use super::State;
use super::apply::Fault;
use super::backlog::Backlog;
use super::entry::Entry;
use super::entry_rows::EntryRows;
use super::exchange::Exchange;
use super::keys::KeyEntry;
use super::paged::Paged;
use super::queue::{Queue, by_id};
use super::record::Record;
use crate::ids::QueueId;
use crate::log::files::FileInfo;
use crate::time::Time;
use crate::{MessageId, Position, QueueConfig, Totals};

/// A copy of the state that shares its memory.
pub(crate) struct Image {
    pub counters: Counters,
    pub queues: Vec<QueueImage>,
    exchanges: BTreeMap<String, Arc<Exchange>>,
}

pub(crate) struct QueueImage {
    pub head: QueueHead,
    backlog: Backlog,
    entries: Paged<Entry>,
    keys: Paged<KeyEntry>,
}

#[derive(Clone, Copy, Debug, Encode, Decode)]
pub(crate) struct Counters {
    now: Time,
    next_id: u64,
    id_limit: u64,
    next_queue: u64,
}

#[derive(Clone, Debug, Encode, Decode)]
pub(crate) struct QueueHead {
    pub id: QueueId,
    pub name: Arc<str>,
    config: Arc<QueueConfig>,
    paused: bool,
    last_death: u64,
    totals: Totals,
}

/// Where the log goes on from a checkpoint.
#[derive(Clone, Debug, Default, Encode, Decode)]
pub(crate) struct Anchor {
    pub position: Position,
    pub epoch: u32,
    /// Every file that the checkpoint needs, the segment of `position` included.
    pub files: Vec<FileInfo>,
}

/// A checkpoint is a sequence of these. Messages and keys belong to the last queue before them.
#[derive(Debug, Encode, Decode)]
pub(crate) enum Part {
    Head(Anchor, Counters),
    Queue(QueueHead),
    Backlog(Arc<[u8]>),
    Entries(Vec<u8>),
    Key(KeyEntry),
    /// An exchange or a binding.
    Record(Record),
}

impl State {
    pub fn image(&mut self) -> Image {
        let Self { now, next_id, id_limit, next_queue, .. } = *self;
        let queue = |(&id, queue): (&QueueId, &mut Queue)| {
            let Queue { paused, last_death, totals, .. } = *queue;
            let (name, config) = (queue.name.clone(), queue.config.clone());
            QueueImage {
                head: QueueHead { id, name, config, paused, last_death, totals },
                backlog: queue.backlog.clone(),
                entries: queue.entries.share(),
                keys: queue.keys.by_id.share(),
            }
        };
        Image {
            counters: Counters { now, next_id, id_limit, next_queue },
            queues: self.queues.iter_mut().map(|(id, boxed)| queue((id, boxed))).collect(),
            exchanges: self.exchanges.clone(),
        }
    }
}

impl QueueImage {
    /// Its messages, by id.
    pub fn messages(&self) -> impl Iterator<Item = Entry> {
        by_id(&self.backlog, &self.entries, MessageId(0))
    }

    pub fn plain(&self) -> impl Iterator<Item = super::backlog::Slot> {
        self.backlog.iter_from(MessageId(0))
    }

    pub fn tracked(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter()
    }

    fn parts(&self) -> impl Iterator<Item = Part> {
        let mut entries = self.entries.iter();
        let packed = std::iter::from_fn(move || {
            let (mut bytes, mut packer) = (Vec::new(), EntryRows::default());
            entries.by_ref().take(4096).for_each(|entry| packer.pack(entry, &mut bytes));
            (!bytes.is_empty()).then_some(Part::Entries(bytes))
        });
        let messages = self.backlog.packed().map(Part::Backlog).chain(packed);
        let keys = self.keys.iter().cloned().map(Part::Key);
        [Part::Queue(self.head.clone())].into_iter().chain(messages).chain(keys)
    }
}

impl Image {
    pub fn checkpoint(&self, anchor: Anchor) -> impl Iterator<Item = Part> {
        let queues = self.queues.iter().flat_map(QueueImage::parts);
        [Part::Head(anchor, self.counters)].into_iter().chain(queues).chain(self.routing())
    }

    /// A checkpoint without messages or counts, from which repair can tell what the queues were.
    /// Its id is rounded up, so that it seldom changes.
    pub fn catalog(&self) -> impl Iterator<Item = Part> {
        let next_id = self.counters.next_id.max(self.counters.id_limit).next_multiple_of(1 << 32);
        let counters = Counters { now: Time(0), next_id: 1, id_limit: next_id, ..self.counters };
        let bare = |head: &QueueHead| QueueHead {
            last_death: 0,
            totals: Totals::default(),
            ..head.clone()
        };
        let queues = self.queues.iter().map(move |queue| Part::Queue(bare(&queue.head)));
        [Part::Head(Anchor::default(), counters)].into_iter().chain(queues).chain(self.routing())
    }

    fn routing(&self) -> impl Iterator<Item = Part> {
        self.exchanges
            .iter()
            .flat_map(|(name, exchange)| {
                let (kind, metadata) = (exchange.kind, exchange.metadata.clone());
                let bindings = exchange.bindings.iter().cloned().map(|(key, queue)| Record::Bind {
                    exchange: name.clone(),
                    queue,
                    key,
                    bound: true,
                });
                [Record::Exchange { name: name.clone(), kind, metadata }]
                    .into_iter()
                    .chain(bindings)
            })
            .map(Part::Record)
    }
}

/// Builds a state from the parts of a checkpoint, and trusts none of them.
#[derive(Default)]
pub(crate) struct Loader {
    anchor: Option<Anchor>,
    state: State,
    queue: Option<(QueueId, Queue)>,
}

const MALFORMED: Fault = "a part of the checkpoint is malformed";

impl Loader {
    pub fn read(&mut self, mut bytes: &[u8]) -> Result<(), Fault> {
        while !bytes.is_empty() {
            crate::codec::decode(&mut bytes).and_then(|part| self.add(part)).ok_or(MALFORMED)?;
        }
        Ok(())
    }

    fn add(&mut self, part: Part) -> Option<()> {
        let next_id = MessageId(self.state.next_id);
        match (part, &mut self.queue) {
            (Part::Head(anchor, Counters { now, next_id, id_limit, next_queue }), None) => {
                (self.anchor.is_none() && next_id.max(id_limit) <= MessageId::LIMIT)
                    .then_some(())?;
                self.state = State { now, next_id, id_limit, next_queue, ..State::default() };
                self.anchor = Some(anchor);
            }
            (Part::Queue(QueueHead { id, name, config, paused, last_death, totals }), _) => {
                self.end_queue()?;
                config.check().ok()?;
                self.queue =
                    Some((id, Queue { paused, last_death, totals, ..Queue::new(name, config) }));
            }
            (Part::Backlog(bytes), Some((_, queue))) => {
                queue.backlog.load(bytes).filter(|()| queue.backlog.back.id < next_id)?;
            }
            (Part::Entries(bytes), Some((_, queue))) => {
                let (mut bytes, mut rows) = (bytes.as_slice(), EntryRows::default());
                while !bytes.is_empty() {
                    queue
                        .entries
                        .insert(rows.unpack(&mut bytes).filter(|entry| entry.id < next_id)?);
                }
            }
            (Part::Key(key), Some((_, queue))) => queue.keys.insert(key),
            (Part::Record(record @ (Record::Exchange { .. } | Record::Bind { .. })), _) => {
                self.end_queue()?;
                self.state.apply(&record, Position(0), Position(0)).ok()?;
            }
            _ => return None,
        }
        Some(())
    }

    fn end_queue(&mut self) -> Option<()> {
        self.anchor.as_ref()?;
        let Some((id, mut queue)) = self.queue.take() else { return Some(()) };
        let known =
            self.state.queues.contains_key(&id) || self.state.names.contains_key(&queue.name);
        (!known && id.0 < self.state.next_queue && !overlap(&queue)).then_some(())?;
        queue.reindex();
        self.state.insert(id, queue);
        Some(())
    }

    pub fn finish(mut self) -> Result<(Anchor, State), Fault> {
        self.end_queue().ok_or(MALFORMED)?;
        Ok((self.anchor.ok_or(MALFORMED)?, self.state))
    }
}

/// Whether a message is both plain and tracked.
fn overlap(queue: &Queue) -> bool {
    let Some(front) = queue.backlog.front() else { return false };
    let mut plain = queue.backlog.iter_from(front.id).peekable();
    queue.entries.iter_from(front.id).any(|entry| {
        while plain.next_if(|slot| slot.id < entry.id).is_some() {}
        plain.peek().is_some_and(|slot| slot.id == entry.id)
    })
}

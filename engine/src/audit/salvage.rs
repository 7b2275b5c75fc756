//! Building a state from whatever a damaged store still holds.
//!
//! Frames are found again behind damage, and a record whose message is unknown is skipped. A lost
//! ack thus brings a message back; only a lost enqueue loses one.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::{Closed, Findings};
use crate::ids::QueueId;
use crate::log::folder::{FIRST_ARCHIVE, Folder, Listing, Name};
use crate::log::frame::FILE_HEADER;
use crate::log::reader::{Frame, Reader};
use crate::runtime::recover::load;
use crate::state::State;
use crate::state::image::Anchor;
use crate::state::queue::Moment;
use crate::state::record::{Event, Logged, Record, Records};
use crate::{Error, MessageId, Position, Result};

/// The state to start from, and the position of the log from which it lacks records: the
/// checkpoint, or failing that the catalog, or nothing.
pub(super) fn base(
    folder: &Folder,
    listing: &Listing,
    findings: &mut Findings,
) -> Result<(Anchor, State)> {
    for name in
        [Name::Checkpoint, Name::Catalog].into_iter().filter(|name| listing.contains_key(name))
    {
        if let Some(loaded) = findings.note(load(folder, name))? {
            return Ok(loaded);
        }
    }
    Ok(Default::default())
}

/// No more lost messages than this are named.
const MOST_UNKNOWN: usize = 1 << 22;
/// Nor more missing segments in a row: a stray file can have any number.
const MOST_MISSING: usize = 1 << 10;

pub(super) struct Salvage {
    pub state: State,
    /// Messages that records speak of, and whose enqueue is gone.
    pub unknown: BTreeSet<(QueueId, MessageId)>,
    /// Nothing has been reclaimed that the base does not cover, so an unknown message is a loss.
    complete: bool,
    /// The base knows all queues below this, so one that it lacks was deleted.
    next_queue: u64,
    /// The base has newer settings than the records before this.
    settings_from: Position,
    /// The newest of an intact frame. With a guessed salt, any bytes pass for a frame's header.
    epoch: u32,
    /// The messages from damaged frames, whose ids may be wrong.
    doubtful: BTreeMap<MessageId, Arrival>,
    /// Those of them whose id is another's. They get new ones.
    strays: Vec<Arrival>,
    /// Where the frames stopped. Unless another follows, that is just the end.
    gap: Option<Error>,
}

struct Arrival {
    queue: QueueId,
    event: Event,
    blob_at: Position,
    moment: Moment,
}

pub(super) fn salvage(closed: &Closed, findings: &mut Findings) -> Result<Salvage> {
    let (Anchor { position: from, epoch, .. }, state) =
        base(&closed.folder, &closed.listing, findings)?;
    let checkpointed = from != Position::default();
    let complete = checkpointed || !closed.listing.contains_key(&Name::Catalog);
    let from_catalog = !checkpointed && state.next_queue > 1;
    let mut salvage = Salvage {
        next_queue: state.next_queue,
        // The catalog is as new as the last checkpoint, and no segment is gone since that one's.
        settings_from: if from_catalog { closed.files.first_position() } else { from },
        state,
        complete,
        epoch,
        unknown: BTreeSet::new(),
        doubtful: BTreeMap::new(),
        strays: Vec::new(),
        gap: None,
    };
    let mut readers = Vec::new();
    for file in closed.files.all() {
        let number = file.header.number;
        findings.note(Reader::open(&closed.folder, number, None))?;
        let mut reader = closed.files.reader(&file)?;
        reader.offset = if number == from.file() { from.offset() } else { reader.offset };
        // An archive shows the state at the position in its frames, so it goes before that segment.
        let order = match number {
            FIRST_ARCHIVE.. if checkpointed => continue,
            FIRST_ARCHIVE.. => {
                (reader.seek_header(0)?.map_or(0, |h| h.stamp.durable.file()), false)
            }
            _ if number < from.file() => continue,
            _ => (number, true),
        };
        readers.push((order, file, if order.1 { reader.offset } else { FILE_HEADER as u32 }));
    }
    readers.sort_by_key(|(order, file, _)| (*order, file.header.number));
    let mut next_segment = from.file().max(1);
    for ((_, in_log), file, offset) in readers {
        let mut reader = closed.files.reader(&file)?;
        (reader.offset, reader.epoch) = (offset, if in_log { salvage.epoch } else { 0 });
        if in_log {
            if complete {
                for missing in (next_segment..file.header.number).take(MOST_MISSING) {
                    findings.note(Reader::open(&closed.folder, missing, None))?;
                }
            }
            next_segment = file.header.number + 1;
        }
        salvage.read(&mut reader, findings)?;
    }
    // Ids may have been given out in what is lost.
    let Salvage { state, strays, .. } = &mut salvage;
    state.next_id = (state.next_id.max(state.id_limit) + (1 << 32)).min(MessageId::LIMIT / 2);
    for Arrival { queue, mut event, blob_at, moment } in strays.drain(..) {
        event.renumber(MessageId(state.next_id));
        state.next_id += 1;
        state.edit(queue, |queue| queue.apply(&event, blob_at, moment));
    }
    Ok(salvage)
}

impl Salvage {
    fn read(&mut self, reader: &mut Reader, findings: &mut Findings) -> Result<()> {
        loop {
            let damage = reader.damage();
            let Some(frame) = reader.next_unchecked()? else {
                self.gap.get_or_insert(damage);
                match reader.seek_header(reader.offset.saturating_add(1))? {
                    Some(_) => continue,
                    None => return Ok(()),
                }
            };
            let intact = frame.is_intact();
            if intact {
                self.epoch = self.epoch.max(frame.stamp.epoch);
            }
            self.gap
                .take()
                .into_iter()
                .chain((!intact).then_some(damage))
                .for_each(|damage| findings.add(damage));
            if frame.stamp.seal {
                return Ok(());
            }
            self.apply_frame(&frame, intact);
        }
    }

    /// Of a damaged frame, only what brings a message is used: a blob has a checksum of its own,
    /// but a wrong ack would lose one.
    fn apply_frame(&mut self, frame: &Frame, intact: bool) {
        for logged in Records::of(frame).map_while(Result::ok) {
            let brings = match &logged.record {
                Record::Queue(_, event) => event.new_id().is_some(),
                record => matches!(record, Record::Time(_) | Record::Declare { .. }),
            };
            if intact || brings {
                self.apply(logged, intact);
            }
        }
    }

    fn apply(&mut self, Logged { record, blob_at, end, .. }: Logged, intact: bool) {
        let outdated = end < self.settings_from;
        let (queue, mut event) = match record {
            Record::Queue(_, Event::Pause(_)) if outdated => return,
            Record::Queue(queue, event) => (queue, event),
            Record::Declare { queue, .. } if !intact && self.state.queue(queue).is_some() => return,
            Record::Time(_) | Record::IdLimit(_) | Record::ClockStep(_) => {
                return self.state.apply(&record, blob_at, end).unwrap_or(());
            }
            _ if outdated => return,
            _ => return self.state.apply(&record, blob_at, end).unwrap_or(()),
        };
        let moment = Moment { now: self.state.now, end };
        if let Some(id) = event.new_id() {
            if !self.has_queue(queue, blob_at) {
                return;
            }
            let usable = id.0 < MessageId::LIMIT / 2;
            let taken = !intact && self.state.queues.values().any(|queue| queue.get(id).is_some());
            // No doubtful message keeps an id that two claim, as the other's ack would remove it.
            if let Some(doubted) = self.doubtful.remove(&id)
                && self.remove(doubted.queue, id, moment)
            {
                self.strays.push(doubted);
            }
            if !intact || !usable {
                let arrival = Arrival { queue, event: event.clone(), blob_at, moment };
                if taken || !usable {
                    return self.strays.push(arrival);
                }
                self.doubtful.insert(id, arrival);
            }
            // An archive repeats a message of an older file, and knows more about it.
            self.remove(queue, id, moment);
            self.unknown.remove(&(queue, id));
            self.state.next_id = self.state.next_id.max(id.0 + 1);
        }
        let Some(found) = self.state.queue(queue) else { return };
        let removes = matches!(event, Event::Remove { .. });
        event.retain_ids(|id| {
            let known = found.get(id).is_some();
            match (known, removes) {
                (false, false) if self.complete && self.unknown.len() < MOST_UNKNOWN => {
                    self.unknown.insert((queue, id));
                }
                (false, true) => drop(self.unknown.remove(&(queue, id))),
                _ => {}
            }
            known
        });
        self.state.edit(queue, |queue| queue.apply(&event, blob_at, moment));
    }

    /// Says whether the queue held the message.
    fn remove(&mut self, queue: QueueId, id: MessageId, moment: Moment) -> bool {
        self.state.edit(queue, |queue| queue.remove(id, moment)).flatten().is_some()
    }

    /// Makes up a queue whose declaration is lost, unless it is known to have been deleted.
    fn has_queue(&mut self, queue: QueueId, at: Position) -> bool {
        if self.state.queue(queue).is_none() && (self.complete || queue.0 >= self.next_queue) {
            let name = format!("lost+found-{}", queue.0).into();
            let _ =
                self.state.apply(&Record::Declare { queue, name, config: Arc::default() }, at, at);
        }
        self.state.queue(queue).is_some()
    }
}

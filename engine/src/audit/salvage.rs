//! Building a state from whatever a damaged store still holds.
//!
//! Frames are found again behind damage, and a record whose message is unknown is skipped. A lost
//! ack thus brings a message back; only a lost enqueue loses one.

use std::sync::Arc;

use super::{Closed, Findings};
use crate::disk::Access;
use crate::ids::QueueId;
use crate::log::files::FileInfo;
use crate::log::folder::{FIRST_ARCHIVE, Folder, Listing, Name};
use crate::log::frame::{FILE_HEADER, FRAME_HEADER, FileHeader};
use crate::log::reader::{Frame, Reader};
use crate::runtime::recover::load;
use crate::state::State;
use crate::state::queue::Moment;
use crate::state::record::{Event, Logged, Record, Records};
use crate::{Error, MessageId, Position, Result};

/// The segments and archives in which anything can be found, each with the size that it has now.
pub(super) fn readable_files(folder: &Folder, listing: &Listing) -> Result<Vec<FileInfo>> {
    let mut files = Vec::new();
    for (&name, &size) in listing {
        let Name::Data(number) = name else { continue };
        let (file, size) =
            (Arc::new(folder.file(name, Access::Read)?), size.min(u32::MAX.into()) as u32);
        let salt = match FileHeader::read(&file, number) {
            Ok((header, _)) => Some(header.salt),
            Err(Error::Corrupt { .. }) if size as usize >= FILE_HEADER + FRAME_HEADER => {
                let mut start = [0; FILE_HEADER + FRAME_HEADER];
                file.read_at(&mut start, 0)?;
                Some(FileHeader::salt_despite_damage(&start, number))
            }
            Err(Error::Corrupt { .. }) => None,
            Err(error) => return Err(error),
        };
        files.extend(
            salt.map(|salt| FileInfo { header: FileHeader { number, size, salt }, seal: 0 }),
        );
    }
    Ok(files)
}

/// The state to start from, and the position of the log from which it lacks records: the
/// checkpoint, or failing that the catalog, or nothing.
pub(super) fn base(
    folder: &Folder,
    listing: &Listing,
    findings: &mut Findings,
) -> Result<(Position, State)> {
    for name in
        [Name::Checkpoint, Name::Catalog].into_iter().filter(|name| listing.contains_key(name))
    {
        if let Some((anchor, state)) = findings.note(load(folder, name))? {
            return Ok((anchor.position, state));
        }
    }
    Ok((Position::default(), State::default()))
}

/// No more lost messages than this are named.
const MOST_UNKNOWN: usize = 1 << 22;

pub(super) struct Salvage {
    pub state: State,
    /// Messages that records speak of, and whose enqueue is gone.
    pub unknown: std::collections::BTreeSet<(QueueId, MessageId)>,
    /// Nothing has been reclaimed that the base does not cover, so an unknown message is a loss.
    complete: bool,
}

pub(super) fn salvage(closed: &Closed, findings: &mut Findings) -> Result<Salvage> {
    let (from, state) = base(&closed.folder, &closed.listing, findings)?;
    let checkpointed = from != Position::default();
    let complete = checkpointed || !closed.listing.contains_key(&Name::Catalog);
    let mut salvage = Salvage { state, unknown: Default::default(), complete };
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
    let mut epoch = 0;
    for ((_, in_log), file, offset) in readers {
        let mut reader = closed.files.reader(&file)?;
        (reader.offset, reader.epoch) = (offset, if in_log { epoch } else { 0 });
        salvage.read(&mut reader, findings)?;
        epoch = epoch.max(reader.epoch);
    }
    // Ids may have been given out in what is lost.
    let state = &mut salvage.state;
    state.next_id = (state.next_id.max(state.id_limit) + (1 << 32)).min(MessageId::LIMIT / 2);
    Ok(salvage)
}

impl Salvage {
    fn read(&mut self, reader: &mut Reader, findings: &mut Findings) -> Result<()> {
        let mut gap = None;
        loop {
            let damage = reader.damage();
            let Some(frame) = reader.next_unchecked()? else {
                // Unless a frame follows, this is just where the log ends.
                gap.get_or_insert(damage);
                match reader.seek_header(reader.offset.saturating_add(1))? {
                    Some(_) => continue,
                    None => return Ok(()),
                }
            };
            let intact = frame.is_intact();
            gap.take()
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
        let (queue, mut event) = match record {
            Record::Queue(queue, event) => (queue, event),
            Record::Declare { queue, .. } if !intact && self.state.queue(queue).is_some() => return,
            other => return self.state.apply(&other, blob_at, end).unwrap_or(()),
        };
        let moment = Moment { now: self.state.now, end };
        if let Some(id) = event.new_id() {
            if id.0 >= MessageId::LIMIT / 2 || !self.make_way(queue, id, blob_at, moment) {
                return;
            }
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

    /// Gets a queue ready for a message, and says whether the message belongs in it.
    fn make_way(
        &mut self,
        queue: QueueId,
        id: MessageId,
        blob_at: Position,
        moment: Moment,
    ) -> bool {
        if self.state.queue(queue).is_none() {
            // The catalog knows of that queue's deletion.
            if queue.0 < self.state.next_queue && !self.complete {
                return false;
            }
            let name = format!("lost+found-{}", queue.0).into();
            let _ = self.state.apply(
                &Record::Declare { queue, name, config: Arc::default() },
                blob_at,
                blob_at,
            );
        }
        self.unknown.remove(&(queue, id));
        // An archive repeats a message of an older file, and knows more about it.
        self.state.edit(queue, |queue| queue.remove(id, moment)).is_some()
    }
}

//! Compaction: copying the survivors of mostly dead files into archives.
//!
//! Archives are apart from the log. So the copies need no record and cannot race with an ack, and
//! a backlog that has stalled is never mixed with short-lived messages again.

use std::collections::{BTreeMap, BTreeSet};

use super::Snapshot;
use crate::bell::give_way;
use crate::ids::QueueId;
use crate::log::Log;
use crate::log::blob::{Blob, Loaded};
use crate::log::files::FileInfo;
use crate::log::folder::{FIRST_ARCHIVE, Name};
use crate::log::sealed::SealedWriter;
use crate::log::space::Claim;
use crate::state::entry::{Entry, Note};
use crate::state::image::Image;
use crate::state::queue::Move;
use crate::state::record::{Event, Record, Standing};
use crate::time::Time;
use crate::{Error, Position, Result};

/// For each file with live blobs, about what they would take in an archive.
pub(super) type Usage = BTreeMap<u32, u64>;
pub(super) type Moves = Vec<(QueueId, Vec<Move>)>;

const PLAIN_RECORD: u64 = 24;
const TRACKED_RECORD: u64 = 64;
/// A file's header, one frame's header and the seal, with some to spare.
const FILE_OVERHEAD: u64 = 128;
/// Beyond this many, small archives are merged.
const SMALL_ARCHIVES: usize = 8;

/// Walks all of a large index without keeping a core from callers.
fn politely<T>(items: impl Iterator<Item = T>) -> impl Iterator<Item = T> {
    items.enumerate().map(|(index, item)| {
        if index % 1024 == 1023 {
            give_way();
        }
        item
    })
}

pub(super) fn usage(image: &Image) -> Usage {
    let mut usage = Usage::new();
    // Neighbours mostly share their file, so they are summed before the map is touched.
    let mut run = (0, 0);
    let mut count = |blob: Blob, record: u64| {
        if blob.at.file() != run.0 {
            *usage.entry(run.0).or_default() += run.1;
            run = (blob.at.file(), 0);
        }
        run.1 += blob.shape.len() as u64 + record;
    };
    for queue in &image.queues {
        politely(queue.plain()).for_each(|slot| count(slot.blob, PLAIN_RECORD));
        politely(queue.tracked()).for_each(|entry| count(entry.blob, TRACKED_RECORD));
        politely(queue.tracked())
            .filter_map(Entry::note_blob)
            .for_each(|note| count(note, PLAIN_RECORD));
    }
    *usage.entry(run.0).or_default() += run.1;
    usage
}

/// Chooses the files to compact, emptiest first, until their survivors come to `effort`. Also says
/// whether there are more.
///
/// Garbage is left alone while it is below half the live bytes plus `allowance`, as consumers may
/// be about to empty those files anyway. With no allowance, room has run out.
pub(super) fn choose(
    snapshot: &Snapshot,
    usage: &Usage,
    last_checkpoint: u32,
    allowance: Option<u64>,
    effort: u64,
) -> (BTreeSet<u32>, bool) {
    let weigh = |file: &FileInfo| {
        let size = u64::from(file.header.size).saturating_sub(FILE_OVERHEAD).max(1);
        Some((
            file.header.number,
            *usage.get(&file.header.number).filter(|_| file.seal != 0)?,
            size,
        ))
    };
    let mut files: Vec<_> = snapshot.anchor.files.iter().filter_map(weigh).collect();
    let is_small = |number: u32, size: u64| number >= FIRST_ARCHIVE && size < effort / 64;
    let merge =
        files.iter().filter(|(number, _, size)| is_small(*number, *size)).count() > SMALL_ARCHIVES;
    let mut garbage: u64 = files.iter().map(|(_, live, size)| size.saturating_sub(*live)).sum();
    let live_total: u64 = files.iter().map(|(_, live, size)| live.min(size)).sum();
    let (tolerated, fullest) = allowance.map_or((0, 85), |bytes| (live_total / 2 + bytes, 60));
    files.sort_by_key(|(_, live, size)| live.saturating_mul(1024) / size);
    let (mut victims, mut spent) = (BTreeSet::new(), 0);
    for (number, live, size) in files {
        // A few survivors that have outlived a whole round keep a segment from being recycled.
        let lingers = live < size / 16 && !(last_checkpoint..FIRST_ARCHIVE).contains(&number);
        let wasteful = garbage > tolerated && live < size * fullest / 100;
        if lingers || wasteful || (merge && is_small(number, size)) {
            if spent > 0 && spent + live > effort {
                return (victims, true);
            }
            victims.insert(number);
            (spent, garbage) = (spent + live, garbage - size.saturating_sub(live));
        }
    }
    (victims, false)
}

/// Copies what is live in `victims` to new archives, which are durable when this returns. Gives
/// the moves, and the bytes written. `next` gives the number and salt of an archive.
pub(super) fn copy(
    log: &Log,
    snapshot: &Snapshot,
    victims: &BTreeSet<u32>,
    claim: Claim,
    next: &mut dyn FnMut() -> Option<(u32, u64)>,
) -> Result<(Moves, u64)> {
    let mut archiver = Archiver {
        log,
        claim,
        position: snapshot.anchor.position,
        next,
        open: None,
        written: Vec::new(),
        time: None,
    };
    let doomed = |blob: &Blob| victims.contains(&blob.at.file());
    let mut moves = Moves::new();
    for queue in &snapshot.image.queues {
        let survivors =
            politely(queue.messages()).flat_map(Entry::blobs).filter(|(_, blob)| doomed(blob));
        let mut moved = Vec::new();
        log.files.read_each(survivors, &snapshot.files, |entry, stored| {
            let blob = stored.blob;
            let to = archiver.add(queue.head.id, &entry, blob, &stored)?;
            moved.push(Move { id: entry.id, from: blob.at, to });
            Ok(())
        })?;
        moves.push((queue.head.id, moved));
    }
    archiver.finish()?;
    // A checkpoint must never be durable before the names of the archives that it lists.
    log.space.folder.sync()?;
    let written = archiver.written.drain(..).map(|info| u64::from(log.files.add(info).header.size));
    Ok((moves, written.sum()))
}

struct Archiver<'a> {
    log: &'a Log,
    claim: Claim,
    position: Position,
    next: &'a mut dyn FnMut() -> Option<(u32, u64)>,
    open: Option<(Name, SealedWriter<'a>)>,
    /// Unless the whole copy succeeds, these are removed again.
    written: Vec<FileInfo>,
    /// The time that the current frame last gave.
    time: Option<Time>,
}

impl Archiver<'_> {
    /// The records are there for repair, which may have no checkpoint to say what the blobs are.
    fn add(
        &mut self,
        queue: QueueId,
        entry: &Entry,
        blob: Blob,
        stored: &Loaded,
    ) -> Result<Position> {
        let (id, shape, parts) = (entry.id, blob.shape, stored.parts());
        if !stored.is_intact() {
            // The copy keeps the checksum that it fails, so it dies as corrupt when it is leased.
            tracing::error!(%id, "a stored message fails its checksum");
        }
        if parts.shape() != shape {
            let name = Name::Data(blob.at.file());
            return Err(self.log.space.folder.corrupt(
                name,
                blob.at.offset(),
                "a message lies outside the file",
            ));
        }
        let (_, writer) = match &mut self.open {
            Some(open) => open,
            none => {
                let (number, salt) = (self.next)().ok_or(Error::Full)?;
                let name = Name::Data(number);
                none.insert((
                    name,
                    SealedWriter::create(&self.log.space, self.claim, name, salt, self.position)?,
                ))
            }
        };
        if (entry.is_plain() || self.time.is_none())
            && self.time.replace(entry.enqueued) != Some(entry.enqueued)
        {
            writer.append(&Record::Time(entry.enqueued));
        }
        let event = match entry.note {
            Note::Text(len) if blob != entry.blob => Event::Annotate { id, len },
            _ if entry.is_plain() => Event::Enqueue { id, shape, terms: None },
            _ => Event::Restore { id, shape, standing: Standing::of(entry).into(), key: None },
        };
        writer.append(&Record::Queue(queue, event));
        let copy = writer.append_blob(parts);
        if writer.size() >= self.log.space.segment_bytes() {
            self.finish()?;
        } else if writer.end_full_frame()? {
            self.time = None;
        }
        Ok(copy.at)
    }

    fn finish(&mut self) -> Result<()> {
        self.time = None;
        if let Some((name, writer)) = self.open.take() {
            self.written.push(writer.finish(name, 0)?);
        }
        Ok(())
    }
}

impl Drop for Archiver<'_> {
    fn drop(&mut self) {
        for FileInfo { header, .. } in &self.written {
            // If this fails, the next open removes the file.
            let _ = self.log.space.remove(Name::Data(header.number), header.size.into());
        }
    }
}

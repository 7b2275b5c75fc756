//! Checking every checksum, and that every message is where the index says.

use std::io::ErrorKind;
use std::path::Path;

use super::{Closed, Damage, Findings, salvage};
use crate::log::files::{FileInfo, Files, Pins};
use crate::log::folder::Name;
use crate::log::frame::FRAME_HEADER;
use crate::log::reader::Reader;
use crate::runtime::recover::load;
use crate::state::entry::Entry;
use crate::state::image::Image;
use crate::{Options, Position, Result, Store, TornTail};

/// What verifying a store found.
///
/// ```
/// # let dir = tempfile::tempdir().unwrap();
/// # let store = walq::Store::open(dir.path())?;
/// # let jobs = store.queue("jobs")?;
/// jobs.enqueue("job")?;
/// let verified = store.verify()?;
/// assert_eq!((verified.messages, verified.damage.len()), (1, 0));
/// # Ok::<(), walq::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Verified {
    /// The segments and archives that were read.
    pub files: u64,
    /// The bytes of their frames.
    pub bytes: u64,
    /// The messages that were checked, dead letters included.
    pub messages: u64,
    /// All that is wrong. The store is sound if this is empty.
    pub damage: Vec<Damage>,
    /// An unfinished commit that opening will cut. It is no damage.
    pub torn_tail: Option<TornTail>,
}

impl Options {
    /// Checks a store that is not open. It takes the store's lock and never writes.
    ///
    /// # Errors
    ///
    /// Only if the store cannot be read at all; damage is in the result.
    pub fn verify(&self, path: impl AsRef<Path>) -> Result<Verified> {
        let mut closed = Closed::read(self, path.as_ref())?;
        let mut findings = Findings::default();
        let recovered = match &mut closed.recovered {
            Ok(recovered) => recovered,
            Err(damage) => {
                findings.add(damage.clone());
                let image = salvage::salvage(&closed, &mut findings)?.state.image();
                return check(
                    &closed.files,
                    &closed.files.all(),
                    &[],
                    &image,
                    Position(0),
                    findings,
                );
            }
        };
        findings.note(recovered.checkpoint_damage.clone().map_or(Ok(()), Err))?;
        if closed.listing.contains_key(&Name::Catalog) {
            findings.note(load(&closed.folder, Name::Catalog))?;
        }
        let (files, image) = (&closed.files, recovered.state.image());
        let verified =
            check(files, &files.all(), &recovered.files, &image, recovered.scan.end, findings)?;
        Ok(Verified { torn_tail: recovered.torn_tail(&closed.folder), ..verified })
    }
}

impl Store {
    /// Checks the store as it is now on disk, while work goes on.
    pub fn verify(&self) -> Result<Verified> {
        let core = self.core();
        core.check()?;
        let (snapshot, files) = (core.snapshot(false)?, &core.log.files);
        let mut findings = Findings::default();
        let needs_checkpoint = files.first_position().file() > 1;
        for name in [Name::Checkpoint, Name::Catalog] {
            match load(&files.folder, name) {
                Err(error) if error.is_io(ErrorKind::NotFound) => {
                    if name == Name::Checkpoint && needs_checkpoint {
                        findings.add(files.folder.corrupt(name, 0, "the file is missing"));
                    }
                }
                loaded => drop(findings.note(loaded)?),
            }
        }
        // A table of its own, so that no blob is served from memory.
        let fresh = Files::new(files.folder.clone());
        let pins = snapshot.anchor.files.iter().map(|info| fresh.add(*info)).collect();
        check(
            &fresh,
            &pins,
            &snapshot.anchor.files,
            &snapshot.image,
            snapshot.anchor.position,
            findings,
        )
    }
}

/// Checks the frames of the files in `whole`, of which the active one ends at `end`, and then the
/// blobs of all messages.
fn check(
    files: &Files,
    pins: &Pins,
    whole: &[FileInfo],
    image: &Image,
    end: Position,
    mut findings: Findings,
) -> Result<Verified> {
    let mut verified = Verified { files: pins.len() as u64, ..Verified::default() };
    let mut unreadable = Vec::new();
    for info in whole {
        let frames = check_frames(files, info, end, &mut findings);
        match findings.note(frames)? {
            Some(bytes) => verified.bytes += bytes,
            None => unreadable.push(info.header.number),
        }
    }
    for queue in &image.queues {
        let messages = queue.messages().inspect(|_| verified.messages += 1);
        let blobs = messages
            .flat_map(Entry::blobs)
            .filter(|(_, blob)| !unreadable.contains(&blob.at.file()));
        files.read_each(blobs, pins, |Entry { id, .. }, stored| {
            let blob = stored.blob;
            if !stored.is_intact() {
                let detail = format!(
                    "message {id} of queue {:?} is missing or fails its checksum",
                    queue.head.name
                );
                findings.add(files.folder.corrupt(
                    Name::Data(blob.at.file()),
                    blob.at.offset(),
                    detail,
                ));
            }
            Ok(())
        })?;
    }
    Ok(Verified { damage: findings.sorted(), ..verified })
}

fn check_frames(
    files: &Files,
    info: &FileInfo,
    end: Position,
    findings: &mut Findings,
) -> Result<u64> {
    let mut reader = Reader::open(&files.folder, info.header.number, Some(info.header.salt))?;
    let header = reader.header;
    reader.limit = info.used(end).min(header.size);
    while reader.offset < reader.limit {
        if reader.next()?.is_none() {
            findings.add(reader.damage());
            if reader.seek_header(reader.offset + FRAME_HEADER as u32)?.is_none() {
                break;
            }
        }
    }
    Ok(reader.limit.into())
}

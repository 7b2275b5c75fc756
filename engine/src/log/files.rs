//! The segments and archives that the store holds, and reading blobs from them.
//!
//! A file is recycled only when this table and every reader have let go of its `Arc`. A reader
//! pins its files while it still holds the lock under which it looked up their positions.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Weak};

use bincode::{Decode, Encode};
use parking_lot::Mutex;

use super::blob::{Blob, Loaded};
use super::folder::{FIRST_ARCHIVE, Folder, Handle, Name};
use super::frame::FileHeader;
use super::reader::Reader;
use crate::disk::Access;
use crate::{Position, Result};

const OPEN_FILES: usize = 64;
const RECENT_BYTES: usize = 8 << 20;
const RECENT_FRAMES: usize = 1024;
/// Neighbouring blobs are fetched by one read of up to this size...
const WINDOW_BYTES: u64 = 256 << 10;
/// ...if no more than this lies between them.
const GAP_BYTES: u64 = 1 << 10;

/// A file as a checkpoint lists it.
#[derive(Clone, Copy, Debug, Encode, Decode)]
pub(crate) struct FileInfo {
    pub header: FileHeader,
    /// The offset of its seal; zero while it is the active segment.
    pub seal: u32,
}

pub(crate) struct DataFile {
    pub header: FileHeader,
    pub seal: AtomicU32,
    handle: Mutex<Option<Arc<Handle>>>,
}

impl DataFile {
    pub fn info(&self) -> FileInfo {
        FileInfo { header: self.header, seal: self.seal.load(SeqCst) }
    }
}

pub(crate) type Pins = Vec<Arc<DataFile>>;

#[derive(Default)]
struct Table {
    files: BTreeMap<u32, Arc<DataFile>>,
    open: VecDeque<Weak<DataFile>>,
    /// The latest frames with bodies, so that consumers who keep up never read the disk.
    recent: VecDeque<(Position, Arc<Vec<u8>>)>,
    recent_bytes: usize,
}

pub(crate) struct Files {
    pub folder: Arc<Folder>,
    table: Mutex<Table>,
}

impl Files {
    pub fn new(folder: Arc<Folder>) -> Self {
        Self { folder, table: Mutex::default() }
    }

    pub fn add(&self, info: FileInfo) -> Arc<DataFile> {
        let (seal, handle) = (info.seal.into(), Mutex::default());
        let file = Arc::new(DataFile { header: info.header, seal, handle });
        self.table.lock().files.insert(info.header.number, file.clone());
        file
    }

    pub fn remove(&self, number: u32) {
        self.table.lock().files.remove(&number);
    }

    pub fn get(&self, number: u32) -> Option<Arc<DataFile>> {
        self.table.lock().files.get(&number).cloned()
    }

    /// Every file, by number.
    pub fn all(&self) -> Pins {
        self.table.lock().files.values().cloned().collect()
    }

    /// Where the unbroken run of segments that ends with the active one starts.
    pub fn first_position(&self) -> Position {
        let table = self.table.lock();
        let segments = table.files.range(..FIRST_ARCHIVE).rev().map(|(_, file)| file.header);
        let first = segments.reduce(|a, b| if b.number + 1 == a.number { b } else { a });
        first.map(|header| header.start()).unwrap_or_default()
    }

    pub fn handle(&self, file: &Arc<DataFile>) -> Result<Arc<Handle>> {
        if let Some(handle) = file.handle.lock().clone() {
            return Ok(handle);
        }
        let handle = Arc::new(self.folder.file(Name::Data(file.header.number), Access::Read)?);
        *file.handle.lock() = Some(handle.clone());
        let mut table = self.table.lock();
        table.open.push_back(Arc::downgrade(file));
        if table.open.len() > OPEN_FILES
            && let Some(oldest) = table.open.pop_front().and_then(|file| file.upgrade())
        {
            oldest.handle.lock().take();
        }
        Ok(handle)
    }

    pub fn reader(&self, file: &Arc<DataFile>) -> Result<Reader> {
        Ok(Reader::new(self.handle(file)?, file.header))
    }

    pub(super) fn remember(&self, at: Position, frame: Vec<u8>) {
        let mut table = self.table.lock();
        table.recent_bytes += frame.capacity();
        table.recent.push_back((at, Arc::new(frame)));
        while table.recent_bytes > RECENT_BYTES || table.recent.len() > RECENT_FRAMES {
            let Some((_, oldest)) = table.recent.pop_front() else { break };
            table.recent_bytes -= oldest.capacity();
        }
    }

    pub fn pin(&self, blobs: &[Blob]) -> Pins {
        let table = self.table.lock();
        let mut pins = Pins::new();
        for number in blobs.iter().map(|blob| blob.at.file()) {
            if let Err(place) = pins.binary_search_by_key(&number, |file| file.header.number) {
                pins.splice(place..place, table.files.get(&number).cloned());
            }
        }
        pins
    }

    /// Reads blobs that have been written, if all of them are among the recent frames.
    pub fn read_recent(&self, blobs: &[Blob]) -> Option<Vec<Loaded>> {
        let wanted = wanted_bytes(blobs);
        slice(blobs, |rest| self.recent_window(rest[0], wanted).ok_or(())).ok()
    }

    /// Reads blobs that have been written.
    pub fn read(&self, blobs: &[Blob], pins: &Pins) -> Result<Vec<Loaded>> {
        let wanted = wanted_bytes(blobs);
        slice(blobs, |rest| match self.recent_window(rest[0], wanted) {
            Some(window) => Ok(window),
            None => self.read_window(rest, pins),
        })
    }

    /// Reads any number of blobs in bounded memory, and hands each to `visit` with its tag.
    pub fn read_each<T>(
        &self,
        blobs: impl Iterator<Item = (T, Blob)>,
        pins: &Pins,
        mut visit: impl FnMut(T, Blob, Loaded) -> Result<()>,
    ) -> Result<()> {
        let mut rest = blobs.peekable();
        while rest.peek().is_some() {
            let mut bytes = 0;
            let next = || {
                rest.next_if(|_| bytes < WINDOW_BYTES)
                    .inspect(|(_, blob)| bytes += blob.shape.len() as u64 + 64)
            };
            let (tags, blobs): (Vec<_>, Vec<_>) = std::iter::from_fn(next).unzip();
            for (tag, stored) in tags.into_iter().zip(self.read(&blobs, pins)?) {
                visit(tag, stored.blob, stored)?;
            }
        }
        Ok(())
    }

    fn recent_window(&self, blob: Blob, wanted: usize) -> Option<Window> {
        let table = self.table.lock();
        let after = match table.recent.back() {
            Some((at, _)) if *at <= blob.at => table.recent.len(),
            _ => table.recent.partition_point(|(at, _)| *at <= blob.at),
        };
        let window = table.recent.get(after.checked_sub(1)?)?.clone();
        drop(table);
        let range = range_in(&window, blob)?;
        // A small lease that is held for long must not keep a large frame in memory.
        if window.1.len() > (wanted * 8).max(4096) {
            return Some((blob.at, Arc::new(window.1[range].to_vec())));
        }
        Some(window)
    }

    fn read_window(&self, blobs: &[Blob], pins: &Pins) -> Result<Window> {
        let first = blobs[0];
        let found = pins.binary_search_by_key(&first.at.file(), |file| file.header.number);
        let file = found.ok().map(|index| &pins[index]);
        let limit = Position::new(first.at.file(), file.map_or(0, |file| file.header.size));
        let Some(file) = file.filter(|_| first.end() <= limit) else {
            return Ok((first.at, Arc::default()));
        };
        let mut end = first.end();
        for next in &blobs[1..] {
            let near = next.at >= end && next.at.0 - end.0 <= GAP_BYTES;
            if !near || next.end() > limit || next.end().0 - first.at.0 > WINDOW_BYTES {
                break;
            }
            end = next.end();
        }
        let mut buffer = vec![0; (end.0 - first.at.0) as usize];
        self.handle(file)?.read_at(&mut buffer, first.at.offset())?;
        Ok((first.at, Arc::new(buffer)))
    }
}

/// Bytes of a file, with the position of the first.
type Window = (Position, Arc<Vec<u8>>);

fn wanted_bytes(blobs: &[Blob]) -> usize {
    blobs.iter().map(|blob| blob.shape.len()).sum()
}

fn range_in((at, bytes): &Window, blob: Blob) -> Option<std::ops::Range<usize>> {
    let start = usize::try_from(blob.at.0.checked_sub(at.0)?).ok()?;
    let end = start.checked_add(blob.shape.len())?;
    (end <= bytes.len()).then_some(start..end)
}

/// Cuts each blob from a window, and calls `fetch` with the blobs that are left when the current
/// window does not hold the next.
fn slice<E>(
    blobs: &[Blob],
    mut fetch: impl FnMut(&[Blob]) -> Result<Window, E>,
) -> Result<Vec<Loaded>, E> {
    let mut loaded = Vec::with_capacity(blobs.len());
    while loaded.len() < blobs.len() {
        let rest = &blobs[loaded.len()..];
        let window = fetch(rest)?;
        let first = range_in(&window, rest[0]).unwrap_or_default();
        let ranges =
            [first].into_iter().chain(rest[1..].iter().map_while(|b| range_in(&window, *b)));
        let cut = |(range, &blob)| Loaded { blob, buffer: window.1.clone(), range };
        loaded.extend(ranges.zip(rest).map(cut));
    }
    Ok(loaded)
}

//! The segments and archives that the store holds.
//!
//! A file is recycled only when this table and every reader have let go of its `Arc`. A reader
//! pins its files while it still holds the lock under which it looked up their positions.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Weak};

use bincode::{Decode, Encode};
use parking_lot::Mutex;

use super::blob::Blob;
use super::cache::Cache;
use super::folder::{FIRST_ARCHIVE, Folder, Handle, Name};
use super::frame::{FileHeader, SEAL};
use super::reader::Reader;
use crate::disk::Access;
use crate::{Few, Position, Result};

const OPEN_FILES: usize = 64;

/// A file as a checkpoint lists it.
#[derive(Clone, Copy, Debug, Encode, Decode)]
pub(crate) struct FileInfo {
    pub header: FileHeader,
    /// The offset of its seal; zero while it is the active segment.
    pub seal: u32,
}

impl FileInfo {
    /// The offset at which its frames end, if those of the active segment end at `end`.
    pub fn used(&self, end: Position) -> u32 {
        if self.seal == 0 { end.offset() } else { self.seal.saturating_add(SEAL as u32) }
    }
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

pub(crate) type Pins = Few<Arc<DataFile>>;

#[derive(Default)]
struct Table {
    files: BTreeMap<u32, Arc<DataFile>>,
    open: VecDeque<Weak<DataFile>>,
}

pub(crate) struct Files {
    pub folder: Arc<Folder>,
    table: Mutex<Table>,
    pub(super) cache: Mutex<Cache>,
}

impl Files {
    pub fn new(folder: Arc<Folder>) -> Self {
        Self { folder, table: Mutex::default(), cache: Mutex::default() }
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

    /// Adds the files of `blobs` to `pins`, which stay in order of number.
    pub fn pin(&self, blobs: &[Blob], pins: &mut Pins) {
        for run in blobs.chunk_by(|a, b| a.at.file() == b.at.file()) {
            let number = run[0].at.file();
            if let Err(place) = pins.binary_search_by_key(&number, |file| file.header.number)
                && let Some(file) = self.get(number)
            {
                pins.insert(place, file);
            }
        }
    }
}

//! The store's directory: its file names, and handles whose errors say which file failed.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{fmt, io};

use crate::disk::{Access, Dir, Disk, File};
use crate::{Error, Position, Result};

/// Files with this number or a higher one are archives; those below are segments of the log.
pub(crate) const FIRST_ARCHIVE: u32 = 1 << 31;

impl Position {
    pub(crate) fn is_archived(self) -> bool {
        self.file() >= FIRST_ARCHIVE
    }
}

/// The names that a store uses. It leaves every other file in its directory alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Name {
    /// A segment or an archive.
    Data(u32),
    Spare(u32),
    Checkpoint,
    Catalog,
    /// A checkpoint or catalog that is being written.
    Draft,
    Mark,
    Reserve,
}

impl Name {
    pub fn parse(text: &str) -> Option<Self> {
        let number = text.get(..8).and_then(|hex| u32::from_str_radix(hex, 16).ok());
        let numbered = number.into_iter().flat_map(|n| [Self::Data(n), Self::Spare(n)]);
        let fixed = [Self::Checkpoint, Self::Catalog, Self::Draft, Self::Mark, Self::Reserve];
        numbered.chain(fixed).find(|name| name.to_string() == text)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Data(number @ FIRST_ARCHIVE..) => write!(f, "{number:08x}.arc"),
            Self::Data(number) => write!(f, "{number:08x}.log"),
            Self::Spare(number) => write!(f, "{number:08x}.spare"),
            Self::Checkpoint => f.write_str("checkpoint"),
            Self::Catalog => f.write_str("catalog"),
            Self::Draft => f.write_str("checkpoint.draft"),
            Self::Mark => f.write_str("mark"),
            Self::Reserve => f.write_str("reserve"),
        }
    }
}

/// The store's files with their sizes.
pub(crate) type Listing = std::collections::BTreeMap<Name, u64>;

pub(crate) struct Folder {
    dir: Box<dyn Dir>,
    pub path: PathBuf,
    bytes_written: Arc<AtomicU64>,
}

impl Folder {
    pub fn open(disk: &dyn Disk, path: &Path, create: bool) -> Result<Self> {
        match disk.open_dir(path, create) {
            Ok(dir) => Ok(Self { dir, path: path.into(), bytes_written: Arc::default() }),
            Err(error) if !create && error.kind() == io::ErrorKind::NotFound => {
                Err(Error::NoStore { path: path.into() })
            }
            Err(error) => Err(Error::io("open the directory", path, error)),
        }
    }

    pub fn path_of(&self, name: Name) -> PathBuf {
        self.path.join(name.to_string())
    }

    pub fn corrupt(&self, name: Name, offset: u32, detail: impl Into<String>) -> Error {
        Error::Corrupt { path: self.path_of(name), offset: offset.into(), detail: detail.into() }
    }

    pub fn try_lock(&self) -> Result<bool> {
        self.dir.try_lock().map_err(|error| Error::io("lock", &self.path, error))
    }

    pub fn unlock(&self) {
        self.dir.unlock();
    }

    pub fn list(&self) -> Result<Listing> {
        let files = self.dir.list().map_err(|error| Error::io("list", &self.path, error))?;
        Ok(files.into_iter().filter_map(|(name, size)| Some((Name::parse(&name)?, size))).collect())
    }

    pub fn file(&self, name: Name, access: Access) -> Result<Handle> {
        let path = self.path_of(name);
        match self.dir.open(&name.to_string(), access) {
            Ok(file) => Ok(Handle { file, path, bytes_written: self.bytes_written.clone() }),
            Err(error) => Err(Error::io("open", path, error)),
        }
    }

    pub fn rename(&self, from: Name, to: Name) -> Result<()> {
        let renamed = self.dir.rename(&from.to_string(), &to.to_string());
        renamed.map_err(|error| Error::io("rename", self.path_of(from), error))
    }

    pub fn remove(&self, name: Name) -> Result<()> {
        let removed = self.dir.remove(&name.to_string());
        removed.map_err(|error| Error::io("remove", self.path_of(name), error))
    }

    pub fn sync(&self) -> Result<()> {
        self.dir.sync().map_err(|error| Error::io("sync", &self.path, error))
    }

    pub fn bytes_written(&self) -> u64 {
        self.bytes_written.load(Relaxed)
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        self.unlock();
    }
}

pub(crate) struct Handle {
    file: Box<dyn File>,
    pub path: PathBuf,
    bytes_written: Arc<AtomicU64>,
}

impl Handle {
    fn failed(&self, action: &'static str) -> impl FnOnce(io::Error) -> Error {
        move |error| Error::io(action, &self.path, error)
    }

    pub fn corrupt(&self, offset: u32, detail: impl Into<String>) -> Error {
        Error::Corrupt { path: self.path.clone(), offset: offset.into(), detail: detail.into() }
    }

    pub fn read_at(&self, buf: &mut [u8], offset: u32) -> Result<()> {
        self.file.read_at(buf, offset.into()).map_err(self.failed("read"))
    }

    pub fn write_at(&self, buf: &[u8], offset: u32) -> Result<()> {
        self.bytes_written.fetch_add(buf.len() as u64, Relaxed);
        self.file.write_at(buf, offset.into()).map_err(self.failed("write"))
    }

    pub fn write_back(&self, bytes: std::ops::Range<u32>) {
        self.file.write_back(bytes.start.into()..bytes.end.into());
    }

    pub fn size(&self) -> Result<u64> {
        self.file.size().map_err(self.failed("measure"))
    }

    pub fn resize(&self, size: u64) -> Result<()> {
        self.file.resize(size).map_err(self.failed("resize"))
    }

    pub fn sync(&self) -> Result<()> {
        self.file.sync().map_err(self.failed("sync"))
    }
}

//! The boundary between a store and its storage.
//!
//! A store is one flat directory, and all that it does to it goes through these traits. Nothing
//! is durable until it is synced: bytes and lengths by [`File::sync`], names by [`Dir::sync`].

mod os;

use std::{fmt::Debug, io, ops::Range, path::Path};

pub use os::OsDisk;

/// A place where stores live.
pub trait Disk: Debug + Send + Sync + 'static {
    /// Opens a directory. With `create`, a missing one is made, with its parents, and made durable.
    fn open_dir(&self, path: &Path, create: bool) -> io::Result<Box<dyn Dir>>;

    /// A random number, which seeds the salts, tokens and jitter of one open store.
    fn entropy(&self) -> u64;
}

/// What a file is opened for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Reading a file that exists.
    Read,
    /// Reading and writing a file that exists.
    Write,
    /// As `Write`, but a missing file is created. One that exists keeps its content.
    Create,
}

/// An open directory.
pub trait Dir: Send + Sync {
    /// Takes the directory's exclusive lock if it is free. The death of the process frees it.
    fn try_lock(&self) -> io::Result<bool>;

    /// Frees the lock, if this handle holds it.
    fn unlock(&self);

    /// The name and length of each regular file.
    fn list(&self) -> io::Result<Vec<(String, u64)>>;

    /// Opens a file. The handle stays valid when the file is renamed or removed.
    fn open(&self, name: &str, access: Access) -> io::Result<Box<dyn File>>;

    /// Renames a file, replacing `to`. A power cut leaves the old name or the new one.
    fn rename(&self, from: &str, to: &str) -> io::Result<()>;

    /// Removes a file.
    fn remove(&self, name: &str) -> io::Result<()>;

    /// Makes every create, rename and remove so far durable.
    fn sync(&self) -> io::Result<()>;
}

/// An open file.
pub trait File: Send + Sync {
    /// Fills `buf`, or fails with [`io::ErrorKind::UnexpectedEof`] if the file is too short.
    fn read_at(&self, buf: &mut [u8], offset: u64) -> io::Result<()>;

    /// Writes all of `buf`, growing the file if needed. A failure may leave a part written.
    fn write_at(&self, buf: &[u8], offset: u64) -> io::Result<()>;

    /// A hint that a sync will follow, so these bytes may start for the device now. It promises
    /// nothing, and that sync reports any error.
    fn write_back(&self, _bytes: Range<u64>) {}

    /// The length in bytes.
    fn size(&self) -> io::Result<u64>;

    /// Shortens the file, or grows it with zeros for which the room is set aside, so that writing
    /// within `size` cannot run out of space. Lack of room is [`io::ErrorKind::StorageFull`] and
    /// leaves the file as it was.
    fn resize(&self, size: u64) -> io::Result<()>;

    /// Makes the bytes and the length durable. After a failure, bytes that were unsynced may stay
    /// readable although no later sync stores them, unless they are written again.
    fn sync(&self) -> io::Result<()>;
}

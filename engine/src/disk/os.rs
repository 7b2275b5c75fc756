//! The real file system.

use std::{
    fs::{self, TryLockError},
    hash::{BuildHasher, RandomState},
    io,
    os::unix::fs::{DirBuilderExt, FileExt, MetadataExt},
    path::Path,
};

use rustix::fs::{AtFlags, FallocateFlags, FileType, Mode, OFlags};
use rustix::io::Errno;

use super::{Access, Dir, Disk, File};

/// The operating system's file system, which stores use by default.
#[derive(Clone, Copy, Debug, Default)]
pub struct OsDisk;

impl Disk for OsDisk {
    fn open_dir(&self, path: &Path, create: bool) -> io::Result<Box<dyn Dir>> {
        if create {
            create_durably(&std::path::absolute(path)?)?;
        }
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        Ok(Box::new(OsDir(rustix::fs::open(path, flags, Mode::empty())?.into())))
    }

    fn entropy(&self) -> u64 {
        RandomState::new().hash_one(std::process::id())
    }
}

fn create_durably(path: &Path) -> io::Result<()> {
    let Some(parent) = path.parent() else { return Ok(()) };
    if !parent.exists() {
        create_durably(parent)?;
    }
    match fs::DirBuilder::new().mode(0o700).create(path) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
        // Whoever made an empty directory may not have synced its parent.
        Err(_) if fs::read_dir(path)?.next().is_some() => return Ok(()),
        _ => {}
    }
    match fs::File::open(parent) {
        Ok(parent) => parent.sync_all(),
        // A service may own its directory below a parent that it cannot read.
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(()),
        Err(error) => Err(error),
    }
}

/// Names are resolved against the handle, so a change of working directory is harmless.
struct OsDir(fs::File);

impl Dir for OsDir {
    fn try_lock(&self) -> io::Result<bool> {
        match self.0.try_lock() {
            Ok(()) => Ok(true),
            Err(TryLockError::WouldBlock) => Ok(false),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }

    fn unlock(&self) {
        // Closing is not enough: a child between fork and exec shares the handle and its lock.
        let _ = self.0.unlock();
    }

    fn list(&self) -> io::Result<Vec<(String, u64)>> {
        let mut files = Vec::new();
        for entry in rustix::fs::Dir::read_from(&self.0)? {
            let entry = entry?;
            let Ok(name) = entry.file_name().to_str() else { continue };
            match rustix::fs::statat(&self.0, name, AtFlags::SYMLINK_NOFOLLOW) {
                Ok(stat) if FileType::from_raw_mode(stat.st_mode).is_file() => {
                    files.push((name.to_owned(), stat.st_size.unsigned_abs()));
                }
                Ok(_) | Err(Errno::NOENT) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(files)
    }

    fn open(&self, name: &str, access: Access) -> io::Result<Box<dyn File>> {
        let mode = match access {
            Access::Read => OFlags::RDONLY,
            Access::Write => OFlags::RDWR,
            Access::Create => OFlags::RDWR | OFlags::CREATE,
        };
        // Neither a link nor a pipe under one of the store's names may lead elsewhere or block.
        let flags = mode | OFlags::CLOEXEC | OFlags::NOFOLLOW | OFlags::NONBLOCK;
        let file: fs::File =
            rustix::fs::openat(&self.0, name, flags, Mode::RUSR | Mode::WUSR)?.into();
        if access == Access::Create && rustix::process::geteuid().is_root() {
            // What root adds to a store must stay usable by the store's owner.
            let (dir, own) = (self.0.metadata()?, file.metadata()?);
            if own.uid() != dir.uid() && own.nlink() == 1 {
                std::os::unix::fs::fchown(&file, Some(dir.uid()), Some(dir.gid()))?;
            }
        }
        Ok(Box::new(OsFile(file)))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        Ok(rustix::fs::renameat(&self.0, from, &self.0, to)?)
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        Ok(rustix::fs::unlinkat(&self.0, name, AtFlags::empty())?)
    }

    fn sync(&self) -> io::Result<()> {
        self.0.sync_all()
    }
}

struct OsFile(fs::File);

impl File for OsFile {
    fn read_at(&self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        self.0.read_exact_at(buf, offset)
    }

    fn write_at(&self, buf: &[u8], offset: u64) -> io::Result<()> {
        // The bare call is a tenth faster than the C library's, and nearly always does it all.
        match rustix::io::retry_on_intr(|| rustix::io::pwrite(&self.0, buf, offset))? {
            count if count == buf.len() => Ok(()),
            count => self.0.write_all_at(&buf[count..], offset + count as u64),
        }
    }

    /// Linux answers this advice by starting to write the dirty pages. It also drops those that are
    /// clean by then, which few are, and which costs at most a later read. `sync_file_range` would
    /// drop none, but has no safe wrapper.
    #[cfg(target_os = "linux")]
    fn write_back(&self, bytes: std::ops::Range<u64>) {
        if let len @ Some(_) = bytes.end.saturating_sub(bytes.start).try_into().ok() {
            let _ = rustix::fs::fadvise(&self.0, bytes.start, len, rustix::fs::Advice::DontNeed);
        }
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.0.metadata()?.len())
    }

    fn resize(&self, size: u64) -> io::Result<()> {
        let before = self.size()?;
        if size <= before {
            return self.0.set_len(size);
        }
        let grow =
            || rustix::fs::fallocate(&self.0, FallocateFlags::empty(), before, size - before);
        match rustix::io::retry_on_intr(grow) {
            Ok(()) => Ok(()),
            // Such a file system cannot set room aside; the docs say what that costs.
            Err(Errno::OPNOTSUPP) => self.0.set_len(size),
            Err(error) => {
                // ext4 keeps what it allocated before it ran out.
                self.0.set_len(before)?;
                Err(if error == Errno::DQUOT { Errno::NOSPC } else { error }.into())
            }
        }
    }

    fn sync(&self) -> io::Result<()> {
        self.0.sync_data()
    }
}

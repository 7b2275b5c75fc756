//! Where the benchmarks keep their stores.

use std::{fs, path::Path, process::Command};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

/// Where stores go unless a flag says otherwise. `/tmp` is too often in memory.
pub const DEFAULT_DIR: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target");

/// The `statfs` types of tmpfs and ramfs.
const IN_MEMORY: [u32; 2] = [0x0102_1994, 0x8584_58f6];

/// A new directory below `parent`, which is removed when the value is dropped.
pub fn scratch(parent: impl AsRef<Path>) -> Result<TempDir> {
    let parent = parent.as_ref();
    let name = parent.display();
    fs::create_dir_all(parent).with_context(|| format!("cannot create {name}"))?;
    ensure!(
        !IN_MEMORY.contains(&(rustix::fs::statfs(parent)?.f_type as u32)),
        "{name} is in memory, where a sync does nothing; pass --dir with a directory on a disk"
    );
    TempDir::with_prefix_in("walq-bench-", parent).with_context(|| format!("cannot use {name}"))
}

/// Waits for what earlier runs left the kernel to write, so that the next run does not pay for it.
pub fn settle(dir: &Path) -> Result<()> {
    Ok(rustix::fs::syncfs(fs::File::open(dir)?)?)
}

/// A copy of the directory `store`, made beside it and already on the disk.
pub fn copy(store: &Path) -> Result<TempDir> {
    let copy = scratch(store.parent().context("the store has no parent directory")?)?;
    let status = Command::new("cp").arg("-aT").args([store, copy.path()]).status()?;
    ensure!(status.success(), "cannot copy {}", store.display());
    settle(copy.path())?;
    Ok(copy)
}

//! The state behind a simulated disk and all its handles.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use fastrand::Rng;

use super::directory::{Directory, InodeId};
use super::fault::{Fault, Op, Plan, Strike};
use super::inode::Inode;

pub(super) type Hook = Arc<dyn Fn(Op) + Send + Sync>;

#[derive(Clone, Default)]
pub(super) struct Machine {
    pub rng: Rng,
    pub directories: BTreeMap<PathBuf, Directory>,
    inodes: BTreeMap<InodeId, Inode>,
    last_number: u64,
    /// A handle works only while this is what it was when the handle was made.
    pub crashes: u64,
    pub counts: BTreeMap<Op, u64>,
    pub plan: Plan,
    pub strikes: Vec<Strike>,
    pub capacity: Option<u64>,
    pub ignore_file_syncs: bool,
    pub ignore_dir_syncs: bool,
    pub sync_delay: Duration,
    pub syncs_held: bool,
    pub waiting_syncs: usize,
    pub hook: Option<Hook>,
}

impl Machine {
    pub fn fresh_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    pub fn directory(&mut self, path: &Path) -> io::Result<&mut Directory> {
        self.directories.get_mut(path).ok_or_else(|| io::ErrorKind::NotFound.into())
    }

    pub fn find(&mut self, path: &Path, name: &str) -> io::Result<InodeId> {
        self.directory(path)?.names.get(name).copied().ok_or_else(|| io::ErrorKind::NotFound.into())
    }

    pub fn inode(&mut self, id: InodeId) -> &mut Inode {
        self.inodes.entry(id).or_default()
    }

    pub fn list(&mut self, path: &Path) -> io::Result<Vec<(String, u64)>> {
        let names = self.directory(path)?.names.clone();
        Ok(names
            .into_iter()
            .map(|(name, id)| (name, self.inode(id).bytes().len() as u64))
            .collect())
    }

    /// A removed file takes up room until its last handle is closed.
    pub fn used_bytes(&self) -> u64 {
        let named: BTreeSet<_> = self.directories.values().flat_map(|d| d.names.values()).collect();
        let used = self.inodes.iter().filter(|(id, inode)| inode.handles > 0 || named.contains(id));
        used.map(|(_, inode)| inode.bytes().len() as u64).sum()
    }

    /// The length to which a file can grow.
    pub fn room_for(&mut self, id: InodeId) -> u64 {
        let free = self.capacity.map_or(u64::MAX, |all| all.saturating_sub(self.used_bytes()));
        free.saturating_add(self.inode(id).bytes().len() as u64)
    }

    pub fn forget_unreachable(&mut self) {
        let kept: BTreeSet<_> = self.directories.values().flat_map(Directory::reachable).collect();
        self.inodes.retain(|id, inode| inode.handles > 0 || kept.contains(id));
    }

    /// Counts an operation, and says which fault takes its place.
    pub fn begin(&mut self, op: Op, file: &str) -> Option<Fault> {
        *self.counts.entry(op).or_default() += 1;
        let fault = self.plan.next(op)?;
        self.strikes.push(Strike { fault, op, file: file.to_owned() });
        Some(fault)
    }

    pub fn kill(&mut self) {
        self.crashes += 1;
        self.directories.values_mut().for_each(|directory| directory.locked_by = None);
        self.inodes.values_mut().for_each(|inode| inode.handles = 0);
        self.forget_unreachable();
    }

    pub fn power_cut(&mut self) {
        self.directories.values_mut().for_each(|directory| directory.power_cut(&mut self.rng));
        self.kill();
        self.inodes.values_mut().for_each(|inode| inode.power_cut(&mut self.rng));
    }
}

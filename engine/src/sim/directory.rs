//! One directory: the names that are seen, those that are stored, and the changes between.

use std::collections::BTreeMap;

use fastrand::Rng;

use super::inode::survival_rate;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct InodeId(pub u64);

/// A create, rename or remove: `inode` gets the name `to`, or none, in place of any it had.
#[derive(Clone)]
struct Relink {
    inode: InodeId,
    to: Option<String>,
    replaced: Option<InodeId>,
}

impl Relink {
    fn apply(&self, names: &mut BTreeMap<String, InodeId>) {
        let occupant = self.to.as_ref().and_then(|to| names.get(to).copied());
        // The change that freed the name was forgotten. Taking the name all the same would lose
        // a file that was only renamed, which no file system does.
        if occupant.is_some() && occupant != self.replaced {
            return;
        }
        names.retain(|_, inode| *inode != self.inode);
        if let Some(to) = &self.to {
            names.insert(to.clone(), self.inode);
        }
    }
}

#[derive(Clone, Default)]
pub(super) struct Directory {
    pub names: BTreeMap<String, InodeId>,
    stored: BTreeMap<String, InodeId>,
    unsynced: Vec<Relink>,
    /// The number of the handle that holds the lock.
    pub locked_by: Option<u64>,
}

impl Directory {
    pub fn relink(&mut self, inode: InodeId, to: Option<&str>) {
        let replaced = to.and_then(|to| self.names.get(to).copied());
        let relink = Relink { inode, to: to.map(str::to_owned), replaced };
        relink.apply(&mut self.names);
        self.unsynced.push(relink);
    }

    /// As `relink`, but stored at once, and leaving other files' changes unsynced.
    pub fn relink_durably(&mut self, inode: InodeId, to: Option<&str>) {
        let name = self.names.iter().find(|(_, id)| **id == inode).map(|(name, _)| name.clone());
        let name = to.or(name.as_deref());
        self.unsynced.retain(|change| change.inode != inode && change.to.as_deref() != name);
        for names in [&mut self.names, &mut self.stored] {
            names.retain(|other, id| *id != inode && Some(other.as_str()) != name);
            names.extend(to.map(|to| (to.to_owned(), inode)));
        }
    }

    pub fn sync(&mut self) {
        self.stored.clone_from(&self.names);
        self.unsynced.clear();
    }

    pub fn power_cut(&mut self, rng: &mut Rng) {
        let keep = survival_rate(rng);
        for relink in self.unsynced.drain(..) {
            if rng.f32() < keep {
                relink.apply(&mut self.stored);
            }
        }
        self.names.clone_from(&self.stored);
    }

    /// Every file that has a name now, or could have one after a power cut.
    pub fn reachable(&self) -> impl Iterator<Item = InodeId> {
        let named = self.names.values().chain(self.stored.values()).copied();
        named.chain(self.unsynced.iter().map(|relink| relink.inode))
    }
}

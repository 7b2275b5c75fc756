//! What can be made to go wrong, and where.

/// A kind of disk operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Op {
    /// Listing a directory.
    List,
    /// Opening or creating a file.
    Open,
    /// Renaming a file.
    Rename,
    /// Removing a file.
    Remove,
    /// Syncing a directory.
    SyncDir,
    /// Reading from a file.
    Read,
    /// Writing to a file.
    Write,
    /// Changing a file's length.
    Resize,
    /// Syncing a file.
    Sync,
}

/// What happens in place of an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Fault {
    /// It fails with an I/O error. What a failed file sync covered stays readable, but is never
    /// stored unless it is written again.
    Error,
    /// As `Error`, but a write gets halfway first.
    HalfWrite,
    /// The calling thread panics.
    Panic,
    /// [`SimDisk::kill`](super::SimDisk::kill). A write gets a random part of the way first.
    Kill,
    /// [`SimDisk::power_cut`](super::SimDisk::power_cut). A write gets a random part of the way
    /// first.
    PowerCut,
}

/// A fault that has happened.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Strike {
    /// What happened.
    pub fault: Fault,
    /// The operation that it hit.
    pub op: Op,
    /// The name under which the file was opened; empty for an operation on the whole directory.
    pub file: String,
}

/// Faults that wait for their operation.
#[derive(Clone, Default)]
pub(super) struct Plan(Vec<Planned>);

#[derive(Clone)]
struct Planned {
    op: Option<Op>,
    skip: u64,
    fault: Fault,
}

impl Plan {
    pub fn add(&mut self, op: Option<Op>, skip: u64, fault: Fault) {
        self.0.push(Planned { op, skip, fault });
    }

    /// Counts one operation, and takes the fault that falls on it, the earliest planned first.
    pub fn next(&mut self, op: Op) -> Option<Fault> {
        let mut due = None;
        self.0.retain_mut(|planned| {
            if planned.op.is_some_and(|wanted| wanted != op) {
                return true;
            }
            if planned.skip == 0 && due.is_none() {
                due = Some(planned.fault);
                return false;
            }
            planned.skip = planned.skip.saturating_sub(1);
            true
        });
        due
    }
}

//! Open directories and files of the simulated disk.

use std::{io, path::PathBuf, thread};

use parking_lot::MutexGuard;

use super::directory::InodeId;
use super::machine::Machine;
use super::{Fault, Op, SimDisk};
use crate::disk::{Access, Dir, File};

/// The disk as one life of the process sees it.
#[derive(Clone)]
pub(super) struct Process {
    pub disk: SimDisk,
    pub crashes: u64,
}

impl Process {
    fn machine(&self) -> io::Result<MutexGuard<'_, Machine>> {
        let machine = self.disk.machine();
        if machine.crashes == self.crashes { Ok(machine) } else { Err(crashed()) }
    }

    /// Starts an operation. If a fault takes its place, `partly` does what is left of it.
    fn begin_or(
        &self,
        op: Op,
        file: &str,
        partly: impl FnOnce(&mut Machine, Fault),
    ) -> io::Result<MutexGuard<'_, Machine>> {
        let mut machine = self.machine()?;
        if let Some(hook) = machine.hook.clone() {
            drop(machine);
            hook(op);
            machine = self.machine()?;
        }
        let Some(fault) = machine.begin(op, file) else { return Ok(machine) };
        partly(&mut machine, fault);
        match fault {
            Fault::Error | Fault::HalfWrite => return Err(io::Error::other("simulated I/O error")),
            Fault::Panic => panic!("simulated panic in {op:?}"),
            Fault::Kill => machine.kill(),
            Fault::PowerCut => machine.power_cut(),
        }
        self.disk.0.changed.notify_all();
        Err(crashed())
    }

    fn begin(&self, op: Op, file: &str) -> io::Result<MutexGuard<'_, Machine>> {
        self.begin_or(op, file, |_, _| {})
    }

    /// Spends the time that a file sync takes.
    fn wait_in_sync(&self) -> io::Result<()> {
        let mut machine = self.machine()?;
        let changed = &self.disk.0.changed;
        if machine.syncs_held {
            machine.waiting_syncs += 1;
            changed.notify_all();
            changed.wait_while(&mut machine, |m| m.syncs_held && m.crashes == self.crashes);
            machine.waiting_syncs -= 1;
        }
        let delay = machine.sync_delay;
        drop(machine);
        if !delay.is_zero() {
            thread::sleep(delay);
        }
        Ok(())
    }
}

fn crashed() -> io::Error {
    io::Error::other("simulated crash")
}

pub(super) struct SimDir {
    pub process: Process,
    pub path: PathBuf,
    pub number: u64,
}

impl Dir for SimDir {
    fn try_lock(&self) -> io::Result<bool> {
        let mut machine = self.process.machine()?;
        Ok(*machine.directory(&self.path)?.locked_by.get_or_insert(self.number) == self.number)
    }

    fn unlock(&self) {
        if let Ok(directory) = self.process.disk.machine().directory(&self.path) {
            directory.locked_by.take_if(|holder| *holder == self.number);
        }
    }

    fn list(&self) -> io::Result<Vec<(String, u64)>> {
        let mut machine = self.process.begin(Op::List, "")?;
        let mut files = machine.list(&self.path)?;
        // A real directory lists in no useful order.
        machine.rng.shuffle(&mut files);
        Ok(files)
    }

    fn open(&self, name: &str, access: Access) -> io::Result<Box<dyn File>> {
        let mut machine = self.process.begin(Op::Open, name)?;
        let id = match machine.find(&self.path, name) {
            Err(_) if access == Access::Create => {
                let id = InodeId(machine.fresh_number());
                machine.directory(&self.path)?.relink(id, Some(name));
                id
            }
            found => found?,
        };
        machine.inode(id).handles += 1;
        Ok(Box::new(SimFile { process: self.process.clone(), id, name: name.to_owned(), access }))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let mut machine = self.process.begin(Op::Rename, from)?;
        let id = machine.find(&self.path, from)?;
        machine.directory(&self.path)?.relink(id, Some(to));
        Ok(())
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        let mut machine = self.process.begin(Op::Remove, name)?;
        let id = machine.find(&self.path, name)?;
        machine.directory(&self.path)?.relink(id, None);
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        let mut machine = self.process.begin(Op::SyncDir, "")?;
        if !machine.ignore_dir_syncs {
            machine.directory(&self.path)?.sync();
            machine.forget_unreachable();
        }
        Ok(())
    }
}

impl Drop for SimDir {
    fn drop(&mut self) {
        self.unlock();
    }
}

struct SimFile {
    process: Process,
    id: InodeId,
    name: String,
    access: Access,
}

impl SimFile {
    fn check_writable(&self) -> io::Result<()> {
        match self.access {
            Access::Read => Err(io::ErrorKind::PermissionDenied.into()),
            Access::Write | Access::Create => Ok(()),
        }
    }

    /// Writes as much as there is room for.
    fn write(&self, machine: &mut Machine, buf: &[u8], offset: u64) -> io::Result<()> {
        let room = index(machine.room_for(self.id).saturating_sub(offset));
        machine.inode(self.id).write(index(offset), &buf[..buf.len().min(room)]);
        if buf.len() <= room { Ok(()) } else { Err(io::ErrorKind::StorageFull.into()) }
    }
}

fn index(offset: u64) -> usize {
    usize::try_from(offset).unwrap_or(usize::MAX)
}

impl File for SimFile {
    fn read_at(&self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        let mut machine = self.process.begin(Op::Read, &self.name)?;
        let rest = machine.inode(self.id).bytes().get(index(offset)..).unwrap_or_default();
        buf.copy_from_slice(rest.get(..buf.len()).ok_or(io::ErrorKind::UnexpectedEof)?);
        Ok(())
    }

    fn write_at(&self, buf: &[u8], offset: u64) -> io::Result<()> {
        self.check_writable()?;
        let mut machine = self.process.begin_or(Op::Write, &self.name, |machine, fault| {
            let count = match fault {
                Fault::Error | Fault::Panic => 0,
                Fault::HalfWrite => buf.len() / 2,
                Fault::Kill | Fault::PowerCut => machine.rng.usize(..=buf.len()),
            };
            // The caller gets the fault's error, whether or not this part fits.
            let _ = self.write(machine, &buf[..count], offset);
        })?;
        self.write(&mut machine, buf, offset)
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.process.machine()?.inode(self.id).bytes().len() as u64)
    }

    fn resize(&self, size: u64) -> io::Result<()> {
        self.check_writable()?;
        let mut machine = self.process.begin(Op::Resize, &self.name)?;
        if size > machine.room_for(self.id) {
            return Err(io::ErrorKind::StorageFull.into());
        }
        machine.inode(self.id).resize(index(size));
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        // What another thread writes while the sync is under way is not covered by it.
        let version = self.process.machine()?.inode(self.id).version();
        self.process.wait_in_sync()?;
        let mut machine = self.process.begin_or(Op::Sync, &self.name, |machine, fault| {
            if matches!(fault, Fault::Error | Fault::HalfWrite) {
                machine.inode(self.id).fail_sync(version);
            }
        })?;
        if !machine.ignore_file_syncs {
            machine.inode(self.id).sync(version);
        }
        Ok(())
    }
}

impl Drop for SimFile {
    fn drop(&mut self) {
        if let Ok(mut machine) = self.process.machine() {
            machine.inode(self.id).handles -= 1;
        }
    }
}

//! The `mark` file: a witness, outside the log, of how far the log was durable.
//!
//! Frames vouch for those before them, but nothing in the log can tell that its whole end was
//! wiped. The mark is rewritten after each sync and left to the OS to store, so it costs no sync
//! of its own. It may lag or be missing, but it is never ahead.

use super::folder::{Folder, Handle, Name};
use super::frame::{FORMAT, checksummed, is_intact, u32_at, u64_at};
use crate::disk::Access;
use crate::{Position, Result};

const MAGIC: &[u8; 8] = b"walqmark";
pub(crate) const MARK_BYTES: usize = 36;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Mark {
    pub epoch: u32,
    /// The process that opened the store last.
    pub pid: u32,
    /// The store was closed, and its log ends exactly at `durable`.
    pub closed: bool,
    pub durable: Position,
}

impl Mark {
    pub fn read(folder: &Folder) -> Result<Option<Self>> {
        let file = match folder.file(Name::Mark, Access::Read) {
            Err(error) if error.is_io(std::io::ErrorKind::NotFound) => return Ok(None),
            file => file?,
        };
        let mut bytes = [0; MARK_BYTES];
        if file.size()? >= MARK_BYTES as u64 {
            file.read_at(&mut bytes, 0)?;
        }
        Ok(is_intact(&file, &bytes, MAGIC)?.then(|| Self {
            epoch: u32_at(&bytes, 12),
            pid: u32_at(&bytes, 16),
            closed: u32_at(&bytes, 20) == 1,
            durable: Position(u64_at(&bytes, 24)),
        }))
    }

    pub fn write(&self, file: &Handle) -> Result<()> {
        let words = [FORMAT, self.epoch, self.pid, self.closed.into()].map(u32::to_le_bytes);
        file.write_at(
            &checksummed::<MARK_BYTES>(&[
                MAGIC,
                words.as_flattened(),
                &self.durable.0.to_le_bytes(),
            ]),
            0,
        )
    }

    /// Writes the mark durably, and returns its file.
    pub fn create(&self, folder: &Folder) -> Result<Handle> {
        let file = folder.file(Name::Mark, Access::Create)?;
        let new = file.size()? == 0;
        self.write(&file)?;
        file.sync()?;
        if new {
            folder.sync()?;
        }
        Ok(file)
    }
}

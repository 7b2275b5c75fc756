//! Files that are written in one go and never change: archives, checkpoints and catalogs.

use bincode::Encode;

use super::blob::{Blob, Parts};
use super::files::FileInfo;
use super::folder::{Folder, Handle, Name};
use super::frame::{FILE_HEADER, FRAME_HEADER, FileHeader, FrameHeader, Stamp, blank_seal};
use super::reader::{Frame, Reader};
use super::space::{Claim, Space, full_if_no_space};
use crate::disk::Access;
use crate::{Error, Position, Result, codec};

const FRAME_BYTES: usize = 256 << 10;
/// A sync every so often keeps the log's own syncs from queueing behind one long flush.
const SYNC_BYTES: u32 = 1 << 20;

/// Writes such a file. Unless it is finished, dropping the writer removes it.
pub(crate) struct SealedWriter<'a> {
    space: &'a Space,
    claim: Claim,
    name: Option<Name>,
    file: Handle,
    /// Its size is what has been written so far.
    header: FileHeader,
    allocated: u64,
    synced: u32,
    stamp: Stamp,
    frame: Vec<u8>,
}

impl<'a> SealedWriter<'a> {
    /// `snapshot` is the position of the log whose state the file shows.
    pub fn create(
        space: &'a Space,
        claim: Claim,
        name: Name,
        salt: u64,
        snapshot: Position,
    ) -> Result<Self> {
        let number = if let Name::Data(number) = name { number } else { 0 };
        let file = space.folder.file(name, Access::Create).map_err(full_if_no_space)?;
        let allocated = file.size()?;
        let header = FileHeader { number, size: FILE_HEADER as u32, salt };
        let stamp = Stamp { durable: snapshot, ..Stamp::default() };
        let frame = vec![0; FRAME_HEADER];
        Ok(Self {
            space,
            claim,
            name: Some(name),
            file,
            header,
            allocated,
            synced: 0,
            stamp,
            frame,
        })
    }

    pub fn size(&self) -> u64 {
        u64::from(self.header.size) + self.frame.len() as u64
    }

    pub fn append(&mut self, value: &impl Encode) {
        codec::encode(value, &mut self.frame);
    }

    pub fn append_blob(&mut self, parts: Parts) -> Blob {
        parts.append(&mut self.frame, Position::new(self.header.number, self.header.size))
    }

    /// Ends the frame if it is large enough, and says whether it did.
    pub fn end_full_frame(&mut self) -> Result<bool> {
        let full = self.frame.len() >= FRAME_BYTES;
        if full {
            self.write_frame(self.stamp)?;
        }
        Ok(full)
    }

    fn write_frame(&mut self, stamp: Stamp) -> Result<()> {
        let offset = self.header.size;
        let end = u32::try_from(self.size()).map_err(|_| Error::Full)?;
        self.space.resize(&self.file, self.allocated, end.into(), self.claim)?;
        self.allocated = end.into();
        FrameHeader::write(&mut self.frame, &self.header, offset, stamp);
        self.file.write_at(&self.frame, offset)?;
        self.frame.truncate(FRAME_HEADER);
        self.header.size = end;
        if end - self.synced >= SYNC_BYTES {
            self.synced = end;
            self.file.sync()?;
        }
        Ok(())
    }

    /// Seals the file and makes it durable under `name`, in place of any file of that name, which
    /// had `replaced` bytes. The directory is left for the caller to sync.
    pub fn finish(mut self, name: Name, replaced: u64) -> Result<FileInfo> {
        if self.frame.len() > FRAME_HEADER {
            self.write_frame(self.stamp)?;
        }
        let seal = self.header.size;
        self.frame = blank_seal(0);
        self.write_frame(Stamp { seal: true, ..self.stamp })?;
        self.file.write_at(&self.header.encode(), 0)?;
        self.file.sync()?;
        if let Some(draft) = self.name.filter(|draft| *draft != name) {
            self.space.folder.rename(draft, name).map_err(full_if_no_space)?;
            self.space.account(replaced, 0);
        }
        self.name = None;
        Ok(FileInfo { header: self.header, seal })
    }
}

impl Drop for SealedWriter<'_> {
    fn drop(&mut self) {
        if let Some(name) = self.name {
            // If this fails too, the next attempt or the next open deals with the file.
            let _ = self.space.remove(name, self.allocated);
        }
    }
}

/// Hands each frame of a checkpoint or catalog to `visit`, which says what is wrong with it, if
/// anything.
pub(crate) fn read_sealed(
    folder: &Folder,
    name: Name,
    mut visit: impl FnMut(&Frame) -> Result<(), &'static str>,
) -> Result<()> {
    let file = folder.file(name, Access::Read)?;
    let header = FileHeader::read_whole(&file, 0)?;
    let mut reader = Reader::new(file.into(), header);
    while let Some(frame) = reader.next()? {
        if frame.stamp.seal {
            return Ok(());
        }
        visit(&frame).map_err(|fault| folder.corrupt(name, frame.at.offset(), fault))?;
    }
    Err(reader.damage())
}

//! Reading the frames of one file in order.

use std::io::ErrorKind;
use std::sync::Arc;

use super::folder::{Folder, Handle, Name};
use super::frame::{FILE_HEADER, FRAME_HEADER, FileHeader, FrameHeader, Stamp, u64_at};
use crate::disk::Access;
use crate::{Error, Position, Result};

const READ_BYTES: usize = 256 << 10;

/// A frame whose header is intact.
pub(crate) struct Frame<'a> {
    pub at: Position,
    pub stamp: Stamp,
    /// The header and the body.
    pub bytes: &'a [u8],
    body_crc: u32,
}

impl<'a> Frame<'a> {
    pub fn body(&self) -> &'a [u8] {
        &self.bytes[FRAME_HEADER..]
    }

    pub fn is_intact(&self) -> bool {
        crc32fast::hash(self.body()) == self.body_crc
    }

    /// For a seal, the salt of the next segment.
    pub fn next_salt(&self) -> u64 {
        u64_at(self.body(), 0)
    }
}

pub(crate) struct Reader {
    pub file: Arc<Handle>,
    pub header: FileHeader,
    /// Where the next frame starts.
    pub offset: u32,
    /// Nothing from here on is read, so a reader of the live log never buffers stale bytes.
    pub limit: u32,
    /// A frame from before this epoch is not part of the log.
    pub epoch: u32,
    buffer: Vec<u8>,
    buffered: std::ops::Range<u32>,
}

impl Reader {
    pub fn new(file: Arc<Handle>, header: FileHeader) -> Self {
        let (offset, limit) = (FILE_HEADER as u32, header.size);
        Self { file, header, offset, limit, epoch: 0, buffer: Vec::new(), buffered: 0..0 }
    }

    /// Opens a segment or archive that must be there, whole. Its salt is checked if it is known.
    pub fn open(folder: &Folder, number: u32, salt: Option<u64>) -> Result<Self> {
        let name = Name::Data(number);
        let file = folder.file(name, Access::Read).map_err(|error| {
            match error.is_io(ErrorKind::NotFound) {
                true => folder.corrupt(name, 0, "the file is missing"),
                false => error,
            }
        })?;
        let header = FileHeader::read_whole(&file, number)?;
        if salt.is_some_and(|salt| salt != header.salt) {
            return Err(file.corrupt(0, "the file is not the one that the store wrote"));
        }
        Ok(Self::new(Arc::new(file), header))
    }

    pub fn position(&self) -> Position {
        Position::new(self.header.number, self.offset)
    }

    pub fn damage(&self) -> Error {
        self.file.corrupt(self.offset, "a frame is missing or fails its checksum")
    }

    /// Buffers `len` bytes from `offset` and returns their range in the buffer, unless they reach
    /// past the limit. So no length field can make a reader take more memory than the file has.
    fn fill(&mut self, offset: u32, len: usize) -> Result<Option<std::ops::Range<usize>>> {
        let left = self.limit.saturating_sub(offset) as usize;
        if len > left {
            return Ok(None);
        }
        if offset < self.buffered.start || offset + len as u32 > self.buffered.end {
            // Reads start small, because most stores that are opened for one command are.
            let size = len.max((self.buffer.len() * 4).clamp(4096, READ_BYTES)).min(left);
            self.buffered = 0..0;
            self.buffer.resize(size.max(self.buffer.len()), 0);
            self.file.read_at(&mut self.buffer[..size], offset)?;
            self.buffered = offset..offset + size as u32;
        }
        let start = (offset - self.buffered.start) as usize;
        Ok(Some(start..start + len))
    }

    fn header_at(&mut self, offset: u32) -> Result<Option<FrameHeader>> {
        let range = self.fill(offset, FRAME_HEADER)?;
        Ok(range.and_then(|range| FrameHeader::read(&self.buffer[range], &self.header, offset)))
    }

    /// The next frame, or `None`, without moving, if no intact one starts here.
    pub fn next(&mut self) -> Result<Option<Frame<'_>>> {
        self.advance(true)
    }

    /// As `next`, but the body may be damaged.
    pub fn next_unchecked(&mut self) -> Result<Option<Frame<'_>>> {
        self.advance(false)
    }

    fn advance(&mut self, check_body: bool) -> Result<Option<Frame<'_>>> {
        let at = self.position();
        let header = self.header_at(self.offset)?.filter(|header| header.stamp.epoch >= self.epoch);
        let Some(FrameHeader { stamp, body_len, body_crc }) = header else { return Ok(None) };
        let len = FRAME_HEADER + body_len as usize;
        let Some(range) = self.fill(self.offset, len)? else { return Ok(None) };
        let frame = Frame { at, stamp, bytes: &self.buffer[range], body_crc };
        if check_body && !frame.is_intact() {
            return Ok(None);
        }
        self.offset += len as u32;
        self.epoch = stamp.epoch;
        Ok(Some(frame))
    }

    /// Whether what lies here begins as a frame would, even if the rest of its header is missing.
    pub fn at_tag(&mut self) -> Result<bool> {
        Ok(self.fill(self.offset, 4)?.is_some_and(|range| self.buffer[range] == self.header.tag()))
    }

    /// Moves to the first intact frame header at or after `from`, of any epoch.
    pub fn seek_header(&mut self, mut from: u32) -> Result<Option<FrameHeader>> {
        while self.fill(from, FRAME_HEADER)?.is_some() {
            let window = (from - self.buffered.start) as usize..self.buffered.len();
            let Some(found) = memchr::memmem::find(&self.buffer[window], &self.header.tag()) else {
                from = self.buffered.end - 3;
                continue;
            };
            from += found as u32;
            if let Some(header) = self.header_at(from)? {
                self.offset = from;
                return Ok(Some(header));
            }
            from += 1;
        }
        Ok(None)
    }
}

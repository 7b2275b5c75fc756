//! Blobs: the bytes that stay on disk and are read back by position, each with its own checksum.

use bincode::{Decode, Encode};

use super::frame::u32_at;
use crate::Position;

/// The checksum that leads a blob.
const CRC: usize = 4;

/// The sizes of a blob's two parts. An error text is a body with no envelope.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub(crate) struct Shape {
    pub envelope: u32,
    pub body: u32,
}

impl Shape {
    pub fn len(self) -> usize {
        CRC + self.envelope as usize + self.body as usize
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub(crate) struct Blob {
    pub at: Position,
    pub shape: Shape,
}

impl Blob {
    pub fn end(self) -> Position {
        self.at.plus(self.shape.len())
    }
}

/// Folded into a blob's checksum, so that the right bytes in the wrong place fail it.
fn place(at: Position) -> u32 {
    at.file() ^ at.offset()
}

/// A blob that is about to be written.
#[derive(Clone, Copy)]
pub(crate) struct Parts<'a> {
    pub envelope: &'a [u8],
    pub body: &'a [u8],
    /// Of the envelope and the body. Callers compute it before they take any lock.
    pub crc: u32,
}

impl<'a> Parts<'a> {
    #[inline]
    pub fn new(envelope: &'a [u8], body: &'a [u8]) -> Self {
        let mut hasher = crc32fast::Hasher::new();
        if !envelope.is_empty() {
            hasher.update(envelope);
        }
        hasher.update(body);
        Self { envelope, body, crc: hasher.finalize() }
    }

    pub fn shape(&self) -> Shape {
        Shape { envelope: self.envelope.len() as u32, body: self.body.len() as u32 }
    }

    /// Appends the blob to `frame`, which starts at `frame_at`.
    #[inline]
    pub fn append(&self, frame: &mut Vec<u8>, frame_at: Position) -> Blob {
        let at = frame_at.plus(frame.len());
        frame.extend_from_slice(&(self.crc ^ place(at)).to_le_bytes());
        frame.extend_from_slice(self.envelope);
        frame.extend_from_slice(self.body);
        Blob { at, shape: self.shape() }
    }

    /// Splits a stored blob. Its checksum is the stored one, so a copy of damage stays damaged.
    #[inline]
    pub fn stored(blob: Blob, bytes: &'a [u8]) -> Self {
        let content = bytes.get(CRC..).unwrap_or_default();
        let (envelope, body) =
            content.split_at_checked(blob.shape.envelope as usize).unwrap_or_default();
        Self { envelope, body, crc: u32_at(bytes, 0) ^ place(blob.at) }
    }

    pub fn is_intact(&self) -> bool {
        Self::new(self.envelope, self.body).crc == self.crc
    }
}

/// A blob that was read.
#[derive(Clone, Copy)]
pub(crate) struct Loaded<'a> {
    pub blob: Blob,
    /// Empty if the blob lies in no file of the store.
    pub(super) bytes: &'a [u8],
}

impl<'a> Loaded<'a> {
    #[inline]
    pub fn parts(&self) -> Parts<'a> {
        Parts::stored(self.blob, self.bytes)
    }

    #[inline]
    pub fn is_intact(&self) -> bool {
        !self.bytes.is_empty() && self.parts().is_intact()
    }
}

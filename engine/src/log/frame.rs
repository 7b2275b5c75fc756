//! The container that segments, archives and checkpoints share: a header, frames, then a seal.
//! `wal-format.md` gives the bytes.

use bincode::{Decode, Encode};

use super::folder::Handle;
use crate::{Error, Position, Result};

pub(crate) const FORMAT: u32 = 1;
pub(crate) const FILE_HEADER: usize = 32;
pub(crate) const FRAME_HEADER: usize = 28;
/// A seal is a frame whose body is the salt of the next segment.
pub(crate) const SEAL: usize = FRAME_HEADER + 8;

const MAGIC: &[u8; 8] = b"walq-log";
const SEAL_BIT: u32 = 1 << 31;

pub(super) fn u32_at(bytes: &[u8], at: usize) -> u32 {
    bytes.get(at..).and_then(<[u8]>::first_chunk).map_or(0, |word| u32::from_le_bytes(*word))
}

pub(super) fn u64_at(bytes: &[u8], at: usize) -> u64 {
    u64::from(u32_at(bytes, at)) | u64::from(u32_at(bytes, at + 4)) << 32
}

/// Lays `fields` end to end, followed by their checksum.
#[inline]
pub(super) fn checksummed<const N: usize>(fields: &[&[u8]]) -> [u8; N] {
    let (mut bytes, mut end) = ([0; N], 0);
    for field in fields {
        bytes[end..][..field.len()].copy_from_slice(field);
        end += field.len();
    }
    let crc = crc32fast::hash(&bytes[..end]);
    bytes[end..].copy_from_slice(&crc.to_le_bytes());
    bytes
}

/// Checks bytes that start with `magic` and the format, and end with their checksum.
pub(super) fn is_intact(file: &Handle, bytes: &[u8], magic: &[u8; 8]) -> Result<bool> {
    let Some((fields, crc)) = bytes.split_last_chunk() else { return Ok(false) };
    if !fields.starts_with(magic) || crc32fast::hash(fields) != u32::from_le_bytes(*crc) {
        return Ok(false);
    }
    match u32_at(bytes, 8) {
        version if version > FORMAT => Err(Error::NewerFormat { path: file.path.clone(), version }),
        version => Ok(version == FORMAT),
    }
}

/// What tells one use of a file from every other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub(crate) struct FileHeader {
    /// Zero for a checkpoint or catalog.
    pub number: u32,
    pub size: u32,
    /// Random, and part of every frame's checksum, so that neither what a recycled file held
    /// before nor a body that holds a copy of a segment can pass as a frame.
    pub salt: u64,
}

impl FileHeader {
    /// A salt whose tag is never zero, so that blank space does not look like a frame's start.
    pub fn salt(rng: &mut fastrand::Rng) -> u64 {
        rng.u64(..) | 1
    }

    pub fn encode(&self) -> [u8; FILE_HEADER] {
        let [format, number, size] = [FORMAT, self.number, self.size].map(u32::to_le_bytes);
        checksummed(&[MAGIC, &format, &number, &size, &self.salt.to_le_bytes()])
    }

    pub fn decode(bytes: &[u8]) -> Self {
        Self { number: u32_at(bytes, 12), size: u32_at(bytes, 16), salt: u64_at(bytes, 20) }
    }

    /// Reads the header of the file that should be number `number`, and returns it with the
    /// file's real size.
    pub fn read(file: &Handle, number: u32) -> Result<(Self, u64)> {
        let size = file.size()?;
        let mut bytes = [0; FILE_HEADER];
        if size >= FILE_HEADER as u64 {
            file.read_at(&mut bytes, 0)?;
        }
        let header = Self::decode(&bytes);
        if !is_intact(file, &bytes, MAGIC)? {
            return Err(file.corrupt(0, "the file's header fails its checksum"));
        }
        if header.number != number {
            return Err(file.corrupt(0, "the file's header belongs to another file"));
        }
        Ok((header, size))
    }

    /// As `read`, for a file that must be whole.
    pub fn read_whole(file: &Handle, number: u32) -> Result<Self> {
        let (header, size) = Self::read(file, number)?;
        if size < header.size.into() {
            let detail = format!("the file was cut short of its {} bytes", header.size);
            return Err(file.corrupt(size as u32, detail));
        }
        Ok(header)
    }

    /// The header with the salt for which the start of `frame` is a good frame header at `offset`.
    ///
    /// The frame's tag gives half of the salt. CRC-32 is linear, so the frame's checksum then
    /// fixes the other half, one bit at a time.
    pub fn fitted_to(self, frame: &[u8], offset: u32) -> Self {
        let with =
            |high: u32| Self { salt: u64::from(high) << 32 | u64::from(u32_at(frame, 0)), ..self };
        let crc = |high: u32| with(high).frame_crc(offset, frame);
        // Gaussian elimination on pairs of (change in the checksum, change in the salt).
        let reduce = |basis: &[(u32, u32)], pair: (u32, u32)| {
            basis.iter().fold(pair, |a, b| if a.0 ^ b.0 < a.0 { (a.0 ^ b.0, a.1 ^ b.1) } else { a })
        };
        let mut basis = Vec::new();
        (0..32).for_each(|bit| basis.push(reduce(&basis, (crc(1 << bit) ^ crc(0), 1 << bit))));
        with(reduce(&basis, (u32_at(frame, 24) ^ crc(0), 0)).1)
    }

    pub fn start(&self) -> Position {
        Position::new(self.number, FILE_HEADER as u32)
    }

    /// The four bytes with which each of the file's frames starts.
    pub fn tag(&self) -> [u8; 4] {
        (self.salt as u32).to_le_bytes()
    }

    fn frame_crc(&self, offset: u32, fields: &[u8]) -> u32 {
        let mut bytes = [0; 16 + FRAME_HEADER - 4];
        bytes[..8].copy_from_slice(&self.salt.to_le_bytes());
        bytes[8..16].copy_from_slice(&Position::new(self.number, offset).0.to_le_bytes());
        bytes[16..].copy_from_slice(&fields[..FRAME_HEADER - 4]);
        crc32fast::hash(&bytes)
    }
}

/// What a frame says besides its body.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Stamp {
    /// Counts the times that the store was opened. It never falls along the log, so what lies
    /// behind a torn tail is dead once anything newer stands before it.
    pub epoch: u32,
    /// The log was durable up to here when the frame was written.
    pub durable: Position,
    pub seal: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct FrameHeader {
    pub stamp: Stamp,
    pub body_len: u32,
    pub body_crc: u32,
}

impl FrameHeader {
    /// Fills in the blank header at the start of `frame`, which will lie at `offset` in `file`.
    pub fn write(frame: &mut [u8], file: &FileHeader, offset: u32, stamp: Stamp) {
        let (header, body) = frame.split_at_mut(FRAME_HEADER);
        let len = body.len() as u32 | if stamp.seal { SEAL_BIT } else { 0 };
        header[..4].copy_from_slice(&file.tag());
        header[4..8].copy_from_slice(&len.to_le_bytes());
        header[8..12].copy_from_slice(&stamp.epoch.to_le_bytes());
        header[12..20].copy_from_slice(&stamp.durable.0.to_le_bytes());
        header[20..24].copy_from_slice(&crc32fast::hash(body).to_le_bytes());
        let crc = file.frame_crc(offset, header);
        header[24..].copy_from_slice(&crc.to_le_bytes());
    }

    /// The header at the start of `bytes`, if it was written for this very place.
    pub fn read(bytes: &[u8], file: &FileHeader, offset: u32) -> Option<Self> {
        let bytes = bytes.get(..FRAME_HEADER)?;
        let intact = bytes[..4] == file.tag() && u32_at(bytes, 24) == file.frame_crc(offset, bytes);
        intact.then(|| Self::unchecked(bytes))
    }

    pub fn unchecked(bytes: &[u8]) -> Self {
        let len = u32_at(bytes, 4);
        let durable = Position(u64_at(bytes, 12));
        let stamp = Stamp { epoch: u32_at(bytes, 8), durable, seal: len & SEAL_BIT != 0 };
        Self { stamp, body_len: len & !SEAL_BIT, body_crc: u32_at(bytes, 20) }
    }
}

/// A seal with a blank header.
pub(super) fn blank_seal(next_salt: u64) -> Vec<u8> {
    [&[0; FRAME_HEADER][..], &next_salt.to_le_bytes()].concat()
}

//! Stores put together from `wal-format.md`, in states that the engine cannot be led into.

use walq::sim::SimDisk;

use super::{Test, path_of};

const SALT: u64 = 0x0123_4567_89ab_cdef;
const SEAL_BIT: u32 = 1 << 31;

/// A segment or an archive with no records.
#[derive(Clone, Copy)]
pub struct Forged {
    pub number: u32,
    pub size: u32,
    /// The offset of its seal, or 0.
    pub seal: u32,
}

impl Forged {
    pub fn active(number: u32) -> Self {
        Self { number, size: 4096, seal: 0 }
    }

    pub fn sealed(number: u32) -> Self {
        Self { seal: 32, ..Self::active(number) }
    }

    fn write(self, disk: &SimDisk, name: &str, frames: &[u8]) -> Test {
        let words = [1, self.number, self.size].map(u32::to_le_bytes);
        let mut bytes =
            [b"walq-log", words.as_flattened(), &SALT.to_le_bytes(), &[0; 4], frames].concat();
        if self.seal != 0 {
            bytes.extend(frame(SEAL_BIT, &SALT.to_le_bytes()));
        }
        bytes.resize(self.size as usize, 0);
        walq::fuzzing::reseal(name, &mut bytes);
        Ok(disk.write(path_of(name), &bytes)?)
    }
}

/// A store of `files`, whose checkpoint is at this file and offset and names those in `listed`.
pub fn forge(files: &[Forged], (file, offset): (u32, u32), listed: &[Forged]) -> Test<SimDisk> {
    let disk = SimDisk::new(1);
    for file in files {
        let extension = if file.number < 0x8000_0000 { "log" } else { "arc" };
        file.write(&disk, &format!("{:08x}.{extension}", file.number), &[])?;
    }
    let mut head = vec![0, u64::from(file) << 32 | u64::from(offset), 0, listed.len() as u64];
    for file in listed {
        head.extend([file.number.into(), file.size.into(), SALT, file.seal.into()]);
    }
    head.extend([0, 1, 1, 1]);
    let head: Vec<_> = head.into_iter().flat_map(int).collect();
    Forged::sealed(0).write(&disk, "checkpoint", &frame(0, &head))?;
    Ok(disk)
}

/// The little-endian field of `size` bytes at `offset`.
pub fn field(bytes: &[u8], offset: usize, size: usize) -> u64 {
    bytes[offset..][..size].iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte))
}

/// A frame that still lacks its checksums.
fn frame(flags: u32, body: &[u8]) -> Vec<u8> {
    let words = [SALT as u32, body.len() as u32 | flags].map(u32::to_le_bytes);
    [words.as_flattened(), &[0; 20], body].concat()
}

fn int(value: u64) -> Vec<u8> {
    let (marker, size) = match value {
        0..251 => return vec![value as u8],
        251..=0xffff => (251, 2),
        0x1_0000..=0xffff_ffff => (252, 4),
        _ => (253, 8),
    };
    [&[marker], &value.to_le_bytes()[..size]].concat()
}

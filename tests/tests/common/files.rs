//! Looking at a store's files and damaging them, with no knowledge of their format.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use walq::sim::SimDisk;

use super::{DIR, Test};

pub fn path_of(name: &str) -> PathBuf {
    Path::new(DIR).join(name)
}

/// Every file of the store, with its bytes.
pub fn files(disk: &SimDisk) -> Test<BTreeMap<PathBuf, Vec<u8>>> {
    let paths = disk.list(DIR)?.into_iter().map(|(name, _)| path_of(&name));
    paths.map(|path| Ok((path.clone(), disk.read(path)?))).collect()
}

/// The first segment or archive that holds these bytes, and where.
pub fn locate(disk: &SimDisk, needle: &str) -> Test<(PathBuf, usize)> {
    let found = files(disk)?.into_iter().find_map(|(path, bytes)| {
        path.extension().filter(|&extension| extension == "log" || extension == "arc")?;
        let offset = bytes.windows(needle.len()).position(|window| window == needle.as_bytes())?;
        Some((path, offset))
    });
    Ok(found.ok_or(format!("{needle} is in no file"))?)
}

pub fn edit(disk: &SimDisk, path: &Path, change: impl FnOnce(&mut Vec<u8>)) -> Test {
    let mut bytes = disk.read(path)?;
    change(&mut bytes);
    Ok(disk.write(path, &bytes)?)
}

/// Flips one bit of a stored body, and says where.
pub fn flip_bit_in(disk: &SimDisk, body: &str) -> Test<(PathBuf, usize)> {
    let (path, offset) = locate(disk, body)?;
    edit(disk, &path, |bytes| bytes[offset] ^= 0x10)?;
    Ok((path, offset))
}

//! Finding the salts of a damaged store's files, without which no frame in them can be told.

use std::sync::Arc;

use crate::disk::Access;
use crate::log::files::FileInfo;
use crate::log::folder::{FIRST_ARCHIVE, Folder, Handle, Listing, Name};
use crate::log::frame::{FILE_HEADER, FRAME_HEADER, FileHeader, FrameHeader};
use crate::log::reader::Reader;
use crate::{Error, Result};

/// How much of a file is searched for two frames in a row.
const SEARCH_BYTES: u32 = 64 << 20;

/// The segments and archives in which anything can be found, each with the size that it has now.
/// `listed` is what the checkpoint says of them.
pub(super) fn readable_files(
    folder: &Folder,
    listing: &Listing,
    listed: &[FileInfo],
) -> Result<Vec<FileInfo>> {
    let mut files = Vec::<FileInfo>::new();
    for (&name, &size) in listing {
        let Name::Data(number) = name else { continue };
        let (file, size) = (folder.file(name, Access::Read)?, size.min(u32::MAX.into()) as u32);
        let salt = match FileHeader::read(&file, number) {
            Ok((header, _)) => header.salt,
            Err(Error::Corrupt { .. }) if (size as usize) < FILE_HEADER + FRAME_HEADER => continue,
            Err(Error::Corrupt { .. }) => {
                let mut known = listed.iter().map(|file| file.header);
                let before = files.last().filter(|file| file.header.number + 1 == number);
                let known = match (known.find(|file| file.number == number), before) {
                    (Some(header), _) => Some(header.salt),
                    (None, Some(before)) if number < FIRST_ARCHIVE => sealed_with(folder, before)?,
                    _ => None,
                };
                known.map_or_else(|| from_frames(&file, number, size), Ok)?
            }
            Err(error) => return Err(error),
        };
        files.push(FileInfo { header: FileHeader { number, size, salt }, seal: 0 });
    }
    Ok(files)
}

/// The salt that a segment's seal gives for the next one.
fn sealed_with(folder: &Folder, info: &FileInfo) -> Result<Option<u64>> {
    let file = folder.file(Name::Data(info.header.number), Access::Read)?;
    let (mut reader, mut from) = (Reader::new(Arc::new(file), info.header), 0);
    while let Some(header) = reader.seek_header(from)? {
        if header.stamp.seal {
            return Ok(reader.next()?.map(|seal| seal.next_salt()));
        }
        from = reader.offset + FRAME_HEADER as u32;
    }
    Ok(None)
}

/// The salt of the first frame that the next one bears out, or else of the file's first frame.
fn from_frames(file: &Handle, number: u32, size: u32) -> Result<u64> {
    // Any other file may be a recycled one, whose old frames bear each other out as well.
    let fresh = number == 1 || number >= FIRST_ARCHIVE;
    let mut bytes = vec![0; size.min(SEARCH_BYTES) as usize];
    file.read_at(&mut bytes, 0)?;
    let stated = FileHeader { number, ..FileHeader::decode(&bytes) };
    let fits = |header: &FileHeader, offset: usize| {
        FrameHeader::read(&bytes[offset..], header, offset as u32).is_some()
    };
    let borne_out = |offset: usize| {
        let frame = bytes.get(offset..offset + FRAME_HEADER)?;
        let next = offset + FRAME_HEADER + FrameHeader::unchecked(frame).body_len as usize;
        // A tag is odd.
        (frame[0] & 1 == 1 && bytes.get(next..)?.starts_with(&frame[..4])).then_some(())?;
        Some(stated.fitted_to(frame, offset as u32)).filter(|header| fits(header, next))
    };
    let found = match fits(&stated, FILE_HEADER) {
        true => Some(stated),
        false => (FILE_HEADER..if fresh { bytes.len() } else { 0 }).find_map(borne_out),
    };
    Ok(found.unwrap_or_else(|| stated.fitted_to(&bytes[FILE_HEADER..], FILE_HEADER as u32)).salt)
}

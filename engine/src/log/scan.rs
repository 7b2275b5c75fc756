//! The recovery scan: following the log to its end, and telling a torn tail from corruption.
//! `wal-format.md` has the rules as a table.

use super::Segment;
use super::files::FileInfo;
use super::folder::{FIRST_ARCHIVE, Folder, Listing, Name};
use super::frame::{FRAME_HEADER, SEAL};
use super::mark::Mark;
use super::reader::{Frame, Reader};
use crate::disk::Access;
use crate::{Error, Position, Result};

/// What a scan found. It has changed nothing.
pub(crate) struct Scan {
    /// The segments that it passed through. The last is the active one.
    pub segments: Vec<FileInfo>,
    pub end: Position,
    /// The log is known to be durable up to here.
    vouched: Position,
    /// Something unfinished lies behind the end.
    pub torn: bool,
    /// The highest epoch on record anywhere.
    pub epoch: u32,
    pub bytes: u64,
}

pub(crate) struct Scanner<'a> {
    pub folder: &'a Folder,
    pub listing: &'a Listing,
    pub mark: Option<Mark>,
}

impl Scanner<'_> {
    /// Checks that a file which the scan will not read is there, from its header to its seal.
    pub fn check_ends(&self, info: &FileInfo) -> Result<()> {
        let mut reader = Reader::open(self.folder, info.header.number, Some(info.header.salt))?;
        reader.offset = info.seal;
        let whole = reader.header == info.header;
        if whole && reader.next()?.is_some_and(|seal| seal.stamp.seal) {
            return Ok(());
        }
        Err(reader.damage())
    }

    /// Reads on from where `reader` stands, which is known to be durable. `visit` gets each frame
    /// and says what is wrong with it, if anything.
    pub fn scan(
        &self,
        mut reader: Reader,
        mut visit: impl FnMut(&Frame) -> Result<(), &'static str>,
    ) -> Result<Scan> {
        let mark = self.mark.unwrap_or_default();
        let (mut segments, mut bytes) = (Vec::new(), 0);
        let mut vouched = reader.position().max(mark.durable);
        while let Some(frame) = reader.next()? {
            vouched = vouched.max(frame.stamp.durable);
            bytes += frame.bytes.len() as u64;
            let (at, epoch) = (frame.at, frame.stamp.epoch);
            if frame.stamp.seal {
                let salt = frame.next_salt();
                segments.push(FileInfo { header: reader.header, seal: at.offset() });
                if at.file() + 1 == FIRST_ARCHIVE {
                    return Err(reader
                        .file
                        .corrupt(at.offset(), "the last possible segment is sealed"));
                }
                reader = Reader::open(self.folder, at.file() + 1, Some(salt))?;
                reader.epoch = epoch;
            } else {
                visit(&frame).map_err(|fault| reader.file.corrupt(at.offset(), fault))?;
            }
        }
        segments.push(FileInfo { header: reader.header, seal: 0 });
        let (end, damage) = (reader.position(), reader.damage());
        let no_room_for_seal = end.offset() as usize + SEAL > reader.header.size as usize;
        let epoch = reader.epoch.max(mark.epoch);
        let mut scan = Scan { segments, end, vouched, torn: false, epoch, bytes };
        if !(mark.closed && mark.durable == end) {
            scan.torn = reader.at_tag()?;
            self.look_behind(reader, &mut scan)?;
        }
        if scan.vouched > end || no_room_for_seal { Err(damage) } else { Ok(scan) }
    }

    /// Looks for frames behind the end, in its segment and in later ones.
    fn look_behind(&self, active: Reader, scan: &mut Scan) -> Result<()> {
        let current = scan.epoch;
        let mut search = |mut reader: Reader| -> Result<()> {
            let mut from = reader.offset;
            while let Some(header) = reader.seek_header(from)? {
                scan.vouched = scan.vouched.max(header.stamp.durable);
                scan.torn |= header.stamp.epoch >= current;
                scan.epoch = scan.epoch.max(header.stamp.epoch);
                from = reader.offset + FRAME_HEADER as u32;
            }
            Ok(())
        };
        let later = Name::Data(active.header.number + 1)..Name::Data(FIRST_ARCHIVE);
        search(active)?;
        for (name, _) in self.listing.range(later) {
            let Name::Data(number) = *name else { continue };
            match Reader::open(self.folder, number, None) {
                // No seal names it, so it is left over from a segment that was never used.
                Err(Error::Corrupt { .. }) => {}
                reader => search(reader?)?,
            }
        }
        Ok(())
    }

    /// Makes what the scan kept durable, cuts the tail, and opens the active segment for writing.
    ///
    /// Frames that nothing vouches for are written again: they may have been read from pages that
    /// a failed sync left readable, and that no later sync would store.
    pub fn secure(&self, scan: &Scan) -> Result<Segment> {
        let mut active = None;
        for info @ &FileInfo { header, seal } in &scan.segments {
            let end = info.used(scan.end);
            if header.number < scan.vouched.file() {
                continue;
            }
            let file = self.folder.file(Name::Data(header.number), Access::Write)?;
            let mut reader = Reader::open(self.folder, header.number, Some(header.salt))?;
            reader.offset = scan.vouched.max(header.start()).offset();
            let mut dirty = reader.offset < end;
            while reader.offset < end {
                let Some(frame) = reader.next()? else { return Err(reader.damage()) };
                file.write_at(frame.bytes, frame.at.offset())?;
            }
            if seal == 0 && !self.mark.is_some_and(|mark| mark.closed) {
                file.write_at(&[0; FRAME_HEADER], end)?;
                dirty = true;
            }
            if dirty {
                file.sync()?;
            }
            active = Some(Segment { header, file });
        }
        let name = Name::Data(scan.end.file());
        active.ok_or_else(|| self.folder.corrupt(name, 0, "the log has no active segment"))
    }
}

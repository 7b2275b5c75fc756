//! Making the next segment ready before the log needs it.

use std::sync::atomic::Ordering::Relaxed;

use super::Log;
use super::folder::{FIRST_ARCHIVE, Handle, Name};
use super::frame::FileHeader;
use super::space::{Claim, Space, full_if_no_space};
use super::tail::OVERHEAD;

use crate::{Error, Result};

/// Segments are filled and written in pieces of this size. After larger ones, the OS caches them in
/// larger units, which makes each small write that follows take twice as long.
const PIECE_BYTES: usize = 64 << 10;
const WRITE_BACK_BYTES: u32 = 256 << 10;

/// A segment that is open for writing.
pub(crate) struct Segment {
    pub header: FileHeader,
    pub file: Handle,
}

impl Segment {
    /// If a sync follows, the device gets the first pieces while the OS still copies the later ones.
    #[inline]
    pub fn write(&self, mut bytes: &[u8], mut offset: u32, sync_follows: bool) -> Result<()> {
        let mut sent = offset;
        while let piece = PIECE_BYTES - offset as usize % PIECE_BYTES
            && piece < bytes.len()
        {
            self.file.write_at(&bytes[..piece], offset)?;
            (bytes, offset) = (&bytes[piece..], offset + piece as u32);
            if sync_follows && offset - sent >= WRITE_BACK_BYTES {
                self.file.write_back(std::mem::replace(&mut sent, offset)..offset);
            }
        }
        self.file.write_at(bytes, offset)
    }

    /// Turns a spare or a new file into segment `number`, durably, with at least `size` bytes.
    ///
    /// A sync of blocks that were never written must also commit the file system's journal, so new
    /// space is zeroed first, for as long as `has_time` says that nobody is waiting for it.
    pub fn create(
        space: &Space,
        (number, size, salt): (u32, u64, u64),
        claim: Claim,
        has_time: impl Fn() -> bool,
    ) -> Result<Self> {
        if number >= FIRST_ARCHIVE {
            return Err(Error::Full);
        }
        let (spare, mut held) = space.take_spare(size);
        let mut create = || {
            let (mut file, had) = space.open(spare, held)?;
            held = had;
            if had < size {
                space.resize(&file, had, size, claim)?;
                held = size;
            }
            let header = FileHeader { number, size: held.min(u32::MAX.into()) as u32, salt };
            let zeros = vec![0; PIECE_BYTES];
            for offset in (had..held).step_by(PIECE_BYTES).take_while(|_| has_time()) {
                file.write_at(&zeros[..PIECE_BYTES.min((held - offset) as usize)], offset as u32)?;
                if (offset - had) % (1 << 20) == (1 << 20) - PIECE_BYTES as u64 {
                    file.sync()?;
                }
            }
            // The header is durable before the name is, so a segment without one is damage.
            file.write_at(&header.encode(), 0)?;
            file.sync()?;
            space.folder.rename(spare, Name::Data(number)).map_err(full_if_no_space)?;
            file.path = space.folder.path_of(Name::Data(number));
            space.recycled.fetch_add((had > 0).into(), Relaxed);
            Ok(Self { header, file })
        };
        let segment = create().inspect_err(|_| drop(space.recycle(spare, held)))?;
        space.folder.sync().inspect_err(|_| drop(space.remove(Name::Data(number), held)))?;
        Ok(segment)
    }
}

impl Log {
    /// Does the I/O after which [`Tail::make_fit`](super::Tail::make_fit) takes `bytes`, unless
    /// others use the room first. With `reserve`, also brings the reserve up to that index size.
    pub fn provide(&self, bytes: usize, claim: Claim, reserve: Option<u64>) -> Result<()> {
        if self.tail().is_far_ahead() {
            self.sync()?;
        }
        self.hurry();
        let mut rng = self.provision.lock();
        self.hurried.store(false, Relaxed);
        self.check()?;
        reserve.map_or(Ok(()), |index_bytes| self.space.hold_reserve(index_bytes))?;
        let too_small = {
            let mut tail = self.tail();
            if tail.fits_active(bytes) || tail.fits_next(bytes) {
                return Ok(());
            }
            tail.next.take()
        };
        if let Some(Segment { header, .. }) = too_small {
            self.space.recycle(Name::Data(header.number), header.size.into())?;
        }
        let usual = self.space.segment_bytes() / if claim == Claim::Growth { 1 } else { 4 };
        self.create_next(usual, OVERHEAD + bytes, claim, &mut rng, || false)
    }

    /// Says that a caller is waiting for the segment that is being made ready.
    pub fn hurry(&self) {
        self.hurried.store(true, Relaxed);
    }

    /// Makes the next segment ready ahead of time, if the log wants one. Says whether it did.
    pub fn provide_ahead(&self) -> Result<bool> {
        let mut rng = self.provision.lock();
        if self.check().is_err() || !self.tail().wants_next() {
            return Ok(false);
        }
        let has_time = || !self.hurried.load(Relaxed) && self.check().is_ok();
        let usual = self.space.segment_bytes();
        self.create_next(usual, OVERHEAD, Claim::Growth, &mut rng, has_time).map(|()| true)
    }

    fn create_next(
        &self,
        usual: u64,
        least: usize,
        claim: Claim,
        rng: &mut fastrand::Rng,
        has_time: impl Fn() -> bool,
    ) -> Result<()> {
        // The active segment cannot change meanwhile, as it has no successor.
        let number = self.tail().active.header.number + 1;
        let size = usual.max(least as u64);
        let next =
            Segment::create(&self.space, (number, size, FileHeader::salt(rng)), claim, has_time)?;
        self.tail().next = Some(next);
        Ok(())
    }
}

//! The end of the log, where records gather in memory until somebody writes them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed, Ordering::SeqCst};

use bincode::Encode;

use super::blob::{Blob, Parts};
use super::files::{FileInfo, Files};
use super::frame::{FILE_HEADER, FRAME_HEADER, SEAL, blank_seal};
use super::{Bells, Segment};
use crate::{Position, codec};

/// With more than this unsynced, appending waits for a sync.
const UNSYNCED_BYTES: u64 = 32 << 20;

/// The allocator would give the memory of such a frame back to the OS, and fault it in again.
const LARGE_FRAME: usize = 64 << 10;

/// A frame that has its place but has not been written. Its header is blank.
pub(super) struct Draft {
    pub at: Position,
    pub bytes: Vec<u8>,
    /// For a seal, the segment that follows it.
    pub next: Option<Arc<Segment>>,
    pub has_blobs: bool,
}

pub(crate) struct Tail {
    pub(super) active: Arc<Segment>,
    /// The active segment's successor, once it is ready.
    pub(super) next: Option<Segment>,
    asked_for_next: bool,
    end: Position,
    drafts: Vec<Draft>,
    /// The last draft still takes records.
    open: bool,
    /// What the last frame came to, if it was a small one that several calls may have shared.
    usual_bytes: usize,
    /// The bytes appended since the store was opened.
    appended: u64,
    synced_bytes: Arc<AtomicU64>,
    files: Arc<Files>,
    bells: Bells,
}

/// The room that a segment needs besides one frame's body.
pub(super) const OVERHEAD: usize = FILE_HEADER + FRAME_HEADER + SEAL;

impl Tail {
    pub(super) fn new(
        active: Arc<Segment>,
        end: Position,
        files: Arc<Files>,
        bells: Bells,
        synced_bytes: Arc<AtomicU64>,
    ) -> Self {
        let (next, asked_for_next, open, appended) = (None, false, false, 0);
        Self {
            active,
            next,
            asked_for_next,
            end,
            drafts: Vec::new(),
            open,
            usual_bytes: 0,
            appended,
            synced_bytes,
            files,
            bells,
        }
    }

    pub fn end(&self) -> Position {
        self.end
    }

    pub fn appended(&self) -> u64 {
        self.appended
    }

    pub(super) fn is_far_ahead(&self) -> bool {
        self.appended - self.synced_bytes.load(Relaxed) > UNSYNCED_BYTES
    }

    pub(super) fn fits_active(&self, bytes: usize) -> bool {
        let end = self.end.offset() as usize + FRAME_HEADER + bytes + SEAL;
        end <= self.active.header.size as usize
    }

    pub(super) fn fits_next(&self, bytes: usize) -> bool {
        self.next.as_ref().is_some_and(|next| OVERHEAD + bytes <= next.header.size as usize)
    }

    /// A small store takes no second segment until it is likely to need one.
    pub(super) fn wants_next(&self) -> bool {
        let size = self.active.header.size;
        self.next.is_none() && (size >= 1 << 20 || self.end.offset() >= size / 2)
    }

    /// Gets ready to append up to `bytes`, moving to the next segment if need be. Gives `false` if
    /// the caller must first call [`Log::provide`](super::Log::provide).
    pub fn make_fit(&mut self, bytes: usize) -> bool {
        if self.is_far_ahead() || !(self.fits_active(bytes) || self.fits_next(bytes)) {
            return false;
        }
        if !self.fits_active(bytes) {
            self.roll();
        }
        if !self.asked_for_next && self.wants_next() {
            self.asked_for_next = true;
            self.bells.provision.ring();
        }
        if self.wants_sync() {
            self.bells.sync.ring();
        }
        true
    }

    pub(super) fn wants_sync(&self) -> bool {
        self.appended - self.synced_bytes.load(Relaxed) > UNSYNCED_BYTES / 4
    }

    #[cold]
    fn roll(&mut self) {
        let Some(next) = self.next.take() else { return };
        if let Some(file) = self.files.get(self.end.file()) {
            file.seal.store(self.end.offset(), SeqCst);
        }
        self.files.add(FileInfo { header: next.header, seal: 0 });
        let bytes = blank_seal(next.header.salt);
        let at = std::mem::replace(&mut self.end, next.header.start());
        let segment = std::mem::replace(&mut self.active, Arc::new(next));
        // What is skipped counts too: it takes up the disk until the next checkpoint.
        self.appended += u64::from(segment.header.size - at.offset());
        self.drafts.push(Draft { at, bytes, next: Some(self.active.clone()), has_blobs: false });
        (self.open, self.asked_for_next) = (false, false);
    }

    /// Whether the next record will be the first of its frame.
    pub fn is_between_frames(&self) -> bool {
        !self.open
    }

    /// Ends the current frame, so that [`Tail::end`] is a place from which the log can be read.
    pub fn end_frame(&mut self) {
        self.open = false;
    }

    /// Opens a frame if none is open, and sets memory aside for `bytes` more in it.
    #[inline]
    pub fn expect(&mut self, bytes: usize) {
        match self.drafts.last_mut().filter(|_| self.open) {
            Some(draft) => draft.bytes.reserve(bytes),
            None => self.open_frame(bytes),
        }
    }

    fn open_frame(&mut self, expected: usize) {
        let size = self.usual_bytes.max(FRAME_HEADER + expected);
        let reused = (size >= LARGE_FRAME).then(|| self.files.cache.lock().reuse(size)).flatten();
        let mut bytes = reused.unwrap_or_else(|| Vec::with_capacity(size));
        bytes.extend_from_slice(&[0; FRAME_HEADER]);
        self.drafts.push(Draft { at: self.end, bytes, next: None, has_blobs: false });
        (self.open, self.end) = (true, self.end.plus(FRAME_HEADER));
        self.appended += FRAME_HEADER as u64;
    }

    /// Appends a record and the blob that follows it, if one does.
    #[inline]
    pub fn append(&mut self, record: &impl Encode, parts: Option<Parts>) -> Blob {
        if !self.open {
            self.open_frame(0);
        }
        let last = self.drafts.len() - 1;
        let draft = &mut self.drafts[last];
        codec::encode(record, &mut draft.bytes);
        draft.has_blobs |= parts.is_some();
        let blob = parts.map(|parts| parts.append(&mut draft.bytes, draft.at)).unwrap_or_default();
        let end = draft.at.plus(draft.bytes.len());
        debug_assert!(end.offset() as usize + SEAL <= self.active.header.size as usize);
        self.appended += end.0 - self.end.0;
        self.end = end;
        blob
    }

    /// Hands the drafts to the writer, in exchange for its empty list.
    pub(super) fn take(&mut self, drafts: &mut Vec<Draft>) {
        self.open = false;
        self.usual_bytes = self.drafts.last().map_or(0, |draft| draft.bytes.len()).min(8 << 10);
        std::mem::swap(&mut self.drafts, drafts);
    }
}

//! The bytes of the log that are kept in memory.
//!
//! A position is never used twice while a store is open, so what is cached cannot go stale.

use std::collections::VecDeque;
use std::sync::Arc;

use super::blob::Blob;
use crate::Position;

const RECENT_BYTES: usize = 8 << 20;
const RECENT_FRAMES: usize = 1024;
const AHEAD_WINDOWS: usize = 8;

/// Bytes of a file, with the position of the first.
pub(crate) type Window = (Position, Arc<Vec<u8>>);

#[derive(Default)]
pub(super) struct Cache {
    /// The latest frames with blobs, so that consumers who keep up never read the disk.
    recent: VecDeque<Window>,
    recent_bytes: usize,
    /// No blob of the log lies past this. Zero if the log is not being written.
    pub written: Position,
    ahead: VecDeque<Window>,
    pub last_read_end: Position,
}

impl Cache {
    pub fn remember(&mut self, at: Position, frame: Vec<u8>) {
        self.written = at.plus(frame.len());
        if frame.capacity() <= RECENT_BYTES {
            self.make_room(frame.capacity());
            self.recent_bytes += frame.capacity();
            self.recent.push_back((at, Arc::new(frame)));
        }
    }

    /// Forgets the oldest frames until one of `bytes` fits, and gives the last that it forgot.
    fn make_room(&mut self, bytes: usize) -> Option<Arc<Vec<u8>>> {
        let mut forgotten = None;
        while (self.recent_bytes + bytes > RECENT_BYTES || self.recent.len() >= RECENT_FRAMES)
            && let Some((_, oldest)) = self.recent.pop_front()
        {
            self.recent_bytes -= oldest.capacity();
            forgotten = Some(oldest);
        }
        forgotten
    }

    /// The memory of the frame that a new one of `bytes` would displace, if it suits.
    pub fn reuse(&mut self, bytes: usize) -> Option<Vec<u8>> {
        let oldest = (bytes <= RECENT_BYTES).then(|| self.make_room(bytes))??;
        let mut buffer = Arc::into_inner(oldest)?;
        buffer.clear();
        (bytes..2 * bytes).contains(&buffer.capacity()).then_some(buffer)
    }

    pub fn keep_ahead(&mut self, window: Window) {
        self.ahead.drain(..self.ahead.len().saturating_sub(AHEAD_WINDOWS - 1));
        self.ahead.push_back(window);
    }

    /// A window that holds `blob`, for a caller that wants `wanted` bytes in all.
    pub fn find(&self, blob: Blob, wanted: usize) -> Option<Window> {
        let after = match self.recent.back() {
            Some((at, _)) if *at <= blob.at => self.recent.len(),
            _ => self.recent.partition_point(|(at, _)| *at <= blob.at),
        };
        let recent = after.checked_sub(1).map(|index| &self.recent[index]);
        let mut windows = recent.into_iter().chain(self.ahead.iter().rev());
        windows.find_map(|window| share(window, blob, wanted))
    }
}

/// The largest window that a caller who wants this many bytes may keep in memory.
pub(super) fn most_shared(wanted: usize) -> usize {
    (wanted * 8).max(4096)
}

/// The window, or a copy of the blob if the window is too large to share.
pub(super) fn share(window: &Window, blob: Blob, wanted: usize) -> Option<Window> {
    let bytes = cut(window, blob)?;
    let large = window.1.capacity() > most_shared(wanted);
    Some(if large { (blob.at, Arc::new(bytes.to_vec())) } else { window.clone() })
}

#[inline]
pub(super) fn cut((at, bytes): &Window, blob: Blob) -> Option<&[u8]> {
    let start = usize::try_from(blob.at.0.checked_sub(at.0)?).ok()?;
    bytes.get(start..)?.get(..blob.shape.len())
}

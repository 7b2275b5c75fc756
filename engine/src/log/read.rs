//! Reading blobs, with as few system calls and copies as their order allows.
//!
//! A position is never used twice while a store is open, so what is cached cannot go stale.

use std::collections::VecDeque;
use std::sync::Arc;

use super::blob::{Blob, Loaded};
use super::files::{Files, Pins};
use crate::{Few, Position, Result};

const RECENT_BYTES: usize = 8 << 20;
const RECENT_FRAMES: usize = 1024;
/// Neighbouring blobs are fetched by one read of up to this size...
const WINDOW_BYTES: u64 = 256 << 10;
/// ...if no more than this lies between them.
const GAP_BYTES: u64 = 1 << 10;
/// A small read that follows the one before it fetches this much, for those that will follow it.
const AHEAD_BYTES: u64 = 64 << 10;
const AHEAD_WINDOWS: usize = 8;

/// Bytes of a file, with the position of the first.
type Window = (Position, Arc<Vec<u8>>);

#[derive(Default)]
pub(super) struct Cache {
    /// The latest frames with blobs, so that consumers who keep up never read the disk.
    recent: VecDeque<Window>,
    recent_bytes: usize,
    /// No blob of the log lies past this. Zero if the log is not being written.
    pub written: Position,
    ahead: VecDeque<Window>,
    last_read_end: Position,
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

    /// A window that holds `blob`, for a caller that wants `wanted` bytes in all.
    fn find(&self, blob: Blob, wanted: usize) -> Option<Window> {
        let after = match self.recent.back() {
            Some((at, _)) if *at <= blob.at => self.recent.len(),
            _ => self.recent.partition_point(|(at, _)| *at <= blob.at),
        };
        let recent = after.checked_sub(1).map(|index| &self.recent[index]);
        let mut windows = recent.into_iter().chain(self.ahead.iter().rev());
        windows.find_map(|window| share(window, blob, wanted))
    }
}

/// A small lease that is held for long must not keep a large window in memory, so it gets a copy.
fn share(window: &Window, blob: Blob, wanted: usize) -> Option<Window> {
    let range = range_in(window, blob)?;
    let large = window.1.capacity() > (wanted * 8).max(4096);
    Some(if large { (blob.at, Arc::new(window.1[range].to_vec())) } else { window.clone() })
}

impl Files {
    /// Reads blobs that have been written, if all of them are in memory.
    pub fn read_cached(&self, blobs: &[Blob]) -> Option<Few<Loaded>> {
        let wanted = wanted_bytes(blobs);
        slice(blobs, |rest| self.cache.lock().find(rest[0], wanted).ok_or(())).ok()
    }

    /// Reads blobs that have been written.
    pub fn read(&self, blobs: &[Blob], pins: &Pins) -> Result<Few<Loaded>> {
        let wanted = wanted_bytes(blobs);
        slice(blobs, |rest| {
            let cached = self.cache.lock().find(rest[0], wanted);
            cached.map_or_else(|| self.read_window(rest, pins, wanted), Ok)
        })
    }

    /// Reads any number of blobs in bounded memory, and hands each to `visit` with its tag.
    pub fn read_each<T>(
        &self,
        blobs: impl Iterator<Item = (T, Blob)>,
        pins: &Pins,
        mut visit: impl FnMut(T, Blob, Loaded) -> Result<()>,
    ) -> Result<()> {
        let mut rest = blobs.peekable();
        while rest.peek().is_some() {
            let mut bytes = 0;
            let next = || {
                rest.next_if(|_| bytes < WINDOW_BYTES)
                    .inspect(|(_, blob)| bytes += blob.shape.len() as u64 + 64)
            };
            let (tags, blobs): (Vec<_>, Vec<_>) = std::iter::from_fn(next).unzip();
            for (tag, stored) in tags.into_iter().zip(self.read(&blobs, pins)?) {
                visit(tag, stored.blob, stored)?;
            }
        }
        Ok(())
    }

    fn read_window(&self, blobs: &[Blob], pins: &Pins, wanted: usize) -> Result<Window> {
        let first = blobs[0];
        let found = pins.binary_search_by_key(&first.at.file(), |file| file.header.number);
        let file = found.ok().map(|index| &pins[index]);
        let limit = Position::new(first.at.file(), file.map_or(0, |file| file.header.size));
        let Some(file) = file.filter(|_| first.end() <= limit) else {
            return Ok((first.at, Arc::default()));
        };
        let follows = |end: Position, next: &Blob| next.at >= end && next.at.0 - end.0 <= GAP_BYTES;
        let mut end = first.end();
        for next in &blobs[1..] {
            if !follows(end, next) || next.end() > limit || next.end().0 - first.at.0 > WINDOW_BYTES
            {
                break;
            }
            end = next.end();
        }
        let mut cache = self.cache.lock();
        let sequential =
            cache.last_read_end.0.abs_diff(first.at.0) <= GAP_BYTES + first.shape.len() as u64;
        let ahead = sequential && end.0 - first.at.0 <= AHEAD_BYTES / 8;
        if ahead {
            // The log may yet change past its last blob. Archives, which sort after it, never do.
            let settled = if first.at <= cache.written { cache.written } else { limit };
            end = end.max(first.at.plus(AHEAD_BYTES as usize).min(limit).min(settled));
        }
        cache.last_read_end = end;
        drop(cache);
        let mut buffer = vec![0; (end.0 - first.at.0) as usize];
        self.handle(file)?.read_at(&mut buffer, first.at.offset())?;
        let window = (first.at, Arc::new(buffer));
        if ahead {
            let windows = &mut self.cache.lock().ahead;
            windows.drain(..windows.len().saturating_sub(AHEAD_WINDOWS - 1));
            windows.push_back(window.clone());
        }
        Ok(share(&window, first, wanted).unwrap_or(window))
    }
}

fn wanted_bytes(blobs: &[Blob]) -> usize {
    blobs.iter().map(|blob| blob.shape.len()).sum()
}

fn range_in((at, bytes): &Window, blob: Blob) -> Option<std::ops::Range<usize>> {
    let start = usize::try_from(blob.at.0.checked_sub(at.0)?).ok()?;
    let end = start.checked_add(blob.shape.len())?;
    (end <= bytes.len()).then_some(start..end)
}

/// Cuts each blob from a window, and calls `fetch` with the blobs that are left when the current
/// window does not hold the next.
fn slice<E>(
    blobs: &[Blob],
    mut fetch: impl FnMut(&[Blob]) -> Result<Window, E>,
) -> Result<Few<Loaded>, E> {
    let mut loaded = Few::with_capacity(blobs.len());
    while let Some(&blob) = blobs.get(loaded.len()) {
        let (mut blob, rest) = (blob, &blobs[loaded.len()..]);
        let window = fetch(rest)?;
        let mut range = range_in(&window, blob).unwrap_or_default();
        for &next in &rest[1..] {
            let Some(next_range) = range_in(&window, next) else { break };
            loaded.push(Loaded { blob, buffer: window.1.clone(), range });
            (blob, range) = (next, next_range);
        }
        loaded.push(Loaded { blob, buffer: window.1, range });
    }
    Ok(loaded)
}

//! Reading blobs, with as few system calls and copies as their order allows.

use std::sync::Arc;

use super::blob::{Blob, Loaded};
use super::cache::{Window, cut, most_shared, share};
use super::files::{Files, Pins};
use crate::{Few, Position, Result};

/// Neighbouring blobs are fetched by one read of up to this size...
const WINDOW_BYTES: u64 = 256 << 10;
/// ...if no more than this lies between them.
const GAP_BYTES: u64 = 1 << 10;
/// A small read that follows the one before it fetches this much, for those that will follow it.
const AHEAD_BYTES: u64 = 64 << 10;

/// Blobs to read and, once they are read, their bytes.
#[derive(Default)]
pub(crate) struct Loads {
    pub blobs: Few<Blob>,
    /// In order, each with the number of the blobs that it holds.
    pub windows: Few<(Window, usize)>,
}

impl Loads {
    pub fn of(blobs: impl IntoIterator<Item = Blob>) -> Self {
        Self { blobs: blobs.into_iter().collect(), windows: Few::new() }
    }

    pub fn iter(&self) -> impl Iterator<Item = Loaded<'_>> {
        let mut rest = &self.blobs[..];
        self.windows.iter().flat_map(move |(window, count)| {
            let run = rest.split_off(..*count).unwrap_or_default();
            run.iter().map(move |blob| Loaded::cut(window, *blob))
        })
    }

    /// Asks `fetch` for a window with the first of the blobs that are left, until none are. It also
    /// gets the bytes of all the blobs.
    fn fill<E>(&mut self, fetch: impl Fn(&[Blob], usize) -> Result<Window, E>) -> Result<(), E> {
        let wanted = self.blobs.iter().map(|blob| blob.shape.len()).sum();
        let mut done = self.windows.iter().map(|(_, count)| count).sum();
        while let rest @ [_, later @ ..] = &self.blobs[done..] {
            let window = fetch(rest, wanted)?;
            let count = 1 + later.iter().map_while(|blob| cut(&window, *blob)).count();
            self.windows.push((window, count));
            done += count;
        }
        Ok(())
    }
}

impl<'a> Loaded<'a> {
    #[inline]
    pub fn cut(window: &'a Window, blob: Blob) -> Self {
        Self { blob, bytes: cut(window, blob).unwrap_or_default() }
    }
}

impl Files {
    /// Reads blobs that have been written, as far as they are in memory. Says whether all were.
    pub fn read_cached(&self, loads: &mut Loads) -> bool {
        loads.fill(|rest, wanted| self.cache.lock().find(rest[0], wanted).ok_or(())).is_ok()
    }

    /// Reads blobs that have been written.
    pub fn read(&self, loads: &mut Loads, pins: &Pins) -> Result<()> {
        loads.fill(|rest, wanted| {
            let cached = self.cache.lock().find(rest[0], wanted);
            cached.map_or_else(|| self.read_window(rest, pins, wanted), Ok)
        })
    }

    /// Reads any number of blobs in bounded memory, and hands each to `visit` with its tag.
    pub fn read_each<T>(
        &self,
        blobs: impl Iterator<Item = (T, Blob)>,
        pins: &Pins,
        mut visit: impl FnMut(T, Loaded) -> Result<()>,
    ) -> Result<()> {
        let mut rest = blobs.peekable();
        while rest.peek().is_some() {
            let mut bytes = 0;
            let next = || {
                rest.next_if(|_| bytes < WINDOW_BYTES)
                    .inspect(|(_, blob)| bytes += blob.shape.len() as u64 + 64)
            };
            let (tags, blobs): (Vec<_>, Vec<_>) = std::iter::from_fn(next).unzip();
            let mut loads = Loads::of(blobs);
            self.read(&mut loads, pins)?;
            for (tag, stored) in tags.into_iter().zip(loads.iter()) {
                visit(tag, stored)?;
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
        let (mut end, most) = (first.end(), WINDOW_BYTES.min(most_shared(wanted) as u64));
        for next in &blobs[1..] {
            if !follows(end, next) || next.end() > limit || next.end().0 - first.at.0 > most {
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
            self.cache.lock().keep_ahead(window.clone());
        }
        Ok(share(&window, first, wanted).unwrap_or(window))
    }
}

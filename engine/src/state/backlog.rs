//! A queue's plain messages, which have no options and no past, at a few bytes each.
//!
//! They are packed in id order into chunks that never change, so a checkpoint shares them.

use std::collections::VecDeque;
use std::sync::Arc;

use super::rows::Rows;
use crate::log::blob::{Blob, Shape};
use crate::time::Time;
use crate::{MessageId, Position};

const CHUNK: u32 = 512;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Slot {
    pub id: MessageId,
    pub blob: Blob,
    pub enqueued: Time,
}

/// What packing or unpacking remembers of the slot before.
#[derive(Clone, Copy, Default)]
pub(super) struct Before(Slot);

impl Before {
    /// A slot as its distances from the one before, which stay the same under steady traffic.
    #[inline(always)]
    pub fn columns(&mut self, slot: Slot) -> [u64; 5] {
        let before = std::mem::replace(&mut self.0, slot);
        [
            slot.id.0.wrapping_sub(before.id.0),
            slot.blob.at.0.wrapping_sub(before.blob.end().0),
            slot.blob.shape.envelope.into(),
            slot.blob.shape.body.into(),
            slot.enqueued.0,
        ]
    }

    #[inline(always)]
    pub fn slot(&mut self, [id, at, envelope, body, enqueued]: [u64; 5]) -> Slot {
        let shape = Shape { envelope: envelope as u32, body: body as u32 };
        let slot = Slot {
            id: MessageId(self.0.id.0.wrapping_add(id)),
            blob: Blob { at: Position(self.0.blob.end().0.wrapping_add(at)), shape },
            enqueued: Time(enqueued),
        };
        self.0 = slot;
        slot
    }
}

/// A place in packed bytes.
#[derive(Clone, Copy, Default)]
struct Cursor {
    offset: usize,
    rows: Rows<5>,
    before: Before,
}

impl Cursor {
    #[inline(always)]
    fn next(&mut self, bytes: &[u8]) -> Option<Slot> {
        let mut rest = bytes.get(self.offset..)?;
        let columns = self.rows.unpack(&mut rest)?;
        self.offset = bytes.len() - rest.len();
        Some(self.before.slot(columns))
    }

    fn slots(mut self, bytes: &[u8]) -> impl Iterator<Item = Slot> {
        std::iter::from_fn(move || self.next(bytes))
    }
}

#[derive(Clone)]
struct Chunk {
    last: MessageId,
    bytes: Arc<[u8]>,
}

#[derive(Clone, Default)]
struct Packer {
    bytes: Vec<u8>,
    count: u32,
    rows: Rows<5>,
    before: Before,
}

impl Packer {
    #[inline(always)]
    fn push(&mut self, slot: Slot) {
        self.rows.pack(self.before.columns(slot), &mut self.bytes);
        self.count += 1;
    }

    fn finish(&mut self) -> Option<Chunk> {
        let chunk = Chunk { last: self.before.0.id, bytes: self.bytes.as_slice().into() };
        self.bytes.clear();
        (self.rows, self.before) = Default::default();
        (std::mem::take(&mut self.count) > 0).then_some(chunk)
    }

    fn chunk(slots: impl Iterator<Item = Slot>) -> Option<Chunk> {
        let mut packer = Self::default();
        slots.for_each(|slot| packer.push(slot));
        packer.finish()
    }
}

/// In order: `front`, the first chunk from `cursor` on, the other chunks, then `open`.
#[derive(Clone, Default)]
pub(crate) struct Backlog {
    /// `None` only if the backlog is empty.
    front: Option<Slot>,
    cursor: Cursor,
    chunks: VecDeque<Chunk>,
    open: Packer,
    /// The last slot that was pushed.
    pub back: Slot,
    pub len: u64,
    pub body_bytes: u64,
    pub stored_bytes: u64,
}

impl Backlog {
    pub fn front(&self) -> Option<&Slot> {
        self.front.as_ref()
    }

    #[inline]
    pub fn takes(&self, id: MessageId) -> bool {
        self.len == 0 || id > self.back.id
    }

    #[inline]
    fn count_in(&mut self, slot: Slot) {
        self.back = slot;
        self.len += 1;
        self.body_bytes += u64::from(slot.blob.shape.body);
        self.stored_bytes += slot.blob.shape.len() as u64;
    }

    #[inline]
    fn count_out(&mut self, slot: Slot) -> Slot {
        self.len -= 1;
        self.body_bytes -= u64::from(slot.blob.shape.body);
        self.stored_bytes -= slot.blob.shape.len() as u64;
        slot
    }

    /// Adds a slot that the backlog [takes](Self::takes).
    #[inline(always)]
    pub fn push(&mut self, slot: Slot) {
        self.count_in(slot);
        if self.front.is_none() {
            return self.front = Some(slot);
        }
        self.open.push(slot);
        if self.open.count == CHUNK {
            self.chunks.extend(self.open.finish());
        }
    }

    /// Moves the next slot into `front`.
    #[inline]
    fn advance(&mut self) {
        loop {
            if self.chunks.is_empty() && self.open.count > 0 {
                self.chunks.extend(self.open.finish());
            }
            let Some(chunk) = self.chunks.front() else { return self.front = None };
            self.front = self.cursor.next(&chunk.bytes);
            if self.front.is_some() {
                return;
            }
            self.chunks.pop_front();
            self.cursor = Cursor::default();
        }
    }

    /// The slots whose id is `from` or higher.
    #[inline]
    pub fn iter_from(&self, from: MessageId) -> impl Iterator<Item = Slot> {
        let mut front = self.front.filter(|slot| slot.id >= from);
        let mut index = self.chunks.partition_point(|chunk| chunk.last < from);
        let mut cursor = if index == 0 { self.cursor } else { Cursor::default() };
        let mut packed = move || loop {
            let chunk = self.chunks.get(index);
            match cursor.next(chunk.map_or(&self.open.bytes, |chunk| &chunk.bytes)) {
                Some(slot) if slot.id < from => {}
                None if chunk.is_some() => (index, cursor) = (index + 1, Cursor::default()),
                slot => return slot,
            }
        };
        std::iter::from_fn(move || front.take().or_else(&mut packed))
    }

    pub fn get(&self, id: MessageId) -> Option<Slot> {
        let front = self.front?;
        if front.id == id {
            return Some(front);
        }
        let in_range = (front.id..=self.back.id).contains(&id);
        in_range.then(|| self.iter_from(id).next())?.filter(|slot| slot.id == id)
    }

    /// Removes the first slot, if it has this id.
    #[inline(always)]
    pub fn remove_front(&mut self, id: MessageId) -> Option<Slot> {
        let front = self.front.filter(|front| front.id == id)?;
        self.advance();
        Some(self.count_out(front))
    }

    pub fn remove(&mut self, id: MessageId) -> Option<Slot> {
        if let Some(front) = self.remove_front(id) {
            return Some(front);
        }
        let slot = self.get(id)?;
        self.rewrite(&[id], |slot| (slot.id != id).then_some(slot));
        Some(self.count_out(slot))
    }

    /// Removes the slots among `ids` with one pass over each chunk, and gives their ids in order.
    /// It leaves the front, and a run that starts there, as those go fastest one by one.
    pub fn remove_behind_front(&mut self, ids: impl Iterator<Item = MessageId>) -> Vec<MessageId> {
        let Some(front) = self.front else { return Vec::new() };
        let mut ids: Vec<_> = ids.filter(|id| (front.id..=self.back.id).contains(id)).collect();
        ids.sort_unstable();
        let dense =
            self.iter_from(front.id).map(|slot| slot.id).take(ids.len()).eq(ids.iter().copied());
        let mut removed = Vec::new();
        self.rewrite(if dense { &[] } else { &ids }, |slot| match ids.binary_search(&slot.id) {
            Ok(_) => {
                removed.push(slot);
                None
            }
            Err(_) => Some(slot),
        });
        removed.into_iter().map(|slot| self.count_out(slot).id).collect()
    }

    /// Points the slots among `ids`, which are sorted, to the places that `moved` gives.
    pub fn relocate(&mut self, ids: &[MessageId], moved: impl Fn(&Slot) -> Position) {
        let relocate = |slot: Slot| Slot { blob: Blob { at: moved(&slot), ..slot.blob }, ..slot };
        self.front = self.front.map(relocate);
        self.rewrite(ids, |slot| Some(relocate(slot)));
    }

    /// Packs again every chunk that may hold one of `ids`, which are sorted. `front` is left alone.
    fn rewrite(&mut self, mut ids: &[MessageId], mut edit: impl FnMut(Slot) -> Option<Slot>) {
        while let Some(first) = ids.first() {
            let index = self.chunks.partition_point(|chunk| chunk.last < *first);
            let Some(old) = self.chunks.get(index).cloned() else {
                let old = std::mem::take(&mut self.open).bytes;
                return Cursor::default()
                    .slots(&old)
                    .filter_map(edit)
                    .for_each(|slot| self.open.push(slot));
            };
            let cursor =
                if index == 0 { std::mem::take(&mut self.cursor) } else { Cursor::default() };
            match Packer::chunk(cursor.slots(&old.bytes).filter_map(&mut edit)) {
                Some(chunk) => self.chunks[index] = chunk,
                None => drop(self.chunks.remove(index)),
            }
            ids = &ids[ids.partition_point(|id| *id <= old.last)..];
        }
    }

    /// The backlog as packed chunks, for a checkpoint.
    pub fn packed(&self) -> impl Iterator<Item = Arc<[u8]>> {
        let begun =
            self.chunks.front().into_iter().flat_map(|chunk| self.cursor.slots(&chunk.bytes));
        let first = Packer::chunk(self.front.into_iter().chain(begun));
        let rest = self.chunks.iter().skip(1).cloned().chain(self.open.clone().finish());
        first.into_iter().chain(rest).map(|chunk| chunk.bytes)
    }

    /// Appends a chunk of a checkpoint. Gives `None` if it is malformed or out of order.
    pub fn load(&mut self, bytes: Arc<[u8]>) -> Option<()> {
        let mut cursor = Cursor::default();
        for _ in 0..=CHUNK {
            let Some(slot) = cursor.next(&bytes) else { break };
            self.takes(slot.id).then(|| self.count_in(slot))?;
        }
        (cursor.offset == bytes.len() && cursor.offset > 0).then_some(())?;
        self.chunks.push_back(Chunk { last: self.back.id, bytes });
        if self.front.is_none() {
            self.advance();
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn behaves_as_a_list_through_removal_relocation_and_reloading() {
        for seed in 0..10 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut backlog, mut plain, mut id) = (Backlog::default(), Vec::<Slot>::new(), 0);
            for _ in 0..120 {
                let some = MessageId(rng.u64(..=id));
                match rng.u8(..6) {
                    0 | 1 => (0..rng.u32(..400)).for_each(|_| {
                        id += rng.u64(1..3);
                        let shape = Shape { envelope: rng.u32(..2), body: rng.u32(..) };
                        let blob = Blob { at: Position(rng.u64(..)), shape };
                        plain.push(Slot { id: MessageId(id), blob, enqueued: Time(rng.u64(..9)) });
                        backlog.push(plain[plain.len() - 1]);
                    }),
                    2 => plain.drain(..rng.usize(..=plain.len())).for_each(|slot| {
                        assert_eq!(backlog.remove(slot.id), Some(slot), "seed {seed}");
                    }),
                    3 => {
                        let place = plain.iter().position(|slot| slot.id == some);
                        assert_eq!(backlog.remove(some), place.map(|at| plain.remove(at)));
                    }
                    4 => {
                        let ids: Vec<_> = (some.0..some.0 + 1500)
                            .step_by(rng.usize(1..700))
                            .map(MessageId)
                            .collect();
                        let moved =
                            |s: &Slot| if ids.contains(&s.id) { Position(7) } else { s.blob.at };
                        backlog.relocate(&ids, moved);
                        plain.iter_mut().for_each(|slot| slot.blob.at = moved(slot));
                        let gone = backlog.remove_behind_front(ids.iter().copied().skip(1));
                        assert!(gone.iter().all(|id| ids.contains(id)), "seed {seed}");
                        plain.retain(|slot| !gone.contains(&slot.id));
                    }
                    _ => {
                        let old = std::mem::take(&mut backlog);
                        old.packed().for_each(|chunk| backlog.load(chunk).unwrap());
                    }
                }
                let expected = plain.iter().copied().filter(|slot| slot.id >= some);
                assert!(backlog.iter_from(some).eq(expected), "seed {seed}");
                assert_eq!(backlog.len, plain.len() as u64, "seed {seed}");
            }
        }
    }
}

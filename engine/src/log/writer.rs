//! Getting drafts to the OS, in order.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::frame::{FrameHeader, Stamp};
use super::tail::Draft;
use super::{Log, Segment};
use crate::{Few, Position, Result};

pub(super) struct Writer {
    /// The segment to which the next draft goes.
    segment: Arc<Segment>,
    /// The segments written to since the last sync began.
    dirty: Few<Arc<Segment>>,
    drafts: Vec<Draft>,
    appended: u64,
}

/// What has been written and awaits a sync.
pub(super) struct Unsynced {
    pub segments: Few<Arc<Segment>>,
    pub end: Position,
    /// [`Tail::appended`](super::Tail::appended) at that end.
    pub appended: u64,
}

impl Writer {
    pub fn new(segment: Arc<Segment>) -> Self {
        Self { segment, dirty: Few::new(), drafts: Vec::new(), appended: 0 }
    }
}

impl Log {
    /// Writes all that was appended, unless somebody else gets as far as `target` first.
    pub(super) fn write_up_to(&self, target: Position) -> Result<()> {
        let mut writer = self.writer.lock();
        if self.written() >= target {
            return Ok(());
        }
        self.guarded(|| self.write(&mut writer, false))
    }

    /// Writes all that was appended, for a caller that will sync it.
    pub(super) fn write_for_sync(&self) -> Result<Unsynced> {
        let mut writer = self.writer.lock();
        // The log must stop before the next writer gets the lock, or it would write on.
        self.guarded(|| self.write(&mut writer, true))?;
        let segments = std::mem::take(&mut writer.dirty);
        Ok(Unsynced { segments, end: self.written(), appended: writer.appended })
    }

    fn write(&self, writer: &mut Writer, sync_follows: bool) -> Result<()> {
        let Writer { segment, dirty, drafts, appended } = writer;
        let mut tail = self.tail();
        // Checked under the lock, as a change that went wrong stops the log before it lets go.
        self.check()?;
        tail.take(drafts);
        let end = tail.end();
        *appended = tail.appended();
        drop(tail);
        drafts.reverse();
        while let Some(Draft { at, mut bytes, next, has_blobs }) = drafts.pop() {
            let stamp =
                Stamp { epoch: self.epoch(), durable: self.durable(), seal: next.is_some() };
            FrameHeader::write(&mut bytes, &segment.header, at.offset(), stamp);
            segment.write(&bytes, at.offset(), sync_follows)?;
            if has_blobs {
                self.files.cache.lock().remember(at, bytes);
            }
            if !dirty.last().is_some_and(|last| Arc::ptr_eq(last, segment)) {
                dirty.push(segment.clone());
            }
            if let Some(next) = next {
                *segment = next;
            }
        }
        self.written.store(end.0, SeqCst);
        Ok(())
    }
}

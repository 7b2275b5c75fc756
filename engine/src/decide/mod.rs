//! Deciding what a call does, and putting it on record.
//!
//! A [`Change`] lives while the store's lock is held and does no I/O. Every command has the same
//! shape: look at the state, [`require`](Change::require) room in the log, then
//! [`record`](Change::record) transitions, which cannot fail. So a command that stops has changed
//! nothing, and the records between two requirements reach the disk as one.

mod deadlines;
mod enqueue;
mod forward;
mod import;
mod lease;
mod topology;

use std::sync::Arc;
use std::task::Waker;

use crate::ids::{QueueId, QueueRef};
use crate::limits::LEASE_BATCH;
use crate::log::Tail;
use crate::log::blob::{Blob, Parts};
use crate::log::space::Space;
use crate::state::State;
use crate::state::queue::{Moment, Queue};
use crate::state::record::{Event, FRAME_IDS, RECORD_BYTES, Record};
use crate::time::{Now, Time};
use crate::{Error, MessageId, Position, Reason};
pub(crate) use deadlines::STEP;
pub(crate) use enqueue::{Rules, To};
pub(crate) use forward::Letter;
pub(crate) use import::Imported;
pub(crate) use lease::{LeaseTerms, settle_bytes};

/// Why a command stopped.
pub(crate) enum Halt {
    Error(Error),
    /// It can be tried again once the log has been given this.
    Room(Need),
}

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Need {
    pub bytes: usize,
    /// It adds to the store, so it must not eat into the reserve.
    pub grows: bool,
    /// What the index needs of the reserve, once the command is done.
    pub reserve: u64,
}

/// What deciding keeps from one change to the next, besides the state.
pub(crate) struct Session {
    pub rng: fastrand::Rng,
    /// The serial of the next lease.
    pub serial: u64,
    /// Calls return before their records are durable, so ids must come from a durable block.
    pub reserves_ids: bool,
    /// The end of the record that reserved the current block.
    pub ids_reserved_at: Position,
    /// The ids that the lists in the open frame name. No command adds more than a lease can.
    pub frame_ids: usize,
    /// The queues that the current change has touched.
    pub touched: Vec<QueueId>,
}

/// What a change leaves for its caller to do.
#[derive(Default)]
pub(crate) struct Aftermath {
    /// For tracing, which must not run under the lock.
    pub deaths: Vec<(Arc<str>, MessageId, Reason)>,
    /// The consumers to call.
    pub wakers: Vec<Waker>,
    /// The queues that it left with letters to forward, or over a bound.
    pub behind: Vec<QueueId>,
    /// It recorded something that no caller waits for.
    pub unattended: bool,
    /// How many messages it may have left to be forwarded, or pushed over a bound.
    pub owed: usize,
    pub made_outbound: bool,
    /// The state refused a record, so it and the log no longer agree.
    pub fault: Option<&'static str>,
}

pub(crate) struct Change<'a> {
    pub state: &'a mut State,
    pub session: &'a mut Session,
    pub tail: &'a mut Tail,
    pub space: &'a Space,
    pub now: Now,
    pub time: Time,
    pub aftermath: Aftermath,
}

/// A checkpoint is written while the one before it still exists.
pub(crate) fn reserve_for(index_bytes: u64) -> u64 {
    2 * index_bytes
}

const ID_BLOCK: u64 = 1 << 20;

impl Change<'_> {
    #[inline]
    pub fn queue(&self, queue: &QueueRef) -> Result<&Queue, Error> {
        self.state.queue(queue.id).ok_or_else(|| queue.missing())
    }

    /// Secures `bytes` of log for work that drains the store or keeps it in order.
    #[inline]
    pub fn require(&mut self, bytes: usize) -> Result<(), Halt> {
        self.secure(Need { bytes, grows: false, reserve: reserve_for(self.state.index_bytes) })
    }

    /// Secures `bytes` of log for work that adds `index_bytes` to the index.
    #[inline]
    fn require_growth(&mut self, bytes: usize, index_bytes: u64) -> Result<(), Halt> {
        crate::error::at_most("commit", bytes, i32::MAX as usize - (1 << 20))?;
        let reserve = reserve_for(self.state.index_bytes + index_bytes);
        self.secure(Need { bytes, grows: true, reserve })
    }

    fn secure(&mut self, mut need: Need) -> Result<(), Halt> {
        // For the time and a block of ids; and to leave room for a frame with a step of the clock,
        // which is noticed at moments when nobody can wait for a segment.
        need.bytes += RECORD_BYTES + 2 * RECORD_BYTES;
        self.secure_exactly(need)
    }

    fn secure_exactly(&mut self, need: Need) -> Result<(), Halt> {
        let short = need.grows && self.space.reserve_percent(need.reserve) < 100;
        if short || !self.tail.make_fit(need.bytes) {
            return Err(Halt::Room(need));
        }
        if self.session.frame_ids + LEASE_BATCH > FRAME_IDS {
            self.tail.end_frame();
        }
        let first = self.tail.is_between_frames();
        self.session.frame_ids *= usize::from(!first);
        self.tail.expect(need.bytes);
        if first || self.state.now != self.time {
            self.record(&Record::Time(self.time), None);
        }
        Ok(())
    }

    /// Appends a record, with the blob that follows it, and carries it out.
    #[inline(always)]
    fn record(&mut self, record: &Record, parts: Option<Parts>) -> Blob {
        debug_assert_eq!(record.shape(), parts.map(|parts| parts.shape()));
        self.session.frame_ids += record.listed_ids();
        let blob = self.tail.append(record, parts);
        if let Err(fault) = self.state.apply(record, blob.at, self.tail.end()) {
            self.aftermath.fault = Some(fault);
        }
        blob
    }

    #[inline(always)]
    pub fn event(&mut self, queue: QueueId, event: Event, parts: Option<Parts>) -> Blob {
        self.touch(queue);
        self.record(&Record::Queue(queue, event), parts)
    }

    #[inline]
    pub fn touch(&mut self, queue: QueueId) {
        if self.session.touched.last() != Some(&queue) {
            self.session.touched.push(queue);
        }
    }

    fn moment(&self) -> Moment {
        Moment { now: self.time, end: self.tail.end() }
    }

    /// Makes sure that no id below `limit` can be used again, whatever a power cut takes.
    fn reserve_ids(&mut self, limit: u64) {
        if self.session.reserves_ids && limit > self.state.id_limit {
            self.record(&Record::IdLimit(limit + ID_BLOCK), None);
            self.session.ids_reserved_at = self.tail.end();
        }
    }

    /// Goes on from `next_id`, if that is higher.
    pub fn skip_ids(&mut self, next_id: u64) -> Result<(), Halt> {
        self.limit_ids(next_id.max(self.state.next_id))?;
        self.state.next_id = self.state.id_limit;
        Ok(())
    }

    /// Sets the id below which none will be used. Lowering it gives back the rest of a block.
    pub fn limit_ids(&mut self, limit: u64) -> Result<(), Halt> {
        self.require(0)?;
        self.record(&Record::IdLimit(limit), None);
        Ok(())
    }
}

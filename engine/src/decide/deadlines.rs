//! Meeting deadlines, a bounded step at a time.

use super::{Change, Halt, Need};
use crate::ids::QueueId;
use crate::state::due::Due;
use crate::state::entry::{Ending, Entry, Hold, Note, Phase};
use crate::state::record::{RECORD_BYTES, Record, Removal, Return};
use crate::time::Time;
use crate::{MessageId, Reason};

/// The most messages that a long job handles while it holds the lock.
pub(crate) const STEP: usize = 256;

impl Change<'_> {
    /// Does up to [`STEP`] of the things that are due in a queue, and says how many.
    #[inline]
    pub fn tick(&mut self, queue: QueueId) -> Result<usize, Halt> {
        if self.state.queue(queue).is_none_or(|queue| queue.scheduled > self.time) {
            return Ok(0);
        }
        self.meet_some(queue)
    }

    fn meet_some(&mut self, queue: QueueId) -> Result<usize, Halt> {
        self.touch(queue);
        let mut done = 0;
        while done < STEP
            && let Some((due, id)) = self.state.queue(queue).and_then(|q| q.next_due(self.time))
        {
            self.meet(queue, id, due)?;
            done += 1;
        }
        self.state.schedule(queue, true);
        Ok(done)
    }

    fn meet(&mut self, queue: QueueId, id: MessageId, due: Due) -> Result<(), Halt> {
        let moment = self.moment();
        if !matches!(due, Due::Delay | Due::Key) {
            self.require(RECORD_BYTES)?;
            self.aftermath.unattended = true;
            self.aftermath.owed += 1;
        }
        match due {
            Due::Delay => drop(self.state.edit(queue, |queue| queue.end_delay(id, moment))),
            Due::Key => drop(self.state.edit(queue, |queue| queue.keys.remove(id))),
            Due::Lease => self.end_lease(queue, id),
            Due::Ttl => self.kill(queue, id, Reason::TtlExpired, (Note::None, None)),
            Due::Overflow => self.kill(queue, id, Reason::Overflow, (Note::None, None)),
            Due::Cap => self.remove(queue, [id].into_iter().collect(), Removal::Dropped),
        }
        Ok(())
    }

    fn end_lease(&mut self, queue: QueueId, id: MessageId) {
        let entry = self.state.queue(queue).and_then(|queue| queue.get(id));
        let Some(Entry { phase: Phase::Leased(hold), at, attempts, .. }) = entry else { return };
        let note = match hold {
            Hold::Owned | Hold::Detached => Note::Expired,
            Hold::Ended(Ending::Dropped) => Note::Dropped,
            Hold::Ended(Ending::Panicked) => Note::Panicked,
            Hold::Ended(Ending::Crashed) => Note::Crashed,
            Hold::Ended(Ending::Released) => {
                return self.give_back(queue, id, Time::ALWAYS, Return::Released);
            }
            Hold::Ended(Ending::Undelivered) => {
                return self.give_back(queue, id, Time::ALWAYS, Return::Undelivered);
            }
        };
        self.fail(queue, id, attempts, Some(at), (note, None));
    }

    /// Keeps running leases at their length after the wall clock was stepped.
    pub fn follow_clock(&mut self, step_ms: i64) {
        if self.state.queues.values().all(|queue| queue.index.leased == 0) {
            return;
        }
        if self.secure_exactly(Need { bytes: RECORD_BYTES, grows: false, reserve: 0 }).is_ok() {
            self.aftermath.unattended = true;
            self.record(&Record::ClockStep(step_ms), None);
        } else {
            // Without the record, a detached lease follows the wall clock across a restart.
            let end = self.tail.end();
            self.aftermath.fault = self.state.apply(&Record::ClockStep(step_ms), end, end).err();
        }
    }
}

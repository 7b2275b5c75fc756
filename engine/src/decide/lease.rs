//! Starting, extending and ending leases.

use std::time::Duration;

use super::{Change, Halt, reserve_for};
use crate::ids::{QueueId, QueueRef};
use crate::limits::ERROR_BYTES;
use crate::log::blob::Parts;
use crate::state::entry::{Ending, Entry, Hold, Note, Phase};
use crate::state::record::{Event, Ids, RECORD_BYTES, Removal, Return};
use crate::time::{self, Time};
use crate::{Error, Few, MessageId, Outcome, Position, Reason, Token};

/// An error for a record, with the blob that follows it.
pub(super) type Remark<'a> = (Note, Option<Parts<'a>>);

#[derive(Clone, Copy)]
pub(crate) struct LeaseTerms {
    pub max: usize,
    /// No more messages are taken once their bodies reach this.
    pub max_bytes: usize,
    /// In place of the queue's lease time.
    pub time: Option<Duration>,
    pub detached: bool,
}

/// The most that settling one lease writes, if error texts are cut to `error_limit`.
pub(crate) fn settle_bytes(outcome: &Outcome, error_limit: usize) -> usize {
    RECORD_BYTES + outcome.error().len().min(error_limit)
}

impl Change<'_> {
    /// Leases what is first in line, and puts the entries as they now are in `entries`. Gives the
    /// position that must be durable before they are delivered.
    pub fn lease(
        &mut self,
        from: &QueueRef,
        terms: LeaseTerms,
        entries: &mut Few<Entry>,
    ) -> Result<Position, Halt> {
        let queue = self.queue(from)?;
        let count = terms.max.min(usize::try_from(queue.deliverable()).unwrap_or(usize::MAX));
        entries.reserve(count);
        let (mut ids, mut bytes) = (Ids::default(), 0);
        let mut builds_on = queue.changed;
        let until = self.now.after(terms.time.unwrap_or(queue.config.lease_time)).max(self.time);
        let (serial, detached) = (self.session.serial, terms.detached);
        for entry in queue.in_line().take(count) {
            builds_on = builds_on.max(Position(entry.stamp));
            bytes += entry.blob.shape.len();
            ids.push(entry.id);
            entries.push(entry.leased(until, serial, detached));
            if bytes >= terms.max_bytes {
                break;
            }
        }
        if !ids.is_empty() {
            self.require(ids.record_bytes()).inspect_err(|_| entries.clear())?;
            self.session.serial = serial.wrapping_add(1);
            self.event(from.id, Event::Lease { ids, until, serial, detached }, None);
        }
        Ok(builds_on)
    }

    /// The leased entry, if the token's lease still holds.
    #[inline]
    pub fn held(&self, token: Token) -> Option<&Entry> {
        let entry = self.state.queue(token.queue)?.entries.get(token.id)?;
        let live = matches!(entry.phase, Phase::Leased(Hold::Owned | Hold::Detached));
        (live && entry.stamp == token.serial && entry.at > self.time).then_some(entry)
    }

    /// Moves a lease's deadline to `time` from now, or detaches it, or both. Gives the deadline,
    /// and whether the lease is a detached one.
    pub fn extend(
        &mut self,
        token: Token,
        time: Option<Duration>,
        detach: bool,
    ) -> Result<(Time, bool), Halt> {
        let entry = self.held(token).ok_or(Error::LeaseLost)?;
        let until = time.map_or(entry.at, |time| self.now.after(time).max(self.time));
        let detached = detach || entry.phase == Phase::Leased(Hold::Detached);
        self.require(RECORD_BYTES)?;
        self.event(token.queue, Event::Extend { id: token.id, until, detached }, None);
        Ok((until, detached))
    }

    /// How much of an error text is kept. Texts are the one thing with which consumers could fill
    /// the reserve, so they shrink with it.
    pub fn error_limit(&self) -> usize {
        match self.space.reserve_percent(reserve_for(self.state.index_bytes)) {
            100.. => ERROR_BYTES,
            75.. => 64,
            _ => 0,
        }
    }

    /// Ends the leases that still hold, and gives the tokens of the others. The caller has secured
    /// [`settle_bytes`] for each.
    pub fn settle<'a>(
        &mut self,
        leases: impl Iterator<Item = (Token, &'a Outcome)>,
        error_limit: usize,
    ) -> Vec<Token> {
        let (mut lost, mut acked, mut last) = (Vec::new(), Ids::default(), None::<Token>);
        for (token, outcome) in leases {
            // Acks gather while ids rise. So a token that comes twice finds its lease ended.
            let joins = |last: &mut Token| last.queue == token.queue && last.id < token.id;
            if let Some(last) = last.take_if(|last| !joins(last) || *outcome != Outcome::Ack) {
                self.remove(last.queue, std::mem::take(&mut acked), Removal::Acked);
            }
            let Some(&Entry { id, attempts, .. }) = self.held(token) else {
                lost.push(token);
                continue;
            };
            let (queue, remark) = (token.queue, || remark(outcome.error(), error_limit));
            match outcome {
                Outcome::Ack => {
                    acked.push(id);
                    last = Some(token);
                    continue;
                }
                Outcome::Nack(_) => self.fail(queue, id, attempts, None, remark()),
                Outcome::Reject(_) => self.kill(queue, id, Reason::Rejected, remark()),
                Outcome::Undecodable(_) => self.kill(queue, id, Reason::Undecodable, remark()),
                Outcome::Release => self.give_back(queue, id, Time::ALWAYS, Return::Released),
                Outcome::ReleaseAfter(wait) => {
                    self.give_back(queue, id, self.now.after(*wait), Return::Released);
                }
            }
            self.aftermath.owed += 1;
        }
        if let Some(last) = last {
            self.remove(last.queue, acked, Removal::Acked);
        }
        lost
    }

    pub fn remove(&mut self, queue: QueueId, ids: Ids, cause: Removal) {
        self.event(queue, Event::Remove { ids, cause }, None);
    }

    pub(super) fn give_back(&mut self, queue: QueueId, id: MessageId, due: Time, cause: Return) {
        self.event(queue, Event::Return { id, due, cause, note: Note::None }, None);
    }

    /// Ends an attempt that failed now, or at `failed_at`.
    pub(super) fn fail(
        &mut self,
        queue: QueueId,
        id: MessageId,
        attempts: u32,
        failed_at: Option<Time>,
        (note, parts): Remark,
    ) {
        let Some(config) = self.state.queues.get(&queue).map(|queue| &queue.config) else { return };
        if attempts >= config.max_attempts && config.max_attempts != u32::MAX {
            return self.kill(queue, id, Reason::MaxAttempts, (note, parts));
        }
        let wait = config.backoff.wait(attempts, &mut self.session.rng);
        let late = failed_at.filter(|_| !wait.is_zero()).map(|at| at.plus_ms(time::ms(wait)));
        let due = late.unwrap_or(self.now.after(wait));
        self.event(queue, Event::Return { id, due, cause: Return::Failed, note }, parts);
    }

    pub(super) fn kill(
        &mut self,
        queue: QueueId,
        id: MessageId,
        reason: Reason,
        (note, parts): Remark,
    ) {
        let Some(found) = self.state.queue(queue) else { return };
        let outbound = found.config.dead_letter_exchange.is_some() && reason != Reason::Corrupt;
        if tracing::enabled!(tracing::Level::WARN) {
            self.aftermath.deaths.push((found.name.clone(), id, reason));
        }
        self.aftermath.made_outbound |= outbound;
        self.event(queue, Event::Die { id, reason, outbound, note }, parts);
    }

    /// Ends a lease whose message failed its checksum when it was read.
    pub fn condemn(&mut self, token: Token) -> Result<(), Halt> {
        if self.held(token).is_some() {
            self.require(RECORD_BYTES)?;
            self.aftermath.unattended = true;
            self.kill(token.queue, token.id, Reason::Corrupt, (Note::Damaged, None));
        }
        Ok(())
    }

    /// Ends a lease that nobody holds any more. This needs no room: it only makes the lease due,
    /// and the end is recorded with the other deadlines, usually within this same change.
    pub fn abandon(&mut self, token: Token, ending: Ending) {
        if self.held(token).is_some_and(|entry| entry.is_owned() || ending == Ending::Undelivered) {
            self.end_now(token.queue, token.id, ending);
        }
    }

    /// Abandons every lease that is not detached.
    pub fn abandon_all(&mut self, ending: Ending) {
        let mut owned = Vec::new();
        for (id, queue) in &self.state.queues {
            // One that is overdue has failed already, and a close must not undo that.
            let ends = |entry: &Entry| ending == Ending::Crashed || entry.at > self.time;
            let leases = queue.leases().into_iter().filter(Entry::is_owned);
            owned.extend(leases.filter(ends).map(|entry| (*id, entry.id)));
        }
        owned.iter().for_each(|(queue, id)| self.end_now(*queue, *id, ending));
    }

    fn end_now(&mut self, queue: QueueId, id: MessageId, ending: Ending) {
        let (moment, phase) = (self.moment(), Phase::Leased(Hold::Ended(ending)));
        let end = |entry: Entry| Entry { phase, at: entry.at.min(moment.now), ..entry };
        self.state.edit(queue, |queue| queue.update(id, moment, end));
        self.touch(queue);
    }
}

pub(super) fn remark(error: &str, limit: usize) -> Remark<'_> {
    if limit == 0 {
        return (Note::Omitted, None);
    }
    let text = &error[..error.floor_char_boundary(limit)];
    (Note::Text(text.len() as u16), Some(Parts::new(&[], text.as_bytes())))
}

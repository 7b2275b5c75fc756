//! The callers who wait for a queue's messages, first come first served.
//!
//! One waiter is called for each ready message, and takes it itself. One that is called and then
//! leaves without taking anything passes the call on, so no message waits beside an idle consumer.

use std::collections::BTreeMap;
use std::sync::Weak;
use std::task::Waker;

use super::seat::Seat;
use crate::ids::QueueId;

#[derive(Default)]
struct Line {
    waiting: BTreeMap<u64, Waker>,
    /// Waiters that were woken and have not come back yet.
    called: u64,
    consumers: Vec<Weak<Seat>>,
}

#[derive(Default)]
pub(crate) struct Lines {
    lines: BTreeMap<QueueId, Line>,
    next_ticket: u64,
}

/// One caller's place in a line.
#[derive(Debug, Default)]
pub(crate) struct Place {
    /// Kept until the caller gets a message, so that it does not lose its turn to one who barges.
    pub ticket: Option<u64>,
    pub in_line: bool,
}

impl Lines {
    /// Gives the messages, of `deliverable`, for which nobody has been called.
    pub fn unpromised(&self, queue: QueueId, deliverable: u64) -> u64 {
        deliverable.saturating_sub(self.lines.get(&queue).map_or(0, |line| line.called))
    }

    /// Says `true` if it is the caller's turn; otherwise it will be woken when it is.
    pub fn wait(
        &mut self,
        queue: QueueId,
        deliverable: u64,
        place: &mut Place,
        waker: &Waker,
    ) -> bool {
        let line = self.lines.entry(queue).or_default();
        let ticket = *place.ticket.get_or_insert_with(|| {
            self.next_ticket += 1;
            self.next_ticket
        });
        let turn = if place.in_line {
            !line.waiting.contains_key(&ticket)
        } else {
            deliverable > line.called
        };
        if !turn {
            line.waiting.insert(ticket, waker.clone());
            place.in_line = true;
        }
        turn
    }

    #[inline]
    pub fn leave(&mut self, queue: QueueId, place: &mut Place) {
        if std::mem::take(&mut place.in_line)
            && let (Some(line), Some(ticket)) = (self.lines.get_mut(&queue), place.ticket)
            && line.waiting.remove(&ticket).is_none()
        {
            line.called = line.called.saturating_sub(1);
        }
    }

    #[inline]
    pub fn call(&mut self, queue: QueueId, deliverable: u64, wakers: &mut Vec<Waker>) {
        let Some(line) = self.lines.get_mut(&queue) else { return };
        while line.called < deliverable
            && let Some((_, waker)) = line.waiting.pop_first()
        {
            line.called += 1;
            wakers.push(waker);
        }
    }

    /// Wakes all who wait for a queue that is gone.
    pub fn dismiss(&mut self, queue: QueueId, wakers: &mut Vec<Waker>) {
        let Some(line) = self.lines.remove(&queue) else { return };
        wakers.extend(line.waiting.into_values());
        wakers.extend(
            line.consumers.iter().filter_map(Weak::upgrade).flat_map(|seat| seat.dismiss()),
        );
    }

    pub fn dismiss_all(&mut self) -> Vec<Waker> {
        let mut wakers = Vec::new();
        while let Some(queue) = self.lines.keys().next().copied() {
            self.dismiss(queue, &mut wakers);
        }
        wakers
    }

    pub fn add_consumer(&mut self, queue: QueueId, seat: Weak<Seat>) {
        self.lines.entry(queue).or_default().consumers.push(seat);
    }

    pub fn remove_consumer(&mut self, queue: QueueId, seat: &Weak<Seat>) {
        if let Some(line) = self.lines.get_mut(&queue) {
            line.consumers.retain(|other| !other.ptr_eq(seat));
        }
    }

    pub fn consumers(&self, queue: QueueId) -> &[Weak<Seat>] {
        self.lines.get(&queue).map_or(&[], |line| &line.consumers)
    }
}

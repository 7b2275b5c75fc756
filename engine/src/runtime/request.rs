//! From a ready message to a caller's hands: wait in line, lease, wait for the log, read, check.

use std::borrow::Cow;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Instant;

use super::delivery::{Delivery, Origin};
use super::fetch::Fetch;
use super::line::{Lines, Place};
use crate::bell::{Mode, wake_all};
use crate::decide::{Change, Halt, LeaseTerms, STEP};
use crate::state::entry::{Ending, Entry};
use crate::{Few, Position, Result};

/// How long a caller waits for a message.
#[derive(Clone, Copy)]
pub(crate) enum Patience {
    None,
    Until(Option<Instant>),
}

impl Patience {
    fn is_over(self) -> bool {
        match self {
            Self::None => true,
            Self::Until(deadline) => deadline.is_some_and(|deadline| Instant::now() >= deadline),
        }
    }
}

/// A caller who wants messages. It keeps its place in line from one attempt to the next.
pub(crate) struct Request<'a> {
    origin: Cow<'a, Arc<Origin>>,
    place: Place,
}

impl<'a> Request<'a> {
    pub fn new(origin: &'a Arc<Origin>) -> Self {
        Self { origin: Cow::Borrowed(origin), place: Place::default() }
    }

    /// A request that serves many calls.
    pub fn lasting(origin: Arc<Origin>) -> Self {
        Self { origin: Cow::Owned(origin), place: Place::default() }
    }

    /// Leases what is ready into `taken`, and waits for at least one as long as `patience` lasts.
    pub async fn take(
        &mut self,
        mode: Mode,
        terms: LeaseTerms,
        patience: Patience,
        taken: &mut Few<Delivery>,
    ) -> Result<()> {
        loop {
            let (origin, place): (&Arc<Origin>, _) = (&self.origin, &mut self.place);
            let core = &origin.core;
            let mut haul = Haul { origin, entries: Few::new(), fetch: Fetch::default() };
            let lease =
                |change: &mut Change, lines: &mut _| haul.lease(change, lines, place, terms);
            let (Some(builds_on), receipt) = core.change(mode, lease).await? else {
                mode.pause().await;
                continue;
            };
            if haul.entries.is_empty() {
                drop(haul);
                if terms.max == 0 || patience.is_over() {
                    return Ok(());
                }
                poll_fn(|context| match patience.is_over() || self.has_turn(context.waker()) {
                    true => Poll::Ready(()),
                    false => Poll::Pending,
                })
                .await;
                continue;
            }
            place.ticket = None;
            let builds_on = if terms.detached { receipt.end } else { builds_on.min(receipt.end) };
            core.reach(mode, &receipt, builds_on).await?;
            core.load(mode, &mut haul.fetch).await?;
            let damaged = haul.deliver(taken);
            if !damaged.is_empty() {
                let condemn = |change: &mut Change| {
                    damaged.iter().try_for_each(|delivery| change.condemn(delivery.token()))
                };
                Box::pin(core.commit(mode, condemn)).await?;
            }
            if !taken.is_empty() {
                return Ok(());
            }
        }
    }

    /// Says `true` if another attempt is worth making; otherwise `waker` is woken when it is.
    pub fn has_turn(&mut self, waker: &Waker) -> bool {
        let Origin { core, queue, seat } = &**self.origin;
        let inner = &mut *core.look();
        let Some(found) = inner.state.queue(queue.id).filter(|_| core.check().is_ok()) else {
            return true;
        };
        match seat.as_ref().map(|seat| seat.room(Some(waker))) {
            Some(Err(_)) => return true,
            // Another call of its consumer has taken the room, so this one must step out of line.
            Some(Ok(0)) => return self.place.in_line,
            _ => {}
        }
        let turn = inner.lines.wait(queue.id, found.deliverable(), &mut self.place, waker);
        if let (Some(seat), Some(ticket)) = (seat, self.place.ticket) {
            seat.note_in_line(ticket, Some(waker));
        }
        turn
    }

    /// Gives up the place in line. A call that was not used goes to the next in it.
    pub fn leave(&mut self) {
        if self.place.in_line {
            let Origin { core, queue, .. } = &**self.origin;
            let mut wakers = Vec::new();
            let mut inner = core.look();
            step_out(&self.origin, &mut self.place, &mut inner.lines);
            let deliverable = inner.state.queue(queue.id).map_or(0, |queue| queue.deliverable());
            inner.lines.call(queue.id, deliverable, &mut wakers);
            drop(inner);
            wake_all(wakers);
        }
    }
}

impl Drop for Request<'_> {
    fn drop(&mut self) {
        self.leave();
    }
}

fn step_out(origin: &Origin, place: &mut Place, lines: &mut Lines) {
    lines.leave(origin.queue.id, place);
    if let (Some(seat), Some(ticket)) = (&origin.seat, place.ticket) {
        seat.note_in_line(ticket, None);
    }
}

/// Leases on their way to the caller. If the call fails or is cancelled, they never happened.
struct Haul<'a> {
    origin: &'a Arc<Origin>,
    entries: Few<Entry>,
    fetch: Fetch,
}

impl Haul<'_> {
    /// Gives the position on which the leases build, or `None` if the queue has more deadlines to
    /// meet first: order and TTLs are only right after all of them.
    fn lease(
        &mut self,
        change: &mut Change,
        lines: &mut Lines,
        place: &mut Place,
        mut terms: LeaseTerms,
    ) -> Result<Option<Position>, Halt> {
        let Origin { core, queue, seat } = &**self.origin;
        if change.tick(queue.id)? == STEP {
            change.aftermath.owed += STEP;
            return Ok(None);
        }
        if place.in_line {
            step_out(self.origin, place, lines);
            change.touch(queue.id);
        }
        if let Some(seat) = seat {
            // Consumers take turns, so none takes a message for which another was called.
            let free = lines.unpromised(queue.id, change.queue(queue)?.deliverable());
            terms.max = terms.max.min(seat.room(None)?).min(free.try_into().unwrap_or(usize::MAX));
        }
        let builds_on = change.lease(queue, terms, &mut self.entries)?;
        if let Some(seat) = seat {
            seat.hold(self.entries.iter().map(|entry| self.origin.token(entry)));
        }
        self.fetch.want(core, self.entries.iter().map(|entry| entry.blob));
        Ok(Some(builds_on))
    }

    /// Puts the deliveries in `taken`, and gives those of damaged messages.
    fn deliver(&mut self, taken: &mut Few<Delivery>) -> Vec<Delivery> {
        let (mut rest, mut damaged) = (&self.entries[..], Vec::new());
        taken.reserve(rest.len());
        for (window, count) in self.fetch.loads.windows.drain(..) {
            let entries = rest.split_off(..count).unwrap_or_default();
            Delivery::share_out(self.origin, (window, entries), taken, &mut damaged);
        }
        self.entries.clear();
        damaged
    }
}

impl Drop for Haul<'_> {
    #[inline]
    fn drop(&mut self) {
        if !self.entries.is_empty() {
            let tokens = self.entries.iter().map(|entry| self.origin.token(entry));
            self.origin.let_go(&Vec::from_iter(tokens), Some(Ending::Undelivered));
        }
    }
}

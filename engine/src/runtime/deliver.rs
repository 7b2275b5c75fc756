//! From a ready message to a caller's hands: wait in line, lease, wait for the log, read, check.

use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Instant;

use super::Core;
use super::fetch::Fetch;
use super::line::{Lines, Place};
use super::seat::Seat;
use crate::bell::Mode;
use crate::decide::{Change, LeaseTerms, STEP};
use crate::envelope::Envelope;
use crate::ids::QueueRef;
use crate::log::blob::Loaded;
use crate::state::entry::{Ending, Entry};
use crate::{Result, Token};

/// Where leases come from. They share it, so that each costs one reference.
pub(crate) struct Origin {
    pub core: Arc<Core>,
    pub queue: QueueRef,
    pub seat: Option<Arc<Seat>>,
}

/// The duty to end a lease. If it is dropped unfulfilled, it ends the lease itself.
pub(crate) struct Grant {
    pub origin: Arc<Origin>,
    pub token: Token,
    /// How; `None` once the lease is in other hands.
    pub ending: Option<Ending>,
}

impl Drop for Grant {
    #[inline]
    fn drop(&mut self) {
        if let Some(ending) = self.ending {
            let panicked = ending == Ending::Dropped && std::thread::panicking();
            self.origin
                .core
                .abandon([self.token], if panicked { Ending::Panicked } else { ending });
        }
        if let Some(seat) = &self.origin.seat {
            seat.let_go(self.token);
        }
    }
}

/// A leased message that has passed its checksum.
pub(crate) struct Delivery {
    pub grant: Grant,
    pub entry: Entry,
    pub stored: Loaded,
    pub envelope: Option<Box<Envelope>>,
}

/// A caller who wants messages. It keeps its place in line from one attempt to the next.
pub(crate) struct Request {
    origin: Arc<Origin>,
    place: Place,
}

impl Core {
    /// Ends leases that nobody holds any more. It never waits, and on a closed store does nothing.
    pub fn abandon(&self, tokens: impl IntoIterator<Item = Token>, ending: Ending) {
        let abandon = |change: &mut Change, _: &mut Lines| {
            tokens.into_iter().for_each(|token| change.abandon(token, ending));
            Ok(())
        };
        let _ = self.try_change(false, abandon);
    }
}

impl Request {
    pub fn new(origin: Arc<Origin>) -> Self {
        Self { origin, place: Place::default() }
    }

    /// Leases what is ready, waiting for at least one until `deadline`.
    pub async fn wait(
        &mut self,
        mode: Mode,
        terms: LeaseTerms,
        deadline: Option<Instant>,
    ) -> Result<Vec<Delivery>> {
        let late = || deadline.is_some_and(|deadline| Instant::now() >= deadline);
        loop {
            let deliveries = self.take(mode, terms).await?;
            if !deliveries.is_empty() || terms.max == 0 || late() {
                return Ok(deliveries);
            }
            std::future::poll_fn(|context| match late() || self.has_turn(context.waker()) {
                true => Poll::Ready(()),
                false => Poll::Pending,
            })
            .await;
        }
    }

    /// Says `true` if another attempt is worth making; otherwise `waker` is woken when it is.
    pub fn has_turn(&mut self, waker: &Waker) -> bool {
        let Origin { core, queue, seat } = &*self.origin;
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

    /// Leases what is ready now.
    pub async fn take(&mut self, mode: Mode, terms: LeaseTerms) -> Result<Vec<Delivery>> {
        let (origin, place) = (&self.origin, &mut self.place);
        let Origin { core, queue, seat } = &**origin;
        loop {
            let lease = |change: &mut Change, lines: &mut Lines| {
                // Order and TTLs are only right once the queue has met all its deadlines.
                if change.tick(queue.id)? == STEP {
                    change.aftermath.owed += STEP;
                    return Ok(None);
                }
                if place.in_line {
                    step_out(origin, place, lines);
                    change.touch(queue.id);
                }
                let mut terms = terms;
                if let Some(seat) = seat {
                    // Consumers take turns, so none takes a message for which another was called.
                    let free = lines.unpromised(queue.id, change.queue(queue)?.deliverable());
                    terms.max =
                        terms.max.min(seat.room(None)?).min(free.try_into().unwrap_or(usize::MAX));
                }
                let (entries, builds_on) = change.lease(queue, terms)?;
                seat.iter()
                    .for_each(|seat| seat.hold(entries.iter().map(|entry| token(queue, entry))));
                Ok(Some((Fetch::bodies(core, &entries), entries, builds_on)))
            };
            let (Some((fetch, entries, builds_on)), receipt) = core.change(mode, lease).await?
            else {
                mode.pause().await;
                continue;
            };
            if entries.is_empty() {
                return Ok(Vec::new());
            }
            place.ticket = None;
            let mut undelivered = Undelivered { origin, entries };
            core.reach(
                mode,
                &receipt,
                if terms.detached { receipt.end } else { builds_on.min(receipt.end) },
            )
            .await?;
            let stored = core.load(mode, fetch).await?;
            let (deliveries, damaged) = undelivered.deliver(stored);
            if !damaged.is_empty() {
                let condemn = |change: &mut Change| {
                    damaged.iter().try_for_each(|grant| change.condemn(grant.token))
                };
                Box::pin(core.commit(mode, condemn)).await?;
            }
            if !deliveries.is_empty() {
                return Ok(deliveries);
            }
        }
    }

    /// Gives up the place in line. A call that was not used goes to the next in it.
    pub fn leave(&mut self) {
        if self.place.in_line {
            let Origin { core, queue, .. } = &*self.origin;
            let mut wakers = Vec::new();
            let mut inner = core.look();
            step_out(&self.origin, &mut self.place, &mut inner.lines);
            let deliverable = inner.state.queue(queue.id).map_or(0, |queue| queue.deliverable());
            inner.lines.call(queue.id, deliverable, &mut wakers);
            drop(inner);
            wakers.into_iter().for_each(Waker::wake);
        }
    }
}

impl Drop for Request {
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

fn token(queue: &QueueRef, entry: &Entry) -> Token {
    Token { queue: queue.id, id: entry.id, serial: entry.stamp }
}

/// Leases on their way to the caller. If the call fails or is cancelled, they never happened.
struct Undelivered<'a> {
    origin: &'a Arc<Origin>,
    entries: Vec<Entry>,
}

impl Undelivered<'_> {
    /// Gives the deliveries, and apart from them the leases of damaged messages.
    fn deliver(&mut self, stored: Vec<Loaded>) -> (Vec<Delivery>, Vec<Grant>) {
        let (mut deliveries, mut damaged) = (Vec::with_capacity(stored.len()), Vec::new());
        for (entry, stored) in self.entries.drain(..).zip(stored) {
            let (origin, token) = (self.origin.clone(), token(&self.origin.queue, &entry));
            let grant = Grant { origin, token, ending: Some(Ending::Undelivered) };
            match Envelope::open(&stored) {
                Ok(envelope) => deliveries.push(Delivery { grant, entry, stored, envelope }),
                Err(()) => damaged.push(grant),
            }
        }
        (deliveries, damaged)
    }
}

impl Drop for Undelivered<'_> {
    fn drop(&mut self) {
        let Origin { core, queue, seat } = &**self.origin;
        let tokens = || self.entries.iter().map(|entry| token(queue, entry));
        if !self.entries.is_empty() {
            core.abandon(tokens(), Ending::Undelivered);
            seat.iter().for_each(|seat| tokens().for_each(|token| seat.let_go(token)));
        }
    }
}

//! A leased message in a caller's hands, and the duty to end its lease.

use std::sync::Arc;

use super::Core;
use super::line::Lines;
use super::seat::Seat;
use crate::decide::Change;
use crate::envelope::{EMPTY, Envelope};
use crate::ids::QueueRef;
use crate::log::blob::Loaded;
use crate::log::read::Loads;
use crate::state::entry::{Ending, Entry};
use crate::{Few, Token};

/// Where leases come from.
///
/// The alignment keeps its fields off the cache line of its reference count, which every core writes.
#[repr(align(64))]
pub(crate) struct Origin {
    pub core: Arc<Core>,
    pub queue: QueueRef,
    pub seat: Option<Arc<Seat>>,
}

impl Origin {
    #[inline]
    pub(super) fn token(&self, entry: &Entry) -> Token {
        Token { queue: self.queue.id, id: entry.id, serial: entry.stamp }
    }

    /// Frees the consumer's room for these leases, and ends them if there is an `ending`.
    pub(super) fn let_go(&self, tokens: &[Token], ending: Option<Ending>) {
        if let Some(ending) = ending {
            let panicked = ending == Ending::Dropped && std::thread::panicking();
            let ending = if panicked { Ending::Panicked } else { ending };
            self.core.abandon(tokens.iter().copied(), ending);
        }
        if let Some(seat) = &self.seat {
            tokens.iter().for_each(|token| seat.let_go(*token));
        }
    }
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

/// The messages that one call leased. They share it, so that each costs one reference.
struct Batch {
    origin: Arc<Origin>,
    entries: Few<Entry>,
    loads: Loads,
    /// It ends with the last message that has one.
    envelopes: Few<Option<Box<Envelope>>>,
}

/// If it is dropped before its lease has ended, it ends the lease itself.
pub(crate) struct Delivery {
    batch: Arc<Batch>,
    index: usize,
    /// How; `None` once the lease is in other hands.
    pub ending: Option<Ending>,
}

impl Delivery {
    /// Checks the messages. Puts those that pass in `intact`, and gives the others.
    pub(super) fn share_out(
        origin: Arc<Origin>,
        entries: Few<Entry>,
        loads: Loads,
        intact: &mut Few<Self>,
    ) -> Vec<Self> {
        let (mut envelopes, mut failed, mut damaged) = (Few::new(), Vec::new(), Vec::new());
        for (index, stored) in loads.iter().enumerate() {
            match Envelope::open(&stored) {
                Ok(None) => {}
                Ok(envelope) => {
                    envelopes.resize(index, None);
                    envelopes.push(envelope);
                }
                Err(()) => failed.push(index),
            }
        }
        intact.reserve(entries.len());
        let (count, batch) = (entries.len(), Arc::new(Batch { origin, entries, loads, envelopes }));
        for (index, batch) in std::iter::repeat_n(batch, count).enumerate() {
            let delivery = Self { batch, index, ending: Some(Ending::Undelivered) };
            match failed.binary_search(&index) {
                Ok(_) => damaged.push(delivery),
                Err(_) => intact.push(delivery),
            }
        }
        damaged
    }

    #[inline]
    pub fn origin(&self) -> &Origin {
        &self.batch.origin
    }

    /// As the lease made it.
    #[inline]
    pub fn entry(&self) -> &Entry {
        &self.batch.entries[self.index]
    }

    #[inline]
    pub fn token(&self) -> Token {
        self.origin().token(self.entry())
    }

    #[inline]
    pub fn stored(&self) -> Loaded<'_> {
        self.batch.loads.get(self.index)
    }

    pub fn envelope(&self) -> &Envelope {
        self.batch.envelopes.get(self.index).and_then(Option::as_deref).unwrap_or(&EMPTY)
    }
}

impl Drop for Delivery {
    #[inline]
    fn drop(&mut self) {
        if self.ending.is_some() || self.origin().seat.is_some() {
            self.origin().let_go(&[self.token()], self.ending);
        }
    }
}

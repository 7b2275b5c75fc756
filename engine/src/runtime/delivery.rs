//! A leased message in a caller's hands, and the duty to end its lease.

use std::sync::Arc;

use super::Core;
use super::line::Lines;
use super::seat::Seat;
use crate::decide::Change;
use crate::envelope::{EMPTY, Envelope};
use crate::ids::QueueRef;
use crate::log::blob::Loaded;
use crate::log::cache::Window;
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

/// Messages that one call leased from one window. They share it, so that each costs one reference.
struct Batch {
    origin: Arc<Origin>,
    window: Window,
    entries: Few<Entry>,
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
    /// Checks the messages. Adds those that pass to `intact`, and the others to `damaged`.
    pub(super) fn share_out(
        origin: &Arc<Origin>,
        (window, entries): (Window, &[Entry]),
        intact: &mut Few<Self>,
        damaged: &mut Vec<Self>,
    ) {
        let (mut envelopes, mut failed) = (Few::new(), Vec::new());
        for (index, entry) in entries.iter().enumerate() {
            match Envelope::open(&Loaded::cut(&window, entry.blob)) {
                Ok(None) => {}
                Ok(envelope) => {
                    envelopes.resize(index, None);
                    envelopes.push(envelope);
                }
                Err(()) => failed.push(index),
            }
        }
        let (count, entries) = (entries.len(), Few::from_slice(entries));
        let batch = Arc::new(Batch { origin: origin.clone(), window, entries, envelopes });
        for (index, batch) in std::iter::repeat_n(batch, count).enumerate() {
            let delivery = Self { batch, index, ending: Some(Ending::Undelivered) };
            match failed.binary_search(&index) {
                Ok(_) => damaged.push(delivery),
                Err(_) => intact.push(delivery),
            }
        }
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
        Loaded::cut(&self.batch.window, self.entry().blob)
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

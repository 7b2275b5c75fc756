//! A named consumer's limit, and the leases that count against it.

use std::collections::BTreeSet;
use std::task::Waker;

use parking_lot::Mutex;

use crate::bell::wake_all;
use crate::{ConsumerStats, Error, Result, Token};

pub(crate) struct Seat {
    pub name: String,
    inner: Mutex<Inner>,
}

#[derive(Default)]
struct Inner {
    prefetch: usize,
    stopped: bool,
    held: BTreeSet<Token>,
    /// The consumer's calls that wait for room. They are woken whenever a lease ends.
    for_room: Vec<Waker>,
    /// Its calls that wait in the queue's line, by ticket. Only a stop wakes them from here.
    in_line: Vec<(u64, Waker)>,
}

impl Seat {
    pub fn new(name: String, prefetch: usize) -> Self {
        Self { name, inner: Mutex::new(Inner { prefetch, ..Inner::default() }) }
    }

    /// How many more leases it may take. If none, `waker` is woken when that may have changed.
    pub fn room(&self, waker: Option<&Waker>) -> Result<usize> {
        let mut inner = self.inner.lock();
        let room = inner.prefetch.saturating_sub(inner.held.len());
        if inner.stopped {
            return Err(Error::Closed);
        }
        if let (0, Some(waker)) = (room, waker)
            && !inner.for_room.iter().any(|known| known.will_wake(waker))
        {
            inner.for_room.push(waker.clone());
        }
        Ok(room)
    }

    /// Notes that a call waits in line under `ticket`, or with no waker, that it has left.
    pub fn note_in_line(&self, ticket: u64, waker: Option<&Waker>) {
        let in_line = &mut self.inner.lock().in_line;
        in_line.retain(|(known, _)| *known != ticket);
        in_line.extend(waker.map(|waker| (ticket, waker.clone())));
    }

    pub fn hold(&self, tokens: impl Iterator<Item = Token>) {
        self.inner.lock().held.extend(tokens);
    }

    pub fn let_go(&self, token: Token) {
        self.change(|inner| _ = inner.held.remove(&token));
    }

    pub fn set_prefetch(&self, prefetch: usize) {
        self.change(|inner| inner.prefetch = prefetch);
    }

    fn change(&self, change: impl FnOnce(&mut Inner)) {
        let mut inner = self.inner.lock();
        change(&mut inner);
        let wakers = std::mem::take(&mut inner.for_room);
        drop(inner);
        wake_all(wakers);
    }

    /// The wakers of the calls that wait for room, which need to look again.
    pub fn dismiss(&self) -> Vec<Waker> {
        std::mem::take(&mut self.inner.lock().for_room)
    }

    /// Takes no more leases, and gives the wakers of all its calls.
    pub fn stop(&self) -> Vec<Waker> {
        let mut inner = self.inner.lock();
        inner.stopped = true;
        let in_line = std::mem::take(&mut inner.in_line).into_iter().map(|(_, waker)| waker);
        inner.for_room.drain(..).chain(in_line).collect()
    }

    pub fn take_held(&self) -> BTreeSet<Token> {
        std::mem::take(&mut self.inner.lock().held)
    }

    pub fn stats(&self) -> ConsumerStats {
        let inner = self.inner.lock();
        ConsumerStats {
            name: self.name.clone(),
            prefetch: inner.prefetch,
            leased: inner.held.len(),
        }
    }
}

//! Ending a store's life, opening it again, and the drain with which a run ends.

use std::{rc::Rc, time::Duration};

use walq::sim::Fault;
use walq::{Backoff, Chore, Message, Outcome, QueueConfig, Store};

use super::compare::Sight;
use super::history::{History, Outage};
use super::step::{Step, Style};
use super::world::{PATH, World};
use super::{Check, wrong};
use crate::model::{Bulk, Call, Choice, Model, Part};

/// Crashes in a row multiply the states to try, until a sync settles which is on disk.
const LONGEST_HISTORY: usize = 30;

impl World<'_> {
    pub fn crash(&mut self, fault: Fault) {
        if fault == Fault::PowerCut {
            self.disk.power_cut()
        } else {
            self.disk.kill()
        }
        self.lost_power |= fault == Fault::PowerCut;
        self.coverage.note_crash(fault);
    }

    pub fn reopen(&mut self) -> Check {
        let mut closed = self.model().clone();
        closed.close();
        let passed = closed.clone().sequels(false)?.passed;
        let released = |model: &Model| model.leases().all(|(ticket, _)| model.is_detached(ticket));
        let states = [closed].into_iter().chain(passed);
        match self.store.close() {
            Ok(()) => {
                self.coverage.count("clean closes");
                self.history = History::new(states.filter(released).collect());
            }
            Err(error) => {
                self.excuse(&error, false)?;
                self.history.pass(&self.model().clone(), states);
            }
        }
        self.recover()
    }

    /// Opens the store again, through any faults that are still planned, and checks what it shows.
    pub fn recover(&mut self) -> Check {
        if !self.flights.is_empty() {
            self.coverage.count("restarts with calls in flight");
        }
        self.coverage.note_life(&self.store.stats());
        // A process that has crashed does nothing more, and one whose store failed closes it.
        if self.disk.crashes() == self.crashes && !self.store.is_closed() && self.rng.bool() {
            self.crash(Fault::Kill);
        }
        let _ = self.store.close();
        self.flights.clear();
        self.held.leases.clear();
        self.note_strikes();
        if self.rng.u8(..4) == 0 {
            self.clock.advance(Duration::from_millis([1, 1000, 40_000][self.rng.usize(..3)]));
        }

        self.struck_now = false;
        let sight = loop {
            if self.rng.u8(..3) == 0 {
                let faults = [Fault::PowerCut, Fault::PowerCut, Fault::Kill, Fault::HalfWrite];
                self.disk.inject(None, self.rng.u64(..50), faults[self.rng.usize(..4)]);
            }
            self.crashes = self.disk.crashes();
            let opened = self.setup.options(&self.disk, &self.clock).open(PATH);
            self.disk.clear_faults();
            let struck = self.note_strikes();
            if self.disk.crashes() != self.crashes {
                self.coverage.count("crashes during recovery");
                continue;
            }
            match opened.and_then(|store| Ok((Sight::of(&store)?, store))) {
                Ok((sight, store)) => {
                    self.store = store;
                    self.struck = struck;
                    break sight;
                }
                Err(walq::Error::Io { .. } | walq::Error::Failed { .. }) if struck => {}
                Err(error) => return wrong(format!("the store does not open: {error}")),
            }
        };
        let outage = Outage {
            now: self.clock.now(),
            lost_power: std::mem::take(&mut self.lost_power),
            hampered: self.struck_now || self.squeezed,
            tight: self.setup.tight,
        };
        self.history = self.history.recovered(&sight, &self.ids, outage)?;
        sight
            .pairs(self.history.present())
            .try_for_each(|(serial, id)| self.ids.learn(serial, id))?;
        self.coverage.count("recoveries compared with the model");
        self.coverage.add("torn tails cut", self.store.recovery().torn_tail.is_some().into());
        if self.history.len() > LONGEST_HISTORY {
            self.make_durable(Store::sync)?;
        }
        Ok(())
    }

    /// Takes every message out through ordinary calls, on as little room as the disk has left, and
    /// then shows that the store takes messages again.
    pub fn drain(&mut self) -> Check {
        self.disk.clear_faults();
        while !self.flights.is_empty() {
            let worked = Chore::ALL.map(|chore| self.store.step(chore)).contains(&true);
            let waiting = self.flights.len();
            self.poll_flights()?;
            if !worked
                && self.flights.len() == waiting
                && !Chore::ALL.iter().any(|c| self.store.step(*c))
            {
                return wrong("a call waits although the store has nothing left to do");
            }
        }
        let config = QueueConfig::new().max_attempts(u32::MAX).backoff(Backoff::none());
        let queues: Vec<_> = self.model().queues().map(|(name, _)| name).collect();
        for &queue in &queues {
            self.make(Call::Declare(queue, Rc::new(config.clone())), Style::Blocking)?;
            self.make(Call::Pause(queue, false), Style::Blocking)?;
        }
        // Longer than any delay, even after the clock was stepped back to 1970.
        self.advance(Duration::from_secs(1 << 33))?;
        for &queue in &queues {
            self.make(Call::Bulk(queue, Bulk::Replay, Choice::default()), Style::Blocking)?;
            loop {
                self.make(Call::Lease { queue, max: 64, detached: false }, Style::Blocking)?;
                let tickets: Vec<_> = self.model().leases().map(|(ticket, _)| ticket).collect();
                if tickets.is_empty() {
                    break;
                }
                self.make(Call::Settle(tickets, Outcome::Ack), Style::Blocking)?;
            }
            self.make(Call::Bulk(queue, Bulk::PurgeDead, Choice::default()), Style::Blocking)?;
        }
        if self.model().messages().len() > 0 {
            return wrong("the store cannot be drained");
        }
        self.squeeze(None);
        self.make(Call::Declare("a", Rc::new(config)), Style::Blocking)?;
        self.make(
            Call::Commit(vec![Part::Enqueue("a", Rc::new(Message::new("")))]),
            Style::Blocking,
        )?;
        if self.model().messages().len() != 1 {
            return wrong("the drained store takes no message");
        }
        self.take(&Step::PowerCut)
    }
}

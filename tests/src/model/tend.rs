//! What happens with no call: time passes, bounds are enforced, dead letters travel on, and the
//! process ends.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use walq::{Death, Overflow, Reason};

use super::*;

/// Where a store can get to by itself.
#[derive(Default)]
pub struct Sequels {
    /// The states on the way, in which a crash may find it.
    pub passed: Vec<Model>,
    /// The states in which nothing more is due.
    pub ends: Vec<Model>,
}

/// Letters that fan out and die again can take more orders than are worth following.
#[derive(Debug)]
pub struct TooManyOrders;

const MOST_ORDERS: usize = 300;

enum Due {
    Deadline(Serial),
    OverCap(Serial),
    OverBound(Serial),
}

impl Model {
    /// Lets time pass.
    pub fn advance(&mut self, now: SystemTime) {
        self.now = now;
        let over = self.acked_keys.extract_if(.., |key| key.until <= now).map(|key| key.until);
        self.forgotten_at = over.fold(self.forgotten_at, SystemTime::max);
    }

    /// Steps the wall clock. Leases keep their length.
    pub fn step_clock(&mut self, now: SystemTime) {
        for entry in &mut self.entries {
            if let Phase::Leased { deadline, .. } = &mut entry.phase {
                *deadline = now + deadline.duration_since(self.now).unwrap_or_default();
            }
        }
        self.advance(now);
    }

    /// How far the clock can step back without returning into a delay or a dedup window that has
    /// ended. A store may or may not take those up again.
    pub fn earliest_clock(&self) -> SystemTime {
        let ended = self.entries.iter().filter_map(|entry| match entry.phase {
            Phase::Waiting { due } if due <= self.now => Some(due),
            _ => None,
        });
        ended.fold(self.forgotten_at, SystemTime::max)
    }

    /// Ends the leases that the process holds, as closing the store does.
    pub fn close(&mut self) {
        self.lose(Loss::Closed, |_| true);
    }

    /// Takes back a lease that never reached its caller.
    pub fn withdraw(&mut self, ticket: Ticket) {
        self.lose(Loss::Undelivered, |other| other == ticket);
    }

    /// The state as the log has it. Leases that are lost together end one record at a time, and
    /// those that have no record yet are still as they were `before`.
    pub fn on_record(&self, before: &Self) -> Self {
        let mut model = self.clone();
        for entry in &mut model.entries {
            if let Phase::Leased { holder: Holder::Gone(_), .. } = entry.phase
                && let Some(earlier) = before.entries.iter().find(|e| e.serial == entry.serial)
            {
                entry.phase = earlier.phase;
            }
        }
        model
    }

    /// The store as opening finds it if the log ends here. Numbers up to `used` are not given again.
    pub fn reopened(&self, used: u64, now: SystemTime) -> Self {
        let mut model = Self { last_number: used, ..self.clone() };
        model.advance(now);
        model.lose(Loss::Crashed, |_| true);
        model
    }

    /// The last number given to a message or a lease.
    pub fn last_number(&self) -> u64 {
        self.last_number
    }

    pub(super) fn lose(&mut self, loss: Loss, chosen: impl Fn(Ticket) -> bool) {
        for entry in &mut self.entries {
            if let Phase::Leased { ticket, deadline, holder } = &mut entry.phase
                && (*holder == Holder::Process || loss == Loss::Undelivered)
                && chosen(*ticket)
            {
                (*deadline, *holder) = (self.now.min(*deadline), Holder::Gone(loss));
            }
        }
    }

    /// Does all that is due, in every order that a store may choose: it takes the queues in any
    /// order. If it is `hampered` by faults or lack of room, it may put a run of letters in the
    /// box instead of forwarding them.
    pub fn sequels(self, hampered: bool) -> Result<Sequels, TooManyOrders> {
        let mut sequels = Sequels::default();
        let (mut open, mut seen) = (vec![self], Vec::new());
        while let Some(model) = open.pop() {
            let mut next = Vec::new();
            for Queue { name, .. } in &model.queues {
                if model.next_due(name).is_some() {
                    let mut model = model.clone();
                    while let Some(due) = model.next_due(name) {
                        model.meet(name, due);
                        sequels.passed.push(model.clone());
                    }
                    next.push(model);
                    continue;
                }
                let letters = model.travelling(name);
                let count = if hampered { letters.len() } else { 0 };
                let runs = (0..count).flat_map(|from| (from..count).map(move |to| from..to + 1));
                for boxed in letters.first().map(|_| 0..0).into_iter().chain(runs) {
                    let mut model = model.clone();
                    for (index, serial) in letters.iter().enumerate() {
                        model.forward(*serial, !boxed.contains(&index));
                        sequels.passed.push(model.clone());
                    }
                    next.push(model);
                }
            }
            if next.is_empty() {
                sequels.ends.push(model);
            }
            for model in next {
                if !seen.contains(&model) {
                    seen.push(model.clone());
                    open.push(model);
                }
            }
            if seen.len() > MOST_ORDERS {
                return Err(TooManyOrders);
            }
        }
        Ok(sequels)
    }

    fn next_due(&self, queue: Name) -> Option<Due> {
        let config = self.config(queue);
        let deadlines = self.entries_of(queue).filter_map(|entry| match entry.phase {
            Phase::Waiting { .. } => {
                let ttl = entry.ttl.into_iter().chain(config.ttl).min()?;
                Some((entry.waiting_since + ttl, entry.serial))
            }
            Phase::Leased { deadline, .. } => Some((deadline, entry.serial)),
            Phase::Dead { .. } => None,
        });
        if let Some((_, serial)) = deadlines.min().filter(|(time, _)| *time <= self.now) {
            return Some(Due::Deadline(serial));
        }
        if config.max_dead_letters.is_some_and(|cap| self.letters(queue).len() as u64 > cap) {
            return Some(Due::OverCap(self.letters(queue)[0]));
        }
        let over = config.overflow == Overflow::DropOldest
            && self.exceed_bounds(queue, self.load(queue).map(|entry| &entry.content));
        let oldest = over.then(|| self.load(queue).find(|entry| entry.is_waiting()))??;
        Some(Due::OverBound(oldest.serial))
    }

    fn meet(&mut self, queue: Name, due: Due) {
        match due {
            Due::Deadline(serial) => self.expire(serial),
            Due::OverBound(serial) => self.die(serial, Reason::Overflow),
            Due::OverCap(serial) => {
                self.remove(serial);
                self.totals(queue).dead_dropped += 1;
            }
        }
    }

    fn expire(&mut self, serial: Serial) {
        let entry = self.entry_mut(serial);
        let Phase::Leased { holder, deadline, .. } = entry.phase else {
            return self.die(serial, Reason::TtlExpired);
        };
        entry.delivered |= holder != Holder::Gone(Loss::Undelivered);
        match holder {
            Holder::Process | Holder::Token => self.fail(serial, deadline, "deadline passed"),
            Holder::Gone(Loss::Dropped) => self.fail(serial, deadline, "dropped"),
            Holder::Gone(Loss::Crashed) => self.fail(serial, deadline, "process died"),
            Holder::Gone(Loss::Closed | Loss::Undelivered) => self.release(serial, Duration::ZERO),
        }
    }

    /// The letters on their way to the queue's dead-letter exchange, oldest death first.
    fn travelling(&self, queue: Name) -> Vec<Serial> {
        self.dead(queue, true)
    }

    /// Sends a letter to its queue's dead-letter exchange, or if that is not `possible`, to the box.
    fn forward(&mut self, serial: Serial, possible: bool) {
        let letter = self.entry_mut(serial).clone();
        let Phase::Dead { reason, at, order, .. } = letter.phase else { return };
        let (config, deaths) = (self.config(letter.queue), history_with(&letter, reason, at));
        let key = config.dead_letter_routing_key.as_deref().unwrap_or(&letter.routing_key);
        let exchange = config.dead_letter_exchange.as_deref().filter(|_| possible);
        let targets = exchange.and_then(|name| self.route(name, key).ok()).unwrap_or_default();
        let (exchange, routing_key) = (exchange.unwrap_or_default().into(), key.into());
        let copy = Entry { exchange, routing_key, deaths, ttl: None, ..letter };

        let mut keep = targets.is_empty();
        for target in targets {
            let mut unrejected = copy.deaths.iter().take_while(|d| d.reason != Reason::Rejected);
            let load = self.load(target).chain([&copy]).map(|entry| &entry.content);
            if unrejected.any(|death| death.queue == target) | self.exceed_bounds(target, load) {
                keep = true;
            } else {
                self.admit(target, UNIX_EPOCH, copy.clone());
            }
        }
        if keep {
            self.entry_mut(serial).phase = Phase::Dead { reason, at, order, forwarding: false };
        } else {
            self.remove(serial);
        }
    }
}

fn history_with(letter: &Entry, reason: Reason, time: SystemTime) -> Rc<[Death]> {
    let mut deaths = letter.deaths.to_vec();
    let same =
        deaths.iter().position(|death| death.queue == letter.queue && death.reason == reason);
    let mut death = same.map(|index| deaths.remove(index)).unwrap_or_else(|| Death {
        queue: letter.queue.to_owned(),
        reason,
        count: 0,
        time,
        exchange: letter.exchange.to_string(),
        routing_key: letter.routing_key.to_string(),
        ttl: letter.ttl,
        first: letter.deaths.is_empty(),
    });
    death.count += 1;
    deaths.insert(0, death);
    deaths.into()
}

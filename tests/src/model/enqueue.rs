//! How messages enter a queue: keys, bounds and all-or-nothing commits.

use std::time::UNIX_EPOCH;

use walq::{Outcome, Overflow};

use super::*;

/// The messages that count against each queue's bounds.
type Loads = BTreeMap<Name, Vec<Rc<Message>>>;

impl Model {
    /// The store after a commit. Bounds are judged on the store as it was, less what the commit
    /// acks, and every arrival counts against them.
    pub(super) fn commit(&self, parts: &[Part]) -> Result<(Self, Vec<Sent>), Refusal> {
        let (mut after, mut acked, mut sent) = (self.clone(), Vec::new(), Vec::new());
        for part in parts {
            if let Part::Settle(ticket, outcome) = part {
                acked.extend(self.leased_by(*ticket).filter(|_| *outcome == Outcome::Ack));
                after.settle(*ticket, outcome)?;
            }
        }
        let load = |name| self.load(name).filter(|entry| !acked.contains(&entry.serial));
        let load =
            |queue: &Queue| (queue.name, load(queue.name).map(|e| e.content.clone()).collect());
        let mut loads = self.queues.iter().map(load).collect();
        for part in parts {
            let (exchange, key, message) = match part {
                Part::Enqueue(queue, message) => ("", self.queue(queue)?.name, message),
                Part::Publish(exchange, key, message) => (*exchange, *key, message),
                Part::Settle(..) => continue,
            };
            let queues = self.route(exchange, key)?;
            queues.first().ok_or(Refusal::NoRoute)?;
            for queue in queues {
                sent.push(after.enqueue(queue, (exchange, key), message, &mut loads)?);
            }
        }
        Ok((after, sent))
    }

    fn enqueue(
        &mut self,
        queue: Name,
        (exchange, routing_key): (&str, &str),
        message: &Rc<Message>,
        loads: &mut Loads,
    ) -> Result<Sent, Refusal> {
        if let Some(serial) = self.duplicate_of(queue, message)? {
            return Ok(Sent { serial, duplicate: true, overflowed: false });
        }
        let load = loads.entry(queue).or_default();
        let overflowed = self.overflows(queue, load.iter(), message)?;
        load.extend((!overflowed).then(|| message.clone()));
        let after_delay = message.delay.filter(|delay| !delay.is_zero()).map(|d| self.now + d);
        let due = after_delay.max(message.due_at).unwrap_or(UNIX_EPOCH);
        let serial = self.admit(queue, due, Entry::of(message, (exchange, routing_key)));
        if overflowed {
            self.die(serial, Reason::Overflow);
        }
        Ok(Sent { serial, duplicate: false, overflowed })
    }

    fn duplicate_of(&self, queue: Name, message: &Message) -> Result<Option<Serial>, Refusal> {
        let held = self.entries_of(queue).map(|entry| (entry.serial, &entry.content));
        let acked = self.acked_keys.iter().filter(|key| key.queue == queue);
        let known = held.chain(acked.map(|key| (key.serial, &key.content)));
        let mut same_key =
            known.filter(|(_, other)| other.key.is_some() && other.key == message.key);
        let same_body = same_key.clone().filter(|(_, other)| other.body == message.body);
        match same_body.map(|(serial, _)| serial).min() {
            None if same_key.next().is_some() => Err(Refusal::KeyConflict),
            first => Ok(first),
        }
    }

    /// Whether a message dies on arriving in a queue that holds `load`.
    fn overflows<'a>(
        &self,
        queue: Name,
        load: impl Iterator<Item = &'a Rc<Message>>,
        message: &'a Rc<Message>,
    ) -> Result<bool, Refusal> {
        let full = self.exceed_bounds(queue, load.chain([message]));
        match self.config(queue).overflow {
            Overflow::Refuse if full => Err(Refusal::QueueFull),
            // The oldest make room for it afterwards, unless it would not fit even alone.
            Overflow::DropOldest => Ok(self.exceed_bounds(queue, [message].into_iter())),
            _ => Ok(full),
        }
    }

    /// Adds a ready message with a past. Neither keys nor bounds stop it.
    pub(super) fn import(
        &mut self,
        queue: Name,
        message: &Rc<Message>,
        attempts: u32,
        age: Duration,
    ) -> Serial {
        let serial = self.admit(queue, UNIX_EPOCH, Entry::of(message, ("", queue)));
        let since = (self.now - age).max(UNIX_EPOCH);
        let entry = self.entry_mut(serial);
        (entry.enqueued_at, entry.waiting_since) = (since, since);
        (entry.attempts, entry.priority) = (attempts, message.priority);
        serial
    }

    /// Moves a waiting message to another queue.
    pub(super) fn relocate(&mut self, serial: Serial, target: Name) -> Result<(), Refusal> {
        let content = self.entry_mut(serial).content.clone();
        let overflowed = self.overflows(target, self.load(target).map(|e| &e.content), &content)?;
        let entry = self.remove(serial);
        let due = match entry.phase {
            Phase::Waiting { due } if due > self.now => due,
            _ => UNIX_EPOCH,
        };
        let routing_key = if entry.exchange.is_empty() { target.into() } else { entry.routing_key };
        let serial = self.admit(target, due, Entry { routing_key, deaths: Rc::new([]), ..entry });
        if overflowed {
            self.die(serial, Reason::Overflow);
        }
        Ok(())
    }

    /// Adds a message to a queue as a new one, with a new serial and no attempts.
    pub(super) fn admit(&mut self, queue: Name, due: SystemTime, entry: Entry) -> Serial {
        let serial = Serial(self.fresh_number());
        self.totals(queue).enqueued += 1;
        self.entries.push(Entry {
            serial,
            queue,
            priority: entry.priority.min(self.config(queue).max_priority),
            enqueued_at: self.now,
            waiting_since: due.max(self.now),
            attempts: 0,
            delivered: false,
            error: None,
            phase: Phase::Waiting { due },
            ..entry
        });
        serial
    }
}

impl Entry {
    /// A message as its producer gives it. [`Model::admit`] fills in the rest.
    fn of(message: &Rc<Message>, (exchange, routing_key): (&str, &str)) -> Self {
        Self {
            serial: Serial(0),
            queue: "",
            content: message.clone(),
            priority: message.priority,
            ttl: message.ttl,
            exchange: exchange.into(),
            routing_key: routing_key.into(),
            deaths: Rc::new([]),
            enqueued_at: UNIX_EPOCH,
            waiting_since: UNIX_EPOCH,
            attempts: 0,
            delivered: false,
            error: None,
            phase: Phase::Waiting { due: UNIX_EPOCH },
        }
    }
}

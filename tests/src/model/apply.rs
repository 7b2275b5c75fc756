//! What each call does.

use std::{cmp::Reverse, time::Duration, time::UNIX_EPOCH};

use walq::{Backoff, Outcome, Reason, State};

use super::*;

impl Model {
    /// Carries out a call, wholly or not at all. What follows by itself is left to
    /// [`sequels`](Self::sequels).
    pub fn apply(&mut self, call: &Call) -> Result<Reply, Refusal> {
        match call {
            Call::Declare(name, config) => match self.queue_mut(name) {
                Ok(queue) => queue.config = config.clone(),
                Err(_) => {
                    let (config, totals) = (config.clone(), Counts::default());
                    self.queues.push(Queue { name, config, paused: false, totals });
                }
            },
            Call::DeleteQueue(name) => {
                self.queue(name)?;
                let count = self.entries_of(name).count();
                self.queues.retain(|queue| queue.name != *name);
                self.entries.retain(|entry| entry.queue != *name);
                self.acked_keys.retain(|key| key.queue != *name);
                self.bindings.retain(|(_, queue, _)| queue != name);
                return Ok(Reply::Count(count as u64));
            }
            Call::Pause(name, paused) => self.queue_mut(name)?.paused = *paused,
            Call::DeclareExchange(name, kind) => {
                if self.exchanges.entry(name).or_insert(*kind) != kind {
                    return Err(Refusal::Invalid);
                }
            }
            Call::DeleteExchange(name) => {
                self.exchanges.remove(name).ok_or(Refusal::NoExchange)?;
                self.bindings.retain(|(exchange, ..)| exchange != name);
            }
            &Call::Bind { exchange, queue, key, bound } => {
                self.exchanges.get(exchange).ok_or(Refusal::NoExchange)?;
                self.queue(queue)?;
                self.bindings.remove(&(exchange, queue, key));
                self.bindings.extend(bound.then_some((exchange, queue, key)));
            }
            Call::Commit(parts) => {
                let sent;
                (*self, sent) = self.commit(parts)?;
                return Ok(Reply::Sent(sent));
            }
            Call::Import { queue, message, attempts, age } => {
                self.queue(queue)?;
                return Ok(Reply::Imported(self.import(queue, message, *attempts, *age)));
            }
            &Call::Lease { queue, max, detached } => return self.lease(queue, max, detached),
            Call::Settle(tickets, outcome) => {
                let lost = tickets.iter().filter(|ticket| self.settle(**ticket, outcome).is_err());
                return Ok(Reply::Lost(lost.copied().collect()));
            }
            Call::Extend(ticket, time) => {
                let until = self.now + *time;
                *self.lease_mut(*ticket)?.0 = until;
            }
            Call::Detach(ticket) => *self.lease_mut(*ticket)?.1 = Holder::Token,
            Call::Drop(ticket) => self.lose(Loss::Dropped, |other| other == *ticket),
            Call::Cancel(queue, serial) => {
                self.queue(queue)?;
                let waiting = self.entries_of(queue).any(|e| e.serial == *serial && e.is_waiting());
                self.entries.retain(|entry| !(waiting && entry.serial == *serial));
                return Ok(Reply::Count(waiting.into()));
            }
            Call::Bulk(queue, bulk, choice) => return self.bulk(queue, *bulk, choice),
        }
        Ok(Reply::Done)
    }

    fn lease(&mut self, name: Name, max: usize, detached: bool) -> Result<Reply, Refusal> {
        let queue = self.queue(name)?;
        let deadline = self.now + queue.config.lease_time;
        let holder = if detached { Holder::Token } else { Holder::Process };
        let ready =
            self.entries_of(name).filter(|e| !queue.paused && self.state(e) == State::Ready);
        let mut line: Vec<_> = ready.map(|entry| (Reverse(entry.priority), entry.serial)).collect();
        line.sort();
        let mut leases = Vec::new();
        for (_, serial) in line.into_iter().take(max) {
            let ticket = Ticket(self.fresh_number());
            let entry = self.entry_mut(serial);
            entry.phase = Phase::Leased { ticket, deadline, holder };
            entry.attempts += 1;
            self.totals(name).leased += 1;
            leases.push((ticket, serial));
        }
        Ok(Reply::Leased(leases))
    }

    fn lease_mut(&mut self, wanted: Ticket) -> Result<(&mut SystemTime, &mut Holder), Refusal> {
        let serial = self.leased_by(wanted).ok_or(Refusal::LeaseLost)?;
        match &mut self.entry_mut(serial).phase {
            Phase::Leased { deadline, holder, .. } => Ok((deadline, holder)),
            _ => Err(Refusal::LeaseLost),
        }
    }

    pub(super) fn leased_by(&self, wanted: Ticket) -> Option<Serial> {
        self.leases().find(|(ticket, _)| *ticket == wanted).map(|(_, serial)| serial)
    }

    pub(super) fn settle(&mut self, ticket: Ticket, outcome: &Outcome) -> Result<(), Refusal> {
        let serial = self.leased_by(ticket).ok_or(Refusal::LeaseLost)?;
        self.entry_mut(serial).delivered = true;
        match outcome {
            Outcome::Ack => {
                let Entry { queue, content, .. } = self.remove(serial);
                let until = self.now + self.config(queue).dedup_window;
                self.totals(queue).acked += 1;
                if content.key.is_some() && until > self.now {
                    self.acked_keys.push(AckedKey { queue, serial, content, until });
                }
            }
            Outcome::Nack(error) => self.fail(serial, self.now, error),
            Outcome::Reject(error) | Outcome::Undecodable(error) => {
                self.entry_mut(serial).error = Some(error.as_str().into());
                let rejected = matches!(outcome, Outcome::Reject(_));
                self.die(serial, if rejected { Reason::Rejected } else { Reason::Undecodable });
            }
            Outcome::Release => self.release(serial, Duration::ZERO),
            Outcome::ReleaseAfter(delay) => self.release(serial, *delay),
        }
        Ok(())
    }

    fn wait(&mut self, serial: Serial, from: SystemTime, time: Duration) {
        let due = if time.is_zero() { UNIX_EPOCH } else { from + time };
        self.entry_mut(serial).phase = Phase::Waiting { due };
    }

    pub(super) fn release(&mut self, serial: Serial, delay: Duration) {
        self.wait(serial, self.now, delay);
        let entry = self.entry_mut(serial);
        entry.attempts -= 1;
        let queue = entry.queue;
        self.totals(queue).released += 1;
    }

    /// Ends a failed attempt. Jitter is left out, so a queue that is modelled must have none.
    pub(super) fn fail(&mut self, serial: Serial, at: SystemTime, error: &str) {
        let entry = self.entry_mut(serial);
        entry.error = Some(error.into());
        let (queue, attempts) = (entry.queue, entry.attempts);
        let config = self.config(queue);
        if attempts >= config.max_attempts {
            return self.die(serial, Reason::MaxAttempts);
        }
        let backoff = match &config.backoff {
            Backoff::Steps(waits) => waits.iter().take(attempts as usize).next_back().copied(),
            Backoff::Exponential { first, max, .. } => {
                Some((1..attempts).fold(*first.min(max), |wait, _| (wait * 2).min(*max)))
            }
        };
        self.wait(serial, at, backoff.unwrap_or_default());
        self.totals(queue).nacked += 1;
    }

    pub(super) fn die(&mut self, serial: Serial, reason: Reason) {
        let (queue, at) = (self.entry_mut(serial).queue, self.now);
        let order = self.totals(queue).died.iter().sum();
        let forwarding = self.config(queue).dead_letter_exchange.is_some();
        self.entry_mut(serial).phase = Phase::Dead { reason, at, order, forwarding };
        self.totals(queue).died[reason as usize] += 1;
    }

    fn bulk(&mut self, queue: Name, bulk: Bulk, choice: &Choice) -> Result<Reply, Refusal> {
        self.queue(queue)?;
        if let Bulk::MoveTo(target) = bulk {
            self.queue(target)?;
            if target == queue {
                return Err(Refusal::Invalid);
            }
        }
        let candidates = match bulk {
            Bulk::Replay | Bulk::PurgeDead => self.letters(queue),
            _ => self.entries_of(queue).filter(|e| e.is_waiting()).map(|e| e.serial).collect(),
        };
        let chosen = candidates.into_iter().filter(|serial| self.is_chosen(*serial, choice));
        let limit = choice.select.limit.map_or(usize::MAX, |limit| limit as usize);
        let chosen: Vec<_> = chosen.take(limit).collect();
        for &serial in &chosen {
            match bulk {
                Bulk::Purge | Bulk::PurgeDead => drop(self.remove(serial)),
                Bulk::MoveTo(target) => self.relocate(serial, target)?,
                Bulk::Replay => {
                    self.wait(serial, self.now, Duration::ZERO);
                    let now = self.now;
                    let entry = self.entry_mut(serial);
                    (entry.attempts, entry.waiting_since) = (0, now);
                    self.totals(queue).replayed += 1;
                }
            }
        }
        Ok(Reply::Count(chosen.len() as u64))
    }

    fn is_chosen(&self, serial: Serial, Choice { serials, select }: &Choice) -> bool {
        let info = self.info(serial).expect("the message exists");
        let age = self.now.duration_since(info.died_at.unwrap_or(info.enqueued_at));
        let (age, error) = (age.unwrap_or_default(), info.error.unwrap_or_default());
        serials.as_ref().is_none_or(|serials| serials.contains(&serial))
            && select.keys.as_ref().is_none_or(|keys| info.key.is_some_and(|k| keys.contains(&k)))
            && select.reason.is_none_or(|reason| info.reason == Some(reason))
            && select.error_contains.as_ref().is_none_or(|text| error.contains(text))
            && select.since.is_none_or(|since| age <= since)
            && select.older_than.is_none_or(|least| age >= least)
            && select.state.is_none_or(|state| state == info.state)
    }
}

impl Entry {
    pub(super) fn is_waiting(&self) -> bool {
        matches!(self.phase, Phase::Waiting { .. })
    }
}

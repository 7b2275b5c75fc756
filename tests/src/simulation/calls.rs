//! Calls in flight: starting them, checking their answers, and noting what an answer promises.

use std::task::{Context, Poll, Waker};

use walq::{Chore, Durability, Lease, MessageInfo, Token};

use super::compare::{same, same_message};
use super::driver::{self, Answer, Underway};
use super::history::Mark;
use super::step::Style;
use super::world::World;
use super::{Check, wrong};
use crate::model::{Bulk, Call, Model, Part, Refusal, Reply, Serial, Ticket};

/// The model reads its whole list for everything, so the list must stay short.
const MOST_MESSAGES: usize = 40;
/// How many tokens of ended leases are kept for trying again.
const STALE_TOKENS: usize = 2;

pub(super) struct Flight {
    underway: Underway,
    call: Call,
    expected: Result<Reply, Refusal>,
    /// For a lease, each message as it must be delivered, and whether it has been before.
    deliveries: Vec<(MessageInfo, bool)>,
    tokens: Vec<(Ticket, Token)>,
    /// The call changed the store, and the change is promised to last.
    lasting: bool,
    /// The state right after the call.
    mark: Mark,
}

impl Flight {
    fn poll(&mut self) -> Poll<walq::Result<Answer>> {
        self.underway.as_mut().poll(&mut Context::from_waker(Waker::noop()))
    }

    /// The state after the call has failed or been dropped, given that it had been carried out.
    fn undone(&self, mut model: Model) -> Model {
        if let Ok(Reply::Leased(leases)) = &self.expected {
            leases.iter().for_each(|(ticket, _)| model.withdraw(*ticket));
        }
        model
    }

    fn adds_to_the_store(&self) -> bool {
        match &self.call {
            Call::Commit(parts) => parts.iter().any(|part| !matches!(part, Part::Settle(..))),
            Call::Declare(..) | Call::DeclareExchange(..) | Call::Bind { bound: true, .. } => true,
            Call::Import { .. } => true,
            call => matches!(call, Call::Bulk(_, Bulk::MoveTo(_), _)),
        }
    }
}

impl World<'_> {
    /// Turns the picks in a call into tickets and serials that exist. `None` if there are none.
    fn resolve(&self, mut call: Call) -> Option<Call> {
        let tickets: Vec<_> = self.held.tokens.keys().copied().collect();
        let serials: Vec<_> = self.model().messages().filter(|s| self.ids.knows(*s)).collect();
        let ticket = |pick: &mut Ticket| nth(&tickets, pick.0).map(|found| *pick = found);
        let serial = |pick: &mut Serial| nth(&serials, pick.0).map(|found| *pick = found);
        match &mut call {
            Call::Commit(parts) => {
                let crowded = self.model().messages().len() >= MOST_MESSAGES;
                parts.retain_mut(|part| match part {
                    Part::Settle(pick, _) => ticket(pick).is_some(),
                    Part::Enqueue(queue, _) => !crowded && self.model().counts(queue).is_some(),
                    Part::Publish(..) => !crowded,
                });
                parts.first()?;
            }
            Call::Settle(picks, _) => picks.iter_mut().try_for_each(ticket)?,
            Call::Extend(pick, _) => ticket(pick)?,
            Call::Detach(pick) | Call::Drop(pick) => {
                *pick = nth(&Vec::from_iter(self.held.leases.keys().copied()), pick.0)?;
            }
            Call::Cancel(_, pick) => serial(pick)?,
            Call::Bulk(_, _, choice) => choice.serials.iter_mut().flatten().try_for_each(serial)?,
            _ => {}
        }
        Some(call)
    }

    pub fn call(&mut self, call: &Call, style: Style) -> Check {
        self.resolve(call.clone()).map_or(Ok(()), |call| self.make(call, style))
    }

    pub fn make(&mut self, call: Call, style: Style) -> Check {
        let before = self.model().clone();
        let mut after = before.clone();
        let expected = after.apply(&call);
        let delivery = |serial| Some((after.info(serial)?, before.info(serial)?.delivered));
        let mut flight = Flight {
            underway: driver::start(&self.store, &call, style, &self.ids, &mut self.held),
            deliveries: match &expected {
                Ok(Reply::Leased(leases)) => {
                    leases.iter().filter_map(|(_, s)| delivery(*s)).collect()
                }
                _ => Vec::new(),
            },
            tokens: self.held.tokens.iter().map(|(ticket, token)| (*ticket, *token)).collect(),
            lasting: match call {
                Call::Drop(_) => false,
                Call::Extend(ticket, _) => before.is_detached(ticket) && after != before,
                _ => after != before,
            },
            mark: Mark::default(),
            call,
            expected,
        };
        // A call that needs a new segment takes effect only when that is there.
        let mut answer = flight.poll();
        while answer.is_pending() && (self.store.step(Chore::Provision) | self.note_strikes()) {
            answer = flight.poll();
        }
        self.history.push(after.clone());
        flight.mark = self.history.mark();
        match answer {
            Poll::Pending => self.flights.push(flight),
            Poll::Ready(Err(error)) if Refusal::of(&error).is_none() => {
                self.excuse(&error, flight.adds_to_the_store())?;
                let mut untouched = before;
                if let Call::Detach(ticket) = flight.call {
                    let _ = untouched.apply(&Call::Drop(ticket));
                }
                let carried_out =
                    (!matches!(error, walq::Error::Full)).then(|| flight.undone(after));
                return self.follow(carried_out.into_iter().chain([untouched]).collect());
            }
            Poll::Ready(answer) => self.land(flight, answer)?,
        }
        self.follow(vec![after])
    }

    pub fn poll_flights(&mut self) -> Check {
        let mut index = 0;
        while index < self.flights.len() && !self.is_down() {
            let Poll::Ready(answer) = self.flights[index].poll() else {
                index += 1;
                continue;
            };
            let flight = self.flights.remove(index);
            match answer {
                Err(error) if Refusal::of(&error).is_none() => {
                    self.excuse(&error, false)?;
                    self.follow(vec![flight.undone(self.model().clone())])?;
                }
                answer => self.land(flight, answer)?,
            }
        }
        Ok(())
    }

    pub fn abandon(&mut self, pick: usize) -> Check {
        let Some(index) = pick.checked_rem(self.flights.len()) else { return Ok(()) };
        let undone = self.flights.remove(index).undone(self.model().clone());
        self.coverage.count("calls dropped in flight");
        self.follow(vec![undone])
    }

    fn land(&mut self, flight: Flight, answer: walq::Result<Answer>) -> Check {
        self.coverage.count("calls answered");
        let Flight { call, expected, deliveries, tokens, lasting, mark, .. } = flight;
        // The states on which the answer builds, even if the call itself changed nothing.
        let mut builds_on = Mark::default();
        match (answer, expected) {
            (Err(error), Err(refusal)) if Refusal::of(&error) == Some(refusal) => {}
            (Ok(Answer::Done), Ok(Reply::Done)) => {}
            (Ok(Answer::Count(count)), Ok(Reply::Count(expected))) if count == expected => {}
            (Ok(Answer::Imported(ids)), Ok(Reply::Imported(serial))) if ids.len() == 1 => {
                self.ids.learn(serial, ids[0])?;
            }
            (Ok(Answer::Lost(lost)), Ok(Reply::Lost(expected))) => {
                let token = |wanted| tokens.iter().find(|(ticket, _)| *ticket == wanted);
                let expected = expected.into_iter().filter_map(token).map(|(_, token)| *token);
                same("the lost leases", &lost, &expected.collect())?;
            }
            (Ok(Answer::Sent(sent)), Ok(Reply::Sent(expected))) if sent.len() == expected.len() => {
                for (sent, expected) in sent.iter().zip(expected) {
                    let fate = (expected.duplicate, expected.overflowed);
                    same("duplicate and overflowed", &(sent.duplicate, sent.overflowed), &fate)?;
                    self.ids.learn(expected.serial, sent.id)?;
                    let known =
                        self.history.first_where(mark, |model| model.knows(expected.serial));
                    builds_on = builds_on.max(known);
                }
            }
            (Ok(Answer::Leased(leases)), Ok(Reply::Leased(expected)))
                if leases.len() == expected.len() =>
            {
                for ((lease, pair), (mut info, again)) in
                    leases.into_iter().zip(expected).zip(deliveries)
                {
                    info.delivered = again;
                    same_message(&driver::shown_by(&lease, &info), info, self.setup.tight)?;
                    let free = self.history.first_where(mark, |model| model.is_at_head(pair.1));
                    builds_on = builds_on.max(free);
                    self.hold(pair, lease.token(), Some(lease))?;
                }
            }
            (Ok(Answer::Detached(leases)), Ok(Reply::Leased(expected)))
                if leases.len() == expected.len() =>
            {
                for (((token, found), pair), (info, _)) in
                    leases.into_iter().zip(expected).zip(deliveries)
                {
                    same_message(&found, info, self.setup.tight)?;
                    self.hold(pair, token, None)?;
                }
            }
            (answer, expected) => {
                return wrong(format!("{call:?}\n  store: {answer:?}\n  model: {expected:?}"));
            }
        }
        let plain_lease = matches!(call, Call::Lease { detached: false, .. });
        self.history.written(if lasting { mark } else { builds_on });
        if self.setup.durability == Durability::PowerLoss {
            self.history.durable(if lasting && !plain_lease { mark } else { builds_on });
        }
        Ok(())
    }

    fn hold(
        &mut self,
        (ticket, serial): (Ticket, Serial),
        token: Token,
        lease: Option<Lease>,
    ) -> Check {
        self.ids.learn(serial, token.id())?;
        if self.held.tokens.values().any(|other| *other == token) {
            return wrong(format!("token {token} was handed out twice"));
        }
        let running: Vec<_> = self.model().leases().map(|(ticket, _)| ticket).collect();
        let ended = self.held.tokens.keys().filter(|ticket| !running.contains(ticket));
        for ticket in Vec::from_iter(ended.rev().skip(STALE_TOKENS).copied()) {
            self.held.tokens.remove(&ticket);
            self.held.leases.remove(&ticket);
        }
        self.held.tokens.insert(ticket, token);
        self.held.leases.extend(lease.map(|lease| (ticket, lease)));
        Ok(())
    }
}

fn nth<T: Copy>(items: &[T], pick: u64) -> Option<T> {
    (pick as usize).checked_rem(items.len()).map(|index| items[index])
}

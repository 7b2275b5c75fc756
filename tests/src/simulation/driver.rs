//! Making the model's calls on a real store.

use std::{collections::BTreeMap, future::ready, pin::Pin};

use walq::{
    Enqueued, Error, Lease, Message, MessageId, MessageInfo, QueueConfig, Result, Select, Store,
    Token,
};

use super::compare::Ids;
use super::step::Style;
use crate::model::{Bulk, Call, Part, Ticket};

/// A store's side of a [`Reply`](crate::model::Reply).
#[derive(Debug)]
pub(super) enum Answer {
    Done,
    Count(u64),
    Sent(Vec<Enqueued>),
    Imported(Vec<MessageId>),
    Leased(Vec<Lease>),
    Detached(Vec<(Token, MessageInfo)>),
    Lost(Vec<Token>),
}

pub(super) type Underway = Pin<Box<dyn Future<Output = Result<Answer>>>>;

/// The leases that were handed out, some of which have ended.
#[derive(Default)]
pub(super) struct Holdings {
    pub tokens: BTreeMap<Ticket, Token>,
    pub leases: BTreeMap<Ticket, Lease>,
}

/// Starts a call. One that has no async form is over when this returns.
pub(super) fn start(
    store: &Store,
    call: &Call,
    style: Style,
    ids: &Ids,
    held: &mut Holdings,
) -> Underway {
    let started = match style {
        Style::Blocking => Ok(None),
        Style::Async | Style::Submitted => start_async(store, call, style, held),
    };
    match started.transpose() {
        Some(Ok(underway)) => underway,
        Some(Err(error)) => Box::pin(ready(Err(error))),
        None => Box::pin(ready(call_blocking(store, call, ids, held))),
    }
}

fn start_async(
    store: &Store,
    call: &Call,
    style: Style,
    held: &Holdings,
) -> Result<Option<Underway>> {
    Ok(Some(match call {
        Call::Commit(parts) if style == Style::Submitted => {
            let pending = transaction(store, parts, held)?.submit()?;
            Box::pin(async { pending.await.map(Answer::Sent) })
        }
        Call::Commit(parts) => {
            let transaction = transaction(store, parts, held)?;
            Box::pin(async { transaction.commit_async().await.map(Answer::Sent) })
        }
        &Call::Lease { queue, max, detached: false } => {
            let queue = store.find_queue(queue)?;
            Box::pin(async move { queue.try_lease_batch_async(max).await.map(Answer::Leased) })
        }
        Call::Settle(tickets, outcome) => {
            let (store, tokens, outcome) =
                (store.clone(), held.tokens_of(tickets), outcome.clone());
            Box::pin(async move { store.settle_async(tokens, outcome).await.map(Answer::Lost) })
        }
        _ => return Ok(None),
    }))
}

fn call_blocking(store: &Store, call: &Call, ids: &Ids, held: &mut Holdings) -> Result<Answer> {
    let done = |()| Answer::Done;
    match call {
        Call::Declare(name, config) => {
            store.declare(name, QueueConfig::clone(config)).map(drop).map(done)
        }
        Call::DeleteQueue(name) => store.delete_queue(name).map(Answer::Count),
        Call::Pause(name, true) => store.find_queue(name)?.pause().map(done),
        Call::Pause(name, false) => store.find_queue(name)?.resume().map(done),
        Call::DeclareExchange(name, kind) => store.declare_exchange(name, *kind).map(done),
        Call::DeleteExchange(name) => store.delete_exchange(name).map(done),
        Call::Bind { exchange, queue, key, bound: true } => {
            store.bind(exchange, queue, key).map(done)
        }
        Call::Bind { exchange, queue, key, .. } => store.unbind(exchange, queue, key).map(done),
        Call::Commit(parts) => match &parts[..] {
            [Part::Enqueue(queue, message)] => {
                store.find_queue(queue)?.enqueue(Message::clone(message)).map(|sent| vec![sent])
            }
            [Part::Publish(exchange, key, message)] => {
                store.publish(exchange, key, Message::clone(message))
            }
            _ => transaction(store, parts, held)?.commit(),
        }
        .map(Answer::Sent),
        Call::Import { queue, message, attempts, age } => {
            let (mut info, message) = (MessageInfo::default(), Message::clone(message));
            (info.queue, info.attempts) = (queue.to_string(), *attempts);
            (info.body, info.headers, info.properties) =
                (message.body, message.headers, message.properties);
            (info.key, info.group) = (message.key, message.group);
            (info.priority, info.ttl) = (message.priority, message.ttl);
            (info.enqueued_at, info.waiting_since) = (store.now() - *age, store.now() - *age);
            store.import([info]).map(Answer::Imported)
        }
        Call::Lease { queue, max, detached: false } => {
            store.find_queue(queue)?.try_lease_batch(*max).map(Answer::Leased)
        }
        Call::Lease { queue, max, .. } => {
            store.find_queue(queue)?.lease_detached(*max, None).map(Answer::Detached)
        }
        Call::Settle(tickets, outcome) => {
            store.settle(held.tokens_of(tickets), outcome.clone()).map(Answer::Lost)
        }
        Call::Extend(ticket, time) => store.extend(held.tokens[ticket], *time).map(done),
        Call::Detach(ticket) => {
            held.leases.remove(ticket).ok_or(Error::LeaseLost)?.detach().map(drop).map(done)
        }
        Call::Drop(ticket) => {
            held.leases.remove(ticket);
            Ok(Answer::Done)
        }
        Call::Cancel(queue, serial) => {
            store.find_queue(queue)?.cancel(ids.of(*serial)).map(|was| Answer::Count(was.into()))
        }
        Call::Bulk(queue, bulk, choice) => {
            let (queue, mut select) = (store.find_queue(queue)?, Select::clone(&choice.select));
            select.ids =
                choice.serials.as_ref().map(|all| all.iter().map(|s| ids.of(*s)).collect());
            let count = match bulk {
                Bulk::Replay => queue.replay_dead(select),
                Bulk::PurgeDead => queue.purge_dead(select),
                Bulk::Purge => queue.purge(select),
                Bulk::MoveTo(target) => queue.move_to(&store.find_queue(target)?, select),
            };
            count.map(Answer::Count)
        }
    }
}

fn transaction(store: &Store, parts: &[Part], held: &Holdings) -> Result<walq::Transaction> {
    let mut transaction = store.transaction();
    for part in parts {
        match part {
            Part::Enqueue(queue, message) => {
                transaction.enqueue(&store.find_queue(queue)?, Message::clone(message))
            }
            Part::Publish(exchange, key, message) => {
                transaction.publish(exchange, key, Message::clone(message))
            }
            Part::Settle(ticket, outcome) => {
                transaction.settle_token(held.tokens[ticket], outcome.clone())
            }
        };
    }
    Ok(transaction)
}

impl Holdings {
    pub fn tokens_of(&self, tickets: &[Ticket]) -> Vec<Token> {
        tickets.iter().map(|ticket| self.tokens[ticket]).collect()
    }
}

/// What a lease shows of its message, laid over `expected`, which supplies the rest.
pub(super) fn shown_by(lease: &Lease, expected: &MessageInfo) -> MessageInfo {
    let mut info = expected.clone();
    info.id = lease.id();
    info.queue = lease.queue().into();
    info.attempts = lease.attempt();
    info.delivered = lease.redelivered();
    info.body = lease.body().into();
    info.headers = lease.headers().into();
    info.key = lease.key().map(Into::into);
    info.group = lease.group().map(Into::into);
    info.priority = lease.priority();
    info.ttl = lease.ttl();
    info.properties = lease.properties().into();
    info.exchange = lease.exchange().into();
    info.routing_key = lease.routing_key().into();
    info.deaths = lease.deaths().into();
    info.enqueued_at = lease.enqueued_at();
    info.lease_deadline = Some(lease.deadline());
    info
}

//! Carries out requests. The same code serves a socket's clients and the holder itself.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;
use walq::{Lease, MessageInfo, Outcome, Queue, QueueConfig, State, Store, Token};

use crate::{
    Changes, Draft, Error, Exchange, Job, Record, Reply, Request, Result, Scope, Sent, Settings,
    Settlement, Shown, Stats, Text, Time, Verdict,
    event::LogReader,
    history::History,
    listing::{export, send_pages},
};

/// No request waits longer for something to happen, so none keeps the holder from closing.
const LONGEST_WAIT: Duration = Duration::from_millis(500);

/// Takes each page of a reply but the last.
pub(crate) type Emit<'a> = &'a mut dyn FnMut(Reply) -> Result<()>;

/// What all the sessions on one store share.
pub(crate) struct Host {
    pub store: Store,
    pub history: History,
    /// A declaration reads the settings and writes them back; two at once would lose one.
    declaring: Mutex<()>,
}

impl Host {
    pub fn new(store: &Store) -> Self {
        Self { store: store.clone(), history: History::resume(store), declaring: Mutex::new(()) }
    }
}

/// One client's run of requests.
pub(crate) struct Session {
    host: Arc<Host>,
    remote: bool,
    /// The leases of a worker. Each must last just as long as the worker's process: for the holder
    /// that is a plain lease; for another process, a detached one that is nacked if it hangs up.
    taken: HashMap<Token, Option<Lease>>,
    log: LogReader,
}

impl Session {
    pub fn new(host: Arc<Host>, remote: bool) -> Self {
        Self { host, remote, taken: HashMap::new(), log: LogReader::default() }
    }

    pub fn run(&mut self, request: Request, emit: Emit<'_>) -> Result<Reply> {
        let host = Arc::clone(&self.host);
        let store = &host.store;
        let find = |name: &str| find_queue(store, name);
        let one_or_all = |name: Option<String>| match name {
            Some(name) => find(&name).map(|queue| vec![queue]),
            None => Ok(store.queues()),
        };
        Ok(match request {
            Request::Declare(name, changes) => vec![declare(&host, &name, changes)?].into(),
            Request::Settings(name) => {
                one_or_all(name)?.iter().map(Settings::of).collect::<Result<Vec<_>>>()?.into()
            }
            Request::Pause(name, true) => find(&name)?.pause()?.into(),
            Request::Pause(name, false) => find(&name)?.resume()?.into(),
            Request::Delete(name) => store.delete_queue(find(&name)?.name())?.into(),
            Request::Enqueue(name, draft, bodies) => {
                enqueue(&store.queue(&name)?, &draft, &bodies, emit)?
            }
            Request::Publish(exchange, key, draft, body) => {
                let sent = store.publish(&exchange, &key, draft.with_body(body))?;
                sent.into_iter().map(Sent::from).collect::<Vec<_>>().into()
            }
            Request::Lease(name, max, time) => {
                let leases = find(&name)?.lease_detached(max, time)?.into_iter();
                let record = |(token, message): (_, MessageInfo)| {
                    Ok(Record { token: Some(Text(token)), ..message.into() })
                };
                send_pages(leases.map(record), emit)?
            }
            Request::Take(name, wait) => self.take(&find(&name)?, wait)?.into(),
            Request::Settle(tokens, settlement) => self.settle(&tokens, settlement)?.into(),
            Request::Stats(name) => Stats::of(store, &one_or_all(name)?).into(),
            Request::Show(id) => Box::new(show(store, id)?).into(),
            Request::List(chosen) => send_pages(chosen.messages(&find(&chosen.queue)?)?, emit)?,
            Request::Ids(chosen) => {
                let ids =
                    chosen.messages(&find(&chosen.queue)?)?.map(|message| Ok(message?.id.get()));
                ids.collect::<Result<Vec<_>>>()?.into()
            }
            Request::Count(chosen) => chosen.count(&find(&chosen.queue)?)?.into(),
            Request::Replay(chosen) => find(&chosen.queue)?.replay_dead(chosen.select())?.into(),
            Request::Purge(chosen) if chosen.scope == Scope::Dead => {
                find(&chosen.queue)?.purge_dead(chosen.select())?.into()
            }
            Request::Purge(chosen) => find(&chosen.queue)?.purge(chosen.select())?.into(),
            Request::Move(chosen, to) => {
                find(&chosen.queue)?.move_to(&find(&to)?, chosen.select())?.into()
            }
            Request::Cancel(id) => cancel(store, id)?.into(),
            Request::DeclareExchange(name, kind) => store.declare_exchange(&name, kind.0)?.into(),
            Request::DeleteExchange(name) => store.delete_exchange(&name)?.into(),
            Request::Bind(exchange, queue, key) => {
                store.bind(&exchange, find(&queue)?.name(), &key)?.into()
            }
            Request::Unbind(exchange, queue, key) => {
                store.unbind(&exchange, find(&queue)?.name(), &key)?.into()
            }
            Request::Exchanges => exchanges(store).into(),
            Request::Export(mut names, after) => {
                names.sort();
                names.dedup();
                let named = names.iter().map(|name| find(name)).collect::<Result<Vec<_>>>()?;
                let queues = if named.is_empty() { store.queues() } else { named };
                send_pages(export(&queues, after.into())?, emit)?
            }
            Request::CheckImport(records) => check_import(store, records).into(),
            Request::Import(records) => import(store, records)?.into(),
            Request::Backup(path) => store.backup(path)?.into(),
            Request::Verify => Verdict::from(store.verify()?).into(),
            Request::Log(from, wait) => self.log.page(store, from, wait.min(LONGEST_WAIT))?.into(),
            Request::KeepHistory(retention) => host.history.keep(retention)?.into(),
            Request::History(id, key) => host.history.story(id, key.as_deref())?.into(),
        })
    }

    /// Fails the attempts of a worker that hung up without settling them.
    pub fn abandon(self) {
        if !self.taken.is_empty() {
            let outcome = Outcome::Nack("the worker's process died".to_owned());
            // If the store cannot take this, the leases run out instead.
            let _ = self.host.store.settle(self.taken.into_keys(), outcome);
        }
    }

    fn take(&mut self, queue: &Queue, wait: Duration) -> Result<Option<Job>> {
        let lease_time = queue.config()?.lease_time;
        let Some(lease) = queue.lease_timeout(wait.min(LONGEST_WAIT))? else { return Ok(None) };
        let mut job = Job {
            token: Text(lease.token()),
            lease_time,
            attempt: lease.attempt(),
            key: lease.key().map(str::to_owned),
            group: lease.group().map(str::to_owned),
            body: lease.body().to_vec(),
        };
        if self.remote {
            job.token.0 = match lease.detach() {
                Err(walq::Error::LeaseLost) => return Ok(None),
                token => token?,
            };
            self.taken.insert(job.token.0, None);
        } else {
            self.taken.insert(job.token.0, Some(lease));
        }
        Ok(Some(job))
    }

    fn settle(&mut self, tokens: &[Text<Token>], how: Settlement) -> Result<Vec<Text<Token>>> {
        let store = &self.host.store;
        let tokens = tokens.iter().map(|token| token.0);
        let mut lost = Vec::new();
        match how.into_outcome() {
            Ok(outcome) => {
                lost = store.settle(tokens.clone(), outcome)?;
                tokens.for_each(|token| drop(self.taken.remove(&token)));
            }
            Err(time) => {
                for token in tokens {
                    match store.extend(token, time) {
                        Err(walq::Error::LeaseLost) => lost.push(token),
                        extended => extended?,
                    }
                }
            }
        }
        Ok(lost.into_iter().map(Text).collect())
    }
}

/// Finds a queue without creating it.
///
/// # Errors
///
/// If there is no such queue, the error suggests the one whose name is closest.
pub fn find_queue(store: &Store, name: &str) -> Result<Queue> {
    store.find_queue(name).map_err(|error| {
        let queues = store.queues();
        let likeness = |other: &str| strsim::jaro(&name.to_lowercase(), &other.to_lowercase());
        let scored = queues.iter().map(|queue| (likeness(queue.name()), queue.name()));
        match (&error, scored.max_by(|a, b| a.0.total_cmp(&b.0))) {
            (walq::Error::NoQueue { .. }, Some((0.7.., closest))) => {
                Error::refused(format!("{error}; did you mean {closest:?}?"))
            }
            _ => error.into(),
        }
    })
}

fn declare(host: &Host, name: &str, changes: Changes) -> Result<Settings> {
    let _alone = host.declaring.lock();
    let current = match host.store.find_queue(name) {
        Err(walq::Error::NoQueue { .. }) => QueueConfig::new(),
        queue => queue?.config()?,
    };
    Settings::of(&host.store.declare(name, changes.apply(current)?)?)
}

/// A batch is all or nothing, but how the bodies came to share one is chance. So one that is refused
/// is halved until the first body that does not fit is found.
fn enqueue(queue: &Queue, draft: &Draft, bodies: &[Vec<u8>], emit: Emit<'_>) -> Result<Reply> {
    use walq::Error::{Full, QueueFull, TooLarge};
    match queue.enqueue_batch(bodies.iter().map(|body| draft.with_body(body.clone()))) {
        Err(Full | QueueFull { .. } | TooLarge { .. }) if bodies.len() > 1 => {
            let (front, back) = bodies.split_at(bodies.len() / 2);
            let sent = enqueue(queue, draft, front, emit)?;
            emit(sent)?;
            enqueue(queue, draft, back, emit)
        }
        sent => Ok(sent?.into_iter().map(Sent::from).collect::<Vec<_>>().into()),
    }
}

fn find_message(store: &Store, id: u64) -> Result<MessageInfo> {
    store.message(id.into())?.ok_or_else(|| {
        Error::refused(format!("there is no message {id}; it may have been acked or deleted"))
    })
}

fn show(store: &Store, id: u64) -> Result<Shown> {
    let message = find_message(store, id)?;
    let until = |time: Option<SystemTime>| {
        time.map_or(String::new(), |t| format!(" until {}", Time::from(t)))
    };
    let mut why = match (message.state, message.held_by) {
        (State::Dead, _) => "it is a dead letter, and stays one until it is replayed".to_owned(),
        (State::Leased, _) => format!("it is out on a lease{}", until(message.lease_deadline)),
        (State::Delayed, _) if message.attempts > 0 => {
            format!("it is in backoff{}", until(message.due_at))
        }
        (State::Delayed, _) => format!("it is delayed{}", until(message.due_at)),
        (State::Held, Some(other)) => format!("its group is held back by message {other}"),
        (State::Held, None) => "its group is held back".to_owned(),
        (State::Ready, _) => "it is ready, and no consumer has reached it yet".to_owned(),
    };
    if store.find_queue(&message.queue)?.stats().paused {
        why += "; the queue is paused";
    }
    Ok(Shown { record: message.into(), why })
}

fn cancel(store: &Store, id: u64) -> Result<()> {
    if store.find_queue(&find_message(store, id)?.queue)?.cancel(id.into())? {
        return Ok(());
    }
    let state = find_message(store, id)?.state;
    Err(Error::refused(format!("message {id} is {state}; only a waiting one can be cancelled")))
}

fn exchanges(store: &Store) -> Vec<Exchange> {
    let exchanges = store.exchanges().into_iter().map(|exchange| Exchange {
        name: exchange.name,
        kind: Text(exchange.kind),
        bindings: exchange.bindings.into_iter().map(|b| (b.queue, b.key)).collect(),
    });
    exchanges.collect()
}

fn check_import(store: &Store, records: Vec<Record>) -> Option<(usize, String)> {
    let now = store.now();
    let check = |record: Record| Ok::<_, Error>(store.check_import(&record.into_message(now)?)?);
    let mut checked = records.into_iter().map(check).enumerate();
    checked.find_map(|(index, result)| Some((index, result.err()?.to_string())))
}

fn import(store: &Store, records: Vec<Record>) -> Result<u64> {
    let now = store.now();
    let messages = records.into_iter().map(|record| record.into_message(now));
    let messages = messages.collect::<Result<Vec<_>>>()?;
    for run in messages.chunk_by(|a, b| a.queue == b.queue) {
        store.queue(&run[0].queue)?;
    }
    Ok(store.import(messages)?.len() as u64)
}

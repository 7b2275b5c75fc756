//! Looking at a store, and comparing what it shows with a state of the model.

use std::{collections::BTreeMap, fmt::Debug};

use walq::{Exchange, MessageId, MessageInfo, QueueConfig, Select, Store};

use super::step::QUEUES;
use super::{Check, wrong};
use crate::model::{Counts, Model, Serial};

/// The ids that the store has shown for the model's serials.
#[derive(Clone, Default)]
pub(super) struct Ids(BTreeMap<Serial, MessageId>);

impl Ids {
    pub fn knows(&self, serial: Serial) -> bool {
        self.0.contains_key(&serial)
    }

    pub fn of(&self, serial: Serial) -> MessageId {
        self.0[&serial]
    }

    /// An id never changes, and ids rise with serials. So none is used twice, even after a crash
    /// has taken its message away.
    fn allows(&self, serial: Serial, id: MessageId) -> Check {
        if let Some(known) = self.0.get(&serial) {
            return same("the id of a message", &id, known);
        }
        let (before, after) = (self.0.range(..serial).next_back(), self.0.range(serial..).next());
        let rises =
            before.is_none_or(|(_, low)| *low < id) && after.is_none_or(|(_, high)| id < *high);
        if rises {
            Ok(())
        } else {
            wrong(format!("id {id} is not between {before:?} and {after:?}"))
        }
    }

    pub fn learn(&mut self, serial: Serial, id: MessageId) -> Check {
        self.allows(serial, id)?;
        self.0.insert(serial, id);
        Ok(())
    }
}

pub(super) fn same<T: PartialEq + Debug>(what: &str, found: &T, expected: &T) -> Check {
    if found == expected {
        return Ok(());
    }
    wrong(format!("{what} differs\n  store: {found:?}\n  model: {expected:?}"))
}

/// Compares all but the ids.
pub(super) fn same_message(found: &MessageInfo, mut expected: MessageInfo, tight: bool) -> Check {
    if let (Some(text), Some(part)) = (&found.error, &expected.error)
        && (text.contains(part) || (tight && text.contains("not kept")))
    {
        expected.error.clone_from(&found.error);
    }
    expected.id = found.id;
    same("a message", found, &expected)
}

/// The stats of each queue that a run may have. Taking them needs no disk operation.
#[derive(Debug, PartialEq)]
pub(super) struct Census([Option<Counts>; QUEUES.len()]);

impl Census {
    pub fn of_store(store: &Store) -> Self {
        Self(QUEUES.map(|name| store.find_queue(name).ok().map(|queue| queue.stats().into())))
    }

    pub fn of_model(model: &Model) -> Self {
        Self(QUEUES.map(|name| model.counts(name)))
    }

    pub fn fits(&self, model: &Model) -> bool {
        QUEUES.iter().zip(&self.0).all(|(name, counts)| model.counts(name) == *counts)
    }
}

/// All that a store shows.
pub(super) struct Sight {
    pub census: Census,
    /// Each queue's settings and its box, oldest death first.
    queues: BTreeMap<String, (QueueConfig, Vec<MessageId>)>,
    exchanges: Vec<Exchange>,
    /// By id.
    pub messages: Vec<MessageInfo>,
}

impl Sight {
    pub fn of(store: &Store) -> walq::Result<Self> {
        let (mut queues, mut messages) = (BTreeMap::new(), Vec::new());
        for queue in store.queues() {
            let start = messages.len();
            for letter in queue.dead_letters(Select::all()) {
                messages.push(letter?.message);
            }
            let letters = messages[start..].iter().map(|letter| letter.id).collect();
            for message in queue.list(Select::all()) {
                messages.push(message?);
            }
            queues.insert(queue.name().to_owned(), (queue.config()?, letters));
        }
        messages.sort_by_key(|message| message.id);
        let exchanges = store.exchanges().into_iter().filter(|x| !x.name.is_empty()).collect();
        Ok(Self { census: Census::of_store(store), queues, exchanges, messages })
    }

    /// Whether this is what a store in the model's state shows.
    pub fn compare(&self, model: &Model, ids: &Ids, tight: bool) -> Check {
        same("the stats", &self.census, &Census::of_model(model))?;
        same("the number of messages", &self.messages.len(), &model.messages().len())?;
        let id_of: BTreeMap<_, _> = self.pairs(model).collect();
        for (serial, found) in model.messages().zip(&self.messages) {
            let mut expected = model.info(serial).expect("it exists");
            expected.held_by = expected.held_by.map(|head| id_of[&Serial(head.get())]);
            same_message(found, expected, tight)?;
            ids.allows(serial, found.id)?;
        }
        for (name, config) in model.queues() {
            let letters = model.letters(name).iter().map(|serial| id_of[serial]).collect();
            same("a queue's settings", &self.queues[name].0, config)?;
            same("the order of a box", &self.queues[name].1, &letters)?;
        }
        let exchanges = self.exchanges.iter().map(|exchange| (&*exchange.name, exchange.kind));
        same("the exchanges", &Vec::from_iter(exchanges), &model.exchanges().collect())?;
        let mut bindings = Vec::new();
        for exchange in &self.exchanges {
            bindings
                .extend(exchange.bindings.iter().map(|b| (&*exchange.name, &*b.queue, &*b.key)));
        }
        bindings.sort_unstable();
        same("the bindings", &bindings, &model.bindings().collect())
    }

    /// The id of each message, given a state that this has been found to match.
    pub fn pairs(&self, model: &Model) -> impl Iterator<Item = (Serial, MessageId)> {
        model.messages().zip(self.messages.iter().map(|message| message.id))
    }
}

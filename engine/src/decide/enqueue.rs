//! Enqueueing and publishing: routes, keys and bounds are settled for a whole batch first.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::{Change, Halt};
use crate::envelope::Prepared;
use crate::ids::{QueueId, QueueRef};
use crate::log::blob::Blob;
use crate::state::entry::Note;
use crate::state::keys::Key;
use crate::state::queue::Queue;
use crate::state::record::{Event, RECORD_BYTES, Record};
use crate::state::{CHECKPOINT_BYTES_PER_MESSAGE, State};
use crate::time::Time;
use crate::{Enqueued, Error, Few, MessageId, Overflow, Reason, Result, Token};

#[derive(Clone, Copy)]
pub(crate) enum To<'a> {
    Queue(&'a QueueRef),
    Exchange {
        name: &'a str,
        routing_key: &'a str,
    },
    /// Queues that are known to exist.
    Queues(&'a [QueueId]),
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Rules<'a> {
    /// The messages are already in the store, so none may be taken for a duplicate.
    pub never_duplicates: bool,
    pub allow_unroutable: bool,
    /// The messages that the same transaction acks.
    pub acked: &'a [Token],
}

struct Step<'a> {
    queue: QueueId,
    message: &'a Prepared<'a>,
    max_priority: u8,
    /// An earlier step has stored its blob.
    copy: bool,
    result: Enqueued,
}

/// What a batch will do. It is carried out by [`Change::send`] under the same lock.
pub(crate) struct Plan<'a> {
    steps: Few<Step<'a>>,
    next_id: u64,
    bytes: usize,
    index_bytes: u64,
}

struct Planner<'s, 'a> {
    state: &'s State,
    now: Time,
    rules: Rules<'s>,
    plan: Plan<'a>,
    /// Made for the first message that has a key or meets a bound.
    seen: Option<Seen<'a>>,
}

struct Seen<'a> {
    acked: BTreeSet<(QueueId, MessageId)>,
    /// The keys that the batch itself brings, with the hashes of their bodies.
    keys: HashMap<(QueueId, &'a str), (MessageId, u64)>,
    /// The loads of bounded queues, as they will be.
    loads: BTreeMap<QueueId, (u64, u64)>,
}

impl Seen<'_> {
    fn new(rules: Rules) -> Self {
        let acked = rules.acked.iter().map(|token| (token.queue, token.id)).collect();
        Self { acked, keys: HashMap::new(), loads: BTreeMap::new() }
    }
}

impl<'a> Planner<'_, 'a> {
    #[inline]
    fn add(&mut self, to: To, message: &'a Prepared) -> Result<()> {
        let routed;
        let queues = match to {
            To::Queue(queue) => {
                let found = self.state.queue(queue.id).ok_or_else(|| queue.missing())?;
                return self.add_to(queue.id, found, message, &mut false);
            }
            To::Queues(queues) => queues,
            To::Exchange { name, routing_key } => {
                routed = self.state.route(name, routing_key)?;
                if routed.is_empty() && !self.rules.allow_unroutable {
                    return Err(Error::NoRoute {
                        exchange: name.into(),
                        routing_key: routing_key.into(),
                    });
                }
                &routed
            }
        };
        let (state, mut stored) = (self.state, false);
        let mut found = queues.iter().filter_map(|id| Some((*id, state.queue(*id)?)));
        found.try_for_each(|(id, queue)| self.add_to(id, queue, message, &mut stored))
    }

    #[inline(always)]
    fn add_to(
        &mut self,
        id: QueueId,
        queue: &Queue,
        message: &'a Prepared,
        stored: &mut bool,
    ) -> Result<()> {
        let (max_priority, copy) = (queue.config.max_priority, *stored);
        let original = match message.key() {
            Some(key) if !self.rules.never_duplicates => self.original(id, queue, key)?,
            _ => None,
        };
        let result = if let Some(first) = original {
            Enqueued { id: first, duplicate: true, overflowed: false }
        } else {
            let overflowed = queue.is_bounded() && self.overflows(id, queue, message)?;
            let plan = &mut self.plan;
            plan.next_id += 1;
            plan.bytes += RECORD_BYTES * (1 + usize::from(overflowed)) + message.terms_bytes();
            plan.bytes += if std::mem::replace(stored, true) { 0 } else { message.len() };
            plan.index_bytes += CHECKPOINT_BYTES_PER_MESSAGE;
            plan.index_bytes += message.key().map_or(0, |_| message.terms_bytes() as u64);
            Enqueued { id: MessageId(plan.next_id - 1), duplicate: false, overflowed }
        };
        self.plan.steps.push(Step { queue: id, message, max_priority, copy, result });
        Ok(())
    }

    /// The message of which this one is a duplicate.
    fn original(&mut self, id: QueueId, queue: &Queue, key: &'a Key) -> Result<Option<MessageId>> {
        let seen = self.seen.get_or_insert_with(|| Seen::new(self.rules));
        let freed =
            |known| queue.config.dedup_window.is_zero() && seen.acked.contains(&(id, known));
        let stored =
            queue.keys.find(&key.text, self.now).map(|known| (known.id, known.key.body_hash));
        let mut conflict = None;
        for (known, body_hash) in stored.filter(|(known, _)| !freed(*known)) {
            if body_hash == key.body_hash {
                return Ok(Some(known));
            }
            conflict = conflict.or(Some(known));
        }
        let new = (MessageId(self.plan.next_id), key.body_hash);
        let (known, body_hash) = *seen.keys.entry((id, &key.text)).or_insert(new);
        match conflict.or((body_hash != key.body_hash).then_some(known)) {
            Some(id) => Err(Error::KeyConflict {
                queue: queue.name.to_string(),
                key: key.text.to_string(),
                id,
            }),
            None => Ok((known != new.0).then_some(known)),
        }
    }

    /// Whether the message dies on arrival. The oldest are dropped later, as a deadline is met.
    fn overflows(&mut self, id: QueueId, queue: &Queue, message: &Prepared) -> Result<bool> {
        let seen = self.seen.get_or_insert_with(|| Seen::new(self.rules));
        let load = seen.loads.entry(id).or_insert_with(|| {
            let acked = seen.acked.range((id, MessageId(0))..=(id, MessageId(u64::MAX)));
            let leaving = acked
                .filter(|_| !queue.config.limit_ready_only)
                .filter_map(|(_, id)| queue.get(*id));
            leaving.fold(queue.load(), |(length, bytes), entry| {
                (length - 1, bytes - u64::from(entry.blob.shape.body))
            })
        });
        let grown = (load.0 + 1, load.1 + message.body_len());
        match queue.config.overflow {
            _ if !queue.exceeds_bounds(grown) => *load = grown,
            // It could never fit, and the messages before it must not die in vain.
            Overflow::DropOldest => return Ok(queue.exceeds_bounds((1, message.body_len()))),
            Overflow::DropNew => return Ok(true),
            Overflow::Refuse => return Err(Error::QueueFull { queue: queue.name.to_string() }),
        }
        Ok(false)
    }
}

impl Change<'_> {
    /// Plans a batch, and secures room for it and for `other_bytes` of records that go with it.
    pub fn plan<'a>(
        &mut self,
        messages: impl Iterator<Item = (To<'a>, &'a Prepared<'a>)>,
        rules: Rules,
        other_bytes: usize,
    ) -> Result<Plan<'a>, Halt> {
        let steps = Few::with_capacity(messages.size_hint().0);
        let mut planner = Planner {
            state: self.state,
            now: self.time,
            rules,
            plan: Plan { steps, next_id: self.state.next_id, bytes: 0, index_bytes: 0 },
            seen: None,
        };
        for (to, message) in messages {
            planner.add(to, message)?;
        }
        let plan = planner.plan;
        match (plan.bytes, other_bytes) {
            _ if plan.next_id > MessageId::LIMIT => return Err(Error::Full.into()),
            (0, 0) => {}
            (0, _) => self.require(other_bytes)?,
            _ => self.require_growth(plan.bytes + other_bytes, plan.index_bytes)?,
        }
        Ok(plan)
    }

    pub fn send(&mut self, plan: &Plan) -> Few<Enqueued> {
        if plan.bytes > 0 {
            self.reserve_ids(plan.next_id);
        }
        self.aftermath.owed += plan.steps.len();
        let mut blob = Blob::default();
        for &Step { queue, message, max_priority, copy, result } in &plan.steps {
            if result.duplicate {
                continue;
            }
            let (id, parts) = (result.id, message.parts());
            let (shape, terms) = (parts.shape(), message.terms(self.now, max_priority));
            self.touch(queue);
            if copy {
                self.record(&Record::Queue(queue, Event::Copy { id, blob, terms }), None);
            } else {
                let record = Record::Queue(queue, Event::Enqueue { id, shape, terms });
                blob = self.record(&record, Some(parts));
            }
            if result.overflowed {
                self.kill(queue, id, Reason::Overflow, (Note::None, None));
            }
        }
        plan.steps.iter().map(|step| step.result).collect()
    }
}

//! What a run has been promised, to hold a recovered store to.

use std::collections::{BTreeMap, BTreeSet};

use walq::{MessageId, Queue, Select, State};

use super::{Test, text};

#[derive(Debug, Default)]
pub struct Ledger {
    kept: BTreeMap<MessageId, String>,
    gone: BTreeSet<MessageId>,
    highest: u64,
}

impl Ledger {
    pub fn enqueued(&mut self, id: MessageId, body: &str) {
        assert!(id.get() > self.highest, "id {id} follows {}", self.highest);
        self.highest = id.get();
        self.kept.insert(id, body.to_owned());
    }

    /// From here until the ack is confirmed, the message may be there or not.
    pub fn acking(&mut self, id: MessageId) {
        self.kept.remove(&id);
    }

    pub fn acked(&mut self, id: MessageId) {
        self.gone.insert(id);
    }

    /// Nothing confirmed is missing or changed, nothing acked is back, and no id is used again.
    pub fn check(&mut self, queue: &Queue) -> Test {
        let mut found = BTreeMap::new();
        for message in queue.list(Select::all()).chain(queue.list(Select::all().state(State::Dead)))
        {
            let message = message?;
            assert!(!self.gone.contains(&message.id), "{} was acked and is back", message.id);
            assert!(found.insert(message.id, text(&message.body)).is_none());
            self.highest = self.highest.max(message.id.get());
        }
        for (id, body) in &self.kept {
            assert_eq!(found.get(id), Some(body), "message {id}");
        }
        self.enqueued(queue.enqueue("after recovery")?.id, "after recovery");
        Ok(())
    }
}

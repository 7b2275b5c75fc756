//! The keys that a queue holds, and those that it remembers for the dedup window.

use bincode::{Decode, Encode};
use xxhash_rust::xxh3::xxh3_64;

use super::paged::{Keyed, Paged};
use crate::MessageId;
use crate::time::Time;

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub(crate) struct Key {
    pub text: Box<str>,
    /// Tells a duplicate from a conflict, also once the body is gone.
    pub body_hash: u64,
}

impl Key {
    pub fn new(text: &str, body: &[u8]) -> Self {
        Self { text: text.into(), body_hash: xxh3_64(body) }
    }
}

#[derive(Clone, Debug, Encode, Decode)]
pub(crate) struct KeyEntry {
    pub id: MessageId,
    pub key: Key,
    /// When it is forgotten; never, while the queue holds its message.
    pub until: Time,
}

impl Keyed for KeyEntry {
    type Key = MessageId;
    fn key(&self) -> MessageId {
        self.id
    }
}

impl KeyEntry {
    /// At most this much of a checkpoint.
    fn bytes(&self) -> u64 {
        self.key.text.len() as u64 + 30
    }
}

fn hash(text: &str) -> u64 {
    xxh3_64(text.as_bytes())
}

/// Messages that are never deduplicated may share a key, so a key can have several entries.
#[derive(Default)]
pub(crate) struct Keys {
    pub by_id: Paged<KeyEntry>,
    by_hash: Paged<(u64, MessageId)>,
    by_time: Paged<(Time, MessageId)>,
    pub bytes: u64,
}

impl Keys {
    pub fn insert(&mut self, entry: KeyEntry) {
        self.remove(entry.id);
        self.by_hash.insert((hash(&entry.key.text), entry.id));
        if entry.until != Time::NEVER {
            self.by_time.insert((entry.until, entry.id));
        }
        self.bytes += entry.bytes();
        self.by_id.insert(entry);
    }

    #[inline]
    pub fn remove(&mut self, id: MessageId) {
        if let Some(entry) = self.by_id.remove(id) {
            self.by_hash.remove((hash(&entry.key.text), id));
            self.by_time.remove((entry.until, id));
            self.bytes -= entry.bytes();
        }
    }

    /// Keeps the key of an acked message, if it has one, until `until`.
    #[inline]
    pub fn keep_until(&mut self, id: MessageId, until: Time) {
        if let Some(entry) = self.by_id.get_mut(id) {
            entry.until = until;
            self.by_time.insert((until, id));
        }
    }

    /// The entries for a key that count at `now`, by id.
    pub fn find(&self, text: &str, now: Time) -> impl Iterator<Item = &KeyEntry> {
        let hash = hash(text);
        let same_hash =
            self.by_hash.iter_from((hash, MessageId(0))).take_while(move |e| e.0 == hash);
        let entries = same_hash.filter_map(|(_, id)| self.by_id.get(*id));
        entries.filter(move |entry| *entry.key.text == *text && entry.until > now)
    }

    /// The key that is forgotten next. As nobody can tell when exactly, its time is rounded up to
    /// a whole second, and keys go in bulk.
    pub fn next_forgotten(&self) -> Option<(Time, MessageId)> {
        self.by_time.first().map(|(until, id)| (Time(until.plus_ms(999).0 / 1000 * 1000), *id))
    }
}

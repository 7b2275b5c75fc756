//! Exchanges, and matching routing keys against their bindings.

use std::collections::BTreeSet;

use crate::ExchangeKind;
use crate::ids::QueueId;

#[derive(Clone, Debug)]
pub(crate) struct Exchange {
    pub kind: ExchangeKind,
    pub metadata: Vec<u8>,
    pub bindings: BTreeSet<(String, QueueId)>,
}

/// What a binding takes in a checkpoint and the catalog together.
pub(super) fn binding_bytes(exchange: &str, key: &str) -> u64 {
    2 * (exchange.len() + key.len() + 16) as u64
}

impl Exchange {
    /// As [`binding_bytes`], for the exchange with all its bindings.
    pub fn index_bytes(&self, name: &str) -> u64 {
        let bindings = self.bindings.iter().map(|(key, _)| binding_bytes(name, key));
        binding_bytes(name, "") + 2 * self.metadata.len() as u64 + bindings.sum::<u64>()
    }

    /// The queues that a routing key reaches, each once, oldest queue first.
    pub fn route(&self, routing_key: &str) -> Vec<QueueId> {
        let queue = |(_, queue): &(String, QueueId)| *queue;
        let mut queues: Vec<_> = match self.kind {
            ExchangeKind::Direct => {
                let from = self.bindings.range((routing_key.to_owned(), QueueId(0))..);
                from.take_while(|(key, _)| key == routing_key).map(queue).collect()
            }
            ExchangeKind::Fanout => self.bindings.iter().map(queue).collect(),
            ExchangeKind::Topic => {
                let words: Vec<_> = words(routing_key).collect();
                self.bindings.iter().filter(|(key, _)| matches(key, &words)).map(queue).collect()
            }
        };
        queues.sort_unstable();
        queues.dedup();
        queues
    }
}

/// As in AMQP, an empty key has no words, rather than one empty word.
fn words(key: &str) -> impl Iterator<Item = &str> + Clone {
    key.split('.').filter(move |_| !key.is_empty())
}

/// Only the latest `#` is ever retried, so no pattern takes more than quadratic time.
fn matches(pattern: &str, key: &[&str]) -> bool {
    let (mut pattern, mut at, mut retry) = (words(pattern), 0, None);
    loop {
        match (pattern.next(), key.get(at)) {
            (Some("#"), _) => retry = Some((pattern.clone(), at)),
            (Some(part), Some(word)) if part == "*" || part == *word => at += 1,
            (None, None) => return true,
            _ => match &mut retry {
                Some((rest, from)) if *from < key.len() => {
                    *from += 1;
                    (pattern, at) = (rest.clone(), *from);
                }
                _ => return false,
            },
        }
    }
}

//! Which queues a published message reaches.

use walq::ExchangeKind;

use super::{Model, Name, Refusal};

impl Model {
    /// The queues, oldest first.
    pub(super) fn route(&self, exchange: &str, routing_key: &str) -> Result<Vec<Name>, Refusal> {
        let names = self.queues.iter().map(|queue| queue.name);
        if exchange.is_empty() {
            return Ok(names.filter(|name| *name == routing_key).collect());
        }
        let kind = self.exchanges.get(exchange).ok_or(Refusal::NoExchange)?;
        let matches = |key: &str| match kind {
            ExchangeKind::Direct => key == routing_key,
            ExchangeKind::Fanout => true,
            ExchangeKind::Topic => topic_matches(&words(key), &words(routing_key)),
        };
        let bound = |name: &Name| {
            let mut bindings = self.bindings.iter();
            bindings.any(|(from, to, key)| *from == exchange && to == name && matches(key))
        };
        Ok(names.filter(bound).collect())
    }
}

fn words(key: &str) -> Vec<&str> {
    if key.is_empty() { Vec::new() } else { key.split('.').collect() }
}

fn topic_matches(pattern: &[&str], key: &[&str]) -> bool {
    match (pattern, key) {
        (["#", rest @ ..], _) => (0..=key.len()).any(|taken| topic_matches(rest, &key[taken..])),
        ([part, rest @ ..], [word, more @ ..]) => {
            (*part == "*" || part == word) && topic_matches(rest, more)
        }
        _ => pattern.is_empty() && key.is_empty(),
    }
}

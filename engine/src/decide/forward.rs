//! Publishing dead letters to their queue's dead-letter exchange.
//!
//! A copy needs the body, which is on disk, so this is a second step: a death only marks the letter
//! as outbound. Its copies then arrive, and it leaves or goes to the box, in one frame.

use super::{Change, Halt, Rules, To};
use crate::envelope::{DEATHS, Envelope, Prepared, Wishes};
use crate::ids::QueueId;
use crate::log::blob::Loaded;
use crate::state::entry::{Entry, Phase};
use crate::state::record::{Event, RECORD_BYTES, Removal};
use crate::{Death, QueueConfig, Reason};

/// An outbound letter, as it will arrive.
pub(crate) struct Letter {
    exchange: String,
    routing_key: String,
    deaths: Vec<Death>,
    message: Prepared<'static>,
}

impl Letter {
    /// Gives `Ok(None)` if the queue has no exchange any more, and `Err` if the letter is damaged.
    pub fn new(
        queue: &str,
        config: &QueueConfig,
        entry: &Entry,
        stored: &Loaded,
    ) -> Result<Option<Self>, ()> {
        let mut envelope = Envelope::open(stored)?.unwrap_or_default();
        let (Some(exchange), Phase::Outbound(reason)) = (&config.dead_letter_exchange, entry.phase)
        else {
            return Ok(None);
        };
        let (came_through, came_under) = envelope.route(queue);
        let routing_key =
            config.dead_letter_routing_key.as_deref().unwrap_or(came_under).to_owned();
        let new = Death {
            queue: queue.into(),
            reason,
            count: 0,
            time: entry.at.into(),
            exchange: came_through.into(),
            routing_key: came_under.into(),
            ttl: entry.ttl(),
            first: envelope.deaths.is_empty(),
        };
        let deaths = &mut envelope.deaths;
        let repeated =
            deaths.iter().position(|death| death.queue == queue && death.reason == reason);
        let death = repeated.map_or(new, |place| deaths.remove(place));
        deaths.insert(0, Death { count: death.count.saturating_add(1), ..death });
        envelope.route = Envelope::route_of(exchange, &routing_key);
        let wishes = Wishes { priority: entry.priority, ..Wishes::default() };
        let message = Prepared::new(&envelope, stored.parts().body.to_vec(), wishes);
        let letter =
            Self { exchange: exchange.clone(), routing_key, deaths: envelope.deaths, message };
        Ok(Some(letter).filter(|letter| letter.deaths.len() <= DEATHS))
    }

    /// Whether it died in `queue` with no rejection since, and so would go round for ever.
    fn would_cycle(&self, queue: &str) -> bool {
        let mut unrejected =
            self.deaths.iter().take_while(|death| death.reason != Reason::Rejected);
        unrejected.any(|death| death.queue == queue)
    }
}

impl Change<'_> {
    /// Sends an outbound letter on, unless somebody else has. With no `letter`, it goes to the box.
    pub fn forward(
        &mut self,
        from: QueueId,
        entry: &Entry,
        letter: Result<Option<&Letter>, ()>,
    ) -> Result<(), Halt> {
        let current = self.state.queue(from).and_then(|queue| queue.entries.get(entry.id));
        if !current
            .is_some_and(|current| (current.phase, current.stamp) == (entry.phase, entry.stamp))
        {
            return Ok(());
        }
        self.aftermath.unattended = true;
        let mut everywhere = false;
        if let Ok(Some(letter)) = letter {
            let mut queues =
                self.state.route(&letter.exchange, &letter.routing_key).unwrap_or_default();
            let matched = queues.len();
            queues.retain(|id| {
                self.state.queue(*id).is_some_and(|queue| {
                    let (length, bytes) = queue.load();
                    let full =
                        queue.exceeds_bounds((length + 1, bytes + letter.message.body_len()));
                    !full && !letter.would_cycle(&queue.name)
                })
            });
            everywhere = matched > 0 && queues.len() == matched;
            let copies = [(To::Queues(&queues), &letter.message)].into_iter();
            let rules = Rules { never_duplicates: true, ..Rules::default() };
            let plan = self.plan(copies, rules, RECORD_BYTES)?;
            self.send(&plan);
        } else {
            self.require(RECORD_BYTES)?;
        }
        match everywhere {
            true => self.remove(from, [entry.id].into_iter().collect(), Removal::Forwarded),
            false => {
                self.event(from, Event::Keep { id: entry.id, damaged: letter.is_err() }, None);
            }
        }
        Ok(())
    }
}

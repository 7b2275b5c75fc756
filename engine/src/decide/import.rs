//! Taking in messages with their past, as an export or a repair gives them.

use super::lease::remark;
use super::{Change, Halt};
use crate::envelope::{Envelope, Prepared, Wishes};
use crate::error::at_most;
use crate::limits::{ERROR_BYTES, Limits, check_name};
use crate::state::CHECKPOINT_BYTES_PER_MESSAGE;
use crate::state::entry::{Note, Phase};
use crate::state::record::{Event, RECORD_BYTES, Standing};
use crate::time::{self, Time};
use crate::{Error, MessageId, MessageInfo, Result, State};

pub(crate) struct Imported {
    id: MessageId,
    queue: String,
    message: Prepared<'static>,
    standing: Standing,
    error: Option<String>,
}

impl Imported {
    pub fn new(info: MessageInfo, limits: &Limits, total: &mut usize) -> Result<Self> {
        at_most("body", info.body.len(), limits.body_bytes)?;
        check_name("queue name", info.queue.as_str())?;
        let (phase, at) = match (info.state, info.reason, info.died_at, info.due_at) {
            _ if info.damaged => return Err(Error::invalid("the message is marked as damaged")),
            (State::Dead, Some(reason), Some(died_at), _) => (Phase::Dead(reason), died_at.into()),
            (State::Dead, ..) => {
                return Err(Error::invalid("a dead letter needs a reason and a time of death"));
            }
            (State::Delayed, _, _, Some(due)) => (Phase::Delayed, due.into()),
            _ => (Phase::Ready, Time::ALWAYS),
        };
        let MessageInfo { key, group, headers, properties, mut deaths, .. } = info;
        deaths.iter_mut().for_each(|death| death.time = Time::from(death.time).into());
        let route = Envelope::route_of(&info.exchange, &info.routing_key);
        let envelope = Envelope { key, group, headers, properties, route, deaths };
        envelope.check()?;
        let message = Prepared::new(&envelope, info.body, Wishes::default());
        limits.add_to_batch(total, message.len() + info.error.as_ref().map_or(0, String::len))?;
        let standing = Standing {
            phase,
            enqueued: info.enqueued_at.into(),
            since: info.waiting_since.into(),
            at,
            ttl_ms: info.ttl.map(time::ms),
            priority: info.priority,
            group: 0,
            attempts: info.attempts,
            delivered: info.delivered,
            note: Note::None,
        };
        Ok(Self { id: info.id, queue: info.queue, message, standing, error: info.error })
    }
}

impl Change<'_> {
    pub fn import(&mut self, messages: &[Imported]) -> Result<Vec<MessageId>, Halt> {
        let (mut next_id, mut bytes, mut index_bytes) = (self.state.next_id, 0, 0);
        let mut places = Vec::with_capacity(messages.len());
        for Imported { id, queue, message, error, .. } in messages {
            // An absurd id is not kept, as it would use up the ids of all later messages.
            let id = if (next_id..MessageId::LIMIT / 2).contains(&id.0) { id.0 } else { next_id };
            next_id = id + 1;
            places.push((self.state.find(queue)?.id, MessageId(id)));
            let error_bytes =
                error.as_ref().map_or(0, |text| RECORD_BYTES + text.len().min(ERROR_BYTES));
            bytes += 3 * RECORD_BYTES + message.len() + message.terms_bytes() + error_bytes;
            index_bytes += CHECKPOINT_BYTES_PER_MESSAGE + message.terms_bytes() as u64;
        }
        self.require_growth(bytes, index_bytes)?;
        self.reserve_ids(next_id);
        self.aftermath.owed += messages.len();
        for (Imported { message, standing, error, .. }, &(queue, id)) in
            messages.iter().zip(&places)
        {
            let (parts, terms) = (message.parts(), message.terms(self.now, 0).unwrap_or_default());
            let standing = Box::new(Standing { group: terms.group, ..*standing });
            self.event(
                queue,
                Event::Restore { id, shape: parts.shape(), standing, key: terms.key },
                Some(parts),
            );
            if let Some((Note::Text(len), parts)) =
                error.as_deref().map(|text| remark(text, ERROR_BYTES))
            {
                self.event(queue, Event::Annotate { id, len }, parts);
            }
        }
        Ok(places.into_iter().map(|(_, id)| id).collect())
    }
}

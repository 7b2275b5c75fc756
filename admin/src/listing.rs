//! Choosing messages, and reading any number of them in bounded memory.

use std::{cmp::Reverse, collections::BinaryHeap, time::Duration};

use bincode::{Decode, Encode};
use walq::{MessageId, MessageInfo, Queue, Reason, Select, State};

use crate::{Record, Reply, Result, Text, Time, session::Emit};

/// A page is sent once it weighs this much.
const PAGE_BYTES: usize = 256 << 10;

type Found = walq::Result<MessageInfo>;

/// Which of a queue's messages a [`Selection`] chooses from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub enum Scope {
    /// By id: all that are not dead, or those in the selection's state.
    #[default]
    Listed,
    /// By id: the delayed, ready and held.
    Waiting,
    /// Oldest death first: the dead letters.
    Dead,
}

/// Messages of one queue; see [`walq::Select`]. Conditions combine by AND.
#[derive(Clone, Debug, Default, Encode, Decode)]
pub struct Selection {
    /// The queue.
    pub queue: String,
    /// What to choose from.
    pub scope: Scope,
    /// Only these ids, unless there are none.
    pub ids: Vec<u64>,
    /// Only these keys, unless there are none.
    pub keys: Vec<String>,
    /// Only this state.
    pub state: Option<Text<State>>,
    /// Only this reason of death.
    pub reason: Option<Text<Reason>>,
    /// Only those whose last error contains this.
    pub error: Option<String>,
    /// Only those younger than this: since death for letters, since enqueue for others.
    pub since: Option<Duration>,
    /// Only those older than this.
    pub older_than: Option<Duration>,
    /// At most so many.
    pub limit: Option<u64>,
    /// For a listing, only those after the message with this id and time of death.
    pub after: Option<(u64, Option<Time>)>,
}

impl Selection {
    pub(crate) fn select(&self) -> Select {
        let mut select = Select::all();
        select.ids = (!self.ids.is_empty()).then(|| self.ids.iter().map(|&id| id.into()).collect());
        select.keys = (!self.keys.is_empty()).then(|| self.keys.clone());
        select.state = self.state.map(|state| state.0);
        select.reason = self.reason.map(|reason| reason.0);
        select.error_contains = self.error.clone();
        select.since = self.since;
        select.older_than = self.older_than;
        select.limit = self.limit;
        select
    }

    pub(crate) fn resume_after(&mut self, page: &[Record]) {
        if let Some(last) = page.last() {
            self.after = Some((last.id, last.died_at));
            self.limit = self.limit.map(|limit| limit.saturating_sub(page.len() as u64));
        }
    }

    pub(crate) fn messages(&self, queue: &Queue) -> Result<impl Iterator<Item = Found> + use<>> {
        let mut select = self.select();
        if self.after.is_some() || self.scope == Scope::Waiting {
            // Some of what the store chooses is left out here, and must not use up the limit.
            select.limit = None;
        }
        let chosen: Box<dyn Iterator<Item = Found>> = match self.scope {
            Scope::Dead => {
                let mut is_new = self.follows_in_box(queue)?;
                let letters = queue.dead_letters(select).map(|letter| Ok(letter?.message));
                Box::new(letters.filter(move |letter| letter.as_ref().map_or(true, &mut is_new)))
            }
            scope => {
                select.after = self.after.map(|(id, _)| id.into());
                let unwanted = move |message: &MessageInfo| {
                    scope == Scope::Waiting && matches!(message.state, State::Leased | State::Dead)
                };
                Box::new(
                    queue.list(select).filter(move |found| !found.as_ref().is_ok_and(unwanted)),
                )
            }
        };
        Ok(chosen.take(self.limit.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX)))
    }

    /// Tells, of each letter in turn, whether it comes after [`Self::after`]. If that letter has
    /// left the box, only its time of death is left to go by, and letters of that instant repeat.
    fn follows_in_box(&self, queue: &Queue) -> Result<impl FnMut(&MessageInfo) -> bool + use<>> {
        let death = |letter: &MessageInfo| letter.died_at.map(Time::from);
        let (mut landmark, mut since) = (None, None);
        if let Some((id, died_at)) = self.after {
            match queue.store().message(id.into())? {
                Some(letter) if death(&letter) == died_at => landmark = Some(letter.id),
                _ => since = died_at,
            }
        }
        Ok(move |letter: &MessageInfo| {
            let passed = landmark.is_none();
            landmark.take_if(|id| *id == letter.id);
            passed && death(letter) >= since
        })
    }

    pub(crate) fn count(&self, queue: &Queue) -> Result<u64> {
        if self.scope == Scope::Dead {
            return Ok(queue.count_dead(self.select())?);
        }
        self.messages(queue)?.try_fold(0, |count, message| Ok(message.map(|_| count + 1)?))
    }
}

/// Every message of `queues` above an id, in the order of ids, which lets an import keep them.
pub(crate) fn export(queues: &[Queue], after: MessageId) -> Result<impl Iterator<Item = Found>> {
    let mut sources = Vec::new();
    let mut heads = BinaryHeap::new();
    for queue in queues {
        let mut source = queue.list(Select::all().any_state().after(after));
        if let Some(first) = source.next().transpose()? {
            heads.push(Reverse((first.id, sources.len())));
            sources.push((first, source));
        }
    }
    Ok(std::iter::from_fn(move || {
        let Reverse((_, index)) = heads.pop()?;
        let (head, source) = &mut sources[index];
        Some(source.next().transpose().map(|next| {
            heads.extend(next.as_ref().map(|next| Reverse((next.id, index))));
            std::mem::replace(head, next.unwrap_or_default())
        }))
    }))
}

/// Sends records in pages of bounded size, but for the last, which it gives.
pub(crate) fn send_pages(
    records: impl Iterator<Item = walq::Result<impl Into<Record>>>,
    emit: Emit<'_>,
) -> Result<Reply> {
    let (mut page, mut weight) = (Vec::new(), 0);
    for record in records {
        let record: Record = record?.into();
        weight += record.weight();
        page.push(record);
        if weight >= PAGE_BYTES {
            let next = Vec::with_capacity(page.len());
            emit(std::mem::replace(&mut page, next).into())?;
            weight = 0;
        }
    }
    Ok(page.into())
}

//! Reading what the index only points to.

use std::sync::Arc;

use super::{Chore, Core, Receipt};
use crate::bell::{Mode, block_on};
use crate::envelope::Envelope;
use crate::log::blob::{Blob, Loaded};
use crate::log::files::Pins;
use crate::state::entry::{Entry, Note, Phase};
use crate::{MessageId, MessageInfo, Position, Result};

/// Blobs to read. It is made under the store's lock, and keeps their files from being recycled.
pub(crate) struct Fetch {
    blobs: Vec<Blob>,
    pins: Pins,
}

impl Fetch {
    fn new(core: &Core, blobs: Vec<Blob>) -> Self {
        Self {
            pins: if blobs.is_empty() { Pins::new() } else { core.log.files.pin(&blobs) },
            blobs,
        }
    }

    pub fn bodies(core: &Core, entries: &[Entry]) -> Self {
        Self::new(core, entries.iter().map(|entry| entry.blob).collect())
    }

    /// The error texts of those entries that have one.
    pub fn notes(core: &Core, entries: &[Entry]) -> Self {
        Self::new(core, entries.iter().filter_map(Entry::note_blob).collect())
    }
}

impl Core {
    /// Reads blobs that have been written.
    pub(super) async fn load(self: &Arc<Self>, mode: Mode, fetch: Fetch) -> Result<Vec<Loaded>> {
        if mode == Mode::Async
            && let Some(recent) = self.log.files.read_cached(&fetch.blobs)
        {
            return Ok(recent);
        }
        self.offload(mode, Chore::Write, move |core| core.log.files.read(&fetch.blobs, &fetch.pins))
            .await
    }

    /// Reads for a caller who only looks. What it is shown is confirmed first, so that it never
    /// sees an id that a power cut could give to another message.
    pub(super) fn load_confirmed(
        self: &Arc<Self>,
        fetch: Fetch,
        gate: Position,
    ) -> Result<Vec<Loaded>> {
        let in_log = |blob: &&Blob| blob.at.file() < crate::log::folder::FIRST_ARCHIVE;
        let end = fetch.blobs.iter().filter(in_log).map(|blob| blob.at).max().unwrap_or_default();
        let receipt = Receipt { end: end.min(self.log.end()), gate, ..Receipt::default() };
        block_on(async {
            self.reach(Mode::Blocking, &receipt, receipt.end).await?;
            self.load(Mode::Blocking, fetch).await
        })
    }
}

impl super::Origin {
    /// The last errors of messages, as far as the queue still holds them.
    pub fn errors_of(&self, ids: impl Iterator<Item = MessageId>) -> Result<Vec<Option<String>>> {
        let (entries, notes) = self.core.with_queue(&self.queue, |_, queue| {
            let entries: Vec<_> = ids.map(|id| queue.entries.get(id).copied()).collect();
            let notes =
                Fetch::notes(&self.core, &Vec::from_iter(entries.iter().flatten().copied()));
            (entries, notes)
        })?;
        let mut notes = self.core.load_confirmed(notes, Position::default())?.into_iter();
        Ok(entries.iter().map(|entry| error_text(entry.as_ref()?, &mut notes)).collect())
    }
}

/// An entry's last error. `notes` gives the texts of the entries that have one, in order.
pub(crate) fn error_text(
    entry: &Entry,
    notes: &mut impl Iterator<Item = Loaded>,
) -> Option<String> {
    let Note::Text(_) = entry.note else { return entry.note.fixed_text().map(Into::into) };
    Some(match notes.next().filter(Loaded::is_intact) {
        Some(note) => String::from_utf8_lossy(note.parts().body).into_owned(),
        None => "(the stored error text fails its checksum)".into(),
    })
}

pub(crate) fn describe(
    queue: &str,
    entry: &Entry,
    stored: &Loaded,
    error: Option<String>,
) -> MessageInfo {
    let envelope = Envelope::open(stored);
    let damaged = envelope.is_err();
    let envelope = envelope.ok().flatten().map(|boxed| *boxed).unwrap_or_default();
    let (exchange, routing_key) = envelope.route(queue);
    let (exchange, routing_key) = (exchange.into(), routing_key.into());
    let at = |applies: bool| applies.then(|| entry.at.into());
    MessageInfo {
        id: entry.id,
        queue: queue.into(),
        state: entry.state(),
        attempts: entry.attempts,
        delivered: entry.delivered || entry.is_leased(),
        body: stored.parts().body.into(),
        headers: envelope.headers,
        key: envelope.key,
        group: envelope.group,
        priority: entry.priority,
        ttl: entry.ttl(),
        properties: envelope.properties,
        exchange,
        routing_key,
        deaths: envelope.deaths,
        enqueued_at: entry.enqueued.into(),
        waiting_since: entry.since.into(),
        due_at: at(entry.phase == Phase::Delayed),
        lease_deadline: at(entry.is_leased()),
        held_by: None,
        error,
        reason: if let Phase::Dead(reason) = entry.phase { Some(reason) } else { None },
        died_at: at(entry.is_dead()),
        damaged,
    }
}

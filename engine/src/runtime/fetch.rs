//! Reading what the index only points to.

use super::{Chore, Core, Receipt};
use crate::bell::{Mode, block_on};
use crate::envelope::Envelope;
use crate::log::blob::{Blob, Loaded};
use crate::log::files::Pins;
use crate::log::read::Loads;
use crate::state::entry::{Entry, Note, Phase};
use crate::{MessageId, MessageInfo, Position, Result};

/// Blobs to read. It is made under the store's lock, and keeps their files from being recycled.
#[derive(Default)]
pub(crate) struct Fetch {
    pub loads: Loads,
    pins: Pins,
}

impl Fetch {
    fn new(core: &Core, blobs: impl Iterator<Item = Blob>) -> Self {
        let mut fetch = Self::default();
        fetch.want(core, blobs);
        fetch
    }

    #[inline]
    pub fn want(&mut self, core: &Core, blobs: impl Iterator<Item = Blob>) {
        self.loads.blobs.extend(blobs);
        core.log.files.pin(&self.loads.blobs, &mut self.pins);
    }

    pub fn bodies(core: &Core, entries: &[Entry]) -> Self {
        Self::new(core, entries.iter().map(|entry| entry.blob))
    }

    /// The error texts of those entries that have one.
    pub fn notes(core: &Core, entries: &[Entry]) -> Self {
        Self::new(core, entries.iter().filter_map(Entry::note_blob))
    }

    fn read(&mut self, core: &Core) -> Result<()> {
        core.log.files.read(&mut self.loads, &self.pins)
    }
}

impl Core {
    /// Reads blobs that have been written, and lets go of their files.
    pub(super) async fn load(&self, mode: Mode, fetch: &mut Fetch) -> Result<()> {
        if mode == Mode::Blocking {
            fetch.read(self)?;
        } else if !self.log.files.read_cached(&mut fetch.loads) {
            let mut moved = Box::new(std::mem::take(fetch));
            let read = move |core: &Self| moved.read(core).map(|()| moved);
            *fetch = *Box::pin(self.offload(mode, Chore::Write, read)).await?;
        }
        fetch.pins.clear();
        Ok(())
    }

    /// Reads for a caller who only looks. What it is shown is confirmed first, so that it never
    /// sees an id that a power cut could give to another message.
    pub(super) fn load_confirmed(&self, mut fetch: Fetch, gate: Position) -> Result<Loads> {
        let in_log = fetch.loads.blobs.iter().map(|blob| blob.at).filter(|at| !at.is_archived());
        let end = in_log.max().unwrap_or_default().min(self.log.end());
        block_on(self.reach(Mode::Blocking, &Receipt { end, gate, ..Receipt::default() }, end))?;
        fetch.read(self).map(|()| fetch.loads)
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
        let notes = self.core.load_confirmed(notes, Position::default())?;
        let mut notes = notes.iter();
        Ok(entries.iter().map(|entry| error_text(entry.as_ref()?, &mut notes)).collect())
    }
}

/// An entry's last error. `notes` gives the texts of the entries that have one, in order.
pub(crate) fn error_text<'a>(
    entry: &Entry,
    notes: &mut impl Iterator<Item = Loaded<'a>>,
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

//! Building a new store from all that can be read of a damaged one.

use std::path::Path;

use super::{Closed, Damage, Findings, salvage};
use crate::log::files::Files;
use crate::log::read::Loads;
use crate::runtime::recover::is_store;
use crate::runtime::{describe, error_text, lock};
use crate::state::State;
use crate::state::entry::{Entry, Phase};
use crate::{Durability, Error, MessageId, MessageInfo, Options, QueueConfig, Result, Store};

/// What a repair saved, and what it gave up.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Repaired {
    /// The queues of the new store.
    pub queues: u64,
    /// Its messages, dead letters included.
    pub messages: u64,
    /// The places that could not be read. Messages that only they knew of are lost, and messages
    /// that only they had acked are back.
    pub damage: Vec<Damage>,
    /// The messages that are known to be lost, each with its queue.
    pub lost: Vec<(String, MessageId)>,
}

const BATCH_BYTES: usize = 1 << 20;

impl Options {
    /// Builds a new store at `to` from the store at `path`, which must not be open and is never
    /// written to. It works without a checkpoint too, and prefers delivering again to losing.
    ///
    /// Messages keep their ids, attempts and state, except that leased ones come back ready, and
    /// one whose id is damaged may get a new one. The keys of acked messages and the queues' totals
    /// are not carried over.
    ///
    /// ```
    /// # let dir = tempfile::tempdir().unwrap();
    /// # let (damaged, salvage) = (dir.path().join("damaged"), dir.path().join("salvage"));
    /// # walq::Store::open(&damaged)?.queue("jobs")?.enqueue("job")?;
    /// let repaired = walq::Options::new().repair(&damaged, &salvage)?;
    /// for (queue, id) in repaired.lost {
    ///     eprintln!("message {id} of {queue} could not be saved");
    /// }
    /// let store = walq::Store::open(&salvage)?;
    /// # assert_eq!(store.queue("jobs")?.stats().ready, 1);
    /// # Ok::<(), walq::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if there is a store at `to`. After any other error, or if the process
    /// dies, `to` holds only a part: remove it and start again.
    pub fn repair(&self, path: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<Repaired> {
        let (mut closed, to) = (Closed::read(self, path.as_ref())?, to.as_ref());
        self.claim_empty(to)?;
        let (mut findings, mut repaired) = (Findings::default(), Repaired::default());
        let state = match &mut closed.recovered {
            Ok(recovered) => {
                findings.note(recovered.checkpoint_damage.take().map_or(Ok(()), Err))?;
                std::mem::take(&mut recovered.state)
            }
            Err(damage) => {
                findings.add(damage.clone());
                let salvage = salvage::salvage(&closed, &mut findings)?;
                let named = |(queue, id): &(_, _)| {
                    Some((salvage.state.queue(*queue)?.name.to_string(), *id))
                };
                repaired.lost.extend(salvage.unknown.iter().filter_map(named));
                salvage.state
            }
        };
        let most = crate::limits::CEILING_BYTES;
        let options = self.clone().create(true).durability(Durability::PowerLoss);
        let store = options.max_body_bytes(most).max_batch_bytes(most).open(to)?;
        // The real settings come last, so that no deadline gives away an id that is yet to be kept.
        state.queues.values().try_for_each(|queue| store.queue(&queue.name).map(drop))?;
        copy_messages(&closed.files, &state, &store, &mut repaired, &mut findings)?;
        store.core().commit_blocking(|change| change.skip_ids(state.next_id))?;
        copy_settings(&state, &store)?;
        store.close()?;
        Ok(Repaired { queues: state.queues.len() as u64, damage: findings.sorted(), ..repaired })
    }

    /// Makes sure that `path` is a directory with no store in it, and gives it, locked.
    pub(super) fn claim_empty(
        &self,
        path: &Path,
    ) -> Result<std::sync::Arc<crate::log::folder::Folder>> {
        let taken = || Error::invalid(format!("there is already a store at {}", path.display()));
        match lock(&self.clone().lock_timeout(std::time::Duration::ZERO), path, true) {
            Ok((folder, listing)) if !is_store(&listing) => Ok(folder),
            Ok(_) | Err(Error::Locked { .. }) => Err(taken()),
            Err(error) => Err(error),
        }
    }
}

fn copy_messages(
    files: &Files,
    state: &State,
    store: &Store,
    repaired: &mut Repaired,
    findings: &mut Findings,
) -> Result<()> {
    // An id can only be kept if it is the highest so far, so all queues go in one order.
    let mut heads = std::collections::BTreeMap::new();
    let mut queues: Vec<_> =
        state.queues.values().map(|queue| (queue, queue.iter_from(MessageId(0)))).collect();
    for (index, (_, messages)) in queues.iter_mut().enumerate() {
        heads.extend(messages.next().map(|entry| ((entry.id, index), entry)));
    }
    let in_order = std::iter::from_fn(|| {
        let ((_, index), entry) = heads.pop_first()?;
        let (queue, messages) = &mut queues[index];
        heads.extend(messages.next().map(|entry| ((entry.id, index), entry)));
        Some(((queue.name.clone(), entry), entry.blob))
    });
    let (pins, mut batch, mut bytes) = (files.all(), Vec::new(), 0);
    files.read_each(in_order, &pins, |(queue, entry), stored| {
        let mut note = Loads::of(entry.note_blob());
        files.read(&mut note, &pins)?;
        // A letter that was on its way to an exchange is kept in the box.
        let phase = if let Phase::Outbound(reason) = entry.phase {
            Phase::Dead(reason)
        } else {
            entry.phase
        };
        let info: MessageInfo = describe(
            &queue,
            &Entry { phase, ..entry },
            &stored,
            error_text(&entry, &mut note.iter()),
        );
        if info.damaged {
            let detail = format!("message {} is missing or fails its checksum", entry.id);
            findings.add(files.folder.corrupt(
                crate::log::folder::Name::Data(entry.blob.at.file()),
                entry.blob.at.offset(),
                detail,
            ));
            repaired.lost.push((info.queue, entry.id));
            return Ok(());
        }
        if bytes + entry.blob.shape.len() > BATCH_BYTES {
            bytes = 0;
            store.import(batch.drain(..))?;
        }
        (bytes, repaired.messages) = (bytes + entry.blob.shape.len() + 64, repaired.messages + 1);
        batch.push(info);
        Ok(())
    })?;
    store.import(batch).map(drop)
}

fn copy_settings(state: &State, store: &Store) -> Result<()> {
    for (name, exchange) in &state.exchanges {
        store.declare_exchange_with(name, exchange.kind, exchange.metadata.clone())?;
        for (key, queue) in
            exchange.bindings.iter().filter_map(|(key, id)| Some((key, state.queue(*id)?)))
        {
            store.bind(name, &queue.name, key)?;
        }
    }
    for queue in state.queues.values() {
        let declared = store.declare(&queue.name, QueueConfig::clone(&queue.config))?;
        if queue.paused {
            declared.pause()?;
        }
    }
    Ok(())
}

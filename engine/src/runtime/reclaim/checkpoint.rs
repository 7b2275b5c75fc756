//! Taking a snapshot, and writing it as the checkpoint.

use std::sync::Weak;
use std::sync::atomic::Ordering::Relaxed;

use super::compact::Usage;
use super::{Churn, Reclaimer};
use crate::bell::{Mode, block_on, give_way};
use crate::log::Goal;
use crate::log::files::Pins;
use crate::log::folder::{FIRST_ARCHIVE, Name};
use crate::log::frame::FileHeader;
use crate::log::sealed::SealedWriter;
use crate::log::space::{Claim, Space};
use crate::runtime::Core;
use crate::state::image::{Anchor, Image, Part};
use crate::{Position, Result, codec};

/// The state at one position of the log, with the files that it points into.
pub(crate) struct Snapshot {
    pub image: Image,
    pub anchor: Anchor,
    pub files: Pins,
}

/// Writes a checkpoint or a catalog under `name`, in place of one of `size` bytes, and updates
/// `size`. The file and its name are durable when this returns.
pub(crate) fn write_parts(
    space: &Space,
    (name, size): (Name, &mut u64),
    rng: &mut fastrand::Rng,
    parts: impl Iterator<Item = Part>,
) -> Result<()> {
    let mut writer = SealedWriter::create(
        space,
        Claim::Upkeep { leave: 0 },
        Name::Draft,
        FileHeader::salt(rng),
        Position::default(),
    )?;
    for part in parts {
        writer.append(&part);
        writer.end_full_frame()?;
        give_way();
    }
    *size = writer.finish(name, *size)?.header.size.into();
    space.folder.sync()
}

impl Core {
    /// Takes a snapshot, and waits until the log is durable up to it.
    pub fn snapshot(&self, starts_round: bool) -> Result<Snapshot> {
        let mut inner = self.look();
        let mut tail = self.log.tail();
        tail.end_frame();
        let (position, appended, files) = (tail.end(), tail.appended(), self.log.files.all());
        let infos = files.iter().map(|file| file.info()).collect();
        drop(tail);
        if starts_round {
            inner.trigger.last = Churn { appended, freed: inner.state.freed_bytes };
        }
        let image = inner.state.image();
        drop(inner);
        self.log.check()?;
        block_on(self.log.reach(Goal::durable(position), Mode::Blocking))?;
        let anchor = Anchor { position, epoch: self.log.epoch(), files: infos };
        Ok(Snapshot { image, anchor, files })
    }

    /// Gives the files that the new checkpoint does not need.
    pub(super) fn write_checkpoint(
        &self,
        reclaimer: &mut Reclaimer,
        snapshot: Snapshot,
        usage: &Usage,
    ) -> Result<Pins> {
        let Snapshot { image, mut anchor, files } = snapshot;
        let (space, position) = (&self.log.space, anchor.position);
        let from = if reclaimer.pressed { position.file() } else { self.followed_from(&anchor) };
        let needed =
            |number: u32| usage.contains_key(&number) || (from..FIRST_ARCHIVE).contains(&number);
        anchor.files.retain(|file| needed(file.header.number));

        // Repair needs the queues' names, which the segments about to go may be the last to hold.
        let mut catalog = Vec::new();
        image.catalog().for_each(|part| codec::encode(&part, &mut catalog));
        let Reclaimer { catalog_bytes, checkpoint_bytes, rng, .. } = reclaimer;
        if catalog != reclaimer.catalog {
            reclaimer.catalog.clear();
            write_parts(space, (Name::Catalog, catalog_bytes), rng, image.catalog())?;
            reclaimer.catalog = catalog;
        }
        write_parts(space, (Name::Checkpoint, checkpoint_bytes), rng, image.checkpoint(anchor))?;
        reclaimer.checkpointed = position.file();
        self.reclaimed.checkpoints.fetch_add(1, Relaxed);
        tracing::debug!(%position, bytes = reclaimer.checkpoint_bytes, "wrote a checkpoint");
        Ok(files.into_iter().filter(|file| !needed(file.header.number)).collect())
    }

    /// The first segment to keep for readers of the transitions. They may hold back as much log
    /// as lies between two checkpoints, twice over.
    fn followed_from(&self, anchor: &Anchor) -> u32 {
        let (active, mut behind) = (anchor.position.file(), 0);
        let older = anchor.files.iter().rev().skip_while(|file| file.header.number >= active);
        let within_reach = older.zip((1..active).rev()).take_while(|(file, number)| {
            behind += u64::from(file.header.size);
            file.header.number == *number && behind <= 2 * self.log.space.sizes.checkpoint
        });
        let reach = within_reach.last().map_or(active, |(_, number)| number);
        let mut followers = self.reclaimed.followers.lock();
        followers.retain(|follower| follower.strong_count() > 0);
        let positions =
            followers.iter().filter_map(Weak::upgrade).map(|at| Position(at.load(Relaxed)));
        positions.map(Position::file).filter(|file| *file >= reach).fold(active, u32::min)
    }
}

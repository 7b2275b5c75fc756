//! Recovery: the checkpoint, then the log that follows it. Nothing here writes.

use crate::log::files::FileInfo;
use crate::log::folder::{FIRST_ARCHIVE, Folder, Listing, Name};
use crate::log::frame::FILE_HEADER;
use crate::log::mark::Mark;
use crate::log::reader::Reader;
use crate::log::scan::{Scan, Scanner};
use crate::log::sealed::read_sealed;
use crate::state::State;
use crate::state::image::{Anchor, Loader};
use crate::state::record::Records;
use crate::{Error, Result, TornTail};

pub(crate) struct Recovered {
    pub state: State,
    pub scan: Scan,
    /// The files that the store needs, the scanned segments included.
    pub files: Vec<FileInfo>,
    /// What is wrong with the checkpoint, if the log was complete without it.
    pub checkpoint_damage: Option<Error>,
}

impl Recovered {
    pub fn torn_tail(&self, folder: &Folder) -> Option<TornTail> {
        let (path, offset) =
            (folder.path_of(Name::Data(self.scan.end.file())), self.scan.end.offset().into());
        self.scan.torn.then_some(TornTail { path, offset })
    }
}

/// Whether a store was ever completed here. One that a crash interrupted has left only spares.
pub(crate) fn is_store(listing: &Listing) -> bool {
    listing
        .keys()
        .any(|name| matches!(name, Name::Data(_) | Name::Checkpoint | Name::Catalog | Name::Mark))
}

/// Reads a checkpoint or a catalog.
pub(crate) fn load(folder: &Folder, name: Name) -> Result<(Anchor, State)> {
    let mut loader = Loader::default();
    read_sealed(folder, name, |frame| loader.read(frame.body()))?;
    loader.finish().map_err(|fault| folder.corrupt(name, FILE_HEADER as u32, fault))
}

impl<'a> Scanner<'a> {
    pub fn new(folder: &'a Folder, listing: &'a Listing) -> Result<Self> {
        Ok(Self { folder, listing, mark: Mark::read(folder)? })
    }

    pub fn recover(&self) -> Result<Recovered> {
        let has = |name| self.listing.contains_key(&name);
        let damage = match has(Name::Checkpoint).then(|| load(self.folder, Name::Checkpoint)) {
            Some(Ok((anchor, state))) => return self.after_checkpoint(anchor, state),
            Some(Err(damage @ Error::Corrupt { .. })) => Some(damage),
            Some(Err(error)) => return Err(error),
            None if has(Name::Catalog) && !has(Name::Data(1)) => {
                return Err(self.folder.corrupt(Name::Checkpoint, 0, "the file is missing"));
            }
            None => None,
        };
        // Each seal names the next segment, so a log that can be followed from its start is whole.
        match (
            Reader::open(self.folder, 1, None)
                .and_then(|first| self.follow(first, State::default(), Vec::new())),
            damage,
        ) {
            (Err(Error::Corrupt { .. }), Some(damage)) => Err(damage),
            (recovered, checkpoint_damage) => Ok(Recovered { checkpoint_damage, ..recovered? }),
        }
    }

    fn after_checkpoint(
        &self,
        Anchor { position, epoch, mut files }: Anchor,
        state: State,
    ) -> Result<Recovered> {
        let place = files.iter().position(|file| file.header.number == position.file());
        let first =
            place.map(|place| files.remove(place).header).filter(|first| first.start() <= position);
        let in_order =
            |file: &FileInfo| !(position.file()..FIRST_ARCHIVE).contains(&file.header.number);
        let Some(first) =
            first.filter(|first| first.number < FIRST_ARCHIVE && files.iter().all(in_order))
        else {
            return Err(self.folder.corrupt(
                Name::Checkpoint,
                FILE_HEADER as u32,
                "its list of files is malformed",
            ));
        };
        files.iter().try_for_each(|file| self.check_ends(file))?;
        let mut reader = Reader::open(self.folder, first.number, Some(first.salt))?;
        (reader.offset, reader.epoch) = (position.offset(), epoch);
        self.follow(reader, state, files)
    }

    fn follow(
        &self,
        reader: Reader,
        mut state: State,
        mut files: Vec<FileInfo>,
    ) -> Result<Recovered> {
        let scan = self.scan(reader, |frame| {
            for logged in Records::of(frame) {
                let logged = logged?;
                state.apply(&logged.record, logged.blob_at, logged.end)?;
            }
            state.deleted.clear();
            Ok(())
        })?;
        files.extend(&scan.segments);
        state.next_id = state.next_id.max(state.id_limit).max(1);
        Ok(Recovered { state, scan, files, checkpoint_damage: None })
    }
}

//! Working on a store as a whole, without changing it: verifying, repairing and copying it.

mod backup;
mod repair;
mod salts;
mod salvage;
mod verify;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::api::transitions::Source;
use crate::log::files::Files;
use crate::log::folder::{Folder, Listing};
use crate::log::scan::Scanner;
use crate::runtime::lock;
use crate::runtime::recover::Recovered;
use crate::{Error, Options, Result, Transitions};
pub use repair::Repaired;
pub use verify::Verified;

/// A place where a store is not as it was written.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Damage {
    /// The file.
    pub path: PathBuf,
    /// Where in it the damage starts.
    pub offset: u64,
    /// What is wrong there.
    pub detail: String,
}

/// The damage found so far.
#[derive(Default)]
struct Findings(Vec<Damage>);

impl Findings {
    /// Notes damage and carries on. Any other error says nothing about the store, and ends the job.
    fn note<T>(&mut self, result: Result<T>) -> Result<Option<T>> {
        match result {
            Ok(value) => return Ok(Some(value)),
            Err(Error::Corrupt { path, offset, detail }) => {
                self.0.push(Damage { path, offset, detail })
            }
            Err(error) => return Err(error),
        }
        Ok(None)
    }

    fn add(&mut self, damage: Error) {
        let _ = self.note::<()>(Err(damage));
    }

    /// By place, each once.
    fn sorted(mut self) -> Vec<Damage> {
        self.0.sort_by(|a, b| (&a.path, a.offset).cmp(&(&b.path, b.offset)));
        self.0.dedup_by(|a, b| (&a.path, a.offset) == (&b.path, b.offset));
        self.0
    }
}

/// A store that is locked, and read as opening would read it.
struct Closed {
    folder: Arc<Folder>,
    listing: Listing,
    /// Those that the store needs; if it is damaged, all that can be read.
    files: Arc<Files>,
    /// `Err` is the damage that keeps the store from opening.
    recovered: Result<Recovered>,
}

impl Closed {
    fn read(options: &Options, path: &Path) -> Result<Self> {
        let (folder, listing) = lock(options, path, false)?;
        let recovered = Scanner::new(&folder, &listing)?.recover();
        let infos = match &recovered {
            Ok(recovered) => recovered.files.clone(),
            Err(Error::Corrupt { .. }) => {
                let (anchor, _) = salvage::base(&folder, &listing, &mut Findings::default())?;
                salts::readable_files(&folder, &listing, &anchor.files)?
            }
            Err(error) => return Err(error.clone()),
        };
        let files = Arc::new(Files::new(folder.clone()));
        infos.into_iter().for_each(|info| drop(files.add(info)));
        Ok(Self { folder, listing, files, recovered })
    }
}

impl Options {
    /// The transitions of a store that is not open, from the oldest that its log still has. It
    /// holds the store's lock and never writes. The log of a damaged store is read up to the damage.
    pub fn transitions(&self, path: impl AsRef<Path>) -> Result<Transitions> {
        let Closed { folder, listing, files, recovered } = Closed::read(self, path.as_ref())?;
        Ok(match recovered {
            Ok(recovered) => {
                Transitions::new(files, Source::Closed(recovered.scan.end), &recovered.state)
            }
            Err(damage) => {
                let (_, state) = salvage::base(&folder, &listing, &mut Findings::default())?;
                Transitions::new(files, Source::Damaged(damage), &state)
            }
        })
    }
}

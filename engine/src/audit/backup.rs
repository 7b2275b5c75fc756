//! A consistent copy of a live store.

use std::path::Path;

use crate::disk::Access;
use crate::log::files::FileInfo;
use crate::log::folder::{Folder, Listing, Name};
use crate::log::mark::Mark;
use crate::log::space::Space;
use crate::runtime::{Snapshot, write_parts};
use crate::{Options, Position, Result, Store};

const COPY_BYTES: usize = 1 << 20;

impl Store {
    /// Copies the store, as it is at the start of the call, to the directory `to`, while work goes
    /// on. The copy is durable when this returns, and opens like any store. Leases that were not
    /// detached count there as left by a crash.
    ///
    /// Space is not reclaimed meanwhile. A copy that was interrupted refuses to open.
    ///
    /// ```
    /// # let dir = tempfile::tempdir().unwrap();
    /// # let store = walq::Store::open(dir.path())?;
    /// # let jobs = store.queue("jobs")?;
    /// # let elsewhere = tempfile::tempdir().unwrap();
    /// # let copy = elsewhere.path().join("copy");
    /// jobs.enqueue("job")?;
    /// store.backup(&copy)?;
    /// assert_eq!(walq::Store::open(&copy)?.queue("jobs")?.stats().ready, 1);
    /// # Ok::<(), walq::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`](crate::Error::Invalid) if there is a store at `to`.
    pub fn backup(&self, to: impl AsRef<Path>) -> Result<()> {
        let core = self.core();
        core.check()?;
        let folder = Options::on(core.disk.clone()).claim_empty(to.as_ref())?;
        let Snapshot { image, anchor, files } = core.snapshot(false)?;
        let (epoch, durable) = (anchor.epoch, anchor.position);
        // The mark goes first, so that whatever is missing later is noticed.
        Mark { epoch, pid: 0, closed: true, durable }.create(&folder)?;
        for (file, info) in files.iter().zip(&anchor.files) {
            copy(&*core.log.files.handle(file)?, &folder, info, durable)?;
        }
        let sizes = crate::log::space::Sizes { budget: None, ..core.log.space.sizes };
        let space = Space::new(folder.clone(), sizes, &Listing::new());
        let mut rng = fastrand::Rng::with_seed(core.disk.entropy());
        write_parts(&space, (Name::Catalog, &mut 0), &mut rng, image.catalog())?;
        write_parts(&space, (Name::Checkpoint, &mut 0), &mut rng, image.checkpoint(anchor))?;
        // Had the store closed, another process could have recycled the files under the copy.
        if core.is_closed() { folder.remove(Name::Checkpoint).and(core.check()) } else { Ok(()) }
    }
}

fn copy(
    from: &crate::log::folder::Handle,
    to: &Folder,
    info: &FileInfo,
    end: Position,
) -> Result<()> {
    let file = to.file(Name::Draft, Access::Create)?;
    file.resize(0)?;
    file.resize(info.header.size.into())?;
    let used = info.used(end);
    let mut buffer = vec![0; COPY_BYTES.min(used as usize)];
    for offset in (0..used).step_by(COPY_BYTES) {
        let piece = &mut buffer[..COPY_BYTES.min((used - offset) as usize)];
        from.read_at(piece, offset)?;
        file.write_at(piece, offset)?;
    }
    file.sync()?;
    to.rename(Name::Draft, Name::Data(info.header.number))?;
    to.sync()
}

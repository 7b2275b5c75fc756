//! Opening a store: lock it, recover it, make what was found durable, and only then take work.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::chores::Crew;
use super::reclaim::{Reclaimer, Trigger};
use super::recover::{Recovered, is_store};
use super::room::unless_full;
use super::{Core, Inner};
use crate::clock::{Clock, difference_ms};
use crate::decide::{Change, Session};
use crate::log::files::Files;
use crate::log::folder::{FIRST_ARCHIVE, Folder, Listing, Name};
use crate::log::frame::FileHeader;
use crate::log::mark::Mark;
use crate::log::scan::Scanner;
use crate::log::space::{Claim, Space};
use crate::log::{Log, Segment};
use crate::state::entry::Ending;
use crate::time::Time;
use crate::{Durability, Error, Options, Recovery, Result};

/// Opens a store's directory and takes its lock, which lasts as long as the folder.
pub(crate) fn lock(options: &Options, path: &Path, create: bool) -> Result<(Arc<Folder>, Listing)> {
    let folder = Folder::open(&*options.disk, path, create)?;
    let started = Instant::now();
    while !folder.try_lock()? {
        let Some(left) = options.lock_timeout.checked_sub(started.elapsed()) else {
            let mark = Mark::read(&folder).ok().flatten().filter(|mark| !mark.closed);
            return Err(Error::Locked { path: path.into(), pid: mark.map(|mark| mark.pid) });
        };
        std::thread::sleep(left.min(Duration::from_millis(2)));
    }
    let listing = folder.list()?;
    if !create && !is_store(&listing) {
        return Err(Error::NoStore { path: path.into() });
    }
    Ok((Arc::new(folder), listing))
}

impl Core {
    pub fn open(options: &Options, path: &Path) -> Result<Arc<Self>> {
        let (sizes, limits) = (options.sizes()?, options.limits()?);
        let (folder, mut listing) = lock(options, path, options.create)?;
        let mut rng = fastrand::Rng::with_seed(options.disk.entropy());
        if !is_store(&listing) {
            let space = Space::new(folder.clone(), sizes, &listing);
            let first = (1, space.segment_bytes(), FileHeader::salt(&mut rng));
            Segment::create(&space, first, Claim::Growth, || true)?;
            listing = folder.list()?;
        }
        let scanner = Scanner::new(&folder, &listing)?;
        let recovered = scanner.recover()?;
        let mut recovery = Recovery {
            torn_tail: recovered.torn_tail(&folder),
            log_bytes: recovered.scan.bytes,
            ignored_checkpoint: recovered.checkpoint_damage.is_some(),
            ..Recovery::default()
        };

        // What a killed process left may not be durable, and is about to be built on.
        folder.sync()?;
        let active = scanner.secure(&recovered.scan)?;
        let (files, space) =
            (Arc::new(Files::new(folder.clone())), Space::new(folder.clone(), sizes, &listing));
        recovered.files.iter().for_each(|info| drop(files.add(*info)));
        sweep(&space, &files, &listing, recovery.ignored_checkpoint)?;
        let Recovered { mut state, scan, .. } = recovered;
        let reclaimer = Reclaimer::new(
            &listing,
            scan.segments[0].header.number,
            recovery.ignored_checkpoint,
            rng.fork(),
        );
        let trigger = Trigger::new(scan.bytes, reclaimer.threshold(&space));
        let sync_delay = Duration::from_millis(match options.durability {
            Durability::PowerLoss => 5,
            Durability::ProcessCrash => 50,
        });
        let log = Log::resume(
            (files, space),
            (active, scan.end),
            scan.epoch.saturating_add(1),
            sync_delay,
            rng.fork(),
        )?;

        let queues: Vec<_> = state.queues.keys().copied().collect();
        queues.into_iter().for_each(|queue| state.schedule(queue, true));
        recovery.ended_leases = state
            .queues
            .values()
            .flat_map(|queue| queue.leases())
            .filter(|entry| entry.is_owned())
            .count() as u64;
        let clock = options
            .clock
            .clone()
            .map_or_else(|| Clock::System { started: Instant::now() }, Clock::Manual);
        let session = Session {
            serial: rng.u64(..),
            rng,
            reserves_ids: options.durability == Durability::ProcessCrash,
            ids_reserved_at: scan.end,
            frame_ids: 0,
            touched: Vec::new(),
        };
        let checked = clock.read(&mut Default::default());
        let core = Arc::new(Self {
            inner: Mutex::new(Inner {
                state,
                lines: Default::default(),
                session,
                checked,
                alarm: Time::NEVER,
                trigger,
            }),
            crew: Crew::new(log.bells.clone()),
            log,
            clock,
            limits,
            recovery,
            disk: options.disk.clone(),
            durability: options.durability,
            closed: false.into(),
            closing: Mutex::default(),
            refusing: false.into(),
            reclaimer: Mutex::new(reclaimer),
            reclaimed: Default::default(),
        });
        core.start(options).inspect_err(|_| core.stop_threads())?;
        Ok(core)
    }

    fn start(self: &Arc<Self>, options: &Options) -> Result<()> {
        self.refill_reserve()?;
        let resume = |change: &mut Change, _: &mut _| {
            // Time cannot have run backwards while the store was closed, so the clock was stepped.
            if change.time < change.state.now {
                change.follow_clock(difference_ms(change.time, change.state.now));
            }
            change.abandon_all(Ending::Crashed);
            Ok(())
        };
        let _ = self.try_change(false, resume);
        unless_full(self.catch_up())?;
        // Otherwise a machine that keeps losing power would decide the same again, each time later.
        self.log.sync()?;
        let (store, recovery) = (self.log.files.folder.path.display(), &self.recovery);
        if let Some(torn) = &recovery.torn_tail {
            tracing::warn!(file = %torn.path.display(), offset = torn.offset, "cut a torn tail from the log");
        }
        if recovery.ignored_checkpoint {
            tracing::warn!(%store, "the checkpoint is damaged; the log was complete without it");
        }
        tracing::info!(%store, log_bytes = recovery.log_bytes, ended_leases = recovery.ended_leases, "recovered");
        options.clock.iter().for_each(|clock| clock.attach(self));
        if options.background { self.start_threads() } else { Ok(()) }
    }
}

/// Clears away what an interrupted round or an unused segment left.
fn sweep(space: &Space, files: &Files, listing: &Listing, keep_archives: bool) -> Result<()> {
    for (&name, &size) in listing {
        match name {
            Name::Data(number) if files.get(number).is_some() => {}
            Name::Data(FIRST_ARCHIVE..) if keep_archives => {}
            Name::Data(FIRST_ARCHIVE..) | Name::Draft => space.remove(name, size)?,
            Name::Data(_) => space.recycle(name, size)?,
            _ => {}
        }
    }
    Ok(())
}

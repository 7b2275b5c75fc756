//! A store and the model side by side, taking the same steps.

use std::time::{Duration, UNIX_EPOCH};

use fastrand::Rng;
use walq::sim::{Fault, SimDisk};
use walq::{Chore, Error, ManualClock, Options, Store};

use super::calls::Flight;
use super::compare::{Census, Ids, Sight, same};
use super::driver::Holdings;
use super::history::History;
use super::{Canary, Check, Coverage, Setup, Step, wrong};
use crate::model::Model;

pub(super) const PATH: &str = "/store";

pub(super) struct World<'a> {
    pub setup: &'a Setup,
    pub coverage: &'a mut Coverage,
    pub rng: Rng,
    pub disk: SimDisk,
    pub clock: ManualClock,
    pub store: Store,
    pub history: History,
    pub ids: Ids,
    pub held: Holdings,
    pub flights: Vec<Flight>,
    /// The disk's count of crashes when the store was opened.
    pub crashes: u64,
    /// Since the store was opened.
    pub lost_power: bool,
    /// An operation has failed since the store was opened.
    pub struck: bool,
    /// An operation has failed in this step.
    pub struck_now: bool,
    pub squeezed: bool,
}

impl Setup {
    pub(super) fn options(&self, disk: &SimDisk, clock: &ManualClock) -> Options {
        let options = Options::new().disk(disk.clone()).clock(clock.clone()).background(false);
        let options = options.durability(self.durability).lock_timeout(Duration::ZERO);
        let options = if self.budget { options.max_disk_bytes(256 << 10) } else { options };
        options.segment_bytes(self.segment_bytes).checkpoint_bytes(self.checkpoint_bytes)
    }
}

impl<'a> World<'a> {
    pub fn new(
        setup: &'a Setup,
        canary: Option<Canary>,
        coverage: &'a mut Coverage,
    ) -> Check<Self> {
        let (disk, clock) = (SimDisk::new(setup.seed), ManualClock::new());
        let (mut rng, options) = (Rng::with_seed(setup.seed), setup.options(&disk, &clock));
        // Creating the store is not spared.
        disk.power_cut_after(rng.u64(..40));
        drop(options.clone().open(PATH));
        disk.clear_faults();
        coverage.note_strikes(&disk.take_strikes());
        let store = options.open(PATH)?;
        disk.ignore_file_syncs(canary == Some(Canary::IgnoreFileSyncs));
        disk.ignore_dir_syncs(canary == Some(Canary::IgnoreDirSyncs));
        Ok(Self {
            history: History::new(vec![Model::new(clock.now())]),
            crashes: disk.crashes(),
            setup,
            coverage,
            rng,
            disk,
            clock,
            store,
            ids: Ids::default(),
            held: Holdings::default(),
            flights: Vec::new(),
            lost_power: false,
            struck: false,
            struck_now: false,
            squeezed: false,
        })
    }

    pub fn model(&self) -> &Model {
        self.history.present()
    }

    pub fn take(&mut self, step: &Step) -> Check {
        self.coverage.count("steps");
        self.struck_now = false;
        match step {
            Step::Call(call, style) => self.call(call, *style)?,
            Step::Abandon(pick) => self.abandon(*pick)?,
            Step::Chore(chore) => drop(self.store.step(*chore)),
            Step::Sync => self.make_durable(Store::sync)?,
            Step::Checkpoint => self.make_durable(Store::checkpoint)?,
            Step::Advance(time) => self.advance(*time)?,
            Step::StepClock(seconds) => self.step_clock(*seconds)?,
            Step::Inject(op, skip, fault) => self.disk.inject(*op, *skip, *fault),
            Step::Squeeze(free) => self.squeeze(*free),
            Step::PowerCut => self.crash(Fault::PowerCut),
            Step::Kill => self.crash(Fault::Kill),
            Step::Reopen => self.reopen()?,
            Step::Compare => self.choose(vec![self.model().clone()], true)?,
            Step::Audit => self.audit()?,
            Step::Rot(seed) => self.rot(*seed)?,
        }
        self.poll_flights()?;
        if self.is_down() { self.recover() } else { Ok(()) }
    }

    /// Takes note of the faults that have happened, and says whether any has.
    pub fn note_strikes(&mut self) -> bool {
        let strikes = self.disk.take_strikes();
        self.coverage.note_strikes(&strikes);
        self.lost_power |= strikes.iter().any(|strike| strike.fault == Fault::PowerCut);
        self.struck_now |= !strikes.is_empty();
        self.struck |= self.struck_now;
        !strikes.is_empty()
    }

    pub fn is_down(&mut self) -> bool {
        self.note_strikes();
        self.disk.crashes() != self.crashes || (self.struck && self.store.stats().failed)
    }

    /// Passes an error only if a fault or a full disk explains it.
    pub fn excuse(&mut self, error: &Error, may_be_full: bool) -> Check {
        let down = self.is_down();
        match error {
            Error::Io { .. } | Error::Failed { .. } if down => Ok(()),
            Error::Io { .. } if self.struck => Ok(()),
            Error::Full if may_be_full && (self.squeezed || self.setup.budget) => {
                self.coverage.count("calls refused for lack of room");
                Ok(())
            }
            _ => wrong(format!("an error without a cause: {error:?}")),
        }
    }

    /// Lets the store do all that is due, and finds out where it got to from one of `starts`.
    pub fn follow(&mut self, starts: Vec<Model>) -> Check {
        loop {
            while self.store.step(Chore::Deadlines) {}
            if !self.note_strikes() {
                break;
            }
        }
        let (mut ends, before) = (Vec::new(), self.model().clone());
        for start in starts {
            self.history.push(start.clone());
            let sequels = start.sequels(self.struck_now || self.squeezed)?;
            self.history.pass(&before, sequels.passed);
            ends.extend(sequels.ends);
        }
        self.choose(ends, false)
    }

    /// Makes the one of `ends` that the store is in the present state. Unless `thorough`, stats are
    /// enough if they settle it, because listing messages would also sync the calls in flight.
    fn choose(&mut self, mut ends: Vec<Model>, thorough: bool) -> Check {
        if self.is_down() {
            return Ok(());
        }
        let census = Census::of_store(&self.store);
        if !ends.iter().any(|end| census.fits(end)) {
            return same("the stats", &census, &Census::of_model(&ends[0]));
        }
        ends.retain(|end| census.fits(end));
        ends.dedup();
        if thorough || ends.len() > 1 {
            let sight = loop {
                match Sight::of(&self.store) {
                    Ok(sight) => break sight,
                    Err(error) => self.excuse(&error, false)?,
                }
                if self.is_down() {
                    return Ok(());
                }
            };
            let compare = |end: &Model| sight.compare(end, &self.ids, self.setup.tight);
            let Some(index) = ends.iter().position(|end| compare(end).is_ok()) else {
                return compare(&ends[0]);
            };
            ends.swap(0, index);
            sight.pairs(&ends[0]).try_for_each(|(serial, id)| self.ids.learn(serial, id))?;
        }
        self.history.push(ends.swap_remove(0));
        Ok(())
    }

    pub fn make_durable(&mut self, call: fn(&Store) -> walq::Result<()>) -> Check {
        match call(&self.store) {
            Ok(()) => self.history.durable(self.history.mark()),
            Err(error) => self.excuse(&error, true)?,
        }
        Ok(())
    }

    pub fn advance(&mut self, time: Duration) -> Check {
        let mut model = self.model().clone();
        self.clock.advance(time);
        model.advance(self.clock.now());
        self.follow(vec![model])
    }

    /// A crash that undoes the record of a step leaves the length of detached leases open, so this
    /// one step is taken between two syncs.
    fn step_clock(&mut self, seconds: i64) -> Check {
        self.disk.clear_faults();
        let (mut model, step) = (self.model().clone(), Duration::from_secs(seconds.unsigned_abs()));
        let to = if seconds < 0 { model.now() - step } else { model.now() + step };
        let to = to.max(model.earliest_clock()).max(UNIX_EPOCH);
        self.clock.set_wall(to);
        model.step_clock(to);
        self.coverage.count("clock steps");
        self.follow(vec![model])?;
        self.make_durable(Store::sync)
    }

    pub fn squeeze(&mut self, free: Option<u64>) {
        self.squeezed = free.is_some();
        self.disk.set_capacity(free.map(|free| self.disk.used_bytes() + free));
    }
}

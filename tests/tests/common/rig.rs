//! A store on a simulated disk and a manual clock, and the things that can happen to it.

use walq::{Chore, ManualClock, Options, Queue, QueueConfig, Store, sim::SimDisk};

use super::{KIB, MIB, Test, discard, no_backoff, padded};

pub const DIR: &str = "/store";

/// Segments so small that they turn over all the time.
pub fn tiny() -> Options {
    Options::new().segment_bytes(4 * KIB).checkpoint_bytes(16 * KIB)
}

/// Something that must make no difference to what a store holds.
#[derive(Clone, Copy, Debug)]
pub enum Upset {
    Nothing,
    Reopen,
    PowerCut,
    Checkpoint,
    Compaction,
    CompactionAndPowerCut,
}

pub struct Rig {
    pub disk: SimDisk,
    pub clock: ManualClock,
    pub options: Options,
    pub store: Store,
    /// The queue `jobs`, found again after each reopening.
    pub jobs: Queue,
    upset: Upset,
}

/// Runs a scenario once for each [`Upset`], which strikes wherever it calls [`Rig::upset`].
pub fn through_upsets(config: QueueConfig, scenario: impl Fn(&mut Rig) -> Test) -> Test {
    use Upset::*;
    for upset in [Nothing, Reopen, PowerCut, Checkpoint, Compaction, CompactionAndPowerCut] {
        println!("upset: {upset:?}");
        let mut rig = Rig::with(tiny(), config.clone())?;
        rig.upset = upset;
        scenario(&mut rig)?;
    }
    Ok(())
}

impl Rig {
    pub fn new(config: QueueConfig) -> Test<Self> {
        Self::with(Options::new(), config)
    }

    pub fn with(options: Options, config: QueueConfig) -> Test<Self> {
        let rig = Self::on(SimDisk::new(1), ManualClock::new(), options)?;
        rig.store.declare("jobs", config)?;
        Ok(rig)
    }

    pub fn on(disk: SimDisk, clock: ManualClock, options: Options) -> Test<Self> {
        let options = options.disk(disk.clone()).clock(clock.clone());
        let store = options.clone().open(DIR)?;
        let jobs = store.queue("jobs")?;
        Ok(Self { disk, clock, options, store, jobs, upset: Upset::Nothing })
    }

    /// A second rig, on a copy of the disk as a kill would leave it.
    pub fn fork(&self) -> Test<Self> {
        Self::on(self.disk.fork(), self.clock.clone(), self.options.clone())
    }

    /// A queue that must exist.
    #[track_caller]
    pub fn queue(&self, name: &str) -> Queue {
        self.store.find_queue(name).expect("finding a queue")
    }

    /// The options for opening this store from another disk, such as a damaged copy.
    pub fn options_on(&self, disk: &SimDisk) -> Options {
        self.options.clone().disk(disk.clone())
    }

    /// Opens the store, which has been closed or has crashed.
    pub fn open(&mut self) -> Test {
        // After a crash this only ends the old threads, and its error is the crash.
        drop(self.store.close());
        self.store = self.options.clone().open(DIR)?;
        self.jobs = self.store.find_queue("jobs")?;
        Ok(())
    }

    pub fn reopen(&mut self) -> Test {
        self.store.close()?;
        self.open()
    }

    pub fn kill(&mut self) -> Test {
        self.disk.kill();
        self.open()
    }

    pub fn power_cut(&mut self) -> Test {
        self.disk.power_cut();
        self.open()
    }

    /// Passes other traffic until the segments written so far are gone. Needs [`tiny`] options.
    pub fn compact(&self) -> Test {
        let (written, passing) = (self.store.end_position(), self.store.queue("passing")?);
        for _ in 0..100 {
            for number in 0..8 {
                passing.enqueue(padded(number, 1500))?;
                discard(&passing)?;
            }
            self.store.checkpoint()?;
            if self.store.first_position() > written {
                self.store.delete_queue("passing")?;
                return Ok(());
            }
        }
        panic!("the old segments were never retired");
    }

    pub fn upset(&mut self) -> Test {
        match self.upset {
            Upset::Nothing => Ok(()),
            Upset::Reopen => self.reopen(),
            Upset::PowerCut => self.power_cut(),
            Upset::Checkpoint => {
                self.store.checkpoint()?;
                self.reopen()
            }
            Upset::Compaction => self.compact(),
            Upset::CompactionAndPowerCut => {
                self.compact()?;
                self.power_cut()
            }
        }
    }

    /// Runs `act` on copies of this store, cutting the power at each of its disk operations in
    /// turn, and hands each recovered store to `check`, with whether `act` had returned `Ok`.
    /// The rig must have been opened without background threads.
    pub fn at_every_power_cut(
        &self,
        tries_each: u32,
        act: impl Fn(&Rig) -> walq::Result<()>,
        check: impl Fn(&Rig, bool) -> Test,
    ) -> Test {
        for operations in 0.. {
            for _ in 0..tries_each {
                println!("power cut after {operations} operations");
                let mut copy = self.fork()?;
                let crashes = copy.disk.crashes();
                copy.disk.power_cut_after(operations);
                let confirmed = act(&copy).is_ok();
                let struck = copy.disk.crashes() > crashes;
                assert!(struck || confirmed, "it failed with the power on");
                copy.disk.clear_faults();
                copy.power_cut()?;
                check(&copy, confirmed)?;
                if !struck {
                    assert!(operations > 0, "it never touched the disk");
                    return Ok(());
                }
            }
        }
        Ok(())
    }
}

pub fn numbered(count: u64) -> Vec<String> {
    (1..=count).map(|number| padded(number, 100)).collect()
}

/// A store with 100 messages, each synced by itself, and no checkpoint.
pub fn hundred(options: Options) -> Test<Rig> {
    let rig = Rig::with(options.checkpoint_bytes(64 * MIB).background(false), no_backoff())?;
    numbered(100).into_iter().try_for_each(|body| rig.jobs.enqueue(body).map(drop))?;
    Ok(rig)
}

/// A store whose background work waits for [`do_chores`].
pub fn threadless() -> Test<Rig> {
    Rig::with(Options::new().background(false), no_backoff())
}

/// Does all the background work of a store that has no threads.
pub fn do_chores(store: &Store) {
    while Chore::ALL.into_iter().any(|chore| store.step(chore)) {}
}

//! The crash simulation: a store on a simulated disk and the [model](crate::model) take the same
//! random steps, with faults in between, and must agree after each. A run follows from its seed.

mod calls;
mod compare;
mod coverage;
mod damage;
mod dice;
mod driver;
mod history;
mod restart;
mod step;
mod world;

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::model::TooManyOrders;
pub use coverage::Coverage;
pub use step::{Setup, Step, Style};
use world::World;

const STEPS: usize = 400;

type Check<T = ()> = Result<T, Stop>;

/// Why a run does not go on.
enum Stop {
    /// The store did something wrong.
    Wrong(String),
    /// The model cannot tell what is right any more.
    Undecided,
}

impl Stop {
    fn within(self, context: impl fmt::Display) -> Self {
        match self {
            Self::Wrong(reason) => Self::Wrong(format!("{context}: {reason}")),
            Self::Undecided => self,
        }
    }
}

fn wrong<T>(reason: impl Into<String>) -> Check<T> {
    Err(Stop::Wrong(reason.into()))
}

impl From<TooManyOrders> for Stop {
    fn from(_: TooManyOrders) -> Self {
        Self::Undecided
    }
}

/// For calls that have no cause to fail.
impl<E: std::error::Error> From<E> for Stop {
    fn from(error: E) -> Self {
        Self::Wrong(error.to_string())
    }
}

/// A flaw built into the disk, which the simulation must notice.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Canary {
    /// File syncs store nothing.
    IgnoreFileSyncs,
    /// Directory syncs store nothing.
    IgnoreDirSyncs,
}

/// One run: a new store, some steps, and a drain.
#[derive(Clone, Debug)]
pub struct Run {
    setup: Setup,
    steps: Vec<Step>,
    canary: Option<Canary>,
}

/// A run in which the store and the model disagreed.
#[derive(Debug)]
pub struct Failure {
    /// The run, up to the step that failed.
    pub run: Run,
    /// What was wrong.
    pub reason: String,
}

impl Run {
    /// The run with this seed.
    pub fn new(seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        Self::of(seed, (0..STEPS).map(|_| (rng.u8(..), rng.u64(..))))
    }

    /// The run that a fuzzer's input stands for: two bytes of setup, then three for each step.
    pub fn from_bytes(bytes: &[u8]) -> Self {
        let (seed, steps) = bytes.split_first_chunk().unwrap_or((&[0; 2], &[]));
        let steps = steps.as_chunks().0.iter().take(STEPS);
        let steps = steps.map(|&[kind, low, high]| (kind, u16::from_le_bytes([low, high]).into()));
        Self::of(u16::from_le_bytes(*seed).into(), steps)
    }

    fn of(seed: u64, choices: impl Iterator<Item = (u8, u64)>) -> Self {
        let setup = Setup::new(seed);
        let mut steps = setup.prelude();
        steps.extend(choices.map(|(kind, seed)| setup.step(kind, seed)));
        Self { setup, steps, canary: None }
    }

    /// The same run on a flawed disk.
    #[must_use]
    pub fn with(self, canary: Canary) -> Self {
        Self { canary: Some(canary), ..self }
    }

    /// The steps.
    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    /// Carries out the run, and adds what it met to `coverage`.
    pub fn check(&self, coverage: &mut Coverage) -> Result<(), Box<Failure>> {
        let mut taken = 0;
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            let mut world = World::new(&self.setup, self.canary, coverage)?;
            for step in &self.steps {
                taken += 1;
                world.take(step)?;
            }
            world.drain().map_err(|stop| stop.within("in the final drain"))
        }));
        match outcome.unwrap_or_else(|panic| wrong(crate::panic_text(&*panic))) {
            Ok(()) => coverage.count("runs drained"),
            Err(Stop::Undecided) => coverage.count("runs cut short by too many possible orders"),
            Err(Stop::Wrong(reason)) => {
                let run = Self { steps: self.steps[..taken].to_vec(), ..self.clone() };
                return Err(Box::new(Failure { run, reason }));
            }
        }
        Ok(())
    }
}

impl Failure {
    /// Takes out steps for as long as the run still fails.
    #[must_use]
    pub fn shrink(mut self) -> Self {
        let mut width = self.run.steps.len() / 2;
        while width > 0 {
            let length = self.run.steps.len();
            let mut start = 0;
            while start < self.run.steps.len() {
                let mut shorter = self.run.clone();
                shorter.steps.drain(start..(start + width).min(shorter.steps.len()));
                match shorter.check(&mut Coverage::default()) {
                    Err(failure) => self = *failure,
                    Ok(()) => start += width,
                }
            }
            if self.run.steps.len() == length {
                width /= 2;
            }
        }
        self
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Run { setup, steps, .. } = &self.run;
        writeln!(f, "seed {} failed: {}\n\n{setup:?}", setup.seed, self.reason)?;
        steps
            .iter()
            .zip(1..)
            .try_for_each(|(step, number)| writeln!(f, "{number:>4}  {}", brief(step)))
    }
}

/// A step, with the length of each body in place of its bytes.
fn brief(step: &Step) -> String {
    let text = format!("{step:?}");
    let mut parts = text.split("body: [");
    let first = parts.next().unwrap_or_default().to_owned();
    parts.filter_map(|part| part.split_once(']')).fold(first, |text, (body, rest)| {
        format!("{text}body: {} bytes{rest}", body.split_whitespace().count())
    })
}

//! The states in which a crash may leave the store.
//!
//! The log is one sequence, so a crash cuts it at one point: what comes back must be a state that
//! the store has been in, and none from before the last change that it confirmed. That one rule
//! covers lost messages, acked ones that return, wrong attempts, wrong order and half-done calls.

use std::{collections::VecDeque, time::SystemTime};

use super::Check;
use super::compare::{Ids, Sight};
use crate::model::{Model, Serial, TooManyOrders};

/// Each state that a crash may leave has its own orders of events, and together they can take
/// hours. Past this many states, tried or kept for the next crash, a run is cut short.
const MOST_TRIED: usize = 50_000;
const MOST_KEPT: usize = 1000;

/// The place of a state in a history.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Mark(usize);

pub(super) struct History {
    /// From the oldest that a power cut may leave, to the present one.
    states: VecDeque<Model>,
    first: Mark,
    /// The oldest that a kill may leave.
    written: Mark,
}

impl History {
    pub fn new(states: Vec<Model>) -> Self {
        Self { states: states.into(), first: Mark(0), written: Mark(0) }
    }

    pub fn present(&self) -> &Model {
        self.states.back().expect("a history is never empty")
    }

    pub fn mark(&self) -> Mark {
        Mark(self.first.0 + self.states.len() - 1)
    }

    pub fn push(&mut self, model: Model) {
        if model != *self.present() {
            self.states.push_back(model);
        }
    }

    /// Adds the states through which the store passes by itself, after it was as `before`.
    pub fn pass(&mut self, before: &Model, states: impl IntoIterator<Item = Model>) {
        for model in states {
            self.push(model.on_record(before));
            self.push(model);
        }
    }

    /// Notes that a kill can no longer undo the state at `mark`.
    pub fn written(&mut self, mark: Mark) {
        self.written = self.written.max(mark);
    }

    /// Notes that a power cut can no longer undo the state at `mark`.
    pub fn durable(&mut self, mark: Mark) {
        self.written(mark);
        self.states.drain(..mark.0.saturating_sub(self.first.0));
        self.first = self.first.max(mark);
    }

    /// The first state up to `limit` of which `holds` is true.
    pub fn first_where(&self, limit: Mark, holds: impl Fn(&Model) -> bool) -> Mark {
        let place = self.states.iter().position(holds).map(|place| Mark(self.first.0 + place));
        place.filter(|place| *place <= limit).unwrap_or_default()
    }

    /// Whether no crash can leave the store without this message.
    pub fn always_has(&self, serial: Serial) -> bool {
        self.states.iter().all(|model| model.messages().any(|other| other == serial))
    }

    /// The history of a store that was opened at `now` and shows `sight`, or why no state that it
    /// may have been left in explains that. What opening did is not yet durable.
    pub fn recovered(&self, sight: &Sight, ids: &Ids, outage: Outage) -> Check<Self> {
        let used = self.states.iter().map(Model::last_number).max().unwrap_or(0);
        let skipped = if outage.lost_power { 0 } else { self.written.0 - self.first.0 };
        let (mut states, mut present, mut nearest) = (Vec::new(), None, None);
        let mut tried = 0;
        for left in self.states.iter().skip(skipped) {
            let sequels = left.reopened(used, outage.now).sequels(outage.hampered)?;
            tried += sequels.passed.len();
            if tried > MOST_TRIED || states.len() > MOST_KEPT {
                return Err(TooManyOrders.into());
            }
            let mut fitting = sequels.ends.into_iter().filter(|end| sight.census.fits(end));
            let matches = |end: &Model| {
                sight.compare(end, ids, outage.tight).map_err(|why| nearest = Some(why)).is_ok()
            };
            if let Some(end) = fitting.find(matches) {
                present = Some(end);
                for model in [left.clone()].into_iter().chain(sequels.passed) {
                    if !states.contains(&model) {
                        states.push(model);
                    }
                }
            }
        }
        if let Some(present) = present {
            let mut history = Self::new(states);
            history.push(present);
            return Ok(history);
        }
        let latest = self.present().reopened(used, outage.now).sequels(false)?.ends.remove(0);
        let why = nearest.or(sight.compare(&latest, ids, outage.tight).err());
        let count = self.states.len() - skipped;
        let context = format!("recovery gave none of the {count} states that it may give");
        Err(why.expect("it did not match").within(context))
    }

    pub fn len(&self) -> usize {
        self.states.len()
    }
}

/// What happened between the last use of a store and its recovery.
#[derive(Clone, Copy)]
pub(super) struct Outage {
    pub now: SystemTime,
    pub lost_power: bool,
    /// Recovery met I/O errors or a full disk.
    pub hampered: bool,
    /// The disk may have been full at some time in the run.
    pub tight: bool,
}

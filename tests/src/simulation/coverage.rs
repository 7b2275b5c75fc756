//! What a simulation has been through.

use std::{collections::BTreeMap, fmt};

use walq::StoreStats;
use walq::sim::{Fault, Op, Strike};

/// What a simulation must have met for its passing to mean something.
const REQUIRED: [&str; 13] = [
    "crashes during checkpointing",
    "crashes during compaction",
    "crashes during recovery",
    "crashes during recycling",
    "crashes by kill",
    "crashes by power cut",
    "failed reads",
    "failed syncs",
    "failed writes",
    "calls refused for lack of room",
    "damage reported",
    "restarts with calls in flight",
    "torn tails cut",
];

/// How often each thing of interest has happened.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Coverage(BTreeMap<&'static str, u64>);

impl Coverage {
    /// The number of kills and power cuts.
    pub fn crashes(&self) -> u64 {
        self.0.get("crashes").copied().unwrap_or(0)
    }

    /// The things that must happen and never did.
    pub fn gaps(&self) -> Vec<&'static str> {
        REQUIRED
            .into_iter()
            .filter(|what| self.0.get(what).is_none_or(|count| *count == 0))
            .collect()
    }

    pub(super) fn add(&mut self, what: &'static str, count: u64) {
        *self.0.entry(what).or_default() += count;
    }

    pub(super) fn count(&mut self, what: &'static str) {
        self.add(what, 1);
    }

    pub(super) fn note_crash(&mut self, fault: Fault) {
        self.count("crashes");
        self.count(if fault == Fault::Kill { "crashes by kill" } else { "crashes by power cut" });
    }

    pub(super) fn note_strikes(&mut self, strikes: &[Strike]) {
        for Strike { fault, op, file, .. } in strikes {
            if !matches!(fault, Fault::Kill | Fault::PowerCut) {
                self.count(match op {
                    Op::Read => "failed reads",
                    Op::Write => "failed writes",
                    Op::Sync | Op::SyncDir => "failed syncs",
                    _ => "failed opens, renames, removes and resizes",
                });
                continue;
            }
            self.note_crash(*fault);
            match (op, file.rsplit('.').next()) {
                (Op::Open | Op::Read, _) => {}
                (_, Some("draft")) => self.count("crashes during checkpointing"),
                (_, Some("arc")) => self.count("crashes during compaction"),
                (Op::Rename | Op::Remove, Some("log")) => self.count("crashes during recycling"),
                _ => {}
            }
        }
    }

    /// Adds what a store did between being opened and its end.
    pub(super) fn note_life(&mut self, stats: &StoreStats) {
        self.add("checkpoints", stats.checkpoints);
        self.add("compactions", stats.compactions);
        self.add("segments recycled", stats.segments_recycled);
    }
}

impl fmt::Display for Coverage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|(what, count)| writeln!(f, "{count:>12}  {what}"))
    }
}

//! Checks that work on copies of the store: backups, and what bit rot does to opening, verifying
//! and repairing.

use fastrand::Rng;
use walq::sim::SimDisk;
use walq::{Error, Options, Store};

use super::compare::Sight;
use super::history::{History, Outage};
use super::world::{PATH, World};
use super::{Check, wrong};
use crate::body::number_of;
use crate::tamper::contents;

const COPY: &str = "/copy";

impl World<'_> {
    pub fn audit(&mut self) -> Check {
        self.disk.clear_faults();
        let verified = self.store.verify()?;
        if !verified.damage.is_empty() {
            return wrong(format!("verify finds damage in a sound store: {:?}", verified.damage));
        }
        self.coverage.count("live stores verified");
        if self.squeezed || self.setup.budget {
            return Ok(());
        }
        self.store.backup(COPY)?;
        let fork = self.disk.fork();
        for (name, _) in contents(&self.disk, COPY) {
            self.disk.remove(format!("{COPY}/{name}"))?;
        }
        fork.power_cut();
        let copy = self.setup.options(&fork, &self.clock).open(COPY)?;
        self.coverage.count("backups compared with the model");
        let present = History::new(vec![self.model().clone()]);
        self.compare_copy(&copy, &present, false).map_err(|stop| stop.within("a backup"))
    }

    fn compare_copy(&self, copy: &Store, history: &History, lost_power: bool) -> Check {
        let sight = Sight::of(copy)?;
        let (now, tight) = (self.clock.now(), self.setup.tight);
        let outage = Outage { now, lost_power, hampered: false, tight };
        history.recovered(&sight, &self.ids, outage).map(drop)
    }

    pub fn rot(&mut self, seed: u64) -> Check {
        // After a failed write, nothing may vouch for the last commit.
        if self.struck {
            return Ok(());
        }
        let (disk, mut rng) = (self.disk.fork(), Rng::with_seed(seed));
        disk.set_capacity(None);
        let (name, sound) = rng.choice(contents(&disk, PATH)).expect("it exists");
        let harm = harm(&disk, &format!("{PATH}/{name}"), sound.clone(), &mut rng)?;
        self.coverage.count("stores damaged");
        self.check_damaged(&disk, &sound).map_err(|stop| stop.within(format!("with {name} {harm}")))
    }

    /// Damage is reported, or else it does no harm.
    fn check_damaged(&mut self, disk: &SimDisk, sound_file: &[u8]) -> Check {
        let (options, before) = (self.setup.options(disk, &self.clock), contents(disk, PATH));
        let damage = options.verify(PATH)?.damage;
        self.coverage.add("damage reported", (!damage.is_empty()).into());
        self.check_repair(&options, sound_file)?;
        if contents(disk, PATH) != before {
            return wrong("verify or repair wrote to the store");
        }
        match options.open(PATH) {
            // What was not yet synced may be cut as a torn tail.
            Ok(store) if damage.is_empty() => self.compare_copy(&store, &self.history, true),
            Ok(store) => genuine(&store).map(drop),
            Err(Error::Corrupt { .. }) if contents(disk, PATH) != before => {
                wrong("opening changed a store that it refused")
            }
            Err(Error::Corrupt { .. }) if !damage.is_empty() => Ok(()),
            Err(error) => wrong(format!("verify found {damage:?}, and opening gives {error:?}")),
        }
    }

    /// Repair loses no message that lay outside the damaged file.
    fn check_repair(&mut self, options: &Options, sound_file: &[u8]) -> Check {
        let options = options.clone().max_disk_bytes(1 << 30);
        options.repair(PATH, COPY)?;
        let store = options.open(COPY)?;
        let saved = genuine(&store)?;
        self.coverage.count("stores repaired");
        // With these settings, the new store itself may rightly give up a message's id.
        let mut configs = store.queues().into_iter().flat_map(|queue| queue.config());
        if configs.any(|c| c.max_dead_letters.is_some() || c.dead_letter_exchange.is_some()) {
            return Ok(());
        }
        let kept =
            self.model().messages().filter(|s| self.ids.knows(*s) && self.history.always_has(*s));
        for (serial, info) in kept.filter_map(|serial| Some((serial, self.model().info(serial)?))) {
            let (id, body) = (self.ids.of(serial), info.body);
            let there = saved.messages.iter().any(|found| found.id == id && found.body == body);
            if !there && !body.is_empty() && !sound_file.windows(body.len()).any(|at| at == body) {
                return wrong(format!("repair lost message {id}, which lay in another file"));
            }
        }
        Ok(())
    }
}

/// Looks at a store, in which a body that has changed must be marked as damaged.
fn genuine(store: &Store) -> Check<Sight> {
    let sight = Sight::of(store)?;
    let mut bodies =
        sight.messages.iter().filter(|message| !message.damaged && !message.body.is_empty());
    match bodies.find(|message| number_of(&message.body).is_none()) {
        Some(message) => wrong(format!("the body of message {} changed in silence", message.id)),
        None => Ok(sight),
    }
}

/// Damages a file, and says how.
fn harm(disk: &SimDisk, path: &str, mut bytes: Vec<u8>, rng: &mut Rng) -> std::io::Result<String> {
    let Some(last) = bytes.iter().rposition(|byte| *byte != 0).filter(|_| rng.u8(..8) > 0) else {
        return disk.remove(path).map(|()| "removed".into());
    };
    let at = rng.usize(..=last);
    let how = rng.choice(["cut", "zeroed", "overwritten", "flipped", "flipped", "flipped"]);
    match how {
        Some("cut") => bytes.truncate(at),
        Some("zeroed") => bytes[at..].fill(0),
        Some("overwritten") => rng.fill(&mut bytes[at..=last.min(at + 512)]),
        _ => bytes[at] ^= 1 << rng.u8(..8),
    }
    disk.write(path, &bytes).map(|()| format!("{} at {at}", how.unwrap_or_default()))
}

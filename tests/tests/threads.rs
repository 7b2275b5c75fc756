//! The commit and wake-up protocol, on real threads with delays injected at the disk.
//!
//! `WALQ_THREAD_ROUNDS` sets how many rounds each test runs.
#![cfg(test)]

use std::{thread, time::Duration};

use fastrand::Rng;
use walq::sim::{Fault, Op, SimDisk};
use walq::{Durability, Error, Options, Store};
use walq_tests::load::{Account, Load, await_that};

struct Round {
    seed: u64,
    rng: Rng,
    disk: SimDisk,
    options: Options,
    store: Store,
}

fn rounds(durability: Durability) -> impl Iterator<Item = Round> {
    let count = std::env::var("WALQ_THREAD_ROUNDS").map_or(25, |text| text.parse().unwrap());
    (0..count).map(move |seed| {
        println!("seed {seed}");
        let mut rng = Rng::with_seed(seed);
        let disk = SimDisk::new(seed);
        let odds = [3, 10, 100][rng.usize(..3)];
        disk.before_each(move |_| match fastrand::u32(..odds) {
            0 => thread::sleep(Duration::from_micros(fastrand::u64(..200))),
            1 => thread::yield_now(),
            _ => {}
        });
        let options = Options::new().disk(disk.clone()).durability(durability);
        let options = options.segment_bytes(4096 << rng.u32(..4)).checkpoint_bytes(8192);
        let store = options.clone().open("store").unwrap();
        Round { seed, rng, disk, options, store }
    })
}

impl Round {
    /// Starts endless work, and returns at a random point of it.
    fn in_mid_flight(&mut self) -> Load {
        let load = Load::start(&self.store, self.seed, u64::MAX).unwrap();
        let ended = self.rng.u64(..100);
        await_that("work is under way", || load.ended() >= ended);
        load
    }

    /// Fails syncs until one of the log's is hit: the store outlives the failure of any other.
    fn fail_the_log(&self, op: Op, fault: Fault) {
        await_that("the store has failed", || {
            self.disk.clear_faults();
            self.disk.inject(op, 0, fault);
            self.store.stats().failed
        });
    }

    fn audit_after_power_cut(self, account: &Account) {
        let strays: Vec<_> =
            account.panics.iter().filter(|p| !p.starts_with("simulated")).collect();
        assert!(strays.is_empty(), "{strays:?}");
        self.disk.clear_faults();
        self.disk.power_cut();
        drop(self.store);
        account.audit(&self.options.open("store").unwrap()).unwrap();
    }
}

fn assert_all(account: &Account, expected: impl Fn(&Error) -> bool) {
    assert!(account.errors.iter().all(expected), "{:?}", account.errors);
}

fn both_modes() -> impl Iterator<Item = Round> {
    rounds(Durability::PowerLoss).chain(rounds(Durability::ProcessCrash))
}

#[test]
fn every_message_reaches_one_consumer_at_a_time_and_no_wake_up_is_lost() {
    for round in both_modes() {
        let load = Load::start(&round.store, round.seed, 150).unwrap();
        await_that("the queue is drained", || load.is_drained());
        round.store.close().unwrap();
        let account = load.join();
        assert_all(&account, |error| matches!(error, Error::Closed));
        round.audit_after_power_cut(&account);
    }
}

#[test]
fn a_close_in_mid_flight_wakes_everyone_and_keeps_what_was_confirmed() {
    for mut round in both_modes() {
        let load = round.in_mid_flight();
        round.store.close().unwrap();
        let account = load.join();
        assert_all(&account, |error| matches!(error, Error::Closed | Error::LeaseLost));
        round.audit_after_power_cut(&account);
    }
}

#[test]
fn a_power_cut_in_mid_flight_keeps_what_was_confirmed() {
    for mut round in rounds(Durability::PowerLoss) {
        let load = round.in_mid_flight();
        round.disk.power_cut();
        let _ = round.store.close();
        round.audit_after_power_cut(&load.join());
    }
}

#[test]
fn a_failed_write_or_sync_wakes_everyone_with_an_error() {
    for mut round in rounds(Durability::PowerLoss) {
        let load = round.in_mid_flight();
        round.fail_the_log([Op::Sync, Op::Write][round.seed as usize % 2], Fault::HalfWrite);
        let account = load.join();
        assert_all(&account, |error| matches!(error, Error::Failed { .. } | Error::Io { .. }));
        round.audit_after_power_cut(&account);
    }
}

#[test]
fn a_panic_in_a_sync_wakes_everyone_else_with_an_error() {
    for mut round in rounds(Durability::PowerLoss) {
        let load = round.in_mid_flight();
        round.fail_the_log(Op::Sync, Fault::Panic);
        let account = load.join();
        assert_all(&account, |error| matches!(error, Error::Failed { .. } | Error::Io { .. }));
        round.audit_after_power_cut(&account);
    }
}

#[test]
fn a_close_that_meets_a_failing_sync_returns_and_confirms_nothing_more() {
    for mut round in rounds(Durability::PowerLoss) {
        let load = round.in_mid_flight();
        round.disk.hold_syncs();
        assert!(round.disk.wait_for_held_sync(Duration::from_secs(120)));
        let store = round.store.clone();
        let closing = thread::spawn(move || store.close());
        round.disk.inject(Op::Sync, 0, Fault::Error);
        round.disk.release_syncs();
        await_that("close has returned", || closing.is_finished());
        round.audit_after_power_cut(&load.join());
    }
}

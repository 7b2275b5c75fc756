//! A quick run of the crash simulation, and canaries that show that it can fail.
#![cfg(test)]

use walq_tests::simulation::{Canary, Coverage, Failure, Run};

#[test]
fn nothing_confirmed_is_lost_in_any_crash() {
    let mut coverage = Coverage::default();
    for seed in 0..100 {
        if let Err(failure) = Run::new(seed).check(&mut coverage) {
            panic!("{}", failure.shrink());
        }
    }
    assert_eq!(coverage.gaps(), [""; 0], "{coverage}");
}

#[test]
fn rare_orders_of_events_pass() {
    let seeds = [
        // A crash between the ends of the leases that a dropped call gives back, and a close.
        54_724_599_400_348,
        198_672_839_193_486,
        // A letter that cannot be forwarded, and then one that can.
        21_161_822_867_370,
    ];
    for seed in seeds {
        if let Err(failure) = Run::new(seed).check(&mut Coverage::default()) {
            panic!("{failure}");
        }
    }
}

#[test]
fn a_seed_reproduces_its_run() {
    let cover = |seed| {
        let mut coverage = Coverage::default();
        Run::new(seed).check(&mut coverage).unwrap();
        coverage
    };
    for seed in 0..10 {
        assert_eq!(cover(seed), cover(seed), "seed {seed}");
        assert_ne!(cover(seed), cover(seed + 1), "seed {seed}");
    }
}

fn failures(canary: Canary) -> impl Iterator<Item = Box<Failure>> {
    (0..20)
        .filter_map(move |seed| Run::new(seed).with(canary).check(&mut Coverage::default()).err())
}

#[test]
fn a_disk_that_ignores_file_syncs_is_caught_losing_confirmed_changes() {
    assert_eq!(failures(Canary::IgnoreFileSyncs).count(), 20);
    // Not every loss shows as a damaged store; the model must notice the silent ones too.
    assert!(failures(Canary::IgnoreFileSyncs).any(|f| f.reason.contains("recovery gave none")));
}

#[test]
fn a_disk_that_ignores_directory_syncs_is_caught() {
    assert!(failures(Canary::IgnoreDirSyncs).count() > 10);
}

#[test]
fn a_failure_shrinks_to_a_few_steps_that_still_fail() {
    let failure = failures(Canary::IgnoreDirSyncs).next().unwrap();
    let before = failure.run.steps().len();
    let shrunk = failure.shrink();
    assert!(shrunk.run.steps().len() < before.min(15), "{shrunk}");
    assert_eq!(shrunk.run.check(&mut Coverage::default()).unwrap_err().reason, shrunk.reason);
}

#[test]
fn a_store_with_random_bytes_changed_gives_no_panic_and_no_wrong_body() {
    for seed in 0..300 {
        println!("seed {seed}");
        let mut rng = fastrand::Rng::with_seed(seed);
        let input: Vec<_> = (0..1 + 5 * rng.usize(..4)).map(|_| rng.u8(..)).collect();
        walq_tests::tamper::run(&input);
    }
}

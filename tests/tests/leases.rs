//! How a lease ends, and what becomes of its message.

mod common;

use std::{collections::HashSet, thread};

use common::*;
use walq::{Backoff, Error, Lease, Outcome, QueueConfig, Reason, Select, Token};

fn one_attempt() -> Test<Rig> {
    let rig = Rig::new(no_backoff().max_attempts(1))?;
    rig.jobs.enqueue("job")?;
    Ok(rig)
}

#[track_caller]
fn assert_failed_attempt(rig: &Rig, why: &str) {
    eventually(|| rig.jobs.stats().dead == 1);
    let letter = only_letter(&rig.jobs);
    assert_eq!((letter.reason, letter.attempts), (Reason::MaxAttempts, 1));
    assert!(letter.error.as_ref().is_some_and(|error| error.contains(why)), "{:?}", letter.error);
}

#[test]
fn an_acked_message_is_gone() -> Test {
    through_upsets(no_backoff(), |rig| {
        let id = rig.jobs.enqueue("job")?.id;
        let lease = take(&rig.jobs);
        assert_eq!((lease.attempt(), lease.redelivered()), (1, false));
        assert_eq!(lease.deadline(), rig.clock.now() + 30 * SECOND);
        assert!(rig.jobs.try_lease()?.is_none());
        lease.ack()?;
        rig.upset()?;
        assert!(rig.store.message(id)?.is_none());
        assert_eq!(census(&rig.jobs), "empty");
        Ok(())
    })
}

#[test]
fn nacks_use_up_the_attempts_and_the_last_error_is_kept() -> Test {
    through_upsets(QueueConfig::new().max_attempts(3).backoff(Backoff::fixed(SECOND)), |rig| {
        rig.jobs.enqueue("job")?;
        for attempt in 1..=3 {
            let lease = take(&rig.jobs);
            assert_eq!((lease.attempt(), lease.redelivered()), (attempt, attempt > 1));
            lease.nack(format!("failure {attempt}"))?;
            rig.upset()?;
            assert!(rig.jobs.try_lease()?.is_none());
            rig.clock.advance(SECOND);
        }
        let letter = only_letter(&rig.jobs);
        assert_eq!((letter.reason, letter.attempts), (Reason::MaxAttempts, 3));
        assert_eq!(letter.error.as_deref(), Some("failure 3"));
        Ok(())
    })
}

#[test]
fn a_release_is_not_counted_but_the_message_knows_it_was_delivered() -> Test {
    through_upsets(QueueConfig::new().max_attempts(1), |rig| {
        rig.jobs.enqueue("job")?;
        take(&rig.jobs).release()?;
        rig.upset()?;
        take(&rig.jobs).release_after(HOUR)?;
        rig.upset()?;
        rig.clock.advance(HOUR - MS);
        assert_eq!(census(&rig.jobs), "1 delayed");
        rig.clock.advance(MS);
        let lease = take(&rig.jobs);
        assert_eq!((lease.attempt(), lease.redelivered()), (1, true));
        Ok(())
    })
}

#[test]
fn extending_moves_the_deadline_to_that_far_from_now() -> Test {
    let rig = one_attempt()?;
    let mut lease = take(&rig.jobs);
    lease.extend(DAY)?;
    rig.clock.advance(HOUR);
    lease.extend(SECOND)?;
    assert_eq!(lease.deadline(), rig.clock.now() + SECOND);
    rig.clock.advance(SECOND - MS);
    assert_eq!(census(&rig.jobs), "1 leased");
    rig.clock.advance(MS);
    assert_eq!(census(&rig.jobs), "1 dead");
    Ok(())
}

#[test]
fn a_last_lease_that_runs_out_while_nobody_polls_is_a_dead_letter() -> Test {
    let rig = one_attempt()?;
    let _lease = take(&rig.jobs);
    rig.clock.advance(30 * SECOND);
    assert_eq!(census(&rig.jobs), "1 dead");
    assert_failed_attempt(&rig, "expired");
    Ok(())
}

#[test]
fn a_dropped_lease_is_a_failed_attempt_and_dropping_never_waits() -> Test {
    let rig = one_attempt()?;
    let lease = take(&rig.jobs);
    rig.disk.hold_syncs();
    joined(thread::spawn(|| drop(lease)));
    rig.disk.release_syncs();
    assert_failed_attempt(&rig, "dropped");
    Ok(())
}

#[test]
fn a_panic_is_a_failed_attempt() -> Test {
    let rig = one_attempt()?;
    let lease = take(&rig.jobs);
    assert!(thread::spawn(move || panic!("over {}", lease.id())).join().is_err());
    assert_failed_attempt(&rig, "panicked");
    Ok(())
}

#[test]
fn the_death_of_the_process_is_a_failed_attempt() -> Test {
    let mut rig = one_attempt()?;
    let _lease = take(&rig.jobs);
    rig.kill()?;
    assert_eq!(rig.store.recovery().ended_leases, 1);
    assert_failed_attempt(&rig, "process");
    Ok(())
}

#[test]
fn no_default_gives_a_hot_retry_loop() -> Test {
    let mut rig = Rig::new(QueueConfig::new())?;
    rig.jobs.enqueue_batch(["timed out", "dropped", "killed"])?;
    let _timed_out = take(&rig.jobs);
    rig.clock.advance(30 * SECOND);
    drop(take(&rig.jobs));
    let _killed = take(&rig.jobs);
    rig.kill()?;
    assert_eq!(census(&rig.jobs), "3 delayed");
    Ok(())
}

#[test]
fn lowering_the_limit_below_the_attempts_used_strands_nothing() -> Test {
    through_upsets(no_backoff(), |rig| {
        rig.jobs.enqueue("job")?;
        (0..5).try_for_each(|_| take(&rig.jobs).nack("no"))?;
        rig.store.declare("jobs", no_backoff().max_attempts(2))?;
        rig.upset()?;
        assert_eq!(census(&rig.jobs), "1 ready");
        take(&rig.jobs).nack("no")?;
        assert_eq!((census(&rig.jobs).as_str(), only_letter(&rig.jobs).attempts), ("1 dead", 6));
        Ok(())
    })
}

#[test]
fn a_lease_that_ran_out_cannot_touch_the_next_holders_message() -> Test {
    let late_calls: [fn(Lease) -> walq::Result<()>; 7] = [
        Lease::ack,
        |lease| lease.nack("late"),
        |lease| lease.reject("late"),
        Lease::release,
        |lease| lease.release_after(HOUR),
        |mut lease| lease.extend(HOUR),
        |lease| lease.detach().map(drop),
    ];
    for late_call in late_calls {
        let rig = Rig::new(no_backoff())?;
        rig.jobs.enqueue("job")?;
        let late = take(&rig.jobs);
        rig.clock.advance(30 * SECOND);
        let current = take(&rig.jobs);
        let before = format!("{:?}", rig.store.message(current.id())?);
        assert_err!(late_call(late), Error::LeaseLost);
        assert_eq!(format!("{:?}", rig.store.message(current.id())?), before);
        current.ack()?;
    }
    Ok(())
}

#[test]
fn a_token_stays_lost_across_restarts_releases_and_replays() -> Test {
    through_upsets(no_backoff().max_attempts(1), |rig| {
        rig.jobs.enqueue("job")?;
        let mut ended: Vec<Token> = Vec::new();
        for round in 0..4 {
            let token = take(&rig.jobs).detach()?;
            for outcome in [Outcome::Ack, Outcome::Nack("late".into()), Outcome::Release] {
                assert_eq!(rig.store.settle(ended.clone(), outcome)?, ended);
            }
            for &old in &ended {
                assert_err!(rig.store.extend(old, HOUR), Error::LeaseLost);
            }
            assert_eq!(census(&rig.jobs), "1 leased");
            if round % 2 == 0 {
                rig.clock.advance(30 * SECOND);
                assert_eq!(rig.jobs.replay_dead(Select::all())?, 1);
            } else {
                rig.store.settle([token], Outcome::Release)?;
            }
            ended.push(token);
            rig.upset()?;
        }
        Ok(())
    })
}

#[test]
fn tokens_never_repeat_even_when_a_power_cut_forgets_the_lease() -> Test {
    let mut rig = Rig::new(no_backoff().max_attempts(u32::MAX))?;
    rig.jobs.enqueue("job")?;
    let mut seen = HashSet::new();
    for _ in 0..20 {
        let lease = take(&rig.jobs);
        assert!(seen.insert(lease.token()));
        rig.power_cut()?;
    }
    Ok(())
}

#[test]
fn a_detached_lease_lasts_until_its_deadline_across_restarts() -> Test {
    through_upsets(no_backoff(), |rig| {
        rig.jobs.enqueue_batch(["settled", "abandoned"])?;
        let printed = take(&rig.jobs).detach()?.to_string();
        let detached = rig.jobs.lease_detached(5, Some(HOUR))?;
        assert_eq!((detached.len(), detached[0].1.attempts), (1, 1));
        rig.upset()?;
        rig.store.ack(printed.parse()?)?;
        rig.clock.advance(HOUR - MS);
        rig.upset()?;
        assert_eq!(census(&rig.jobs), "1 leased");
        rig.clock.advance(MS);
        assert_err!(rig.store.ack(detached[0].0), Error::LeaseLost);
        assert_eq!(take(&rig.jobs).attempt(), 2);
        Ok(())
    })
}

#[test]
fn ack_batch_settles_the_leases_that_hold_and_names_the_lost() -> Test {
    let rig = Rig::new(no_backoff())?;
    let sent = rig.jobs.enqueue_batch(["a", "lost", "c"])?;
    let mut leases = rig.jobs.try_lease_batch(10)?;
    leases[1].extend(SECOND)?;
    rig.clock.advance(SECOND);
    assert_eq!(rig.jobs.ack_batch(leases)?, [sent[1].id]);
    assert_eq!(bodies(&rig.jobs)?, ["lost"]);
    Ok(())
}

#[test]
fn a_waiting_lease_gets_the_next_message_and_a_timed_one_gives_up() -> Test {
    let rig = Rig::new(no_backoff())?;
    let jobs = rig.jobs.clone();
    let waiter = thread::spawn(move || jobs.lease_batch(2));
    assert!(rig.jobs.lease_timeout(10 * MS)?.is_none());
    rig.jobs.enqueue_batch(["a", "b", "c"])?;
    let leases = joined(waiter)?;
    assert_eq!(leases.iter().map(Lease::body).collect::<Vec<_>>(), [b"a", b"b"]);
    Ok(())
}

#[test]
fn closing_releases_undetached_leases_and_wakes_waiting_callers() -> Test {
    let mut rig = one_attempt()?;
    let lease = take(&rig.jobs);
    let jobs = rig.jobs.clone();
    let waiter = thread::spawn(move || jobs.lease());
    assert!(rig.jobs.lease_timeout(10 * MS)?.is_none());
    rig.store.close()?;

    assert_err!(joined(waiter), Error::Closed);
    assert_err!(lease.ack(), Error::Closed);
    assert_err!(rig.jobs.enqueue("late"), Error::Closed);
    rig.open()?;
    let lease = take(&rig.jobs);
    assert_eq!((lease.attempt(), lease.redelivered()), (1, true));
    Ok(())
}

//! The dead-letter box: listing, replay, purge and the cap.

mod common;

use std::{cell::Cell, thread, time::Duration};

use common::*;
use walq::{Message, Reason, Select};

#[test]
fn a_rejected_message_keeps_its_content_error_attempts_and_time_of_death() -> Test {
    through_upsets(no_backoff(), |rig| {
        rig.jobs.enqueue(Message::new("job").key("k").header("h", "v"))?;
        take(&rig.jobs).nack("first")?;
        rig.clock.advance(HOUR);
        take(&rig.jobs).reject("no such customer")?;
        let died_at = rig.clock.now();
        rig.clock.advance(YEAR);
        rig.upset()?;

        let letter = only_letter(&rig.jobs);
        assert_eq!(
            (letter.reason, letter.attempts, letter.died_at),
            (Reason::Rejected, 2, died_at)
        );
        assert_eq!(letter.error.as_deref(), Some("no such customer"));
        assert_eq!((letter.body(), letter.key()), (&b"job"[..], Some("k")));
        assert_eq!(letter.message.headers, [("h".to_owned(), b"v".to_vec())]);
        Ok(())
    })
}

#[test]
fn reasons_have_their_published_names() {
    let names = ["max_attempts", "rejected", "ttl_expired", "overflow", "undecodable", "corrupt"];
    assert_eq!(Reason::ALL.map(|reason| reason.to_string()), names);
}

#[test]
fn letters_are_listed_oldest_death_first_over_many_pages() -> Test {
    through_upsets(no_backoff(), |rig| {
        let numbers = || (0..1500).map(|number| number.to_string());
        rig.jobs.enqueue_batch(numbers())?;
        let mut transaction = rig.store.transaction();
        for lease in rig.jobs.try_lease_batch(1500)?.into_iter().rev() {
            transaction.settle(lease, walq::Outcome::Reject("no".into()));
        }
        transaction.commit()?;
        rig.upset()?;
        assert!(dead_bodies(&rig.jobs)?.into_iter().eq(numbers().rev()));
        Ok(())
    })
}

#[test]
fn a_replayed_letter_is_attempt_1_with_a_fresh_ttl() -> Test {
    through_upsets(no_backoff().ttl(HOUR), |rig| {
        rig.jobs.enqueue_batch([Message::new("tried"), Message::new("own").ttl(HOUR)])?;
        take(&rig.jobs).nack("no")?;
        rig.clock.advance(DAY);
        assert_eq!(rig.jobs.replay_dead(Select::all())?, 2);
        rig.upset()?;
        rig.clock.advance(HOUR - MS);
        let lease = take(&rig.jobs);
        assert_eq!((lease.body(), lease.attempt(), lease.redelivered()), (&b"tried"[..], 1, true));
        assert_eq!(census(&rig.jobs), "1 ready, 1 leased");
        rig.clock.advance(MS);
        assert_eq!(dead_bodies(&rig.jobs)?, ["own"]);
        Ok(())
    })
}

#[test]
fn replay_and_purge_choose_by_id_key_reason_error_and_age() -> Test {
    let rig = Rig::new(no_backoff().max_attempts(1))?;
    let sent = rig.jobs.enqueue_batch(["a", "b", "c"].map(|body| Message::new(body).key(body)))?;
    take(&rig.jobs).reject("HTTP 410")?;
    rig.clock.advance(DAY);
    take(&rig.jobs).nack("HTTP 503")?;
    take(&rig.jobs).nack("timeout")?;
    let live = rig.jobs.enqueue(Message::new("live").key("live").delay(YEAR))?;

    for (select, chosen) in [
        (Select::all(), "abc"),
        (Select::ids([sent[1].id, sent[1].id, live.id]), "b"),
        (Select::ids(Vec::<walq::MessageId>::new()), ""),
        (Select::keys(["c", "live", "unknown"]), "c"),
        (Select::all().reason(Reason::MaxAttempts), "bc"),
        (Select::all().error_contains("HTTP"), "ab"),
        (Select::all().error_contains("HTTP").reason(Reason::Rejected), "a"),
        (Select::all().since(HOUR), "bc"),
        (Select::all().older_than(HOUR), "a"),
        (Select::all().limit(2), "ab"),
    ] {
        let (count, left) = (chosen.len() as u64, "abc".replace(|c| chosen.contains(c), ""));
        let (replayed, purged) = (rig.fork()?, rig.fork()?);
        assert_eq!(rig.jobs.count_dead(select.clone())?, count, "{select:?}");
        assert_eq!(replayed.jobs.replay_dead(select.clone())?, count);
        assert_eq!(drain(&replayed.jobs)?.concat(), chosen);
        assert_eq!(purged.jobs.purge_dead(select)?, count);
        assert_eq!(dead_bodies(&purged.jobs)?.concat(), left);
        assert_eq!(bodies(&purged.jobs)?, ["live"]);
    }
    Ok(())
}

#[test]
fn replay_while_consumers_fail_neither_loses_a_letter_nor_counts_it_twice() -> Test {
    const LETTERS: u64 = 10_000;
    let rig = Rig::new(no_backoff())?;
    rig.jobs.enqueue_batch((0..LETTERS).map(|number| number.to_string()))?;
    reject_all(&rig.jobs)?;

    let worker = walq::Worker::new(&rig.jobs).concurrency(3);
    let stopper = worker.stopper();
    let failing = thread::spawn(|| worker.run(|_| Err(walq::Failure::reject("still no good"))));
    for round in 1..=2 {
        assert_eq!(rig.jobs.replay_dead(Select::all())?, LETTERS);
        eventually(|| rig.jobs.stats().dead == LETTERS);
        assert_eq!(rig.jobs.stats().totals.replayed, round * LETTERS);
    }
    stopper.stop();
    joined(failing)?;
    assert_eq!(census(&rig.jobs), "10000 dead");
    Ok(())
}

#[test]
fn a_large_replay_or_purge_commits_in_steps() -> Test {
    let rig = Rig::with(tiny().checkpoint_bytes(MIB).background(false), no_backoff())?;
    // Ids with gaps between them, which take more than a segment to name.
    let delays = [Duration::ZERO, YEAR].into_iter().cycle().take(4000);
    rig.jobs.enqueue_batch(delays.map(|delay| Message::new("x").delay(delay)))?;
    reject_all(&rig.jobs)?;
    // The batch made a segment with room for them all.
    rig.compact()?;
    for act in [walq::Queue::replay_dead, walq::Queue::purge_dead] {
        let stopped_midway = Cell::new(false);
        rig.at_every_power_cut(
            1,
            |rig| act(&rig.jobs, Select::all()).map(|count| assert_eq!(count, 2000)),
            |rig, confirmed| {
                let stats = rig.jobs.stats();
                assert!(stats.dead == 0 || !confirmed);
                assert!(stats.ready == 0 || stats.ready + stats.dead == 2000);
                stopped_midway.update(|seen| seen || (1..2000).contains(&stats.dead));
                Ok(())
            },
        )?;
        assert!(stopped_midway.get(), "it was one commit");
    }
    Ok(())
}

#[test]
fn past_the_cap_the_oldest_letters_are_dropped_and_counted() -> Test {
    for (cap, kept) in [(2, &["d", "e"][..]), (0, &[])] {
        through_upsets(no_backoff().max_dead_letters(cap), |rig| {
            for body in ["a", "b", "c", "d", "e"] {
                rig.jobs.enqueue(body)?;
                take(&rig.jobs).reject("no")?;
            }
            rig.upset()?;
            assert_eq!(dead_bodies(&rig.jobs)?, kept);
            assert_eq!(rig.jobs.stats().dead_dropped, 5 - cap);
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_crash_while_dying_or_being_replayed_leaves_a_message_live_or_dead() -> Test {
    let rig = Rig::with(tiny().background(false), no_backoff())?;
    rig.jobs.enqueue("job")?;
    let either = |rig: &Rig, confirmed: bool, before: &str, after: &str| {
        let census = census(&rig.jobs);
        assert!(census == after || (census == before && !confirmed), "{census}");
        Ok(())
    };
    // Each try tears the write at another byte.
    rig.at_every_power_cut(
        40,
        |rig| rig.jobs.lease()?.reject("no good"),
        |rig, confirmed| either(rig, confirmed, "1 ready", "1 dead"),
    )?;
    reject_all(&rig.jobs)?;
    rig.at_every_power_cut(
        40,
        |rig| rig.jobs.replay_dead(Select::all()).map(drop),
        |rig, confirmed| either(rig, confirmed, "1 dead", "1 ready"),
    )
}

//! Delays, TTLs, backoff and the clock.

mod common;

use std::time::{Duration, SystemTime};

use common::*;
use walq::{Backoff, Message, MessageInfo, QueueConfig, Reason, Select, Store};

/// Nacks the one message, and says how long it then has to wait.
fn wait_after_nack(rig: &Rig) -> Test<Duration> {
    let lease = take(&rig.jobs);
    let id = lease.id();
    lease.nack("again")?;
    let due_at = rig.store.message(id)?.ok_or("gone")?.due_at;
    Ok(due_at.map_or(Ok(Duration::ZERO), |due_at| due_at.duration_since(rig.clock.now()))?)
}

/// Nacks one message until it is dead, and gives the waits between its attempts.
fn waits(config: QueueConfig) -> Test<Vec<Duration>> {
    let rig = Rig::new(config)?;
    rig.jobs.enqueue("job")?;
    let mut waits = Vec::new();
    while let wait = wait_after_nack(&rig)?
        && rig.jobs.stats().dead == 0
    {
        waits.push(wait);
        rig.clock.advance(wait);
    }
    Ok(waits)
}

#[test]
fn a_message_is_not_delivered_before_it_is_due() -> Test {
    through_upsets(no_backoff(), |rig| {
        rig.jobs.enqueue(Message::new("later").delay(DAY))?;
        rig.jobs.enqueue(Message::new("sooner").due_at(rig.clock.now() + HOUR))?;
        rig.jobs.enqueue(Message::new("overdue").due_at(rig.clock.now() - HOUR))?;
        rig.upset()?;
        rig.clock.advance(HOUR - MS);
        assert_eq!(drain(&rig.jobs)?, ["overdue"]);
        rig.clock.advance(MS);
        assert_eq!(drain(&rig.jobs)?, ["sooner"]);
        rig.upset()?;
        rig.clock.advance(23 * HOUR);
        assert_eq!(drain(&rig.jobs)?, ["later"]);
        Ok(())
    })
}

#[test]
fn waiting_too_long_gives_ttl_expired() -> Test {
    through_upsets(no_backoff().ttl(HOUR), |rig| {
        rig.jobs.enqueue("job")?;
        rig.upset()?;
        rig.clock.advance(HOUR - MS);
        assert_eq!(census(&rig.jobs), "1 ready");
        rig.clock.advance(MS);
        let letter = only_letter(&rig.jobs);
        assert_eq!((letter.reason, letter.attempts, letter.error), (Reason::TtlExpired, 0, None));
        Ok(())
    })
}

#[test]
fn a_short_ttl_behind_a_long_one_expires_on_time() -> Test {
    through_upsets(no_backoff(), |rig| {
        rig.jobs
            .enqueue_batch([Message::new("long").ttl(HOUR), Message::new("short").ttl(SECOND)])?;
        rig.upset()?;
        rig.clock.advance(SECOND);
        assert_eq!(dead_bodies(&rig.jobs)?, ["short"]);
        Ok(())
    })
}

#[test]
fn the_shorter_of_the_two_ttls_wins() -> Test {
    let rig = Rig::new(no_backoff().ttl(HOUR))?;
    rig.jobs.enqueue_batch([Message::new("day").ttl(DAY), Message::new("second").ttl(SECOND)])?;
    rig.clock.advance(SECOND);
    assert_eq!(dead_bodies(&rig.jobs)?, ["second"]);
    rig.clock.advance(HOUR - SECOND);
    assert_eq!(dead_bodies(&rig.jobs)?, ["second", "day"]);
    Ok(())
}

#[test]
fn a_ttl_counts_from_when_the_message_first_became_due() -> Test {
    through_upsets(QueueConfig::new().backoff(Backoff::fixed(DAY)), |rig| {
        rig.jobs.enqueue(Message::new("job").delay(DAY).ttl(HOUR))?;
        rig.upset()?;
        rig.clock.advance(DAY + HOUR - SECOND);
        take(&rig.jobs).nack("once")?;
        rig.upset()?;
        assert_eq!(census(&rig.jobs), "1 delayed");
        rig.clock.advance(SECOND);
        let letter = only_letter(&rig.jobs);
        assert_eq!((letter.reason, letter.error.as_deref()), (Reason::TtlExpired, Some("once")));
        Ok(())
    })
}

#[test]
fn a_ttl_fires_on_a_held_message_but_not_on_a_leased_or_dead_one() -> Test {
    let rig = Rig::new(no_backoff().ttl(SECOND))?;
    rig.jobs.enqueue("rejected")?;
    reject_all(&rig.jobs)?;
    rig.jobs.enqueue_batch(["leased", "held"].map(|body| Message::new(body).group("g")))?;
    let lease = take(&rig.jobs);
    rig.clock.advance(2 * SECOND);
    let reasons: Vec<_> = letters(&rig.jobs)?.iter().map(|letter| letter.reason).collect();
    assert_eq!(reasons, [Reason::Rejected, Reason::TtlExpired]);
    assert_eq!(census(&rig.jobs), "1 leased, 2 dead");

    lease.release()?;
    assert!(rig.jobs.try_lease()?.is_none(), "it went back after its time was up");
    Ok(())
}

#[test]
fn deadlines_that_passed_while_the_store_was_closed_have_fired_when_it_opens() -> Test {
    let mut rig = Rig::new(no_backoff())?;
    rig.jobs.enqueue("leased")?;
    take(&rig.jobs).detach()?;
    rig.jobs.enqueue_batch([Message::new("delayed").delay(HOUR), Message::new("old").ttl(HOUR)])?;
    rig.store.close()?;
    rig.clock.advance(DAY);
    rig.open()?;
    assert_eq!(census(&rig.jobs), "2 ready, 1 dead");
    Ok(())
}

#[test]
fn deadlines_fire_by_themselves_on_the_real_clock() -> Test {
    let dir = tempfile::tempdir()?;
    let config = no_backoff().lease_time(5 * MS).max_attempts(1);
    let jobs = Store::open(dir.path())?.declare("jobs", config)?;
    jobs.enqueue_batch([
        Message::new("next year").delay(YEAR),
        Message::new("soon").delay(5 * MS),
    ])?;
    let _lease = jobs.lease_timeout(PATIENCE)?.ok_or("the delay never ended")?;
    jobs.enqueue(Message::new("brief").ttl(5 * MS))?;
    eventually(|| jobs.stats().dead == 2);
    Ok(())
}

#[test]
fn the_default_backoff_doubles_to_an_hour_with_jitter_over_about_eight_hours() -> Test {
    let waits = waits(QueueConfig::new())?;
    assert_eq!(waits.len(), 19);
    let plain = (0..19).map(|doublings| (SECOND * (1 << doublings)).min(HOUR));
    for (wait, plain) in waits.iter().zip(plain.clone()) {
        assert!((plain * 4 / 5..=plain * 6 / 5).contains(wait), "{wait:?} for {plain:?}");
    }
    assert!(!waits.iter().copied().eq(plain), "there is no jitter");
    assert!((7 * HOUR..9 * HOUR).contains(&waits.iter().sum()));
    Ok(())
}

#[test]
fn backoff_can_be_fixed_a_list_or_none() -> Test {
    let with = |backoff| waits(QueueConfig::new().max_attempts(4).backoff(backoff));
    assert_eq!(with(Backoff::fixed(HOUR))?, [HOUR; 3]);
    assert_eq!(with(Backoff::steps([SECOND, DAY]))?, [SECOND, DAY, DAY]);
    assert_eq!(with(Backoff::none())?, [Duration::ZERO; 3]);
    Ok(())
}

#[test]
fn a_due_time_with_jitter_is_decided_once() -> Test {
    through_upsets(QueueConfig::new().backoff(Backoff::exponential(HOUR, DAY)), |rig| {
        rig.jobs.enqueue("job")?;
        let wait = wait_after_nack(rig)?;
        rig.upset()?;
        rig.clock.advance(wait - MS);
        assert_eq!(census(&rig.jobs), "1 delayed");
        rig.clock.advance(MS);
        assert_eq!(census(&rig.jobs), "1 ready");
        Ok(())
    })
}

#[test]
fn backoff_saturates_at_any_attempt() -> Test {
    let backoff = Backoff::exponential(SECOND, HOUR).jitter(0);
    for attempts in [63, 64, 309, 310, u32::MAX - 1, u32::MAX] {
        let rig = Rig::new(QueueConfig::new().max_attempts(u32::MAX).backoff(backoff.clone()))?;
        let mut veteran = MessageInfo::default();
        (veteran.queue, veteran.attempts) = ("jobs".to_owned(), attempts);
        rig.store.import([veteran])?;
        assert_eq!(wait_after_nack(&rig)?, HOUR, "after {attempts} attempts");
    }
    Ok(())
}

#[test]
fn the_longest_duration_saturates_wherever_it_is_given() -> Test {
    let ever = Duration::MAX;
    let config = QueueConfig::new().backoff(Backoff::exponential(ever, ever));
    through_upsets(config.lease_time(ever).ttl(ever).dedup_window(ever), |rig| {
        rig.jobs.enqueue(Message::new("acked").key("k"))?;
        rig.jobs.enqueue_batch(["nacked", "released", "extended"])?;
        rig.jobs.enqueue(Message::new("delayed").delay(ever).ttl(ever))?;
        rig.jobs.lease_timeout(ever)?.ok_or("nothing is ready")?.ack()?;
        take(&rig.jobs).nack("no")?;
        take(&rig.jobs).release_after(ever)?;
        rig.store.extend(take(&rig.jobs).detach()?, ever)?;
        rig.upset()?;
        rig.clock.advance(1000 * YEAR);
        assert_eq!(census(&rig.jobs), "3 delayed, 1 leased");
        assert_eq!(rig.jobs.list(Select::all().since(ever)).count(), 4);
        assert!(rig.jobs.enqueue(Message::new("acked").key("k"))?.duplicate);
        Ok(())
    })
}

#[test]
fn a_step_of_the_wall_clock_changes_neither_order_nor_running_leases() -> Test {
    let steps: [fn(SystemTime) -> SystemTime; 3] =
        [|now| now - DAY, |now| now + YEAR, |_| SystemTime::UNIX_EPOCH];
    for step in steps {
        through_upsets(no_backoff().lease_time(HOUR), |rig| {
            rig.jobs.enqueue_batch(["first", "second"])?;
            let _lease = take(&rig.jobs);
            rig.clock.set_wall(step(rig.clock.now()));
            rig.jobs.enqueue("third")?;
            rig.clock.advance(HOUR - MS);
            assert_eq!(census(&rig.jobs), "2 ready, 1 leased");
            rig.clock.advance(MS);
            assert_eq!(census(&rig.jobs), "3 ready");
            rig.upset()?;
            assert_eq!(drain(&rig.jobs)?, ["first", "second", "third"]);
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_machine_that_boots_in_1970_has_its_messages_in_order() -> Test {
    let mut rig = Rig::with(tiny(), no_backoff())?;
    rig.jobs.enqueue("before")?;
    rig.disk.power_cut();
    rig.clock.set_wall(SystemTime::UNIX_EPOCH);
    rig.open()?;
    rig.jobs.enqueue("after")?;
    rig.compact()?;
    rig.power_cut()?;
    assert_eq!(drain(&rig.jobs)?, ["before", "after"]);
    Ok(())
}

#[test]
fn delays_and_ttls_follow_the_wall_clock() -> Test {
    let rig = Rig::new(no_backoff())?;
    let start = rig.clock.now();
    rig.jobs.enqueue_batch([Message::new("a").delay(HOUR), Message::new("b").ttl(HOUR)])?;
    rig.clock.set_wall(start - DAY);
    rig.clock.advance(2 * HOUR);
    assert_eq!(census(&rig.jobs), "1 delayed, 1 ready");
    rig.clock.set_wall(start + YEAR);
    assert_eq!(census(&rig.jobs), "1 ready, 1 dead");
    Ok(())
}

//! Which message goes next: priorities, groups and pausing.

mod common;

use std::thread;

use common::*;
use walq::{Backoff, Message, QueueConfig, Select};

/// The first letter of the body is the group.
fn grouped<const N: usize>(bodies: [&str; N]) -> [Message; N] {
    bodies.map(|body| Message::new(body).group(&body[..1]))
}

#[test]
fn messages_go_out_by_priority_and_then_by_id() -> Test {
    through_upsets(no_backoff(), |rig| {
        for (body, priority) in [("e", 0), ("c", 5), ("a", 255), ("f", 0), ("d", 5), ("b", 255)] {
            rig.jobs.enqueue(Message::new(body).priority(priority))?;
        }
        rig.upset()?;
        assert_eq!(drain(&rig.jobs)?, ["a", "b", "c", "d", "e", "f"]);
        Ok(())
    })
}

#[test]
fn a_retried_replayed_or_delayed_message_goes_before_newer_ones() -> Test {
    through_upsets(no_backoff(), |rig| {
        rig.jobs.enqueue(Message::new("delayed").delay(SECOND))?;
        rig.jobs.enqueue_batch(["replayed", "retried", "newer"])?;
        take(&rig.jobs).reject("no")?;
        take(&rig.jobs).nack("no")?;
        rig.jobs.replay_dead(Select::all())?;
        rig.clock.advance(SECOND);
        rig.upset()?;
        assert_eq!(drain(&rig.jobs)?, ["delayed", "replayed", "retried", "newer"]);
        Ok(())
    })
}

#[test]
fn groups_run_in_parallel_and_each_one_message_at_a_time() -> Test {
    through_upsets(no_backoff(), |rig| {
        rig.jobs.enqueue_batch(grouped(["a1", "a2", "b1", "a3", "b2"]))?;
        for expected in [&["a1", "b1"][..], &["a2", "b2"], &["a3"]] {
            rig.upset()?;
            let leases = rig.jobs.try_lease_batch(10)?;
            assert_eq!(leases.iter().map(|lease| text(lease.body())).collect::<Vec<_>>(), expected);
            rig.jobs.ack_batch(leases)?;
        }
        Ok(())
    })
}

#[test]
fn priority_does_not_reorder_a_group() -> Test {
    let rig = Rig::new(no_backoff())?;
    let [first, second] = grouped(["a1", "a2"]);
    rig.jobs.enqueue_batch([first, second.priority(9), Message::new("other").priority(1)])?;
    assert_eq!(drain(&rig.jobs)?, ["other", "a1", "a2"]);
    Ok(())
}

#[test]
fn a_message_in_backoff_holds_back_its_group() -> Test {
    through_upsets(QueueConfig::new().backoff(Backoff::fixed(SECOND)), |rig| {
        let sent = rig.jobs.enqueue_batch(grouped(["a1", "a2", "b1"]))?;
        take(&rig.jobs).nack("later")?;
        rig.upset()?;
        assert_eq!(drain(&rig.jobs)?, ["b1"]);
        assert_eq!(census(&rig.jobs), "1 delayed, 1 held");
        assert_eq!(rig.store.message(sent[1].id)?.ok_or("gone")?.held_by, Some(sent[0].id));
        rig.clock.advance(SECOND);
        assert_eq!(drain(&rig.jobs)?, ["a1", "a2"]);
        Ok(())
    })
}

#[test]
fn a_dead_letter_lets_its_group_go_on() -> Test {
    through_upsets(no_backoff(), |rig| {
        rig.jobs.enqueue_batch(grouped(["a1", "a2"]))?;
        take(&rig.jobs).reject("no")?;
        rig.upset()?;
        assert_eq!(drain(&rig.jobs)?, ["a2"]);
        Ok(())
    })
}

#[test]
fn by_choice_a_dead_letter_holds_its_group_until_replayed_or_purged() -> Test {
    through_upsets(no_backoff().dead_letter_holds_group(true), |rig| {
        let sent = rig.jobs.enqueue_batch(grouped(["a1", "a2", "b1", "b2"]))?;
        reject_all(&rig.jobs)?;
        rig.upset()?;
        assert_eq!(census(&rig.jobs), "2 held, 2 dead");
        rig.jobs.replay_dead(Select::ids([sent[0].id]))?;
        rig.jobs.purge_dead(Select::ids([sent[2].id]))?;
        rig.upset()?;
        assert_eq!(drain(&rig.jobs)?, ["a1", "a2", "b2"]);
        Ok(())
    })
}

#[test]
fn a_replayed_message_waits_for_the_lease_on_its_group_and_then_goes_first() -> Test {
    through_upsets(no_backoff(), |rig| {
        rig.jobs.enqueue_batch(grouped(["a1", "a2", "a3"]))?;
        take(&rig.jobs).reject("no")?;
        let second = take(&rig.jobs).detach()?;
        rig.jobs.replay_dead(Select::all())?;
        rig.upset()?;
        assert_eq!(census(&rig.jobs), "2 held, 1 leased");
        rig.store.ack(second)?;
        assert_eq!(drain(&rig.jobs)?, ["a1", "a3"]);
        Ok(())
    })
}

#[test]
fn a_group_moves_on_when_its_head_is_cancelled_or_expires() -> Test {
    let rig = Rig::new(no_backoff())?;
    let [first, second, third] = grouped(["a1", "a2", "a3"]);
    let sent = rig.jobs.enqueue_batch([first, second.ttl(SECOND), third])?;
    assert!(rig.jobs.cancel(sent[0].id)?);
    rig.clock.advance(SECOND);
    assert_eq!(drain(&rig.jobs)?, ["a3"]);
    Ok(())
}

#[test]
fn a_paused_queue_takes_and_settles_messages_but_delivers_none() -> Test {
    through_upsets(no_backoff(), |rig| {
        rig.jobs.enqueue("before")?;
        let lease = take(&rig.jobs);
        rig.jobs.pause()?;
        lease.ack()?;
        rig.jobs.enqueue("during")?;
        rig.upset()?;
        assert!(rig.jobs.stats().paused);
        assert!(rig.jobs.try_lease()?.is_none() && rig.jobs.lease_detached(1, None)?.is_empty());
        rig.jobs.resume()?;
        rig.upset()?;
        assert_eq!(drain(&rig.jobs)?, ["during"]);
        Ok(())
    })
}

#[test]
fn resuming_wakes_a_waiting_caller() -> Test {
    let rig = Rig::new(no_backoff())?;
    rig.jobs.pause()?;
    rig.jobs.enqueue("job")?;
    let jobs = rig.jobs.clone();
    let waiter = thread::spawn(move || jobs.lease());
    assert!(rig.jobs.lease_timeout(20 * MS)?.is_none());
    rig.jobs.resume()?;
    assert_eq!(joined(waiter)?.body(), b"job");
    Ok(())
}

#[test]
fn a_queue_can_cap_the_priority_of_what_enters_it() -> Test {
    through_upsets(no_backoff().max_priority(1), |rig| {
        for (body, priority) in [("c", 0), ("a", 1), ("b", 200)] {
            rig.jobs.enqueue(Message::new(body).priority(priority))?;
        }
        rig.upset()?;
        assert_eq!(drain(&rig.jobs)?, ["a", "b", "c"]);
        Ok(())
    })
}

//! Dead letters that go to an exchange instead of the box.

mod common;

use common::*;
use walq::{ExchangeKind, Lease, Message, QueueConfig, Reason};

/// Settings that send dead letters to the queue named `to`.
fn dying_to(to: &str) -> QueueConfig {
    no_backoff().dead_letter_exchange("").dead_letter_routing_key(to)
}

fn history(lease: &Lease) -> Vec<(&str, Reason, u64, bool)> {
    lease.deaths().iter().map(|d| (d.queue.as_str(), d.reason, d.count, d.first)).collect()
}

#[test]
fn a_letter_arrives_as_a_new_message_with_its_death_and_without_its_ttl() -> Test {
    through_upsets(no_backoff().dead_letter_exchange("dead"), |rig| {
        rig.store.queue("morgue")?;
        for (exchange, queue) in [("in", "jobs"), ("dead", "morgue")] {
            rig.store.declare_exchange(exchange, ExchangeKind::Direct)?;
            rig.store.bind(exchange, queue, "own key")?;
        }
        let message = Message::new("job").ttl(HOUR).priority(3).header("h", "v");
        let sent = rig.store.publish("in", "own key", message)?;
        take(&rig.jobs).reject("no")?;
        let died_at = rig.clock.now();
        rig.upset()?;
        rig.clock.advance(DAY);

        assert_eq!(census(&rig.jobs), "empty");
        let copy = take(&rig.queue("morgue"));
        assert!(copy.id() > sent[0].id);
        assert_eq!((copy.attempt(), copy.redelivered(), copy.ttl()), (1, false, None));
        assert_eq!((copy.body(), copy.priority()), (&b"job"[..], 3));
        assert_eq!(copy.header("h"), Some(&b"v"[..]));
        assert_eq!((copy.exchange(), copy.routing_key()), ("dead", "own key"));
        assert_eq!(history(&copy), [("jobs", Reason::Rejected, 1, true)]);
        let death = &copy.deaths()[0];
        assert_eq!((death.exchange.as_str(), death.routing_key.as_str()), ("in", "own key"));
        assert_eq!((death.time, death.ttl), (died_at, Some(HOUR)));
        Ok(())
    })
}

#[test]
fn the_history_has_one_entry_for_each_queue_and_reason_newest_first() -> Test {
    through_upsets(dying_to("delay"), |rig| {
        rig.store.declare("delay", dying_to("jobs").ttl(SECOND))?;
        rig.jobs.enqueue("job")?;
        let (start, mut lease) = (rig.clock.now(), take(&rig.jobs));
        for laps in 1..=3 {
            lease.reject("no")?;
            rig.upset()?;
            rig.clock.advance(SECOND);
            lease = take(&rig.jobs);
            let (delay, jobs) = (Reason::TtlExpired, Reason::Rejected);
            assert_eq!(
                history(&lease),
                [("delay", delay, laps, false), ("jobs", jobs, laps, true)]
            );
            assert_eq!(lease.deaths()[1].time, start);
        }
        Ok(())
    })
}

#[test]
fn a_forwarded_letter_is_never_deduplicated() -> Test {
    through_upsets(dying_to("morgue"), |rig| {
        rig.store.queue("morgue")?.enqueue(Message::new("resident").key("k"))?;
        for _ in 0..2 {
            rig.jobs.enqueue(Message::new("job").key("k"))?;
            take(&rig.jobs).reject("no")?;
        }
        rig.upset()?;
        assert_eq!(drain(&rig.queue("morgue"))?, ["resident", "job", "job"]);
        Ok(())
    })
}

#[test]
fn the_box_keeps_a_letter_that_has_nowhere_to_go() -> Test {
    for config in [dying_to("missing"), no_backoff().dead_letter_exchange("missing")] {
        through_upsets(config, |rig| {
            rig.jobs.enqueue("job")?;
            take(&rig.jobs).reject("no")?;
            rig.upset()?;
            assert_eq!(only_letter(&rig.jobs).error.as_deref(), Some("no"));
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_full_destination_is_skipped_and_the_box_keeps_the_letter() -> Test {
    let rig = Rig::new(no_backoff().dead_letter_exchange("dead"))?;
    rig.store.declare_exchange("dead", ExchangeKind::Fanout)?;
    rig.store.declare("full", no_backoff().max_length(1))?.enqueue("resident")?;
    rig.store.queue("roomy")?;
    ["full", "roomy"].into_iter().try_for_each(|queue| rig.store.bind("dead", queue, ""))?;
    rig.jobs.enqueue("job")?;
    take(&rig.jobs).reject("no")?;

    assert_eq!(bodies(&rig.queue("full"))?, ["resident"]);
    assert_eq!(bodies(&rig.queue("roomy"))?, ["job"]);
    assert_eq!(dead_bodies(&rig.jobs)?, ["job"]);
    Ok(())
}

#[test]
fn a_cycle_without_a_rejection_ends_in_the_box() -> Test {
    through_upsets(dying_to("other").ttl(SECOND), |rig| {
        rig.store.declare("other", dying_to("jobs").ttl(SECOND))?;
        rig.jobs.enqueue("job")?;
        for _ in 0..3 {
            rig.clock.advance(SECOND);
            rig.upset()?;
        }
        assert_eq!([census(&rig.jobs), census(&rig.queue("other"))], ["empty", "1 dead"]);
        Ok(())
    })
}

#[test]
fn a_corrupt_letter_always_goes_to_the_box() -> Test {
    let mut rig = Rig::new(dying_to("morgue"))?;
    rig.store.queue("morgue")?;
    rig.jobs.enqueue("a body to damage")?;
    rig.store.checkpoint()?;
    rig.reopen()?;
    flip_bit_in(&rig.disk, "a body to damage")?;

    assert!(rig.jobs.try_lease()?.is_none());
    assert_eq!(only_letter(&rig.jobs).reason, Reason::Corrupt);
    assert_eq!(census(&rig.queue("morgue")), "empty");
    Ok(())
}

#[test]
fn a_power_cut_while_forwarding_leaves_the_message_in_exactly_one_queue() -> Test {
    let rig = Rig::with(tiny().background(false), dying_to("morgue"))?;
    rig.store.queue("morgue")?;
    rig.jobs.enqueue(padded(1, 900))?;
    rig.at_every_power_cut(
        10,
        |rig| rig.jobs.lease()?.reject("no"),
        |rig, confirmed| {
            let found = [census(&rig.jobs), census(&rig.queue("morgue"))];
            let untouched = !confirmed && found == ["1 ready", "empty"];
            assert!(untouched || found == ["empty", "1 ready"], "{found:?}");
            Ok(())
        },
    )
}

//! Exchanges, bindings and publishing.

mod common;

use common::*;
use walq::{Error, ExchangeKind, Message, Select};

/// Makes the exchange `x`, and a queue for each binding.
fn bind_all(rig: &Rig, kind: ExchangeKind, bindings: &[(&str, &str)]) -> Test {
    rig.store.declare_exchange("x", kind)?;
    for (queue, key) in bindings {
        rig.store.queue(queue)?;
        rig.store.bind("x", queue, key)?;
    }
    Ok(())
}

/// The names of the queues that get a copy.
fn reached(rig: &Rig, routing_key: &str) -> Test<Vec<String>> {
    let mut names = Vec::new();
    match rig.store.publish("x", routing_key, "body") {
        Err(Error::NoRoute { .. }) => return Ok(names),
        sent => {
            for copy in sent? {
                names.push(rig.store.message(copy.id)?.ok_or("no copy")?.queue);
            }
        }
    }
    assert!(!names.is_empty(), "reaching nobody must be NoRoute");
    names.sort();
    Ok(names)
}

#[test]
fn a_direct_exchange_matches_the_whole_key() -> Test {
    through_upsets(no_backoff(), |rig| {
        bind_all(rig, ExchangeKind::Direct, &[("a", "red"), ("b", "red"), ("b", "*"), ("c", "")])?;
        rig.upset()?;
        assert_eq!(reached(rig, "red")?, ["a", "b"]);
        assert_eq!(reached(rig, "")?, ["c"]);
        assert!(reached(rig, "re")?.is_empty());
        Ok(())
    })
}

#[test]
fn a_fanout_exchange_gives_each_bound_queue_one_copy() -> Test {
    through_upsets(no_backoff(), |rig| {
        bind_all(rig, ExchangeKind::Fanout, &[("a", "1"), ("a", "2"), ("b", "3")])?;
        rig.upset()?;
        assert_eq!(reached(rig, "anything")?, ["a", "b"]);
        assert_eq!(drain(&rig.queue("a"))?, ["body"]);
        rig.upset()?;
        assert_eq!(drain(&rig.queue("b"))?, ["body"]);
        Ok(())
    })
}

#[test]
fn a_topic_exchange_matches_one_word_with_a_star_and_any_number_with_a_hash() -> Test {
    let rig = Rig::new(no_backoff())?;
    let patterns = ["#", "*", "a.#", "a.#.z", "a.*", "a.b"];
    bind_all(&rig, ExchangeKind::Topic, &patterns.map(|pattern| (pattern, pattern)))?;
    assert_eq!(reached(&rig, "")?, ["#"]);
    assert_eq!(reached(&rig, "a")?, ["#", "*", "a.#"]);
    assert_eq!(reached(&rig, "a.b")?, ["#", "a.#", "a.*", "a.b"]);
    assert_eq!(reached(&rig, "a.z")?, ["#", "a.#", "a.#.z", "a.*"]);
    assert_eq!(reached(&rig, "a.z.c.z")?, ["#", "a.#", "a.#.z"]);
    assert_eq!(reached(&rig, "ab.z")?, ["#"]);
    Ok(())
}

#[test]
fn a_pattern_of_many_hashes_does_not_take_for_ever() -> Test {
    let rig = Rig::new(no_backoff())?;
    bind_all(&rig, ExchangeKind::Topic, &[("a", &format!("{}z", "#.a.".repeat(60)))])?;
    assert!(reached(&rig, &"a.".repeat(120))?.is_empty());
    Ok(())
}

#[test]
fn a_message_remembers_its_exchange_and_routing_key() -> Test {
    through_upsets(no_backoff(), |rig| {
        bind_all(rig, ExchangeKind::Topic, &[("jobs", "order.*")])?;
        rig.store.publish("x", "order.paid", "routed")?;
        rig.store.publish("", "jobs", "by name")?;
        rig.upset()?;
        for expected in [("x", "order.paid"), ("", "jobs")] {
            let lease = take(&rig.jobs);
            assert_eq!((lease.exchange(), lease.routing_key()), expected);
            lease.ack()?;
        }
        Ok(())
    })
}

#[test]
fn a_publish_that_one_queue_refuses_reaches_none() -> Test {
    let rig = Rig::new(no_backoff())?;
    bind_all(&rig, ExchangeKind::Fanout, &[("a", ""), ("jobs", ""), ("z", "")])?;
    rig.store.declare("jobs", no_backoff().max_length(2))?.enqueue(Message::new("1").key("k"))?;
    assert_err!(rig.store.publish("x", "", Message::new("2").key("k")), Error::KeyConflict { .. });
    rig.jobs.enqueue("2")?;
    assert_err!(rig.store.publish("x", "", "3"), Error::QueueFull { .. });
    assert_eq!([census(&rig.queue("a")), census(&rig.queue("z"))], ["empty"; 2]);
    Ok(())
}

#[test]
fn a_power_cut_during_a_publish_leaves_every_copy_or_none() -> Test {
    let rig = Rig::with(tiny().background(false), no_backoff())?;
    bind_all(&rig, ExchangeKind::Fanout, &[("a", ""), ("b", ""), ("jobs", "")])?;
    rig.at_every_power_cut(
        10,
        |rig| rig.store.publish("x", "", padded(1, 900)).map(drop),
        |rig, confirmed| {
            let queues = rig.store.queues();
            let copies = queues.iter().flat_map(|queue| queue.list(Select::all())).count();
            assert!(copies == 3 || (copies == 0 && !confirmed), "{copies} copies");
            Ok(())
        },
    )
}

#[test]
fn unbinding_and_deleting_are_durable() -> Test {
    through_upsets(no_backoff(), |rig| {
        bind_all(rig, ExchangeKind::Fanout, &[("a", ""), ("b", ""), ("c", "")])?;
        rig.store.unbind("x", "a", "")?;
        rig.store.delete_queue("b")?;
        rig.store.queue("b")?;
        rig.upset()?;
        assert_eq!(reached(rig, "")?, ["c"]);
        rig.store.delete_exchange("x")?;
        rig.upset()?;
        assert_err!(rig.store.publish("x", "", "body"), Error::NoExchange { .. });
        Ok(())
    })
}

#[test]
fn mistakes_in_the_topology_are_refused() -> Test {
    let rig = Rig::new(no_backoff())?;
    bind_all(&rig, ExchangeKind::Direct, &[("jobs", "key")])?;
    assert_err!(rig.store.declare_exchange("x", ExchangeKind::Topic), Error::Invalid { .. });
    assert_err!(rig.store.bind("x", "missing", "key"), Error::NoQueue { .. });
    assert_err!(rig.store.bind("missing", "jobs", "key"), Error::NoExchange { .. });
    assert_err!(rig.store.publish("", "missing", "body"), Error::NoRoute { .. });
    rig.store.declare_exchange("x", ExchangeKind::Direct)?;
    assert_eq!(reached(&rig, "key")?, ["jobs"]);
    Ok(())
}

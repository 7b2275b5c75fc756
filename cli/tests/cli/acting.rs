//! Replaying, purging, moving and routing.

use serde_json::json;

use crate::fixture::{Fixture, both_ways, column};

#[test]
fn replay_takes_only_the_chosen_letters_and_prints_their_count() {
    both_ways(|walq| {
        let ids = [("a", "timeout"), ("b", "timeout"), ("c", "refused"), ("d", "refused")]
            .map(|(key, error)| walq.bury("jobs", key, error));
        assert_eq!(walq.ok("dead replay jobs --dry-run"), "4");
        assert_eq!(walq.ok("dead replay jobs --reason ttl_expired"), "0");
        assert_eq!(walq.ok("dead replay jobs --older-than 1h"), "0");
        assert_eq!(walq.ok("dead replay jobs --error time --key b --key c --since 1h"), "1");
        assert_eq!(walq.ok(&format!("dead replay jobs {}", ids[3])), "1");
        assert_eq!(column(&walq.json("dead list jobs"), "key"), json!(["a", "c"]));
        assert_eq!(column(&walq.run("lease jobs -n 9").json(), "attempt"), json!([1, 1]));
    });
}

#[test]
fn a_paced_replay_takes_each_letter_once_though_they_come_straight_back() {
    let walq = Fixture::new();
    let (_admin, store) = walq.hold();
    let jobs = store.queue("jobs").unwrap();
    jobs.enqueue_batch(["x"; 30]).unwrap();
    jobs.try_lease_batch(30).unwrap().into_iter().for_each(|lease| lease.reject("no").unwrap());
    let consumer = jobs.clone();
    let failing = std::thread::spawn(move || {
        (0..30).for_each(|_| consumer.lease().unwrap().reject("still no").unwrap());
    });
    let start = std::time::Instant::now();
    assert_eq!(walq.ok("dead replay jobs --rate 100"), "30");
    assert!(start.elapsed().as_millis() >= 200, "the rate was not kept");
    failing.join().unwrap();
    assert_eq!(walq.ok("dead replay jobs --error still --dry-run"), "30");
}

#[test]
fn nothing_is_deleted_without_yes_when_no_terminal_can_confirm() {
    both_ways(|walq| {
        walq.bury("jobs", "dead", "no");
        walq.feed("enqueue jobs --lines", "1\n2\n3\n").ok();
        walq.ok("lease jobs");
        for line in ["dead purge jobs", "purge jobs", "delete jobs"] {
            walq.feed(line, "y\n").fails(2, "--yes");
        }
        assert_eq!(walq.ok("dead purge jobs --dry-run"), "1");
        assert_eq!(walq.ok("purge jobs --dry-run"), "2");
        assert_eq!(walq.counts("jobs"), [2, 0, 0, 1, 1]);
        assert_eq!(walq.ok("purge jobs --yes"), "2");
        assert_eq!(walq.ok("dead purge jobs --yes"), "1");
        assert_eq!(walq.ok("delete jobs --yes"), "1");
        assert_eq!(walq.ok("stats --json"), "");
    });
}

#[test]
fn a_quarantine_queue_is_replayed_by_moving_it() {
    both_ways(|walq| {
        walq.ok("declare quarantine");
        walq.ok("exchange declare failed --kind fanout");
        walq.ok("exchange bind failed quarantine");
        walq.ok("declare jobs --dead-letter-exchange failed");
        for key in ["a", "b", "c"] {
            walq.bury("jobs", key, "bad");
        }
        let id = &walq.json("list quarantine")[0]["id"];
        assert!(walq.ok(&format!("show {id}")).contains("1 × rejected in \"jobs\""));
        assert_eq!(walq.ok("move quarantine jobs --dry-run"), "3");
        assert_eq!(walq.ok("move quarantine jobs --key b"), "1");
        assert_eq!(walq.ok("move quarantine jobs --rate 1000"), "2");
        assert_eq!(column(&walq.json("list jobs"), "key"), json!(["b", "a", "c"]));
        assert_eq!(walq.counts("quarantine"), [0; 5]);
    });
}

#[test]
fn a_publish_follows_the_bindings() {
    both_ways(|walq| {
        walq.ok("declare billing");
        walq.ok("exchange declare events --kind topic");
        walq.ok("exchange bind events billing order.*");
        let bindings = json!([{"queue": "billing", "key": "order.*"}]);
        let listed = json!({"exchange": "events", "kind": "topic", "bindings": bindings});
        assert!(walq.json("exchange list").contains(&listed));
        walq.ok("publish events order.paid x");
        assert_eq!(walq.json("list billing")[0]["routing_key"], "order.paid");
        walq.ok("exchange unbind events billing order.*");
        walq.run("publish events order.paid x").fails(1, "no queue is bound");
        walq.ok("exchange delete events");
        walq.run("publish events order.paid x").fails(1, "no exchange");
    });
}

#[test]
fn a_paused_queue_hands_out_nothing_until_it_is_resumed() {
    both_ways(|walq| {
        walq.ok("enqueue jobs x");
        walq.ok("pause jobs");
        assert_eq!(walq.ok("lease jobs"), "");
        walq.ok("resume jobs");
        assert_eq!(walq.run("lease jobs").json().len(), 1);
    });
}

#[test]
fn cancel_takes_the_waiting_and_names_the_rest() {
    both_ways(|walq| {
        let leased = walq.ok("enqueue jobs x");
        walq.ok("lease jobs");
        let delayed = walq.ok("enqueue jobs y --at 2999-01-01T00:00:00Z");
        assert_eq!(walq.counts("jobs"), [0, 1, 0, 1, 0]);
        walq.run(&format!("cancel {leased} {delayed}"))
            .fails(1, &format!("message {leased} is leased"));
        assert_eq!(walq.counts("jobs"), [0, 0, 0, 1, 0]);
    });
}

#[test]
fn a_backup_is_a_store_with_the_same_messages() {
    both_ways(|walq| {
        walq.bury("jobs", "a", "bad");
        walq.ok("enqueue jobs b");
        walq.ok("backup copy");
        assert_eq!(walq.json("export -s copy"), walq.json("export"));
    });
}

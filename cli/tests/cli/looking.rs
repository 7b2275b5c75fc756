//! What the commands print.

use serde_json::json;

use crate::fixture::{Fixture, both_ways, column};

#[test]
fn list_gives_all_that_are_not_dead_by_id() {
    both_ways(|walq| {
        walq.bury("jobs", "dead", "no");
        for flags in ["a --group g", "b --group g", "c --delay 1h", "d"] {
            walq.ok(&format!("enqueue jobs {flags}"));
        }
        walq.ok("lease jobs");
        let states = |flags| column(&walq.json(&format!("list jobs{flags}")), "state");
        assert_eq!(states(""), json!(["leased", "held", "delayed", "ready"]));
        assert_eq!(states(" --limit 2"), json!(["leased", "held"]));
        assert_eq!(states(" --state dead"), json!(["dead"]));
        assert_eq!(walq.counts("jobs"), [1; 5]);
    });
}

#[test]
fn show_says_why_a_message_is_not_delivered() {
    both_ways(|walq| {
        let why = |id: &str| walq.json(&format!("show {id}"))[0]["why"].to_string();
        walq.ok("declare jobs --backoff 1h");
        let dead = walq.bury("jobs", "k", "broken");
        let [first, second] =
            ["a", "b"].map(|body| walq.ok(&format!("enqueue jobs {body} --group g")));
        let lease = walq.ok("lease jobs");
        assert!(why(&first).contains("on a lease until"));
        walq.feed("nack", lease).ok();
        assert!(why(&first).contains("in backoff until"));
        assert!(why(&second).contains(&format!("held back by message {first}")));
        walq.ok("pause jobs");
        assert!(why(&walq.ok("enqueue jobs c")).contains("paused"));
        assert!(walq.ok(&format!("show {dead}")).contains("last error   broken"));
        walq.run("show 999999999").fails(1, "no message 999999999");
    });
}

#[test]
fn dead_letters_are_summed_up_by_reason_and_error() {
    let walq = Fixture::new();
    for (key, error) in [("a", "refused"), ("b", "timeout"), ("c", "timeout")] {
        walq.bury("jobs", key, error);
    }
    let summary =
        "LETTERS  REASON    ERROR\n      2  rejected  timeout\n      1  rejected  refused";
    assert_eq!(walq.ok("dead list jobs --summary"), summary);
    assert!(walq.ok("dead list jobs").ends_with(summary));
    assert_eq!(column(&walq.json("dead list jobs --summary"), "count"), json!([2, 1]));
}

#[test]
fn control_characters_never_reach_a_table_or_an_error() {
    let walq = Fixture::new();
    let nasty = "a\x1b[2J\u{9b}\u{202e}\rz";
    let id = walq.bury("jobs", nasty, nasty);
    let show = format!("show {id}");
    let conflict = format!("enqueue jobs other --key {nasty}");
    for line in ["list jobs --state dead", "dead list jobs", &show, "log", &conflict] {
        let run = walq.run(line);
        let text = run.stdout + &run.stderr;
        assert!(text.contains(r"a\u{1b}[2J\u{9b}\u{202e}\rz"), "{line}: {text:?}");
        assert!(!text.contains(['\x1b', '\u{9b}', '\u{202e}', '\r']), "{line}: {text:?}");
    }
    assert_eq!(walq.json(&show)[0]["key"], nasty);
}

#[test]
fn a_closed_pipe_ends_a_listing_quietly() {
    both_ways(|walq| {
        walq.feed("enqueue jobs --lines", "message\n".repeat(20_000)).ok();
        for line in ["list jobs", "list jobs --json", "export", "log"] {
            let mut listing = walq.start(line);
            listing.line();
            listing.stdout = None;
            let run = listing.finish();
            assert_eq!((run.status, run.stderr.as_str()), (Some(0), ""), "{line}");
        }
    });
}

#[test]
fn the_log_tells_each_transition() {
    both_ways(|walq| {
        let id = walq.bury("jobs", "k", "bad");
        walq.ok("enqueue other x");
        walq.ok("dead replay jobs");
        let events = walq.json(&format!("log --id {id}"));
        assert_eq!(events[0]["key"], "k");
        let died = events.iter().position(|event| event["kind"] == "died").unwrap();
        assert_eq!(
            (&events[died]["reason"], &events[died]["error"]),
            (&json!("rejected"), &json!("bad"))
        );
        assert_eq!(events[died + 1]["kind"], "replayed");
        assert_eq!(
            column(&walq.json("log --queue other"), "kind"),
            json!(["declared", "enqueued"])
        );
    });
}

#[test]
fn stats_give_ages_totals_and_disk_use() {
    both_ways(|walq| {
        walq.bury("jobs", "k", "bad");
        walq.ok("enqueue jobs x");
        let stats = &walq.json("stats")[0];
        assert!(stats["oldest_ready_age_ms"].is_u64() && stats["disk_bytes"].as_u64() > Some(0));
        assert_eq!((&stats["enqueued_total"], &stats["dead_dropped"]), (&json!(2), &json!(0)));
        let metrics = walq.ok("stats --prometheus");
        assert!(metrics.contains("walq_messages{queue=\"jobs\",state=\"dead\"} 1\n"));
        assert!(metrics.contains("walq_deaths_total{queue=\"jobs\",reason=\"rejected\"} 1\n"));
    });
}

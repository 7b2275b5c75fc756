//! Declaring, enqueueing, leasing and settling.

use serde_json::json;

use crate::fixture::{Fixture, Process, both_ways, column, eventually};

#[test]
fn a_message_goes_from_enqueue_through_lease_to_ack() {
    both_ways(|walq| {
        let id =
            walq.ok("enqueue jobs hello --key k --priority 3 --group g --header a=b=c --ttl 1h");
        let lease = &walq.run("lease jobs").json()[0];
        assert_eq!(lease["id"].to_string(), id);
        let fields =
            ["queue", "state", "attempt", "key", "body", "priority", "group", "headers", "ttl_ms"];
        assert_eq!(
            json!(fields.map(|field| &lease[field])),
            json!(["jobs", "leased", 1, "k", "hello", 3, "g", {"a": "b=c"}, 3_600_000])
        );
        assert_eq!(walq.counts("jobs"), [0, 0, 0, 1, 0]);
        walq.ok(&format!("ack {}", lease["token"].as_str().unwrap()));
        assert_eq!(walq.counts("jobs"), [0; 5]);
        assert_eq!(walq.ok("lease jobs"), "");
    });
}

#[test]
fn each_way_to_settle_has_its_result() {
    both_ways(|walq| {
        walq.ok("declare jobs --backoff 1h");
        walq.feed("enqueue jobs --lines", "1\n2\n3\n4\n").ok();
        let leases = walq.ok("lease jobs -n 9");
        let commands = ["nack --error slow", "reject --error bad", "release", "release --delay 1h"];
        walq.feed("extend --lease 1h", leases.as_str()).ok();
        for (command, lease) in commands.iter().zip(leases.lines()) {
            walq.feed(command, lease).ok();
        }
        let all = walq.json("export");
        assert_eq!(column(&all, "state"), json!(["delayed", "dead", "ready", "delayed"]));
        assert_eq!(column(&all, "attempt"), json!([1, 1, 0, 0]));
        assert_eq!(column(&all, "error"), json!(["slow", "bad", null, null]));
    });
}

#[test]
fn a_lost_lease_is_named_and_the_others_are_settled() {
    both_ways(|walq| {
        walq.feed("enqueue jobs --lines", "1\n2\n3\n").ok();
        let leases = walq.run("lease jobs -n 3").json();
        let [a, b, c] = [0, 1, 2].map(|index| leases[index]["token"].as_str().unwrap());
        walq.ok(&format!("ack {a}"));
        walq.run(&format!("ack {a} {b}")).fails(1, a);
        walq.feed("ack", format!("nonsense\r\n\r\n {c} \r\n")).fails(1, "line 1 holds no token");
        assert_eq!(walq.counts("jobs"), [0; 5]);
    });
}

#[test]
fn deadlines_that_passed_while_the_store_was_closed_are_seen() {
    let walq = Fixture::new();
    walq.ok("declare jobs --max-attempts 1");
    walq.ok("enqueue jobs x");
    walq.ok("lease jobs --lease 1ms");
    walq.ok("enqueue jobs y --ttl 1ms");
    eventually("both died", || walq.counts("jobs") == [0, 0, 0, 0, 2]);
    assert_eq!(
        column(&walq.json("dead list jobs"), "reason"),
        json!(["max_attempts", "ttl_expired"])
    );
}

#[test]
fn declare_keeps_the_settings_that_it_does_not_name() {
    both_ways(|walq| {
        walq.ok("declare q --lease 1m --max-attempts 4 --backoff 2s --backoff-max 1m --jitter 5 \
                 --ttl 2h --max-priority 9 --dedup-window 1s --max-dead-letters 7 --max-length 8 --max-bytes 1MiB \
                 --overflow drop-new --limit-ready-only --dead-letter-holds-group \
                 --dead-letter-exchange x --dead-letter-routing-key k");
        walq.ok("declare q --backoff 3s --ttl none --dead-letter-routing-key none");
        let expected = json!({
            "queue": "q", "lease_ms": 60_000, "max_attempts": 4,
            "backoff": {"first_ms": 3000, "max_ms": 60_000, "jitter_percent": 5},
            "ttl_ms": null, "max_priority": 9, "dedup_window_ms": 1000, "max_dead_letters": 7, "max_length": 8,
            "max_bytes": 1 << 20, "overflow": "drop-new", "limit_ready_only": true,
            "dead_letter_holds_group": true, "dead_letter_exchange": "x",
            "dead_letter_routing_key": null,
        });
        assert_eq!(walq.json("queues"), [expected]);
        let backoff = |flags| walq.json(&format!("declare q {flags}"))[0]["backoff"].clone();
        assert_eq!(backoff("--backoff-steps 1s,1m"), json!({"steps_ms": [1000, 60_000]}));
        assert_eq!(backoff("--backoff 0s"), json!({"steps_ms": []}));
        walq.run("declare q --jitter 5").fails(1, "doubling backoff");
        assert_eq!(backoff("--backoff 2h")["max_ms"], 7_200_000);
    });
}

#[test]
fn a_repeated_key_gives_the_first_id_and_another_body_is_refused() {
    both_ways(|walq| {
        let first = walq.ok("enqueue jobs a --key k");
        assert_eq!(walq.ok("enqueue jobs a --key k"), first);
        assert_eq!(walq.json("enqueue jobs a --key k")[0]["duplicate"], true);
        walq.run("enqueue jobs b --key k").fails(1, "different body");
    });
}

#[test]
fn standard_input_is_one_body_byte_for_byte() {
    let walq = Fixture::new();
    walq.feed("enqueue jobs", b"\xff\r\n\n").ok();
    walq.feed("enqueue jobs", "").ok();
    walq.feed("enqueue jobs --max-body-bytes 4", "12345").fails(1, "larger than 4 bytes");
    let listed = walq.json("list jobs");
    assert_eq!(column(&listed, "body_base64"), json!(["/w0KCg==", null]));
    assert_eq!(column(&listed, "body"), json!([null, ""]));
}

#[test]
fn lines_are_the_same_with_crlf_a_byte_order_mark_or_blanks() {
    let walq = Fixture::new();
    let ids = walq.feed("enqueue jobs --lines", "\u{feff}a\r\n\r\n\n b \nc").ok();
    let listed = walq.json("list jobs");
    assert_eq!(column(&listed, "body"), json!(["a", " b ", "c"]));
    assert_eq!(column(&listed, "id").to_string(), format!("[{}]", ids.replace('\n', ",")));
    walq.feed("enqueue jobs --lines", b"\xff\xfea\0\n\0").fails(1, "UTF-16");
    walq.feed("enqueue jobs --lines", "a\rb\r").fails(1, "CR alone");
}

#[test]
fn lines_stop_at_the_first_that_does_not_fit_and_name_it() {
    both_ways(|walq| {
        walq.ok("declare small --max-length 3");
        let run = walq.feed("enqueue small --lines", "1\n\n2\n3\n4\n5\n").fails(1, "line 5");
        assert_eq!(run.stdout.lines().count(), 3);
        assert_eq!(walq.counts("small")[0], 3);
        walq.feed("enqueue other --lines --max-body-bytes 3", "abc\nabcd\n").fails(1, "line 2");
        assert_eq!(walq.counts("other")[0], 1);
    });
}

#[test]
fn lines_are_all_enqueued_even_if_nobody_reads_the_ids() {
    let walq = Fixture::new();
    let mut enqueue = walq.start("enqueue jobs --lines");
    enqueue.stdout = None;
    enqueue.send(&"x\n".repeat(50_000));
    enqueue.finish().ok();
    assert_eq!(walq.counts("jobs")[0], 50_000);
}

#[test]
fn only_the_commands_that_add_create_a_store() {
    let walq = Fixture::new();
    for line in
        ["stats", "list q", "lease q", "ack", "dead list q", "export", "verify", "log", "show 1"]
    {
        walq.run(line).fails(1, "no store");
    }
    walq.run("repair --to new").fails(1, "no store");
    assert_eq!(walq.dir.path().read_dir().unwrap().count(), 0);
    for (index, line) in
        ["enqueue q x", "declare q", "import", "work q --until-empty -- true"].iter().enumerate()
    {
        walq.ok(&format!("-s {index} {line}"));
        walq.ok(&format!("stats --store {index}"));
    }
    Process::start(walq.command("declare q").env_remove("WALQ_STORE")).finish().ok();
    assert!(walq.dir.path().join("walq-data").is_dir());
}

#[test]
fn a_mistyped_queue_gets_a_suggestion_and_is_not_created() {
    both_ways(|walq| {
        walq.ok("declare webhooks");
        for line in ["stats", "list", "lease", "pause", "export", "dead replay", "move webhooks"] {
            walq.run(&format!("{line} webhoks")).fails(1, "did you mean \"webhooks\"");
        }
        assert_eq!(walq.json("stats").len(), 1);
    });
}

#[test]
fn wrong_usage_has_status_2() {
    let walq = Fixture::new();
    walq.run("enqueue q x --delay 5").fails(2, "250ms");
    walq.run("enqueue q x --priority 256").fails(2, "--priority");
    walq.run("enqueue q x --lines").fails(2, "--lines");
    walq.run("declare q --max-attempts 0").fails(2, "--max-attempts");
    walq.run("list q --state asleep").fails(2, "delayed");
    walq.run("ack nonsense").fails(2, "token");
    walq.run("work q").fails(2, "CMD");
}

#[test]
fn completions_know_the_commands() {
    assert!(Fixture::new().ok("completions bash").contains("--until-empty"));
}

//! `export` and `import`.

use std::time::Duration;

use serde_json::json;
use walq::{Backoff, Message, QueueConfig, Select};

use crate::fixture::{Fixture, both_ways, column};

#[test]
fn every_field_survives_an_export_and_an_import() {
    let source = Fixture::new();
    let (_admin, store) = source.hold();
    let hour = Duration::from_secs(3600);
    let mut config = QueueConfig::new().backoff(Backoff::fixed(hour));
    let kept = store.declare("kept", config.clone()).unwrap();
    (config.dead_letter_exchange, config.dead_letter_routing_key) =
        (Some("".into()), Some("kept".into()));
    let relay = store.declare("relay", config).unwrap();
    let full =
        Message::new([0, 159, 146]).key("k").group("g").priority(9).ttl(hour).properties([1, 2]);
    let full = full.header("b", "text").header("a", [255]).header("b", "again");
    relay.enqueue(full.clone()).unwrap();
    relay.lease().unwrap().reject("sent on").unwrap();
    kept.lease().unwrap().reject("dead\n\u{1b}").unwrap();
    kept.enqueue(full.key("retried")).unwrap();
    kept.lease().unwrap().nack("later").unwrap();
    kept.enqueue(Message::new("held").group("g")).unwrap();
    relay.enqueue("released").unwrap();
    relay.lease().unwrap().release().unwrap();
    kept.enqueue(Message::new("").delay(hour)).unwrap();
    let exported = source.ok("export");
    assert_eq!(exported.lines().count(), 5);

    both_ways(|target| {
        assert_eq!(target.feed("import", exported.as_str()).ok(), "5");
        assert_eq!(target.ok("export"), exported);
    });
    source.feed("import -s copy", exported).ok();
    let copy = walq::Store::open(source.dir.path().join("copy")).unwrap();
    for queue in [kept, relay] {
        for message in queue.list(Select::all().any_state()).map(Result::unwrap) {
            assert_eq!(copy.message(message.id).unwrap(), Some(message));
        }
    }
}

#[test]
fn a_bad_line_is_named_and_nothing_is_imported() {
    // More than one batch comes before the bad line.
    let good = format!("{}\n", json!({"queue": "jobs", "body": "x".repeat(1000)})).repeat(3000);
    let bad_lines = [
        ("{\"queue\": \"jobs\", \"body\": ".to_owned(), "EOF"),
        ("[1]".to_owned(), "one JSON object"),
        (json!({"queue": "jobs"}).to_string(), "`body`"),
        (json!({"body": "x"}).to_string(), "`queue`"),
        (json!({"queue": "jobs", "bdoy": "x"}).to_string(), "unknown field `bdoy`"),
        (json!({"queue": "jobs", "body_base64": "!"}).to_string(), "base64"),
        (json!({"queue": "jobs", "body": "x", "state": "dead"}).to_string(), "`reason`"),
        (json!({"queue": "jobs", "body": "x", "due_at": "soon"}).to_string(), "RFC 3339"),
        (json!({"queue": "jobs", "body": "x", "key": "k".repeat(256)}).to_string(), "too large"),
        (json!({"queue": "q".repeat(256), "body": "x"}).to_string(), "too large"),
    ];
    both_ways(|walq| {
        for (line, complaint) in &bad_lines {
            walq.feed("import", format!("{good}\n{line}\n"))
                .fails(1, "line 3002")
                .fails(1, complaint);
        }
        assert_eq!(walq.ok("stats --json"), "");
        assert_eq!(walq.feed("import", good.as_str()).ok(), "3000");
    });
}

#[test]
fn a_line_needs_only_a_queue_and_a_body() {
    let walq = Fixture::new();
    let lines = "\u{feff}{\"queue\":\"a\",\"body\":\"now\"}\r\n \r\n\
                 {\"queue\":\"a\",\"body\":\"later\",\"due_at\":\"2999-01-01 05:30:00+05:30\"}";
    std::fs::write(walq.dir.path().join("input"), lines).unwrap();
    assert_eq!(walq.ok("import input --queue b"), "2");
    assert_eq!(column(&walq.json("list b"), "state"), json!(["ready", "delayed"]));
    assert_eq!(walq.json("list b")[1]["due_at"], "2999-01-01T00:00:00.000Z");
    walq.run("import missing").fails(1, "missing");
}

#[test]
fn a_store_can_import_its_own_export_under_new_ids() {
    let walq = Fixture::new();
    walq.feed("enqueue jobs --lines", "a\nb\n").ok();
    let mut export = walq.start("export");
    let pipe = export.stdout.take().unwrap().into_inner();
    let import = crate::fixture::Process::start(walq.command("import").stdin(pipe));
    assert_eq!(import.finish().ok(), "2");
    export.finish().ok();
    assert_eq!(column(&walq.json("list jobs"), "body"), json!(["a", "b", "a", "b"]));
}

#[test]
fn whatever_prints_a_message_prints_what_an_import_takes() {
    let walq = Fixture::new();
    let dead = walq.bury("jobs", "dead", "no");
    let ready = walq.ok("enqueue jobs x --header b=1 --header a=2 --header b=3");
    let shows = [dead, ready].map(|id| format!("show {id}"));
    let others = ["list jobs", "dead list jobs", "lease jobs"];
    for command in shows.iter().map(String::as_str).chain(others) {
        let printed = walq.ok(&format!("{command} --json"));
        assert_eq!(walq.feed("import -s copy", printed).ok(), "1", "{command}");
    }
    assert_eq!(walq.ok("export -s copy").matches(r#"{"b":"1","a":"2","b":"3"}"#).count(), 3);
    let mistyped = r#"{"why": "", "queue": "jobs", "body": "x", "kye": "k"}"#;
    walq.feed("import", mistyped).fails(1, "unknown field `kye`");
}

//! `history`.

use crate::fixture::Fixture;

#[test]
#[cfg(feature = "history")]
fn it_tells_what_happened_to_an_acked_message() {
    crate::fixture::both_ways(|walq: &Fixture| {
        walq.ok("declare jobs --backoff 0s");
        walq.run("history order-42").fails(1, "--keep");
        walq.ok("history --keep 7d");
        let id = walq.ok("enqueue jobs x --key order-42");
        walq.feed("nack --error timeout", walq.ok("lease jobs")).ok();
        walq.feed("ack", walq.ok("lease jobs")).ok();
        let story = walq.json("history order-42");
        let kinds: Vec<_> = story.iter().map(|event| event["kind"].as_str().unwrap()).collect();
        assert_eq!((kinds[0], kinds[kinds.len() - 1]), ("enqueued", "acked"));
        assert_eq!(walq.json(&format!("history {id}")), story);
        assert!(walq.ok("history --key order-42").contains("timeout"));
        assert_eq!(walq.ok("history order-43"), "");
    });
}

#[test]
#[cfg(not(feature = "history"))]
fn without_the_feature_it_says_what_is_missing() {
    let walq = Fixture::new();
    walq.ok("declare jobs");
    walq.run("history order-42").fails(1, "feature `history`");
}

//! What a store tells `tracing`. The subscriber is global, so this file has one test.

mod common;

use std::sync::Mutex;

use common::*;
use walq::{
    Message, Options, Worker,
    sim::{Fault, Op},
};

#[test]
fn recovery_deaths_and_failures_are_events_and_no_event_has_a_body() -> Test {
    let output = tempfile::NamedTempFile::new()?;
    let subscriber = tracing_subscriber::fmt().with_writer(Mutex::new(output.reopen()?));
    subscriber.with_max_level(tracing_subscriber::filter::LevelFilter::TRACE).init();

    let mut rig = Rig::with(Options::new(), no_backoff().max_attempts(1))?;
    rig.jobs.enqueue_batch([r#""secret""#, "secret panic"])?;
    // Both of these error texts quote the body.
    Worker::new(&rig.jobs).until_empty().run(|job| match job.body() {
        b"secret panic" => panic!("{}", text(job.body())),
        _ => job.json::<u32>().map(drop),
    })?;
    rig.jobs.enqueue(Message::new("secret").header("secret", "secret").ttl(SECOND))?;
    rig.clock.advance(SECOND);
    rig.disk.inject(Op::Write, 0, Fault::HalfWrite);
    while rig.jobs.enqueue("secret").is_ok() {}
    rig.open()?;
    rig.store.close()?;

    let events = std::fs::read_to_string(output.path())?;
    for expected in ["recover", "undecodable", "panicked", "ttl_expired", "simulated I/O error"] {
        assert!(events.contains(expected), "no {expected:?} in:\n{events}");
    }
    let as_numbers = format!("{:?}", b"secret");
    assert!(!events.contains("secret") && !events.contains(as_numbers.trim_matches(['[', ']'])));
    Ok(())
}

//! What a message carries, its id, and the defaults and limits.

mod common;

use std::time::Duration;

use common::*;
use walq::{Backoff, Error, Lease, Message, Options, Overflow, Queue, QueueConfig, Select, Store};

#[test]
fn a_message_arrives_as_it_was_sent() -> Test {
    through_upsets(no_backoff(), |rig| {
        let body: Vec<u8> = (0..=255).cycle().take(10_000).collect();
        let message = Message::new(body.clone()).key("k").group("g").priority(7).ttl(HOUR);
        let message = message.header("text", "é").header("bytes", vec![0, 255]);
        let (sent, at) = (rig.jobs.enqueue(message.properties(vec![1, 2]))?, rig.clock.now());
        rig.upset()?;

        let lease = take(&rig.jobs);
        assert_eq!((lease.id(), lease.queue(), lease.body()), (sent.id, "jobs", &body[..]));
        assert_eq!((lease.key(), lease.group(), lease.priority()), (Some("k"), Some("g"), 7));
        assert_eq!((lease.ttl(), lease.enqueued_at()), (Some(HOUR), at));
        assert_eq!(lease.header("text"), Some("é".as_bytes()));
        assert_eq!(lease.header("bytes"), Some(&[0, 255][..]));
        assert_eq!((lease.header("other"), lease.properties()), (None, &[1, 2][..]));
        Ok(())
    })
}

#[tokio::test]
async fn a_body_may_be_borrowed_or_come_from_a_type_of_the_callers() -> Test {
    struct Order(u32);
    impl From<Order> for Message {
        fn from(order: Order) -> Self {
            Self::new(order.0.to_string()).key("order")
        }
    }
    impl walq::Payload for Order {}

    let rig = Rig::with(Options::new().max_body_bytes(4), no_backoff())?;
    let jobs = rig.jobs.clone();
    let task = tokio::spawn(async move {
        let texts = [String::from("a"), String::from("b")];
        jobs.enqueue_batch_async(&texts).await?;
        jobs.enqueue_async(&texts[0].as_bytes()[..1]).await
    });
    task.await??;
    assert!(!rig.jobs.enqueue(Order(7))?.duplicate && rig.jobs.enqueue(Order(7))?.duplicate);
    assert_err!(rig.jobs.enqueue_batch([&b"fits"[..], b"too long"]), Error::TooLarge { .. });
    assert_eq!(drain(&rig.jobs)?, ["a", "b", "a", "7"]);
    Ok(())
}

#[test]
fn an_empty_body_and_an_empty_batch_are_fine() -> Test {
    through_upsets(no_backoff(), |rig| {
        rig.jobs.enqueue("")?;
        assert!(rig.jobs.enqueue_batch(Vec::<Message>::new())?.is_empty());
        rig.upset()?;
        assert_eq!(drain(&rig.jobs)?, [""]);
        Ok(())
    })
}

#[test]
fn ids_rise_across_queues_and_after_a_drain() -> Test {
    through_upsets(no_backoff(), |rig| {
        let mut ids = Vec::new();
        for _ in 0..3 {
            ids.extend(rig.jobs.enqueue_batch(["a", "b"])?.iter().map(|sent| sent.id));
            ids.push(rig.store.queue("other")?.enqueue("c")?.id);
            assert_eq!(discard(&rig.jobs)? + discard(&rig.queue("other"))?, 3);
            rig.upset()?;
        }
        assert!(ids.is_sorted_by(|a, b| a < b), "{ids:?}");
        Ok(())
    })
}

#[test]
fn the_id_stays_through_retry_death_and_replay() -> Test {
    through_upsets(no_backoff(), |rig| {
        let id = rig.jobs.enqueue("job")?.id;
        take(&rig.jobs).nack("once")?;
        rig.upset()?;
        take(&rig.jobs).reject("twice")?;
        rig.upset()?;
        assert_eq!(only_letter(&rig.jobs).id, id);
        rig.jobs.replay_dead(Select::all())?;
        rig.upset()?;
        assert_eq!(take(&rig.jobs).id(), id);
        Ok(())
    })
}

#[test]
fn each_message_is_in_exactly_one_state() -> Test {
    through_upsets(no_backoff(), |rig| {
        rig.jobs.enqueue("dead")?;
        take(&rig.jobs).reject("no")?;
        rig.jobs.enqueue_batch(["leased", "held"].map(|body| Message::new(body).group("g")))?;
        rig.jobs.lease_detached(1, None)?;
        rig.jobs.enqueue_batch([Message::new("ready"), Message::new("delayed").delay(HOUR)])?;
        rig.upset()?;

        assert_eq!(census(&rig.jobs), "1 delayed, 1 ready, 1 held, 1 leased, 1 dead");
        assert_eq!(bodies(&rig.jobs)?, ["leased", "held", "ready", "delayed"]);
        for message in rig.jobs.list(Select::all()) {
            let message = rig.store.message(message?.id)?.ok_or("not found by id")?;
            assert_eq!(message.state.as_str(), text(&message.body));
        }
        Ok(())
    })
}

#[test]
fn totals_count_every_transition_since_the_queue_was_made() -> Test {
    through_upsets(no_backoff(), |rig| {
        rig.jobs.enqueue_batch(["a", "bb"])?;
        take(&rig.jobs).nack("no")?;
        take(&rig.jobs).release()?;
        take(&rig.jobs).reject("no")?;
        rig.jobs.replay_dead(Select::all())?;
        take(&rig.jobs).ack()?;
        rig.upset()?;
        rig.clock.advance(SECOND);

        let stats = rig.jobs.stats();
        let totals = stats.totals;
        assert_eq!((totals.enqueued, totals.leased, totals.acked), (2, 4, 1));
        assert_eq!((totals.nacked, totals.released, totals.replayed), (1, 1, 1));
        assert_eq!(totals.died(walq::Reason::Rejected), 1);
        assert_eq!((stats.bytes, stats.oldest_ready_age), (2, Some(SECOND)));
        Ok(())
    })
}

#[test]
fn settings_are_durable_and_asking_for_a_queue_leaves_them_alone() -> Test {
    let config = no_backoff().max_attempts(3).lease_time(HOUR).ttl(DAY).max_length(9);
    through_upsets(config.clone(), |rig| {
        rig.upset()?;
        assert_eq!(rig.store.queue("jobs")?.config()?, config);
        rig.store.declare("jobs", QueueConfig::new())?;
        rig.upset()?;
        assert_eq!(rig.jobs.config()?, QueueConfig::new());
        assert_err!(rig.store.find_queue("jbos"), Error::NoQueue { .. });
        Ok(())
    })
}

#[test]
fn no_default_discards_a_message() {
    let config = QueueConfig::new();
    assert_eq!((config.lease_time, config.max_attempts), (30 * SECOND, 20));
    assert_eq!(config.backoff, Backoff::exponential(SECOND, HOUR).jitter(20));
    assert_eq!(config.dedup_window, Duration::from_secs(600));
    assert_eq!((config.ttl, config.max_dead_letters), (None, None));
    assert_eq!((config.max_length, config.max_bytes), (None, None));
    assert_eq!(config.overflow, Overflow::Refuse);
}

#[test]
fn a_body_of_16_mib_is_the_largest_until_the_limit_is_raised() -> Test {
    let mut rig = Rig::new(no_backoff())?;
    let limit = 16 << 20;
    assert_err!(rig.jobs.enqueue(vec![1; limit + 1]), Error::TooLarge { .. });
    rig.jobs.enqueue(vec![1; limit])?;

    rig.options = rig.options.max_body_bytes(17 << 20);
    rig.reopen()?;
    rig.jobs.enqueue(vec![2; limit + 1])?;

    // What was accepted stays readable under the default limit.
    rig.options = Options::new().disk(rig.disk.clone()).clock(rig.clock.clone());
    rig.kill()?;
    let leases = [take(&rig.jobs), take(&rig.jobs)];
    assert!(leases[0].body() == vec![1; limit] && leases[1].body() == vec![2; limit + 1]);
    Ok(())
}

#[test]
fn a_batch_over_64_mib_is_refused_whole() -> Test {
    let rig = Rig::new(no_backoff())?;
    assert_err!(rig.jobs.enqueue_batch((0..65).map(|_| vec![0; 1 << 20])), Error::TooLarge { .. });
    assert_eq!(census(&rig.jobs), "empty");
    Ok(())
}

#[test]
fn names_keys_groups_and_headers_have_limits() -> Test {
    let rig = Rig::new(no_backoff())?;
    let (longest, too_long) = ("x".repeat(255), "x".repeat(256));
    let message = || Message::new("body");
    rig.store.queue(&longest)?.enqueue(message().key(&longest).group(&longest))?;
    rig.jobs.enqueue(message().header("h", vec![0; 60 << 10]))?;

    assert_err!(rig.store.queue(&too_long), Error::TooLarge { .. });
    for refused in [
        message().key(&too_long),
        message().group(&too_long),
        message().header("h", vec![0; 40 << 10]).header("i", vec![0; 40 << 10]),
    ] {
        assert_err!(rig.jobs.enqueue_batch([message(), refused]), Error::TooLarge { .. });
    }
    assert_eq!(census(&rig.jobs), "1 ready");
    Ok(())
}

#[test]
fn an_error_text_is_cut_at_4_kib_between_characters() -> Test {
    through_upsets(no_backoff(), |rig| {
        rig.jobs.enqueue("job")?;
        take(&rig.jobs).reject("€".repeat(5000))?;
        rig.upset()?;
        assert_eq!(only_letter(&rig.jobs).error, Some("€".repeat(4096 / 3)));
        Ok(())
    })
}

#[test]
fn handles_can_cross_threads() {
    fn shared<T: Clone + Send + Sync + 'static>() {}
    fn owned<T: Send + 'static>() {}
    shared::<Store>();
    shared::<Queue>();
    owned::<Lease>();
}

#[test]
fn the_batch_limit_can_be_raised() -> Test {
    let mut rig = Rig::with(Options::new().max_batch_bytes(66 << 20), no_backoff())?;
    rig.jobs.enqueue_batch((0..65).map(|_| vec![0; 1 << 20]))?;
    rig.kill()?;
    assert_eq!(rig.jobs.stats().bytes, 65 * MIB);
    Ok(())
}

#[test]
fn a_listing_can_include_dead_letters_and_resume_after_an_id() -> Test {
    let rig = Rig::new(no_backoff())?;
    let sent = rig.jobs.enqueue_batch(["a", "b", "c", "d"])?;
    (0..2).try_for_each(|_| take(&rig.jobs).reject("no"))?;
    let page = rig.jobs.list(Select::all().any_state().after(sent[0].id).limit(2));
    assert_eq!(page.map(|message| Ok(text(&message?.body))).collect::<Test<String>>()?, "bc");
    Ok(())
}

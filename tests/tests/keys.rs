//! Keys find messages and make enqueueing safe to repeat.

mod common;

use common::*;
use walq::{Error, Message, Select};

fn order(body: &str) -> Message {
    Message::new(body).key("order-42")
}

#[test]
fn a_key_is_a_duplicate_in_every_state() -> Test {
    through_upsets(no_backoff(), |rig| {
        let first = rig.jobs.enqueue(order("body").delay(SECOND))?;
        assert!(!first.duplicate);
        let still_one = |rig: &mut Rig, expected: &str| -> Test {
            rig.upset()?;
            let again = rig.jobs.enqueue(order("body"))?;
            assert_eq!((again.id, again.duplicate), (first.id, true));
            assert_err!(rig.jobs.enqueue(order("other")), Error::KeyConflict { id, .. } if id == first.id);
            assert_eq!(census(&rig.jobs), expected);
            Ok(())
        };
        still_one(rig, "1 delayed")?;
        rig.clock.advance(SECOND);
        still_one(rig, "1 ready")?;
        let token = take(&rig.jobs).detach()?;
        still_one(rig, "1 leased")?;
        rig.store.settle([token], walq::Outcome::Reject("no".into()))?;
        rig.clock.advance(YEAR);
        still_one(rig, "1 dead")
    })
}

#[test]
fn a_key_is_remembered_for_the_window_after_its_ack() -> Test {
    through_upsets(no_backoff().dedup_window(HOUR), |rig| {
        let first = rig.jobs.enqueue(order("body"))?;
        rig.clock.advance(DAY);
        take(&rig.jobs).ack()?;
        rig.upset()?;
        rig.clock.advance(HOUR - MS);
        let again = rig.jobs.enqueue(order("body"))?;
        assert_eq!((again.id, again.duplicate), (first.id, true));
        assert_err!(rig.jobs.enqueue(order("other")), Error::KeyConflict { .. });

        rig.clock.advance(MS);
        assert!(!rig.jobs.enqueue(order("other"))?.duplicate);
        rig.upset()?;
        assert!(rig.jobs.enqueue(order("other"))?.duplicate);
        assert_eq!(drain(&rig.jobs)?, ["other"]);
        Ok(())
    })
}

#[test]
fn cancelling_or_purging_frees_the_key_at_once() -> Test {
    through_upsets(no_backoff(), |rig| {
        rig.jobs.cancel(rig.jobs.enqueue(order("first"))?.id)?;
        rig.upset()?;
        rig.jobs.enqueue(order("second"))?;
        reject_all(&rig.jobs)?;
        rig.jobs.purge_dead(Select::all())?;
        rig.upset()?;
        rig.jobs.enqueue(order("third"))?;
        assert_eq!(drain(&rig.jobs)?, ["third"]);
        Ok(())
    })
}

#[test]
fn a_key_repeated_within_a_batch_is_a_duplicate_or_fails_the_whole_batch() -> Test {
    let rig = Rig::new(no_backoff())?;
    let conflicting = [Message::new("plain"), order("body"), order("other")];
    assert_err!(rig.jobs.enqueue_batch(conflicting), Error::KeyConflict { .. });
    assert_eq!(census(&rig.jobs), "empty");

    let sent = rig.jobs.enqueue_batch([order("body"), order("body")])?;
    assert_eq!((sent[1].id, sent[0].duplicate, sent[1].duplicate), (sent[0].id, false, true));
    assert_eq!(census(&rig.jobs), "1 ready");
    Ok(())
}

#[test]
fn each_queue_has_its_own_keys() -> Test {
    let rig = Rig::new(no_backoff())?;
    rig.jobs.enqueue(order("body"))?;
    assert!(!rig.store.queue("other")?.enqueue(order("other"))?.duplicate);
    Ok(())
}

#[test]
fn a_key_finds_its_message() -> Test {
    through_upsets(no_backoff(), |rig| {
        rig.jobs.enqueue_batch([Message::new("a").key("a"), order("b"), Message::new("c")])?;
        rig.upset()?;
        let found: Vec<_> = rig.jobs.list(Select::keys(["order-42", "unknown"])).collect();
        assert_eq!(found.len(), 1);
        assert_eq!(found[0].clone()?.body, b"b");
        Ok(())
    })
}

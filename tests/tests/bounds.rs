//! Queues with a bound on their length or bytes.

mod common;

use common::*;
use walq::{Error, Message, Overflow, Reason};

#[test]
fn a_bounded_queue_refuses_new_messages_until_there_is_room() -> Test {
    for config in [no_backoff().max_length(2), no_backoff().max_bytes(8)] {
        through_upsets(config, |rig| {
            rig.jobs.enqueue("1111")?;
            assert_err!(rig.jobs.enqueue_batch(["2222", "3333"]), Error::QueueFull { .. });
            rig.jobs.enqueue(Message::new("4444").delay(HOUR))?;
            rig.upset()?;
            let lease = take(&rig.jobs);
            assert_err!(rig.jobs.enqueue("5"), Error::QueueFull { .. });
            lease.reject("a dead letter takes no room")?;
            rig.jobs.enqueue("6666")?;
            assert_eq!(bodies(&rig.jobs)?, ["4444", "6666"]);
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn by_choice_the_oldest_waiting_message_dies_as_overflow() -> Test {
    for config in [no_backoff().max_length(3), no_backoff().max_bytes(3)] {
        through_upsets(config.overflow(Overflow::DropOldest), |rig| {
            rig.jobs.enqueue_batch(["a", "b", "c"])?;
            take(&rig.jobs).detach()?;
            rig.upset()?;
            rig.jobs.enqueue_batch(["d", "e", "f"])?;
            rig.upset()?;
            assert_eq!(bodies(&rig.jobs)?, ["a", "e", "f"]);
            assert_eq!(dead_bodies(&rig.jobs)?, ["b", "c", "d"]);
            assert_eq!(rig.jobs.stats().totals.died(Reason::Overflow), 3);
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn by_choice_the_refused_message_dies_as_overflow() -> Test {
    through_upsets(no_backoff().max_length(1).overflow(Overflow::DropNew), |rig| {
        let sent = rig.jobs.enqueue_batch(["kept", "refused"])?;
        assert_eq!((sent[0].overflowed, sent[1].overflowed), (false, true));
        rig.upset()?;
        let letter = only_letter(&rig.jobs);
        assert_eq!((letter.id, letter.reason), (sent[1].id, Reason::Overflow));
        assert_eq!(drain(&rig.jobs)?, ["kept"]);
        Ok(())
    })
}

#[test]
fn a_bound_can_count_only_ready_messages() -> Test {
    let rig = Rig::new(no_backoff().max_length(1).limit_ready_only(true))?;
    rig.jobs.enqueue("leased")?;
    let _lease = take(&rig.jobs);
    rig.jobs.enqueue("ready")?;
    assert_err!(rig.jobs.enqueue("refused"), Error::QueueFull { .. });
    Ok(())
}

#[test]
fn a_full_queue_still_confirms_a_duplicate() -> Test {
    let rig = Rig::new(no_backoff().max_length(1))?;
    rig.jobs.enqueue(Message::new("job").key("k"))?;
    assert!(rig.jobs.enqueue(Message::new("job").key("k"))?.duplicate);
    Ok(())
}

#[test]
fn a_message_that_could_never_fit_pushes_nothing_out() -> Test {
    let rig = Rig::new(no_backoff().max_bytes(5).overflow(Overflow::DropOldest))?;
    rig.jobs.enqueue("kept")?;
    assert!(rig.jobs.enqueue("far too long")?.overflowed);
    assert_eq!([bodies(&rig.jobs)?, dead_bodies(&rig.jobs)?], [["kept"], ["far too long"]]);
    Ok(())
}

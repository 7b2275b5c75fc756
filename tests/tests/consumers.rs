//! Named consumers, their prefetch limit and whose turn it is.

mod common;

use std::{sync::Arc, thread};

use common::*;
use futures_lite::future::block_on;
use walq::Error;

#[test]
fn a_slow_consumer_gets_no_more_than_its_limit() -> Test {
    let rig = Rig::new(no_backoff())?;
    rig.jobs.enqueue_batch(["a", "b", "c", "d", "e", "f"])?;
    let slow = rig.jobs.consumer("slow", 2)?;
    let mut held = slow.lease_batch(10)?;
    assert!(held.len() == 2 && slow.try_lease()?.is_none());
    let listed = rig.jobs.stats().consumers.remove(0);
    assert_eq!((listed.name.as_str(), listed.prefetch, listed.leased), ("slow", 2, 2));

    held.remove(0).ack()?;
    held.push(slow.lease()?);
    assert!(slow.try_lease()?.is_none());
    slow.set_prefetch(3);
    held.push(slow.lease()?);
    assert_eq!(drain(&rig.jobs)?, ["e", "f"]);
    Ok(())
}

#[test]
fn settling_wakes_a_consumer_that_waits_at_its_limit() -> Test {
    let rig = Rig::new(no_backoff())?;
    rig.jobs.enqueue_batch(["a", "b"])?;
    let consumer = Arc::new(rig.jobs.consumer("one", 1)?);
    let (first, shared) = (consumer.lease()?, consumer.clone());
    let waiter = thread::spawn(move || shared.lease());
    assert!(consumer.lease_timeout(20 * MS)?.is_none());
    first.ack()?;
    assert_eq!(joined(waiter)?.body(), b"b");
    Ok(())
}

#[test]
fn idle_consumers_take_turns() -> Test {
    let rig = Rig::new(no_backoff())?;
    let consumers = ["a", "b", "c"].map(|name| rig.jobs.consumer(name, 100));
    let consumers = consumers.into_iter().collect::<Result<Vec<_>, _>>()?;
    let wait = |turn: usize| {
        let mut call = Box::pin(consumers[turn].lease_async());
        assert!(poll_once(&mut call).is_none());
        call
    };
    let mut calls = [0, 1, 2].map(wait);
    for turn in (0..3).cycle().take(9) {
        rig.jobs.enqueue("job")?;
        // Asking first is no way to jump the line.
        for other in [(turn + 1) % 3, (turn + 2) % 3] {
            assert!(poll_once(&mut calls[other]).is_none());
        }
        block_on(&mut calls[turn])?.ack()?;
        calls[turn] = wait(turn);
    }
    Ok(())
}

#[test]
fn a_waiting_consumer_at_its_limit_does_not_hold_up_the_others() -> Test {
    let rig = Rig::new(no_backoff())?;
    let (busy, idle) = (rig.jobs.consumer("busy", 1)?, rig.jobs.consumer("idle", 1)?);
    rig.jobs.enqueue("first")?;
    let _held = busy.lease()?;
    let mut first_in_line = Box::pin(busy.lease_async());
    assert!(poll_once(&mut first_in_line).is_none());
    rig.jobs.enqueue("second")?;
    assert_eq!(idle.lease_timeout(PATIENCE)?.ok_or("it was held up")?.body(), b"second");
    Ok(())
}

#[test]
fn a_consumer_that_leaves_gives_its_messages_back_uncounted() -> Test {
    let rig = Rig::new(walq::QueueConfig::new().max_attempts(1))?;
    rig.jobs.enqueue_batch(["a", "b"])?;
    let leaving = rig.jobs.consumer("leaving", 5)?;
    let mut held = leaving.lease_batch(5)?;
    drop(leaving);

    assert!(rig.jobs.stats().consumers.is_empty());
    let again = rig.jobs.lease()?;
    assert_eq!((again.body(), again.attempt(), again.redelivered()), (&b"a"[..], 1, true));
    assert_err!(held.remove(0).ack(), Error::LeaseLost);
    drop(held);
    assert_eq!(census(&rig.jobs), "1 ready, 1 leased");
    Ok(())
}

#[test]
fn a_stopped_consumer_takes_no_more_but_can_settle() -> Test {
    let rig = Rig::new(no_backoff())?;
    rig.jobs.enqueue("held")?;
    let consumer = Arc::new(rig.jobs.consumer("stopping", 5)?);
    let (held, shared) = (consumer.lease()?, consumer.clone());
    let waiter = thread::spawn(move || shared.lease());
    assert!(consumer.lease_timeout(20 * MS)?.is_none());
    consumer.stop();
    assert_err!(joined(waiter), Error::Closed);
    rig.jobs.enqueue("left")?;
    assert_err!(consumer.try_lease(), Error::Closed);
    held.ack()?;
    assert_eq!(drain(&rig.jobs)?, ["left"]);
    Ok(())
}

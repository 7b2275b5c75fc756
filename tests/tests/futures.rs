//! The async twins run on any executor, never block it, and can be dropped.

mod common;

use std::{pin::pin, thread};

use common::*;
use futures_lite::future::block_on;
use walq::Error;

#[test]
fn every_twin_works_without_a_runtime() -> Test {
    let rig = Rig::new(no_backoff())?;
    let jobs = &rig.jobs;
    block_on(async {
        jobs.enqueue_async("a").await?;
        jobs.enqueue_batch_async(["b", "c"]).await?;
        rig.store.publish_async("", "jobs", "d").await?;
        jobs.lease_async().await?.nack_async("again").await?;
        jobs.lease_async().await?.release_async().await?;
        jobs.lease_async().await?.reject_async("no").await?;
        jobs.try_lease_async().await?.ok_or("none ready")?.release_after_async(HOUR).await?;
        assert_eq!(jobs.ack_batch_async(jobs.try_lease_batch_async(1).await?).await?, []);
        let mut step = rig.store.transaction();
        step.ack(jobs.lease_batch_async(5).await?.remove(0)).enqueue(jobs, "e");
        step.commit_async().await?;
        jobs.lease_async().await?.ack_async().await?;
        Test::Ok(())
    })?;
    assert_eq!([dead_bodies(jobs)?, bodies(jobs)?], [["a"], ["b"]]);
    assert_eq!((only_letter(jobs).attempts, jobs.stats().totals.acked), (2, 3));
    Ok(())
}

#[test]
fn one_thread_keeps_a_thousand_calls_waiting_while_the_disk_is_stuck() -> Test {
    let rig = Rig::new(no_backoff())?;
    rig.disk.hold_syncs();
    let (jobs, disk) = (rig.jobs.clone(), rig.disk.clone());
    joined(thread::spawn(move || -> Test {
        let enqueue = |number| Box::pin(jobs.enqueue_async(padded(number, 2000)));
        let mut calls: Vec<_> = (0..1000).map(enqueue).collect();
        assert!(calls.iter_mut().all(|call| poll_once(call).is_none()));
        assert!(poll_once(&mut pin!(jobs.lease_async())).is_none());
        disk.release_syncs();
        calls.into_iter().try_for_each(|call| Ok(block_on(call).map(drop)?))
    }))?;
    assert_eq!(discard(&rig.jobs)?, 1000);
    Ok(())
}

#[test]
fn a_dropped_enqueue_happens_wholly_or_not_at_all() -> Test {
    let mut rig = Rig::new(no_backoff())?;
    drop(rig.jobs.enqueue_batch_async(["never", "polled"]));
    rig.disk.hold_syncs();
    assert!(poll_once(&mut pin!(rig.jobs.enqueue_batch_async(["polled", "once"]))).is_none());
    assert!(rig.disk.wait_for_held_sync(PATIENCE), "nobody syncs for a dropped call");
    rig.disk.release_syncs();
    rig.reopen()?;
    assert_eq!(drain(&rig.jobs)?, ["polled", "once"]);
    Ok(())
}

#[test]
fn a_dropped_lease_call_loses_nothing_and_uses_no_attempt() -> Test {
    for polls_after_the_message_came in 0..3 {
        let rig = Rig::new(no_backoff().max_attempts(1))?;
        let mut call = Box::pin(rig.jobs.lease_async());
        assert!(poll_once(&mut call).is_none());
        // The held sync keeps the call from finishing once it has its message.
        rig.disk.hold_syncs();
        assert!(poll_once(&mut pin!(rig.jobs.enqueue_async("job"))).is_none());
        for _ in 0..polls_after_the_message_came {
            assert!(poll_once(&mut call).is_none());
        }
        drop(call);
        rig.disk.release_syncs();
        let lease = rig.jobs.lease_timeout(PATIENCE)?.ok_or("the message is stranded")?;
        assert_eq!(lease.attempt(), 1);
    }
    Ok(())
}

#[test]
fn a_lease_call_dropped_after_it_was_woken_passes_its_turn_on() -> Test {
    let rig = Rig::new(no_backoff())?;
    let mut first = Box::pin(rig.jobs.lease_async());
    assert!(poll_once(&mut first).is_none());
    let jobs = rig.jobs.clone();
    let second = thread::spawn(move || jobs.lease());
    assert!(rig.jobs.lease_timeout(20 * MS)?.is_none());
    rig.jobs.enqueue("job")?;
    drop(first);
    assert_eq!(joined(second)?.attempt(), 1);
    Ok(())
}

#[test]
fn a_dropped_ack_is_a_dropped_lease_before_its_first_poll_and_an_ack_after_it() -> Test {
    let mut rig = Rig::new(no_backoff())?;
    rig.jobs.enqueue("job")?;
    drop(take(&rig.jobs).ack_async());
    let lease = rig.jobs.lease()?;
    assert_eq!(lease.attempt(), 2);

    rig.disk.hold_syncs();
    assert!(poll_once(&mut pin!(lease.ack_async())).is_none());
    rig.disk.release_syncs();
    rig.reopen()?;
    assert_eq!(census(&rig.jobs), "empty");
    Ok(())
}

#[test]
fn a_dropped_commit_happens_wholly_or_not_at_all() -> Test {
    let rig = Rig::new(no_backoff())?;
    rig.jobs.enqueue("job")?;
    let step = || -> Test<_> {
        let mut step = rig.store.transaction();
        step.ack(rig.jobs.lease()?).enqueue(&rig.jobs, "result");
        Ok(Box::pin(step.commit_async()))
    };
    drop(step()?);
    assert_eq!(bodies(&rig.jobs)?, ["job"]);

    let mut polled = step()?;
    rig.disk.hold_syncs();
    assert!(poll_once(&mut polled).is_none());
    drop(polled);
    rig.disk.release_syncs();
    assert_eq!(drain(&rig.jobs)?, ["result"]);
    Ok(())
}

#[test]
fn closing_wakes_a_waiting_future() -> Test {
    let rig = Rig::new(no_backoff())?;
    let jobs = rig.jobs.clone();
    let waiter = thread::spawn(move || block_on(jobs.lease_async()));
    assert!(rig.jobs.lease_timeout(20 * MS)?.is_none());
    rig.store.close()?;
    assert_err!(joined(waiter), Error::Closed);
    Ok(())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn many_tasks_pass_each_message_exactly_once() -> Test {
    let rig = Rig::with(tiny(), no_backoff())?;
    let mut tasks = tokio::task::JoinSet::new();
    for number in 0..500 {
        let jobs = rig.jobs.clone();
        tasks.spawn(async move {
            jobs.enqueue_async(padded(number, 100)).await?;
            let lease = jobs.lease_async().await?;
            let body = text(lease.body());
            lease.ack_async().await.map(|()| body)
        });
    }
    let handled = tokio::time::timeout(PATIENCE, tasks.join_all()).await?;
    let handled = handled.into_iter().collect::<Result<std::collections::HashSet<_>, _>>()?;
    assert_eq!(handled, (0..500).map(|number| padded(number, 100)).collect());
    Ok(())
}

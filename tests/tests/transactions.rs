//! Settling and enqueueing across queues in one step.

mod common;

use common::*;
use walq::{Error, Message, Outcome};

#[test]
fn a_commit_settles_and_enqueues_across_queues() -> Test {
    through_upsets(no_backoff(), |rig| {
        let next = rig.store.queue("next")?;
        rig.jobs.enqueue_batch(["good", "bad"])?;
        let mut step = rig.store.transaction();
        step.ack(take(&rig.jobs)).settle(take(&rig.jobs), Outcome::Reject("no".into()));
        step.enqueue(&next, "result").publish("", "next", "notice");
        assert_eq!([census(&rig.jobs), census(&next)], ["2 leased", "empty"]);
        assert_eq!(step.commit()?.len(), 2);
        rig.upset()?;
        assert_eq!(census(&rig.jobs), "1 dead");
        assert_eq!(drain(&rig.queue("next"))?, ["result", "notice"]);
        Ok(())
    })
}

#[test]
fn a_lost_lease_fails_the_whole_transaction() -> Test {
    let rig = Rig::new(no_backoff())?;
    let next = rig.store.queue("next")?;
    rig.jobs.enqueue("job")?;
    let mut step = rig.store.transaction();
    step.enqueue(&next, "result").ack(take(&rig.jobs));
    rig.clock.advance(HOUR);
    assert_err!(step.commit(), Error::LeaseLost);
    assert_eq!([census(&rig.jobs), census(&next)], ["1 ready", "empty"]);
    Ok(())
}

#[test]
fn a_refused_enqueue_fails_the_whole_transaction_and_nacks_its_leases() -> Test {
    let rig = Rig::new(no_backoff())?;
    let next = rig.store.declare("next", no_backoff().max_length(1))?;
    rig.jobs.enqueue("job")?;
    let mut step = rig.store.transaction();
    step.ack(take(&rig.jobs)).enqueue(&next, Message::new("fits").key("k")).enqueue(&next, "not");
    assert_err!(step.commit(), Error::QueueFull { .. });
    assert_eq!(census(&next), "empty");
    assert_eq!(rig.jobs.lease()?.attempt(), 2);
    assert!(!next.enqueue(Message::new("other").key("k"))?.duplicate);
    Ok(())
}

#[test]
fn a_dropped_transaction_adds_nothing_and_nacks_its_leases() -> Test {
    let rig = Rig::new(no_backoff())?;
    rig.jobs.enqueue("job")?;
    rig.store.transaction().ack(take(&rig.jobs)).enqueue(&rig.jobs, "result");
    assert_eq!(rig.jobs.lease()?.attempt(), 2);
    assert_eq!(bodies(&rig.jobs)?, ["job"]);
    Ok(())
}

#[test]
fn an_unroutable_publish_fails_the_transaction_unless_that_is_allowed() -> Test {
    let rig = Rig::new(no_backoff())?;
    let step = || {
        let mut step = rig.store.transaction();
        step.enqueue(&rig.jobs, "job").publish("", "missing", "notice");
        step
    };
    assert_err!(step().commit(), Error::NoRoute { .. });
    let mut lenient = step();
    lenient.allow_unroutable();
    assert_eq!(lenient.commit()?.len(), 1);
    assert_eq!(bodies(&rig.jobs)?, ["job"]);
    Ok(())
}

#[test]
fn a_queue_or_lease_of_another_store_is_refused() -> Test {
    let (rig, other) = (Rig::new(no_backoff())?, Rig::new(no_backoff())?);
    let mut step = rig.store.transaction();
    step.enqueue(&other.jobs, "astray");
    assert_err!(step.commit(), Error::Invalid { .. });

    // The two stores are alike down to their seeds, so only the handles tell them apart.
    [&rig, &other].into_iter().try_for_each(|rig| rig.jobs.enqueue("job").map(drop))?;
    let _held = take(&rig.jobs);
    let mut step = rig.store.transaction();
    step.ack(take(&other.jobs));
    assert_err!(step.commit(), Error::Invalid { .. } | Error::LeaseLost);
    assert_eq!(census(&rig.jobs), "1 leased");
    Ok(())
}

#[test]
fn submitting_takes_effect_at_once_and_is_done_when_synced() -> Test {
    let mut rig = Rig::new(no_backoff())?;
    rig.jobs.enqueue("first")?;
    rig.disk.hold_syncs();
    let submit = |body: &str| {
        let mut step = rig.store.transaction();
        step.enqueue(&rig.jobs, body);
        step.submit()
    };
    let (earlier, later) = (submit("second")?, submit("third")?);
    assert_eq!((rig.jobs.stats().ready, earlier.is_done(), later.is_done()), (3, false, false));
    rig.disk.release_syncs();
    later.wait()?;
    assert!(earlier.is_done());
    rig.power_cut()?;
    assert_eq!(drain(&rig.jobs)?, ["first", "second", "third"]);
    Ok(())
}

#[test]
fn a_stage_hands_on_its_result_exactly_once_wherever_the_power_is_cut() -> Test {
    let rig = Rig::with(tiny().background(false), no_backoff())?;
    rig.store.queue("next")?;
    let inputs: Vec<_> = (0..6).map(|number| padded(number, 700)).collect();
    rig.jobs.enqueue_batch(inputs.clone())?;
    let stage = |rig: &Rig| {
        while let Some(lease) = rig.jobs.try_lease()? {
            let mut step = rig.store.transaction();
            step.enqueue(&rig.queue("next"), lease.body()).ack(lease);
            step.commit()?;
        }
        Ok(())
    };
    rig.at_every_power_cut(3, stage, |rig, _| {
        stage(rig)?;
        assert_eq!(bodies(&rig.queue("next"))?, inputs);
        Ok(())
    })
}

#[test]
fn a_lease_named_by_its_token_outlasts_a_failed_transaction() -> Test {
    let rig = Rig::new(no_backoff())?;
    rig.jobs.enqueue("job")?;
    let lease = take(&rig.jobs);
    let mut step = rig.store.transaction();
    step.settle_token(lease.token(), Outcome::Ack).publish("", "missing", "notice");
    assert_err!(step.commit(), Error::NoRoute { .. });
    Ok(lease.ack()?)
}

#[test]
fn by_choice_a_lost_lease_is_left_out() -> Test {
    let rig = Rig::new(no_backoff())?;
    rig.jobs.enqueue_batch(["lost", "held"])?;
    let (mut lost, held) = (take(&rig.jobs), take(&rig.jobs));
    lost.extend(SECOND)?;
    rig.clock.advance(SECOND);
    let mut step = rig.store.transaction();
    step.ack(lost).ack(held).allow_lost();
    step.commit()?;
    assert_eq!(bodies(&rig.jobs)?, ["lost"]);
    Ok(())
}

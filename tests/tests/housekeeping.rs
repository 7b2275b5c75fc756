//! Deleting, purging, cancelling, moving and backing up.

mod common;

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use common::*;
use walq::{Error, Message, Select};

/// One message in each state. The last three wait.
fn one_of_each(rig: &Rig) -> Test<Vec<walq::MessageId>> {
    let [dead, leased, held, ready, delayed] =
        ["dead", "leased", "held", "ready", "delayed"].map(|body| Message::new(body).key(body));
    let messages = [dead, leased.group("g"), held.group("g"), ready, delayed.delay(HOUR)];
    let sent = rig.jobs.enqueue_batch(messages)?;
    take(&rig.jobs).reject("no")?;
    take(&rig.jobs).detach()?;
    Ok(sent.iter().map(|sent| sent.id).collect())
}

#[test]
fn a_deleted_queue_takes_its_messages_keys_and_settings_with_it() -> Test {
    through_upsets(no_backoff(), |rig| {
        let ids = one_of_each(rig)?;
        let old = rig.jobs.clone();
        assert_eq!(rig.store.delete_queue("jobs")?, 5);
        assert!(rig.store.queues().is_empty());
        rig.jobs = rig.store.queue("jobs")?;
        assert_err!(old.enqueue("astray"), Error::NoQueue { .. });
        rig.upset()?;
        rig.clock.advance(DAY);

        assert_eq!(census(&rig.jobs), "empty");
        assert_eq!(rig.jobs.config()?, walq::QueueConfig::new());
        assert!(rig.store.message(ids[3])?.is_none());
        assert!(!rig.jobs.enqueue(Message::new("new").key("ready"))?.duplicate);
        Ok(())
    })
}

#[test]
fn deleting_a_queue_ends_its_leases_and_wakes_its_waiters() -> Test {
    let rig = Rig::new(no_backoff())?;
    rig.jobs.enqueue("job")?;
    let (lease, jobs) = (take(&rig.jobs), rig.jobs.clone());
    let waiter = thread::spawn(move || jobs.lease());
    assert!(rig.jobs.lease_timeout(10 * MS)?.is_none());
    rig.store.delete_queue("jobs")?;
    assert_err!(joined(waiter), Error::NoQueue { .. });
    assert_err!(lease.ack(), Error::LeaseLost);
    Ok(())
}

#[test]
fn purging_takes_only_the_waiting_messages() -> Test {
    through_upsets(no_backoff(), |rig| {
        one_of_each(rig)?;
        assert_eq!(rig.jobs.purge(Select::all())?, 3);
        rig.upset()?;
        assert_eq!(census(&rig.jobs), "1 leased, 1 dead");
        Ok(())
    })
}

#[test]
fn only_a_waiting_message_of_that_queue_can_be_cancelled() -> Test {
    through_upsets(no_backoff(), |rig| {
        let mut ids = one_of_each(rig)?;
        ids.extend([ids[4], rig.store.queue("other")?.enqueue("elsewhere")?.id]);
        let cancelled = ids.iter().map(|&id| rig.jobs.cancel(id)).collect::<Result<Vec<_>, _>>()?;
        assert_eq!(cancelled, [false, false, true, true, true, false, false]);
        rig.upset()?;
        assert_eq!(census(&rig.jobs), "1 leased, 1 dead");
        Ok(())
    })
}

#[test]
fn cancelling_from_the_middle_of_a_backlog_leaves_the_rest_in_order() -> Test {
    through_upsets(no_backoff(), |rig| {
        let sent = rig.jobs.enqueue_batch((0..3000).map(|number| number.to_string()))?;
        rig.jobs.purge(Select::ids(sent.iter().step_by(7).map(|sent| sent.id)))?;
        rig.upset()?;
        let kept = (0..3000).filter(|number| number % 7 != 0).map(|number| number.to_string());
        assert!(bodies(&rig.jobs)?.into_iter().eq(kept));
        Ok(())
    })
}

#[test]
fn moving_takes_the_waiting_messages_to_another_queue() -> Test {
    through_upsets(no_backoff(), |rig| {
        one_of_each(rig)?;
        assert_eq!(rig.jobs.move_to(&rig.store.queue("other")?, Select::all())?, 3);
        rig.upset()?;
        assert_eq!(census(&rig.jobs), "1 leased, 1 dead");
        assert_eq!(bodies(&rig.queue("other"))?, ["held", "ready", "delayed"]);
        Ok(())
    })
}

#[test]
fn a_backup_is_durable_and_never_overwrites_a_store() -> Test {
    let rig = Rig::new(no_backoff())?;
    one_of_each(&rig)?;
    rig.store.backup("/backup")?;
    rig.jobs.enqueue("too late")?;
    assert!(rig.store.backup("/backup").is_err() && rig.store.backup(DIR).is_err());
    rig.disk.power_cut();

    let jobs = rig.options.clone().create(false).open("/backup")?.find_queue("jobs")?;
    assert_eq!(census(&jobs), "1 delayed, 1 ready, 1 held, 1 leased, 1 dead");
    Ok(())
}

#[test]
fn a_backup_taken_under_load_is_one_moment_of_the_store() -> Test {
    let rig = Rig::with(tiny(), no_backoff().max_attempts(u32::MAX))?;
    let (jobs, done) = (&rig.jobs, AtomicBool::new(false));
    jobs.enqueue_batch((0..50).map(|number| padded(number, 300)))?;
    // Each step swaps the oldest number for a new one, so any moment has 50 in a row.
    let rotate = || -> Test {
        for number in (50..).take_while(|_| !done.load(Ordering::Relaxed)) {
            let mut step = rig.store.transaction();
            step.ack(jobs.lease()?).enqueue(jobs, padded(number, 300));
            step.commit()?;
        }
        Ok(())
    };
    let back_up = |round: u64| -> Test {
        eventually(|| jobs.stats().totals.acked > round * 60);
        let (dir, confirmed) = (format!("/backup-{round}"), jobs.stats().totals.acked - 1);
        rig.store.backup(&dir)?;
        let copy = rig.options.clone().create(false).open(&dir)?.find_queue("jobs")?;
        let first = copy.stats().totals.acked;
        assert!(first >= confirmed);
        assert_eq!(bodies(&copy)?, (first..first + 50).map(|n| padded(n, 300)).collect::<Vec<_>>());
        Ok(())
    };
    thread::scope(|scope| {
        scope.spawn(rotate);
        let backups = scope.spawn(|| (0..10).try_for_each(back_up)).join();
        done.store(true, Ordering::Relaxed);
        assert!(backups.is_ok());
    });
    eventually(|| rig.store.stats().checkpoints > 0);
    Ok(())
}

#[test]
fn importing_a_listing_keeps_ids_keys_and_states_but_not_leases() -> Test {
    let source = Rig::new(no_backoff())?;
    let ids = one_of_each(&source)?;
    let listing = source.jobs.list(Select::all().any_state()).collect::<Result<Vec<_>, _>>()?;
    through_upsets(no_backoff(), |rig| {
        assert_eq!(rig.store.import(listing.clone())?, ids);
        rig.upset()?;
        assert_eq!(census(&rig.jobs), "1 delayed, 2 ready, 1 held, 1 dead");
        assert_eq!(only_letter(&rig.jobs).error.as_deref(), Some("no"));
        assert!(rig.jobs.enqueue(Message::new("ready").key("ready"))?.duplicate);
        Ok(())
    })
}

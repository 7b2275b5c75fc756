//! Reading and following what has happened to the messages.

mod common;

use std::{pin::pin, thread};

use common::*;
use walq::{Error, Message, Reason, Select, Transition, TransitionKind};

fn kinds(transitions: &[Transition]) -> String {
    transitions.iter().map(|transition| transition.kind.as_str()).collect::<Vec<_>>().join(" ")
}

#[test]
fn the_transitions_tell_a_messages_story_also_after_reopening() -> Test {
    let mut rig = Rig::new(no_backoff())?;
    let (start, at) = (rig.store.end_position(), rig.clock.now());
    let id = rig.jobs.enqueue(Message::new("job").key("k"))?.id;
    take(&rig.jobs).nack("once")?;
    take(&rig.jobs).release()?;
    take(&rig.jobs).reject("twice")?;
    rig.clock.advance(HOUR);
    rig.jobs.replay_dead(Select::all())?;
    take(&rig.jobs).ack()?;
    rig.power_cut()?;

    let story = rig.store.transitions(start)?.collect::<Result<Vec<_>, _>>()?;
    let expected = "enqueued leased nacked leased released leased died replayed leased acked";
    assert_eq!(kinds(&story), expected);
    assert!(story.iter().all(|step| step.id == Some(id) && &*step.queue == "jobs"));
    assert!(story.is_sorted_by_key(|step| step.position));
    assert_eq!((story[0].at, story[9].at), (at, at + HOUR));
    assert!(matches!(&story[6].kind, TransitionKind::Died { reason: Reason::Rejected, error, .. }
        if error.as_deref() == Some("twice")));

    rig.store.close()?;
    let offline = rig.options.clone().transitions(DIR)?.collect::<Result<Vec<_>, _>>()?;
    assert!(kinds(&offline).ends_with(expected));
    Ok(())
}

#[test]
fn a_reader_resumes_from_its_position_without_gap_or_repeat() -> Test {
    let mut rig = Rig::with(tiny().checkpoint_bytes(MIB), no_backoff())?;
    let (mut position, mut sent, mut seen) = (rig.store.end_position(), Vec::new(), Vec::new());
    for _ in 0..5 {
        for _ in 0..4 {
            let batch = rig.jobs.enqueue_batch([padded(0, 500), padded(1, 500)])?;
            sent.extend(batch.iter().map(|sent| sent.id));
        }
        rig.kill()?;
        let mut reader = rig.store.transitions(position)?;
        while let read = reader.read(MS)?
            && !read.is_empty()
        {
            seen.extend(read.iter().filter_map(|transition| transition.id));
        }
        position = reader.resume_at();
    }
    assert_eq!(seen, sent);
    Ok(())
}

#[test]
fn a_follower_raises_an_alert_on_a_dead_letter_and_ends_with_the_store() -> Test {
    let rig = Rig::new(no_backoff().ttl(HOUR))?;
    let (alert, alerts) = std::sync::mpsc::channel();
    let transitions = rig.store.transitions(rig.store.end_position())?.follow();
    let follower = thread::spawn(move || {
        for transition in transitions.map_while(Result::ok) {
            if let TransitionKind::Died { reason, .. } = transition.kind {
                assert!(alert.send((transition.id, reason)).is_ok());
            }
        }
    });
    let id = rig.jobs.enqueue("forgotten")?.id;
    rig.clock.advance(HOUR);
    assert_eq!(alerts.recv_timeout(PATIENCE)?, (Some(id), Reason::TtlExpired));
    rig.store.close()?;
    joined(follower);
    Ok(())
}

#[test]
fn only_durable_transitions_are_seen() -> Test {
    let rig = Rig::new(no_backoff())?;
    let mut reader = rig.store.transitions(rig.store.end_position())?;
    rig.disk.hold_syncs();
    assert!(poll_once(&mut pin!(rig.jobs.enqueue_async("job"))).is_none());
    assert!(rig.disk.wait_for_held_sync(PATIENCE));
    let early = reader.read(20 * MS)?;
    rig.disk.release_syncs();
    assert_eq!([kinds(&early), kinds(&reader.read(PATIENCE)?)], ["", "enqueued"]);
    Ok(())
}

#[test]
fn a_reclaimed_position_is_an_error_that_says_where_to_go_on() -> Test {
    let rig = Rig::with(tiny().background(false), no_backoff())?;
    let start = rig.store.end_position();
    let mut overtaken = rig.store.transitions(start)?;
    rig.compact()?;
    let first = rig.store.first_position();
    assert_err!(rig.store.transitions(start), Error::Reclaimed { oldest } if oldest == first);
    assert_err!(overtaken.try_for_each(|step| step.map(drop)), Error::Reclaimed { .. });

    let id = rig.jobs.enqueue("job")?.id;
    let last = rig.store.transitions(first)?.last().ok_or("nothing is left")??;
    assert_eq!((last.id, &*last.queue), (Some(id), "jobs"));
    Ok(())
}

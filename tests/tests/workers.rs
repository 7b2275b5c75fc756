//! Workers, on threads and on tasks.

mod common;

use std::{
    fmt, io,
    sync::{
        Arc, Barrier,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use common::*;
use walq::{Error, Failure, Job, Message, Reason, Worker};

#[derive(Clone, Copy, Debug)]
enum Kind {
    Threads,
    Tasks,
}

impl Kind {
    /// Runs a worker in the background. The runtime has enough threads for handlers to block.
    fn start(
        self,
        worker: Worker,
        handler: impl Fn(&Job) -> Result<(), Failure> + Send + Sync + 'static,
    ) -> JoinHandle<walq::Result<()>> {
        thread::spawn(move || match self {
            Kind::Threads => worker.run(handler),
            Kind::Tasks => {
                let handler = Arc::new(handler);
                let running = worker.run_async(move |job| {
                    let handler = handler.clone();
                    async move { tokio::task::block_in_place(|| handler(&job)) }
                });
                tokio::runtime::Runtime::new().expect("a runtime").block_on(running)
            }
        })
    }
}

fn on_both(config: walq::QueueConfig, scenario: impl Fn(&mut Rig, Kind) -> Test) -> Test {
    [Kind::Threads, Kind::Tasks].into_iter().try_for_each(|kind| {
        println!("on {kind:?}");
        scenario(&mut Rig::new(config.clone())?, kind)
    })
}

/// A handler that succeeds, but not before the flag is set.
fn gated() -> (Arc<AtomicBool>, impl Fn(&Job) -> Result<(), Failure> + Send + Sync) {
    let open = Arc::new(AtomicBool::new(false));
    (open.clone(), move |_: &Job| {
        eventually(|| open.load(Ordering::Relaxed));
        Ok(())
    })
}

#[derive(Debug)]
struct SendFailed(io::Error);

impl fmt::Display for SendFailed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("sending failed")
    }
}

impl std::error::Error for SendFailed {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&self.0)
    }
}

#[test]
fn what_the_handler_does_settles_the_message_durably() -> Test {
    on_both(no_backoff().max_attempts(2), |rig, kind| {
        rig.jobs.enqueue_batch(["error", "panic", "reject", "later", "ok"])?;
        let handler = |job: &Job| match job.body() {
            b"error" => Err(SendFailed(io::Error::other("connection refused")))?,
            b"panic" => panic!("attempt {} went wrong", job.attempt()),
            b"reject" => Err(Failure::reject("no such customer")),
            b"later" if !job.redelivered() => Err(Failure::later(HOUR)),
            _ => (job.attempt() == 1).then_some(()).ok_or("an attempt was counted".into()),
        };
        let running = kind.start(Worker::new(&rig.jobs).until_empty(), handler);
        eventually(|| rig.jobs.stats().totals.acked == 1);
        assert_eq!(census(&rig.jobs), "1 delayed, 3 dead");
        rig.clock.advance(HOUR);
        joined(running)?;
        rig.power_cut()?;

        let letters = letters(&rig.jobs)?;
        let found = letters.iter().map(|l| (l.reason, l.attempts, l.error.as_deref()));
        let expected = [
            (Reason::MaxAttempts, 2, Some("sending failed: connection refused")),
            (Reason::MaxAttempts, 2, Some("the handler panicked: attempt 2 went wrong")),
            (Reason::Rejected, 1, Some("no such customer")),
        ];
        assert_eq!(found.collect::<Vec<_>>(), expected);
        assert_eq!(census(&rig.jobs), "3 dead");
        Ok(())
    })
}

#[test]
fn it_runs_as_many_handlers_as_it_was_told_and_leases_no_more() -> Test {
    on_both(no_backoff(), |rig, kind| {
        rig.jobs.enqueue_batch(["job"; 9])?;
        let (all_three, jobs) = (Barrier::new(3), rig.jobs.clone());
        let worker = Worker::new(&rig.jobs).name("trio").concurrency(3).until_empty();
        joined(kind.start(worker, move |_| {
            all_three.wait();
            let stats = jobs.stats();
            all_three.wait();
            assert_eq!((stats.leased, stats.consumers[0].name.as_str()), (3, "trio"));
            Ok(())
        }))?;
        assert_eq!(rig.jobs.stats().totals.leased, 9);
        Ok(())
    })
}

#[test]
fn it_renews_the_lease_of_a_slow_handler() -> Test {
    on_both(no_backoff().lease_time(30 * MS).max_attempts(1), |rig, kind| {
        let id = rig.jobs.enqueue("slow")?.id;
        let (open, handler) = gated();
        let running = kind.start(Worker::new(&rig.jobs).until_empty(), handler);
        for _ in 0..5 {
            let renewed = Some(rig.clock.now() + 30 * MS);
            let message = || rig.store.message(id).ok().flatten();
            eventually(|| message().is_some_and(|message| message.lease_deadline == renewed));
            rig.clock.advance(20 * MS);
        }
        open.store(true, Ordering::Relaxed);
        joined(running)?;
        assert_eq!(census(&rig.jobs), "empty");
        Ok(())
    })
}

#[test]
fn a_handler_that_outlasts_the_timeout_has_its_message_nacked_and_its_result_ignored() -> Test {
    on_both(no_backoff().max_attempts(1), |rig, kind| {
        rig.jobs.enqueue("stuck")?;
        let (open, handler) = gated();
        let running = kind.start(Worker::new(&rig.jobs).timeout(20 * MS).until_empty(), handler);
        eventually(|| rig.jobs.stats().dead == 1);
        open.store(true, Ordering::Relaxed);
        joined(running)?;
        let error = only_letter(&rig.jobs).error;
        assert_eq!(error.as_deref(), Some("the handler timed out after 20ms"));
        Ok(())
    })
}

#[test]
fn stopping_lets_running_handlers_finish_and_leaves_the_rest_untouched() -> Test {
    on_both(no_backoff(), |rig, kind| {
        rig.jobs.enqueue_batch(["a", "b", "c"])?;
        let worker = Worker::new(&rig.jobs).concurrency(2).timeout(Duration::MAX);
        let (stopper, (open, handler)) = (worker.stopper(), gated());
        let running = kind.start(worker, handler);
        eventually(|| rig.jobs.stats().leased == 2);
        stopper.stop();
        open.store(true, Ordering::Relaxed);
        joined(running)?;
        rig.power_cut()?;
        let lease = take(&rig.jobs);
        assert_eq!((lease.body(), lease.redelivered()), (&b"c"[..], false));
        Ok(())
    })
}

#[test]
fn a_worker_that_was_stopped_before_it_ran_takes_nothing() -> Test {
    on_both(no_backoff(), |rig, kind| {
        rig.jobs.enqueue("job")?;
        let worker = Worker::new(&rig.jobs);
        worker.stopper().stop();
        joined(kind.start(worker, |_| Ok(())))?;
        assert_eq!(rig.jobs.stats().totals.leased, 0);
        Ok(())
    })
}

#[test]
fn it_starts_the_next_message_without_waiting_for_the_last_acks_sync() -> Test {
    on_both(no_backoff(), |rig, kind| {
        rig.jobs.enqueue_batch(["job"; 20])?;
        rig.disk.hold_syncs();
        let running = kind.start(Worker::new(&rig.jobs).until_empty(), |_| Ok(()));
        eventually(|| rig.jobs.stats().totals.acked == 20);
        assert!(!running.is_finished(), "it returned before its acks were durable");
        rig.disk.release_syncs();
        Ok(joined(running)?)
    })
}

#[test]
fn a_follow_up_is_enqueued_only_with_the_ack_and_a_refusal_is_the_jobs_error() -> Test {
    on_both(no_backoff().max_attempts(1), |rig, kind| {
        let next = rig.store.declare("next", no_backoff().max_length(1))?;
        rig.jobs.enqueue_batch(["fails", "fits", "refused"])?;
        joined(kind.start(Worker::new(&rig.jobs).until_empty(), move |job| {
            job.enqueue_on_ack(&next, job.body());
            if job.body() == b"fails" { Err("no".into()) } else { Ok(()) }
        }))?;
        assert_eq!(bodies(&rig.queue("next"))?, ["fits"]);
        let refusal = rig.queue("next").enqueue("more").err().map(|error| error.to_string());
        assert_eq!(letters(&rig.jobs)?[1].error, refusal);
        Ok(())
    })
}

#[test]
fn groups_stay_in_order_under_many_handlers() -> Test {
    on_both(no_backoff(), |rig, kind| {
        let done = rig.store.queue("done")?;
        let message = |number| Message::new(format!("{}-{number:03}", number % 4));
        rig.jobs.enqueue_batch((0..200).map(|n| message(n).group(format!("{}", n % 4))))?;
        joined(kind.start(Worker::new(&rig.jobs).concurrency(8).until_empty(), move |job| {
            job.enqueue_on_ack(&done, job.body());
            if job.id().get() % 7 == 0 && job.attempt() == 1 { Err("no".into()) } else { Ok(()) }
        }))?;
        let mut done = bodies(&rig.queue("done"))?;
        done.sort_by_key(|body| body.as_bytes()[0]);
        assert!(done.len() == 200 && done.is_sorted(), "{done:?}");
        Ok(())
    })
}

#[test]
fn it_ends_with_the_error_that_keeps_it_from_working() -> Test {
    on_both(no_backoff(), |rig, kind| {
        let start = |queue: &walq::Queue, concurrency| {
            let running = kind.start(Worker::new(queue).concurrency(concurrency), |_| Ok(()));
            eventually(|| running.is_finished() || !queue.stats().consumers.is_empty());
            running
        };
        for concurrency in [0, usize::MAX] {
            assert_err!(joined(start(&rig.jobs, concurrency)), Error::Invalid { .. });
        }

        let running = start(&rig.store.queue("doomed")?, 3);
        rig.store.delete_queue("doomed")?;
        assert_err!(joined(running), Error::NoQueue { .. });

        let running = start(&rig.jobs, 3);
        rig.store.close()?;
        assert_err!(joined(running), Error::Closed);

        rig.open()?;
        let running = start(&rig.jobs, 3);
        rig.disk.kill();
        assert!(rig.jobs.enqueue("job").is_err());
        assert_err!(joined(running), Error::Failed { .. });
        Ok(())
    })
}

#[tokio::test]
async fn a_task_is_cancelled_at_the_timeout_and_the_next_message_starts() -> Test {
    let rig = Rig::new(no_backoff().max_attempts(1))?;
    rig.jobs.enqueue_batch(["stuck", "stuck"])?;
    let worker = Worker::new(&rig.jobs).timeout(10 * MS).until_empty();
    worker.run_async(|_| std::future::pending()).await?;
    assert_eq!(rig.jobs.count_dead(walq::Select::all().error_contains("timed out"))?, 2);
    Ok(())
}

#[tokio::test]
async fn dropping_the_workers_future_fails_the_attempts_under_way() -> Test {
    let rig = Rig::new(no_backoff())?;
    rig.jobs.enqueue("job")?;
    let (started, mut has_started) = tokio::sync::mpsc::unbounded_channel();
    let running = Worker::new(&rig.jobs).run_async(move |_| {
        assert!(started.send(()).is_ok());
        std::future::pending()
    });
    tokio::select! {
        result = running => panic!("it ended with {result:?}"),
        _ = has_started.recv() => {}
    }
    assert_eq!(rig.jobs.lease_async().await?.attempt(), 2);
    Ok(())
}

#[tokio::test]
async fn a_backlog_does_not_starve_other_tasks() -> Test {
    let rig = Rig::new(no_backoff())?;
    rig.jobs.enqueue("endless")?;
    let worker = Worker::new(&rig.jobs);
    let stopper = worker.stopper();
    let running = tokio::spawn(worker.run_async(|_| async { Err(Failure::later(Duration::ZERO)) }));
    while rig.jobs.stats().totals.released < 1000 {
        tokio::task::yield_now().await;
    }
    stopper.stop();
    Ok(running.await??)
}

#[test]
fn until_empty_does_not_wait_for_what_a_dead_letter_holds_back() -> Test {
    on_both(no_backoff().dead_letter_holds_group(true), |rig, kind| {
        rig.jobs.enqueue_batch(["first", "second"].map(|body| Message::new(body).group("g")))?;
        let worker = Worker::new(&rig.jobs).until_empty();
        let running = kind.start(worker, |_| Err(Failure::reject("no")));
        eventually(|| running.is_finished());
        joined(running)?;
        let stats = rig.jobs.stats();
        assert_eq!((stats.dead, stats.held), (1, 1));
        Ok(())
    })
}

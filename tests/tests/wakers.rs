//! A waker is a caller's code, and nothing that it does may stall the store.

mod common;

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::task::{Context, Wake, Waker};
use std::{pin::Pin, pin::pin, thread};

use common::*;
use futures_lite::future::block_on;
use walq::Store;
use walq::sim::{Fault, Op};

/// A waker that runs its closure the first time that it is woken.
fn waker(on_wake: impl FnOnce() + Send + 'static) -> Waker {
    struct Once<F>(Mutex<Option<F>>);
    impl<F: FnOnce() + Send> Wake for Once<F> {
        fn wake(self: Arc<Self>) {
            let on_wake = self.0.lock().ok().and_then(|mut on_wake| on_wake.take());
            on_wake.into_iter().for_each(|on_wake| on_wake());
        }
    }
    Arc::new(Once(Mutex::new(Some(on_wake)))).into()
}

#[track_caller]
fn leave_pending(call: Pin<&mut impl Future>, waker: &Waker) {
    assert!(call.poll(&mut Context::from_waker(waker)).is_pending());
}

#[test]
fn a_waker_that_panics_keeps_nobody_else_waiting() -> Test {
    let rig = threadless()?;
    let (woken, wakes) = mpsc::channel();
    let mut calls = ["a", "b"].map(|body| Box::pin(rig.jobs.enqueue_async(body)));
    let wakers = [waker(|| panic!("in a waker")), waker(move || woken.send(()).unwrap())];
    for (call, waker) in calls.iter_mut().zip(&wakers) {
        leave_pending(call.as_mut(), waker);
    }
    rig.store.sync()?;
    Ok(wakes.try_recv()?)
}

#[test]
fn a_waker_that_panics_after_a_read_does_not_end_the_chore() -> Test {
    let mut rig = threadless()?;
    rig.jobs.enqueue("not in the cache")?;
    rig.reopen()?;
    let mut call = pin!(rig.jobs.lease_async());
    // The first wait is for the write of the lease, and the second for the read of the body.
    for _ in 0..2 {
        leave_pending(call.as_mut(), &waker(|| panic!("in a waker")));
        do_chores(&rig.store);
    }
    assert_eq!(block_on(call)?.body(), b"not in the cache");
    Ok(())
}

/// Has `wake` run a waker of `call` that closes the store, which must then open again.
fn close_from_a_waker(
    rig: &Rig,
    call: impl Future,
    wake: impl FnOnce(&Store) + Send + 'static,
) -> Test<Store> {
    let (store, closing) = (rig.store.clone(), rig.store.clone());
    let mut call = pin!(call);
    leave_pending(call.as_mut(), &waker(move || drop(closing.close())));
    joined(thread::spawn(move || wake(&store)));
    assert!(rig.store.is_closed());
    Ok(rig.options.clone().lock_timeout(PATIENCE).open(DIR)?)
}

#[test]
fn a_waker_may_close_the_store_whatever_wakes_it() -> Test {
    let wakes: [fn(&Store); 3] =
        [do_chores, |store| drop(store.sync()), |store| drop(store.checkpoint())];
    for wake in wakes {
        let rig = threadless()?;
        let store = close_from_a_waker(&rig, rig.jobs.enqueue_async("job"), wake)?;
        assert_eq!(bodies(&store.find_queue("jobs")?)?, ["job"]);
    }
    for op in [Op::Write, Op::Sync] {
        let rig = threadless()?;
        rig.disk.inject(op, 0, Fault::Error);
        close_from_a_waker(&rig, rig.jobs.enqueue_async("job"), |store| {
            assert!(store.sync().is_err());
        })?;
    }
    let rig = threadless()?;
    close_from_a_waker(&rig, rig.jobs.lease_async(), |store| store.close().unwrap()).map(drop)
}

#[test]
fn a_waker_may_close_the_store_after_another_caller_did_its_write() -> Test {
    let rig = threadless()?;
    rig.jobs.enqueue_batch(["a", "b"])?;
    let first = take(&rig.jobs);
    let store = close_from_a_waker(&rig, rig.jobs.lease_async(), |store| {
        first.ack().unwrap();
        do_chores(store);
    })?;
    assert_eq!(bodies(&store.find_queue("jobs")?)?, ["b"]);
    Ok(())
}

#[test]
fn a_call_that_waited_for_a_sync_goes_on_to_wait_for_its_own_write() -> Test {
    let rig = Rig::new(no_backoff())?;
    rig.disk.hold_syncs();
    leave_pending(pin!(rig.jobs.enqueue_async("job")), Waker::noop());
    assert!(rig.disk.wait_for_held_sync(PATIENCE));
    // The lease is too late for the write that went before this sync.
    let (mut call, waker) = (pin!(rig.jobs.lease_async()), waker(|| ()));
    leave_pending(call.as_mut(), &waker);
    rig.disk.release_syncs();
    eventually(|| call.as_mut().poll(&mut Context::from_waker(&waker)).is_ready());
    Ok(())
}

#[test]
fn a_call_that_is_polled_again_and_again_waits_in_line_once() -> Test {
    #[derive(Default)]
    struct Count(AtomicUsize);
    impl Wake for Count {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, SeqCst);
        }
    }
    let rig = threadless()?;
    rig.jobs.enqueue("first")?;
    let count = Arc::new(Count::default());
    let waker = Waker::from(count.clone());
    let (mut lease, mut enqueue) =
        (pin!(rig.jobs.lease_async()), pin!(rig.jobs.enqueue_async("b")));
    for _ in 0..100 {
        leave_pending(lease.as_mut(), &waker);
        leave_pending(enqueue.as_mut(), &waker);
    }
    do_chores(&rig.store);
    assert_eq!(count.0.load(SeqCst), 2);
    Ok(())
}

//! Opening a real directory: the lock, and who may read the files.

mod common;

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    process::Command,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use common::*;
use walq::{Error, Options, Store};

fn at_once() -> Options {
    Options::new().lock_timeout(Duration::ZERO)
}

#[test]
fn a_live_owner_gives_locked_after_two_seconds_and_a_killed_one_does_not() -> Test {
    if let Some(dir) = child_store() {
        let _store = Store::open(dir)?;
        say("open");
        return Ok(std::io::stdin().read_line(&mut String::new()).map(drop)?);
    }
    let dir = tempfile::tempdir()?;
    let (mut owner, mut said) = spawn_child(dir.path())?;
    assert_eq!(said.next().as_deref(), Some("open"));

    let started = Instant::now();
    let error = Store::open(dir.path()).err().ok_or("it opened")?;
    assert!(started.elapsed() >= 2 * SECOND);
    assert!(matches!(error, Error::Locked { pid, .. } if pid == Some(owner.id())), "{error:?}");
    assert!(error.to_string().contains(&owner.id().to_string()));

    owner.kill()?;
    owner.wait()?;
    at_once().open(dir.path())?;
    Ok(())
}

#[test]
fn a_store_reopens_at_once_while_another_thread_spawns_processes() -> Test {
    let (dir, done) = (tempfile::tempdir()?, AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                assert!(Command::new("true").status().is_ok());
            }
        });
        let reopened = (0..100).try_for_each(|_| at_once().open(dir.path())?.close());
        done.store(true, Ordering::Relaxed);
        Ok(reopened?)
    })
}

#[test]
fn dropping_the_last_handle_closes_the_store_even_with_a_lease_out() -> Test {
    let dir = tempfile::tempdir()?;
    let jobs = Store::open(dir.path())?.queue("jobs")?;
    jobs.enqueue("job")?;
    let _lease = take(&jobs);
    assert_err!(at_once().open(dir.path()), Error::Locked { .. });
    drop(jobs);
    assert_eq!(take(&at_once().open(dir.path())?.queue("jobs")?).attempt(), 1);
    Ok(())
}

#[test]
fn only_the_owner_may_read_a_store_or_its_backup() -> Test {
    let parent = tempfile::tempdir()?;
    let dirs = [parent.path().join("deep/store"), parent.path().join("backup")];
    let store = Store::open(&dirs[0])?;
    store.queue("jobs")?.enqueue("secret")?;
    store.checkpoint()?;
    store.backup(&dirs[1])?;
    store.close()?;
    for dir in dirs {
        assert_eq!(fs::metadata(&dir)?.permissions().mode() & 0o077, 0);
        for entry in fs::read_dir(dir)? {
            assert_eq!(entry?.metadata()?.permissions().mode() & 0o077, 0);
        }
    }
    Ok(())
}

#[test]
fn a_mistyped_path_is_an_error_when_creating_is_off() -> Test {
    let parent = tempfile::tempdir()?;
    for dir in [&parent.path().join("missing"), parent.path()] {
        assert_err!(Options::new().create(false).open(dir), Error::NoStore { .. });
        assert_err!(Options::new().verify(dir), Error::NoStore { .. });
    }
    assert_eq!(fs::read_dir(parent.path())?.count(), 0);
    Ok(())
}

//! What commands do only on a terminal.

use std::{
    fs::File,
    io::{Read, Write},
};

use rustix::{
    fs::{Mode, OFlags},
    pty::{self, OpenptFlags},
};
use serde_json::json;
use walq::Store;

use crate::fixture::{Fixture, Process, column};

/// The user's side of a new terminal, and the command's.
fn terminal() -> (File, File) {
    let user = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY).unwrap();
    pty::grantpt(&user).unwrap();
    pty::unlockpt(&user).unwrap();
    let name = pty::ptsname(&user, Vec::new()).unwrap();
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
    (user.into(), rustix::fs::open(name, flags, Mode::empty()).unwrap().into())
}

fn read_until(user: &mut File, end: &str) -> String {
    let (mut seen, mut byte) = (Vec::new(), [0]);
    while !seen.ends_with(end.as_bytes()) {
        user.read_exact(&mut byte).unwrap();
        seen.extend(byte);
    }
    String::from_utf8(seen).unwrap()
}

/// Runs a command, and says yes to its question after `meanwhile`. Gives its output.
fn confirmed(walq: &Fixture, line: &str, meanwhile: impl FnOnce()) -> String {
    let (mut user, tty) = terminal();
    let process = Process::start(walq.command(line).stdin(tty.try_clone().unwrap()).stderr(tty));
    read_until(&mut user, "[y/N] ");
    meanwhile();
    user.write_all(b"y\n").unwrap();
    process.finish().ok()
}

#[test]
fn a_confirmed_purge_deletes_only_the_messages_that_it_counted() {
    let walq = Fixture::new();
    let leaver = walq.ok("enqueue jobs leaves");
    walq.ok("enqueue jobs stays");
    let count = confirmed(&walq, "purge jobs", || {
        walq.ok(&format!("cancel {leaver}"));
        walq.ok("enqueue jobs newcomer");
    });
    assert_eq!(count, "1");
    assert_eq!(column(&walq.json("list jobs"), "body"), json!(["newcomer"]));
}

#[test]
fn a_confirmed_purge_of_nothing_deletes_nothing() {
    let walq = Fixture::new();
    walq.ok("declare jobs");
    assert_eq!(confirmed(&walq, "dead purge jobs", || drop(walq.bury("jobs", "a", "late"))), "0");
    assert_eq!(walq.counts("jobs"), [0, 0, 0, 0, 1]);
}

#[test]
fn a_question_leaves_the_store_free() {
    let walq = Fixture::new();
    for line in ["purge jobs", "delete jobs"] {
        walq.ok("enqueue jobs x");
        assert_eq!(confirmed(&walq, line, || drop(Store::open(&walq.store).unwrap())), "1");
    }
}

#[test]
fn metrics_show_a_queues_name_as_text() {
    let walq = Fixture::new();
    walq.ok("declare a\u{1b}[2Jz");
    let (mut user, tty) = terminal();
    let _process = Process::start(walq.command("stats --prometheus").stdout(tty));
    assert!(read_until(&mut user, "[2Jz").ends_with(r"a\u{1b}[2Jz"));
}

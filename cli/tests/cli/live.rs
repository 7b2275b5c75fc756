//! Commands beside an application, and beside each other.

use std::{
    collections::BTreeSet,
    fs,
    os::unix::fs::{MetadataExt, chown},
};

use rustix::process::Signal;
use walq::Store;

use crate::fixture::{Fixture, Process};

#[test]
fn a_holder_without_a_socket_is_named_with_the_line_to_add() {
    let walq = Fixture::new();
    let _store = Store::open(&walq.store).unwrap();
    walq.run("stats --lock-timeout 50ms")
        .fails(1, &format!("process {}", std::process::id()))
        .fails(1, "let _admin = walq_admin::serve(&store)?;");
}

#[test]
fn many_commands_run_side_by_side_and_each_change_happens_once() {
    let walq = Fixture::new();
    let commands: Vec<_> = (0..40).map(|n| walq.start(&format!("enqueue jobs {n}"))).collect();
    let ids: BTreeSet<_> = commands.into_iter().map(|command| command.finish().ok()).collect();
    assert_eq!(ids.len(), 40);
    assert_eq!(walq.counts("jobs")[0], 40);
}

#[test]
fn a_stream_goes_on_when_its_holder_leaves_or_is_killed() {
    let walq = Fixture::new();
    let application = walq.hold();
    let mut streams = [0; 2].map(|_| walq.start("enqueue jobs --lines"));
    let send = |stream: &mut Process| {
        stream.send("x\n");
        stream.line()
    };
    streams.iter_mut().for_each(|stream| drop(send(stream)));
    drop(application);
    streams.iter_mut().for_each(|stream| drop(send(stream)));
    let [holder, mut other] = streams;
    drop(holder);
    send(&mut other);
    assert_eq!(walq.counts("jobs")[0], 5);
    other.finish().ok();
}

#[test]
fn a_listing_goes_on_where_it_was_when_its_holder_leaves() {
    for line in
        ["list jobs --json", "list jobs --limit 15000 --json", "export", "dead list dead --json"]
    {
        let walq = Fixture::new();
        let (admin, store) = walq.hold();
        store.queue("jobs").unwrap().enqueue_batch(vec!["x"; 20_000]).unwrap();
        let dead = store.queue("dead").unwrap();
        dead.enqueue_batch(vec!["x"; 20_000]).unwrap();
        // They die at one time, and against the order of their ids.
        let leases = dead.try_lease_batch(20_000).unwrap();
        let tokens = leases.iter().rev().map(walq::Lease::token);
        store.settle(tokens, walq::Outcome::Reject("no".into())).unwrap();
        let whole = walq.ok(line);

        let mut listing = walq.start(line);
        let first = listing.line();
        drop(admin);
        store.close().unwrap();
        assert!(format!("{first}\n{}", listing.finish().ok()) == whole, "{line}");
    }
}

#[test]
fn watchers_never_keep_the_application_from_starting() {
    let walq = Fixture::new();
    walq.ok("enqueue jobs before");
    let mut stats = walq.start("stats --watch --interval 100ms --json");
    let mut log = walq.start("log --follow --json");
    let mut sees = |ready: u32| {
        while !stats.line().contains(&format!("\"ready\":{ready}")) {}
        while !log.line().contains("enqueued") {}
    };
    sees(1);
    for ready in [2, 3] {
        let (_admin, store) = walq.hold();
        store.queue("jobs").unwrap().enqueue("during").unwrap();
        sees(ready);
    }
    walq.ok("enqueue jobs after --key last");
    assert!(log.line().contains("last"), "a transition was printed twice");
}

#[test]
fn an_interrupted_stream_closes_the_store_and_says_so() {
    let walq = Fixture::new();
    let mut stream = walq.start("enqueue jobs --lines");
    stream.send("x\n");
    stream.line();
    stream.signal(Signal::INT);
    let _still_open = stream.child.stdin.take();
    stream.finish().fails(1, "interrupted");
    assert!(!walq.store.join("admin.sock").exists());
}

#[test]
fn an_interrupted_stream_enqueues_exactly_the_lines_that_it_took() {
    const LINES: usize = 20_000;
    let walq = Fixture::new();
    let path = walq.dir.path().join("input");
    let line = |number| format!("{number:0998}\n");
    fs::write(&path, (0..LINES).map(line).collect::<String>()).unwrap();
    let input = fs::File::open(path).unwrap();
    let mut command = walq.command("enqueue jobs --lines --json");
    let mut stream = Process::start(command.stdin(input.try_clone().unwrap()));
    stream.line();
    stream.signal(Signal::TERM);
    stream.finish();
    let enqueued = walq.counts("jobs")[0] as usize;
    // The two processes share the position in the file.
    let rest = std::io::read_to_string(input).unwrap();
    assert_eq!(rest.len(), (LINES - enqueued) * line(0).len());
}

#[test]
fn an_interrupted_stream_leaves_out_a_line_that_never_ends() {
    let walq = Fixture::new();
    let mut stream = walq.start("enqueue jobs --lines");
    stream.send("whole\nfragm");
    stream.line();
    stream.signal(Signal::INT);
    let _still_open = stream.child.stdin.take();
    stream.finish().fails(1, "within line 2");
    assert_eq!(walq.counts("jobs"), [1, 0, 0, 0, 0]);
}

#[test]
fn lease_takes_no_more_than_were_ready_when_it_began() {
    let walq = Fixture::new();
    walq.feed("enqueue jobs --lines", format!("{}\n", "x".repeat(1000)).repeat(600)).ok();
    let mut lease = walq.start("lease jobs -n 5000");
    let first = lease.line();
    walq.feed("release", first).ok();
    assert_eq!(1 + lease.finish().ok().lines().count(), 600);
}

#[test]
fn a_long_store_path_works() {
    let mut walq = Fixture::new();
    walq.store = walq.store.join("d".repeat(200)).join("e".repeat(200));
    let _application = walq.hold();
    walq.ok("enqueue jobs x");
    assert_eq!(walq.counts("jobs")[0], 1);
}

#[test]
fn every_file_is_the_owners_alone_even_if_root_made_it() {
    let walq = Fixture::new();
    fs::create_dir(&walq.store).unwrap();
    if rustix::process::geteuid().is_root() {
        chown(&walq.store, Some(12345), Some(12345)).unwrap();
    }
    let mut stream = walq.start("enqueue jobs --lines");
    stream.send("x\n");
    stream.line();
    walq.run("history --keep 1d");
    assert!(walq.store.join("admin.sock").exists());
    let owner = walq.store.metadata().unwrap().uid();
    for entry in walq.store.read_dir().unwrap().map(Result::unwrap) {
        let Ok(metadata) = entry.metadata() else { continue };
        assert_eq!((metadata.uid(), metadata.mode() & 0o077), (owner, 0), "{entry:?}");
    }
}

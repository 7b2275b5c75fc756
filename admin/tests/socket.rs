//! The socket, against clients and holders that misbehave.

#![allow(clippy::unwrap_used)]

use std::{
    io::{Read, Write},
    os::unix::net::{UnixListener, UnixStream},
    path::Path,
    sync::mpsc,
    thread,
};

use walq::Store;
use walq_admin::{Client, Draft, Error, Opener, Record, Request, Selection, Sent, Stats};

fn enqueue(client: &mut Client) -> Result<Vec<Sent>, Error> {
    client.call(Request::Enqueue("jobs".into(), Draft::default(), vec![b"x".to_vec()]))
}

fn ready(client: &mut Client) -> u64 {
    client.call::<Stats>(Request::Stats(Some("jobs".into()))).unwrap().queues[0].ready
}

/// A connection that has returned the holder's own greeting.
fn greeted(store: &Path) -> UnixStream {
    let mut stream = UnixStream::connect(store.join("admin.sock")).unwrap();
    let mut greeting = [0; 8];
    stream.read_exact(&mut greeting).unwrap();
    stream.write_all(&greeting).unwrap();
    stream
}

/// Stands in for a holder: greets one client, and dies as its request arrives.
fn dying_holder(path: &Path, greeting: &'static [u8]) -> thread::JoinHandle<()> {
    let store = Store::open(path).unwrap();
    store.queue("jobs").unwrap();
    let listener = UnixListener::bind(path.join("admin.sock")).unwrap();
    thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        stream.write_all(greeting).unwrap();
        let _ = stream.read_exact(&mut [0; 9]);
        drop((listener, store));
    })
}

#[test]
fn confused_clients_are_dropped_and_cost_the_others_nothing() {
    let dir = tempfile::tempdir().unwrap();
    let store = Store::open(dir.path()).unwrap();
    let _admin = walq_admin::serve(&store).unwrap();
    let mut stranger = UnixStream::connect(dir.path().join("admin.sock")).unwrap();
    stranger.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    let mut dropped = vec![stranger];
    for frame in [
        &[255; 4][..],
        &[0; 4],
        &[2, 0, 0, 0, 250, 250],
        &[10, 0, 0, 0, 0, 253, 9, 9, 9, 9, 9, 9, 9, 9],
    ] {
        let mut stream = greeted(dir.path());
        stream.write_all(frame).unwrap();
        dropped.push(stream);
    }
    let mut unfinished = greeted(dir.path());
    unfinished.write_all(&[0, 0, 0, 32, 1]).unwrap();

    for mut stream in dropped {
        let mut said = Vec::new();
        let _ = stream.read_to_end(&mut said);
        assert!(said.len() <= 8, "more than a greeting came back");
    }
    let mut client = Client::new(Opener::new(dir.path()));
    enqueue(&mut client).unwrap();
    assert_eq!(ready(&mut client), 1);
}

#[test]
fn a_client_that_stops_reading_holds_up_neither_the_queue_nor_its_closing() {
    let dir = tempfile::tempdir().unwrap();
    let store = Store::open(dir.path()).unwrap();
    let admin = walq_admin::serve(&store).unwrap();
    let jobs = store.queue("jobs").unwrap();
    jobs.enqueue_batch(vec![[0; 1000]; 10_000]).unwrap();
    let (reading, started) = mpsc::channel();
    let (release, stuck) = mpsc::channel::<()>();
    let mut client = Client::new(Opener::new(dir.path()));
    let listing = thread::spawn(move || {
        let list = Request::List(Selection { queue: "jobs".into(), ..Selection::default() });
        client.stream(list, |_: Vec<Record>| {
            let _ = (reading.send(()), stuck.recv());
            Ok::<_, Error>(())
        })
    });
    started.recv().unwrap();

    while jobs.stats().ready > 0 {
        jobs.ack_batch(jobs.try_lease_batch(10_000).unwrap()).unwrap();
    }
    store.checkpoint().unwrap();
    drop(admin);
    store.close().unwrap();
    drop(release);
    listing.join().unwrap().unwrap();
}

#[test]
fn a_change_whose_holder_dies_is_not_repeated() {
    let dir = tempfile::tempdir().unwrap();
    let holder = dying_holder(dir.path(), b"walqadm\x01");
    let mut client = Client::new(Opener::new(dir.path()));
    assert!(matches!(enqueue(&mut client), Err(Error::OutcomeUnknown)));
    holder.join().unwrap();
    assert_eq!(ready(&mut client), 0);
}

#[test]
fn a_question_whose_holder_dies_is_asked_again() {
    let dir = tempfile::tempdir().unwrap();
    let holder = dying_holder(dir.path(), b"walqadm\x01");
    assert_eq!(ready(&mut Client::new(Opener::new(dir.path()))), 0);
    holder.join().unwrap();
}

#[test]
fn a_holder_of_another_version_is_sent_nothing() {
    let dir = tempfile::tempdir().unwrap();
    let _store = Store::open(dir.path()).unwrap();
    let listener = UnixListener::bind(dir.path().join("admin.sock")).unwrap();
    let holder = thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        stream.write_all(b"walqadm\xff").unwrap();
        std::io::copy(&mut stream, &mut std::io::sink()).unwrap()
    });
    let opener = Opener { lock_timeout: std::time::Duration::ZERO, ..Opener::new(dir.path()) };
    let error = enqueue(&mut Client::new(opener)).unwrap_err();
    assert!(error.to_string().contains("another version"), "{error}");
    assert_eq!(holder.join().unwrap(), 8);
}

#[test]
fn a_guard_that_outlives_its_store_leaves_the_next_holder_alone() {
    let dir = tempfile::tempdir().unwrap();
    let store = Store::open(dir.path()).unwrap();
    let admin = walq_admin::serve(&store).unwrap();
    let mut client = Client::new(Opener::new(dir.path()));
    enqueue(&mut client).unwrap();
    store.close().unwrap();
    enqueue(&mut client).unwrap();
    drop(admin);
    assert_eq!(ready(&mut Client::new(Opener::new(dir.path()))), 2);
}

#[test]
fn clients_past_the_limit_are_turned_away_until_others_leave() {
    let dir = tempfile::tempdir().unwrap();
    let store = Store::open(dir.path()).unwrap();
    let _admin = walq_admin::serve(&store).unwrap();
    let crowd: Vec<_> = (0..128).map(|_| greeted(dir.path())).collect();
    let mut client = Client::new(Opener::new(dir.path()));
    let error = enqueue(&mut client).unwrap_err();
    assert!(error.to_string().contains("too many clients"), "{error}");
    drop(crowd);
    enqueue(&mut client).unwrap();
}

//! A server on a socket: its timers, odd clocks, and stopping it.

mod common;

use std::io::{Read, Write};
use std::net::TcpStream;
use std::thread;
use std::time::Duration;

use amq_protocol::frame::{AMQPFrame, parse_frame};
use amq_protocol::protocol::{AMQPClass, basic, channel, queue};
use amq_protocol::types::{AMQPValue, FieldTable};
use common::{encode, login, method, store, store_on};
use walq::sim::SimDisk;
use walq::{ManualClock, Options, QueueConfig, Store};
use walq_amqp::{Server, ServerOptions};

const HOUR: Duration = Duration::from_secs(3600);

/// A guest on a socket, with channel 1 open.
struct Guest(TcpStream);

impl Guest {
    fn of(server: &Server) -> Self {
        let stream = TcpStream::connect(server.address()).expect("the server listens");
        stream.set_read_timeout(Some(Duration::from_secs(30))).expect("a valid timeout");
        let mut guest = Self(stream);
        guest.send(&login("guest", "guest"));
        while !matches!(guest.next_method(), AMQPClass::Channel(_)) {}
        guest
    }

    fn send(&mut self, frames: &[u8]) {
        self.0.write_all(frames).expect("the server reads");
    }

    fn next_method(&mut self) -> AMQPClass {
        let mut bytes = Vec::new();
        loop {
            let mut byte = [0];
            self.0.read_exact(&mut byte).expect("the server answers");
            bytes.extend(byte);
            match parse_frame(&bytes[..]) {
                Ok((_, AMQPFrame::Method(_, method))) => return method,
                Ok(_) => bytes.clear(),
                Err(_) => {}
            }
        }
    }

    fn declare_expiring(&mut self, name: &str, expires: i32) {
        let mut arguments = FieldTable::default();
        arguments.insert("x-expires".into(), AMQPValue::LongInt(expires));
        self.ask(&method!(1, Queue, queue::Declare { queue: name, arguments: arguments }));
    }

    /// Once two queues have expired in turn, a whole sweep has run.
    fn await_sweep(&mut self, store: &Store, expires: i32) {
        for _ in 0..2 {
            self.declare_expiring("fleeting", expires);
            let mut polls = (0..3000).inspect(|_| thread::sleep(Duration::from_millis(10)));
            assert!(polls.any(|_| store.find_queue("fleeting").is_err()));
        }
    }

    fn ask(&mut self, request: &[u8]) -> AMQPClass {
        self.send(request);
        self.next_method()
    }
}

/// A served store with one message in `q`.
fn served_on(clock: &ManualClock, lease_time: Duration) -> (Store, Server) {
    let options = Options::new().disk(SimDisk::new(0)).clock(clock.clone());
    let store = options.open("store").expect("the store opens");
    let queue = store.declare("q", QueueConfig::new().lease_time(lease_time));
    queue.and_then(|queue| queue.enqueue("m")).expect("the store works");
    let server = ServerOptions::new().start(&store, "127.0.0.1:0").expect("the server starts");
    (store, server)
}

#[test]
fn client_that_never_finishes_the_handshake_is_dropped() {
    let options = ServerOptions::new().handshake_timeout(Duration::from_millis(50));
    let server = options.start(&store(), "127.0.0.1:0").unwrap();
    let mut client = TcpStream::connect(server.address()).unwrap();
    client.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
    client.write_all(b"AMQP").unwrap();
    assert_eq!(client.read(&mut [0]).unwrap(), 0);
}

#[test]
fn clients_are_accepted_while_a_change_to_a_queue_waits_for_the_disk() {
    let (disk, patience) = (SimDisk::new(0), Duration::from_secs(30));
    let store = store_on(&disk);
    let server = ServerOptions::new().start(&store, "127.0.0.1:0").unwrap();
    disk.hold_syncs();
    let mut first = TcpStream::connect(server.address()).unwrap();
    let delete = method!(1, Queue, queue::Delete { queue: "q" });
    first.write_all(&[login("guest", "guest"), delete].concat()).unwrap();
    let held = disk.wait_for_held_sync(patience);
    let greeted = (0..2).try_for_each(|_| {
        let mut next = TcpStream::connect(server.address())?;
        next.set_read_timeout(Some(patience))?;
        next.write_all(b"AMQP\0\0\x09\x01")?;
        next.read_exact(&mut [0])
    });
    disk.release_syncs();
    assert!(held && greeted.is_ok(), "{held}, {greeted:?}");
}

#[test]
fn a_step_of_the_clock_does_not_time_out_a_delivery() {
    let clock = ManualClock::new();
    let (store, server) = served_on(&clock, HOUR);
    let mut guest = Guest::of(&server);
    guest.ask(&method!(1, Basic, basic::Get { queue: "q" }));
    clock.set_wall(clock.now() + 2 * HOUR);
    // A turn looks at the deadlines only after it has answered.
    let qos = method!(1, Basic, basic::Qos {});
    for request in [qos.clone(), [method!(1, Basic, basic::Ack { multiple: true }), qos].concat()] {
        let reply = guest.ask(&request);
        assert!(matches!(reply, AMQPClass::Basic(basic::AMQPMethod::QosOk(_))), "{reply:?}");
    }
    assert_eq!(store.queue("q").unwrap().stats().totals.acked, 1);
}

#[test]
fn a_delivery_times_out_though_the_clock_steps_back() {
    let clock = ManualClock::new();
    let (_store, server) = served_on(&clock, Duration::from_millis(200));
    let mut guest = Guest::of(&server);
    guest.ask(&method!(1, Basic, basic::Get { queue: "q" }));
    clock.set_wall(clock.now() - HOUR);
    clock.advance(Duration::from_millis(200));
    let notice = guest.next_method();
    assert!(matches!(notice, AMQPClass::Channel(channel::AMQPMethod::Close(_))), "{notice:?}");
}

#[test]
fn a_step_of_the_clock_does_not_expire_a_queue() {
    let clock = ManualClock::new();
    let (store, server) = served_on(&clock, HOUR);
    let mut guest = Guest::of(&server);
    guest.declare_expiring("lasting", 3_600_000);
    clock.set_wall(clock.now() + 2 * HOUR);
    guest.await_sweep(&store, 1);
    assert!(store.find_queue("lasting").is_ok());
}

#[test]
fn a_queue_that_a_worker_consumes_does_not_expire() {
    let (store, server) = served_on(&ManualClock::new(), HOUR);
    let mut guest = Guest::of(&server);
    guest.declare_expiring("worked", 1000);
    let _consumer = store.find_queue("worked").unwrap().consumer("worker", 1).unwrap();
    guest.await_sweep(&store, 1000);
    assert!(store.find_queue("worked").is_ok());
}

#[test]
fn a_client_that_is_behind_still_hears_why_the_server_stopped() {
    let (store, server) = served_on(&ManualClock::new(), HOUR);
    let queue = store.queue("large").unwrap();
    queue.enqueue(vec![0; 16 << 20]).unwrap();
    let mut guest = Guest::of(&server);
    guest.ask(&method!(1, Basic, basic::Get { queue: "large" }));
    let stopping = thread::spawn(move || drop(server));
    // The delivery goes back when the connection learns of the stop.
    drop(queue.lease().unwrap());
    let mut rest = Vec::new();
    // In small reads, so that the server has to wait for room.
    while (&guest.0).take(512).read_to_end(&mut rest).unwrap() > 0 {}
    assert!(String::from_utf8_lossy(&rest[rest.len() - 100..]).contains("'shutdown'"));
    stopping.join().unwrap();
}

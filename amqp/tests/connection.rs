//! What no well-behaved client library would send, logins from other machines, and odd clocks.

use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr, TcpStream};
use std::thread;
use std::time::Duration;

use amq_protocol::frame::{AMQPContentHeader, AMQPFrame, gen_frame, parse_frame};
use amq_protocol::protocol::{
    AMQPClass, BasicProperties, basic, channel, confirm, connection, queue, tx,
};
use amq_protocol::types::{AMQPValue, FieldTable};
use walq::sim::{Fault, Op, SimDisk};
use walq::{ManualClock, Options, QueueConfig, Store};
use walq_amqp::{Server, ServerOptions, Users};

const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
const HOUR: Duration = Duration::from_secs(3600);

macro_rules! method {
    ($channel:expr, $class:ident, $module:ident::$name:ident { $($field:ident: $value:expr),* }) => {{
        #[allow(clippy::needless_update)]
        let method = $module::$name { $($field: $value.into(),)* ..Default::default() };
        encode(AMQPFrame::Method($channel, AMQPClass::$class($module::AMQPMethod::$name(method))))
    }};
}

fn encode(frame: AMQPFrame) -> Vec<u8> {
    gen_frame(&frame)(Vec::new().into()).expect("a valid frame").write
}

fn store_on(disk: &SimDisk) -> Store {
    let store = Options::new().disk(disk.clone()).open("store").expect("the store opens");
    store.queue("q").expect("the queue is made");
    store
}

fn store() -> Store {
    store_on(&SimDisk::new(0))
}

fn login(user: &str, password: &str) -> Vec<u8> {
    let response = format!("\0{user}\0{password}");
    [
        b"AMQP\0\0\x09\x01".to_vec(),
        method!(0, Connection, connection::StartOk { mechanism: "PLAIN", response: response }),
        method!(0, Connection, connection::TuneOk {}),
        method!(0, Connection, connection::Open { virtual_host: "/" }),
        method!(1, Channel, channel::Open {}),
    ]
    .concat()
}

fn publish_header(channel: u16, body_size: u64) -> Vec<u8> {
    let properties = BasicProperties::default();
    let header = AMQPContentHeader { class_id: basic::CLASS_ID, body_size, properties };
    let publish = method!(channel, Basic, basic::Publish { routing_key: "q" });
    [publish, encode(AMQPFrame::Header(channel, header))].concat()
}

fn publish(body: &[u8]) -> Vec<u8> {
    [publish_header(1, body.len() as u64), encode(AMQPFrame::Body(1, body.into()))].concat()
}

fn frames(mut bytes: &[u8]) -> Vec<AMQPFrame> {
    let mut frames = Vec::new();
    while !bytes.is_empty() {
        let (rest, frame) = parse_frame(bytes).expect("the server sends only valid frames");
        frames.push(frame);
        bytes = rest;
    }
    frames
}

/// The replies to a guest who logs in, opens channel 1 and sends `input`.
fn replies(store: &Store, input: &[Vec<u8>]) -> Vec<AMQPFrame> {
    let input = [login("guest", "guest"), input.concat()].concat();
    frames(&ServerOptions::new().converse(store, LOOPBACK, &input).expect("the store works"))
}

fn close_code(replies: &[AMQPFrame]) -> Option<u16> {
    replies.iter().find_map(|frame| match frame {
        AMQPFrame::Method(_, AMQPClass::Connection(connection::AMQPMethod::Close(close))) => {
            Some(close.reply_code)
        }
        _ => None,
    })
}

fn confirmed(replies: &[AMQPFrame]) -> u64 {
    let tags = replies.iter().filter_map(|frame| match frame {
        AMQPFrame::Method(_, AMQPClass::Basic(basic::AMQPMethod::Ack(ack))) => {
            Some(ack.delivery_tag)
        }
        _ => None,
    });
    tags.max().unwrap_or(0)
}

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
fn guest_logs_in_only_from_loopback_and_configured_users_from_anywhere() {
    let options = ServerOptions::new().users(Users::new().user("app", "secret"));
    for (user, password, peer, refusal) in [
        ("guest", "guest", "127.0.0.1", None),
        ("guest", "guest", "::1", None),
        ("guest", "guest", "::ffff:127.0.0.1", None),
        ("guest", "guest", "192.0.2.1", Some(403)),
        ("guest", "guest", "::ffff:192.0.2.1", Some(403)),
        ("guest", "guest", "2001:db8::1", Some(403)),
        ("app", "secret", "192.0.2.1", None),
        ("app", "", "192.0.2.1", Some(403)),
        ("app", "secrets", "127.0.0.1", Some(403)),
    ] {
        let (store, input) = (store(), [login(user, password), publish(b"m")].concat());
        let replies = options.converse(&store, peer.parse().unwrap(), &input).unwrap();
        assert_eq!(close_code(&frames(&replies)), refusal, "{user} from {peer}");
        assert_eq!(store.queue("q").unwrap().stats().ready, u64::from(refusal.is_none()));
    }
}

#[test]
fn another_protocol_is_told_which_one_is_spoken() {
    let replies = ServerOptions::new().converse(&store(), LOOPBACK, b"GET / HTTP/1.1\r\n\r\n");
    assert_eq!(replies.unwrap(), b"AMQP\0\0\x09\x01");
}

#[test]
fn broken_framing_closes_the_connection_with_its_code() {
    let mut nested = Vec::new();
    for _ in 0..1000 {
        nested = [&b"\x01kF"[..], &(nested.len() as u32).to_be_bytes(), &nested].concat();
    }
    let declare =
        [&b"\0\x32\0\x0a\0\0\x01q\0"[..], &(nested.len() as u32).to_be_bytes(), &nested].concat();
    let deep =
        [&b"\x01\0\x01"[..], &(declare.len() as u32).to_be_bytes(), &declare, b"\xce"].concat();
    let body = |bytes: &[u8]| encode(AMQPFrame::Body(1, bytes.into()));

    for (case, input, code) in [
        ("a frame that claims 4 GiB", vec![b"\x03\0\x01\xff\xff\xff\xff".to_vec()], 501),
        ("a wrong end marker", vec![b"\x08\0\0\0\0\0\0\0".to_vec()], 501),
        ("tables nested a thousand deep", vec![deep], 501),
        ("a body longer than announced", vec![publish_header(1, 1), body(b"12")], 501),
        (
            "a NUL in a routing key",
            vec![b"\x01\0\x01\0\0\0\x0a\0\x3c\0\x28\0\0\0\x01\0\0\xce".to_vec()],
            502,
        ),
        ("a body with no publish", vec![body(b"m")], 505),
        ("a method inside a publish", vec![publish_header(1, 1), publish(b"m")], 505),
        ("a channel that is not open", vec![method!(2, Basic, basic::Qos {})], 504),
        ("a channel opened twice", vec![method!(1, Channel, channel::Open {})], 504),
        ("a channel past the limit", vec![method!(2048, Channel, channel::Open {})], 530),
        ("a method only servers send", vec![method!(1, Basic, basic::QosOk {})], 503),
        ("immediate", vec![method!(1, Basic, basic::Publish { immediate: true })], 540),
    ] {
        let store = store();
        assert_eq!(close_code(&replies(&store, &input)), Some(code), "{case}");
        assert_eq!(store.queue("q").unwrap().stats().ready, 0, "{case}");
    }
}

#[test]
fn message_with_a_nul_in_its_names_is_delivered_all_the_same() {
    let store = store();
    store.declare_exchange("x\0", walq::ExchangeKind::Fanout).unwrap();
    store.bind("x\0", "q", "").unwrap();
    store.publish("x\0", "k\0", walq::Message::new("m").key("k\0").header("h\0", "v")).unwrap();
    let replies = replies(&store, &[method!(1, Basic, basic::Get { queue: "q" })]);
    assert_eq!(replies.last(), Some(&AMQPFrame::Body(1, b"m".into())));
}

#[test]
fn publishes_that_are_never_committed_are_bounded() {
    let mut input = vec![publish(&[0; 100_000]); 1400];
    input.insert(0, method!(1, Tx, tx::Select {}));
    assert_eq!(close_code(&replies(&store(), &input)), Some(506));
}

#[test]
fn consumers_are_limited_over_all_channels_and_a_closed_channel_frees_its_share() {
    let consumers = |id: u16| method!(id, Basic, basic::Consume { queue: "q" }).repeat(700);
    let open = |id: u16| [method!(id, Channel, channel::Open {}), consumers(id)].concat();
    let close = method!(2, Channel, channel::Close {});
    assert_eq!(close_code(&replies(&store(), &[consumers(1), open(2), open(3)])), Some(530));
    assert_eq!(close_code(&replies(&store(), &[consumers(1), open(2), close, open(3)])), None);
}

#[test]
fn one_ack_settles_all_that_a_connection_can_hold() {
    let store = store();
    let queue = store.queue("q").unwrap();
    let mut backlog = store.transaction();
    for _ in 0..66_000 {
        backlog.enqueue(&queue, "");
    }
    backlog.commit().unwrap();
    let input = [
        method!(1, Basic, basic::Consume { queue: "q" }).repeat(2),
        // Enough turns to deliver everything.
        encode(AMQPFrame::Heartbeat).repeat(1000),
        method!(1, Basic, basic::Ack { multiple: true }),
    ];
    assert_eq!(close_code(&replies(&store, &input)), None);
    assert_eq!(queue.stats().totals.acked, 65_535);
}

#[test]
fn damaged_conversations_get_valid_replies_and_leave_nothing_leased() {
    let conversation = [
        method!(1, Confirm, confirm::Select {}),
        method!(1, Queue, queue::Declare { auto_delete: true }),
        method!(1, Queue, queue::Bind { exchange: "amq.topic", routing_key: "#" }),
        publish(b"first"),
        publish(b"second"),
        method!(1, Basic, basic::Get { queue: "q" }),
        method!(1, Basic, basic::Consume { queue: "q" }),
        method!(1, Basic, basic::Nack { delivery_tag: 1u64 }),
        method!(1, Queue, queue::Delete {}),
    ]
    .concat();
    for seed in 0..500 {
        let (mut random, mut damaged) = (fastrand::Rng::with_seed(seed), conversation.clone());
        for _ in 0..random.usize(1..4) {
            damaged[random.usize(..conversation.len())] = random.u8(..);
        }
        let store = store();
        assert_ne!(close_code(&replies(&store, &[damaged])), Some(541), "seed {seed}");
        assert!(store.queues().iter().all(|queue| queue.stats().leased == 0), "seed {seed}");
    }
}

#[test]
fn confirmed_messages_survive_a_power_cut() {
    let disk = SimDisk::new(0);
    let store = store_on(&disk);
    let mut input = vec![publish(b"m"); 100];
    input.insert(0, method!(1, Confirm, confirm::Select {}));
    assert_eq!(confirmed(&replies(&store, &input)), 100);
    disk.power_cut();
    drop(store);
    assert_eq!(store_on(&disk).queue("q").unwrap().stats().ready, 100);
}

#[test]
fn nothing_is_confirmed_when_the_sync_fails() {
    let disk = SimDisk::new(0);
    let store = store_on(&disk);
    replies(&store, &[]);
    disk.inject(Op::Sync, 0, Fault::Error);
    let replies = replies(&store, &[method!(1, Confirm, confirm::Select {}), publish(b"m")]);
    assert_eq!((confirmed(&replies), close_code(&replies)), (0, Some(541)));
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
fn the_longest_handshake_timeout_is_no_timeout() {
    let options = ServerOptions::new().handshake_timeout(Duration::MAX);
    let replies = options.converse(&store(), LOOPBACK, &login("guest", "guest")).unwrap();
    assert!(matches!(frames(&replies).last(), Some(AMQPFrame::Method(1, _))));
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
    let mut declare = |name: &str, expires: i32| {
        let mut arguments = FieldTable::default();
        arguments.insert("x-expires".into(), AMQPValue::LongInt(expires));
        guest.ask(&method!(1, Queue, queue::Declare { queue: name, arguments: arguments }));
    };
    declare("lasting", 3_600_000);
    clock.set_wall(clock.now() + 2 * HOUR);
    // Once two of these have gone in turn, a whole sweep has seen the new date.
    for _ in 0..2 {
        declare("fleeting", 1);
        clock.advance(Duration::from_millis(1));
        let mut polls = (0..3000).inspect(|_| thread::sleep(Duration::from_millis(10)));
        assert!(polls.any(|_| store.find_queue("fleeting").is_err()));
    }
    assert!(store.find_queue("lasting").is_ok());
}

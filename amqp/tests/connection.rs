//! What no well-behaved client library would send, and logins from other machines.

mod common;

use std::net::{IpAddr, Ipv4Addr};

use amq_protocol::frame::{AMQPContentHeader, AMQPFrame, parse_frame};
use amq_protocol::protocol::{
    AMQPClass, BasicProperties, basic, channel, confirm, connection, queue, tx,
};
use common::{encode, login, method, store, store_on};
use walq::Store;
use walq::sim::{Fault, Op, SimDisk};
use walq_amqp::{ServerOptions, Users};

const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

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
fn another_programs_properties_are_not_taken_for_amqp_ones() {
    let store = store();
    let message = walq::Message::new("m").properties("AMQP bridge, version 2");
    store.queue("q").unwrap().enqueue(message).unwrap();
    let replies = replies(&store, &[method!(1, Basic, basic::Get { queue: "q" })]);
    assert_eq!(replies.last(), Some(&AMQPFrame::Body(1, b"m".into())));
}

#[test]
fn a_queue_that_keeps_dead_letters_is_not_empty() {
    let store = store();
    let queue = store.queue("q").unwrap();
    queue.enqueue("m").unwrap();
    queue.lease().unwrap().reject("look at this").unwrap();
    let delete = [method!(1, Queue, queue::Delete { queue: "q", if_empty: true })];
    replies(&store, &delete);
    assert_eq!(queue.purge_dead(walq::Select::all()).unwrap(), 1);
    replies(&store, &delete);
    assert!(store.find_queue("q").is_err());
}

#[test]
fn the_longest_handshake_timeout_is_no_timeout() {
    let options = ServerOptions::new().handshake_timeout(std::time::Duration::MAX);
    let replies = options.converse(&store(), LOOPBACK, &login("guest", "guest")).unwrap();
    assert!(matches!(frames(&replies).last(), Some(AMQPFrame::Method(1, _))));
}

//! One AMQP connection's input. Whatever it is, the server answers without an internal error and
//! holds no lease once the connection is gone.
#![no_main]

use std::net::Ipv4Addr;

use walq::{Options, sim::SimDisk};
use walq_amqp::ServerOptions;
use walq_fuzz as _;

const CHANNEL_OPEN: &[u8] = b"\0\x14\0\x0a\0";
/// `connection.start-ok` as guest, `tune-ok` and `open`.
const LOGIN: [&[u8]; 3] = [
    b"\0\x0a\0\x0b\0\0\0\0\x05PLAIN\0\0\0\x0c\0guest\0guest\0",
    b"\0\x0a\0\x1f\0\0\0\0\0\0\0\0",
    b"\0\x0a\0\x28\x01/\0\0",
];
/// Valid methods for the fuzzer to put in order and to damage.
const METHODS: [&[u8]; 21] = [
    CHANNEL_OPEN,
    b"\0\x14\0\x28\0\xc8\0\0\0\0\0",               // channel.close
    b"\0\x14\0\x29",                               // channel.close-ok
    b"\0\x28\0\x0a\0\0\x01x\x05topic\x04\0\0\0\0", // exchange.declare
    b"\0\x28\0\x14\0\0\x01x\0",                    // exchange.delete
    b"\0\x32\0\x0a\0\0\x01r\x08\0\0\0\x0f\x0cx-max-lengthb\x01", // queue.declare
    b"\0\x32\0\x14\0\0\x01q\x01x\x01#\0\0\0\0\0",  // queue.bind
    b"\0\x32\0\x1e\0\0\x01q\0",                    // queue.purge
    b"\0\x32\0\x28\0\0\x01q\0",                    // queue.delete
    b"\0\x3c\0\x0a\0\0\0\0\0\x01\x01",             // basic.qos
    b"\0\x3c\0\x14\0\0\x01q\x01c\0\0\0\0\0",       // basic.consume
    b"\0\x3c\0\x1e\x01c\0",                        // basic.cancel
    PUBLISH,
    b"\0\x3c\0\x46\0\0\x01q\0",          // basic.get
    b"\0\x3c\0\x50\0\0\0\0\0\0\0\x01\0", // basic.ack
    b"\0\x3c\0\x6e\x01",                 // basic.recover
    b"\0\x3c\0\x78\0\0\0\0\0\0\0\0\x01", // basic.nack
    b"\0\x55\0\x0a\0",                   // confirm.select
    b"\0\x5a\0\x0a",                     // tx.select
    b"\0\x5a\0\x14",                     // tx.commit
    b"\0\x5a\0\x1e",                     // tx.rollback
];
const PUBLISH: &[u8] = b"\0\x3c\0\x28\0\0\0\x01q\x01";
const CONTENT_HEADER: &[u8] = b"\0\x3c\0\0\0\0\0\0\0\0\0\x01\x10\0\x02";

fn frame(kind: u8, channel: u8, payload: &[u8]) -> Vec<u8> {
    [&[kind, 0, channel][..], &(payload.len() as u32).to_be_bytes(), payload, b"\xce"].concat()
}

/// Random bytes alone would seldom get past the login. So each step of three bytes picks a valid
/// method and may change one of its bytes, and whatever follows a step of 255 is sent as it is.
fn conversation(mut script: &[u8]) -> Vec<u8> {
    if let [255, raw @ ..] = script {
        return raw.to_vec();
    }
    let mut input = b"AMQP\0\0\x09\x01".to_vec();
    input.extend(LOGIN.iter().flat_map(|method| frame(1, 0, method)));
    input.extend(frame(1, 1, CHANNEL_OPEN));
    while let [choice @ ..=254, offset, value, rest @ ..] = script {
        let method = METHODS[usize::from(*choice) % METHODS.len()];
        let mut step = frame(1, 1, method);
        if method == PUBLISH {
            step.extend([frame(2, 1, CONTENT_HEADER), frame(3, 1, b"m")].concat());
        }
        if let Some(byte) = step.get_mut(usize::from(*offset)) {
            *byte = *value;
        }
        input.extend(step);
        script = rest;
    }
    input.extend(script.iter().skip(1));
    input
}

libfuzzer_sys::fuzz_target!(|script: &[u8]| {
    let store = Options::new().disk(SimDisk::new(0)).open("store").unwrap();
    store.queue("q").unwrap().enqueue_batch(["a", "b"]).unwrap();
    let input = conversation(script);
    let replies =
        ServerOptions::new().converse(&store, Ipv4Addr::LOCALHOST.into(), &input).unwrap();

    let internal_error = b"\0\x0a\0\x32\x02\x1d";
    let occurs_in = |bytes: &[u8]| bytes.windows(6).any(|window| window == internal_error);
    assert!(!occurs_in(&replies) || occurs_in(&input), "connection.close with 541");
    assert!(store.queues().iter().all(|queue| queue.stats().leased == 0));
});

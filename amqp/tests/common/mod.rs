//! Stores, and the frames that a client sends.

use amq_protocol::frame::{AMQPFrame, gen_frame};
use amq_protocol::protocol::{AMQPClass, channel, connection};
use walq::sim::SimDisk;
use walq::{Options, Store};

macro_rules! method {
    ($channel:expr, $class:ident, $module:ident::$name:ident { $($field:ident: $value:expr),* }) => {{
        #[allow(clippy::needless_update)]
        let method = $module::$name { $($field: $value.into(),)* ..Default::default() };
        encode(AMQPFrame::Method($channel, AMQPClass::$class($module::AMQPMethod::$name(method))))
    }};
}
pub(crate) use method;

pub fn encode(frame: AMQPFrame) -> Vec<u8> {
    gen_frame(&frame)(Vec::new().into()).expect("a valid frame").write
}

pub fn store_on(disk: &SimDisk) -> Store {
    let store = Options::new().disk(disk.clone()).open("store").expect("the store opens");
    store.queue("q").expect("the queue is made");
    store
}

pub fn store() -> Store {
    store_on(&SimDisk::new(0))
}

pub fn login(user: &str, password: &str) -> Vec<u8> {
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

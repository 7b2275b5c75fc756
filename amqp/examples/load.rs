//! Loads a broker with one confirming publisher and one acking consumer on a quorum queue.
//!
//! Usage: `load ADDRESS IN_FLIGHT MESSAGES`. Prints messages a second. It speaks the protocol
//! itself, so that a client library's cost does not hide the broker's.

use std::error::Error;
use std::io::{BufReader, BufWriter, Read, Write};
use std::net::TcpStream;
use std::time::Instant;

use amq_protocol::frame::{
    AMQPContentHeader, AMQPFrame, ProtocolVersion, frame_len, gen_frame, parse_frame,
};
use amq_protocol::protocol::{
    AMQPClass, BasicProperties, basic, channel, confirm, connection, queue,
};
use amq_protocol::types::{AMQPValue, FieldTable};

type Result<T = ()> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const QUEUE: &str = "load";
const BODY_BYTES: usize = 256;
const PREFETCH: u16 = 512;

fn main() -> Result {
    let [_, address, in_flight, messages] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: load ADDRESS IN_FLIGHT MESSAGES".into());
    };
    let (in_flight, messages) = (in_flight.parse()?, messages.parse()?);
    let (mut publisher, mut consumer) = (Client::connect(address)?, Client::connect(address)?);
    let started = Instant::now();
    let consuming = std::thread::spawn(move || consumer.consume(messages));
    publisher.publish(in_flight, messages)?;
    consuming.join().map_err(|_| "the consumer panicked")??;
    println!("{:.0}", messages as f64 / started.elapsed().as_secs_f64());
    // RabbitMQ can drop the last acks of a connection that closes, which the next run would see.
    let delete = queue::Delete { queue: QUEUE.into(), ..Default::default() };
    publisher.call(1, AMQPClass::Queue(queue::AMQPMethod::Delete(delete)))?;
    publisher.close()
}

/// Incompressible, and different for each message, so the consumer can check content and order.
fn body(number: u64) -> Vec<u8> {
    let mut body = vec![0; BODY_BYTES];
    fastrand::Rng::with_seed(number).fill(&mut body);
    body
}

fn encode(frames: &[AMQPFrame]) -> Result<Vec<u8>> {
    frames.iter().try_fold(Vec::new(), |bytes, frame| Ok(gen_frame(frame)(bytes.into())?.write))
}

struct Client {
    input: BufReader<TcpStream>,
    output: BufWriter<TcpStream>,
    frame: Vec<u8>,
}

impl Client {
    fn connect(address: &str) -> Result<Self> {
        use connection::AMQPMethod;
        let tcp = TcpStream::connect(address)?;
        tcp.set_nodelay(true)?;
        let mut client = Self {
            input: BufReader::with_capacity(1 << 18, tcp.try_clone()?),
            output: BufWriter::with_capacity(1 << 18, tcp),
            frame: Vec::new(),
        };
        client.send(AMQPFrame::ProtocolHeader(ProtocolVersion::amqp_0_9_1()))?;
        client.receive()?;
        let (mechanism, response) = ("PLAIN".into(), "\0guest\0guest".into());
        let login = connection::StartOk { mechanism, response, ..Default::default() };
        client.call(0, AMQPClass::Connection(AMQPMethod::StartOk(login)))?;
        let tuning = connection::TuneOk { channel_max: 1, frame_max: 1 << 17, heartbeat: 0 };
        client.send(AMQPFrame::Method(0, AMQPClass::Connection(AMQPMethod::TuneOk(tuning))))?;
        let open = connection::Open { virtual_host: "/".into() };
        client.call(0, AMQPClass::Connection(AMQPMethod::Open(open)))?;
        client.call(1, AMQPClass::Channel(channel::AMQPMethod::Open(channel::Open {})))?;

        let mut arguments = FieldTable::default();
        arguments.insert("x-queue-type".into(), AMQPValue::LongString("quorum".into()));
        let declare =
            queue::Declare { queue: QUEUE.into(), durable: true, arguments, ..Default::default() };
        client.call(1, AMQPClass::Queue(queue::AMQPMethod::Declare(declare)))?;
        Ok(client)
    }

    fn publish(&mut self, in_flight: u64, messages: u64) -> Result {
        self.call(1, AMQPClass::Confirm(confirm::AMQPMethod::Select(Default::default())))?;
        let publish = basic::Publish { routing_key: QUEUE.into(), ..Default::default() };
        let header = AMQPContentHeader {
            class_id: basic::CLASS_ID,
            body_size: BODY_BYTES as u64,
            properties: BasicProperties::default().with_delivery_mode(2),
        };
        let mut frames = encode(&[
            AMQPFrame::Method(1, AMQPClass::Basic(basic::AMQPMethod::Publish(publish))),
            AMQPFrame::Header(1, header),
            AMQPFrame::Body(1, body(0)),
        ])?;
        let body_at = frames.len() - 1 - BODY_BYTES;

        let (mut sent, mut confirmed) = (0, 0);
        while confirmed < messages {
            while sent < messages.min(confirmed + in_flight) {
                frames[body_at..][..BODY_BYTES].copy_from_slice(&body(sent));
                self.output.write_all(&frames)?;
                sent += 1;
            }
            confirmed = match self.receive()? {
                AMQPFrame::Method(_, AMQPClass::Basic(basic::AMQPMethod::Ack(ack)))
                    if ack.multiple || ack.delivery_tag == confirmed + 1 =>
                {
                    ack.delivery_tag
                }
                other => return Err(format!("expected the next confirm, not {other}").into()),
            };
        }
        Ok(())
    }

    /// Acks each message on its own, as most consumers do.
    fn consume(&mut self, messages: u64) -> Result {
        use basic::AMQPMethod::{Ack, Consume, Qos};
        self.call(
            1,
            AMQPClass::Basic(Qos(basic::Qos { prefetch_count: PREFETCH, global: false })),
        )?;
        let consume = basic::Consume { queue: QUEUE.into(), ..Default::default() };
        self.call(1, AMQPClass::Basic(Consume(consume)))?;
        for number in 0..messages {
            // The deliver method and the content header come before the body.
            for _ in 0..3 {
                self.read_frame()?;
            }
            if self.frame[7..self.frame.len() - 1] != body(number) {
                return Err(format!("message {number} is missing, out of order or damaged").into());
            }
            let ack = basic::Ack { delivery_tag: number + 1, multiple: false };
            self.send(AMQPFrame::Method(1, AMQPClass::Basic(Ack(ack))))?;
        }
        self.close()
    }

    fn close(&mut self) -> Result {
        let close = connection::Close { reply_code: 200, ..Default::default() };
        self.call(0, AMQPClass::Connection(connection::AMQPMethod::Close(close)))
    }

    fn call(&mut self, channel: u16, method: AMQPClass) -> Result {
        self.send(AMQPFrame::Method(channel, method))?;
        match self.receive()? {
            refusal @ AMQPFrame::Method(
                _,
                AMQPClass::Connection(connection::AMQPMethod::Close(_))
                | AMQPClass::Channel(channel::AMQPMethod::Close(_)),
            ) => Err(refusal.to_string().into()),
            _ => Ok(()),
        }
    }

    fn send(&mut self, frame: AMQPFrame) -> Result {
        Ok(self.output.write_all(&encode(&[frame])?)?)
    }

    fn receive(&mut self) -> Result<AMQPFrame> {
        self.read_frame()?;
        Ok(parse_frame(&self.frame[..])?.1)
    }

    /// Sends what is buffered only when it would otherwise wait.
    fn read_frame(&mut self) -> Result {
        if self.input.buffer().is_empty() {
            self.output.flush()?;
        }
        self.frame.resize(7, 0);
        self.input.read_exact(&mut self.frame)?;
        let length = frame_len(&self.frame[..]).map_err(|_| "not a frame")?;
        self.frame.resize(length as usize, 0);
        Ok(self.input.read_exact(&mut self.frame[7..])?)
    }
}

//! Frames on their way to a client.

use amq_protocol::frame::{AMQPFrame, SerializeFn, gen_frame};
use amq_protocol::protocol::{AMQPClass, AMQPHardError as Hard, basic, connection, constants};
use amq_protocol::types::ShortString;

use crate::refusal::{Refusal, Result};

/// The bytes of a frame around its payload.
pub(crate) const FRAME_OVERHEAD: usize = 8;
/// The bytes of a content header's payload before the properties: class, weight, body size.
pub(crate) const CONTENT_HEADER_PREFIX: usize = 12;
/// Deliveries pause while this much waits for the client to read it.
pub(crate) const DELIVERY_BACKLOG_BYTES: usize = 256 << 10;

/// Appends what one of the codec's generators writes.
pub(crate) fn encode(onto: Vec<u8>, generator: impl SerializeFn<Vec<u8>>) -> Result<Vec<u8>> {
    match generator(onto.into()) {
        Ok(written) => Ok(written.write),
        Err(error) => Err(Refusal::new(Hard::INTERNALERROR, format!("cannot encode: {error}"))),
    }
}

/// Any text as a short string, which has at most 255 bytes and no NUL. Names that the library
/// gave a message may have one, and must not keep it from being delivered.
pub(crate) fn short(text: &str) -> ShortString {
    ShortString::truncated(text.replace('\0', "\u{fffd}"))
}

pub(crate) struct Output {
    bytes: Vec<u8>,
    sent: usize,
    /// Frames are encoded here first, so that one that fails leaves the stream whole.
    scratch: Vec<u8>,
    pub frame_max: usize,
}

impl Output {
    pub fn new(frame_max: usize) -> Self {
        Self { bytes: Vec::new(), sent: 0, scratch: Vec::new(), frame_max }
    }

    pub fn unsent(&self) -> &[u8] {
        &self.bytes[self.sent..]
    }

    pub fn advance(&mut self, sent: usize) {
        self.sent += sent;
        // Moving the rest down only once it is the smaller half keeps a slow reader linear.
        if self.sent >= self.bytes.len() - self.sent {
            self.bytes.drain(..self.sent);
            self.sent = 0;
            self.bytes.shrink_to(4 * DELIVERY_BACKLOG_BYTES.max(self.bytes.len()));
        }
    }

    pub fn has_room_for_deliveries(&self) -> bool {
        self.unsent().len() < DELIVERY_BACKLOG_BYTES
    }

    pub fn frame(&mut self, frame: &AMQPFrame) -> Result {
        self.scratch = encode(std::mem::take(&mut self.scratch), gen_frame(frame))?;
        self.bytes.append(&mut self.scratch);
        Ok(())
    }

    pub fn method(&mut self, channel: u16, method: AMQPClass) -> Result {
        self.frame(&AMQPFrame::Method(channel, method))
    }

    pub fn connection(&mut self, method: connection::AMQPMethod) -> Result {
        self.method(0, AMQPClass::Connection(method))
    }

    pub fn basic(&mut self, channel: u16, method: basic::AMQPMethod) -> Result {
        self.method(channel, AMQPClass::Basic(method))
    }

    /// Writes a message's header and body frames. The codec would need both as owned values;
    /// here the properties go out as they came in and the body is copied once.
    pub fn content(&mut self, channel: u16, properties: &[u8], body: &[u8]) {
        let (class, size) = (basic::CLASS_ID.to_be_bytes(), (body.len() as u64).to_be_bytes());
        self.raw(constants::FRAME_HEADER, channel, &[&class, &[0, 0], &size, properties]);
        for piece in body.chunks(self.frame_max - FRAME_OVERHEAD) {
            self.raw(constants::FRAME_BODY, channel, &[piece]);
        }
    }

    fn raw(&mut self, kind: u8, channel: u16, payload: &[&[u8]]) {
        let size = payload.iter().map(|part| part.len() as u32).sum::<u32>();
        self.bytes.push(kind);
        self.bytes.extend(channel.to_be_bytes());
        self.bytes.extend(size.to_be_bytes());
        payload.iter().for_each(|part| self.bytes.extend_from_slice(part));
        self.bytes.push(constants::FRAME_END);
    }
}

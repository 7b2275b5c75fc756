//! Cuts input into frames and hands each to the part of the connection that it is for.

use amq_protocol::frame::parsing::parse_raw_frame;
use amq_protocol::frame::{AMQPFrame, AMQPFrameType, ProtocolVersion, frame_len, parse_frame};
use amq_protocol::protocol::{
    AMQPClass, AMQPHardError as Hard, basic, channel, connection, constants,
};

use super::handshake::Handshake;
use super::{Connection, Phase};
use crate::channel::{Channel, Input};
use crate::output::{CONTENT_HEADER_PREFIX, FRAME_OVERHEAD};
use crate::refusal::{Refusal, Result, refuse};

const PROTOCOL_HEADER: &[u8] = b"AMQP\0\0\x09\x01";

impl Connection {
    /// Applies the whole frames at the start of `input`, and returns their length.
    pub(super) fn receive(&mut self, input: &[u8]) -> usize {
        let mut rest = input;
        while !rest.is_empty() {
            if !self.wants_input() {
                self.unfinished_turn |= self.link.out.unsent().len() >= super::OUTPUT_BYTES;
                break;
            }
            let mut cause = (0, 0);
            match self.take_frame(&mut rest, &mut cause) {
                Ok(true) => {}
                Ok(false) => break,
                Err(_) if matches!(self.phase, Phase::Closing) => {}
                Err(refusal) => self.refuse(&refusal, cause),
            }
        }
        input.len() - rest.len()
    }

    /// False if the frame has not all arrived. Otherwise `input` is shorter, even on an error.
    fn take_frame(&mut self, input: &mut &[u8], cause: &mut (u16, u16)) -> Result<bool> {
        if matches!(self.phase, Phase::Header(_)) {
            let Some(header) = input.split_off(..PROTOCOL_HEADER.len()) else { return Ok(false) };
            return self.greet(header).map(|()| true);
        }
        let Ok(length) = frame_len(*input) else { return Ok(false) };
        // RabbitMQ allows a payload of the whole frame_max, and some clients send that.
        if length > (self.link.out.frame_max + FRAME_OVERHEAD) as u64 {
            *input = &[];
            refuse!(Hard::FRAMEERROR, "frame of {length} bytes, over {}", self.link.out.frame_max);
        }
        let Some(bytes) = input.split_off(..length as usize) else { return Ok(false) };
        let malformed = |_| Refusal::new(Hard::FRAMEERROR, "malformed or too deeply nested frame");

        if let [constants::FRAME_BODY, rest @ ..] = bytes {
            // Borrowed, where `parse_frame` would copy it.
            let (_, body) = parse_raw_frame(AMQPFrameType::Body)(rest).map_err(malformed)?;
            return self
                .on_channel(body.channel_id, Input::Body(body.payload), *cause)
                .map(|()| true);
        }
        let (_, frame) = parse_frame(bytes).map_err(malformed)?;
        if let AMQPFrame::Method(_, method) = &frame {
            *cause = (method.get_amqp_class_id(), method.get_amqp_method_id());
        }
        frame.validate().map_err(|error| Refusal::new(error.hard_error(), error.to_string()))?;
        // The codec reads a NUL in a short string but will not write one, so it must not get in.
        if frame.serialized_len().is_err() {
            refuse!(Hard::SYNTAXERROR, "a name, a key or a property contains NUL");
        }
        match frame {
            // The codec drops this field, which follows the frame's header and the method's ids.
            AMQPFrame::Method(_, AMQPClass::Basic(basic::AMQPMethod::Qos(_)))
                if bytes[11..15] != [0; 4] =>
            {
                refuse!(Hard::NOTIMPLEMENTED, "prefetch_size!=0")
            }
            AMQPFrame::Method(_, AMQPClass::Connection(method)) => self.on_connection(method)?,
            AMQPFrame::Method(id, method) => self.on_channel(id, Input::Method(method), *cause)?,
            AMQPFrame::Header(id, header) => {
                let properties =
                    &bytes[FRAME_OVERHEAD - 1 + CONTENT_HEADER_PREFIX..bytes.len() - 1];
                self.on_channel(id, Input::Header(&header, properties), *cause)?;
            }
            AMQPFrame::Heartbeat => {}
            _ => refuse!(Hard::UNEXPECTEDFRAME, "unexpected {frame}"),
        }
        Ok(true)
    }

    fn greet(&mut self, header: &[u8]) -> Result {
        match std::mem::replace(&mut self.phase, Phase::Closed) {
            Phase::Header(handshake) if header == PROTOCOL_HEADER => {
                self.phase = Phase::Handshake(handshake);
                self.link.out.connection(Handshake::greeting())
            }
            // The specification's answer to any other protocol: say which is spoken, and close.
            _ => self.link.out.frame(&AMQPFrame::ProtocolHeader(ProtocolVersion::amqp_0_9_1())),
        }
    }

    fn on_connection(&mut self, method: connection::AMQPMethod) -> Result {
        use connection::{AMQPMethod::*, CloseOk as Agreed};
        match (&mut self.phase, method) {
            (phase, Close(_)) => {
                let was_open = matches!(phase, Phase::Open);
                self.end(Phase::Closed);
                if was_open {
                    // A client that publishes without confirms and closes has lost nothing.
                    self.link.topology.store.sync()?;
                }
                self.link.out.connection(CloseOk(Agreed {}))?;
            }
            (Phase::Closing, CloseOk(_)) => self.phase = Phase::Closed,
            (Phase::Handshake(handshake), method) => {
                if handshake.advance(method, &mut self.link)? {
                    self.phase = Phase::Open;
                }
            }
            (_, UpdateSecret(_)) => refuse!(Hard::NOTIMPLEMENTED, "walq has no secrets to update"),
            _ => refuse!(Hard::COMMANDINVALID, "unexpected method on an open connection"),
        }
        Ok(())
    }

    fn on_channel(&mut self, id: u16, input: Input, cause: (u16, u16)) -> Result {
        use channel::AMQPMethod::{Close, CloseOk, Open, OpenOk};
        if !matches!(self.phase, Phase::Open) {
            refuse!(Hard::CHANNELERROR, "the connection is not open");
        }
        let control = match &input {
            Input::Method(AMQPClass::Channel(method)) => Some(method),
            _ => None,
        };
        let reply = match (self.channels.get_mut(&id), control) {
            (Some(_), Some(Close(_))) => {
                self.close_channel(id)?;
                CloseOk(channel::CloseOk {})
            }
            (Some(_), Some(Open(_))) => refuse!(Hard::CHANNELERROR, "second 'channel.open' seen"),
            (Some(channel), _) => {
                return match channel.receive(input, &mut self.link) {
                    Ok(()) if self.link.stalled.is_some() => self.announce_stall(),
                    Ok(()) => Ok(()),
                    Err(refusal) => self.refuse_channel(id, refusal, cause),
                };
            }
            // Both sides closed at once, and each answers the other.
            (None, Some(Close(_))) => CloseOk(channel::CloseOk {}),
            (None, Some(CloseOk(_))) => {
                self.closing_channels.remove(&id);
                return Ok(());
            }
            (None, Some(Open(_))) if (1..=self.link.client.channel_max).contains(&id) => {
                self.closing_channels.remove(&id);
                self.channels.insert(id, Channel::new(id));
                OpenOk(channel::OpenOk {})
            }
            (None, Some(Open(_))) => refuse!(Hard::NOTALLOWED, "channel {id} is over channel_max"),
            (None, _) if self.closing_channels.contains(&id) => return Ok(()),
            (None, _) => refuse!(Hard::CHANNELERROR, "expected 'channel.open'"),
        };
        self.link.out.method(id, AMQPClass::Channel(reply))
    }

    fn close_channel(&mut self, id: u16) -> Result {
        self.confirm()?;
        let Some(channel) = self.channels.remove(&id) else { return Ok(()) };
        channel.close(&mut self.link)
    }

    /// Closes one channel, or passes the refusal on if it is for the whole connection.
    pub(super) fn refuse_channel(
        &mut self,
        id: u16,
        refusal: Refusal,
        cause: (u16, u16),
    ) -> Result {
        if refusal.closes_connection() {
            return Err(refusal);
        }
        self.close_channel(id)?;
        self.closing_channels.insert(id);
        let close = channel::Close {
            reply_code: refusal.code(),
            reply_text: refusal.text(),
            class_id: cause.0,
            method_id: cause.1,
        };
        self.link.out.method(id, AMQPClass::Channel(channel::AMQPMethod::Close(close)))
    }
}

//! What travels on the socket.
//!
//! Each side first sends [`GREETING`]. Then the client sends one request at a time, and the holder
//! answers with any number of [`Answer::Page`] and one other [`Answer`]. Each is a frame: a
//! little-endian `u32` length, then that much bincode.
//!
//! The holder runs a request only once it has the whole frame. So a client knows that a request did
//! not run if it could not send all of it, or if it is answered with [`Answer::Leaving`].

use std::io::{self, Read, Write};

use bincode::{Decode, Encode, config};

use crate::Reply;

/// The last byte is the protocol's version. Raise it with any change to a type that travels.
pub(crate) const GREETING: [u8; 8] = *b"walqadm\x01";

const MAX_FRAME_BYTES: usize = 1 << 30;
const LENGTH_BYTES: usize = size_of::<u32>();

#[derive(Encode, Decode)]
pub(crate) enum Answer {
    Page(Reply),
    /// The last page comes with the end, so that a holder cannot die between the two.
    Done(Reply),
    Failed(String),
    /// The holder is letting go of the store, and has made no change that it has not answered.
    Leaving,
}

/// Sends and receives frames through one buffer.
#[derive(Default)]
pub(crate) struct Framer(Vec<u8>);

impl Framer {
    /// A value too large for a frame is [`io::ErrorKind::InvalidInput`], and nothing is written.
    pub fn send(&mut self, mut to: impl Write, value: &impl Encode) -> io::Result<()> {
        self.0.clear();
        self.0.extend([0; LENGTH_BYTES]);
        let length = bincode::encode_into_std_write(value, &mut self.0, config::standard())
            .map_err(|error| io::Error::new(io::ErrorKind::InvalidInput, error))?;
        if length > MAX_FRAME_BYTES {
            let reason = "more than 1 GiB cannot pass through the operator socket at once";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, reason));
        }
        self.0[..LENGTH_BYTES].copy_from_slice(&(length as u32).to_le_bytes());
        to.write_all(&self.0)
    }

    /// A frame that makes no sense is [`io::ErrorKind::InvalidData`].
    pub fn receive<T: Decode<()>>(&mut self, mut from: impl Read) -> io::Result<T> {
        let mut length = [0; LENGTH_BYTES];
        from.read_exact(&mut length)?;
        let length = u32::from_le_bytes(length) as usize;
        if length > MAX_FRAME_BYTES {
            return Err(io::ErrorKind::InvalidData.into());
        }
        // The buffer grows with what arrives, not with what the length claims.
        self.0.clear();
        if from.take(length as u64).read_to_end(&mut self.0)? < length {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let config = config::standard().with_limit::<MAX_FRAME_BYTES>();
        match bincode::decode_from_slice(&self.0, config) {
            Ok((value, read)) if read == length => Ok(value),
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    }
}

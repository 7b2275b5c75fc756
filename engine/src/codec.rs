//! The one bincode configuration of the format.

use bincode::config::{Configuration, Limit, LittleEndian, Varint};
use bincode::{Decode, Encode};

/// No stored value is this large, so a damaged length cannot claim more memory.
const VALUE_BYTES: usize = 16 << 20;

const CONFIG: Configuration<LittleEndian, Varint, Limit<VALUE_BYTES>> =
    bincode::config::standard().with_limit();

struct Append<'a>(&'a mut Vec<u8>);

impl bincode::enc::write::Writer for Append<'_> {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> Result<(), bincode::error::EncodeError> {
        self.0.extend_from_slice(bytes);
        Ok(())
    }
}

#[inline]
pub(crate) fn encode(value: &impl Encode, out: &mut Vec<u8>) {
    // Only a writer, or a type that the format does not use, can make encoding fail.
    let written = bincode::encode_into_writer(value, Append(out), CONFIG);
    debug_assert!(written.is_ok());
}

/// Takes one value off the front of `bytes`.
#[inline]
pub(crate) fn decode<T: Decode<()>>(bytes: &mut &[u8]) -> Option<T> {
    let (value, used) = bincode::decode_from_slice(bytes, CONFIG).ok()?;
    *bytes = bytes.get(used..)?;
    Some(value)
}

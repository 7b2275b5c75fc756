//! The decoder of a checkpoint, on any bytes.
#![no_main]

use walq_fuzz as _;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    walq::fuzzing::decode_checkpoint(bytes);
});

//! The decoder of a commit's records, on any bytes.
#![no_main]

use walq_fuzz as _;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    walq::fuzzing::decode_records(bytes);
});

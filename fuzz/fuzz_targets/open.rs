//! Opening, verifying and repairing a valid store whose bytes were changed.
#![no_main]

use walq_fuzz as _;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    walq_tests::tamper::run(bytes);
});

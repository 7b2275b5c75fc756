//! The crash simulation, with its steps chosen by the fuzzer.
#![no_main]

use walq_fuzz as _;
use walq_tests::simulation::{Coverage, Run};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Err(failure) = Run::from_bytes(bytes).check(&mut Coverage::default()) {
        panic!("{}", failure.shrink());
    }
});

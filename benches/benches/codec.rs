//! Encoding and decoding the log's records, with no disk.

use std::hint::black_box;

use criterion::{Criterion, Throughput};
use walq::fuzzing::{decode_records, sample_records};

const RECORDS: usize = 10_000;

fn main() {
    let bytes = sample_records(RECORDS);
    let records = decode_records(&bytes);
    assert!(records >= RECORDS, "only {records} of the sample's records decode");

    let mut criterion = Criterion::default().configure_from_args();
    criterion
        .benchmark_group("codec")
        .throughput(Throughput::Elements(records as u64))
        .bench_function("encode", |bencher| bencher.iter(|| sample_records(black_box(RECORDS))))
        .bench_function("decode-and-apply", |bencher| {
            bencher.iter(|| decode_records(black_box(&bytes)))
        });
    criterion.final_summary();
}

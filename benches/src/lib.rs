//! Benchmarks of walq.

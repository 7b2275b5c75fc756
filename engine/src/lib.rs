//! A durable message queue that a Rust program embeds like SQLite.
#![forbid(unsafe_code)]

pub mod disk;

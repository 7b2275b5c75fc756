//! Counts the syncs of every system in one way, without taking any system's word for it.
//!
//! The linker prefers these definitions to the C library's, for Rust's `std` and for SQLite alike.
#![allow(unsafe_code)]

use std::{
    ffi::{c_int, c_long},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

static SYNCS: AtomicU64 = AtomicU64::new(0);

/// The number of `fsync` and `fdatasync` calls that this process has made.
pub fn count() -> u64 {
    SYNCS.load(Relaxed)
}

fn counted(call: c_long, fd: c_int) -> c_int {
    SYNCS.fetch_add(1, Relaxed);
    // SAFETY: both calls take one descriptor and touch no memory. `syscall` sets `errno`.
    unsafe { libc::syscall(call, fd) as c_int }
}

// SAFETY: the signature and the behaviour are those of the C library's function.
#[unsafe(no_mangle)]
extern "C" fn fsync(fd: c_int) -> c_int {
    counted(libc::SYS_fsync, fd)
}

// SAFETY: as above.
#[unsafe(no_mangle)]
extern "C" fn fdatasync(fd: c_int) -> c_int {
    counted(libc::SYS_fdatasync, fd)
}

//! What every fuzz target links: a limit on memory.

use std::alloc::System;

/// Without a sanitizer libFuzzer sees only resident memory, and would miss a huge allocation that
/// is never touched. This makes one abort.
#[global_allocator]
static ALLOCATOR: cap::Cap<System> = cap::Cap::new(System, 256 << 20);

//! The bounds on what callers may hand in.

use crate::Result;
use crate::error::at_most;

/// A queue or exchange name, key, group, routing key or header name.
pub(crate) const NAME_BYTES: usize = 255;
/// A message's headers and properties together; also metadata.
pub(crate) const HEADER_BYTES: usize = 64 << 10;
/// Error texts are cut to this.
pub(crate) const ERROR_BYTES: usize = 4 << 10;
pub(crate) const BACKOFF_STEPS: usize = 1000;
/// The most messages that one call leases, and that one transaction settles.
pub(crate) const LEASE_BATCH: usize = 1 << 16;
/// The highest setting for a body, a batch or a segment, which keeps offsets within 32 bits.
pub(crate) const CEILING_BYTES: usize = 1 << 30;

pub(crate) fn check_name<'a>(what: &'static str, name: impl Into<Option<&'a str>>) -> Result<()> {
    at_most(what, name.into().map_or(0, str::len), NAME_BYTES)
}

/// The size limits of one open store.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub body_bytes: usize,
    pub batch_bytes: usize,
}

impl Limits {
    /// Adds a message to a batch's running `total`. Even an empty one counts for something, so
    /// that an endless iterator is refused too.
    #[inline]
    pub fn add_to_batch(&self, total: &mut usize, bytes: usize) -> Result<()> {
        let first = *total == 0;
        *total += bytes.max(16);
        if first { Ok(()) } else { at_most("batch", *total, self.batch_bytes) }
    }
}

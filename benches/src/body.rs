//! Incompressible bodies that cost nothing to make and one comparison to check.
//!
//! Every body is a window on one pool of random words. The low bits of each word hold its place
//! in the pool, so a body says where it came from and any consumer can check it alone.

use std::{ops::AddAssign, sync::LazyLock};

use anyhow::{Result, ensure};

/// The size of a body wherever no other is named.
pub const USUAL_BYTES: usize = 256;

/// The size of the largest body.
pub const MAX_BYTES: usize = 16 << 20;

/// Tells a consumer that nothing follows. No other body has its length.
pub const STOP: &[u8] = b"stop";

/// The number of words at which a body may start.
const STARTS: u64 = 1 << 20;

static POOL: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut random = fastrand::Rng::with_seed(1);
    (0..STARTS + MAX_BYTES as u64 / 8)
        .flat_map(|place| (random.u64(..) / STARTS * STARTS + place % STARTS).to_le_bytes())
        .collect()
});

/// The bodies of `bytes` bytes, which is 0 or at least 8, from number `first` on.
pub fn bodies(bytes: usize, first: u64) -> impl Iterator<Item = &'static [u8]> + Send {
    // An odd stride visits every start before it repeats, and keeps neighbours from overlapping.
    let stride = bytes.div_ceil(8) as u64 | 1;
    let pool = POOL.as_slice();
    (first..).map(move |number| &pool[start(number.wrapping_mul(stride))..][..bytes])
}

fn start(word: u64) -> usize {
    (word % STARTS * 8) as usize
}

fn first_word(body: &[u8]) -> u64 {
    body.first_chunk().map_or(0, |word| u64::from_le_bytes(*word))
}

/// A digest of a set of bodies, whatever their order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// The number of bodies, [`STOP`] aside.
    pub count: u64,
    /// The number of [`STOP`] bodies.
    pub stops: u64,
    altered: u64,
    sum: u64,
}

impl Tally {
    /// Counts a body on its way in.
    pub fn send(&mut self, body: &[u8]) {
        self.count += 1;
        self.sum = self.sum.wrapping_add(first_word(body)).wrapping_add(body.len() as u64);
    }

    /// Counts a body on its way out, and checks each of its bytes.
    pub fn receive(&mut self, body: &[u8]) {
        if body == STOP {
            self.stops += 1;
        } else {
            self.altered += u64::from(!POOL[start(first_word(body))..].starts_with(body));
            self.send(body);
        }
    }

    /// Fails if a body came out altered.
    pub fn intact(&self) -> Result<()> {
        ensure!(self.altered == 0, "{} bodies came out altered", self.altered);
        Ok(())
    }

    /// Fails unless these are the bodies that were `sent`, each once and unaltered.
    pub fn check(&self, sent: &Tally) -> Result<()> {
        self.intact()?;
        ensure!(self.count == sent.count, "{} bodies went in, {} came out", sent.count, self.count);
        ensure!(self.sum == sent.sum, "the bodies that came out are not those that went in");
        Ok(())
    }
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Tally) {
        self.count += other.count;
        self.stops += other.stops;
        self.altered += other.altered;
        self.sum = self.sum.wrapping_add(other.sum);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_bodies_that_were_sent_pass_the_check() {
        let [a, b] = [0, 1].map(|number| bodies(256, number).next().unwrap());
        let passes = |out: &[&[u8]]| {
            let (mut sent, mut received) = (Tally::default(), Tally::default());
            [a, b].iter().for_each(|body| sent.send(body));
            out.iter().for_each(|body| received.receive(body));
            received.check(&sent).is_ok()
        };
        let mut flipped = b.to_vec();
        flipped[255] ^= 1;
        assert!(passes(&[b, STOP, a]));
        assert!(!passes(&[a]), "lost");
        assert!(!passes(&[a, a]), "one in place of another");
        assert!(!passes(&[a, b, b]), "repeated");
        assert!(!passes(&[a, &b[..248]]), "cut short");
        assert!(!passes(&[a, &flipped]), "altered");
    }
}

//! Message bodies that show whether they have changed.

/// A body of `length` bytes, but at least 8, all of which follow from `number` and the length.
pub fn body(number: u64, length: usize) -> Vec<u8> {
    let mut body = vec![0; length.max(8)];
    fastrand::Rng::with_seed(number ^ body.len() as u64).fill(&mut body);
    body[..8].copy_from_slice(&number.to_le_bytes());
    body
}

/// The number from which a body was made, or `None` if [`body`] did not make it.
pub fn number_of(bytes: &[u8]) -> Option<u64> {
    let number = u64::from_le_bytes(*bytes.first_chunk()?);
    (bytes == body(number, bytes.len())).then_some(number)
}

//! Packing rows of numbers that change little from one row to the next.
//!
//! A row is a mask of the columns that differ from the row before, then each difference. Both are
//! LEB128 varints, the differences zigzagged, so a row that repeats takes one byte.

/// The last row that was packed or unpacked; all zeros at the start.
#[derive(Clone, Copy)]
pub(crate) struct Rows<const N: usize>([u64; N]);

impl<const N: usize> Default for Rows<N> {
    fn default() -> Self {
        Self([0; N])
    }
}

impl<const N: usize> Rows<N> {
    #[inline(always)]
    pub fn pack(&mut self, row: [u64; N], out: &mut Vec<u8>) {
        let mut mask = 0;
        for (column, (new, old)) in row.iter().zip(&self.0).enumerate() {
            mask |= u64::from(new != old) << column;
        }
        put(mask, out);
        for (new, old) in row.into_iter().zip(&mut self.0).filter(|(new, old)| new != *old) {
            let difference = new.wrapping_sub(std::mem::replace(old, new)) as i64;
            put(((difference << 1) ^ (difference >> 63)) as u64, out);
        }
    }

    #[inline(always)]
    pub fn unpack(&mut self, bytes: &mut &[u8]) -> Option<[u64; N]> {
        let mut mask = take(bytes)?;
        while mask != 0 {
            let column = self.0.get_mut(mask.trailing_zeros() as usize)?;
            let zigzag = take(bytes)?;
            *column = column.wrapping_add((zigzag >> 1) ^ (zigzag & 1).wrapping_neg());
            mask &= mask - 1;
        }
        Some(self.0)
    }
}

#[inline]
fn put(mut number: u64, out: &mut Vec<u8>) {
    while number >= 0x80 {
        out.push(number as u8 | 0x80);
        number >>= 7;
    }
    out.push(number as u8);
}

#[inline]
fn take(bytes: &mut &[u8]) -> Option<u64> {
    let (mut number, mut shift) = (0, 0);
    loop {
        let byte = *bytes.split_off_first()?;
        number |= u64::from(byte & 0x7f).checked_shl(shift)?;
        if byte < 0x80 {
            return Some(number);
        }
        shift += 7;
    }
}

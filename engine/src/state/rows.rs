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
    #[inline]
    pub fn pack(&mut self, row: [u64; N], out: &mut Vec<u8>) {
        let changed = |column: usize| row[column] != self.0[column];
        put((0..N).map(|column| u64::from(changed(column)) << column).sum(), out);
        for column in (0..N).filter(|column| changed(*column)) {
            let difference = row[column].wrapping_sub(self.0[column]) as i64;
            put(((difference << 1) ^ (difference >> 63)) as u64, out);
        }
        self.0 = row;
    }

    #[inline]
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

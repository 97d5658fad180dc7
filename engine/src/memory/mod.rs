//! Application memory: copying to and from it, and the regions that it is registered in.

pub mod copy;
mod region;

pub use region::{Region, Regions, Target};

use shim::{Buffer, IOV_LIMIT};

/// An operation's local buffers, taken as one run of bytes.
pub type Buffers = arrayvec::ArrayVec<Buffer, IOV_LIMIT>;

#[inline(always)]
pub fn total_len(buffers: &[Buffer]) -> usize {
    buffers.iter().fold(0, |sum, buffer| sum.saturating_add(buffer.len()))
}

/// Which of several lengths holds byte `offset` of their run, and where in it.
#[inline]
pub fn locate(lengths: impl IntoIterator<Item = usize>, mut offset: usize) -> Option<(usize, usize)> {
    for (index, len) in lengths.into_iter().enumerate() {
        if offset < len {
            return Some((index, offset));
        }
        offset -= len;
    }
    None
}

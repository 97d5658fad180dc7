//! Application memory: copying to and from it, and the regions that it is registered in.

pub mod copy;
mod region;

pub use region::{Admitted, Region, Regions, Target};

use shim::{Buffer, IOV_LIMIT};

/// An operation's local buffers, taken as one run of bytes.
pub type Buffers = arrayvec::ArrayVec<Buffer, IOV_LIMIT>;

#[inline(always)]
pub fn total_len(buffers: &[Buffer]) -> usize {
    match buffers {
        [buffer] => buffer.len(),
        _ => buffers.iter().fold(0, |sum, buffer| sum.saturating_add(buffer.len())),
    }
}

/// As `extend`, for lists too short to be worth a call.
#[inline(always)]
pub fn push_all<P, const N: usize>(list: &mut arrayvec::ArrayVec<P, N>, pieces: impl IntoIterator<Item = P>) {
    for piece in pieces {
        list.push(piece);
    }
}

/// Hands `pieces` to a slow path. A single one goes as a copy, so that the quick path before it
/// need not keep its own in memory.
#[inline(always)]
pub fn apart<P: Copy, T>(pieces: &[P], slow_path: impl FnOnce(&[P]) -> T) -> T {
    let copy;
    slow_path(match pieces {
        &[piece] => {
            copy = [piece];
            &copy
        }
        _ => pieces,
    })
}

/// Which of several lengths holds byte `offset` of their run, and where in it.
#[inline(always)]
pub fn locate(lengths: impl IntoIterator<Item = usize>, mut offset: usize) -> Option<(usize, usize)> {
    for (index, len) in lengths.into_iter().enumerate() {
        if offset < len {
            return Some((index, offset));
        }
        offset -= len;
    }
    None
}

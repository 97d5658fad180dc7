//! An endpoint's name, as `fi_getname` gives it and `fi_av_insert` takes it.

use arrayvec::ArrayVec;

/// NCCL's buffer for an address has this size.
pub const MAX_ADDRESS_LEN: usize = 56;

/// Opaque to the engine. Equal bytes mean the same endpoint, so providers zero any padding.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Address(ArrayVec<u8, MAX_ADDRESS_LEN>);

impl Address {
    /// Takes at most [`MAX_ADDRESS_LEN`] bytes.
    pub fn new(bytes: &[u8]) -> Self {
        Self(bytes.iter().copied().take(MAX_ADDRESS_LEN).collect())
    }
}

impl std::ops::Deref for Address {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

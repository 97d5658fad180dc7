//! `fi_info`: its conversion to and from C, and the matching of hints against offers.

mod convert;
mod heap;
mod negotiate;
mod nic;
#[cfg(test)]
mod tests;

pub(crate) use convert::{OwnedInfo, read, read_rx};
pub(crate) use negotiate::{complete, negotiate};

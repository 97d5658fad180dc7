//! GPU memory (`FI_HMEM`), which the CPU never touches.
//!
//! The card reaches it where it can. Any other access is a copy by the GPU's driver or, once the
//! application has forbidden calls to that, by a [`Courier`]. Only `cuda` knows the vendor; another
//! would be a second kind of [`cuda::Context`].

mod cuda;
mod memory;
mod options;

pub(crate) use cuda::Export;
pub use memory::Courier;
pub(crate) use memory::{DeviceMemory, Devices, deliver, export, fetch, import, proof_in};
pub(crate) use options::DeviceOptions;

/// What this process can do with GPU memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Support {
    None,
    /// Only by copying it through the host.
    Staged,
    /// Its GPUs also let cards reach it.
    Direct,
}

/// The first call opens the GPU's driver, but makes no context.
pub fn support() -> Support {
    match cuda::Cuda::get() {
        None => Support::None,
        Some(cuda) if cuda.admits_cards => Support::Direct,
        Some(_) => Support::Staged,
    }
}

//! What both providers do alike with a card: register memory, and describe it to `fi_getinfo`.

mod courier;
mod memory;
mod offer;

pub use courier::Loopback;
pub use memory::{Registrar, cache_limits, pin_of, rights_to_pin, rights_to_register};
pub use offer::{BASIC_REGISTRATION, EVERYWHERE, MESSAGES, RMA, card_info, rdm_offer, with_device_memory};

/// Declares a provider's settings, and `all()` to list them.
#[macro_export]
macro_rules! settings {
    ($($name:ident: $type:ty = $variable:literal, $help:literal;)*) => {
        $(pub static $name: shim::Setting<$type> = shim::Setting::new($variable, $help);)*

        pub fn all() -> Vec<&'static dyn shim::AnySetting> {
            vec![$(&$name),*]
        }
    };
}

/// The entries of a list that a person typed.
pub fn list(text: &str) -> impl Iterator<Item = &str> {
    text.split([',', ' ']).filter(|name| !name.is_empty())
}

/// Logs a failed verb, and gives its error number.
#[cold]
pub fn logged(error: rdma::Error) -> shim::Error {
    log::warn!("{error}");
    shim::Error::from_errno(error.errno)
}

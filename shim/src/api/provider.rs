//! A provider as a whole: what it offers, and what it opens.

use std::ffi::{CStr, c_void};
use std::sync::Arc;

use crate::{AnySetting, Domain, Error, Flags, Info, PassiveEndpoint, Result};

/// Export one with [`export_provider!`](crate::export_provider).
pub trait Provider: Sync + 'static {
    fn name(&self) -> &'static CStr;

    /// Defined with the core at load time, so that `fi_info -e` lists them.
    fn settings(&self) -> Vec<&'static dyn AnySetting>;

    /// Everything that could be opened, in listing order. The shim matches it against the hints, so
    /// a provider reads them only to skip work or to shape an offer. Addresses are the provider's
    /// part: it resolves them, sets `source` and `destination`, and leaves out what can't use them.
    /// It logs why if it has nothing to offer.
    fn offers(&self, query: &Query<'_>) -> Result<Vec<Offer>>;

    /// `info` fits one of the offers, and the shim has filled in what the application left out.
    fn open_domain(&self, info: &Info) -> Result<Arc<dyn Domain>>;

    fn open_passive_endpoint(&self, _info: &Info) -> Result<Arc<dyn PassiveEndpoint>> {
        Err(Error::NOT_IMPLEMENTED)
    }

    /// `fi_open_ops` on the fabric of that name: a table of C functions.
    fn fabric_extension(&self, _fabric: &str, _name: &str) -> Result<*const c_void> {
        Err(Error::NOT_IMPLEMENTED)
    }
}

/// A call of `fi_getinfo`. The shim also makes one with no addresses to check what is being opened.
#[derive(Clone, Copy, Debug, Default)]
pub struct Query<'a> {
    pub api_version: u32,
    pub node: Option<&'a str>,
    pub service: Option<&'a str>,
    /// `FI_SOURCE`: `node` and `service` name the local side.
    pub names_source: bool,
    /// `FI_NUMERICHOST`.
    pub numeric_host: bool,
    /// A utility provider such as `ofi_rxm` asks, to layer itself over the answer.
    pub for_layering: bool,
    pub hints: Option<&'a Info>,
}

/// One entry of the provider's list, before negotiation.
///
/// In `info`, sizes and orders are the most that it supports, `mode` and `mr_mode` what it needs, and
/// threading, progress and AV type its defaults. `FI_MR_HMEM` is needed only along with `FI_HMEM`.
/// The shim derives the transmit, receive and domain capabilities and modes, and defaults
/// `tx_contexts`, `rx_contexts`, `mr_iov_limit` and `max_error_data`. The `op_flags` are those that an
/// application may choose as its defaults; empty stands for all.
#[derive(Clone, Debug, Default)]
pub struct Offer {
    pub info: Info,
    /// Capabilities beyond `info.caps` that are given only when hints ask for them.
    pub caps_on_request: Flags,
    /// Modes that it takes up when the application offers them.
    pub optional_mode: u64,
    pub optional_mr_mode: i32,
    /// Queue sizes that hints may ask for, where these exceed the defaults in `info`.
    pub max_tx_size: usize,
    pub max_rx_size: usize,
}

//! `FI_EP_MSG`: one reliable connection, set up through rdma_cm as libfabric's own provider does it.

mod connection;
mod domain;
mod endpoint;
mod greeting;
mod listener;
mod offers;
pub mod resolve;
mod switchboard;

pub use domain::open_domain;
pub use listener::Listener;
pub use offers::offers;

use std::sync::Arc;

use rdma::cm::{Id, SocketAddress};
use shim::{Error, Result};

use switchboard::Switchboard;

fn parse_address(bytes: &[u8]) -> Result<SocketAddress> {
    SocketAddress::parse(bytes).ok_or_else(|| {
        log::warn!("a MSG endpoint's address must be a whole sockaddr_in, sockaddr_in6 or sockaddr_ib");
        Error::INVALID
    })
}

fn bound_id(board: &Arc<Switchboard>, address: &[u8]) -> Result<Id> {
    let address = parse_address(address)?;
    let id = board.new_id(address.ip().is_none())?;
    id.bind(&address).map(|()| id).map_err(|error| {
        log::warn!("cannot take the address {address:?}: {error}");
        Error::from_errno(error.errno)
    })
}

/// The option that active and passive endpoints have.
fn option(name: i32) -> Result<Vec<u8>> {
    match name {
        fabric_sys::FI_OPT_CM_DATA_SIZE => Ok(greeting::MAX_DATA.to_ne_bytes().to_vec()),
        _ => Err(Error::NO_SUCH_OPTION),
    }
}

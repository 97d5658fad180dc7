//! The application's connection data, framed as upstream's provider frames it.
//!
//! InfiniBand pads private data, so a length byte comes first. Between `AF_IB` addresses the kernel
//! leaves the request's IP header to us, and that comes before the length.

use rdma::cm::SocketAddress;
use shim::{Error, Result};

/// `FI_OPT_CM_DATA_SIZE`: the 56 bytes that a request has left, less the length.
pub const MAX_DATA: usize = 55;
/// Versions, source port and two addresses.
const HEADER_LEN: usize = 36;

pub fn frame(data: &[u8]) -> Result<Vec<u8>> {
    if data.len() > MAX_DATA {
        log::warn!("{} bytes of connection data are too many: the limit is {MAX_DATA}", data.len());
        return Err(Error::INVALID);
    }
    Ok([&[data.len() as u8], data].concat())
}

/// The length is the peer's claim, so it is held to what came.
pub fn unframe(framed: &[u8]) -> &[u8] {
    framed.split_first().map_or(&[], |(&len, data)| &data[..data.len().min(len.into())])
}

/// What a request carries. An IP version of 0 tells the kernel to look for no IPoIB interface.
pub fn request(source: Option<SocketAddress>, destination: Option<SocketAddress>, framed: &[u8]) -> Vec<u8> {
    match source.and_then(|source| source.infiniband()).zip(destination.and_then(|to| to.infiniband())) {
        Some(((from, port), (to, _))) => [&[0, 0], &port.to_be_bytes()[..], &from, &to, framed].concat(),
        None => framed.to_vec(),
    }
}

pub fn data_of_request<'a>(local: &SocketAddress, bytes: &'a [u8]) -> &'a [u8] {
    let header = if local.ip().is_some() { 0 } else { HEADER_LEN };
    unframe(bytes.get(header..).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn padding_is_dropped_and_a_false_length_is_cut() {
        let mut framed = frame(b"abc").unwrap();
        assert_eq!(framed, b"\x03abc");
        framed.resize(56, 0);
        assert_eq!(unframe(&framed), b"abc");
        assert_eq!(unframe(b"\xffab"), b"ab");
        assert_eq!(unframe(b""), b"");
        assert_eq!(frame(&[0; MAX_DATA + 1]), Err(Error::INVALID));
    }

    #[test]
    fn only_infiniband_requests_have_a_header() {
        let mut bytes = [7; 48];
        bytes[..2].copy_from_slice(&27u16.to_ne_bytes());
        let infiniband = SocketAddress::parse(&bytes).unwrap();
        let ip = SocketAddress::from("192.0.2.1:9".parse::<std::net::SocketAddr>().unwrap());
        for (address, len) in [(infiniband, HEADER_LEN + 2), (ip, 2)] {
            let sent = request(Some(address), Some(address), &frame(b"x").unwrap());
            assert_eq!((sent.len(), data_of_request(&address, &sent)), (len, &b"x"[..]));
        }
    }
}

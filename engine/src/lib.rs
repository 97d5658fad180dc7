//! The reliable datagram endpoint, over any link.

//! What an endpoint has done, for the report that a setting asks for at its close.

use std::fmt;

use super::peers::Lane;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Eager,
    Medium,
    LongCts,
    LongRead,
    NativeWrite,
    EmulatedWrite,
    NativeRead,
    EmulatedRead,
    Atomic,
}

const PROTOCOLS: [&str; 9] = [
    "eager",
    "medium",
    "long-CTS",
    "long-read",
    "native write",
    "emulated write",
    "native read",
    "emulated read",
    "atomic",
];

#[derive(Clone, Copy, Default)]
struct Traffic {
    operations: u64,
    bytes: u64,
}

#[derive(Default)]
pub struct Statistics {
    sent: [[Traffic; PROTOCOLS.len()]; 2],
    pub most_unexpected: usize,
    pub most_unexpected_bytes: usize,
    pub reordered_packets: u64,
    pub dropped_packets: u64,
    pub lost_peers: u64,
}

impl Statistics {
    #[inline(always)]
    pub fn count(&mut self, lane: Lane, protocol: Protocol, bytes: usize) {
        let traffic = &mut self.sent[lane as usize][protocol as usize];
        traffic.operations += 1;
        traffic.bytes = traffic.bytes.wrapping_add(bytes as u64);
    }
}

impl fmt::Display for Statistics {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (link, sent) in ["card", "same host"].iter().zip(&self.sent) {
            for (protocol, traffic) in PROTOCOLS.iter().zip(sent).filter(|(_, traffic)| traffic.operations != 0) {
                write!(out, "{link} {protocol}: {} ({} bytes); ", traffic.operations, traffic.bytes)?;
            }
        }
        let Self { most_unexpected, most_unexpected_bytes, reordered_packets, dropped_packets, lost_peers, .. } = self;
        write!(out, "most unexpected messages: {most_unexpected} ({most_unexpected_bytes} bytes); ")?;
        write!(
            out,
            "reordered packets: {reordered_packets}; dropped packets: {dropped_packets}; lost peers: {lost_peers}"
        )
    }
}

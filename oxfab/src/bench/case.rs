//! What a benchmark case is.

use fabric_client::{Call, sys::*};

/// The path that traffic takes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Link {
    /// Fabric `efa`, writing the card's rings.
    Srd,
    /// Fabric `efa`, through `ibv_wr_*`.
    SrdWr,
    /// Fabric `efa-direct`, writing the card's rings.
    Direct,
    /// Fabric `efa-direct`, through `ibv_wr_*`.
    DirectWr,
    /// Our verbs RDM; stock is `verbs;ofi_rxm`.
    Rc,
    /// Our same-host link; stock is `shm`.
    Local,
}

impl Link {
    pub fn name(self) -> &'static str {
        match self {
            Self::Srd => "srd",
            Self::SrdWr => "srd-wr",
            Self::Direct => "direct",
            Self::DirectWr => "direct-wr",
            Self::Rc => "rc",
            Self::Local => "local",
        }
    }

    pub fn is_efa_direct(self) -> bool {
        matches!(self, Self::Direct | Self::DirectWr)
    }
}

/// How the receiver takes messages.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Receive {
    Posted,
    Directed,
    AnyTag,
    Unexpected,
    MultiRecv,
}

/// The properties of endpoints that are fixed when they open.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Shape {
    pub threading: fi_threading,
    pub registered: bool,
    pub counters: bool,
    /// A multi-receive buffer is used to its last byte.
    pub packs_tightly: bool,
    pub idle_addresses: usize,
    pub threads: usize,
}

impl Shape {
    pub const USUAL: Self = Self {
        threading: FI_THREAD_DOMAIN,
        registered: true,
        counters: false,
        packs_tightly: false,
        idle_addresses: 0,
        threads: 1,
    };
}

#[derive(Debug, Clone, Copy)]
pub struct Transfer {
    pub call: Call,
    pub size: usize,
    pub pieces: usize,
    pub flags: u64,
    pub receive: Receive,
    pub shape: Shape,
}

impl Transfer {
    pub fn new(call: Call, size: usize) -> Self {
        Self { call, size, pieces: 1, flags: 0, receive: Receive::Posted, shape: Shape::USUAL }
    }
}

/// Calls that move no data.
#[derive(Debug, Clone, Copy)]
pub enum Control {
    EmptyPoll,
    Getinfo,
    Endpoint,
    Register(usize),
    Insert(usize),
}

#[derive(Debug, Clone, Copy)]
pub enum Footprint {
    Endpoint,
    IdleAddress(usize),
    ActivePeer(usize),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pattern {
    Latency,
    Stream,
    /// Distinct tags, received in the reverse of the order sent.
    Deep,
    DeepUnexpected,
}

/// Traffic between two processes.
#[derive(Debug, Clone, Copy)]
pub struct Exchange {
    pub pattern: Pattern,
    pub size: usize,
    pub inject: bool,
    /// The sender rewrites its buffer and the receiver reads all of it.
    pub touch: bool,
}

#[derive(Debug, Clone, Copy)]
pub enum Work {
    Transfer(Transfer),
    /// One endpoint trades small messages with this many others.
    Hub(usize),
    Control(Control),
    Footprint(Footprint),
    Exchange(Exchange),
}

#[derive(Debug, Clone)]
pub struct Case {
    pub name: String,
    pub link: Link,
    pub work: Work,
}

impl Case {
    pub fn matches(&self, pattern: &str) -> bool {
        let mut parts = self.name.split('/');
        pattern.trim_end_matches('/').split('/').all(|wanted| {
            parts.next().is_some_and(|part| wanted == "*" || wanted.split(',').any(|choice| choice == part))
        })
    }

    pub fn has_many_endpoints(&self) -> bool {
        matches!(self.work, Work::Hub(100..) | Work::Footprint(Footprint::ActivePeer(100..)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_whole_leading_parts() {
        let case = Case { name: "cost/srd/tsend/8".into(), link: Link::Srd, work: Work::Hub(1) };
        for pattern in ["cost", "cost/", "*/srd", "cost/*/tinject,tsend/8"] {
            assert!(case.matches(pattern), "{pattern}");
        }
        for pattern in ["cos", "srd", "cost/srd/tsend/80", "cost/srd/tsend/8/9"] {
            assert!(!case.matches(pattern), "{pattern}");
        }
    }
}

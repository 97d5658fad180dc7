//! The flags of a transfer call: those that it gives, and those that its endpoint adds.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use fabric_sys as sys;

use crate::entry::{refuse, refuse_flags};
use crate::{Error, Flags, Result};

/// Flags whose promise no endpoint keeps. Unknown ones are dropped instead, as upstream drops them:
/// layered providers and applications pass private and completion bits down.
const UNSUPPORTED: u64 = sys::FI_TRIGGER | sys::FI_MULTICAST | sys::FI_COMMIT_COMPLETE;

/// Flags that are worked out when they change, so that a transfer only loads them.
#[derive(Default)]
struct Preset(AtomicU64);

impl Preset {
    /// Naming the `possible` flags lets the compiler drop the endpoint's tests for the others.
    #[inline(always)]
    fn get(&self, possible: Flags) -> Flags {
        Flags::from_bits_retain(self.0.load(Relaxed)) & possible
    }

    fn set(&self, flags: Flags) {
        self.0.store(flags.bits(), Relaxed);
    }
}

#[derive(Default)]
pub(super) struct Presets {
    /// For calls that take no flags.
    transmit: Preset,
    receive: Preset,
    /// `COMPLETION`, unless it is selective, for calls that take flags.
    every_transmit: Preset,
    every_receive: Preset,
    /// The completion level of an injected message.
    inject: Preset,
}

impl Presets {
    /// `selective` has `SEND` and `RECV` for the directions whose completions are selective.
    pub fn set(&self, tx_op_flags: Flags, rx_op_flags: Flags, selective: Flags, counts_sends: bool) {
        let every = |direction| if selective.contains(direction) { Flags::empty() } else { Flags::COMPLETION };
        self.every_transmit.set(every(Flags::SEND));
        self.every_receive.set(every(Flags::RECV));
        self.transmit.set(every(Flags::SEND) | tx_op_flags);
        self.receive.set(every(Flags::RECV) | rx_op_flags);
        // Only a counter could show when an injected message completes.
        self.inject.set(if counts_sends { tx_op_flags } else { Flags::empty() });
    }

    /// For a send, write or atomic that takes no flags.
    #[inline(always)]
    pub fn default_transmit(&self) -> Flags {
        self.transmit.get(Flags::TX_DEFAULTS)
    }

    /// A counter shows when an injected write or atomic completes, and MPICH flushes by it.
    #[inline(always)]
    pub fn injected_access(&self) -> Flags {
        self.transmit.get(Flags::COMPLETION_LEVELS) | Flags::INJECT
    }

    #[inline(always)]
    pub fn injected_message(&self) -> Flags {
        self.inject.get(Flags::COMPLETION_LEVELS) | Flags::INJECT
    }

    #[inline(always)]
    pub fn given_transmit(&self, flags: u64) -> Result<Flags> {
        refuse_flags(flags, UNSUPPORTED)?;
        let known = Flags::TX_DEFAULTS | Flags::REMOTE_CQ_DATA | Flags::MORE | Flags::FENCE;
        Ok((Flags::from_bits_retain(flags) & known) | self.every_transmit.get(Flags::COMPLETION))
    }

    /// An RMA or atomic call that names no completion level gets the endpoint's.
    #[inline(always)]
    pub fn given_access(&self, flags: u64) -> Result<Flags> {
        let flags = self.given_transmit(flags)?;
        Ok(if flags.intersects(Flags::COMPLETION_LEVELS) {
            flags
        } else {
            flags | self.transmit.get(Flags::COMPLETION_LEVELS)
        })
    }

    #[inline(always)]
    pub fn default_receive(&self, tagged: bool) -> Flags {
        self.receive.get(if tagged { Flags::COMPLETION } else { Flags::RX_DEFAULTS })
    }

    #[inline(always)]
    pub fn given_receive(&self, flags: u64, tagged: bool) -> Result<Flags> {
        let probes = Flags::PEEK | Flags::CLAIM | Flags::DISCARD;
        let (own, others) = if tagged { (probes, Flags::MULTI_RECV) } else { (Flags::MULTI_RECV, probes) };
        refuse_flags(flags, UNSUPPORTED | others.bits())?;
        let flags = Flags::from_bits_retain(flags) & (own | Flags::COMPLETION | Flags::MORE);
        if flags & probes == Flags::DISCARD {
            return Err(refuse(Error::BAD_FLAGS, "FI_DISCARD needs FI_PEEK or FI_CLAIM"));
        }
        Ok(flags | self.every_receive.get(Flags::COMPLETION))
    }
}

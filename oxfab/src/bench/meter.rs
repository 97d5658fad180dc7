//! Charges work to the four phases of a message, by the clock or for callgrind.

use std::hint::black_box;
use std::time::Instant;

use super::report::{Figure, Metric};

#[derive(Debug, Clone, Copy)]
pub enum Phase {
    PostSend,
    SendCq,
    PostReceive,
    ReceiveCq,
}

/// Callgrind counts only inside functions of these names, in the order of [`Phase`].
pub const PHASE_FUNCTIONS: [&str; 4] =
    ["oxfab_phase_post_send", "oxfab_phase_send_cq", "oxfab_phase_post_receive", "oxfab_phase_receive_cq"];
/// Callgrind forgets earlier calls when this function is entered.
pub const ZERO_FUNCTION: &str = "zero_oxfab_profile";
/// Callgrind writes a profile when this function returns.
pub const DUMP_FUNCTION: &str = "dump_oxfab_profile";

macro_rules! markers {
    ($($name:ident),*) => {$(
        #[unsafe(no_mangle)]
        #[inline(never)]
        fn $name(work: &mut dyn FnMut()) {
            work();
            // Prevents a tail call, and keeps the functions from being merged.
            black_box(stringify!($name));
        }
    )*};
}

markers!(
    oxfab_phase_post_send,
    oxfab_phase_send_cq,
    oxfab_phase_post_receive,
    oxfab_phase_receive_cq,
    zero_oxfab_profile,
    dump_oxfab_profile
);

pub enum Meter {
    /// Also serves for warming up, since callgrind forgets only calls that it has been counting.
    Markers,
    Clock {
        nanoseconds: [f64; 4],
        /// What the clock reports for no work at all.
        overhead: f64,
    },
}

impl Meter {
    pub fn new(metric: Metric) -> Self {
        match metric {
            Metric::Instructions | Metric::Bytes => {
                zero_oxfab_profile(&mut || ());
                Self::Markers
            }
            Metric::Time => {
                let batch = || (0..100).map(|_| time(&mut || ())).sum::<f64>() / 100.0;
                let overhead = (0..10).map(|_| batch()).fold(f64::MAX, f64::min);
                Self::Clock { nanoseconds: [0.0; 4], overhead }
            }
        }
    }

    pub fn charge<T>(&mut self, phase: Phase, mut work: impl FnMut() -> T) -> T {
        let mut outcome = None;
        let work = &mut || outcome = Some(work());
        match (self, phase) {
            (Self::Clock { nanoseconds, overhead }, _) => nanoseconds[phase as usize] += time(work) - *overhead,
            (Self::Markers, Phase::PostSend) => oxfab_phase_post_send(work),
            (Self::Markers, Phase::SendCq) => oxfab_phase_send_cq(work),
            (Self::Markers, Phase::PostReceive) => oxfab_phase_post_receive(work),
            (Self::Markers, Phase::ReceiveCq) => oxfab_phase_receive_cq(work),
        }
        outcome.expect("the work has run")
    }

    /// The cost of one of `operations`. Callgrind's is in its profile instead.
    pub fn finish(self, operations: usize) -> Figure {
        match self {
            Self::Clock { nanoseconds, .. } => Figure::of_phases(nanoseconds.map(|ns| ns / operations as f64)),
            Self::Markers => {
                dump_oxfab_profile(&mut || ());
                Figure::default()
            }
        }
    }
}

#[inline(never)]
fn time(work: &mut dyn FnMut()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_nanos() as f64
}

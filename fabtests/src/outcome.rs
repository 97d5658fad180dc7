//! What became of a case, and the evidence for it.

use serde::{Deserialize, Serialize};

use crate::case::Shape;
use crate::route::Maker;

const ENOSYS: i32 = 38;
const ENODATA: i32 = 61;
/// The multinode programs exit with the negative error number.
const NEGATED_ENODATA: i32 = 256 - ENODATA;
/// As `timeout` reports it.
pub const TIMED_OUT: i32 = 124;
/// Our providers' major version is 1000 more than the project's; the stock ones' is a few hundred.
const OUR_MAJOR: u32 = 1000;

#[derive(Clone, Copy, PartialEq, Debug, Serialize, Deserialize)]
pub enum Outcome {
    Pass,
    /// The provider said that it lacks the feature. Upstream calls this "not run".
    Unsupported,
    Fail,
    /// The case proved nothing, as with the wrong provider loaded. No list can expect this.
    Void,
}

impl Outcome {
    pub fn word(self) -> &'static str {
        match self {
            Self::Pass => "pass",
            Self::Unsupported => "unsupported",
            Self::Fail => "fail",
            Self::Void => "void",
        }
    }

    /// A status of None is a process that we had to stop, or never started.
    pub fn of(shape: Shape, statuses: &[Option<i32>]) -> Self {
        let wanted = if shape == Shape::Refused { ENODATA } else { 0 };
        if statuses.iter().all(|&status| status == Some(wanted)) {
            Self::Pass
        } else if statuses.iter().any(|status| matches!(status, Some(ENODATA | ENOSYS | NEGATED_ENODATA)))
            && statuses.iter().flatten().all(|&status| status != TIMED_OUT && !is_signal(status))
        {
            Self::Unsupported
        } else {
            Self::Fail
        }
    }
}

/// fabtests exits with a libfabric error number, or 255 when that doesn't fit.
fn is_signal(status: i32) -> bool {
    (129..160).contains(&status)
}

pub fn describe(status: Option<i32>) -> String {
    match status {
        None => "stopped after its peer failed".into(),
        Some(TIMED_OUT) => "timed out".into(),
        Some(status) if is_signal(status) => format!("killed by signal {}", status - 128),
        Some(status) => format!("exit {status}"),
    }
}

#[derive(Serialize, Deserialize)]
pub struct Report {
    pub outcome: Outcome,
    pub seconds: f32,
    pub transcript: String,
}

/// Whose `provider` won in a process, by libfabric's info log: of those it registered, the highest version.
pub fn maker_in_log(log: &str, provider: &str) -> Option<Maker> {
    let marker = format!("registering provider: {provider} (");
    let major =
        log.lines().filter_map(|line| line.split_once(&marker)?.1.split_once('.')?.0.parse::<u32>().ok()).max()?;
    Some(if major >= OUR_MAJOR { Maker::Ours } else { Maker::Stock })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crash_or_a_hang_is_never_taken_for_a_missing_feature() {
        let of = |statuses: &[Option<i32>]| Outcome::of(Shape::Pair, statuses);
        assert_eq!(of(&[Some(0), Some(0)]), Outcome::Pass);
        assert_eq!(of(&[Some(ENODATA), None]), Outcome::Unsupported);
        assert_eq!(of(&[Some(ENODATA), Some(139)]), Outcome::Fail);
        assert_eq!(of(&[Some(ENOSYS), Some(TIMED_OUT)]), Outcome::Fail);
        assert_eq!(of(&[Some(0), None]), Outcome::Fail);
        assert_eq!(Outcome::of(Shape::Refused, &[Some(0)]), Outcome::Fail);
    }

    #[test]
    fn the_highest_version_is_the_one_in_use() {
        let stock = "<info> registering provider: efa (206.0)\n";
        let both = format!("<info> registering provider: efa (1000.1)\n{stock}");
        assert_eq!(maker_in_log(stock, "efa"), Some(Maker::Stock));
        assert_eq!(maker_in_log(&both, "efa"), Some(Maker::Ours));
        assert_eq!(maker_in_log(&both, "verbs"), None);
    }
}

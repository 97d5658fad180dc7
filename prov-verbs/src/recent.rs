//! What was found out about the host a moment ago.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use shim::lock;

/// Programs call `fi_getinfo` in bursts of hundreds, and ports and addresses seldom change.
const KEPT_FOR: Duration = Duration::from_secs(1);

pub struct Recent<T>(Mutex<Option<Finding<T>>>);

struct Finding<T> {
    value: T,
    when: Instant,
    /// A forked child must open devices of its own.
    process: u32,
}

impl<T: Clone> Recent<T> {
    pub const fn new() -> Self {
        Self(Mutex::new(None))
    }

    pub fn get(&self, find: impl FnOnce() -> T) -> T {
        let (mut kept, process) = (lock(&self.0), std::process::id());
        kept.take_if(|finding| finding.process != process || finding.when.elapsed() > KEPT_FOR);
        kept.get_or_insert_with(|| Finding { value: find(), when: Instant::now(), process }).value.clone()
    }
}

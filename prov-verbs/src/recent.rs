//! What was found out about the host a moment ago.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use rdma::Generation;

/// Programs call `fi_getinfo` in bursts of hundreds, and ports and addresses seldom change.
const KEPT_FOR: Duration = Duration::from_secs(1);

/// Nobody waits for the lock: in a forked child, its holder may no longer exist.
pub struct Recent<T>(Mutex<Option<Finding<T>>>);

struct Finding<T> {
    value: T,
    when: Instant,
    /// A forked child must open devices of its own.
    generation: Generation,
}

impl<T: Clone> Recent<T> {
    pub const fn new() -> Self {
        Self(Mutex::new(None))
    }

    pub fn get(&self, find: impl FnOnce() -> T) -> T {
        self.fresh().unwrap_or_else(|| {
            let value = find();
            if let Ok(mut kept) = self.0.try_lock() {
                *kept = Some(Finding { value: value.clone(), when: Instant::now(), generation: Generation::current() });
            }
            value
        })
    }

    fn fresh(&self) -> Option<T> {
        let kept = self.0.try_lock().ok()?;
        let Finding { value, when, generation } = kept.as_ref()?;
        (generation.is_current() && when.elapsed() <= KEPT_FOR).then(|| value.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lock_that_is_never_released_holds_nobody_up() {
        let recent = Recent::new();
        std::mem::forget(recent.0.lock());
        assert_eq!([recent.get(|| 1), recent.get(|| 2)], [1, 2]);
    }
}

//! Finding a sender from the two numbers that a completion gives.
//!
//! A card keeps only the low bits of its queue pair numbers distinct and may set any others, so
//! they cannot index a table. This one is open-addressed, and at most half full.

use rdma::efa::{Completion, Route};

/// Its address handle is the one that stands for an unknown card, which no route has.
const VACANT: u32 = u32::MAX;
const GOLDEN_RATIO: u32 = 0x9e37_79b9;

pub struct Sources<T> {
    /// A search runs upwards from a key's home, and may pass the last home. A key whose value has
    /// gone stays until the table is rebuilt.
    slots: Vec<(u32, Option<T>)>,
    homes: u64,
    keys: u64,
}

impl<T> Default for Sources<T> {
    fn default() -> Self {
        Self { slots: Vec::new(), homes: 0, keys: 0 }
    }
}

impl<T: Copy> Sources<T> {
    #[inline(always)]
    pub fn of(&self, completion: Completion) -> Option<T> {
        self.get(completion.sender())
    }

    /// The entry for whoever is at the end of `route`.
    pub fn entry(&mut self, route: Route) -> &mut Option<T> {
        if 2 * self.keys >= self.homes {
            self.rebuild();
        }
        self.claim(route.sender())
    }

    #[inline(always)]
    fn home(&self, key: u32) -> usize {
        ((u64::from(key.wrapping_mul(GOLDEN_RATIO)) * self.homes) >> 32) as usize
    }

    #[inline(always)]
    fn get(&self, key: u32) -> Option<T> {
        let mut index = self.home(key);
        loop {
            match self.slots.get(index)? {
                (found, value) if *found == key => return *value,
                (VACANT, _) => return None,
                _ => index += 1,
            }
        }
    }

    fn claim(&mut self, key: u32) -> &mut Option<T> {
        let home = self.home(key);
        let steps = self.slots[home..].iter().take_while(|slot| ![key, VACANT].contains(&slot.0)).count();
        self.slots.resize(self.slots.len().max(home + steps + 1), (VACANT, None));
        let slot = &mut self.slots[home + steps];
        self.keys += u64::from(std::mem::replace(&mut slot.0, key) == VACANT);
        &mut slot.1
    }

    fn rebuild(&mut self) {
        let mut live = std::mem::take(&mut self.slots);
        live.retain(|(_, value)| value.is_some());
        let homes = 4 * live.len() + 64;
        *self = Self { slots: vec![(VACANT, None); homes], homes: homes as u64, keys: 0 };
        live.into_iter().for_each(|(key, value)| *self.claim(key) = value);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn memory_follows_the_peers_and_not_their_numbers() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut sources, mut expected) = (Sources::default(), HashMap::new());
        for peer in 0..20_000 {
            let route = Route::unhandled(random.u16(..100), random.u16(..) & 0xf003, 0);
            assert_eq!(sources.get(route.sender()), expected.get(&route.sender()).copied().flatten());
            let value = random.bool().then_some(peer);
            *sources.entry(route) = value;
            expected.insert(route.sender(), value);
        }
        assert!(expected.iter().all(|(&key, &value)| sources.get(key) == value));
        assert!(sources.slots.len() < 4 * expected.len());
        assert_eq!([0xffff, VACANT].map(|unknown| sources.get(unknown)), [None; 2]);
    }
}

//! Finding a sender from the two numbers that a completion gives, without hashing.

use rdma::efa::{Completion, Route};

/// By address handle and then queue pair. Cards hand out both numbers from zero up.
pub struct Sources<T>(Vec<Vec<Option<T>>>);

impl<T> Default for Sources<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: Copy> Sources<T> {
    #[inline(always)]
    pub fn of(&self, completion: Completion) -> Option<T> {
        *self.0.get(usize::from(completion.source_card_index()))?.get(usize::from(completion.source_qpn()))?
    }

    /// The entry for whoever is at the end of `route`.
    pub fn entry(&mut self, route: Route) -> &mut Option<T> {
        let (card, qpn) = (usize::from(route.destination), usize::from(route.qpn));
        if self.0.len() <= card {
            self.0.resize_with(card + 1, Vec::new);
        }
        let queue_pairs = &mut self.0[card];
        if queue_pairs.len() <= qpn {
            queue_pairs.resize(qpn + 1, None);
        }
        &mut queue_pairs[qpn]
    }
}

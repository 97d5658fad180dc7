//! Reports a run of completions, deciding once which can go straight into the reader's array.

use shim::Completion;

use super::{Reader, Reporter};

#[derive(Clone, Copy)]
pub enum Side {
    Transmit,
    Receive,
}

pub struct Batch<'b, 'r, 'a> {
    reporter: &'b Reporter,
    reader: Reader<'r, 'a>,
    /// For each side: its CQ is the one being read, nothing is staged ahead, and no counter counts.
    direct: [bool; 2],
}

impl<'b, 'r, 'a> Batch<'b, 'r, 'a> {
    #[inline(always)]
    pub fn new(reporter: &'b Reporter, reader: Reader<'r, 'a>) -> Self {
        let direct = reporter.queues().map(|cq| !reporter.counts() && cq.is_some_and(|cq| cq.is_open_to(&reader)));
        Self { reporter, reader, direct }
    }

    /// As [`Reporter::complete`].
    #[inline(always)]
    pub fn complete(&mut self, side: Side, completion: &Completion, wanted: bool) {
        if !(self.direct[side as usize] && (!wanted || self.reader.array.push(completion))) {
            self.reporter.complete(&mut self.reader, completion, wanted);
        }
    }

    /// The reporter, for an error, which later completions must not overtake.
    pub fn interrupt(&mut self) -> &'b Reporter {
        self.direct = [false; 2];
        self.reporter
    }

    #[inline(always)]
    pub fn is_satisfied(&self) -> bool {
        self.reader.is_satisfied()
    }
}

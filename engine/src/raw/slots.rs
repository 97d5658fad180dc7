//! The records of posted work.

use shim::{Completion, Context, Flags};

#[derive(Clone, Copy)]
pub struct Record {
    /// While the slot is free, the next free one.
    context: usize,
    /// The completion's flags, and `COMPLETION` if success is to be reported. Empty while free.
    flags: Flags,
}

impl Record {
    #[inline(always)]
    pub fn completion(self) -> Completion {
        Completion::new(Context(self.context), self.flags.difference(Flags::COMPLETION))
    }

    #[inline(always)]
    pub fn is_wanted(self) -> bool {
        self.flags.contains(Flags::COMPLETION)
    }
}

pub struct Slots {
    records: Box<[Record]>,
    /// One past the last record when none is free.
    free: usize,
}

impl Slots {
    pub fn new(depth: u16) -> Self {
        let records = (1..=depth.into()).map(|next| Record { context: next, flags: Flags::empty() }).collect();
        Self { records, free: 0 }
    }

    /// Records work of `kind` that was asked for with `flags`.
    #[inline(always)]
    pub fn take(&mut self, context: Context, kind: Flags, flags: Flags) -> Option<u16> {
        let slot = self.free;
        let taken = Record { context: context.0, flags: kind | flags & Flags::COMPLETION };
        self.free = std::mem::replace(self.records.get_mut(slot)?, taken).context;
        Some(slot as u16)
    }

    #[inline(always)]
    pub fn release(&mut self, slot: u16) -> Option<Record> {
        let record = self.records.get_mut(usize::from(slot)).filter(|record| !record.flags.is_empty())?;
        let next = std::mem::replace(&mut self.free, slot.into());
        Some(std::mem::replace(record, Record { context: next, flags: Flags::empty() }))
    }

    pub fn posted(&self) -> impl Iterator<Item = Record> {
        self.records.iter().copied().filter(|record| !record.flags.is_empty())
    }
}

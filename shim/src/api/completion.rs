//! Completions, and the caller's array that they are written into.

use std::ffi::c_void;
use std::marker::PhantomData;

use fabric_sys as sys;

use crate::{Context, Error, FabricAddress, Flags};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Completion {
    pub context: Context,
    pub flags: Flags,
    pub len: usize,
    pub buffer: u64,
    pub data: u64,
    pub tag: u64,
    pub source: FabricAddress,
}

impl Completion {
    #[inline(always)]
    pub fn new(context: Context, flags: Flags) -> Self {
        Self { context, flags, len: 0, buffer: 0, data: 0, tag: 0, source: sys::FI_ADDR_NOTAVAIL }
    }
}

/// The most `err_data` that an error entry carries: `max_err_data`.
pub const MAX_ERROR_DATA: usize = 1024;

/// Why an operation failed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    pub error: Error,
    /// The card's own status, or 0: `prov_errno`.
    pub status: i32,
    /// What happened and what to check, for `fi_cq_strerror`.
    pub text: String,
}

impl Fault {
    #[cold]
    pub fn new(error: Error, text: impl Into<String>) -> Self {
        Self { error, status: 0, text: text.into() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FailedCompletion {
    pub completion: Completion,
    /// The bytes of a truncated message that did not fit: `olen`.
    pub overflow: usize,
    pub fault: Fault,
    /// With `FI_SOURCE_ERR`, the unknown sender's address, which takes the text's place in `err_data`.
    pub sender: Option<Vec<u8>>,
}

/// Each format is a prefix of the next; the discriminant is its size in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(usize)]
pub enum CqFormat {
    #[default]
    Context = size_of::<sys::fi_cq_entry>(),
    Msg = size_of::<sys::fi_cq_msg_entry>(),
    Data = size_of::<sys::fi_cq_data_entry>(),
    Tagged = size_of::<sys::fi_cq_tagged_entry>(),
}

/// The array that the caller of `fi_cq_read` or `fi_cq_readfrom` wants filled.
pub struct CqArray<'a> {
    next: *mut u64,
    next_source: *mut FabricAddress,
    room: usize,
    format: CqFormat,
    caller: PhantomData<&'a mut ()>,
}

impl CqArray<'_> {
    /// An array with no room, for progress that no caller reads.
    #[inline(always)]
    pub fn none() -> Self {
        // SAFETY: nothing is written to an array of no entries.
        unsafe { Self::new(std::ptr::null_mut(), std::ptr::null_mut(), 0, CqFormat::Context) }
    }

    /// # Safety
    /// `entries` must have room for `count` entries of `format`, and `sources` be null or as long.
    #[inline(always)]
    pub unsafe fn new(entries: *mut c_void, sources: *mut FabricAddress, count: usize, format: CqFormat) -> Self {
        Self { next: entries.cast(), next_source: sources, room: count, format, caller: PhantomData }
    }

    #[inline(always)]
    pub fn room(&self) -> usize {
        self.room
    }

    /// Appends `completion`, or returns false if the array is full.
    #[inline(always)]
    #[must_use]
    pub fn push(&mut self, completion: &Completion) -> bool {
        if self.room == 0 {
            return false;
        }
        self.room -= 1;
        let (next, size) = (self.next, self.format as usize);
        self.next = next.wrapping_byte_add(size);
        // SAFETY: `room` was not 0, so `new`'s caller vouches for one more entry of `size` bytes,
        // and for one more source if that pointer is not null.
        unsafe {
            next.write(completion.context.0 as u64);
            let Completion { flags, len, buffer, data, tag, .. } = *completion;
            if size >= CqFormat::Data as usize {
                next.add(1).cast::<[u64; 4]>().write([flags.bits(), len as u64, buffer, data]);
                if size >= CqFormat::Tagged as usize {
                    next.add(5).write(tag);
                }
            } else if size >= CqFormat::Msg as usize {
                next.add(1).cast::<[u64; 2]>().write([flags.bits(), len as u64]);
            }
            if !self.next_source.is_null() {
                self.next_source.write(completion.source);
                self.next_source = self.next_source.add(1);
            }
        }
        true
    }
}

//! Memory that transfers can use.

use std::alloc::{Layout, alloc_zeroed, handle_alloc_error};
use std::ffi::c_void;
use std::ptr::null_mut;

use fabric_sys::iovec;

/// A range of memory and its descriptor, if it is registered.
///
/// The memory is never freed, so an operation cannot outlive it. A card may write it at any time,
/// so it is read and written only by copying.
#[derive(Debug, Clone, Copy)]
pub struct Buf {
    pub(crate) start: *mut c_void,
    pub(crate) len: usize,
    pub(crate) desc: *mut c_void,
}

// SAFETY: the memory lives for ever and no reference into it is made.
unsafe impl Send for Buf {}
// SAFETY: as above.
unsafe impl Sync for Buf {}

impl Buf {
    /// A null pointer with no length.
    pub const NULL: Self = Self { start: null_mut(), len: 0, desc: null_mut() };

    /// Zeroed memory, aligned to a page if it is at least that long and to 128 bytes otherwise.
    pub fn new(len: usize) -> Self {
        let align = if len >= 4096 { 4096 } else { 128 };
        let layout = Layout::from_size_align(len.max(1), align).expect("a size that fits memory");
        // SAFETY: the layout is not empty.
        let start = unsafe { alloc_zeroed(layout) };
        if start.is_null() {
            handle_alloc_error(layout);
        }
        Self { start: start.cast(), len, desc: null_mut() }
    }

    /// # Safety
    /// The range stays valid while this value, its copies and operations on them are in use.
    pub unsafe fn from_raw(start: *mut c_void, len: usize) -> Self {
        Self { start, len, desc: null_mut() }
    }

    pub fn from_bytes(bytes: &[u8]) -> Self {
        let buf = Self::new(bytes.len());
        buf.write(bytes);
        buf
    }

    pub fn len(self) -> usize {
        self.len
    }

    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    pub fn addr(self) -> usize {
        self.start as usize
    }

    pub fn as_ptr(self) -> *mut u8 {
        self.start.cast()
    }

    #[inline]
    pub fn slice(self, offset: usize, len: usize) -> Self {
        assert!(offset <= self.len && len <= self.len - offset);
        Self { start: self.start.wrapping_byte_add(offset), len, ..self }
    }

    /// The same memory without its descriptor.
    pub fn unregistered(self) -> Self {
        Self { desc: null_mut(), ..self }
    }

    /// Cuts the range into `count` consecutive pieces of nearly equal length.
    pub fn split(self, count: usize) -> Vec<Self> {
        let edge = |index| self.len * index / count;
        (0..count).map(|i| self.slice(edge(i), edge(i + 1) - edge(i))).collect()
    }

    /// Copies `bytes` to the start of the range.
    pub fn write(self, bytes: &[u8]) {
        assert!(bytes.len() <= self.len);
        // SAFETY: in bounds, and no reference points into the range.
        unsafe { self.as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) }
    }

    pub fn fill(self, byte: u8) {
        // SAFETY: the range is valid.
        unsafe { self.as_ptr().write_bytes(byte, self.len) }
    }

    pub fn to_vec(self) -> Vec<u8> {
        let mut bytes = vec![0; self.len];
        // SAFETY: both ranges are valid for `len` bytes.
        unsafe { self.as_ptr().copy_to_nonoverlapping(bytes.as_mut_ptr(), self.len) };
        bytes
    }

    /// Reads every byte, as an application that uses a message would.
    pub fn checksum(self) -> u8 {
        // SAFETY: each byte is in the range.
        (0..self.len).fold(0, |sum, index| sum ^ unsafe { self.as_ptr().add(index).read() })
    }

    /// One load of the aligned word at `offset`, as a reader that polls memory makes.
    pub fn word(self, offset: usize) -> u64 {
        let word = self.slice(offset, 8).start.cast::<u64>();
        assert!(word.is_aligned());
        // SAFETY: in bounds and aligned.
        unsafe { word.read_volatile() }
    }
}

const MAX_PIECES: usize = 8;

/// The parallel arrays of ranges and descriptors that the vector calls take.
#[derive(Debug, Clone, Copy)]
pub struct Iov {
    ranges: [iovec; MAX_PIECES],
    descs: [*mut c_void; MAX_PIECES],
    pub(crate) count: usize,
}

// SAFETY: it only describes `Buf`s.
unsafe impl Send for Iov {}
// SAFETY: as above.
unsafe impl Sync for Iov {}

impl Iov {
    pub fn new(pieces: &[Buf]) -> Self {
        Self::elements(pieces, 1)
    }

    /// For atomics, whose `fi_ioc` counts elements of `size` bytes where `iovec` counts bytes.
    pub fn elements(pieces: &[Buf], size: usize) -> Self {
        assert!(pieces.len() <= MAX_PIECES);
        let piece = |index| pieces.get(index).copied().unwrap_or(Buf::NULL);
        Self {
            ranges: std::array::from_fn(|i| iovec { iov_base: piece(i).start, iov_len: piece(i).len / size }),
            descs: std::array::from_fn(|i| piece(i).desc),
            count: pieces.len(),
        }
    }

    #[inline(always)]
    pub(crate) fn ranges<T>(&self) -> *mut T {
        self.ranges.as_ptr().cast_mut().cast()
    }

    #[inline(always)]
    pub(crate) fn descs(&self) -> *mut *mut c_void {
        self.descs.as_ptr().cast_mut()
    }
}

impl From<Buf> for Iov {
    fn from(buf: Buf) -> Self {
        Self::new(&[buf])
    }
}

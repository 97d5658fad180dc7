//! Application memory that a neighbour may read, and reading a neighbour's.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use engine::{Keys, Pin};
use foldhash::HashMap;
use shim::Buffer;

/// A key holds the address of the loan's proof, shifted right by 3, under a serial number.
const PLACE_BITS: u32 = 45;

/// Lasts as long as the engine's `Pin`.
pub struct Loan {
    /// The key mixed with the link's identity, or 0 once the loan has ended.
    proof: AtomicU64,
    borrower: usize,
    buffer: Buffer,
}

impl Drop for Loan {
    fn drop(&mut self) {
        // SAFETY: the field is ours. Only another process reads it, so a plain store might be dropped.
        unsafe { self.proof.as_ptr().write_volatile(0) };
        std::sync::atomic::fence(Ordering::Release);
    }
}

pub struct Loans {
    identity: u64,
    serial: u64,
    by_key: HashMap<u64, Weak<Loan>>,
    prune_at: usize,
}

impl Loans {
    pub fn new(identity: u64) -> Self {
        Self { identity, serial: 0, by_key: HashMap::default(), prune_at: 0 }
    }

    pub fn lend(&mut self, borrower: usize, buffer: Buffer) -> Pin {
        if self.by_key.len() >= self.prune_at {
            self.by_key.retain(|_, loan| loan.strong_count() > 0);
            self.by_key.shrink_to(self.by_key.len() * 4 + 16);
            self.prune_at = self.by_key.len() * 2 + 8;
        }
        self.serial += 1;
        let loan = Arc::new(Loan { proof: AtomicU64::new(0), borrower, buffer });
        let key = (self.serial << PLACE_BITS) ^ (loan.proof.as_ptr() as u64 >> 3);
        loan.proof.store(key ^ self.identity, Ordering::Release);
        self.by_key.insert(key, Arc::downgrade(&loan));
        Pin { keys: Keys { local: 0, remote: key }, hold: Some(loan) }
    }

    /// The bytes that `borrower` asks for, if they are lent to it. They last as long as the loan.
    pub fn find(&self, borrower: usize, key: u64, address: u64, len: usize) -> Option<(Arc<Loan>, Buffer)> {
        let loan = self.by_key.get(&key)?.upgrade()?;
        let part = loan.buffer.part(address.checked_sub(loan.buffer.address())? as usize, len);
        (loan.borrower == borrower && part.len() == len).then_some((loan, part))
    }
}

/// A process that may let us read its memory.
#[derive(Clone, Copy)]
pub struct Lender {
    pub pid: libc::pid_t,
    pub identity: u64,
}

impl Lender {
    /// Fills `local` from `address` in the loan named `key`. Returns whether that worked.
    ///
    /// The same call then reads the loan's proof. That shows that the PID still names the lender,
    /// and that the loan lasted until the copy was over.
    pub fn read(self, local: Buffer, address: u64, key: u64) -> bool {
        let mut proof = 0u64;
        let piece = |start: u64, len| libc::iovec { iov_base: start as *mut _, iov_len: len };
        let ours = [piece(local.address(), local.len()), piece(&raw mut proof as u64, 8)];
        let theirs = [piece(address, local.len()), piece((key & ((1 << PLACE_BITS) - 1)) << 3, 8)];
        // SAFETY: the call writes only to `proof` and to a buffer that the application gave us to fill.
        let copied = unsafe { libc::process_vm_readv(self.pid, ours.as_ptr(), 2, theirs.as_ptr(), 2, 0) };
        copied == local.len() as isize + 8 && proof == key ^ self.identity
    }
}

/// # Safety
/// The buffer must be readable for `'a`.
#[inline(always)]
pub unsafe fn bytes<'a>(buffer: Buffer) -> &'a [u8] {
    // SAFETY: the caller's promise. Only an empty buffer may be null.
    if buffer.is_empty() { &[] } else { unsafe { std::slice::from_raw_parts(buffer.as_ptr(), buffer.len()) } }
}

//! Buffers with known contents.

use std::sync::Mutex;

use fabric_client::Buf;

/// One size for each protocol: inline, eager, either side of a packet, medium, long and read.
pub const SIZES: [usize; 9] = [0, 1, 33, 1000, 4096, 8900, 40_001, 200_003, 1_200_007];
/// The fewest sizes that reach the eager, medium and both long protocols.
pub const PROTOCOL_SIZES: [usize; 4] = [100, 40_001, 200_003, 1_200_007];
pub const UNTOUCHED: u8 = 0xee;
const GUARD: usize = 64;

static GUARDS: Mutex<Vec<Buf>> = Mutex::new(Vec::new());

/// Bytes that differ with the seed and do not repeat, so that a misplaced piece shows.
pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let word = |index: usize| {
        let mixed = ((seed as u64) << 32 | index as u64).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (mixed ^ mixed >> 32).to_le_bytes()
    };
    let mut bytes = (0..len.div_ceil(8)).map(word).collect::<Vec<_>>().into_flattened();
    bytes.truncate(len);
    bytes
}

pub fn outbox(seed: usize, len: usize) -> Buf {
    Buf::from_bytes(&pattern(seed, len))
}

/// Memory to receive into. The scenario fails if the bytes on either side of it change.
pub fn inbox(len: usize) -> Buf {
    let whole = Buf::new(len + 2 * GUARD);
    whole.fill(UNTOUCHED);
    GUARDS.lock().unwrap().extend([whole.slice(0, GUARD), whole.slice(GUARD + len, GUARD)]);
    whole.slice(GUARD, len)
}

pub fn check_guards() {
    GUARDS.lock().unwrap().iter().copied().for_each(assert_untouched);
}

#[track_caller]
pub fn assert_bytes(buf: Buf, expected: &[u8]) {
    let actual = buf.to_vec();
    if actual != expected {
        let offset = actual.iter().zip(expected).position(|(a, b)| a != b);
        panic!("{} bytes differ from the {} expected, first at {offset:?}", actual.len(), expected.len());
    }
}

#[track_caller]
pub fn assert_pattern(buf: Buf, seed: usize) {
    assert_bytes(buf, &pattern(seed, buf.len()));
}

#[track_caller]
pub fn assert_untouched(buf: Buf) {
    assert_bytes(buf, &vec![UNTOUCHED; buf.len()]);
}

pub fn word(value: u64) -> Buf {
    Buf::from_bytes(&value.to_ne_bytes())
}

/// The error number of a call that must fail.
#[track_caller]
pub fn refusal<T>(outcome: fabric_client::Result<T>) -> i32 {
    outcome.err().expect("the call is refused").code
}

/// A field of /proc/self/status, in bytes.
pub fn memory(field: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let kilobytes = status.lines().find_map(|line| line.strip_prefix(field)?.strip_suffix("kB")).unwrap();
    kilobytes.trim().parse::<usize>().unwrap() * 1024
}

/// The bytes that malloc has handed out and not had back.
pub fn live_heap() -> usize {
    // SAFETY: mallinfo2 has no preconditions.
    let heap = unsafe { libc::mallinfo2() };
    heap.uordblks + heap.hblkhd
}

pub fn open_descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

//! The card's access to registered memory.
//!
//! It goes through the kernel even inside one process, so a bad address is an error and no crash.

use std::collections::BTreeMap;
use std::io;
use std::sync::Mutex;
use std::time::Duration;

use arrayvec::ArrayVec;
use rustix::io::Errno;
use rustix::mm::{Advice, madvise};
use rustix::param::page_size;

use crate::work::Span;

const BLOCK: u64 = 128;
/// The end of a block, which a polling reader watches.
const FLAG: u64 = 8;

#[derive(Clone, Copy, PartialEq)]
pub enum Placement {
    Any,
    /// Each aligned block's flag lands after its body.
    InOrder,
    /// Each flag lands first, and long enough before its body for a reader to see it.
    Scrambled,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    ToPeer,
    FromPeer,
}

/// Copies all of the shorter side between this process's `local` and process `pid`'s `remote`.
pub fn copy(
    pid: libc::pid_t,
    direction: Direction,
    local: &[Span],
    remote: &[Span],
    placement: Placement,
) -> Result<(), Errno> {
    let flags_first = match placement {
        Placement::Any => return transfer(pid, direction, local, remote),
        Placement::InOrder => false,
        Placement::Scrambled => true,
    };
    copy_part(pid, direction, local, remote, flags_first)?;
    if flags_first {
        let pause = Duration::from_micros(20).try_into().map_err(|_| Errno::INVAL)?;
        let _ = rustix::thread::nanosleep(&pause);
    }
    copy_part(pid, direction, local, remote, !flags_first)
}

/// Copies either the flags or the bodies of the destination's blocks.
fn copy_part(
    pid: libc::pid_t,
    direction: Direction,
    local: &[Span],
    remote: &[Span],
    flags: bool,
) -> Result<(), Errno> {
    let (mut local, mut remote) = (local.iter().copied(), remote.iter().copied());
    let (mut here, mut there) = (local.next(), remote.next());
    let (mut near, mut far) = (ArrayVec::<Span, 64>::new(), ArrayVec::<Span, 64>::new());
    while let (Some(ours), Some(theirs)) = (here, there) {
        let within = if direction == Direction::ToPeer { theirs.address } else { ours.address } % BLOCK;
        let in_flag = within >= BLOCK - FLAG;
        let length = (if in_flag { BLOCK } else { BLOCK - FLAG } - within).min(ours.length).min(theirs.length);
        if in_flag == flags {
            near.push(Span { length, ..ours });
            far.push(Span { length, ..theirs });
        }
        if near.is_full() {
            transfer(pid, direction, &near.take(), &far.take())?;
        }
        let rest = |span: Span| {
            (span.length > length).then(|| Span { address: span.address + length, length: span.length - length })
        };
        here = rest(ours).or_else(|| local.next());
        there = rest(theirs).or_else(|| remote.next());
    }
    transfer(pid, direction, &near, &far)
}

pub fn total(spans: &[Span]) -> u64 {
    spans.iter().map(|span| span.length).sum()
}

fn transfer(pid: libc::pid_t, direction: Direction, local: &[Span], remote: &[Span]) -> Result<(), Errno> {
    let wanted = total(local).min(total(remote));
    if wanted == 0 {
        return Ok(());
    }
    let call = if direction == Direction::ToPeer { libc::process_vm_writev } else { libc::process_vm_readv };
    // SAFETY: a span is laid out as an iovec. The memory written is the card's own or was registered
    // for it, and the kernel checks that it is mapped.
    let copied =
        unsafe { call(pid, local.as_ptr().cast(), local.len() as _, remote.as_ptr().cast(), remote.len() as _, 0) };
    match copied {
        ..0 => Err(errno(io::Error::last_os_error())),
        _ if copied as u64 == wanted => Ok(()),
        _ => Err(Errno::FAULT),
    }
}

pub fn errno(error: io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
}

/// Ranges that the CPU cannot touch, by start, and where the card reaches each.
static ALIASES: Mutex<BTreeMap<u64, Span>> = Mutex::new(BTreeMap::new());

pub fn set_alias(address: u64, length: u64, alias: u64) {
    let mut aliases = crate::lock(&ALIASES);
    match alias {
        0 => aliases.remove(&address),
        _ => aliases.insert(address, Span { address: alias, length }),
    };
}

fn alias_of(span: Span) -> Option<u64> {
    let aliases = crate::lock(&ALIASES);
    let (start, alias) = aliases.range(..=span.address).next_back()?;
    (span.address - start + span.length <= alias.length).then(|| alias.address + (span.address - start))
}

pub fn pages(span: Span) -> u64 {
    let page = page_size() as u64;
    (span.address % page + span.length).div_ceil(page)
}

/// Faults memory in, as pinning does, and returns the address at which the card reaches it.
pub fn fault_in(span: Span, writable: bool) -> Result<u64, Errno> {
    let address = alias_of(span).unwrap_or(span.address);
    let start = address - address % page_size() as u64;
    let advice = if writable { Advice::LinuxPopulateWrite } else { Advice::LinuxPopulateRead };
    // SAFETY: populating changes no contents.
    unsafe { madvise(start as *mut _, (address - start + span.length) as usize, advice) }.map_err(|_| Errno::FAULT)?;
    Ok(address)
}

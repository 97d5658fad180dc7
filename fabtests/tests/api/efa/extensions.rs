//! The tables of `fi_ext_efa.h`, declared here as that header has them.

use std::ffi::{CStr, c_char, c_int};
use std::ptr;
use std::sync::atomic::{Ordering::SeqCst, fence};

use super::{direct_hints, is_new_stack};
use crate::harness::*;

scenarios!([efa]: each_table_belongs_to_its_fabric, a_program_can_drive_the_rings_itself);

#[repr(C)]
#[derive(Default)]
struct WorkRing {
    buffer: *mut u64,
    entry_size: u32,
    entries: u32,
    doorbell: *mut u32,
    max_batch: u32,
}

#[repr(C)]
#[derive(Default)]
struct CompletionRing {
    buffer: *mut u32,
    entry_size: u32,
    entries: u32,
}

#[repr(C)]
struct Gda {
    query_addr: extern "C" fn(*mut fid_ep, fi_addr_t, &mut u16, &mut u16, &mut u32) -> c_int,
    query_qp_wqs: extern "C" fn(*mut fid_ep, &mut WorkRing, &mut WorkRing) -> c_int,
    query_cq: extern "C" fn(*mut fid_cq, &mut CompletionRing) -> c_int,
    cq_open_ext: usize,
    get_mr_lkey: extern "C" fn(*mut fid_mr) -> u64,
}

type Features = extern "C" fn(*const c_char) -> bool;
type QueryRegion = extern "C" fn(*mut fid_mr, &mut [u16; 4]) -> c_int;

fn table<T>(object: &dyn Object, name: &CStr) -> std::result::Result<&'static T, c_int> {
    let mut table = ptr::null_mut();
    // SAFETY: the object is open, and `T` is the table of that name.
    unsafe {
        match (*(*object.fid()).ops).ops_open.unwrap()(object.fid(), name.as_ptr(), 0, &mut table, ptr::null_mut()) {
            0 => Ok(&*table.cast()),
            error => Err(-error),
        }
    }
}

fn each_table_belongs_to_its_fabric() {
    let (plain, direct) = (peer(), peer_with(&direct_hints(0, 0), Setup::default(), |_| ()));
    let has =
        |node: &Node, feature: &CStr| table::<Features>(&node.fabric, c"efa feature ops").unwrap()(feature.as_ptr());
    assert!(has(&direct, c"mixed_hmem_iov") && !has(&direct, c"other") && !has(&plain, c"mixed_hmem_iov"));
    assert_eq!(table::<Gda>(&plain.domain, c"efa gda ops").err(), Some(FI_EOPNOTSUPP));
    assert_eq!(table::<Gda>(&direct.domain, c"efa other ops").err(), Some(FI_EINVAL));

    // softnic has no interconnects to name, so the driver's refusal is what comes through.
    let query = table::<QueryRegion>(&plain.domain, c"efa domain ops").unwrap();
    assert!(query(plain.register(word(1)).raw(), &mut [0; 4]) < 0);
    assert_eq!(query(ptr::null_mut(), &mut [0; 4]), -FI_EINVAL);
}

fn a_program_can_drive_the_rings_itself() {
    let (a, b) = pair_with(&direct_hints(0, 0), Setup::default());
    a.paused.set(true);
    let gda = table::<Gda>(&a.domain, c"efa gda ops").unwrap();
    let (mut ah, mut qpn, mut qkey) = (0, 0, 0);
    assert_eq!((gda.query_addr)(a.ep.raw(), 1, &mut ah, &mut qpn, &mut qkey), -FI_EINVAL);
    assert_eq!((gda.query_addr)(a.ep.raw(), OTHER, &mut ah, &mut qpn, &mut qkey), 0);
    let (mut send, mut receive, mut completions) = Default::default();
    let statuses =
        [(gda.query_qp_wqs)(a.ep.raw(), &mut send, &mut receive), (gda.query_cq)(a.tx.raw(), &mut completions)];
    if !is_new_stack() {
        return assert_eq!(statuses, [-FI_EOPNOTSUPP; 2]);
    }
    assert_eq!((statuses, send.entry_size, receive.entry_size), ([0; 2], 64, 16));

    let (out, into) = (a.register(outbox(1, 100)), b.register(inbox(100)).buf);
    post(|| b.ep.recv(into, ANY, 1));
    // Request 7: a send of one piece that wants a completion.
    let head = 7 | 0x1c80 << 16 | u64::from(qpn) << 32 | 1 << 48;
    let piece = 100 | (gda.get_mr_lkey)(out.raw()) << 32;
    let entry = [head, u64::from(ah) << 32, qkey.into(), 0, piece, out.buf.addr() as u64, 0, 0];
    // SAFETY: these are the first entries of rings that nothing else uses, and a doorbell.
    let completion = unsafe {
        send.buffer.cast::<[u64; 8]>().write_volatile(entry);
        fence(SeqCst);
        send.doorbell.write_volatile(1);
        wait_for(|| Some(completions.buffer.read_volatile()).filter(|word| word & 1 << 24 != 0))
    };
    assert_eq!((completion & 0xff_ffff, b.received().len), (7, 100));
    assert_pattern(into, 1);
}

//! `fi_cq_readerr`: order, layouts and buffers.

use std::mem::offset_of;
use std::rc::Rc;

use crate::harness::*;

scenarios! {
    errors_keep_their_place,
    readerr_fills_exactly_the_callers_layout,
    err_data_is_capped_or_lent,
    two_errors_share_no_fields,
    polling_allocates_nothing,
}

const POISON: u8 = 0xa5;
const ENTRY: usize = size_of::<fi_cq_err_entry>();

/// Leaves `b` unpolled, with one truncation at the head of its receive queue.
fn truncate_one(a: &Peer, b: &Peer) {
    a.flush(OTHER, b);
    b.paused.set(true);
    b.trecv(inbox(2), 5, 1);
    post(|| a.ep.tinjectdata(word(1), 6, OTHER, 5));
    wait_until(|| b.rx.read(&mut [Default::default()]).is_err_and(|error| error.code == FI_EAVAIL));
}

/// Calls readerr on poisoned memory, and gives the entry and the bytes that it occupied.
fn read_poisoned(cq: &Cq, err_data: Buf) -> (fi_cq_err_entry, Vec<u8>) {
    let space = Buf::new(ENTRY + 32);
    space.fill(POISON);
    let entry = space.as_ptr().cast::<fi_cq_err_entry>();
    // SAFETY: the space is aligned, larger than any layout, and describes a real buffer.
    unsafe {
        ((*entry).err_data, (*entry).err_data_size) = (err_data.as_ptr().cast(), err_data.len());
        assert_eq!(cq.readerr(entry), Ok(1));
        (*entry, space.to_vec())
    }
}

fn errors_keep_their_place() {
    let (a, b) = pair();
    a.flush(OTHER, &b);
    b.paused.set(true);
    assert_eq!(refusal(b.rx.failure()), FI_EAGAIN);
    let last = inbox(8);
    for (context, into) in [inbox(8), inbox(1), last].into_iter().enumerate() {
        b.trecv(into, 1, context);
        post(|| a.ep.tinject(word(9), OTHER, 1));
    }
    wait_until(|| {
        let _ = b.rx.read(&mut []);
        last.word(0) == 9
    });
    let mut entries = [fi_cq_tagged_entry::default(); 8];
    assert_eq!(refusal(b.rx.failure()), FI_EAGAIN, "the head is a success");
    assert_eq!((b.rx.read(&mut entries), entries[0].op_context as usize), (Ok(1), 0));
    for _ in 0..2 {
        assert_eq!(refusal(b.rx.read(&mut entries)), FI_EAVAIL);
    }
    let failure = b.rx.failure().unwrap();
    assert_eq!((failure.entry.context, failure.err), (1, FI_ETRUNC));
    assert!(!failure.message.is_empty());
    assert_eq!((b.rx.read(&mut entries), entries[0].op_context as usize), (Ok(1), 2));
    assert_eq!(b.rx.read(&mut entries), Ok(0));
}

fn pair_at(version: u32) -> (Rc<Peer>, Rc<Peer>) {
    let hints = hints(0).with(|hints| {
        hints.api_version = version;
        if version < FI_VERSION(1, 5) {
            hints.domain_mut().mr_mode = FI_MR_BASIC;
        }
    });
    pair_with(&hints, Setup::default())
}

fn readerr_fills_exactly_the_callers_layout() {
    let layouts = [
        (FI_VERSION(1, 4), offset_of!(fi_cq_err_entry, err_data_size)),
        (FI_VERSION(1, 5), offset_of!(fi_cq_err_entry, src_addr)),
        (FI_VERSION(1, 19), offset_of!(fi_cq_err_entry, src_addr)),
        (FI_VERSION(1, 20), ENTRY),
    ];
    for (version, size) in layouts.into_iter().filter(|layout| layout.0 <= library_version().unwrap()) {
        let (a, b) = pair_at(version);
        truncate_one(&a, &b);
        let (entry, bytes) = read_poisoned(&b.rx, Buf::NULL);
        assert_eq!((entry.err, entry.len, entry.olen, entry.tag, entry.data), (FI_ETRUNC, 2, 6, 5, 6));
        assert!(!bytes[..size].chunks(4).any(|field| field == [POISON; 4]), "a field is unset: {bytes:x?}");
        let mut beyond = vec![POISON; bytes.len()];
        beyond[offset_of!(fi_cq_err_entry, err_data_size)..][..8].fill(0);
        assert_eq!(bytes[size..], beyond[size..], "version {version:x}");
    }
}

fn err_data_is_capped_or_lent() {
    let (a, b) = pair();
    truncate_one(&a, &b);
    let (lent, _) = read_poisoned(&b.rx, Buf::NULL);
    assert!(lent.err_data_size == 0 || !lent.err_data.is_null());
    assert!(lent.err_data_size <= b.info.domain().max_err_data);
    for room in [1, 1000] {
        b.paused.set(false);
        truncate_one(&a, &b);
        let space = inbox(room);
        let (entry, _) = read_poisoned(&b.rx, space);
        assert_eq!(entry.err_data_size, lent.err_data_size.min(room));
        assert!(entry.err_data_size == 0 || entry.err_data == space.as_ptr().cast());
    }
}

fn two_errors_share_no_fields() {
    let (a, b) = pair();
    truncate_one(&a, &b);
    b.rx.failure().unwrap();
    b.paused.set(false);
    post(|| b.ep.recv(inbox(8), ANY, 3));
    b.ep.cancel(3).unwrap();
    let failure = b.receive_outcome().unwrap_err();
    assert_eq!((failure.err, failure.olen, failure.entry.tag, failure.entry.data), (FI_ECANCELED, 0, 0, 0));
    assert_eq!(failure.entry.flags, FI_MSG | FI_RECV);
}

/// `oxfab bench` counts calls to malloc; this catches growth.
fn polling_allocates_nothing() {
    let (a, b) = pair();
    a.deliver(OTHER, &b, 8);
    linger();
    let (before, mut entries) = (live_heap(), [fi_cq_tagged_entry::default(); 4]);
    for _ in 0..1_000_000 {
        assert_eq!(b.rx.read(&mut entries), Ok(0));
    }
    assert_eq!(live_heap(), before);
}

//! What aws-ofi-nccl asks for and does, replayed: its hints, its options and each protocol's calls.

use std::rc::Rc;

use super::{EVERYTHING, gpu, memory_with};
use crate::harness::*;

/// The plug-in's buffer for an address.
const LONGEST_ADDRESS: usize = 56;
const SIZES: [usize; 5] = [4, 512, 8192, 70_000, 1 << 20];

scenarios!([srd_in_order, srd_scrambled]: rdma_protocol);
scenarios!([srd, card_and_host, rc]: sendrecv_protocol);

fn nccl_hints(caps: u64, threading: fi_threading) -> Info {
    let caps = caps | FI_MSG | FI_HMEM | FI_LOCAL_COMM | FI_REMOTE_COMM;
    Info::hints(&hints(0).provider_name(), FI_EP_RDM, caps).with(|hints| {
        hints.mode = FI_CONTEXT | FI_CONTEXT2;
        let domain = hints.domain_mut();
        domain.mr_mode |= FI_MR_LOCAL | FI_MR_HMEM | FI_MR_ENDPOINT;
        (domain.mr_key_size, domain.threading) = (2, threading);
    })
}

/// Two endpoints, each of which also knows itself at the address after [`OTHER`].
fn open(hints: &Info, format: fi_cq_format, configure: impl Fn(&Node)) -> (Rc<Peer>, Rc<Peer>, fi_addr_t) {
    let [a, b] = [(); 2].map(|()| {
        peer_with(hints, Setup { format, cq_size: 12288, ..Setup::default() }, |node| {
            node.ep.setopt(FI_OPT_SHARED_MEMORY_PERMITTED, false).unwrap();
            node.ep.setopt(FI_OPT_CUDA_API_PERMITTED, false).unwrap();
            configure(node);
        })
    });
    assert!(a.ep.name().unwrap().len() <= LONGEST_ADDRESS);
    let (a, b) = introduce(a, b);
    let itself = b.meet(&b).unwrap();
    (a, b, itself)
}

fn context() -> usize {
    Buf::new(size_of::<fi_context2>()).addr()
}

/// The plug-in makes received data visible to the GPU by reading a little of it back.
fn flush(receiver: &Peer, itself: fi_addr_t, received: &Mr, expected: &[u8]) {
    let (landing, context) = (receiver.register(Buf::new(4)), context());
    post(|| receiver.ep.read(landing.buf, itself, received.remote(), context));
    assert_eq!((receiver.sent().context, &landing.buf.to_vec()[..]), (context, &expected[..4]));
}

fn sendrecv_protocol() {
    let gpu = gpu(EVERYTHING);
    let hints = nccl_hints(FI_TAGGED | FI_RMA | FI_READ, FI_THREAD_SAFE).with(|hints| {
        (hints.tx_mut().msg_order, hints.rx_mut().msg_order) = (FI_ORDER_SAS, FI_ORDER_SAS);
    });
    let (a, b, itself) = open(&hints, FI_CQ_FORMAT_TAGGED, |_| ());
    for size in SIZES {
        let bytes = pattern(size, size);
        // NCCL's receives are as large as a slot, whatever comes.
        let (source, sink) = (memory_with(gpu, true, &a, &bytes), memory_with(gpu, true, &b, &vec![0; 1 << 20]));
        let before = gpu.calls(c"");
        _ = (b.trecv(sink.buf, 5, context()), a.tsend(source.buf, 5, context()), a.sent());
        assert_eq!(b.received().len, size);
        flush(&b, itself, &sink, &bytes);
        assert_eq!(gpu.calls(c""), before);
        assert!(gpu.read(sink.buf.slice(0, size)) == bytes);
    }
}

fn rdma_protocol() {
    let gpu = gpu(EVERYTHING);
    let hints = nccl_hints(FI_RMA, FI_THREAD_COMPLETION).with(|hints| hints.domain_mut().cq_data_size = 4);
    if library_version().unwrap() < FI_VERSION(1, 22) {
        // The old stack's libefa knows of no RDMA write. The plug-in must learn that, and so decline.
        let peer = peer_with(&hints, Setup::default(), |_| ());
        return assert_eq!(peer.ep.getopt(FI_OPT_EFA_EMULATED_WRITE), Ok(true));
    }
    let (a, b, itself) = open(&hints, FI_CQ_FORMAT_DATA, |node| {
        assert_eq!(node.info.fabric_name(), "efa-direct");
        assert_eq!(node.ep.getopt(FI_OPT_EFA_EMULATED_WRITE), Ok(false));
        node.ep.getopt::<usize>(FI_OPT_INJECT_RMA_SIZE).unwrap();
        node.ep.setopt(FI_OPT_MAX_MSG_SIZE, 8192usize).unwrap();
        // A refusal makes the plug-in give up NCCL's LL128 protocol.
        let in_order = node.ep.setopt(FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES, true).map_err(|error| error.code);
        assert_eq!(in_order, if link() == "srd_in_order" { Ok(()) } else { Err(FI_EOPNOTSUPP) });
    });

    // Eager: a header from the host and data from the GPU, into a bounce buffer, then a read from oneself.
    let (header, eager) = (a.register(Buf::from_bytes(b"head")), memory_with(gpu, true, &a, b"tail"));
    let (bounce, sink) = (b.register(Buf::new(8192)), memory_with(gpu, true, &b, &[0; 8]));
    let (pieces, landing) = (Iov::new(&[header.buf, eager.buf]), Iov::from(bounce.buf));
    post(|| b.ep.recvmsg(&Msg::new(&landing, ANY, context()), 0));
    post(|| a.ep.sendmsg(&Msg { data: 9, ..Msg::new(&pieces, OTHER, context()) }, FI_REMOTE_CQ_DATA));
    let (arrival, _) = (b.received(), a.sent());
    _ = (post(|| b.ep.read(sink.buf, itself, bounce.remote(), context())), b.sent());
    assert_eq!((arrival.len, arrival.data, &gpu.read(sink.buf)[..]), (8, 9, &b"headtail"[..]));

    // The rest: stripes written with data, into memory that NCCL registered as a dma-buf.
    for size in SIZES {
        let bytes = pattern(size, size);
        let (source, memory) = (memory_with(gpu, true, &a, &bytes), gpu.allocate(1 << 20));
        let attributes =
            fi_mr_attr { access: FI_REMOTE_WRITE | FI_REMOTE_READ, iface: FI_HMEM_CUDA, ..Default::default() };
        let sink = b.domain.register_dmabuf(memory, gpu.dmabuf(memory), attributes).unwrap();
        for (stripe, flags) in source.buf.split(2).into_iter().zip([FI_MORE, 0]) {
            let pieces = Iov::from(stripe);
            let remote = &[sink.remote().offset(stripe.addr() - source.buf.addr()).range(stripe.len())];
            post(|| {
                a.ep.writemsg(
                    &Msg { data: 3, remote, ..Msg::new(&pieces, OTHER, context()) },
                    FI_REMOTE_CQ_DATA | flags,
                )
            });
        }
        let arrivals = [b.received(), b.received()];
        assert!(arrivals.iter().all(|arrival| arrival.flags & FI_REMOTE_WRITE != 0 && arrival.data == 3));
        assert_eq!((arrivals[0].len + arrivals[1].len, a.sent_contexts(2).len()), (size, 2));
        flush(&b, itself, &sink, &bytes);
        assert!(gpu.read(memory.slice(0, size)) == bytes);
    }
}

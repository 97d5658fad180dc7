//! GPU memory, on softgpu. Its memory faults under the CPU, so any stray access ends the scenario.

mod faults;
mod nccl;

use std::rc::Rc;

use crate::harness::*;

pub const EVERYTHING: &str = "gpudirect,peer-memory,dma-buf,ipc";
const LONG_ENOUGH_FOR_IPC: usize = 1_200_007;

fn library(features: &str) -> std::path::PathBuf {
    // SAFETY: scenarios call this first, before any thread is started.
    unsafe { std::env::set_var("SOFTGPU", features) };
    build_directory().join("libsoftgpu.so")
}

pub fn gpu(features: &str) -> Gpu {
    Gpu::open(&library(features))
}

fn uses_real_gpu() -> bool {
    std::env::var_os("OXFAB_TEST_CUDA").is_some()
}

/// One that no card reaches. `OXFAB_TEST_CUDA=1` makes it this machine's own, with NVIDIA's driver.
fn unreachable_gpu() -> Gpu {
    if !uses_real_gpu() {
        return gpu("ipc");
    }
    // SAFETY: as in `library`.
    unsafe { std::env::set_var("FI_HMEM_DISABLE_P2P", "1") };
    Gpu::open("libcuda.so.1".as_ref())
}

fn gpu_hints() -> Info {
    hints(FI_HMEM).with(|hints| hints.domain_mut().mr_mode |= FI_MR_HMEM)
}

fn gpu_pair(configure: impl Fn(&Node)) -> (Rc<Peer>, Rc<Peer>) {
    let [a, b] = [(); 2].map(|()| peer_with(&gpu_hints(), Setup::default(), &configure));
    let (a, b) = introduce(a, b);
    // Each learns what the other's card can do.
    a.deliver(OTHER, &b, 1);
    b.deliver(OTHER, &a, 1);
    linger();
    (a, b)
}

const ALL_ACCESS: u64 = FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;

fn try_register(domain: &Domain, buf: Buf, access: u64) -> Result<Mr> {
    domain.register_attr(buf, fi_mr_attr { access, iface: FI_HMEM_CUDA, ..Default::default() }, 0)
}

/// Registered memory that holds `bytes`. On the GPU it starts at an odd place in its allocation.
fn memory_with(gpu: Gpu, on_gpu: bool, node: &Node, bytes: &[u8]) -> Mr {
    let region = match on_gpu {
        true => try_register(&node.domain, gpu.allocate(bytes.len() + 5000).slice(4104, bytes.len()), ALL_ACCESS),
        false => node.domain.register(Buf::new(bytes.len())),
    };
    region.inspect(|region| gpu.write(region.buf, bytes)).unwrap()
}

/// Every kind of transfer, between each kind of memory. `quietly` wraps the part that the providers do.
fn exercise(gpu: Gpu, a: &Peer, b: &Peer, quietly: impl Fn(&dyn Fn())) {
    for (from_gpu, to_gpu) in [(true, true), (true, false), (false, true)] {
        for size in [1, 1000, 8900, 40_001, 1_200_007] {
            let (bytes, blank) = (pattern(size, size), vec![UNTOUCHED; size + 8]);
            let source = memory_with(gpu, from_gpu, a, &bytes);
            let sink = memory_with(gpu, to_gpu, b, &blank);
            let (out, into) = (source.buf, sink.buf.slice(0, size));
            let expected = || b.trecv(into, 1, 1);
            let transfers: [&dyn Fn(); 5] = [
                &|| _ = (expected(), a.tsend(out, 1, 2), b.received(), a.sent()),
                &|| _ = (a.tsend(out, 1, 2), a.flush(OTHER, b), expected(), b.received(), a.sent()),
                &|| {
                    post(|| b.ep.trecvv(&Iov::new(&into.split(2)), ANY, 1, 0, 1));
                    post(|| a.ep.tsendv(&Iov::new(&out.split(3)), OTHER, 1, 2));
                    _ = (b.received(), a.sent());
                },
                &|| _ = (post(|| a.ep.writedata(out, 7, OTHER, sink.remote(), 2)), b.received(), a.sent()),
                &|| _ = (post(|| b.ep.read(into, OTHER, source.remote(), 2)), b.sent()),
            ];
            for (index, transfer) in transfers.into_iter().enumerate() {
                gpu.write(sink.buf, &blank);
                quietly(transfer);
                let is_right = gpu.read(sink.buf) == [&bytes, &blank[..8]].concat();
                assert!(is_right, "transfer {index} of {size} bytes, from GPU {from_gpu}, to GPU {to_gpu}");
            }
        }
    }

    let [operand, result] = [2u64, 0].map(|value| memory_with(gpu, true, a, &value.to_ne_bytes()));
    let target = memory_with(gpu, true, b, &40u64.to_ne_bytes());
    let sum = Atomic { datatype: FI_UINT64, op: FI_SUM };
    quietly(&|| _ = (post(|| a.ep.fetch_atomic(sum, operand.buf, result.buf, OTHER, target.remote(), 3)), a.sent()));
    assert_eq!([gpu.read(result.buf), gpu.read(target.buf)], [40u64, 42].map(|value| value.to_ne_bytes().to_vec()));

    let pieces = Iov::from(operand.buf);
    quietly(&|| {
        b.trecv(target.buf, 0, 1);
        post(|| a.ep.tsendmsg(&Msg::new(&pieces, OTHER, 2), FI_INJECT));
        _ = (b.received(), a.sent());
    });
    assert_eq!(gpu.read(target.buf), 2u64.to_ne_bytes());
}

fn exercise_plainly(gpu: Gpu, configure: impl Fn(&Node)) {
    let (a, b) = gpu_pair(configure);
    exercise(gpu, &a, &b, |transfer| transfer());
}

/// A long message between two GPU buffers, and the number of copies that the driver made for it.
fn copies_in_a_long_message(gpu: Gpu, configure: impl Fn(&Node)) -> u64 {
    let (a, b) = gpu_pair(configure);
    let bytes = pattern(1, 300_000);
    let (source, sink) = (memory_with(gpu, true, &a, &bytes), memory_with(gpu, true, &b, &vec![0; bytes.len()]));
    let before = gpu.calls(c"cuMemcpy");
    _ = (b.trecv(sink.buf, 1, 1), a.tsend(source.buf, 1, 2), b.received(), a.sent());
    let copies = gpu.calls(c"cuMemcpy") - before;
    assert_eq!(gpu.read(sink.buf), bytes);
    copies
}

scenarios!([srd, srd_no_rdma, card_and_host, local, rc]: by_peer_memory, staged);
scenarios!([srd, rc]: by_dma_buf, the_card_moves_long_messages_unless_that_is_disabled, a_false_claim_to_admit_cards);
scenarios!([srd, srd_no_rdma, card_and_host, rc]: no_call_to_the_driver_once_forbidden);
scenarios!([srd, local]: a_host_only_run_makes_no_context, options_that_cannot_be_kept_are_refused);
scenarios!([srd, rc]: registration_makes_copies_synchronous_unless_calls_are_forbidden);
scenarios!([srd]: no_driver_means_no_offer, efa_direct_remembers_that_calls_are_forbidden);
scenarios!([rc_backup]: the_cards_copies_outlive_a_port, the_cards_copies_outlive_a_device);
scenarios!([local, card_and_host]: processes_on_one_host_use_ipc);

fn by_peer_memory() {
    exercise_plainly(gpu("gpudirect,peer-memory"), |_| ());
}

fn by_dma_buf() {
    let gpu = gpu("dma-buf");
    assert_eq!(copies_in_a_long_message(gpu, |_| ()), 0);
    exercise_plainly(gpu, |_| ());
}

fn staged() {
    exercise_plainly(unreachable_gpu(), |_| ());
}

fn the_card_moves_long_messages_unless_that_is_disabled() {
    let gpu = gpu(EVERYTHING);
    let disable = |node: &Node| node.ep.setopt(FI_OPT_FI_HMEM_P2P, FI_HMEM_P2P_DISABLED).unwrap();
    assert_eq!(copies_in_a_long_message(gpu, |_| ()), 0);
    assert!(copies_in_a_long_message(gpu, disable) > 2);
    exercise_plainly(gpu, disable);
}

fn no_call_to_the_driver_once_forbidden() {
    let gpu = gpu(EVERYTHING);
    let (a, b) = gpu_pair(forbid_calls);
    exercise(gpu, &a, &b, |transfer| {
        let before = gpu.calls(c"");
        transfer();
        assert_eq!(gpu.calls(c""), before);
    });
}

/// Whether registering GPU memory sets `SYNC_MEMOPS`, without which `cudaMemcpy` may return early.
fn makes_copies_synchronous(gpu: Gpu, hints: &Info, configure: impl Fn(&Node)) -> bool {
    let peer = peer_with(hints, Setup::default(), configure);
    let before = gpu.calls(c"cuPointerSetAttribute");
    try_register(&peer.domain, gpu.allocate(8), FI_SEND).unwrap();
    gpu.calls(c"cuPointerSetAttribute") > before
}

fn forbid_calls(node: &Node) {
    node.ep.setopt(FI_OPT_CUDA_API_PERMITTED, false).unwrap();
}

fn registration_makes_copies_synchronous_unless_calls_are_forbidden() {
    let (gpu, hints) = (gpu(EVERYTHING), gpu_hints());
    let require_card = |node: &Node| node.ep.setopt(FI_OPT_FI_HMEM_P2P, FI_HMEM_P2P_REQUIRED).unwrap();
    assert!(makes_copies_synchronous(gpu, &hints, |_| ()));
    assert!(makes_copies_synchronous(gpu, &hints, require_card));
    assert!(!makes_copies_synchronous(gpu, &hints, forbid_calls));
    assert!(!makes_copies_synchronous(gpu, &hints, |node| _ = (require_card(node), forbid_calls(node))));
}

fn efa_direct_remembers_that_calls_are_forbidden() {
    let gpu = gpu(EVERYTHING);
    let hints = Info::hints("efa", FI_EP_RDM, FI_MSG | FI_HMEM).with_fabric("efa-direct").with(|hints| {
        hints.mode = FI_CONTEXT2;
        hints.domain_mut().mr_mode |= FI_MR_LOCAL | FI_MR_HMEM;
    });
    assert!(makes_copies_synchronous(gpu, &hints, |node| node.ep.setopt(FI_OPT_CUDA_API_PERMITTED, true).unwrap()));
    assert!(!makes_copies_synchronous(gpu, &hints, forbid_calls));
}

/// Short messages between GPU buffers, which the cards copy, before and after `fault` strikes the first card.
fn the_cards_copies_outlive(fault: &str) {
    let gpu = gpu(EVERYTHING);
    let (a, b) = gpu_pair(forbid_calls);
    let [source, sink] = [&a, &b].map(|peer| memory_with(gpu, true, peer, &[0; 1000]));
    for round in 0..3 {
        if round == 1 {
            inject_fault(fault);
        }
        gpu.write(source.buf, &pattern(round, 1000));
        _ = (b.trecv(sink.buf, 1, 1), a.tsend(source.buf, 1, 2), b.received(), a.sent());
        assert!(gpu.read(sink.buf) == pattern(round, 1000));
    }
}

fn the_cards_copies_outlive_a_port() {
    the_cards_copies_outlive("port-down,device=0,at=1");
}

fn the_cards_copies_outlive_a_device() {
    the_cards_copies_outlive("fatal,device=0,at=1");
}

/// The GPU would let a card in, but the kernel has no way to do it.
fn a_false_claim_to_admit_cards() {
    let gpu = gpu("gpudirect");
    let (a, b) = gpu_pair(|node| assert_eq!(refusal(node.ep.setopt(FI_OPT_CUDA_API_PERMITTED, false)), FI_EOPNOTSUPP));
    let bytes = pattern(1, 1_200_007);
    let [out, into] =
        [&a, &b].map(|peer| try_register(&peer.domain, gpu.allocate(bytes.len()), FI_SEND | FI_RECV).unwrap());
    gpu.write(out.buf, &bytes);
    _ = (b.trecv(into.buf, 1, 1), a.tsend(out.buf, 1, 2), b.received(), a.sent());
    assert_eq!(gpu.read(into.buf), bytes);
    assert!(try_register(&a.domain, gpu.allocate(8), FI_REMOTE_WRITE).is_err());
}

fn a_host_only_run_makes_no_context() {
    let gpu = Gpu::load(&library(EVERYTHING));
    let (a, b) = pair();
    a.deliver(OTHER, &b, 1);
    assert_eq!(gpu.calls(c""), 0);
    let (a, b) = gpu_pair(|_| ());
    PROTOCOL_SIZES.into_iter().for_each(|size| _ = a.deliver(OTHER, &b, size));
    assert_eq!([c"cuInit", c"cuCtx", c"cuDevicePrimaryCtx", c"cuMem"].map(|name| gpu.calls(name)), [1, 0, 0, 0]);
}

fn options_that_cannot_be_kept_are_refused() {
    let _gpu = unreachable_gpu();
    let peer = peer_with(&gpu_hints(), Setup::default(), |node| {
        assert_eq!(refusal(node.ep.setopt(FI_OPT_CUDA_API_PERMITTED, false)), FI_EOPNOTSUPP);
        assert_eq!(refusal(node.ep.setopt(FI_OPT_FI_HMEM_P2P, FI_HMEM_P2P_REQUIRED)), FI_EOPNOTSUPP);
        assert_eq!(refusal(node.ep.setopt(FI_OPT_FI_HMEM_P2P, 9)), FI_EINVAL);
        node.ep.setopt(FI_OPT_FI_HMEM_P2P, FI_HMEM_P2P_PREFERRED).unwrap();
    });
    assert_eq!(peer.ep.getopt(FI_OPT_FI_HMEM_P2P), Ok(FI_HMEM_P2P_PREFERRED));
    assert_eq!(refusal(try_register(&peer.domain, Buf::new(8), FI_SEND)), FI_EINVAL);
    let rocm = fi_mr_attr { access: FI_SEND, iface: FI_HMEM_ROCR, ..Default::default() };
    assert_eq!(refusal(peer.domain.register_attr(Buf::new(8), rocm, 0)), FI_ENOSYS);
}

fn no_driver_means_no_offer() {
    // SAFETY: as in `library`. It hides the driver of a machine that has one.
    unsafe { std::env::set_var("FI_HMEM", "system") };
    assert!(gpu_hints().first().is_err());
    assert_eq!(refusal(peer().ep.setopt(FI_OPT_CUDA_API_PERMITTED, false)), FI_EINVAL);
}

fn processes_on_one_host_use_ipc() {
    const SIZE: usize = LONG_ENOUGH_FOR_IPC;
    let gpu = unreachable_gpu();
    // Only softgpu counts its calls.
    let calls = |name| (!uses_real_gpu()).then(|| gpu.calls(name));
    let stage = partner(|line| {
        let sender = peer_with(&gpu_hints(), Setup::default(), |_| ());
        line.meet(&sender);
        let (source, target) =
            (memory_with(gpu, true, &sender, &pattern(1, SIZE)), line.swap_remote(Remote::default()));
        (0..3).for_each(|_| _ = (sender.tsend(source.buf, 1, 2), sender.sent()));
        _ = (post(|| sender.ep.writedata(source.buf, 7, OTHER, target, 2)), sender.sent());
        line.barrier();
    });
    let mut partner = stage.start();
    let receiver = peer_with(&gpu_hints(), Setup::default(), |_| ());
    partner.line.meet(&receiver);
    let [whole, short, host, target] =
        [true, true, false, true].map(|on_gpu| memory_with(gpu, on_gpu, &receiver, &vec![0; SIZE]));
    partner.line.swap_remote(target.remote());

    let before = calls(c"cuMemcpy");
    _ = (receiver.trecv(whole.buf, 1, 1), receiver.received());
    assert_eq!(calls(c"cuMemcpy"), before.map(|copies| copies + 1));
    receiver.trecv(short.buf.slice(0, 1000), 1, 1);
    assert_eq!(receiver.receive_outcome().unwrap_err().err, FI_ETRUNC);
    _ = (receiver.trecv(host.buf, 1, 1), receiver.received(), receiver.received());
    [whole, host, target].iter().for_each(|region| assert!(gpu.read(region.buf) == pattern(1, SIZE)));
    assert!(gpu.read(short.buf) == [pattern(1, 1000), vec![0; SIZE - 1000]].concat());
    [c"cuIpcOpen", c"cuIpcClose"].into_iter().filter_map(calls).for_each(|count| assert_eq!(count, 3));
    partner.line.barrier();
    partner.finish();
}

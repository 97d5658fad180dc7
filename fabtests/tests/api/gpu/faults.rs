//! Copies that the GPU's driver fails, and memory that its owner takes back.

use super::*;

scenarios!([srd, local, rc]: a_failed_copy_fails_its_own_message, a_failed_copy_fails_the_access_that_needed_it);
scenarios!([local]: memory_that_was_taken_back_is_not_received);

fn while_copies_fail(gpu: Gpu, work: impl FnOnce()) {
    gpu.fail_copies(1000);
    work();
    gpu.fail_copies(0);
}

fn a_failed_copy_fails_its_own_message() {
    let gpu = gpu("");
    let (a, b) = gpu_pair(|_| ());
    for size in [1, 1000, 40_001, 1_200_007] {
        let [source, sink] = [&a, &b].map(|peer| memory_with(gpu, true, peer, &vec![0; size]));
        while_copies_fail(gpu, || {
            b.trecv(inbox(size), 1, 3);
            a.tsend(source.buf, 1, 4);
            assert_eq!(a.send_outcome().unwrap_err().err, FI_EIO);
            b.ep.cancel(3).unwrap();
            assert_eq!(b.receive_outcome().unwrap_err().entry.context, 3);
            a.deliver(OTHER, &b, size);

            b.trecv(sink.buf, 1, 5);
            a.tsend(outbox(1, size), 1, 6);
            assert_eq!(b.receive_outcome().unwrap_err().err, FI_EIO);
            assert_eq!(context_of(&a.send_outcome()), 6);
            a.deliver(OTHER, &b, size);
        });
    }
    _ = (a.assert_quiet(), b.assert_quiet());
}

fn a_failed_copy_fails_the_access_that_needed_it() {
    let gpu = gpu("");
    let (a, b) = gpu_pair(|_| ());
    let (own, far, host) = (memory_with(gpu, true, &a, &[0; 8]), memory_with(gpu, true, &b, &[0; 8]), inbox(8));
    let (sum, far_host) = (Atomic { datatype: FI_UINT64, op: FI_SUM }, memory_with(gpu, false, &b, &[0; 8]));
    while_copies_fail(gpu, || {
        let accesses: [&dyn Fn() -> Result; 4] = [
            &|| a.ep.read(host, OTHER, far.remote(), 1),
            &|| a.ep.fetch_atomic(sum, host, host, OTHER, far.remote(), 1),
            &|| a.ep.read(own.buf, OTHER, far_host.remote(), 1),
            &|| a.ep.write(own.buf, OTHER, far_host.remote(), 1),
        ];
        for access in accesses {
            post(access);
            assert_eq!(a.send_outcome().unwrap_err().err, FI_EIO);
        }
        assert_eq!(refusal(try_post(|| a.ep.atomic(sum, own.buf, OTHER, far_host.remote(), 1))), FI_EIO);
        a.deliver(OTHER, &b, 8);
    });
}

/// Closing an endpoint gives its buffers back, though its receiver may not have looked since.
fn memory_that_was_taken_back_is_not_received() {
    const SIZE: usize = LONG_ENOUGH_FOR_IPC;
    let gpu = unreachable_gpu();
    let stage = partner(|line| {
        let sender = peer_with(&gpu_hints(), Setup::default(), |_| ());
        line.meet(&sender);
        let source = memory_with(gpu, true, &sender, &pattern(1, SIZE));
        sender.tsend(source.buf, 1, 2);
        post(|| sender.ep.tinject(Buf::new(0), OTHER, 2));
        line.barrier();
        drop(sender);
        gpu.write(source.buf, &pattern(2, SIZE));
        _ = (line.barrier(), line.barrier());
    });
    let mut partner = stage.start();
    let receiver = peer_with(&gpu_hints(), Setup::default(), |_| ());
    partner.line.meet(&receiver);
    let sink = memory_with(gpu, true, &receiver, &vec![0; SIZE]);
    _ = (receiver.trecv(inbox(0), 2, 3), receiver.received());
    receiver.paused.set(true);
    _ = (partner.line.barrier(), partner.line.barrier());
    receiver.trecv(sink.buf, 1, 1);
    receiver.paused.set(false);
    assert!(receiver.receive_outcome().is_err());
    partner.line.barrier();
    partner.finish();
}

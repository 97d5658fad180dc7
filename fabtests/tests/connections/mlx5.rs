//! What a real card demands and Soft-RoCE does not, checked beneath the stand-in in `mlx5.c`.

use std::ffi::{CStr, c_int};
use std::process::Command;

use fabric_client::{Atomic, Buf, Gpu, Info, Object, sys::*};

use crate::host::{NEAR, Network, hints, info_at};

pub const STAND_IN: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/mlx5-stand-in.so");

pub fn build_stand_in() {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/connections/mlx5.c");
    let arguments =
        ["-Wall", "-Werror", "-shared", "-fPIC", "-Wl,-soname,libmlx5.so.1", "-o", STAND_IN, source, "-ldl"];
    assert!(Command::new("cc").args(arguments).status().unwrap().success());
}

pub fn is_standing_in() -> bool {
    std::env::var_os("LD_PRELOAD").is_some_and(|library| library == STAND_IN)
}

/// How much the stand-in's counter called `name` grows while `work` runs.
fn counted(name: &CStr, work: impl FnOnce()) -> c_int {
    // SAFETY: the stand-in has an int of that name, which only this thread changes.
    let read = || unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()).cast::<c_int>().read() };
    let before = read();
    work();
    read() - before
}

fn gpu_network() -> (Gpu, Network) {
    let gpu = Gpu::open(&crate::build_directory().join("libsoftgpu.so"));
    let hints = hints().with(|hints| {
        hints.caps |= FI_HMEM;
        hints.domain_mut().mr_mode |= FI_MR_HMEM;
    });
    let info = info_at(&hints, Some(NEAR));
    (gpu, Network::between(&info, &info, &info))
}

pub fn only_gpu_domains_keep_messages_out_of_completions() {
    for (network, expected) in [(Network::new(), 0), (gpu_network().1, 2)] {
        assert_eq!(counted(c"made_without_scatter", || drop(network.connect())), expected);
    }
}

pub fn every_depth_that_is_offered_is_granted() {
    let network = Network::new();
    let enables = |info: &Info| network.endpoint(&network.client, info, &network.client.cq).enable().unwrap();
    let is_offered = |depth| {
        let entries = hints().with(|hints| hints.tx_mut().size = depth).query(Some(NEAR), Some("0"), FI_SOURCE);
        entries.unwrap_or_default().iter().find(|info| info.is_ours()).map(enables).is_some()
    };
    assert_eq!([8192, 1600, 2048, 500].map(is_offered), [false, true, false, true]);
}

pub fn closing_waits_for_the_last_shared_receive() {
    let sharing = info_at(&hints().with(|hints| hints.ep_mut().rx_ctx_cnt = FI_SHARED_CONTEXT), Some(NEAR));
    let network = Network::between(&info_at(&hints(), Some(NEAR)), &sharing, &sharing);
    let shared = network.server.domain.shared_rx(&sharing).unwrap();
    let [_client, server] = network.connect_with(&network.listener.name().unwrap(), |request| {
        let endpoint = network.endpoint(&network.server, request, &network.server.cq);
        endpoint.bind(&shared, 0).map(|()| endpoint).unwrap()
    });
    assert_eq!(counted(c"destroyed_too_early", || server.close().unwrap()), 0);
}

pub fn both_ends_retry_as_often_as_they_can() {
    assert_eq!(counted(c"started_with_seven_retries", || drop(Network::new().connect())), 2);
}

/// Soft-RoCE cannot reach softgpu's memory, so host memory is registered as the GPU's.
pub fn gpu_operands_need_no_call_once_that_is_forbidden() {
    let (gpu, network) = gpu_network();
    let [client, _server] = network.connect();
    client.setopt(FI_OPT_CUDA_API_PERMITTED, false).unwrap();
    let attributes = fi_mr_attr { access: FI_WRITE, iface: FI_HMEM_CUDA, ..Default::default() };
    let set_before = gpu.calls(c"cuPointerSetAttribute");
    let operand = network.client.domain.register_attr(Buf::from_bytes(&42u64.to_ne_bytes()), attributes, 0).unwrap();
    let (result, far, before) = (network.client.memory(8), network.server.memory(8), gpu.calls(c""));
    client
        .fetch_atomic(Atomic { datatype: FI_UINT64, op: FI_SUM }, operand.buf, result.buf, 0, far.remote(), 1)
        .unwrap();
    network.client.outcome().unwrap();
    assert_eq!((far.buf.word(0), gpu.calls(c""), gpu.calls(c"cuPointerSetAttribute")), (42, before, set_before));
}

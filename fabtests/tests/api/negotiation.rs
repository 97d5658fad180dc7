//! The hints and options of the programs that use these providers, and what each finds fatal.

use std::ffi::{CStr, CString, c_char, c_int};
use std::ptr::{null, null_mut};

use crate::harness::*;

scenarios!([srd, local, rc]:
    open_mpi_messages,
    open_mpi_one_sided,
    open_mpi_shares_a_domain,
    mpich,
    applications_from_before_api_1_5,
    impossible_hints_find_nothing,
    the_exported_getinfo_lists_this_provider_alone,
);
scenarios!([srd, rc]: nccl_send_receive, nixl, the_nic_is_copied_and_printed);
scenarios!([srd]: nccl_rdma_and_gin);
scenarios!([rc]: mercury_is_never_given_native_rdm);

const BASIC: c_int = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
const CONTEXTS: u64 = FI_CONTEXT | FI_CONTEXT2;
const EVERYWHERE: u64 = FI_LOCAL_COMM | FI_REMOTE_COMM;

fn provider() -> &'static str {
    if link() == "rc" { "verbs" } else { "efa" }
}

fn asking(minor: u32, caps: u64, mode: u64, mr_mode: c_int, threading: fi_threading) -> Info {
    Info::hints(provider(), FI_EP_RDM, caps).with(|hints| {
        hints.api_version = FI_VERSION(1, minor).min(hints.api_version);
        hints.mode = mode;
        hints.domain_mut().mr_mode = mr_mode;
        hints.domain_mut().threading = threading;
    })
}

/// The first entry, which must hold all that was asked and demand nothing that was not offered.
fn accepted(hints: &Info) -> Info {
    let info = find(hints);
    assert_eq!(info.caps & hints.caps, hints.caps);
    assert_eq!(info.mode & !hints.mode, 0);
    assert_eq!(info.domain().mr_mode & !hints.domain().mr_mode, 0);
    assert_eq!(info.tx().msg_order & hints.tx().msg_order, hints.tx().msg_order);
    assert_eq!(info.tx().op_flags, hints.tx().op_flags);
    assert!(info.domain().cq_data_size >= hints.domain().cq_data_size);
    assert!([FI_THREAD_UNSPEC, info.domain().threading].contains(&hints.domain().threading));
    info
}

fn open(info: &Info) -> Node {
    Node::open(info, &Setup::default()).unwrap()
}

fn mtl_hints(minor: u32, caps: u64, mr_mode: c_int, threading: fi_threading) -> Info {
    asking(minor, caps | FI_TAGGED | FI_DIRECTED_RECV, CONTEXTS, mr_mode, threading).with(|hints| {
        (hints.tx_mut().msg_order, hints.rx_mut().msg_order) = (FI_ORDER_SAS, FI_ORDER_SAS);
        (hints.tx_mut().op_flags, hints.rx_mut().op_flags) = (FI_COMPLETION, FI_COMPLETION);
        let domain = hints.domain_mut();
        (domain.cq_data_size, domain.av_type, domain.resource_mgmt) = (4, FI_AV_MAP, FI_RM_ENABLED);
    })
}

fn btl_hints(minor: u32, mr_mode: c_int, threading: fi_threading) -> Info {
    asking(minor, FI_RMA | FI_ATOMIC, CONTEXTS, mr_mode, threading).with(|hints| {
        hints.tx_mut().op_flags = FI_DELIVERY_COMPLETE | if minor > 5 { FI_COMPLETION } else { 0 };
        (hints.tx_mut().iov_limit, hints.rx_mut().iov_limit) = (1, 1);
    })
}

fn open_mpi_messages() {
    // For efa it first asks without naming either reach.
    let reach = if provider() == "efa" { 0 } else { EVERYWHERE };
    for threading in [FI_THREAD_DOMAIN, FI_THREAD_SAFE] {
        for (minor, caps, mr_mode) in [(5, reach, 0), (18, reach | FI_MSG, FI_MR_ALLOCATED)] {
            let info = accepted(&mtl_hints(minor, caps, mr_mode, threading));
            assert_eq!(info.ep().mem_tag_format.leading_zeros(), 0);
            let setup = Setup { cq_size: 100, one_cq: true, bind_flags: FI_SELECTIVE_COMPLETION, ..Setup::default() };
            assert!(Node::open(&info, &setup).unwrap().ep.name().unwrap().len() <= 64);
        }
    }
}

fn open_mpi_one_sided() {
    for hints in [btl_hints(5, BASIC, FI_THREAD_UNSPEC), btl_hints(18, BASIC | FI_MR_ENDPOINT, FI_THREAD_DOMAIN)] {
        let info = accepted(&hints);
        assert_eq!(info.caps & (FI_REMOTE_READ | FI_REMOTE_WRITE), FI_REMOTE_READ | FI_REMOTE_WRITE);
        // With more, it would open a scalable endpoint.
        assert_eq!((info.domain().mr_mode, info.domain().max_ep_tx_ctx), (BASIC, 1));
        let node = open(&info);
        for (op, kind) in [(FI_SUM, 0), (FI_ATOMIC_WRITE, FI_FETCH_ATOMIC), (FI_CSWAP, FI_COMPARE_ATOMIC)] {
            assert!(node.domain.query_atomic(FI_UINT64, op, kind).unwrap().count >= 1);
        }
    }
}

fn open_mpi_shares_a_domain() {
    let messages = open(&accepted(&mtl_hints(18, FI_MSG, FI_MR_ALLOCATED, FI_THREAD_DOMAIN)));
    let sharing = |threading, domain| {
        btl_hints(18, BASIC, threading).with(|hints| {
            hints.fabric_mut().fabric = messages.fabric.raw();
            hints.domain_mut().domain = domain;
        })
    };
    let info = accepted(&sharing(FI_THREAD_DOMAIN, messages.domain.raw()));
    assert_eq!((info.fabric().fabric, info.domain().domain), (messages.fabric.raw(), messages.domain.raw()));
    messages.domain.endpoint(&info).unwrap();

    // A layered provider may still answer, with a domain of its own.
    let is_refused =
        |hints: Info| hints.all().unwrap_or_default().iter().all(|entry| entry.provider_name() != provider());
    assert!(is_refused(sharing(FI_THREAD_SAFE, messages.domain.raw())));
    let mut foreign = fid_domain::default();
    assert!(is_refused(sharing(FI_THREAD_DOMAIN, &mut foreign)));
}

/// Entries from a query with no hints at all, which `Info` can't express.
fn first_without_hints(getinfo: GetInfo) -> (u64, c_int, String, u32) {
    let (core, mut list) = (library().unwrap(), null_mut());
    // SAFETY: the arguments are as fi_getinfo requires, and the list is released after its last use.
    unsafe {
        assert_eq!(getinfo((core.fi_version)(), null(), null(), 0, null(), &mut list), 0);
        let name = |entry: &fi_info| CStr::from_ptr((*entry.fabric_attr).prov_name).to_string_lossy().into_owned();
        let mut entries = std::iter::successors(list.as_ref(), |entry| entry.next.as_ref());
        let entry = entries.find(|entry| name(entry) == provider() && entry.caps & FI_TAGGED != 0).unwrap();
        let others = std::iter::successors(list.as_ref(), |entry| entry.next.as_ref()).map(name);
        let others = others.filter(|name| name != provider()).collect();
        let found = (entry.caps, (*entry.domain_attr).mr_mode, others, (*entry.fabric_attr).prov_version);
        (core.fi_freeinfo)(list);
        found
    }
}

type GetInfo = unsafe extern "C" fn(u32, *const c_char, *const c_char, u64, *const fi_info, *mut *mut fi_info) -> c_int;

fn mpich() {
    let (caps, mr_mode, ..) = first_without_hints(library().unwrap().fi_getinfo);
    let wanted = FI_MSG | FI_MULTI_RECV | FI_TAGGED | FI_DIRECTED_RECV | FI_RMA | FI_ATOMIC;
    assert_eq!((caps & wanted, mr_mode & BASIC), (wanted, BASIC));

    let mode = CONTEXTS | FI_ASYNC_IOV | FI_RX_CQ_DATA;
    let info = accepted(&asking(u16::MAX.into(), caps, mode, BASIC | FI_MR_ENDPOINT, FI_THREAD_DOMAIN).with(|hints| {
        let atomic = FI_ORDER_ATOMIC_RAR | FI_ORDER_ATOMIC_RAW | FI_ORDER_ATOMIC_WAR | FI_ORDER_ATOMIC_WAW;
        hints.tx_mut().msg_order = FI_ORDER_SAS | atomic;
        (hints.tx_mut().op_flags, hints.rx_mut().op_flags) = (FI_COMPLETION | FI_DELIVERY_COMPLETE, FI_COMPLETION);
        hints.ep_mut().mem_tag_format = 0x00ff_0000_ffff_0000;
        let domain = hints.domain_mut();
        (domain.data_progress, domain.control_progress) = (FI_PROGRESS_MANUAL, FI_PROGRESS_MANUAL);
        (domain.cq_data_size, domain.av_type, domain.resource_mgmt) = (4, FI_AV_TABLE, FI_RM_ENABLED);
    }));
    let node = Node::prepare(&info, &Setup { bind_flags: FI_SELECTIVE_COMPLETION, ..Setup::default() }).unwrap();
    node.ep.bind(&node.domain.counter(FI_WAIT_UNSPEC).unwrap(), FI_READ | FI_WRITE).unwrap();
    node.ep.enable().unwrap();
    node.ep.setopt(FI_OPT_MIN_MULTI_RECV, 16usize << 10).unwrap();
    assert_eq!(node.meet(&node).unwrap(), 0);
}

fn nccl_send_receive() {
    let mr_mode = BASIC | FI_MR_LOCAL | FI_MR_ENDPOINT;
    let hints = asking(6, FI_TAGGED | FI_MSG | EVERYWHERE, CONTEXTS, mr_mode, FI_THREAD_SAFE).with(|hints| {
        (hints.tx_mut().msg_order, hints.rx_mut().msg_order) = (FI_ORDER_SAS, FI_ORDER_SAS);
        hints.domain_mut().mr_key_size = 2;
    });
    let node = Node::prepare(&accepted(&hints), &Setup { cq_size: 12288, ..Setup::default() }).unwrap();
    node.ep.setopt(FI_OPT_SHARED_MEMORY_PERMITTED, false).unwrap();
    let in_order = [FI_OPT_EFA_SENDRECV_IN_ORDER_ALIGNED_128_BYTES, FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES];
    for option in in_order {
        let outcome = node.ep.setopt(option, true).map_err(|error| error.code);
        std::assert_matches!(outcome, Ok(()) | Err(FI_EOPNOTSUPP | FI_ENOPROTOOPT), "{option}");
    }
    node.ep.enable().unwrap();
    assert!(node.ep.name().unwrap().len() <= 56);
}

/// GIN opens a second endpoint in the RDMA protocol's domain.
fn nccl_rdma_and_gin() {
    crate::gpu::gpu(crate::gpu::EVERYTHING);
    let rdma_hints = |major, minor, caps, mode| {
        let (caps, mr_mode) = (caps | FI_MSG | FI_RMA | FI_HMEM | EVERYWHERE, BASIC | FI_MR_LOCAL | FI_MR_HMEM);
        asking(0, caps, CONTEXTS | mode, mr_mode, FI_THREAD_COMPLETION).with(|hints| {
            hints.api_version = FI_VERSION(major, minor).min(library_version().unwrap());
            (hints.domain_mut().mr_key_size, hints.domain_mut().cq_data_size) = (2, 4);
        })
    };
    for (major, minor) in [(1, 18), (1, 20), (2, 5)] {
        let rdma = accepted(&rdma_hints(major, minor, 0, 0));
        // The plug-in refuses `efa` on an older libfabric, and that stack's libefa has no RDMA write.
        if library_version().unwrap() < FI_VERSION(1, 22) {
            return assert_eq!(rdma.fabric_name(), "efa");
        }
        assert_eq!(rdma.fabric_name(), "efa-direct");

        let (major, minor) = if major == 2 { (major, minor) } else { (1, 18) };
        let hints = rdma_hints(major, minor, FI_SOURCE, FI_RX_CQ_DATA);
        let mut hints = hints.with_fabric(&rdma.fabric_name()).with_domain(&rdma.domain_name());
        // It names no provider, and throws unless there is exactly one entry.
        let provider = std::mem::take(&mut hints.fabric_mut().prov_name);
        let count = hints.all().unwrap().len();
        hints.fabric_mut().prov_name = provider;
        let gin = accepted(&hints);
        assert_eq!((count, gin.mode & FI_RX_CQ_DATA), (1, FI_RX_CQ_DATA));

        let node = open(&rdma);
        let cq = node.domain.cq(FI_CQ_FORMAT_DATA, 12288, FI_WAIT_NONE).unwrap();
        let (av, endpoint) = (node.domain.av().unwrap(), node.domain.endpoint(&gin).unwrap());
        endpoint.bind(&cq, FI_SEND | FI_RECV).and_then(|()| endpoint.bind(&av, 0)).unwrap();
        endpoint.setopt(FI_OPT_CUDA_API_PERMITTED, false).and_then(|()| endpoint.enable()).unwrap();
        assert!(endpoint.name().unwrap().len() <= 56);
    }
}

fn nixl() {
    let caps = FI_MSG | FI_RMA | EVERYWHERE;
    let discovered = accepted(&asking(18, caps, FI_CONTEXT, !3, FI_THREAD_UNSPEC));
    let hints = asking(18, caps, FI_CONTEXT, BASIC | FI_MR_LOCAL, FI_THREAD_COMPLETION);
    let info = accepted(&hints.with_domain(&discovered.domain_name()).with(|hints| hints.domain_mut().mr_key_size = 2));
    assert_ne!(info.fabric_name(), "efa-direct");
    let node = Node::prepare(&info, &Setup { format: FI_CQ_FORMAT_DATA, cq_size: 12288, ..Setup::default() }).unwrap();
    if provider() == "efa" {
        node.ep.setopt(FI_OPT_EFA_USE_UNSOLICITED_WRITE_RECV, false).unwrap();
        node.ep.setopt(FI_OPT_EFA_RNR_RETRY, 7usize).unwrap();
    }
    node.ep.enable().unwrap();
    node.domain.register_with(inbox(4096), FI_REMOTE_READ | FI_REMOTE_WRITE, 0).unwrap();
}

/// Mercury reads addresses as socket addresses, so its `verbs` must stay `verbs;ofi_rxm`.
fn mercury_is_never_given_native_rdm() {
    let caps = FI_MSG | FI_TAGGED | FI_RMA | FI_DIRECTED_RECV | FI_MULTI_RECV;
    let hints = asking(13, caps, FI_ASYNC_IOV | FI_CONTEXT, BASIC | FI_MR_LOCAL | FI_MR_ENDPOINT, FI_THREAD_SAFE);
    let hints = hints.with(|hints| {
        hints.tx_mut().op_flags = FI_INJECT_COMPLETE;
        let domain = hints.domain_mut();
        (domain.data_progress, domain.resource_mgmt, domain.cq_data_size) = (FI_PROGRESS_MANUAL, FI_RM_ENABLED, 4);
    });
    accepted(&hints);
    let entries = hints.with(|hints| hints.ep_mut().protocol = FI_PROTO_RXM).all().unwrap_or_default();
    assert!(entries.iter().all(|entry| entry.provider_name() == "verbs;ofi_rxm"));
}

fn applications_from_before_api_1_5() {
    let info = find(&asking(4, FI_TAGGED | FI_RMA, FI_CONTEXT, FI_MR_UNSPEC, FI_THREAD_UNSPEC));
    assert_eq!((info.domain().mr_mode, info.mode), (FI_MR_BASIC, 0));
    open(&info);
}

fn impossible_hints_find_nothing() {
    let changes: [fn(&mut Info); 6] = [
        |hints| hints.caps |= FI_MULTICAST,
        |hints| hints.domain_mut().mr_mode = FI_MR_SCALABLE,
        |hints| hints.domain_mut().cq_data_size = 64,
        |hints| hints.tx_mut().inject_size = 1 << 30,
        |hints| hints.tx_mut().iov_limit = 1000,
        |hints| hints.ep_mut().tx_ctx_cnt = 2,
    ];
    for (index, change) in changes.into_iter().enumerate() {
        assert_eq!(refusal(hints(0).with(change).first()), FI_ENODATA, "change {index}");
    }
    assert_eq!(refusal(hints(0).with_domain("no-such-card").first()), FI_ENODATA);
}

fn the_exported_getinfo_lists_this_provider_alone() {
    let path = format!("{}/lib{}_fi.so", std::env::var("FI_PROVIDER_PATH").unwrap(), provider());
    let path = CString::new(path).unwrap();
    // SAFETY: the library exports a function of this name and type.
    let getinfo: Option<GetInfo> = unsafe {
        let handle = libc::dlopen(path.as_ptr(), libc::RTLD_NOW);
        assert!(!handle.is_null());
        std::mem::transmute(libc::dlsym(handle, c"fi_getinfo".as_ptr()))
    };
    let (_, _, other_providers, version) = first_without_hints(getinfo.unwrap());
    assert!(other_providers.is_empty() && FI_MAJOR(version) >= 1000);
}

fn the_nic_is_copied_and_printed() {
    let original = find(&hints(0));
    let copy = original.clone();
    assert!(!copy.nic.is_null() && copy.nic != original.nic);
    drop(original);
    // SAFETY: the copy owns its nic, whose three attribute structures MPICH also reads unchecked.
    let (name, state) = unsafe {
        let nic = &*copy.nic;
        assert!(!nic.bus_attr.is_null());
        (CStr::from_ptr((*nic.device_attr).name).to_string_lossy(), (*nic.link_attr).state)
    };
    assert!(copy.domain_name().starts_with(&*name) && state == FI_LINK_UP);
    let text = format!("{copy:?}");
    assert!(
        text.contains("fi_fabric_attr") && text.contains(&format!("fi_device_attr:\n            name: {name}\n")),
        "{text}"
    );
}

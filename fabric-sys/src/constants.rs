// Constants that bindgen cannot evaluate, or that some release from 1.17 to 2.6 lacks.

use std::ffi::c_int;

// Reserved values.
pub const FI_ADDR_UNSPEC: u64 = u64::MAX;
pub const FI_ADDR_NOTAVAIL: u64 = u64::MAX;
pub const FI_KEY_NOTAVAIL: u64 = u64::MAX;
pub const FI_SHARED_CONTEXT: usize = usize::MAX;
pub const FI_AV_AUTH_KEY: usize = usize::MAX;
pub const FI_NAME_MAX: usize = 64;

// Flags and capabilities.
pub const FI_RESCAN: u64 = 1 << 35;
pub const FI_MR_DMABUF: u64 = 1 << 40;
pub const FI_MR_SINGLE_USE: u64 = 1 << 41;
pub const FI_FIREWALL_ADDR: u64 = 1 << 42;
pub const FI_TAGGED_DIRECTED_RECV: u64 = 1 << 45;
pub const FI_TAGGED_MULTI_RECV: u64 = 1 << 46;
pub const FI_EXACT_DIRECTED_RECV: u64 = 1 << 48;
pub const FI_AUTH_KEY: u64 = 1 << 57;

// Deprecated or removed in 2.0, but still passed by older applications.
pub const FI_VARIABLE_MSG: u64 = 1 << 48;
pub const FI_BUFFERED_RECV: u64 = 1 << 51;
pub const FI_RESTRICTED_COMP: u64 = 1 << 53;
pub const FI_NOTIFY_FLAGS_ONLY: u64 = 1 << 54;
pub const FI_LOCAL_MR: u64 = 1 << 55;
pub const FI_REG_MR: u64 = 1 << 59;
pub const FI_ORDER_DATA: u64 = 1 << 16;
pub const FI_ORDER_NONE: u64 = 0;
pub const FI_ORDER_STRICT: u64 = 0x1ff;
pub const FI_MR_UNSPEC: c_int = 0;
pub const FI_MR_BASIC: c_int = 1;
pub const FI_MR_SCALABLE: c_int = 2;

// Error numbers.
pub const FI_EPROTO: c_int = libc::EPROTO;
pub const FI_ENOMR: c_int = 270;
pub const FI_EFIREWALLADDR: c_int = 271;

// Control commands.
pub const FI_GET_FD: c_int = 20;

// Endpoint options.
pub const FI_OPT_CUDA_API_PERMITTED: c_int = 10;
pub const FI_OPT_SHARED_MEMORY_PERMITTED: c_int = 11;
pub const FI_OPT_MAX_MSG_SIZE: c_int = 12;
pub const FI_OPT_MAX_TAGGED_SIZE: c_int = 13;
pub const FI_OPT_MAX_RMA_SIZE: c_int = 14;
pub const FI_OPT_MAX_ATOMIC_SIZE: c_int = 15;
pub const FI_OPT_INJECT_MSG_SIZE: c_int = 16;
pub const FI_OPT_INJECT_TAGGED_SIZE: c_int = 17;
pub const FI_OPT_INJECT_RMA_SIZE: c_int = 18;
pub const FI_OPT_INJECT_ATOMIC_SIZE: c_int = 19;
pub const FI_OPT_FIREWALL_ADDR: c_int = 20;

// EFA's endpoint options.
pub const FI_OPT_EFA_RNR_RETRY: c_int = -(0xefa << 16);
pub const FI_OPT_EFA_EMULATED_READ: c_int = FI_OPT_EFA_RNR_RETRY + 1;
pub const FI_OPT_EFA_EMULATED_WRITE: c_int = FI_OPT_EFA_RNR_RETRY + 2;
pub const FI_OPT_EFA_EMULATED_ATOMICS: c_int = FI_OPT_EFA_RNR_RETRY + 3;
pub const FI_OPT_EFA_USE_DEVICE_RDMA: c_int = FI_OPT_EFA_RNR_RETRY + 4;
pub const FI_OPT_EFA_SENDRECV_IN_ORDER_ALIGNED_128_BYTES: c_int = FI_OPT_EFA_RNR_RETRY + 5;
pub const FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES: c_int = FI_OPT_EFA_RNR_RETRY + 6;
pub const FI_OPT_EFA_HOMOGENEOUS_PEERS: c_int = FI_OPT_EFA_RNR_RETRY + 7;
pub const FI_OPT_EFA_USE_UNSOLICITED_WRITE_RECV: c_int = FI_OPT_EFA_RNR_RETRY + 8;

// Members of enums.
pub const FI_PROGRESS_CONTROL_UNIFIED: fi_progress = 3;
pub const FI_CNTR_EVENTS_BYTES: fi_cntr_events = 1;
pub const FI_SOCKADDR_IP: u32 = 17;
pub const FI_DATATYPE_LAST: fi_datatype = 14;
pub const FI_FLOAT16: fi_datatype = 16;
pub const FI_BFLOAT16: fi_datatype = 17;
pub const FI_FLOAT8_E4M3: fi_datatype = 18;
pub const FI_FLOAT8_E5M2: fi_datatype = 19;
pub const FI_ATOMIC_OP_LAST: fi_op = 19;
pub const FI_DIFF: fi_op = 19;

// Tag formats.
pub const FI_TAG_BITS: u64 = 0;
pub const FI_TAG_MPI: u64 = 1;
pub const FI_TAG_CCL: u64 = 2;
pub const FI_TAG_MAX_FORMAT: u64 = 1 << 16;

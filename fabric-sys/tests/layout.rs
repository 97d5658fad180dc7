//! The declarations against the C compiler's view of the installed headers, and of Debian's 2.1.0.

use std::collections::BTreeMap;
use std::mem::offset_of;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use fabric_sys::*;

/// The first release whose headers have it, a C expression, and our value for it.
type Fact = (u32, String, i64);

const ALWAYS: u32 = FI_VERSION(1, 17);
const LATER: u32 = FI_VERSION(2, 1);

macro_rules! offsets {
    ($since:expr; $($name:ident { $($field:ident)* })*) => {
        [$($(($since, format!("offsetof(struct {}, {})", stringify!($name), stringify!($field)), offset_of!($name, $field) as i64),)*)*]
    };
}

macro_rules! sizes {
    ($since:expr; $($name:ident)*) => {
        [$(($since, format!("sizeof(struct {})", stringify!($name)), size_of::<$name>() as i64),)*]
    };
}

macro_rules! values {
    ($since:expr; $($name:ident)*) => {
        [$(($since, stringify!($name).to_owned(), $name as i64),)*]
    };
}

fn facts() -> Vec<Fact> {
    let mut facts = Vec::new();
    facts.extend(offsets! { ALWAYS;
        fi_domain_attr {
            domain name threading control_progress data_progress resource_mgmt av_type mr_mode mr_key_size
            cq_data_size cq_cnt ep_cnt tx_ctx_cnt rx_ctx_cnt max_ep_tx_ctx max_ep_rx_ctx max_ep_stx_ctx
            max_ep_srx_ctx cntr_cnt mr_iov_limit caps mode auth_key auth_key_size max_err_data mr_cnt tclass
        }
        fi_cq_err_entry { op_context flags len buf data tag olen err prov_errno err_data err_data_size }
        fi_mr_attr { mr_iov iov_count access offset requested_key context auth_key_size auth_key iface device }
        fi_ops_av { size insert insertsvc insertsym remove lookup straddr av_set }
    });
    facts.extend(offsets! { LATER;
        fi_domain_attr { max_ep_auth_key max_group_id }
        fi_cq_err_entry { src_addr }
        fi_mr_attr { hmem_data page_size base_mr sub_mr_cnt }
        fi_mr_dmabuf { fd offset len base_addr }
        fi_ops_av { insert_auth_key lookup_auth_key set_user_id }
    });
    facts.extend(sizes!(LATER; fi_cq_err_entry fi_mr_attr fi_mr_dmabuf fi_ops_av));
    // Generated from whichever headers are installed, so these must never have changed.
    facts.extend(sizes! { ALWAYS;
        fi_info fi_tx_attr fi_rx_attr fi_ep_attr fi_fabric_attr fi_provider fi_av_attr fi_cq_attr fi_eq_attr
        fi_cntr_attr fi_eq_err_entry fi_cq_tagged_entry fi_msg fi_msg_tagged fi_msg_rma fi_msg_atomic fid_nic
        fid_fabric fid_domain fid_ep fid_mr fi_ops fi_ops_fabric fi_ops_domain fi_ops_mr fi_ops_ep fi_ops_cm
        fi_ops_msg fi_ops_tagged fi_ops_rma fi_ops_atomic fi_ops_collective fi_ops_cq fi_ops_eq fi_ops_cntr
    });
    facts.extend(values! { ALWAYS;
        FI_ADDR_UNSPEC FI_SHARED_CONTEXT FI_LOCAL_MR FI_MR_BASIC FI_MR_SCALABLE FI_OPT_EFA_RNR_RETRY FI_ADDR_EFA
        FI_PROTO_EFA FI_CLASS_NIC FI_DUP FI_ETRUNC FI_UINT128 FI_HMEM_DEVICE_ONLY
    });
    facts.extend(values! { LATER;
        FI_MR_DMABUF FI_OPT_CUDA_API_PERMITTED FI_OPT_SHARED_MEMORY_PERMITTED FI_OPT_MAX_MSG_SIZE
        FI_OPT_MAX_ATOMIC_SIZE FI_OPT_INJECT_MSG_SIZE FI_OPT_INJECT_ATOMIC_SIZE FI_OPT_EFA_EMULATED_READ
        FI_OPT_EFA_USE_DEVICE_RDMA FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES FI_FLOAT16 FI_FLOAT8_E5M2
    });
    facts
}

/// Compiles one static assertion for each fact that these headers have.
fn check(name: &str, include: Option<PathBuf>) {
    let mut by_release = BTreeMap::<u32, String>::new();
    for (since, expression, value) in facts() {
        let assertion = format!("_Static_assert((long long)({expression}) == {value}LL, \"{expression}\");\n");
        by_release.entry(since).or_default().push_str(&assertion);
    }
    let mut source = include_str!("../wrapper.h").to_owned();
    for (since, assertions) in by_release {
        source += &format!("#if FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION) >= {since}\n{assertions}#endif\n");
    }
    let path = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(format!("layout-{name}.c"));
    fs::write(&path, source).unwrap();
    let mut compiler = Command::new("cc");
    compiler.args(["-fsyntax-only", "-w"]).arg(path);
    if let Some(include) = include {
        assert!(include.is_dir(), "{} is missing; run scripts/setup test", include.display());
        compiler.arg("-I").arg(include);
    }
    let output = compiler.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn the_installed_headers_agree() {
    check("installed", None);
}

#[test]
fn the_headers_of_2_1_agree() {
    let variable = |name| env::var_os(name).map(PathBuf::from);
    let user_cache = || variable("XDG_CACHE_HOME").unwrap_or_else(|| variable("HOME").unwrap().join(".cache"));
    let cache = variable("OXFAB_CACHE").unwrap_or_else(|| user_cache().join("oxfab"));
    check("2.1", Some(cache.join("libfabric-2.1.0/include")));
}

#[test]
fn the_domain_attributes_have_the_size_of_abi_1_9() {
    assert_eq!(size_of::<fi_domain_attr>(), 224);
}

//! Compiles the verbs that `verbs.h` defines inline, which no library exports, and generates the
//! types of rdma_cm.

use std::env;
use std::path::PathBuf;

fn main() {
    println!("cargo::rerun-if-changed=src/inline.c");
    cc::Build::new().file("src/inline.c").compile("inline_verbs");

    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    bindgen::builder()
        .header_contents("cm.h", "#include <rdma/rdma_cma.h>")
        .allowlist_type("rdma_cm_event|rdma_conn_param")
        .allowlist_var("RDMA_(OPTION|MAX)_.*")
        .blocklist_type("ibv_(context|qp|cq|srq|pd|comp_channel|ah_attr|gid)")
        .opaque_type("ibv_.*|rdma_ud_param|rdma_ib_addr")
        .prepend_enum_name(false)
        .derive_debug(false)
        .layout_tests(false)
        .generate_comments(false)
        .generate()
        .expect("rdma_cm's headers are needed (Debian: librdmacm-dev)")
        .write_to_file(out.join("cm.rs"))
        .expect("OUT_DIR is writable");
}

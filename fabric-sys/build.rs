//! Generates the part of the ABI that every release since 1.17 shares.

use std::{env, fs, path::PathBuf};

use bindgen::callbacks::{IntKind, ParseCallbacks};

/// Structures that differ between releases; `src/grown.rs` declares them.
const GROWN: &str = "fi_domain_attr|fi_cq_err_entry|fi_mr_attr|fi_mr_dmabuf|fi_ops_av";

/// C gives anonymous enums no useful type. Each is named here by one member, beside the type of
/// the argument or field that takes it.
const ANONYMOUS_ENUMS: [(&str, &str); 6] = [
    ("FI_EOTHER", "i32"),
    ("FI_ENABLE", "i32"),
    ("FI_OPT_ENDPOINT", "i32"),
    ("FI_OPT_MIN_MULTI_RECV", "i32"),
    ("FI_HMEM_P2P_ENABLED", "i32"),
    ("FI_CLASS_UNSPEC", "usize"),
];

#[derive(Debug)]
struct MacroTypes;

impl ParseCallbacks for MacroTypes {
    fn int_macro(&self, name: &str, _value: i64) -> Option<IntKind> {
        let is_errno = name == "FI_SUCCESS" || name.starts_with("FI_E") && name != "FI_EVENT";
        let is_mr_mode = name.starts_with("FI_MR_");
        Some(if is_errno || is_mr_mode { IntKind::Int } else { IntKind::U64 })
    }
}

fn retype_anonymous_enum(source: &str, member: &str, rust_type: &str) -> String {
    let (_, rest) = source
        .split_once(&format!("pub const {member}: "))
        .unwrap_or_else(|| panic!("libfabric's headers lack {member}"));
    let alias = rest.split(' ').next().unwrap_or_default();
    source.replace(&format!("pub type {alias} = ::std::os::raw::c_uint;"), &format!("pub type {alias} = {rust_type};"))
}

fn main() {
    let mut source = bindgen::builder()
        .header("wrapper.h")
        .allowlist_file(".*/rdma/(providers/)?(fabric|fi_[a-z]+)\\.h")
        .blocklist_type(GROWN)
        .blocklist_type("iovec|pollfd|pthread_.*|__pthread_.*|__atomic_wide_counter.*")
        // These describe the build machine, not the library that will be loaded.
        .blocklist_item("FI_(MAJOR|MINOR|REVISION)_VERSION")
        .ignore_functions()
        .prepend_enum_name(false)
        .derive_default(true)
        .layout_tests(false)
        .generate_comments(false)
        .formatter(bindgen::Formatter::Prettyplease)
        .parse_callbacks(Box::new(MacroTypes))
        .parse_callbacks(Box::new(bindgen::CargoCallbacks::new()))
        .generate()
        .expect("libfabric's headers are needed (Debian: libfabric-dev)")
        .to_string();
    for (member, rust_type) in ANONYMOUS_ENUMS {
        source = retype_anonymous_enum(&source, member, rust_type);
    }
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    fs::write(out.join("bindings.rs"), source).expect("OUT_DIR is writable");
}

//! Link-time needs of both provider libraries. rustc already limits the exports to our two entry points.

fn main() {
    let package = std::env::var("CARGO_PKG_NAME").expect("cargo names the package");
    let provider = package.trim_start_matches("prov-");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,lib{provider}-fi.so");
    // libfabric unloads providers without regard to open objects, threads or `fid_nic` tables.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=../build.rs");
}

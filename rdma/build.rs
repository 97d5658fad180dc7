//! Compiles the verbs that `verbs.h` defines inline, which no library exports.

fn main() {
    println!("cargo::rerun-if-changed=src/inline.c");
    cc::Build::new().file("src/inline.c").compile("inline_verbs");
}

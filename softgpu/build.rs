//! Once this library is loaded, by any path, `dlopen("libcuda.so.1")` finds it.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcuda.so.1");
}

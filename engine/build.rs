fn main() {
    let source = "src/arithmetic/long_double.c";
    cc::Build::new().file(source).warnings_into_errors(true).compile("long_double");
    println!("cargo::rerun-if-changed={source}");
}

//! Where the checkout, the build and the downloads are.

use std::env;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

pub fn checkout() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))
}

/// Asked once, because the answer changes if a build replaces the file.
pub fn runner() -> &'static Path {
    static RUNNER: LazyLock<PathBuf> = LazyLock::new(|| env::current_exe().expect("/proc is mounted"));
    &RUNNER
}

/// The directory of the providers and softnic, which are built beside the runner.
pub fn build() -> PathBuf {
    runner().with_file_name("")
}

/// The directory that `scripts/setup` fills.
pub fn cache() -> PathBuf {
    let setting = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    setting("OXFAB_CACHE").unwrap_or_else(|| {
        setting("XDG_CACHE_HOME").unwrap_or_else(|| env::home_dir().unwrap_or_default().join(".cache")).join("oxfab")
    })
}

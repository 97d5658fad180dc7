//! Finds the rest of the product, in a build directory or an installed prefix.

use std::env;
use std::path::PathBuf;

use anyhow::{Context, Result};

fn own_directory() -> Result<PathBuf> {
    let mut path = env::current_exe()?;
    path.pop();
    Ok(path)
}

pub fn softnic() -> Result<PathBuf> {
    Ok(own_directory()?.join("softnic"))
}

/// The directory of the providers that came with this program.
pub fn providers() -> Result<PathBuf> {
    let bin = own_directory()?;
    ["libefa_fi.so", "../lib/libfabric/libefa-fi.so"]
        .iter()
        .find_map(|file| Some(bin.join(file).canonicalize().ok()?.parent()?.to_owned()))
        .with_context(|| format!("no providers beside {}", bin.display()))
}

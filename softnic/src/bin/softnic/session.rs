//! The files of one launcher, and their removal.
//!
//! One user's sessions and fabrics lie side by side in one directory. Whoever needs an entry holds
//! a shared lock on it, so each launcher can remove what has no user, even after a SIGKILL.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use softnic_setup::{Options, VIOLATIONS_FILE};

pub struct Session {
    root: PathBuf,
    path: PathBuf,
    in_use: Vec<File>,
}

impl Session {
    pub fn start(options: &Options) -> Result<Self> {
        let root = PathBuf::from(format!("/dev/shm/softnic-{}", rustix::process::geteuid().as_raw()));
        let _exclusive = lock_root(&root).with_context(|| format!("cannot use {}", root.display()))?;
        sweep(&root)?;
        let path = root.join(format!("{:x}", fastrand::u64(..)));
        fs::create_dir(&path)?;
        let fabric = File::options().append(true).create(true).open(root.join(options.fabric_file()))?;
        let in_use = vec![File::open(&path)?, fabric];
        in_use.iter().try_for_each(File::lock_shared)?;
        Ok(Self { root, path, in_use })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn violations(&self) -> usize {
        fs::read_to_string(self.path.join(VIOLATIONS_FILE)).map_or(0, |text| text.lines().count())
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.in_use.clear();
        let swept = lock_root(&self.root).and_then(|_exclusive| {
            sweep(&self.root)?;
            // It fails, as it should, while another launcher runs.
            let _ = fs::remove_dir(&self.root);
            Ok(())
        });
        if let Err(error) = swept {
            eprintln!("softnic: cannot remove {}: {error:#}", self.path.display());
        }
    }
}

/// Creates and locks the directory, which the last launcher to leave may be removing.
fn lock_root(root: &Path) -> Result<File> {
    loop {
        match DirBuilder::new().mode(0o700).create(root) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error.into()),
            _ => {}
        }
        let opened = fs::symlink_metadata(root).and_then(|metadata| Ok((metadata, File::open(root)?)));
        let (metadata, directory) = match opened {
            Err(error) if error.kind() == ErrorKind::NotFound && !root.is_symlink() => continue,
            other => other?,
        };
        let ours = metadata.uid() == rustix::process::geteuid().as_raw();
        ensure!(metadata.is_dir() && ours && metadata.mode() & 0o077 == 0, "it is not this user's private directory");
        directory.lock()?;
        let locked = directory.metadata()?;
        if locked.nlink() > 0 && locked.ino() == metadata.ino() {
            return Ok(directory);
        }
    }
}

fn sweep(root: &Path) -> io::Result<()> {
    for entry in fs::read_dir(root)? {
        let path = entry?.path();
        if File::open(&path)?.try_lock().is_ok() {
            // A process that outlives its launcher may still be adding files; the next sweep gets them.
            let _ = fs::remove_dir_all(&path).or_else(|_| fs::remove_file(&path));
        }
    }
    Ok(())
}

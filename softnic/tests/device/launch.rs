//! Runs a test's body in a copy of the test program that softnic has started.
//! Only `cargo build` puts the library beside the launcher, so run that first.

use std::env;
use std::ffi::{CString, c_char, c_int};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use tempfile::TempDir;

/// Holds the options of the one `launch` call whose body this copy is to run.
const CHOSEN: &str = "SOFTNIC_TEST_OPTIONS";
const LAUNCHER: &str = "SOFTNIC_TEST_LAUNCHER";
const FINISHED: &str = "the body ran to its end";

/// The launcher and the library as `make install` lays them out, where any user can read them.
pub struct Installation(TempDir);

impl Installation {
    pub fn new() -> Self {
        let installation = Self(TempDir::new().unwrap());
        fs::set_permissions(installation.0.path(), Permissions::from_mode(0o755)).unwrap();
        let launcher = Path::new(env!("CARGO_BIN_EXE_softnic"));
        installation.add(launcher, "bin");
        installation.add(&launcher.with_file_name("libsoftnic.so"), "lib/softnic");
        installation
    }

    /// Another process makes the copy: a program that any thread here had open for writing could not be run.
    pub fn add(&self, file: &Path, directory: &str) -> PathBuf {
        let copy = self.0.path().join(directory).join(file.file_name().unwrap());
        assert!(Command::new("install").arg("-D").args([file, &copy]).status().unwrap().success());
        copy
    }

    pub fn launcher(&self) -> PathBuf {
        self.0.path().join("bin/softnic")
    }

    /// The launcher, on a fabric that no other test shares.
    pub fn softnic(&self, options: &str) -> Command {
        let mut command = Command::new(self.launcher());
        command.arg("--fabric").arg(self.0.path().file_name().unwrap()).args(options.split_whitespace());
        command.env(LAUNCHER, self.launcher());
        command
    }
}

/// The launcher, for use inside a body.
pub fn nested(options: &str) -> Command {
    let mut command = Command::new(env::var_os(LAUNCHER).unwrap());
    command.args(options.split_whitespace());
    command
}

pub fn this_test() -> [String; 3] {
    [std::thread::current().name().unwrap(), "--exact", "--nocapture"].map(String::from)
}

/// Returns the launcher's output; or None in the copy, which passes over the test's other launches.
pub fn launch_with(
    options: &str,
    prepare: impl FnOnce(&Installation, &mut Command),
    body: impl FnOnce(),
) -> Option<Output> {
    crate::peer::serve_if_asked();
    if let Ok(chosen) = env::var(CHOSEN) {
        if chosen == options {
            // SAFETY: it only sets a timer, which ends a body that hangs.
            unsafe { libc::alarm(120) };
            body();
            println!("{FINISHED}");
            std::process::exit(0);
        }
        return None;
    }
    let installation = Installation::new();
    let mut command = installation.softnic(options);
    prepare(&installation, &mut command);
    let output = command.args(this_test()).env(CHOSEN, options).output().unwrap();
    assert!(text(&output.stdout).contains(FINISHED), "softnic {options}: {}\n{}", output.status, text(&output.stderr));
    Some(output)
}

fn launch(options: &str, body: impl FnOnce()) -> Option<Output> {
    launch_with(options, |_, command| _ = command.arg(env::current_exe().unwrap()), body)
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

pub fn under(options: &str, body: impl FnOnce()) {
    if let Some(output) = launch(options, body) {
        assert!(output.status.success(), "softnic {options}: {}", text(&output.stderr));
    }
}

/// The body succeeds, but softnic prints `complaint` and fails.
pub fn violates(options: &str, complaint: &str, body: impl FnOnce()) {
    if let Some(output) = launch(options, body) {
        assert!(text(&output.stderr).contains(complaint), "{}", text(&output.stderr));
        assert_eq!(output.status.code(), Some(70));
    }
}

/// One of the functions that the preloaded library exports.
///
/// # Safety
/// `T` is its signature.
pub unsafe fn export<T: Copy>(name: &str) -> T {
    // SAFETY: the caller's promise; a preloaded library stays loaded.
    unsafe { *libloading::os::unix::Library::this().get::<T>(name).unwrap() }
}

pub fn run() -> c_int {
    // SAFETY: that is its signature.
    unsafe { export::<extern "C" fn() -> c_int>("softnic_run")() }
}

pub fn fail(rule: &str) -> c_int {
    // SAFETY: that is its signature, and the argument is a C string.
    unsafe {
        export::<unsafe extern "C" fn(*const c_char) -> c_int>("softnic_fail")(CString::new(rule).unwrap().as_ptr())
    }
}

//! Messages to the user.

use std::fmt::Arguments;
use std::fs::File;
use std::io::Write;

use softnic_setup::VIOLATIONS_FILE;

fn print(line: &str) {
    // One write keeps the line whole among other processes' output. There is nowhere to report a failure.
    let _ = std::io::stderr().write_all(line.as_bytes());
}

pub fn warning(message: Arguments) {
    print(&format!("softnic[{}]: {message}\n", std::process::id()));
}

/// Reports what a real card would answer with corruption or a hang, and fails the launcher.
pub fn violation(message: Arguments) {
    let line = format!("softnic[{}]: violation: {message}\n", std::process::id());
    print(&line);
    if let Some(setup) = crate::device::setup() {
        let file = File::options().append(true).create(true).open(setup.session.join(VIOLATIONS_FILE));
        if let Err(error) = file.and_then(|mut file| file.write_all(line.as_bytes())) {
            warning(format_args!("cannot tell the launcher: {error}"));
        }
    }
}

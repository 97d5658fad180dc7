//! The launcher's exit status, options and files.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use crate::launch::{Installation, text};

#[test]
fn the_status_is_the_commands() {
    let installation = Installation::new();
    let status = |script| installation.softnic("--").args(["sh", "-c", script]).status().unwrap().code();
    assert_eq!([status("true"), status("exit 3"), status("kill -9 $$")], [0, 3, 137].map(Some));
}

#[test]
fn bad_options_name_their_cause() {
    let installation = Installation::new();
    let cases = [
        ("--generation 5 true", "0..=4"),
        ("--host 1024 true", "0..1024"),
        ("--fabric ../x true", "letters"),
        ("--fail befor true", "not one of before, after"),
        ("--fail before,at=0 true", "counted from 1"),
        ("--fail before,rate=2 true", "between 0 and 1"),
        ("--fail before,when=2 true", "unknown key 'when'"),
        ("--now port-down", "only inside"),
        ("/no/such/program", "cannot run /no/such/program"),
    ];
    for (options, cause) in cases {
        let output = installation.softnic(options).output().unwrap();
        assert!(!output.status.success() && text(&output.stderr).contains(cause), "{}", text(&output.stderr));
    }
}

#[test]
fn a_nested_launcher_inherits_and_overrides() {
    let installation = Installation::new();
    let mut command = installation.softnic("--device IB --devices 2 --host 1");
    let script = "cat $SYSFS_PATH/class/infiniband/rxe*/ports/1/gids/0";
    let output = command.arg(installation.launcher()).args(["--host", "2", "sh", "-c", script]).output().unwrap();
    assert_eq!(
        text(&output.stdout),
        "fe80:0000:0000:0000:0253:4eff:fe00:0021\nfe80:0000:0000:0000:0253:4eff:fe00:0022\n"
    );
}

/// Starts a command that waits for its input to close, and returns the files made for it.
fn start(installation: &Installation) -> (Child, [PathBuf; 2]) {
    let script = r#"echo "$SOFTNIC_SESSION"; echo "$SOFTNIC_SESSION"/../fabric*"$(echo "$SOFTNIC_OPTIONS" | tail -1)"; exec cat"#;
    let mut child = installation
        .softnic("")
        .args(["sh", "-c", script])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    (child, std::array::from_fn(|_| PathBuf::from(lines.next().unwrap().unwrap()).canonicalize().unwrap()))
}

#[test]
fn nothing_is_left_behind() {
    let installation = Installation::new();
    for signal in [None, Some(Signal::TERM), Some(Signal::KILL)] {
        let (mut launcher, files) = start(&installation);
        let _input =
            signal.map(|signal| (kill_process(Pid::from_child(&launcher), signal).unwrap(), launcher.stdin.take()));
        let status = launcher.wait().unwrap();
        match signal {
            None => assert!(status.success()),
            Some(Signal::TERM) => assert_eq!(status.code(), Some(143)),
            // It had no chance to clean up, so the next launcher does.
            _ => assert!(installation.softnic("true").status().unwrap().success()),
        }
        assert!(!files.iter().any(|file| file.exists()), "{files:?}");
    }
}

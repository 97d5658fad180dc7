//! The launcher: runs a command with the software device beneath it.

mod session;
mod supervise;
mod sysfs;

use std::env;
use std::ffi::{CString, OsString, c_char, c_int};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use softnic_setup::{Inherited, OPTIONS_VARIABLE, Options, SESSION_VARIABLE};

use session::Session;

const EXIT_VIOLATION: u8 = 70;
const EXIT_NOT_STARTED: u8 = 125;

#[derive(Parser)]
#[command(name = "softnic", version, args_override_self = true)]
#[command(about = "Runs a command, and every process that it starts, on a software RDMA card")]
struct Arguments {
    #[command(flatten)]
    options: Options,
    /// From inside a softnic command: apply break, port-down, port-up or fatal at once, and exit
    #[arg(long, value_name = "RULE", conflicts_with = "command")]
    now: Option<String>,
    #[arg(required_unless_present = "now", trailing_var_arg = true)]
    command: Vec<OsString>,
}

fn main() -> ExitCode {
    ExitCode::from(run().unwrap_or_else(|error| {
        eprintln!("softnic: {error:#}");
        EXIT_NOT_STARTED
    }))
}

fn run() -> Result<u8> {
    let outer = Inherited::from_environment();
    // A nested launcher's options follow the outer one's, and so override them.
    let mut words = vec![OsString::from("softnic")];
    words.extend(outer.iter().flat_map(|outer| &outer.arguments).map(OsString::from));
    words.extend(env::args_os().skip(1));
    let Arguments { options, now, command } = Arguments::parse_from(&words);
    if let Some(rule) = now {
        return strike(&rule, &options);
    }

    let typed = words[1..words.len() - command.len()].iter().filter(|word| *word != "--");
    let typed: Vec<_> = typed.map(|word| word.to_string_lossy().replace('\n', " ")).collect();
    let prepare = |session: &Path| prepare(&command, &options, &typed.join("\n"), session);
    let cannot_run = || format!("cannot run {}", command[0].display());

    if let Some(outer) = outer.filter(|outer| outer.options.fabric == options.fabric) {
        // Becoming the command lets its parent signal it by the process id that it knows.
        return Err(prepare(&outer.session)?.exec()).with_context(cannot_run);
    }
    let signals = supervise::Signals::hold();
    let session = Session::start(&options)?;
    let status = signals.run(prepare(session.path())?).with_context(cannot_run)?;
    match session.violations() {
        0 => Ok(status),
        count => {
            eprintln!("softnic: violations of the device's rules: {count}");
            Ok(if status == 0 { EXIT_VIOLATION } else { status })
        }
    }
}

fn prepare(words: &[OsString], options: &Options, typed: &str, session: &Path) -> Result<Command> {
    let library = library()?;
    let others = env::var_os("LD_PRELOAD").unwrap_or_default();
    // Ours goes last, because a sanitizer's runtime insists on being first.
    let others = env::split_paths(&others).filter(|path| path.file_name().is_some_and(|name| name != LIBRARY));
    let preload = env::join_paths(others.chain([library]))?;
    let mut command = Command::new(&words[0]);
    command
        .args(&words[1..])
        .env("LD_PRELOAD", preload)
        .env("SYSFS_PATH", sysfs::create(session, options, typed).context("cannot write the sysfs tree")?)
        .env(OPTIONS_VARIABLE, typed)
        .env(SESSION_VARIABLE, session);
    Ok(command)
}

const LIBRARY: &str = "libsoftnic.so";

fn library() -> Result<PathBuf> {
    let program = env::current_exe()?;
    let beside = program.with_file_name(LIBRARY);
    let installed = program.with_file_name("../lib/softnic").join(LIBRARY);
    let found = beside.canonicalize().or_else(|_| installed.canonicalize());
    let found = found.with_context(|| format!("found neither {} nor {}", beside.display(), installed.display()))?;
    ensure!(
        !found.to_string_lossy().contains([' ', ':']),
        "LD_PRELOAD cannot name {}: it has a space or a colon",
        found.display()
    );
    Ok(found)
}

/// Hands a rule to the library, which the enclosing launcher has loaded into this process too.
fn strike(text: &str, options: &Options) -> Result<u8> {
    let rule: softnic_setup::fault::Rule = text.parse().map_err(anyhow::Error::msg)?;
    ensure!(
        rule.kind.strikes_card() && rule.trigger == softnic_setup::fault::Trigger::Next,
        "--now takes break, port-down, port-up or fatal, with no key but host and device"
    );
    let text = CString::new(format!("{text},host={}", rule.host.unwrap_or(options.host)))?;
    let this = libloading::os::unix::Library::this();
    // SAFETY: this is the signature that the library exports.
    let fail = unsafe { this.get::<unsafe extern "C" fn(*const c_char) -> c_int>(b"softnic_fail") };
    let fail = fail.ok().context("--now works only inside a softnic command")?;
    // SAFETY: the argument is a C string.
    ensure!(unsafe { fail(text.as_ptr()) } == 0, "the fault was not applied");
    Ok(0)
}

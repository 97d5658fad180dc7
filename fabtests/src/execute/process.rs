//! One test program, with its provider, its softnic host and its time limit.

use std::fs::{self, File};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::outcome::TIMED_OUT;
use crate::route::{Device, Maker, Route};
use crate::{Options, places};

pub struct Process {
    pub title: String,
    pub maker: Maker,
    /// Set once it has ended by itself or run out of time; a signal counts as in the shell.
    pub status: Option<i32>,
    pub deadline: Instant,
    child: Child,
    log: PathBuf,
}

impl Process {
    pub fn start(route: &Route, rank: usize, arguments: &[String], scratch: &Path, options: &Options) -> Result<Self> {
        let maker = route.makers[rank % 2];
        let log = scratch.join(format!("{rank}.log"));
        let output = File::create(&log)?;

        // However the runner ends, it leaves no busy poller behind. `timeout` has no limit of its own here:
        // it leads a process group, passes SIGTERM on to all of it, and follows that with SIGKILL.
        let mut command = Command::new("setpriv");
        command.args(["--pdeathsig", "TERM", "timeout", "--kill-after=2", "0"]);
        command.args(["taskset", "--cpu-list", &cpu_for(rank)?.to_string()]);
        if let Device::Softnic { hosts, .. } = route.device {
            command.arg(places::build().join("softnic")).args(["--host", &(rank % hosts).to_string()]);
        }
        let child = command
            .args(options.under.split_whitespace())
            .args(arguments)
            .envs(route.settings.iter().copied())
            // A directory with no providers also hides any that the machine has enabled for everyone.
            .env("FI_PROVIDER_PATH", if maker == Maker::Ours { places::build() } else { scratch.into() })
            .env(
                "FI_LOG_LEVEL",
                std::env::var("FI_LOG_LEVEL").ok().filter(|level| level == "debug").unwrap_or("info".into()),
            )
            .env_remove("FI_LOG_PROV")
            .env_remove("FI_LOG_SUBSYS")
            // `-p verbs` alone would let a layered provider pass a case that the core provider declines.
            .env(
                "FI_PROVIDER",
                if route.provider == route.core_provider() {
                    "^ofi_rxm,ofi_rxd,ofi_mrail"
                } else {
                    "^ofi_rxd,ofi_mrail"
                },
            )
            .current_dir(scratch)
            .stdin(Stdio::null())
            .stdout(output.try_clone()?)
            .stderr(output)
            .spawn()
            .context("starting setpriv")?;
        let deadline = Instant::now() + Duration::from_secs(options.timeout);
        Ok(Self { deadline, title: arguments.join(" "), maker, status: None, child, log })
    }

    /// Also enforces the deadline.
    pub fn is_running(&mut self) -> Result<bool> {
        if self.status.is_some() {
            return Ok(false);
        }
        if let Some(ended) = self.child.try_wait()? {
            self.status = ended.code().or(ended.signal().map(|signal| 128 + signal));
        } else if Instant::now() > self.deadline {
            self.stop()?;
            self.status = Some(TIMED_OUT);
        }
        Ok(self.status.is_none())
    }

    pub fn stop(&mut self) -> Result<()> {
        if self.child.try_wait()?.is_none() {
            kill_process(Pid::from_child(&self.child), Signal::TERM)?;
            self.child.wait()?;
        }
        Ok(())
    }

    /// Suspends the program for the length of `wait`.
    pub fn suspended<T>(&mut self, wait: impl FnOnce() -> Result<T>) -> Result<T> {
        let group = Pid::from_child(&self.child);
        let paused = self.is_running()? && kill_process_group(group, Signal::STOP).is_ok();
        let result = wait();
        if paused {
            kill_process_group(group, Signal::CONT)?;
        }
        result
    }

    pub fn log(&self) -> Result<String> {
        Ok(String::from_utf8_lossy_owned(fs::read(&self.log)?))
    }
}

/// On a busy machine the scheduler puts both pollers on one CPU, where each message waits for a time slice.
fn cpu_for(rank: usize) -> Result<usize> {
    let allowed = sched_getaffinity(None)?;
    (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).cycle().nth(rank).context("no CPU is allowed")
}

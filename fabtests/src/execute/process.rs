//! One test program, with its provider, its softnic host and its time limit.

use std::fs::{self, File};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process};

use crate::route::{Device, Maker, Route};
use crate::{Options, places};

pub struct Process {
    pub title: String,
    pub maker: Maker,
    /// Set once it has ended by itself; a signal counts as in the shell.
    pub status: Option<i32>,
    child: Child,
    log: PathBuf,
}

impl Process {
    pub fn start(route: &Route, rank: usize, arguments: &[String], scratch: &Path, options: &Options) -> Result<Self> {
        let maker = route.makers[rank % 2];
        let log = scratch.join(format!("{rank}.log"));
        let output = File::create(&log)?;

        // However the runner ends, it leaves no busy poller behind.
        let mut command = Command::new("setpriv");
        command.args(["--pdeathsig", "TERM", "timeout", "--kill-after=2", &options.timeout.to_string()]);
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
            .env_remove("FI_PROVIDER")
            .current_dir(scratch)
            .stdin(Stdio::null())
            .stdout(output.try_clone()?)
            .stderr(output)
            .spawn()
            .context("starting setpriv")?;
        Ok(Self { title: arguments.join(" "), maker, status: None, child, log })
    }

    pub fn is_running(&mut self) -> Result<bool> {
        let ended = self.child.try_wait()?;
        self.status = ended.and_then(|status| status.code().or(status.signal().map(|signal| 128 + signal)));
        Ok(ended.is_none())
    }

    /// `timeout` passes the signal on to its whole process group, and follows it with SIGKILL.
    pub fn stop(&mut self) -> Result<()> {
        if self.is_running()? {
            kill_process(Pid::from_child(&self.child), Signal::TERM)?;
            self.child.wait()?;
        }
        Ok(())
    }

    pub fn log(&self) -> Result<String> {
        Ok(String::from_utf8_lossy(&fs::read(&self.log)?).into_owned())
    }
}

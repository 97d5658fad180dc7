//! A two-rank Open MPI job that takes samples on request.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::bench::case::Exchange;
use crate::bench::{Options, crossing};
use crate::install;

const PATIENCE: Duration = Duration::from_secs(60);

/// A way for Open MPI to reach a rank on the same host.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Contender {
    Ours,
    Stock,
    Ucx,
    SharedMemory,
}

impl Contender {
    pub const ALL: [Self; 4] = [Self::Ours, Self::Stock, Self::Ucx, Self::SharedMemory];

    pub fn name(self) -> &'static str {
        ["ours", "stock", "ucx", "ob1"][self as usize]
    }

    /// Each names one `pml`, so that Open MPI fails rather than choose another.
    fn parameters(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Ours | Self::Stock => &[("pml", "cm"), ("mtl", "ofi"), ("btl", "self")],
            Self::Ucx => &[("pml", "ucx"), ("pml_ucx_tls", "any"), ("pml_ucx_devices", "any"), ("btl", "self")],
            Self::SharedMemory => &[("pml", "ob1"), ("btl", "self,vader")],
        }
    }
}

/// The compiled rank program, and how to start it.
pub struct Launcher {
    scratch: TempDir,
    providers: PathBuf,
    softnic: Option<PathBuf>,
    pub cpus: [usize; 2],
}

impl Launcher {
    pub fn new(options: &Options) -> Result<Self> {
        let scratch = TempDir::new()?;
        fs::write(scratch.path().join("rank.c"), include_str!("rank.c"))?;
        let compiled = Command::new("mpicc").args(["-O2", "rank.c", "-o", "rank"]).current_dir(&scratch).status();
        ensure!(compiled.context("the mpi suite needs Open MPI's mpicc and mpirun")?.success(), "mpicc failed");
        Ok(Self {
            scratch,
            providers: options.providers.clone().map_or_else(install::providers, Ok)?,
            softnic: (!options.card).then(install::softnic).transpose()?,
            cpus: crossing::choose_cpus(&options.cpus)?,
        })
    }

    pub fn start(&self, contender: Contender) -> Result<Job> {
        if matches!(contender, Contender::Ours | Contender::Stock) {
            // The log would slow a timed job, so a job of its own shows whose provider these settings load.
            let log = self.spawn(contender, "info")?.log.clone();
            let is_ours = String::from_utf8_lossy(&fs::read(log)?).contains("oxfab 1");
            ensure!(is_ours == (contender == Contender::Ours), "libfabric loaded the wrong provider");
        }
        self.spawn(contender, "warn")
    }

    fn spawn(&self, contender: Contender, log_level: &str) -> Result<Job> {
        let file = |suffix| self.scratch.path().join(format!("{}-{log_level}.{suffix}", contender.name()));
        let (socket, log) = (file("socket"), file("log"));
        let listener = UnixListener::bind(&socket)?;
        let output = File::create(&log)?;
        let mut command = Command::new("mpirun");
        if let (Some(softnic), Contender::Ours | Contender::Stock) = (&self.softnic, contender) {
            command = Command::new(softnic);
            command.args(["--fabric", &format!("mpi-{}-{}", std::process::id(), contender.name()), "mpirun"]);
        }
        let no_providers: &Path = self.scratch.path();
        let process = command
            .args(["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "2"])
            .args([self.scratch.path().join("rank"), socket])
            .args(self.cpus.map(|cpu| cpu.to_string()))
            .envs(contender.parameters().iter().map(|(name, value)| (format!("OMPI_MCA_{name}"), value)))
            // Open MPI counts cores, not CPUs, and would take two threads of one core for a crowd.
            .env("OMPI_MCA_mpi_yield_when_idle", "0")
            .envs([("FI_PROVIDER", "efa"), ("FI_LOG_LEVEL", log_level), ("UCX_TLS", "sm,self")])
            .env("FI_PROVIDER_PATH", if contender == Contender::Ours { &self.providers } else { no_providers })
            .stdin(Stdio::null())
            .stdout(output.try_clone()?)
            .stderr(output)
            .spawn()
            .context("starting mpirun")?;
        let mut job = Job { ranks: Vec::new(), process, log };
        job.await_ranks(&listener).map_err(|error| job.explain(error))?;
        Ok(job)
    }
}

pub struct Job {
    ranks: Vec<BufReader<UnixStream>>,
    process: Child,
    log: PathBuf,
}

impl Job {
    fn await_ranks(&mut self, listener: &UnixListener) -> Result<()> {
        listener.set_nonblocking(true)?;
        let started = Instant::now();
        while self.ranks.len() < 2 {
            if let Ok((socket, _)) = listener.accept() {
                socket.set_read_timeout(Some(PATIENCE))?;
                self.ranks.push(BufReader::new(socket));
            } else if self.process.try_wait()?.is_some() || started.elapsed() > PATIENCE {
                bail!("the job did not start");
            } else {
                std::thread::sleep(Duration::from_millis(10));
            }
        }
        Ok(())
    }

    fn explain(&self, error: anyhow::Error) -> anyhow::Error {
        let log = fs::read(&self.log).unwrap_or_default();
        error.context(String::from_utf8_lossy(&log[log.len().saturating_sub(1500)..]).into_owned())
    }

    /// Nanoseconds a message, by the slower rank's clock.
    pub fn sample(&mut self, exchange: &Exchange) -> Result<f64> {
        let request = format!("{:?} {} {}\n", exchange.pattern, exchange.size, u8::from(exchange.touch));
        let mut ask = || {
            self.ranks.iter_mut().try_for_each(|rank| rank.get_mut().write_all(request.as_bytes()))?;
            self.ranks.iter_mut().try_fold(0.0, |slowest: f64, rank| {
                let mut line = String::new();
                rank.read_line(&mut line)?;
                Ok(slowest.max(line.trim().parse().context("a rank ended early")?))
            })
        };
        ask().map_err(|error| self.explain(error))
    }
}

impl Drop for Job {
    /// The ranks finish when their sockets close. mpirun ends them on SIGTERM, and would orphan them on SIGKILL.
    fn drop(&mut self) {
        self.ranks.clear();
        let started = Instant::now();
        while matches!(self.process.try_wait(), Ok(None)) {
            if started.elapsed() > Duration::from_secs(10) {
                let _ = kill_process(Pid::from_child(&self.process), Signal::TERM).map(|()| self.process.wait());
                return;
            }
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}

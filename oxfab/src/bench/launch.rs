//! Starts workers: here, under softnic and callgrind as needed, or on the host that serves.

use std::env;
use std::ffi::OsString;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};

use super::callgrind::Profiles;
use super::case::{Case, Link, Work};
use super::protocol::{Answer, Channel, Reply, Request, Side, Step};
use super::{Options, catalogue};
use crate::install;

/// Longer than any sample takes under callgrind.
const PATIENCE: Option<Duration> = Some(Duration::from_secs(300));

pub struct Worker {
    // Dropped first: the worker exits when its socket closes.
    channel: Channel,
    side: Side,
    _process: Option<Reaped>,
    pub profiles: Option<Profiles>,
}

struct Reaped(Child);

impl Drop for Reaped {
    fn drop(&mut self) {
        for _ in 0..1000 {
            if !matches!(self.0.try_wait(), Ok(None)) {
                return;
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

impl Worker {
    pub fn start(options: &Options, case: &Case, side: Side, profiles: Option<Profiles>) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(PATIENCE)?;
        let child = spawn(options, case, side, profiles.as_ref(), theirs.into())?;
        Ok(Self { channel: Channel::new(ours), side, _process: Some(child), profiles })
    }

    pub fn connect(peer: &str, case: &Case, side: Side) -> Result<Self> {
        let socket = TcpStream::connect(peer).with_context(|| format!("connecting to {peer}"))?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(PATIENCE)?;
        let mut worker = Self { channel: Channel::new(socket), side, _process: None, profiles: None };
        worker.channel.send(&(&case.name, side))?;
        worker.answer()?;
        Ok(worker)
    }

    pub fn request(&mut self, case: &Case, step: Step) -> Result<()> {
        self.channel.send(&Request { case: case.name.clone(), side: self.side, step })
    }

    pub fn answer(&mut self) -> Result<Answer> {
        let ended =
            || format!("the worker ended early\n{}", self.profiles.as_ref().map_or(String::new(), Profiles::log));
        let reply: Reply = self.channel.receive()?.with_context(|| ended().trim_end().to_owned())?;
        reply.map_err(|message| anyhow!(message))
    }

    pub fn ask(&mut self, case: &Case, step: Step) -> Result<Answer> {
        self.request(case, step)?;
        self.answer()
    }
}

fn spawn(options: &Options, case: &Case, side: Side, profiles: Option<&Profiles>, socket: OwnedFd) -> Result<Reaped> {
    let mut words: Vec<OsString> = Vec::new();
    // An exchange is worth timing only on cards or the same host.
    if !options.card && case.link != Link::Local && !matches!(case.work, Work::Exchange(_)) {
        let device = if case.link == Link::Rc { "ib" } else { "efa" };
        words.push(install::softnic()?.into());
        let fabric = format!("bench-{}-{side:?}", std::process::id());
        words.extend(["--device", device, "--fabric", &fabric, "--manual"].map(Into::into));
    }
    words.extend(profiles.iter().flat_map(|profiles| profiles.command()));
    words.extend([env::current_exe()?.into(), "worker".into()]);

    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).stdin(socket).stdout(std::io::stderr()).env_remove("FI_PROVIDER");
    match (side, &options.providers) {
        (Side::Stock, _) => command.env_remove("FI_PROVIDER_PATH"),
        (Side::Ours, Some(directory)) => command.env("FI_PROVIDER_PATH", directory),
        (Side::Ours, None) => command.env("FI_PROVIDER_PATH", install::providers()?),
    };
    match case.link {
        Link::Local => command.env("FI_EFA_IFACE", "local"),
        Link::Rc => command.env("FI_VERBS_ENABLE_SHM_TRANSFER", "0"),
        _ => command.env("FI_EFA_ENABLE_SHM_TRANSFER", "0"),
    };
    if matches!(case.link, Link::SrdWr | Link::DirectWr) {
        command.env("FI_EFA_USE_DATA_PATH_DIRECT", "0");
    }
    if case.has_many_endpoints() {
        // With full queues, a thousand stock endpoints would need more than 64 GB.
        command.envs(["FI_EFA_RX_SIZE", "FI_EFA_TX_SIZE"].map(|name| (name, "64")));
    }
    let child = command.spawn().with_context(|| format!("starting {}", words[0].display()))?;
    Ok(Reaped(child))
}

/// Gives each connection a worker of the side that it asks for.
pub fn serve(options: &Options, address: SocketAddr) -> Result<()> {
    let listener = TcpListener::bind(address).with_context(|| format!("listening on {address}"))?;
    println!("serving on {}", listener.local_addr()?);
    let cases = catalogue::all();
    let mut workers = Vec::new();
    loop {
        let (socket, client) = listener.accept()?;
        workers.retain_mut(|worker: &mut Reaped| matches!(worker.0.try_wait(), Ok(None)));
        match welcome(options, &cases, socket) {
            Ok(worker) => workers.push(worker),
            Err(error) => eprintln!("oxfab: {client}: {error:#}"),
        }
    }
}

fn welcome(options: &Options, cases: &[Case], socket: TcpStream) -> Result<Reaped> {
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(Duration::from_secs(5)))?;
    let mut channel = Channel::new(socket.try_clone()?);
    let (name, side): (String, Side) = channel.receive()?.context("no request")?;
    socket.set_read_timeout(PATIENCE)?;
    let worker = cases
        .iter()
        .find(|case| case.name == name && case.matches("net"))
        .context("the serving host does not know that case")
        .and_then(|case| spawn(options, case, side, None, socket.into()));
    let reply: Reply = worker.as_ref().map(|_| Answer::default()).map_err(|error| format!("{error:#}"));
    channel.send(&reply)?;
    worker
}

//! Drives an NCCL network plug-in as NCCL's proxy thread does. This process receives, and starts a
//! second that sends.

mod logger;
mod plugin;

use std::ffi::OsString;
use std::io::{Read, Write};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use fabric_client::{Buf, Gpu, Info, sys::FI_EP_RDM};

use plugin::{Object, Plugin, Registered};

const SENDER: &str = "NCCL_NET_IS_SENDER";
const SIZES: [usize; 10] = [0, 4, 100, 4096, 8192, 8193, 70_001, 1 << 19, 1_200_007, 4 << 20];
/// Requests in flight, as in NCCL.
const STEPS: usize = 8;

/// Move checked data through an NCCL network plug-in on oxfab.
#[derive(Parser)]
struct Options {
    /// libnccl-net-ofi.so, or libnccom-net.so from a Neuron build
    plugin: PathBuf,
    /// Use GPU memory from this driver: libcuda.so.1, or the path of libsoftgpu.so
    #[arg(long, value_name = "LIBRARY")]
    cuda: Option<PathBuf>,
    /// With --cuda, keep the data in host memory all the same
    #[arg(long)]
    host_memory: bool,
    /// Show what NCCL_DEBUG=INFO would
    #[arg(long, short)]
    verbose: bool,
    /// A command to start the sender under, such as `softnic --host 1`
    #[arg(last = true)]
    launcher: Vec<OsString>,
}

struct Side {
    plugin: Plugin,
    gpu: Option<Gpu>,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let gpu = options.cuda.as_deref().map(Gpu::open).filter(|_| !options.host_memory);
    let side = Side { plugin: Plugin::open(&options.plugin, options.verbose)?, gpu };
    ensure!(gpu.is_none() || side.plugin.takes_gpu_memory()?, "the plug-in turned GPUDirect off; -v shows why");
    let provider = std::env::var("FI_PROVIDER").unwrap_or("efa".into());
    let is_ours = Info::hints(&provider, FI_EP_RDM, 0).first().is_ok_and(|info| info.is_ours());
    ensure!(is_ours, "libfabric has not loaded oxfab's {provider}; set FI_PROVIDER_PATH");
    if std::env::var_os(SENDER).is_some() {
        return side.send();
    }

    let mut words = options.launcher.into_iter().chain([std::env::current_exe()?.into()]);
    let mut command = Command::new(words.next().context("a program")?);
    let mut sender =
        command.args(words).args(std::env::args_os().skip(1)).env(SENDER, "1").stdin(Stdio::piped()).spawn()?;
    let mut line = sender.stdin.take().context("a pipe")?;
    let received = side.receive(&mut line);
    drop(line);
    let status = sender.wait()?;
    let flushes = received?;
    ensure!(status.success(), "the sender failed: {status}");
    let memory = if gpu.is_some() { "GPU" } else { "host" };
    println!("{} messages in {memory} memory arrived intact, with {flushes} flushes", SIZES.len() * STEPS);
    println!("NCCL_PROTO: {}", std::env::var("NCCL_PROTO").unwrap_or("unrestricted".into()));
    Ok(())
}

fn pattern(step: usize, len: usize) -> Vec<u8> {
    (0..len).map(|index| ((index + len) % 251 + step) as u8).collect()
}

impl Side {
    fn slots(&self, communicator: Object) -> Result<Vec<Registered>> {
        let longest = SIZES[SIZES.len() - 1];
        let allocate = || self.gpu.map_or_else(|| Buf::new(longest), |gpu| gpu.allocate(longest));
        (0..STEPS).map(|_| self.plugin.register(communicator, allocate(), self.gpu.is_some())).collect()
    }

    fn send(&self) -> Result<()> {
        let (plugin, mut handle) = (&self.plugin, [0; _]);
        std::io::stdin().read_exact(&mut handle)?;
        let communicator = plugin.connect(handle)?;
        let slots = self.slots(communicator)?;
        for size in SIZES {
            let post = |(step, &slot): (usize, &Registered)| {
                let bytes = pattern(step, size);
                self.gpu.map_or_else(|| slot.buf.write(&bytes), |gpu| gpu.write(slot.buf, &bytes));
                plugin.send(communicator, slot, size)
            };
            let requests = slots.iter().enumerate().map(post).collect::<Result<Vec<_>>>()?;
            requests.into_iter().try_for_each(|request| plugin.wait(request).map(drop))?;
        }
        // The pipe closes when the receiver has everything.
        std::io::stdin().read_to_end(&mut Vec::new())?;
        plugin.close(communicator, &slots, true)
    }

    /// Gives the number of flushes that took a request.
    fn receive(&self, sender: &mut impl Write) -> Result<usize> {
        let (plugin, mut flushes) = (&self.plugin, 0);
        let communicator = plugin.accept(|handle| Ok(sender.write_all(handle)?))?;
        let slots = self.slots(communicator)?;
        for size in SIZES {
            let requests = slots.iter().map(|&slot| plugin.receive(communicator, slot)).collect::<Result<Vec<_>>>()?;
            for (step, (request, &slot)) in requests.into_iter().zip(&slots).enumerate() {
                let len = plugin.wait(request)?;
                flushes += usize::from(self.gpu.is_some() && plugin.flush(communicator, slot, len)?);
                let arrived = slot.buf.slice(0, len);
                let bytes = self.gpu.map_or_else(|| arrived.to_vec(), |gpu| gpu.read(arrived));
                ensure!(bytes == pattern(step, size), "message {step} of {size} bytes arrived damaged, with {len}");
            }
        }
        plugin.close(communicator, &slots, false).map(|()| flushes)
    }
}

//! The code that is measured, and the endpoints that it runs on.

mod control;
mod exchange;
mod hub;
mod transfer;

use std::ffi::c_int;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use fabric_client::{Cq, Info, Setup, sys::*};

use super::case::{Link, Shape};
use super::protocol::Side;
pub use control::{control, footprint};
pub use exchange::Partner;
pub use hub::Hub;
pub use transfer::Pairs;

const STALL: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Copy)]
pub struct Provider {
    pub link: Link,
    pub side: Side,
}

impl Provider {
    fn hints(self, shape: Shape) -> Info {
        let name = match (self.link, self.side) {
            (Link::Local, Side::Stock) => "shm",
            (Link::Rc, Side::Stock) => "verbs;ofi_rxm",
            (Link::Rc, Side::Ours) => "verbs",
            _ => "efa",
        };
        let mut hints = Info::hints(name, FI_EP_RDM, FI_MSG | FI_RMA);
        hints.domain_mut().threading = shape.threading;
        hints.domain_mut().cq_data_size = 4;
        if shape.registered {
            hints.domain_mut().mr_mode |= FI_MR_LOCAL;
        }
        if self.link.is_efa_direct() {
            hints.mode = FI_CONTEXT2;
            return hints.with_fabric("efa-direct");
        }
        hints.caps |= FI_TAGGED | FI_ATOMIC | FI_DIRECTED_RECV | FI_MULTI_RECV;
        hints.tx_mut().msg_order = FI_ORDER_SAS;
        hints.rx_mut().msg_order = FI_ORDER_SAS;
        hints
    }

    /// The entry to open, checked to be from the side that it will be credited to.
    fn find(self, shape: Shape) -> Result<Info> {
        let hints = self.hints(shape);
        let info = hints.first().with_context(|| format!("no provider {}", hints.provider_name()))?;
        let loaded = if info.is_ours() { Side::Ours } else { Side::Stock };
        ensure!(loaded == self.side, "libfabric loaded the other side's provider");
        Ok(info)
    }

    fn setup(self) -> Setup {
        let format = if self.link.is_efa_direct() { FI_CQ_FORMAT_DATA } else { FI_CQ_FORMAT_TAGGED };
        Setup { format, ..Setup::default() }
    }

    /// Lets the device finish what has been posted. This is never on the meter.
    fn run_device(self) {
        static SOFTNIC_RUN: LazyLock<Option<extern "C" fn() -> c_int>> = LazyLock::new(|| {
            // SAFETY: the symbol is absent, or is softnic's function of this type.
            unsafe { std::mem::transmute(libc::dlsym(libc::RTLD_DEFAULT, c"softnic_run".as_ptr())) }
        });
        match *SOFTNIC_RUN {
            _ if self.link == Link::Local => {}
            Some(run) => drop(run()),
            None => std::thread::sleep(Duration::from_micros(200)),
        }
    }
}

/// Completions, read a batch at a time.
struct Reader([fi_cq_tagged_entry; 64]);

// SAFETY: the entries' pointers are never followed.
unsafe impl Send for Reader {}

impl Reader {
    fn new() -> Self {
        Self([Default::default(); 64])
    }

    #[inline(always)]
    fn poll(&mut self, cq: &Cq) -> Result<usize> {
        cq.read(&mut self.0).map_err(|error| explain(cq, error))
    }

    /// Polls once, and again while entries keep coming and fewer than `wanted` have.
    #[inline(always)]
    fn drain(&mut self, cq: &Cq, wanted: usize) -> Result<usize> {
        let mut total = 0;
        loop {
            let count = self.poll(cq)?;
            total += count;
            if count == 0 || total >= wanted {
                return Ok(total);
            }
        }
    }
}

#[cold]
fn explain(cq: &Cq, error: fabric_client::Error) -> anyhow::Error {
    match cq.failure() {
        Ok(failure) => anyhow!(failure),
        Err(_) => anyhow!(error),
    }
}

/// Posts `items` in order until the provider asks to try again, and gives the number it took.
#[inline(always)]
fn post_all<T>(items: &[T], mut post: impl FnMut(&T) -> fabric_client::Result) -> Result<usize> {
    for (index, item) in items.iter().enumerate() {
        match post(item) {
            Ok(()) => {}
            Err(error) if error.is_again() => return Ok(index),
            Err(error) => return Err(error.into()),
        }
    }
    Ok(items.len())
}

/// Ends a wait that has stalled, without reading the clock on every turn.
#[derive(Default)]
struct Patience {
    turns: u32,
    since: Option<Instant>,
}

impl Patience {
    #[inline(always)]
    fn spend(&mut self) -> Result<()> {
        self.turns += 1;
        if self.turns.is_multiple_of(4096) && self.since.get_or_insert_with(Instant::now).elapsed() > STALL {
            bail!("no progress in {STALL:?}");
        }
        Ok(())
    }
}

/// Names of endpoints that do not exist, 200 to a host, in the EFA format of `real`.
fn idle_names(real: &[u8], count: usize) -> Vec<u8> {
    let name = |index: usize| {
        let mut name = real.to_vec();
        name[12..14].copy_from_slice(&(0x8000 + (index / 200) as u16).to_be_bytes());
        name[16..18].copy_from_slice(&((index % 200) as u16).to_le_bytes());
        name
    };
    (0..count).flat_map(name).collect()
}

//! What softnic's launcher and its preloaded library agree on: options, addresses and files.

#![forbid(unsafe_code)]

pub mod fault;
pub mod port;

use std::path::PathBuf;

use clap::{Parser, value_parser};

use fault::Rule;
use port::{Link, MAX_DEVICES, MAX_HOSTS, Port};

/// The launcher's options as typed, one a line, the outermost launcher's first.
pub const OPTIONS_VARIABLE: &str = "SOFTNIC_OPTIONS";
/// The directory that holds the files of one launcher's processes.
pub const SESSION_VARIABLE: &str = "SOFTNIC_SESSION";
/// The file in a session to which each violation is appended.
pub const VIOLATIONS_FILE: &str = "violations";
/// Keeps builds whose shared tables differ on separate fabrics. Raise it when the tables change.
const LAYOUT: u32 = 3;

#[derive(Clone, Debug, Parser)]
#[command(args_override_self = true, about = None)]
pub struct Options {
    /// The kind of card
    #[arg(long, default_value = "efa", ignore_case = true)]
    pub device: Link,
    /// The host to run on; each has its own addresses
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = value_parser!(u16).range(..i64::from(MAX_HOSTS)))]
    pub host: u16,
    /// Cards in the host
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..=i64::from(MAX_DEVICES)))]
    pub devices: u16,
    /// One user's commands reach each other if they name the same fabric
    #[arg(long, value_name = "NAME", default_value = "default", value_parser = fabric_name)]
    pub fabric: String,

    /// EFA generation: PCI device 0xefa0 to 0xefa4
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = value_parser!(u8).range(..=4))]
    pub generation: u8,
    /// Place each aligned 128-byte block in order; an EFA card then says so
    #[arg(long, overrides_with = "scramble")]
    pub in_order: bool,
    /// Place the end of each 128-byte block of a write before its body
    #[arg(long, overrides_with = "in_order")]
    pub scramble: bool,
    /// Time between an EFA card's retries when the receiver is not ready
    #[arg(long, value_name = "MICROSECONDS", default_value_t = 1000)]
    pub rnr_timer: u32,

    /// InfiniBand subnet behind the router; 0 is a lone subnet with the prefix fe80::
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = value_parser!(u16).range(..0x4000))]
    pub subnet: u16,
    /// The FLID by which other subnets reach this host; 0 is none [default: 0x8000 + subnet]
    #[arg(long, value_name = "LID", value_parser = fault::number::<u16>)]
    pub flid: Option<u16>,
    /// InfiniBand ports demand a global route header
    #[arg(long)]
    pub grh_required: bool,
    /// InfiniBand and RoCE cards have no shared receive queues
    #[arg(long)]
    pub no_srq: bool,
    /// InfiniBand ports are limited members of the default partition, and full members of a second
    #[arg(long)]
    pub partitioned: bool,

    /// Hold back requests and completions at random, so that SRD delivers out of order
    #[arg(long, value_name = "SEED")]
    pub reorder: Option<u64>,
    /// Hold back every request for this long
    #[arg(long, value_name = "MICROSECONDS", default_value_t = 0)]
    pub latency: u32,
    /// Inject a fault; may be repeated
    #[arg(long, value_name = "RULE", long_help = fault::HELP)]
    pub fail: Vec<Rule>,
    /// Pages that one device context may have registered at once
    #[arg(long, value_name = "N")]
    pub max_pages: Option<u64>,

    /// Watch doorbells from a thread instead of trapping them (for debuggers; implied by valgrind)
    #[arg(long)]
    pub poll: bool,
    /// Do nothing until the program calls softnic_run()
    #[arg(long)]
    pub manual: bool,
}

fn fabric_name(name: &str) -> Result<String, &'static str> {
    let plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    if (1..=64).contains(&name.len()) && name.chars().all(plain) {
        Ok(name.to_owned())
    } else {
        Err("use 1 to 64 letters, digits, '-', '_' or '.'")
    }
}

impl Options {
    /// The port of this host's card number `device`.
    pub fn port(&self, device: u16) -> Port {
        let link = self.device;
        let routed = link == Link::InfiniBand && self.subnet != 0;
        Port {
            link,
            lid: port::lid(self.host, device),
            subnet: if routed { self.subnet } else { 0 },
            flid: if routed { self.flid.unwrap_or(0x8000 + self.subnet) } else { 0 },
            grh_required: self.grh_required || link != Link::InfiniBand,
        }
    }

    /// Every port's table of partition keys.
    pub fn partitions(&self) -> &'static [u16] {
        if self.partitioned && self.device == Link::InfiniBand { &[0x7fff, 0x8001] } else { &[0xffff] }
    }

    pub fn efa_pci_id(&self) -> u32 {
        0xefa0 + u32::from(self.generation)
    }

    /// The name of the fabric's file, which lies beside the sessions.
    pub fn fabric_file(&self) -> String {
        format!("fabric{LAYOUT}-{}", self.fabric)
    }
}

/// What the launcher above this process set up.
pub struct Inherited {
    pub arguments: Vec<String>,
    pub options: Options,
    pub session: PathBuf,
}

impl Inherited {
    pub fn from_environment() -> Option<Self> {
        let session = std::env::var_os(SESSION_VARIABLE)?.into();
        let text = std::env::var(OPTIONS_VARIABLE).unwrap_or_default();
        let options = Options::try_parse_from(["softnic"].into_iter().chain(text.lines())).ok()?;
        let arguments = text.lines().map(String::from).collect();
        Some(Self { arguments, options, session })
    }
}

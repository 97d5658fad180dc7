//! The arguments with which the processes of a case find their provider and each other.

use std::fs;
use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;

use anyhow::{Context, Result};

use crate::case::{Case, Endpoint, Shape};
use crate::route::{Device, Route, Stack};
use crate::{lists, places};

/// rxe0, in `scripts/rxe-guest`.
const GUEST_ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const RANKS: usize = 3;

pub struct Meeting {
    address: Ipv4Addr,
    /// Whether the provider resolves the address itself. Otherwise fabtests swaps names over TCP.
    pub in_band: bool,
    shape: Shape,
    listen: String,
    ports: [u16; 3],
    common: Vec<String>,
}

impl Meeting {
    pub fn new(route: &Route, case: &Case, scratch: &Path) -> Result<Self> {
        let in_guest = route.device == Device::Guest;
        let in_band = in_guest && case.endpoint() != Some(Endpoint::Dgram);
        // A loopback address of its own keeps a case apart from all others, even where a program's port is fixed.
        let address = if in_guest { GUEST_ADDRESS } else { Ipv4Addr::from(0x7f80_0000 | std::process::id()) };
        let free_port = || TcpListener::bind((Ipv4Addr::UNSPECIFIED, 0));
        let listeners = [free_port()?, free_port()?, free_port()?];
        let port = |index: usize| listeners[index].local_addr().map(|address| address.port());
        let ports = [port(0)?, port(1)?, port(2)?];

        let own = own_address(route).unwrap_or(address.to_string());
        let line = case.line.replace("GOOD_ADDR", &own).replace("SERVER_ADDR", &own);
        let mut common: Vec<String> = line.split_whitespace().map(Into::into).collect();
        if case.shape == Shape::Ubertest {
            common = ubertest(route, &common, &own, scratch)?;
        } else {
            common.extend(["-p".into(), route.provider.into()]);
            common.extend(route.fabric.iter().flat_map(|&fabric| ["-f".into(), fabric.into()]));
        }
        for [flag, value] in economies(case, route) {
            if !common.iter().any(|word| word == flag) {
                common.extend([flag.into(), value.into()]);
            }
        }
        // Even when names are swapped over TCP, fabtests 1.17 hands `-s` to the provider, and so does fi_multi_ep.
        // They hand it `-B` as well, which must then differ between processes.
        let listen = match (in_guest, route.stack, case.program()) {
            (false, Stack::Old, _) => format!("-B {}", ports[1]),
            (false, Stack::New, "fi_multi_ep") => format!("-O {address} -B {}", ports[1]),
            _ => format!("-s {address}"),
        };
        Ok(Self { address, in_band, shape: case.shape, listen, ports, common })
    }

    /// Whether a line of /proc/net/tcp is the server's listener.
    pub fn is_listener(&self, line: &str) -> bool {
        let on_address = format!(" {:08X}:", u32::from_ne_bytes(self.address.octets()));
        let on_port = format!(" 00000000:{:04X} ", self.ports[0]);
        line.contains(" 00000000:0000 0A ") && (line.contains(&on_address) || line.contains(&on_port))
    }

    pub fn processes(&self) -> usize {
        match self.shape {
            Shape::Alone | Shape::Refused => 1,
            Shape::Pair | Shape::Ubertest => 2,
            Shape::Ranks => RANKS,
        }
    }

    /// Rank 0 is the server.
    pub fn arguments(&self, rank: usize) -> Vec<String> {
        let Self { address, listen, ports: [port, control, client_port], .. } = self;
        let exchange = if self.in_band { String::new() } else { format!("-E={port}") };
        let rest = match (self.shape, rank) {
            (Shape::Alone | Shape::Refused, _) => String::new(),
            (Shape::Ranks, _) => format!("-n {RANKS} -s {address}"),
            (Shape::Pair, 0) => format!("{exchange} {listen}"),
            (Shape::Pair, _) if self.in_band => format!("-s {address} {address}"),
            (Shape::Pair, _) => format!("{exchange} -B {client_port} {address}"),
            (Shape::Ubertest, 0) => format!("{exchange} -x -q {control} -s {address}"),
            (Shape::Ubertest, _) => format!("{exchange} -q {control} {address}"),
        };
        self.common.iter().cloned().chain(rest.split_whitespace().map(Into::into)).collect()
    }
}

/// Options for a case that lacks them. Left alone, a program clears and registers 64 buffers of 8 MiB each way,
/// which takes seconds, and which Soft-RoCE refuses.
fn economies(case: &Case, route: &Route) -> Vec<[&'static str; 2]> {
    const LARGE: [&str; 2] = ["-S", "70000"];
    let window = match case.program() {
        "fi_rdm_atomic" | "fi_inject_test" | "fi_msg_inject" => return vec![["-S", "64"]],
        "fi_flood" | "fi_bw" => return vec![LARGE],
        "fi_multi_ep" if route.stack == Stack::New => return vec![LARGE],
        "fi_dgram_pingpong" => return vec![["-W", "1"]],
        "fi_multinode" => return vec![["-I", "3"]],
        "fi_cq_test" => return vec![["-L", "32"]],
        program if program.ends_with("_pingpong") => ["-W", "1"],
        program if program.ends_with("_bw") && !case.line.contains(" -S ") => ["-W", "8"],
        _ => return Vec::new(),
    };
    if route.device == Device::Guest { vec![window, LARGE] } else { vec![window] }
}

/// EFA's node names are GIDs, not IP addresses.
fn own_address(route: &Route) -> Option<String> {
    let sysfs = std::env::var("SYSFS_PATH").ok().filter(|_| route.provider == "efa")?;
    let device = fs::read_dir(Path::new(&sysfs).join("class/infiniband")).ok()?.next()?.ok()?;
    Some(fs::read_to_string(device.path().join("ports/1/gids/0")).ok()?.trim().into())
}

/// `fi_ubertest NAME` runs the tests that `fabtests/lists/NAME.ubertest` describes, on the route's provider.
fn ubertest(route: &Route, words: &[String], node: &str, scratch: &Path) -> Result<Vec<String>> {
    let name = words.get(1).context("fi_ubertest needs the name of a file in fabtests/lists")?;
    let template = lists::read(&places::checkout().join(format!("fabtests/lists/{name}.ubertest")))?;
    fs::write(scratch.join(name), template.replace("PROVIDER", route.provider).replace("NODE", node))?;
    Ok([&[words[0].clone(), "-u".into(), name.clone()], &words[2..]].concat())
}

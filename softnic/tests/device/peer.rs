//! A node in another process. It only connects and waits: a target needs no CPU.

use std::env;
use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};

use zerocopy::{FromBytes, IntoBytes};

use crate::launch::this_test;
use crate::verbs::*;

const ROLE: &str = "SOFTNIC_TEST_PEER";

/// Which path to take: by LID alone, or by a GID index and a destination LID (0 for the peer's own).
pub type Way = Option<(u8, u16)>;

pub fn path(to: &Name, way: Way) -> ibv_ah_attr {
    match way {
        None => to.by_lid(),
        Some((index, 0)) => to.by_gid(index),
        Some((index, dlid)) => ibv_ah_attr { dlid, ..to.by_gid(index) },
    }
}

fn read<T: FromBytes + IntoBytes>(stream: &mut UnixStream) -> T {
    let mut value = T::new_zeroed();
    stream.read_exact(value.as_mut_bytes()).unwrap();
    value
}

pub struct Peer {
    pub process: Child,
    pub name: Name,
    /// The peer ends when this closes.
    stream: UnixStream,
}

impl Peer {
    /// Starts a peer under `launcher` and has it connect to `node` by `way_back`.
    pub fn start(mut launcher: Command, node: &Node, way_back: Way) -> Self {
        let (mut stream, theirs) = UnixStream::pair().unwrap();
        launcher.arg(env::current_exe().unwrap()).args(this_test());
        launcher.env(ROLE, if node.spec.kind == Kind::Rc { "rc" } else { "srd" });
        let process = launcher.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).spawn().unwrap();
        drop(launcher);
        let way = way_back.map_or([0; 3], |(index, dlid)| [1, index.into(), dlid]);
        stream.write_all(&[node.name.as_bytes(), way.as_bytes()].concat()).unwrap();
        Self { process, name: read(&mut stream), stream }
    }

    /// Has the peer exit without closing anything.
    pub fn finish(mut self) {
        drop(self.stream);
        assert!(self.process.wait().unwrap().success());
    }
}

pub fn serve_if_asked() {
    let Ok(role) = env::var(ROLE) else { return };
    let mut stream = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned().unwrap());
    let (other, [global, index, dlid]): (Name, [u16; 3]) = (read(&mut stream), read(&mut stream));
    let mut node = Node::open(if role == "rc" { RC } else { SRD });
    node.connect(other, path(&other, (global != 0).then_some((index as u8, dlid)))).unwrap();
    (0..16).for_each(|id| node.receive(id, &[node.piece(0, 4096)]));
    stream.write_all(node.name.as_bytes()).unwrap();
    stream.read_to_end(&mut Vec::new()).unwrap();
    std::process::exit(0);
}

/// Sends a message and reads it back from the peer's buffer. Returns the first status that is not 0.
pub fn echo(node: &Node) -> u32 {
    node.fill(0, &pattern(3000));
    let status = node.status(node.work(IBV_WR_SEND, 3000));
    if status == 0 {
        node.fill(0, &[0; 3000]);
        assert_eq!(node.status(node.work(IBV_WR_RDMA_READ, 3000)), 0);
        assert_eq!(node.bytes(0, 3000), pattern(3000));
    }
    status
}

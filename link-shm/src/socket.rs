//! The sockets over which links meet, hand over memory, wake each other and notice death.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use engine::{Address, MAX_ADDRESS_LEN};
use rustix::io::{Errno, Result};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use zerocopy::{Immutable, IntoBytes, KnownLayout, TryFromBytes};

use crate::descriptor::{Descriptor, raise_limit};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Immutable, IntoBytes, KnownLayout, TryFromBytes)]
#[repr(u16)]
pub enum Kind {
    /// The first message of whoever connects.
    Hello,
    /// Comes with the ring that the sender will write.
    Ring,
    /// Comes with the sender's bell.
    Bell,
    Wake,
}

#[derive(Clone, Copy, Immutable, IntoBytes, KnownLayout, TryFromBytes)]
#[repr(C)]
pub struct Message {
    /// Tells this link from any other, even one that had the same address.
    pub identity: u64,
    /// The recipient's number at the sender, which is its bit of the sender's bell.
    pub number: u32,
    pub kind: Kind,
    address_len: u16,
    address: [u8; MAX_ADDRESS_LEN],
}

impl Message {
    pub fn hello(identity: u64, address: &Address) -> Self {
        let bytes = std::array::from_fn(|index| address.get(index).copied().unwrap_or(0));
        Self { identity, number: 0, kind: Kind::Hello, address_len: address.len() as u16, address: bytes }
    }

    pub fn with(mut self, kind: Kind, number: usize) -> Self {
        (self.kind, self.number) = (kind, number as u32);
        self
    }

    pub fn address(&self) -> Address {
        Address::new(&self.address[..MAX_ADDRESS_LEN.min(self.address_len.into())])
    }
}

pub enum Incoming {
    Message(Message, Option<OwnedFd>),
    Nothing,
    /// A message waits, but no descriptor is free for the file that comes with it.
    Starved,
    Closed,
}

pub fn listen(name: &SocketAddrUnix) -> Result<Descriptor> {
    let listener = unconnected()?;
    net::bind(&listener, name)?;
    net::listen(&listener, i32::MAX)?;
    Ok(listener)
}

fn unconnected() -> Result<Descriptor> {
    Descriptor::new(|| net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None))
}

/// A connection to a process of our own user.
pub struct Socket {
    descriptor: Descriptor,
    /// As our namespace sees it, or 0. It may name another process by now.
    pub pid: libc::pid_t,
}

impl Socket {
    /// `AGAIN` means that the listener is there, but has too many connections waiting.
    pub fn connect(name: &SocketAddrUnix) -> Result<Self> {
        let descriptor = unconnected()?;
        net::connect(&descriptor, name)?;
        Self::check(descriptor)
    }

    pub fn accept(listener: &Descriptor) -> Result<Self> {
        Self::check(Descriptor::new(|| net::accept_with(listener, FLAGS))?)
    }

    fn check(descriptor: Descriptor) -> Result<Self> {
        // rustix cannot express the PID 0 of a peer in another namespace.
        let mut peer = libc::ucred { pid: 0, uid: libc::uid_t::MAX, gid: 0 };
        let mut len = size_of_val(&peer) as libc::socklen_t;
        let socket = descriptor.as_fd().as_raw_fd();
        // SAFETY: `peer` has `len` bytes. If the call fails, it keeps a user that nobody is.
        unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut len) };
        if is_our_user(peer.uid) { Ok(Self { descriptor, pid: peer.pid }) } else { Err(Errno::ACCESS) }
    }

    pub fn send(&self, message: Message, file: Option<BorrowedFd>) -> Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if file.is_some() {
            control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
        }
        loop {
            match net::sendmsg(self, &[IoSlice::new(message.as_bytes())], &mut control, SendFlags::NOSIGNAL) {
                // The limit on descriptors also covers those that a user has in flight.
                Err(Errno::TOOMANYREFS) if raise_limit() => {}
                result => return result.map(drop),
            }
        }
    }

    pub fn receive(&self) -> Incoming {
        let mut bytes = [0; size_of::<Message>()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        loop {
            // A file that finds no descriptor would be lost, unless its message stays queued.
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let flags = RecvFlags::PEEK | RecvFlags::CMSG_CLOEXEC;
            let received = match net::recvmsg(self, &mut [IoSliceMut::new(&mut bytes)], &mut control, flags) {
                Ok(received) => received,
                // A reset is reported once, ahead of the messages that came before it.
                Err(Errno::CONNRESET | Errno::INTR) => continue,
                Err(Errno::AGAIN) => return Incoming::Nothing,
                Err(_) => return Incoming::Closed,
            };
            let file = control.drain().find_map(|message| match message {
                RecvAncillaryMessage::ScmRights(mut files) => files.next(),
                _ => None,
            });
            if file.is_none() && received.flags.contains(ReturnFlags::CTRUNC) {
                if raise_limit() {
                    continue;
                }
                return Incoming::Starved;
            }
            let Ok(message) = Message::try_read_from_bytes(&bytes[..received.bytes]) else { return Incoming::Closed };
            while matches!(net::recv(self, &mut bytes, RecvFlags::empty()), Err(Errno::CONNRESET | Errno::INTR)) {}
            return Incoming::Message(message, file);
        }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

fn is_our_user(uid: libc::uid_t) -> bool {
    // Inside a user namespace, every user from outside it appears as this one.
    const UNMAPPED: libc::uid_t = 65534;
    let sees_all_users = || {
        let map = std::fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
        map.split_whitespace().eq(["0", "0", "4294967295"])
    };
    uid == rustix::process::geteuid().as_raw() && (uid != UNMAPPED || sees_all_users())
}

//! A link's sockets, and the one descriptor that stands for them all.

use std::collections::BTreeSet;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};

use engine::Address;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use rustix::io::{Errno, Result};
use slab::Slab;

use crate::address::socket_name;
use crate::descriptor::{Descriptor, Process};
use crate::socket::{self, Message, Socket};

pub const LISTENER: u64 = u64::MAX;
const ALARM: u64 = u64::MAX - 1;
const EVENTS_AT_ONCE: usize = 64;

pub struct Line {
    pub socket: Socket,
    /// Unknown until an accepted socket's first message.
    pub neighbour: Option<usize>,
}

pub struct Switchboard {
    // Dropped first, so that whoever sees a socket close also finds the name gone.
    listener: Descriptor,
    pub lines: Slab<Line>,
    pub nameless: BTreeSet<usize>,
    epoll: Descriptor,
    /// Keeps `epoll` readable for a sleeper after another thread has taken its events.
    alarm: Descriptor,
    provider: String,
    pub hello: Message,
    /// A lack of descriptors has left a connection or a message waiting.
    pub is_starved: bool,
    owner: Process,
}

impl Switchboard {
    pub fn new(provider: &str, address: &Address, identity: u64) -> Result<Self> {
        let listener = socket::listen(&socket_name(provider, address)?)?;
        let alarm = Descriptor::new(|| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK))?;
        let epoll = Descriptor::new(|| epoll::create(epoll::CreateFlags::CLOEXEC))?;
        epoll::add(&epoll, &listener, EventData::new_u64(LISTENER), EventFlags::IN | EventFlags::ET)?;
        epoll::add(&epoll, &alarm, EventData::new_u64(ALARM), EventFlags::IN)?;
        Ok(Self {
            listener,
            lines: Slab::new(),
            nameless: BTreeSet::new(),
            epoll,
            alarm,
            provider: provider.into(),
            hello: Message::hello(identity, address),
            is_starved: false,
            owner: Process::current(),
        })
    }

    pub fn add(&mut self, socket: Socket, neighbour: Option<usize>) -> Result<usize> {
        let entry = self.lines.vacant_entry();
        let key = entry.key();
        epoll::add(&self.epoll, &socket, EventData::new_u64(key as u64), EventFlags::IN | EventFlags::ET)?;
        entry.insert(Line { socket, neighbour });
        Ok(key)
    }

    pub fn hang_up(&mut self, key: usize) {
        // Closing is not enough while a child that has yet to exec holds the socket.
        let _ = epoll::delete(&self.epoll, &self.lines.remove(key).socket);
        self.nameless.remove(&key);
    }

    pub fn dial(&self, address: &Address) -> Result<Socket> {
        Socket::connect(&socket_name(&self.provider, address)?)
    }

    /// The keys of the lines that have news, and [`LISTENER`] if somebody is connecting.
    pub fn take_ready(&mut self) -> Vec<u64> {
        let mut keys = Vec::new();
        if std::mem::take(&mut self.is_starved) {
            keys.extend(self.lines.iter().map(|(key, _)| key as u64).chain([LISTENER]));
        }
        loop {
            let mut space = [MaybeUninit::uninit(); EVENTS_AT_ONCE];
            let Ok((events, _)) = epoll::wait(&self.epoll, &mut space, Some(&Timespec::default())) else {
                break;
            };
            keys.extend(events.iter().map(|event| event.data.u64()).filter(|&key| key != ALARM));
            if events.len() < EVENTS_AT_ONCE {
                break;
            }
        }
        keys
    }

    pub fn accept_all(&mut self) {
        loop {
            match Socket::accept(&self.listener).and_then(|socket| self.add(socket, None)) {
                Ok(key) => _ = self.nameless.insert(key),
                Err(Errno::AGAIN) => return,
                Err(Errno::ACCESS) => log::warn!("refused another user's connection to the same-host link"),
                Err(Errno::INTR | Errno::CONNABORTED) => {}
                Err(error) => return self.starve(error),
            }
        }
    }

    pub fn starve(&mut self, error: Errno) {
        static WARNED: std::sync::Once = std::sync::Once::new();
        WARNED.call_once(|| log::warn!("a peer on this host has to wait: {error}. Check `ulimit -Hn`"));
        self.is_starved = true;
    }

    pub fn sound_alarm(&self) {
        let _ = rustix::io::write(&self.alarm, &1u64.to_ne_bytes());
    }

    pub fn clear_alarm(&self) {
        let _ = rustix::io::read(&self.alarm, &mut [0; 8]);
    }
}

impl AsFd for Switchboard {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

impl Drop for Switchboard {
    fn drop(&mut self) {
        // A child between fork and exec would otherwise keep the connections open.
        if self.owner.is_current() {
            let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both);
            for (_, line) in &self.lines {
                let _ = rustix::net::shutdown(&line.socket, rustix::net::Shutdown::Both);
            }
        }
    }
}

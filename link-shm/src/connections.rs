//! Meeting neighbours, and learning of their death.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use engine::Address;
use rustix::io::{Errno, Result};
use shim::{Error, Fault};

use crate::ShmLink;
use crate::descriptor::Descriptor;
use crate::memory::Mapping;
use crate::neighbour::Neighbour;
use crate::socket::{Incoming, Kind, Message, Socket};
use crate::switchboard::LISTENER;

impl ShmLink {
    /// The number of the neighbour at `address`, which is met now if need be.
    pub(crate) fn find(&mut self, address: &Address) -> Result<usize> {
        self.serve_sockets();
        if let Some(&number) = self.by_address.get(address) {
            return Ok(number);
        }
        let socket = match self.switchboard.dial(address) {
            Ok(socket) => Some(socket),
            Err(Errno::AGAIN) => None,
            Err(error) => {
                // It may have left packets just now.
                self.serve_sockets();
                return self.by_address.get(address).copied().ok_or(error);
            }
        };
        let number = self.add_neighbour(address.clone());
        if let Some(Err(error)) = socket.map(|socket| self.greet(number, socket)) {
            self.disconnected(number, error);
        }
        self.schedule.expect_news();
        Ok(number)
    }

    fn add_neighbour(&mut self, address: Address) -> usize {
        let number = self.neighbours.insert(Neighbour::new(address.clone()));
        self.by_address.insert(address, number);
        number
    }

    fn greet(&mut self, number: usize, socket: Socket) -> Result<()> {
        self.neighbours[number].sockets.push(self.switchboard.add(socket, Some(number))?);
        self.tell(number, Kind::Hello, None)
    }

    /// Connects to a neighbour whose listener was too crowded before.
    pub(crate) fn redial(&mut self, number: usize) {
        let neighbour = &self.neighbours[number];
        if neighbour.sockets.is_empty() && neighbour.fault.is_none() {
            match self.switchboard.dial(&neighbour.address).and_then(|socket| self.greet(number, socket)) {
                Ok(()) | Err(Errno::AGAIN) => {}
                Err(error) => self.disconnected(number, error),
            }
        }
    }

    pub(crate) fn tell(&self, number: usize, kind: Kind, file: Option<BorrowedFd>) -> Result<()> {
        let &key = self.neighbours[number].sockets.first().ok_or(Errno::AGAIN)?;
        self.switchboard.lines[key].socket.send(self.switchboard.hello.with(kind, number), file)
    }

    /// Makes the ring that we write to a neighbour, unless that has to wait.
    #[cold]
    pub(crate) fn offer_ring(&mut self, number: usize) {
        self.redial(number);
        if self.neighbours[number].fault.is_some() {
            return;
        }
        let offer =
            |(memory, file): (_, Descriptor)| self.tell(number, Kind::Ring, Some(file.as_fd())).map(|()| memory);
        match Mapping::create().and_then(offer) {
            Ok(memory) => self.neighbours[number].rings.write_to(memory),
            Err(Errno::AGAIN | Errno::TOOMANYREFS) => {}
            Err(error) => self.disconnected(number, error),
        }
        self.schedule.expect_news();
    }

    /// Without the bell a neighbour calls through its socket, which is slower but as sure.
    pub(crate) fn offer_bell(&mut self, number: usize) {
        if !self.neighbours[number].has_our_bell {
            self.neighbours[number].has_our_bell = self.tell(number, Kind::Bell, Some(self.bell_file.as_fd())).is_ok();
        }
    }

    fn disconnected(&mut self, number: usize, error: Errno) {
        let fault = match error {
            Errno::PIPE | Errno::CONNRESET | Errno::CONNREFUSED => closed(),
            _ => Fault::new(error.into(), format!("cannot share memory with the peer: {error}")),
        };
        self.give_up(number, fault);
        self.collect_last_words();
    }

    /// The next `poll` reports the neighbour as lost.
    #[cold]
    pub(crate) fn give_up(&mut self, number: usize, fault: Fault) {
        if self.neighbours[number].fault.is_none() {
            self.neighbours[number].fault = Some(fault);
            self.gone.push(number);
            self.has_chores = true;
            self.rise();
        }
    }

    /// Handles all that the sockets have brought. Returns whether there was anything.
    pub(crate) fn serve_sockets(&mut self) -> bool {
        let keys = self.switchboard.take_ready();
        if keys.is_empty() {
            return false;
        }
        for key in keys {
            if key == LISTENER {
                self.serve_newcomers();
            } else {
                self.serve_line(key as usize);
            }
        }
        if !self.gone.is_empty() {
            self.collect_last_words();
        }
        self.rise();
        true
    }

    fn serve_newcomers(&mut self) {
        self.switchboard.accept_all();
        self.switchboard.nameless.clone().into_iter().for_each(|key| self.serve_line(key));
        self.schedule.expect_news();
    }

    /// A dead neighbour's ring may lie in another socket than the one seen to close.
    fn collect_last_words(&mut self) {
        self.serve_newcomers();
        self.gone.clone().into_iter().for_each(|number| self.serve_neighbour(number));
    }

    fn serve_neighbour(&mut self, number: usize) {
        self.neighbours[number].sockets.clone().into_iter().for_each(|key| self.serve_line(key));
    }

    fn serve_line(&mut self, key: usize) {
        while let Some(line) = self.switchboard.lines.get(key) {
            let pid = line.socket.pid;
            match (line.socket.receive(), line.neighbour) {
                (Incoming::Nothing, _) => return,
                (Incoming::Starved, _) => return self.switchboard.starve(Errno::MFILE),
                (Incoming::Closed, None) => return self.switchboard.hang_up(key),
                (Incoming::Closed, Some(number)) => return self.give_up(number, closed()),
                (Incoming::Message(message, file), number) => {
                    let number = number.unwrap_or_else(|| self.introduce(key, &message));
                    if let Err(error) = self.hear(number, &message, file, pid) {
                        self.give_up(
                            number,
                            Fault::new(error.into(), format!("cannot map the peer's memory: {error}")),
                        );
                    }
                }
            }
        }
    }

    /// Finds the neighbour behind an accepted socket.
    fn introduce(&mut self, key: usize, message: &Message) -> usize {
        let address = message.address();
        self.switchboard.nameless.remove(&key);
        let known = self.by_address.get(&address).copied();
        let number = match known.filter(|&number| self.is_same_endpoint(number, message.identity)) {
            Some(number) => number,
            None => {
                known.into_iter().for_each(|predecessor| self.give_up(predecessor, closed()));
                self.add_neighbour(address)
            }
        };
        self.switchboard.lines[key].neighbour = Some(number);
        self.neighbours[number].sockets.push(key);
        number
    }

    /// An address such as a TCP port can pass from a dead endpoint to a new one.
    fn is_same_endpoint(&mut self, number: usize, identity: u64) -> bool {
        self.serve_neighbour(number);
        let neighbour = &self.neighbours[number];
        match neighbour.identity {
            Some(known) => known == identity,
            None => neighbour.fault.is_none() || self.switchboard.dial(&neighbour.address).is_err(),
        }
    }

    fn hear(&mut self, number: usize, message: &Message, file: Option<OwnedFd>, pid: libc::pid_t) -> Result<()> {
        let neighbour = &mut self.neighbours[number];
        neighbour.identity = Some(message.identity);
        match (message.kind, file) {
            (Kind::Hello, None) => {}
            (Kind::Wake, None) => self.watched.insert(number),
            (Kind::Bell, Some(file)) => neighbour.bell = Some((Mapping::attach(file)?, message.number as usize)),
            (Kind::Ring, Some(file)) if neighbour.rings.reader.is_none() => {
                neighbour
                    .rings
                    .read_from(Mapping::attach(file)?, self.switchboard.hello.identity.cmp(&message.identity));
                neighbour.transfers.meet(pid, message.identity);
                self.watched.insert(number);
                self.offer_bell(number);
            }
            _ => return Err(Errno::PROTO),
        }
        Ok(())
    }
}

fn closed() -> Fault {
    Fault::new(Error::CONNECTION_RESET, "the peer closed its endpoint or exited")
}

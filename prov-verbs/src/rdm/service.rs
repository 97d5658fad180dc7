//! Finding an endpoint by IP address and port.
//!
//! Only an endpoint that was given a port as its source answers, on that UDP port. The question is
//! as long as the answer, so a forged one gains nothing.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use shim::{Error, Result};

use super::address::{ADDRESS_LEN, EndpointAddress};

const MAGIC: &[u8; 8] = b"oxfab-ns";
/// The magic and the asker's cookie.
const HEAD_LEN: usize = 16;
const MESSAGE_LEN: usize = HEAD_LEN + ADDRESS_LEN;
const REPEAT: Duration = Duration::from_millis(50);
const ANSWERS_AT_ONCE: usize = 64;

/// The address of this host that the kernel would send from. Nothing is sent.
pub fn source_for(destination: SocketAddr) -> Option<IpAddr> {
    let socket = any_socket(destination).ok()?;
    socket.connect((destination.ip(), destination.port().max(1))).ok()?;
    Some(socket.local_addr().ok()?.ip())
}

pub fn is_local(mut address: SocketAddr) -> bool {
    address.set_port(0);
    UdpSocket::bind(address).is_ok()
}

fn any_socket(destination: SocketAddr) -> std::io::Result<UdpSocket> {
    let any = if destination.is_ipv4() { IpAddr::from(Ipv4Addr::UNSPECIFIED) } else { Ipv6Addr::UNSPECIFIED.into() };
    UdpSocket::bind((any, 0))
}

/// Asks until `patience` is spent, since the endpoint may still be starting.
pub fn ask(service: SocketAddr, patience: Duration) -> Result<EndpointAddress> {
    let mut question = [0; MESSAGE_LEN];
    question[..MAGIC.len()].copy_from_slice(MAGIC);
    rustix::rand::getrandom(&mut question[MAGIC.len()..HEAD_LEN], rustix::rand::GetRandomFlags::empty())?;
    let socket = any_socket(service)?;
    socket.set_read_timeout(Some(REPEAT))?;
    let start = Instant::now();
    while service.port() != 0 && start.elapsed() < patience {
        socket.send_to(&question, service).inspect_err(|error| log::warn!("cannot reach {service}: {error}"))?;
        let mut answer = [0; MESSAGE_LEN];
        if socket.recv(&mut answer).is_ok()
            && answer[..HEAD_LEN] == question[..HEAD_LEN]
            && let Some(address) = EndpointAddress::parse(&answer[HEAD_LEN..])
        {
            return Ok(address);
        }
    }
    log::warn!("no RDM endpoint answers on UDP {service}. It must be opened with that address and port as its source");
    Err(Error::ADDRESS_NOT_AVAILABLE)
}

pub struct Answerer {
    socket: UdpSocket,
}

impl Answerer {
    pub fn bind(service: SocketAddr) -> Result<Self> {
        let socket = UdpSocket::bind(service).inspect_err(|error| log::warn!("cannot take UDP {service}: {error}"))?;
        socket.set_nonblocking(true)?;
        Ok(Self { socket })
    }

    /// Answers the questions that wait.
    pub fn answer(&self, address: EndpointAddress) {
        let mut message = [0; MESSAGE_LEN];
        for _ in 0..ANSWERS_AT_ONCE {
            match self.socket.recv_from(&mut message) {
                // An answer has an address in it, so two endpoints cannot be set to echo each other.
                Ok((MESSAGE_LEN, asker)) if message.starts_with(MAGIC) && message[HEAD_LEN] == 0 => {
                    message[HEAD_LEN..].copy_from_slice(&address.to_bytes());
                    // The asker repeats its question if this is lost.
                    let _ = self.socket.send_to(&message, asker);
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                _ => {}
            }
        }
    }
}

impl AsFd for Answerer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

//! A second process for a scenario, joined to the first by a socket.

use std::env;
use std::io::{ErrorKind, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::time::Duration;

use fabric_client::{Node, Remote, sys::fi_addr_t};

use super::{STOCK_VARIABLE, check_guards, pause, rerun, softnic, wait_until};

const PARTNER_VARIABLE: &str = "OXFAB_TEST_PARTNER";

/// Waiting on the line keeps this process's endpoints polled.
pub struct Line(UnixStream);

impl Line {
    fn new(socket: UnixStream) -> Self {
        socket.set_nonblocking(true).unwrap();
        Self(socket)
    }

    pub fn say(&mut self, bytes: &[u8]) {
        self.0.write_all(&[&[bytes.len() as u8], bytes].concat()).unwrap();
    }

    #[track_caller]
    pub fn hear(&mut self) -> Vec<u8> {
        let len = self.read(1)[0];
        self.read(len.into())
    }

    #[track_caller]
    fn read(&mut self, len: usize) -> Vec<u8> {
        let (mut bytes, mut filled) = (vec![0; len], 0);
        wait_until(|| {
            match self.0.read(&mut bytes[filled..]) {
                _ if len == 0 => {}
                Ok(0) => panic!("the other process has gone"),
                Ok(count) => filled += count,
                Err(error) => assert_eq!(error.kind(), ErrorKind::WouldBlock),
            }
            filled == len
        });
        bytes
    }

    /// Returns once the other process has called this too.
    #[track_caller]
    pub fn barrier(&mut self) {
        self.say(b"");
        self.hear();
    }

    /// Swaps names with the other process, and inserts its.
    #[track_caller]
    pub fn meet(&mut self, node: &Node) -> fi_addr_t {
        self.say(&node.ep.name().unwrap());
        let addr = node.av.insert(&self.hear()).unwrap();
        self.barrier();
        addr
    }

    #[track_caller]
    pub fn swap_remote(&mut self, mine: Remote) -> Remote {
        self.say(&[mine.addr.to_le_bytes(), mine.key.to_le_bytes()].concat());
        let bytes = self.hear();
        let field = |at: usize| u64::from_le_bytes(bytes[at..at + 8].try_into().unwrap());
        Remote { addr: field(0), key: field(8) }
    }
}

/// Starts processes that play the part given to [`partner`].
pub struct Stage(());

/// Must be the scenario's first statement: in a partner process it plays `part` and exits.
pub fn partner(part: impl FnOnce(&mut Line)) -> Stage {
    if env::var_os(PARTNER_VARIABLE).is_some() {
        part(&mut Line::new(std::io::stdin().as_fd().try_clone_to_owned().unwrap().into()));
        check_guards();
        std::process::exit(0);
    }
    Stage(())
}

impl Stage {
    /// `command` comes from [`rerun`].
    pub fn start_as(&self, mut command: Command) -> Partner {
        let (near, far) = UnixStream::pair().unwrap();
        let child = command.env(PARTNER_VARIABLE, "1").stdin(OwnedFd::from(far)).spawn().unwrap();
        Partner { line: Line::new(near), child }
    }

    pub fn start(&self) -> Partner {
        self.start_as(rerun(Vec::new()))
    }

    pub fn start_on_other_host(&self) -> Partner {
        self.start_as(rerun(softnic("--host 1")))
    }

    pub fn start_stock_on_other_host(&self) -> Partner {
        let mut command = rerun(softnic("--host 1"));
        command.env_remove("FI_PROVIDER_PATH").env(STOCK_VARIABLE, "1");
        self.start_as(command)
    }
}

pub struct Partner {
    pub line: Line,
    child: Child,
}

impl Partner {
    /// Lets the last exchange end first. Stopped inside softnic, the partner would hold a lock that we need.
    pub fn stop(&self) {
        pause(Duration::from_millis(200));
        self.signal(libc::SIGSTOP);
    }

    pub fn resume(&self) {
        self.signal(libc::SIGCONT);
    }

    fn signal(&self, signal: i32) {
        // SAFETY: the child has not been reaped, so the id is still its own.
        assert_eq!(unsafe { libc::kill(self.child.id() as i32, signal) }, 0);
    }

    pub fn kill(self) {}

    /// Waits for the process to exit, and gives its status.
    #[track_caller]
    pub fn exit_code(mut self) -> Option<i32> {
        super::wait_for(|| self.child.try_wait().unwrap()).code()
    }

    #[track_caller]
    pub fn finish(self) {
        assert_eq!(self.exit_code(), Some(0));
    }
}

impl Drop for Partner {
    fn drop(&mut self) {
        if let (true, Ok(Some(status))) = (std::thread::panicking(), self.child.try_wait()) {
            eprintln!("the partner had ended, with {status}");
        }
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

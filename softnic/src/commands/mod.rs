//! The kernel driver: the uverbs commands that libibverbs writes to a context's descriptor.

mod completion;
mod modify;
mod qp;
mod resources;
mod srq;

use std::os::fd::RawFd;

use arrayvec::ArrayVec;
use rustix::io::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::abi::{ExtendedHeader, Header};
use crate::context::Context;
use crate::device::{self, Device};
use crate::doorbell::Doorbell;
use crate::region::Locked;
use crate::send::Card;

const GET_CONTEXT: u32 = 0;
const QUERY_DEVICE: u32 = 1;
const QUERY_PORT: u32 = 2;
const ALLOC_PD: u32 = 3;
const DEALLOC_PD: u32 = 4;
const CREATE_AH: u32 = 5;
const DESTROY_AH: u32 = 8;
const REG_MR: u32 = 9;
const DEREG_MR: u32 = 13;
const CREATE_COMP_CHANNEL: u32 = 17;
const CREATE_CQ: u32 = 18;
const DESTROY_CQ: u32 = 20;
const REQ_NOTIFY_CQ: u32 = 23;
const CREATE_QP: u32 = 24;
const QUERY_QP: u32 = 25;
const MODIFY_QP: u32 = 26;
const DESTROY_QP: u32 = 27;
const POST_SEND: u32 = 28;
const CREATE_SRQ: u32 = 32;
const MODIFY_SRQ: u32 = 33;
const QUERY_SRQ: u32 = 34;
const DESTROY_SRQ: u32 = 35;
const EXTENDED: u32 = 1 << 31;
const QUERY_DEVICE_EXTENDED: u32 = EXTENDED | QUERY_DEVICE;

/// One command as it was written.
pub struct Written<'a> {
    command: u32,
    body: &'a [u8],
    pub answer_address: u64,
    room: usize,
    /// Only an extended command says where the core's part of the answer ends.
    core_room: Option<usize>,
}

#[derive(Default)]
pub struct Answer {
    pub core: ArrayVec<u8, 192>,
    pub driver: ArrayVec<u8, 64>,
}

type Outcome = Result<Answer, Errno>;

impl Answer {
    fn new(core: impl IntoBytes + Immutable) -> Self {
        Self { core: core.as_bytes().iter().copied().collect(), driver: ArrayVec::new() }
    }

    fn with(self, driver: impl IntoBytes + Immutable) -> Self {
        Self { driver: driver.as_bytes().iter().copied().collect(), ..self }
    }
}

impl<'a> Written<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Errno> {
        let (Header { command, out_words, .. }, body) = Header::read_from_prefix(bytes).map_err(|_| Errno::INVAL)?;
        let out_words = usize::from(out_words);
        if command & EXTENDED != 0 {
            let (header, body) = ExtendedHeader::read_from_prefix(body).map_err(|_| Errno::INVAL)?;
            let room = (out_words + usize::from(header.driver_out_words)) * 8;
            return Ok(Self {
                command,
                body,
                answer_address: header.answer_address,
                room,
                core_room: Some(out_words * 8),
            });
        }
        let (answer_address, body) = match out_words {
            0 => (0, body),
            _ => u64::read_from_prefix(body).map_err(|_| Errno::INVAL)?,
        };
        Ok(Self { command, body, answer_address, room: out_words * 4, core_room: None })
    }

    pub fn core_room(&self, answer: &Answer) -> usize {
        self.core_room.unwrap_or(answer.core.len()).min(self.room)
    }

    pub fn driver_room(&self, answer: &Answer) -> usize {
        self.room - self.core_room(answer)
    }

    /// The structure at `offset`. An older library's is shorter, and reads as zeros past its end.
    fn read_at<T: FromBytes + IntoBytes>(&self, offset: usize) -> T {
        let mut value = T::new_zeroed();
        let given = self.body.iter().skip(offset);
        value.as_mut_bytes().iter_mut().zip(given).for_each(|(to, from)| *to = *from);
        value
    }

    fn read<T: FromBytes + IntoBytes>(&self) -> T {
        self.read_at(0)
    }

    /// The driver's data, which follows the core's.
    fn read_after<Core, T: FromBytes + IntoBytes>(&self, core: &Core) -> T {
        self.read_at(size_of_val(core))
    }
}

/// What a command works on.
struct Driver<'a> {
    card: &'a mut Card,
    context: &'a mut Context,
    traps: bool,
}

impl Driver<'_> {
    fn lock(&mut self) -> Locked<'_> {
        self.card.fabric.lock(self.context.id)
    }

    fn check_pd(&self, pd: u32) -> Result<(), Errno> {
        require(self.context.pds.contains(pd as usize), Errno::INVAL)
    }
}

fn require(holds: bool, otherwise: Errno) -> Result<(), Errno> {
    if holds { Ok(()) } else { Err(otherwise) }
}

pub fn execute(fd: RawFd, written: &Written) -> Outcome {
    let outcome = match written.command {
        POST_SEND if device::setup().is_some_and(|setup| setup.options.manual) => return Ok(Answer::default()),
        POST_SEND => {
            device::with(|device| device.ring(fd, written.read()).map(|()| Answer::default()).ok_or(Errno::INVAL))
        }
        REG_MR => {
            // Faulting pages in can take long, so it is done before the device is locked.
            let address = resources::fault_in(&written.read())?;
            device::with(|device| driver(device, fd, REG_MR)?.register(&written.read(), address))
        }
        _ => device::with(|device| dispatch(device, fd, written)),
    };
    // The kernel, too, refuses a descriptor that was inherited through fork.
    outcome.unwrap_or(Err(Errno::ACCESS))
}

fn driver(device: &mut Device, fd: RawFd, command: u32) -> Result<Driver<'_>, Errno> {
    let context = device.contexts.get_mut(&fd).ok_or(Errno::ACCESS)?;
    let mut driver = Driver { card: &mut device.card, context, traps: device.traps };
    let destroys = matches!(command, DEALLOC_PD | DESTROY_AH | DEREG_MR | DESTROY_CQ | DESTROY_QP | DESTROY_SRQ);
    require(destroys || !driver.lock().tables.fatal, Errno::IO)?;
    Ok(driver)
}

fn dispatch(device: &mut Device, fd: RawFd, written: &Written) -> Outcome {
    let mut driver = driver(device, fd, written.command)?;
    let answer = match written.command {
        GET_CONTEXT => driver.get_context(),
        QUERY_DEVICE => Ok(Answer::new(driver.attributes())),
        QUERY_DEVICE_EXTENDED => Ok(driver.query_device_extended()),
        QUERY_PORT => driver.query_port(written.read()),
        ALLOC_PD => driver.allocate_pd(),
        DEALLOC_PD => driver.free_pd(written.read()),
        CREATE_AH => driver.create_ah(&written.read()),
        DESTROY_AH => driver.destroy_ah(written.read()),
        DEREG_MR => driver.deregister(written.read()),
        CREATE_COMP_CHANNEL => driver.create_channel(),
        CREATE_CQ => driver.create_cq(written),
        DESTROY_CQ => driver.destroy_cq(written.read()),
        REQ_NOTIFY_CQ => driver.arm_cq(written.read()),
        CREATE_QP => driver.create_qp(written),
        QUERY_QP => driver.query_qp(written.read()),
        MODIFY_QP => driver.modify_qp(&written.read()),
        DESTROY_QP => driver.destroy_qp(written.read()),
        CREATE_SRQ => driver.create_srq(&written.read()),
        MODIFY_SRQ => driver.modify_srq(&written.read()),
        QUERY_SRQ => driver.query_srq(written.read()),
        DESTROY_SRQ => driver.destroy_srq(written.read()),
        _ => Err(Errno::OPNOTSUPP),
    }?;
    match written.command {
        CREATE_QP => device.keep_watch(),
        DESTROY_QP => device.forget_doorbell(fd, Some(Doorbell::Send { qp: written.read() })),
        DESTROY_CQ => device.forget_doorbell(fd, Some(Doorbell::Completion { cq: written.read() })),
        _ => {}
    }
    Ok(answer)
}

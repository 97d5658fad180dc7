//! Just enough of libibverbs. Objects live until the process ends, unless a test destroys them.

use std::ffi::{c_int, c_void};
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::time::{Duration, Instant};

pub use ibverbs_sys::ibv_qp_state::*;
pub use ibverbs_sys::ibv_wc_status::*;
pub use ibverbs_sys::ibv_wr_opcode::*;
pub use ibverbs_sys::*;
use rustix::event::{PollFd, PollFlags, poll};

pub use crate::traffic::*;

pub const QKEY: u32 = 0x1234;
pub const MEMORY: usize = 1 << 17;
pub const LOCAL_WRITE: u32 = 1;
pub const READS: u32 = 5;
pub const WRITES: u32 = 7;
pub const ATOMICS: u32 = 15;

pub fn errno() -> i32 {
    std::io::Error::last_os_error().raw_os_error().unwrap()
}

fn made<T>(object: *mut T) -> Result<*mut T, i32> {
    if object.is_null() { Err(errno()) } else { Ok(object) }
}

pub fn readable(fd: c_int, within: Duration) -> bool {
    // SAFETY: the descriptor stays open.
    let fd = unsafe { BorrowedFd::borrow_raw(fd) };
    poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&within.try_into().unwrap())).unwrap() == 1
}

pub fn eventually<T>(mut look: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(start.elapsed() < Duration::from_secs(30), "it never happened");
        std::thread::sleep(Duration::from_micros(200));
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Srd,
    Ud,
    Rc,
}

#[derive(Clone, Copy)]
pub struct Spec {
    pub kind: Kind,
    pub device: usize,
    pub access: u32,
    pub sends: u32,
    pub cq_entries: c_int,
    pub channel: bool,
    pub shared_receives: bool,
    pub unsolicited: bool,
    pub inline: u32,
    pub rnr_retries: u8,
    pub ack_timeout: u8,
}

pub const SRD: Spec = Spec {
    kind: Kind::Srd,
    device: 0,
    access: READS,
    sends: 128,
    cq_entries: 1024,
    channel: false,
    shared_receives: false,
    unsolicited: false,
    inline: 32,
    rnr_retries: 7,
    ack_timeout: 8,
};
pub const UD: Spec = Spec { kind: Kind::Ud, access: LOCAL_WRITE, ..SRD };
pub const RC: Spec = Spec { kind: Kind::Rc, access: ATOMICS, ..SRD };

/// What another node needs to know. It is plain numbers, so that it can cross a pipe.
#[repr(C)]
#[derive(Clone, Copy, Default, zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
pub struct Name {
    pub gids: [[u8; 16]; 4],
    pub address: u64,
    pub key: u32,
    pub qp: u32,
    pub lid: u64,
}

impl Name {
    pub fn by_lid(&self) -> ibv_ah_attr {
        ibv_ah_attr { dlid: self.lid as u16, port_num: 1, ..Default::default() }
    }

    pub fn by_gid(&self, index: u8) -> ibv_ah_attr {
        let dgid = ibv_gid { raw: self.gids[usize::from(index)] };
        let grh = ibv_global_route { dgid, sgid_index: index, hop_limit: 64, ..Default::default() };
        ibv_ah_attr { grh, is_global: 1, ..self.by_lid() }
    }
}

/// A context with one queue pair, one CQ and one registered buffer.
pub struct Node {
    pub spec: Spec,
    pub name: Name,
    pub context: *mut ibv_context,
    pub pd: *mut ibv_pd,
    pub channel: *mut ibv_comp_channel,
    pub cq: *mut ibv_cq,
    pub srq: *mut ibv_srq,
    pub qp: *mut ibv_qp,
    pub mr: *mut ibv_mr,
    pub ah: *mut ibv_ah,
    pub peer: Name,
}

impl Node {
    pub fn open(spec: Spec) -> Self {
        Self::try_open(spec).unwrap()
    }

    pub fn try_open(spec: Spec) -> Result<Self, i32> {
        // SAFETY: each call gets objects that were just made, and the buffer is never freed.
        unsafe {
            let mut count = 0;
            let devices = made(ibv_get_device_list(&mut count))?;
            let mut devices = std::slice::from_raw_parts(devices, count as usize).to_vec();
            devices.sort_by_key(|&device| u64::from_be(ibv_get_device_guid(device)));
            let context = made(ibv_open_device(*devices.get(spec.device).ok_or(libc::ENODEV)?))?;
            let pd = made(ibv_alloc_pd(context))?;
            let channel = if spec.channel { made(ibv_create_comp_channel(context))? } else { null_mut() };
            let cq = made(ibv_create_cq(context, spec.cq_entries, null_mut(), channel, 0))?;
            let attr = ibv_srq_attr { max_wr: 64, max_sge: 1, srq_limit: 0 };
            let mut srq = null_mut();
            if spec.shared_receives {
                srq = made(ibv_create_srq(pd, &mut ibv_srq_init_attr { attr, ..Default::default() }))?;
            }
            let memory = vec![0_u64; MEMORY / 8].leak().as_mut_ptr();
            let mr = made(ibv_reg_mr(pd, memory.cast(), MEMORY, spec.access as c_int))?;
            let qp = create_qp(&spec, pd, cq, srq)?;
            let mut port = ibv_port_attr::default();
            assert_eq!(ibv_query_port(context, 1, (&raw mut port).cast()), 0);
            let mut name = Name {
                address: memory as u64,
                key: (*mr).rkey,
                qp: (*qp).qp_num,
                lid: port.lid.into(),
                ..Name::default()
            };
            for index in 0..port.gid_tbl_len {
                let mut gid = ibv_gid::default();
                assert_eq!(ibv_query_gid(context, 1, index, &mut gid), 0);
                name.gids[index as usize] = gid.raw;
            }
            let node = Self { spec, name, context, pd, channel, cq, srq, qp, mr, ah: null_mut(), peer: name };
            node.start();
            Ok(node)
        }
    }

    /// Two nodes on two cards, each pointed at the other.
    pub fn pair(spec: Spec) -> (Self, Self) {
        Self::pair_of(spec, spec)
    }

    pub fn pair_of(first: Spec, second: Spec) -> (Self, Self) {
        let (mut a, mut b) = (Self::open(first), Self::open(Spec { device: 1, ..second }));
        a.connect(b.name, b.name.by_gid(0)).unwrap();
        b.connect(a.name, a.name.by_gid(0)).unwrap();
        (a, b)
    }

    pub fn modify(&self, mut attr: ibv_qp_attr, mask: u32) -> Result<(), i32> {
        // SAFETY: the queue pair is alive.
        match unsafe { ibv_modify_qp(self.qp, &mut attr, mask as c_int | 1) } {
            0 => Ok(()),
            error => Err(error),
        }
    }

    pub fn attributes(&self, qp_state: ibv_qp_state::Type) -> ibv_qp_attr {
        ibv_qp_attr {
            qp_state,
            port_num: 1,
            qkey: QKEY,
            qp_access_flags: self.spec.access & !LOCAL_WRITE,
            path_mtu: IBV_MTU_4096,
            dest_qp_num: self.peer.qp,
            max_rd_atomic: 4,
            max_dest_rd_atomic: 4,
            min_rnr_timer: 1,
            timeout: self.spec.ack_timeout,
            retry_cnt: 2,
            rnr_retry: self.spec.rnr_retries,
            ..Default::default()
        }
    }

    pub fn start(&self) {
        use ibv_qp_attr_mask as M;
        let guard = if self.spec.kind == Kind::Rc { M::IBV_QP_ACCESS_FLAGS } else { M::IBV_QP_QKEY };
        self.modify(self.attributes(IBV_QPS_INIT), (M::IBV_QP_PKEY_INDEX | M::IBV_QP_PORT | guard).0).unwrap();
        if self.spec.kind != Kind::Rc {
            let retries = if self.spec.kind == Kind::Srd { M::IBV_QP_RNR_RETRY.0 } else { 0 };
            self.modify(self.attributes(IBV_QPS_RTR), 0).unwrap();
            self.modify(self.attributes(IBV_QPS_RTS), M::IBV_QP_SQ_PSN.0 | retries).unwrap();
        }
    }

    pub fn connect(&mut self, peer: Name, mut path: ibv_ah_attr) -> Result<(), i32> {
        use ibv_qp_attr_mask as M;
        self.peer = peer;
        if self.spec.kind != Kind::Rc {
            // SAFETY: the domain is alive.
            self.ah = made(unsafe { ibv_create_ah(self.pd, &mut path) })?;
            return Ok(());
        }
        let route = M::IBV_QP_AV | M::IBV_QP_PATH_MTU | M::IBV_QP_DEST_QPN;
        let receiving = route | M::IBV_QP_RQ_PSN | M::IBV_QP_MAX_DEST_RD_ATOMIC | M::IBV_QP_MIN_RNR_TIMER;
        self.modify(ibv_qp_attr { ah_attr: path, ..self.attributes(IBV_QPS_RTR) }, receiving.0)?;
        let retrying = M::IBV_QP_TIMEOUT | M::IBV_QP_RETRY_CNT | M::IBV_QP_RNR_RETRY;
        self.modify(self.attributes(IBV_QPS_RTS), (retrying | M::IBV_QP_SQ_PSN | M::IBV_QP_MAX_QP_RD_ATOMIC).0)
    }

    pub fn state(&self) -> ibv_qp_state::Type {
        let (mut attr, mut init) = Default::default();
        // SAFETY: the queue pair is alive.
        assert_eq!(unsafe { ibv_query_qp(self.qp, &mut attr, 1, &mut init) }, 0);
        attr.qp_state
    }

    pub fn register(&self, address: u64, length: usize, access: u32) -> Result<*mut ibv_mr, i32> {
        // SAFETY: registering touches nothing that is not mapped.
        made(unsafe { ibv_reg_mr(self.pd, address as *mut c_void, length, access as c_int) })
    }

    pub fn close(self) {
        // SAFETY: each object is alive until here, and children go first.
        unsafe {
            assert_eq!(ibv_destroy_qp(self.qp), 0);
            assert!(self.ah.is_null() || ibv_destroy_ah(self.ah) == 0);
            assert!(self.srq.is_null() || ibv_destroy_srq(self.srq) == 0);
            assert_eq!((ibv_dereg_mr(self.mr), ibv_destroy_cq(self.cq)), (0, 0));
            assert!(self.channel.is_null() || ibv_destroy_comp_channel(self.channel) == 0);
            assert_eq!((ibv_dealloc_pd(self.pd), ibv_close_device(self.context)), (0, 0));
        }
    }
}

unsafe fn create_qp(spec: &Spec, pd: *mut ibv_pd, cq: *mut ibv_cq, srq: *mut ibv_srq) -> Result<*mut ibv_qp, i32> {
    /// `efadv_qp_init_attr`, as far as its flags.
    type EfaAttributes = [u32; 4];
    type Create =
        unsafe extern "C" fn(*mut ibv_context, *mut ibv_qp_init_attr_ex, *const EfaAttributes, u32) -> *mut ibv_qp;
    let cap = ibv_qp_cap {
        max_send_wr: spec.sends,
        max_recv_wr: 512,
        max_send_sge: 2,
        max_recv_sge: 2,
        max_inline_data: spec.inline,
    };
    // SAFETY: the caller passes live objects, and `Create` is the function's signature.
    unsafe {
        if spec.kind != Kind::Srd {
            let qp_type = if spec.kind == Kind::Rc { ibv_qp_type::IBV_QPT_RC } else { ibv_qp_type::IBV_QPT_UD };
            return made(ibv_create_qp(
                pd,
                &mut ibv_qp_init_attr { send_cq: cq, recv_cq: cq, srq, cap, qp_type, ..Default::default() },
            ));
        }
        let (sends, writes, reads) = (0b1100, 0b11, 0b1_0000);
        let mut attr = ibv_qp_init_attr_ex {
            send_cq: cq,
            recv_cq: cq,
            cap,
            qp_type: ibv_qp_type::IBV_QPT_DRIVER,
            comp_mask: IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
            pd,
            send_ops_flags: sends
                | if spec.access & 2 != 0 { writes } else { 0 }
                | if spec.access & 4 != 0 { reads } else { 0 },
            ..Default::default()
        };
        let create: Create = *libefa().get(b"efadv_create_qp_ex").unwrap();
        made(create((*pd).context, &mut attr, &[0, 0, 0, spec.unsolicited.into()], 16))
    }
}

pub fn libefa() -> libloading::Library {
    // SAFETY: loading it only registers its driver, and libibverbs keeps it loaded.
    unsafe { libloading::Library::new("libefa.so.1") }.unwrap()
}

/// Whether rdma-core is recent enough for EFA's write, its wide entries and the like.
pub fn new_libefa() -> bool {
    // SAFETY: the symbol is not called.
    unsafe { libefa().get::<*const c_void>(b"efadv_get_max_sq_depth").is_ok() }
}

pub fn pattern(length: usize) -> Vec<u8> {
    (0..length).map(|at| (at % 251 + 1) as u8).collect()
}

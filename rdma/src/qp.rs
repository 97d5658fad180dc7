//! Queue pairs: making them, changing their state, and asking how they place data.

use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::{CompletionQueue, Error, Handle, ProtectionDomain, Result, SharedReceiveQueue, inline, mlx5, sys};

/// `IBV_QUERY_QP_DATA_IN_ORDER_DEVICE_ONLY`, from rdma-core 60.
const QUERY_DEVICE_ONLY: u32 = 1 << 1;

/// What a new queue pair is made from.
#[derive(Clone, Copy)]
pub struct QueuePairSpec<'a> {
    pub pd: &'a Arc<ProtectionDomain>,
    pub send_cq: &'a Arc<CompletionQueue>,
    pub recv_cq: &'a Arc<CompletionQueue>,
    pub kind: sys::ibv_qp_type::Type,
    pub cap: sys::ibv_qp_cap,
    /// `IBV_QP_EX_WITH_*` for the `ibv_wr_*` calls, or 0 for `ibv_post_send` alone.
    pub send_ops: u32,
}

pub struct QueuePair {
    raw: Handle<sys::ibv_qp>,
    pub(crate) posting: crate::post::Posting,
    pd: Arc<ProtectionDomain>,
    _queues: [Arc<CompletionQueue>; 2],
    _shared_receives: Option<Arc<SharedReceiveQueue>>,
}

/// The memory that a queue pair's receives may name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReceiveInto {
    Host,
    /// Also memory that the CPU cannot touch.
    Anywhere,
}

/// How a card places the bytes of one incoming operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DataOrder {
    Unordered,
    /// In order inside each aligned block of 128 bytes.
    Aligned128,
    WholeMessage,
}

/// libefa frees a queue pair's number before it clears that number's entry in its own table. A queue
/// pair that another thread made in between would lose its entry, and with it every completion.
fn lock_numbering() -> MutexGuard<'static, ()> {
    static NUMBERING: Mutex<()> = Mutex::new(());
    NUMBERING.lock().unwrap_or_else(PoisonError::into_inner)
}

/// # Safety
/// As `ibv_destroy_qp`.
unsafe extern "C" fn destroy(queue_pair: *mut sys::ibv_qp) -> std::ffi::c_int {
    let _numbering = lock_numbering();
    // SAFETY: the caller's promise.
    unsafe { sys::ibv_destroy_qp(queue_pair) }
}

impl QueuePair {
    /// A queue pair in the reset state. Only signalled requests give a completion.
    pub fn new(spec: QueuePairSpec<'_>) -> Result<Self> {
        Self::receiving(spec, None, ReceiveInto::Host)
    }

    /// As [`new`](Self::new), taking its receives from `shared` if there is one.
    pub fn receiving(
        spec: QueuePairSpec<'_>,
        shared: Option<&Arc<SharedReceiveQueue>>,
        into: ReceiveInto,
    ) -> Result<Self> {
        let context = spec.pd.context();
        let create = |attr: &mut sys::ibv_qp_init_attr_ex| {
            attr.srq = shared.map_or(ptr::null_mut(), |shared| shared.as_ptr());
            // SAFETY: every object that `attr` names is live.
            unsafe {
                let special = (into == ReceiveInto::Anywhere).then(|| mlx5::create_without_scatter(context, attr));
                special.flatten().unwrap_or_else(|| inline::oxfab_create_qp_ex(context.as_ptr(), attr))
            }
        };
        // SAFETY: `create` returns a new queue pair.
        let mut qp = unsafe { Self::create("ibv_create_qp", spec, create)? };
        qp._shared_receives = shared.cloned();
        Ok(qp)
    }

    /// # Safety
    /// `create` returns null or a new queue pair, made from the attributes it is given.
    pub(crate) unsafe fn create(
        call: &'static str,
        spec: QueuePairSpec<'_>,
        create: impl FnOnce(&mut sys::ibv_qp_init_attr_ex) -> *mut sys::ibv_qp,
    ) -> Result<Self> {
        let mut attr = sys::ibv_qp_init_attr_ex {
            send_cq: spec.send_cq.as_ptr(),
            recv_cq: spec.recv_cq.as_ptr(),
            cap: spec.cap,
            qp_type: spec.kind,
            comp_mask: sys::IBV_QP_INIT_ATTR_PD,
            pd: spec.pd.as_ptr(),
            send_ops_flags: spec.send_ops.into(),
            ..Default::default()
        };
        if spec.send_ops != 0 {
            attr.comp_mask |= sys::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
        }
        let _numbering = lock_numbering();
        // SAFETY: it is this thread's own. bnxt_re refuses a size without setting it.
        unsafe { *libc::__errno_location() = libc::EINVAL };
        Ok(Self {
            // SAFETY: the caller's promise.
            raw: unsafe { Handle::new(call, create(&mut attr), destroy)? },
            posting: crate::post::Posting::of(spec.pd.context()),
            pd: Arc::clone(spec.pd),
            _queues: [spec.send_cq, spec.recv_cq].map(Arc::clone),
            _shared_receives: None,
        })
    }

    #[inline]
    pub fn as_ptr(&self) -> *mut sys::ibv_qp {
        self.raw.as_ptr()
    }

    pub fn pd(&self) -> &Arc<ProtectionDomain> {
        &self.pd
    }

    #[inline]
    pub fn number(&self) -> u32 {
        // SAFETY: the queue pair is live, and its number never changes.
        unsafe { (*self.as_ptr()).qp_num }
    }

    /// Applies the fields of `attr` that `mask` names.
    pub fn modify(&self, mut attr: sys::ibv_qp_attr, mask: sys::ibv_qp_attr_mask) -> Result<()> {
        // SAFETY: the queue pair is live, and `attr` holds no pointers.
        let status = unsafe { sys::ibv_modify_qp(self.as_ptr(), &mut attr, mask.0 as _) };
        Error::check("ibv_modify_qp", status)
    }

    /// Makes a change of state that takes no other attribute, as to error or reset.
    pub fn set_state(&self, qp_state: sys::ibv_qp_state::Type) -> Result<()> {
        let attr = sys::ibv_qp_attr { qp_state, ..Default::default() };
        self.modify(attr, sys::ibv_qp_attr_mask::IBV_QP_STATE)
    }

    /// Takes a datagram queue pair (UD or SRD) from reset to ready-to-send.
    ///
    /// Only SRD has an `rnr_retry`; `None` leaves the device's default.
    pub fn start_datagrams(&self, port: u8, pkey_index: u16, qkey: u32, rnr_retry: Option<u8>) -> Result<()> {
        use sys::ibv_qp_attr_mask as Mask;
        use sys::ibv_qp_state::{IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS};

        let attr = |qp_state| sys::ibv_qp_attr {
            qp_state,
            port_num: port,
            pkey_index,
            qkey,
            rnr_retry: rnr_retry.unwrap_or_default(),
            ..Default::default()
        };
        let init = Mask::IBV_QP_STATE | Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_QKEY;
        let mut ready = Mask::IBV_QP_STATE | Mask::IBV_QP_SQ_PSN;
        if rnr_retry.is_some() {
            ready |= Mask::IBV_QP_RNR_RETRY;
        }
        self.modify(attr(IBV_QPS_INIT), init)?;
        self.set_state(IBV_QPS_RTR)?;
        self.modify(attr(IBV_QPS_RTS), ready)
    }

    /// How data of `opcode` lands here. mlx5 answers only once the queue pair is ready to send.
    ///
    /// It holds only for regions without relaxed ordering.
    pub fn data_order(&self, opcode: sys::ibv_wr_opcode::Type) -> DataOrder {
        data_order(std::env::consts::ARCH, |flags| {
            // SAFETY: the queue pair is live.
            unsafe { sys::ibv_query_qp_data_in_order(self.as_ptr(), opcode, flags) as u32 }
        })
    }
}

/// Halves `size` until `create` takes it, for limits that no query reveals. Only `EINVAL` says that a
/// size is too large; any other failure may pass.
pub fn first_granted<T>(mut size: u32, mut create: impl FnMut(u32) -> Result<T>) -> Result<(u32, T)> {
    loop {
        match create(size) {
            Err(Error { errno: libc::EINVAL, .. }) if size > 0 => size /= 2,
            outcome => return outcome.map(|made| (size, made)),
        }
    }
}

/// Asks in each way that libibverbs has understood, newest first: an unknown flag gives 0.
fn data_order(arch: &str, query: impl Fn(u32) -> u32) -> DataOrder {
    // Other hosts, such as POWER, may reorder what the card wrote in order.
    if !matches!(arch, "x86_64" | "aarch64") {
        return DataOrder::Unordered;
    }
    let as_caps = sys::IBV_QUERY_QP_DATA_IN_ORDER_RETURN_CAPS;
    let caps = [as_caps | QUERY_DEVICE_ONLY, as_caps, 0].into_iter().map(query).find(|&caps| caps != 0).unwrap_or(0);
    if caps & sys::IBV_QUERY_QP_DATA_IN_ORDER_WHOLE_MSG != 0 {
        DataOrder::WholeMessage
    } else if caps & sys::IBV_QUERY_QP_DATA_IN_ORDER_ALIGNED_128_BYTES != 0 {
        DataOrder::Aligned128
    } else {
        DataOrder::Unordered
    }
}

#[cfg(test)]
mod tests {
    use super::DataOrder::{Aligned128, Unordered, WholeMessage};
    use super::*;

    /// `ibv_query_qp_data_in_order` as a given release of rdma-core answers it.
    fn library(release: u32, arch: &str, driver: u32, flags: u32) -> u32 {
        let known = match release {
            ..46 => 0,
            46..60 => 1,
            _ => 3,
        };
        if flags & !known != 0 || (arch != "x86_64" && flags & QUERY_DEVICE_ONLY == 0) {
            0
        } else if flags & 1 == 0 {
            driver & 1
        } else {
            driver | (driver & 1) << 1
        }
    }

    #[test]
    fn only_a_refused_size_is_halved() {
        let error = |errno| Error::new("ibv_create_qp", errno);
        let above_100 = |errno| first_granted(256, |size| if size > 100 { Err(error(errno)) } else { Ok(()) });
        assert_eq!(above_100(libc::EINVAL), Ok((64, ())));
        assert_eq!(above_100(libc::ENOMEM), Err(error(libc::ENOMEM)));
        assert_eq!(first_granted::<()>(256, |_| Err(error(libc::EINVAL))), Err(error(libc::EINVAL)));
    }

    #[test]
    fn the_device_decides_wherever_the_library_lets_it() {
        let table = [
            ("x86_64", 65, [Unordered, WholeMessage, Aligned128]),
            ("x86_64", 50, [Unordered, WholeMessage, Aligned128]),
            ("x86_64", 44, [Unordered, WholeMessage, Unordered]),
            ("aarch64", 65, [Unordered, WholeMessage, Aligned128]),
            ("aarch64", 50, [Unordered; 3]),
            ("powerpc64", 65, [Unordered; 3]),
        ];
        for (arch, release, expected) in table {
            let answers = [0, 1, 2].map(|driver| data_order(arch, |flags| library(release, arch, driver, flags)));
            assert_eq!(answers, expected, "{arch}, rdma-core {release}");
        }
    }
}

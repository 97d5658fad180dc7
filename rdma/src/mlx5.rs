//! The one thing that NVIDIA's cards must be told through their own library.

use libloading::os::unix::{Library, RTLD_NOW};

use crate::{Context, sys};

const MASK_CREATE_FLAGS: u64 = 1;
const DISABLE_SCATTER_TO_CQE: u32 = 1 << 3;

/// `mlx5dv_qp_init_attr`.
#[repr(C)]
struct QpInitAttr {
    comp_mask: u64,
    create_flags: u32,
    unused: [u64; 3],
}

type IsSupported = unsafe extern "C" fn(*mut sys::ibv_device) -> bool;
type CreateQp =
    unsafe extern "C" fn(*mut sys::ibv_context, *mut sys::ibv_qp_init_attr_ex, *mut QpInitAttr) -> *mut sys::ibv_qp;

/// As `ibv_create_qp_ex`, but the card itself places every message. By default it puts one of up to
/// 64 bytes in the completion, from where `ibv_poll_cq` copies it. `None` if the card is no mlx5.
///
/// # Safety
/// Every object that `attr` names is live.
pub(crate) unsafe fn create_without_scatter(
    context: &Context,
    attr: &mut sys::ibv_qp_init_attr_ex,
) -> Option<*mut sys::ibv_qp> {
    let mut own = QpInitAttr { comp_mask: MASK_CREATE_FLAGS, create_flags: DISABLE_SCATTER_TO_CQE, unused: [0; 3] };
    // SAFETY: nothing is loaded, since libibverbs already holds the driver of any card that it opened.
    // The types are those of `mlx5dv.h`, and the caller vouches for `attr`.
    unsafe {
        let library = Library::open(Some("libmlx5.so.1"), RTLD_NOW | libc::RTLD_NOLOAD).ok()?;
        let is_supported = library.get::<IsSupported>("mlx5dv_is_supported").ok()?;
        let create = library.get::<CreateQp>("mlx5dv_create_qp").ok()?;
        is_supported((*context.as_ptr()).device).then(|| create(context.as_ptr(), attr, &mut own))
    }
}

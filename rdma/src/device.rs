//! Finding and opening devices.

use std::ffi::{CStr, OsStr};
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use crate::{Error, Handle, PciInfo, Result, fork, sys};

/// A device that libibverbs has a driver for.
#[derive(Clone, Debug)]
pub struct Device {
    raw: *mut sys::ibv_device,
    name: String,
    sysfs: PathBuf,
    pci: OnceLock<PciInfo>,
    _list: Arc<DeviceList>,
}

// SAFETY: an `ibv_device` never changes once listed.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

#[derive(Debug)]
struct DeviceList(*mut *mut sys::ibv_device);

// SAFETY: the list is only read, and may be freed by any thread.
unsafe impl Send for DeviceList {}
// SAFETY: as above.
unsafe impl Sync for DeviceList {}

impl Drop for DeviceList {
    fn drop(&mut self) {
        // SAFETY: it came from ibv_get_device_list, and no `Device` refers to it any more.
        unsafe { sys::ibv_free_device_list(self.0) }
    }
}

impl Device {
    /// Every device, in libibverbs' order. Without RDMA support in the kernel it is `ENOSYS`.
    pub fn list() -> Result<Vec<Device>> {
        fork::prepare();
        let mut count = 0;
        // SAFETY: `count` is writable.
        let raw = unsafe { sys::ibv_get_device_list(&mut count) };
        if raw.is_null() {
            return Err(Error::last("ibv_get_device_list"));
        }
        let list = Arc::new(DeviceList(raw));
        // SAFETY: the list holds `count` devices.
        let devices = unsafe { std::slice::from_raw_parts(raw, count as usize) };
        let describe = |&raw: &*mut sys::ibv_device| {
            // SAFETY: the device is live, and libibverbs terminates both strings.
            let [name, sysfs] =
                unsafe { [(*raw).name.as_ptr(), (*raw).ibdev_path.as_ptr()].map(|text| CStr::from_ptr(text)) };
            Device {
                raw,
                name: name.to_string_lossy().into_owned(),
                sysfs: OsStr::from_bytes(sysfs.to_bytes()).into(),
                pci: OnceLock::new(),
                _list: Arc::clone(&list),
            }
        };
        Ok(devices.iter().map(describe).collect())
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The device's directory, such as `/sys/class/infiniband/efa_0`.
    pub fn sysfs_path(&self) -> &Path {
        &self.sysfs
    }

    pub fn pci(&self) -> PciInfo {
        self.pci.get_or_init(|| PciInfo::read(&self.sysfs.join("device"))).clone()
    }

    pub fn is_iwarp(&self) -> bool {
        // SAFETY: the list keeps the device alive.
        unsafe { (*self.raw).transport_type == sys::IBV_TRANSPORT_IWARP }
    }

    pub fn open(&self) -> Result<Arc<Context>> {
        // SAFETY: the list keeps the device alive, and the new context is ours.
        let raw = unsafe {
            let context = sys::ibv_open_device(self.raw);
            Handle::new("ibv_open_device", context, sys::ibv_close_device)?
        };
        let mut attr = sys::ibv_device_attr::default();
        // SAFETY: the context is open and `attr` is writable.
        let status = unsafe { sys::ibv_query_device(raw.as_ptr(), &mut attr) };
        Error::check("ibv_query_device", status)?;
        Ok(Arc::new(Context { raw, attr, device: self.clone() }))
    }
}

/// An open device.
#[derive(Debug)]
pub struct Context {
    raw: Handle<sys::ibv_context>,
    attr: sys::ibv_device_attr,
    device: Device,
}

impl Context {
    #[inline]
    pub fn as_ptr(&self) -> *mut sys::ibv_context {
        self.raw.as_ptr()
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The device's limits and identity, as read when it was opened.
    pub fn attr(&self) -> &sys::ibv_device_attr {
        &self.attr
    }

    pub fn firmware(&self) -> String {
        let bytes = self.attr.fw_ver.map(|c| c.to_ne_bytes()[0]);
        let text = bytes.split(|&byte| byte == 0).next().unwrap_or_default();
        String::from_utf8_lossy(text).into_owned()
    }

    /// The driver's data-path functions. Copy the pointers out once rather than on each call.
    #[inline]
    pub fn ops(&self) -> &sys::ibv_context_ops {
        // SAFETY: the context is open, and its table never changes.
        unsafe { &(*self.as_ptr()).ops }
    }

    /// Readable while an asynchronous event waits. `None` if the kernel gave no descriptor.
    pub fn async_fd(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: the context is open, and owns the descriptor until it is closed.
        unsafe {
            let fd = (*self.as_ptr()).async_fd;
            (fd >= 0).then(|| BorrowedFd::borrow_raw(fd))
        }
    }
}

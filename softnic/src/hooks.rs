//! The C library functions through which libibverbs meets the kernel.
//!
//! Every process of the command calls these, from any thread or signal handler, so telling that a
//! call is not ours takes no lock.

use std::ffi::{CStr, c_char, c_int, c_uint, c_ulong, c_void};
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix::io::Errno;

use crate::{commands, device};

/// The definition of a C function that ours hides.
macro_rules! next {
    ($name:literal as $signature:ty) => {{
        use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};
        static ADDRESS: AtomicPtr<std::ffi::c_void> = AtomicPtr::new(std::ptr::null_mut());
        if ADDRESS.load(Relaxed).is_null() {
            ADDRESS.store(libc::dlsym(libc::RTLD_NEXT, $name.as_ptr()), Relaxed);
        }
        std::mem::transmute::<*mut std::ffi::c_void, $signature>(ADDRESS.load(Relaxed))
    }};
}
pub(crate) use next;

/// One bit for each descriptor that stands for a context or a completion channel.
static OURS: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];

fn bit(fd: RawFd) -> Option<(&'static AtomicU64, u64)> {
    Some((OURS.get(usize::try_from(fd).ok()? / 64)?, 1 << (fd % 64)))
}

fn is_ours(fd: RawFd) -> bool {
    bit(fd).is_some_and(|(word, mask)| word.load(Relaxed) & mask != 0)
}

pub fn claim(fd: RawFd) -> Result<(), Errno> {
    let (word, mask) = bit(fd).ok_or(Errno::MFILE)?;
    word.fetch_or(mask, Relaxed);
    Ok(())
}

pub fn fail(error: Errno) -> c_int {
    // SAFETY: the location is this thread's errno.
    unsafe { *libc::__errno_location() = error.raw_os_error() };
    -1
}

/// The card whose device node `path` names.
unsafe fn card_at(path: *const c_char) -> Option<u16> {
    // SAFETY: a path that is not null is a C string.
    let path = (!path.is_null()).then(|| unsafe { CStr::from_ptr(path) })?;
    let number = path.to_bytes().strip_prefix(b"/dev/infiniband/uverbs")?;
    let number = str::from_utf8(number).ok()?.parse().ok()?;
    (number < device::setup()?.options.devices).then_some(number)
}

/// Stands in for the device node wherever a character device is expected.
const NODE: &CStr = c"/dev/null";

/// Defines a function under each of its names. Debian's libibverbs and conda's use different ones.
macro_rules! hook {
    ([$($name:ident),+] $parameters:tt -> $result:ty $body:block) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name $parameters -> $result {
            // SAFETY: the caller keeps the C function's contract, and the body passes its arguments on.
            unsafe { $body }
        }
    )+};
}
pub(crate) use hook;

hook!([open, open64] (path: *const c_char, flags: c_int, mut rest: ...) -> c_int {
    let creates = flags & libc::O_CREAT != 0 || flags & libc::O_TMPFILE == libc::O_TMPFILE;
    let mode = if creates { rest.next_arg::<c_uint>() } else { 0 };
    match card_at(path) {
        Some(card) => device::open(card).unwrap_or_else(fail),
        None => next!(c"open64" as unsafe extern "C" fn(*const c_char, c_int, ...) -> c_int)(path, flags, mode),
    }
});

hook!([stat, stat64] (path: *const c_char, status: *mut libc::stat) -> c_int {
    let path = if card_at(path).is_some() { NODE.as_ptr() } else { path };
    libc::fstatat(libc::AT_FDCWD, path, status, 0)
});

hook!([fstat, fstat64] (fd: c_int, status: *mut libc::stat) -> c_int {
    match fd {
        ..0 => fail(Errno::BADF),
        _ if is_ours(fd) => libc::fstatat(libc::AT_FDCWD, NODE.as_ptr(), status, 0),
        _ => libc::fstatat(fd, c"".as_ptr(), status, libc::AT_EMPTY_PATH),
    }
});

hook!([__xstat, __xstat64] (_version: c_int, path: *const c_char, status: *mut libc::stat) -> c_int {
    stat(path, status)
});

hook!([__fxstat, __fxstat64] (_version: c_int, fd: c_int, status: *mut libc::stat) -> c_int {
    fstat(fd, status)
});

hook!([write] (fd: c_int, bytes: *const c_void, length: usize) -> isize {
    if !is_ours(fd) || length == 0 {
        return next!(c"write" as unsafe extern "C" fn(c_int, *const c_void, usize) -> isize)(fd, bytes, length);
    }
    let written = commands::Written::parse(std::slice::from_raw_parts(bytes.cast(), length));
    let outcome = written.and_then(|written| {
        let answer = commands::execute(fd, &written)?;
        // As in the kernel, each part of the answer is cut or padded to the room that the caller gave.
        let mut place = written.answer_address as *mut u8;
        for (part, room) in [(&answer.core[..], written.core_room(&answer)), (&answer.driver[..], written.driver_room(&answer))] {
            if room > 0 {
                place.write_bytes(0, room);
                place.copy_from(part.as_ptr(), part.len().min(room));
                place = place.add(room);
            }
        }
        Ok(length as isize)
    });
    outcome.unwrap_or_else(|error| fail(error) as isize)
});

hook!([ioctl] (fd: c_int, request: c_ulong, mut rest: ...) -> c_int {
    const RDMA_VERBS_IOCTL: c_ulong = 0xc018_1b01;
    // This answer selects the write() protocol. The kernel would give it too, but qemu-user does not.
    if request == RDMA_VERBS_IOCTL && is_ours(fd) {
        return fail(Errno::NOTTY);
    }
    next!(c"ioctl" as unsafe extern "C" fn(c_int, c_ulong, ...) -> c_int)(fd, request, rest.next_arg::<*mut c_void>())
});

hook!([close] (fd: c_int) -> c_int {
    if let Some((word, mask)) = bit(fd).filter(|_| is_ours(fd)) {
        // A vfork child shares our memory but closes only its own copy of the descriptor.
        if !device::in_vfork_child() {
            word.fetch_and(!mask, Relaxed);
            device::with(|device| device.close(fd));
        }
    }
    next!(c"close" as unsafe extern "C" fn(c_int) -> c_int)(fd)
});

hook!([socket] (domain: c_int, kind: c_int, protocol: c_int) -> c_int {
    // Where this socket answers, libibverbs ignores sysfs.
    if (domain, protocol) == (libc::AF_NETLINK, libc::NETLINK_RDMA) {
        return fail(Errno::PROTONOSUPPORT);
    }
    next!(c"socket" as unsafe extern "C" fn(c_int, c_int, c_int) -> c_int)(domain, kind, protocol)
});

/// Gives the answer that a current kernel sends over the socket refused above: IBV_FORK_UNNEEDED.
#[unsafe(no_mangle)]
extern "C" fn ibv_is_fork_initialized() -> c_int {
    2
}

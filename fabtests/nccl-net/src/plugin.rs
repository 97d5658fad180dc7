//! NCCL's network interface, in the two versions that share a layout: CUDA's 8 and Neuron's 5.

use std::ffi::{c_char, c_int, c_void};
use std::path::Path;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fabric_client::Buf;
use libloading::Library;

use crate::logger;

const PATIENCE: Duration = Duration::from_secs(30);
const HOST_MEMORY: c_int = 1;
const CUDA_MEMORY: c_int = 2;

/// What a listener gives its peer.
pub type Handle = [u8; 128];
/// A communicator, a registration or a request.
pub type Object = *mut c_void;

/// Neuron's `connect` and `accept` ignore the last argument, which they do not declare.
#[derive(Clone, Copy)]
#[repr(C)]
struct Table {
    name: *const c_char,
    init: unsafe extern "C" fn(*const c_void) -> c_int,
    devices: unsafe extern "C" fn(*mut c_int) -> c_int,
    properties: unsafe extern "C" fn(c_int, *mut Properties) -> c_int,
    listen: unsafe extern "C" fn(c_int, *mut Handle, *mut Object) -> c_int,
    connect: unsafe extern "C" fn(c_int, *mut Handle, *mut Object, *mut Object) -> c_int,
    accept: unsafe extern "C" fn(Object, *mut Object, *mut Object) -> c_int,
    register: unsafe extern "C" fn(Object, *mut u8, usize, c_int, *mut Object) -> c_int,
    register_dmabuf: Object,
    deregister: unsafe extern "C" fn(Object, Object) -> c_int,
    send: unsafe extern "C" fn(Object, *mut u8, c_int, c_int, Object, *mut Object) -> c_int,
    receive:
        unsafe extern "C" fn(Object, c_int, *mut *mut u8, *mut c_int, *mut c_int, *mut Object, *mut Object) -> c_int,
    flush: unsafe extern "C" fn(Object, c_int, *mut *mut u8, *mut c_int, *mut Object, *mut Object) -> c_int,
    test: unsafe extern "C" fn(Object, *mut c_int, *mut c_int) -> c_int,
    close_send: unsafe extern "C" fn(Object) -> c_int,
    close_receive: unsafe extern "C" fn(Object) -> c_int,
    close_listen: unsafe extern "C" fn(Object) -> c_int,
}

#[derive(Default)]
#[repr(C)]
struct Properties {
    name_path_and_guid: [u64; 3],
    memory_kinds: c_int,
    rest: [u64; 32],
}

pub struct Plugin(Table);

/// A buffer and the plug-in's registration of it.
#[derive(Clone, Copy)]
pub struct Registered {
    pub buf: Buf,
    handle: Object,
}

macro_rules! call {
    ($plugin:expr, $function:ident($($argument:expr),*)) => {{
        // SAFETY: each object came from the plug-in, each output is a local, and buffers are never freed.
        let status = unsafe { ($plugin.0.$function)($($argument),*) };
        ensure!(status == 0, "the plug-in's {} failed with ncclResult_t {status}", stringify!($function));
    }};
}

fn until<T>(mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let start = Instant::now();
    loop {
        if let Some(found) = attempt()? {
            return Ok(found);
        }
        ensure!(start.elapsed() < PATIENCE, "nothing happened in {PATIENCE:?}");
        std::thread::yield_now();
    }
}

/// Repeats a call until it gives an object, which is how the interface says "not yet".
fn obtain(mut attempt: impl FnMut(&mut Object) -> Result<()>) -> Result<Object> {
    let mut object = null_mut();
    until(|| attempt(&mut object).map(|()| (!object.is_null()).then_some(object)))
}

impl Plugin {
    pub fn open(path: &Path, verbose: bool) -> Result<Self> {
        logger::VERBOSE.store(verbose, Relaxed);
        // SAFETY: the user vouches for the library, which stays loaded.
        let plugin = unsafe {
            let library =
                Box::leak(Box::new(Library::new(path).with_context(|| format!("loading {}", path.display()))?));
            let is_neuron = path.file_name().is_some_and(|name| name.to_string_lossy().contains("nccom"));
            Self(**library.get::<*const Table>(if is_neuron { "ncclNetPlugin_v5" } else { "ncclNetPlugin_v8" })?)
        };
        let mut count = 0;
        call!(plugin, init(logger::log as *const c_void));
        call!(plugin, devices(&mut count));
        ensure!(count > 0, "the plug-in found no device");
        Ok(plugin)
    }

    pub fn takes_gpu_memory(&self) -> Result<bool> {
        let mut properties = Properties::default();
        call!(self, properties(0, &mut properties));
        Ok(properties.memory_kinds & CUDA_MEMORY != 0)
    }

    /// Listens, has `tell` pass the handle on, and gives the communicator of the peer that connects.
    pub fn accept(&self, tell: impl FnOnce(&Handle) -> Result<()>) -> Result<Object> {
        let (mut handle, mut listener) = ([0; _], null_mut());
        call!(self, listen(0, &mut handle, &mut listener));
        tell(&handle)?;
        let communicator = obtain(|found| {
            call!(self, accept(listener, found, &mut null_mut()));
            Ok(())
        })?;
        call!(self, close_listen(listener));
        Ok(communicator)
    }

    pub fn connect(&self, mut handle: Handle) -> Result<Object> {
        obtain(|found| {
            call!(self, connect(0, &mut handle, found, &mut null_mut()));
            Ok(())
        })
    }

    pub fn register(&self, communicator: Object, buf: Buf, on_gpu: bool) -> Result<Registered> {
        let (mut handle, kind) = (null_mut(), if on_gpu { CUDA_MEMORY } else { HOST_MEMORY });
        call!(self, register(communicator, buf.as_ptr(), buf.len(), kind, &mut handle));
        Ok(Registered { buf, handle })
    }

    pub fn send(&self, communicator: Object, from: Registered, len: usize) -> Result<Object> {
        obtain(|request| {
            call!(self, send(communicator, from.buf.as_ptr(), len as c_int, 0, from.handle, request));
            Ok(())
        })
    }

    pub fn receive(&self, communicator: Object, mut into: Registered) -> Result<Object> {
        let (mut start, mut len) = (into.buf.as_ptr(), into.buf.len() as c_int);
        obtain(|request| {
            call!(self, receive(communicator, 1, &mut start, &mut len, &mut 0, &mut into.handle, request));
            Ok(())
        })
    }

    /// Makes received data visible to the GPU, and returns whether that took a request.
    pub fn flush(&self, communicator: Object, mut into: Registered, len: usize) -> Result<bool> {
        let mut request = null_mut();
        call!(
            self,
            flush(communicator, 1, &mut into.buf.as_ptr(), &mut (len as c_int), &mut into.handle, &mut request)
        );
        if request.is_null() { Ok(false) } else { self.wait(request).map(|_| true) }
    }

    /// Gives the bytes that the request moved.
    pub fn wait(&self, request: Object) -> Result<usize> {
        let (mut done, mut len) = (0, 0);
        until(|| {
            call!(self, test(request, &mut done, &mut len));
            Ok((done != 0).then_some(len as usize))
        })
    }

    pub fn close(&self, communicator: Object, memory: &[Registered], sends: bool) -> Result<()> {
        for registered in memory {
            call!(self, deregister(communicator, registered.handle));
        }
        match sends {
            true => call!(self, close_send(communicator)),
            false => call!(self, close_receive(communicator)),
        }
        Ok(())
    }
}

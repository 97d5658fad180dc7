//! The device of one process, and when it runs.
//!
//! A request is carried out inside the doorbell that announces it. A thread, started at first need,
//! sleeps until something that had to wait is due.

use std::collections::BTreeMap;
use std::os::fd::RawFd;
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Condvar, Mutex, MutexGuard, Once, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::process::{PTracer, set_ptracer};
use softnic_setup::fault::{Rule, Trigger};
use softnic_setup::{Inherited, port};

use crate::context::Context;
use crate::doorbell::Doorbell;
use crate::efa::Generation;
use crate::fabric::Fabric;
use crate::faults::{self, Faults};
use crate::send::Card;
use crate::{memory, report, signals};

/// rxe's driver rings no doorbell for a receive, so one posted to a failed queue pair waits this long.
const FLUSH_INTERVAL: Duration = Duration::from_millis(25);

pub struct Device {
    pub card: Card,
    pub contexts: BTreeMap<RawFd, Context>,
    /// Whether EFA doorbells trap. If not, they are memory that `run` reads.
    pub traps: bool,
    /// The trapped doorbells whose addresses have been looked up.
    doorbells: BTreeMap<usize, (RawFd, Doorbell)>,
    last_busy: Instant,
    thread_started: bool,
    /// When the thread will next wake of itself.
    alarm: Option<Instant>,
    /// The earliest time for which work has been left since the thread last looked.
    wanted: Option<Instant>,
}

struct Process {
    pid: u32,
    device: Mutex<Device>,
    wake: Condvar,
}

/// Null until a device is opened, and again in a forked child, which starts afresh.
static PROCESS: AtomicPtr<Process> = AtomicPtr::new(null_mut());

fn process() -> Option<&'static Process> {
    // SAFETY: the pointer is null or was leaked.
    unsafe { PROCESS.load(Acquire).as_ref() }
}

pub fn setup() -> Option<&'static Inherited> {
    static SETUP: OnceLock<Option<Inherited>> = OnceLock::new();
    SETUP.get_or_init(Inherited::from_environment).as_ref()
}

pub fn in_vfork_child() -> bool {
    process().is_some_and(|process| process.pid != std::process::id())
}

pub fn start() -> Result<(), Errno> {
    static STARTING: Mutex<()> = Mutex::new(());
    static HANDLERS: Once = Once::new();
    let _alone = crate::lock(&STARTING);
    if process().is_none() {
        let device = Mutex::new(Device::new(setup().ok_or(Errno::NODEV)?)?);
        PROCESS.store(Box::leak(Box::new(Process { pid: std::process::id(), device, wake: Condvar::new() })), Release);
    }
    // SAFETY: both functions may run at those times, and a preloaded library is never unloaded.
    HANDLERS.call_once(|| unsafe {
        libc::pthread_atfork(None, None, Some(forget_in_child));
        libc::atexit(run_out_at_exit);
    });
    Ok(())
}

extern "C" fn forget_in_child() {
    PROCESS.store(null_mut(), Release);
}

extern "C" fn run_out_at_exit() {
    // A signal handler may be calling exit() while its thread holds the lock, so the wait has an end.
    for _ in 0..100 {
        let Some(process) = process() else { return };
        if let Ok(mut device) = process.device.try_lock() {
            let Device { card, contexts, .. } = &mut *device;
            return contexts
                .values_mut()
                .flat_map(|context| context.qps.values_mut())
                .for_each(|queue| queue.run_out(card));
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}

pub fn open(number: u16) -> Result<RawFd, Errno> {
    start()?;
    let opened = with(|device| {
        let (fd, context) = Context::open(&mut device.card, number)?;
        if device.traps && context.is_efa() {
            signals::install();
        }
        device.contexts.insert(fd, context);
        Ok(fd)
    });
    opened.unwrap_or(Err(Errno::NODEV))
}

/// Calls `work` on this process's device, if it has one.
pub fn with<T>(work: impl FnOnce(&mut Device) -> T) -> Option<T> {
    let process = process()?;
    let mut device = process.lock();
    let result = work(&mut device);
    let wanted = device.wanted.take().filter(|_| !device.card.options.manual);
    if wanted.is_some_and(|wanted| device.alarm.is_none_or(|alarm| wanted < alarm)) {
        device.alarm = wanted;
        if !std::mem::replace(&mut device.thread_started, true) {
            let thread = std::thread::Builder::new().name("softnic".into());
            if let Err(error) = signals::blocked(|| thread.spawn(|| process.serve())) {
                report::violation(format_args!("cannot start the device's thread: {error}"));
            }
        }
        drop(device);
        process.wake.notify_one();
    }
    Some(result)
}

impl Process {
    fn lock(&self) -> MutexGuard<'_, Device> {
        crate::lock(&self.device)
    }

    fn serve(&self) {
        /// A thread that sleeps less than this starves the pollers whose core it shares.
        const SHORTEST_SLEEP: Duration = Duration::from_micros(20);
        // With the default slack, each sleep would be 50 µs longer.
        let _ = rustix::thread::set_current_timer_slack(1.try_into().ok());
        let mut device = self.lock();
        loop {
            device.run();
            device.alarm = device.wanted.take();
            device = match device.alarm {
                Some(alarm) => {
                    let sleep = alarm.saturating_duration_since(Instant::now()).max(SHORTEST_SLEEP);
                    self.wake.wait_timeout(device, sleep).unwrap_or_else(PoisonError::into_inner).0
                }
                None => self.wake.wait(device).unwrap_or_else(PoisonError::into_inner),
            };
        }
    }
}

impl Device {
    fn new(setup: &'static Inherited) -> Result<Self, Errno> {
        let options = &setup.options;
        let fabric = Fabric::join(setup).map_err(|error| {
            report::warning(format_args!("cannot join the fabric of {}: {error}", setup.session.display()));
            memory::errno(error)
        })?;
        // Lets peers copy under Yama. Without Yama it fails, and is not needed.
        let _ = set_ptracer(PTracer::Any);
        let mut faults = Faults::default();
        options.fail.iter().for_each(|rule| faults.add(rule.clone()));
        // Valgrind does not keep registers exact at a fault.
        let valgrind = std::env::var("LD_PRELOAD").is_ok_and(|libraries| libraries.contains("vgpreload"));
        Ok(Self {
            card: Card {
                options,
                generation: Generation::of(options),
                fabric,
                faults,
                disorder: options.reorder.map(fastrand::Rng::with_seed),
            },
            contexts: BTreeMap::new(),
            traps: !(options.poll || options.manual || valgrind),
            doorbells: BTreeMap::new(),
            last_busy: Instant::now(),
            thread_started: false,
            alarm: None,
            wanted: None,
        })
    }

    /// Asks for `run` to be called by then.
    pub fn want(&mut self, time: Option<Instant>) {
        self.wanted = self.wanted.into_iter().chain(time).min();
    }

    /// Does all that is due, and returns the number of requests completed.
    pub fn run(&mut self) -> usize {
        let (mut completed, mut due) = (0, None);
        let manual = self.card.options.manual;
        for context in self.contexts.values_mut() {
            completed += context.poll(&mut self.card, manual || (!self.traps && context.is_efa()));
            for queue in context.qps.values_mut() {
                completed += queue.progress(&mut self.card);
                due = due.into_iter().chain(queue.due()).min();
            }
        }
        if completed > 0 {
            self.last_busy = Instant::now();
        }
        self.want(due);
        self.keep_watch();
        completed
    }

    /// Has the thread come back for whatever rings no doorbell that traps.
    pub fn keep_watch(&mut self) {
        let Some(context) = self.contexts.values().find(|context| !context.qps.is_empty()) else { return };
        let now = Instant::now();
        if !context.is_efa() {
            self.want(Some(now + FLUSH_INTERVAL));
        } else if !self.traps {
            self.want(Some(now + ((now - self.last_busy) / 16).min(Duration::from_millis(5))));
        }
    }

    /// Runs a send queue whose doorbell has just rung.
    pub fn ring(&mut self, fd: RawFd, qp: u32) -> Option<()> {
        let queue = self.contexts.get_mut(&fd)?.qps.get_mut(&qp)?;
        queue.fetch(&mut self.card, true);
        queue.progress(&mut self.card);
        let due = queue.due();
        self.want(due);
        Some(())
    }

    /// Handles a fault at `address` if that is a doorbell. `store` gives the value that was written.
    pub fn trap(&mut self, address: usize, store: impl FnOnce() -> Option<u32>) -> bool {
        let found = self.doorbells.get(&address).copied().or_else(|| {
            let (inode, doorbell) = Doorbell::at(address)?;
            let (&fd, _) = self.contexts.iter().find(|(_, context)| context.inode == inode)?;
            Some(*self.doorbells.entry(address).or_insert((fd, doorbell)))
        });
        let Some((fd, doorbell)) = found else { return false };
        let Some(value) = store() else {
            report::violation(format_args!("a doorbell was touched by something other than a plain 32-bit store"));
            return false;
        };
        let context = &self.contexts[&fd];
        let mut locked = self.card.fabric.lock(context.id);
        match doorbell {
            Doorbell::Send { qp } if context.qps.contains_key(&qp) => {
                locked.rings.get(&context.qps[&qp].ring).word(0).store(value, Release);
                drop(locked);
                self.ring(fd, qp);
            }
            Doorbell::Completion { cq } if context.cqs.contains(cq as usize) => {
                locked.rings.get(&locked.tables.cqs[cq as usize].ring).word(0).store(value, Release);
                locked.check_cq_doorbell(cq as usize);
            }
            _ => report::violation(format_args!("the doorbell of a destroyed queue was rung")),
        }
        true
    }

    /// Forgets where a context's doorbell, or all of them, was mapped: the address will be used again.
    pub fn forget_doorbell(&mut self, fd: RawFd, doorbell: Option<Doorbell>) {
        self.doorbells.retain(|_, known| known.0 != fd || doorbell.is_some_and(|doorbell| doorbell != known.1));
    }

    /// Gives up checking a CQ for overrun.
    pub fn allow_silent_reader(&mut self, fd: RawFd, cq: u32) {
        if let Some(context) = self.contexts.get(&fd).filter(|context| context.cqs.contains(cq as usize)) {
            self.card.fabric.lock(context.id).tables.cqs[cq as usize].may_read_silently = true;
        }
    }

    pub fn close(&mut self, fd: RawFd) {
        if let Some(context) = self.contexts.remove(&fd) {
            self.forget_doorbell(fd, None);
            context.close(&mut self.card);
        }
        for context in self.contexts.values_mut() {
            if let Some(channel) = context.channels.remove(&fd) {
                self.card.fabric.lock(context.id).channel(channel).remove();
            }
        }
    }

    pub fn add_fault(&mut self, text: &str) -> Result<(), String> {
        if text.trim().eq_ignore_ascii_case("clear") {
            self.card.faults = Faults::default();
            return Ok(());
        }
        let rule: Rule = text.parse()?;
        if rule.kind.strikes_card() && rule.trigger == Trigger::Next {
            let lid = port::lid(rule.host.unwrap_or(self.card.options.host), rule.device.unwrap_or(0));
            faults::strike(&mut self.card.fabric, lid, rule.kind);
        } else {
            self.card.faults.add(rule);
        }
        Ok(())
    }
}

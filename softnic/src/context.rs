//! An open device: the part of it that only its own process sees.

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, IntoRawFd, RawFd};

use rustix::io::Errno;
use slab::Slab;
use softnic_setup::port::{Link, Port};

use crate::fabric::ContextId;
use crate::memory::errno;
use crate::send::{Card, SendQueue};
use crate::{faults, hooks};

pub struct Context {
    pub id: ContextId,
    pub port: Port,
    pub inode: u64,
    /// The number of objects in each protection domain.
    pub pds: Slab<u32>,
    /// The pages of each registration, and their sum.
    pub mrs: Slab<u64>,
    pub pages: u64,
    pub ahs: Slab<()>,
    pub cqs: Slab<()>,
    pub srqs: Slab<()>,
    pub qps: BTreeMap<u32, SendQueue>,
    /// The number of each completion channel, by the program's descriptor.
    pub channels: BTreeMap<RawFd, u32>,
    pub channels_made: u32,
}

impl Context {
    /// Returns the descriptor for libibverbs. It is one of the context's file, so the keys that the
    /// driver maps are file offsets.
    pub fn open(card: &mut Card, device: u16) -> Result<(RawFd, Self), Errno> {
        let port = card.options.port(device);
        let marker = faults::down_marker(&card.fabric, port.lid);
        let (id, region) = card.fabric.create_context().map_err(errno)?;
        {
            let context = region.lock();
            (context.tables.port, context.tables.port_down, context.tables.open) = (port, marker.exists(), true);
        }
        let opened = rustix::io::fcntl_dupfd_cloexec(region.file(), 0).and_then(|fd| {
            let inode = rustix::fs::fstat(&fd)?.st_ino;
            hooks::claim(fd.as_raw_fd())?;
            Ok((fd.into_raw_fd(), inode))
        });
        let (fd, inode) = opened.inspect_err(|_| card.fabric.remove_context(id))?;
        let context = Self {
            id,
            port,
            inode,
            pds: Slab::new(),
            mrs: Slab::new(),
            pages: 0,
            ahs: Slab::new(),
            cqs: Slab::new(),
            srqs: Slab::new(),
            qps: BTreeMap::new(),
            channels: BTreeMap::new(),
            channels_made: 0,
        };
        Ok((fd, context))
    }

    pub fn close(mut self, card: &mut Card) {
        self.qps.values_mut().for_each(|queue| queue.run_out(card));
        card.fabric.remove_context(self.id);
        for queue in self.qps.values() {
            card.fabric.release_qp(self.port.link, self.port.lid, queue.number);
        }
    }

    pub fn is_efa(&self) -> bool {
        self.port.link == Link::Efa
    }

    /// Looks at everything that changes without a word to the card. Returns the requests flushed.
    pub fn poll(&mut self, card: &mut Card, doorbells: bool) -> usize {
        if doorbells {
            self.qps.values_mut().for_each(|queue| queue.fetch(card, false));
        }
        {
            let mut context = card.fabric.lock(self.id);
            if doorbells && self.is_efa() {
                self.cqs.iter().for_each(|(cq, ())| context.check_cq_doorbell(cq));
            }
            self.qps.keys().for_each(|&qp| context.flush_receives(qp as usize));
        }
        let busy = self.qps.values_mut().filter(|queue| !queue.waiting.is_empty());
        busy.map(|queue| if card.fabric.lock(self.id).has_failed(queue.number) { queue.flush(card) } else { 0 }).sum()
    }
}

//! Queries, protection domains, address handles and memory registrations.

use std::os::fd::IntoRawFd;

use rustix::io::Errno;
use rustix::param::page_size;
use softnic_setup::port::Link;

use super::{Answer, Driver, Outcome, require};
use crate::abi::{CreateAh, DeviceAttributes, ExtendedDeviceAttributes, PortAttributes, RegisterMr, access};
use crate::tables::{Ah, KEY_INDEX_BITS, MAX_AHS, MAX_MRS, Mr};
use crate::work::Span;
use crate::{efa, fabric, ib, memory};

/// With fewer, libfabric's own provider refuses every CQ that has a wait object.
pub const COMPLETION_VECTORS: u32 = 4;
const MAX_PDS: usize = 4096;
const MAX_MR_BYTES: u64 = 96 << 30;

/// Makes the checks that need no context, and returns where the card reaches the memory.
pub fn fault_in(command: &RegisterMr) -> Result<u64, Errno> {
    let &RegisterMr { address, length, iova, access, .. } = command;
    let page = page_size() as u64;
    let writable = access & access::LOCAL_WRITE != 0;
    require((1..=MAX_MR_BYTES).contains(&length) && address.checked_add(length).is_some(), Errno::INVAL)?;
    require(address % page == iova % page, Errno::INVAL)?;
    require(writable || access & (access::REMOTE_WRITE | access::REMOTE_ATOMIC) == 0, Errno::INVAL)?;
    memory::fault_in(Span { address, length }, writable)
}

impl Driver<'_> {
    pub fn get_context(&mut self) -> Outcome {
        let events = self.lock().async_pipe().create()?;
        Ok(Answer::new([events.into_raw_fd() as u32, COMPLETION_VECTORS]).with(self.card.generation.context()))
    }

    fn max_pages(&self) -> u64 {
        self.card.options.max_pages.unwrap_or(u64::MAX)
    }

    pub fn attributes(&self) -> DeviceAttributes {
        let guid = self.context.port.guid().to_be();
        DeviceAttributes {
            node_guid: guid,
            system_guid: guid,
            max_mr_size: self.max_pages().saturating_mul(page_size() as u64).min(MAX_MR_BYTES),
            page_sizes: 0xffff_f000,
            max_pd: MAX_PDS as u32,
            max_pkeys: self.card.options.partitions().len() as u16,
            ports: 1,
            ..if self.context.is_efa() { self.card.generation.attributes() } else { ib::attributes(self.card.options) }
        }
    }

    pub fn query_device_extended(&self) -> Answer {
        let length = size_of::<ExtendedDeviceAttributes>() as u32;
        Answer::new(ExtendedDeviceAttributes { base: self.attributes(), mask: 0, length })
            .with(self.card.generation.limits())
    }

    pub fn query_port(&mut self, number: u8) -> Outcome {
        const MTU_4096: u8 = 5;
        const FOUR_LANES: u8 = 2;
        const EDR: u8 = 32;
        require(number == 1, Errno::INVAL)?;
        let port = self.context.port;
        let (state, physical_state) = if self.lock().tables.port_down { (1, 2) } else { (4, 5) };
        let (link_layer, max_message, lid) = match port.link {
            Link::Efa => (0, efa::MAX_MESSAGE, 0),
            Link::InfiniBand => (1, ib::MAX_MESSAGE, port.lid),
            Link::Roce => (2, ib::MAX_MESSAGE, 0),
        };
        Ok(Answer::new(PortAttributes {
            max_message,
            gids: port.gids().len() as u32,
            pkeys: self.card.options.partitions().len() as u16,
            lid,
            sm_lid: lid.min(1),
            state,
            physical_state,
            max_mtu: MTU_4096,
            active_mtu: MTU_4096,
            lanes: 1,
            width: FOUR_LANES,
            speed: EDR,
            link_layer,
            flags: (port.grh_required && port.link != Link::Efa).into(),
            ..Default::default()
        }))
    }

    pub fn allocate_pd(&mut self) -> Outcome {
        require(self.context.pds.len() < MAX_PDS, Errno::NOMEM)?;
        let pd = self.context.pds.insert(0) as u32;
        Ok(Answer::new(pd).with([0, pd]))
    }

    pub fn free_pd(&mut self, pd: u32) -> Outcome {
        self.check_pd(pd)?;
        require(self.context.pds[pd as usize] == 0, Errno::BUSY)?;
        self.context.pds.remove(pd as usize);
        Ok(Answer::default())
    }

    pub fn create_ah(&mut self, command: &CreateAh) -> Outcome {
        let (pd, path, is_efa) = (command.pd, command.path(), self.context.is_efa());
        self.check_pd(pd)?;
        require(self.context.port.accepts(&path), Errno::INVAL)?;
        let locked = self.card.fabric.lock(self.context.id);
        // An EFA card keeps one counted handle for each domain and GID.
        let index = match is_efa.then(|| locked.tables.find_ah(pd, &path.dgid)).flatten() {
            Some(index) => index,
            None => {
                require(self.context.ahs.len() < MAX_AHS, Errno::NOMEM)?;
                let index = self.context.ahs.insert(());
                locked.tables.ahs[index] = Ah { users: 0, pd, path };
                locked.tables.ahs_used = locked.tables.ahs_used.max(index + 1);
                index
            }
        };
        locked.tables.ahs[index].users += 1;
        self.context.pds[pd as usize] += 1;
        let handle = index as u32;
        Ok(Answer::new(handle).with(if is_efa { [0, handle] } else { [handle + 1, 0] }))
    }

    pub fn destroy_ah(&mut self, handle: u32) -> Outcome {
        require(self.context.ahs.contains(handle as usize), Errno::INVAL)?;
        let locked = self.card.fabric.lock(self.context.id);
        let ah = &mut locked.tables.ahs[handle as usize];
        ah.users -= 1;
        self.context.pds[ah.pd as usize] -= 1;
        if ah.users == 0 {
            self.context.ahs.remove(handle as usize);
        }
        Ok(Answer::default())
    }

    pub fn register(&mut self, command: &RegisterMr, address: u64) -> Outcome {
        const GENERATIONS: u32 = (1 << (24 - KEY_INDEX_BITS)) - 1;
        const ALL_RIGHTS: u32 =
            access::LOCAL_WRITE | access::REMOTE_WRITE | access::REMOTE_READ | access::REMOTE_ATOMIC;
        let &RegisterMr { length, iova, pd, access, .. } = command;
        self.check_pd(pd)?;
        let offered = if self.context.is_efa() { self.card.generation.access() } else { ALL_RIGHTS };
        require(access & !(offered | access::OPTIONAL) == 0, Errno::OPNOTSUPP)?;
        require(!self.card.faults.registration_fails(&self.context.port), Errno::NOMEM)?;
        let pages = memory::pages(Span { address, length });
        require(self.context.mrs.len() < MAX_MRS && self.context.pages + pages <= self.max_pages(), Errno::NOMEM)?;
        let index = self.context.mrs.insert(pages);
        self.context.pages += pages;
        self.context.pds[pd as usize] += 1;
        let locked = self.lock();
        let mr = &mut locked.tables.mrs[index];
        // A random start keeps two contexts' keys from agreeing, which would hide a mix-up.
        let previous = if mr.key == 0 { fabric::random() as u32 } else { mr.key >> KEY_INDEX_BITS };
        let key = (previous % GENERATIONS + 1) << KEY_INDEX_BITS | index as u32;
        *mr = Mr { key, live: true, pd, access, iova, address, length };
        Ok(Answer::new([index as u32, key, key]))
    }

    pub fn deregister(&mut self, handle: u32) -> Outcome {
        self.context.pages -= self.context.mrs.try_remove(handle as usize).ok_or(Errno::INVAL)?;
        let locked = self.card.fabric.lock(self.context.id);
        let mr = &mut locked.tables.mrs[handle as usize];
        mr.live = false;
        self.context.pds[mr.pd as usize] -= 1;
        Ok(Answer::default())
    }
}

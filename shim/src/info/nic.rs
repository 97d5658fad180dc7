//! `fid_nic`. The core closes and copies one through its table.

use std::alloc::{GlobalAlloc, Layout, System, handle_alloc_error};
use std::ffi::{c_char, c_int, c_void};
use std::fmt;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;

use fabric_sys as sys;

use super::convert::duplicate;
use crate::entry::{copy_text, entries, input, output, text};
use crate::fid::BASE;
use crate::{Error, Nic, PciAddress, Result};

/// The parts of a `fid_nic`, with their strings.
#[derive(Default)]
struct NicFid {
    device: sys::fi_device_attr,
    bus: sys::fi_bus_attr,
    link: sys::fi_link_attr,
}

impl Drop for NicFid {
    fn drop(&mut self) {
        let sys::fi_device_attr { name, device_id, device_version, vendor_id, driver, firmware } = self.device;
        let sys::fi_link_attr { address, network_type, .. } = self.link;
        for string in [name, device_id, device_version, vendor_id, driver, firmware, address, network_type] {
            // SAFETY: each is null or came from the C allocator.
            unsafe { libc::free(string.cast()) };
        }
    }
}

/// `ofi_rxm` copies a `fid_nic` part by part but keeps its table, so `close` also gets the core's
/// copies. Each part is therefore a C allocation of its own, which is what `System` makes.
fn allocate<T>(value: T) -> *mut T {
    let layout = Layout::new::<T>();
    // SAFETY: no part is empty, and the new memory has `T`'s layout.
    unsafe {
        let part = NonNull::new(System.alloc(layout)).unwrap_or_else(|| handle_alloc_error(layout)).cast();
        part.write(value);
        part.as_ptr()
    }
}

/// # Safety
/// `part` is null or a C allocation that nothing else uses.
unsafe fn release<T: Copy + Default>(part: *mut T) -> T {
    // SAFETY: the caller's promise.
    unsafe {
        let value = part.as_ref().copied().unwrap_or_default();
        libc::free(part.cast());
        value
    }
}

/// All three attribute structures are always present, because MPICH reads them unchecked.
pub(super) fn create(nic: &Nic) -> Result<*mut sys::fid_nic> {
    let mut c = NicFid::default();
    c.device.name = duplicate(nic.name.as_bytes())?;
    c.device.device_id = duplicate(nic.device_id.as_bytes())?;
    c.device.device_version = duplicate(nic.device_version.as_bytes())?;
    c.device.vendor_id = duplicate(nic.vendor_id.as_bytes())?;
    c.device.driver = duplicate(nic.driver.as_bytes())?;
    c.device.firmware = duplicate(nic.firmware.as_bytes())?;
    if let Some(PciAddress { domain, bus, device, function }) = nic.pci {
        c.bus.bus_type = sys::FI_BUS_PCI;
        c.bus.attr.pci = sys::fi_pci_attr { domain_id: domain, bus_id: bus, device_id: device, function_id: function };
    }
    c.link.address = duplicate(nic.link_address.as_bytes())?;
    c.link.network_type = duplicate(nic.network_type.as_bytes())?;
    (c.link.mtu, c.link.speed, c.link.state) = (nic.mtu, nic.speed, nic.link_state);
    let c = ManuallyDrop::new(c);
    Ok(allocate(sys::fid_nic {
        fid: sys::fid { fclass: sys::FI_CLASS_NIC, ops: (&raw const OPS).cast_mut(), ..Default::default() },
        device_attr: allocate(c.device),
        bus_attr: allocate(c.bus),
        link_attr: allocate(c.link),
        ..Default::default()
    }))
}

/// # Safety
/// Each pointer in `c` is null or valid. It may be another provider's.
pub(super) unsafe fn read(c: &sys::fid_nic) -> Nic {
    // SAFETY: the caller's promise; the bus type says which member of the union is set.
    unsafe {
        let string = |start: *mut c_char| text(start).unwrap_or_default().into_owned();
        let device = c.device_attr.as_ref().copied().unwrap_or_default();
        let link = c.link_attr.as_ref().copied().unwrap_or_default();
        let pci = c.bus_attr.as_ref().filter(|bus| bus.bus_type == sys::FI_BUS_PCI).map(|bus| bus.attr.pci);
        Nic {
            name: string(device.name),
            device_id: string(device.device_id),
            device_version: string(device.device_version),
            vendor_id: string(device.vendor_id),
            driver: string(device.driver),
            firmware: string(device.firmware),
            pci: pci.map(|pci| PciAddress {
                domain: pci.domain_id,
                bus: pci.bus_id,
                device: pci.device_id,
                function: pci.function_id,
            }),
            link_address: string(link.address),
            mtu: link.mtu,
            speed: link.speed,
            link_state: link.state,
            network_type: string(link.network_type),
        }
    }
}

/// In the layout of the rest of `fi_info -v`, which scripts parse.
impl fmt::Display for Nic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let field = |f: &mut fmt::Formatter<'_>, name: &str, value: &dyn fmt::Display| {
            let value = value.to_string();
            writeln!(f, "            {name}: {}", if value.is_empty() { "(null)" } else { &value })
        };
        writeln!(f, "    nic:\n        fi_device_attr:")?;
        field(f, "name", &self.name)?;
        field(f, "device_id", &self.device_id)?;
        field(f, "device_version", &self.device_version)?;
        field(f, "vendor_id", &self.vendor_id)?;
        field(f, "driver", &self.driver)?;
        field(f, "firmware", &self.firmware)?;
        writeln!(f, "        fi_bus_attr:")?;
        field(f, "bus_type", &if self.pci.is_some() { "FI_BUS_PCI" } else { "FI_BUS_UNKNOWN" })?;
        if let Some(PciAddress { domain, bus, device, function }) = self.pci {
            writeln!(f, "            fi_pci_attr:")?;
            field(f, "    domain_id", &domain)?;
            field(f, "    bus_id", &bus)?;
            field(f, "    device_id", &device)?;
            field(f, "    function_id", &function)?;
        }
        writeln!(f, "        fi_link_attr:")?;
        field(f, "address", &self.link_address)?;
        field(f, "mtu", &self.mtu)?;
        field(f, "speed", &self.speed)?;
        let state = match self.link_state {
            sys::FI_LINK_UP => "FI_LINK_UP",
            sys::FI_LINK_DOWN => "FI_LINK_DOWN",
            _ => "FI_LINK_UNKNOWN",
        };
        field(f, "state", &state)?;
        field(f, "network_type", &self.network_type)
    }
}

static OPS: sys::fi_ops = sys::fi_ops { close: Some(close), control: Some(control), tostr: Some(describe), ..BASE };

entries!(
    fn close(fid: *mut sys::fid) -> c_int {
        let nic = release(fid.cast::<sys::fid_nic>());
        drop(NicFid { device: release(nic.device_attr), bus: release(nic.bus_attr), link: release(nic.link_attr) });
        Ok(0)
    }

    fn control(fid: *mut sys::fid, command: c_int, argument: *mut c_void) -> c_int {
        if command != sys::FI_DUP {
            return Err(Error::NOT_IMPLEMENTED);
        }
        let copy = output(argument.cast())?;
        *copy = create(&read(input(fid.cast())?))?;
        Ok(0)
    }

    // The core hands over a buffer that already holds the text so far.
    fn describe(fid: *const sys::fid, buffer: *mut c_char, room: usize) -> c_int {
        input(buffer)?;
        let used = libc::strnlen(buffer, room);
        copy_text(&read(input(fid.cast())?).to_string(), buffer.add(used), room - used);
        Ok(0)
    }
);

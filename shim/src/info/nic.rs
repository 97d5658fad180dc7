//! `fid_nic`. The core closes and copies one through its table.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::fmt;

use fabric_sys as sys;

use super::heap::{allocate, duplicate};
use crate::entry::{copy_text, entries, input, output, text};
use crate::fid::BASE;
use crate::{Error, Nic, PciAddress};

/// The attribute structures of a `fid_nic`.
#[derive(Default)]
struct Parts {
    device: sys::fi_device_attr,
    bus: sys::fi_bus_attr,
    link: sys::fi_link_attr,
}

impl Parts {
    /// The strings stay `c`'s.
    ///
    /// # Safety
    /// Each pointer in `c` is null or valid.
    unsafe fn of(c: &sys::fid_nic) -> Self {
        // SAFETY: the caller's promise.
        let (device, bus, link) = unsafe { (c.device_attr.as_ref(), c.bus_attr.as_ref(), c.link_attr.as_ref()) };
        Self {
            device: device.copied().unwrap_or_default(),
            bus: bus.copied().unwrap_or_default(),
            link: link.copied().unwrap_or_default(),
        }
    }

    fn strings(&mut self) -> [&mut *mut c_char; 8] {
        let sys::fi_device_attr { name, device_id, device_version, vendor_id, driver, firmware } = &mut self.device;
        let sys::fi_link_attr { address, network_type, .. } = &mut self.link;
        [name, device_id, device_version, vendor_id, driver, firmware, address, network_type]
    }

    /// All three structures are always present, because MPICH reads them unchecked. Each is an allocation
    /// of its own: `ofi_rxm` copies a `fid_nic` part by part but keeps its table, so `close` gets those too.
    fn into_fid(self) -> *mut sys::fid_nic {
        allocate(sys::fid_nic {
            fid: sys::fid { fclass: sys::FI_CLASS_NIC, ops: (&raw const OPS).cast_mut(), ..Default::default() },
            device_attr: allocate(self.device),
            bus_attr: allocate(self.bus),
            link_attr: allocate(self.link),
            ..Default::default()
        })
    }
}

pub(super) fn create(nic: &Nic) -> *mut sys::fid_nic {
    let mut c = Parts::default();
    c.device.name = duplicate(nic.name.as_bytes());
    c.device.device_id = duplicate(nic.device_id.as_bytes());
    c.device.device_version = duplicate(nic.device_version.as_bytes());
    c.device.vendor_id = duplicate(nic.vendor_id.as_bytes());
    c.device.driver = duplicate(nic.driver.as_bytes());
    c.device.firmware = duplicate(nic.firmware.as_bytes());
    if let Some(PciAddress { domain, bus, device, function }) = nic.pci {
        c.bus.bus_type = sys::FI_BUS_PCI;
        c.bus.attr.pci = sys::fi_pci_attr { domain_id: domain, bus_id: bus, device_id: device, function_id: function };
    }
    c.link.address = duplicate(nic.link_address.as_bytes());
    c.link.network_type = duplicate(nic.network_type.as_bytes());
    (c.link.mtu, c.link.speed, c.link.state) = (nic.mtu, nic.speed, nic.link_state);
    c.into_fid()
}

/// # Safety
/// Each pointer in `c` is null or valid. It may be another provider's.
pub(super) unsafe fn read(c: &sys::fid_nic) -> Nic {
    // SAFETY: the caller's promise; the bus type says which member of the union is set.
    unsafe {
        let string = |start: *mut c_char| text(start).unwrap_or_default().into_owned();
        let Parts { device, bus, link } = Parts::of(c);
        let pci = (bus.bus_type == sys::FI_BUS_PCI).then_some(bus.attr.pci);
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
        let nic = *fid.cast::<sys::fid_nic>();
        Parts::of(&nic).strings().into_iter().for_each(|string| libc::free(string.cast()));
        for block in [nic.device_attr.cast(), nic.bus_attr.cast(), nic.link_attr.cast(), fid.cast()] {
            libc::free(block);
        }
        Ok(0)
    }

    fn control(fid: *mut sys::fid, command: c_int, argument: *mut c_void) -> c_int {
        if command != sys::FI_DUP {
            return Err(Error::NOT_IMPLEMENTED);
        }
        let (copy, mut parts) = (output(argument.cast())?, Parts::of(input(fid.cast())?));
        for string in parts.strings().into_iter().filter(|string| !string.is_null()) {
            *string = duplicate(CStr::from_ptr(*string).to_bytes());
        }
        *copy = parts.into_fid();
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

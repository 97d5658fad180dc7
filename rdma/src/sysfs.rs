//! What sysfs says about a device's place in the machine.

use std::fmt;
use std::fs;
use std::path::Path;
use std::str::FromStr;

/// Each field is `None` where sysfs lacks it, as for a software device.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PciInfo {
    pub address: Option<PciAddress>,
    pub driver: Option<String>,
}

impl PciInfo {
    /// Reads the target of a device's `device` link.
    pub(crate) fn read(link: &Path) -> Self {
        let resolved_name = |path: &Path| {
            let target = fs::canonicalize(path).ok()?;
            Some(target.file_name()?.to_str()?.to_owned())
        };
        Self {
            address: resolved_name(link).and_then(|name| name.parse().ok()),
            driver: resolved_name(&link.join("driver")),
        }
    }
}

/// An address such as `0000:00:06.0`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PciAddress {
    pub domain: u16,
    pub bus: u8,
    pub device: u8,
    pub function: u8,
}

impl FromStr for PciAddress {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let fields: Vec<_> = text.split([':', '.']).collect();
        let &[domain, bus, device, function] = fields.as_slice() else {
            return Err(());
        };
        let byte = |field| u8::from_str_radix(field, 16).map_err(drop);
        Ok(Self {
            domain: u16::from_str_radix(domain, 16).map_err(drop)?,
            bus: byte(bus)?,
            device: byte(device)?,
            function: byte(function)?,
        })
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { domain, bus, device, function } = self;
        write!(f, "{domain:04x}:{bus:02x}:{device:02x}.{function:x}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_round_trip() {
        let address: PciAddress = "0001:a0:1b.7".parse().unwrap();
        assert_eq!((address.bus, address.device), (0xa0, 0x1b));
        assert_eq!(address.to_string(), "0001:a0:1b.7");
    }

    #[test]
    fn other_names_are_not_addresses() {
        for name in ["eth0", "", "0000:00:06", "0000:100:06.0"] {
            assert_eq!(name.parse::<PciAddress>(), Err(()), "{name}");
        }
    }
}

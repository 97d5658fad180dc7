//! The sysfs tree in which libibverbs and libfabric discover the cards.

use std::fmt::Display;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io};

use softnic_setup::Options;
use softnic_setup::port::Link;

/// Returns the tree for these options, which processes started with the same ones share.
pub fn create(session: &Path, options: &Options, typed: &str) -> io::Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    typed.hash(&mut hasher);
    let root = session.join(format!("sys-{:x}", hasher.finish()));
    if root.exists() {
        return Ok(root);
    }
    let draft = session.join(format!("draft-{:x}", fastrand::u64(..)));
    put(&draft, "class/infiniband_verbs/abi_version", 6)?;
    for device in 0..options.devices {
        add_card(&draft, options, device)?;
    }
    match fs::rename(&draft, &root) {
        Err(_) if root.exists() => fs::remove_dir_all(&draft)?,
        other => other?,
    }
    Ok(root)
}

fn add_card(root: &Path, options: &Options, device: u16) -> io::Result<()> {
    let port = options.port(device);
    let efa = port.link == Link::Efa;
    // rdma-core picks libefa by the PCI id, and rxe's driver by the name.
    let name = if efa { format!("efa_{device}") } else { format!("rxe{device}") };

    let verbs = root.join(format!("class/infiniband_verbs/uverbs{device}"));
    put(&verbs, "abi_version", if efa { 1 } else { 2 })?;
    // The library presents the device node as /dev/null, whose number this is.
    put(&verbs, "dev", "1:3")?;
    put(&verbs, "ibdev", &name)?;

    let card = root.join("class/infiniband").join(name);
    put(&card, "node_type", if efa { "7: unspecified" } else { "1: CA" })?;
    put(&card, "node_guid", hex_groups(&port.guid().to_be_bytes()))?;
    for (index, key) in options.partitions().iter().enumerate() {
        put(&card, &format!("ports/1/pkeys/{index}"), format!("{key:#06x}"))?;
    }
    for (index, entry) in port.gids().iter().enumerate() {
        put(&card, &format!("ports/1/gids/{index}"), hex_groups(&entry.gid))?;
        let kind = if entry.roce_v2 { "RoCE v2" } else { "IB/RoCE v1" };
        put(&card, &format!("ports/1/gid_attrs/types/{index}"), kind)?;
    }
    if efa {
        let slot = format!("devices/pci0000:00/0000:00:{:02x}.0", 6 + device);
        let (pci, id) = (root.join(&slot), options.efa_pci_id());
        put(&pci, "modalias", format!("pci:v00001D0Fd{id:08X}sv00001D0Fsd{id:08X}bc02sc00i00"))?;
        put(&pci, "vendor", "0x1d0f")?;
        put(&pci, "device", format!("{id:#x}"))?;
        put(&pci, "numa_node", -1)?;
        fs::create_dir_all(root.join("bus/pci/drivers/efa"))?;
        symlink("../../../bus/pci/drivers/efa", pci.join("driver"))?;
        for class in [card, verbs] {
            symlink(format!("../../../{slot}"), class.join("device"))?;
        }
    }
    Ok(())
}

fn put(directory: &Path, name: &str, value: impl Display) -> io::Result<()> {
    let path = directory.join(name);
    fs::create_dir_all(path.parent().unwrap_or(directory))?;
    fs::write(path, format!("{value}\n"))
}

fn hex_groups(bytes: &[u8]) -> String {
    let groups: Vec<_> = bytes.chunks(2).map(|pair| format!("{:02x}{:02x}", pair[0], pair[1])).collect();
    groups.join(":")
}

//! The host's EFA cards, and the ones that `FI_EFA_IFACE` selects.

use std::sync::{Arc, Mutex};

use rdma::efa::Card;
use rdma::{Device, Generation};
use shim::{Info, Offer};

use crate::{offers, settings};

/// The name that selects the domain which needs no card.
const LOCAL: &str = "local";

pub struct Found {
    pub card: Arc<Card>,
    /// What every offer on it starts from.
    pub info: Info,
    /// Like libfabric's own provider, it keeps the sizes that the settings gave at the first listing.
    pub rdm: Offer,
}

pub struct Selection {
    pub cards: Vec<&'static Found>,
    pub local: bool,
}

/// What may be offered. If that is nothing, the log says why.
pub fn select() -> Selection {
    let setting = settings::IFACE.get().unwrap_or_default();
    let names = Names::parse(&setting);
    let local = names.has(LOCAL);
    if local && names.0.len() == 1 {
        return Selection { cards: Vec::new(), local };
    }
    let present = match cards() {
        Ok(cards) => cards,
        Err(reason) => {
            if !local {
                log::warn!("no EFA card: {reason}. For one host alone, FI_EFA_IFACE=local needs none");
            }
            return Selection { cards: Vec::new(), local };
        }
    };
    let cards: Vec<_> = present.iter().filter(|found| names.admits(found.card.name())).collect();
    if cards.is_empty() {
        let present: Vec<_> = present.iter().map(|found| found.card.name()).collect();
        log::warn!("FI_EFA_IFACE={setting} names none of this host's EFA cards: {}", present.join(", "));
    }
    Selection { cards, local }
}

/// Every EFA card on the host, selected or not. Each process opens them once.
pub fn cards() -> Result<&'static [Found], String> {
    static OPENED: Mutex<Option<(Generation, &[Found])>> = Mutex::new(None);
    let mut opened = shim::lock(&OPENED);
    match *opened {
        Some((generation, cards)) if generation.is_current() => Ok(cards),
        _ => Ok(opened.insert((Generation::current(), open_cards()?.leak())).1),
    }
}

fn open_cards() -> Result<Vec<Found>, String> {
    const ADVICE: &str = "check that the instance has an EFA attached, that the efa and ib_uverbs modules are loaded, \
                          and that /dev/infiniband is accessible";
    let devices = Device::list().map_err(|error| format!("{error}; {ADVICE}"))?;
    let (mut cards, mut others) = (Vec::new(), Vec::new());
    for device in &devices {
        match Card::open(device) {
            Ok(Some(card)) => {
                let info = offers::base(&card);
                cards.push(Found { rdm: offers::rdm(&card, &info), info, card: Arc::new(card) });
            }
            Ok(None) => others.push(format!("{} is another kind of device", device.name())),
            Err(error) => {
                log::warn!("{} is left out: {error}", device.name());
                others.push(format!("{} cannot be opened", device.name()));
            }
        }
    }
    match (cards.is_empty(), others.is_empty()) {
        (false, _) => Ok(cards),
        (true, true) => Err(format!("libibverbs lists no device; {ADVICE}")),
        (true, false) => Err(format!("{}; {ADVICE}", others.join(", "))),
    }
}

struct Names<'a>(Vec<&'a str>);

impl<'a> Names<'a> {
    fn parse(list: &'a str) -> Self {
        Self(prov_common::list(list).collect())
    }

    fn has(&self, wanted: &str) -> bool {
        self.0.iter().any(|name| name.eq_ignore_ascii_case(wanted))
    }

    fn admits(&self, card: &str) -> bool {
        self.0.is_empty() || self.has("all") || self.has(card)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_match_whole_in_any_case() {
        let names = Names::parse("EFA_1, rdmap0s6,Local");
        assert!(names.admits("efa_1") && names.admits("rdmap0s6") && names.has(LOCAL));
        assert!(!names.admits("efa_10") && !names.admits("efa"));
        for all in ["", "all", " ALL "].map(Names::parse) {
            assert!(all.admits("efa_0") && !all.has(LOCAL));
        }
    }
}

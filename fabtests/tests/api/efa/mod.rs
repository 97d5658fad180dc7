//! What only the `efa` provider has.

mod extensions;
mod listing;
mod options;
mod raw;
mod refusals;

use crate::harness::*;

pub fn recipe(link: &str) -> (&'static str, &'static [(&'static str, &'static str)]) {
    const CARD_ONLY: (&str, &str) = ("FI_EFA_ENABLE_SHM_TRANSFER", "0");
    match link {
        "efa" => ("--generation 2 --reorder 17 --rnr-timer 50", &[CARD_ONLY]),
        "efa_relayed" => {
            ("--generation 2 --reorder 19 --rnr-timer 50", &[CARD_ONLY, ("FI_EFA_USE_DATA_PATH_DIRECT", "0")])
        }
        "efa_few_buffers" => ("--generation 2 --rnr-timer 50", &[CARD_ONLY, ("FI_EFA_RX_SIZE", "8")]),
        "efa_no_rdma" => ("--generation 0", &[CARD_ONLY]),
        "efa_three_cards" => ("--generation 2 --devices 3", &[CARD_ONLY]),
        "efa_chosen_card" => ("--generation 2 --devices 3", &[("FI_EFA_IFACE", " EFA_1, local")]),
        "efa_no_card" => ("--device ib", &[]),
        _ => panic!("no link is called {link}"),
    }
}

fn bare_hints(ep_type: fi_ep_type, caps: u64, mode: u64) -> Info {
    Info::hints("efa", ep_type, caps).with(|hints| {
        hints.mode = FI_CONTEXT2 | mode;
        hints.domain_mut().mr_mode |= FI_MR_LOCAL;
    })
}

fn direct_hints(caps: u64, mode: u64) -> Info {
    bare_hints(FI_EP_RDM, FI_MSG | caps, mode).with_fabric("efa-direct")
}

/// rdma-core 44, which the old stack has, knows no RDMA write and hides the rings.
fn is_new_stack() -> bool {
    library_version().unwrap() >= FI_VERSION(2, 0)
}

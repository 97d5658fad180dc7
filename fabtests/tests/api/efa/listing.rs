//! What `fi_getinfo` lists for each set of cards.

use super::bare_hints;
use crate::harness::*;

scenarios!([efa_three_cards]: entries_come_in_upstreams_order, each_card_carries_its_own_traffic, a_source_gid_picks_its_card);
scenarios!([efa_chosen_card]: iface_selects_cards);
scenarios!([efa_no_card]: another_kind_of_card_is_not_listed);

fn listing() -> Vec<Info> {
    let all = bare_hints(FI_EP_UNSPEC, 0, FI_MSG_PREFIX).all().unwrap();
    assert!(all.iter().all(Info::is_ours));
    all
}

fn names() -> Vec<String> {
    listing().iter().map(|info| format!("{} {}", info.fabric_name(), info.domain_name())).collect()
}

fn entries_come_in_upstreams_order() {
    let kinds = [("efa-direct", "rdm"), ("efa", "rdm"), ("efa", "dgrm")];
    let expected = kinds.map(|(fabric, suffix)| [0, 1, 2].map(|card| format!("{fabric} efa_{card}-{suffix}")));
    // Within a kind, the cards are in libibverbs' order, which is the directory's.
    let mut names = names();
    names.chunks_mut(3).for_each(<[_]>::sort);
    assert_eq!(names, expected.as_flattened());
}

fn iface_selects_cards() {
    assert_eq!(names(), ["efa-direct efa_1-rdm", "efa efa_1-rdm", "efa local-rdm", "efa efa_1-dgrm"]);
}

fn another_kind_of_card_is_not_listed() {
    assert_eq!(refusal(hints(0).first()), FI_ENODATA);
    assert!(settings().unwrap().iter().any(|(name, _)| name == "FI_EFA_MAX_UNEXPECTED_SIZE"), "ours was loaded");
}

fn on_card(card: usize) -> std::rc::Rc<Peer> {
    peer_with(&hints(0).with_domain(&format!("efa_{card}-rdm")), Setup::default(), |_| ())
}

fn each_card_carries_its_own_traffic() {
    let (a, b) = introduce(on_card(0), on_card(2));
    assert_ne!(a.ep.name().unwrap()[..16], b.ep.name().unwrap()[..16]);
    for size in PROTOCOL_SIZES {
        a.deliver(OTHER, &b, size);
        b.deliver(OTHER, &a, size);
    }
}

fn a_source_gid_picks_its_card() {
    let name: [u8; 16] = *on_card(1).ep.name().unwrap().first_chunk().unwrap();
    let found = hints(0).query(Some(&std::net::Ipv6Addr::from(name).to_string()), None, FI_SOURCE).unwrap();
    assert_eq!(found.iter().map(Info::domain_name).collect::<Vec<_>>(), ["efa_1-rdm"]);
    assert_eq!(refusal(hints(0).query(Some("fe80::dead"), None, FI_SOURCE)), FI_ENODATA);
}

use fabric_sys::*;

use super::complete;
use crate::{Flags, Info, Offer};

const BASIC: i32 = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
const TARGET: Flags = Flags::REMOTE_READ.union(Flags::REMOTE_WRITE);

fn offer() -> Offer {
    let classes = Flags::MSG | Flags::TAGGED | Flags::RMA | Flags::ATOMIC;
    let info = Info {
        caps: classes | Flags::SOURCE | Flags::MULTI_RECV | Flags::LOCAL_COMM | Flags::REMOTE_COMM,
        domain_name: "card-rdm".into(),
        endpoint_type: FI_EP_RDM,
        address_format: FI_SOCKADDR_IN,
        mr_mode: BASIC,
        tx_order: FI_ORDER_SAS | FI_ORDER_RAW,
        tx_size: 256,
        tag_format: 0xaaaa_aaaa,
        ..Info::default()
    };
    Offer { info, caps_on_request: Flags::HMEM | Flags::RMA_EVENT, max_tx_size: 1024, ..Offer::default() }
}

fn negotiate(offer: &Offer, hints: Option<&Info>, api_version: u32) -> Result<Info, String> {
    let mut offer = offer.clone();
    super::negotiate(&mut offer, hints, api_version).map(|()| offer.info)
}

fn ask(change: impl FnOnce(&mut Info)) -> Result<Info, String> {
    let mut hints = Info { mr_mode: !3, ..Info::default() };
    change(&mut hints);
    negotiate(&offer(), Some(&hints), FI_VERSION(1, 18))
}

#[test]
fn a_result_is_good_as_hints_and_for_opening() {
    let first = negotiate(&offer(), None, FI_VERSION(2, 0)).unwrap();
    assert!(!first.caps.intersects(offer().caps_on_request));
    let second = negotiate(&offer(), Some(&first), FI_VERSION(2, 0)).unwrap();
    assert_eq!(format!("{first:?}"), format!("{second:?}"));
    assert_eq!(format!("{first:?}"), format!("{:?}", complete(&offer(), &first).unwrap()));
}

#[test]
fn primary_capabilities_come_only_when_asked() {
    let info = ask(|hints| hints.caps = Flags::TAGGED | Flags::SEND).unwrap();
    assert_eq!(info.caps, Flags::TAGGED | Flags::SEND | Flags::MULTI_RECV | Flags::LOCAL_COMM | Flags::REMOTE_COMM);
    assert_eq!(info.tx_caps, Flags::TAGGED | Flags::SEND);
    let info = ask(|hints| hints.caps = Flags::RMA | Flags::RMA_EVENT | Flags::REMOTE_COMM).unwrap();
    assert!(info.rx_caps.contains(Flags::RMA_EVENT | TARGET) && !info.caps.contains(Flags::LOCAL_COMM));
}

#[test]
fn registration_modes_follow_the_role() {
    let info = ask(|hints| (hints.caps, hints.mr_mode) = (Flags::TAGGED, 0)).unwrap();
    assert_eq!(info.mr_mode, 0);
    let info = ask(|hints| (hints.caps, hints.mr_mode) = (Flags::RMA, 0)).unwrap();
    assert!(info.caps.contains(Flags::WRITE) && !info.caps.intersects(TARGET));
    assert!(ask(|hints| (hints.caps, hints.mr_mode) = (Flags::RMA, FI_MR_LOCAL)).is_err());
    assert!(ask(|hints| (hints.caps, hints.mr_mode) = (Flags::RMA | Flags::REMOTE_WRITE, 0)).is_err());
    assert!(ask(|hints| (hints.caps, hints.mr_mode) = (Flags::MSG | Flags::HMEM, BASIC)).is_err());
    assert_eq!(ask(|hints| hints.caps = Flags::MSG | Flags::HMEM).unwrap().mr_mode, BASIC | FI_MR_HMEM);
}

#[test]
fn legacy_registration_modes_are_answered_in_kind() {
    let info = ask(|hints| hints.mr_mode = FI_MR_BASIC).unwrap();
    assert_eq!((info.mr_mode, complete(&offer(), &info).unwrap().mr_mode), (FI_MR_BASIC, BASIC));
    assert!(ask(|hints| hints.mr_mode = FI_MR_SCALABLE).is_err());

    let mut local = offer();
    local.info.mr_mode |= FI_MR_LOCAL;
    assert!(negotiate(&local, Some(&Info::default()), FI_VERSION(1, 4)).is_err());
    let info = negotiate(&local, Some(&Info { mode: FI_LOCAL_MR, ..Info::default() }), FI_VERSION(1, 4)).unwrap();
    assert_eq!((info.mode, complete(&local, &info).unwrap().mr_mode), (FI_LOCAL_MR, BASIC | FI_MR_LOCAL));
}

#[test]
fn choices_are_echoed() {
    let info = ask(|hints| {
        (hints.threading, hints.av_type, hints.tx_size) = (FI_THREAD_DOMAIN, FI_AV_MAP, 1000);
        (hints.tx_order, hints.address_format) = (FI_ORDER_ATOMIC_RAW, FI_SOCKADDR);
    })
    .unwrap();
    assert_eq!((info.threading, info.av_type, info.tx_size), (FI_THREAD_DOMAIN, FI_AV_MAP, 1000));
    assert_eq!((info.tx_order & FI_ORDER_ATOMIC_RAW, info.address_format), (FI_ORDER_ATOMIC_RAW, FI_SOCKADDR_IN));
}

#[test]
fn each_refusal_names_its_cause() {
    type Change = fn(&mut Info);
    let cases: [(Change, &str); 10] = [
        (|hints| hints.domain_name = "other".into(), "other"),
        (|hints| hints.endpoint_type = FI_EP_MSG, "endpoint type"),
        (|hints| hints.address_format = FI_SOCKADDR_IN6, "address format"),
        (|hints| hints.caps = Flags::DIRECTED_RECV, "DIRECTED_RECV"),
        (|hints| hints.tx_size = 1025, "tx_attr.size"),
        (|hints| hints.rx_contexts = FI_SHARED_CONTEXT, "shared"),
        (|hints| hints.tx_order = FI_ORDER_WAW, "msg_order"),
        (|hints| hints.tx_op_flags = Flags::from_bits_retain(FI_COMMIT_COMPLETE), "op_flags"),
        (|hints| hints.data_progress = FI_PROGRESS_AUTO, "progress"),
        (|hints| (hints.caps, hints.tag_format) = (Flags::TAGGED, 1 << 32), "tag bits"),
    ];
    for (change, cause) in cases {
        let reason = ask(change).unwrap_err();
        assert!(reason.contains(cause), "{reason}");
    }
}

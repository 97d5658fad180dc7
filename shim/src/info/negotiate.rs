//! Matches hints against an offer, by the rules of fi_getinfo(3).

use fabric_sys as sys;

use crate::{Flags, Info, MAX_ERROR_DATA, Offer};

const fn all<const N: usize>(flags: [Flags; N]) -> Flags {
    let (mut all, mut index) = (Flags::empty(), 0);
    while index < N {
        (all, index) = (all.union(flags[index]), index + 1);
    }
    all
}

const MESSAGES: Flags = all([Flags::MSG, Flags::TAGGED]);
const MEMORY: Flags = all([Flags::RMA, Flags::ATOMIC]);
const CLASSES: Flags = all([MESSAGES, MEMORY]);
const MESSAGE_DIRECTIONS: Flags = all([Flags::SEND, Flags::RECV]);
const TARGET: Flags = all([Flags::REMOTE_READ, Flags::REMOTE_WRITE]);
const MEMORY_DIRECTIONS: Flags = all([Flags::READ, Flags::WRITE, TARGET]);
const REACH: Flags = all([Flags::LOCAL_COMM, Flags::REMOTE_COMM]);
/// Secondary capabilities that cost nothing, and so come unasked.
const FREE: Flags = all([Flags::MULTI_RECV, Flags::FENCE, REACH]);
const TX_CAPS: Flags = all([CLASSES, Flags::SEND, Flags::READ, Flags::WRITE, Flags::FENCE, Flags::HMEM]);
const RX_CAPS: Flags = all([
    CLASSES,
    TARGET,
    Flags::RECV,
    Flags::DIRECTED_RECV,
    Flags::MULTI_RECV,
    Flags::SOURCE,
    Flags::SOURCE_ERR,
    Flags::RMA_EVENT,
    Flags::HMEM,
]);

const MR_BASIC_BITS: i32 = sys::FI_MR_VIRT_ADDR | sys::FI_MR_ALLOCATED | sys::FI_MR_PROV_KEY;
const MR_TARGET_BITS: i32 = sys::FI_MR_VIRT_ADDR | sys::FI_MR_PROV_KEY | sys::FI_MR_RAW | sys::FI_MR_RMA_EVENT;

/// Each general order, and the two particular ones that make it up.
const ORDERS: [(u64, u64); 4] = [
    (sys::FI_ORDER_RAR, sys::FI_ORDER_RMA_RAR | sys::FI_ORDER_ATOMIC_RAR),
    (sys::FI_ORDER_RAW, sys::FI_ORDER_RMA_RAW | sys::FI_ORDER_ATOMIC_RAW),
    (sys::FI_ORDER_WAR, sys::FI_ORDER_RMA_WAR | sys::FI_ORDER_ATOMIC_WAR),
    (sys::FI_ORDER_WAW, sys::FI_ORDER_RMA_WAW | sys::FI_ORDER_ATOMIC_WAW),
];

/// Why an offer does not fit.
type Verdict<T = ()> = Result<T, String>;

macro_rules! require {
    ($condition:expr, $($reason:tt)*) => {
        if !$condition {
            return Err(format!($($reason)*));
        }
    };
}

/// A class of operations that names no direction has them all.
fn with_directions(mut caps: Flags) -> Flags {
    for (classes, directions) in [(MESSAGES, MESSAGE_DIRECTIONS), (MEMORY, MEMORY_DIRECTIONS)] {
        if caps.intersects(classes) && !caps.intersects(directions) {
            caps |= directions;
        }
    }
    caps
}

fn or<T: Default + PartialEq>(wanted: T, default: T) -> T {
    if wanted == T::default() { default } else { wanted }
}

impl Offer {
    fn available_caps(&self) -> Flags {
        with_directions(self.info.caps) | with_directions(self.caps_on_request)
    }

    /// `FI_HMEM` brings duties for the application, so it never comes unasked.
    fn default_caps(&self) -> Flags {
        with_directions(self.info.caps) - Flags::HMEM
    }
}

/// Narrows `offer.info` to the entry that `fi_getinfo` returns, or gives the reason why it returns none.
pub(crate) fn negotiate(offer: &mut Offer, hints: Option<&Info>, api_version: u32) -> Verdict {
    // No hints accept what the offer needs, and take up nothing optional.
    let lenient = Info { mode: offer.info.mode | sys::FI_LOCAL_MR, mr_mode: offer.info.mr_mode, ..Info::default() };
    let hints = hints.unwrap_or(&lenient);
    check_identity(offer, hints)?;
    check_limits(offer, hints)?;
    check_promises(offer, hints)?;

    offer.info.api_version = api_version;
    offer.info.caps = choose_caps(offer, hints);
    choose_modes(offer, hints)?;
    choose_mr_mode(offer, hints)?;
    adopt_choices(hints, &mut offer.info);
    Ok(())
}

/// Fills in what the application left out of the `fi_info` that it opens an object with.
pub(crate) fn complete(offer: &Offer, given: &Info) -> Verdict<Info> {
    check_identity(offer, given)?;
    check_limits(offer, given)?;
    let mut info = Info {
        api_version: given.api_version,
        caps: with_directions(or(given.caps, offer.default_caps())) & offer.available_caps(),
        mode: given.mode,
        mr_mode: given.mr_mode & !(sys::FI_MR_LOCAL & !(offer.info.mr_mode | offer.optional_mr_mode)),
        source: given.source.clone(),
        destination: given.destination.clone(),
        handle: given.handle.clone(),
        ..offer.info.clone()
    };
    spell_out(&mut info);
    info.mode &= offer.info.mode | offer.optional_mode;
    adopt_choices(given, &mut info);
    // Here the application's order is what it needs, which may be less than the offer's.
    (info.tx_order, info.rx_order) = (given.tx_order, given.rx_order);
    Ok(info)
}

/// Turns the registration modes from before API 1.5 into bits.
fn spell_out(info: &mut Info) {
    if info.mr_mode == sys::FI_MR_BASIC {
        info.mr_mode = MR_BASIC_BITS | if info.mode & sys::FI_LOCAL_MR == 0 { 0 } else { sys::FI_MR_LOCAL };
    }
}

fn address_formats_agree(offered: u32, wanted: u32) -> bool {
    let covers = |general, particular| match general {
        sys::FI_FORMAT_UNSPEC => true,
        sys::FI_SOCKADDR => matches!(particular, sys::FI_SOCKADDR_IN..=sys::FI_SOCKADDR_IB | sys::FI_SOCKADDR_IP),
        sys::FI_SOCKADDR_IP => matches!(particular, sys::FI_SOCKADDR_IN | sys::FI_SOCKADDR_IN6),
        _ => false,
    };
    offered == wanted || covers(offered, wanted) || covers(wanted, offered)
}

/// Whether this is the kind of thing, and the card, that the application is after.
fn check_identity(offer: &Offer, hints: &Info) -> Verdict {
    let info = &offer.info;
    for (what, wanted, offered) in
        [("fabric", &hints.fabric_name, &info.fabric_name), ("domain", &hints.domain_name, &info.domain_name)]
    {
        require!(wanted.is_empty() || wanted.eq_ignore_ascii_case(offered), "{what} {wanted:?} was asked for");
    }
    for (what, wanted, offered) in
        [("endpoint type", hints.endpoint_type, info.endpoint_type), ("protocol", hints.protocol, info.protocol)]
    {
        require!(or(wanted, offered) == offered, "its {what} is {offered}, and {wanted} was asked for");
    }
    let (offered, wanted) = (info.address_format, hints.address_format);
    require!(address_formats_agree(offered, wanted), "its address format is {offered}, and {wanted} was asked for");
    let pci = |info: &Info| info.nic.as_ref().and_then(|nic| nic.pci);
    require!(or(pci(hints), pci(info)) == pci(info), "another PCI address was asked for");
    let missing = (hints.caps | hints.tx_caps | hints.rx_caps | hints.domain_caps) - offer.available_caps();
    require!(missing.is_empty(), "it lacks the capabilities {missing:?}");
    Ok(())
}

fn check_limits(offer: &Offer, hints: &Info) -> Verdict {
    let info = &offer.info;
    let contexts = |wanted, shared_limit| if wanted == sys::FI_SHARED_CONTEXT && shared_limit > 0 { 1 } else { wanted };
    for (field, wanted, most) in [
        ("tx_attr.size", hints.tx_size, info.tx_size.max(offer.max_tx_size)),
        ("rx_attr.size", hints.rx_size, info.rx_size.max(offer.max_rx_size)),
        ("inject_size", hints.inject_size, info.inject_size),
        ("tx_attr.iov_limit", hints.tx_iov_limit, info.tx_iov_limit),
        ("rx_attr.iov_limit", hints.rx_iov_limit, info.rx_iov_limit),
        ("rma_iov_limit", hints.rma_iov_limit, info.rma_iov_limit),
        ("ep_attr.tx_ctx_cnt", contexts(hints.tx_contexts, info.shared_tx_limit), 1),
        ("ep_attr.rx_ctx_cnt", contexts(hints.rx_contexts, info.shared_rx_limit), 1),
        ("auth_key_size", hints.auth_key_size, 0),
    ] {
        require!(wanted != sys::FI_SHARED_CONTEXT || most > 1, "it has no shared form of {field}");
        require!(wanted <= most, "{field} is at most {most}, and {wanted} was asked for");
    }
    Ok(())
}

/// What the application relies on, as against what it sets up.
fn check_promises(offer: &Offer, hints: &Info) -> Verdict {
    let info = &offer.info;
    let with_memory = |size| if hints.caps.intersects(MEMORY) { size } else { 0 };
    let tag_bits = |format: u64| if hints.caps.contains(Flags::TAGGED) { format.bit_width() as usize } else { 0 };
    for (field, wanted, most) in [
        ("protocol_version", hints.protocol_version as usize, info.protocol_version as usize),
        ("max_msg_size", hints.max_message_size, info.max_message_size),
        ("max_order_raw_size", with_memory(hints.max_order_raw_size), info.max_order_raw_size),
        ("max_order_war_size", with_memory(hints.max_order_war_size), info.max_order_war_size),
        ("max_order_waw_size", with_memory(hints.max_order_waw_size), info.max_order_waw_size),
        ("the number of tag bits", tag_bits(hints.tag_format), tag_bits(info.tag_format)),
        ("cq_data_size", hints.cq_data_size, info.cq_data_size),
        ("cntr_cnt", hints.counter_count, info.counter_count),
        ("mr_cnt", hints.mr_count, or(info.mr_count, usize::MAX)),
        ("mr_iov_limit", hints.mr_iov_limit, 1),
        ("max_err_data", hints.max_error_data, or(info.max_error_data, MAX_ERROR_DATA)),
    ] {
        require!(wanted <= most, "{field} is at most {most}, and {wanted} was asked for");
    }
    for (field, wanted, offered) in [
        ("tx_attr.msg_order", hints.tx_order, implied_orders(info.tx_order)),
        ("rx_attr.msg_order", hints.rx_order, implied_orders(info.rx_order)),
        ("tx_attr.comp_order", hints.tx_completion_order, info.tx_completion_order),
        ("rx_attr.comp_order", hints.rx_completion_order, info.rx_completion_order),
        ("tx_attr.op_flags", hints.tx_op_flags.bits(), or(info.tx_op_flags, Flags::TX_DEFAULTS).bits()),
        ("rx_attr.op_flags", hints.rx_op_flags.bits(), or(info.rx_op_flags, Flags::RX_DEFAULTS).bits()),
    ] {
        require!(wanted & !offered == 0, "it lacks the bits {:#x} of {field}", wanted & !offered);
    }
    let automatic = |info: &Info| info.data_progress == sys::FI_PROGRESS_AUTO;
    require!(!automatic(hints) || automatic(info), "it has no automatic data progress");
    let unprotected = info.resource_management == sys::FI_RM_DISABLED;
    require!(hints.resource_management != sys::FI_RM_ENABLED || !unprotected, "it has no resource management");
    require!(hints.threading <= sys::FI_THREAD_ENDPOINT, "threading level {} is unknown", hints.threading);
    require!(hints.av_type <= sys::FI_AV_TABLE, "AV type {} is unknown", hints.av_type);
    Ok(())
}

fn implied_orders(order: u64) -> u64 {
    ORDERS.iter().filter(|(general, _)| order & general != 0).fold(order, |order, (_, parts)| order | parts)
}

fn choose_caps(offer: &Offer, hints: &Info) -> Flags {
    let defaults = offer.default_caps();
    let primary = match hints.caps {
        caps if caps.intersects(CLASSES) => with_directions(caps),
        caps if caps.is_empty() => defaults,
        caps => caps | (defaults - Flags::SOURCE),
    };
    let mut caps = (primary | (defaults & FREE) | hints.tx_caps | hints.rx_caps) & offer.available_caps();
    // Asking for remote peers alone is how applications turn the same-host path off.
    if (hints.caps | hints.domain_caps) & REACH == Flags::REMOTE_COMM {
        caps -= Flags::LOCAL_COMM;
    }
    caps
}

fn choose_modes(offer: &mut Offer, hints: &Info) -> Verdict {
    let accepted = hints.mode & (or(hints.tx_mode, !0) | sys::FI_RX_CQ_DATA) & or(hints.rx_mode, !0);
    let missing = offer.info.mode & !accepted;
    require!(missing == 0, "it needs the mode bits {missing:#x}");
    offer.info.mode |= offer.optional_mode & accepted;
    Ok(())
}

fn choose_mr_mode(offer: &mut Offer, hints: &Info) -> Verdict {
    let info = &mut offer.info;
    let mut needed = info.mr_mode & !sys::FI_MR_HMEM;
    if info.caps.contains(Flags::HMEM) {
        needed |= sys::FI_MR_HMEM;
    }
    require!(hints.mr_mode != sys::FI_MR_SCALABLE, "it has no FI_MR_SCALABLE");
    if hints.mr_mode == sys::FI_MR_BASIC || info.api_version < sys::FI_VERSION(1, 5) {
        require!(needed & !(MR_BASIC_BITS | sys::FI_MR_LOCAL) == 0, "it needs more than FI_MR_BASIC");
        if needed & sys::FI_MR_LOCAL != 0 {
            require!(hints.mode & sys::FI_LOCAL_MR != 0, "it needs FI_LOCAL_MR");
            info.mode |= sys::FI_LOCAL_MR;
        }
        info.mr_mode = sys::FI_MR_BASIC;
        return Ok(());
    }

    info.mr_mode = (needed | (offer.optional_mr_mode & !sys::FI_MR_HMEM)) & hints.mr_mode;
    // An application that never spoke of being an RMA target just doesn't become one.
    let named = hints.caps | hints.rx_caps;
    let wants_target = named.intersects(TARGET) || hints.mr_mode != 0 && with_directions(named).intersects(TARGET);
    if !wants_target && needed & !hints.mr_mode != 0 {
        info.caps -= TARGET;
        let registers_buffers = needed & (sys::FI_MR_LOCAL | sys::FI_MR_HMEM) != 0;
        needed &= if registers_buffers { !MR_TARGET_BITS } else { 0 };
    }
    let missing = needed & !hints.mr_mode;
    require!(missing == 0, "it needs the mr_mode bits {missing:#x}");
    Ok(())
}

/// Takes over what is the application's to choose, and derives the rest from `caps` and `mode`.
fn adopt_choices(hints: &Info, info: &mut Info) {
    macro_rules! adopt {
        ($($field:ident or $default:expr,)*) => {
            $(info.$field = or(hints.$field, or(info.$field, $default));)*
        };
    }
    adopt! {
        // MPICH insists on getting back the level that it asked for.
        threading or sys::FI_THREAD_SAFE,
        control_progress or sys::FI_PROGRESS_AUTO,
        data_progress or sys::FI_PROGRESS_MANUAL,
        resource_management or sys::FI_RM_ENABLED,
        av_type or sys::FI_AV_TABLE,
        domain_traffic_class or sys::FI_TC_UNSPEC,
        traffic_class or sys::FI_TC_UNSPEC,
        tx_contexts or 1,
        rx_contexts or 1,
        tx_size or 0,
        rx_size or 0,
        inject_size or 0,
        tx_iov_limit or 0,
        rx_iov_limit or 0,
        rma_iov_limit or 0,
    }
    (info.tx_op_flags, info.rx_op_flags) = (hints.tx_op_flags, hints.rx_op_flags);
    info.tx_order |= hints.tx_order;
    info.rx_order |= hints.rx_order;
    (info.tx_caps, info.rx_caps) = (info.caps & TX_CAPS, info.caps & RX_CAPS);
    info.domain_caps = (info.caps | hints.domain_caps) & REACH;
    (info.tx_mode, info.rx_mode) = (info.mode & !sys::FI_RX_CQ_DATA, info.mode);
    if info.mode & sys::FI_MSG_PREFIX == 0 {
        info.prefix_size = 0;
    }
    info.mr_iov_limit = 1;
    info.max_error_data = or(info.max_error_data, MAX_ERROR_DATA);
}

//! `fid_av`.

use std::ffi::{c_char, c_int, c_void};
use std::sync::Arc;

use fabric_sys as sys;

use super::domain::DomainState;
use super::{BASE, Class, Object, table};
use crate::entry::{array, copy_bytes, copy_text, entries, input, not_implemented, output, refuse, refuse_flags, text};
use crate::{AddressVector, Error, FabricAddress, Result};

pub(super) struct AvState {
    pub vector: Arc<dyn AddressVector>,
}

impl Class for AvState {
    type Fid = sys::fid_av;
    const CLASS: usize = sys::FI_CLASS_AV;

    fn ops() -> &'static sys::fi_ops {
        static OPS: sys::fi_ops = sys::fi_ops { close: Some(Object::<AvState>::close), ..BASE };
        &OPS
    }
}

/// Where the caller of an insertion wants each outcome.
struct Outcomes {
    indices: *mut FabricAddress,
    errors: *mut c_int,
    room: usize,
    seen: usize,
    inserted: c_int,
}

impl Outcomes {
    /// # Safety
    /// `indices` is null or has `count` elements, and so has `context` with `FI_SYNC_ERR`.
    unsafe fn new(indices: *mut FabricAddress, count: usize, flags: u64, context: *mut c_void) -> Result<Self> {
        refuse_flags(flags, !(sys::FI_MORE | sys::FI_SYNC_ERR))?;
        if c_int::try_from(count).is_err() {
            return Err(refuse(Error::INVALID, "too many addresses for one insertion"));
        }
        let errors = if flags & sys::FI_SYNC_ERR == 0 { std::ptr::null_mut() } else { context.cast() };
        Ok(Self { indices, errors, room: count, seen: 0, inserted: 0 })
    }

    fn record(&mut self, outcome: Result<FabricAddress>) {
        assert!(self.seen < self.room, "more outcomes than addresses");
        // SAFETY: `new`'s caller vouches for `room` elements in each array that is not null.
        unsafe {
            if !self.indices.is_null() {
                self.indices.add(self.seen).write(outcome.unwrap_or(sys::FI_ADDR_NOTAVAIL));
            }
            if !self.errors.is_null() {
                self.errors.add(self.seen).write(outcome.err().map_or(0, Error::errno));
            }
        }
        self.seen += 1;
        self.inserted += c_int::from(outcome.is_ok());
    }
}

static AV_OPS: sys::fi_ops_av = sys::fi_ops_av {
    size: size_of::<sys::fi_ops_av>(),
    insert: Some(insert),
    insertsvc: Some(insert_service),
    insertsym: not_implemented(),
    remove: Some(remove),
    lookup: Some(lookup),
    straddr: Some(describe),
    av_set: not_implemented(),
    insert_auth_key: not_implemented(),
    lookup_auth_key: not_implemented(),
    set_user_id: not_implemented(),
};

entries!(
    pub(super) fn open(
        fid: *mut sys::fid_domain,
        attributes: *mut sys::fi_av_attr,
        opened: *mut *mut sys::fid_av,
        context: *mut c_void,
    ) -> c_int {
        let (domain, wanted, opened) = (Object::<DomainState>::of(fid), *input(attributes)?, output(opened)?);
        if !wanted.name.is_null() || wanted.flags & !sys::FI_SYMMETRIC != 0 {
            return Err(refuse(
                Error::NOT_IMPLEMENTED,
                "an AV can't be shared by name, asynchronous or given user ids",
            ));
        }
        if wanted.type_ > sys::FI_AV_TABLE {
            return Err(refuse(Error::INVALID, "the AV type is unknown"));
        }
        let vector = domain.domain.open_av()?;
        if wanted.type_ == sys::FI_AV_UNSPEC {
            (*attributes).type_ = sys::FI_AV_TABLE;
        }
        let fid = sys::fid_av { ops: table(&AV_OPS), ..Default::default() };
        *opened = Object::open(fid, AvState { vector }, &domain.claim, context);
        Ok(0)
    }

    fn insert(
        fid: *mut sys::fid_av,
        addresses: *const c_void,
        count: usize,
        indices: *mut FabricAddress,
        flags: u64,
        context: *mut c_void,
    ) -> c_int {
        let vector = &Object::<AvState>::of(fid).vector;
        let mut outcomes = Outcomes::new(indices, count, flags, context)?;
        // An application may have the indices written over the addresses.
        let addresses = array(addresses.cast::<u8>(), count * vector.address_len())?.to_vec();
        vector.insert(&addresses, &mut |outcome| outcomes.record(outcome));
        Ok(outcomes.inserted)
    }

    fn insert_service(
        fid: *mut sys::fid_av,
        node: *const c_char,
        service: *const c_char,
        index: *mut FabricAddress,
        flags: u64,
        context: *mut c_void,
    ) -> c_int {
        let vector = &Object::<AvState>::of(fid).vector;
        let mut outcomes = Outcomes::new(index, 1, flags, context)?;
        match vector.resolve(&text(node).unwrap_or_default(), &text(service).unwrap_or_default()) {
            Ok(address) => vector.insert(&address, &mut |outcome| outcomes.record(outcome)),
            Err(Error::NOT_IMPLEMENTED) => return Err(Error::NOT_IMPLEMENTED),
            Err(error) => outcomes.record(Err(error)),
        }
        Ok(outcomes.inserted)
    }

    // A bad index does not keep the others from being removed.
    fn remove(fid: *mut sys::fid_av, indices: *mut FabricAddress, count: usize, flags: u64) -> c_int {
        refuse_flags(flags, !0)?;
        let vector = &Object::<AvState>::of(fid).vector;
        let mut outcome = Ok(());
        for &index in array(indices, count)? {
            outcome = outcome.and(vector.remove(index));
        }
        outcome.map(|()| 0)
    }

    // Unlike `fi_getname`, this succeeds when it truncates.
    fn lookup(fid: *mut sys::fid_av, index: FabricAddress, target: *mut c_void, len: *mut usize) -> c_int {
        let address = Object::<AvState>::of(fid).vector.lookup(index)?;
        copy_bytes(&address, target, std::mem::replace(output(len)?, address.len()));
        Ok(0)
    }

    fn describe(fid: *mut sys::fid_av, address: *const c_void, target: *mut c_char, len: *mut usize) -> *const c_char {
        let vector = &Object::<AvState>::of(fid).vector;
        let description = vector.describe(array(address.cast(), vector.address_len())?);
        copy_text(&description, target, std::mem::replace(output(len)?, description.len() + 1));
        Ok(target.cast_const())
    }
);

//! The open fabrics and domains, which hints can point to.

use std::collections::BTreeMap;
use std::sync::{Mutex, OnceLock};

use fabric_sys as sys;

use crate::{Info, lock};

/// The names and threading level of each open fabric and domain. Hints may point to another
/// provider's object or to a closed one, so such a pointer is looked up and never dereferenced.
static OPEN: Mutex<BTreeMap<usize, Info>> = Mutex::new(BTreeMap::new());

/// An object's place in that list.
#[derive(Default)]
pub(super) struct Listing(OnceLock<usize>);

impl Listing {
    pub fn enter<F>(&self, fid: *mut F, info: Info) {
        lock(&OPEN).insert(*self.0.get_or_init(|| fid as usize), info);
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        self.0.get().map(|fid| lock(&OPEN).remove(fid));
    }
}

/// Narrows `hints` to the open fabric and domain that they point to, if any.
pub(crate) fn restrict_to_open_objects(hints: &mut Info, fabric: usize, domain: usize) -> Result<(), &'static str> {
    let open = lock(&OPEN);
    for fid in [fabric, domain].into_iter().filter(|&fid| fid != 0) {
        let object = open.get(&fid).ok_or("the open fabric or domain in the hints is not this provider's")?;
        for (wanted, name) in
            [(&mut hints.fabric_name, &object.fabric_name), (&mut hints.domain_name, &object.domain_name)]
        {
            if wanted.is_empty() {
                wanted.clone_from(name);
            } else if !name.is_empty() && !wanted.eq_ignore_ascii_case(name) {
                return Err("a name in the hints is not that of the open fabric or domain");
            }
        }
        match (object.threading, hints.threading) {
            (opened, sys::FI_THREAD_UNSPEC) => hints.threading = opened,
            (sys::FI_THREAD_UNSPEC | sys::FI_THREAD_SAFE, _) | (_, sys::FI_THREAD_DOMAIN) => {}
            (opened, wanted) if opened == wanted => {}
            _ => return Err("the open domain in the hints has a weaker threading level"),
        }
    }
    Ok(())
}

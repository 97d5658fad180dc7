//! The address vector. An idle address costs its bytes and an index; endpoints make peers on first use.

mod table;

use std::sync::{Arc, Weak};

use shim::{Error, FabricAddress, Result};

use crate::{Address, DomainState, Lock};
use table::Table;

/// Far above any job's size, and low enough that an index fits in 32 bits beside its sentinels.
const MAX_ADDRESSES: usize = 1 << 30;

/// An endpoint that is bound to an AV. It is called with no lock held.
pub trait AvObserver: Send + Sync {
    fn inserted(&self, av: &Av, indices: &[u32]);
    fn removed(&self, index: u32, address: &Address);
}

pub struct Av {
    domain: Arc<DomainState>,
    table: Lock<Table>,
    observers: Lock<Vec<Weak<dyn AvObserver>>>,
}

impl Av {
    pub(crate) fn new(domain: Arc<DomainState>) -> Self {
        let table = Lock::new(domain.threading(), Table::new(domain.adapter().address_len()));
        Self { table, observers: Lock::new(domain.threading(), Vec::new()), domain }
    }

    pub fn address(&self, index: FabricAddress) -> Result<Address> {
        let address = u32::try_from(index).ok().and_then(|index| self.table.lock().get(index).map(Address::new));
        address.ok_or_else(|| {
            log::warn!("fi_addr_t {index} is not in the address vector");
            Error::INVALID
        })
    }

    pub fn contains(&self, index: u32) -> bool {
        self.table.lock().get(index).is_some()
    }

    pub fn index_of(&self, address: &Address) -> Option<u32> {
        self.table.lock().find(address)
    }

    pub fn indices(&self) -> Vec<u32> {
        self.table.lock().indices().collect()
    }

    pub fn observe(&self, observer: Weak<dyn AvObserver>) {
        let mut observers = self.observers.lock();
        observers.retain(|observer| observer.strong_count() > 0);
        observers.push(observer);
    }

    fn observers(&self) -> Vec<Arc<dyn AvObserver>> {
        self.observers.lock().iter().filter_map(Weak::upgrade).collect()
    }

    fn insert_one(&self, bytes: &[u8]) -> Result<(u32, bool)> {
        let address = self.domain.adapter().parse_address(bytes)?;
        let mut table = self.table.lock();
        if table.len() >= MAX_ADDRESSES {
            log::warn!("an address vector holds at most {MAX_ADDRESSES} addresses");
            return Err(Error::NO_MEMORY);
        }
        Ok(table.insert(&address))
    }
}

impl shim::AddressVector for Av {
    fn address_len(&self) -> usize {
        self.domain.adapter().address_len()
    }

    fn insert(&self, addresses: &[u8], outcome: &mut dyn FnMut(Result<FabricAddress>)) {
        /// Observers hear of this many at a time, so that a large insertion needs no list of its own size.
        const BATCH: usize = 256;
        let observers = self.observers();
        for batch in addresses.chunks(BATCH * self.address_len()) {
            let mut added = arrayvec::ArrayVec::<u32, BATCH>::new();
            for bytes in batch.chunks_exact(self.address_len()) {
                let inserted = self.insert_one(bytes);
                added.extend(inserted.ok().and_then(|(index, is_new)| is_new.then_some(index)));
                outcome(inserted.map(|(index, _)| index.into()));
            }
            observers.iter().for_each(|observer| observer.inserted(self, &added));
        }
    }

    fn resolve(&self, node: &str, service: &str) -> Result<Vec<u8>> {
        Ok(self.domain.adapter().resolve_address(node, service)?.to_vec())
    }

    fn remove(&self, index: FabricAddress) -> Result<()> {
        let address = self.address(index)?;
        let index = index as u32;
        let is_gone = {
            let mut table = self.table.lock();
            table.get(index).is_some() && table.remove(index)
        };
        if is_gone {
            self.observers().iter().for_each(|observer| observer.removed(index, &address));
        }
        Ok(())
    }

    fn lookup(&self, index: FabricAddress) -> Result<Vec<u8>> {
        Ok(self.address(index)?.to_vec())
    }

    fn describe(&self, address: &[u8]) -> String {
        self.domain.adapter().describe_address(address)
    }
}

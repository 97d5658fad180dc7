//! The bridge between libfabric's C tables and Rust traits.

mod api;
mod entry;
mod events;
mod fid;
mod getinfo;
mod info;
mod logger;
#[doc(hidden)]
pub mod plugin;
mod settings;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use api::*;
pub use entry::barrier;
pub use events::EventSink;
#[doc(hidden)]
pub use fabric_sys as sys;
pub use fid::{EndpointHandle, completion_queue, endpoint, memory_region};
pub use settings::{AnySetting, Setting, SettingValue};

/// A panic that the barrier caught must not make the object unusable.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

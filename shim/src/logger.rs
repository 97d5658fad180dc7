//! Sends the `log` crate's records to `fi_log`, so that `FI_LOG_LEVEL` governs them.

use std::ffi::{CString, c_int};

use fabric_sys as sys;
use log::{Level, Log, Metadata, Record};

use crate::plugin::Plugin;

fn core_level(level: Level) -> sys::fi_log_level {
    match level {
        Level::Error | Level::Warn => sys::FI_LOG_WARN,
        Level::Info => sys::FI_LOG_INFO,
        Level::Debug | Level::Trace => sys::FI_LOG_DEBUG,
    }
}

fn c_text(text: &str) -> CString {
    CString::new(text.replace('\0', " ")).unwrap_or_default()
}

impl Log for Plugin {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        // SAFETY: the provider structure lives for ever.
        unsafe { (self.library.fi_log_enabled)(self.as_ptr(), core_level(metadata.level()), sys::FI_LOG_CORE) != 0 }
    }

    fn log(&self, record: &Record<'_>) {
        if !self.enabled(record.metadata()) {
            return;
        }
        let (place, text) = (c_text(record.target()), c_text(&record.args().to_string()));
        let (level, line) = (core_level(record.level()), record.line().unwrap_or(0) as c_int);
        let log = self.library.fi_log;
        // SAFETY: the format takes one string, so the record's text is never read as a format.
        unsafe { log(self.as_ptr(), level, sys::FI_LOG_CORE, place.as_ptr(), line, c"%s\n".as_ptr(), text.as_ptr()) };
    }

    fn flush(&self) {}
}

/// The logger and the panic hook belong to this library's own copy of the Rust runtime.
pub(crate) fn install(plugin: &'static Plugin) {
    if log::set_logger(plugin).is_ok() {
        // An application may import a logger later, so the core decides on each record.
        log::set_max_level(log::LevelFilter::Debug);
        std::panic::set_hook(Box::new(|panic| log::error!("internal error, please report it: {panic}")));
    }
}

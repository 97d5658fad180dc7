//! Settings, read as people type them.

use std::borrow::Cow;
use std::ffi::{CString, c_char};
use std::marker::PhantomData;

use fabric_sys as sys;
use rustix::path::Arg;

use crate::{Error, Result, entry, plugin};

/// A type that a setting can have.
pub trait SettingValue: Sized {
    /// What a good value looks like, to end the sentence "it must be ...".
    const EXPECTED: &'static str;
    /// `text` is trimmed and not empty.
    fn parse(text: &str) -> Option<Self>;
}

impl SettingValue for bool {
    const EXPECTED: &'static str = "1, yes, on or true, or 0, no, off or false";

    fn parse(text: &str) -> Option<Self> {
        match text.to_ascii_lowercase().as_str() {
            "yes" | "y" | "on" | "true" => Some(true),
            "no" | "n" | "off" | "false" => Some(false),
            number => parse_number(number).map(|number| number != 0),
        }
    }
}

impl SettingValue for String {
    const EXPECTED: &'static str = "text";

    fn parse(text: &str) -> Option<Self> {
        Some(text.to_owned())
    }
}

/// Decimal with an optional binary unit, or hexadecimal.
fn parse_number(text: &str) -> Option<i128> {
    let text = text.to_ascii_lowercase();
    if let Some(digits) = text.strip_prefix("0x") {
        return u64::from_str_radix(digits, 16).ok().map(i128::from);
    }
    let (digits, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let shift = match unit {
        "" | "b" => 0,
        "k" | "kb" | "kib" => 10,
        "m" | "mb" | "mib" => 20,
        "g" | "gb" | "gib" => 30,
        "t" | "tb" | "tib" => 40,
        _ => return None,
    };
    digits.trim_end().parse::<i128>().ok()?.checked_mul(1 << shift)
}

macro_rules! numbers {
    ($($number:ty: $expected:literal,)*) => {$(
        impl SettingValue for $number {
            const EXPECTED: &'static str = $expected;

            fn parse(text: &str) -> Option<Self> {
                parse_number(text)?.try_into().ok()
            }
        }
    )*};
}

numbers! {
    u8: "a number from 0 to 255",
    u32: "a number from 0 to 4294967295",
    usize: "a number or a size, such as 4096, 64K or 1 GiB",
}

/// An environment variable. It is read afresh each time, and an empty one counts as unset.
pub struct Setting<T> {
    name: &'static str,
    /// `None` for a variable that the core defines.
    help: Option<&'static str>,
    value: PhantomData<fn() -> T>,
}

impl<T: SettingValue> Setting<T> {
    /// `FI_<PROVIDER>_<NAME>`. It must be among [`crate::Provider::settings`].
    pub const fn new(name: &'static str, help: &'static str) -> Self {
        Self { name, help: Some(help), value: PhantomData }
    }

    /// `FI_<NAME>`, one of the core's own variables, such as `mr_cache_max_size`.
    pub const fn core(name: &'static str) -> Self {
        Self { name, help: None, value: PhantomData }
    }

    /// The variable's full name.
    pub fn variable(&self) -> String {
        let provider = plugin::loaded().filter(|_| self.help.is_some());
        let prefix = provider.map(|plugin| format!("{}_", plugin.name())).unwrap_or_default();
        format!("FI_{prefix}{}", self.name).to_ascii_uppercase()
    }

    /// A bad value is named in a warning, and counts as unset.
    pub fn get(&self) -> Option<T> {
        self.try_get().unwrap_or_default()
    }

    /// For a setting whose default would be the wrong answer to a bad value.
    pub fn try_get(&self) -> Result<Option<T>> {
        let Some(text) = self.text().filter(|text| !text.trim().is_empty()) else { return Ok(None) };
        let value = T::parse(text.trim()).ok_or(Error::INVALID);
        value.map(Some).inspect_err(|_| log::warn!("{} is {text:?}, but it must be {}", self.variable(), T::EXPECTED))
    }

    fn text(&self) -> Option<String> {
        let (Some(plugin), Some(_)) = (plugin::loaded(), self.help) else {
            return std::env::var_os(self.variable()).map(|text| text.to_string_lossy().into_owned());
        };
        // The core also consults libfabric.conf.
        let mut text: *const c_char = std::ptr::null();
        // SAFETY: every setting is defined as a string, so the core stores one pointer to a C string.
        unsafe {
            let (get, answer) = (plugin.library.fi_param_get, (&raw mut text).cast());
            self.name.into_with_c_str(|name| Ok(get(plugin.as_ptr(), name.as_ptr(), answer))).ok()?;
            entry::text(text).map(Cow::into_owned)
        }
    }
}

/// A [`Setting`] of any type.
pub trait AnySetting: Sync {
    /// Its name and help, unless it is the core's.
    fn definition(&self) -> Option<(&'static str, &'static str)>;
}

impl<T> AnySetting for Setting<T> {
    fn definition(&self) -> Option<(&'static str, &'static str)> {
        Some((self.name, self.help?))
    }
}

/// All are strings to the core, which would read "yes" or "64K" as a wrong number.
pub(crate) fn define(plugin: &plugin::Plugin) {
    for (name, help) in plugin.provider.settings().iter().filter_map(|setting| setting.definition()) {
        let (Ok(name), Ok(help)) = (CString::new(name), CString::new(help)) else { continue };
        let define = plugin.library.fi_param_define;
        // SAFETY: the format takes one string, and the core copies both.
        unsafe { define(plugin.as_ptr(), name.as_ptr(), sys::FI_PARAM_STRING, c"%s".as_ptr(), help.as_ptr()) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn switches_take_any_usual_spelling() {
        for text in ["1", "YES", "On", "true", "2"] {
            assert_eq!(bool::parse(text), Some(true), "{text}");
        }
        for text in ["0", "No", "OFF", "False"] {
            assert_eq!(bool::parse(text), Some(false), "{text}");
        }
        assert_eq!(bool::parse("maybe"), None);
    }

    #[test]
    fn sizes_take_units_and_refuse_what_does_not_fit() {
        for (text, size) in [("4096", 4096), ("64k", 65536), ("1 MiB", 1 << 20), ("2GB", 2 << 30), ("0x1F", 31)] {
            assert_eq!(usize::parse(text), Some(size), "{text}");
        }
        for text in ["-1", "1.5M", "12 apples", "k", "99999999999999999999T"] {
            assert_eq!(usize::parse(text), None, "{text}");
        }
        assert_eq!((u8::parse("255"), u8::parse("256")), (Some(255), None));
    }
}

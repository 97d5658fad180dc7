//! The format of our lists: a heading at the margin, its entries indented beneath it, and `#` comments.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use regex_lite::Regex;

use crate::places;
use crate::route::Route;

pub struct Section {
    pub heading: String,
    pub entries: Vec<String>,
}

pub fn parse(text: &str) -> Result<Vec<Section>> {
    let mut sections: Vec<Section> = Vec::new();
    for line in text.lines() {
        let content = line.trim();
        if content.is_empty() || content.starts_with('#') {
            continue;
        }
        if line.starts_with(char::is_whitespace) {
            let section = sections.last_mut().with_context(|| format!("'{content}' has no heading"))?;
            section.entries.push(content.into());
        } else {
            sections.push(Section { heading: content.into(), entries: Vec::new() });
        }
    }
    Ok(sections)
}

pub fn read(path: &Path) -> Result<String> {
    fs::read_to_string(path).with_context(|| format!("reading {}", path.display()))
}

/// The entries of `fabtests/lists/NAME.txt` whose heading names the route.
pub fn entries_for(name: &str, route: &Route) -> Result<Vec<String>> {
    let mut entries = Vec::new();
    for section in parse(&read(&places::checkout().join(format!("fabtests/lists/{name}.txt")))?)? {
        if route.is_named_by(&whole(&section.heading)?) {
            entries.extend(section.entries);
        }
    }
    Ok(entries)
}

/// A regular expression that must match a whole name.
pub fn whole(pattern: &str) -> Result<Regex> {
    Regex::new(&format!("^(?:{pattern})$")).with_context(|| format!("in the pattern '{pattern}'"))
}

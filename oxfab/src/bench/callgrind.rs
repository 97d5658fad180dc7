//! Runs a worker under callgrind, and reads the profiles that it dumps.

use std::ffi::OsString;
use std::fs;

use anyhow::{Context, Result};
use tempfile::TempDir;

use super::meter::{DUMP_FUNCTION, PHASE_FUNCTIONS, ZERO_FUNCTION};
use super::report::Figure;

const DRIVERS: [&str; 4] = ["libibverbs", "libefa.so", "libmlx5", "librxe"];
const ALLOCATORS: [&str; 6] = ["malloc", "calloc", "realloc", "memalign", "posix_memalign", "aligned_alloc"];

pub struct Profiles {
    directory: TempDir,
    dumped: usize,
}

impl Profiles {
    pub fn new() -> Result<Self> {
        Ok(Self { directory: TempDir::new()?, dumped: 0 })
    }

    pub fn command(&self) -> Vec<OsString> {
        let fixed = "valgrind --quiet --tool=callgrind --fair-sched=yes --vgdb=no --compress-strings=no --compress-pos=no \
                     --collect-atstart=no --toggle-collect=oxfab_phase_*";
        let mut words: Vec<OsString> = fixed.split(' ').map(Into::into).collect();
        let directory = self.directory.path().display();
        words.push(format!("--zero-before={ZERO_FUNCTION}").into());
        words.push(format!("--dump-after={DUMP_FUNCTION}").into());
        words.push(format!("--callgrind-out-file={directory}/profile").into());
        words.push(format!("--log-file={directory}/log").into());
        words
    }

    /// What valgrind had to say, such as where the worker crashed.
    pub fn log(&self) -> String {
        fs::read_to_string(self.directory.path().join("log")).unwrap_or_default()
    }

    /// The profile of the latest sample.
    pub fn take(&mut self) -> Result<String> {
        self.dumped += 1;
        let path = self.directory.path().join(format!("profile.{}", self.dumped));
        let profile = fs::read_to_string(path).context("reading callgrind's profile")?;
        // callgrind_annotate mistakes a call that was already under way for its caller's own cost.
        Ok(profile.replace("\ncalls=0 ", "\ncalls=1 "))
    }
}

/// Reads the format that valgrind's manual gives under "Callgrind Format Specification".
pub fn figure(profile: &str, operations: usize) -> Figure {
    let is_driver = |object: &str| DRIVERS.iter().any(|driver| object.contains(driver));
    let first_number = |text: &str| text.split(' ').next().and_then(|n| n.parse().ok()).unwrap_or(0.0);
    let (mut phases, mut driver, mut allocations) = ([0.0; 4], 0.0, 0.0);
    let (mut object, mut phase) = ("", None);
    // These describe the call whose inclusive cost is on the next cost line.
    let (mut called_object, mut called_function, mut allocator_calls) = (None, "", 0.0);
    for line in profile.lines() {
        match line.split_once('=') {
            Some(("ob", name)) => object = name,
            Some(("fn", name)) => phase = PHASE_FUNCTIONS.iter().position(|marker| *marker == name),
            Some(("cob", name)) => called_object = Some(name),
            Some(("cfn", name)) => called_function = name,
            Some(("calls", count)) if ALLOCATORS.contains(&called_function) => allocator_calls = first_number(count),
            None if line.starts_with(|c: char| c.is_ascii_digit()) => {
                let cost = line.split_once(' ').map_or(0.0, |(_, costs)| first_number(costs));
                // Calls are counted even off the meter, where they have no cost.
                if cost > 0.0 {
                    allocations += allocator_calls;
                }
                allocator_calls = 0.0;
                if let Some(phase) = phase {
                    phases[phase] += cost;
                }
                if called_object.take().is_some_and(is_driver) && !is_driver(object) {
                    driver += cost;
                }
            }
            _ => {}
        }
    }
    let each = |total: f64| total / operations as f64;
    Figure { driver: Some(each(driver)), allocations: Some(each(allocations)), ..Figure::of_phases(phases.map(each)) }
}

#[cfg(test)]
mod tests {
    #[test]
    fn phases_are_inclusive_and_the_driver_is_counted_once() {
        let profile = "ob=/bin/oxfab\nfn=oxfab_phase_send_cq\n0 4\ncob=/lib/libefa_fi.so\ncfn=poll\ncalls=1 0\n0 96\n\
                       ob=/lib/libefa_fi.so\nfn=poll\n0 50\ncob=/lib/libibverbs.so.1\ncfn=next\ncalls=2 0\n0 40\n\
                       cob=/lib/libc.so.6\ncfn=malloc\ncalls=1 0\n0 6\n\
                       ob=/lib/libibverbs.so.1\nfn=next\n0 10\ncob=/lib/libefa.so.1\ncfn=inner\ncalls=2 0\n0 30\n";
        let figure = super::figure(profile, 2);
        assert_eq!(figure.phases, Some([0.0, 50.0, 0.0, 0.0]));
        assert_eq!((figure.driver, figure.allocations), (Some(20.0), Some(0.5)));
    }
}

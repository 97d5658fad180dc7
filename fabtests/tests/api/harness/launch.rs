//! Runs a scenario again in a child process, under softnic and with our providers.

use std::env;
use std::ffi::{CString, c_char, c_int};
use std::io::{Read, Seek};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

const LINK_VARIABLE: &str = "OXFAB_TEST_LINK";
const NAME_VARIABLE: &str = "OXFAB_TEST_NAME";
pub const STOCK_VARIABLE: &str = "OXFAB_TEST_STOCK";

static DEADLINE_SECONDS: AtomicU64 = AtomicU64::new(0);

/// How long any one wait may take.
pub fn deadline() -> Duration {
    Duration::from_secs(DEADLINE_SECONDS.load(Relaxed))
}

/// The whole scenario, from now, may take four times as long.
pub fn set_deadline(deadline: Duration) {
    DEADLINE_SECONDS.store(deadline.as_secs(), Relaxed);
    // SAFETY: alarm has no preconditions.
    unsafe { libc::alarm(4 * deadline.as_secs() as u32) };
}

/// Makes a test of each scenario function on each link named, or on every link.
macro_rules! scenarios {
    ($($scenario:ident),+ $(,)?) => {
        scenarios!([srd, srd_no_rdma, local, rc]: $($scenario),+);
    };
    ($links:tt: $($scenario:ident),+ $(,)?) => {
        $(scenarios!(@one $scenario $links);)+
    };
    (@one $scenario:ident [$($link:ident),+]) => {
        mod $scenario {$(
            #[test]
            fn $link() {
                crate::harness::run(module_path!(), stringify!($link), super::$scenario);
            }
        )+}
    };
}

/// softnic's options (none for no device) and the settings, for each link.
fn recipe(link: &str) -> (&'static str, &'static [(&'static str, &'static str)]) {
    const CARD_ONLY: (&str, &str) = ("FI_EFA_ENABLE_SHM_TRANSFER", "0");
    match link {
        "srd" => ("--generation 2 --reorder 7", &[CARD_ONLY]),
        "srd_no_rdma" => ("--generation 0 --reorder 11 --poll", &[CARD_ONLY]),
        "srd_in_order" => ("--generation 2 --in-order", &[CARD_ONLY]),
        "srd_scrambled" => ("--generation 2 --scramble", &[CARD_ONLY]),
        "srd_few_pages" => ("--max-pages 16384", &[CARD_ONLY]),
        "two_cards" => ("--devices 2 --reorder 17", &[CARD_ONLY]),
        "card_and_host" => ("--generation 2 --reorder 13", &[]),
        "local" => ("", &[("FI_EFA_IFACE", "local")]),
        _ if link.starts_with("efa") => crate::efa::recipe(link),
        _ if link.starts_with("rc") => crate::verbs::recipe(link),
        _ => panic!("no link is called {link}"),
    }
}

/// The link that this scenario is running on.
pub fn link() -> String {
    env::var(LINK_VARIABLE).expect("called from a scenario")
}

pub fn is_stock() -> bool {
    env::var_os(STOCK_VARIABLE).is_some()
}

pub fn build_directory() -> &'static Path {
    Path::new(env!("CARGO_BIN_EXE_fabtests")).parent().unwrap()
}

/// The words that put a command under softnic.
pub fn softnic(options: &str) -> Vec<String> {
    let program = build_directory().join("softnic").display().to_string();
    [program].into_iter().chain(options.split(' ').map(String::from)).collect()
}

/// Runs the current test again, behind the words of `prefix`.
pub fn rerun(prefix: Vec<String>) -> Command {
    test_command(prefix, &env::var(NAME_VARIABLE).unwrap())
}

fn test_command(mut words: Vec<String>, name: &str) -> Command {
    words.extend(env::var("OXFAB_TEST_UNDER").unwrap_or_default().split_whitespace().map(String::from));
    words.push(env::current_exe().unwrap().display().to_string());
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).args(["--exact", name, "--nocapture", "--include-ignored"]);
    command.env(NAME_VARIABLE, name);
    command
}

pub fn run(module: &str, link: &str, scenario: fn()) {
    if env::var_os(LINK_VARIABLE).is_some() {
        set_deadline(Duration::from_secs(env::var("OXFAB_TEST_DEADLINE").map_or(20, |text| text.parse().unwrap())));
        scenario();
        return super::check_guards();
    }
    let (options, settings) = recipe(link);
    // A fabric of its own keeps a test's stray packets from any other.
    let fabric = format!("test-{}-{}", std::process::id(), rustix::thread::gettid().as_raw_nonzero());
    let prefix = if options.is_empty() { Vec::new() } else { softnic(&format!("{options} --fabric {fabric}")) };
    let (_, module) = module.split_once("::").unwrap();
    let mut command = test_command(prefix, &format!("{module}::{link}"));
    command.env(LINK_VARIABLE, link).envs(settings.iter().copied()).env_remove("FI_PROVIDER");
    if is_stock() {
        command.env_remove("FI_PROVIDER_PATH");
    } else {
        command.env("FI_PROVIDER_PATH", build_directory());
    }
    let mut log = tempfile::tempfile().unwrap();
    command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log.try_clone().unwrap());
    let status = command.status().expect("softnic is built: run cargo build --release");
    let mut output = Vec::new();
    log.rewind().and_then(|()| log.read_to_end(&mut output)).unwrap();
    let output = String::from_utf8_lossy(&output);
    assert!(status.success() && output.contains("1 passed"), "{status}\n{output}");
}

/// Gives softnic one of its `--fail` rules for this process, or `clear`.
pub fn inject_fault(rule: &str) {
    let rule = CString::new(rule).unwrap();
    // SAFETY: this is the type of softnic's function, which takes a C string.
    let status = unsafe {
        let address = libc::dlsym(libc::RTLD_DEFAULT, c"softnic_fail".as_ptr());
        let fail: Option<unsafe extern "C" fn(*const c_char) -> c_int> = std::mem::transmute(address);
        fail.expect("the scenario runs under softnic")(rule.as_ptr())
    };
    assert_eq!(status, 0);
}

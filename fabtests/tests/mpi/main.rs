//! Unchanged MPI libraries on our providers, through `scripts/mpi-job`, which also proves whose
//! provider each rank used. They need `cargo build --release` and a stack: see `scripts/stack`.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, Mutex, PoisonError};
use std::{env, fs};

use tempfile::TempDir;

const ROUTES: [&str; 5] = ["efa", "efa-srd", "efa-local", "verbs", "verbs-rc"];

static STACK: LazyLock<String> = LazyLock::new(|| env::var("OXFAB_STACK").unwrap_or("old".into()));

fn checkout(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

fn on_stack(stack: &str) -> Command {
    let mut command = Command::new(checkout("scripts/stack"));
    command.arg(stack);
    command
}

/// Runs one command at a time, since each job polls on every CPU. Gives its standard output.
fn succeed(command: &mut Command) -> String {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let output = command.output().unwrap();
    let [out, errors] = [output.stdout, output.stderr].map(String::from_utf8_lossy_owned);
    assert!(output.status.success(), "{command:?}\n{out}\n{errors}");
    out
}

fn job(stack: &str, route: &str, ranks: u32) -> Command {
    let mut command = on_stack(stack);
    command.arg(checkout("scripts/mpi-job")).args([route, &ranks.to_string()]);
    command
}

/// check.c, compiled for one stack's MPI.
struct Check<'a> {
    stack: &'a str,
    directory: TempDir,
}

impl<'a> Check<'a> {
    fn new(stack: &'a str) -> Self {
        let directory = TempDir::new().unwrap();
        let mut compiler = on_stack(stack);
        compiler.args(["mpicc", "-O1", "-pthread", "-o", "check"]).arg(checkout("fabtests/tests/mpi/check.c"));
        succeed(compiler.current_dir(&directory));
        Self { stack, directory }
    }

    fn run(&self, route: &str, ranks: u32, change: impl FnOnce(&mut Command) -> &mut Command) {
        let mut command = job(self.stack, route, ranks);
        let output = succeed(change(command.arg(self.directory.path().join("check"))));
        assert!(output.contains("all checks passed"), "{command:?}\n{output}");
    }
}

/// The stock provider of libfabric 1.17 predates the protocol that 2.0 promises to keep.
fn mixed_route() -> Option<&'static str> {
    (*STACK != "old").then_some("efa-mixed")
}

#[test]
fn open_mpi_runs_on_each_provider() {
    let check = Check::new(&STACK);
    check.run("efa", 4, |job| job);
    check.run("verbs", 4, |job| job);
    check.run("efa-local", 2, |job| job.arg("threads"));
    mixed_route().into_iter().for_each(|route| check.run(route, 2, |job| job));
}

#[test]
#[ignore = "a minute"]
fn open_mpi_runs_eight_ranks_and_threads_on_every_route() {
    let check = Check::new(&STACK);
    for route in ROUTES.into_iter().chain(mixed_route()) {
        check.run(route, 8, |job| job);
        check.run(route, 3, |job| job.arg("threads"));
    }
}

/// The lines of hpcc's example input for a 2 x 2 grid, with a smaller matrix.
fn hpcc_input() -> String {
    let example = fs::read_to_string("/usr/share/doc/hpcc/examples/_hpccinf.txt").expect("hpcc is installed");
    let lines = example.lines().map(|line| if line.split_whitespace().eq(["1000", "Ns"]) { "256 Ns" } else { line });
    lines.map(|line| format!("{line}\n")).collect()
}

#[test]
#[ignore = "minutes"]
fn hpcc_verifies_its_results_on_every_route() {
    for route in ROUTES.into_iter().chain(mixed_route()) {
        let directory = TempDir::new().unwrap();
        fs::write(directory.path().join("hpccinf.txt"), hpcc_input()).unwrap();
        succeed(job(&STACK, route, 4).arg("hpcc").current_dir(&directory).env("MPI_JOB_SECONDS", "300"));
        let report = fs::read_to_string(directory.path().join("hpccoutf.txt")).unwrap();
        for line in ["Success=1", "MPIRandomAccess_Errors=0", "MPIRandomAccess_LCG_Errors=0"] {
            assert!(report.lines().any(|found| found == line), "{route}: no {line} in\n{report}");
        }
        assert!(!report.contains("FAILED"), "{route}\n{report}");
    }
}

#[test]
#[ignore = "a minute"]
fn mpich_runs_on_every_route_with_and_without_its_shared_memory() {
    if *STACK == "old" {
        return;
    }
    succeed(Command::new(checkout("scripts/setup")).arg("mpich"));
    let check = Check::new("mpich");
    for shared_memory in ["0", "1"] {
        for route in ROUTES {
            check.run(route, 8, |job| job.env("MPI_JOB_SHARED_MEMORY", shared_memory));
            check.run(route, 3, |job| job.env("MPI_JOB_SHARED_MEMORY", shared_memory).arg("threads"));
        }
        check.run("efa-mixed", 4, |job| job.env("MPI_JOB_SHARED_MEMORY", shared_memory));
    }
}

//! The tool as an operator runs it. Needs the providers and softnic: run `cargo build --release` first.

use std::path::Path;
use std::process::{Command, Output};

use serde_json::Value;

const OXFAB: &str = env!("CARGO_BIN_EXE_oxfab");

fn build_directory() -> &'static Path {
    Path::new(OXFAB).parent().unwrap()
}

/// Runs the doctor under softnic, and gives its exit status and findings.
fn doctor(softnic: &str, settings: &[(&str, &str)]) -> (bool, Vec<Value>) {
    let mut command = Command::new(build_directory().join("softnic"));
    command.args(softnic.split(' ')).args([OXFAB, "doctor", "--json"]);
    command.env("FI_PROVIDER_PATH", build_directory()).env_remove("FI_PROVIDER").envs(settings.iter().copied());
    let output = command.output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    assert_eq!(report["transfers_work"], output.status.success());
    (output.status.success(), report["findings"].as_array().unwrap().clone())
}

#[track_caller]
fn assert_finding(findings: &[Value], level: &str, text: &str) {
    let found = findings.iter().any(|finding| finding["level"] == level && finding.to_string().contains(text));
    assert!(found, "no {level} with '{text}' in {findings:#?}");
}

#[test]
fn the_doctor_passes_a_working_card_and_warns_of_bad_settings() {
    let settings = [("FI_EFA_IFCAE", "efa_0"), ("FI_EFA_TX_SIZE", "plenty")];
    let (works, findings) = doctor("--generation 1", &settings);
    assert!(works, "{findings:#?}");
    assert_finding(&findings, "ok", "RDMA read: yes, RDMA write: no");
    assert_finding(&findings, "ok", "oxfab efa efa_0-rdm, through the card");
    assert_finding(&findings, "warning", "did you mean FI_EFA_IFACE?");
    assert_finding(&findings, "warning", "FI_EFA_TX_SIZE is");
}

#[test]
fn the_doctor_fails_a_card_that_reaches_no_one() {
    let (works, findings) = doctor("--fail before,every=1,status=15", &[]);
    assert!(!works);
    assert_finding(&findings, "failure", "security group");
}

fn bench(arguments: &[&str]) -> Output {
    Command::new(OXFAB).arg("bench").args(arguments).output().unwrap()
}

#[test]
fn the_benchmark_measures_and_draws_both_sides() {
    let directory = tempfile::tempdir().unwrap();
    let [json, svg] = ["run.json", "run.svg"].map(|name| directory.path().join(name).display().to_string());
    let output = bench(&["sweep/local/tsend/8", "--samples", "1", "--json", &json, "--svg", &svg]);
    assert!(output.status.success(), "{output:?}");
    let report: Value = serde_json::from_slice(&std::fs::read(json).unwrap()).unwrap();
    let rows = report["rows"].as_array().unwrap();
    assert_eq!(rows.iter().map(|row| &row["metric"]).collect::<Vec<_>>(), ["instructions", "time"]);
    assert!(rows.iter().all(|row| ["ours", "stock"].iter().all(|side| row[side]["total"].as_f64() > Some(0.0))));
    assert_eq!(std::fs::read_to_string(svg).unwrap().matches("sweep/local/tsend/8").count(), 2);
}

#[test]
fn the_steady_state_allocates_nothing() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let json = file.path().to_str().unwrap();
    let output = bench(&["cost/srd/tsend,tinject", "--side", "ours", "--metric", "instructions", "--json", json]);
    assert!(output.status.success(), "{output:?}");
    let report: Value = serde_json::from_reader(file).unwrap();
    let rows = report["rows"].as_array().unwrap();
    assert!(rows.len() == 4 && rows.iter().all(|row| row["ours"]["allocations"] == 0.0), "{rows:#?}");
}

#[test]
fn the_benchmark_refuses_to_credit_stock_to_us() {
    let empty = tempfile::tempdir().unwrap();
    let output = bench(&["memory/srd/endpoint", "--side", "ours", "--providers", empty.path().to_str().unwrap()]);
    assert!(!output.status.success());
    assert!(!bench(&["no/such/case"]).status.success());
}

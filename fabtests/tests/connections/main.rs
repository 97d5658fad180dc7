//! verbs MSG and DGRAM endpoints on the kernel's Soft-RoCE, through libfabric's C API.
//!
//! A boot takes seconds, so each test starts one guest and runs itself again inside.
//! `OXFAB_TEST_ONLY=NAME` picks scenarios by a part of their names.

mod cost;
mod host;
mod lifetime;
mod mlx5;
mod transfers;

use std::env;
use std::path::Path;
use std::process::Command;

const IN_GUEST: &str = "OXFAB_TEST_IN_GUEST";

fn build_directory() -> &'static Path {
    Path::new(env!("CARGO_BIN_EXE_fabtests")).parent().unwrap()
}

/// True inside the guest. Outside, it runs `test` there and checks that it passed.
fn is_in_guest(test: &str) -> bool {
    if env::var_os(IN_GUEST).is_some() {
        return true;
    }
    let this = env::current_exe().unwrap();
    let output = Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("../scripts/rxe-guest"))
        .arg(&this)
        .args(["--exact", test, "--nocapture", "--include-ignored"])
        .envs([(IN_GUEST, "1"), ("RXE_TIMEOUT", "900")])
        .env("FI_PROVIDER_PATH", build_directory())
        .env_remove("FI_PROVIDER")
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    println!("{}", text.replace("test result", "in the guest"));
    assert!(output.status.success() && text.contains("1 passed"), "{}", output.status);
    false
}

macro_rules! named {
    ($($scenario:path),* $(,)?) => { [$((stringify!($scenario), $scenario as fn())),*] };
}

#[test]
fn on_soft_roce() {
    if env::var_os(IN_GUEST).is_none() {
        mlx5::build_stand_in();
    }
    if !is_in_guest("on_soft_roce") {
        return;
    } else if mlx5::is_standing_in() {
        return run(&named![
            mlx5::only_gpu_domains_keep_messages_out_of_completions,
            mlx5::every_depth_that_is_offered_is_granted,
            mlx5::closing_waits_for_the_last_shared_receive,
            mlx5::both_ends_retry_as_often_as_they_can,
            mlx5::gpu_operands_need_no_call_once_that_is_forbidden,
        ]);
    }
    let scenarios = named![
        lifetime::a_wildcard_listener_names_the_port_of_each_request,
        lifetime::a_refused_name_leaves_the_old_one,
        lifetime::refusals_are_errors_with_the_peers_data,
        lifetime::both_sides_hear_of_a_shutdown,
        lifetime::closing_cancels_what_is_posted,
        lifetime::a_closed_fid_lasts_until_its_completions_are_read,
        lifetime::a_fault_ends_the_connection,
        lifetime::the_traffic_class_is_on_the_wire,
        transfers::vectors_and_empty_operations,
        transfers::atomics,
        transfers::bad_operations_are_refused,
        transfers::many_connections_lose_no_completion,
        transfers::a_shared_context_serves_several_cqs,
        transfers::datagrams_need_no_prefix,
    ];
    run(&scenarios);
    let mut again = Command::new(env::current_exe().unwrap());
    assert!(again.args(env::args_os().skip(1)).env("LD_PRELOAD", mlx5::STAND_IN).status().unwrap().success());
}

fn run(scenarios: &[(&str, fn())]) {
    let only = env::var("OXFAB_TEST_ONLY").unwrap_or_default();
    let chosen = scenarios.iter().copied().filter(|(name, _)| name.contains(&only));
    let failed: Vec<_> =
        chosen.filter(|(_, run)| std::panic::catch_unwind(run).is_err()).map(|(name, _)| name).collect();
    assert_eq!(failed, [""; 0]);
}

#[test]
#[ignore = "runs callgrind in the guest"]
fn cost_beside_stock() {
    if is_in_guest("cost_beside_stock") {
        cost::compare();
    }
}

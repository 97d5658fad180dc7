//! Runs the processes of one case, inside the route's surroundings.

mod arguments;
mod process;

use std::fs::{self, File};
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;

use self::arguments::Meeting;
use self::process::Process;
use crate::case::{Case, Shape};
use crate::outcome::{Outcome, Report, describe, maker_in_log};
use crate::route::Route;
use crate::{Options, places};

const POLL: Duration = Duration::from_millis(20);
/// Most of the second for which a client sleeps once it has connected.
const NAP: Duration = Duration::from_millis(900);
/// How long a process may outlive a peer that failed; it is often waiting for that peer.
const GRACE: Duration = Duration::from_secs(2);
/// The wait for a server that has opened its fabric but shows no listener.
const SETTLE: Duration = Duration::from_secs(3);

pub fn run(route: &Route, case: &Case, options: &Options) -> Result<Report> {
    let scratch = tempfile::tempdir()?;
    let meeting = Meeting::new(route, case, scratch.path())?;

    let mut turn = matches!(case.shape, Shape::Ranks | Shape::Ubertest).then(take_turn).transpose()?;
    let mut started = Instant::now();
    let mut processes: Vec<Process> = Vec::new();
    for rank in 0..meeting.processes() {
        if rank == 1 && !await_server(&mut processes[0], &meeting)? {
            break;
        }
        processes.push(Process::start(route, rank, &meeting.arguments(rank), scratch.path(), options)?);
    }
    if let [_, client] = &mut processes[..]
        && naps_first(case, &meeting)
    {
        sleep(NAP);
        turn = Some(client.suspended(take_turn)?);
        started = Instant::now();
        processes.iter_mut().for_each(|process| process.deadline = started + Duration::from_secs(options.timeout));
    }
    await_all(&mut processes, case.shape)?;
    drop(turn);

    let mut statuses: Vec<_> = processes.iter().map(|process| process.status).collect();
    statuses.resize(meeting.processes(), None);
    let mut outcome = Outcome::of(case.shape, &statuses);
    let mut transcript = String::new();
    for process in &processes {
        let log = process.log()?;
        transcript += &format!("-- {}: {}\n", process.title, describe(process.status));
        transcript += &excerpt(&log, options.show > 1);
        // fi_ubertest exits with 0 after some kinds of failure.
        if case.shape == Shape::Ubertest && outcome == Outcome::Pass && !log.contains("\nERROR  : 0\n") {
            outcome = Outcome::Fail;
        }
        let loaded = maker_in_log(&log, route.core_provider());
        // A process that ended before its first call to libfabric has no provider to show.
        if loaded != Some(process.maker) && (loaded.is_some() || process.status == Some(0)) {
            transcript += &format!("-- the provider in use was {loaded:?}, not {:?}\n", process.maker);
            outcome = Outcome::Void;
        }
    }
    Ok(Report { outcome, seconds: started.elapsed().as_secs_f32(), transcript })
}

/// Cases that poll at the same time starve each other, and take ten times as long. So they take turns, and only
/// their idle starts overlap.
fn take_turn() -> Result<File> {
    let turn = File::open(places::runner())?;
    turn.lock()?;
    Ok(turn)
}

/// Whether the client can be held up in its opening sleep. The resend cases go on sleeping, and need no turn.
fn naps_first(case: &Case, meeting: &Meeting) -> bool {
    case.shape == Shape::Pair && !meeting.in_band && case.program() != "fi_efa_rnr_queue_resend"
}

/// False if the server ended before a client could connect.
fn await_server(server: &mut Process, meeting: &Meeting) -> Result<bool> {
    let mut opened = None;
    while server.is_running()? {
        if fs::read_to_string("/proc/net/tcp")?.lines().any(|line| meeting.is_listener(line)) {
            return Ok(true);
        }
        if meeting.in_band && server.log()?.contains("Opened fabric") {
            if opened.get_or_insert_with(Instant::now).elapsed() > SETTLE || listens_in_band()? {
                return Ok(true);
            }
            sleep(5 * POLL);
        }
        sleep(POLL);
    }
    Ok(false)
}

/// Native RDM endpoints answer address queries on a UDP port, and MSG endpoints listen through rdma_cm.
fn listens_in_band() -> Result<bool> {
    const FABTESTS_PORT: u16 = 9228;
    if fs::read_to_string("/proc/net/udp")?.contains(&format!(":{FABTESTS_PORT:04X} ")) {
        return Ok(true);
    }
    let listing = Command::new("/usr/bin/rdma").args(["resource", "show", "cm_id"]).output()?;
    Ok(String::from_utf8_lossy(&listing.stdout).contains("LISTEN"))
}

fn await_all(processes: &mut [Process], shape: Shape) -> Result<()> {
    let mut first_failure = None;
    loop {
        let mut running = false;
        for process in processes.iter_mut() {
            running |= process.is_running()?;
            if shape != Shape::Refused && process.status.is_some_and(|status| status != 0) {
                first_failure.get_or_insert_with(Instant::now);
            }
        }
        if !running || first_failure.is_some_and(|time| time.elapsed() > GRACE) {
            return processes.iter_mut().try_for_each(Process::stop);
        }
        sleep(POLL);
    }
}

/// The end of a program's output, without libfabric's chatter unless all is asked for.
fn excerpt(log: &str, everything: bool) -> String {
    const LINES: usize = 25;
    if everything {
        return log.into();
    }
    let mut lines: Vec<&str> = Vec::new();
    let mut in_chatter = false;
    for line in log.lines() {
        // A log message's further lines are indented.
        in_chatter = line.contains("<info>") || line.contains("<trace>") || in_chatter && line.starts_with([' ', '\t']);
        // libfabric starts its lines with a process id and a time.
        let line = line.strip_prefix("libfabric:").and_then(|rest| rest.split_once("::")).map_or(line, |parts| parts.1);
        if !in_chatter && !line.is_empty() && lines.last() != Some(&line) {
            lines.push(line);
        }
    }
    lines[lines.len().saturating_sub(LINES)..].iter().map(|line| format!("{line}\n")).collect()
}

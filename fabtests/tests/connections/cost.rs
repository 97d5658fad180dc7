//! The instructions that a message costs in the provider, counted by callgrind.

use std::env;
use std::process::Command;
use std::time::Duration;

use fabric_client::{Buf, Cq, Endpoint, sys::*};

use crate::host::Network;

const WINDOW: usize = 32;
const ROUNDS: usize = 10;
const SIZE: &str = "OXFAB_TEST_COUNTED_SIZE";

pub fn compare() {
    if let Ok(size) = env::var(SIZE) {
        return exchange(size.parse().unwrap());
    }
    for size in [64, 4096] {
        let [ours, stock] = [true, false].map(|ours| count(size, ours));
        println!("{size} B: ours {ours}, stock {stock} instructions a message, without the driver's");
        assert!(2 * ours <= stock);
    }
}

fn count(size: usize, ours: bool) -> usize {
    let profile = tempfile::NamedTempFile::new().unwrap();
    let mut command = Command::new("valgrind");
    command.args(["-q", "--tool=callgrind", "--compress-strings=no", "--toggle-collect=*counted_*"]);
    command.arg(format!("--callgrind-out-file={}", profile.path().display()));
    command.arg(env::current_exe().unwrap()).args(env::args().skip(1)).env(SIZE, size.to_string());
    // Starting every other provider under valgrind takes longer than the count.
    command.env("FI_PROVIDER", "verbs");
    if !ours {
        command.env_remove("FI_PROVIDER_PATH");
    }
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");

    provider_share(&std::fs::read_to_string(profile).unwrap()) / (WINDOW * ROUNDS)
}

/// What this program's calls into other objects cost, less what their calls into the driver do.
fn provider_share(profile: &str) -> usize {
    let (mut provider, mut driver) = (0, 0);
    let (mut in_counted, mut callee, mut lines) = (false, "", profile.lines());
    while let Some(line) = lines.next() {
        match line.split_once('=') {
            Some(("fn", name)) => in_counted = name.contains("counted_"),
            Some(("cob", object)) => callee = object,
            // The next line has the call's inclusive cost.
            Some(("calls", _)) => {
                let cost: usize = lines.next().and_then(|line| line.split(' ').nth(1)).unwrap().parse().unwrap();
                match std::mem::take(&mut callee) {
                    object if object.contains("librxe") => driver += cost,
                    object if in_counted && (object.contains("libfabric.so") || object.contains("_fi.so")) => {
                        provider += cost
                    }
                    _ => {}
                }
            }
            _ => {}
        }
    }
    assert!(driver > 0);
    provider - driver
}

fn exchange(size: usize) {
    let network = Network::new();
    let [client, server] = network.connect();
    let (local, far) = (network.client.memory(size), network.server.memory(size));
    // The first round, in which pools grow and symbols are bound, is not counted.
    for round in 0..=ROUNDS {
        (if round == 0 { post } else { counted_post })(&client, &server, local.buf, far.buf);
        std::thread::sleep(Duration::from_millis(200));
        [&network.client.cq, &network.server.cq].into_iter().for_each(if round == 0 { read } else { counted_read });
    }
}

#[inline(always)]
fn post(client: &Endpoint, server: &Endpoint, local: Buf, far: Buf) {
    (0..WINDOW).for_each(|context| server.recv(far, 0, context).unwrap());
    (0..WINDOW).for_each(|context| client.send(local, 0, context).unwrap());
}

#[inline(always)]
fn read(cq: &Cq) {
    let (mut entries, mut left) = ([fi_cq_tagged_entry::default(); WINDOW], WINDOW);
    while left > 0 {
        left -= cq.read(&mut entries).unwrap();
    }
}

// `black_box` keeps these apart from their uncounted twins.
#[inline(never)]
fn counted_post(client: &Endpoint, server: &Endpoint, local: Buf, far: Buf) {
    post(std::hint::black_box(client), server, local, far);
}

#[inline(never)]
fn counted_read(cq: &Cq) {
    read(std::hint::black_box(cq));
}

//! Checked transfers between two endpoints of each domain.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fabric_client::{Buf, Info, Node, Setup, sys::*};
use serde::{Deserialize, Serialize};

use super::{Findings, Probe};

const SIZES: [usize; 3] = [8, 60_000, 2 << 20];
const DEADLINE: Duration = Duration::from_secs(10);
const CARD_ONLY: [(&str, &str); 2] = [("FI_EFA_ENABLE_SHM_TRANSFER", "0"), ("FI_VERBS_ENABLE_SHM_TRANSFER", "0")];

#[derive(Serialize, Deserialize)]
pub struct Loopback {
    domain: String,
    is_ours: bool,
    uses_card: bool,
    error: Option<String>,
}

pub fn loop_back(provider: &str) -> Vec<Loopback> {
    let mut offers = Info::hints(provider, FI_EP_RDM, FI_TAGGED | FI_RMA).all().unwrap_or_default();
    // Stock verbs has RDM only through ofi_rxm, which is listed first. Other layers are not ours to judge.
    let preferred = offers.first().map(Info::provider_name);
    offers.retain(|info| Some(info.provider_name()) == preferred);
    offers.dedup_by_key(|info| info.domain_name());
    let attempt = |info: &Info| Loopback {
        domain: format!("{} {}", info.provider_name(), info.domain_name()),
        is_ours: info.is_ours(),
        uses_card: !info.domain_name().starts_with("local"),
        error: transfer(info).err().map(|error| format!("{error:#}")),
    };
    offers.iter().map(attempt).collect()
}

fn transfer(info: &Info) -> Result<()> {
    let setup = Setup { one_cq: true, ..Setup::default() };
    let (a, b) = (Node::open(info, &setup)?, Node::open(info, &setup)?);
    let (to_b, _) = (a.meet(&b)?, b.meet(&a)?);
    let complete = |post: &dyn Fn() -> fabric_client::Result, mut entries: usize| {
        let (start, mut posted) = (Instant::now(), false);
        while entries > 0 {
            ensure!(start.elapsed() < DEADLINE, "no completion in {DEADLINE:?}");
            posted = posted
                || post().map(|()| true).or_else(|error| if error.is_again() { Ok(false) } else { Err(error) })?;
            for node in [&a, &b] {
                entries -= usize::from(node.rx.next()?.transpose()?.is_some());
            }
            std::thread::sleep(Duration::from_micros(20));
        }
        Ok(())
    };
    for size in SIZES {
        let bytes: Vec<u8> = (0..size).map(|index| (index % 251 + 1) as u8).collect();
        let (out, far, back) = (Buf::from_bytes(&bytes), b.domain.register(Buf::new(size))?, Buf::new(size));
        b.ep.trecv(far.buf, FI_ADDR_UNSPEC, 0, 0, 1)?;
        complete(&|| a.ep.tsend(out, to_b, 0, 2), 2)?;
        complete(&|| a.ep.read(back, to_b, far.remote(), 3), 1)?;
        ensure!(back.to_vec() == bytes, "{size} bytes were damaged on the way");
    }
    Ok(())
}

pub fn check(findings: &mut Findings) {
    let (mut attempts, mut reasons) = (0, Vec::new());
    for probe in [Probe::Efa, Probe::Verbs] {
        for (settings, route) in [(&[][..], "as configured"), (&CARD_ONLY[..], "through the card")] {
            let probed = probe.ask::<Vec<Loopback>>(settings);
            let (bad_settings, log): (Vec<_>, Vec<_>) =
                probed.log.into_iter().partition(|line| line.contains("but it must be"));
            for line in bad_settings {
                findings.warn("settings", line, "correct it; until then it counts as unset");
            }
            let advice = match &log[..] {
                [] => "run your program with FI_LOG_LEVEL=info; on EFA, check that the security group allows all traffic to itself".into(),
                lines => format!("the provider logged: {}", lines.join("; ")),
            };
            let loopbacks = probed.outcome.unwrap_or_else(|error| {
                findings.fail("transfer", error, &advice);
                attempts += 1;
                Vec::new()
            });
            for Loopback { domain, is_ours, error, .. } in &loopbacks {
                let what = format!("{} {domain}, {route}", if *is_ours { "oxfab" } else { "stock" });
                match error {
                    None => findings.ok("transfer", format!("{what}: sent and read back up to 2 MiB")),
                    Some(error) => findings.fail("transfer", format!("{what}: {error}"), &advice),
                }
            }
            attempts += loopbacks.len();
            if !loopbacks.iter().any(|loopback| loopback.uses_card) {
                reasons.extend(log);
                break;
            }
        }
    }
    if attempts == 0 {
        let because: String = reasons.iter().map(|reason| format!("; {reason}")).collect();
        findings.fail(
            "transfer",
            format!("neither provider offers a domain{because}"),
            "with no card, set FI_EFA_IFACE=local for same-host jobs, or try `softnic oxfab doctor`",
        );
    }
}

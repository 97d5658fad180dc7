//! Every case, by name.

use fabric_client::{Call, Family, Form, sys::*};

use super::case::*;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

#[derive(Default)]
struct Catalogue(Vec<Case>);

pub fn all() -> Vec<Case> {
    use Link::*;
    let mut cases = Catalogue::default();
    for link in [Srd, SrdWr, Direct, DirectWr, Rc] {
        cases.cost(link);
    }
    for link in [Srd, Rc, Local] {
        cases.add("memory", link, "endpoint", Work::Footprint(Footprint::Endpoint));
    }
    cases.add("memory", Srd, "idle-address", Work::Footprint(Footprint::IdleAddress(100_000)));
    cases.exchanges("host", Local);
    cases.exchanges("net/srd", Srd);
    cases.exchanges("net/rc", Rc);
    for link in [Srd, SrdWr, Direct, DirectWr, Rc, Local] {
        cases.calls(link);
        if !link.is_efa_direct() {
            cases.sizes(link);
            cases.manners(link);
        }
        if !matches!(link, SrdWr | DirectWr) {
            cases.controls(link);
        }
    }
    cases.0
}

impl Catalogue {
    fn add(&mut self, suite: &str, link: Link, label: &str, work: Work) {
        let name = format!("{suite}/{}/{label}", link.name());
        if self.0.iter().all(|case| case.name != name) {
            self.0.push(Case { name, link, work });
        }
    }

    fn transfer(&mut self, suite: &str, link: Link, manner: &str, transfer: Transfer) {
        let dash = if manner.is_empty() { "" } else { "-" };
        let label = format!("{}{dash}{manner}/{}", transfer.call.name(), transfer.size);
        self.add(suite, link, &label, Work::Transfer(transfer));
    }

    fn cost(&mut self, link: Link) {
        let calls: &[Call] =
            if link.is_efa_direct() { &[Call::Send, Call::Write] } else { &[Call::Tsend, Call::Tinject, Call::Write] };
        for &call in calls {
            for size in [8, 4 * KIB] {
                self.transfer("cost", link, "", Transfer::new(call, size));
            }
        }
    }

    fn exchanges(&mut self, suite: &str, link: Link) {
        let sizes = [8, 64, 200, KIB, 3000, 4097, 8 * KIB, 24_000, 64 * KIB, 100_003, 256 * KIB, MIB, 4 * MIB];
        let mut add = |label: &str, pattern, size, inject, touch| {
            let work = Work::Exchange(Exchange { pattern, size, inject, touch });
            self.0.push(Case { name: format!("{suite}/{label}/{size}"), link, work });
        };
        for (label, pattern) in [("latency", Pattern::Latency), ("stream", Pattern::Stream)] {
            for size in sizes {
                add(label, pattern, size, false, false);
            }
            add(&format!("{label}-inject"), pattern, 8, true, false);
        }
        add("deep", Pattern::Deep, 8, false, false);
        add("deep-unexpected", Pattern::DeepUnexpected, 8, false, false);
        for (label, pattern) in [("latency-touch", Pattern::Latency), ("stream-touch", Pattern::Stream)] {
            for size in sizes {
                add(label, pattern, size, false, true);
            }
        }
    }

    fn calls(&mut self, link: Link) {
        for &call in Call::ALL {
            let is_rma = matches!(call.family(), Family::Write | Family::Read);
            let offered = call.family() == Family::Message || is_rma && !call.is_inject();
            if link.is_efa_direct() && !offered {
                continue;
            }
            self.transfer("sweep", link, "", Transfer::new(call, 8));
            if !link.is_efa_direct() || !call.is_inject() {
                self.transfer("sweep", link, "", Transfer::new(call, KIB));
            }
            if call.form() == Form::Vector && !link.is_efa_direct() {
                self.transfer("sweep", link, "4-pieces", Transfer { pieces: 4, ..Transfer::new(call, KIB) });
            }
            if matches!(call, Call::Sendmsg | Call::Tsendmsg | Call::Writemsg) {
                self.transfer("sweep", link, "more", Transfer { flags: FI_MORE, ..Transfer::new(call, 8) });
            }
        }
    }

    /// Round sizes, odd ones, and those just past where either provider changes protocol.
    fn sizes(&mut self, link: Link) {
        let small = [0, 1, 33, 257, 4 * KIB, 4 * KIB + 1, 8 * KIB, 9000, 16 * KIB + 1];
        let large = [64 * KIB, 64 * KIB + 1, 300_007, MIB, MIB + 1, 8 * MIB, 64 * MIB];
        for call in [Call::Tsend, Call::Write, Call::Read] {
            for size in small.into_iter().chain(large) {
                self.transfer("sweep", link, "", Transfer::new(call, size));
            }
        }
    }

    fn manners(&mut self, link: Link) {
        for (manner, call, receive) in [
            ("directed", Call::Tsend, Receive::Directed),
            ("any-tag", Call::Tsend, Receive::AnyTag),
            ("unexpected", Call::Tsend, Receive::Unexpected),
            ("multi-recv", Call::Send, Receive::MultiRecv),
        ] {
            for size in [8, 4 * KIB] {
                let shape = Shape { packs_tightly: receive == Receive::MultiRecv, ..Shape::USUAL };
                self.transfer("sweep", link, manner, Transfer { receive, shape, ..Transfer::new(call, size) });
            }
        }
        for call in [Call::Tsendmsg, Call::Writemsg, Call::Atomicmsg] {
            self.transfer(
                "sweep",
                link,
                "delivered",
                Transfer { flags: FI_DELIVERY_COMPLETE, ..Transfer::new(call, 8) },
            );
        }
        let mut shaped = |manner: &str, shape, sizes: &[usize]| {
            for call in [Call::Tsend, Call::Write] {
                for &size in sizes {
                    self.transfer("sweep", link, manner, Transfer { shape, ..Transfer::new(call, size) });
                }
            }
        };
        let usual = Shape::USUAL;
        let safe = Shape { threading: FI_THREAD_SAFE, ..usual };
        shaped("unregistered", Shape { registered: false, ..usual }, &[8, 4 * KIB, 64 * KIB, 2 * MIB]);
        shaped("counters", Shape { counters: true, ..usual }, &[8]);
        shaped("thread-safe", safe, &[8]);
        shaped("thread-completion", Shape { threading: FI_THREAD_COMPLETION, ..usual }, &[8]);
        shaped("two-threads", Shape { threads: 2, ..safe }, &[8]);
        if link == Link::Srd {
            for idle_addresses in [10, 1000, 100_000] {
                shaped(&format!("{idle_addresses}-idle"), Shape { idle_addresses, ..usual }, &[8]);
            }
        }
    }

    fn controls(&mut self, link: Link) {
        let mut add = |label: &str, work| self.add("sweep", link, label, work);
        add("empty-poll", Work::Control(Control::EmptyPoll));
        add("getinfo", Work::Control(Control::Getinfo));
        add("endpoint", Work::Control(Control::Endpoint));
        for size in [4 * KIB, MIB] {
            add(&format!("register/{size}"), Work::Control(Control::Register(size)));
        }
        if link == Link::Srd {
            for count in [10, 1000, 100_000] {
                add(&format!("insert/{count}"), Work::Control(Control::Insert(count)));
            }
        }
        if !link.is_efa_direct() {
            for peers in [1, 10, 100, 1000] {
                add(&format!("peers/{peers}"), Work::Hub(peers));
            }
            add("peer-memory/100", Work::Footprint(Footprint::ActivePeer(100)));
        }
    }
}

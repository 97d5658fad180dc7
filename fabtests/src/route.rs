//! A route is one way for two test programs to reach each other: providers, device, settings and stack.

use std::fmt;

use anyhow::{Result, ensure};

use crate::case::Endpoint::{self, Dgram, Msg, Rdm};
use crate::{lists, places};

#[derive(Clone, Copy, PartialEq)]
pub enum Stack {
    Old,
    New,
}

impl Stack {
    pub fn name(self) -> &'static str {
        match self {
            Self::Old => "old",
            Self::New => "new",
        }
    }

    /// The release whose fabtests `scripts/setup` builds for this stack.
    pub fn fabtests_release(self) -> &'static str {
        match self {
            Self::Old => "1.17.0",
            Self::New => "2.1.0",
        }
    }

    /// The new stack needs micromamba. The old one is required, so its absence is an error later.
    fn is_available(self) -> bool {
        self == Self::Old || places::cache().join("new/.complete").exists()
    }
}

/// Whose provider a process loads.
#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Maker {
    Ours,
    Stock,
}
use Maker::{Ours, Stock};

#[derive(Clone, PartialEq)]
pub enum Device {
    None,
    Softnic { options: String, hosts: usize },
    Guest,
}

#[derive(Clone)]
pub struct Route {
    pub name: String,
    pub about: &'static str,
    pub stack: Stack,
    pub device: Device,
    pub provider: &'static str,
    pub fabric: Option<&'static str>,
    pub endpoints: &'static [Endpoint],
    /// The server's provider, then the client's.
    pub makers: [Maker; 2],
    pub settings: Vec<(&'static str, &'static str)>,
}

impl fmt::Display for Route {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}@{}", self.name, self.stack.name())
    }
}

impl Route {
    pub fn matching(pattern: &str) -> Result<Vec<Self>> {
        let regex = lists::whole(pattern)?;
        let mut routes = Self::all();
        routes.retain(|route| route.stack.is_available() && route.is_named_by(&regex));
        ensure!(!routes.is_empty(), "no route on this machine is called '{pattern}'; `fabtests --routes` lists them");
        Ok(routes)
    }

    pub fn all() -> Vec<Self> {
        [Stack::New, Stack::Old]
            .into_iter()
            .flat_map(|stack| [efa_routes(stack), verbs_routes(stack)].concat())
            .collect()
    }

    pub fn is_named_by(&self, regex: &regex_lite::Regex) -> bool {
        regex.is_match(&self.name) || regex.is_match(&self.to_string())
    }

    /// The provider that touches the device, beneath any layering.
    pub fn core_provider(&self) -> &'static str {
        self.provider.split_once(';').map_or(self.provider, |(core, _)| core)
    }

    fn variant(&self, name: &str, about: &'static str, change: impl FnOnce(&mut Self)) -> Self {
        let mut route = Self { name: name.into(), about, ..self.clone() };
        change(&mut route);
        route
    }

    fn stock(&self) -> Self {
        self.variant(&format!("stock-{}", self.name), "the same with the stock provider", |route| {
            route.makers = [Stock; 2];
        })
    }

    fn mixed(&self) -> [Self; 2] {
        let name = &self.name;
        [
            self.variant(&format!("{name}-to-stock"), "our client, a stock server", |route| {
                route.makers = [Stock, Ours];
            }),
            self.variant(&format!("{name}-from-stock"), "a stock client, our server", |route| {
                route.makers = [Ours, Stock];
            }),
        ]
    }
}

fn softnic(options: &str, hosts: usize) -> Device {
    Device::Softnic { options: options.into(), hosts }
}

fn efa_routes(stack: Stack) -> Vec<Route> {
    let efa = Route {
        name: "efa".into(),
        about: "fabric efa between two softnic hosts, with reordering",
        stack,
        device: softnic("--reorder 1", 2),
        provider: "efa",
        fabric: Some("efa"),
        endpoints: &[Msg, Rdm],
        makers: [Ours; 2],
        settings: vec![("FI_EFA_ENABLE_SHM_TRANSFER", "0")],
    };
    let rdm = efa.variant("efa", efa.about, |route| route.endpoints = &[Rdm]);
    let dgram = efa.variant("efa-dgram", "the DGRAM endpoint between two softnic hosts", |route| {
        route.device = softnic("", 2);
        route.endpoints = &[Dgram];
    });
    // Nothing restores the order on this fabric, and fabtests' data checks assume it.
    let direct = rdm.variant("efa-direct", "fabric efa-direct between two softnic hosts", |route| {
        route.device = softnic("", 2);
        route.fabric = Some("efa-direct");
    });
    let shm = rdm.variant("efa-shm", "the same-host link beside a softnic card", |route| {
        route.device = softnic("", 1);
        route.settings.clear();
    });
    let local = rdm.variant("efa-local", "the same-host link with no card", |route| {
        route.device = Device::None;
        route.settings = vec![("FI_EFA_IFACE", "local")];
    });
    let mut routes = vec![efa.clone(), dgram.clone(), shm, local];
    if stack == Stack::New {
        // fabtests 1.17 offers no FI_CONTEXT2, which efa-direct needs.
        routes.extend([direct.clone(), efa.stock(), dgram.stock(), direct.stock()]);
        routes.extend(rdm.mixed());
        routes.extend([&rdm, &direct].map(|base| {
            base.variant(&format!("{}-wr", base.name), "through ibv_wr_* where it could write the rings", |route| {
                route.settings.push(("FI_EFA_USE_DATA_PATH_DIRECT", "0"));
            })
        }));
        routes.extend((0..=4).map(|generation| {
            rdm.variant(&format!("efa-gen{generation}"), "efa on that generation of card", |route| {
                route.device = softnic(&format!("--generation {generation} --reorder 2"), 2);
            })
        }));
    }
    routes
}

fn verbs_routes(stack: Stack) -> Vec<Route> {
    let rdm = Route {
        name: "verbs-rdm".into(),
        about: "native RDM on Soft-RoCE",
        stack,
        device: Device::Guest,
        provider: "verbs",
        fabric: None,
        endpoints: &[Rdm],
        makers: [Ours; 2],
        settings: vec![("FI_VERBS_ENABLE_SHM_TRANSFER", "0")],
    };
    let ib = rdm.variant("verbs-ib", "native RDM between two softnic InfiniBand hosts", |route| {
        route.device = softnic("--device ib", 2);
    });
    let shm = rdm.variant("verbs-shm", "the same-host link beside a softnic InfiniBand card", |route| {
        route.device = softnic("--device ib", 1);
        route.settings.clear();
    });
    let msg = rdm.variant("verbs-msg", "MSG and DGRAM endpoints on Soft-RoCE", |route| {
        route.endpoints = &[Msg, Dgram];
    });
    let rxm = rdm.variant("verbs-rxm", "stock ofi_rxm over MSG endpoints on Soft-RoCE", |route| {
        route.provider = "verbs;ofi_rxm";
    });
    let mut routes = vec![ib, shm, rdm, msg.clone(), rxm.clone()];
    if stack == Stack::New {
        let mut stock_rxm = rxm.stock();
        // The stock provider passes rxm's CQ size on unclamped, and Soft-RoCE refuses it.
        stock_rxm.settings.push(("FI_UNIVERSE_SIZE", "16"));
        routes.extend([msg.stock(), stock_rxm]);
        routes.extend(msg.mixed());
    }
    routes
}

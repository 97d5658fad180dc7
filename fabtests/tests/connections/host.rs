//! Two ends of a connection in one thread.

use std::time::{Duration, Instant};

use fabric_client::{Buf, Cq, Domain, Endpoint, Eq, Event, Fabric, Info, Mr, Object, Outcome, PassiveEndpoint, sys::*};

pub const NEAR: &str = "192.0.2.1";
pub const FAR: &str = "192.0.2.2";

pub fn hints() -> Info {
    Info::hints("verbs", FI_EP_MSG, FI_MSG | FI_RMA | FI_ATOMIC).with(|hints| {
        hints.mode = FI_RX_CQ_DATA;
        hints.domain_mut().mr_mode |= FI_MR_LOCAL;
        hints.domain_mut().threading = FI_THREAD_DOMAIN;
    })
}

/// The entry for a source address. Only the cost comparison takes the stock provider's.
pub fn info_at(hints: &Info, node: Option<&str>) -> Info {
    let info = hints.query(node, Some("0"), FI_SOURCE).unwrap().remove(0);
    assert_eq!(info.is_ours(), std::env::var_os("FI_PROVIDER_PATH").is_some());
    info
}

pub fn until<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = attempt() {
            return found;
        }
        assert!(start.elapsed() < Duration::from_secs(30), "nothing happened");
        std::thread::yield_now();
    }
}

pub fn outcome(cq: &Cq) -> Outcome {
    until(|| cq.next().unwrap())
}

/// A domain with one CQ. All hosts of a scenario share an event queue.
pub struct Host {
    pub info: Info,
    pub domain: Domain,
    pub cq: Cq,
}

impl Host {
    pub fn memory(&self, len: usize) -> Mr {
        self.domain.register(Buf::new(len)).unwrap()
    }

    pub fn outcome(&self) -> Outcome {
        outcome(&self.cq)
    }
}

pub struct Network {
    pub listener: PassiveEndpoint,
    pub client: Host,
    pub server: Host,
    pub eq: Eq,
}

impl Network {
    /// Both hosts are on one device, where Soft-RoCE is quickest.
    pub fn new() -> Self {
        let info = info_at(&hints(), Some(NEAR));
        Self::between(&info, &info, &info)
    }

    pub fn between(client: &Info, server: &Info, listening: &Info) -> Self {
        let fabric = Fabric::open(client).unwrap();
        let eq = fabric.eq(FI_WAIT_UNSPEC).unwrap();
        let listener = fabric.passive_endpoint(listening).unwrap();
        listener.bind(&eq, 0).and_then(|()| listener.listen()).unwrap();
        let [client, server] = [client, server].map(|info| {
            let domain = fabric.domain(info).unwrap();
            Host { info: info.clone(), cq: domain.cq(FI_CQ_FORMAT_DATA, 64, FI_WAIT_NONE).unwrap(), domain }
        });
        Self { listener, client, server, eq }
    }

    pub fn event(&self) -> Event {
        self.eq.wait(30_000).unwrap().expect("an event")
    }

    pub fn endpoint(&self, host: &Host, info: &Info, cq: &Cq) -> Endpoint {
        let endpoint = host.domain.endpoint(info).unwrap();
        endpoint.bind(&self.eq, 0).and_then(|()| endpoint.bind(cq, FI_SEND | FI_RECV)).unwrap();
        endpoint
    }

    pub fn dial(&self, address: &[u8], data: &[u8]) -> Endpoint {
        let endpoint = self.endpoint(&self.client, &self.client.info, &self.client.cq);
        endpoint.enable().and_then(|()| endpoint.connect(Some(address), data)).unwrap();
        endpoint
    }

    /// The client's endpoint and the server's.
    pub fn connect(&self) -> [Endpoint; 2] {
        self.connect_with(&self.listener.name().unwrap(), |info| self.endpoint(&self.server, info, &self.server.cq))
    }

    pub fn connect_with(&self, address: &[u8], open: impl FnOnce(&Info) -> Endpoint) -> [Endpoint; 2] {
        let client = self.dial(address, &[]);
        let request = self.event();
        let server = open(request.info.as_ref().unwrap_or_else(|| panic!("{request:?}")));
        server.enable().and_then(|()| server.accept(&[])).unwrap();
        assert_eq!([self.event().kind, self.event().kind], [FI_CONNECTED; 2]);
        [client, server]
    }
}

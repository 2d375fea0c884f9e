//! Every (peer, scenario), with the fastest settings that sweeping `--set` found.

use crate::floor::{FUTEX, SPIN, YIELD};
use crate::harness::{Knobs, Outcome, Run, Shape};
use crate::{aeron, disk, floor, iceoryx, nats, rabbitmq, ringway, zeromq};

pub struct Case {
    pub peer: &'static str,
    pub scenario: String,
    pub shape: Shape,
    pub len: usize,
    pub knobs: Knobs,
    pub version: fn() -> String,
    pub run: fn(&Run) -> Outcome,
}

struct Peer {
    name: &'static str,
    version: fn() -> String,
    run: fn(&Run) -> Outcome,
    /// Settings for all its scenarios but `idle`, which keeps the peer's defaults.
    common: &'static str,
    /// A scenario's name is `kind[-bytes][-variant]`.
    scenarios: &'static [(&'static str, &'static str)],
}

/// Every peer keeps up with the first. A setting with commas is a sweep.
const RATES: &str = "rate=10k,100k";

#[rustfmt::skip]
const PEERS: &[Peer] = &[
    Peer { name: "ringway", version: ringway::version, run: ringway::bench, common: "", scenarios: &[
        ("latency-32-embedded", "path=embedded"),
        ("latency-32-loop", "path=loop"),
        ("latency-32-relay", "path=relay"),
        ("latency-32-hog", "path=relay hog=1"),
        ("latency-4096-loop", "path=loop"),
        ("throughput-32", ""),
        ("throughput-32-batched", "batch=64"),
        ("throughput-32-topic", "exchange=topic bindings=1000 keys=1024"),
        ("throughput-32-topic-large", "exchange=topic bindings=100000 keys=1000000"),
        ("throughput-32-headers", "exchange=headers bindings=1000 keys=1024"),
        ("throughput-32-churn", "exchange=topic bindings=1000 keys=1024 churn=max"),
        ("throughput-32-persistent", "persistent=on in-flight=1000"),
        ("throughput-32-workers", "workers=4"),
        ("throughput-256", "cores=011,001"),
        ("throughput-4096", "cores=011,001"),
        ("throughput-65536", ""),
        ("throughput-1048576", "loan=on"),
        ("fanout-32", "fanout=8"),
        ("fanout-256", "fanout=8 cores=011,010"),
        ("fanout-1048576", "fanout=8 loan=on"),
        ("idle", ""),
        ("rate-32-loop", "path=loop"),
        ("rate-32", "path=oneway"),
    ]},
    Peer { name: "floor-one-line", version: floor::version, run: floor::words::<SPIN>, common: "cores=01 apart=8 pause=1", scenarios: &[
        ("latency", ""),
    ]},
    Peer { name: "floor-two-lines", version: floor::version, run: floor::words::<SPIN>, common: "cores=01 apart=2k pause=1", scenarios: &[
        ("latency", ""),
    ]},
    Peer { name: "floor-futex", version: floor::version, run: floor::words::<FUTEX>, common: "cores=01 apart=8", scenarios: &[
        ("latency", ""),
        ("latency-same-core", "cores=00"),
    ]},
    Peer { name: "floor-yield", version: floor::version, run: floor::words::<YIELD>, common: "cores=00 apart=8", scenarios: &[
        ("latency-same-core", ""),
    ]},
    Peer { name: "floor-socket", version: floor::version, run: floor::socket, common: "cores=01", scenarios: &[
        ("latency-32", ""),
        ("latency-4096", ""),
        ("latency-32-same-core", "cores=00"),
        ("rate-32", "crowded=0"),
    ]},
    Peer { name: "floor-memcpy", version: floor::version, run: floor::memcpy, common: "cores=0", scenarios: &[
        ("copy-16384", ""),
        ("copy-262144", ""),
        ("copy-4194304", ""),
        ("copy-268435456", ""),
    ]},
    Peer { name: "floor-ring", version: floor::version, run: floor::ring, common: "cores=01 header=8 batch=32k ring=4m", scenarios: &[
        ("latency-32", "ring=64k"),
        ("latency-4096", "ring=64k header=64"),
        ("throughput-32", ""),
        ("throughput-256", ""),
        ("throughput-4096", "header=64"),
        ("throughput-65536", "header=64"),
        ("throughput-1048576", "header=64 ring=8m"),
        ("fanout-32", "ring=512k"),
        ("fanout-256", "ring=512k"),
        ("rate-32", "ring=64k"),
    ]},
    Peer { name: "floor-sync", version: floor::version, run: disk::floor, common: "cores=x in-flight=1000", scenarios: &[
        ("throughput-32-persistent", "prewritten=0"),
        ("throughput-32-persistent-prewritten", "prewritten=16m"),
    ]},
    Peer { name: "iceoryx2", version: iceoryx::version, run: iceoryx::pubsub, common: "cores=01 align=64", scenarios: &[
        ("latency-32", "buffer=1 burst=1"),
        ("latency-4096", "buffer=1 burst=1"),
        ("throughput-32", "buffer=4k burst=4k backoff=5000"),
        ("throughput-256", "buffer=4k burst=4k backoff=5000"),
        ("throughput-4096", "buffer=1k burst=256 backoff=1000"),
        ("throughput-65536", "buffer=64 burst=256 backoff=3000"),
        ("throughput-1048576", "buffer=4 burst=1 backoff=0"),
        ("fanout-32", "buffer=1k burst=256 backoff=1000"),
        ("fanout-256", "buffer=1k burst=256 backoff=1000"),
        ("fanout-1048576", "buffer=1 burst=1 backoff=0"),
        ("rate-32", "buffer=1k burst=256"),
    ]},
    Peer { name: "iceoryx2-event", version: iceoryx::version, run: iceoryx::events, common: "cores=01", scenarios: &[
        ("latency", ""),
        ("latency-same-core", "cores=00"),
    ]},
    Peer { name: "aeron", version: aeron::version, run: aeron::daemon, common: "cores=010 idle=yield yield=1 term=4m fragments=256", scenarios: &[
        ("latency-32", "cores=011 idle=backoff term=16m fragments=1"),
        ("latency-4096", "cores=011 idle=backoff term=16m fragments=1"),
        ("throughput-32", "backoff=20"),
        ("throughput-256", "backoff=200"),
        ("throughput-4096", "backoff=200"),
        ("throughput-65536", "backoff=0 payload=65472"),
        ("fanout-32", "backoff=20 fragments=64"),
        ("fanout-256", "backoff=20 fragments=64"),
        ("idle", ""),
        ("rate-32", "cores=011 idle=backoff term=16m yield=0 crowded=0"),
    ]},
    Peer { name: "aeron-embedded", version: aeron::version, run: aeron::embedded, common: "cores=01 host=consumer term=4m fragments=256", scenarios: &[
        ("latency-32", "term=16m fragments=1"),
        ("latency-4096", "term=1m fragments=1"),
        ("throughput-32", "backoff=1000"),
        // Quicker between cores that share no cache.
        ("throughput-32-long-term", "backoff=1000 term=16m"),
        ("throughput-256", "backoff=1000"),
        ("throughput-4096", "backoff=200"),
        ("throughput-65536", "backoff=200 payload=65472"),
        ("fanout-32", "term=1m backoff=200 fragments=64"),
        ("fanout-256", "term=1m backoff=1000 fragments=64"),
        ("rate-32", "term=16m polls=64k"),
    ]},
    Peer { name: "zeromq", version: zeromq::version, run: zeromq::direct, common: "cores=01 hwm=10000 batch=256k sndbuf=4m burst=256", scenarios: &[
        ("latency-32", "burst=1 batch=8k"),
        ("latency-4096", "burst=1 batch=8k"),
        ("latency-32-same-core", "burst=1 batch=8k cores=00"),
        ("throughput-32", ""),
        ("throughput-256", "batch=1m"),
        ("throughput-4096", ""),
        ("throughput-65536", "hwm=16"),
        ("fanout-32", ""),
        ("fanout-256", ""),
        ("rate-32", "burst=1 batch=8k cores=00 crowded=1"),
    ]},
    Peer { name: "zeromq-proxy", version: zeromq::version, run: zeromq::proxied, common: "cores=001 hwm=10000 batch=256k sndbuf=4m burst=256", scenarios: &[
        ("latency-32", "burst=1 batch=8k"),
        ("latency-4096", "burst=1 batch=8k"),
        ("latency-32-same-core", "burst=1 batch=8k cores=000"),
        ("throughput-32", ""),
        ("throughput-256", ""),
        ("throughput-4096", "hwm=1000"),
        ("throughput-65536", "hwm=16"),
        ("fanout-32", ""),
        ("fanout-256", ""),
        ("idle", ""),
        ("rate-32", "burst=1 batch=8k crowded=1"),
    ]},
    Peer { name: "nats", version: nats::version, run: nats::server, common: "cores=xxx batch=64k gogc=800", scenarios: &[
        ("latency-32", "cores=001"),
        ("latency-4096", "cores=001"),
        ("latency-32-same-core", "cores=000"),
        ("latency-32-hog", "hog=1"),
        ("latency-32-hog-pinned", "cores=001 hog=1"),
        ("throughput-32", ""),
        ("throughput-256", ""),
        ("throughput-4096", ""),
        ("throughput-65536", ""),
        ("fanout-32", "cores=001"),
        ("fanout-256", "cores=001"),
        ("idle", ""),
        ("rate-32", "cores=011 crowded=0"),
        ("rate-32-loop", "cores=0x1 path=loop crowded=0"),
    ]},
    Peer { name: "rabbitmq", version: rabbitmq::version, run: rabbitmq::server, common: "cores=xxx spin=none heap=256k credit=4000 batch=250 prefetch=0 ack=100", scenarios: &[
        ("throughput-32-persistent", "in-flight=1000"),
        ("rate-32", "in-flight=0 cores=011 crowded=0"),
        ("rate-32-loop", "in-flight=0 cores=0x1 path=loop crowded=0"),
        ("bind-32", "in-flight=0 bind=1 rate=10k crowded=1"),
    ]},
];

pub fn all() -> Vec<Case> {
    let case = |peer: &Peer, scenario: &str, settings: &str| {
        let mut parts = scenario.split('-');
        let shape = match parts.next() {
            Some("latency") => Shape::Latency,
            Some("rate" | "bind") => Shape::FixedRate,
            Some("throughput") => Shape::Throughput,
            Some("fanout") => Shape::FanOut,
            _ => Shape::Solo,
        };
        let common = if scenario == "idle" { "cores=xxx" } else { peer.common };
        let rates = if shape == Shape::FixedRate { RATES } else { "" };
        Case {
            peer: peer.name,
            scenario: scenario.into(),
            shape,
            len: parts.next().and_then(|bytes| bytes.parse().ok()).unwrap_or(8),
            knobs: Knobs::parse(&format!("{rates} {common} {settings}")),
            version: peer.version,
            run: peer.run,
        }
    };
    PEERS
        .iter()
        .flat_map(|peer| peer.scenarios.iter().map(move |(name, settings)| case(peer, name, settings)))
        .collect()
}

//! The rules for declaring, binding and deleting.

mod owners;
mod rules;
mod stored;

use super::*;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use ringway_ipc::ExchangeType::{Direct, Headers, Topic};
use ringway_ipc::{Binding, Exchange, Queue, Table};
use serde_json::json;
use std::collections::BTreeSet;

const ROOT: VhostId = VhostId(0);
const ME: u64 = 1;

fn topology() -> Topology {
    Topology::new(Limits::default())
}

fn seeded() -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() }
}

fn table(json: serde_json::Value) -> Table {
    json::table_from_json(json.as_object().unwrap()).unwrap()
}

fn queue_with(arguments: serde_json::Value) -> Queue {
    Queue { arguments: table(arguments), ..Queue::new("q") }
}

fn auto_delete(name: &str) -> Exchange {
    Exchange { auto_delete: true, ..Exchange::new(name, Direct) }
}

#[test]
fn redeclaring_an_exchange_compares_its_settings_and_known_arguments() {
    let (mut topology, exchange) = (topology(), Exchange::new("x", Direct));
    topology.declare_exchange(ROOT, exchange.clone()).unwrap();
    topology.take_changes();
    topology.declare_exchange(ROOT, Exchange { arguments: table(json!({"foo": 1})), ..exchange.clone() }).unwrap();
    for (other, difference) in [
        (Exchange::new("x", Topic), r#"type "direct", not "topic""#),
        (Exchange { durable: false, ..exchange.clone() }, "durable true, not false"),
        (Exchange { internal: true, ..exchange.clone() }, "internal false, not true"),
        (auto_delete("x"), "auto-delete false, not true"),
        (Exchange { arguments: table(json!({"alternate-exchange": "a"})), ..exchange }, r#"unset, not "a""#),
    ] {
        let refusal = topology.declare_exchange(ROOT, other).unwrap_err();
        assert!(matches!(&refusal, Refusal::Conflict(text) if text.contains(difference)), "{refusal}");
    }
    assert_eq!(topology.take_changes(), []);
}

#[test]
fn redeclaring_a_queue_ignores_integer_width_and_unknown_arguments() {
    let mut topology = topology();
    let declared = topology.declare_queue(ROOT, queue_with(json!({"x-max-length": 5, "bar": 1})), ME).unwrap();
    assert_eq!(declared.warnings, [r#"queue "q": argument "bar" is kept but not enforced"#]);
    let same = json!({"x-max-length": {"$i8": 5}, "x-queue-type": "classic", "foo": 1});
    topology.declare_queue(ROOT, queue_with(same), ME).unwrap();
    for other in [json!({}), json!({"x-max-length": 6}), json!({"x-max-length": 5, "x-message-ttl": 1})] {
        assert!(matches!(topology.declare_queue(ROOT, queue_with(other), ME), Err(Refusal::Conflict(_))));
    }
}

#[test]
fn bad_queue_arguments_are_refused_by_name() {
    let bad = json!({
        "x-message-ttl": -1, "x-expires": 0, "x-max-length": "1", "x-overflow": "nonsense", "x-max-priority": 256,
        "x-dead-letter-exchange": 1, "x-dead-letter-routing-key": "k", "x-single-active-consumer": "true",
        "x-queue-type": "nonsense", "x-keep-newest": 0, "x-newest-per-key": 1,
    });
    for (key, value) in bad.as_object().unwrap() {
        let refusal = topology().declare_queue(ROOT, queue_with(json!({key: value})), ME).unwrap_err();
        assert!(matches!(&refusal, Refusal::Invalid(text) if text.contains(key)), "{refusal}");
    }
}

#[test]
fn malformed_and_oversize_tables_are_refused() {
    // A table is archived as its bytes, which is how a client can send any.
    let archived = rkyv::to_bytes::<rkyv::rancor::Error>(&vec![1u8, b'k', b'?']).unwrap();
    let arguments = rkyv::from_bytes::<Table, rkyv::rancor::Error>(&archived).unwrap();
    assert!(matches!(
        topology().declare_queue(ROOT, Queue { arguments, ..Queue::new("q") }, ME),
        Err(Refusal::Invalid(_))
    ));
    let oversize = queue_with(json!({"k": "v".repeat(MAX_ARGUMENT_BYTES)}));
    assert!(matches!(topology().declare_queue(ROOT, oversize, ME), Err(Refusal::Limit(_))));
}

#[test]
fn the_servers_names_are_reserved() {
    let mut topology = topology();
    topology.declare_exchange(ROOT, Exchange::new("amq.match", Headers)).unwrap();
    topology.declare_exchange(ROOT, Exchange::new("AMQ.x", Direct)).unwrap();
    for outcome in [
        topology.declare_exchange(ROOT, Exchange::new("amq.mine", Direct)),
        topology.declare_exchange(ROOT, Exchange::new("", Direct)),
        topology.declare_queue(ROOT, Queue::new("am\nq.mine"), ME).map(drop),
        topology.delete_exchange(ROOT, "amq.absent", false),
        topology.delete_exchange(ROOT, "", false),
        topology.bind(ROOT, Binding::to_queue("", "q", "k"), ME),
        topology.bind(ROOT, Binding::to_exchange("amq.direct", "", "k"), ME),
        topology.unbind(ROOT, Binding::to_queue("", "q", "q"), ME).map(drop),
        topology.delete_vhost("/"),
    ] {
        assert!(matches!(outcome, Err(Refusal::Reserved(_))), "{outcome:?}");
    }
}

#[test]
fn names_lose_line_breaks_but_keys_and_publishing_do_not() {
    let mut topology = topology();
    topology.declare_queue(ROOT, Queue::new("a\nb"), ME).unwrap();
    topology.declare_exchange(ROOT, Exchange::new("c\r\nd", Direct)).unwrap();
    topology.bind(ROOT, Binding::to_queue("c\r\nd", "a\nb", "k\n"), ME).unwrap();
    assert_eq!(topology.bindings(ROOT), [Binding::to_queue("cd", "ab", "k\n")]);
    assert_eq!(topology.check_publishable(ROOT, "cd"), Ok(()));
    assert_eq!(topology.check_publishable(ROOT, "c\r\nd"), Err(Refusal::NoSuchExchange("c\r\nd".into())));
}

#[test]
fn a_bindings_identity_has_its_arguments_but_not_their_order() {
    let mut topology = topology();
    topology.declare_queue(ROOT, Queue::new("q"), ME).unwrap();
    let binding = |arguments| Binding::to_queue("amq.fanout", "q", "k").with_arguments(table(arguments));
    topology.bind(ROOT, binding(json!({"a": 1, "b": 2})), ME).unwrap();
    assert_eq!(topology.unbind(ROOT, binding(json!({"a": 1})), ME), Ok(false));
    assert_eq!(topology.unbind(ROOT, binding(json!({"a": {"$i32": 1}, "b": 2})), ME), Ok(false));
    assert_eq!(topology.unbind(ROOT, Binding::to_queue("absent", "q", "k"), ME), Ok(false));
    assert_eq!(topology.unbind(ROOT, binding(json!({"b": 2, "a": 1})), ME), Ok(true));
}

#[test]
fn x_match_is_checked_on_headers_exchanges_only() {
    let mut topology = topology();
    for mode in [json!("ALL"), json!(1), json!(null)] {
        let to = |source| Binding::to_exchange(source, "amq.topic", "").with_arguments(table(json!({"x-match": mode})));
        assert!(matches!(topology.bind(ROOT, to("amq.headers"), ME), Err(Refusal::Invalid(_))));
        assert_eq!(topology.bind(ROOT, to("amq.direct"), ME), Ok(()));
    }
}

#[test]
fn only_outgoing_bindings_count_as_use() {
    let mut topology = topology();
    topology.declare_exchange(ROOT, Exchange::new("source", Direct)).unwrap();
    topology.declare_exchange(ROOT, auto_delete("x")).unwrap();
    topology.bind(ROOT, Binding::to_exchange("source", "x", ""), ME).unwrap();
    assert!(matches!(topology.delete_exchange(ROOT, "source", true), Err(Refusal::Conflict(_))));
    topology.delete_exchange(ROOT, "x", true).unwrap();
    assert_eq!(topology.bindings(ROOT), []);
}

#[test]
fn auto_delete_cascades_up_a_chain_of_any_length() {
    let mut topology = topology();
    topology.declare_queue(ROOT, Queue::new("q"), ME).unwrap();
    topology.declare_exchange(ROOT, auto_delete("0")).unwrap();
    topology.bind(ROOT, Binding::to_queue("0", "q", ""), ME).unwrap();
    for link in 1..50_000 {
        topology.declare_exchange(ROOT, auto_delete(&link.to_string())).unwrap();
        topology.bind(ROOT, Binding::to_exchange(&link.to_string(), &(link - 1).to_string(), ""), ME).unwrap();
    }
    topology.delete_queue(topology.queue_id(ROOT, "q").unwrap());
    assert_eq!(topology.declared_exchange_count(), 0);
}

#[test]
fn a_limit_names_its_flag_and_spares_redeclarations() {
    let limits = Limits { max_vhosts: 1, max_exchanges: 1, max_queues: 1, max_bindings: 1, ..Limits::default() };
    let mut topology = Topology::new(limits);
    let mut declare = |vhost, name| {
        let outcomes = [
            topology.declare_vhost(vhost),
            topology.declare_exchange(ROOT, Exchange::new(name, Direct)),
            topology.declare_queue(ROOT, Queue::new(name), ME).map(drop),
            topology.bind(ROOT, Binding::to_queue("a", "a", name), ME),
        ];
        Vec::from_iter(outcomes.into_iter().filter_map(|outcome| match outcome.err()? {
            Refusal::Limit(limit) => limit.setting,
            other => panic!("{other}"),
        }))
    };
    assert!(declare("/", "a").is_empty() && declare("/", "a").is_empty());
    assert_eq!(declare("b", "b"), ["--max-vhosts", "--max-exchanges", "--max-queues", "--max-bindings"]);
}

/// What a router would hold. It panics at a change that breaks a promise of [`Change`].
#[derive(Default)]
struct Follower {
    nodes: BTreeSet<Target>,
    edges: BTreeSet<std::sync::Arc<Edge>>,
}

impl Follower {
    fn apply(&mut self, change: Change) {
        assert!(match change {
            Change::AddExchange { id, .. } => self.nodes.insert(Target::Exchange(id)),
            Change::SetAlternate { id, .. } => self.nodes.contains(&Target::Exchange(id)),
            Change::RemoveExchange(id) => self.nodes.remove(&Target::Exchange(id)),
            Change::AddQueue { id, .. } => self.nodes.insert(Target::Queue(id)),
            Change::SetQueueRules { id, .. } => self.nodes.contains(&Target::Queue(id)),
            Change::SetRetainer { id, queue } => {
                self.nodes.contains(&Target::Exchange(id)) && self.nodes.contains(&Target::Queue(queue))
            }
            Change::RemoveQueue { id, .. } => self.nodes.remove(&Target::Queue(id)),
            Change::Bind(edge) => self.edges.insert(edge),
            Change::Unbind(edge) => self.edges.remove(&edge),
        });
        let mut ends = self.edges.iter().flat_map(|edge| [Target::Exchange(edge.source), edge.target]);
        assert!(ends.all(|end| self.nodes.contains(&end)));
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn the_changes_keep_a_follower_in_step(steps in prop::collection::vec((0..24, "[a-c]", "[a-c]"), 0..120)) {
        let (mut topology, mut follower) = (topology(), Follower::default());
        for (operation, first, second) in steps {
            topology.declare_vhost("v").unwrap();
            let vhost = topology.vhost_id("v").unwrap();
            topology.take_changes().into_iter().for_each(|change| follower.apply(change));
            let outcome = match operation {
                0..4 => topology.declare_exchange(vhost, auto_delete(&first)),
                4 => topology.declare_exchange(vhost, Exchange::new(first, Topic).retaining()),
                5..8 => topology.declare_queue(vhost, Queue::new(first), ME).map(drop),
                8..11 => topology.bind(vhost, Binding::to_queue(&first, &second, ""), ME),
                11..17 => topology.bind(vhost, Binding::to_exchange(&first, &second, ""), ME),
                17 => topology.unbind(vhost, Binding::to_queue(&first, &second, ""), ME).map(drop),
                18 | 19 => topology.unbind(vhost, Binding::to_exchange(&first, &second, ""), ME).map(drop),
                20 | 21 => topology.delete_exchange(vhost, &first, operation == 20),
                22 => topology.queue_id(vhost, &first).map(|id| topology.delete_queue(id)),
                _ => topology.delete_vhost("v"),
            };
            let changes = topology.take_changes();
            prop_assert!(outcome.is_ok() || changes.is_empty());
            changes.into_iter().for_each(|change| follower.apply(change));
            let edges = topology.exchanges.iter().flat_map(|(_, node)| node.outgoing.iter().cloned());
            prop_assert_eq!(&follower.edges, &edges.collect());
            prop_assert_eq!(follower.edges.len(), topology.binding_count);
            prop_assert_eq!(follower.nodes.len(), topology.exchanges.len() + topology.queues.len());
        }
    }
}

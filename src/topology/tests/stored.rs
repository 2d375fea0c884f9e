//! What survives a restart.

use super::*;
use ringway_ipc::Overflow;
use std::collections::BTreeMap;

#[derive(Default)]
struct Disk(BTreeMap<Vec<u8>, Vec<u8>>);

impl Disk {
    fn save(&mut self, topology: &mut Topology) {
        for (key, value) in topology.take_edits() {
            match value {
                Some(value) => assert_ne!(self.0.insert(key, value.clone()), Some(value), "an edit changed nothing"),
                None => assert!(self.0.remove(&key).is_some(), "a deletion found nothing"),
            }
        }
    }

    fn restore(&self, limits: Limits) -> Result<Topology> {
        Topology::restore(limits, Vec::from_iter(self.0.clone()))
    }
}

/// Written in format 1. Add to it, but never change it: users have such entries on their disks.
const FORMAT_1: [(&[u8], &[u8]); 9] = [
    (b"\x01\x01v", b"\x01"),
    (
        b"\x02{\"section\":\"parameters\",\"vhost\":\"v\",\"names\":[\"operator_policy\",\"cap\"]}",
        b"\x01{\"component\":\"operator_policy\",\"name\":\"cap\",\
          \"value\":{\"definition\":{\"max-length\":3},\"pattern\":\"\"},\"vhost\":\"v\"}",
    ),
    (
        b"\x02{\"section\":\"policies\",\"vhost\":\"v\",\"names\":[\"p\"]}",
        b"\x01{\"definition\":{\"overflow\":\"block\"},\"name\":\"p\",\"pattern\":\"^q\",\"vhost\":\"v\"}",
    ),
    (
        b"\x02{\"section\":\"topic_permissions\",\"vhost\":\"v\",\"names\":[\"u\",\"x\"]}",
        b"\x01{\"exchange\":\"x\",\"read\":\"r\",\"user\":\"u\",\"vhost\":\"v\",\"write\":\"w\"}",
    ),
    (
        b"\x02{\"section\":\"users\",\"vhost\":null,\"names\":[\"u\"]}",
        b"\x01{\"name\":\"u\",\"password\":\"p\",\"tags\":[]}",
    ),
    (b"\x03\x01v\x01x", b"\x01\x02\x05topic\x08x-retaint\x01"),
    (b"\x04\x01v\x01q", b"\x01\x01\x08\x07\x06\x05\x04\x03\x02\x01\x09x-expiresl\0\0\0\0\0\0\0\x09"),
    (b"\x05\x01v\x01x\x01q\x01q\x03a.#\x01nV", b"\x01"),
    (b"\x05\x01v\x0aamq.fanout\x01e\x01x\x00", b"\x01"),
];

/// The same, as a definitions file.
fn definitions() -> String {
    let cap = json!({"pattern": "", "definition": {"max-length": 3}});
    json!({
        "parameters": [{"component": "operator_policy", "name": "cap", "value": cap}],
        "policies": [{"name": "p", "pattern": "^q", "definition": {"overflow": "block"}}],
        "users": [{"name": "u", "password": "p"}],
        "topic_permissions": [{"user": "u", "exchange": "x", "read": "r", "write": "w"}],
        "exchanges": [{"name": "x", "type": "topic", "internal": true, "arguments": {"x-retain": true}}],
        "queues": [{"name": "q", "auto_delete": true, "arguments": {"x-expires": 9}}],
        "bindings": [
            {"source": "x", "destination": "q", "routing_key": "a.#", "arguments": {"n": null}},
            {"source": "amq.fanout", "destination": "x", "destination_type": "exchange"},
        ],
    })
    .to_string()
}

fn format_1() -> Disk {
    Disk(FORMAT_1.into_iter().map(|(key, value)| (key.into(), value.into())).collect())
}

#[test]
fn format_1_opens_and_is_deleted_by_the_same_keys() {
    let (mut disk, mut imported) = (format_1(), topology());
    let mut restored = disk.restore(Limits::default()).unwrap();
    imported.import(&definitions(), "v", false).unwrap();
    assert_eq!(restored.export(), imported.export());
    assert_eq!(restored.take_edits(), []);

    let rules =
        QueueRules { expires_ms: Some(9), max_length: Some(3), overflow: Overflow::Block, ..Default::default() };
    let queues = restored.take_changes().into_iter().filter_map(|change| match change {
        Change::AddQueue { name, rules, store_id, durable, .. } => Some((name, durable.then_some((store_id, rules)))),
        _ => None,
    });
    let expected = [("amq.retained.x".into(), None), ("q".into(), Some((0x0102_0304_0506_0708, rules.into())))];
    assert_eq!(Vec::from_iter(queues), expected);

    restored.delete_vhost("v").unwrap();
    disk.save(&mut restored);
    assert_eq!(Vec::from_iter(disk.0.keys()), [FORMAT_1[4].0], "only the user is left");
}

#[test]
fn edits_are_as_few_as_the_changes() {
    let mut topology = format_1().restore(Limits::default()).unwrap();
    let vhost = topology.vhost_id("v").unwrap();
    topology.import(&definitions(), "v", false).unwrap();
    topology.declare_queue(vhost, Queue::new("t").transient(), ME).unwrap();
    topology.declare_queue(vhost, Queue::new("e").exclusive(), ME).unwrap();
    ["t", "e"].into_iter().for_each(|queue| topology.bind(vhost, ("x", queue, "k").into(), ME).unwrap());
    topology.import(r#"{"queues": [{"name": "fine"}, {"name": ""}]}"#, "v", false).unwrap_err();
    assert_eq!(topology.take_edits(), []);
    (0..2).for_each(|_| topology.bind(vhost, ("x", "q", "k").into(), ME).unwrap());
    assert_eq!(topology.take_edits().len(), 1);
}

#[test]
fn a_lowered_limit_refuses_with_its_flag_and_the_number_stored() {
    let defaults = Limits::default();
    for (limits, flag, stored) in [
        (Limits { max_vhosts: 1, ..defaults }, "--max-vhosts", 2),
        (Limits { max_exchanges: 0, ..defaults }, "--max-exchanges", 1),
        (Limits { max_queues: 0, ..defaults }, "--max-queues", 2),
        (Limits { max_bindings: 0, ..defaults }, "--max-bindings", 2),
    ] {
        let Err(Refusal::Limit(limit)) = format_1().restore(limits) else { panic!("{flag} was ignored") };
        assert_eq!((limit.setting.as_deref(), limit.actual), (Some(flag), stored));
    }
    let mut full = format_1().restore(Limits { max_queues: 2, ..defaults }).unwrap();
    assert!(matches!(full.declare_queue(ROOT, Queue::new("third"), ME), Err(Refusal::Limit(_))));
}

#[test]
fn an_entry_that_cannot_be_read_is_never_skipped() {
    for (key, value, cause) in [
        (&b"\x04\x01/\x01q"[..], &b"\x02"[..], "kind 4 in format 2"),
        (b"\x09", b"\x01", "kind 9 in format 1"),
        (b"\x04\x01/\x01q", b"\x01\x00\x01", "malformed"),
        (b"\x02{", b"\x01{}", "malformed"),
        (b"\x05\x01/\x09amq.topic\x01q\x04gone\x00", b"\x01", "no queue \"gone\""),
    ] {
        let refusal = Topology::restore(Limits::default(), vec![(key.into(), value.into())]).err().unwrap().to_string();
        assert!(refusal.contains("cannot read the stored entry") && refusal.contains(cause), "{refusal}");
    }
}

/// The export, less all that is transient and the bindings that touch it.
fn durable_export(topology: &Topology) -> serde_json::Value {
    let all: serde_json::Value = serde_json::from_str(&topology.export()).unwrap();
    let is_transient = |list: &str, vhost, name| {
        let mut entries = all[list].as_array().unwrap().iter();
        entries.any(|entry| entry["vhost"] == vhost && entry["name"] == name && entry["durable"] == false)
    };
    let mut durable = all.clone();
    for list in ["exchanges", "queues"] {
        durable[list].as_array_mut().unwrap().retain(|entry| entry["durable"] == true);
    }
    durable["bindings"].as_array_mut().unwrap().retain(|binding| {
        let targets = format!("{}s", binding["destination_type"].as_str().unwrap());
        let ends = [("exchanges", "source"), (&targets, "destination")];
        !ends.iter().any(|&(list, end)| is_transient(list, binding["vhost"].clone(), binding[end].clone()))
    });
    durable
}

/// What an export does not show of the durable queues.
fn durable_queues(topology: &Topology) -> BTreeMap<u64, (String, QueueRules)> {
    let durable = topology.queues.iter().map(|(_, node)| node).filter(|node| node.declared.durable);
    durable.map(|node| (node.store_id, (node.declared.name.clone(), (*node.governance.rules).clone()))).collect()
}

fn operate(topology: &mut Topology, operation: u8, first: &str, second: &str, option: bool) -> Result<()> {
    topology.declare_vhost("v")?;
    let vhost = if operation % 7 == 6 { ROOT } else { topology.vhost_id("v")? };
    let arguments = if option { table(json!({"n": {"$i8": 1}})) } else { Table::new() };
    let to_queue = Binding::to_queue(first, second, "k").with_arguments(arguments.clone());
    let exchange = Exchange { auto_delete: option, arguments, ..Exchange::new(first, Topic) };
    let policy = json!({"name": first, "pattern": second, "definition": {"max-length": u8::from(option)}});
    let mut import = |file: serde_json::Value| topology.import(&file.to_string(), "v", false).map(drop);
    match operation {
        0 => import(json!({"policies": [policy]})),
        1 => import(json!({"parameters": [{"component": "operator_policy", "name": first, "value": policy}]})),
        2 => import(json!({"users": [{"name": first, "password": second}], "description": second})),
        3..7 => topology.declare_exchange(vhost, exchange),
        7 => topology.declare_exchange(vhost, Exchange { durable: false, ..exchange }),
        8 => topology.declare_exchange(vhost, exchange.retaining()),
        9..14 => topology.declare_queue(vhost, Queue { auto_delete: option, ..first.into() }, ME).map(drop),
        14 => topology.declare_queue(vhost, Queue { durable: option, exclusive: option, ..first.into() }, ME).map(drop),
        15 => topology.declare_queue(vhost, Queue::new(""), ME).map(drop),
        16..25 => topology.bind(vhost, to_queue, ME),
        25..29 => topology.bind(vhost, Binding::to_exchange(first, second, ""), ME),
        29 => topology.bind(vhost, Binding::to_queue("amq.topic", first, second), ME),
        30 | 31 => topology.unbind(vhost, to_queue, ME).map(drop),
        32 => topology.delete_exchange(vhost, first, option),
        33 => topology.queue_id(vhost, first).map(|id| topology.delete_queue(id)),
        _ if option => topology.delete_vhost("v"),
        _ => {
            topology.delete_queues_of(ME);
            Ok(())
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, ..seeded() })]

    #[test]
    fn the_edits_restore_all_that_is_durable(
        steps in prop::collection::vec((0..35u8, "[a-c]", "[a-c]", any::<bool>(), 0..16), 0..150),
    ) {
        let (mut topology, mut disk) = (topology(), Disk::default());
        for (operation, first, second, option, then) in steps {
            _ = operate(&mut topology, operation, &first, &second, option);
            if then < 4 {
                disk.save(&mut topology);
                let restored = disk.restore(Limits::default()).unwrap();
                let export: serde_json::Value = serde_json::from_str(&restored.export()).unwrap();
                prop_assert_eq!(export, durable_export(&topology));
                prop_assert_eq!(durable_queues(&restored), durable_queues(&topology));
                if then == 0 {
                    topology = restored;
                }
            }
        }
    }
}

//! How arguments and policies give a queue its rules.

use super::*;
use serde_json::Value as Json;
use std::sync::Arc;
use std::time::Duration;

fn policy(name: &str, pattern: &str, apply_to: &str, priority: i64, definition: Json) -> Json {
    json!({"name": name, "pattern": pattern, "apply-to": apply_to, "priority": priority, "definition": definition})
}

fn import(topology: &mut Topology, policies: &[Json], operator_policies: &[Json]) -> Result<Vec<String>> {
    let parameter = |policy: &Json| json!({"component": "operator_policy", "name": policy["name"], "value": policy});
    let file = json!({"policies": policies, "parameters": Json::from_iter(operator_policies.iter().map(parameter))});
    topology.import(&file.to_string(), "/", false).map(|report| report.warnings)
}

fn rules_of(topology: &mut Topology, queue: Queue) -> QueueRules {
    let id = topology.declare_queue(ROOT, queue, ME).unwrap().id;
    (**topology.queue_rules(id)).clone()
}

fn dead_letter(exchange: &str, key: &str) -> Option<DeadLettering> {
    Some(DeadLettering { exchange: exchange.into(), routing_key: Some(key.into()) })
}

#[test]
fn each_setter_gives_its_rule_without_a_warning() {
    let queue = Queue::new("q").message_ttl(Duration::from_micros(1_001)).expires(Duration::from_secs(3));
    let queue = queue.max_length(9).max_length(0).max_length_bytes(5).overflow(Overflow::RejectPublishDlx);
    let queue = queue.dead_letter_exchange("").dead_letter_routing_key("k").max_priority(255).single_active_consumer();
    let mut topology = topology();
    assert_eq!(queue.arguments.iter().count(), 9);
    assert!(topology.declare_queue(ROOT, queue.clone(), ME).unwrap().warnings.is_empty());
    let expected = QueueRules {
        message_ttl_ms: Some(2),
        expires_ms: Some(3_000),
        max_length: Some(0),
        max_length_bytes: Some(5),
        overflow: Overflow::RejectPublishDlx,
        dead_letter: dead_letter("", "k"),
        max_priority: 255,
        single_active: true,
        ..QueueRules::default()
    };
    assert_eq!(rules_of(&mut topology, queue), expected);
    let newest = QueueRules { keep_newest: Some(4), newest_per_key: true, ..QueueRules::default() };
    assert_eq!(rules_of(&mut topology, Queue::new("n").keep_newest(4).newest_per_key()), newest);
}

#[test]
fn plain_queues_share_their_rules() {
    let mut topology = topology();
    let [first, second] = ["a", "b"].map(|name| topology.declare_queue(ROOT, name.into(), ME).unwrap().id);
    assert!(Arc::ptr_eq(topology.queue_rules(first), topology.queue_rules(second)));
}

#[test]
fn a_queue_of_the_newest_takes_no_priority_and_no_other_overflow() {
    let mut topology = topology();
    import(&mut topology, &[policy("p", "", "all", 0, json!({"overflow": "block"}))], &[]).unwrap();
    for newest in [Queue::new("a").keep_newest(1), Queue::new("b").newest_per_key()] {
        for (queue, culprit) in [
            (newest.clone().max_priority(1), "x-max-priority 1"),
            (newest.clone().overflow(Overflow::Block), "x-overflow \"block\""),
        ] {
            let refusal = topology.declare_queue(ROOT, queue, ME).unwrap_err();
            assert!(matches!(&refusal, Refusal::Invalid(text) if text.contains(culprit)), "{refusal}");
        }
        assert_eq!(rules_of(&mut topology, newest).overflow, Overflow::DropHead);
    }
    assert_eq!(rules_of(&mut topology, Queue::new("plain")).overflow, Overflow::Block);
}

#[test]
fn the_lowest_number_counts_and_otherwise_argument_then_operator_policy_then_policy() {
    let ordinary = json!({
        "message-ttl": 10, "expires": 30, "max-length": 20, "overflow": "reject-publish",
        "dead-letter-exchange": "policy", "dead-letter-routing-key": "policy",
    });
    let operator = json!({"message-ttl": 20, "expires": 10, "max-length": 30, "overflow": "reject-publish-dlx"});
    let mut topology = topology();
    let warnings =
        import(&mut topology, &[policy("p", "", "all", 0, ordinary)], &[policy("o", "", "all", 0, operator)]);
    assert_eq!(warnings, Ok(vec![]));
    let from_policies = QueueRules {
        message_ttl_ms: Some(10),
        expires_ms: Some(10),
        max_length: Some(20),
        overflow: Overflow::RejectPublishDlx,
        dead_letter: dead_letter("policy", "policy"),
        ..QueueRules::default()
    };
    assert_eq!(rules_of(&mut topology, Queue::new("plain")), from_policies);
    let own =
        json!({"x-message-ttl": 15, "x-max-length": 5, "x-overflow": "drop-head", "x-dead-letter-exchange": "own"});
    let (max_length, overflow, dead_letter) = (Some(5), Overflow::DropHead, dead_letter("own", "policy"));
    assert_eq!(
        rules_of(&mut topology, queue_with(own)),
        QueueRules { max_length, overflow, dead_letter, ..from_policies }
    );
    assert_eq!(topology.queue_policies(topology.queue_id(ROOT, "q").unwrap()), (Some("p"), Some("o")));
}

#[test]
fn a_policy_applies_only_to_the_types_that_it_names_and_that_have_its_keys() {
    let policies = [
        policy("any", "", "queues", 0, json!({"max-length-bytes": 1})),
        policy("exchanges", "", "exchanges", 9, json!({"alternate-exchange": "x"})),
        policy("classic", "^named", "classic_queues", 1, json!({"max-length-bytes": 2})),
        policy("quorum", "^named", "quorum_queues", 1, json!({"max-length-bytes": 3})),
        policy("stream", "^named", "streams", 1, json!({"max-length-bytes": 4})),
        policy("ttl", "^keyed", "all", 1, json!({"message-ttl": 1})),
        policy("limit", "^keyed", "all", 2, json!({"delivery-limit": 1})),
    ];
    let mut topology = topology();
    import(&mut topology, &policies, &[]).unwrap();
    for (prefix, expected) in [("named", ["classic", "quorum", "stream"]), ("keyed", ["ttl", "limit", "any"])] {
        for (kind, expected) in ["classic", "quorum", "stream"].into_iter().zip(expected) {
            let queue = Queue { name: format!("{prefix}-{kind}"), ..queue_with(json!({"x-queue-type": kind})) };
            let id = topology.declare_queue(ROOT, queue, ME).unwrap().id;
            assert_eq!(topology.queue_policies(id), (Some(expected), None), "{prefix} {kind}");
        }
    }
}

#[test]
fn a_new_policy_changes_just_the_queues_whose_rules_it_changes() {
    let mut topology = topology();
    let queues = [Queue::new("a"), Queue::new("a2").max_length(1), Queue::new("b")];
    let [id, ..] = queues.map(|queue| topology.declare_queue(ROOT, queue, ME).unwrap().id);
    topology.take_changes();
    for (pattern, max_length) in [("^a", Some(5)), ("^z", None)] {
        import(&mut topology, &[], &[policy("p", pattern, "queues", 0, json!({"max-length": 5}))]).unwrap();
        let rules = QueueRules { max_length, ..QueueRules::default() }.into();
        assert_eq!(topology.take_changes(), [Change::SetQueueRules { id, rules }]);
    }
}

#[test]
fn a_policy_key_with_a_bad_value_is_refused_and_one_with_no_effect_is_named() {
    let mut topology = topology();
    let refusal = import(&mut topology, &[policy("p", "", "all", 0, json!({"message-ttl": "1"}))], &[]).unwrap_err();
    assert!(refusal.to_string().contains(r#""p": policy key message-ttl is "1": it must be a whole"#), "{refusal}");

    let policies = [policy("p", "", "exchanges", 0, json!({"expires": 1}))];
    let operator_policies = [policy("o", "", "all", 0, json!({"dead-letter-exchange": "x"}))];
    assert_eq!(
        import(&mut topology, &policies, &operator_policies).unwrap(),
        [
            r#"policy key "expires" is kept but not enforced: policy "p""#,
            r#"policy key "dead-letter-exchange" is kept but not enforced: operator policy "o""#,
        ]
    );
    assert_eq!(rules_of(&mut topology, Queue::new("q")), QueueRules::default());
}

#[test]
fn a_policy_can_bound_retained_messages_but_not_delete_their_queue() {
    let mut topology = topology();
    let definition = json!({"max-length": 5, "expires": 1, "overflow": "block", "dead-letter-exchange": "x"});
    import(&mut topology, &[policy("p", "", "all", 0, definition)], &[]).unwrap();
    topology.declare_exchange(ROOT, Exchange::new("x", Topic).retaining()).unwrap();
    let rules = topology.queue_rules(topology.queue_id(ROOT, "amq.retained.x").unwrap());
    assert_eq!(**rules, QueueRules { max_length: Some(5), newest_per_key: true, ..QueueRules::default() });
}

//! The rules for importing and exporting.

use crate::settings::Limits;
use crate::topology::{Change, Topology};
use ringway_ipc::{Exchange, ExchangeType, Refusal};
use serde_json::{Value as Json, json};

fn imported(file: &Json) -> (Topology, Vec<String>) {
    let mut topology = Topology::new(Limits::default());
    let report = topology.import(&file.to_string(), "/", false).unwrap();
    (topology, report.warnings)
}

fn exported(topology: &Topology) -> Json {
    serde_json::from_str(&topology.export()).unwrap()
}

/// Also checks that the refusal changed nothing.
fn refusal(text: &str, strict: bool) -> String {
    let mut topology = Topology::new(Limits::default());
    topology.take_changes();
    let before = topology.export();
    let refusal = topology.import(text, "/", strict).unwrap_err();
    assert_eq!((topology.export(), topology.take_changes()), (before, vec![]));
    refusal.to_string()
}

/// The changes of alternate exchange since the last call, as `exchange>alternate`.
fn new_alternates(topology: &mut Topology) -> Vec<String> {
    let changes = topology.take_changes().into_iter().filter_map(|change| match change {
        Change::SetAlternate { id, alternate } => {
            Some(format!("{}>{}", topology.exchange(id)?.name, alternate.unwrap_or_default()))
        }
        _ => None,
    });
    changes.collect()
}

#[test]
fn a_refusal_names_the_place_the_entry_and_the_cause() {
    for (text, expected) in [
        ("{\"queues\": [\n{\"name\": \"q\"},\n]}", "trailing comma at line 3 column 1"),
        (
            "{\"queues\": [{\"name\": \"q\"},\n{\"name\": \"r\", \"durable\": \"yes\"}]}",
            r#"line 2, queues[1] "r": "durable""#,
        ),
        (
            r#"{"vhosts": [{"name": "v"}], "exchanges": [{"name": "x", "type": "odd"}]}"#,
            r#""x": unknown exchange type"#,
        ),
        (r#"{"bindings": [{"source": "x"}]}"#, r#"bindings[0] "x": missing field `destination`"#),
        (r#"{"queues": [], "queues": []}"#, "duplicate field `queues`"),
        (r#"{"queues": {}}"#, r#""queues": invalid type: map"#),
        (r#"{"policies": [{"name": "p", "pattern": "(", "definition": {"a": 1}}]}"#, r#""p": the pattern "(""#),
        ("[]", "not a definitions file"),
        (" \n", "it is empty"),
    ] {
        let refusal = refusal(text, false);
        assert!(refusal.contains(expected), "{refusal}");
    }
}

#[test]
fn a_limit_stays_a_limit_and_names_the_entry() {
    let mut topology = Topology::new(Limits { max_queues: 1, ..Limits::default() });
    let refusal = topology.import(r#"{"queues": [{"name": "q"}, {"name": "r"}]}"#, "/", false).unwrap_err();
    assert!(matches!(&refusal, Refusal::Limit(limit) if limit.what.contains(r#"queues[1] "r""#)), "{refusal}");
}

#[test]
fn strict_refuses_with_every_warning() {
    let refusal = refusal(r#"{"queus": [], "queues": [{"name": "q", "durabel": true}]}"#, true);
    assert!(refusal.contains(r#"section: "queus""#) && refusal.contains(r#""durabel": queue "q""#), "{refusal}");
}

#[test]
fn a_sparse_file_with_a_bom_loads_without_warnings() {
    let text = "\u{feff}{\"rabbit_version\": \"3.6.0\", \"users\": null,\r\n\
        \"bindings\": [{\"source\": \"amq.topic\", \"destination\": \"q\", \"arguments\": []}],\r\n\
        \"queues\": [{\"name\": \"q\", \"auto_delete\": true}, {\"name\": \"r\", \"vhost\": \"\\/other\"}]}";
    let mut topology = Topology::new(Limits::default());
    let report = topology.import(text, "home", true).unwrap();
    assert_eq!((report.queues, report.bindings), (2, 1));
    assert_eq!(topology.vhost_names(), ["/", "/other", "home"]);
    assert_eq!(topology.bindings(topology.vhost_id("home").unwrap()).len(), 1);
}

#[test]
fn what_exists_with_other_settings_is_left_as_it_is() {
    let (topology, warnings) =
        imported(&json!({"exchanges": [{"name": "x", "type": "topic"}, {"name": "x", "type": "direct"}]}));
    assert_eq!(exported(&topology)["exchanges"][0]["type"], "topic");
    assert!(warnings[0].starts_with(r#"left as it is: exchange "x" exists with type "topic""#), "{warnings:?}");
}

#[test]
fn each_skipped_entry_is_named() {
    let (topology, warnings) = imported(&json!({
        "queues": [{"name": "amq.gen-1"}],
        "bindings": [
            {"source": "amq.topic", "destination": "q"},
            {"source": "x", "destination": "q"},
            {"source": "", "destination": "q"},
        ],
        "permissions": [{"user": "nobody", "configure": "", "read": "", "write": ""}],
    }));
    assert_eq!(exported(&topology), exported(&Topology::new(Limits::default())));
    assert_eq!(
        warnings,
        [
            r#"skipped, as the name is reserved for the server: queue "amq.gen-1""#,
            r#"skipped, as its queue is not declared: binding from "amq.topic" to queue "q" with key """#,
            r#"skipped, as its source is not declared: binding from "x" to queue "q" with key """#,
            r#"skipped, as the default exchange takes no bindings: binding from "" to queue "q" with key """#,
            r#"skipped, as the user is not declared: permissions of "nobody""#,
        ]
    );
}

#[test]
fn ten_thousand_warnings_of_a_kind_make_one_line() {
    let queues = Vec::from_iter((0..10_000).map(|n| json!({"name": n.to_string(), "arguments": {"x-max-age": "1D"}})));
    assert_eq!(
        imported(&json!({"queues": queues})).1,
        [r#"argument "x-max-age" is kept but not enforced: queue "0", queue "1", queue "2", and 9997 more"#]
    );
}

#[test]
fn an_export_keeps_everything_and_imports_to_itself() {
    let file = json!({
        "vhosts": [{"name": "/"}, {"name": "v", "metadata": {"description": "é"}}],
        "users": [{"name": "u", "password": "secret", "tags": "monitoring"}],
        "permissions": [{"user": "u", "vhost": "v", "configure": "", "read": ".*", "write": ""}],
        "topic_permissions": [{"user": "u", "vhost": "v", "exchange": "x", "read": ".*", "write": ""}],
        "parameters": [{"vhost": "v", "component": "shovel", "name": "s", "value": {"src-uri": "amqp://u:secret@"}}],
        "global_parameters": [{"name": "cluster_name", "value": "c"}],
        "policies": [{"vhost": "v", "name": "p", "pattern": "", "definition": {"max-length": 1}}],
        "exchanges": [{
            "name": "x", "vhost": "v", "type": "headers", "durable": false, "auto_delete": true, "internal": true,
            "arguments": {"alternate-exchange": "y"},
        }],
        "queues": [{"name": "q", "vhost": "v", "durable": true, "auto_delete": false, "arguments": {"x-expires": 5}}],
        "bindings": [{
            "source": "x", "vhost": "v", "destination": "q", "destination_type": "queue", "routing_key": "",
            "arguments": {"real": 1.0, "whole": 1, "void": null},
        }],
    });
    let (mut topology, warnings) = imported(&file);
    assert_eq!(exported(&topology), file);
    assert_eq!(imported(&exported(&topology)).0.export(), topology.export());
    assert_eq!(warnings.len(), 3, "{warnings:?}");
    assert!(!warnings.concat().contains("secret"));

    topology.delete_vhost("v").unwrap();
    assert!(!topology.export().contains(r#""v""#));
}

#[test]
fn a_hash_that_rabbitmq_would_refuse_is_left_out() {
    let md5 = "AAAAAAAAAAAAAAAAAAAAAAAAAAA=";
    let users = json!([{"name": "a", "password_hash": "not base64"}, {"name": "b", "password_hash": md5},
{"name": "c", "password": "p", "password_hash": md5}]);
    let (topology, warnings) = imported(&json!({"users": users}));
    assert!(warnings[1].starts_with("unusable password hash") && warnings[1].ends_with(r#": user "a""#));
    assert_eq!(
        exported(&topology)["users"],
        json!([
            {"name": "a", "password_hash": "", "tags": []},
            {"name": "b", "password_hash": md5, "hashing_algorithm": "rabbit_password_hashing_md5", "tags": []},
            {"name": "c", "password": "p", "tags": []},
        ])
    );
}

#[test]
fn mirroring_is_left_out_so_that_rabbitmq_4_loads_the_export() {
    let only_mirroring = json!({"name": "b", "pattern": "", "definition": {"ha-mode": "all"}});
    let (topology, warnings) = imported(&json!({
        "policies": [{"name": "a", "pattern": "", "definition": {"ha-mode": "all", "expires": 1}}, only_mirroring],
        "parameters": [{"component": "operator_policy", "name": "c", "value": only_mirroring}],
    }));
    assert!(
        warnings[0].contains("mirroring") && warnings[0].ends_with(r#"policy "a", policy "b", operator policy "c""#)
    );
    let export = exported(&topology);
    assert_eq!(export["policies"], json!([{"name": "a", "pattern": "", "definition": {"expires": 1}, "vhost": "/"}]));
    assert_eq!(export["parameters"], json!([]));
}

#[test]
fn a_misspelt_field_of_a_policy_is_named() {
    let policy = json!({"name": "p", "pattern": "", "apply_to": "queues", "definition": {"alternate-exchange": "y"}});
    let warnings = imported(&json!({"policies": [policy]})).1;
    assert_eq!(warnings, [r#"the unknown field "apply_to" is kept but has no effect: policy "p""#]);
}

#[test]
fn the_order_of_a_files_fields_does_not_show_in_the_export() {
    let export = |parameter| imported(&json!({"global_parameters": [parameter]})).0.export();
    assert_eq!(
        export(json!({"name": "n", "value": {"a": 1, "b": 2}})),
        export(json!({"value": {"b": 2, "a": 1}, "name": "n"}))
    );
}

#[test]
fn the_highest_matching_policy_gives_the_alternate_unless_the_exchange_has_its_own() {
    let policy = |name, pattern, priority, definition| json!({"name": name, "pattern": pattern, "priority": priority, "definition": definition});
    let exchange = |name| json!({"name": name, "type": "direct"});
    let (mut topology, _) = imported(&json!({
        "policies": [
            policy("low", r"^(?!amq\.)", 0, json!({"alternate-exchange": "low"})),
            policy("high", "^b", 1, json!({"alternate-exchange": "high"})),
            policy("other", "^c", 1, json!({"federation-upstream-set": "all"})),
        ],
        "exchanges": [
            exchange("a"), exchange("b"), exchange("c"),
            {"name": "b2", "type": "direct", "arguments": {"alternate-exchange": "own"}},
        ],
    }));
    assert_eq!(new_alternates(&mut topology), ["a>low", "b>high", "b2>own"]);

    topology.declare_exchange(topology.vhost_id("/").unwrap(), Exchange::new("later", ExchangeType::Topic)).unwrap();
    assert_eq!(new_alternates(&mut topology), ["later>low"]);

    let narrower = json!({"policies": [policy("low", "^a$", 0, json!({"alternate-exchange": "new"}))]});
    let report = topology.import(&narrower.to_string(), "/", false).unwrap();
    assert_eq!(report.warnings, [r#"replaced an earlier definition: policy "low""#]);
    assert_eq!(new_alternates(&mut topology), ["a>new", "later>"]);
}

#[test]
fn a_pattern_that_backtracks_without_end_is_refused() {
    let file = json!({
        "policies": [{"name": "p", "pattern": r"^(a|aa)+\1(?=b)", "definition": {"alternate-exchange": "y"}}],
        "exchanges": [{"name": "a".repeat(200), "type": "direct"}],
    });
    assert!(refusal(&file.to_string(), false).contains(r#"policy "p" backtracks"#));
}

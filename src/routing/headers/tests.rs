use super::HeadersIndex;
use crate::routing::tests::{Turn, churn, listed, seeded, steps, table, target};
use crate::topology::{Edge, ExchangeId, QueueId, Target};
use proptest::prelude::*;
use proptest::{collection::vec, option, sample::select};
use ringway_ipc::{Table, Value};
use std::collections::BTreeSet;

/// The rule, header by header, for the values that [`fields`] makes.
fn plainly_matches(arguments: &Table, headers: &Table) -> bool {
    let mode = arguments.get("x-match").unwrap_or("all".into());
    let mode = mode.as_str().unwrap();
    let counts = |name: &str| name != "x-match" && (mode.ends_with("-with-x") || !name.starts_with("x-"));
    let mut met = arguments.iter().filter(|(name, _)| counts(name)).map(|(name, wanted)| {
        let Some((_, actual)) = headers.iter().filter(|header| header.0 == name && name != "BCC").last() else {
            return false;
        };
        wanted == Value::Void || wanted == actual || wanted.as_integer().is_some_and(|n| actual.as_integer() == Some(n))
    });
    if mode.starts_with("any") { met.any(|met| met) } else { met.all(|met| met) }
}

fn fields(most: usize) -> impl Strategy<Value = Vec<(&'static str, Value)>> {
    let names = select(&["a", "b", "c", "x-d", "BCC", "a-name-of-over-fifteen-bytes"][..]);
    let values =
        vec![Value::Void, 1u8.into(), 1i64.into(), 2.into(), "1".into(), "a value of over fifteen bytes".into()];
    vec((names, select(values)), 0..=most)
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn the_index_agrees_with_plain_matching_under_churn(
        steps in steps((0..2u32, target(), option::of(select(&["all", "any", "all-with-x", "any-with-x"][..])), fields(3))),
        messages in vec(fields(7).prop_map(table), 6),
    ) {
        let mut index = HeadersIndex::default();
        let edge_of = |(source, target, mode, mut fields): (_, _, Option<&str>, Vec<_>)| {
            fields.extend(mode.map(|mode| ("x-match", mode.into())));
            Edge { source: ExchangeId(source), target, key: "".into(), arguments: table(fields).sorted() }
        };
        for Turn { binds, edge, bound } in churn(steps, edge_of) {
            if binds { index.bind(&edge) } else { index.unbind(&edge) }
            for (headers, source) in messages.iter().zip([0, 1].map(ExchangeId).into_iter().cycle()) {
                let matching = bound.iter().filter(|edge| edge.source == source && plainly_matches(&edge.arguments, headers));
                let expected = Vec::from_iter(BTreeSet::from_iter(matching.map(|edge| edge.target)));
                prop_assert_eq!(listed(index.targets(source, headers.encoded())), expected);
            }
        }
        prop_assert!(index.names.is_empty() && index.values.is_empty() && index.trie.items() == 0);
    }
}

fn matches(wanted: &Value, actual: &Value) -> bool {
    let [arguments, headers] = [wanted, actual].map(|value| table([("v", value.clone())]));
    let mut index = HeadersIndex::default();
    index.bind(&Edge { source: ExchangeId(0), target: Target::Queue(QueueId(0)), key: "".into(), arguments });
    !index.targets(ExchangeId(0), headers.encoded()).is_empty()
}

#[test]
fn values_match_within_their_group_and_no_other() {
    let pair = |first, second| Value::Table(table([(first, true.into()), (second, true.into())]));
    let groups: [&[Value]; _] = [
        &[1i8.into(), 1u8.into(), 1i16.into(), 1u16.into(), 1i32.into(), 1u32.into(), 1i64.into()],
        &[(-1i8).into(), (-1i64).into()],
        &[255u8.into()],
        &[1f32.into(), 1f64.into()],
        &[0.1f32.into()],
        &[0.1f64.into()],
        &["1".into(), b"1"[..].into()],
        &[true.into()],
        &[Value::Decimal { scale: 1, value: 10 }],
        &[Value::Decimal { scale: 2, value: 100 }],
        &[Value::Array(vec![1i32.into()])],
        &[Value::Array(vec![1i64.into()])],
        &[pair("a", "b")],
        &[pair("b", "a")],
        &[Value::Array(Vec::new()), Table::new().into()],
    ];
    let values =
        || groups.iter().enumerate().flat_map(|(group, values)| values.iter().map(move |value| (group, value)));
    for (group, wanted) in values() {
        assert!(matches(&Value::Void, wanted) && !matches(wanted, &Value::Void));
        for (other_group, actual) in values() {
            assert_eq!(matches(wanted, actual), group == other_group, "{wanted:?} and {actual:?}");
        }
    }
}

#[test]
fn a_timestamp_is_milliseconds_in_a_message_and_seconds_in_a_binding() {
    let time = Value::Timestamp(65);
    assert!(matches(&65_000.into(), &time) && matches(&time, &65.into()));
    assert!(!matches(&time, &time) && !matches(&65.into(), &time));
}

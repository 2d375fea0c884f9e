use super::TopicIndex;
use crate::routing::tests::{Turn, churn, listed, seeded, steps, target};
use crate::topology::{Edge, ExchangeId, QueueId, Target};
use proptest::prelude::*;
use proptest::{collection::vec, sample::select};
use ringway_ipc::Table;
use std::collections::BTreeSet;

const ROOMY: usize = 64 << 20;
/// What an empty cache and the smallest allocations take, outside the budget.
const FIXED_BYTES: usize = 1024;

fn words(key: &str) -> Vec<&str> {
    if key.is_empty() { Vec::new() } else { key.split('.').collect() }
}

/// The rule, word by word. `fits[n]` says whether the pattern so far matches the key's first `n` words.
fn plainly_matches(pattern: &str, key: &str) -> bool {
    let key = words(key);
    let mut fits = Vec::from_iter((0..=key.len()).map(|n| n == 0));
    for word in words(pattern) {
        let next = |n: usize| match word {
            "#" => fits[..=n].contains(&true),
            _ => n > 0 && fits[n - 1] && (word == "*" || word == key[n - 1]),
        };
        fits = (0..=key.len()).map(next).collect();
    }
    fits[key.len()]
}

fn edge(pattern: &str, queue: u32) -> Edge {
    Edge { source: ExchangeId(0), target: Target::Queue(QueueId(queue)), key: pattern.into(), arguments: Table::new() }
}

fn index_of(edges: &[Edge], budget: usize) -> TopicIndex {
    let mut index = TopicIndex { small_trie: usize::MAX, ..TopicIndex::new(budget) };
    edges.iter().for_each(|edge| index.bind(edge));
    index
}

fn expected(edges: &[Edge], source: ExchangeId, key: &str) -> Vec<Target> {
    let matching = edges.iter().filter(|edge| edge.source == source && plainly_matches(&edge.key, key));
    Vec::from_iter(BTreeSet::from_iter(matching.map(|edge| edge.target)))
}

fn check(index: &mut TopicIndex, edges: &[Edge], source: ExchangeId, key: &str) {
    assert_eq!(listed(index.targets(source, key.as_bytes())), expected(edges, source, key), "key {key:?}");
}

fn check_batch(index: &mut TopicIndex, edges: &[Edge], messages: &[(ExchangeId, &str)]) {
    index.start_batch();
    let lookups = Vec::from_iter(messages.iter().map(|&(source, key)| index.add_to_batch(source, key.as_bytes())));
    index.finish_batch();
    for (&(source, key), lookup) in messages.iter().zip(lookups) {
        assert_eq!(listed(index.found(lookup)), expected(edges, source, key), "key {key:?}");
    }
}

fn dotted() -> impl Strategy<Value = String> {
    let common = select(&["a", "b", "*", "#"][..]);
    let odd = select(&["", "é", "a#", "fifteen-letters", "sixteen--letters", "sixteen--letters-and-more"][..]);
    vec(prop_oneof![4 => common, 1 => odd], 0..5).prop_map(|words| words.join("."))
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn the_automaton_agrees_with_plain_matching_under_churn(
        budget in select(&[ROOMY, ROOMY, 4000, 600, 0][..]),
        steps in steps((0..3u32, target(), dotted())),
        keys in vec(dotted(), 8),
        small_trie in select(&[0, 3, usize::MAX][..]),
    ) {
        let mut index = TopicIndex { small_trie, ..TopicIndex::new(budget) };
        let edge_of = |(source, target, key): (_, _, String)| Edge { source: ExchangeId(source), target, ..edge(&key, 0) };
        for Turn { binds, edge, bound } in churn(steps, edge_of) {
            if binds { index.bind(&edge) } else { index.unbind(&edge) }
            // The same keys each time, so that they meet what the cache held before the step.
            let messages = Vec::from_iter(keys.iter().flat_map(|key| (0..3).map(|id| (ExchangeId(id), key.as_str()))));
            check_batch(&mut index, &bound, &messages[6..]);
            messages[..12].iter().for_each(|&(source, key)| check(&mut index, &bound, source, key));
            prop_assert!(index.dfa.allocated_bytes() <= budget + FIXED_BYTES);
        }
        prop_assert!(index.patterns.is_empty() && index.patterns.items() == 0);
    }
}

/// Enough words for the maps to split, and patterns and keys on both sides of what a shelf can hold.
#[test]
fn a_large_table_agrees_with_plain_matching_as_it_fills_and_empties() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut draw = |wildcards: &[&str], rare: u32| {
        let common = ["a", "b", "a-word-that-is-not-short"].iter().chain(wildcards).copied();
        let mut words =
            Vec::from_iter((0..random.usize(..11)).map(|_| random.choice(Vec::from_iter(common.clone())).unwrap()));
        let rare = format!("{rare:0width$}", width = rare as usize % 20);
        words.insert(random.usize(..=words.len()), &rare);
        words.join(".")
    };
    // The first rare words have more patterns than a shelf takes.
    let rare_words = Vec::from_iter((0..9000).map(|n| if n % 3 == 0 { n % 100 } else { n }));
    let edges = Vec::from_iter(rare_words.iter().map(|&rare| (rare, edge(&draw(&["*", "*", "#"], rare), rare % 7))));
    let (mut index, mut matched) = (TopicIndex::new(ROOMY), 0);
    edges.iter().for_each(|(_, edge)| index.bind(edge));
    assert!(!index.patterns.shelves.is_empty());
    for (round, leaving) in edges.chunks(1500).enumerate() {
        for (rare, pattern) in edges.iter().step_by(13) {
            let bound = Vec::from_iter(edges[round * 1500..].iter().filter(|it| it.0 == *rare).map(|it| it.1.clone()));
            let filled = |run: &str| pattern.key.replace('*', "b").replace('#', run);
            let keys = [filled("a"), filled("b.b.a.a.a.b.a.a.b"), filled("b") + ".a", draw(&[], *rare)];
            check_batch(&mut index, &bound, &keys.each_ref().map(|key| (ExchangeId(0), key.as_str())));
            matched += expected(&bound, ExchangeId(0), &keys[1]).len();
        }
        leaving.iter().for_each(|(_, edge)| index.unbind(edge));
    }
    assert!(matched > 2000 && index.patterns.is_empty() && index.patterns.items() == 0);
}

#[test]
fn patterns_with_exponentially_many_states_stay_within_the_budget() {
    const BUDGET: usize = 256 << 10;
    let anywhere = Vec::from_iter((0..50).map(|n| edge(&format!("#.w{n}.#"), n)));
    let repeated = |unit: &str, queue| edge(&[unit].repeat(queue as usize + 1).join("."), queue);
    let wild = (0..40).flat_map(|n| [repeated("#", n), repeated("#.*", 40 + n % 20), repeated("#.w1.*", n % 5)]);
    let mut random = fastrand::Rng::with_seed(1);
    for edges in [anywhere, Vec::from_iter(BTreeSet::from_iter(wild))] {
        let (mut index, mut most) = (index_of(&edges, BUDGET), 0);
        for _ in 0..400 {
            let key = Vec::from_iter((0..random.usize(..50)).map(|_| format!("w{}", random.u32(..50).pow(2) / 50)));
            check(&mut index, &edges, ExchangeId(0), &key.join("."));
            most = most.max(index.dfa.allocated_bytes());
        }
        assert!((BUDGET / 10..=BUDGET).contains(&most), "{most}");
    }
}

#[test]
fn unknown_words_and_unrelated_bindings_build_no_states() {
    let edges = [edge("orders.*.paid", 0), edge("users.old", 1)];
    let mut index = index_of(&edges, ROOMY);
    check(&mut index, &edges, ExchangeId(0), "orders.0.paid");
    let built = index.dfa.states_built();
    for id in 1..100 {
        let unrelated = edge(&format!("users.u{id}"), id);
        index.bind(&unrelated);
        check(&mut index, &edges, ExchangeId(0), &format!("orders.{id}.paid"));
        index.unbind(&unrelated);
    }
    assert_eq!(index.dfa.states_built(), built);
}

#[test]
fn a_change_to_a_node_that_thousands_of_states_hold_is_followed() {
    // With 2,000 states they are retired, and with 6,000 the cache starts afresh.
    for count in [2000, 6000] {
        let mut index = index_of(&Vec::from_iter((0..count).map(|n| edge(&format!("#.w{n}"), n))), ROOMY);
        let mut reaches_new_queue = |change: fn(&mut TopicIndex, &Edge), pattern| {
            change(&mut index, &edge(pattern, count));
            (0..count).filter(|n| !index.targets(ExchangeId(0), format!("w{n}.end").as_bytes()).is_empty()).count()
        };
        assert_eq!(reaches_new_queue(TopicIndex::bind, "end"), 0);
        assert_eq!(reaches_new_queue(TopicIndex::bind, "#.end"), count as usize);
        assert_eq!(reaches_new_queue(TopicIndex::unbind, "#.end"), 0);
    }
}

#[test]
fn a_state_too_large_for_the_cache_does_not_shut_others_out() {
    let mut edges = Vec::from_iter((0..1000).map(|queue| edge("#", queue)));
    edges.push(Edge { source: ExchangeId(1), ..edge("a", 0) });
    let mut index = index_of(&edges, 2000);
    check(&mut index, &edges, ExchangeId(0), "a");
    let built = index.dfa.states_built();
    check(&mut index, &edges, ExchangeId(1), "a");
    assert!(index.dfa.states_built() > built);
}

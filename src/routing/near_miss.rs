//! Why a binding that does not match comes close. Nothing here decides whether one matches.

use super::headers::{self, Rule, Side};
use super::message::Message;
use crate::topology::Edge;
use ringway_ipc::table::{RawField, RawValue};
use ringway_ipc::{ExchangeType, Value};

/// What stands between a binding and a message.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Gap {
    /// The number of words or headers that are wrong, then of the characters to change in them.
    distance: (usize, usize),
    pub reason: String,
}

/// The most faults that a reason names.
const MAX_FAULTS: usize = 3;
/// Comparing texts takes quadratic time, and those in headers can be long.
const MAX_COMPARED_CHARS: usize = 64;
const CASE_HINT: &str = " (letter case counts)";

/// The pairs of adjacent bytes in a message, for choosing the bindings whose gap is worth measuring.
pub struct Likeness {
    has_pair: Vec<bool>,
    key_len: usize,
}

impl Likeness {
    pub fn new(message: &Message<'_>) -> Likeness {
        let mut has_pair = vec![false; 1 << u16::BITS];
        pairs(message.key).chain(pairs(message.headers)).for_each(|pair| has_pair[pair] = true);
        Likeness { has_pair, key_len: message.key.len() }
    }

    /// The number of a binding's pairs that the message lacks, then the difference in length. It takes linear time.
    pub fn rough_distance(&self, kind: ExchangeType, edge: &Edge) -> (usize, usize) {
        let lacking = |bytes| pairs(bytes).filter(|&pair| !self.has_pair[pair]).count();
        match kind {
            ExchangeType::Headers => (lacking(edge.arguments.encoded()), 0),
            _ => (
                edge.key.split(['*', '#']).map(str::as_bytes).map(lacking).sum(),
                edge.key.len().abs_diff(self.key_len),
            ),
        }
    }
}

fn pairs(bytes: &[u8]) -> impl Iterator<Item = usize> {
    bytes.windows(2).map(|pair| u16::from_le_bytes([pair[0], pair[1]].map(|byte| byte.to_ascii_lowercase())).into())
}

/// The gap to a binding that is known not to match.
pub fn gap(kind: ExchangeType, edge: &Edge, message: &Message<'_>) -> Option<Gap> {
    let key = String::from_utf8_lossy(message.key);
    match kind {
        ExchangeType::Direct => Some(direct_gap(&edge.key, &key)),
        ExchangeType::Topic => Some(topic_gap(&edge.key, &key)),
        ExchangeType::Headers => Some(headers_gap(&Rule::new(&edge.arguments), message.headers)),
        ExchangeType::Fanout => None,
    }
}

impl Gap {
    fn new(edits: usize, reason: String) -> Gap {
        Gap { distance: (1, edits), reason }
    }

    /// `subject` is `actual`, but should be `wanted`.
    fn between(subject: &str, actual: &str, wanted: &str) -> Gap {
        let [actual_start, wanted_start] =
            [actual, wanted].map(|text| String::from_iter(text.chars().take(MAX_COMPARED_CHARS)).to_lowercase());
        let hint = if actual.to_lowercase() == wanted.to_lowercase() { CASE_HINT } else { "" };
        let edits = strsim::osa_distance(&actual_start, &wanted_start);
        Gap::new(edits, format!("{subject} is {actual:?}, not {wanted:?}{hint}"))
    }

    fn sum(faults: Vec<Gap>) -> Gap {
        let mut reasons = Vec::from_iter(faults.iter().take(MAX_FAULTS).map(|fault| fault.reason.clone()));
        if faults.len() > MAX_FAULTS {
            reasons.push(format!("and {} more", faults.len() - MAX_FAULTS));
        }
        let distance = faults.iter().fold((0, 0), |sum, fault| (sum.0 + fault.distance.0, sum.1 + fault.distance.1));
        Gap { distance, reason: reasons.join("; ") }
    }
}

fn words(key: &str) -> Vec<&str> {
    if key.is_empty() { Vec::new() } else { key.split('.').collect() }
}

fn direct_gap(binding_key: &str, key: &str) -> Gap {
    let mut gap = Gap::between("the key", key, binding_key);
    if words(binding_key).iter().any(|&word| word == "*" || word == "#") {
        gap.reason += " (* and # are wildcards only on a topic exchange)";
        gap.distance = gap.distance.min(topic_gap_outside_hashes(binding_key, key).distance);
    }
    gap
}

fn topic_gap(pattern: &str, key: &str) -> Gap {
    let mut gap = topic_gap_outside_hashes(pattern, key);
    if gap.reason.is_empty() {
        let (pattern, key) = (words(pattern), words(key));
        let first = pattern.iter().position(|&word| word == "#").unwrap_or(0);
        let last = pattern.iter().rposition(|&word| word == "#").unwrap_or(0);
        let inner = pattern.get(first + 1..last).unwrap_or_default();
        let absent = inner.iter().filter(|word| !["*", "#"].contains(word) && !key.contains(word));
        let closest = |wanted: &&str| {
            let gaps = key.iter().zip(1..).map(|(word, number)| Gap::between(&format!("word {number}"), word, wanted));
            gaps.min()
        };
        gap = Gap::sum(absent.filter_map(closest).collect());
        if gap.reason.is_empty() {
            gap = Gap::new(1, format!("the key lacks {:?} in that order and place", inner.join(".")));
        }
    }
    if words(pattern).iter().any(|word| word.len() > 1 && word.contains(['*', '#'])) {
        gap.reason += " (* and # are wildcards only as whole words)";
    }
    gap
}

/// Lines up the words before the first `#` from the left, and those after the last from the right.
fn topic_gap_outside_hashes(pattern: &str, key: &str) -> Gap {
    let (pattern, key) = (words(pattern), words(key));
    let needed = pattern.iter().filter(|&&word| word != "#").count();
    let is_open = needed < pattern.len();
    let numbered = || key.iter().zip(1..key.len() + 1);
    let from_left = pattern.iter().take_while(|&&word| word != "#").zip(numbered());
    let from_right = pattern.iter().rev().take_while(|&&word| word != "#").zip(numbered().rev());
    let pairs = from_left.chain(from_right.filter(|_| is_open && key.len() >= needed));
    let mut faults = Vec::from_iter(
        pairs
            .filter(|&(&wanted, (&actual, _))| wanted != "*" && wanted != actual)
            .map(|(wanted, (actual, number))| Gap::between(&format!("word {number}"), actual, wanted)),
    );
    if key.len() < needed || (key.len() > needed && !is_open) {
        let (plural, at_least) = (if key.len() == 1 { "" } else { "s" }, if is_open { "at least " } else { "" });
        let reason = format!("the key has {} word{plural}, and the pattern needs {at_least}{needed}", key.len());
        let off_by = key.len().abs_diff(needed);
        // A whole word is further off than a slip of a letter or two.
        faults.insert(0, Gap { distance: (off_by, 3 * off_by), reason });
    }
    Gap::sum(faults)
}

fn headers_gap(rule: &Rule<'_>, headers: &[u8]) -> Gap {
    let faults = rule.conditions.iter().filter_map(|condition| header_gap(condition, headers));
    if !rule.any {
        return Gap::sum(faults.collect());
    }
    let nothing_to_match = || Gap::new(usize::MAX, "x-match is \"any\", but the binding has no header to match".into());
    faults.min().unwrap_or_else(nothing_to_match)
}

/// `None` if the condition is met.
fn header_gap(condition: &RawField<'_>, headers: &[u8]) -> Option<Gap> {
    let subject = format!("header {:?}", String::from_utf8_lossy(condition.key));
    let Some(header) = headers::visible(headers).filter(|header| header.key == condition.key).last() else {
        return Some(match headers::visible(headers).find(|header| header.key.eq_ignore_ascii_case(condition.key)) {
            Some(other) => {
                let other = String::from_utf8_lossy(other.key);
                Gap::new(0, format!("{subject} is missing, though {other:?} is there{CASE_HINT}"))
            }
            None => Gap::new(MAX_COMPARED_CHARS, format!("{subject} is missing")),
        });
    };
    let (mut actual, mut wanted) = (Vec::new(), Vec::new());
    headers::push_canonical(header.value, Side::Message, &mut actual);
    headers::push_canonical(condition.value, Side::Binding, &mut wanted);
    if headers::asks_presence(condition.value) || actual == wanted {
        return None;
    }
    Some(match (header.value.decode(), condition.value.decode()) {
        (Value::String(actual), Value::String(wanted)) => Gap::between(&subject, &actual, &wanted),
        (Value::Timestamp(seconds), _) => {
            let millis = u128::from(seconds) * 1000;
            Gap::new(1, format!("{subject} is a timestamp, which matches only the integer {millis}"))
        }
        _ => Gap::new(1, format!("{subject} is {}, not {}", describe(header.value), describe(condition.value))),
    })
}

fn describe(value: RawValue<'_>) -> String {
    match value.decode() {
        Value::Void => "void".into(),
        Value::Bool(truth) => format!("the boolean {truth}"),
        Value::F32(number) => format!("the float {:?}", f64::from(number)),
        Value::F64(number) => format!("the float {number:?}"),
        Value::String(text) => format!("the string {text:?}"),
        other => other.as_integer().map_or_else(|| format!("{other:?}"), |number| format!("the integer {number}")),
    }
}

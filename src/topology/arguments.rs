//! What the arguments of exchanges, queues and bindings may be, and which of them have no effect.

use super::Result;
use super::json::value_to_json;
use crate::settings::MAX_ROUTERS;
use ringway_ipc::properties::MAX_TTL_MS;
use ringway_ipc::{Limit, Overflow, Refusal, Table, Value};

/// The largest table of arguments. It is RabbitMQ's default frame size, which a declaration must fit.
pub const MAX_ARGUMENT_BYTES: usize = 128 << 10;

/// The argument that names where an exchange's unmatched messages go.
pub const ALTERNATE_EXCHANGE: &str = "alternate-exchange";
pub(super) const QUEUE_TYPE: &str = "x-queue-type";
pub(super) const RETAIN: &str = "x-retain";
/// The argument that names where a queue's dead letters go.
pub const DEAD_LETTER_EXCHANGE: &str = "x-dead-letter-exchange";
pub(super) const DEAD_LETTER_KEY: &str = "x-dead-letter-routing-key";
pub(super) const EXPIRES: &str = "x-expires";
pub(super) const KEEP_NEWEST: &str = "x-keep-newest";
pub(super) const MAX_LENGTH: &str = "x-max-length";
pub(super) const MAX_LENGTH_BYTES: &str = "x-max-length-bytes";
pub(super) const MAX_PRIORITY: &str = "x-max-priority";
pub(super) const MESSAGE_TTL: &str = "x-message-ttl";
pub(super) const NEWEST_PER_KEY: &str = "x-newest-per-key";
pub(super) const OVERFLOW: &str = "x-overflow";
pub(super) const ROUTER: &str = "x-router";
pub(super) const SINGLE_ACTIVE: &str = "x-single-active-consumer";

#[derive(Clone, Copy)]
enum Rule {
    AtLeast(i64),
    Between(i64, i64),
    Flag,
    Name,
    OneOf(&'static [&'static str]),
}

/// The queue arguments that take effect.
const ENFORCED: [(&str, Rule); 12] = [
    (DEAD_LETTER_EXCHANGE, Rule::Name),
    (DEAD_LETTER_KEY, Rule::Name),
    (EXPIRES, Rule::Between(1, MAX_TTL_MS as i64)),
    (KEEP_NEWEST, Rule::AtLeast(1)),
    (MAX_LENGTH, Rule::AtLeast(0)),
    (MAX_LENGTH_BYTES, Rule::AtLeast(0)),
    (MAX_PRIORITY, Rule::Between(0, 255)),
    (MESSAGE_TTL, Rule::Between(0, MAX_TTL_MS as i64)),
    (NEWEST_PER_KEY, Rule::Flag),
    (OVERFLOW, Rule::OneOf(&Overflow::NAMES)),
    (ROUTER, Rule::Between(0, MAX_ROUTERS as i64 - 1)),
    (SINGLE_ACTIVE, Rule::Flag),
];

/// The others that RabbitMQ checks, and compares on redeclaring.
const ONLY_CHECKED: [(&str, Rule); 12] = [
    ("x-dead-letter-strategy", Rule::OneOf(&["at-most-once", "at-least-once"])),
    ("x-delivery-limit", Rule::AtLeast(-1)),
    ("x-initial-cluster-size", Rule::AtLeast(1)),
    ("x-max-age", Rule::Name),
    ("x-max-in-memory-bytes", Rule::AtLeast(0)),
    ("x-max-in-memory-length", Rule::AtLeast(0)),
    ("x-queue-leader-locator", Rule::Name),
    ("x-queue-mode", Rule::OneOf(&["default", "lazy"])),
    (QUEUE_TYPE, Rule::OneOf(&["classic", "quorum", "stream"])),
    ("x-queue-version", Rule::Between(1, 2)),
    ("x-quorum-initial-group-size", Rule::AtLeast(0)),
    ("x-stream-max-segment-size-bytes", Rule::AtLeast(0)),
];

fn queue_rules() -> impl Iterator<Item = (&'static str, Rule)> {
    ENFORCED.into_iter().chain(ONLY_CHECKED)
}

fn enforced_rule(key: &str) -> Option<Rule> {
    ENFORCED.into_iter().find_map(|(known, rule)| (known == key).then_some(rule))
}

impl Rule {
    fn check(self, arguments: &Table, key: &str) -> Result<()> {
        arguments.get(key).map_or(Ok(()), |value| self.check_value("argument", key, value))
    }

    fn check_value(self, what: &str, key: &str, value: Value) -> Result<()> {
        let (integer, text) = (value.as_integer(), value.as_str());
        let wanted = match self {
            Rule::AtLeast(least) if integer.is_none_or(|n| n < least) => format!("a whole number of {least} or more"),
            Rule::Between(least, most) if integer.is_none_or(|n| n < least || n > most) => {
                format!("a whole number from {least} to {most}")
            }
            Rule::Flag if !matches!(value, Value::Bool(_)) => "true or false".into(),
            Rule::Name if text.is_none_or(|name| Limit::check_name(name).is_err()) => "text of up to 255 bytes".into(),
            Rule::OneOf(words) if text.is_none_or(|word| !words.contains(&word)) => {
                format!("one of {}", words.join(", "))
            }
            _ => return Ok(()),
        };
        Err(Refusal::Invalid(format!("{what} {key} is {}: it must be {wanted}", describe(Some(&value)))))
    }
}

/// A value for an error message, with text quoted and escaped.
fn describe(value: Option<&Value>) -> String {
    match value {
        None => "unset".into(),
        Some(Value::String(text)) => format!("{text:?}"),
        Some(Value::Array(_)) => "an array".into(),
        Some(Value::Table(_)) => "a table".into(),
        Some(scalar) => value_to_json(scalar).to_string(),
    }
}

/// A client's table is only bytes until it has passed this.
pub(super) fn check_table(arguments: &Table) -> Result<()> {
    Limit::check_fixed("the arguments' size in bytes", arguments.encoded().len(), MAX_ARGUMENT_BYTES)?;
    match Table::from_encoded(arguments.encoded()) {
        Some(_) => Ok(()),
        None => Err(Refusal::Invalid("the arguments are not a well-formed AMQP table: build them again".into())),
    }
}

pub(super) fn check_exchange(arguments: &Table) -> Result<()> {
    check_table(arguments)?;
    Rule::Flag.check(arguments, RETAIN)?;
    Rule::Name.check(arguments, ALTERNATE_EXCHANGE)
}

pub(super) fn check_headers_binding(arguments: &Table) -> Result<()> {
    Rule::OneOf(&["all", "any", "all-with-x", "any-with-x"]).check(arguments, "x-match")
}

pub(super) fn check_queue(arguments: &Table) -> Result<()> {
    check_table(arguments)?;
    queue_rules().try_for_each(|(key, rule)| rule.check(arguments, key))?;
    if arguments.get(DEAD_LETTER_KEY).is_some() && arguments.get(DEAD_LETTER_EXCHANGE).is_none() {
        return Err(Refusal::Invalid(format!("argument {DEAD_LETTER_KEY} needs {DEAD_LETTER_EXCHANGE}: set both")));
    }
    check_newest(arguments)
}

/// A queue of the newest messages keeps them in order of arrival, and never turns one down.
fn check_newest(arguments: &Table) -> Result<()> {
    let newest = match (arguments.get(KEEP_NEWEST), is_set(arguments, NEWEST_PER_KEY)) {
        (Some(_), _) => KEEP_NEWEST,
        (None, true) => NEWEST_PER_KEY,
        (None, false) => return Ok(()),
    };
    let priority = arguments.get(MAX_PRIORITY).filter(|highest| highest.as_integer() != Some(0));
    let overflow = arguments.get(OVERFLOW).filter(|name| name.as_str() != Some(Overflow::DropHead.as_str()));
    let Some((key, value)) = priority.map(|value| (MAX_PRIORITY, value)).or(overflow.map(|value| (OVERFLOW, value)))
    else {
        return Ok(());
    };
    Err(Refusal::Invalid(format!(
        "argument {newest} always drops the oldest message, so it cannot go with {key} {}: leave one of them out",
        describe(Some(&value))
    )))
}

/// Checks a policy's value for an argument that takes effect. The policy's key is the argument's without `x-`.
pub(super) fn check_policy_value(argument: &str, value: Value) -> Result<()> {
    enforced_rule(argument).map_or(Ok(()), |rule| rule.check_value("policy key", &argument[2..], value))
}

pub(super) fn is_set(arguments: &Table, flag: &str) -> bool {
    arguments.get(flag) == Some(Value::Bool(true))
}

/// The first setting in which a redeclaration differs, in words.
pub(super) fn difference(setting: &str, old: impl Into<Value>, new: impl Into<Value>) -> Option<String> {
    optional_difference(setting, Some(old.into()), Some(new.into()))
}

fn optional_difference(setting: &str, old: Option<Value>, new: Option<Value>) -> Option<String> {
    let widen = |value: Value| value.as_integer().map_or(value, Value::I64);
    let (old, new) = (old.map(widen), new.map(widen));
    (old != new).then(|| format!("{setting} {}, not {}", describe(old.as_ref()), describe(new.as_ref())))
}

pub(super) fn exchange_difference(old: &Table, new: &Table) -> Option<String> {
    optional_difference(ALTERNATE_EXCHANGE, old.get(ALTERNATE_EXCHANGE), new.get(ALTERNATE_EXCHANGE))
        .or_else(|| difference(RETAIN, is_set(old, RETAIN), is_set(new, RETAIN)))
}

pub(super) fn queue_difference(old: &Table, new: &Table) -> Option<String> {
    queue_rules().find_map(|(key, _)| {
        let effective = |table: &Table| table.get(key).or_else(|| (key == QUEUE_TYPE).then(|| "classic".into()));
        optional_difference(key, effective(old), effective(new))
    })
}

/// A sentence for each argument of a queue that has no effect.
pub(super) fn unenforced_on_queue(arguments: &Table) -> impl Iterator<Item = String> {
    arguments.iter().filter_map(|(key, value)| match (key.as_str(), value.as_str()) {
        (QUEUE_TYPE, Some(kind)) => unenforced_queue_type(kind),
        _ => enforced_rule(&key).is_none().then(|| unenforced(&key)),
    })
}

pub(super) fn unenforced_queue_type(kind: &str) -> Option<String> {
    (kind != "classic").then(|| format!("queue type {kind:?} is kept but not enforced (every queue acts as classic)"))
}

/// A sentence for each argument of an exchange that has no effect.
pub fn unenforced_on_exchange(arguments: &Table) -> impl Iterator<Item = String> {
    arguments.iter().filter(|(key, _)| key != ALTERNATE_EXCHANGE && key != RETAIN).map(|(key, _)| unenforced(&key))
}

fn unenforced(key: &str) -> String {
    format!("argument {key:?} is kept but not enforced")
}

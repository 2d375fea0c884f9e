//! Tables as JSON. What plain JSON cannot say is an object with one `$` key, such as `{"$bytes": "00ff"}`.

use ringway_ipc::{Refusal, Table, Value};
use serde::Deserialize;
use serde_json::{Map, Value as Json, json};

const WRAPPERS: [&str; 13] = [
    "$i8",
    "$u8",
    "$i16",
    "$u16",
    "$i32",
    "$u32",
    "$i64",
    "$f32",
    "$f64",
    "$timestamp",
    "$bytes",
    "$decimal",
    "$pairs",
];

/// The table that a JSON object stands for.
pub fn table_from_json(object: &Map<String, Json>) -> Result<Table, Refusal> {
    match as_wrapper(object) {
        Some(("$pairs", pairs)) => table_from_pairs(pairs),
        _ => build_table(object.iter().map(|(key, value)| (key.as_str(), value))),
    }
}

/// The value that JSON stands for. Plain integers are 64 bits wide.
pub fn value_from_json(json: &Json) -> Result<Value, Refusal> {
    Ok(match json {
        Json::Null => Value::Void,
        Json::Bool(value) => Value::Bool(*value),
        Json::Number(number) if number.is_f64() => Value::F64(read("number", json)?),
        Json::Number(_) => Value::I64(read("integer", json)?),
        Json::String(text) => Value::String(text.clone()),
        Json::Array(items) => Value::Array(items.iter().map(value_from_json).collect::<Result<_, _>>()?),
        Json::Object(object) => match as_wrapper(object) {
            Some((wrapper, content)) => unwrap_value(wrapper, content)?,
            None => Value::Table(table_from_json(object)?),
        },
    })
}

/// A table as a JSON object. Numbers are plain, whatever their width.
pub fn table_to_json(table: &Table) -> Map<String, Json> {
    let pairs = Vec::from_iter(table.iter().map(|(key, value)| (key, value_to_json(&value))));
    let mut keys = foldhash::HashSet::default();
    let repeats_a_key = !pairs.iter().all(|(key, _)| keys.insert(key));
    let looks_like_a_wrapper = matches!(&pairs[..], [(key, _)] if WRAPPERS.contains(&key.as_str()));
    if repeats_a_key || looks_like_a_wrapper {
        let pairs = pairs.into_iter().map(|(key, value)| Json::Array(vec![key.into(), value]));
        return Map::from_iter([("$pairs".into(), pairs.collect())]);
    }
    Map::from_iter(pairs)
}

/// A value as JSON. Numbers are plain, whatever their width.
pub fn value_to_json(value: &Value) -> Json {
    match value {
        Value::Void => Json::Null,
        Value::Bool(value) => (*value).into(),
        Value::F32(number) => value_to_json(&Value::F64((*number).into())),
        Value::F64(number) if number.is_finite() => (*number).into(),
        Value::F64(number) => json!({"$f64": number.to_string()}),
        Value::Decimal { scale, value } => json!({"$decimal": [scale, value]}),
        Value::Timestamp(seconds) => json!({"$timestamp": seconds}),
        Value::String(text) => text.as_str().into(),
        Value::Bytes(bytes) => json!({"$bytes": hex::encode(bytes)}),
        Value::Array(items) => items.iter().map(value_to_json).collect(),
        Value::Table(table) => table_to_json(table).into(),
        integer => integer.as_integer().into(),
    }
}

fn as_wrapper(object: &Map<String, Json>) -> Option<(&str, &Json)> {
    let (key, content) = object.iter().next()?;
    (object.len() == 1 && WRAPPERS.contains(&key.as_str())).then_some((key, content))
}

fn unwrap_value(wrapper: &str, content: &Json) -> Result<Value, Refusal> {
    // JSON has no number for NaN or infinity, so those come as text.
    let float = || match content {
        Json::String(text) => text.parse::<f64>().map_err(|cause| bad(wrapper, cause)),
        _ => read(wrapper, content),
    };
    Ok(match wrapper {
        "$i8" => Value::I8(read(wrapper, content)?),
        "$u8" => Value::U8(read(wrapper, content)?),
        "$i16" => Value::I16(read(wrapper, content)?),
        "$u16" => Value::U16(read(wrapper, content)?),
        "$i32" => Value::I32(read(wrapper, content)?),
        "$u32" => Value::U32(read(wrapper, content)?),
        "$i64" => Value::I64(read(wrapper, content)?),
        "$f32" => Value::F32(float()? as f32),
        "$f64" => Value::F64(float()?),
        "$timestamp" => Value::Timestamp(read(wrapper, content)?),
        "$bytes" => Value::Bytes(hex::decode(read::<&str>(wrapper, content)?).map_err(|cause| bad(wrapper, cause))?),
        "$decimal" => read(wrapper, content).map(|(scale, value)| Value::Decimal { scale, value })?,
        _ => Value::Table(table_from_pairs(content)?),
    })
}

fn table_from_pairs(pairs: &Json) -> Result<Table, Refusal> {
    let pairs: Vec<(&str, Json)> = read("$pairs", pairs)?;
    build_table(pairs.iter().map(|(key, value)| (*key, value)))
}

fn build_table<'a>(fields: impl Iterator<Item = (&'a str, &'a Json)>) -> Result<Table, Refusal> {
    let mut table = Table::new();
    for (key, json) in fields {
        let value = value_from_json(json).map_err(|cause| match cause {
            Refusal::Invalid(cause) => Refusal::Invalid(format!("{key:?}: {cause}")),
            other => other,
        })?;
        table.push(key, value).map_err(|error| match error {
            ringway_ipc::Error::Refused(refusal) => refusal,
            other => Refusal::Invalid(other.to_string()),
        })?;
    }
    Ok(table)
}

fn read<'a, T: Deserialize<'a>>(what: &str, json: &'a Json) -> Result<T, Refusal> {
    T::deserialize(json).map_err(|cause| bad(what, cause))
}

fn bad(what: &str, cause: impl std::fmt::Display) -> Refusal {
    Refusal::Invalid(format!("not a valid {what}: {cause}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_come_back_as_they_were_written() {
        let written = json!({
            "z": null, "flag": true, "whole": -3, "real": 1.0, "text": "é", "list": [1, {"b": 1, "a": []}],
            "bytes": {"$bytes": "00ff"}, "time": {"$timestamp": 7}, "price": {"$decimal": [2, 314]},
            "far": {"$f64": "inf"}, "twice": {"$pairs": [["a", 1], ["a", 2]]}, "odd": {"$pairs": [["$i8", 1]]},
        });
        let table = table_from_json(written.as_object().unwrap()).unwrap();
        assert_eq!(table.get("whole"), Some(Value::I64(-3)));
        assert_eq!(table.get("bytes"), Some(Value::Bytes(vec![0, 255])));
        assert_eq!(Json::from(table_to_json(&table)).to_string(), written.to_string());
    }

    #[test]
    fn a_wrapper_sets_the_width_and_output_drops_it() {
        assert_eq!(value_from_json(&json!({"$u16": 9})), Ok(Value::U16(9)));
        assert_eq!(value_to_json(&Value::U16(9)), json!(9));
    }

    #[test]
    fn a_value_that_does_not_fit_is_refused_with_its_key() {
        for value in [json!({"$i8": 128}), json!(u64::MAX), json!({"$bytes": "xy"}), json!({"$pairs": [1]})] {
            let refusal = value_from_json(&json!({"size": value})).unwrap_err().to_string();
            assert!(refusal.starts_with("\"size\": not a valid"), "{refusal}");
        }
    }
}

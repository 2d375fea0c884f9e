//! Tables, properties and messages, as the scripts write them.

use ringway::topology::json::{table_from_json, value_to_json};
use ringway_ipc::{Message, Properties, Table, Value as Field};
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

/// A longer body is recorded as its hash.
const MAX_SHOWN_BYTES: usize = 200;

pub fn table(object: &Map<String, Value>) -> Table {
    table_from_json(narrow(&object.clone().into()).as_object().unwrap()).unwrap()
}

/// The recorder sent plain integers 32 bits wide, if they fitted.
fn narrow(value: &Value) -> Value {
    match value {
        Value::Number(number) if number.as_i64().is_some_and(|whole| i32::try_from(whole).is_ok()) => {
            json!({"$i32": number})
        }
        Value::Array(items) => items.iter().map(narrow).collect(),
        Value::Object(object) if !object.keys().any(|key| key.starts_with('$') && key != "$pairs") => {
            object.iter().map(|(key, value)| (key, narrow(value))).collect()
        }
        other => other.clone(),
    }
}

fn field_to_json(field: Field, typed: bool) -> Value {
    let width = match field {
        Field::Array(items) => return items.into_iter().map(|item| field_to_json(item, typed)).collect(),
        Field::Table(table) => return table.iter().map(|(key, field)| (key, field_to_json(field, typed))).collect(),
        Field::I8(_) => Some("$i8"),
        Field::U8(_) => Some("$u8"),
        Field::I16(_) => Some("$i16"),
        Field::U16(_) => Some("$u16"),
        Field::I32(_) => Some("$i32"),
        Field::U32(_) => Some("$u32"),
        Field::I64(_) => Some("$i64"),
        Field::F32(_) => Some("$f32"),
        Field::F64(_) => Some("$f64"),
        _ => None,
    };
    let plain = value_to_json(&field);
    width.filter(|_| typed).map(|width| json!({width: plain})).unwrap_or(plain)
}

/// Converts all properties but the headers, both ways.
macro_rules! plain_properties {
    ($($field:ident: $name:literal),*) => {
        pub fn properties(object: &Map<String, Value>) -> Properties {
            Properties {
                headers: object.get("headers").map(|headers| table(headers.as_object().unwrap())),
                $($field: object.get($name).map(|value| serde_json::from_value(value.clone()).unwrap()),)*
            }
        }

        fn plain_to_json(properties: &Properties) -> Map<String, Value> {
            let all = [$(($name.to_string(), json!(properties.$field))),*];
            all.into_iter().filter(|(_, value)| !value.is_null()).collect()
        }
    };
}

plain_properties!(
    content_type: "content_type", content_encoding: "content_encoding", delivery_mode: "delivery_mode",
    priority: "priority", correlation_id: "correlation_id", reply_to: "reply_to", expiration: "expiration",
    message_id: "message_id", timestamp: "timestamp", message_type: "type", user_id: "user_id", app_id: "app_id",
    cluster_id: "cluster_id"
);

pub fn describe(exchange: &str, routing_key: &str, properties: Properties, body: &[u8], typed: bool) -> Value {
    let body = match body.len() {
        ..=MAX_SHOWN_BYTES => json!(str::from_utf8(body).unwrap()),
        length => json!({"length": length, "sha256": hex::encode(Sha256::digest(body))}),
    };
    let mut message = json!({"exchange": exchange, "routing_key": routing_key, "body": body});
    let mut shown = plain_to_json(&properties);
    if let Some(headers) = properties.headers {
        let mut headers = field_to_json(Field::Table(headers), typed);
        for death in headers.get_mut("x-death").and_then(Value::as_array_mut).into_iter().flatten() {
            *death.pointer_mut("/time/$timestamp").expect("a death has a time") = 0.into();
        }
        shown.insert("headers".into(), headers);
    }
    if !shown.is_empty() {
        message["properties"] = shown.into();
    }
    message
}

pub fn describe_received(message: Message<'_>, typed: bool) -> Value {
    let mut shown = describe(message.exchange(), message.routing_key(), message.properties(), message.body(), typed);
    shown["redelivered"] = message.redelivered().into();
    shown
}

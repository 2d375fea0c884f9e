//! The layout of a definitions file.
//!
//! Entries stay as slices of the text until their turn comes. So a large file needs little memory, and an error can
//! name the entry's line.

use crate::topology::Result;
use crate::topology::json::table_from_json;
use ringway_ipc::{Refusal, Table};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value as Json, error::Category, value::RawValue};
use std::borrow::Cow;
use std::collections::BTreeMap;

pub type Object = serde_json::Map<String, Json>;
pub type Entries<'a> = Option<Vec<&'a RawValue>>;
pub type OtherFields = BTreeMap<String, IgnoredAny>;

/// Top-level fields that say where a file came from, and ask for nothing.
pub const PROVENANCE: [&str; 7] = [
    "explanation",
    "original_vhost_name",
    "product_name",
    "product_version",
    "rabbit_version",
    "rabbitmq_definition_format",
    "rabbitmq_version",
];

#[derive(Deserialize)]
#[serde(expecting = "an object with lists such as \"exchanges\", \"queues\" and \"bindings\"")]
pub struct File<'a> {
    #[serde(borrow)]
    pub vhosts: Entries<'a>,
    pub users: Entries<'a>,
    pub permissions: Entries<'a>,
    pub topic_permissions: Entries<'a>,
    pub parameters: Entries<'a>,
    pub global_parameters: Entries<'a>,
    pub policies: Entries<'a>,
    pub exchanges: Entries<'a>,
    pub queues: Entries<'a>,
    pub bindings: Entries<'a>,
    // The export of a single virtual host has its settings at the top.
    pub metadata: Option<Json>,
    pub description: Option<Json>,
    pub default_queue_type: Option<Json>,
    pub limits: Option<Json>,
    #[serde(flatten)]
    pub other: OtherFields,
}

/// `Option<Cow<str>>` would always copy.
#[derive(Deserialize)]
#[serde(transparent)]
pub struct Text<'a>(#[serde(borrow)] pub Cow<'a, str>);

#[derive(Deserialize)]
#[serde(expecting = "an object")]
pub struct ExchangeEntry<'a> {
    #[serde(borrow)]
    pub name: Cow<'a, str>,
    pub vhost: Option<Text<'a>>,
    #[serde(rename = "type")]
    pub kind: Text<'a>,
    pub durable: Option<bool>,
    pub auto_delete: Option<bool>,
    pub internal: Option<bool>,
    #[serde(default)]
    pub arguments: Json,
    #[serde(flatten)]
    pub other: OtherFields,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
pub struct QueueEntry<'a> {
    #[serde(borrow)]
    pub name: Cow<'a, str>,
    pub vhost: Option<Text<'a>>,
    #[serde(rename = "type")]
    pub kind: Option<Text<'a>>,
    pub durable: Option<bool>,
    pub auto_delete: Option<bool>,
    #[serde(default)]
    pub arguments: Json,
    #[serde(flatten)]
    pub other: OtherFields,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
pub struct BindingEntry<'a> {
    pub source: String,
    #[serde(borrow)]
    pub vhost: Option<Text<'a>>,
    pub destination: String,
    pub destination_type: Option<Text<'a>>,
    pub routing_key: Option<String>,
    #[serde(default)]
    pub arguments: Json,
    #[serde(flatten)]
    pub other: OtherFields,
}

impl<'a> File<'a> {
    pub fn parse(text: &'a str) -> Result<File<'a>> {
        if text.trim().is_empty() {
            return Err(Refusal::Invalid(
                "it is empty: `rabbitmqctl export_definitions` writes a definitions file".into(),
            ));
        }
        serde_json::from_str(text).map_err(|cause| {
            Refusal::Invalid(match cause.classify() {
                Category::Data => format!("not a definitions file: {}{cause}", faulty_field::<File>(text)),
                Category::Eof => format!("not valid JSON: {cause}: check that the file is complete"),
                _ => format!("not valid JSON: {cause}: look there for a stray or missing comma, quote or bracket"),
            })
        })
    }
}

pub fn parse_entry<'a, T: Deserialize<'a>>(entry: &'a RawValue) -> Result<T> {
    serde_json::from_str(entry.get()).map_err(|cause| {
        // The position would count from the start of the entry, not of the file.
        let position = format!(" at line {} column {}", cause.line(), cause.column());
        let cause = cause.to_string();
        Refusal::Invalid(format!("{}{}", faulty_field::<T>(entry.get()), cause.trim_end_matches(&position)))
    })
}

/// Parses again, more slowly, to learn which field is at fault.
fn faulty_field<'a, T: Deserialize<'a>>(json: &'a str) -> String {
    match serde_path_to_error::deserialize::<_, T>(&mut serde_json::Deserializer::from_str(json)) {
        Err(error) if error.path().iter().len() > 0 => format!("{:?}: ", error.path().to_string()),
        _ => String::new(),
    }
}

/// Says which entry of `text` was refused, as in `line 12, exchanges[1] "logs"`.
pub fn locate(refusal: Refusal, text: &str, section: &str, index: usize, entry: &RawValue) -> Refusal {
    let offset = entry.get().as_ptr().addr() - text.as_ptr().addr();
    let line = text[..offset].matches('\n').count() + 1;
    let fields: Object = serde_json::from_str(entry.get()).unwrap_or_default();
    let names = ["name", "user", "source", "destination"].iter().filter_map(|&key| fields.get(key)?.as_str());
    let names = Vec::from_iter(names.map(|name| format!(" {:?}", String::from_iter(name.chars().take(255)))));
    let place = format!("line {line}, {section}[{index}]{}", names.join(" to"));
    match refusal {
        Refusal::Limit(mut limit) => {
            limit.what = format!("{place}: {}", limit.what);
            limit.into()
        }
        other => Refusal::Invalid(format!("{place}: {other}")),
    }
}

/// Older versions of RabbitMQ write an empty object as `[]`.
pub fn is_blank(json: &Json) -> bool {
    json.is_null() || json.as_array().is_some_and(Vec::is_empty) || json.as_object().is_some_and(Object::is_empty)
}

pub fn arguments(json: &Json) -> Result<Table> {
    match json {
        Json::Object(object) => table_from_json(object),
        _ if is_blank(json) => Ok(Table::new()),
        _ => Err(Refusal::Invalid("\"arguments\" must be an object, such as {}".into())),
    }
}

/// The text of a field that must be there.
pub fn required<'a>(entry: &'a Object, field: &str) -> Result<&'a str> {
    optional(entry, field)?.ok_or_else(|| Refusal::Invalid(format!("missing field `{field}`")))
}

/// The text of a field that may be absent or null. The error leaves the value out, as it may be a secret.
pub fn optional<'a>(entry: &'a Object, field: &str) -> Result<Option<&'a str>> {
    match entry.get(field) {
        None | Some(Json::Null) => Ok(None),
        Some(Json::String(text)) => Ok(Some(text)),
        Some(_) => Err(Refusal::Invalid(format!("{field:?} must be text in quotes"))),
    }
}

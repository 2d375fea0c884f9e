//! A message as a line of JSON, in and out.

use crate::topology::json::{table_from_json, table_to_json};
use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use ringway_ipc::{Message, Properties, Table};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use std::borrow::Cow;

/// The `delivery_mode` of a persistent message.
pub const PERSISTENT: u8 = 2;

/// The fields of a line. Text without escapes is borrowed, so a plain message allocates nothing.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Line<'a> {
    #[serde(borrow)]
    pub exchange: Cow<'a, str>,
    #[serde(borrow)]
    pub routing_key: Cow<'a, str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    headers: Option<Map<String, Value>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    properties: Option<Box<JsonProperties>>,
    #[serde(borrow, skip_serializing_if = "Option::is_none")]
    body: Option<Text<'a>>,
    #[serde(borrow, skip_serializing_if = "Option::is_none")]
    body_base64: Option<Text<'a>>,
    /// Means nothing on input, where it lets `consume --jsonl` feed `publish --jsonl`.
    #[serde(default)]
    redelivered: bool,
    /// Likewise.
    #[serde(default, skip_serializing_if = "is_zero")]
    missed: u64,
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

/// serde copies an `Option<Cow>`, but borrows through this.
#[derive(Serialize, Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

/// All properties but the headers, under the names that AMQP gives them.
#[derive(Serialize, Deserialize)]
pub struct JsonProperties(#[serde(with = "PropertyNames")] pub Properties);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Properties", deny_unknown_fields, expecting = "an object of properties")]
struct PropertyNames {
    #[serde(skip)]
    headers: Option<Table>,
    #[serde(skip_serializing_if = "Option::is_none")]
    content_type: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    content_encoding: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    delivery_mode: Option<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    priority: Option<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    correlation_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reply_to: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    expiration: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    message_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    timestamp: Option<u64>,
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    message_type: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    user_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    app_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cluster_id: Option<String>,
}

impl<'a> Line<'a> {
    /// `None` if the line is blank.
    pub fn parse(bytes: &'a [u8]) -> Result<Option<Line<'a>>> {
        let text = str::from_utf8(bytes).ok().context("it is not UTF-8: save the input as UTF-8")?;
        let text = text.trim_start_matches('\u{feff}').trim_ascii_end();
        if text.is_empty() {
            return Ok(None);
        }
        ensure!(
            text.trim_ascii_start().starts_with('{') && text.ends_with('}'),
            r#"it is not a whole JSON object: write one a line, such as {{"exchange":"","routing_key":"jobs","body":"hi"}}"#
        );
        serde_json::from_str(text).map(Some).map_err(|error| describe(&error, text))
    }

    /// A line with no body has an empty one.
    pub fn body(&self) -> Result<Cow<'_, [u8]>> {
        Ok(match (&self.body, &self.body_base64) {
            (Some(_), Some(_)) => bail!("it has both `body` and `body_base64`: keep one"),
            (Some(Text(text)), None) => text.as_bytes().into(),
            (None, Some(Text(text))) => BASE64_STANDARD.decode(&**text).context("`body_base64` is not base64")?.into(),
            (None, None) => Cow::default(),
        })
    }

    /// Moves out the properties and headers, if the line has any.
    pub fn take_properties(&mut self) -> Result<Option<Box<JsonProperties>>> {
        let mut properties = self.properties.take();
        if let Some(headers) = self.headers.take() {
            let headers = table_from_json(&headers).context("`headers`")?;
            properties.get_or_insert_with(|| Box::new(JsonProperties(Properties::default()))).0.headers = Some(headers);
        }
        Ok(properties)
    }

    pub fn of(message: Message<'a>) -> Line<'a> {
        let (body, body_base64) = match str::from_utf8(message.body()) {
            Ok(text) => (Some(Text(text.into())), None),
            Err(_) => (None, Some(Text(BASE64_STANDARD.encode(message.body()).into()))),
        };
        let mut line = Line {
            exchange: message.exchange().into(),
            routing_key: message.routing_key().into(),
            headers: None,
            properties: None,
            body,
            body_base64,
            redelivered: message.redelivered(),
            missed: message.missed(),
        };
        if !message.encoded_properties().is_empty() || message.persistent() {
            let mut properties = message.properties();
            // A client can ask for this without the property, and `publish` must find it again.
            properties.delivery_mode = message.persistent().then_some(PERSISTENT).or(properties.delivery_mode);
            line.headers = properties.headers.take().map(|headers| table_to_json(&headers));
            line.properties = (properties != Properties::default()).then(|| Box::new(JsonProperties(properties)));
        }
        line
    }
}

/// Says what is wrong with a line, and in which field. Only a bad line pays for tracking that.
fn describe(error: &serde_json::Error, text: &str) -> anyhow::Error {
    // serde_json would say "line 1", as it sees one line at a time.
    let cause = error.to_string().replace(" at line 1 column ", " at column ");
    match serde_path_to_error::deserialize::<_, Line<'_>>(&mut serde_json::Deserializer::from_str(text)) {
        Ok(_) => anyhow!("{cause}: write one object a line, and end lines with LF or CRLF"),
        Err(_) if !error.is_data() => anyhow!("it is not valid JSON: {cause}"),
        Err(tracked) if tracked.path().iter().len() == 0 => anyhow!(cause),
        Err(tracked) => anyhow!("`{}`: {cause}", tracked.path()),
    }
}

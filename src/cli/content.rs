//! A message's body, headers and properties, as `publish` and `request` take them.

use super::json_line::JsonProperties;
use super::values::{Field, table_of};
use anyhow::{Context, Result, ensure};
use clap::Args;
use ringway_ipc::Properties;
use serde_json::Value;
use std::ffi::OsString;
use std::io::{self, Read};
use std::os::unix::ffi::OsStringExt;

const NUMERIC_PROPERTIES: [&str; 3] = ["delivery_mode", "priority", "timestamp"];

#[derive(Args)]
pub struct Content {
    /// The body [default: all of stdin]
    #[arg(allow_negative_numbers = true)]
    body: Option<OsString>,
    /// A header: KEY=TEXT, or KEY:=JSON for another type. May be repeated
    #[arg(long = "header", value_name = "K=V")]
    headers: Vec<Field>,
    /// One of AMQP's properties, such as content_type=text/plain or priority=5. May be repeated
    #[arg(long = "property", value_name = "K=V")]
    properties: Vec<Field>,
}

impl Content {
    pub fn properties(&self) -> Result<Properties> {
        let named = self.properties.iter().map(|field| (&field.key, as_its_type(field)));
        let JsonProperties(mut properties) =
            serde_path_to_error::deserialize(Value::from_iter(named)).context("bad --property")?;
        if !self.headers.is_empty() {
            properties.headers = Some(table_of(&self.headers)?);
        }
        Ok(properties)
    }

    pub fn body(&self, max_bytes: usize) -> Result<Vec<u8>> {
        if let Some(body) = &self.body {
            return Ok(body.clone().into_vec());
        }
        let mut body = Vec::new();
        io::stdin().take(max_bytes as u64 + 1).read_to_end(&mut body).context("cannot read stdin")?;
        ensure!(
            body.len() <= max_bytes,
            "the body is over the limit of {max_bytes} bytes: reduce it, or raise --max-message-bytes of `ringway serve`"
        );
        Ok(body)
    }
}

/// A property has only one type, so a number may be written either way.
fn as_its_type(Field { key, value }: &Field) -> Value {
    match (NUMERIC_PROPERTIES.contains(&key.as_str()), value) {
        (true, Value::String(text)) => text.parse::<u64>().map_or_else(|_| value.clone(), Value::from),
        (false, Value::Number(number)) => number.to_string().into(),
        _ => value.clone(),
    }
}

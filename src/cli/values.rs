//! The values of flags.

use crate::settings::Cores;
use crate::topology::json::value_from_json;
use anyhow::{Context, Result, ensure};
use ringway_ipc::Table;
use rustix::thread::CpuSet;
use std::str::FromStr;
use std::time::Duration;

/// `KEY=TEXT` or `KEY:=JSON`.
#[derive(Clone, PartialEq, Debug)]
pub struct Field {
    pub key: String,
    pub value: serde_json::Value,
}

impl FromStr for Field {
    type Err = String;

    fn from_str(text: &str) -> Result<Field, String> {
        let (key, value) = text.split_once('=').ok_or("write KEY=TEXT, or KEY:=JSON for another type")?;
        let Some(key) = key.strip_suffix(':') else { return Ok(Field { key: key.into(), value: value.into() }) };
        let value = serde_json::from_str(value).map_err(|error| format!("{error}: for text, write = and not :="))?;
        Ok(Field { key: key.into(), value })
    }
}

pub fn table_of(fields: &[Field]) -> Result<Table> {
    let mut table = Table::new();
    for Field { key, value } in fields {
        table.push(key, value_from_json(value).with_context(|| format!("the value of {key:?}"))?)?;
    }
    Ok(table)
}

/// Seconds, with a fraction if need be, a [`duration`], or `none`.
pub fn timeout(text: &str) -> Result<Duration> {
    if text == "none" {
        return Ok(Duration::MAX);
    }
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.or_else(|| duration(text).ok()).context("give a number of seconds, such as 5 or 0.25, or `none`")
}

/// A time with its unit. A bare number is refused, as RabbitMQ's are milliseconds and our timeouts seconds.
pub fn duration(text: &str) -> Result<Duration> {
    const UNITS: [(&str, f64); 5] = [("ms", 1e6), ("s", 1e9), ("m", 60e9), ("h", 3600e9), ("d", 86_400e9)];
    let nanos = UNITS.iter().find_map(|(unit, nanos)| Some(text.strip_suffix(unit)?.parse::<f64>().ok()? * nanos));
    let nanos = nanos.filter(|nanos| (0.0..u64::MAX as f64).contains(nanos));
    Ok(Duration::from_nanos(
        nanos.context("give a time with its unit, such as 500ms, 30s, 5m, 2h or 7d")?.round() as u64
    ))
}

/// A size such as `4096`, `64KiB` or `2GB`.
pub fn size(text: &str) -> Result<bytesize::ByteSize> {
    text.parse().ok().context("give a size such as 4096, 64KiB or 2GiB")
}

/// A list such as `2,4-6`, or `none`.
pub fn cores(text: &str) -> Result<Cores> {
    if text == "none" {
        return Ok(Cores::Unpinned);
    }
    let number = |text: &str| text.trim().parse::<usize>().ok().context("give cores such as 2,4-6, or `none`");
    let mut cores = Vec::new();
    for range in text.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (first, last) = (number(first)?, number(last)?);
        ensure!(first <= last, "write the lower core of a range first");
        ensure!(last < CpuSet::MAX_CPU, "cores are numbered from 0 to at most {}", CpuSet::MAX_CPU - 1);
        cores.extend(first..=last);
    }
    Ok(Cores::Listed(cores))
}

/// The id of a group, given as such or by name.
pub fn group(text: &str) -> Result<u32> {
    if let Ok(id) = text.parse() {
        return Ok(id);
    }
    let group = nix::unistd::Group::from_name(text)?;
    Ok(group.context("there is no such group: `getent group` lists them")?.gid.as_raw())
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn a_field_is_text_unless_it_asks_for_json() {
        let parsed = |text: &str| text.parse::<Field>().map(|field| (field.key, field.value));
        assert_eq!(parsed("n=1"), Ok(("n".into(), json!("1"))));
        assert_eq!(parsed("n:=1"), Ok(("n".into(), json!(1))));
        assert_eq!(parsed("url=a:=b"), Ok(("url".into(), json!("a:=b"))));
        assert!(parsed("n").is_err() && parsed("n:=word").is_err());
    }

    #[test]
    fn a_time_needs_its_unit() {
        let millis = ["0s", "250ms", "1.1s", "5m", "2h", "7d"].map(|text| duration(text).unwrap());
        assert_eq!(millis, [0, 250, 1100, 300_000, 7_200_000, 604_800_000].map(Duration::from_millis));
        for bad in ["", "30", "s", "-1s", "1e99d", "NaNs", "5 weeks"] {
            assert!(duration(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn cores_are_listed_singly_and_in_ranges() {
        assert_eq!(cores("7, 2-4").unwrap(), Cores::Listed(vec![7, 2, 3, 4]));
        assert_eq!(cores("none").unwrap(), Cores::Unpinned);
        for bad in ["", "4-2", "1,", "0-99999999999", "-1"] {
            assert!(cores(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_group_is_given_by_name_or_by_id() {
        assert_eq!((group("root").unwrap(), group("1234").unwrap()), (0, 1234));
        assert!(group("no such group").is_err());
    }
}

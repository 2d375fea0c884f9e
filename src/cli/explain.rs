//! `explain`.

use super::Target;
use super::list::binding_json;
use super::output::{counted, print, print_json};
use super::values::{Field, table_of};
use crate::topology::json::table_to_json;
use anyhow::Result;
use clap::Args;
use ringway_ipc::{Binding, Destination, Explanation, Hop, NearMiss};
use serde_json::{Value, json};

#[derive(Args)]
#[command(after_help = "Nothing is published.

Examples:
  ringway explain logs db.error
  ringway explain amq.headers '' --header format=pdf --header pages:=12")]
pub struct Explain {
    /// The exchange, or '' for the default one
    exchange: String,
    /// The routing key
    key: String,
    /// A header: KEY=TEXT, or KEY:=JSON for another type. May be repeated
    #[arg(long = "header", value_name = "K=V")]
    headers: Vec<Field>,
    /// Print a JSON object
    #[arg(long)]
    json: bool,
}

impl Explain {
    pub fn run(self, target: &Target) -> Result<()> {
        let Explanation { hops, queues } =
            target.connect()?.explain(&self.exchange, &self.key, table_of(&self.headers)?)?;
        if self.json {
            return print_json(&json!({"queues": queues, "hops": Value::from_iter(hops.iter().map(hop_json))}));
        }
        let mut lines = Vec::from_iter(hops.iter().flat_map(describe_hop));
        let names = Vec::from_iter(queues.iter().map(|queue| format!("{queue:?}")));
        lines.push(match names.len() {
            0 => "reaches no queue".into(),
            count => format!("reaches {}: {}", counted(count as u64, "queue"), names.join(", ")),
        });
        print(&lines.join("\n"))
    }
}

fn describe_hop(hop: &Hop) -> Vec<String> {
    let mut lines = vec![format!("exchange {:?} ({})", hop.exchange, hop.kind)];
    lines.extend(hop.matched.iter().map(|binding| format!("  matches {}", describe_binding(binding))));
    match &hop.alternate {
        Some(alternate) => lines.push(format!("  no binding matches -> alternate {alternate}")),
        None if hop.matched.is_empty() => lines.push("  no binding matches".into()),
        None => {}
    }
    let misses = hop.near_misses.iter();
    lines.extend(misses.map(|miss| format!("  near miss {}: {}", describe_binding(&miss.binding), miss.reason)));
    lines
}

fn describe_binding(Binding { routing_key, arguments, destination, .. }: &Binding) -> String {
    if arguments.is_empty() {
        format!("{routing_key:?} -> {destination}")
    } else {
        format!("{routing_key:?} {} -> {destination}", json!(table_to_json(arguments)))
    }
}

fn hop_json(hop: &Hop) -> Value {
    let miss_json = |miss: &NearMiss| json!({"binding": binding_json(&miss.binding), "reason": miss.reason});
    json!({
        "exchange": hop.exchange,
        "type": hop.kind.as_str(),
        "matched": Value::from_iter(hop.matched.iter().map(binding_json)),
        "alternate": hop.alternate.as_ref().map(Destination::name),
        "near_misses": Value::from_iter(hop.near_misses.iter().map(miss_json)),
    })
}

//! Ringway, through its own release binary: `ringway bench` starts the daemon and both clients.

use crate::disk::Disk;
use crate::harness::{Outcome, Run, Shape};
use serde_json::{Value, json};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

/// The idle daemon has this many connected consumers, each waiting on a queue of its own.
const IDLE_CLIENTS: usize = 20;

fn ringway() -> Command {
    Command::new(std::env::var_os("RINGWAY").expect("`run` sets RINGWAY to the binary"))
}

fn output(command: &mut Command) -> Result<Vec<u8>, String> {
    let output = command.output().map_err(|error| error.to_string())?;
    if output.status.success() { Ok(output.stdout) } else { Err(String::from_utf8_lossy(&output.stderr).into()) }
}

pub fn version() -> String {
    output(ringway().arg("--version")).map_or_else(|error| error, |text| String::from_utf8_lossy(&text).trim().into())
}

pub fn bench(run: &Run) -> Outcome {
    let mut command = ringway();
    match run.shape {
        Shape::Solo => return idle(run),
        Shape::Latency | Shape::FixedRate => command.args(["bench", "latency"]),
        Shape::Throughput | Shape::FanOut => command.args(["bench", "throughput"]),
    };
    command.args(["--json".into(), format!("--size={}", run.len), format!("--seconds={}", run.duration.as_secs_f64())]);
    for (knob, value) in run.knobs.0.iter().filter(|(knob, value)| *knob != "hog" && *value != "off") {
        command.arg(match knob.as_str() {
            _ if value == "on" => format!("--{knob}"),
            "cores" => format!("--cores={}", Vec::from_iter(value.chars().map(String::from)).join(",")),
            _ => format!("--{knob}={value}"),
        });
    }
    // Its daemon's temporary directory goes where the peers keep their data.
    let disk = run.knobs.0.contains_key("persistent").then(Disk::new).transpose()?;
    command.envs(disk.iter().map(|disk| ("TMPDIR", &disk.dir)));
    let mut figures: Value = serde_json::from_slice(&output(&mut command)?).map_err(|error| error.to_string())?;
    for probe in ["floor_line_ns", "floor_block_ns"] {
        figures[probe] = json!((0..2).map(|index| figures[probe][index].as_f64().unwrap_or(0.0)).sum::<f64>() / 2.0);
    }
    // Clients that are not pinned have no placement.
    let pinned = run.knobs.0.get("path").is_none_or(|path| path != "relay");
    figures.as_object_mut().unwrap().retain(|name, _| name != "options" && (pinned || name != "placement"));
    Ok(figures)
}

fn idle(run: &Run) -> Outcome {
    let on_socket = |arguments: &[&str]| {
        let mut command = ringway();
        command.args(arguments).arg("--socket").arg(run.dir.join("socket"));
        command.env("RINGWAY_DATA_DIR", run.dir.join("data"));
        command
    };
    let become_quietly =
        |arguments: &[&str]| panic!("{}", on_socket(arguments).stdout(Stdio::null()).stderr(Stdio::null()).exec());
    let daemon = run.daemon(|| become_quietly(&["serve"]));
    std::thread::sleep(Duration::from_millis(500));
    let mut clients = Vec::new();
    for queue in (0..IDLE_CLIENTS).map(|index| index.to_string()) {
        output(&mut on_socket(&["declare", "queue", &queue]))?;
        clients.push(run.bystander(|| become_quietly(&["consume", &queue])));
    }
    let figures = run.idle(&daemon)?;
    if clients.iter().all(|client| client.is_running()) { Ok(figures) } else { Err("a client ended early".into()) }
}

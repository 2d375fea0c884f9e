//! A private RabbitMQ node. It listens on loopback alone and keeps all its files in a scratch directory.

use crate::amqp::{Binder, Client};
use crate::disk::Disk;
use crate::fixed_rate::wait_for_origin;
use crate::harness::{Outcome, Process, Run};
use crate::payload::warm_up;
use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, iter, thread};

const ABSENT: &str = "RabbitMQ 4's rabbitmq-server is not on PATH: run \
                      `micromamba create -y -p ~/rabbitmq -c conda-forge rabbitmq-server`, \
                      and put ~/rabbitmq/bin first on PATH";
/// A start takes a few seconds on idle cores.
const PATIENCE: Duration = Duration::from_secs(120);

/// The first `rabbitmq-server` on PATH that belongs to a release 4, and that release.
fn installed() -> Option<(PathBuf, String)> {
    env::split_paths(&env::var_os("PATH")?).find_map(|dir| {
        let script = dir.join("rabbitmq-server");
        let mut plugins = fs::read_dir(script.canonicalize().ok()?.parent()?.with_file_name("plugins")).ok()?.flatten();
        let release = plugins.find_map(|entry| Some(entry.file_name().to_str()?.strip_prefix("rabbit-")?.to_string()));
        Some((script, release.filter(|release| release.starts_with("4."))?))
    })
}

pub fn version() -> String {
    installed().map_or("not installed".into(), |(_, release)| format!("RabbitMQ {release}"))
}

pub fn server(run: &Run) -> Outcome {
    let (script, _) = installed().ok_or(ABSENT)?;
    let disk = Disk::new()?;
    let [amqp_port, epmd_port, distribution_port] = free_ports();
    let config = format!("listeners.tcp.1 = 127.0.0.1:{amqp_port}\n");
    fs::write(disk.dir.join("rabbitmq.conf"), config).map_err(|error| error.to_string())?;
    let log = disk.dir.join("output");

    let command = |program: &Path| {
        let output = File::options().create(true).append(true).open(&log).unwrap();
        let mut command = Command::new(program);
        command.stdin(Stdio::null()).stdout(output.try_clone().unwrap()).stderr(output);
        // Settings in the environment could lead to another node's files or ports.
        command.env_clear().env("PATH", env::var_os("PATH").unwrap()).env("LANG", "C.UTF-8").env("HOME", &disk.dir);
        command.env("ERL_EPMD_ADDRESS", "127.0.0.1").env("ERL_EPMD_PORT", epmd_port.to_string());
        command
    };
    // Left to itself, Erlang starts an epmd that outlives the node.
    let epmd = run.bystander(|| turn_into(&mut command(Path::new("epmd"))));
    let node = run.daemon(|| {
        let mut command = command(&script);
        for (variable, file) in [
            ("RABBITMQ_CONFIG_FILE", "rabbitmq.conf"),
            ("RABBITMQ_ADVANCED_CONFIG_FILE", "advanced.config"),
            ("RABBITMQ_CONF_ENV_FILE", "rabbitmq-env.conf"),
            ("RABBITMQ_ENABLED_PLUGINS_FILE", "enabled_plugins"),
            ("RABBITMQ_MNESIA_BASE", "data"),
            ("RABBITMQ_LOG_BASE", "log"),
            ("ERL_CRASH_DUMP", "erl_crash.dump"),
        ] {
            command.env(variable, disk.dir.join(file));
        }
        command.env("RABBITMQ_NODENAME", "peers@localhost").env("RABBITMQ_DIST_PORT", distribution_port.to_string());
        command.env("RABBITMQ_LOGS", "-");
        // With this, the script turns into the Erlang machine instead of forking it, so that our one id ends it.
        command.env("RABBITMQ_ALLOW_INPUT", "1");
        command.env("RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS", format!("-noinput {}", tuning(run)));
        // These also reach the short-lived nodes and the trial sockets that RabbitMQ opens as it starts.
        // Erlang takes no default address for those sockets, but it takes a device: the bytes spell `lo`.
        command.env(
            "ERL_AFLAGS",
            "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1} \
             -kernel inet_default_listen_options [{bind_to_device,<<108,111>>}]",
        );
        turn_into(&mut command)
    });
    wait_for_start(&log, [&epmd, &node])?;
    let binds = run.dir.join("binds");
    let binder = (run.knobs.number_or("bind", 0) == 1).then(|| run.bystander(|| bind(run, amqp_port, &binds)));
    let mut figures = run.pair(|side| Client::open(run, side, amqp_port))?;
    if binder.is_some() {
        let rate = fs::read_to_string(binds).ok().and_then(|text| text.parse::<f64>().ok());
        figures["binds_per_s"] = rate.ok_or("the binding outlasted the traffic")?.into();
    }
    Ok(figures)
}

/// Adds bindings, one call at a time, during all but the two ends of the traffic, and writes their rate to `file`.
fn bind(run: &Run, port: u16, file: &Path) {
    let mut binder = Binder::open(port);
    wait_for_origin(run);
    let mut binds_per_s = |duration: Duration| {
        let from = Instant::now();
        let binds = iter::from_fn(|| (from.elapsed() < duration).then(|| binder.bind())).count();
        binds as f64 / from.elapsed().as_secs_f64()
    };
    binds_per_s(warm_up(run.duration));
    fs::write(file, binds_per_s(run.duration.mul_f64(0.9)).to_string()).unwrap();
    // A process that ends before the clients fails the case.
    loop {
        thread::park();
    }
}

/// Erlang's flags for the knobs. RabbitMQ's own values are `spin=none heap=233 credit=400`.
fn tuning(run: &Run) -> String {
    let (spin, heap_words, credit) = (run.knobs.text("spin"), run.knobs.number("heap"), run.knobs.number("credit"));
    format!("+sbwt {spin} +hms {heap_words} -rabbit credit_flow_default_credit {{{credit},{}}}", credit / 2)
}

fn free_ports<const N: usize>() -> [u16; N] {
    let listeners = [(); N].map(|_| TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap());
    listeners.map(|listener| listener.local_addr().unwrap().port())
}

fn turn_into(command: &mut Command) {
    // The harness's time limit leaves no room for a start. The clients keep theirs.
    unsafe { libc::alarm(0) };
    let error = command.exec();
    panic!("{}: {error}", command.get_program().display());
}

fn wait_for_start(log: &Path, processes: [&Process; 2]) -> Result<(), String> {
    let until = Instant::now() + PATIENCE;
    loop {
        thread::sleep(Duration::from_millis(50));
        let failed = Instant::now() > until || !processes.iter().all(|process| process.is_running());
        let output = fs::read_to_string(log).unwrap_or_default();
        if failed {
            let lines = Vec::from_iter(output.lines());
            return Err(format!("RabbitMQ did not start: {}", lines[lines.len().saturating_sub(20)..].join("\n")));
        }
        if output.contains("Server startup complete") {
            return Ok(());
        }
    }
}

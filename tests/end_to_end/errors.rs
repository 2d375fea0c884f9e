//! Each mistake gets an error that names the cause and the remedy, and changes nothing.

use crate::common::{Daemon, PATIENCE, Place, assert_mentions, counts, drain_text, ringway, run};
use ringway_ipc::control::{Hello, PROTOCOL_VERSION};
use ringway_ipc::{Envelope, Error, Exchange, ExchangeType, Properties, Refusal, Table};
use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};

#[test]
fn an_oversize_message_names_the_limit_and_its_flag() {
    let daemon = Daemon::start(&["--max-message-bytes", "1KiB"]);
    let connection = daemon.with_queues(&["q"]);
    let mut publisher = connection.publisher().unwrap();
    assert_mentions(publisher.publish(("", "q"), [0; 1025]).unwrap_err(), &["1025", "1024", "--max-message-bytes"]);
    publisher.publish(("", "q"), [0; 1024]).unwrap();
    daemon.run_with_input(&["publish", "", "q"], [0; 5000]).fails(&["1024", "--max-message-bytes"]);
    daemon.run_with_input(&["publish", "--jsonl"], vec![b'x'; 2 << 20]).fails(&["line 1 is over the limit"]);
    assert_eq!(counts(&connection, "q").routed, 1);
}

#[test]
fn keys_and_names_may_have_255_bytes_and_no_more() {
    let daemon = Daemon::start(&[]);
    let (longest, long) = ("n".repeat(255), "é".repeat(128));
    daemon.run(&["declare", "exchange", &longest, "--type", "direct"]).success();
    daemon.run(&["declare", "queue", &longest]).success();
    daemon.run(&["bind", &longest, &longest, &longest]).success();
    daemon.run(&["publish", &longest, &longest, "fits"]).success();
    assert_eq!(drain_text(&daemon.connect(), &longest), ["fits"]);
    for command in [
        &["declare", "queue", &long][..],
        &["declare", "exchange", &long, "--type", "direct"],
        &["declare", "vhost", &long],
        &["bind", &longest, &longest, &long],
        &["publish", &longest, &long, ""],
        &["publish", &long, "", ""],
        &["explain", &longest, &long],
    ] {
        daemon.run(command).fails(&["256", "255", "reduce it"]);
    }
    assert_mentions(daemon.connect().prepare(&longest, &long).unwrap_err(), &["256", "255"]);
}

#[test]
fn what_is_missing_is_named_with_a_way_to_create_it() {
    let daemon = Daemon::start(&[]);
    daemon.with_queues(&["q"]);
    for command in [&["publish", "nope", "k", ""][..], &["bind", "nope", "q"], &["explain", "nope", "k"]] {
        daemon.run(command).fails(&["no exchange \"nope\"", "declare it"]);
    }
    for command in [&["consume", "nope"][..], &["bind", "amq.topic", "nope"], &["purge", "nope"]] {
        daemon.run(command).fails(&["no queue \"nope\"", "declare it"]);
    }
    daemon.run(&["list", "queues", "--vhost", "nope"]).fails(&["no virtual host \"nope\"", "ringway declare vhost"]);
}

#[test]
fn with_no_daemon_the_error_says_how_to_start_one() {
    run(&mut ringway(&Place::new().socket(), &["list", "queues"])).fails(&["ringway.sock", "ringway serve"]);
}

fn greeting_of_the_next_version() -> [u8; 16] {
    let mut greeting = Hello::ours().0;
    greeting[8..12].copy_from_slice(&(PROTOCOL_VERSION + 1).to_le_bytes());
    greeting
}

#[test]
fn a_daemon_of_another_version_is_named_as_such() {
    let place = Place::new();
    let listener = UnixListener::bind(place.socket()).unwrap();
    let mock = std::thread::spawn(move || {
        let (mut client, _) = listener.accept().unwrap();
        client.read_exact(&mut [0; 16]).unwrap();
        client.write_all(&greeting_of_the_next_version()).unwrap();
    });
    let versions = [PROTOCOL_VERSION, PROTOCOL_VERSION + 1].map(|version| format!("protocol {version}"));
    run(&mut ringway(&place.socket(), &["list", "queues"])).fails(&[&versions[0], &versions[1], "same release"]);
    mock.join().unwrap();
}

#[test]
fn a_client_of_another_version_is_told_the_daemons_and_sent_away() {
    let daemon = Daemon::start(&[]);
    let mut socket = UnixStream::connect(daemon.place.socket()).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.write_all(&greeting_of_the_next_version()).unwrap();
    let mut answer = Vec::new();
    socket.read_to_end(&mut answer).unwrap();
    assert_eq!(answer, Hello::ours().0);
    assert_eq!(daemon.connect().clients().unwrap().len(), 1);
}

#[test]
fn each_limit_on_a_count_names_its_flag() {
    type Add = fn(&Daemon, &ringway_ipc::Connection, &str) -> Result<Box<dyn std::any::Any>, Error>;
    let cases: [(&str, Add); 7] = [
        ("--max-clients", |daemon, _, _| Ok(Box::new(daemon.options().open()?))),
        ("--max-rings", |_, ringway, _| Ok(Box::new(ringway.consume("q")?))),
        ("--max-routes", |_, ringway, name| Ok(Box::new(ringway.prepare("", name)?))),
        ("--max-vhosts", |_, ringway, name| Ok(Box::new(ringway.declare_vhost(name).map(|()| 0)?))),
        ("--max-exchanges", |_, ringway, name| {
            Ok(Box::new(ringway.declare_exchange((name, ExchangeType::Topic)).map(|()| 0)?))
        }),
        ("--max-queues", |_, ringway, name| Ok(Box::new(ringway.declare_queue(name)?))),
        ("--max-bindings", |_, ringway, name| Ok(Box::new(ringway.bind(("amq.topic", "q", name)).map(|()| 0)?))),
    ];
    for (flag, add) in cases {
        let daemon = Daemon::start(&[flag, "10"]);
        let connection = daemon.with_queues(&["q"]);
        let added = Vec::from_iter((0..11).map(|number| add(&daemon, &connection, &number.to_string())));
        assert!(added[0].is_ok(), "{flag}");
        assert_mentions(added[10].as_ref().expect_err(flag), &[flag, "limit of 10"]);
        assert_eq!(counts(&connection, "q").routed, 0);
    }
}

#[test]
fn an_oversize_definitions_file_names_the_flag() {
    let daemon = Daemon::start(&["--max-request-bytes", "64KiB"]);
    let file = daemon.place.file("big.json", " ".repeat(70_000) + "{}");
    daemon.run(&["import", &file]).fails(&["big.json", "--max-request-bytes"]);
    run(&mut Place::new().serve(&["--max-request-bytes", "64KiB", "--definitions", &file]))
        .fails(&["big.json", "--max-request-bytes"]);
}

#[test]
fn settings_that_cannot_work_stop_the_start() {
    for [flag, value] in [["--routers", "0"], ["--routers", "1000"], ["--max-message-bytes", "2GiB"]] {
        run(&mut Place::new().serve(&[flag, value])).fails(&[flag]);
    }
}

#[test]
fn an_internal_exchange_takes_no_message_from_a_publisher() {
    let daemon = Daemon::start(&[]);
    let connection = daemon.connect();
    connection.declare_exchange(Exchange { internal: true, ..Exchange::new("inner", ExchangeType::Fanout) }).unwrap();
    let refused = connection.publisher().unwrap().publish(("inner", ""), "");
    assert!(matches!(refused, Err(Error::Refused(Refusal::InternalExchange(_)))));
    assert!(matches!(connection.prepare("inner", ""), Err(Error::Refused(Refusal::InternalExchange(_)))));
}

#[test]
fn a_message_with_bad_properties_is_rejected_and_the_next_one_is_routed() {
    let daemon = Daemon::start(&[]);
    let connection = daemon.with_queues(&["q"]);
    let mut publisher = connection.publisher().unwrap();
    let bad_cc = Properties::with_headers(Table::new().with("CC", "no array").unwrap()).encode().unwrap();
    for encoded in [&bad_cc[..], &bad_cc[..5]] {
        publisher.publish(Envelope::new("", "q").encoded_properties(encoded), "bad").unwrap();
        let Err(Error::Rejected(rejected)) = publisher.wait_for_confirms() else { panic!("it was not rejected") };
        assert!(matches!(rejected.reason, Refusal::Invalid(_)), "{rejected:?}");
    }
    publisher.publish(("", "q"), "good").unwrap();
    assert_eq!(drain_text(&connection, "q"), ["good"]);
}

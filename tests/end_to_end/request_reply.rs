//! The requester, and replying.

use crate::common::{Daemon, PATIENCE, counts, receive};
use ringway_ipc::{Envelope, Error, Overflow, Properties, Queue, Refusal, Table};
use std::time::{Duration, Instant};

with_one_and_three_routers!(
    each_requester_gets_its_own_replies,
    replies_are_matched_whatever_their_order,
    a_request_that_no_queue_takes_fails_without_waiting,
);

const SERVICE: (&str, &str) = ("", "service");
const MOMENT: Duration = Duration::from_millis(30);

fn each_requester_gets_its_own_replies(routers: usize) {
    const ROUNDS: usize = 200;
    let daemon = Daemon::with_routers(routers, &[]);
    let server = daemon.with_queues(&["service"]);
    let (mut requests, mut replies) = (server.consume("service").unwrap(), server.publisher().unwrap());
    std::thread::scope(|scope| {
        for name in ["a", "b", "c"] {
            let mut requester = daemon.connect().requester().unwrap();
            scope.spawn(move || {
                for body in (0..ROUNDS).map(|round| format!("{name}{round}")) {
                    let reply = requester.request(SERVICE, &body, PATIENCE).unwrap();
                    assert_eq!(reply.body(), body.to_uppercase().as_bytes());
                }
            });
        }
        for _ in 0..3 * ROUNDS {
            let request = receive(&mut requests);
            replies.reply(request.message(), request.body().to_ascii_uppercase()).unwrap();
        }
    });
}

fn replies_are_matched_whatever_their_order(routers: usize) {
    let daemon = Daemon::with_routers(routers, &[]);
    let ringway = daemon.with_queues(&["service"]);
    let (mut requester, mut replies) = (ringway.requester().unwrap(), ringway.publisher().unwrap());
    let pending = [0, 1, 2, 3].map(|number| requester.send(SERVICE, [number], PATIENCE).unwrap());
    let requests = [(); 4].map(|()| ringway.get("service").unwrap().unwrap());
    for (number, body) in [(2, "2"), (2, "a second reply"), (0, "0"), (3, "3"), (1, "1")] {
        replies.reply(requests[number].message(), body).unwrap();
    }
    let bodies = pending.map(|pending| requester.wait(pending, PATIENCE).unwrap().body().to_vec());
    assert_eq!(bodies, [b"0", b"1", b"2", b"3"]);
}

#[test]
fn late_forgotten_and_foreign_replies_are_ignored() {
    let daemon = Daemon::start(&[]);
    let ringway = daemon.with_queues(&["service"]);
    let (mut requester, mut replies) = (ringway.requester().unwrap(), ringway.publisher().unwrap());
    let began = Instant::now();
    assert!(matches!(requester.request(SERVICE, "late", MOMENT), Err(Error::NoReply(MOMENT))));
    assert!(began.elapsed() >= MOMENT);
    let forgotten = requester.send(SERVICE, "forgotten", PATIENCE).unwrap();
    requester.forget(forgotten);
    let wanted = requester.send(SERVICE, "wanted", PATIENCE).unwrap();

    for correlation_id in [None, Some("3".into()), Some("0000000000000003".into()), Some("é".into())] {
        let properties = Properties { correlation_id, ..Properties::default() };
        replies.publish(Envelope::new("", requester.reply_queue()).properties(&properties), "foreign").unwrap();
    }
    while let Some(request) = ringway.get("service").unwrap() {
        replies.reply(request.message(), request.body()).unwrap();
    }
    assert_eq!(requester.wait(wanted, PATIENCE).unwrap().body(), b"wanted");
    let elsewhere = ringway.requester().unwrap().send(SERVICE, "", PATIENCE).unwrap();
    assert!(matches!(requester.wait(elsewhere, PATIENCE), Err(Error::ForeignRequest)));
}

fn a_request_that_no_queue_takes_fails_without_waiting(routers: usize) {
    let daemon = Daemon::with_routers(routers, &[]);
    let ringway = daemon.connect();
    ringway.declare_queue(Queue::new("service").max_length(1).overflow(Overflow::RejectPublish)).unwrap();
    let mut requester = ringway.requester().unwrap();
    let [taken, refused, lost] =
        [SERVICE, SERVICE, ("", "absent")].map(|to| requester.send(to, "m", PATIENCE).unwrap());
    for (pending, reason) in [(lost, Refusal::Unroutable), (refused, Refusal::QueueFull("service".into()))] {
        let outcome = requester.wait(pending, PATIENCE);
        assert!(matches!(&outcome, Err(Error::Rejected(returned)) if returned.reason == reason), "{outcome:?}");
    }
    ringway.publisher().unwrap().reply(ringway.get("service").unwrap().unwrap().message(), "done").unwrap();
    assert_eq!(requester.wait(taken, PATIENCE).unwrap().body(), b"done");
}

#[test]
fn both_sides_keep_their_own_properties() {
    let daemon = Daemon::start(&[]);
    let ringway = daemon.with_queues(&["service"]);
    let (mut requester, mut replies) = (ringway.requester().unwrap(), ringway.publisher().unwrap());
    let own =
        Properties { app_id: Some("test".into()), ..Properties::with_headers(Table::new().with("n", 1).unwrap()) };
    let route = ringway.prepare("", "service").unwrap();
    let pending = requester.send(Envelope::from(&route).properties(&own), "", PATIENCE).unwrap();
    let request = ringway.get("service").unwrap().unwrap();
    let correlated = Properties { correlation_id: request.message().properties().correlation_id, ..own.clone() };
    let reply_to = Some(requester.reply_queue().into());
    assert_eq!(request.message().properties(), Properties { reply_to, ..correlated.clone() });

    replies.reply_with(request.message(), &own, "").unwrap();
    let reply = requester.wait(pending, PATIENCE).unwrap();
    assert_eq!(reply.properties(), correlated);
    assert!(matches!(replies.reply(reply, ""), Err(Error::NoReplyTo)));
}

#[test]
fn the_reply_queue_goes_with_its_requester() {
    let daemon = Daemon::start(&[]);
    let ringway = daemon.connect();
    let requester = ringway.requester().unwrap();
    assert_eq!(counts(&ringway, requester.reply_queue()).consumers, 1);
    drop(requester);
    assert_eq!(ringway.queues().unwrap(), []);
}

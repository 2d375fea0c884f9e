//! Order, visibility of changes, accounting and crashes, while traffic flows.

use crate::common::{Daemon, Process, counts, drain, drain_text, eventually, receive};
use ringway_ipc::{Binding, Connection, Envelope, ExchangeType};
use rustix::process::Signal;
use std::io::{Read, Write};
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

with_one_and_three_routers!(
    one_publishers_messages_keep_their_order_whatever_their_route,
    a_change_holds_for_all_that_anyone_publishes_afterwards,
    what_a_connection_published_before_a_change_is_routed_the_old_way,
    every_routed_message_is_accounted_for_as_consumers_come_and_go,
    a_killed_consumers_messages_are_redelivered_and_flagged,
    a_killed_publishers_committed_messages_are_routed,
);

const QUEUES: [&str; 3] = ["a", "b", "c"];

fn number(body: &[u8]) -> u64 {
    u64::from_le_bytes(body[..8].try_into().unwrap())
}

/// Runs `test` while another client publishes, and creates, binds, consumes and deletes things of its own.
fn amid_churn(daemon: &Daemon, test: impl FnOnce()) {
    struct SetOnDrop<'a>(&'a AtomicBool);
    impl Drop for SetOnDrop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        let _done = SetOnDrop(&done);
        scope.spawn(|| {
            let ringway = daemon.connect();
            let mut publisher = ringway.publisher().unwrap();
            for round in (0..).take_while(|_| !done.load(Relaxed)) {
                let name = format!("churn-{round}");
                ringway.declare_exchange((&*name, ExchangeType::Fanout)).unwrap();
                ringway.declare_queue(&name).unwrap();
                ringway.bind((&*name, &*name, "")).unwrap();
                ringway.bind(Binding::to_exchange("amq.topic", &name, "#")).unwrap();
                (0..100).for_each(|_| publisher.publish((&name, ""), "noise").unwrap());
                receive(&mut ringway.consume(&name).unwrap());
                ringway.delete_queue(&name).unwrap();
                ringway.delete_exchange(&name).unwrap();
            }
        });
        test();
    });
}

fn one_publishers_messages_keep_their_order_whatever_their_route(routers: usize) {
    const PUBLISHERS: usize = 3;
    const EACH: u64 = 100_000;
    let daemon = Daemon::with_routers(routers, &[]);
    let ringway = daemon.with_queues(&QUEUES);
    ringway.declare_exchange(("front", ExchangeType::Direct)).unwrap();
    ringway.bind(Binding::to_exchange("front", "amq.fanout", "k")).unwrap();
    for queue in QUEUES {
        ringway.bind(("amq.fanout", queue, "")).unwrap();
        ringway.bind(("amq.topic", queue, "a.*")).unwrap();
        ringway.bind(("amq.topic", queue, "#.b")).unwrap();
    }
    let publish = |id: usize| {
        let connection = daemon.connect();
        let route = connection.prepare("amq.topic", "a.b").unwrap();
        let ways = [("amq.fanout", ""), ("amq.topic", "a.b"), ("front", "k")].map(Envelope::from);
        let ways = [ways[0], ways[1], ways[2], Envelope::from(&route)];
        let mut publisher = connection.publisher().unwrap();
        let mut random = fastrand::Rng::with_seed(id as u64);
        let mut body = [id as u8; 80];
        for sequence in 0..EACH {
            body[..8].copy_from_slice(&sequence.to_le_bytes());
            publisher.publish(ways[random.usize(..4)], &body[..random.usize(9..80)]).unwrap();
        }
        publisher.wait_for_confirms().unwrap();
    };
    let consume = |queue: &str| {
        let mut consumer = daemon.connect().consume(queue).unwrap();
        let mut next = [0; PUBLISHERS];
        while next != [EACH; PUBLISHERS] {
            let delivery = receive(&mut consumer);
            let id = delivery.body()[8] as usize;
            assert_eq!(number(delivery.body()), next[id], "publisher {id}, queue {queue}");
            next[id] += 1;
            delivery.ack();
        }
    };
    amid_churn(&daemon, || {
        thread::scope(|scope| {
            (0..PUBLISHERS).for_each(|id| drop(scope.spawn(move || publish(id))));
            QUEUES.into_iter().for_each(|queue| drop(scope.spawn(move || consume(queue))));
        })
    });
    for counts in QUEUES.map(|queue| counts(&ringway, queue)) {
        assert_eq!((counts.routed, counts.messages()), (PUBLISHERS as u64 * EACH, 0));
    }
}

fn a_change_holds_for_all_that_anyone_publishes_afterwards(routers: usize) {
    let daemon = Daemon::with_routers(routers, &[]);
    let admin = daemon.connect();
    let mut others = [(); 3].map(|()| {
        let connection = daemon.connect();
        (connection.publisher().unwrap(), connection.prepare("amq.topic", "k").unwrap())
    });
    let mut all_publish = |body: &str| {
        for (publisher, route) in &mut others {
            publisher.publish(&*route, body).unwrap();
            publisher.publish(("amq.topic", "k"), body).unwrap();
            publisher.wait_for_confirms().unwrap();
        }
    };
    amid_churn(&daemon, || {
        for queue in QUEUES.into_iter().cycle().take(45) {
            admin.declare_queue(queue).unwrap();
            all_publish("before bind");
            admin.bind(("amq.topic", queue, "*")).unwrap();
            all_publish("bound");
            admin.unbind(("amq.topic", queue, "*")).unwrap();
            all_publish("after unbind");
            assert_eq!(drain_text(&admin, queue), ["bound"; 6]);
            admin.bind(("amq.topic", queue, "*")).unwrap();
            all_publish("to be deleted");
            assert_eq!(admin.delete_queue(queue).unwrap(), 6);
        }
    });
}

fn what_a_connection_published_before_a_change_is_routed_the_old_way(routers: usize) {
    const BURST: u64 = 2000;
    let daemon = Daemon::with_routers(routers, &[]);
    let ringway = daemon.with_queues(&QUEUES);
    let mut publishers = [(); 3].map(|()| ringway.publisher().unwrap());
    let mut burst = |body: &str| {
        for publisher in &mut publishers {
            (0..BURST).for_each(|_| publisher.publish(("amq.topic", "k"), body).unwrap());
        }
    };
    amid_churn(&daemon, || {
        for queue in QUEUES.into_iter().cycle().take(15) {
            burst("early");
            ringway.bind(("amq.topic", queue, "k")).unwrap();
            burst("bound");
            ringway.unbind(("amq.topic", queue, "k")).unwrap();
            burst("late");
            assert!(drain_text(&ringway, queue) == ["bound"; 3 * BURST as usize]);
        }
    });
}

/// Receives up to `count` messages and settles all but the last. Returns the settled ones.
fn consume_a_few(ringway: &Connection, count: usize) -> Vec<u64> {
    let mut consumer = ringway.consume("q").unwrap();
    let mut settled = Vec::new();
    while let Some(delivery) = consumer.try_recv().unwrap().filter(|_| settled.len() < count) {
        settled.push(number(delivery.body()));
        delivery.ack();
    }
    settled
}

fn every_routed_message_is_accounted_for_as_consumers_come_and_go(routers: usize) {
    const ROUNDS: u64 = 60;
    const EACH: u64 = 2000;
    let daemon = Daemon::with_routers(routers, &[]);
    let ringway = daemon.with_queues(&["q"]);
    ringway.bind(("amq.topic", "q", "#")).unwrap();
    let work = |id: u64| {
        let ringway = daemon.connect();
        let mut publisher = ringway.publisher().unwrap();
        let mut random = fastrand::Rng::with_seed(id);
        let (mut settled, mut purged) = (Vec::new(), 0);
        for round in id * ROUNDS..(id + 1) * ROUNDS {
            for number in round * EACH..(round + 1) * EACH {
                publisher.publish(("amq.topic", "k"), number.to_le_bytes()).unwrap();
            }
            settled.extend(consume_a_few(&ringway, random.usize(..EACH as usize)));
            counts(&ringway, "q");
            if round % 16 == 7 {
                purged += ringway.purge("q").unwrap();
            }
        }
        (settled, purged)
    };
    let (mut settled, mut purged) = (Vec::new(), 0);
    amid_churn(&daemon, || {
        thread::scope(|scope| {
            for worker in [0, 1, 2].map(|id| scope.spawn(move || work(id))) {
                let outcome = worker.join().unwrap();
                settled.extend(outcome.0);
                purged += outcome.1;
            }
        })
    });
    settled.extend(drain(&ringway, "q", |message| number(message.body())));
    let counts = counts(&ringway, "q");
    assert_eq!((counts.routed, counts.settled, counts.purged), (3 * ROUNDS * EACH, settled.len() as u64, purged));
    assert_eq!((counts.messages(), counts.backlog_bytes), (0, 0));
    settled.sort();
    assert!(settled.windows(2).all(|pair| pair[0] != pair[1]), "a settled message came again");
}

fn a_killed_consumers_messages_are_redelivered_and_flagged(routers: usize) {
    const MESSAGES: usize = 200_000;
    let daemon = Daemon::with_routers(routers, &[]);
    let ringway = daemon.with_queues(&["q"]);
    let mut publisher = ringway.publisher().unwrap();
    (0..MESSAGES).for_each(|number| publisher.publish(("", "q"), format!("{number:099}")).unwrap());
    publisher.wait_for_confirms().unwrap();

    // Nobody reads the rest of its output, so it dies in the middle of the queue.
    let mut consumer = Process::spawn_with(&mut daemon.command(&["consume", "q"]), |c| c.stdout(Stdio::piped()));
    let mut stdout = consumer.child.stdout.take().unwrap();
    let mut printed = vec![0; 500_000];
    stdout.read_exact(&mut printed).unwrap();
    eventually("it holds messages", || counts(&ringway, "q").in_flight > 0);
    consumer.kill();
    stdout.read_to_end(&mut printed).unwrap();
    let printed = printed.len() / 100;
    eventually("the daemon notices", || counts(&ringway, "q").consumers == 0);

    let left = drain(&ringway, "q", |message| {
        (str::from_utf8(message.body()).unwrap().parse::<usize>().unwrap(), message.redelivered())
    });
    let first = left[0].0;
    assert!(first > 0 && first <= printed, "{printed} were printed, and {first} settled");
    assert!(left.iter().map(|message| message.0).eq(first..MESSAGES));
    assert!(left.iter().take_while(|message| message.0 < printed.max(first + 1)).all(|message| message.1));
    assert!(!left.last().unwrap().1, "the last one never left the backlog");
}

fn a_killed_publishers_committed_messages_are_routed(routers: usize) {
    let daemon = Daemon::with_routers(routers, &[]);
    let ringway = daemon.with_queues(&["q"]);
    let mut publisher = Process::spawn(daemon.command(&["publish", "--jsonl"]).stdin(Stdio::piped()));
    let mut stdin = publisher.child.stdin.take().unwrap();
    let mut feed = |text: &str| {
        stdin.write_all(text.as_bytes()).unwrap();
        eventually("the publisher has read it", || rustix::io::ioctl_fionread(&stdin).unwrap() == 0);
    };
    let line = |number: u32| format!("{{\"exchange\":\"\",\"routing_key\":\"q\",\"body\":\"{number}\"}}\n");
    feed(&line(0));
    eventually("the first is routed", || counts(&ringway, "q").routed == 1);

    // With the daemon paused, the messages exist only in the ring when their publisher dies.
    daemon.process.signal(Signal::STOP);
    feed(&String::from_iter((1..100).map(line)));
    // It reads again only after committing the lines that it has.
    feed("{");
    publisher.kill();
    daemon.process.signal(Signal::CONT);

    eventually("the daemon notices", || ringway.clients().unwrap().len() == 1);
    assert_eq!(drain_text(&ringway, "q"), Vec::from_iter((0..100).map(|number| number.to_string())));
}

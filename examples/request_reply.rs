//! A server that shouts back, and a client that asks it. Each could be a process of its own.
//!
//! Start `ringway serve`, then run `cargo run --example request_reply`.

use ringway_ipc::{Connection, Consumer, Error, Publisher, Queue, Result};
use std::time::Duration;

const TIMEOUT: Duration = Duration::from_secs(5);

fn main() -> Result<()> {
    let ringway = Connection::open()?;
    ringway.declare_queue(Queue::new("shout").transient())?;
    let (requests, replies) = (ringway.consume("shout")?, ringway.publisher()?);
    let server = std::thread::spawn(move || serve(requests, replies));

    let mut requester = ringway.requester()?;
    let reply = requester.request(("", "shout"), "hello", TIMEOUT)?;
    println!("{}", reply.body().escape_ascii());

    // Several may be in flight, and be waited for in any order.
    let first = requester.send(("", "shout"), "first", TIMEOUT)?;
    let second = requester.send(("", "shout"), "second", TIMEOUT)?;
    println!("{}", requester.wait(second, TIMEOUT)?.body().escape_ascii());
    println!("{}", requester.wait(first, TIMEOUT)?.body().escape_ascii());

    if let Err(error) = requester.request(("", "whisper"), "anyone?", TIMEOUT) {
        println!("without waiting: {error}");
    }

    ringway.delete_queue("shout")?;
    match server.join().expect("the server panicked") {
        Err(Error::QueueDeleted(_)) => Ok(()),
        outcome => outcome,
    }
}

fn serve(mut requests: Consumer, mut replies: Publisher) -> Result<()> {
    loop {
        // The next receive settles the request, so one that a dying server has not answered is redelivered.
        let request = requests.recv()?;
        replies.reply(request.message(), request.body().to_ascii_uppercase())?;
    }
}

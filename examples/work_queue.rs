//! Three workers share a queue. A job that fails is tried once more, and then set aside.
//!
//! Start `ringway serve`, then run `cargo run --example work_queue`.

use ringway_ipc::{Connection, ConsumeOptions, Envelope, Queue, Result};
use std::time::Duration;

fn main() -> Result<()> {
    let ringway = Connection::open()?;
    ringway.declare_queue("failed-jobs")?;
    ringway.declare_queue(Queue::new("jobs").dead_letter_exchange("").dead_letter_routing_key("failed-jobs"))?;

    let mut publisher = ringway.publisher()?;
    for job in ["2", "3", "five", "7", "11", "13"] {
        publisher.publish(Envelope::new("", "jobs").persistent(), job)?;
    }
    // From here on, the jobs outlive a crash of the daemon.
    publisher.wait_for_confirms()?;

    let ringway = &ringway;
    std::thread::scope(|scope| {
        let workers = [1, 2, 3].map(|worker| scope.spawn(move || work(ringway, worker)));
        workers.into_iter().try_for_each(|worker| worker.join().expect("a worker panicked"))
    })?;

    while let Some(failed) = ringway.get("failed-jobs")? {
        println!("set aside: {}", failed.body().escape_ascii());
    }
    Ok(())
}

fn work(ringway: &Connection, worker: u32) -> Result<()> {
    // With one job at a time, none waits behind a slow one while another worker is idle.
    let mut jobs = ringway.consume_explicit("jobs", ConsumeOptions { prefetch: Some(1), ..Default::default() })?;
    while let Some(job) = jobs.recv_timeout(Duration::from_millis(200))? {
        match String::from_utf8_lossy(job.body()).parse::<u32>() {
            Ok(number) => {
                std::thread::sleep(Duration::from_millis(20));
                println!("worker {worker}: {number} squared is {}", u64::from(number).pow(2));
                job.ack();
            }
            Err(_) if job.redelivered() => job.reject(),
            Err(_) => job.requeue(),
        }
    }
    Ok(())
}

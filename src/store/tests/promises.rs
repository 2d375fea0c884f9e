use super::*;
use std::os::unix::fs::PermissionsExt;
use std::sync::mpsc;
use std::time::{Duration, Instant};

#[test]
fn a_message_for_a_hundred_queues_costs_one_sync_and_spilling_costs_none() {
    let disk = SimulatedDisk::new(0);
    let mut rig = Rig::normal(disk.clone());
    let syncs = disk.syncs();
    rig.append(LOG, 0..100, false, 100_000);
    rig.run();
    rig.settle(LOG, 0..5);
    assert_eq!((disk.syncs(), rig.client.status().submitted(0)), (syncs, 0));

    (0..100).for_each(|queue| rig.append(LogId { queue, priority: 0 }, 100..101, true, 32));
    rig.run();
    assert_eq!((disk.syncs(), rig.client.status().synced(0)), (syncs + 1, 1));
}

#[test]
fn a_log_whose_consumer_keeps_up_makes_no_files() {
    let disk = SimulatedDisk::new(0);
    let mut rig = Rig::tiny(&disk);
    let created = disk.files_created();
    for sequence in 3..3000 {
        rig.append(LOG, [sequence], sequence % 3 != 0, 32);
        rig.settle(LOG, 0..sequence - 3);
    }
    assert_eq!(disk.files_created(), created);
    assert!(disk.used_bytes() < 16 << 10);
}

#[test]
fn one_unsettled_message_pins_one_segment_and_nothing_settled_comes_back() {
    let disk = SimulatedDisk::new(0);
    let mut rig = Rig::tiny(&disk);
    let sequences = (0..1000).map(|number| 3 * number);
    rig.append(LOG, sequences.clone(), true, 32);
    rig.run();
    assert!(segments(&disk).len() > 50);
    // The numbers between the messages are never settled.
    sequences.filter(|&sequence| sequence != 300).for_each(|sequence| rig.settle(LOG, sequence..sequence + 1));
    assert_eq!(segments(&disk).len(), 1);

    let mut rig = Rig::tiny(&disk);
    assert_eq!(rig.load_all(LOG), numbered([300], true, 32));
    rig.settle(LOG, 300..301);
    assert_eq!(segments(&disk).len(), 0);
}

#[test]
fn the_index_does_not_grow_with_the_gaps_between_sequences() {
    let disk = SimulatedDisk::new(0);
    let mut rig = Rig::normal(disk.clone());
    rig.append(LOG, (0..100_000).map(|number| 2 * number), true, 8);
    rig.run();
    // The snapshot lists every range that the store has in memory, in 16 bytes each.
    assert!(rig.is_synced() && disk.size("journal-0").unwrap() + disk.size("journal-1").unwrap() < 4 << 10);
    assert_eq!(Rig::normal(disk).recovered[0].messages, 100_000);
}

#[test]
fn a_full_disk_confirms_nothing_until_consumers_free_it() {
    let disk = SimulatedDisk::new(0);
    let mut rig = Rig::tiny(&disk);
    let other = LogId { queue: 2, priority: 0 };
    rig.append(LOG, 0..500, true, 32);
    rig.run();
    disk.set_capacity(disk.used_bytes());
    rig.append(other, 0..100, true, 32);
    rig.append(other, 100..200, false, 32);
    rig.run();
    let status = rig.client.status().clone();
    assert!(!rig.is_synced() && status.is_low() && status.pending_bytes() > 200 * 32 && status.failure().is_none());
    assert!(status.is_stalled());
    assert_eq!(rig.load_all(other).len(), 200);
    assert_eq!(rig.load_all(LOG), numbered(0..500, true, 32));

    rig.settle(LOG, 0..400);
    assert!(rig.is_synced() && !status.is_low() && !status.is_stalled() && status.pending_bytes() == 0);
    disk.power_cut();
    let mut rig = Rig::tiny(&disk);
    assert_eq!((rig.load_all(LOG), rig.load_all(other)), (numbered(400..500, true, 32), numbered(0..100, true, 32)));
}

#[test]
fn stopping_on_a_full_disk_is_an_error() {
    let disk = SimulatedDisk::new(0);
    let mut rig = Rig::tiny(&disk);
    disk.set_capacity(disk.used_bytes());
    rig.append(LOG, 0..100, true, 32);
    rig.client.submit();
    assert!(matches!(rig.store.spawn().unwrap().stop(), Err(StoreError::Full { .. })));
}

#[test]
fn under_the_reserve_space_is_low_and_writes_go_on() {
    let disk = SimulatedDisk::new(0);
    disk.set_capacity(100_000);
    let mut rig = Rig::finish(Opening::new(disk, 80_000).unwrap().tiny(), |_| true).unwrap();
    assert!(!rig.client.status().is_low());
    rig.append(LOG, 0..500, true, 32);
    rig.run();
    assert!(rig.is_synced() && rig.client.status().is_low() && !rig.client.status().is_stalled());
    rig.settle(LOG, 0..500);
    assert!(!rig.client.status().is_low());
}

#[test]
fn the_journal_gives_its_space_back_when_that_is_low_or_a_backlog_has_drained() {
    for (messages, reserve_bytes) in [(3_000, 98 << 20), (20_000, 0)] {
        let disk = SimulatedDisk::new(0);
        disk.set_capacity(100 << 20);
        let mut rig = Rig::finish(Opening::new(disk.clone(), reserve_bytes).unwrap(), |_| true).unwrap();
        for start in (0..messages).step_by(500) {
            rig.append(LOG, start..start + 500, true, 1000);
            rig.run();
        }
        assert_eq!(rig.client.status().is_low(), reserve_bytes > 0);
        rig.settle(LOG, 0..messages);
        assert!(!rig.client.status().is_low() && disk.used_bytes() < 1 << 20);
    }
}

#[test]
fn clients_are_woken_until_a_flood_is_all_written() {
    let (waker, wakes) = mpsc::channel();
    let opening = Opening::new(SimulatedDisk::new(0), 0).unwrap();
    let waker = Box::new(move || waker.send(()).unwrap());
    let (mut store, mut clients, _) = opening.finish(|_| true, vec![waker], quiet()).unwrap();
    for sequence in 0..12 {
        append_run(&mut clients[0], LOG, sequence, &[Message::numbered(sequence, false, 1 << 20)], 0);
        clients[0].submit();
    }
    let mut pending = vec![store.status().pending_bytes() >> 20];
    while store.turn() {
        assert_eq!(wakes.try_iter().count(), 1);
        pending.push(store.status().pending_bytes() >> 20);
    }
    assert_eq!(pending, [12, 8, 4, 0]);
}

#[test]
fn a_failed_sync_is_reported_once_and_is_final() {
    let disk = SimulatedDisk::new(0);
    let (failed, failures) = mpsc::channel();
    let mut opening = Opening::new(disk.clone(), 0).unwrap();
    let (catalog, entries) = opening.catalog().unwrap();
    let on_failure = Box::new(move || failed.send(()).unwrap());
    let (store, mut clients, recovered) = opening.finish(|_| true, vec![quiet()], on_failure).unwrap();
    let mut rig = Rig { store, client: clients.remove(0), catalog, entries, recovered };
    disk.fail_after(Fault::Sync, 0);
    for sequence in 0..3 {
        rig.append(LOG, [sequence], true, 32);
        rig.run();
    }
    let status = rig.client.status();
    assert_eq!((status.synced(0), status.pending_bytes(), failures.try_iter().count()), (0, 0, 1));
    assert!(status.failure().unwrap().starts_with("cannot sync \"simulated/journal-"));
    assert!(rig.catalog.apply(vec![(vec![1], None)]).is_err() && rig.store.stop().is_err());
}

#[test]
fn seen_marks_last_for_one_start_even_on_a_full_disk() {
    let disk = SimulatedDisk::new(0);
    let mut rig = Rig::tiny(&disk);
    rig.append(LOG, 0..10, true, 32);
    rig.client.mark_seen(LOG, 4);
    rig.client.submit();
    rig.store.stop().unwrap();
    disk.set_capacity(0);
    for seen_below in [4, 10] {
        disk.power_cut();
        let expected = Recovered {
            log: LOG,
            messages: 10,
            body_bytes: 320,
            stored_bytes: 640,
            next_sequence: 10,
            seen_below,
            may_expire: false,
        };
        assert_eq!(Rig::tiny(&disk).recovered, [expected]);
    }
}

#[test]
fn the_logs_of_queues_that_are_not_kept_are_deleted() {
    let disk = SimulatedDisk::new(0);
    let mut rig = Rig::tiny(&disk);
    (1..=2).for_each(|queue| rig.append(LogId { queue, priority: 0 }, 0..100, true, 32));
    rig.run();
    Rig::finish(Opening::new(disk.clone(), 0).unwrap(), |queue| queue == 1).unwrap();
    assert!(segments(&disk).iter().all(|name| name.starts_with("queue-1-")));
    assert!(matches!(Rig::tiny(&disk).recovered[..], [Recovered { log: LOG, messages: 100, .. }]));
}

#[test]
fn a_directory_is_private_and_has_one_user_at_a_time() {
    let parent = tempfile::tempdir().unwrap();
    let path = parent.path().join("state/ringway");
    let disk = RealDisk::open(&path).unwrap();
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o700);
    let refusal = RealDisk::open(&path).err().unwrap().to_string();
    assert!(refusal.contains(path.to_str().unwrap()) && refusal.contains("--data-dir"), "{refusal}");
    drop(disk);
    RealDisk::open(&path).unwrap();
}

#[test]
fn many_logs_hold_few_descriptors() {
    let directory = tempfile::tempdir().unwrap();
    let opening = Opening::new(RealDisk::open(&directory).unwrap(), 0).unwrap();
    let mut rig = Rig::finish(opening.tiny(), |_| true).unwrap();
    let logs = (0..2000).map(|queue| LogId { queue, priority: 0 });
    logs.clone().for_each(|log| rig.append(log, 0..1, false, 2000));
    logs.for_each(|log| assert_eq!(rig.load_all(log), numbered(0..1, false, 2000)));
    assert!(directory.path().read_dir().unwrap().count() > 2000);
    let targets = std::fs::read_dir("/proc/self/fd").unwrap().filter_map(|entry| entry.ok()?.path().read_link().ok());
    assert!(targets.filter(|target| target.starts_with(directory.path())).count() < 40);
}

#[test]
fn the_thread_wakes_its_client_and_writes_everything_before_it_stops() {
    let directory = tempfile::tempdir().unwrap();
    let (waker, wakes) = mpsc::channel();
    let opening = Opening::new(RealDisk::open(&directory).unwrap(), 0).unwrap();
    let (store, mut clients, _) =
        opening.finish(|_| true, vec![Box::new(move || waker.send(()).unwrap())], quiet()).unwrap();
    let (thread, mut client) = (store.spawn().unwrap(), clients.remove(0));
    let wait = || wakes.recv_timeout(Duration::from_secs(60)).unwrap();
    let large = Message::numbered(0, true, 20 << 20);
    append_run(&mut client, LOG, 0, std::slice::from_ref(&large), 0);
    client.submit();
    while client.status().synced(0) == 0 {
        wait();
    }
    client.load(LOG, 7, 0, 1);
    client.submit();
    while !client.has_loaded() {
        wait();
    }
    assert!(unpack(&client.take_loaded().unwrap()) == [(0, large)]);

    client.settle(LOG, 0..1);
    append_run(&mut client, LOG, 1, &[Message::numbered(1, true, 5)], 0);
    client.submit();
    drop(thread);
    assert_eq!(Rig::normal(RealDisk::open(&directory).unwrap()).load_all(LOG), numbered([1], true, 5));
}

#[test]
fn the_next_sync_waits_for_as_many_messages_as_the_last_confirmed_or_for_its_deadline() {
    let mut rig = Rig::normal(SimulatedDisk::new(0));
    rig.append(LOG, 0..10, true, 32);
    rig.append(LOG, 10..15, false, 32);
    rig.run();
    assert_eq!(rig.store.expected_messages, Some(20));

    let bell = rig.store.bell.clone();
    let soon = Instant::now() + Duration::from_millis(5);
    bell.gather(20, soon);
    assert!(Instant::now() >= soon);

    let never = Instant::now() + Duration::from_secs(60);
    let gatherer = std::thread::spawn(move || {
        bell.listen();
        bell.gather(20, never);
        bell.messages()
    });
    for sequence in 15..25 {
        std::thread::sleep(Duration::from_millis(1));
        rig.append(LOG, [sequence], true, 32);
        rig.client.submit();
    }
    assert!(gatherer.join().unwrap() == 20 && Instant::now() < never);
}

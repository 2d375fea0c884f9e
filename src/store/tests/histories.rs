//! Random histories on a failing disk, against a plain model. `RINGWAY_STORE_SEEDS=0..100000` runs others.

use super::*;
use fastrand::Rng;
use std::collections::VecDeque;

const CLIENTS: usize = 2;
const LOGS: [LogId; 4] =
    [LOG, LogId { queue: 1, priority: 9 }, LogId { queue: 2, priority: 0 }, LogId { queue: 3, priority: 0 }];

type Map = BTreeMap<Vec<u8>, Vec<u8>>;

#[derive(Default)]
struct ModelLog {
    next: u64,
    /// Each with the batch whose sync makes it safe.
    unsettled: BTreeMap<u64, (Message, u64)>,
    /// Durable messages that a crash may bring back, until this batch is synced.
    settled: BTreeMap<u64, (Message, u64)>,
}

struct ExpectedLoad {
    log: LogId,
    token: u64,
    max_bytes: usize,
    messages: Vec<(u64, Message)>,
}

struct History {
    random: Rng,
    disk: SimulatedDisk,
    store: Store,
    clients: Vec<Client>,
    catalog: Catalog,
    logs: [ModelLog; 4],
    loads: [VecDeque<ExpectedLoad>; CLIENTS],
    /// The catalog after each edit of this run.
    maps: Vec<Map>,
    /// For each batch that needs a sync, the last of `maps` when it was submitted.
    maps_before: [Vec<usize>; CLIENTS],
    has_fault: bool,
}

type Opened = (Store, Vec<Client>, Vec<Recovered>, Catalog, Map);

/// Opens the disk, through some crashes on the way.
fn open(disk: &SimulatedDisk, random: &mut Rng) -> Opened {
    let attempt = || {
        let mut opening = Opening::new(disk.clone(), 0)?.tiny();
        let (catalog, entries) = opening.catalog()?;
        let (store, clients, recovered) = opening.finish(|_| true, vec![quiet(), quiet()], quiet())?;
        Ok((store, clients, recovered, catalog, entries.into_iter().collect()))
    };
    while random.u8(..3) == 0 {
        disk.fail_after(Fault::Crash, random.u64(..20));
        let result: Result<Opened> = attempt();
        assert!(matches!(result, Ok(_) | Err(StoreError::Io { .. })), "{:?}", result.err());
        if random.bool() { disk.kill() } else { disk.power_cut() }
    }
    attempt().unwrap()
}

impl History {
    fn new(seed: u64) -> History {
        let (mut random, disk) = (Rng::with_seed(seed), SimulatedDisk::new(seed));
        let (store, clients, _, catalog, map) = open(&disk, &mut random);
        let (logs, loads, maps_before, has_fault) = Default::default();
        History { random, disk, store, clients, catalog, logs, loads, maps: vec![map], maps_before, has_fault }
    }

    fn status(&self) -> &Status {
        self.store.status()
    }

    fn step(&mut self) {
        let index = self.random.usize(..LOGS.len());
        match self.random.u32(..1000) {
            0..400 => self.append(index),
            400..550 => self.settle(index),
            550..620 => self.load(index),
            620..760 => self.submit(index % CLIENTS),
            760..910 => drop(self.turn()),
            910..925 => self.clients[index % CLIENTS].request_sync(),
            925..970 => self.edit_catalog(),
            970..973 => {
                self.clients[index % CLIENTS].delete(LOGS[index]);
                self.forget(index, 0..u64::MAX);
            }
            973..981 => self.disk.set_capacity((self.disk.used_bytes() + self.random.u64(..3000)).saturating_sub(500)),
            981..989 => self.disk.set_capacity(u64::MAX),
            989..995 => {
                let fault =
                    [Fault::Read, Fault::Write, Fault::Sync, Fault::Crash, Fault::Crash][self.random.usize(..5)];
                self.disk.fail_after(fault, self.random.u64(..30));
                self.has_fault = true;
            }
            _ => self.restart(),
        }
        if let Some(failure) = self.status().failure() {
            assert!(self.has_fault && failure.contains("simulated fault"), "{failure}");
            let synced = [0, 1].map(|client| self.status().synced(client));
            self.clients.iter_mut().for_each(Client::request_sync);
            self.come_to_rest();
            assert_eq!([0, 1].map(|client| self.status().synced(client)), synced);
            self.restart();
        }
    }

    fn append(&mut self, index: usize) {
        let (random, log, client) = (&mut self.random, &mut self.logs[index], &mut self.clients[index % CLIENTS]);
        let len = match random.u8(..50) {
            0 => random.usize(200..1500),
            _ => random.usize(..40),
        };
        let mut first = Message {
            deadline: random.u64(..),
            flags: random.u8(..),
            ..Message::numbered(0, random.u8(..3) != 0, len)
        };
        if random.bool() {
            (first.route, first.names) = (random.u32(1..1 << 24), Some(("é".repeat(random.usize(..3)), "key".into())));
            first.metadata.clear();
        }
        let count = if first.metadata.is_empty() { random.usize(1..6) } else { 1 };
        let mut another = || Message { body: (0..len).map(|_| random.u8(..)).collect(), ..first.clone() };
        let messages = Vec::from_iter((0..count).map(|_| another()));
        log.next += [0, 0, 1, 7][random.usize(..4)];
        append_run(client, LOGS[index], log.next, &messages, random.usize(..3) * 8);
        for message in messages {
            log.unsettled.insert(log.next, (message, client.status().submitted(index % CLIENTS) + 1));
            log.next += 1;
        }
    }

    fn settle(&mut self, index: usize) {
        let (random, log) = (&mut self.random, &self.logs[index]);
        let oldest = log.unsettled.keys().next().copied().unwrap_or(0);
        let start = if random.bool() { oldest } else { random.u64(oldest.saturating_sub(3)..=log.next) };
        let end = start.saturating_add([1, 1, 1, 2, 3, 5, 9, 20, 60][random.usize(..9)]);
        let end = if random.u8(..60) == 0 { u64::MAX } else { end };
        self.clients[index % CLIENTS].settle(LOGS[index], start..end);
        self.forget(index, start..end);
    }

    fn forget(&mut self, index: usize, sequences: Range<u64>) {
        let batch = self.status().submitted(index % CLIENTS) + 1;
        let log = &mut self.logs[index];
        let settled = log.unsettled.extract_if(sequences, |_, _| true).filter(|(_, (message, _))| message.durable);
        log.settled.extend(settled.map(|(sequence, (message, _))| (sequence, (message, batch))));
    }

    fn load(&mut self, index: usize) {
        let (log, token, from) = (LOGS[index], self.random.u64(..), self.random.u64(..=self.logs[index].next));
        let max_bytes = [0, 100, 1000, usize::MAX][self.random.usize(..4)];
        let messages =
            self.logs[index].unsettled.range(from..).map(|(&at, (message, _))| (at, message.clone())).collect();
        self.clients[index % CLIENTS].load(log, token, from, max_bytes);
        self.loads[index % CLIENTS].push_back(ExpectedLoad { log, token, max_bytes, messages });
    }

    fn submit(&mut self, client: usize) {
        self.clients[client].submit();
        let submitted = self.status().submitted(client) as usize;
        self.maps_before[client].resize(submitted, self.maps.len() - 1);
    }

    fn turn(&mut self) -> bool {
        let worked = self.store.turn();
        for (client, loads) in self.clients.iter_mut().zip(&mut self.loads) {
            while let Some(loaded) = client.take_loaded() {
                let (expected, messages) = (loads.pop_front().unwrap(), unpack(&loaded));
                assert_eq!((loaded.log, loaded.token), (expected.log, expected.token));
                assert_eq!(messages, expected.messages[..messages.len()]);
                let bytes = Vec::from_iter(loaded.records().map(|record| record.run.bytes()));
                let is_enough = messages.len() == expected.messages.len()
                    || bytes.iter().sum::<usize>() >= expected.max_bytes.max(1);
                assert!(is_enough || client.status().failure().is_some());
                assert!(bytes.iter().rev().skip(1).sum::<usize>() <= expected.max_bytes);
            }
        }
        worked
    }

    fn come_to_rest(&mut self) {
        (0..CLIENTS).for_each(|client| self.submit(client));
        while self.turn() {}
        assert!(self.loads.iter().all(VecDeque::is_empty));
    }

    fn edit_catalog(&mut self) {
        let (random, mut map) = (&mut self.random, self.maps[self.maps.len() - 1].clone());
        let mut edit = || (vec![random.u8(..6)], random.bool().then(|| vec![random.u8(..); random.usize(..200)]));
        let edits = vec![edit(), edit(), edit()];
        for (key, value) in edits.clone() {
            match value {
                Some(value) => map.insert(key, value),
                None => map.remove(&key),
            };
        }
        self.maps.push(map);
        let result = self.catalog.apply(edits);
        assert!(self.has_fault || matches!(result, Ok(()) | Err(StoreError::Full { .. })), "{result:?}");
    }

    fn restart(&mut self) {
        // A store at rest has written everything, so a kill loses nothing, not even a settle.
        let mut is_exact = self.random.u8(..3) == 0;
        if is_exact {
            self.come_to_rest();
            is_exact = !self.status().is_low() && self.status().failure().is_none();
            assert!(!is_exact || self.status().pending_bytes() == 0);
            assert!(
                !is_exact || (0..CLIENTS).all(|client| self.status().synced(client) == self.status().submitted(client))
            );
        }
        let synced = [0, 1].map(|client| self.status().synced(client));
        let safe_map =
            (0..CLIENTS).filter_map(|client| self.maps_before[client][..synced[client] as usize].last()).max();
        let safe_map = if is_exact { self.maps.len() - 1 } else { safe_map.copied().unwrap_or(0) };
        if is_exact || self.random.bool() {
            self.disk.kill()
        } else {
            self.disk.power_cut()
        }
        let (recovered, map);
        if is_exact {
            // Makes the settles safe from the power cuts that `open` adds.
            Rig::tiny(&self.disk);
        }
        (self.store, self.clients, recovered, self.catalog, map) = open(&self.disk, &mut self.random);
        assert!(self.maps[safe_map..].contains(&map));
        (self.maps, self.maps_before, self.loads, self.has_fault) =
            (vec![map], Default::default(), Default::default(), false);
        assert!(segments(&self.disk).iter().all(|name| !name.ends_with("spill")));

        for (index, &id) in LOGS.iter().enumerate() {
            self.clients[0].load(id, 0, 0, usize::MAX);
            self.clients[0].submit();
            self.store.turn();
            let found = Messages::from_iter(unpack(&self.clients[0].take_loaded().unwrap()));
            let (log, synced) = (&self.logs[index], if is_exact { u64::MAX } else { synced[index % CLIENTS] });
            for (sequence, (message, batch)) in &log.unsettled {
                assert!(
                    !message.durable || *batch > synced || found.contains_key(sequence),
                    "lost {sequence} of {id:?}"
                );
            }
            for (sequence, message) in &found {
                let revived = log.settled.get(sequence).filter(|(_, batch)| *batch > synced);
                let known = log.unsettled.get(sequence).or(revived).map(|(message, _)| message);
                assert_eq!(known.filter(|message| message.durable), Some(message), "{sequence} of {id:?}");
            }
            let summary = recovered.iter().find(|summary| summary.log == id);
            let sum = |size: fn(&Message) -> usize| found.values().map(size).sum::<usize>() as u64;
            let totals = (sum(|_| 1), sum(|message| message.body.len()), sum(|message| message.header().stride()));
            assert_eq!(summary.map(|it| (it.messages, it.body_bytes, it.stored_bytes)).unwrap_or_default(), totals);
            let next = summary.map_or(0, |summary| summary.next_sequence);
            assert!(found.keys().all(|&sequence| sequence < next));
            let unsettled = found.into_iter().map(|(sequence, message)| (sequence, (message, 0))).collect();
            self.logs[index] = ModelLog { next, unsettled, settled: BTreeMap::new() };
        }
    }

    /// With everything settled, the store frees its space even if the disk has none left.
    fn drain(&mut self) {
        self.restart();
        LOGS.iter().for_each(|&log| self.clients[0].settle(log, 0..u64::MAX));
        self.come_to_rest();
        assert_eq!(segments(&self.disk), [""; 0]);
        assert_eq!(self.status().pending_bytes(), 0);
    }
}

#[test]
fn random_histories_lose_nothing_that_was_synced_and_revive_nothing_whose_settle_was() {
    struct Seed(u64);
    impl Drop for Seed {
        fn drop(&mut self) {
            if std::thread::panicking() {
                eprintln!("replay with RINGWAY_STORE_SEEDS={}..{}", self.0, self.0 + 1);
            }
        }
    }
    let seeds = std::env::var("RINGWAY_STORE_SEEDS").unwrap_or("0..200".into());
    let (start, end) = seeds.split_once("..").unwrap();
    for seed in (start.parse().unwrap()..end.parse().unwrap()).map(Seed) {
        let mut history = History::new(seed.0);
        (0..1500).for_each(|_| history.step());
        history.drain();
    }
}

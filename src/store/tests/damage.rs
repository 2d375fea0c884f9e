//! Small directories with every possible cut and flipped byte, and one of each format.

use super::*;
use std::fs;
use std::path::Path;

/// Every file of a directory.
type Image = BTreeMap<String, Vec<u8>>;

fn image_of(path: &Path) -> Image {
    let files = path.read_dir().unwrap().map(Result::unwrap).filter(|entry| entry.file_name() != "lock");
    files.map(|entry| (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap())).collect()
}

/// Real files, in memory where the system allows: these tests sync many thousands of times.
fn scratch() -> tempfile::TempDir {
    tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap()
}

fn directory_of(image: &Image) -> tempfile::TempDir {
    let directory = scratch();
    image.iter().for_each(|(name, bytes)| fs::write(directory.path().join(name), bytes).unwrap());
    directory
}

fn open(path: impl AsRef<Path>, salvage: bool) -> Result<Rig> {
    Rig::finish(Opening::new(RealDisk::open(path)?, 0)?.tiny().salvage(salvage), |_| true)
}

const SEGMENT: &str = "queue-1-0-1.log";
const JOURNAL: &str = "journal-0";

/// Messages 0..18 lie in two segments and 18..21 in the journal, each synced on its own. 0 is settled.
fn small_image() -> Image {
    let directory = scratch();
    let mut rig = open(&directory, false).unwrap();
    for key in 0..3 {
        rig.catalog.apply(vec![(vec![key], Some(vec![key]))]).unwrap();
        rig.run();
    }
    rig.append(LOG, 0..18, true, 32);
    rig.run();
    rig.settle(LOG, 0..1);
    for sequence in 18..21 {
        rig.append(LOG, [sequence], true, 32);
        rig.run();
    }
    image_of(directory.path())
}

fn is_damage(error: &StoreError, name: &str, at: usize) -> bool {
    let is_near = |offset: usize| offset <= at && at - offset < 300;
    let names_the_place =
        matches!(error, StoreError::Damaged { file, offset, .. } if file.ends_with(name) && is_near(*offset as usize));
    names_the_place && error.to_string().contains("--salvage")
}

/// Salvages a directory, checks that the copy is kept and that the next start is clean, and returns the messages.
fn salvage(directory: &Path, name: &str) -> Messages {
    let before = image_of(directory);
    let messages = open(directory, true).unwrap().load_all(LOG);
    assert_eq!(image_of(directory).get(&format!("{name}.saved-1")), before.get(name));
    assert_eq!(open(directory, false).unwrap().load_all(LOG), messages);
    assert_eq!(messages, numbered(messages.keys().copied(), true, 32));
    messages
}

#[test]
fn a_flipped_byte_is_harmless_or_reported_and_salvage_loses_one_block_at_most() {
    let image = small_image();
    let mut reported = BTreeMap::<&str, usize>::new();
    for (name, at) in image.iter().flat_map(|(name, bytes)| (0..bytes.len()).map(move |at| (name, at))) {
        let mut damaged = image.clone();
        damaged.get_mut(name).unwrap()[at] ^= 1 << (at % 8);
        let directory = directory_of(&damaged);
        match open(&directory, false) {
            Ok(mut rig) => {
                assert_eq!((rig.load_all(LOG), rig.entries.len()), (numbered(1..21, true, 32), 3), "{name} {at}")
            }
            Err(error) => {
                assert!(is_damage(&error, name, at), "{name} {at}: {error}");
                assert!(image_of(directory.path()) == damaged, "{name} {at}: a refused start changed a file");
                assert!(salvage(directory.path(), name).range(1..).count() >= 17, "{name} {at}");
                assert!(open(&directory, false).unwrap().entries.len() >= 2);
                *reported.entry(name).or_default() += 1;
            }
        }
    }
    assert_eq!((reported.len(), reported[SEGMENT]), (5, image[SEGMENT].len()));
}

#[test]
fn a_cut_tail_loses_only_what_follows_and_any_other_cut_is_reported() {
    let image = small_image();
    for (name, bytes) in &image {
        let mut outcomes = Vec::new();
        for len in 0..bytes.len() {
            let mut damaged = image.clone();
            damaged.get_mut(name).unwrap().truncate(len);
            let directory = directory_of(&damaged);
            match open(&directory, false) {
                Ok(mut rig) => {
                    let (mut messages, entries) = (rig.load_all(LOG), rig.entries.len());
                    let end = messages.keys().last().unwrap() + 1;
                    assert_eq!(messages.split_off(&1), numbered(1..end, true, 32));
                    outcomes.push((end, entries));

                    rig.append(LOG, [end], true, 32);
                    rig.catalog.apply(vec![(vec![9], Some(vec![]))]).unwrap();
                    rig.run();
                    drop(rig);
                    let rig = open(&directory, false).unwrap();
                    assert_eq!((rig.recovered[0].next_sequence, rig.entries.len()), (end + 1, entries + 1));
                }
                Err(error) => {
                    assert!(is_damage(&error, name, len) && outcomes.is_empty(), "{name} {len}: {error}");
                    salvage(directory.path(), name);
                }
            }
        }
        outcomes.dedup();
        let expected: &[_] = match &name[..] {
            "catalog" => &[(21, 0), (21, 1), (21, 2), (21, 3)],
            JOURNAL => &[(18, 3), (19, 3), (20, 3), (21, 3)],
            "journal-1" => &[(21, 3)],
            _ => &[],
        };
        assert_eq!(outcomes, expected, "{name}");
    }
}

#[test]
fn a_missing_file_is_reported_and_salvage_keeps_the_others() {
    let image = small_image();
    for (name, kept) in [("catalog", 1..21), (JOURNAL, 0..18), ("journal-1", 1..21), (SEGMENT, 12..21)] {
        let directory = directory_of(&image);
        fs::remove_file(directory.path().join(name)).unwrap();
        let error = open(&directory, false).err().unwrap();
        assert!(is_damage(&error, name, 0) && error.to_string().contains("missing"), "{error}");
        assert_eq!(salvage(directory.path(), name), numbered(kept, true, 32), "{name}");
    }
}

#[test]
fn salvage_keeps_copies_of_the_messages_of_a_queue_that_the_catalog_lost() {
    let mut image = small_image();
    image.remove("catalog");
    let directory = directory_of(&image);
    let opening = Opening::new(RealDisk::open(&directory).unwrap(), 0).unwrap().salvage(true);
    assert_eq!(Rig::finish(opening, |_| false).unwrap().recovered, []);
    let after = image_of(directory.path());
    [SEGMENT, JOURNAL].iter().for_each(|&name| assert_eq!(after[&format!("{name}.saved-1")], image[name]));
}

#[test]
fn damage_found_by_a_load_is_a_failure_and_in_spilled_data_does_not_stop_the_next_start() {
    let disk = SimulatedDisk::new(0);
    let mut rig = Rig::tiny(&disk);
    rig.append(LOG, 0..100, false, 32);
    rig.append(LOG, 100..101, true, 32);
    rig.run();
    let name = &segments(&disk)[1];
    disk.write(name, 100, &[b"junk"]).unwrap();
    assert_eq!(rig.load_all(LOG), Messages::new());
    assert!(rig.client.status().failure().unwrap().contains(&format!("{name}\" is damaged at byte 32")));
    assert_eq!(Rig::tiny(&disk).load_all(LOG), numbered([100], true, 32));
}

/// Gives the header at `at` the right checksum for whatever it now says.
fn reseal(bytes: &mut [u8], at: usize, len: usize) {
    let mut hasher = crc32fast::Hasher::new_with_initial(at as u32);
    hasher.update(&bytes[at..at + len - 4]);
    bytes[at + len - 4..at + len].copy_from_slice(&hasher.finalize().to_le_bytes());
}

#[test]
fn a_forged_length_with_a_right_checksum_is_damage() {
    let image = small_image();
    // A block's length, a record's count and body length, a snapshot's count of segments, and a key's length.
    for (name, block, field) in
        [(SEGMENT, 32, 16), (SEGMENT, 32, 44), (SEGMENT, 32, 48), (JOURNAL, 32, 46), ("catalog", 60, 29)]
    {
        let mut damaged = image.clone();
        let bytes = damaged.get_mut(name).unwrap();
        let len = u32::from_le_bytes(bytes[block + 16..block + 20].try_into().unwrap()) as usize;
        bytes[block + field..][..4].copy_from_slice(&0x7fff_ffffu32.to_le_bytes());
        let checksum = crc32fast::hash(&bytes[block + 28..][..len]);
        bytes[block + 20..block + 24].copy_from_slice(&checksum.to_le_bytes());
        reseal(bytes, block, 28);
        let directory = directory_of(&damaged);
        let error = open(&directory, false).err().unwrap();
        assert!(is_damage(&error, name, block), "{error}");
    }
}

#[test]
fn a_newer_format_is_refused_even_by_salvage() {
    let image = small_image();
    for name in image.keys() {
        let mut newer = image.clone();
        let bytes = newer.get_mut(name).unwrap();
        bytes[8] = 2;
        reseal(bytes, 0, 32);
        let directory = directory_of(&newer);
        let error = open(&directory, true).err().unwrap().to_string();
        assert!(error.contains(name) && error.contains("format 2") && error.contains("newer Ringway"), "{error}");
        assert!(image_of(directory.path()) == newer);
    }
}

const FIXTURE_LOG: LogId = LogId { queue: 7, priority: 3 };

fn fixture_run() -> Vec<Message> {
    let names = Some(("orders".into(), "eu.new".into()));
    let blank = Message { durable: true, deadline: 1_800_000_000_000, route: 5, flags: 6, names, ..Message::default() };
    Vec::from(["one", "two", "six"].map(|body| Message { body: body.into(), ..blank.clone() }))
}

/// `tests/data/store-format-1` has every kind of entry and edit. It never changes.
#[test]
fn format_1_opens() {
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/store-format-1");
    let directory = directory_of(&image_of(&fixture));
    let mut rig = Rig::normal(RealDisk::open(&directory).unwrap());
    assert_eq!(rig.entries, [("kept".into(), "value".into())]);
    let expected = [
        Recovered {
            log: LOG,
            messages: 5,
            body_bytes: 160,
            stored_bytes: 320,
            next_sequence: 35,
            seen_below: 28,
            may_expire: false,
        },
        Recovered {
            log: FIXTURE_LOG,
            messages: 2,
            body_bytes: 6,
            stored_bytes: 64,
            next_sequence: 13,
            seen_below: 13,
            may_expire: true,
        },
    ];
    assert_eq!(rig.recovered, expected);
    assert_eq!(rig.load_all(LOG), numbered([26, 28, 30, 32, 34], true, 32));
    assert_eq!(rig.load_all(FIXTURE_LOG), (10..).zip(fixture_run()).step_by(2).collect());
}

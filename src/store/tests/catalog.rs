use super::*;

fn put(key: &str, value: &str) -> CatalogEdit {
    (key.into(), Some(value.into()))
}

#[test]
fn an_edit_survives_a_kill_at_once_and_a_power_cut_after_a_turn() {
    let disk = SimulatedDisk::new(0);
    let mut rig = Rig::tiny(&disk);
    let syncs = disk.syncs();
    rig.catalog.apply(vec![put("b", "1"), put("a", "2"), put("c", ""), (b"b".to_vec(), None)]).unwrap();
    assert_eq!(disk.syncs(), syncs);
    disk.kill();
    let mut rig = Rig::tiny(&disk);
    assert_eq!(rig.entries, [("a".into(), "2".into()), ("c".into(), "".into())]);

    for round in 0..20 {
        rig.catalog.apply(vec![put("a", &round.to_string())]).unwrap();
        rig.store.turn();
        disk.power_cut();
        rig = Rig::tiny(&disk);
        assert_eq!(rig.entries[0].1, round.to_string().as_bytes());
    }
}

#[test]
fn outdated_edits_are_dropped_and_live_ones_are_not_rewritten() {
    let disk = SimulatedDisk::new(0);
    let mut rig = Rig::tiny(&disk);
    for round in 0..2000 {
        rig.catalog.apply(vec![put("key", &round.to_string())]).unwrap();
    }
    assert!(disk.size("catalog").unwrap() < 2000);

    let created = disk.files_created();
    for round in 0..2000 {
        rig.catalog.apply(vec![put(&format!("key {round}"), &"v".repeat(100))]).unwrap();
    }
    assert!(disk.files_created() <= created + 1);
    let entries = Rig::tiny(&disk).entries;
    assert_eq!((entries.len(), &entries[0].1[..]), (2001, &b"1999"[..]));
}

#[test]
fn an_edit_that_finds_no_space_is_kept_and_holds_back_later_syncs() {
    let disk = SimulatedDisk::new(0);
    let mut rig = Rig::tiny(&disk);
    disk.set_capacity(disk.used_bytes() + 10);
    assert!(matches!(rig.catalog.apply(vec![put("queue", "declared")]), Err(StoreError::Full { .. })));
    rig.append(LOG, 0..1, true, 8);
    rig.run();
    assert!(!rig.is_synced() && rig.client.status().is_low());

    disk.set_capacity(u64::MAX);
    rig.run();
    assert!(rig.is_synced() && !rig.client.status().is_low());
    disk.power_cut();
    assert_eq!(Rig::tiny(&disk).entries, [("queue".into(), "declared".into())]);
}

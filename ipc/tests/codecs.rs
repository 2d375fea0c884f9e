//! Seeded property tests of the encodings of tables, properties and metadata.

use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use ringway_ipc::properties::outline;
use ringway_ipc::shm::frame::Metadata;
use ringway_ipc::table::MAX_NESTING;
use ringway_ipc::{Properties, Table, Value};

fn text() -> impl Strategy<Value = String> {
    vec(any::<char>(), 0..8).prop_map(String::from_iter)
}

fn table_of(fields: &[(String, Value)]) -> Table {
    fields.iter().fold(Table::new(), |table, (key, value)| table.with(key, value.clone()).unwrap())
}

fn fields() -> impl Strategy<Value = Vec<(String, Value)>> {
    let leaf = prop_oneof![
        Just(Value::Void),
        any::<bool>().prop_map(Value::Bool),
        any::<i8>().prop_map(Value::I8),
        any::<u8>().prop_map(Value::U8),
        any::<i16>().prop_map(Value::I16),
        any::<u16>().prop_map(Value::U16),
        any::<i32>().prop_map(Value::I32),
        any::<u32>().prop_map(Value::U32),
        any::<i64>().prop_map(Value::I64),
        any::<f32>().prop_map(Value::F32),
        any::<f64>().prop_map(Value::F64),
        any::<(u8, u32)>().prop_map(|(scale, value)| Value::Decimal { scale, value }),
        any::<u64>().prop_map(Value::Timestamp),
        text().prop_map(Value::String),
        vec(any::<u8>(), 0..8).prop_map(Value::Bytes),
    ];
    let value = leaf.prop_recursive(3, 16, 4, |inner| {
        prop_oneof![
            vec(inner.clone(), 0..4).prop_map(Value::Array),
            vec((text(), inner), 0..4).prop_map(|fields| Value::Table(table_of(&fields))),
        ]
    });
    vec((text(), value), 0..6)
}

fn properties() -> impl Strategy<Value = Properties> {
    let numbers = any::<(Option<u8>, Option<u8>, Option<u64>)>();
    (vec(option::of(text()), 10), option::of(fields()), numbers).prop_map(|(mut texts, headers, numbers)| {
        let mut text = || texts.pop().unwrap();
        Properties {
            content_type: text(),
            content_encoding: text(),
            headers: headers.as_deref().map(table_of),
            delivery_mode: numbers.0,
            priority: numbers.1,
            correlation_id: text(),
            reply_to: text(),
            expiration: text(),
            message_id: text(),
            timestamp: numbers.2,
            message_type: text(),
            user_id: text(),
            app_id: text(),
            cluster_id: text(),
        }
    })
}

/// Damaged encodings reach deeper into a decoder than noise does.
fn damaged(sound: impl Strategy<Value = Vec<u8>>) -> impl Strategy<Value = Vec<u8>> {
    (sound, vec(any::<(Index, u8)>(), 0..4), option::weighted(0.2, any::<Index>())).prop_map(
        |(mut bytes, changes, cut)| {
            let len = bytes.len();
            changes.iter().filter(|_| len > 0).for_each(|(at, byte)| bytes[at.index(len)] = *byte);
            bytes.truncate(cut.map_or(len, |cut| cut.index(len + 1)));
            bytes
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(1000) })]

    #[test]
    fn a_table_gives_back_its_fields(fields in fields()) {
        let table = Table::from_encoded(table_of(&fields).encoded()).unwrap();
        prop_assert_eq!(Vec::from_iter(table.iter()), fields);
    }

    #[test]
    fn properties_survive_encoding(properties in properties()) {
        let encoded = properties.encode().unwrap();
        let headers = properties.headers.clone().unwrap_or_default();
        prop_assert_eq!(outline(&encoded).unwrap().headers, headers.encoded());
        prop_assert_eq!(Properties::decode(&encoded), Some(properties));
    }

    #[test]
    fn a_damaged_table_is_refused_or_read_to_its_end(
        bytes in damaged(fields().prop_map(|fields| table_of(&fields).encoded().to_vec())),
    ) {
        if let Some(table) = Table::from_encoded(&bytes) {
            prop_assert_eq!(table.sorted().encoded().len(), bytes.len());
            prop_assert_eq!(table.sorted().iter().count(), table.iter().count());
        }
    }

    #[test]
    fn the_router_and_the_consumer_agree_on_damaged_properties(
        bytes in damaged(properties().prop_map(|properties| properties.encode().unwrap())),
    ) {
        let decoded = Properties::decode(&bytes).map(|properties| properties.headers.unwrap_or_default());
        prop_assert_eq!(outline(&bytes).map(|outline| outline.headers), decoded.as_ref().map(Table::encoded));
    }

    #[test]
    fn metadata_that_parses_encodes_to_the_same_bytes(bytes in vec(0..12u8, 0..24)) {
        if let Some(metadata) = Metadata::parse(&bytes) {
            prop_assert_eq!(&metadata.to_vec(), &bytes);
        }
    }
}

#[test]
fn nesting_stops_at_the_limit_in_both_directions() {
    let nest = |inner: Table| Table::new().with("", inner);
    let deepest = (0..MAX_NESTING).try_fold(Table::new(), |inner, _| nest(inner)).unwrap();
    assert_eq!(Table::from_encoded(deepest.encoded()).as_ref(), Some(&deepest));

    let one_deeper = [b"\0F", &(deepest.encoded().len() as u32).to_be_bytes()[..], deepest.encoded()].concat();
    assert_eq!(Table::from_encoded(&one_deeper), None);
    assert!(nest(deepest).is_err());
}

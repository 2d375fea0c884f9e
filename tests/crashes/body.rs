//! Bodies that say whose they are, and show whether they are whole.

use fastrand::Rng;

const MIN_BYTES: usize = 12;

#[derive(Clone, Copy, PartialEq, Eq, Hash, Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct MessageId {
    pub publisher: u32,
    pub sequence: u32,
}

/// Mostly small. A few overrun a ring's lap, fewer go past the store's journal, and the odd one fits no ring.
pub fn random_len(random: &mut Rng) -> usize {
    let most = match random.u32(..5000) {
        0 => return (16 << 20) + random.usize(..1 << 20),
        1..6 => 3 << 20,
        6..50 => 200 << 10,
        50..1000 => 4096,
        _ => 200,
    };
    random.usize(MIN_BYTES..most)
}

/// Writes a checksum, the id and noise.
pub fn fill(body: &mut [u8], MessageId { publisher, sequence }: MessageId) {
    body[4..8].copy_from_slice(&publisher.to_le_bytes());
    body[8..12].copy_from_slice(&sequence.to_le_bytes());
    Rng::with_seed(u64::from(publisher) << 32 | u64::from(sequence)).fill(&mut body[MIN_BYTES..]);
    let checksum = crc32fast::hash(&body[4..]);
    body[..4].copy_from_slice(&checksum.to_le_bytes());
}

/// `None` if the body is torn.
pub fn identify(body: &[u8]) -> Option<MessageId> {
    let word = |at: usize| u32::from_le_bytes(body[at..at + 4].try_into().unwrap());
    let is_whole = body.len() >= MIN_BYTES && word(0) == crc32fast::hash(&body[4..]);
    is_whole.then(|| MessageId { publisher: word(4), sequence: word(8) })
}

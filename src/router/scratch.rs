//! The private copy of a frame's metadata, which a publisher cannot change after it is checked.

use ringway_ipc::shm::frame::{ALIGN, HEADER_BYTES, MAX_METADATA_BYTES, align};
use ringway_ipc::shm::ring::Frame;

/// Whole 16-byte chunks, zeroed past the end. They are written and read back in the same pieces,
/// so that the processor can forward each store to its load.
pub struct Scratch {
    chunks: Box<[[u8; ALIGN]]>,
    len: usize,
}

/// The 16 bytes from index `n` on are ones but for the last `n`.
const MASKS: [u8; 2 * ALIGN] = {
    let mut masks = [0; 2 * ALIGN];
    *masks.first_chunk_mut().unwrap() = [0xff; ALIGN];
    masks
};

impl Default for Scratch {
    fn default() -> Scratch {
        Scratch { chunks: vec![[0; ALIGN]; MAX_METADATA_BYTES.div_ceil(ALIGN)].into(), len: 0 }
    }
}

impl Scratch {
    /// Copies the metadata of `frame`, which has at most [`MAX_METADATA_BYTES`].
    #[inline(always)]
    pub fn load(&mut self, frame: Frame<'_>) {
        self.len = frame.header.metadata_len();
        let (source, padding) = (frame.bytes.slice(HEADER_BYTES, align(self.len)), align(self.len) - self.len);
        let Some((last, others)) = self.chunks[..self.len.div_ceil(ALIGN)].split_last_mut() else { return };
        for (index, chunk) in others.iter_mut().enumerate() {
            *chunk = source.read_chunk(index * ALIGN);
        }
        let chunk = source.read_chunk(others.len() * ALIGN);
        *last = std::array::from_fn(|index| chunk[index] & MASKS[padding % ALIGN + index]);
    }

    #[inline(always)]
    pub fn bytes(&self) -> &[u8] {
        &self.chunks.as_flattened()[..self.len]
    }

    #[inline(always)]
    pub fn chunks(&self) -> &[[u8; ALIGN]] {
        &self.chunks[..self.len.div_ceil(ALIGN)]
    }
}

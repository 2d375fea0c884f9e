//! Growing a large list without copying it, which would keep a router from its rings for milliseconds.

/// Copying this much takes under 100 µs.
const SMALL_BYTES: usize = 64 << 10;
/// The allocator maps a block of this size by itself, and grows it by remapping. Only what is used takes memory.
const MAPPED_BYTES: usize = 32 << 20;

/// To be called before `list` grows.
pub fn make_room<T>(list: &mut Vec<T>) {
    if size_of_val(&list[..]) >= SMALL_BYTES {
        list.reserve(MAPPED_BYTES.div_ceil(size_of::<T>()).saturating_sub(list.len()));
    }
}

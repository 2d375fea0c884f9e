//! Growing a list without keeping a router from its rings for milliseconds.

/// glibc may give a thread a smaller block that another thread made. Growing that one can mean sorting through all
/// that the other thread has freed.
const FIRST_BYTES: usize = 2 << 10;
/// Copying this much takes under 100 µs.
const SMALL_BYTES: usize = 64 << 10;
/// The allocator maps a block of this size by itself, and grows it by remapping. Only what is used takes memory.
const MAPPED_BYTES: usize = 32 << 20;

/// To be called before `list` grows.
pub fn make_room<T>(list: &mut Vec<T>) {
    let bytes = if size_of_val(&list[..]) < SMALL_BYTES { FIRST_BYTES } else { MAPPED_BYTES };
    list.reserve(bytes.div_ceil(size_of::<T>()).saturating_sub(list.len()));
}

//! A single-producer, single-consumer ring of frames between two processes.
//!
//! The reader polls the mark of the next frame, so a small message crosses cores in one cache line
//! and not behind a position word. Before a mark is stored, the mark after it is zeroed: old bytes
//! never look like a frame. Frames that are appended together become visible together, because the
//! first of their marks is stored last. If the writer dies, the reader sees exactly what it committed.
//!
//! A ring's *capacity* is large enough for the largest message, but the writer wraps early, at the
//! end of its *lap*. Only the lap is ever touched, so memory and cache use follow the traffic, and
//! the writer can change its lap at any time without telling the reader.
//!
//! A *position* counts bytes, skipped ones included, and wraps. `written - released` lies in
//! `0..=capacity`. Neither side trusts the other: what a peer wrote is loaded once, then checked.

use super::frame::{ALIGN, HEADER_BYTES, Header, Run, kind};
use super::memory::{Region, SignalsPage, Span};
use super::signals::Signals;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// The position of a new ring's first frame. Zero lies just ahead, so every ring crosses the
/// wrap-around of positions early in its life and not after a century.
const fn first_position(capacity: usize) -> u64 {
    (capacity as u64).wrapping_neg()
}

const CACHE_LINE_BYTES: usize = 64;
/// A writer keeps at least this much ahead of it in its own cache, and takes over this much at a
/// time: see [`Writer::take_lines_ahead`].
const MIN_OWNED_BYTES: usize = 256;
const OWNED_STEP_BYTES: usize = 2048;

/// About as far as a reader gets in the time that a line takes between distant cores.
const READ_AHEAD_BYTES: usize = 1536;

/// The other side wrote something impossible.
#[derive(Clone, Copy, PartialEq, Eq, Debug, thiserror::Error)]
#[error("corrupt ring: {0}")]
pub struct Corrupt(pub &'static str);

/// The end of a ring that writes frames.
pub struct Writer {
    frames: Region,
    signals: SignalsPage,
    /// The position of offset 0 in the current lap.
    lap_start: u64,
    offset: usize,
    /// Frames may end at or before this offset without a look at the reader.
    limit: usize,
    /// The cache lines before this offset were last written by this side.
    owned: usize,
    lap_bytes: usize,
    /// The mark that `commit` will store, or zero, and its offset.
    first_mark: u64,
    first_offset: usize,
}

impl Writer {
    /// Takes a new, zeroed ring. It has no room until [`Writer::make_room`] is called.
    pub fn new(frames: Region, signals: SignalsPage, lap_bytes: usize) -> Writer {
        let lap_start = first_position(frames.size());
        let mut writer = Writer {
            frames,
            signals,
            lap_start,
            offset: 0,
            limit: 0,
            owned: 0,
            lap_bytes: 0,
            first_mark: 0,
            first_offset: 0,
        };
        writer.set_lap_bytes(lap_bytes);
        writer
    }

    /// The ring's other shared words.
    #[inline(always)]
    pub fn signals(&self) -> &Signals {
        &self.signals
    }

    /// The position of the next frame.
    #[inline(always)]
    pub fn position(&self) -> u64 {
        self.lap_start.wrapping_add(self.offset as u64)
    }

    /// How much of the ring is used before wrapping.
    pub fn lap_bytes(&self) -> usize {
        self.lap_bytes
    }

    /// Takes effect at the next [`Writer::make_room`].
    pub fn set_lap_bytes(&mut self, lap_bytes: usize) {
        self.lap_bytes = lap_bytes.min(self.frames.size().saturating_sub(HEADER_BYTES));
    }

    /// The bytes that can be appended now.
    #[inline(always)]
    pub fn room(&self) -> usize {
        self.limit - self.offset
    }

    /// Lowers [`Writer::room`] to at most `bytes`, to bring the caller back to its slow path.
    pub fn restrict_room(&mut self, bytes: usize) {
        self.limit = self.offset + self.room().min(bytes);
    }

    /// The position that the reader has released.
    pub fn released(&self) -> Result<u64, Corrupt> {
        // ORDERING(released): pairs with the Release store in `Reader::release_to`. The word counts
        // from the first position, so that a zeroed page is right.
        let released = self.signals.released.0.load(Acquire).wrapping_add(first_position(self.frames.size()));
        if self.position().wrapping_sub(released) > self.frames.size() as u64 {
            return Err(Corrupt("the released position is outside the ring"));
        }
        Ok(released)
    }

    /// Tries to get `bytes` of room, given that the reader is done with all before `released`.
    ///
    /// It may commit, also when it fails, so the caller must then wake the reader.
    pub fn make_room(&mut self, bytes: usize, released: u64) -> bool {
        let capacity = self.frames.size();
        let unreleased = self.position().wrapping_sub(released) as usize;
        // Where the reader's oldest frame begins, if that lies ahead of the writer.
        let mut obstacle = (unreleased > self.offset).then(|| capacity - (unreleased - self.offset));
        // A frame that is larger than all before it would have to wait at offset 0 until the reader
        // had passed the wrap itself. It overruns the lap instead.
        let needed = bytes + HEADER_BYTES;
        let overruns = self.offset < needed && self.offset + needed <= capacity;
        if self.offset > 0 && self.offset + bytes > self.lap_bytes && !overruns {
            // Wrapping zeroes the mark at offset 0, so the reader must be past this lap's first frame.
            if unreleased >= self.offset {
                self.limit = self.offset;
                return false;
            }
            obstacle = Some(self.offset - unreleased);
            self.put_mark(Header::new(kind::WRAP, 0, 0, 0, 0).mark);
            self.lap_start = self.lap_start.wrapping_add(capacity as u64);
            (self.offset, self.limit, self.owned) = (0, 0, 0);
            self.commit();
        }
        let free_end = obstacle.unwrap_or(capacity).saturating_sub(HEADER_BYTES);
        self.limit = free_end.min(self.lap_bytes.max(self.offset + bytes)).max(self.offset);
        self.room() >= bytes
    }

    /// The metadata of the next frame, to fill in before [`Writer::append`]. There is room for the
    /// frame. The padding is zeroed, so that equal metadata is equal in whole chunks.
    #[inline(always)]
    pub fn claim_metadata(&mut self, header: Header) -> &mut [u8] {
        debug_assert!(header.stride() <= self.room());
        let padded = self.frames.bytes_mut(self.offset + HEADER_BYTES, header.body_offset() - HEADER_BYTES);
        if let Some(last) = padded.last_chunk_mut() {
            *last = [0; ALIGN];
        }
        &mut padded[..header.metadata_len()]
    }

    /// Likewise its body.
    #[inline(always)]
    pub fn claim_body(&mut self, header: Header) -> &mut [u8] {
        debug_assert!(header.stride() <= self.room());
        self.frames.bytes_mut(self.offset + header.body_offset(), header.body_len())
    }

    /// Adds the claimed frame. It stays invisible until [`Writer::commit`].
    #[inline(always)]
    pub fn append(&mut self, header: Header) {
        debug_assert!(header.stride() <= self.room());
        self.frames.store(self.offset + 8, header.detail, Relaxed);
        let follows_another = self.has_uncommitted();
        self.put_mark(header.mark);
        self.offset += header.stride();
        // A lone frame goes out first, and `commit` sees to this.
        if follows_another {
            self.keep_lines_ahead();
        }
    }

    /// [`Writer::append`] and [`Writer::commit`] in fewer stores, when nothing is uncommitted.
    #[inline(always)]
    pub fn append_committed(&mut self, header: Header) {
        debug_assert!(header.stride() <= self.room() && !self.has_uncommitted());
        let (start, end) = (self.offset, self.offset + header.stride());
        self.frames.store(start + 8, header.detail, Relaxed);
        self.offset = end;
        self.expose(start, header.mark, end);
    }

    /// Adds copies of the frames of `run`, for which there is room.
    #[inline(always)]
    pub fn append_run(&mut self, run: &Run<'_>) {
        debug_assert!(run.bytes() <= self.room());
        write_after_first_header(&mut self.frames, self.offset, run);
        if run.count == 1 {
            self.append(run.header);
        } else {
            self.append_spanning(run.header, run.bytes());
        }
    }

    /// Adds a [`kind::POOLED`] frame for the `bytes` of frames at `offset` in the pool. There is room for `bytes`.
    pub fn append_pooled(&mut self, offset: usize, bytes: usize) {
        self.append_spanning(Header { mark: u64::from(kind::POOLED) | bytes as u64, detail: offset as u64 }, bytes);
    }

    #[inline(always)]
    fn append_spanning(&mut self, header: Header, bytes: usize) {
        self.frames.store(self.offset + 8, header.detail, Relaxed);
        self.put_mark(header.mark);
        self.offset += bytes;
        // More of the same is likely to follow, and has no use for lines taken ahead.
        self.owned = self.offset + MIN_OWNED_BYTES;
    }

    #[inline(always)]
    fn put_mark(&mut self, mark: u64) {
        if self.first_mark == 0 {
            (self.first_mark, self.first_offset) = (mark, self.offset);
        } else {
            self.frames.store(self.offset, mark, Relaxed);
        }
    }

    /// Whether anything was appended since the last commit.
    #[inline(always)]
    pub fn has_uncommitted(&self) -> bool {
        self.first_mark != 0
    }

    /// Makes all appended frames visible at once. The caller then wakes the reader.
    #[inline(always)]
    pub fn commit(&mut self) {
        if self.has_uncommitted() {
            let mark = std::mem::take(&mut self.first_mark);
            self.expose(self.first_offset, mark, self.offset);
        }
    }

    /// Shows the reader the frames from `start`, whose mark is `mark`, to `end`.
    #[inline(always)]
    fn expose(&mut self, start: usize, mark: u64, end: usize) {
        self.frames.store(end, 0, Relaxed);
        // ORDERING(frame-visible): pairs with the Acquire load in `Reader::header_at`.
        self.frames.store(start, mark, Release);
        self.keep_lines_ahead();
    }

    #[inline(always)]
    fn keep_lines_ahead(&mut self) {
        if self.offset + MIN_OWNED_BYTES > self.owned {
            self.take_lines_ahead();
        }
    }

    /// Stores to each of the next free cache lines, which the reader has had since the last lap.
    ///
    /// A core waits for as many lines at once as its store queue names. The stores of a few frames
    /// fill that queue, but these fetch dozens of lines together, which triples the rate between
    /// distant cores. A prefetch does not do it: it is dropped if the line is here, though shared.
    #[inline(never)]
    fn take_lines_ahead(&mut self) {
        let start = self.owned.max(self.offset + HEADER_BYTES).next_multiple_of(CACHE_LINE_BYTES);
        self.owned = self.limit.min(start + OWNED_STEP_BYTES);
        for offset in (start..self.owned).step_by(CACHE_LINE_BYTES) {
            self.frames.store(offset, 0, Relaxed);
        }
    }

    /// The committed frame at `position`, which is not yet overwritten, and the position after it.
    pub fn frame_at(&self, position: u64) -> (Frame<'_>, u64) {
        let capacity = self.frames.size();
        let offset = (position.wrapping_sub(self.lap_start) as i64).rem_euclid(capacity as i64) as usize;
        let frame = Frame::at(&self.frames, offset);
        let advance = if frame.header.kind() == kind::WRAP { capacity - offset } else { frame.header.stride() };
        (frame, position.wrapping_add(advance as u64))
    }
}

/// Writes the frames of `run` at `offset`, where no reader is looking yet.
pub fn write_run(region: &mut Region, offset: usize, run: &Run<'_>) {
    write_after_first_header(region, offset, run);
    write_header(region, offset, run.header);
}

#[inline(always)]
fn write_after_first_header(region: &mut Region, start: usize, run: &Run<'_>) {
    region.write(start + HEADER_BYTES, run.metadata.into());
    region.write(start + run.header.body_offset(), run.bodies);
    // That copy took along the headers between the bodies, which their source may have changed.
    let (header, end) = (run.header, start + run.bytes());
    let mut offset = start + header.stride();
    while offset < end {
        write_header(region, offset, header);
        offset += header.stride();
    }
}

#[inline(always)]
fn write_header(region: &mut Region, offset: usize, header: Header) {
    region.store(offset, header.mark, Relaxed);
    region.store(offset + 8, header.detail, Relaxed);
}

/// The header at `offset`, which is already known to be visible.
#[inline(always)]
pub fn header_in(region: &Region, offset: usize) -> Header {
    Header { mark: region.load(offset), detail: region.load(offset + 8) }
}

/// A frame in a ring, whose header has been checked against the ring's bounds.
#[derive(Clone, Copy)]
pub struct Frame<'a> {
    /// A private copy.
    pub header: Header,
    /// The whole frame.
    pub bytes: Span<'a>,
}

impl<'a> Frame<'a> {
    /// The frame at `offset`, which this process or a trusted one wrote.
    #[inline(always)]
    pub fn at(region: &'a Region, offset: usize) -> Frame<'a> {
        let header = header_in(region, offset);
        Frame { header, bytes: region.span(offset, header.stride()) }
    }

    /// The metadata.
    #[inline(always)]
    pub fn metadata(&self) -> Span<'a> {
        self.bytes.slice(HEADER_BYTES, self.header.metadata_len())
    }

    /// The metadata and the padding after it.
    #[inline(always)]
    pub fn padded_metadata(&self) -> Span<'a> {
        self.bytes.slice(HEADER_BYTES, self.header.body_offset() - HEADER_BYTES)
    }

    /// The body.
    #[inline(always)]
    pub fn body(&self) -> Span<'a> {
        self.bytes.slice(self.header.body_offset(), self.header.body_len())
    }
}

/// The end of a ring that reads frames.
pub struct Reader {
    frames: Region,
    signals: SignalsPage,
    /// The bytes in all earlier laps.
    earlier_laps: u64,
    offset: usize,
}

impl Reader {
    /// Takes a new ring, which has room for a header at least.
    pub fn new(frames: Region, signals: SignalsPage) -> Reader {
        Reader { frames, signals, earlier_laps: 0, offset: 0 }
    }

    /// The ring's other shared words.
    #[inline(always)]
    pub fn signals(&self) -> &Signals {
        &self.signals
    }

    /// The size of the ring. No more than this is ever committed and unread.
    pub fn capacity(&self) -> usize {
        self.frames.size()
    }

    /// The position of the next frame.
    #[inline(always)]
    pub fn position(&self) -> u64 {
        first_position(self.capacity()).wrapping_add(self.earlier_laps).wrapping_add(self.offset as u64)
    }

    /// Whether [`Reader::peek`] would find anything.
    #[inline(always)]
    pub fn has_frame(&self) -> bool {
        // A small frame often ends in the next line. Keeping that warm too lets both cross at once.
        self.frames.prefetch(self.offset + CACHE_LINE_BYTES);
        self.frames.load(self.offset) != 0
    }

    /// The header of the next frame, if one is committed. It may be a [`kind::WRAP`].
    #[inline(always)]
    pub fn peek(&self) -> Result<Option<Header>, Corrupt> {
        self.header_at(self.offset)
    }

    /// The message that starts `distance` ahead, after frames that were peeked at. `None` if
    /// anything else is there.
    #[inline(always)]
    pub fn message_ahead(&self, distance: usize) -> Option<Frame<'_>> {
        let offset = self.offset + distance;
        let header = self.header_at(offset).ok()?.filter(|header| header.kind() == kind::MESSAGE)?;
        Some(Frame { header, bytes: self.frames.span(offset, header.stride()) })
    }

    #[inline(always)]
    fn header_at(&self, offset: usize) -> Result<Option<Header>, Corrupt> {
        // ORDERING(frame-visible): pairs with the Release store in `Writer::expose`.
        let mark = self.frames.load_acquire(offset);
        if mark == 0 {
            return Ok(None);
        }
        if mark as u8 & 15 == kind::WRAP {
            let header = Header::new(kind::WRAP, 0, 0, 0, 0);
            return if offset > 0 { Ok(Some(header)) } else { Err(Corrupt("a lap is empty")) };
        }
        let header = Header { mark, detail: self.frames.load(offset + 8) };
        let consistent = header.is_consistent() || header.kind() == kind::POOLED;
        if !consistent || offset + header.stride() + HEADER_BYTES > self.capacity() {
            return Err(Corrupt("a frame's lengths do not fit"));
        }
        Ok(Some(header))
    }

    /// The frame whose header [`Reader::peek`] just gave.
    #[inline(always)]
    pub fn frame(&self, header: Header) -> Frame<'_> {
        Frame { header, bytes: self.frames.span(self.offset, header.stride()) }
    }

    /// The `bytes` that were last advanced over.
    #[inline(always)]
    pub fn behind(&self, bytes: usize) -> Span<'_> {
        self.frames.span(self.offset - bytes, bytes)
    }

    /// The frame just peeked at and those after it that have the same header, within `max_bytes` if
    /// there are several. Returns their number too.
    #[inline(always)]
    pub fn alike(&self, header: Header, max_bytes: usize) -> (Span<'_>, usize) {
        let (stride, end) = (header.stride(), (self.capacity() - HEADER_BYTES).min(self.offset + max_bytes));
        let (mut next, mut count) = (self.offset + stride, 1);
        // ORDERING(frame-visible): as in `header_at`.
        while next + stride <= end
            && self.frames.load_acquire(next) == header.mark
            && self.frames.load(next + 8) == header.detail
        {
            self.frames.prefetch(next + READ_AHEAD_BYTES);
            next += stride;
            count += 1;
        }
        (self.frames.span(self.offset, next - self.offset), count)
    }

    /// [`Reader::alike`] as a run. `metadata` is the caller's copy; a frame that has any is a run by itself.
    #[inline(always)]
    pub fn run<'a>(&'a self, header: Header, metadata: &'a [u8], max_bytes: usize) -> Run<'a> {
        let (frames, count) = self.alike(header, if metadata.is_empty() { max_bytes } else { 0 });
        let bodies = frames.slice(header.body_offset(), frames.size() - header.stride() + header.body_len());
        Run { header, metadata, bodies, count }
    }

    /// Starts to fetch frames that are some way beyond `distance` ahead. Only for a stream: the writer of a lone
    /// message owns those lines, and should keep them.
    #[inline(always)]
    pub fn read_ahead(&self, distance: usize) {
        self.frames.prefetch(self.offset + distance + READ_AHEAD_BYTES);
        self.frames.prefetch(self.offset + distance + READ_AHEAD_BYTES + CACHE_LINE_BYTES);
    }

    /// Moves past `bytes` of frames that were peeked at.
    #[inline(always)]
    pub fn advance(&mut self, bytes: usize) {
        self.offset += bytes;
    }

    /// Stores to each whole cache line of the last `bytes` that were advanced over, all in this lap
    /// and not yet released. The frames must be writable here.
    ///
    /// That removes the writer's stale copies now, in bulk. On its next lap its hardware prefetcher
    /// then gets each line for writing, where it would otherwise wait for permission line by line.
    #[inline]
    pub fn disown_lines(&mut self, bytes: usize) {
        let start = self.offset.saturating_sub(bytes).next_multiple_of(CACHE_LINE_BYTES);
        for line in start / CACHE_LINE_BYTES..self.offset / CACHE_LINE_BYTES {
            self.frames.store(line * CACHE_LINE_BYTES, 0, Relaxed);
        }
    }

    /// Moves past a [`kind::WRAP`].
    pub fn wrap(&mut self) {
        self.earlier_laps = self.earlier_laps.wrapping_add(self.capacity() as u64);
        self.offset = 0;
    }

    /// Gives the writer all that was advanced over. The caller then wakes the writer.
    #[inline(always)]
    pub fn release(&self) {
        self.release_to(self.position());
    }

    /// Gives the writer all before an earlier [`Reader::position`].
    #[inline(always)]
    pub fn release_to(&self, position: u64) {
        // ORDERING(released): pairs with the Acquire load in `Writer::released`.
        self.signals.released.0.store(position.wrapping_sub(first_position(self.capacity())), Release);
    }
}

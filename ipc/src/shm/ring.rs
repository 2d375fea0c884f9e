//! A single-producer, single-consumer ring of frames between two processes.
//!
//! The reader polls the mark of the next frame, so a small message crosses cores in one cache line
//! and not behind a position word. Before a mark is stored, the mark after it is zeroed: old bytes
//! never look like a frame. Frames that are appended together become visible together, because the
//! first of their marks is stored last. If the writer dies, the reader sees exactly what it committed.
//!
//! A ring's *capacity* is large enough for the largest message, but the writer wraps early, at the
//! end of its *lap*. Only a very large frame goes beyond it, so memory and cache use follow the traffic, and
//! the writer can change its lap at any time without telling the reader.
//!
//! A *position* counts bytes, skipped ones included, and wraps. `written - released` lies in
//! `0..=capacity`. Neither side trusts the other: what a peer wrote is loaded once, then checked.

use super::frame::{ALIGN, HEADER_BYTES, Header, PooledRun, Run, kind};
use super::memory::{Region, SignalsPage, Span};
use super::message_frame::MessageFrame;
use super::signals::Signals;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// The position of a new ring's first frame. Zero lies just ahead, so every ring crosses the
/// wrap-around of positions early in its life and not after a century.
const fn first_position(capacity: usize) -> u64 {
    (capacity as u64).wrapping_neg()
}

/// The unit in which memory moves between cores.
pub const CACHE_LINE_BYTES: usize = 64;
/// A writer keeps at least this much ahead of it in its own cache, and takes over this much at a
/// time: see [`Writer::take_lines_ahead`].
const MIN_OWNED_BYTES: usize = 256;
const OWNED_STEP_BYTES: usize = 2048;

/// About as far as a reader gets in the time that a line takes between distant cores.
pub const READ_AHEAD_BYTES: usize = 1536;
/// From this size on, the processor's own prefetcher keeps up with a stream of frames.
pub const LARGE_FRAME_BYTES: usize = 2048;

/// Whether position `a` comes before position `b`. Positions wrap.
#[inline]
pub fn before(a: u64, b: u64) -> bool {
    (a.wrapping_sub(b) as i64) < 0
}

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
    /// Cleared by a caller who knows that the reader is not running, and so probably shares this core.
    pub reader_is_elsewhere: bool,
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
            reader_is_elsewhere: true,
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
        self.append_written(header);
    }

    /// Adds a frame that lacks only its mark.
    #[inline(always)]
    fn append_written(&mut self, header: Header) {
        let follows_another = self.has_uncommitted();
        self.put_mark(header.mark);
        self.offset += header.stride();
        // Only for a stream: the frames after it would wait behind these stores.
        if follows_another && self.offset + MIN_OWNED_BYTES > self.owned {
            self.take_lines_ahead();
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
        debug_assert!(run.bytes() <= self.room() && (run.count == 1 || run.header.metadata_len() == 0));
        let (header, start) = (run.header, self.offset);
        if run.count == 1 {
            self.frames.write_frame(start, header, run.metadata.into(), run.bodies);
            return self.append_written(header);
        }
        if run.step == header.stride() {
            self.frames.write(start + header.body_offset(), run.bodies);
        } else {
            let place = |index: usize| start + index * header.stride() + header.body_offset();
            (0..run.count).for_each(|index| self.frames.write(place(index), run.body(index)));
        }
        // A single copy takes along the headers between the bodies, which their source may have changed.
        (1..run.count).for_each(|index| self.write_header(start + index * header.stride(), header));
        self.append_spanning(header, run.bytes());
    }

    /// Adds a [`kind::POOLED`] frame. There is room for the run's messages as frames, two headers at least.
    pub fn append_pooled(&mut self, run: PooledRun) {
        let bytes = run.count * run.header.stride();
        self.write_header(self.offset + HEADER_BYTES, run.header);
        let detail = run.at as u64 | (run.step as u64) << 32;
        self.append_spanning(Header { mark: u64::from(kind::POOLED) | bytes as u64, detail }, bytes);
    }

    #[inline(always)]
    fn write_header(&mut self, offset: usize, header: Header) {
        self.frames.store(offset, header.mark, Relaxed);
        self.frames.store(offset + 8, header.detail, Relaxed);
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
    }

    /// Stores to each of the next free cache lines, which the reader has had since the last lap.
    ///
    /// A core waits for as many lines at once as its store queue names. The stores of a few frames
    /// fill that queue, but these fetch dozens of lines together, which triples the rate between
    /// distant cores. A prefetch does it only if no other core has the line: it is dropped if the line is here,
    /// though shared.
    #[inline(never)]
    fn take_lines_ahead(&mut self) {
        let start = self.owned.max(self.offset + HEADER_BYTES).next_multiple_of(CACHE_LINE_BYTES);
        self.owned = self.limit.min(start + OWNED_STEP_BYTES);
        let lines = (start..self.owned).step_by(CACHE_LINE_BYTES);
        match self.reader_is_elsewhere {
            true => lines.for_each(|offset| self.frames.store(offset, 0, Relaxed)),
            false => lines.for_each(|offset| self.frames.prefetch(offset)),
        }
    }

    /// The committed frame at `position`, which is not yet overwritten, and the position after it.
    #[inline]
    pub fn frame_at(&self, position: u64) -> (Frame<'_>, u64) {
        let (capacity, offset) = (self.frames.size(), self.offset_of(position));
        let header = Header { mark: self.frames.load(offset), detail: self.frames.load(offset + 8) };
        let frame = Frame { header, bytes: self.frames.span(offset, header.stride()) };
        let advance = if frame.header.kind() == kind::WRAP { capacity - offset } else { frame.header.stride() };
        (frame, position.wrapping_add(advance as u64))
    }

    /// Turns the committed message at `position` into a [`kind::SUPERSEDED`] frame. The reader sees one or the other.
    pub fn supersede(&mut self, position: u64) {
        let offset = self.offset_of(position);
        let mark = self.frames.load(offset) & !15 | u64::from(kind::SUPERSEDED);
        // ORDERING(frame-visible): as in `expose`, since the reader may see this store and not that one.
        self.frames.store(offset, mark, Release);
    }

    /// Where a position of this lap or the one before lies in the ring.
    #[inline(always)]
    fn offset_of(&self, position: u64) -> usize {
        let lap_start = if before(position, self.lap_start) { self.frames.size() as u64 } else { 0 };
        position.wrapping_sub(self.lap_start).wrapping_add(lap_start) as usize
    }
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
    /// What a [`kind::POOLED`] frame stands for. `None` if it does not fit a pool of `pool_bytes`.
    pub fn pooled_run(&self, pool_bytes: usize) -> Option<PooledRun> {
        let header = Header::from_bytes(self.content().chunks().next()?.to_le_bytes());
        let (at, step) = (self.header.detail as u32 as usize, (self.header.detail >> 32) as usize);
        let count = (self.header.stride() as u32).checked_div(header.stride() as u32)? as usize;
        let run = PooledRun { header, at, step, count };
        (header.is_consistent() && count > 0 && at + run.extent(count) <= pool_bytes).then_some(run)
    }

    /// The metadata.
    #[inline(always)]
    pub fn metadata(&self) -> Span<'a> {
        self.bytes.slice(HEADER_BYTES, self.header.metadata_len())
    }

    /// All after the header.
    #[inline(always)]
    pub fn content(&self) -> Span<'a> {
        self.bytes.slice(HEADER_BYTES, self.header.stride() - HEADER_BYTES)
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

    /// Whether it has read further beyond an earlier position than the ring can hold at once.
    #[inline]
    pub fn is_a_ring_past(&self, position: u64) -> bool {
        self.position().wrapping_sub(position) > self.capacity() as u64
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
    pub fn message_ahead(&self, distance: usize) -> Option<MessageFrame<'_>> {
        let offset = self.offset + distance;
        // ORDERING(frame-visible): as in `header_at`.
        let mark = Some(self.frames.load_acquire(offset)).filter(|&mark| mark as u8 & 15 == kind::MESSAGE)?;
        let header = Header { mark, detail: self.frames.load(offset + 8) };
        MessageFrame::new(header, self.frames.span(offset, self.capacity() - offset), HEADER_BYTES)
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
        let consistent = header.is_consistent() || header.kind() == kind::POOLED && header.stride() > HEADER_BYTES;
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
    /// there are several. `metadata` is the caller's copy; a frame that has any is a run by itself.
    #[inline(always)]
    pub fn run<'a>(&'a self, header: Header, metadata: &'a [u8], max_bytes: usize) -> Run<'a> {
        let (step, end) = (header.stride(), (self.capacity() - HEADER_BYTES).min(self.offset + max_bytes));
        // The search fetches the run too, which is quicker than leaving it to the copy, unless bodies are large.
        let (ahead, lines) = match step {
            ..=CACHE_LINE_BYTES | LARGE_FRAME_BYTES.. => (READ_AHEAD_BYTES, 1),
            _ => (2 * READ_AHEAD_BYTES, step.div_ceil(CACHE_LINE_BYTES)),
        };
        let (mut next, mut count) = (self.offset + step, 1);
        // ORDERING(frame-visible): as in `header_at`.
        while metadata.is_empty()
            && next + step <= end
            && self.frames.load_acquire(next) == header.mark
            && self.frames.load(next + 8) == header.detail
        {
            self.frames.prefetch(next + ahead);
            (1..lines).for_each(|line| self.frames.prefetch(next + ahead + line * CACHE_LINE_BYTES));
            next += step;
            count += 1;
        }
        let bodies = self.frames.span(self.offset + header.body_offset(), (count - 1) * step + header.body_len());
        Run { header, metadata, bodies, step, count }
    }

    /// Starts to fetch a small frame's worth of lines, some way beyond `distance` ahead. Only for a
    /// stream: the writer of a lone message owns those lines, and should keep them.
    #[inline(always)]
    pub fn read_ahead(&self, distance: usize) {
        self.frames.prefetch(self.offset + distance + READ_AHEAD_BYTES);
        self.frames.prefetch(self.offset + distance + READ_AHEAD_BYTES + CACHE_LINE_BYTES);
    }

    /// Brings the next `bytes` of frames into this core's cache.
    #[inline]
    pub fn fetch(&self, bytes: usize) {
        let lines = (self.offset..self.offset + bytes).step_by(CACHE_LINE_BYTES);
        // The loads pace the prefetches, which fetches a fifth faster than a copy does by itself.
        std::hint::black_box(lines.fold(0, |sum, offset| {
            self.frames.prefetch(offset + READ_AHEAD_BYTES);
            sum ^ self.frames.load(offset)
        }));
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

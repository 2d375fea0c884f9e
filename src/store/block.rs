//! The framing of every file: a header, then checksummed blocks.

use super::files::{Damage, Files};
use super::{Result, StoreError};

/// The format that this release writes. The file header keeps its layout in all of them.
pub const VERSION: u32 = 1;
const MAGIC: [u8; 8] = *b"RINGWAY\0";
pub const FILE_HEADER_BYTES: usize = 32;
pub const BLOCK_HEADER_BYTES: usize = 28;

/// Takes little-endian fields off the front of a slice.
pub struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    #[inline]
    pub fn bytes(&mut self, len: usize) -> Option<&'a [u8]> {
        self.0.split_off(..len)
    }

    #[inline]
    pub fn u8(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    #[inline]
    pub fn u32(&mut self) -> Option<u32> {
        Some(u32::from_le_bytes(self.bytes(4)?.try_into().ok()?))
    }

    #[inline]
    pub fn u64(&mut self) -> Option<u64> {
        Some(u64::from_le_bytes(self.bytes(8)?.try_into().ok()?))
    }

    /// The inverse of [`put_counted`].
    pub fn counted(&mut self) -> Option<&'a [u8]> {
        let len = self.u32()?;
        self.bytes(len as usize)
    }
}

/// Appends `bytes` after their length.
pub fn put_counted(target: &mut Vec<u8>, bytes: &[u8]) {
    target.extend((bytes.len() as u32).to_le_bytes());
    target.extend_from_slice(bytes);
}

/// Lays `fields` end to end and fills the last four bytes with their checksum. That starts from the
/// offset in the file, so a header is valid in one place only.
fn seal<const N: usize>(offset: u64, fields: &[&[u8]]) -> [u8; N] {
    let (mut header, mut at) = ([0; N], 0);
    for field in fields {
        header[at..at + field.len()].copy_from_slice(field);
        at += field.len();
    }
    let checksum = header_checksum(offset, &header[..at]);
    header[at..].copy_from_slice(&checksum);
    header
}

fn unseal<const N: usize>(offset: u64, bytes: &[u8]) -> Option<Fields<'_>> {
    let (fields, checksum) = bytes.get(..N)?.split_at(N - 4);
    (header_checksum(offset, fields) == checksum).then_some(Fields(fields))
}

fn header_checksum(offset: u64, fields: &[u8]) -> [u8; 4] {
    let mut hasher = crc32fast::Hasher::new_with_initial(offset as u32);
    hasher.update(fields);
    hasher.finalize().to_le_bytes()
}

#[derive(Clone, Copy)]
pub struct FileHeader {
    /// Starts every block. It tells them from those of the file's earlier lives, and from user data.
    pub tag: u64,
    /// So many bytes were on disk before the header was.
    pub committed: u64,
}

impl FileHeader {
    pub fn write(self, files: &Files, name: &str) -> Result<()> {
        let fields: [&[u8]; 4] =
            [&MAGIC, &VERSION.to_le_bytes(), &self.tag.to_le_bytes(), &self.committed.to_le_bytes()];
        files.write(name, 0, &[&seal::<FILE_HEADER_BYTES>(0, &fields)])
    }

    /// `None` if it is damaged.
    pub fn parse(files: &Files, name: &str, bytes: &[u8]) -> Result<Option<FileHeader>> {
        let parse = || {
            let mut fields = unseal::<FILE_HEADER_BYTES>(0, bytes)?;
            fields.bytes(MAGIC.len()).filter(|magic| *magic == MAGIC)?;
            Some((fields.u32()?, FileHeader { tag: fields.u64()?, committed: fields.u64()? }))
        };
        match parse() {
            Some((version, _)) if version > VERSION => Err(StoreError::NewerFormat { file: files.path(name), version }),
            parsed => Ok(parsed.map(|(_, header)| header)),
        }
    }
}

struct BlockHeader {
    tag: u64,
    /// So many bytes of the file were on disk before this block was written.
    synced: u64,
    len: usize,
    checksum: u32,
}

impl BlockHeader {
    fn parse(offset: u64, bytes: &[u8]) -> Option<BlockHeader> {
        let mut fields = unseal::<BLOCK_HEADER_BYTES>(offset, bytes)?;
        Some(BlockHeader {
            tag: fields.u64()?,
            synced: fields.u64()?,
            len: fields.u32()? as usize,
            checksum: fields.u32()?,
        })
    }

    fn payload<'a>(&self, bytes: &'a [u8]) -> Option<&'a [u8]> {
        bytes[BLOCK_HEADER_BYTES..].get(..self.len).filter(|payload| crc32fast::hash(payload) == self.checksum)
    }
}

/// The payload of the block that starts `bytes`, which came from `offset`, if it is sound.
pub fn parse_block(tag: u64, offset: u64, bytes: &[u8]) -> Option<&[u8]> {
    BlockHeader::parse(offset, bytes).filter(|header| header.tag == tag)?.payload(bytes)
}

/// The writing end of a file of blocks.
pub struct BlockFile {
    pub name: String,
    pub tag: u64,
    /// Where the next block goes.
    pub len: u64,
    synced: u64,
    /// The end of the last block that has a payload.
    data_end: u64,
    /// The greatest `synced` that the file itself states.
    vouched: u64,
}

impl BlockFile {
    /// Goes on after the first `len` bytes, which are on disk.
    pub fn resume(name: String, tag: u64, len: u64) -> BlockFile {
        BlockFile { name, tag, len, synced: len, data_end: len, vouched: len }
    }

    /// Starts a file anew, in memory only. The header is the caller's to write.
    pub fn start(name: String, tag: u64) -> BlockFile {
        BlockFile::resume(name, tag, FILE_HEADER_BYTES as u64)
    }

    /// Puts a file of these blocks in the place of `name`, in one step that a power cut does not undo.
    pub fn replace<'a>(
        files: &Files,
        name: &str,
        tag: u64,
        payloads: impl Iterator<Item = &'a [u8]>,
    ) -> Result<BlockFile> {
        let mut file = BlockFile::start(replacement_name(name), tag);
        let write = || {
            files.create(&file.name)?;
            for payload in payloads {
                file.append(files, payload)?;
            }
            FileHeader { tag, committed: file.len }.write(files, &file.name)?;
            files.sync(&file.name)?;
            files.rename(&file.name, name)
        };
        if let Err(error) = write() {
            files.remove(&file.name)?;
            return Err(error);
        }
        files.sync_directory()?;
        Ok(BlockFile::resume(name.to_owned(), tag, file.len))
    }

    /// After an error the file is as before, but for junk past its `len`.
    pub fn append(&mut self, files: &Files, payload: &[u8]) -> Result<()> {
        let len = u32::try_from(payload.len()).map_err(|_| StoreError::TooLarge)?;
        let checksum = crc32fast::hash(payload);
        let fields: [&[u8]; 4] =
            [&self.tag.to_le_bytes(), &self.synced.to_le_bytes(), &len.to_le_bytes(), &checksum.to_le_bytes()];
        files.write(&self.name, self.len, &[&seal::<BLOCK_HEADER_BYTES>(self.len, &fields), payload])?;
        self.len += (BLOCK_HEADER_BYTES + payload.len()) as u64;
        self.vouched = self.synced;
        if !payload.is_empty() {
            self.data_end = self.len;
        }
        Ok(())
    }

    pub fn is_dirty(&self) -> bool {
        self.data_end > self.synced
    }

    pub fn sync(&mut self, files: &Files) -> Result<()> {
        if self.is_dirty() {
            files.sync(&self.name)?;
            self.note_synced(self.len);
        }
        Ok(())
    }

    pub fn note_synced(&mut self, len: u64) {
        self.synced = len;
    }

    /// Records the last sync in an empty block, so that damage before it cannot pass for a torn tail.
    pub fn vouch(&mut self, files: &Files) -> Result<()> {
        if self.vouched < self.synced {
            super::error::had_space(self.append(files, &[]))?;
        }
        Ok(())
    }
}

/// Where [`BlockFile::replace`] writes, and what a crash in the middle of it leaves behind.
pub fn replacement_name(name: &str) -> String {
    format!("{name}.new")
}

pub struct Block<'a> {
    pub offset: u64,
    pub payload: &'a [u8],
}

impl Block<'_> {
    /// The damage that this block is, if its checksum is right and its contents make no sense.
    pub fn malformed(&self) -> Damage {
        Damage { offset: self.offset, len: self.payload.len() as u64, problem: "a block's contents are malformed" }
    }
}

/// All that can be read of a file.
pub struct Scan<'a> {
    pub tag: u64,
    /// The sound blocks before the tail.
    pub blocks: Vec<Block<'a>>,
    /// What is unreadable although it was once on disk.
    pub damage: Vec<Damage>,
    /// Where the tail starts: the first fault in bytes that no sync is known to have covered.
    pub end: u64,
    /// Whether the tail holds any trace of a block.
    pub is_torn: bool,
}

impl<'a> Scan<'a> {
    /// Reads a whole file, or notes its absence. `known` is what another file says of this one.
    pub fn of(files: &Files, name: &str, bytes: Option<&'a [u8]>, known: Option<FileHeader>) -> Result<Scan<'a>> {
        let mut scan = Scan { tag: 0, blocks: Vec::new(), damage: Vec::new(), end: 0, is_torn: false };
        let Some(bytes) = bytes else {
            let len = known.map_or(0, |known| known.committed);
            scan.damage.push(Damage { offset: 0, len, problem: "the file is missing" });
            return Ok(scan);
        };
        let own = FileHeader::parse(files, name, bytes)?;
        if own.is_none() {
            scan.damage.push(Damage { offset: 0, len: FILE_HEADER_BYTES as u64, problem: "its header is unreadable" });
        }
        let from_first_block = || {
            let block = BlockHeader::parse(FILE_HEADER_BYTES as u64, bytes.get(FILE_HEADER_BYTES..)?)?;
            Some(FileHeader { tag: block.tag, committed: 0 })
        };
        if let Some(header) = known.or(own).or_else(from_first_block) {
            scan.read_blocks(bytes, header);
        }
        Ok(scan)
    }

    fn read_blocks(&mut self, bytes: &'a [u8], FileHeader { tag, mut committed }: FileHeader) {
        let (mut at, mut faults, mut last_trace) = (FILE_HEADER_BYTES, Vec::new(), 0);
        let tag_bytes = tag.to_le_bytes();
        while at < bytes.len() {
            let (offset, rest) = (at as u64, &bytes[at..]);
            if rest.starts_with(&tag_bytes) {
                last_trace = offset;
            }
            let header = BlockHeader::parse(offset, rest).filter(|header| header.tag == tag);
            let len = match &header {
                Some(header) => BLOCK_HEADER_BYTES + header.len,
                None => rest[1..].windows(8).position(|window| window == tag_bytes).map_or(rest.len(), |at| at + 1),
            };
            committed = committed.max(header.as_ref().map_or(0, |header| header.synced));
            match header.and_then(|header| header.payload(rest)) {
                Some(payload) => self.blocks.push(Block { offset, payload }),
                None => faults.push(Damage {
                    offset,
                    len: len as u64,
                    problem: "a block is cut short or fails its checksum",
                }),
            }
            at += len;
        }
        let end = at as u64;
        if end < committed {
            faults.push(Damage { offset: end, len: committed - end, problem: "the file ends too early" });
        }
        self.tag = tag;
        self.end = faults.iter().map(|fault| fault.offset).find(|&offset| offset >= committed).unwrap_or(end);
        self.is_torn = last_trace >= self.end;
        self.blocks.retain(|block| block.offset < self.end);
        self.damage.extend(faults.into_iter().filter(|fault| fault.offset < committed));
    }
}

pub fn warn_of_torn_tail(files: &Files, name: &str, end: u64) {
    tracing::warn!("cut an unfinished write off {:?} at byte {end}", files.path(name));
}

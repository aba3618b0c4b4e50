//! Where a reply's body ends. Chunks are decoded in place, so all that one read brings leaves in one write.

use std::io;

use bytes::{Buf, Bytes, BytesMut};

/// Longer than any real chunk extension or trailer.
const MAX_LINE: usize = 16 * 1024;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Framing {
    /// This many bytes are still to come.
    Length(u64),
    UntilClose,
    ChunkSize,
    Chunk(u64),
    ChunkEnd,
    Trailers,
}

impl Framing {
    pub const DONE: Self = Self::Length(0);

    /// Takes all the body that `buffer` holds, and leaves what cannot be decoded yet.
    pub fn decode(&mut self, buffer: &mut BytesMut) -> io::Result<Bytes> {
        let (mut read, mut body) = (0, 0..0);
        while read < buffer.len() && *self != Self::DONE {
            let rest = &buffer[read..];
            let wanted = match *self {
                Self::Length(left) | Self::Chunk(left) => left,
                Self::UntilClose => u64::MAX,
                _ => match memchr::memchr(b'\n', rest) {
                    Some(end) => {
                        *self = self.after_line(&rest[..=end])?;
                        read += end + 1;
                        continue;
                    }
                    None if rest.len() > MAX_LINE => return Err(malformed()),
                    None => break,
                },
            };
            let taken = wanted.min(rest.len() as u64) as usize;
            if body.is_empty() {
                body = read..read;
            } else {
                buffer.copy_within(read..read + taken, body.end);
            }
            (read, body.end) = (read + taken, body.end + taken);
            *self = match (*self, wanted - taken as u64) {
                (Self::Length(_), left) => Self::Length(left),
                (Self::Chunk(_), 0) => Self::ChunkEnd,
                (Self::Chunk(_), left) => Self::Chunk(left),
                (endless, _) => endless,
            };
        }
        buffer.advance(body.start);
        let decoded = buffer.split_to(body.len()).freeze();
        buffer.advance(read - body.end);
        Ok(decoded)
    }

    fn after_line(self, line: &[u8]) -> io::Result<Self> {
        match (self, line) {
            (Self::ChunkEnd, b"\r\n") => Ok(Self::ChunkSize),
            (Self::Trailers, b"\r\n") => Ok(Self::DONE),
            (Self::Trailers, _) => Ok(Self::Trailers),
            (Self::ChunkSize, [first, ..]) if first.is_ascii_hexdigit() => match httparse::parse_chunk_size(line) {
                Ok(httparse::Status::Complete((_, 0))) => Ok(Self::Trailers),
                Ok(httparse::Status::Complete((_, size))) => Ok(Self::Chunk(size)),
                _ => Err(malformed()),
            },
            _ => Err(malformed()),
        }
    }
}

fn malformed() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "malformed chunked encoding")
}

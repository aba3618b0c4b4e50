//! One validating pass over a JSON text, 64 bytes at a time where it can.
//!
//! The grammar is that of Python's `json`, which the engines use: `NaN`, `Infinity`, integers of any size and
//! lone surrogate escapes are all valid.

use std::fmt;
use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, u8x64};

/// Far deeper than any tool schema, and shallower than Python's own recursion limit.
pub const MAX_DEPTH: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Token {
    Open,
    Close,
    Key,
    /// `usual` is false if it has a `\u` or `\/` escape, the only ones on which encoders differ.
    String {
        usual: bool,
    },
    /// A number, `true`, `false` or `null`.
    Literal,
    /// Array items that are all unsigned integers, each with its comma.
    Integers,
}

#[derive(Debug, PartialEq)]
pub struct Error {
    problem: &'static str,
    offset: usize,
}

impl Error {
    #[cold]
    pub(super) fn new(problem: &'static str, offset: usize) -> Self {
        Self { problem, offset }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} at byte {}", self.problem, self.offset)
    }
}

impl std::error::Error for Error {}

/// Calls `visit` with each token, its span, and the number of containers around it.
#[inline(always)]
pub fn walk(text: &[u8], visit: impl FnMut(Token, Range<usize>, usize)) -> Result<(), Error> {
    walk_again(text, 0, &[], visit)
}

/// The same for a value that starts at `offset` in a text that has been walked. Its `known` strings, in order, are skipped.
#[inline(always)]
pub(super) fn walk_again(
    text: &[u8],
    offset: usize,
    known: &[KnownString],
    visit: impl FnMut(Token, Range<usize>, usize),
) -> Result<(), Error> {
    let known = &known[known.partition_point(|string| string.span.start < offset)..];
    dispatch!(Level::new(), simd => Scanner { simd, text, at: 0, offset, known }.document(visit))
}

/// A string value as a walk has found it.
pub(super) struct KnownString {
    pub span: Range<usize>,
    pub token: Token,
}

struct Scanner<'a, S> {
    simd: S,
    text: &'a [u8],
    at: usize,
    offset: usize,
    known: &'a [KnownString],
}

// Everything is inlined into `walk`, as only there are the wider instructions enabled.
impl<S: Simd> Scanner<'_, S> {
    #[inline(always)]
    fn document(mut self, mut visit: impl FnMut(Token, Range<usize>, usize)) -> Result<(), Error> {
        let mut closers = [0; MAX_DEPTH + 1];
        let mut depth = 0;
        loop {
            if closers[depth] == b'}' {
                if self.peek() != b'"' {
                    return self.fail("expected a quoted key");
                }
                let start = self.at;
                self.string()?;
                visit(Token::Key, start..self.at, depth);
                if self.peek() != b':' {
                    return self.fail("expected `:`");
                }
                self.at += 1;
            }
            let (first, start) = (self.peek(), self.at);
            let token = match first {
                b'"' => match self.known {
                    [next, later @ ..] if next.span.start == self.offset + start => {
                        self.at += next.span.len();
                        self.known = later;
                        next.token
                    }
                    _ => Token::String { usual: self.string()? },
                },
                b'{' | b'[' if depth == MAX_DEPTH => return self.fail("nested more than 512 deep"),
                b'{' | b'[' => Token::Open,
                b'0'..=b'9' if closers[depth] == b']' && self.integers() => Token::Integers,
                _ => self.literal().map(|()| Token::Literal)?,
            };
            self.at += usize::from(token == Token::Open);
            visit(token, start..self.at, depth);
            if token == Token::Open {
                depth += 1;
                closers[depth] = if first == b'{' { b'}' } else { b']' };
            }
            if token == Token::Integers || (token == Token::Open && self.peek() != closers[depth]) {
                continue;
            }
            loop {
                match self.peek() {
                    _ if depth == 0 && self.at == self.text.len() => return Ok(()),
                    _ if depth == 0 => return self.fail("text after the end"),
                    b',' => break self.at += 1,
                    closer if closer == closers[depth] => depth -= 1,
                    _ => return self.fail("expected `,` or a closing bracket"),
                }
                self.at += 1;
                visit(Token::Close, self.at - 1..self.at, depth);
            }
        }
    }

    /// Skips white space and gives the next byte, or 0 at the end.
    #[inline(always)]
    fn peek(&mut self) -> u8 {
        while let b' ' | b'\n' | b'\r' | b'\t' = self.byte() {
            self.at += 1;
        }
        self.byte()
    }

    #[inline(always)]
    fn byte(&self) -> u8 {
        self.text.get(self.at).copied().unwrap_or(0)
    }

    /// The next 64 bytes, padded with zeros, which nothing accepts.
    #[inline(always)]
    fn block(&self) -> Block<S> {
        let rest = &self.text[self.at..];
        Block(match rest.first_chunk() {
            Some(bytes) => u8x64::load_array_ref(self.simd, bytes),
            None => {
                let mut bytes = [0; 64];
                bytes[..rest.len()].copy_from_slice(rest);
                u8x64::load_array(self.simd, bytes)
            }
        })
    }

    /// Moves past a string and says whether it is spelled in the usual way. Each mask has a bit for a byte.
    #[inline(always)]
    fn string(&mut self) -> Result<bool, Error> {
        const ODD_BITS: u64 = 0xAAAA_AAAA_AAAA_AAAA;
        // What the previous block left unfinished: a backslash, and hex digits still due.
        let (mut carried_escape, mut carried_hex, mut usual) = (0, 0, true);
        // Keys and names are short and recur, so the processor runs ahead of this where it would wait for a vector.
        self.at += 1 + self.text[self.at + 1..].iter().take(24).take_while(|byte| **byte > b'\\').count();
        if self.skip(b"\"") {
            return Ok(true);
        }
        loop {
            let block = self.block();
            let (quotes, slashes, controls) = (block.equal(b'"'), block.equal(b'\\'), block.within(0, 0x1f));
            if quotes | slashes | controls | carried_escape | carried_hex == 0 {
                self.at += 64;
                continue;
            }
            // Subtracting a run of backslashes from alternating bits marks every other one, from the run's start.
            let runs = slashes & !carried_escape;
            let alternating = ((runs << 1) | ODD_BITS).wrapping_sub(runs) ^ ODD_BITS;
            let escaped = alternating ^ (slashes | carried_escape);
            carried_escape = (alternating & slashes) >> 63;

            let ends = (quotes & !escaped) | controls;
            let through_end = ends ^ ends.wrapping_sub(1);
            let mut invalid = controls;
            let rare = escaped & through_end & !(quotes | slashes | block.equal(b'n') | block.equal(b't'));
            if rare | carried_hex != 0 {
                let (unicode, solidus) = (rare & block.equal(b'u'), rare & block.equal(b'/'));
                let hex = block.within(b'0', b'9') | block.within(b'a', b'f') | block.within(b'A', b'F');
                let spread = u128::from(unicode) << 1 | u128::from(unicode) << 2;
                let due = spread | spread << 2;
                invalid |= rare & !(unicode | solidus | block.equal(b'r') | block.equal(b'b') | block.equal(b'f'));
                invalid |= (due as u64 | carried_hex) & !hex;
                carried_hex = (due >> 64) as u64;
                usual &= unicode | solidus == 0;
            }
            if invalid & through_end != 0 {
                self.at += invalid.trailing_zeros() as usize;
                return self.fail(if self.byte() < 0x20 { "a control character in a string" } else { "a bad escape" });
            }
            if ends != 0 {
                self.at += ends.trailing_zeros() as usize + 1;
                return Ok(usual);
            }
            self.at += 64;
        }
    }

    /// Moves past as much of `1,23, 456,` as it can, and says whether there was any. Token ids come like this.
    #[inline(always)]
    fn integers(&mut self) -> bool {
        let start = self.at;
        loop {
            let block = self.block();
            let (digits, commas, spaces) = (block.within(b'0', b'9'), block.equal(b','), block.equal(b' '));
            let after_digit = digits << 1;
            let after_leading_zero = (block.equal(b'0') & !after_digit) << 1;
            let valid = (digits & !after_leading_zero) | (commas & after_digit) | (spaces & !after_digit);
            let valid_commas = commas & valid & !valid.wrapping_add(1);
            if valid_commas == 0 {
                return self.at > start;
            }
            self.at += 64 - valid_commas.leading_zeros() as usize;
        }
    }

    #[inline(always)]
    fn literal(&mut self) -> Result<(), Error> {
        let words = ["true", "false", "null", "NaN", "Infinity", "-Infinity"];
        if !self.byte().is_ascii_digit()
            && let Some(word) = words.iter().find(|word| self.text[self.at..].starts_with(word.as_bytes()))
        {
            self.at += word.len();
            return Ok(());
        }
        self.skip(b"-");
        if !self.skip(b"0") {
            self.digits("expected a value")?;
        }
        if self.skip(b".") {
            self.digits("expected a digit")?;
        }
        if self.skip(b"eE") {
            self.skip(b"+-");
            self.digits("expected a digit")?;
        }
        Ok(())
    }

    #[inline(always)]
    fn digits(&mut self, problem: &'static str) -> Result<(), Error> {
        let count = self.text[self.at..].iter().take_while(|byte| byte.is_ascii_digit()).count();
        self.at += count;
        if count == 0 { self.fail(problem) } else { Ok(()) }
    }

    #[inline(always)]
    fn skip<const N: usize>(&mut self, any_of: &[u8; N]) -> bool {
        let found = any_of.map(|byte| byte == self.byte()) != [false; N];
        self.at += usize::from(found);
        found
    }

    #[inline(always)]
    fn fail<T>(&self, problem: &'static str) -> Result<T, Error> {
        Err(Error::new(if self.at < self.text.len() { problem } else { "unexpected end" }, self.at))
    }
}

#[derive(Clone, Copy)]
struct Block<S: Simd>(u8x64<S>);

impl<S: Simd> Block<S> {
    #[inline(always)]
    fn equal(self, byte: u8) -> u64 {
        self.0.simd_eq(byte).to_bitmask()
    }

    #[inline(always)]
    fn within(self, low: u8, high: u8) -> u64 {
        (self.0 - low).simd_le(high - low).to_bitmask()
    }
}

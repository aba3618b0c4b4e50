//! Escapes within a string that the scan has found valid. A lone surrogate reads as U+FFFD.

use std::borrow::Cow;

pub fn unescape(inside: &[u8]) -> Cow<'_, str> {
    if !inside.contains(&b'\\') {
        return String::from_utf8_lossy(inside);
    }
    String::from_utf8_lossy(decode(inside, &mut Vec::new(), |_| false)).into_owned().into()
}

/// The string as most encoders spell it: UTF-8, with only the escapes that JSON demands.
pub fn respell<'a>(inside: &[u8], scratch: &'a mut Vec<u8>) -> &'a [u8] {
    decode(inside, scratch, |c| c < ' ' || c == '"' || c == '\\')
}

/// Splits a string's inside after about `length` bytes, where neither an escape nor a surrogate pair is cut.
pub fn split_between_escapes(inside: &[u8], length: usize) -> (&[u8], &[u8]) {
    let is_boundary = |at: &usize| match (&inside[at.saturating_sub(6)..*at], &inside[*at..]) {
        ([.., b'\\'], _) => false,
        (_, after @ [b'\\', ..]) => !matches!(code_unit(after), Some(0xdc00..0xe000)),
        (before, _) => !before.contains(&b'\\'),
    };
    inside.split_at((length..inside.len()).find(is_boundary).unwrap_or(inside.len()))
}

#[inline(always)]
fn decode<'a>(mut rest: &[u8], scratch: &'a mut Vec<u8>, stays_escaped: impl Fn(char) -> bool) -> &'a [u8] {
    // No character is longer than its escape.
    scratch.resize(scratch.len().max(rest.len()), 0);
    let (out, mut end) = (&mut scratch[..], 0);
    loop {
        let (read, written) = non_latin_run(rest, &mut out[end..]);
        (rest, end) = (&rest[read..], end + written);
        let kept = match rest {
            [] => return &out[..end],
            [b'\\', ..] => match escape(rest) {
                (c, length) if stays_escaped(c) => length,
                (c, length) => {
                    (rest, end) = (&rest[length..], end + c.encode_utf8(&mut out[end..]).len());
                    continue;
                }
            },
            _ => memchr::memchr(b'\\', rest).unwrap_or(rest.len()),
        };
        out[end..end + kept].copy_from_slice(&rest[..kept]);
        (rest, end) = (&rest[kept..], end + kept);
    }
}

/// Text in most of the world's scripts is one `\u` escape after another, with a space or a mark now and then. This
/// decodes that with no branch on where the words end, and says how many bytes it read and wrote.
#[inline(always)]
fn non_latin_run(text: &[u8], out: &mut [u8]) -> (usize, usize) {
    let (mut read, mut written) = (0, 0);
    while let Some(ahead) = text[read..].first_chunk::<7>()
        && let Some(code @ (0x80..0xd800 | 0xe000..)) = code_unit(ahead)
    {
        let is_short = code < 0x800;
        let last = 0x80 | code & 0x3f;
        let short = 0xc0 | code >> 6 | last << 8;
        let long = 0xe0 | code >> 12 | (0x80 | code >> 6 & 0x3f) << 8 | last << 16;
        let utf8 = if is_short { short | u32::from(ahead[6]) << 16 } else { long | u32::from(ahead[6]) << 24 };
        out[written..written + 4].copy_from_slice(&utf8.to_le_bytes());
        // The byte after the escape has been written too, and counts unless it starts the next.
        let is_plain = usize::from(ahead[6] != b'\\');
        read += 6 + is_plain;
        written += 3 - usize::from(is_short) + is_plain;
    }
    (read, written)
}

/// The character that the escape at the start of `text` stands for, and the escape's length.
#[inline(always)]
fn escape(text: &[u8]) -> (char, usize) {
    let (code, length) = match (text[1], code_unit(text)) {
        (_, Some(high @ 0xd800..0xdc00)) => match code_unit(&text[6..]) {
            Some(low @ 0xdc00..0xe000) => (0x10000 + ((high - 0xd800) << 10) + (low - 0xdc00), 12),
            _ => (high, 6),
        },
        (_, Some(code)) => (code, 6),
        (b'n', _) => (0x0a, 2),
        (b't', _) => (0x09, 2),
        (b'r', _) => (0x0d, 2),
        (b'b', _) => (0x08, 2),
        (b'f', _) => (0x0c, 2),
        (itself, _) => (itself.into(), 2),
    };
    (char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER), length)
}

/// Reads all four digits of a `\u` escape at once: a letter has bit 6 set, and is 9 more than its low half.
#[inline(always)]
fn code_unit(text: &[u8]) -> Option<u32> {
    let hex = u32::from_be_bytes(*text.strip_prefix(b"\\u")?.first_chunk()?);
    let digits = (hex & 0x0f0f_0f0f) + 9 * (hex >> 6 & 0x0101_0101);
    let pairs = (digits | digits >> 4) & 0x00ff_00ff;
    Some((pairs | pairs >> 8) & 0xffff)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_string_reads_the_same_wherever_it_is_split() {
        let parts = [
            "a",
            "u",
            "d",
            "é",
            r"\\",
            r"\n",
            r"\/",
            r"\u0041",
            r"\u4e2d",
            r"\u0436",
            r"\ud83d\ude42",
            r"\ud83d",
            r"\ude42",
        ];
        for seed in 0..2000 {
            let random = &mut fastrand::Rng::with_seed(seed);
            let text = String::from_iter((0..20).map(|_| parts[random.usize(..parts.len())]));
            let (first, rest) = split_between_escapes(text.as_bytes(), random.usize(1..60));
            let respelled = |inside| respell(inside, &mut Vec::new()).to_vec();
            assert_eq!([respelled(first), respelled(rest)].concat(), respelled(text.as_bytes()), "{text}");
        }
    }
}

//! Escapes within a string that the scan has found valid. A lone surrogate reads as U+FFFD.

use std::borrow::Cow;

pub fn unescape(inside: &[u8]) -> Cow<'_, str> {
    if !inside.contains(&b'\\') {
        return String::from_utf8_lossy(inside);
    }
    let mut plain = Vec::with_capacity(inside.len());
    decode(inside, &mut plain, |_| false);
    String::from_utf8_lossy(&plain).into_owned().into()
}

/// Appends the string as most encoders spell it: UTF-8, with only the escapes that JSON demands.
pub fn respell(inside: &[u8], out: &mut Vec<u8>) {
    decode(inside, out, |c| c < ' ' || c == '"' || c == '\\');
}

#[inline(always)]
fn decode(mut rest: &[u8], out: &mut Vec<u8>, stays_escaped: impl Fn(char) -> bool) {
    while let [first, ..] = rest {
        if *first != b'\\' {
            let (plain, after) = rest.split_at(memchr::memchr(b'\\', rest).unwrap_or(rest.len()));
            out.extend_from_slice(plain);
            rest = after;
            continue;
        }
        let (c, length) = escape(rest);
        if stays_escaped(c) {
            out.extend_from_slice(&rest[..length]);
        } else {
            // A copy of fixed size is one store; the surplus is cut off again.
            let mut bytes = [0; 4];
            let end = out.len() + c.encode_utf8(&mut bytes).len();
            out.extend_from_slice(&bytes);
            out.truncate(end);
        }
        rest = &rest[length..];
    }
}

/// The character that the escape at the start of `text` stands for, and the escape's length.
#[inline(always)]
fn escape(text: &[u8]) -> (char, usize) {
    let unit = |at: usize| {
        let hex = text.get(at..at + 6)?.strip_prefix(b"\\u")?;
        Some(hex.iter().fold(0, |unit, digit| unit << 4 | u32::from((digit & 0xf) + 9 * (digit >> 6))))
    };
    let (code, length) = match (text[1], unit(0)) {
        (_, Some(high @ 0xd800..0xdc00)) => match unit(6) {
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

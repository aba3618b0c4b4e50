//! An object and its values, as places in their text.

use std::borrow::Cow;
use std::ops::Range;

use bytes::Bytes;

use super::scan::{Error, Token, walk};
use super::text::unescape;

/// Fields are found by a linear search, which this keeps short. Real requests have under a hundred.
pub const MAX_FIELDS: usize = 4096;

/// A valid JSON object and where its top-level fields lie.
#[derive(Default)]
pub struct Object {
    pub(super) text: Bytes,
    pub(super) fields: Vec<Field>,
}

pub(super) struct Field {
    /// With its quotes.
    pub key: Range<usize>,
    /// The key, where the text spells it with escapes.
    unescaped: Option<Box<str>>,
    pub value: Range<usize>,
}

impl Object {
    pub fn parse(mut text: Bytes) -> Result<Self, Error> {
        if text.starts_with("\u{feff}".as_bytes()) {
            text = text.slice(3..);
        }
        if let Err(error) = simdutf8::compat::from_utf8(&text) {
            return Err(Error::new("invalid UTF-8", error.valid_up_to()));
        }
        if !text.trim_ascii_start().starts_with(b"{") {
            return Err(Error::new("expected an object", text.len() - text.trim_ascii_start().len()));
        }
        let (mut fields, mut key) = (Vec::with_capacity(8), 0..0);
        children(&text, |token, span| match token {
            Token::Key => key = span,
            _ if fields.len() > MAX_FIELDS => {}
            _ => {
                let name = &text[key.start + 1..key.end - 1];
                let unescaped = name.contains(&b'\\').then(|| unescape(name).into());
                fields.push(Field { key: key.clone(), unescaped, value: span });
            }
        })?;
        match fields.get(MAX_FIELDS) {
            Some(extra) => Err(Error::new("more than 4096 top-level fields", extra.key.start)),
            None => Ok(Self { text, fields }),
        }
    }

    pub fn text(&self) -> &Bytes {
        &self.text
    }

    /// Like the engines, reads the last of duplicate keys and takes `null` as absent.
    #[inline]
    pub fn get(&self, key: &str) -> Option<Value<'_>> {
        let field = self.fields.iter().rfind(|field| self.name(field) == key.as_bytes())?;
        Some(Value(&self.text[field.value.clone()])).filter(|value| value.0 != b"null")
    }

    /// A field that is itself an object, or any other object within this one's text.
    pub fn nested(&self, value: Value) -> Option<Self> {
        Self::parse(self.text.slice_ref(value.0)).ok()
    }

    pub fn fields(&self) -> impl Iterator<Item = (&[u8], Value<'_>)> {
        self.fields.iter().map(|field| (self.name(field), Value(&self.text[field.value.clone()])))
    }

    #[inline]
    pub(super) fn name<'a>(&'a self, field: &'a Field) -> &'a [u8] {
        field.unescaped.as_ref().map_or(&self.text[field.key.start + 1..field.key.end - 1], |name| name.as_bytes())
    }
}

/// The text of one valid JSON value.
#[derive(Clone, Copy)]
pub struct Value<'a>(&'a [u8]);

impl<'a> Value<'a> {
    pub fn text(self) -> &'a [u8] {
        self.0
    }

    pub fn as_str(self) -> Option<Cow<'a, str>> {
        Some(unescape(self.0.strip_prefix(b"\"")?.strip_suffix(b"\"")?))
    }

    /// A number, or a string that holds one, which the engines take too.
    pub fn as_number(self) -> Option<f64> {
        self.as_str().unwrap_or_else(|| String::from_utf8_lossy(self.0)).parse().ok()
    }

    /// In any spelling that the engines' validation takes.
    pub fn is_true(self) -> bool {
        let word = self.0.strip_prefix(b"\"").and_then(|rest| rest.strip_suffix(b"\"")).unwrap_or(self.0);
        ["true", "1", "1.0", "t", "yes", "y", "on"]
            .iter()
            .any(|spelling| word.eq_ignore_ascii_case(spelling.as_bytes()))
    }

    /// The text from an array's first item on, or `None` if this is not an array.
    pub fn inside_array(self) -> Option<Self> {
        Some(Self(self.0.strip_prefix(b"[")?.trim_ascii_start()))
    }

    /// Visits an object's fields, repeats included. Any other value has none.
    pub fn for_each_field(self, mut visit: impl FnMut(&str, Value<'a>)) {
        let (text, mut name) = (self.0, Cow::default());
        let visit = |token, span: Range<usize>| match token {
            Token::Key => name = unescape(&text[span.start + 1..span.end - 1]),
            _ => visit(&name, Self(&text[span])),
        };
        if text.starts_with(b"{") {
            children(text, visit).expect("a value is valid JSON");
        }
    }

    /// Visits an array's items, or the value itself if it is no array. Runs of integers come as one item.
    pub fn for_each_item(self, mut visit: impl FnMut(Value<'a>)) {
        match self.inside_array() {
            Some(_) => children(self.0, |_, span| visit(Self(&self.0[span]))).expect("a value is valid JSON"),
            None => visit(self),
        }
    }
}

/// Visits the keys and the whole values directly inside the outermost container.
#[inline(always)]
fn children(text: &[u8], mut visit: impl FnMut(Token, Range<usize>)) -> Result<(), Error> {
    let mut opened = 0;
    walk(
        text,
        #[inline(always)]
        |token, span, depth| match token {
            _ if depth != 1 => {}
            Token::Open => opened = span.start,
            Token::Close => visit(token, opened..span.end),
            _ => visit(token, span),
        },
    )
}

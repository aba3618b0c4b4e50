//! An object and its values, as places in their text.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::OnceLock;

use bytes::Bytes;
use smallvec::{SmallVec, smallvec};

use super::scan::{Error, KnownString, Token, walk, walk_again};
use super::text::unescape;

/// Fields are found by a linear search, which this keeps short. Real requests have under a hundred.
pub const MAX_FIELDS: usize = 4096;
/// Where a string of this size ends is worth noting, so that reading the prompt need not scan it again.
const LONG_STRING: usize = 1024;

/// A valid JSON object and where its top-level fields lie. Changes are kept beside its text, which is never copied for them.
#[derive(Default)]
pub struct Object {
    text: Bytes,
    fields: Vec<Field>,
    long_strings: Vec<KnownString>,
    added: Vec<Added>,
    is_changed: bool,
    /// The text with its changes, if anything has needed that in one piece.
    joined: OnceLock<Bytes>,
}

struct Field {
    /// With its quotes.
    key: Range<usize>,
    /// The key, where the text spells it with escapes.
    unescaped: Option<Box<str>>,
    value: Range<usize>,
    is_removed: bool,
}

/// A field that was set after the scan.
struct Added {
    /// `,"key":value`
    text: Vec<u8>,
    field: Field,
}

impl Field {
    fn new(text: &[u8], key: Range<usize>, value: Range<usize>) -> Self {
        let name = &text[key.start + 1..key.end - 1];
        let unescaped = name.contains(&b'\\').then(|| unescape(name).into());
        Self { key, unescaped, value, is_removed: false }
    }

    #[inline]
    fn name<'a>(&'a self, text: &'a [u8]) -> &'a [u8] {
        self.unescaped.as_ref().map_or(&text[self.key.start + 1..self.key.end - 1], |name| name.as_bytes())
    }
}

impl Added {
    fn name(&self) -> &[u8] {
        self.field.name(&self.text)
    }

    fn value(&self) -> Value<'_> {
        Value(&self.text[self.field.value.clone()])
    }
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
        let mut long_strings = Vec::new();
        let mut add_field = children(|token, span| match token {
            Token::Key => key = span,
            _ if fields.len() > MAX_FIELDS => {}
            _ => fields.push(Field::new(&text, key.clone(), span)),
        });
        walk(
            &text,
            #[inline(always)]
            |token, span, depth| {
                if matches!(token, Token::String { .. }) && span.len() >= LONG_STRING {
                    long_strings.push(KnownString { span: span.clone(), token });
                }
                add_field(token, span, depth);
            },
        )?;
        drop(add_field);
        match fields.get(MAX_FIELDS) {
            Some(extra) => Err(Error::new("more than 4096 top-level fields", extra.key.start)),
            None => Ok(Self { text, fields, long_strings, ..Self::default() }),
        }
    }

    /// The object in one piece, which takes a copy if it has been changed.
    pub fn text(&self) -> &Bytes {
        if !self.is_changed {
            return &self.text;
        }
        self.joined.get_or_init(|| self.slices(|_| false, b"").concat().into())
    }

    /// The text as it was scanned, without any changes.
    pub fn original(&self) -> &[u8] {
        &self.text
    }

    /// The bytes that it keeps in memory. It is 0 where there is no object.
    pub fn size(&self) -> usize {
        self.text.len() + self.added.iter().map(|added| added.text.len()).sum::<usize>()
    }

    /// Like the engines, reads the last of duplicate keys and takes `null` as absent.
    #[inline]
    pub fn get(&self, key: &str) -> Option<Value<'_>> {
        let value = match self.fields.iter().rfind(|field| field.name(&self.text) == key.as_bytes()) {
            Some(field) if !field.is_removed => Value(&self.text[field.value.clone()]),
            _ => self.added.iter().find(|added| added.name() == key.as_bytes())?.value(),
        };
        Some(value).filter(|value| value.0 != b"null")
    }

    /// A field that is itself an object, or any other object within one of this one's fields.
    pub fn nested(&self, value: Value) -> Option<Self> {
        let is_in_text = self.text.as_ptr_range().contains(&value.0.as_ptr());
        Self::parse(if is_in_text { self.text.slice_ref(value.0) } else { Bytes::copy_from_slice(value.0) }).ok()
    }

    /// Does what `walk` does for a valid value, which is quicker if that is a part of this object's text.
    #[inline(always)]
    pub fn walk(&self, value: &[u8], visit: impl FnMut(Token, Range<usize>, usize)) {
        let offset = value.first().and_then(|first| self.text.element_offset(first));
        let known = if offset.is_some() { &self.long_strings[..] } else { &[] };
        walk_again(value, offset.unwrap_or(0), known, visit).expect("a value is valid JSON");
    }

    pub fn fields(&self) -> impl Iterator<Item = (&[u8], Value<'_>)> {
        let kept = self.fields.iter().filter(|field| !field.is_removed);
        let kept = kept.map(|field| (field.name(&self.text), Value(&self.text[field.value.clone()])));
        kept.chain(self.added.iter().map(|added| (added.name(), added.value())))
    }

    /// Removes every spelling and repeat of a field.
    pub fn remove(&mut self, key: &str) {
        for field in &mut self.fields {
            field.is_removed |= field.name(&self.text) == key.as_bytes();
        }
        self.added.retain(|added| added.name() != key.as_bytes());
        self.is_changed = true;
        self.joined.take();
    }

    /// Sets a field to text that is one valid JSON value, with no space around it.
    pub fn set(&mut self, key: &str, json: &[u8]) {
        self.remove(key);
        let mut text = Vec::with_capacity(key.len() + json.len() + 4);
        text.push(b',');
        serde_json::to_writer(&mut text, key).expect("a string serialises");
        let colon = text.len();
        text.push(b':');
        text.extend_from_slice(json);
        let field = Field::new(&text, 1..colon, colon + 1..text.len());
        self.added.push(Added { text, field });
    }

    /// The object as slices, without the fields that are `unwanted`, and with `more`, which is `,"key":value` for each.
    #[inline]
    pub(super) fn slices<'a>(&'a self, unwanted: impl Fn(&[u8]) -> bool, more: &'a [u8]) -> SmallVec<[&'a [u8]; 8]> {
        let text = &self.text[..];
        let closing_brace = text.trim_ascii_end().len() - 1;
        let start = self.fields.first().map_or(closing_brace, |field| field.key.start);
        let end = self.fields.last().map_or(closing_brace, |field| field.value.end);

        let mut parts: SmallVec<[&[u8]; 8]> = smallvec![&text[..start]];
        for kept in self.fields.split(|field| field.is_removed || unwanted(field.name(text))) {
            if let (Some(first), Some(last)) = (kept.first(), kept.last()) {
                parts.extend((parts.len() > 1).then_some(&b","[..]));
                parts.push(&text[first.key.start..last.value.end]);
            }
        }
        let added = self.added.iter().filter(|added| !unwanted(added.name())).map(|added| &added.text[..]);
        for fields in added.chain([more]).filter(|fields| !fields.is_empty()) {
            parts.push(&fields[usize::from(parts.len() == 1)..]);
        }
        parts.push(&text[end..]);
        parts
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
            walk(text, children(visit)).expect("a value is valid JSON");
        }
    }

    /// Visits an array's items, or the value itself if it is no array. Runs of integers come as one item.
    pub fn for_each_item(self, mut visit: impl FnMut(Value<'a>)) {
        match self.inside_array() {
            Some(_) => walk(self.0, children(|_, span| visit(Self(&self.0[span])))).expect("a value is valid JSON"),
            None => visit(self),
        }
    }
}

/// Makes a walk visit only the keys and the whole values directly inside the outermost container.
#[inline(always)]
fn children(mut visit: impl FnMut(Token, Range<usize>)) -> impl FnMut(Token, Range<usize>, usize) {
    let mut opened = 0;
    #[inline(always)]
    move |token, span, depth| match token {
        _ if depth != 1 => {}
        Token::Open => opened = span.start,
        Token::Close => visit(token, opened..span.end),
        _ => visit(token, span),
    }
}

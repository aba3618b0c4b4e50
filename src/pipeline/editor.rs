//! Reads an answer's usage exactly, puts the public name in it, and takes out the usage that only we asked for.

use bytes::Bytes;

use super::meter::Meter;
use crate::engine::usage::Unasked;
use crate::json::{Edits, Object, Value};

/// An answer that needs none of this has no editor. One that is not JSON passes as it is.
pub struct Editor {
    pub meter: Meter,
    /// As JSON.
    public_name: Option<String>,
    unasked: Unasked,
    /// Whether the last event was dropped, so that the blank line which ends it must go too.
    is_dropping: bool,
}

impl Editor {
    pub fn new(meter: Meter, public_name: Option<&str>, unasked: Unasked) -> Self {
        let public_name = public_name.map(|name| serde_json::to_string(name).expect("text serialises"));
        Self { meter, public_name, unasked, is_dropping: false }
    }

    /// Edits an answer that is not streamed.
    pub fn whole(&mut self, body: Bytes) -> Bytes {
        if body.trim_ascii_start().starts_with(b"[") {
            self.meter.read_batch(&body);
            return body;
        }
        let Ok(answer) = Object::parse(body.clone()) else { return body };
        self.meter.read(&answer);
        let Some(model) = self.misnamed(&answer) else { return body };
        let mut edited = Vec::with_capacity(body.len() + 64);
        self.append(&mut edited, &body, Some(model));
        edited.into()
    }

    /// Edits whole lines of a stream.
    pub fn lines(&mut self, lines: &Bytes) -> Bytes {
        let mut edited = Vec::with_capacity(lines.len() + 32);
        let mut start = 0;
        for end in memchr::memchr_iter(b'\n', lines).map(|at| at + 1).chain([lines.len()]) {
            let line = &lines[std::mem::replace(&mut start, end)..end];
            if line.is_empty() || (std::mem::take(&mut self.is_dropping) && line.trim_ascii().is_empty()) {
                continue;
            }
            // Parsing would drop a byte-order mark, which within a stream is part of the data.
            let data = line.strip_prefix(b"data:").filter(|data| data.trim_ascii_start().starts_with(b"{"));
            match data.map(|data| Object::parse(lines.slice_ref(data))) {
                Some(Ok(event)) => self.event(&event, &mut edited),
                _ => edited.extend_from_slice(line),
            }
        }
        edited.into()
    }

    /// The event's text runs from after `data:` to the end of its line.
    fn event(&mut self, event: &Object, edited: &mut Vec<u8>) {
        let is_total = self.meter.read(event);
        if is_total && self.unasked.total {
            self.is_dropping = true;
            return;
        }
        edited.extend_from_slice(b"data:");
        let hides_usage = self.unasked.running && !is_total;
        let model = self.misnamed(event);
        for part in Edits::default().apply(event, |name| hides_usage && name == b"usage") {
            self.append(edited, part, model);
        }
    }

    /// The place where an answer or an event names its model, unless it has the public name already.
    fn misnamed<'a>(&self, document: &'a Object) -> Option<&'a [u8]> {
        let public_name = self.public_name.as_ref()?;
        let mut model = document.get("model");
        // The Responses API and Anthropic's messages wrap the answer in some of their events.
        if let Some(wrapped) = document.get("response").or_else(|| document.get("message")) {
            wrapped.for_each_field(|name, value| model = model.or((name == "model").then_some(value)));
        }
        model.map(Value::text).filter(|text| text.starts_with(b"\"") && *text != public_name.as_bytes())
    }

    /// Appends `part`, with the public name for `model` if that lies within it.
    fn append(&self, edited: &mut Vec<u8>, part: &[u8], model: Option<&[u8]>) {
        let offset = model.and_then(|model| part.element_offset(&model[0]).map(|at| (at, model.len())));
        let Some(((at, length), public_name)) = offset.zip(self.public_name.as_ref()) else {
            return edited.extend_from_slice(part);
        };
        for piece in [&part[..at], public_name.as_bytes(), &part[at + length..]] {
            edited.extend_from_slice(piece);
        }
    }
}

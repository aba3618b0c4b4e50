//! Picks a few facts out of an answer as it passes, however it is cut into chunks, and without parsing it.

use std::sync::LazyLock;

use http::StatusCode;
use memchr::memmem::{self, Finder};

use crate::observe::Usage;
use crate::request::Kind;

/// Longer than any key with its number.
const SEAM: usize = 64;
/// The engines put a response's id first.
const ID_WITHIN: usize = 4096;

/// An error that a worker has reported within its stream.
#[derive(Clone, Copy)]
pub enum StreamError {
    Coded(u16),
    /// The engines send these for their own faults and for the request's alike.
    Uncoded,
}

impl StreamError {
    pub fn status(self) -> Option<StatusCode> {
        match self {
            Self::Coded(code) => StatusCode::from_u16(code).ok(),
            Self::Uncoded => None,
        }
    }
}

pub struct ResponseInspector {
    kind: Kind,
    is_stream: bool,
    usage: Usage,
    /// Whether a token has come, as opposed to the events that some routes send before prefill.
    pub has_token: bool,
    /// Whether to look for `[DONE]`, which has not come yet.
    pub awaits_done: bool,
    pub error: Option<StreamError>,
    /// A response's id, which is found once.
    pub id: Option<String>,
    /// The last two bytes, line ends apart from `\r`.
    ending: [u8; 2],
    /// The end of the last chunk, if that was within a line.
    tail: Vec<u8>,
    /// The answer's start, while an id is being looked for.
    start: Option<Vec<u8>>,
}

impl ResponseInspector {
    /// `[DONE]` matters only where the framing cannot tell a cut from the end.
    pub fn new(kind: Kind, is_stream: bool, ends_by_closing: bool) -> Self {
        Self {
            kind,
            is_stream,
            usage: Usage::default(),
            has_token: !(is_stream && matches!(kind, Kind::Responses | Kind::Messages)),
            awaits_done: is_stream && ends_by_closing && matches!(kind, Kind::Chat | Kind::Completion | Kind::Generate),
            error: None,
            id: None,
            ending: *b"\n\n",
            tail: Vec::new(),
            start: (kind == Kind::Responses).then(Vec::new),
        }
    }

    pub fn usage(&self) -> Usage {
        if self.kind == Kind::Utility {
            // These counts are of work done earlier, or never.
            return Usage::default();
        }
        // Anthropic's count of input leaves out what was cached.
        let also_cached = if self.kind == Kind::Messages { self.usage.cached.unwrap_or(0) } else { 0 };
        Usage { prompt: self.usage.prompt.map(|tokens| tokens.saturating_add(also_cached)), ..self.usage }
    }

    pub fn is_between_events(&self) -> bool {
        self.ending == *b"\n\n"
    }

    pub fn observe(&mut self, chunk: &[u8]) {
        let mut seam = std::mem::take(&mut self.tail);
        if !seam.is_empty() {
            seam.extend_from_slice(&chunk[..chunk.len().min(SEAM)]);
            self.search(&seam);
        }
        self.search(chunk);
        if !chunk.ends_with(b"\n") {
            let latest = if chunk.len() < SEAM && !seam.is_empty() { &seam } else { chunk };
            self.tail = latest[latest.len().saturating_sub(SEAM)..].to_vec();
        }
        for byte in chunk[chunk.len().saturating_sub(4)..].iter().filter(|byte| **byte != b'\r') {
            self.ending = [self.ending[1], *byte];
        }
        self.id = self.response_id(chunk);
    }

    fn search(&mut self, text: &[u8]) {
        // Within a string the quote would be escaped, so the model's own words never match.
        static COUNT: LazyLock<Finder> = LazyLock::new(|| Finder::new(b"_tokens\""));
        for at in COUNT.find_iter(text) {
            let Some(quote) = text[..at].iter().rposition(|byte| *byte == b'"') else { continue };
            let count = match &text[quote + 1..at] {
                b"prompt" | b"input" => &mut self.usage.prompt,
                b"completion" | b"output" => &mut self.usage.output,
                b"cached" | b"cache_read_input" => &mut self.usage.cached,
                _ => continue,
            };
            *count = number_after_colon(&text[at + COUNT.needle().len()..]).or(*count);
        }
        if self.is_stream {
            self.search_events(text);
        }
    }

    /// The model's own words never end a line.
    fn search_events(&mut self, text: &[u8]) {
        let has_line_with =
            |end: &str| memmem::find_iter(text, end).any(|at| matches!(text.get(at + end.len()), Some(b'\n' | b'\r')));
        static ERROR: LazyLock<Finder> = LazyLock::new(|| Finder::new(b"data: {\"error\""));
        if let Some(event) = ERROR.find(text).map(|at| &text[at..]) {
            let code = memmem::find(event, b"\"code\"").and_then(|at| number_after_colon(&event[at + 6..]));
            let code = code.filter(|code| (400..600).contains(code));
            self.error = Some(code.map_or(StreamError::Uncoded, |code| StreamError::Coded(code as u16)));
        } else if matches!(self.kind, Kind::Responses | Kind::Messages)
            && ["event: error", "event: response.failed"].into_iter().any(has_line_with)
        {
            self.error = Some(StreamError::Uncoded);
        }
        self.has_token = self.has_token || memmem::find(text, b"delta").is_some();
        self.awaits_done = self.awaits_done && !has_line_with("[DONE]");
    }

    fn response_id(&mut self, chunk: &[u8]) -> Option<String> {
        let start = self.start.as_mut()?;
        start.extend_from_slice(&chunk[..chunk.len().min(ID_WITHIN - start.len())]);
        let value = after_colon(&start[memmem::find(start, b"\"id\"")? + 4..])?.strip_prefix(b"\"")?;
        let id = String::from_utf8_lossy(&value[..memchr::memchr(b'"', value)?]).into_owned();
        self.start = None;
        Some(id)
    }
}

fn number_after_colon(text: &[u8]) -> Option<u64> {
    let digits = after_colon(text)?.iter().map_while(|byte| char::from(*byte).to_digit(10)).take(15).map(u64::from);
    digits.reduce(|number, digit| number * 10 + digit)
}

fn after_colon(text: &[u8]) -> Option<&[u8]> {
    Some(text.trim_ascii_start().strip_prefix(b":")?.trim_ascii_start())
}

#[cfg(test)]
mod tests {
    use bytes::BytesMut;

    use super::*;
    use crate::upstream::Framing;

    const EVENTS: &str = concat!(
        "data:{\"response\":{\"id\" : \"resp_1\",\"max_output_tokens\":5}}\r\n\r\n",
        "data: {\"delta\":\"é🙂 \\\"output_tokens\\\":6\",\"usage\":{\"output_tokens\":1000}}\n\n",
        "data: {\"input_tokens\": 1234,\"details\":{\"cached_tokens\":56},\"output_tokens\":789}\r\n\r\n",
    );

    fn cut<'a>(mut rest: &'a [u8], random: &mut fastrand::Rng) -> Vec<&'a [u8]> {
        let longest = 1 << random.usize(1..9);
        let chunks = std::iter::from_fn(|| rest.split_off(..random.usize(1..longest).min(rest.len())));
        chunks.take_while(|chunk| !chunk.is_empty()).collect()
    }

    #[test]
    fn any_cutting_into_chunks_and_reads_gives_the_same_bytes_and_facts() {
        for seed in 0..3000 {
            let random = &mut fastrand::Rng::with_seed(seed);
            let mut wire = Vec::new();
            for chunk in cut(EVENTS.as_bytes(), random).into_iter().chain([&[][..]]) {
                wire.extend([format!("{:x}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat());
            }
            let (mut framing, mut buffer) = (Framing::ChunkSize, BytesMut::new());
            let (mut inspector, mut body, mut ids) =
                (ResponseInspector::new(Kind::Responses, true, false), Vec::new(), Vec::new());
            for read in cut(&wire, random) {
                buffer.extend_from_slice(read);
                let chunk = framing.decode(&mut buffer).unwrap();
                inspector.observe(&chunk);
                ids.extend(inspector.id.take());
                body.extend(chunk);
                assert_eq!(inspector.has_token, memmem::find(&body, b"delta").is_some(), "seed {seed}");
            }
            let usage = Usage { prompt: Some(1234), cached: Some(56), output: Some(789) };
            assert_eq!(
                (framing, &body[..], inspector.usage()),
                (Framing::DONE, EVENTS.as_bytes(), usage),
                "seed {seed}"
            );
            assert!(ids == ["resp_1"] && inspector.is_between_events(), "seed {seed}");
        }
    }
}

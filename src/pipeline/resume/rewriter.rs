//! Makes one answer of the streams of several workers. It does no I/O: chunks go in, and whole events come out.
//!
//! A continuation starts at a point at or before the end of what the client has. It is joined once its prompt has
//! shown that it took the prefix, and it has repeated whatever lies between. Until then nothing of it comes out.

use bytes::{Bytes, BytesMut};

use super::event::{self, Counts, Event};
use super::transcript::{Point, Transcript};
use crate::engine::resume::{self, Dialect, Terms};
use crate::observe::Usage;
use crate::pipeline::preamble;
use crate::request::{Kind, Request};

/// An event that is longer than this breaks its stream.
const MAX_EVENT: usize = 64 << 20;

/// Why a worker's stream is of no further use.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Break {
    /// The worker has failed, in these words.
    Failed(&'static str),
    /// The continuation does not follow from what the client has.
    Misfit,
}

#[derive(Clone)]
pub struct Rewriter {
    terms: Terms,
    transcript: Transcript,
    leg: Leg,
    /// False once the answer has a part that cannot be continued. Nothing more is recorded then.
    is_recording: bool,
    /// Whether each event of `/generate` repeats the text so far, once a second has shown it.
    is_cumulative: Option<bool>,
}

/// One worker's part of the answer.
#[derive(Clone)]
struct Leg {
    dialect: Dialect,
    /// Where it starts, and where it has got to.
    base: Point,
    reached: Point,
    base_reasoning: u64,
    is_continuation: bool,
    has_shown_prefix: bool,
    is_joined: bool,
    is_done: bool,
    broken: Option<Break>,
    /// What has come of the next event, of which this much has no blank line.
    unfinished: BytesMut,
    searched: usize,
    /// Everything from a tool call or the finish on, which is kept back until the end so that it can be redone.
    held: Option<Vec<u8>>,
    output: Vec<u8>,
}

impl Leg {
    fn first(dialect: Dialect) -> Self {
        Self {
            dialect,
            base: Point::default(),
            reached: Point::default(),
            base_reasoning: 0,
            is_continuation: false,
            has_shown_prefix: true,
            is_joined: true,
            is_done: false,
            broken: None,
            unfinished: BytesMut::new(),
            searched: 0,
            held: None,
            output: Vec::new(),
        }
    }

    fn next_event(&mut self) -> Option<BytesMut> {
        let rest = &self.unfinished[self.searched..];
        let end = memchr::memchr_iter(b'\n', rest).find_map(|at| match rest[at + 1..] {
            [b'\n', ..] => Some(at + 2),
            [b'\r', b'\n', ..] => Some(at + 3),
            _ => None,
        });
        let Some(end) = end else {
            self.searched = self.unfinished.len().saturating_sub(2);
            return None;
        };
        Some(self.unfinished.split_to(std::mem::take(&mut self.searched) + end))
    }

    fn emit(&mut self, event: &[u8]) {
        self.held.as_mut().unwrap_or(&mut self.output).extend_from_slice(event);
    }

    fn release(&mut self) {
        self.output.extend(self.held.take().unwrap_or_default());
    }
}

/// Following a stream.
impl Rewriter {
    pub fn new(terms: Terms, dialect: Dialect) -> Self {
        let (transcript, leg) = (Transcript::default(), Leg::first(dialect));
        Self { terms, transcript, leg, is_recording: true, is_cumulative: None }
    }

    /// Names the kind of server that the leg is sent to.
    pub fn set_dialect(&mut self, dialect: Dialect) {
        self.leg.dialect = dialect;
    }

    pub fn push(&mut self, chunk: &[u8]) {
        self.leg.unfinished.extend_from_slice(chunk);
        while self.leg.broken.is_none()
            && let Some(raw) = self.leg.next_event()
        {
            self.leg.broken = self.take_in(&raw).err();
        }
        if self.leg.unfinished.len() > MAX_EVENT {
            self.leg.broken = Some(Break::Failed("it sent an event of over 64 MiB"));
        }
    }

    /// The worker has ended its stream. If its framing `shows_cuts`, the answer is whole even without `[DONE]`.
    pub fn end(&mut self, shows_cuts: bool) {
        if !self.leg.unfinished.is_empty() && (shows_cuts || self.leg.unfinished.trim_ascii_end().ends_with(b"[DONE]"))
        {
            self.push(b"\n\n");
        }
        match self.leg.broken {
            None if self.leg.is_done || (shows_cuts && self.leg.is_joined) => self.leg.release(),
            None => self.leg.broken = Some(Break::Failed("it closed the stream before the end")),
            Some(_) => {}
        }
    }

    /// The whole events that the client is to get next.
    pub fn take_output(&mut self) -> Bytes {
        if self.has_output() { std::mem::take(&mut self.leg.output).into() } else { Bytes::new() }
    }

    pub fn has_output(&self) -> bool {
        self.leg.is_joined && !self.leg.output.is_empty()
    }

    pub fn broken(&self) -> Option<Break> {
        self.leg.broken
    }

    pub fn is_joined(&self) -> bool {
        self.leg.is_joined
    }

    pub fn size(&self) -> usize {
        self.transcript.size() + self.leg.held.as_ref().map_or(0, Vec::len)
    }

    pub fn usage(&self) -> Usage {
        let Counts { prompt, cached, output, .. } = self.transcript.counts;
        Usage { prompt, cached, output }
    }

    /// Lets the rest of the stream pass without keeping anything back.
    pub fn stop_recording(&mut self) {
        self.is_recording = false;
        self.transcript.marks = Vec::new();
        self.leg.release();
    }

    fn take_in(&mut self, raw: &[u8]) -> Result<(), Break> {
        let mut lines = raw.split(|byte| *byte == b'\n').filter_map(|line| line.strip_prefix(b"data:"));
        let Some(data) = lines.next().map(<[u8]>::trim_ascii) else {
            if self.leg.is_joined {
                self.leg.emit(raw);
            }
            return Ok(());
        };
        let event = Event::parse(self.terms.kind, data).filter(|_| lines.next().is_none());
        let Some(mut event) = event else {
            self.leg.is_done |= data == b"[DONE]" && self.leg.is_joined;
            return self.pass_unread(raw);
        };
        let status = event.may_be_error().then(|| preamble::error_in(data, self.terms.kind)).flatten();
        if status.is_some() || event.is_abort() {
            if self.is_resumable() && status.is_none_or(|status| status.is_server_error()) {
                return Err(Break::Failed("it reported an error within its stream"));
            }
            if !event.is_abort() {
                return self.pass_unread(raw);
            }
        }
        if self.rewrite(&mut event)? {
            self.leg.emit(event.edited().as_ref().map_or(raw, String::as_bytes));
        }
        Ok(())
    }

    fn pass_unread(&mut self, raw: &[u8]) -> Result<(), Break> {
        self.lose_track()?;
        self.leg.emit(raw);
        Ok(())
    }

    /// The answer has something that cannot be continued, or followed from.
    fn lose_track(&mut self) -> Result<(), Break> {
        if !self.leg.is_joined {
            return Err(Break::Misfit);
        }
        self.stop_recording();
        Ok(())
    }

    /// Records an event and makes it part of the one answer. Returns false if the client is not to get it.
    fn rewrite(&mut self, event: &mut Event) -> Result<bool, Break> {
        let (own, ids) = (event.counts(), event.ids());
        let delta = self.delta(event, own, ids.as_deref())?;
        let is_closing = event.has_tool_call() || event.is_finish();
        let has_substance = is_closing || !delta.is_empty() || event.reasoning().is_some();
        if !self.leg.has_shown_prefix && (own.prompt.is_some() || has_substance) {
            self.check_prefix(own.prompt)?;
        }
        if event.has_unknown_part() || (event.reasoning().is_some() && !self.transcript.text.is_empty()) {
            self.lose_track()?;
        }
        // Some releases of llama.cpp send the prefix back with the first token.
        let prefix = &self.transcript.text[..self.leg.base.bytes];
        let may_echo = self.leg.dialect == Dialect::LlamaCpp && !self.leg.is_joined && !prefix.is_empty();
        if may_echo && delta.len() > prefix.len() && delta.starts_with(prefix) {
            return Err(Break::Misfit);
        }

        self.count(own, ids.as_deref(), !delta.is_empty());
        let fresh = self.skip_overlap(&delta)?;
        let fresh_ids = self.skip_known_ids(ids.as_deref())?;
        let has_caught_up = self.leg.reached.bytes >= self.transcript.text.len();
        let splits_event = !fresh.is_empty() && fresh.len() < delta.len();
        let is_form_unknown = self.terms.kind == Kind::Generate && self.is_cumulative.is_none();
        if (is_closing && !has_caught_up) || (splits_event && is_form_unknown) {
            return Err(Break::Misfit);
        }
        self.leg.is_joined |= has_substance && has_caught_up;
        if is_closing && self.is_resumable() {
            self.leg.held.get_or_insert_default();
        }

        let is_news = is_closing || !fresh.is_empty() || event.reasoning().is_some() || event.is_usage();
        let is_wanted = is_news
            || !self.leg.is_continuation
            || (event.has_role() && !self.transcript.has_role)
            || (self.leg.is_joined && self.terms.kind == Kind::Generate && !fresh_ids.is_empty());
        if self.leg.is_continuation {
            self.disguise(event, fresh, fresh_ids, ids.as_deref());
        }
        if self.is_recording && self.leg.held.is_none() {
            self.record(event, fresh, fresh_ids, !delta.is_empty());
        }
        Ok(self.strip(event) && is_wanted)
    }

    /// The text that an event adds to its leg.
    fn delta(&mut self, event: &Event, own: Counts, ids: Option<&[u64]>) -> Result<String, Break> {
        let said = event.text();
        let so_far = self.transcript.text.get(self.leg.base.bytes..self.leg.reached.bytes);
        let is_followed = self.terms.kind == Kind::Generate && self.is_recording;
        let Some(so_far) = so_far.filter(|so_far| is_followed && !so_far.is_empty()) else { return Ok(said.into()) };
        let rest = said.strip_prefix(so_far);
        let has_all_ids = ids.map(|ids| Some(ids.len() as u64) == own.output);
        let is_cumulative = *self.is_cumulative.get_or_insert(has_all_ids.unwrap_or(rest.is_some()));
        match rest {
            Some(rest) if is_cumulative => Ok(rest.into()),
            // The last event may have lost a stop string.
            None if is_cumulative && event.is_finish() => Ok(String::new()),
            None if !is_cumulative => Ok(said.into()),
            // Some older releases repeat the text but not the ids, which looks like a token that is said twice.
            Some(_) | None => self.lose_track().map(|()| said.into()),
        }
    }

    /// Holds the continuation's prompt against the first. A template that trims the prefix, leaves out its reasoning
    /// or closes it shows in the count, whereas tokenising it anew changes little.
    fn check_prefix(&mut self, prompt: Option<u64>) -> Result<(), Break> {
        self.leg.has_shown_prefix = true;
        let Some((prompt, first)) = prompt.zip(self.transcript.counts.prompt) else {
            return if self.terms.kind == Kind::Chat { Err(Break::Misfit) } else { Ok(()) };
        };
        let (carried, Point { bytes, tokens }) = (prompt.saturating_sub(first), self.leg.base);
        let prefix = &self.transcript.text[..bytes];
        let has_loose_edge = prefix.ends_with(char::is_whitespace)
            || (prefix.starts_with(char::is_whitespace) && self.leg.dialect.may_trim(self.terms.kind));
        let least = if has_loose_edge { tokens } else { (tokens - tokens.div_ceil(32)).max(1) };
        if (least..=tokens + tokens.div_ceil(256)).contains(&carried) { Ok(()) } else { Err(Break::Misfit) }
    }

    /// Where a server does not count, an event with text is taken for a token.
    fn count(&mut self, own: Counts, ids: Option<&[u64]>, has_text: bool) {
        let (leg, counts) = (&mut self.leg, &mut self.transcript.counts);
        let guess = leg.reached.tokens + ids.map_or(has_text.into(), |ids| ids.len() as u64);
        leg.reached.tokens = own.output.map_or(guess, |output| leg.base.tokens + output);
        counts.prompt = counts.prompt.or(own.prompt.map(|prompt| prompt.saturating_sub(leg.base.tokens)));
        counts.cached = counts.cached.or(own.cached.min(counts.prompt));
        counts.output = own.output.map(|_| leg.reached.tokens).or(counts.output);
        counts.reasoning = own.reasoning.map(|reasoning| leg.base_reasoning + reasoning).or(counts.reasoning);
    }

    /// The part of `delta` that the client does not have yet. The rest must be what it has.
    fn skip_overlap<'a>(&mut self, delta: &'a str) -> Result<&'a str, Break> {
        let known = self.transcript.text.get(self.leg.reached.bytes..).unwrap_or_default();
        self.leg.reached.bytes += delta.len();
        match delta.strip_prefix(known) {
            Some(fresh) => Ok(fresh),
            None if known.starts_with(delta) => Ok(""),
            None => Err(Break::Misfit),
        }
    }

    /// The same for an event's ids, which end at the token that the leg has reached.
    fn skip_known_ids<'a>(&mut self, ids: Option<&'a [u64]>) -> Result<&'a [u64], Break> {
        let Some(ids) = ids else { return Ok(&[]) };
        if !self.is_recording || self.leg.held.is_some() {
            return Ok(ids);
        }
        let start = (self.leg.reached.tokens as usize).checked_sub(ids.len());
        match start.and_then(|start| self.transcript.ids.get(start..)) {
            Some(known) if ids.starts_with(known) => Ok(&ids[known.len()..]),
            Some(known) if known.starts_with(ids) => Ok(&[]),
            _ => self.lose_track().map(|()| ids),
        }
    }

    /// Makes a continuation's event look as if the first worker had sent it.
    fn disguise(&self, event: &mut Event, fresh: &str, fresh_ids: &[u64], ids: Option<&[u64]>) {
        let Transcript { identity, counts, text, has_role, .. } = &self.transcript;
        if let Some(identity) = identity {
            event.set_identity(identity);
        }
        if *has_role {
            event.remove("/choices/0/delta", "role");
        }
        event.set_counts(*counts);
        if self.is_cumulative == Some(true) {
            event.set_text(&[&text[..self.leg.base.bytes], event.text()].concat());
            let earlier = self.transcript.ids.get(..self.leg.base.tokens as usize).unwrap_or_default();
            event.set_ids(&[earlier, ids.unwrap_or_default()].concat());
        } else {
            event.set_text(fresh);
            event.set_ids(fresh_ids);
        }
    }

    fn record(&mut self, event: &Event, fresh: &str, fresh_ids: &[u64], has_text: bool) {
        let transcript = &mut self.transcript;
        transcript.identity.get_or_insert_with(|| event.identity());
        transcript.has_role |= event.has_role();
        transcript.text += fresh;
        transcript.ids.extend(fresh_ids);
        if let Some((field, text)) = event.reasoning() {
            transcript.reasoning.get_or_insert((field, String::new())).1 += text;
        }
        if let Some(ids) = event.prompt_ids().filter(|_| !self.leg.is_continuation) {
            transcript.prompt_ids = ids;
        }
        if has_text {
            transcript.marks.push((self.leg.reached, self.leg.dialect.withheld_chars(&self.terms)));
        }
    }

    /// Takes out what only the gateway asked for. Returns false if that leaves nothing.
    fn strip(&self, event: &mut Event) -> bool {
        match self.leg.dialect {
            Dialect::Vllm | Dialect::Sglang if event.is_usage() => return self.terms.wants_usage,
            Dialect::Vllm | Dialect::Sglang if !self.terms.wants_running_usage => event.remove("", "usage"),
            Dialect::LlamaCpp if !(self.terms.wants_timings || event.is_finish() || event.is_usage()) => {
                event.remove("", "timings");
            }
            Dialect::Vllm | Dialect::Sglang | Dialect::LlamaCpp | Dialect::Unknown => {}
        }
        if self.leg.dialect.is_asked_for_ids(self.terms.kind) {
            event.remove("/choices/0", "token_ids");
            event.remove("/choices/0", "prompt_token_ids");
        }
        true
    }
}

/// Going on after a break.
impl Rewriter {
    /// Reasoning can be carried only once it is over, which the first text shows.
    pub fn is_resumable(&self) -> bool {
        let Transcript { reasoning, text, .. } = &self.transcript;
        self.is_recording && (reasoning.is_none() || !text.trim_start().is_empty())
    }

    /// The rest of an answer that needs no more tokens: one that has ended, or has reached its limit.
    pub fn conclusion(&self) -> Option<Bytes> {
        if self.leg.is_done {
            return Some(Bytes::new());
        }
        let Transcript { marks, counts, identity, .. } = &self.transcript;
        let (last, 0) = marks.last()? else { return None };
        let is_full = last.tokens >= self.terms.limit(self.leg.dialect)? && self.terms.kind != Kind::Generate;
        let counts = Counts { output: Some(last.tokens), ..*counts };
        let can_count = !self.terms.wants_usage || counts.prompt.is_some();
        let ending = event::ending(self.terms.kind, identity.as_ref()?, self.terms.wants_usage.then_some(counts));
        (is_full && can_count).then(|| ending.into())
    }

    /// The points to try, best first. Starting over works for any answer that comes out the same again.
    pub fn points(&self) -> Vec<Point> {
        let is_verifiable = match self.terms.kind {
            Kind::Chat => self.transcript.counts.prompt.is_some() && !self.terms.forces_call,
            Kind::Generate => self.is_cumulative.is_some(),
            _ => true,
        };
        let last = self.transcript.last_points(&self.terms, self.leg.dialect).into_iter().flatten();
        let start = self.transcript.reasoning.is_none().then_some(Point::default());
        let mut points = Vec::from_iter(last.filter(|_| is_verifiable).chain(start));
        points.dedup();
        // A sampled answer may repeat the overlap at a second try.
        if !self.terms.is_greedy
            && let Some(at) = points.iter().position(|point| point.bytes < self.transcript.text.len())
        {
            points.insert(at, points[at]);
        }
        points.retain(|_| self.is_resumable());
        points
    }

    /// The body that asks for the answer to `request` from `point` on, and the rewriter for that stream.
    pub fn continued(&self, request: &Request, point: Point) -> Option<(Bytes, Self)> {
        let dialect = self.leg.dialect;
        let body = if point.tokens == 0 {
            request.body.text().clone()
        } else {
            let prefix = self.transcript.prefix(point, self.transcript.goes_by_ids(&self.terms, dialect));
            resume::continuation(request, &prefix, self.terms.limit(dialect))?.into()
        };
        let mut transcript = self.transcript.clone();
        transcript.marks.retain(|(mark, _)| mark.tokens <= point.tokens);
        let leg = Leg {
            base: point,
            reached: point,
            base_reasoning: transcript.counts.reasoning.filter(|_| point.tokens > 0).unwrap_or(0),
            is_continuation: true,
            has_shown_prefix: point.tokens == 0,
            is_joined: false,
            ..Leg::first(dialect)
        };
        Some((body, Self { terms: self.terms.clone(), transcript, leg, ..*self }))
    }

    pub fn terms(&self) -> &Terms {
        &self.terms
    }

    /// Whether the leg's request has part of the answer in it.
    pub fn has_prefix(&self) -> bool {
        self.leg.base.tokens > 0
    }

    /// The tokens that this leg's worker has generated.
    pub fn leg_tokens(&self) -> u64 {
        self.leg.reached.tokens - self.leg.base.tokens
    }
}

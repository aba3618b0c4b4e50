//! What the client has had of an answer, and the points in it from which a worker could go on.

use serde_json::Value;

use super::event::Counts;
use crate::engine::resume::{Dialect, Prefix, Terms};

/// A place between two tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Point {
    pub bytes: usize,
    pub tokens: u64,
}

#[derive(Clone, Default)]
pub struct Transcript {
    pub text: String,
    /// The name of its field, and its text.
    pub reasoning: Option<(&'static str, String)>,
    /// Where each event's text ended, and the characters by which that trailed its tokens.
    pub marks: Vec<(Point, usize)>,
    /// The answer's token ids and the prompt's, where the workers have told them.
    pub ids: Vec<u64>,
    pub prompt_ids: Vec<u64>,
    /// For the whole answer, with the prompt as the client sent it. `output` is missing if the workers do not count.
    pub counts: Counts,
    pub identity: Option<Value>,
    pub has_role: bool,
}

impl Transcript {
    pub fn size(&self) -> usize {
        self.text.len()
            + self.reasoning.as_ref().map_or(0, |(_, text)| text.len())
            + size_of_val(&self.marks[..])
            + size_of_val(&self.ids[..])
            + size_of_val(&self.prompt_ids[..])
    }

    /// Whether a continuation goes by ids. The text that is withheld for stop strings has no ids of its own.
    pub fn goes_by_ids(&self, terms: &Terms, dialect: Dialect) -> bool {
        (terms.has_prompt_ids || !self.prompt_ids.is_empty()) && dialect.withheld_chars(terms) == 0
    }

    /// The last point that will do, and the last that also follows no white space, which a template may trim and a
    /// tokenizer may join otherwise.
    pub fn last_points(&self, terms: &Terms, dialect: Dialect) -> [Option<Point>; 2] {
        let by_ids = self.goes_by_ids(terms, dialect);
        if terms.has_prompt_ids && !by_ids {
            return [None; 2];
        }
        let limit = terms.limit(dialect);
        let will_do = |point: &Point| {
            let text = &self.text[..point.bytes];
            let is_whole = !dialect.splits_characters() || text.ends_with(|c: char| c.is_ascii_graphic());
            limit.is_none_or(|limit| point.tokens < limit)
                && point.tokens > 0
                && (!by_ids || (is_whole && point.tokens <= self.ids.len() as u64))
                && !terms.stops.iter().any(|stop| ends_in_start_of(text, stop))
        };
        let mut points = self.marks.iter().rev().filter_map(|mark| self.point_of(mark)).filter(will_do).peekable();
        let last = points.peek().copied();
        [last, points.find(|point| !self.text[..point.bytes].ends_with(char::is_whitespace))]
    }

    /// `None` if the mark's tokens reach beyond what the client has.
    fn point_of(&self, (mark, withheld): &(Point, usize)) -> Option<Point> {
        let rest = &self.text[mark.bytes..];
        let ahead = rest.char_indices().map(|(at, _)| at).chain([rest.len()]).nth(*withheld)?;
        Some(Point { bytes: mark.bytes + ahead, ..*mark })
    }

    pub fn prefix(&self, point: Point, by_ids: bool) -> Prefix<'_> {
        Prefix {
            text: &self.text[..point.bytes],
            reasoning: self.reasoning.as_ref().map(|(field, text)| (*field, text.as_str())),
            tokens: point.tokens,
            ids: self.ids.get(..point.tokens as usize).filter(|_| by_ids),
            prompt_ids: &self.prompt_ids,
        }
    }
}

/// A worker looks for stop strings only in its own output, so it would miss one that began in the prefix.
fn ends_in_start_of(text: &str, stop: &str) -> bool {
    stop.char_indices().skip(1).any(|(at, _)| text.ends_with(&stop[..at]))
}

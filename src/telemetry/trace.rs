//! W3C trace context.

use pingora::http::RequestHeader;
use serde::{Serialize, Serializer};

use super::Destinations;

const TRACEPARENT: &str = "traceparent";

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Trace {
    pub(super) id: u128,
    /// The client's span.
    pub(super) parent: Option<u64>,
    /// The gateway's, if it exports one.
    pub(super) span: Option<u64>,
}

impl Trace {
    /// Continues the client's trace. Given a collector, it starts one if there is none, and edits `head` so that the
    /// worker's spans hang from the gateway's.
    pub fn join(head: &mut RequestHeader, destinations: &Destinations) -> Option<Self> {
        let sent = head.headers.get(TRACEPARENT).and_then(|value| Self::parse(value.to_str().ok()?));
        let (mut trace, is_sampled) = match (sent, &destinations.collector) {
            (Some((trace, true)), Some(_)) => (trace, true),
            (None, Some(collector)) => {
                head.remove_header("tracestate");
                (Self { id: fastrand::u128(1..), parent: None, span: None }, fastrand::f64() < collector.sample)
            }
            _ => return sent.map(|(trace, _)| trace),
        };
        let span = fastrand::u64(1..);
        trace.span = is_sampled.then_some(span);
        let value = format!("00-{:032x}-{span:016x}-{:02x}", trace.id, u8::from(is_sampled));
        head.insert_header(TRACEPARENT, value).expect("hex digits and dashes");
        Some(trace)
    }

    /// Also says whether the client samples it.
    fn parse(traceparent: &str) -> Option<(Self, bool)> {
        let mut fields = traceparent.split('-');
        let mut hex = |digits| {
            let is_lower_hex = |field: &&str| field.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
            u128::from_str_radix(fields.next().filter(|field| field.len() == digits).filter(is_lower_hex)?, 16).ok()
        };
        let (version, id, parent, flags) = (hex(2)?, hex(32)?, hex(16)? as u64, hex(2)?);
        // Later versions may add fields.
        let is_valid = version != 0xff && id != 0 && parent != 0 && (version > 0 || fields.next().is_none());
        is_valid.then_some((Self { id, parent: Some(parent), span: None }, flags & 1 == 1))
    }
}

/// As its id.
impl Serialize for Trace {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{:032x}", self.id))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_well_formed_traceparent_is_followed() {
        let (id, span) = (format!("{:032x}", 0xabc), format!("{:016x}", 0xdef));
        let trace = Trace { id: 0xabc, parent: Some(0xdef), span: None };
        assert_eq!(Trace::parse(&format!("00-{id}-{span}-03")), Some((trace, true)));
        assert_eq!(Trace::parse(&format!("01-{id}-{span}-00-more")), Some((trace, false)));
        for bad in [
            format!("00-{id}-{span}-01-more"),
            format!("ff-{id}-{span}-01"),
            format!("00-{}-{span}-01", id.to_uppercase()),
            format!("00-{:032}-{span}-01", 0),
            format!("00-{id}-{:016}-01", 0),
            format!("00-{id}-{span}-+1"),
            format!("00-{span}-{id}-01"),
            String::new(),
        ] {
            assert_eq!(Trace::parse(&bad), None, "{bad}");
        }
    }
}

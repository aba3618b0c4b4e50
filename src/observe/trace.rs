//! W3C trace context.

use std::fmt;

use pingora::http::RequestHeader;
use serde::{Serialize, Serializer};

const TRACEPARENT: &str = "traceparent";
/// The flags that the standard defines. Any other is not passed on.
const SAMPLED: u8 = 1;
const RANDOM_ID: u8 = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Trace {
    pub(super) id: u128,
    /// The client's span.
    pub(super) parent: Option<u64>,
    /// The gateway's, if it exports one.
    pub(super) span: Option<u64>,
}

impl Trace {
    /// Continues the client's trace. Given a collector's `sample`, it starts one if there is none, and edits `head` so
    /// that the worker's spans hang from the gateway's.
    pub fn join(head: &mut RequestHeader, sample: Option<f64>) -> Option<Self> {
        let sent = match &Vec::from_iter(head.headers.get_all(TRACEPARENT))[..] {
            [only] => only.to_str().ok().and_then(Self::parse),
            _ => None,
        };
        let (mut trace, flags) = match (sent, sample) {
            (Some((trace, flags)), Some(_)) if flags & SAMPLED != 0 => (trace, flags & (SAMPLED | RANDOM_ID)),
            (None, Some(sample)) => {
                head.remove_header("tracestate");
                let flags = if fastrand::f64() < sample { SAMPLED } else { 0 };
                (Self { id: fastrand::u128(1..), parent: None, span: None }, flags)
            }
            _ => return sent.map(|(trace, _)| trace),
        };
        let span = fastrand::u64(1..);
        trace.span = (flags & SAMPLED != 0).then_some(span);
        let value = format!("00-{:032x}-{span:016x}-{flags:02x}", trace.id);
        head.insert_header(TRACEPARENT, value).expect("hex digits and dashes");
        Some(trace)
    }

    /// Also gives its flags.
    fn parse(traceparent: &str) -> Option<(Self, u8)> {
        let mut fields = traceparent.split('-');
        let mut hex = |digits| {
            let is_lower_hex = |field: &&str| field.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
            u128::from_str_radix(fields.next().filter(|field| field.len() == digits).filter(is_lower_hex)?, 16).ok()
        };
        let (version, id, parent, flags) = (hex(2)?, hex(32)?, hex(16)? as u64, hex(2)?);
        // Later versions may add fields.
        let is_valid = version != 0xff && id != 0 && parent != 0 && (version > 0 || fields.next().is_none());
        is_valid.then_some((Self { id, parent: Some(parent), span: None }, flags as u8))
    }
}

/// As its id.
impl fmt::Display for Trace {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:032x}", self.id)
    }
}

impl Serialize for Trace {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_well_formed_traceparent_is_followed() {
        let (id, span) = (format!("{:032x}", 0xabc), format!("{:016x}", 0xdef));
        let trace = Trace { id: 0xabc, parent: Some(0xdef), span: None };
        assert_eq!(Trace::parse(&format!("00-{id}-{span}-03")), Some((trace, 3)));
        assert_eq!(Trace::parse(&format!("01-{id}-{span}-00-more")), Some((trace, 0)));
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

//! What crosses to a hosted API, and back. It learns nothing of the fleet or the client, nor the client of its account.

use http::{HeaderMap, StatusCode};
use pingora::http::ResponseHeader;

use super::failure::Cause;
use crate::error::Refusal;
use crate::upstream::Reply;

/// The headers that choose a version of the API, or the form of the answer.
const SENT: [&str; 4] = ["accept", "anthropic-beta", "anthropic-version", "openai-beta"];
const PASSED_BACK: [&str; 4] = ["content-type", "content-encoding", "cache-control", "retry-after"];

pub fn for_each_header(sent: &HeaderMap, key: Option<&str>, mut send: impl FnMut(&str, &[&[u8]])) {
    for name in SENT {
        for value in sent.get_all(name) {
            send(name, &[value.as_bytes()]);
        }
    }
    send("accept-encoding", &[b"identity"]);
    send("user-agent", &[concat!("shunter/", env!("CARGO_PKG_VERSION")).as_bytes()]);
    if let Some(key) = key {
        send("authorization", &[b"Bearer ", key.as_bytes()]);
    }
}

/// Takes the account's headers out of a reply. An error about the account, which may quote its key, is put in our words.
pub fn screen(reply: &mut Reply) -> Result<(), Cause> {
    if matches!(reply.status.as_u16(), 401..=403) {
        let message = format!("The hosted API answered {} to the gateway's key.", reply.status);
        return Err(Cause::Reported(Refusal::new(StatusCode::BAD_GATEWAY, "worker_failed", message)));
    }
    if let Some(head) = &mut reply.head {
        let mut screened = ResponseHeader::build_no_case(head.status, None).expect("a valid status");
        for (name, value) in PASSED_BACK.into_iter().filter_map(|name| Some((name, head.headers.get(name)?))) {
            screened.insert_header(name, value).expect("a name and a value that are already valid");
        }
        **head = screened;
    }
    Ok(())
}

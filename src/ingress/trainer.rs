//! Hands a trainer's call on the client listener to the admin listener's code.

use bytes::Bytes;
use http::HeaderMap;
use http::header::{CONTENT_TYPE, VIA};
use pingora::http::ResponseHeader;

use crate::admin::{guard, trainer};
use crate::clock;
use crate::control::Gateway;
use crate::pipeline::{BodyBuffer, ClientAddress, Downstream, Stop, is_forwarding_header};

pub async fn serve(
    gateway: &Gateway,
    client: &mut impl Downstream,
    address: Option<ClientAddress>,
) -> Result<(), Stop> {
    let settings = gateway.snapshot.load().settings.clone();
    let headers = without_trusted_proxies(&client.head().headers, address);
    let caller = guard::check_trainer(&headers, address.map(|address| address.ip), &settings)?;
    let buffer = BodyBuffer::new(&client.head().headers, None, &settings.config, clock::now());
    let body = client.read_body(buffer).await?;
    let (status, answer) = trainer::answer(gateway, caller, client.head(), &body).await?;

    let answer = Bytes::from(answer.to_string());
    let mut head = ResponseHeader::build_no_case(status, None).expect("a valid status");
    head.insert_header(CONTENT_TYPE, "application/json").expect("a valid header");
    client.write_head(head.into(), Some(answer.len() as u64)).await?;
    client.finish(answer).await
}

/// The guard refuses any sign of a proxy, so the signs of those that are trusted are taken out.
fn without_trusted_proxies(headers: &HeaderMap, address: Option<ClientAddress>) -> HeaderMap {
    let is_vouched_for = address.is_some_and(|address| address.is_vouched_for);
    let kept =
        headers.iter().filter(|(name, _)| !(is_vouched_for && (is_forwarding_header(name.as_str()) || *name == VIA)));
    kept.map(|(name, value)| (name.clone(), value.clone())).collect()
}

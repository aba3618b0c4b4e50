//! Hands a trainer's call on the client listener to the admin listener's code.

use std::net::IpAddr;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use pingora::http::ResponseHeader;

use crate::admin::{guard, trainer};
use crate::clock;
use crate::control::Gateway;
use crate::pipeline::{BodyBuffer, Downstream, Stop};

pub async fn serve(gateway: &Gateway, client: &mut impl Downstream, address: Option<IpAddr>) -> Result<(), Stop> {
    let settings = gateway.snapshot.load().settings.clone();
    let caller = guard::check_trainer(&client.head().headers, address, &settings)?;
    let buffer = BodyBuffer::new(&client.head().headers, None, &settings.config, clock::now());
    let body = client.read_body(buffer).await?;
    let (status, answer) = trainer::answer(gateway, caller, client.head(), &body).await?;

    let answer = Bytes::from(answer.to_string());
    let mut head = ResponseHeader::build_no_case(status, None).expect("a valid status");
    head.insert_header(CONTENT_TYPE, "application/json").expect("a valid header");
    client.write_head(head.into(), Some(answer.len() as u64)).await?;
    client.finish(answer).await
}

//! Decodes a compressed request body, within the limits on any body.

use std::io::{self, Read};

use bytes::Bytes;
use http::header::CONTENT_ENCODING;
use http::{HeaderMap, StatusCode};

use super::body::{BodyBuffer, check_size};
use crate::config::Config;
use crate::control::Tenant;
use crate::error::Refusal;

/// A body that swells past a limit is refused after at most this much more.
const STEP_BYTES: usize = 64 << 10;

#[derive(Clone, Copy)]
pub enum Encoding {
    Gzip,
    Zstd,
}

impl Encoding {
    /// `None` if the body is not compressed.
    pub fn of(headers: &HeaderMap) -> Result<Option<Self>, Refusal> {
        let Some(name) = headers.get(CONTENT_ENCODING) else { return Ok(None) };
        match &name.as_bytes().to_ascii_lowercase()[..] {
            b"" | b"identity" => Ok(None),
            b"gzip" | b"x-gzip" => Ok(Some(Self::Gzip)),
            b"zstd" => Ok(Some(Self::Zstd)),
            _ => {
                let message = "A request body may be compressed only with `zstd` or `gzip`.";
                Err(Refusal::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "invalid_request", message))
            }
        }
    }

    /// It takes time in step with the result, so it must not run on an I/O thread.
    pub fn decode(self, body: &[u8], tenant: Option<&Tenant>, config: &Config) -> Result<Bytes, Refusal> {
        let malformed = |error: io::Error| Refusal::invalid(format!("The request body cannot be decoded: {error}."));
        let mut decoder: Box<dyn Read> = match self {
            Self::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(body)),
            Self::Zstd => {
                if let Ok(Some(stated)) = zstd::zstd_safe::get_frame_content_size(body) {
                    check_size(stated.try_into().unwrap_or(usize::MAX), &config.limits)?;
                }
                Box::new(zstd::Decoder::with_buffer(body).map_err(malformed)?)
            }
        };
        let mut decoded = BodyBuffer::new(&HeaderMap::new(), tenant, config, crate::clock::now());
        let mut step = vec![0; STEP_BYTES];
        loop {
            match decoder.read(&mut step).map_err(malformed)? {
                0 => return decoded.finish(Bytes::new()),
                count => decoded.push(&step[..count])?,
            }
        }
    }
}

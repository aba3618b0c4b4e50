//! `GET /requests/ID`: what became of one request.

use serde::{Deserialize, Serialize};

use crate::control::{Gateway, Snapshot};
use crate::error::{Refusal, excerpt};
use crate::observe::{self, Line};

#[derive(Serialize, Deserialize)]
pub struct Story {
    pub story: Vec<String>,
    pub facts: Line,
}

impl From<Line> for Story {
    fn from(facts: Line) -> Self {
        Self { story: observe::story(&facts), facts }
    }
}

/// `id` is percent-encoded. Of several requests with one id, it is the last to have ended.
pub fn find(gateway: &Gateway, snapshot: &Snapshot, id: &str) -> Result<Story, Refusal> {
    let id = percent_encoding::percent_decode_str(id).decode_utf8_lossy();
    let all_metrics = snapshot.pools.iter().map(|served| &served.metrics).chain([&gateway.unrouted]);
    let found = all_metrics.filter_map(|metrics| metrics.recent.find(id.trim().as_bytes()));
    let Some(summary) = found.max_by(|a, b| (a.started + a.duration).total_cmp(&(b.started + b.duration))) else {
        let message = format!(
            "This gateway remembers no request `{}`. It may still be open, have gone through another gateway, or be too \
             old. `shunter why ID --log FILE` reads the access log.",
            excerpt(&id)
        );
        return Err(Refusal::not_found("request_not_found", message));
    };
    Ok(Line::from(&summary).into())
}

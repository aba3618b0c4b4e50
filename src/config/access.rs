//! The `[access]` table.

use schemars::JsonSchema;
use serde::Deserialize;
use url::Url;

use super::secret::Secret;
use super::values::Network;

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Access {
    /// Guards the admin listener, and is required beyond loopback. `SHUNTER_ADMIN_TOKEN` if omitted.
    pub admin_token: Option<Secret>,
    /// Names the worker in `x-shunter-worker` and its rank in `x-shunter-rank` on each answer.
    pub show_workers: bool,
    /// The web pages that may call the gateway from a browser, such as "https://app.example", or "*" for all.
    pub allow_origins: Vec<Origin>,
    /// The proxies whose `X-Forwarded-For` is believed, as addresses or ranges.
    pub trusted_proxies: Vec<Network>,
}

/// A scheme, a host and an optional port, such as "https://app.example", or "*".
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct Origin(String);

impl Origin {
    pub fn is_any(&self) -> bool {
        self.0 == "*"
    }

    /// As a browser spells it in `Origin`.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for Origin {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if text == "*" {
            return Ok(Self(text));
        }
        let origin = Url::parse(&text).ok().filter(Url::has_host).and_then(|url| {
            let origin = format!("{}://{}", url.scheme(), url.authority());
            (url.as_str().trim_end_matches('/') == origin && !origin.contains(['*', '@'])).then_some(origin)
        });
        let expected = "such as \"https://app.example\", with no path or wildcard, or \"*\" for all";
        origin.map(Self).ok_or_else(|| format!("`{text}` is not an origin, {expected}"))
    }
}

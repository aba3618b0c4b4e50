//! What one release of an engine can be asked to do. Each engine's `version.rs` fills this in.

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Capabilities {
    /// `/v1/chat/completions` and `/v1/completions`.
    pub completions: RouteCapabilities,
    pub responses: RouteCapabilities,
    /// `None` if the engine lacks the route.
    pub messages: Option<RouteCapabilities>,
    /// `None` if the engine lacks the route.
    pub generate: Option<RouteCapabilities>,
    /// Whether a decode leg can have a rank of its own. SGLang before 0.5.10 takes that leg's rank for prefill's too.
    pub ranks_legs_apart: bool,
    /// Whether vLLM's Mooncake connector meets by an id that the gateway makes.
    pub takes_transfer_id: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RouteCapabilities {
    /// Where the route reads a rank, or `None` if it ignores every way of naming one.
    pub rank: Option<RankCarrier>,
    /// Whether the route takes the fields by which prefill and decode meet.
    pub splits: bool,
    /// The field that keeps a prompt's cache apart from others', if the route has one.
    pub salt_field: Option<&'static str>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RankCarrier {
    /// `X-Data-Parallel-Rank`.
    Header,
    Field(&'static str),
}

impl Capabilities {
    /// Each route that generates and that the engine has, by its path.
    pub fn routes(&self) -> impl Iterator<Item = (&'static str, RouteCapabilities)> {
        let routes = [
            ("/v1/chat/completions", Some(self.completions)),
            ("/v1/completions", Some(self.completions)),
            ("/v1/responses", Some(self.responses)),
            ("/v1/messages", self.messages),
            ("/generate", self.generate),
        ];
        routes.into_iter().filter_map(|(path, route)| Some((path, route?)))
    }

    pub fn route(&self, path: &str) -> Option<RouteCapabilities> {
        self.routes().find(|(known, _)| *known == path).map(|(_, route)| route)
    }
}

/// A server of which nothing is known, such as a compatible or a simulated one, is taken to lack nothing.
impl Default for Capabilities {
    fn default() -> Self {
        let route = RouteCapabilities { rank: Some(RankCarrier::Header), splits: true, salt_field: Some("cache_salt") };
        Self {
            completions: route,
            responses: route,
            messages: Some(route),
            generate: Some(route),
            ranks_legs_apart: true,
            takes_transfer_id: true,
        }
    }
}

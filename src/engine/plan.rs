//! Each engine's protocol, as a plan: the legs of an exchange and the edits that each leg's request needs.

use super::{sanitize, sglang, vllm};
use crate::config::{Connector, Engine};
use crate::error::Refusal;
use crate::fleet::Target;
use crate::json::{Edits, Value};
use crate::request::{Kind, Request};

#[derive(Clone)]
pub struct Leg {
    pub edits: Edits,
    pub rank_header: Option<i64>,
}

pub struct Plan {
    pub prefill: Option<Leg>,
    /// The leg whose answer the client gets.
    pub main: Leg,
    /// Whether the main leg waits for the prefill leg's reply, rather than going out with it.
    pub relayed: bool,
}

impl Plan {
    pub fn new(
        request: &Request,
        trusted: bool,
        connector: Connector,
        prefill: Option<&Target>,
        main: &Target,
    ) -> Result<Self, Refusal> {
        let mut shared = sanitize::nested_edits(request, trusted)?;
        let Some(target) = prefill else {
            return Ok(Self { prefill: None, main: Leg::new(request, main, shared), relayed: false });
        };
        let connector = (target.worker.engine == Engine::Vllm).then_some(connector);
        if connector.is_none() {
            sglang::plan::bootstrap(request, target, &mut shared)?;
        }
        let (mut prefill, mut main) = (Leg::new(request, target, shared.clone()), Leg::new(request, main, shared));
        match connector {
            Some(Connector::Nixl) => vllm::plan::nixl(request, &mut prefill.edits),
            Some(Connector::Mooncake) => vllm::plan::mooncake(request, target, &mut prefill.edits, &mut main.edits),
            None => {}
        }
        Ok(Self { prefill: Some(prefill), main, relayed: connector == Some(Connector::Nixl) })
    }
}

impl Leg {
    #[inline]
    fn new(request: &Request, target: &Target, edits: Edits) -> Self {
        let mut leg = Self { edits, rank_header: None };
        match target.rank_for_worker(request.rank.is_some()).filter(|_| request.route.generates()) {
            // Not the header, which `/generate` ignores.
            Some(rank) if target.worker.engine == Engine::Sglang => leg.edits.set("routed_dp_rank", rank),
            rank => leg.rank_header = rank,
        }
        leg
    }
}

/// Whether the engine can prefill this request on one worker and decode it on another.
pub fn can_split(engine: Engine, connector: Connector, request: &Request) -> bool {
    let is_supported = engine != Engine::Vllm || vllm::plan::can_split(connector, request);
    request.route.generates() && !request.samples_several() && !echoes_logprobs(request) && is_supported
}

/// These are the prompt's, which a decode worker cannot get from a cache.
fn echoes_logprobs(request: &Request) -> bool {
    request.route.kind == Kind::Completion
        && request.body.get("echo").is_some_and(Value::is_true)
        && request.body.get("logprobs").and_then(Value::as_number).is_some_and(|count| count > 0.0)
}

/// Whether a decode worker computes the prompt itself when it gets no cache.
pub fn decodes_alone(engine: Engine) -> bool {
    engine == Engine::Vllm
}

//! Each engine's protocol, as a plan: the legs of an exchange and the edits that each leg's request needs.

use super::{sanitize, sglang, shortfalls, vllm};
use crate::config::{Connector, Engine};
use crate::error::Refusal;
use crate::fleet::Target;
use crate::json::{Edits, Value};
use crate::request::{Kind, Request, agents, salt};

#[derive(Clone)]
pub struct Leg {
    pub edits: Edits,
    pub rank_header: Option<i64>,
}

pub struct Plan {
    pub prefill: Option<Leg>,
    /// The leg whose answer the client gets.
    pub main: Leg,
    pub order: Order,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Order {
    Together,
    /// The main leg waits for the prefill leg's reply.
    InTurn,
}

impl Plan {
    pub fn new(
        request: &Request,
        trusted: bool,
        connector: Connector,
        prefill: Option<&Target>,
        main: &Target,
    ) -> Result<Self, Refusal> {
        let shared = sanitize::nested_edits(request, trusted)?;
        shortfalls::check(request, connector, prefill, main)?;
        let Some(target) = prefill else {
            return Ok(Self { prefill: None, main: Leg::new(request, main, shared), order: Order::Together });
        };
        let mut prefill = Leg::new(request, target, shared.clone());
        let mut main = Leg::new(request, main, shared);
        let order = match (target.worker.engine, connector) {
            (Engine::Sglang, _) => {
                sglang::plan::bootstrap(request, target, &mut prefill.edits, &mut main.edits);
                Order::Together
            }
            (Engine::Vllm, Connector::Nixl) => {
                vllm::plan::nixl(request, &mut prefill.edits);
                Order::InTurn
            }
            (Engine::Vllm, Connector::Mooncake) => {
                vllm::plan::mooncake(request, target, &mut prefill.edits, &mut main.edits);
                Order::Together
            }
            (Engine::Openai, _) => {
                let message = "The prefill worker is not known to be SGLang or vLLM; the pool must state its `engine`.";
                return Err(Refusal::unavailable("no_worker", message));
            }
        };
        Ok(Self { prefill: Some(prefill), main, order })
    }

    /// A hosted API gets no rank and no salt, not even the client's own.
    pub fn hosted() -> Self {
        let mut edits = Edits::default();
        edits.remove("cache_salt");
        edits.remove("extra_key");
        Self { prefill: None, main: Leg { edits, rank_header: None }, order: Order::Together }
    }
}

impl Leg {
    #[inline]
    fn new(request: &Request, target: &Target, edits: Edits) -> Self {
        let mut leg = Self { edits, rank_header: None };
        if let Some(rank) = target.rank_for_worker(request.rank.is_some()).filter(|_| request.route.generates()) {
            leg.rank_header = match target.worker.engine {
                Engine::Sglang => sglang::plan::pin_rank(rank, &target.worker, request, &mut leg.edits),
                Engine::Vllm | Engine::Openai => Some(rank),
            };
        }
        if let Some(salt) = &request.tenant_salt
            && takes_salt(target.worker.engine, request)
        {
            let field = target.worker.capabilities.route(request.route.path).and_then(|route| route.salt_field);
            let field = field.unwrap_or("cache_salt");
            // The salt has taken in the client's `cache_salt`. What the client has in any other field must count too.
            match request.body.get(field).filter(|_| field != "cache_salt") {
                Some(own) => leg.edits.set(field, salt::derive(salt, own.text())),
                None => leg.edits.set(field, salt),
            }
        }
        if request.route.prompt.contains(&"system")
            && drops_billing_line(target.worker.engine)
            && let Some(system) = agents::system_without_billing(&request.body)
        {
            leg.edits.set_text("system", &system);
        }
        leg
    }

    /// The leg of a request whose body cannot be edited, so that only the header can name the rank.
    pub fn unread(request: &Request, target: &Target) -> Self {
        Self { edits: Edits::default(), rank_header: target.rank_for_worker(request.rank.is_some()) }
    }
}

/// Whether Claude Code's billing line, which would spoil the cache of all that follows it, is kept from the engine.
fn drops_billing_line(engine: Engine) -> bool {
    match engine {
        Engine::Sglang | Engine::Vllm => true,
        // It may lead to Anthropic's own API, which reads the line.
        Engine::Openai => false,
    }
}

/// A salt of the client's own is always replaced, so that it can never be another tenant's.
fn takes_salt(engine: Engine, request: &Request) -> bool {
    let is_known = match engine {
        Engine::Sglang => sglang::plan::takes_salt(request),
        Engine::Vllm => vllm::plan::takes_salt(request),
        // It may refuse a field that it does not know.
        Engine::Openai => false,
    };
    is_known || request.body.get("cache_salt").is_some()
}

/// Refuses a request that no plan could be made for. `disaggregated` is the engine, if prefill and decode are apart.
pub fn validate(request: &Request, trusted: bool, disaggregated: Option<Engine>) -> Result<(), Refusal> {
    sanitize::nested_edits(request, trusted)?;
    match disaggregated {
        Some(Engine::Sglang) if is_splittable(request) => sglang::plan::check_batch(request),
        Some(Engine::Sglang | Engine::Vllm | Engine::Openai) | None => Ok(()),
    }
}

/// Whether the engine can prefill this request on one worker and decode it on another.
pub fn can_split(engine: Engine, connector: Connector, request: &Request) -> bool {
    let is_supported = match engine {
        Engine::Sglang => true,
        Engine::Vllm => vllm::plan::can_split(connector, request),
        Engine::Openai => false,
    };
    is_supported && is_splittable(request)
}

fn is_splittable(request: &Request) -> bool {
    request.route.generates() && !request.samples_several() && !echoes_logprobs(request)
}

/// Whether the prompt's logprobs must be copied from prefill's reply into decode's.
pub fn merges_logprobs(engine: Engine, request: &Request) -> bool {
    match engine {
        Engine::Sglang => sglang::reply::PromptLogprobs::are_wanted(request),
        Engine::Vllm | Engine::Openai => false,
    }
}

/// These are the prompt's, which a decode worker cannot get from a cache.
fn echoes_logprobs(request: &Request) -> bool {
    request.route.kind == Kind::Completion
        && request.body.get("echo").is_some_and(Value::is_true)
        && request.body.get("logprobs").and_then(Value::as_number).is_some_and(|count| count > 0.0)
}

/// Whether a decode worker keeps a request's blocks until prefill has sent the cache, even if its client has left.
pub fn decode_outwaits_client(engine: Engine, connector: Connector) -> bool {
    (engine, connector) == (Engine::Vllm, Connector::Mooncake)
}

/// Whether a decode worker reports the cache that it was sent as a hit, so that only prefill's figure is true.
pub fn decode_overstates_hits(engine: Engine, connector: Connector) -> bool {
    (engine, connector) == (Engine::Vllm, Connector::Mooncake)
}

/// Whether a decode worker computes the prompt itself when it gets no cache.
pub fn decodes_alone(engine: Engine) -> bool {
    match engine {
        Engine::Vllm | Engine::Openai => true,
        Engine::Sglang => false,
    }
}

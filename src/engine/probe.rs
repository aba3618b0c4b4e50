//! The questions that a worker is asked, by its engine.

use serde_json::Value;

use super::openai::models::ModelList;
use super::pages::{HealthRoute, Pages, ProbeError};
use super::readings::Readings;
use super::{openai, sglang, vllm};
use crate::config::Engine;
use crate::fleet::Description;

/// The engine that a model's card names as its owner, if we know it.
pub fn owner(card: &Value) -> Option<Engine> {
    let owner = card["owned_by"].as_str()?;
    let owners = |engine: &Engine| match engine {
        Engine::Sglang => sglang::probe::OWNERS,
        Engine::Vllm => vllm::probe::OWNERS,
        Engine::Openai => &[],
    };
    <Engine as clap::ValueEnum>::value_variants().iter().copied().find(|engine| owners(engine).contains(&owner))
}

/// The engine that the config states, or else the one that the worker's list names.
pub fn identify(list: &ModelList, stated: Option<Engine>) -> Engine {
    stated.or_else(|| list_owner(list)).unwrap_or_default()
}

fn list_owner(list: &ModelList) -> Option<Engine> {
    owner(&list.cards().first()?.card)
}

/// Finds what a worker is, and the route that tells of its health. `has_listed` is whether a server at its address has
/// ever listed models.
pub async fn describe(
    pages: &impl Pages,
    list: &ModelList,
    engine: Engine,
    has_listed: bool,
) -> Result<(Description, HealthRoute), ProbeError> {
    // The health route comes first, so that an engine that is starting or paused is spared the costlier questions.
    let health_paths = match list_owner(list).unwrap_or(engine) {
        Engine::Sglang => sglang::probe::HEALTH_PATHS,
        Engine::Vllm => vllm::probe::HEALTH_PATHS,
        Engine::Openai => openai::probe::health_paths(list),
    };
    let health = HealthRoute::find(pages, health_paths).await?;
    let health = openai::probe::confirm(pages, list, health, has_listed).await?;

    let listed = as_listed(list, engine);
    let description = match engine {
        Engine::Sglang => sglang::probe::describe(pages, listed).await?,
        Engine::Vllm => vllm::probe::describe(pages, listed).await?,
        Engine::Openai => listed,
    };
    Ok((description, health))
}

/// A hosted API is asked only for its models, and need not have a list. Its health route, if it has one, may generate a
/// token that we pay for.
pub fn describe_hosted(list: &ModelList) -> (Description, HealthRoute) {
    (as_listed(list, Engine::Openai), HealthRoute { path: openai::models::PATH, status: list.page.status })
}

fn as_listed(list: &ModelList, engine: Engine) -> Description {
    Description {
        engine,
        models: list.cards().to_vec(),
        context_tokens: list.context_tokens(),
        ..Description::default()
    }
}

/// Reads a worker's load. It fails only if the figures show that the worker cannot serve, since one that gives none
/// may well be healthy.
pub async fn read_load(pages: &impl Pages, description: &Description) -> Result<Readings, ProbeError> {
    match description.engine {
        Engine::Sglang => Ok(sglang::load::read(pages, description).await.unwrap_or_default()),
        Engine::Vllm => match vllm::load::fetch(pages).await {
            Ok(metrics) => vllm::load::read(&metrics),
            Err(_) => Ok(Readings::default()),
        },
        Engine::Openai => Ok(Readings::default()),
    }
}

/// The route that has the engine test itself, if its health route only repeats the result of the last such test.
pub fn self_test_path(engine: Engine) -> Option<&'static str> {
    match engine {
        Engine::Sglang => Some(sglang::probe::SELF_TEST_PATH),
        Engine::Vllm | Engine::Openai => None,
    }
}

/// Whether the engine tells how many requests it has.
pub fn reports_load(engine: Engine) -> bool {
    match engine {
        Engine::Sglang | Engine::Vllm => true,
        Engine::Openai => false,
    }
}

/// Whether a prefill worker answers before it has handed its cache over, and so must stay until decode has fetched it.
pub fn keeps_prefilled_cache(engine: Engine) -> bool {
    match engine {
        Engine::Vllm => true,
        Engine::Sglang | Engine::Openai => false,
    }
}

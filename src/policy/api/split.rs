//! `targets.split`: a share of the conversations on some targets, and the rest on the others.

use rhai::{INT, Module};

use super::signature::function;
use super::types::{Mask, Targets};
use crate::config::Role;
use crate::fleet::Status;
use crate::policy::context::PickContext;
use crate::request::conversation::{self, Conversation, Stage};
use crate::request::mix;
use crate::throttle::throttled;

/// A prompt must have this much more cached than what many prompts share, to count as continuing an earlier one.
const LEAST_OWN_TOKENS: u32 = 64;
/// Keeps the side apart from the route that a public name gives the same conversation.
const SALT: u64 = 0x73_706c_6974;

pub fn register(api: &mut Module) {
    let doc = "Those for which the mask holds, for this share of conversations, and the others for the rest.";
    function("split(targets: Targets, mask: Mask, share: float) -> Targets", doc).set_into_module(api, split);
    function("split(targets: Targets, mask: Mask, share: int) -> Targets", doc)
        .set_into_module(api, |targets: &mut Targets, mask: Mask, share: INT| split(targets, mask, share as f64));
}

fn split(targets: &mut Targets, mask: Mask, share: f64) -> Targets {
    let context = &targets.context;
    if !targets.members.iter().any(|position| mask.values[*position as usize]) {
        warn_of_other_models(context, &mask);
        return targets.clone();
    }
    let side = if share <= 0.0 || share >= 1.0 { share >= 1.0 } else { side(context, &mask, share) };
    context.note_trait(side);
    targets.narrowed(
        "`split` puts this conversation on the other side",
        targets.prefer(|position| mask.values[position] == side),
    )
}

fn side(context: &PickContext, mask: &Mask, share: f64) -> bool {
    let by = |key: u64| (mix(key ^ SALT) as f64) < share * u64::MAX as f64;
    let Conversation { key, stage } = conversation::of(context.request());
    if stage == Stage::Known {
        return by(key);
    }
    // A history in one piece of text has another key with each turn, so it follows its cache.
    if stage == Stage::Bare
        && let Some(side) = side_with_earlier_turn(context, mask)
    {
        return side;
    }
    // A first turn that has been seen before belongs to another conversation, and a fixed prompt must split too.
    context.effects.lock().opening = Some(key);
    by(if context.fleet.binding(key).is_some() { context.routing.draw } else { key })
}

fn side_with_earlier_turn(context: &PickContext, mask: &Mask) -> Option<bool> {
    if context.leg == Role::Decode {
        return None;
    }
    let matched = context.matched();
    let cached = |position: &u32| matched.cached_tokens(context.targets[*position as usize].slot);
    let best = context.eligible.iter().copied().max_by_key(cached)?;
    let whole = context.request().prompt().blocks.last()?.end;
    (matched.shared_tokens + LEAST_OWN_TOKENS..whole).contains(&cached(&best)).then(|| mask.values[best as usize])
}

/// Workers with another name for their model are never eligible, so that their share would be none with no word of why.
fn warn_of_other_models(context: &PickContext, mask: &Mask) {
    let Some(model) = &context.request().model else { return };
    let marked = context.targets.iter().zip(&*mask.values).filter(|(_, is_marked)| **is_marked);
    let mut workers = marked.map(|(target, _)| &target.worker).filter(|worker| worker.status == Status::Up);
    if workers.clone().all(|worker| !worker.models.is_empty() && worker.models.iter().all(|card| card.id != *model))
        && let Some(worker) = workers.next()
    {
        throttled!(
            warn,
            "{} gets no share as a canary, since it serves `{}` and another model is asked for; \
             to move traffic between model names, give weights to `routes` under `[models]`",
            worker.url(),
            worker.models[0].id
        );
    }
}

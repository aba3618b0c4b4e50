//! `targets` and its members, as scripts see them, and the ways to select among them.

use std::sync::Arc;

use rhai::{Dynamic, INT, ImmutableString, Module};

use super::signature::{Fallible, function, getter, no_target, number, or_unit};
use super::types::{Chosen, Column, Mask, Targets, Text, Texts, member};
use crate::fleet::Tiebreak;
use crate::policy::context::PickContext;
use crate::policy::facts::TARGET_FACTS;
use crate::policy::verdict::{Choice, Selection};
use crate::request::mix;

const NOT_DRAWN: &str = "`random` drew another";
const STUCK: &str = "`sticky` keeps this key where it last went";

impl Targets {
    pub fn all(context: &Arc<PickContext>) -> Self {
        Self { context: context.clone(), members: context.eligible.clone() }
    }

    pub fn lowest(&self, score: impl Fn(usize) -> f64, tiebreak: Tiebreak) -> Option<Chosen> {
        let position = self.context.fleet.lowest(&self.context.targets, &self.members, score, tiebreak)?;
        Some(self.chosen(position))
    }

    fn chosen(&self, position: u32) -> Chosen {
        Chosen { context: self.context.clone(), position }
    }

    pub fn prefer(&self, is_wanted: impl Fn(usize) -> bool) -> Self {
        Some(self.only(is_wanted)).filter(|some| !some.members.is_empty()).unwrap_or_else(|| self.clone())
    }

    fn only(&self, is_wanted: impl Fn(usize) -> bool) -> Self {
        let members = self.members.iter().copied().filter(|position| is_wanted(*position as usize)).collect();
        Self { context: self.context.clone(), members }
    }

    /// Gives `kept` back, and notes for `explain` why the other members were left out.
    pub fn narrowed(&self, reason: &'static str, kept: Self) -> Self {
        self.note(reason, || kept.members.clone());
        kept
    }

    fn singled_out(&self, reason: &'static str, chosen: Chosen) -> Chosen {
        self.note(reason, || [chosen.position].into());
        chosen
    }

    fn note(&self, reason: &'static str, kept: impl FnOnce() -> Arc<[u32]>) {
        if self.context.conditions.is_explained {
            self.context.effects.lock().selections.push(Selection {
                reason,
                before: self.members.clone(),
                after: kept(),
            });
        }
    }

    fn choose_by(&self, column: Column, sign: f64) -> Fallible<Chosen> {
        let chosen =
            self.lowest(|position| sign * column.values[position], Tiebreak::OwnTurnFirst).ok_or_else(no_target)?;
        self.context.effects.lock().choice = Some(Choice { position: chosen.position, scores: column.values });
        Ok(chosen)
    }

    fn nth(&self, index: INT) -> Fallible<Chosen> {
        Ok(self.chosen(member(&self.members, index)?))
    }

    fn weighted(&self, weights: &Column) -> Fallible<Chosen> {
        let weighted = self.members.iter().map(|position| (*position, weights.values[*position as usize]));
        let weighted = weighted.filter(|(_, weight)| *weight > 0.0);
        let mut left = fastrand::f64() * weighted.clone().map(|(_, weight)| weight).sum::<f64>();
        let reached = weighted.take_while(|(_, weight)| {
            let is_reached = left >= 0.0;
            left -= weight;
            is_reached
        });
        reached.last().map(|(position, _)| self.chosen(position)).ok_or_else(no_target)
    }

    fn sample(&self, count: INT) -> Self {
        let count = (count.max(0) as usize).min(self.members.len());
        let mut members = fastrand::choose_multiple(self.members.iter().copied(), count);
        members.sort_unstable();
        Self { context: self.context.clone(), members: members.into() }
    }

    /// Rendezvous hashing: when a target goes, only its own keys move.
    fn by_hash(&self, key: &Dynamic) -> Fallible<Chosen> {
        let key = self.context.key(&key.to_string());
        let winner = self.members.iter().max_by_key(|position| mix(key ^ self.context.targets[**position as usize].id));
        winner.map(|position| self.chosen(*position)).ok_or_else(no_target)
    }

    /// The member that last served this key. Whichever target is chosen in the end is remembered for it.
    fn bound_to(&self, key: &Dynamic) -> Option<u32> {
        if key.is_unit() {
            return None;
        }
        let session = self.context.key(&key.to_string()) ^ self.context.leg as u64;
        self.context.effects.lock().session = Some(session);
        let bound = self.context.fleet.binding(session)?;
        self.members.iter().copied().find(|position| self.context.targets[*position as usize].id == bound)
    }
}

impl IntoIterator for Targets {
    type Item = Chosen;
    type IntoIter = Box<dyn Iterator<Item = Chosen>>;

    fn into_iter(self) -> Self::IntoIter {
        Box::new((0..self.members.len()).map(move |index| self.chosen(self.members[index])))
    }
}

pub fn register(api: &mut Module) {
    api.set_custom_type::<Targets>("Targets").set_custom_type::<Chosen>("Target").set_iterable::<Targets>();
    register_facts(api);
    register_selection(api);
}

fn register_facts(api: &mut Module) {
    for fact in TARGET_FACTS {
        getter("Targets", fact.name, "Column", fact.doc).set_into_module(api, |targets: &mut Targets| Column {
            values: fact.read(&targets.context, &targets.context.targets),
            members: targets.members.clone(),
        });
        let result = if fact.whole { "int" } else { "float" };
        getter("Target", fact.name, result, fact.doc).set_into_module(api, |chosen: &mut Chosen| -> Dynamic {
            let value = fact.read(&chosen.context, std::slice::from_ref(chosen.target()))[0];
            number(value, fact.whole)
        });
    }
    let engine = "Its engine: `\"sglang\"`, `\"vllm\"` or `\"openai\"`.";
    for (name, doc, text) in [("url", "Its worker's URL.", Text::Url), ("engine", engine, Text::Engine)] {
        let of_all = text.clone();
        getter("Targets", name, "Texts", doc)
            .set_into_module(api, move |targets: &mut Targets| Texts(targets.clone(), of_all.clone()));
        getter("Target", name, "string", doc)
            .set_into_module(api, move |chosen: &mut Chosen| or_unit(text.of(chosen.target())));
    }
    let doc = "One of its worker's `labels` in the config.";
    function("label(targets: Targets, name: string) -> Texts", doc)
        .set_into_module(api, |targets: &mut Targets, name: ImmutableString| Texts(targets.clone(), Text::Label(name)));
    function("label(target: Target, name: string) -> ?", doc)
        .set_into_module(api, |chosen: &mut Chosen, name: ImmutableString| {
            or_unit(Text::Label(name).of(chosen.target()))
        });
    for (operator, equal) in [("==", true), ("!=", false)] {
        function(&format!("{operator}(a: Target, b: Target) -> bool"), "Compares two targets.")
            .set_into_module(api, move |a: &mut Chosen, b: Chosen| (a.position == b.position) == equal);
    }
}

fn register_selection(api: &mut Module) {
    function("len(targets: Targets) -> int", "How many there are.")
        .set_into_module(api, |targets: &mut Targets| targets.members.len() as INT);
    getter("Targets", "len", "int", "How many there are.")
        .set_into_module(api, |targets: &mut Targets| targets.members.len() as INT);
    function("is_empty(targets: Targets) -> bool", "Whether there is none.")
        .set_into_module(api, |targets: &mut Targets| targets.members.is_empty());
    function("index$get$(targets: Targets, index: int) -> Target", "One of them, in the config's order.")
        .set_into_module(api, |targets: &mut Targets, index: INT| targets.nth(index));
    function("only(targets: Targets, mask: Mask) -> Targets", "Those for which the mask holds.").set_into_module(
        api,
        |targets: &mut Targets, mask: Mask| {
            targets.narrowed("it fails the condition of `only`", targets.only(|position| mask.values[position]))
        },
    );
    function("prefer(targets: Targets, mask: Mask) -> Targets", "Those for which the mask holds, or all if none.")
        .set_into_module(api, |targets: &mut Targets, mask: Mask| {
            targets.narrowed("others meet the condition of `prefer`", targets.prefer(|position| mask.values[position]))
        });
    function("sample(targets: Targets, count: int) -> Targets", "That many of them, at random.")
        .set_into_module(api, |targets: &mut Targets, count: INT| {
            targets.narrowed("`sample` did not draw it", targets.sample(count))
        });
    function("min_by(targets: Targets, column: Column) -> Target", "The lowest. Equals take turns.")
        .set_into_module(api, |targets: &mut Targets, column: Column| targets.choose_by(column, 1.0));
    function("max_by(targets: Targets, column: Column) -> Target", "The highest. Equals take turns.")
        .set_into_module(api, |targets: &mut Targets, column: Column| targets.choose_by(column, -1.0));
    function("next(targets: Targets) -> Target", "The one whose turn it is: round robin.").set_into_module(
        api,
        |targets: &mut Targets| -> Fallible<Chosen> {
            let chosen = targets.lowest(|_| 0.0, Tiebreak::Rotate).ok_or_else(no_target)?;
            Ok(targets.singled_out("it is another's turn under `next`", chosen))
        },
    );
    function("random(targets: Targets) -> Target", "Any one, at random.").set_into_module(
        api,
        |targets: &mut Targets| {
            let drawn = targets.nth(fastrand::i64(0..targets.members.len().max(1) as INT));
            drawn.map(|chosen| targets.singled_out(NOT_DRAWN, chosen))
        },
    );
    function("random(targets: Targets, weights: Column) -> Target", "Any one, with chances in proportion to weights.")
        .set_into_module(api, |targets: &mut Targets, weights: Column| {
            targets.weighted(&weights).map(|chosen| targets.singled_out(NOT_DRAWN, chosen))
        });
    function("by_hash(targets: Targets, key: ?) -> Target", "The same one for the same key, on every gateway.")
        .set_into_module(api, |targets: &mut Targets, key: Dynamic| {
            targets.by_hash(&key).map(|chosen| targets.singled_out("`by_hash` gives this key to another", chosen))
        });
    let doc = "The one that last served this key, if it is among them, or else `otherwise`.";
    function("sticky(targets: Targets, key: ?, otherwise: Target) -> Target", doc).set_into_module(
        api,
        |targets: &mut Targets, key: Dynamic, otherwise: Chosen| {
            targets.bound_to(&key).map_or(otherwise, |position| targets.singled_out(STUCK, targets.chosen(position)))
        },
    );
    let doc = "Only the one that last served this key, if it is among them, or else all.";
    function("sticky(targets: Targets, key: ?) -> Targets", doc).set_into_module(
        api,
        |targets: &mut Targets, key: Dynamic| {
            let bound = targets.bound_to(&key);
            targets.context.note_trait(bound);
            targets.narrowed(STUCK, targets.prefer(|position| Some(position as u32) == bound))
        },
    );
    function("chance(probability: float) -> bool", "True with that probability.")
        .set_into_module(api, |probability: f64| fastrand::f64() < probability);
}

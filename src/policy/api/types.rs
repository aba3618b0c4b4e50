//! The values that scripts hold.

use std::sync::Arc;

use rhai::{EvalAltResult, INT, ImmutableString, Position};

use super::signature::{Fallible, no_target};
use crate::fleet::Target;
use crate::policy::context::PickContext;

#[derive(Clone)]
pub struct Targets {
    pub context: Arc<PickContext>,
    /// Positions in the pool, in order.
    pub members: Arc<[u32]>,
}

#[derive(Clone)]
pub struct Chosen {
    pub context: Arc<PickContext>,
    pub position: u32,
}

/// A fact that is text.
#[derive(Clone)]
pub enum Text {
    Url,
    Engine,
    Label(ImmutableString),
}

impl Text {
    pub fn of<'a>(&self, target: &'a Target) -> Option<&'a str> {
        match self {
            Self::Url => Some(target.worker.url()),
            Self::Engine => Some(target.worker.engine.name()),
            Self::Label(name) => target.worker.config.labels.get(name.as_str()).map(String::as_str),
        }
    }
}

impl Chosen {
    pub fn target(&self) -> &Target {
        &self.context.targets[self.position as usize]
    }
}

/// `values` spans the whole pool; `members` says which of them the script is looking at.
#[derive(Clone)]
pub struct Vector<T> {
    pub values: Arc<[T]>,
    pub members: Arc<[u32]>,
}

pub type Column = Vector<f64>;
pub type Mask = Vector<bool>;

/// A column of text, which can only be compared and so is never built.
#[derive(Clone)]
pub struct Texts(pub Targets, pub Text);

/// Counts from the end if negative, like Rhai's arrays.
pub fn member(members: &[u32], index: INT) -> Fallible<u32> {
    let from_start = if index < 0 { index + members.len() as INT } else { index };
    match usize::try_from(from_start).ok().and_then(|index| members.get(index)) {
        Some(position) => Ok(*position),
        None if members.is_empty() => Err(no_target()),
        None => Err(EvalAltResult::ErrorArrayBounds(members.len(), index, Position::NONE).into()),
    }
}

//! Removing and setting an object's top-level fields without copying the rest.

use serde::Serialize;
use smallvec::SmallVec;

use super::object::Object;

#[derive(Clone, Default)]
pub struct Edits {
    /// Every spelling and repeat of these goes.
    removed: SmallVec<[&'static str; 5]>,
    /// `,"key":value` for each new field.
    added: Vec<u8>,
}

impl Edits {
    pub fn remove(&mut self, key: &'static str) {
        self.removed.push(key);
    }

    pub fn set(&mut self, key: &'static str, value: impl Serialize) {
        self.set_text(key, b"");
        serde_json::to_writer(&mut self.added, &value).expect("plain data serialises");
    }

    /// Sets a field to text that is already JSON.
    #[inline]
    pub fn set_text(&mut self, key: &'static str, json: &[u8]) {
        self.remove(key);
        self.added.reserve(192_usize.saturating_sub(self.added.len()));
        for part in [b",\"", key.as_bytes(), b"\":", json] {
            self.added.extend_from_slice(part);
        }
    }

    pub fn adds_fields(&self) -> bool {
        !self.added.is_empty()
    }

    /// Adds the edits of `other`, which must be to other fields.
    pub fn extend(&mut self, other: &Self) {
        self.removed.extend_from_slice(&other.removed);
        self.added.extend_from_slice(&other.added);
    }

    /// The edited object as slices, which also leave out each field that `unwanted` names.
    pub fn apply<'a>(&'a self, object: &'a Object, unwanted: impl Fn(&[u8]) -> bool) -> SmallVec<[&'a [u8]; 8]> {
        object.slices(|name| unwanted(name) || self.removed.iter().any(|key| key.as_bytes() == name), &self.added)
    }

    /// The edited object as one slice.
    pub fn joined(&self, object: &Object) -> Vec<u8> {
        self.apply(object, |_| false).concat()
    }
}

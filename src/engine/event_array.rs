//! Reads a batch of cache events, each of which is a map or, from older releases, an array of its fields' values.

use std::fmt;
use std::marker::PhantomData;

use serde::de::value::{MapAccessDeserializer, StrDeserializer};
use serde::de::{DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::event::{CacheEvent, EventKind};

/// The names of the fields that follow the tag in one engine's arrays.
pub trait ArrayLayout {
    const STORED: &[&str];
    const REMOVED: &[&str];
}

/// It gives no cause of failure, since that could quote a prompt's tokens.
pub fn decode<L: ArrayLayout>(payload: &[u8]) -> Option<Vec<CacheEvent>> {
    #[derive(Deserialize)]
    #[serde(bound = "")]
    struct Payload<L: ArrayLayout>(IgnoredAny, Vec<MapOrArray<L>>, #[serde(default)] IgnoredAny);

    let Payload::<L>(_time, events, _rank) = rmp_serde::from_slice(payload).ok()?;
    Some(events.into_iter().map(|MapOrArray(event, _)| event).collect())
}

struct MapOrArray<L>(CacheEvent, PhantomData<L>);

impl<'de, L: ArrayLayout> Deserialize<'de> for MapOrArray<L> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        Ok(Self(input.deserialize_any(EventVisitor::<L>(PhantomData))?, PhantomData))
    }
}

struct EventVisitor<L>(PhantomData<L>);

impl<'de, L: ArrayLayout> Visitor<'de> for EventVisitor<L> {
    type Value = CacheEvent;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a cache event")
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<CacheEvent, A::Error> {
        CacheEvent::deserialize(MapAccessDeserializer::new(map))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut values: A) -> Result<CacheEvent, A::Error> {
        let kind = values.next_element()?.unwrap_or_default();
        let names = match kind {
            EventKind::BlockStored => L::STORED,
            EventKind::BlockRemoved => L::REMOVED,
            EventKind::AllBlocksCleared | EventKind::Unknown => &[],
        };
        let mut event = self.visit_map(NamedValues { names: names.iter(), values })?;
        event.kind = kind;
        Ok(event)
    }
}

/// An array's values as a map. Those past the last name get one that no field has.
struct NamedValues<A> {
    names: std::slice::Iter<'static, &'static str>,
    values: A,
}

impl<'de, A: SeqAccess<'de>> MapAccess<'de> for NamedValues<A> {
    type Error = A::Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(&mut self, seed: K) -> Result<Option<K::Value>, A::Error> {
        // MessagePack states each array's length, so the hint is exact.
        if self.values.size_hint() == Some(0) {
            return Ok(None);
        }
        seed.deserialize(StrDeserializer::new(self.names.next().unwrap_or(&""))).map(Some)
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, A::Error> {
        self.values.next_element_seed(seed)?.ok_or_else(|| serde::de::Error::custom("an array ends early"))
    }
}

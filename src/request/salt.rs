//! The `cache_salt` that keeps a tenant's prompts apart in the engines' caches.
//!
//! A salt depends on names alone, so it is the same on every replica and after a restart. It is 32 hex digits, which
//! both engines take.

use std::sync::Arc;

use ring::digest::{Context, SHA256};

pub fn of_tenant(name: &str, cache_group: Option<&str>) -> Arc<str> {
    match cache_group {
        Some(group) => derive("group", group.as_bytes()),
        None => derive("tenant", name.as_bytes()),
    }
}

/// A salt within the namespace `parent`. No `name` that a client could choose leads to another namespace's salt.
pub fn derive(parent: &str, name: &[u8]) -> Arc<str> {
    let mut hasher = Context::new(&SHA256);
    for part in [parent.as_bytes(), b":", name] {
        hasher.update(part);
    }
    let start = *hasher.finish().as_ref().first_chunk().expect("32 bytes");
    format!("{:032x}", u128::from_be_bytes(start)).into()
}

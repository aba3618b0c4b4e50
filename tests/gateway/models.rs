//! Public names and fallbacks.

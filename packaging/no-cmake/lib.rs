//! Pingora asks for zlib-ng, which takes cmake to build. The gateway compresses nothing, so plain zlib stands in.

pub use libz_sys::*;

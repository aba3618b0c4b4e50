//! JSON read in place and edited by splicing, so that the bytes we do not touch arrive as sent.

mod object;
mod scan;
mod splice;
mod text;

pub use object::{MAX_FIELDS, Object, Value};
pub use scan::{Error, MAX_DEPTH, Token, walk};
pub use splice::Edits;
pub use text::{respell, split_between_escapes, unescape};

//! Follows the engines' KV cache events, so that the prefix index knows what a rank holds instead of guessing.
//!
//! Events speak of token ids, so a pool that uses them hashes its prompts as ids too. The index goes on guessing from
//! what is sent, and events confirm or remove its entries. Wherever they fail, the guesses are what is left.

mod batch;
mod chain;
mod feed;
mod messages;
mod mirror;
mod subscription;
mod template;
mod tokenizer;

pub use subscription::Subscription;
pub use tokenizer::Tokenizer;

//! `on_request`.

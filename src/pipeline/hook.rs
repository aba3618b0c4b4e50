//! Runs `on_request`, and makes its edits.

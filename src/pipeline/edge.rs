//! The client's address, and what browsers are told.

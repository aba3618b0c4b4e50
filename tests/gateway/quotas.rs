//! Tenants' limits on requests and tokens.

//! How tenants divide a fleet that is full.

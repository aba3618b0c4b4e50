//! Usage by tenant and model.

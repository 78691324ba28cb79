//! The host's part of the Sinkhorn solver: options, normalisation, the choice of `eps`, error estimates, and the loop
//! that runs the [`Controller`](crate::backend::sinkhorn::Controller) against a backend.

mod accuracy;
mod coarsening;
mod connectivity;
mod cost_scale;
pub(super) mod device;
pub(super) mod device_multiscale;
mod driver;
mod multiscale;
mod normalised;
pub(super) mod record;
mod row_sample;
pub(super) mod scaling;
pub(super) mod scheduling;
mod shards;
mod solver;
pub(super) mod support;

pub use shards::withdraw;
pub use solver::Sinkhorn;

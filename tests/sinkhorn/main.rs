//! Public API tests of the Sinkhorn solver.

mod accuracy;
mod campaign;
#[path = "../common/mod.rs"]
mod common;
mod cost_scale;
mod coupling;
mod edge_cases;
mod errors;
mod fixed_iterations;
mod gradients;
mod losses;
mod matrix_batches;
mod multiscale;
mod properties;
mod shards;
mod solver_control;
mod support;
mod zero_mass;

//! Transport under regularisers other than entropy, on a dense cost matrix.

mod elementwise;
mod laplacian;
mod log_squared;
mod newton;
mod solver;
mod wdwd;

pub(crate) use log_squared::solve as solve_log_squared;
pub use log_squared::{log_squared, log_squared_into};
pub(crate) use solver::Workspace;
pub use solver::{Regularised, Summary};
pub(crate) use wdwd::{solve as solve_wdwd, solve_on_device as solve_wdwd_on_device};
pub use wdwd::{wdwd, wdwd_into};

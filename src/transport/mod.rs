//! Optimal transport solvers, written once for all backends.

mod conditional;
mod conjugate_gradient;
mod coupling;
mod divergence;
mod gradients;
mod loss;
mod matrix_batch;
mod problem;
mod process_group;
pub(crate) mod regularised;
mod sinkhorn;
pub(crate) mod truncation;
mod weight_total;

pub use conditional::{ConditionalGradients, sample_weights};
pub use coupling::{Coupling, Matches};
pub use divergence::Divergence;
pub use gradients::Gradients;
pub use loss::{BatchError, Completion, Loss, LossGradients};
pub use matrix_batch::MatrixBatch;
pub use problem::Problem;
pub use process_group::{AllReduce, Reduce};
pub use regularised::{Regularised, Summary, log_squared, log_squared_into, wdwd, wdwd_into};
pub use sinkhorn::{Sinkhorn, withdraw};
pub use weight_total::WeightTotal;

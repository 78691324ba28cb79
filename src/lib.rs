//! Hand-written SIMD and CUDA kernels for learning with optimal transport.
//!
//! Describe a [`Problem`], solve it with [`Sinkhorn`], and read plans and gradients from a [`Coupling`]:
//!
//! ```
//! use wasserkern::{MatrixView, Problem, Sinkhorn};
//!
//! let x = MatrixView::new(&[0.0f32, 0.0, 1.0, 0.0, 0.0, 1.0], 3, 2)?;
//! let y = MatrixView::new(&[0.0f32, 1.5, 0.0, 0.5, 1.0, 0.5], 3, 2)?;
//! let problem = Problem::points(x, y);
//!
//! let solver = Sinkhorn::new().eps(0.05);
//! let solution = solver.solve(&problem)?;
//! assert!(solution.marginal_error <= 1e-3);
//! assert!((solution.transport_cost - 0.25).abs() < 1e-2);
//!
//! let matches = solver.coupling(&problem, &solution)?.matches(1)?;
//! assert_eq!(matches.columns.as_slice(), [1, 2, 0]);
//! # Ok::<(), wasserkern::Error>(())
//! ```
//!
//! For a training loop, [`Sinkhorn::solve_losses`] solves a batch of [`Loss`]es whose arrays may stay on a GPU.
//!
//! The other kernels take a [`Runtime`]: [`Dense`], [`Conditional`], [`wdwd`], [`log_squared`],
//! [`nearest_neighbours`] and [`sign_product`]. The [`tape`] trains networks, `models` provides estimators, and
//! `bounds` computes their generalisation bounds.
#![cfg_attr(
    not(all(feature = "cuda", target_pointer_width = "64")),
    allow(dead_code, reason = "only the CUDA backend uses it")
)]

mod array;
mod backend;
#[cfg(feature = "models")]
pub mod bounds;
#[cfg(test)]
mod conformance;
pub mod cpu;
#[cfg(all(feature = "cuda", target_pointer_width = "64"))]
mod cuda;
mod dtype;
mod error;
mod geometry;
#[cfg(feature = "models")]
pub mod models;
mod observer;
mod ops;
mod reference;
mod runtime;
mod solution;
pub mod tape;
mod transport;

pub use array::{Destination, Dtype, Matrix, MatrixView, Operand, Precision, Real, View};
pub use backend::{Conditional, DeviceAllocator, PairCost, Prior, Support};
pub use error::{Error, Result};
pub use geometry::Cost;
pub use half;
pub use observer::{Losses, Observer, Progress};
pub use ops::{Dense, Neighbours, nearest_neighbours, sign_product};
pub use runtime::{Device, Runtime};
pub use solution::Solution;
pub use transport::{
    AllReduce, BatchError, Completion, ConditionalGradients, Coupling, Divergence, Gradients, Loss,
    LossGradients, Matches, MatrixBatch, Problem, Reduce, Regularised, Sinkhorn, Summary, WeightTotal,
    log_squared, log_squared_into, sample_weights, wdwd, wdwd_into, withdraw,
};

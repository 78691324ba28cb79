//! A warm start for a problem with far more rows than columns, from a sample of the rows.
//!
//! The semi-dual is a mean over the rows, so the column potential of `s` sampled rows leaves a
//! marginal error of about `√(m / s)` on all of them. That replaces annealing and the first iterations.

use super::cost_scale::sample_indices;
use super::driver::solve_coarse_problem;
use super::normalised::NormalisedProblem;
use crate::backend::sinkhorn::{Accuracy, ControllerConfig, Eps, Settings};
use crate::error::Result;
use crate::geometry::PointClouds;
use crate::runtime::Runtime;
use crate::transport::problem::{Marginal, Problem};
use crate::transport::truncation::groups::gather_points;

/// The fewest sampled rows for each column, which give a marginal error of about 0.05, and in total.
const MIN_ROWS_PER_COLUMN: usize = 256;
const MIN_SAMPLE_ROWS: usize = 1024;
/// The sample has at least one in this many rows, and is not worth solving if it must have over twice that.
const SAMPLING_RATIO: usize = 16;

/// The column potential of a sample of the rows, if `problem` is a cold start on host points and has enough rows.
pub(super) fn solve_row_sample(
    problem: &NormalisedProblem<'_>,
    config: &ControllerConfig,
    runtime: &Runtime<'_>,
) -> Result<Option<Vec<f64>>> {
    let (row_count, column_count) = problem.geometry.shape();
    let sample_size =
        column_count.saturating_mul(MIN_ROWS_PER_COLUMN).max(MIN_SAMPLE_ROWS).max(row_count / SAMPLING_RATIO);
    let is_worthwhile = column_count > 1 && row_count / sample_size >= SAMPLING_RATIO / 2;
    let is_cold_start = problem.warm_start.is_none() && !config.is_fixed;
    let Some(PointClouds { x, y, cost }) = problem.geometry.as_point_clouds() else { return Ok(None) };
    if !is_worthwhile || !is_cold_start || problem.geometry.is_on_device() {
        return Ok(None);
    }

    let rows = sample_indices(&problem.a.weights, sample_size, 0.618_033_988_749_895);
    let sample = gather_points(x, &rows.map(|i| i as usize).collect::<Vec<_>>(), x.dtype())?;
    let a = vec![problem.a.total / sample_size as f64; sample_size];
    let b: Vec<f64> = problem.b.weights.iter().map(|weight| weight * problem.b.total).collect();
    let get_rho = |marginal: &Marginal<'_>| Some(marginal.penalty.rho()).filter(|rho| rho.is_finite());
    let mut sampled = Problem::points(sample.view(), y)
        .cost(cost)
        .weights(Some(&a), Some(&b))
        .unbalanced(get_rho(&problem.a), get_rho(&problem.b));
    sampled.accuracy = Accuracy::default();
    // A tolerance far below the sampling error would gain nothing.
    let tol = problem.settings.tol.max(0.3 * (column_count as f64 / sample_size as f64).sqrt());
    let settings = Settings { eps: Eps::Absolute(config.final_eps), tol, ..problem.settings };
    Ok(solve_coarse_problem(&sampled, settings, runtime)?.map(|solution| solution.g))
}

//! The reduction of a problem to its support: the points of positive weight.
//!
//! The other points affect no result. Their potentials, which are the gradients in their weights, follow from one
//! softmin against the solved potential of the other side.

use std::sync::OnceLock;

use super::normalised::compute_potential;
use crate::array::{Dtype, View};
use crate::backend::sinkhorn::{
    ImplicitPlan, MAX_LANE_ENTRIES, MAX_LOG_MASS_RATIO, PlanReduction, build_cost_range_error, softmin,
};
use crate::error::{Error, Result};
use crate::geometry::{GatheredGeometry, Geometry};
use crate::observer::Progress;
use crate::runtime::Runtime;
use crate::solution::Solution;
use crate::transport::problem::Problem;
use crate::transport::truncation::{load_plan, select_values};

/// The fraction of the pairs up to which solving only those saves more time than copying them takes.
const MAX_KEPT_FRACTION: f64 = 0.7;
/// The limit on the copy of a cost matrix.
const MAX_COPY_BYTES: usize = 256 << 20;
/// The pairs of dropped and kept points that are gathered at a time.
const BLOCK_ENTRIES: usize = 1 << 22;
/// Up to this many pairs, a scalar softmin is faster than loading a plan.
const MAX_SCALAR_ENTRIES: usize = 256;

/// The first cost matrix of a batch that was found to be valid. Problems that share it do not read all of it again.
pub(super) type ValidatedMatrix<'a> = OnceLock<View<'a>>;

/// A copy of the points of a problem that have weight.
pub(in crate::transport) struct Support {
    /// The indices of the kept rows and columns.
    pub indices: [Vec<usize>; 2],
    geometry: GatheredGeometry,
    weights: [Option<Vec<f64>>; 2],
}

/// The indices of `len` points whose weight is positive, or else of those whose weight is not.
fn list_points(weights: Option<&[f64]>, len: usize, has_weight: bool) -> Vec<usize> {
    (0..len).filter(|&i| weights.is_none_or(|weights| weights[i] > 0.0) == has_weight).collect()
}

impl Support {
    /// Whether a solve on the support is faster. The problem need not be valid.
    pub fn is_worthwhile(problem: &Problem<'_>) -> bool {
        let (geometry, entry_count) = (problem.geometry, problem.geometry.count_entries());
        if entry_count <= MAX_LANE_ENTRIES || geometry.is_on_device() {
            return false;
        }
        let compute_kept_fraction = |weights: Option<&[f64]>| {
            weights.map_or(1.0, |weights| {
                weights.iter().filter(|&&weight| weight > 0.0).count() as f64 / weights.len() as f64
            })
        };
        let fraction = compute_kept_fraction(problem.a) * compute_kept_fraction(problem.b);
        let copy_bytes = fraction * entry_count as f64 * geometry.dtype().size_in_bytes() as f64;
        fraction <= MAX_KEPT_FRACTION
            && (geometry.as_matrix().is_none() || copy_bytes <= MAX_COPY_BYTES as f64)
    }

    /// `None` unless it [is worthwhile](Self::is_worthwhile) and can be allocated. The weights must be valid.
    pub fn gather(problem: &Problem<'_>) -> Option<Self> {
        if !Self::is_worthwhile(problem) {
            return None;
        }
        let (n, m) = problem.geometry.shape();
        let (rows, columns) = (list_points(problem.a, n, true), list_points(problem.b, m, true));
        let geometry = problem.geometry.gather(&rows, &columns).ok()?;
        let weights =
            [problem.a.map(|a| select_values(a, &rows)), problem.b.map(|b| select_values(b, &columns))];
        Some(Self { indices: [rows, columns], geometry, weights })
    }

    /// `problem` on the support, without its warm start.
    pub fn reduce_problem<'a>(&'a self, problem: &Problem<'a>) -> Problem<'a> {
        let [a, b] = self.weights.each_ref().map(Option::as_deref);
        Problem { geometry: self.geometry.view(), a, b, warm_start: None, ..*problem }
    }

    pub fn reduce_potentials(&self, f: &[f64], g: &[f64]) -> (Vec<f64>, Vec<f64>) {
        (select_values(f, &self.indices[0]), select_values(g, &self.indices[1]))
    }

    /// The solution of `problem`, from that of its support.
    fn expand_solution(
        &self,
        problem: &Problem<'_>,
        mut solution: Solution,
        runtime: &Runtime<'_>,
    ) -> Result<Solution> {
        let lengths: [usize; 2] = problem.geometry.shape().into();
        for ((potential, indices), len) in
            [&mut solution.f, &mut solution.g].into_iter().zip(&self.indices).zip(lengths)
        {
            let reduced = std::mem::replace(potential, vec![0.0; len]);
            indices.iter().zip(reduced).for_each(|(&index, value)| potential[index] = value);
        }
        complete_potentials(problem, &mut solution, runtime).map(|()| solution)
    }
}

/// Calls `solve` on the support of `problem`. Returns `None` if that is not worthwhile, or an input is invalid.
pub(super) fn solve_on_support<'a>(
    problem: &Problem<'a>,
    validated: &ValidatedMatrix<'a>,
    runtime: &Runtime<'_>,
    solve: &dyn Fn(&Problem<'_>) -> Result<Solution>,
) -> Option<Result<Solution>> {
    if !Support::is_worthwhile(problem) {
        return None;
    }
    let [a, b] = problem.build_balanced_marginals(None).ok()?;
    // An invalid entry is an error even where there is no weight.
    let matrix = problem.geometry.as_matrix();
    if !matrix.zip(validated.get()).is_some_and(|(matrix, valid)| matrix.is_same_view(*valid)) {
        if problem.geometry.find_invalid_entry([problem.a, problem.b]).is_some() {
            return None;
        }
        matrix.map(|matrix| validated.get_or_init(|| matrix));
    }
    let support = Support::gather(problem)?;
    let start = problem.warm_start.map(|(f, g)| support.reduce_potentials(f, g));
    let unreduced = (problem.geometry, [&*a.weights, &*b.weights]);
    let reduced = Problem {
        warm_start: start.as_ref().map(|(f, g)| (&f[..], &g[..])),
        unreduced: Some(&unreduced),
        ..support.reduce_problem(problem)
    };
    Some(match solve(&reduced) {
        Ok(solution) => support.expand_solution(problem, solution, runtime),
        Err(Error::NotConverged { last, tol, cause }) => support
            .expand_solution(problem, *last, runtime)
            .and_then(|last| Err(Error::NotConverged { last: Box::new(last), tol, cause })),
        // Its index is one of the support, so the entry is searched for again.
        Err(Error::InvalidEntry { .. }) => {
            Err(problem.diagnose_error(build_cost_range_error(), None, runtime))
        }
        Err(error) => Err(problem.diagnose_error(error, None, runtime)),
    })
}

/// Writes the potentials of the points without weight, from those of the other side's support.
pub(super) fn complete_potentials(
    problem: &Problem<'_>,
    solution: &mut Solution,
    runtime: &Runtime<'_>,
) -> Result<()> {
    let Solution { f, g, eps, precision, .. } = solution;
    // Points are centred, and a distant one would cancel the digits of the others in f32.
    let precision = if problem.geometry.as_matrix().is_some() { *precision } else { Dtype::F64 };
    for is_transposed in [false, true] {
        let (geometry, weights, penalty, potential, other_weights, other_potential) = match is_transposed {
            false => (problem.geometry, problem.a, problem.row_penalty, &mut *f, problem.b, &*g),
            true => {
                (problem.geometry.transposed(), problem.b, problem.column_penalty, &mut *g, problem.a, &*f)
            }
        };
        let Some(weights) = weights.filter(|weights| weights.contains(&0.0)) else { continue };
        let total: f64 = weights.iter().sum();
        let unit_weights: Vec<f64> = weights.iter().map(|weight| weight / total).collect();
        let limit = softmin(potential, &unit_weights, penalty.rho()) + MAX_LOG_MASS_RATIO * penalty.rho();

        let columns = list_points(other_weights, other_potential.len(), true);
        let b = other_weights
            .map_or_else(|| vec![1.0 / columns.len() as f64; columns.len()], |b| select_values(b, &columns));
        let g = select_values(other_potential, &columns);
        for rows in list_points(Some(weights), weights.len(), false)
            .chunks(BLOCK_ENTRIES.div_ceil(columns.len()).max(256))
        {
            runtime.notify(Progress::Working)?;
            let block = geometry.gather(rows, &columns)?;
            let softmins = compute_row_softmins(block.view(), [&b, &g], *eps, precision, runtime)?;
            for (&i, softmin) in rows.iter().zip(softmins) {
                potential[i] = compute_potential(softmin, penalty, *eps, limit);
            }
        }
    }
    Ok(())
}

/// `softmin(C[i] - g; b, eps)` for each row. It is infinite for a row without a finite cost.
pub(super) fn compute_row_softmins(
    geometry: Geometry<'_>,
    [b, g]: [&[f64]; 2],
    eps: f64,
    precision: Dtype,
    runtime: &Runtime<'_>,
) -> Result<Vec<f64>> {
    if let Some(costs) = geometry.as_matrix().filter(|costs| !costs.is_on_device())
        && geometry.count_entries() <= MAX_SCALAR_ENTRIES
    {
        let total: f64 = b.iter().sum();
        let unit_weights: Vec<f64> = b.iter().map(|b| b / total).collect();
        let compute_softmin = |i| {
            let values: Vec<f64> = g.iter().enumerate().map(|(j, g)| costs.get(i, j) - g).collect();
            // `min` replaces the NaN of a row without a finite cost.
            (softmin(&values, &unit_weights, eps) - eps * total.ln()).min(f64::INFINITY)
        };
        return Ok((0..costs.rows()).map(compute_softmin).collect());
    }
    let ones = vec![1.0; geometry.shape().0];
    let plan = ImplicitPlan { geometry, a: &ones, b, f: &ones, g, eps, precision, is_ordered: false };
    let softmins = load_plan(plan, runtime).reduce(PlanReduction::Softmins)?;
    // A huge cost may overflow in f32.
    match precision == Dtype::F32 && !softmins.iter().all(|softmin| softmin.is_finite()) {
        true => compute_row_softmins(geometry, [b, g], eps, Dtype::F64, runtime),
        false => Ok(softmins),
    }
}

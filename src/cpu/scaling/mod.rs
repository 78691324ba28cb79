//! Sinkhorn's matrix scaling on a stored kernel (Cuturi, 2013), with the stabilisation of Schmitzer (2019).
//!
//! ```text
//! beta[j]  = min_i C[i][j]                                   over the rows with weight, or a warm start's potential
//! alpha[i] = min_j (C[i][j] - beta[j])                       over the columns with weight
//! K[i][j]  = exp((alpha[i] + beta[j] - C[i][j]) / eps)       at most 1, with a 1 in every row and column
//! u        = exp(-alpha / eps), and then in each iteration:  v = b / Kᵀu,  u = a / Kv
//! ```
//!
//! The first column scaling cancels `beta`, so the iterates are those of `exp(-C / eps)`. After each half-step they
//! give the potentials `alpha + eps ln(u / a)` and `beta + eps ln(v / b)`.
//!
//! A problem that f32 does not resolve is solved again in f64, and is declined if that fails too.

mod lanes;
mod newton;
mod row_passes;
mod rows;

use std::f64::consts::LOG2_E;

use super::context::CpuContext;
use super::simd::{Float, Isa, with_simd};
use crate::array::{Dtype, Output, with_dtype, with_output};
use crate::backend::sinkhorn::{
    Iterate, IterationLimit, MAX_LANE_ENTRIES, RoundingModel, ScaledIterate, ScalingProblem, Settings,
};
use crate::error::Result;
use crate::observer::{Progress, notify};

/// The problems of one call, and their results so far.
struct ScalingJob<'a> {
    problems: &'a [ScalingProblem<'a>],
    shape: (usize, usize),
    tol: f64,
    /// Whether plans are written instead of iterates.
    writes_plans: bool,
    results: Vec<Option<ScaledIterate>>,
    /// The last iteration that the observer has received. A second attempt does not repeat it.
    reported_iterations: usize,
    cpu: CpuContext<'a>,
}

/// See [`ScalingSolver::scale_problems`](crate::backend::sinkhorn::ScalingSolver::scale_problems).
pub(super) fn scale_problems(
    isa: Isa,
    problems: &[ScalingProblem<'_>],
    settings: Settings,
    mut plans: Option<Output<'_>>,
    cpu: CpuContext<'_>,
) -> Result<Vec<Option<ScaledIterate>>> {
    let Some(first) = problems.first() else { return Ok(Vec::new()) };
    let (shape @ (n, m), results) = (first.costs.shape(), problems.iter().map(|_| None).collect());
    let mut job = ScalingJob {
        problems,
        shape,
        tol: settings.tol,
        writes_plans: plans.is_some(),
        results,
        reported_iterations: 0,
        cpu,
    };
    match settings.limit {
        IterationLimit::AtMost(limit) => {
            with_simd!(isa, simd => newton::solve_to_tolerance(simd, &mut job, limit))?
        }
        IterationLimit::Exactly(count) => {
            let initial_precision = settings.get_initial_precision(first.costs.dtype());
            let uses_lanes = n.saturating_mul(m) <= MAX_LANE_ENTRIES && first.start.is_none();
            for precision in [Dtype::F32, Dtype::F64] {
                if precision >= initial_precision && job.results.iter().any(Option::is_none) {
                    with_simd!(isa, simd => with_dtype!(precision, T => match uses_lanes {
                        true => lanes::run_iterations::<_, T>(simd, &mut job, count, &mut plans),
                        false => rows::run_iterations::<_, T>(simd, &mut job, count, &mut plans),
                    }))?;
                }
            }
        }
    }
    Ok(job.results)
}

impl ScalingJob<'_> {
    fn list_unsolved(&self) -> Vec<usize> {
        (0..self.problems.len()).filter(|&index| self.results[index].is_none()).collect()
    }

    /// Whether the observer receives each iteration. In a batch it is only polled.
    fn reports_iterations(&self) -> bool {
        self.problems.len() == 1 && self.cpu.context.observer.is_some()
    }

    fn report_iteration(&mut self, iterations: usize, marginal_error: f64) -> Result<()> {
        if !self.reports_iterations() || iterations <= self.reported_iterations {
            return self.cpu.poll_observer();
        }
        self.reported_iterations = iterations;
        let eps = self.problems[0].eps;
        notify(
            self.cpu.context.observer,
            Progress::Iteration { iterations, eps, target_eps: eps, marginal_error },
        )
    }

    /// The rounding error of a plan in `T`, if `tol` allows it. `offsets` are the largest magnitudes of `alpha` and
    /// `beta`. The latter is subtracted exactly, but limits a plan that is evaluated from the potentials.
    #[inline(always)]
    fn check_rounding<T: Float>(&self, index: usize, [alpha, beta]: [f64; 2]) -> Option<f64> {
        let offset = if self.writes_plans && beta.is_finite() { alpha } else { alpha + beta };
        let model = RoundingModel { dtype: T::DTYPE, is_centred: false, dimension: 0 };
        let scale = compute_score_scale::<T>(self.problems[index].eps)?;
        let rounding = model.estimate_score_error(offset * scale, 0.0) + model.estimate_summation_error();
        (offset.is_finite() && rounding <= self.tol / 4.0).then_some(rounding)
    }

    /// Records a solved problem, unless it needs f64 to resolve its transport cost.
    #[inline(always)]
    fn accept<T: Float>(&mut self, index: usize, iterate: Iterate, iterations: usize, rounding: f64) {
        let is_imprecise = T::DTYPE == Dtype::F32
            && !self.writes_plans
            && rounding * self.problems[index].eps > 8.0 * self.tol * iterate.transport_cost.abs();
        if !is_imprecise && iterate.transport_cost.is_finite() {
            self.results[index] = Some(ScaledIterate { iterate, iterations, precision: T::DTYPE, rounding });
        }
    }
}

/// The plan of problem `index`, of `entry_count` entries.
#[inline(always)]
fn select_plan<'p>(plans: &'p mut Output<'_>, index: usize, entry_count: usize) -> Output<'p> {
    let range = index * entry_count..(index + 1) * entry_count;
    with_output!(plans, entries => (&mut entries[range]).into())
}

/// `log2(e) / eps`, if it is far from the limits of `T`.
#[inline(always)]
fn compute_score_scale<T: Float>(eps: f64) -> Option<f64> {
    let min_scale = T::MIN_NORMAL * T::MANTISSA_SCALE;
    Some(LOG2_E / eps).filter(|scale| (min_scale..=min_scale.recip()).contains(scale))
}

/// The largest safe `max(1, Σu) · max(1, Σv)`, over the smallest positive weight.
///
/// An entry of `K` that underflowed is below `2^(1 - FLUSH_EXPONENT)`. Up to this limit, all such entries together are
/// below the rounding error of any row or column sum, and no scaling overflows or underflows.
#[inline(always)]
fn compute_scaling_limit<T: Float>() -> f64 {
    T::DTYPE.epsilon() * (T::FLUSH_EXPONENT - 1.0).exp2()
}

/// The iterate of a scaled kernel. `get_row(i)` is `[alpha, u]`, and `get_column(j)` is `[beta, v, Kᵀu]`.
fn build_iterate(
    &ScalingProblem { a, b, eps, .. }: &ScalingProblem<'_>,
    get_row: &dyn Fn(usize) -> [f64; 2],
    get_column: &dyn Fn(usize) -> [f64; 3],
    transport_cost: f64,
) -> Iterate {
    let compute_potential = |offset: f64, scaling: f64, weight: f64| {
        if weight > 0.0 { offset + eps * (scaling / weight).ln() } else { 0.0 }
    };
    let compute_row = |(i, &a): (usize, &f64)| {
        let [alpha, u] = get_row(i);
        compute_potential(alpha, u, a)
    };
    let compute_column = |(j, &b): (usize, &f64)| {
        let [beta, v, sum] = get_column(j);
        (compute_potential(beta, v, b), b - v * sum)
    };
    let (g, residual) = b.iter().enumerate().map(compute_column).unzip();
    Iterate { row_softmin: a.iter().enumerate().map(compute_row).collect(), g, residual, transport_cost }
}

//! The host's part of a solve by [matrix scaling](crate::backend::sinkhorn::ScalingSolver): which problems may use it,
//! their `eps`, and the tests and results that they share with the log-domain solver.

use super::accuracy::{Evaluation, estimate_errors};
use super::normalised::{FinalIterate, NormalisedProblem};
use super::support::complete_potentials;
use crate::array::{Dtype, Output, Real, View, with_view};
use crate::backend::sinkhorn::{
    CostStatistics, MAX_LANE_ENTRIES, ScaledIterate, ScalingProblem, SemiDualStats, Settings, SolveStatus,
    can_scale_to_tolerance, softmin,
};
use crate::error::{Error, Result};
use crate::runtime::Runtime;
use crate::solution::Solution;
use crate::transport::problem::Problem;

/// What the problems of one call to the backend have in common.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::transport) struct ScalingGroup {
    shape: (usize, usize),
    dtype: Dtype,
    has_warm_start: bool,
}

impl ScalingGroup {
    /// `None` if `problem` must be solved in the log domain.
    pub fn find(problem: &Problem<'_>, settings: Settings, runtime: &Runtime<'_>) -> Option<Self> {
        let costs = problem.geometry.as_matrix().filter(|costs| !costs.is_on_device())?;
        let (shape, has_warm_start) = (costs.shape(), problem.warm_start.is_some());
        let is_balanced = problem.row_penalty.is_exact() && problem.column_penalty.is_exact();
        let is_supported =
            settings.has_fixed_iterations() || (!has_warm_start && can_scale_to_tolerance(shape));
        (is_balanced && is_supported && runtime.backend().get_scaling_solver().is_some()).then(|| Self {
            shape,
            dtype: costs.dtype(),
            has_warm_start,
        })
    }
}

/// A valid problem of some [`ScalingGroup`], with its `eps`.
pub(in crate::transport) struct PreparedProblem<'a> {
    normalised: NormalisedProblem<'a>,
    /// It is left at zero if neither `eps` nor the error estimates need it.
    statistics: CostStatistics,
    eps: f64,
    /// The start for [`Settings::starts_from_zero`], or else empty.
    zeros: Vec<f64>,
}

impl<'a> PreparedProblem<'a> {
    /// `None` if the problem is invalid. The log-domain solver then finds the cause.
    pub fn new(problem: &Problem<'a>, settings: Settings, runtime: &Runtime<'_>) -> Result<Option<Self>> {
        match Self::prepare(problem, settings, runtime) {
            Err(Error::Cancelled) => Err(Error::Cancelled),
            result => Ok(result.ok().flatten()),
        }
    }

    fn prepare(problem: &Problem<'a>, settings: Settings, runtime: &Runtime<'_>) -> Result<Option<Self>> {
        let ((n, m), is_fixed) = (problem.geometry.shape(), settings.has_fixed_iterations());
        let normalised = NormalisedProblem::with_orientation(problem, settings, None, !is_fixed && m > n)?;
        let statistics = match normalised.geometry.as_matrix() {
            _ if is_fixed && !normalised.settings.eps.is_relative() => Some(CostStatistics::default()),
            Some(costs) if n * m <= MAX_LANE_ENTRIES => {
                compute_small_statistics(costs, &normalised.a.weights, &normalised.b.weights)
            }
            _ => {
                let mut loaded = runtime.backend().load_problem(normalised.describe(0), runtime.context())?;
                Some(loaded.compute_results(&[normalised.request_cost_statistics()])?.cost_statistics)
            }
        };
        let Some(statistics) = statistics else { return Ok(None) };
        let eps = normalised.resolve_eps(statistics, runtime)?;
        let zeros = vec![0.0; if is_fixed && settings.starts_from_zero { m } else { 0 }];
        Ok(Some(Self { normalised, statistics, eps, zeros }))
    }

    pub fn describe(&self) -> ScalingProblem<'_> {
        let NormalisedProblem { geometry, a, b, warm_start, .. } = &self.normalised;
        ScalingProblem {
            costs: geometry.as_matrix().expect("only a cost matrix has a scaling group"),
            a: &a.weights,
            b: &b.weights,
            eps: self.eps,
            mass: a.total,
            start: warm_start.or((!self.zeros.is_empty()).then_some(&self.zeros)),
        }
    }

    /// `None` if the iterate does not meet the tolerance with its error estimates.
    fn build_solution(&self, scaled: ScaledIterate, runtime: &Runtime<'_>) -> Result<Option<Solution>> {
        let (ScaledIterate { iterate, iterations, precision, rounding }, eps) = (scaled, self.eps);
        let problem = &self.normalised;
        let stats = SemiDualStats {
            row_value: softmin(&iterate.row_softmin, &problem.a.weights, f64::INFINITY),
            column_value: softmin(&iterate.g, &problem.b.weights, f64::INFINITY),
            error: iterate.residual.iter().map(|residual| residual.abs()).sum(),
            truncation: 0.0,
            rounding,
            is_f64: precision == Dtype::F64,
        };
        let mut min_divergence = 0.0;
        if !problem.settings.has_fixed_iterations() {
            let totals = problem.get_totals();
            let error = stats.error + rounding + totals.estimate_potential_rounding(&stats, eps);
            let evaluation =
                Evaluation { iterate: &iterate, stats: &stats, eps, cost_statistics: self.statistics };
            let estimate = estimate_errors(problem, &evaluation, runtime)?;
            if !(error <= totals.subtract_total_mismatch(problem.settings.tol) && estimate.excess <= 1.0) {
                return Ok(None);
            }
            min_divergence = estimate.min_divergence;
        }
        // No column counts as negligible: those with weight were all updated, and the others are completed afterwards.
        let (termination, negligible_mass) = (SolveStatus::Completed, f64::NEG_INFINITY);
        let last = FinalIterate {
            iterate,
            stats,
            eps,
            iterations,
            termination,
            precision,
            negligible_mass,
            min_divergence,
        };
        let solution = problem.build_solution(last, runtime)?;
        Ok((solution.value + solution.transport_cost).is_finite().then_some(solution))
    }
}

/// The statistics of a matrix that is too small to be worth loading. `None` if a square may overflow, or one is NaN.
fn compute_small_statistics(costs: View<'_>, a: &[f64], b: &[f64]) -> Option<CostStatistics> {
    let sum_moments = |pivot: f64| {
        let mut moments = [0.0; 3];
        with_view!(costs, costs => for (i, a) in a.iter().enumerate() {
            for (j, b) in b.iter().enumerate() {
                let offset = costs.get(i, j).to_f64() - pivot;
                if offset != f64::INFINITY {
                    let terms = [a * b, a * b * offset, a * b * offset * offset];
                    moments = std::array::from_fn(|k| moments[k] + terms[k]);
                }
            }
        });
        moments.map(|moment| moment / moments[0])
    };
    let pivot = sum_moments(0.0)[1];
    let [_, offset, squares] = sum_moments(pivot);
    let (mean, deviation) = (pivot + offset, (squares - offset * offset).abs().sqrt());
    (mean.abs() + deviation <= 1e100).then_some(CostStatistics { mean, deviation, interaction: deviation })
}

/// Runs the backend's solver, which a [`ScalingGroup`] has shown to exist.
pub(in crate::transport) fn scale_problems(
    problems: &[ScalingProblem<'_>],
    settings: Settings,
    plans: Option<Output<'_>>,
    runtime: &Runtime<'_>,
) -> Result<Vec<Option<ScaledIterate>>> {
    let solver = runtime.backend().get_scaling_solver().expect("the problems have a scaling group");
    solver.scale_problems(problems, settings, plans, runtime.context())
}

/// Solves problems of one [`ScalingGroup`]. Those that give `None` are left to the log-domain solver.
pub(super) fn solve_by_scaling(
    problems: &[&Problem<'_>],
    settings: Settings,
    runtime: &Runtime<'_>,
) -> Result<Vec<Option<Solution>>> {
    let mut prepared = Vec::with_capacity(problems.len());
    for problem in problems {
        prepared.push(PreparedProblem::new(problem, settings, runtime)?);
    }
    let descriptions: Vec<_> = prepared.iter().flatten().map(PreparedProblem::describe).collect();
    let mut iterates = scale_problems(&descriptions, settings, None, runtime)?.into_iter();
    let mut solutions = Vec::with_capacity(problems.len());
    for (problem, prepared) in problems.iter().zip(&prepared) {
        let mut solution = None;
        if let Some(prepared) = prepared
            && let Some(scaled) = iterates.next().flatten()
        {
            solution = prepared.build_solution(scaled, runtime)?;
        }
        if let Some(solution) = &mut solution {
            complete_potentials(problem, solution, runtime)?;
        }
        solutions.push(solution);
    }
    Ok(solutions)
}

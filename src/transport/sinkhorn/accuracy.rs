//! Error estimates for an iterate that meets the marginal tolerance.
//!
//! The iterate's plan is optimal for the column marginal `c`, and the solution is optimal for `t`. A small residual
//! `r = t - c` does not bound the difference between their costs, since its mass may have to move far. With
//! `χ² = Σ r² / max(t, c)` and the cost's deviation `σ`, that difference has four parts:
//!
//! ```text
//! first order   |<r, g>|                    g is the derivative of the value in the column marginal
//! entropic      |r|₁ eps ln(1 / |r|₁) / 2   residual-sized entries cost this much more than their row's minimum
//! diffusive     χ² (σ + eps) / 2            r flows through connected mass; σ / 2 bounds the Poincaré constant
//! bottleneck    χ σ                         r crosses gaps, by Cauchy-Schwarz; `connectivity` gives a sharper estimate
//! ```
//!
//! The dual value has no first-order or entropic error. The diffusive term is also the mean squared error of the rows'
//! displacements, from which the gradients follow. These are estimates, which `tests/sinkhorn/campaign.rs` checks.

use super::connectivity::estimate_bottleneck_cost;
use super::cost_scale::is_out_of_range;
use super::normalised::NormalisedProblem;
use crate::backend::sinkhorn::{CostStatistics, Iterate, SemiDualStats};
use crate::error::Result;
use crate::geometry::Cost;
use crate::runtime::Runtime;

/// The limit on the estimated relative error of a value, a cost or a divergence, as a multiple of `tol`. The documented
/// accuracy is `10 · tol`; the margin allows for error in the estimate, which is not a bound.
const VALUE_TOLERANCE: f64 = 8.0;
/// The same for a gradient, whose documented accuracy is `50 · tol`.
const GRADIENT_TOLERANCE: f64 = 40.0;
/// Under the cosine cost, the assumed ratio of the mean squared displacement to the transport cost. On a sphere,
/// entropic blur does not contract the points, so the gradient can be far smaller than the cost suggests.
const MIN_COSINE_DISPLACEMENT: f64 = 1.0 / 128.0;

/// How an iterate compares with its [`Accuracy`](crate::backend::sinkhorn::Accuracy).
#[derive(Clone, Copy, Default)]
pub(super) struct ErrorEstimate {
    /// The factor by which the residual must still fall; at most 1 if the iterate is accurate.
    pub excess: f64,
    /// The smallest divergence that the iterate resolves.
    pub min_divergence: f64,
}

/// An evaluation of the semi-dual, for the plan of mass 1.
pub(super) struct Evaluation<'e> {
    pub iterate: &'e Iterate,
    pub stats: &'e SemiDualStats,
    pub eps: f64,
    /// Outliers and penalties are included.
    pub cost_statistics: CostStatistics,
}

pub(super) fn estimate_errors(
    problem: &NormalisedProblem<'_>,
    evaluation: &Evaluation<'_>,
    runtime: &Runtime<'_>,
) -> Result<ErrorEstimate> {
    let &Evaluation {
        iterate: Iterate { row_softmin, g, residual, transport_cost },
        stats,
        eps,
        cost_statistics,
    } = evaluation;
    let deviation =
        if is_out_of_range(cost_statistics, problem.geometry) { f64::MAX } else { cost_statistics.deviation };
    let (accuracy, tol, mass) =
        (problem.accuracy, problem.settings.tol, problem.get_totals().compute_gauge(stats, eps).mass);
    let targets = problem.compute_targets(g, stats);
    let (mut chi_squared, mut first_order) = (0.0, 0.0);
    for ((&r, &t), g) in residual.iter().zip(&*targets).zip(g).filter(|((_, t), _)| **t > 0.0) {
        chi_squared += r * r / t.max(t - r);
        first_order += r * (g - stats.column_value);
    }
    let error = (stats.error + stats.truncation + stats.rounding).clamp(f64::MIN_POSITIVE, 0.3);
    let entropic = -error * error.ln() * eps / 2.0;
    let cost_scale = transport_cost.abs();
    let divergence = accuracy.divergence.map_or(f64::INFINITY, |magnitude| magnitude / mass);

    let (mut bottleneck, mut diffusive) = (0.0, chi_squared * eps);
    if problem.is_symmetric {
        // The next averaged step is about the distance to the solution, and `|step · r|` bounds the duality gap.
        let damping = problem.b.penalty.compute_damping(eps);
        let steps = row_softmin.iter().zip(g).map(|(softmin, g)| (softmin / damping - g) / 2.0);
        let mean_step: f64 = steps.clone().zip(&*targets).map(|(step, t)| step * t).sum();
        diffusive = diffusive.max(steps.zip(residual).map(|(step, r)| ((step - mean_step) * r).abs()).sum());
    } else {
        // The penalty on the columns makes the dual strongly concave.
        let max_duality_gap = if chi_squared > 0.0 { problem.b.penalty.rho() * chi_squared } else { 0.0 };
        bottleneck = (chi_squared.sqrt() * deviation).min(max_duality_gap);
        // Under a metric, splitting a path saves nothing, so the residual is cheap only along the existing flow.
        let is_metric = matches!(problem.geometry.get_cost_function(), Some(Cost::Euclidean | Cost::L1));
        let resistance = if is_metric { deviation * (deviation / cost_scale).max(1.0) } else { deviation };
        // Below the granularity of the weights, no subset of the points lacks mass that must cross a gap.
        let is_granular = error < problem.compute_mass_granularity();
        if is_granular {
            bottleneck = bottleneck.min(entropic);
        }
        diffusive = (chi_squared * (resistance + eps) / 2.0).min(bottleneck.max(diffusive));
        if is_granular && accuracy.is_perturbation && !is_metric {
            // Points are displaced by about `√divergence`, so potentials change by that times the diameter.
            bottleneck = bottleneck.min(4.0 * error * (divergence * deviation.max(eps)).sqrt());
        }
    }

    // The error budgets. What the other terms leave of them is available to the bottleneck term.
    let (value_tolerance, gradient_tolerance) = (VALUE_TOLERANCE * tol, GRADIENT_TOLERANCE * tol);
    let cost_error = first_order.abs() + entropic + diffusive;
    // Rounding errors mostly cancel in the value, which is a mean over the rows.
    let value_error = diffusive + eps * (stats.truncation / 2.0 + stats.rounding / 8.0);
    let cost_budget = if accuracy.transport_cost { value_tolerance * cost_scale } else { f64::INFINITY };
    // Until the divergence is known, a small fraction of the cost is its estimate.
    let likely_divergence =
        if accuracy.divergence == Some(f64::INFINITY) { cost_scale / 64.0 } else { divergence };
    let value_budget = value_tolerance * likely_divergence;
    if bottleneck > (cost_budget - cost_error).min(value_budget - value_error).max(0.0) {
        // Gaps that are cheaper than this cannot use up a budget, or are bridged by the blur.
        let min_gap_cost = (cost_budget.min(value_budget) / (8.0 * error)).max(eps);
        let grid_estimate = estimate_bottleneck_cost(problem, [&targets, residual], min_gap_cost, runtime)?;
        bottleneck = bottleneck.min(grid_estimate);
    }

    let min_scale = diffusive / gradient_tolerance.powi(2);
    let min_divergence = ((value_error + bottleneck) / value_tolerance).max(min_scale);
    let mut excess =
        ((value_error + bottleneck) / (value_tolerance * divergence)).max((min_scale / divergence).sqrt());
    if accuracy.transport_cost {
        excess = excess.max((cost_error + bottleneck) / cost_budget);
    }
    if let (true, Some(cost)) = (accuracy.transport_cost, problem.geometry.get_cost_function()) {
        let fraction = if cost == Cost::Cosine { MIN_COSINE_DISPLACEMENT } else { 1.0 };
        excess = excess.max((min_scale / (fraction * cost_scale)).sqrt());
        // If a distant mass of about `(mean / deviation)²` dominates the cost, it also dominates the gradient, in the
        // few columns that receive it.
        if cost_scale > cost_statistics.mean / 8.0 && deviation > cost_statistics.mean {
            excess =
                excess.max(error * (deviation / cost_statistics.mean).powi(2) / (2.0 * gradient_tolerance));
        }
    }
    Ok(ErrorEstimate { excess, min_divergence: mass * min_divergence })
}

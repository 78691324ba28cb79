//! The conversion of a problem to a backend's form, and of the final iterate back to a [`Solution`].
//!
//! Weights are scaled to sum to 1, and the problem is transposed if its geometry prefers that. The semi-dual is
//! invariant under constants added to `g`, so the [`Gauge`] is restored here.

use std::borrow::Cow;

use super::cost_scale::{WeightedCost, resolve_relative_eps};
use super::support::compute_row_softmins;
use crate::array::Dtype;
use crate::backend::sinkhorn::{
    Accuracy, Command, ControllerConfig, CostStatistics, Eps, Gauge, Iterate, IterationLimit, LevelHints,
    MAX_LOG_MASS_RATIO, MarginalPenalty, MarginalTotals, ProblemDescriptor, STAGE_RATIO, SemiDualStats,
    Settings, SolveStatus, is_column_active,
};
use crate::error::Result;
use crate::geometry::{Geometry, PointClouds};
use crate::runtime::Runtime;
use crate::solution::Solution;
use crate::transport::problem::{Marginal, Problem, UnreducedCost};
use crate::transport::process_group::ProcessGroup;

pub(super) struct NormalisedProblem<'a> {
    pub geometry: Geometry<'a>,
    /// The weights sum to 1; the totals are the caller's.
    pub a: Marginal<'a>,
    pub b: Marginal<'a>,
    is_transposed: bool,
    unreduced: Option<&'a UnreducedCost<'a>>,
    /// See [`ProblemDescriptor::unscaled_a`].
    unscaled_a: Vec<f64>,
    pub accuracy: Accuracy,
    /// The column potential to start from.
    pub warm_start: Option<&'a [f64]>,
    /// Whether both sides are the same, so that `f = g` at the solution.
    pub is_symmetric: bool,
    pub settings: Settings,
    pub level: LevelHints,
    /// Set if the rows are one process's shard. Their weights still sum to 1, but their total is the global one.
    process_group: Option<&'a ProcessGroup<'a>>,
}

/// The state in which a solve terminated.
pub(super) struct FinalIterate {
    pub iterate: Iterate,
    pub stats: SemiDualStats,
    pub eps: f64,
    pub iterations: usize,
    pub termination: SolveStatus,
    pub precision: Dtype,
    /// Columns with a target up to this were not updated.
    pub negligible_mass: f64,
    /// See [`Solution::min_divergence`].
    pub min_divergence: f64,
}

/// The annealing stages before the one at `eps`. The first is near a tenth of the interaction deviation, where a few
/// iterations converge from any start.
pub(super) fn count_annealing_stages(eps: f64, statistics: CostStatistics, geometry: Geometry<'_>) -> i32 {
    // A large finite cost often forbids a pair. Starting at its scale would leave potentials too large to resolve `eps`.
    let max_count = if geometry.has_arbitrary_entries() { 12.0 } else { 40.0 };
    (0.1 * statistics.interaction / eps).log(STAGE_RATIO).round().clamp(0.0, max_count) as i32
}

impl<'a> NormalisedProblem<'a> {
    pub fn new(
        problem: &Problem<'a>,
        settings: Settings,
        process_group: Option<&'a ProcessGroup<'a>>,
    ) -> Result<Self> {
        // The result of fixed iterations depends on which side is scaled last.
        let is_transposed = process_group.is_none()
            && !settings.has_fixed_iterations()
            && problem.geometry.prefers_transpose();
        Self::with_orientation(problem, settings, process_group, is_transposed)
    }

    pub fn with_orientation(
        problem: &Problem<'a>,
        settings: Settings,
        process_group: Option<&'a ProcessGroup<'a>>,
        is_transposed: bool,
    ) -> Result<Self> {
        settings.validate()?;
        let settings = Settings { eps: problem.eps.map_or(settings.eps, Eps::Absolute), ..settings };
        let [mut a, mut b] = problem.build_balanced_marginals(process_group.map(|group| group.totals))?;
        let (is_shard, is_fixed) = (process_group.is_some(), settings.has_fixed_iterations());
        if !is_shard {
            problem.geometry.check_zero_vectors([problem.a, problem.b])?;
        }
        let is_symmetric = !is_shard && problem.is_symmetric([&a, &b]);
        let mut unscaled_a = Vec::new();
        if is_fixed && problem.warm_start.is_none() && !settings.starts_from_zero {
            let indicate_support = || a.weights.iter().map(|&weight| f64::from(weight > 0.0)).collect();
            unscaled_a = problem.row_counts.map_or_else(indicate_support, <[f64]>::to_vec);
            let total: f64 = unscaled_a.iter().sum();
            unscaled_a.iter_mut().for_each(|count| *count /= total);
        }
        let sums = [a.total * process_group.map_or(1.0, |group| group.weight_fraction), b.total];
        for (marginal, sum) in [&mut a, &mut b].into_iter().zip(sums).filter(|&(_, sum)| sum != 1.0) {
            marginal.weights.to_mut().iter_mut().for_each(|weight| *weight /= sum);
        }
        let (geometry, a, b) =
            if is_transposed { (problem.geometry.transposed(), b, a) } else { (problem.geometry, a, b) };
        Ok(Self {
            geometry,
            a,
            b,
            is_transposed,
            unreduced: problem.unreduced,
            unscaled_a,
            accuracy: problem.accuracy,
            warm_start: problem.warm_start.map(|(f, g)| if is_transposed { f } else { g }),
            is_symmetric,
            settings,
            level: problem.level,
            process_group,
        })
    }

    fn get_initial_precision(&self) -> Dtype {
        self.settings.get_initial_precision(self.geometry.dtype())
    }

    pub fn describe(&self, vector_count: usize) -> ProblemDescriptor<'_> {
        ProblemDescriptor {
            geometry: self.geometry,
            a: &self.a.weights,
            b: &self.b.weights,
            unscaled_a: &self.unscaled_a,
            row_penalty: self.a.penalty,
            column_penalty: self.b.penalty,
            precision: self.get_initial_precision(),
            vector_count,
            is_ordered: self.level.is_ordered,
        }
    }

    pub fn get_totals(&self) -> MarginalTotals {
        MarginalTotals {
            row_total: self.a.total,
            column_total: self.b.total,
            row_penalty: self.a.penalty,
            column_penalty: self.b.penalty,
        }
    }

    /// The cost in the caller's orientation, so that a sample of it does not depend on the memory layout.
    fn get_weighted_cost(&self) -> WeightedCost<'_> {
        let (geometry, a, b) = (self.geometry, &*self.a.weights, &*self.b.weights);
        if let Some(&(geometry, [a, b])) = self.unreduced {
            WeightedCost { geometry, a, b }
        } else if self.is_transposed {
            WeightedCost { geometry: geometry.transposed(), a: b, b: a }
        } else {
            WeightedCost { geometry, a, b }
        }
    }

    /// The command whose result [`Self::resolve_eps`] takes.
    pub fn request_cost_statistics(&self) -> Command<'static> {
        Command::ComputeCostStatistics { exact: self.settings.eps.is_relative() }
    }

    /// The absolute `eps`.
    pub fn resolve_eps(&self, statistics: CostStatistics, runtime: &Runtime<'_>) -> Result<f64> {
        match self.settings.eps {
            Eps::Absolute(eps) => Ok(eps),
            Eps::Relative(fraction) => resolve_relative_eps(
                fraction,
                statistics,
                self.get_weighted_cost(),
                self.process_group,
                runtime,
            ),
        }
    }

    pub fn configure_controller(
        &self,
        cost_statistics: CostStatistics,
        runtime: &Runtime<'_>,
    ) -> Result<ControllerConfig> {
        let final_eps = self.resolve_eps(cost_statistics, runtime)?;
        let (IterationLimit::AtMost(iteration_limit) | IterationLimit::Exactly(iteration_limit)) =
            self.settings.limit;
        let is_fixed = self.settings.has_fixed_iterations();
        Ok(ControllerConfig {
            final_eps,
            tol: self.settings.tol,
            totals: self.get_totals(),
            cost_statistics,
            machine_epsilon: self.get_initial_precision().epsilon(),
            divergence: self.accuracy.divergence.unwrap_or(f64::INFINITY),
            column_count: self.b.weights.len(),
            iteration_limit,
            annealing_stage_count: count_annealing_stages(final_eps, cost_statistics, self.geometry),
            is_fixed,
            is_symmetric: self.is_symmetric && !is_fixed,
            starts_from_kernel: !self.unscaled_a.is_empty(),
        })
    }

    /// The target marginal `t` of the semi-dual at `g`.
    pub fn compute_targets(&self, g: &[f64], stats: &SemiDualStats) -> Cow<'_, [f64]> {
        let MarginalPenalty::Kl { rho } = self.b.penalty else { return Cow::Borrowed(&self.b.weights) };
        let compute_target = |(&weight, g): (&f64, &f64)| {
            if weight > 0.0 { weight * ((stats.column_value - g) / rho).exp() } else { 0.0 }
        };
        self.b.weights.iter().zip(g).map(compute_target).collect()
    }

    /// `1 / lcm(n, m)` for a balanced problem with uniform weights on `n` rows and `m` columns, and otherwise zero. The
    /// weights of any set of rows and any set of columns differ by a multiple of it.
    pub fn compute_mass_granularity(&self) -> f64 {
        let count_equal_weights = |marginal: &Marginal<'_>| {
            let mut support = marginal.weights.iter().filter(|&&weight| weight > 0.0);
            let first = support.next()?;
            support.try_fold(1, |count, weight| (weight == first).then_some(count + 1))
        };
        let is_exact = self.process_group.is_none() && self.get_totals().is_balanced();
        let counts =
            is_exact.then(|| count_equal_weights(&self.a).zip(count_equal_weights(&self.b))).flatten();
        let Some((n, m)): Option<(u64, u64)> = counts else { return 0.0 };
        let (mut divisor, mut remainder) = (n, m);
        while remainder > 0 {
            (divisor, remainder) = (remainder, divisor % remainder);
        }
        1.0 / (n / divisor * m) as f64
    }

    /// The maximum of a local result over all processes.
    pub fn reduce_max(&self, local: Result<f64>) -> Result<f64> {
        let Some(group) = self.process_group else { return local };
        group.reduce_max(group.defer_error(local).unwrap_or(0.0))
    }

    pub fn build_solution(&self, last: FinalIterate, runtime: &Runtime<'_>) -> Result<Solution> {
        let FinalIterate {
            iterate,
            stats,
            eps,
            iterations,
            mut precision,
            negligible_mass,
            min_divergence,
            ..
        } = last;
        let Iterate { row_softmin: mut f, mut g, transport_cost, .. } = iterate;
        let (a, b, totals) = (&self.a, &self.b, self.get_totals());
        let Gauge { mass, shift } = totals.compute_gauge(&stats, eps);
        let targets = self.compute_targets(&g, &stats);
        let (inactive_columns, targets): (Vec<_>, Vec<f64>) =
            targets.iter().enumerate().filter(|(_, t)| **t <= negligible_mass).unzip();
        let row_shift = shift + eps * b.total.ln();
        let row_limit = (stats.row_value - row_shift) / a.penalty.compute_damping(eps)
            + MAX_LOG_MASS_RATIO * a.penalty.rho();
        let column_limit = stats.column_value + shift + MAX_LOG_MASS_RATIO * b.penalty.rho();
        f.iter_mut().for_each(|f| *f = compute_potential(*f - row_shift, a.penalty, eps, row_limit));
        g.iter_mut().for_each(|g| *g += shift);
        // The iteration does not update columns without mass, but their potentials are the gradient in their weights.
        if !inactive_columns.is_empty() {
            let softmins = self.compute_column_softmins(&inactive_columns, &f, eps, runtime)?;
            for ((j, t), softmin) in inactive_columns.into_iter().zip(targets).zip(softmins) {
                let softmin = softmin - eps * a.total.ln();
                // A column with a significant surplus is part of the plan whose error was measured, and is kept.
                let excess_potential = g[j] - softmin / b.penalty.compute_damping(eps);
                let sum = (t.ln() + excess_potential * (1.0 / eps + 1.0 / b.penalty.rho())).exp();
                if !is_column_active(t, sum, negligible_mass) {
                    g[j] = compute_potential(softmin, b.penalty, eps, column_limit);
                }
            }
        }
        // The rounding estimate omits a point whose potential is at its limit, but a plan reduction reads it.
        let reaches_limit = |marginal: &Marginal<'_>, potential: &[f64], limit: f64| {
            limit.is_finite()
                && potential.iter().zip(&*marginal.weights).any(|(&f, &weight)| f >= limit && weight > 0.0)
        };
        if reaches_limit(a, &f, row_limit) || reaches_limit(b, &g, column_limit) {
            precision = Dtype::F64;
        }

        let column_mass = if totals.is_balanced() { a.total } else { b.total };
        let row_term = compute_dual_term(a, &f);
        let row_term = self.process_group.map_or(Ok(row_term), |group| group.reduce_mean(row_term))?;
        let value =
            a.total * row_term + column_mass * compute_dual_term(b, &g) - eps * (mass - a.total * b.total);
        // A negative mean of distances is rounding error.
        let is_rounded_zero = transport_cost < 0.0 && !self.geometry.has_arbitrary_entries();
        let (f, g) = if self.is_transposed { (g, f) } else { (f, g) };
        Ok(Solution {
            f,
            g,
            value,
            transport_cost: if is_rounded_zero { 0.0 } else { mass * transport_cost },
            marginal_error: stats.error * mass / ((a.total + b.total) / 2.0),
            eps,
            iterations,
            precision,
            global_totals: self.process_group.map(|group| group.totals),
            min_divergence,
        })
    }

    /// `softmin(C[·][j] - f; a, eps)` in f64 for the listed columns, over the rows of all processes.
    pub fn compute_column_softmins(
        &self,
        columns: &[usize],
        f: &[f64],
        eps: f64,
        runtime: &Runtime<'_>,
    ) -> Result<Vec<f64>> {
        let compute_row_softmins = |geometry: Geometry<'_>| {
            compute_row_softmins(geometry, [&self.a.weights, f], eps, Dtype::F64, runtime)
        };
        let local = match self.geometry.as_point_clouds() {
            Some(PointClouds { x, y, cost }) if !y.is_on_device() => {
                y.gather::<f64>(columns.iter().copied()).and_then(|listed| {
                    compute_row_softmins(PointClouds { x: (&listed).into(), y: x, cost }.into())
                })
            }
            _ => compute_row_softmins(self.geometry.transposed())
                .map(|softmins| columns.iter().map(|&j| softmins[j]).collect()),
        };
        let Some(group) = self.process_group else { return local };
        group.reduce_softmins(&group.defer_error(local).unwrap_or_else(|| vec![0.0; columns.len()]), eps)
    }
}

/// The potential that is optimal against a softmin, up to `limit`. Under an exact marginal, a point without weight may
/// have every pair forbidden, and gets zero.
pub(super) fn compute_potential(softmin: f64, penalty: MarginalPenalty, eps: f64, limit: f64) -> f64 {
    match softmin / penalty.compute_damping(eps) {
        potential if potential > limit => limit,
        f64::INFINITY => 0.0,
        potential => potential,
    }
}

/// One marginal's term of the dual objective, for unit mass: `Σ w f`, or `Σ w rho (1 - exp(-f / rho))`.
fn compute_dual_term(marginal: &Marginal<'_>, potential: &[f64]) -> f64 {
    let terms = marginal.weights.iter().zip(potential).filter(|(weight, _)| **weight > 0.0);
    match marginal.penalty {
        MarginalPenalty::Exact => terms.map(|(weight, f)| weight * f).sum(),
        MarginalPenalty::Kl { rho } => {
            -rho * terms.map(|(weight, f)| weight * (-f / rho).exp_m1()).sum::<f64>()
        }
    }
}

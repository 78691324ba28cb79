//! Sinkhorn's log-sum-exp kernel, and the reductions of a plan.

use super::cost::{compute_cost, compute_cost_gradient, compute_positions};
use crate::backend::Context;
use crate::backend::sinkhorn::{
    CostStatistics, ImplicitPlan, LoadedPlan, LoadedProblem, LogPlan, LogSumExpKernel, PlanReduction,
    ProblemDescriptor, UnfusedOperator, build_cost_range_error,
};
use crate::error::Result;
use crate::geometry::{Geometry, MAX_COST};
use crate::observer::{Progress, notify};

pub(super) fn load_problem<'a>(problem: ProblemDescriptor<'a>) -> Box<dyn LoadedProblem + 'a> {
    Box::new(UnfusedOperator::load(ReferenceKernel { problem }, problem))
}

pub(super) struct ReferencePlan<'a> {
    pub plan: ImplicitPlan<'a>,
    pub context: Context<'a>,
}

impl LoadedPlan for ReferencePlan<'_> {
    fn reduce(&mut self, reduction: PlanReduction<'_>) -> Result<Vec<f64>> {
        reduce_plan(&self.plan, reduction, self.context)
    }
}

fn reduce_plan(
    plan: &ImplicitPlan<'_>,
    mut reduction: PlanReduction<'_>,
    context: Context<'_>,
) -> Result<Vec<f64>> {
    let (n, m) = plan.geometry.shape();
    let rows = (0..n).map(|i| {
        notify(context.observer, Progress::Working)?;
        let (softmin, log_probabilities) =
            compute_row_distribution(&plan.geometry, i, plan.g, plan.b, plan.eps);
        let get_probability = |j: usize| log_probabilities[j].exp();
        let compute_entry = |j: usize| {
            if softmin.is_finite() { plan.compute_row_mass(i, softmin) * get_probability(j) } else { 0.0 }
        };
        match &mut reduction {
            PlanReduction::Softmins => {}
            PlanReduction::Entries(out) => {
                (0..m).for_each(|j| _ = out.write(i * m + j, compute_entry(j), false))
            }
            PlanReduction::Mean { values, out, .. } => {
                for k in 0..values.cols() {
                    out[i * values.cols() + k] = (0..m).map(|j| get_probability(j) * values.get(j, k)).sum();
                }
            }
            PlanReduction::Gradient(out) => {
                for j in 0..m {
                    let gradient = compute_cost_gradient(&plan.geometry, i, j);
                    let out = &mut out.reborrow().elements::<f64>()[i * gradient.len()..];
                    out.iter_mut()
                        .zip(gradient)
                        .for_each(|(out, gradient)| *out += get_probability(j) * gradient);
                }
            }
            PlanReduction::TopK { k, out } => {
                let mut columns: Vec<usize> = (0..m).collect();
                columns.sort_by(|&left, &right| log_probabilities[right].total_cmp(&log_probabilities[left]));
                (0..*k).for_each(|rank| out[i * *k + rank] = (columns[rank], compute_entry(columns[rank])));
            }
        }
        Ok(softmin)
    });
    rows.collect()
}

pub(super) fn log_sum_exp(terms: &[f64]) -> f64 {
    let max_term = terms.iter().copied().fold(f64::MIN, f64::max);
    max_term + terms.iter().map(|term| (term - max_term).exp()).sum::<f64>().ln()
}

/// Row `i`'s softmin, and its log-probability for each column.
fn compute_row_distribution(
    geometry: &Geometry<'_>,
    i: usize,
    g: &[f64],
    b: &[f64],
    eps: f64,
) -> (f64, Vec<f64>) {
    let logits: Vec<f64> =
        (0..b.len()).map(|j| b[j].ln() + (g[j] - compute_cost(geometry, i, j)) / eps).collect();
    let total = log_sum_exp(&logits);
    (
        -eps * total,
        logits
            .into_iter()
            .map(|log_value| if total.is_finite() { log_value - total } else { total })
            .collect(),
    )
}

struct ReferenceKernel<'a> {
    problem: ProblemDescriptor<'a>,
}

impl ReferenceKernel<'_> {
    /// `(i, ln P[i][j])` for each row with mass.
    fn iter_log_column(&self, plan: &LogPlan, j: usize) -> impl Iterator<Item = (usize, f64)> {
        let (LogPlan { log_p, f, g, eps }, ProblemDescriptor { geometry, b, .. }) = (plan, self.problem);
        let rows = (0..f.len()).filter(|&i| log_p[i] != f64::NEG_INFINITY);
        rows.map(move |i| (i, log_p[i] + b[j].ln() + (f[i] + g[j] - compute_cost(&geometry, i, j)) / eps))
    }
}

impl LogSumExpKernel for ReferenceKernel<'_> {
    fn compute_statistics(&self) -> Result<CostStatistics> {
        let ProblemDescriptor { geometry, a, b, .. } = self.problem;
        let iter_entries = || {
            let entries = (0..a.len())
                .flat_map(|i| (0..b.len()).map(move |j| (a[i] * b[j], compute_cost(&geometry, i, j))));
            let is_clamped = |c: f64| c.is_finite() && matches!(geometry, Geometry::Matrix(_));
            entries
                .filter(|&(_, c)| c != f64::INFINITY)
                .map(move |(w, c)| (w, if is_clamped(c) { c.clamp(-MAX_COST, MAX_COST) } else { c }))
        };
        let total: f64 = iter_entries().map(|(w, _)| w).sum();
        let mean = iter_entries().map(|(w, c)| w * c).sum::<f64>() / total;
        let deviation = (iter_entries().map(|(w, c)| w * (c - mean).powi(2)).sum::<f64>() / total).sqrt();
        if deviation.is_finite() {
            Ok(CostStatistics { mean, deviation, interaction: deviation })
        } else {
            Err(build_cost_range_error())
        }
    }

    /// For squared distances: the potential of the affine map that matches the point clouds' means and radii, with no
    /// point mapped further out than the furthest `x`.
    fn initialize_potential(&self, g: &mut [f64]) {
        let Some([x, y]) = compute_positions(&self.problem.geometry) else { return };
        let compute_mean = |points: &[Vec<f64>], weights: &[f64]| -> Vec<f64> {
            (0..points[0].len())
                .map(|k| points.iter().zip(weights).map(|(point, w)| w * point[k]).sum())
                .collect()
        };
        let compute_squared_distance =
            |p: &[f64], q: &[f64]| -> f64 { p.iter().zip(q).map(|(p, q)| (p - q).powi(2)).sum() };
        let compute_radius = |points: &[Vec<f64>], weights: &[f64], mean: &[f64]| {
            points
                .iter()
                .zip(weights)
                .map(|(point, w)| w * compute_squared_distance(point, mean))
                .sum::<f64>()
                .sqrt()
        };
        let ProblemDescriptor { a, b, .. } = self.problem;
        let (x_mean, y_mean) = (compute_mean(&x, a), compute_mean(&y, b));
        let (x_radius, y_radius) = (compute_radius(&x, a, &x_mean), compute_radius(&y, b, &y_mean));
        let max_norm = x.iter().map(|x| compute_squared_distance(x, &x_mean)).fold(0.0, f64::max).sqrt();
        let ratio = if y_radius > 0.0 { x_radius / y_radius } else { 0.0 };
        for (g, y) in g.iter_mut().zip(&y) {
            let norm = compute_squared_distance(y, &y_mean).sqrt();
            let excess_norm = if ratio > 0.0 { (norm - max_norm / ratio).max(0.0) } else { 0.0 };
            *g = compute_squared_distance(y, &x_mean)
                - compute_squared_distance(&y_mean, &x_mean)
                - ratio * (norm.powi(2) - excess_norm.powi(2));
        }
    }

    fn compute_row_softmins(&self, g: &[f64], eps: f64) -> Vec<f64> {
        let ProblemDescriptor { geometry, a, b, .. } = self.problem;
        (0..a.len()).map(|i| compute_row_distribution(&geometry, i, g, b, eps).0).collect()
    }

    fn compute_column_log_sums(&self, plan: &LogPlan) -> Vec<f64> {
        let sum_column = |j| {
            log_sum_exp(&self.iter_log_column(plan, j).map(|(_, log_value)| log_value).collect::<Vec<_>>())
        };
        (0..plan.g.len()).map(sum_column).collect()
    }

    fn compute_column_squares(&self, plan: &LogPlan) -> Option<Vec<f64>> {
        let sum_column = |j| {
            self.iter_log_column(plan, j).map(|(i, log_value)| (2.0 * log_value - plan.log_p[i]).exp()).sum()
        };
        Some((0..plan.g.len()).map(sum_column).collect())
    }

    fn compute_transport_cost(&self, plan: &LogPlan) -> f64 {
        let sum_column = |j| -> f64 {
            let entries = self.iter_log_column(plan, j).filter(|(_, log_value)| log_value.is_finite());
            entries.map(|(i, log_value)| log_value.exp() * compute_cost(&self.problem.geometry, i, j)).sum()
        };
        (0..plan.g.len()).map(sum_column).fold(0.0, |total, sum| total + sum)
    }
}

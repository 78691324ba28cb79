//! The whole solve of [`wdwd`](crate::wdwd) as one call of a backend, and the root search that the host runs.
//!
//! With `d = c - min c`, the limit is `phi = t` where `d = 0`, and `-W0(a d - t e^-t)` elsewhere. For each `t`, one
//! `a` gives `Σ phi = 0`. The solution is the smallest `t` at which `lambda a Z = 1`, with `Z = Σ exp(phi)`.
//!
//! The residual `ln(lambda a Z)` has a local maximum near `t = 1`, then a local minimum, and then increases as the mass
//! concentrates on the cheapest pairs. It is concave in `ln t` up to that maximum, so Newton steps from the left cannot
//! skip a root.

use bytemuck::{Pod, Zeroable};

use super::device::{Context, Finiteness};
use crate::array::{Output, View};
use crate::error::Result;

/// Up to this relative correction of `a`, a restarted search also steps in `t`. A step in `a` alone would leave the error
/// unchanged, which this close to the root would be attributed to rounding.
const MAX_RESTART_CORRECTION: f64 = 1e-6;

/// A cost matrix, and the stopping rule of the root search.
#[derive(Clone, Copy)]
pub(crate) struct WdwdProblem<'a> {
    pub costs: View<'a>,
    pub lambda: f64,
    pub tolerance: f64,
    pub max_rounding_error: f64,
    pub max_iterations: usize,
}

pub(crate) trait WdwdSolver {
    /// Writes the plan. `summary` is f64, and receives as many as it holds of the value, the transport cost and the
    /// iteration count. If a cost is invalid or the search fails, every output is NaN.
    fn solve_wdwd(
        &self,
        problem: &WdwdProblem<'_>,
        plan: Output<'_>,
        summary: Output<'_>,
        context: Context<'_>,
    ) -> Result<Finiteness>;
}

/// The statistics of a cost matrix that do not depend on `lambda`.
#[derive(Clone, Copy)]
pub(crate) struct CostDistribution {
    pub entry_count: f64,
    /// The number of entries with `d = 0`.
    pub cheapest_count: f64,
    pub min_cost: f64,
    /// The mean of `d`.
    pub mean_excess: f64,
}

/// Sums over the entries with `d > 0` of the products that the fields name, where `w = W0(a d - t e^-t)`,
/// `e = exp(-w)`, and `v = e / (1 + w)` is the derivative of `W0`.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct LambertSums {
    pub e: f64,
    pub v: f64,
    pub ev: f64,
    pub w: f64,
    pub vd: f64,
    pub ed: f64,
    pub ww: f64,
}

impl LambertSums {
    pub const LEN: usize = size_of::<Self>() / size_of::<f64>();

    pub fn as_mut_slice(&mut self) -> &mut [f64] {
        bytemuck::cast_slice_mut(std::slice::from_mut(self))
    }
}

/// A solution, whose plan is `exp(phi) / z`.
#[derive(Clone, Copy)]
pub(crate) struct WdwdRoot {
    pub t: f64,
    a: f64,
    pub z: f64,
    pub value: f64,
    pub transport_cost: f64,
    pub iterations: usize,
}

impl WdwdRoot {
    /// The solution `phi = 0`.
    pub fn from_uniform_plan(costs: CostDistribution) -> Self {
        let value = costs.min_cost + costs.mean_excess;
        Self { t: 0.0, a: 0.0, z: costs.entry_count, value, transport_cost: value, iterations: 0 }
    }
}

/// Newton's method on `t` and `a`. `kernels/ops/wdwd.cu` has the same search, without restarts.
#[derive(Clone, Copy)]
pub(crate) struct RootSearch<'a> {
    problem: &'a WdwdProblem<'a>,
    costs: CostDistribution,
    t: f64,
    a: f64,
    /// Values of `t` with a negative and a positive residual.
    bracket: (f64, f64),
    error: f64,
    is_restarted: bool,
}

impl<'a> RootSearch<'a> {
    /// `None` if the plan is uniform to the precision of f64.
    pub fn start(problem: &'a WdwdProblem<'a>, costs: CostDistribution) -> Option<Self> {
        let t = (costs.mean_excess / (problem.lambda * costs.entry_count)).min(0.5);
        let (a, bracket) = (t * (-t).exp() / costs.mean_excess, (0.0, f64::INFINITY));
        (t >= 1e-280).then_some(Self {
            problem,
            costs,
            t,
            a,
            bracket,
            error: f64::INFINITY,
            is_restarted: false,
        })
    }

    /// This search, started at the root for an approximation of its costs.
    pub fn restart_from(self, estimate: &WdwdRoot) -> Self {
        Self { t: estimate.t, a: estimate.a, is_restarted: true, ..self }
    }

    /// Calls `evaluate([a, t])` for each step, the last time at the root. `None` if the search fails.
    pub fn run(
        mut self,
        evaluate: &mut dyn FnMut([f64; 2]) -> Result<LambertSums>,
    ) -> Result<Option<WdwdRoot>> {
        let CostDistribution { cheapest_count, min_cost, .. } = self.costs;
        for iterations in 1..=self.problem.max_iterations {
            let Self { t, a, .. } = self;
            let (sums, shift, exp_t) = (evaluate([a, t])?, t * (-t).exp(), t.exp());
            let shift_derivative = (1.0 - t) / exp_t;
            let negated_phi_sum =
                [sums.w - cheapest_count * t, sums.vd, -shift_derivative * sums.v - cheapest_count];
            // The derivative in `a` uses `(a d - shift) e = w`.
            let z = [
                sums.e + cheapest_count * exp_t,
                (sums.v - sums.e - shift * sums.ev) / a,
                shift_derivative * sums.ev + cheapest_count * exp_t,
            ];
            if !negated_phi_sum.iter().chain(&z).all(|x| x.is_finite()) {
                break;
            }
            if self.take_step(negated_phi_sum, z) {
                let transport_cost = min_cost + sums.ed / z[0];
                let value = transport_cost + self.problem.lambda / 2.0 * (sums.ww + cheapest_count * t * t);
                return Ok(Some(WdwdRoot { t, a, z: z[0], value, transport_cost, iterations }));
            }
        }
        Ok(None)
    }

    /// Takes one step from `-Σ phi` and `Z`, each with its derivatives in `a` and `t`. Returns true if it has converged.
    fn take_step(
        &mut self,
        [negated_phi_sum, negated_phi_sum_a, negated_phi_sum_t]: [f64; 3],
        [z, z_a, z_t]: [f64; 3],
    ) -> bool {
        let (Self { t, a, .. }, WdwdProblem { lambda, tolerance, max_rounding_error, .. }) =
            (*self, *self.problem);
        let correction = -negated_phi_sum / negated_phi_sum_a;
        let (relative_correction, residual) =
            ((correction / a).abs(), (lambda * a * z).ln() + correction * (1.0 / a + z_a / z));
        let error = relative_correction.max(residual.abs() / t.max(1.0));
        if error <= tolerance || (error <= max_rounding_error && error >= self.error) {
            return true;
        }
        (self.a, self.error) = ((a + correction).max(a / 8.0), error);
        // Until `a` has nearly converged, the sign of the residual is unreliable.
        let is_sign_reliable = relative_correction <= 0.1 * residual.abs().min(1.0);
        if is_sign_reliable {
            *if residual < 0.0 { &mut self.bracket.0 } else { &mut self.bracket.1 } = t;
        } else if !self.is_restarted || relative_correction > MAX_RESTART_CORRECTION {
            return false;
        }
        let a_t = -negated_phi_sum_t / negated_phi_sum_a;
        let derivative = t * (a_t / a + (z_t + z_a * a_t) / z);
        let (newton_t, (low, high)) = (t * (-residual / derivative).exp(), self.bracket);
        // A near tie for the minimum cost makes the residual non-smooth at `t = 1`, so no step crosses it.
        let max_t = if t < 1.0 { 1.0 } else { 1.5 * t };
        self.t = match high.is_finite() {
            _ if derivative > 0.0 && (low..=high).contains(&newton_t) => newton_t.min(max_t),
            _ if !is_sign_reliable => t,
            true => (low + high) / 2.0,
            false => max_t,
        };
        self.a *= (self.t / t).powf((t * a_t / a).clamp(-4.0, 4.0));
        false
    }
}

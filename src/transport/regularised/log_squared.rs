//! Transport with a squared-logarithm penalty, by damped Newton steps on its dual.
//!
//! With `w = W0(z)` and `z = (c - f - g) / 2 lambda`, the plan is `exp(-w)` and the dual is
//! `mean f + mean g + lambda Σ (2w + w²)`. The potentials are not stored: each step is subtracted from `z`, so the
//! plan's large entries keep their precision at any `lambda`. A small `lambda` is reached by annealing.

use super::elementwise::ElementwiseOps;
use super::newton::{AxisVectors, NewtonSystem};
use super::solver::{Regularised, Summary, Workspace, build_resolution_error, solve_allocating, solve_into};
use crate::array::{Destination, Tensor, View};
use crate::backend::{Formula, Input, Map};
use crate::error::Result;
use crate::runtime::Runtime;

const MAX_ITERATIONS: usize = 2000;
/// The marginal error that is reached unless rounding prevents it.
const TOLERANCE: f64 = 1e-13;
/// An error below this that has stopped decreasing is attributed to rounding, and ends the solve.
const MAX_ROUNDING_ERROR: f64 = 1e-12;
/// Below this marginal error, Newton steps need no damping, and the line search's slope is mostly rounding error.
const MAX_UNDAMPED_ERROR: f64 = 1e-5;
/// The ratio between the `lambda` of consecutive annealing stages.
const STAGE_RATIO: f64 = 4.0;
/// The marginal error at which an annealing stage ends.
const STAGE_TOLERANCE: f64 = 0.1;

/// Minimises `<P, C> + lambda Σ (ln P[i][j])²` over plans with uniform marginals, to near machine precision.
///
/// Near the uniform plan it acts like Sinkhorn with `eps = 2 lambda N (1 + ln N)`, for `N` entries.
///
/// ```
/// use wasserkern::{MatrixView, Runtime, log_squared};
///
/// let c = MatrixView::new(&[0.0, 1.0, 4.0, 2.0, 0.5, 3.0], 2, 3)?;
/// assert!((log_squared(&Runtime::default(), c, 0.1)?.transport_cost - 1.629880).abs() < 1e-6);
/// # Ok::<(), wasserkern::Error>(())
/// ```
pub fn log_squared<'a>(runtime: &Runtime<'_>, c: impl Into<View<'a>>, lambda: f64) -> Result<Regularised> {
    let c = c.into();
    solve_allocating(c, |plan| log_squared_into(runtime, c, lambda, plan))
}

/// [`log_squared`], with the plan in a caller's memory.
pub fn log_squared_into<'a>(
    runtime: &Runtime<'_>,
    c: impl Into<View<'a>>,
    lambda: f64,
    plan: impl Into<Destination<'a>>,
) -> Result<Summary> {
    solve_into(solve, runtime, c.into(), lambda, plan.into())
}

/// The state of the damped Newton iteration.
struct DualAscent<'a> {
    ops: &'a ElementwiseOps<'a>,
    newton: NewtonSystem<'a>,
    z: &'a mut Tensor,
    /// `w`, which is also scratch between evaluations; the plan; and the `K` of [`NewtonSystem`].
    derived: [&'a mut Tensor; 3],
    marginal_error: f64,
    iterations: usize,
}

pub(crate) fn solve(
    runtime: &Runtime<'_>,
    c: View<'_>,
    lambda: f64,
    workspace: &mut Workspace,
) -> Result<Summary> {
    let ops = &ElementwiseOps::new(runtime, c, lambda, workspace)?;
    let Workspace { plan, temporaries: [z, w, k], vectors, laplacian_weights } = workspace;
    let mut newton = NewtonSystem::new(ops, vectors, laplacian_weights);

    // At the start, each row and column has an entry of `1 / N`, and none is larger.
    ops.write(Formula::MulAdd, [c.into(), 1.0.into(), 0.0.into()], z)?;
    for axis in &mut newton.axes {
        ops.compute_minima(z.view(), axis.shape, axis.step)?;
        ops.write(Formula::MulDifference, [1.0.into(), Input::Current, axis.broadcast(axis.step)], z)?;
    }
    let entry_count = (c.rows() * c.cols()) as f64;
    let (min_z, mean) = (entry_count * entry_count.ln(), ops.dot(z.view(), 0.5 / entry_count)? / lambda);
    if mean > 1e18 * min_z {
        return Err(build_resolution_error(lambda));
    }
    let mut remaining_stages = (mean / min_z).log(STAGE_RATIO).max(0.0) as i32;
    ops.write(
        Formula::MulAdd,
        [Input::Current, (0.5 / lambda / STAGE_RATIO.powi(remaining_stages)).into(), min_z.into()],
        z,
    )?;

    let mut ascent =
        DualAscent { ops, newton, z, derived: [w, plan, k], marginal_error: f64::INFINITY, iterations: 0 };
    ascent.evaluate_dual()?;
    let mut previous_error = f64::INFINITY;
    while remaining_stages > 0
        || (ascent.marginal_error > TOLERANCE
            && !(ascent.marginal_error <= MAX_ROUNDING_ERROR && ascent.marginal_error > previous_error / 2.0))
    {
        let mut step_length = 1.0;
        if remaining_stages > 0 && ascent.marginal_error <= STAGE_TOLERANCE {
            ops.write(Formula::MulAdd, [Input::Current, STAGE_RATIO.into(), 0.0.into()], ascent.z)?;
            ascent.evaluate_dual()?;
            // This fraction of the Newton step is the tangent predictor along the path of solutions.
            (remaining_stages, step_length) = (remaining_stages - 1, 1.0 / STAGE_RATIO);
        }
        previous_error = ascent.marginal_error;
        ascent.take_step(step_length)?;
        if ascent.iterations > MAX_ITERATIONS || !ascent.marginal_error.is_finite() {
            return Err(build_resolution_error(lambda));
        }
    }
    let DualAscent { derived: [w, plan, _], iterations, .. } = ascent;
    let transport_cost = ops.dot(plan.view(), c)?;
    Ok(Summary { value: transport_cost + lambda * ops.dot(w.view(), w.view())?, transport_cost, iterations })
}

impl DualAscent<'_> {
    /// Computes `derived`, the gradients and the marginal error from `z`.
    fn evaluate_dual(&mut self) -> Result<()> {
        let (ops, [w, plan, k]) = (self.ops, &mut self.derived);
        ops.evaluate_lambert_w(self.z.view(), [1.0, 0.0], [w, plan, k])?;
        ops.write(Formula::MulAdd, [Input::Current, plan.view().into(), 0.0.into()], k)?;
        (self.marginal_error, self.iterations) = (0.0, self.iterations + 1);
        for AxisVectors { shape, gradient, .. } in &mut self.newton.axes {
            ops.reduce(Map::copy(plan.view(), ops.shape), *shape, gradient)?;
            let target_marginal = 1.0 / gradient.len() as f64;
            gradient.iter_mut().for_each(|sum| *sum = target_marginal - *sum);
            self.marginal_error += gradient.iter().map(|gradient| gradient.abs()).sum::<f64>();
        }
        Ok(())
    }

    /// Backtracks along the Newton direction, from a step of at most `step_length`.
    fn take_step(&mut self, step_length: f64) -> Result<()> {
        let (ops, [w, _, k]) = (self.ops, &mut self.derived);
        self.newton.compute_direction(
            k.view(),
            w,
            (self.marginal_error * self.marginal_error.min(0.03)).max(TOLERANCE / 10.0),
        )?;
        // `z` stays positive, and so each entry of the plan below 1.
        self.newton.write_step(w)?;
        ops.write(Formula::MulDiv, [Input::Current, (-1.0).into(), self.z.view().into()], w)?;
        let (mut step_length, mut applied_length) =
            (step_length.min(0.9 / (-ops.compute_min(w.view())?).max(1e-300)), 0.0);
        let (slope, is_undamped) = (self.newton.compute_slope(), self.marginal_error < MAX_UNDAMPED_ERROR);
        // The dual is concave, so its slope detects an overshoot even where rounding hides it in the value.
        while self.iterations <= MAX_ITERATIONS {
            self.newton.write_step(self.derived[0])?;
            ops.write(
                Formula::MulAdd,
                [self.derived[0].view().into(), (applied_length - step_length).into(), Input::Current],
                self.z,
            )?;
            self.evaluate_dual()?;
            let end_slope = self.newton.compute_slope();
            if end_slope >= -0.5 * slope
                || (is_undamped && self.marginal_error < MAX_UNDAMPED_ERROR)
                || !self.marginal_error.is_finite()
            {
                break;
            }
            (applied_length, step_length) =
                (step_length, step_length * (slope / (slope - end_slope)).clamp(0.5, 0.9));
        }
        Ok(())
    }
}

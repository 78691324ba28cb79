//! The weight-decay Wasserstein distance. [`RootSearch`] solves its fixed-point equations.

use super::elementwise::ElementwiseOps;
use super::solver::{
    Regularised, Summary, Workspace, build_resolution_error, check_arguments, check_costs, solve_allocating,
    solve_into,
};
use crate::array::{Destination, Dtype, Output, View};
use crate::backend::{
    CostDistribution, Formula, Input, LambertSums, RootSearch, WdwdProblem, WdwdRoot, WdwdSolver,
};
use crate::error::Result;
use crate::runtime::Runtime;

const MAX_ITERATIONS: usize = 1000;
/// The relative error in `a`, and in `lambda a Z`, that is reached unless rounding prevents it.
const TOLERANCE: f64 = 1e-13;
/// An error below this that has stopped decreasing is attributed to rounding, and ends the solve.
const MAX_ROUNDING_ERROR: f64 = 1e-9;

/// The weight-decay Wasserstein distance of the cost matrix `c`, to near machine precision.
///
/// It is the limit, from `phi = 0`, of `phi ← (1 - lambda) phi - p (c - <p, c>)`, where `p` is the softmax of `phi`
/// over all `N` entries. Its value is `<p, c> + lambda / 2 · Σ phi²`.
///
/// Despite its name it is no distance, and it has no marginal constraints. Every entry of the plan but the cheapest
/// stays at or below `e / N`, so it cannot form a matching. [`log_squared`](crate::log_squared) can.
///
/// ```
/// use wasserkern::{MatrixView, Runtime, wdwd};
///
/// let c = MatrixView::new(&[0.0, 1.0, 4.0, 2.0, 0.5, 3.0], 2, 3)?;
/// assert!((wdwd(&Runtime::default(), c, 1.0)?.transport_cost - 1.4506646057).abs() < 1e-9);
/// # Ok::<(), wasserkern::Error>(())
/// ```
pub fn wdwd<'a>(runtime: &Runtime<'_>, c: impl Into<View<'a>>, lambda: f64) -> Result<Regularised> {
    let c = c.into();
    solve_allocating(c, |plan| wdwd_into(runtime, c, lambda, plan))
}

/// [`wdwd`], with the plan in a caller's memory.
pub fn wdwd_into<'a>(
    runtime: &Runtime<'_>,
    c: impl Into<View<'a>>,
    lambda: f64,
    plan: impl Into<Destination<'a>>,
) -> Result<Summary> {
    let (c, plan) = (c.into(), plan.into());
    let Some(solver) = runtime.backend().get_wdwd_solver() else {
        return solve_into(solve, runtime, c, lambda, plan);
    };
    let (plan, mut summary) = (plan.into_output(c.shape(), Dtype::F32)?, [0.0; 3]);
    solve_on_device(solver, runtime, c, lambda, [plan, (&mut summary[..]).into()])?;
    let [value, transport_cost, iterations] = summary;
    Ok(Summary { value, transport_cost, iterations: iterations as usize })
}

/// Runs [`WdwdSolver::solve_wdwd`]. A deferred call does not wait, and its failure is a non-finite output.
pub(crate) fn solve_on_device(
    solver: &dyn WdwdSolver,
    runtime: &Runtime<'_>,
    c: View<'_>,
    lambda: f64,
    [plan, summary]: [Output<'_>; 2],
) -> Result<()> {
    check_arguments(c, lambda)?;
    if solver.solve_wdwd(&describe_problem(c, lambda), plan, summary, runtime.context())?.is_finite() {
        return Ok(());
    }
    check_costs(runtime, c).and(Err(build_resolution_error(lambda)))
}

fn describe_problem(costs: View<'_>, lambda: f64) -> WdwdProblem<'_> {
    WdwdProblem {
        costs,
        lambda,
        tolerance: TOLERANCE,
        max_rounding_error: MAX_ROUNDING_ERROR,
        max_iterations: MAX_ITERATIONS,
    }
}

/// Solves with element-wise passes, for a backend without a [`WdwdSolver`].
pub(crate) fn solve(
    runtime: &Runtime<'_>,
    c: View<'_>,
    lambda: f64,
    workspace: &mut Workspace,
) -> Result<Summary> {
    let ops = ElementwiseOps::new(runtime, c, lambda, workspace)?;
    let min_cost = ops.compute_min(c)?;
    let Workspace { plan: e, temporaries: [d, w, derivative], .. } = workspace;
    ops.write(Formula::MulAdd, [c.into(), 1.0.into(), (-min_cost).into()], d)?;
    let (d, entry_count, mut positive_count) = (d.view(), (c.rows() * c.cols()) as f64, [0.0]);
    ops.reduce(
        ops.build_map(Formula::SelectPositive, [1.0.into(), d.into(), 0.0.into()]),
        (1, 1),
        &mut positive_count,
    )?;
    let (cheapest_count, mean_excess) = (entry_count - positive_count[0], ops.dot(d, 1.0)? / entry_count);
    let (problem, costs) = (
        describe_problem(c, lambda),
        CostDistribution { entry_count, cheapest_count, min_cost, mean_excess },
    );
    let to_summary =
        |WdwdRoot { value, transport_cost, iterations, .. }| Summary { value, transport_cost, iterations };
    let Some(search) = RootSearch::start(&problem, costs) else {
        ops.write(Formula::MulAdd, [0.0.into(), 0.0.into(), (1.0 / entry_count).into()], e)?;
        return Ok(to_summary(WdwdRoot::from_uniform_plan(costs)));
    };
    let root = search.run(&mut |[a, t]| {
        ops.evaluate_lambert_w(d, [a, -t * (-t).exp()], [w, e, derivative])?;
        let (w, e, v) = (w.view(), e.view(), derivative.view());
        // The cheapest entries have `w = 0`, so each adds 1 to the first three sums, which is subtracted.
        Ok(LambertSums {
            e: ops.dot(e, 1.0)? - cheapest_count,
            v: ops.dot(v, 1.0)? - cheapest_count,
            ev: ops.dot(e, v)? - cheapest_count,
            w: ops.dot(w, 1.0)?,
            vd: ops.dot(v, d)?,
            ed: ops.dot(e, d)?,
            ww: ops.dot(w, w)?,
        })
    })?;
    let root = root.ok_or_else(|| build_resolution_error(lambda))?;
    // `phi + w` is `t` for the cheapest entries, and zero for the rest.
    ops.write(Formula::SelectPositive, [1.0.into(), d.into(), 0.0.into()], e)?;
    ops.write(Formula::MulDifference, [root.t.into(), 1.0.into(), Input::Current], e)?;
    ops.write(Formula::Exp, [(1.0 / root.z).into(), Input::Current, w.view().into()], e)?;
    Ok(to_summary(root))
}

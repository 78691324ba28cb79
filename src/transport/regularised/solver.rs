//! The results, workspace and entry points that the regularised solvers share.

use crate::array::{Destination, Dtype, Matrix, Tensor, View};
use crate::backend::Map;
use crate::error::{Error, Result};
use crate::geometry::MAX_COST;
use crate::runtime::Runtime;

/// The solution of [`wdwd`](crate::wdwd) or [`log_squared`](crate::log_squared).
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Regularised {
    /// `<P, C>` plus the penalty.
    pub value: f64,
    /// `<P, C>`.
    pub transport_cost: f64,
    /// `P`, which sums to 1. It is also the gradient of `value`, but not of `transport_cost`, in the cost.
    pub plan: Matrix<f64>,
    /// Evaluations of the Lambert W function over the whole matrix.
    pub iterations: usize,
}

/// A solver's buffers. Solves of the same shape reuse them without reallocation.
#[derive(Default)]
pub(crate) struct Workspace {
    pub plan: Tensor,
    pub(super) temporaries: [Tensor; 3],
    pub(super) vectors: Vec<f64>,
    pub(super) laplacian_weights: Tensor,
}

/// A [`Regularised`] without its plan, which is in the caller's buffer.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Summary {
    /// See [`Regularised::value`].
    pub value: f64,
    /// See [`Regularised::transport_cost`].
    pub transport_cost: f64,
    /// See [`Regularised::iterations`].
    pub iterations: usize,
}

type RegularisedSolver = fn(&Runtime<'_>, View<'_>, f64, &mut Workspace) -> Result<Summary>;

pub(super) fn solve_allocating(
    c: View<'_>,
    solve: impl FnOnce(Destination<'_>) -> Result<Summary>,
) -> Result<Regularised> {
    let mut plan = Matrix::zeroed(c.rows(), c.cols(), "the plan")?;
    let Summary { value, transport_cost, iterations } = solve((&mut plan).into())?;
    Ok(Regularised { value, transport_cost, plan, iterations })
}

pub(super) fn solve_into(
    solver: RegularisedSolver,
    runtime: &Runtime<'_>,
    c: View<'_>,
    lambda: f64,
    plan: Destination<'_>,
) -> Result<Summary> {
    let (plan, mut workspace) = (plan.into_output(c.shape(), Dtype::F32)?, Workspace::default());
    let summary = solver(runtime, c, lambda, &mut workspace)?;
    drop(workspace.temporaries);
    runtime
        .backend()
        .map(&Map::copy(workspace.plan.view(), c.shape()), plan, runtime.context())
        .map(|_| summary)
}

pub(super) fn check_arguments(c: View<'_>, lambda: f64) -> Result<()> {
    Error::check_positive("lambda", lambda)?;
    c.check_not_empty("c")
}

/// Fails with the first invalid entry. It copies `c` to the host, so it runs only after a failure.
pub(super) fn check_costs(runtime: &Runtime<'_>, c: View<'_>) -> Result<()> {
    let copy = runtime.copy_to_host(c)?;
    let c = View::from(&copy);
    c.find_entry(|c| c.is_nan() || c.abs() > MAX_COST).map_or(Ok(()), |(i, j)| {
        let reason =
            format!("is {:e}; a cost must be finite, and at most {MAX_COST:e} in magnitude", c.get(i, j));
        Err(Error::at_entry("c", i, j, reason))
    })
}

pub(super) fn build_resolution_error(lambda: f64) -> Error {
    Error::invalid(
        "lambda",
        format!(
            "f64 cannot resolve these costs at lambda = {lambda:e}; choose a lambda closer to their scale"
        ),
    )
}

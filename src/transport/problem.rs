//! The description of a transport problem, and its validation.

use std::borrow::Cow;

use crate::array::{MatrixView, View};
use crate::backend::sinkhorn::{Accuracy, LevelHints, MarginalPenalty};
use crate::error::{Error, Result};
use crate::geometry::{Cost, Geometry, PointClouds};
use crate::runtime::Runtime;
use crate::solution::GlobalTotals;

/// The relative difference between the totals of a balanced problem that counts as rounding error.
const TOTALS_TOLERANCE: f64 = 1e-4;
/// The multiply-adds of one pass up to which waking threads takes longer than it saves.
const MAX_SERIAL_WORK: usize = 6_000_000;

/// Two weighted point clouds or a cost matrix, with the marginal constraints. It is checked when it is solved.
///
/// ```
/// use wasserkern::{MatrixView, Problem, Sinkhorn};
///
/// let c = MatrixView::new(&[0.0, 1.0, 1.0, 0.0], 2, 2)?;
/// let problem = Problem::matrix(c).weights(Some(&[0.5, 0.5]), None).unbalanced(Some(1.0), Some(1.0));
/// let solver = Sinkhorn::new().eps(1.0).tol(1e-9);
/// let plan = solver.coupling(&problem, &solver.solve(&problem)?)?.plan::<f64>()?;
/// assert!((plan.row(0)[0] - 0.32205).abs() < 1e-5);
/// # Ok::<(), wasserkern::Error>(())
/// ```
#[derive(Debug, Clone, Copy)]
pub struct Problem<'a> {
    pub(super) geometry: Geometry<'a>,
    pub(super) a: Option<&'a [f64]>,
    pub(super) b: Option<&'a [f64]>,
    pub(super) row_penalty: MarginalPenalty,
    pub(super) column_penalty: MarginalPenalty,
    pub(super) warm_start: Option<(&'a [f64], &'a [f64])>,
    /// An absolute `eps` that overrides the solver's, for the terms of a divergence and for multiscale levels.
    pub(super) eps: Option<f64>,
    pub(super) accuracy: Accuracy,
    /// If duplicate rows have been merged, the number with a positive weight that each row represents.
    pub(super) row_counts: Option<&'a [f64]>,
    pub(super) level: LevelHints,
    /// Set if points without weight have been dropped. A relative `eps` samples this cost, as every backend does.
    pub(super) unreduced: Option<&'a UnreducedCost<'a>>,
}

/// A geometry with the weights of its rows and columns.
pub(super) type UnreducedCost<'a> = (Geometry<'a>, [&'a [f64]; 2]);

/// The validated weights of the rows, or of the columns.
pub(super) struct Marginal<'a> {
    pub weights: Cow<'a, [f64]>,
    pub total: f64,
    pub penalty: MarginalPenalty,
}

impl<'a> Problem<'a> {
    /// Transport from the rows of `x` (`n × d`) to the rows of `y` (`m × d`). If either is f64, the solve is.
    pub fn points(x: impl Into<View<'a>>, y: impl Into<View<'a>>) -> Self {
        Self::new(PointClouds { x: x.into(), y: y.into(), cost: Cost::default() }.into())
    }

    /// Transport under a given `n × m` cost. Positive infinity forbids a pair.
    pub fn matrix(c: impl Into<View<'a>>) -> Self {
        Self::new(Geometry::from_matrix(c.into()))
    }

    pub(super) fn new(geometry: Geometry<'a>) -> Self {
        Self {
            geometry,
            a: None,
            b: None,
            row_penalty: MarginalPenalty::Exact,
            column_penalty: MarginalPenalty::Exact,
            warm_start: None,
            eps: None,
            accuracy: Accuracy::default(),
            row_counts: None,
            level: LevelHints::default(),
            unreduced: None,
        }
    }

    /// The cost between points; squared Euclidean by default. A given matrix is its own cost.
    pub fn cost(mut self, cost: Cost) -> Self {
        if let Some(clouds) = self.geometry.as_point_clouds() {
            self.geometry = PointClouds { cost, ..clouds }.into();
        }
        self
    }

    /// The mass of each row and each column. `None` is uniform, with a total of 1.
    pub fn weights(self, a: Option<&'a [f64]>, b: Option<&'a [f64]>) -> Self {
        Self { a, b, ..self }
    }

    /// Replaces a marginal constraint by the penalty `rho · KL(marginal | weights)`. `None` or infinity keeps it.
    pub fn unbalanced(self, rho_a: Option<f64>, rho_b: Option<f64>) -> Self {
        let [row_penalty, column_penalty] = [rho_a, rho_b].map(MarginalPenalty::from_rho);
        Self { row_penalty, column_penalty, ..self }
    }

    /// Starts from the potentials of a similar problem. They are dropped if their marginal error is large.
    pub fn warm_start(self, f: &'a [f64], g: &'a [f64]) -> Self {
        Self { warm_start: Some((f, g)), ..self }
    }

    /// Whether all work on this problem stays on the calling thread, and never touches rayon.
    pub fn is_small(&self) -> bool {
        self.geometry.estimate_work() <= MAX_SERIAL_WORK
    }

    /// [`Self::build_marginals`], with the totals of a balanced problem checked too. The rows of a shard get the global
    /// total.
    pub(super) fn build_balanced_marginals(&self, shard: Option<GlobalTotals>) -> Result<[Marginal<'a>; 2]> {
        let [mut a, b] = self.build_marginals()?;
        if let Some(GlobalTotals { row_count, row_total }) = shard {
            a.total = row_total;
            if self.a.is_none() {
                a.weights.to_mut().fill(1.0 / row_count);
            }
        }
        let is_balanced = a.penalty.is_exact() && b.penalty.is_exact();
        if is_balanced && (a.total - b.total).abs() > TOTALS_TOLERANCE * a.total {
            return Err(Error::Totals { a: a.total, b: b.total });
        }
        Ok([a, b])
    }

    /// Whether both sides are the same, so that `f = g` at the solution.
    pub(super) fn is_symmetric(&self, [a, b]: [&Marginal<'_>; 2]) -> bool {
        self.geometry.is_symmetric() && a.penalty == b.penalty && a.weights == b.weights
    }

    /// Validates all but the equality of the totals, and the geometry's entries, which the backend checks as it reads.
    pub(super) fn build_marginals(&self) -> Result<[Marginal<'a>; 2]> {
        self.geometry.check_shapes()?;
        let (n, m) = self.geometry.shape();
        let a = build_marginal(("a", self.a), ("rho_a", self.row_penalty), n)?;
        let b = build_marginal(("b", self.b), ("rho_b", self.column_penalty), m)?;
        if let Some((f, g)) = self.warm_start {
            check_potential("f", f, n)?;
            check_potential("g", g, m)?;
        }
        Ok([a, b])
    }

    /// Calls `inspect` on the geometry, or on a host copy if it is in device memory.
    pub(super) fn with_host_geometry<R>(
        &self,
        runtime: &Runtime<'_>,
        inspect: impl FnOnce(Geometry<'_>) -> R,
    ) -> Result<R> {
        if !self.geometry.is_on_device() {
            return Ok(inspect(self.geometry));
        }
        let copies = self.geometry.iter_inputs().map(|(_, input)| runtime.copy_to_host(input));
        Ok(inspect(self.geometry.with_inputs(&copies.collect::<Result<Vec<_>>>()?)))
    }

    /// Replaces a kernel's [`Error::Invalid`] by the error for the input entry that caused it, if there is one. This
    /// scans the input, so it runs only after a failure. A `shard` cannot tell whether a column is infeasible.
    pub(super) fn diagnose_error(
        &self,
        error: Error,
        shard: Option<GlobalTotals>,
        runtime: &Runtime<'_>,
    ) -> Error {
        if !matches!(error, Error::Invalid { .. }) {
            return error;
        }
        let find_cause = |geometry: Geometry<'_>| {
            let find_row = || {
                let i =
                    self.row_penalty.is_exact().then(|| geometry.find_infeasible_row([self.a, self.b]))??;
                Some(Error::at_row("c", i, format!("this row {INFEASIBLE_REASON}")))
            };
            let find_column = || {
                let is_constrained = self.column_penalty.is_exact() && shard.is_none();
                let j =
                    is_constrained.then(|| geometry.transposed().find_infeasible_row([self.b, self.a]))??;
                Some(build_infeasible_column_error(j))
            };
            geometry.find_invalid_entry([self.a, self.b]).or_else(find_row).or_else(find_column)
        };
        self.with_host_geometry(runtime, find_cause).ok().flatten().unwrap_or(error)
    }
}

const INFEASIBLE_REASON: &str = "is +inf wherever the other side has weight, so its mass has nowhere to go";

pub(super) fn build_infeasible_column_error(j: usize) -> Error {
    Error::invalid("c", format!("column {j} {INFEASIBLE_REASON}"))
}

pub(super) fn check_length(name: &'static str, entry_count: usize, len: usize) -> Result<()> {
    if entry_count == len {
        return Ok(());
    }
    Err(Error::invalid(name, format!("has {entry_count} entries for {len} points")))
}

pub(super) fn check_penalty(name: &'static str, penalty: MarginalPenalty) -> Result<()> {
    match penalty.rho() {
        rho if rho > 0.0 => Ok(()),
        rho => Err(Error::invalid(name, format!("must be positive, not {rho}"))),
    }
}

pub(super) fn check_potential(name: &'static str, values: &[f64], len: usize) -> Result<()> {
    check_length(name, values.len(), len)?;
    match values.iter().position(|value| !value.is_finite()) {
        Some(i) => Err(Error::at_row(name, i, format!("is {}; a potential must be finite", values[i]))),
        None => Ok(()),
    }
}

pub(super) fn check_weights(name: &'static str, weights: View<'_>) -> Result<()> {
    weights.find_entry(|weight| !(0.0..f64::INFINITY).contains(&weight)).map_or(Ok(()), |(i, j)| {
        let reason = format!("is {}; a weight must be finite and not negative", weights.get(i, j));
        Err(if weights.cols() == 1 {
            Error::at_row(name, i, reason)
        } else {
            Error::at_entry(name, i, j, reason)
        })
    })
}

fn build_marginal<'a>(
    (name, weights): (&'static str, Option<&'a [f64]>),
    (rho_name, penalty): (&'static str, MarginalPenalty),
    len: usize,
) -> Result<Marginal<'a>> {
    check_penalty(rho_name, penalty)?;
    let Some(weights) = weights else {
        return Ok(Marginal { weights: vec![1.0 / len as f64; len].into(), total: 1.0, penalty });
    };
    check_length(name, weights.len(), len)?;
    if !weights.iter().all(|weight| (0.0..f64::INFINITY).contains(weight)) {
        check_weights(name, MatrixView::column(weights).into())?;
    }
    let total = weights.iter().sum();
    if !(1e-100..=1e100).contains(&total) {
        return Err(Error::invalid(
            name,
            format!("the weights sum to {total:e}; the total must lie between 1e-100 and 1e100"),
        ));
    }
    Ok(Marginal { weights: weights.into(), total, penalty })
}

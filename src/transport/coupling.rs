//! The plan of a solution: its entries, its products and its gradients.

use super::gradients::write_point_gradients;
use super::problem::{Marginal, Problem, check_potential};
use super::sinkhorn::Sinkhorn;
use super::truncation::load_plan;
use crate::array::{Destination, Dtype, Matrix, Real, View, with_view};
use crate::backend::Map;
use crate::backend::sinkhorn::{
    Axis, ImplicitPlan, LoadedPlan, MarginalPenalty, PlanOperator, PlanReduction,
};
use crate::error::{Error, Result};
use crate::geometry::PointClouds;
use crate::runtime::Runtime;
use crate::solution::Solution;

/// Above this magnitude, a weighted sum of values may overflow in f32.
const MAX_F32_VALUE: f64 = 1e25;
/// With this range, a product skips only entries that nearly underflow in f32.
const MAX_RANGE_BITS: f64 = 80.0;

/// A solved plan `P`, evaluated on demand. Each call is one pass over the cost, and all but [`Self::plan`] take
/// memory linear in `n + m`.
///
/// ```
/// use wasserkern::{MatrixView, Problem, Sinkhorn};
///
/// let problem = Problem::points(MatrixView::column(&[0.0, 10.0]), MatrixView::column(&[11.0, 1.0]));
/// let solver = Sinkhorn::new();
/// let solution = solver.solve(&problem)?;
/// let moved = solver.coupling(&problem, &solution)?.barycentric_map()?;
/// assert!((moved.row(0)[0] - 1.0).abs() < 0.01 && (moved.row(1)[0] - 11.0).abs() < 0.01);
/// # Ok::<(), wasserkern::Error>(())
/// ```
pub struct Coupling<'a> {
    pub(super) runtime: Runtime<'a>,
    tol: f64,
    pub(super) problem: Problem<'a>,
    pub(super) solution: &'a Solution,
    marginals: [Marginal<'a>; 2],
}

/// Each row's largest entries of the plan, largest first.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Matches {
    /// Their columns.
    pub columns: Matrix<usize>,
    /// The entries `P[i][j]`.
    pub mass: Matrix<f64>,
}

/// A [`Coupling`] whose packed points stay on the device between products.
///
/// It is a separate type because it has a destructor, which would extend the borrows of a public `Coupling`.
pub(super) struct LoadedCoupling<'c> {
    coupling: &'c Coupling<'c>,
    /// For each axis that has been used: the plan with that axis as its rows, and its precision.
    plans: [Option<(Dtype, Box<dyn LoadedPlan + 'c>)>; 2],
}

impl Sinkhorn<'_> {
    /// The plan that `solution` gives to `problem`.
    pub fn coupling<'a>(&'a self, problem: &Problem<'a>, solution: &'a Solution) -> Result<Coupling<'a>> {
        let marginals = problem.build_balanced_marginals(solution.global_totals)?;
        check_potential("f", &solution.f, marginals[0].weights.len())?;
        check_potential("g", &solution.g, marginals[1].weights.len())?;
        let (runtime, tol) = (self.get_runtime_for(problem), self.get_tol());
        Ok(Coupling { runtime, tol, problem: *problem, solution, marginals })
    }
}

impl Coupling<'_> {
    /// The `n × m` plan, which is also the gradient of the value in the cost.
    ///
    /// # Errors
    /// [`Error::Allocation`] if it does not fit in memory.
    pub fn plan<T: Real>(&self) -> Result<Matrix<T>> {
        let (n, m) = self.problem.geometry.shape();
        let mut plan = Matrix::<T>::zeroed(n, m, "the plan")?;
        self.load().reduce(Axis::Rows, Dtype::F32, PlanReduction::Entries(plan.as_mut_slice().into()))?;
        Ok(plan)
    }

    /// [`Self::plan`] into a caller's memory.
    pub fn plan_into<'o>(&self, out: impl Into<Destination<'o>>) -> Result<()> {
        let shape = self.problem.geometry.shape();
        let mut out = out.into().into_output(shape, Dtype::F32)?;
        let backend = self.runtime.backend();
        if backend.get_device_solver().is_none() {
            backend.map(&Map::copy(0.0, shape), out.reborrow(), self.runtime.context())?;
        }
        self.load().reduce(Axis::Rows, Dtype::F32, PlanReduction::Entries(out)).map(drop)
    }

    /// `P v`, for an `m × k` matrix `v`.
    pub fn apply<'v>(&self, v: impl Into<View<'v>>) -> Result<Matrix<f64>> {
        self.multiply(Axis::Rows, v.into())
    }

    /// `Pᵀ v`, for an `n × k` matrix `v`.
    pub fn apply_transposed<'v>(&self, v: impl Into<View<'v>>) -> Result<Matrix<f64>> {
        self.multiply(Axis::Columns, v.into())
    }

    /// The mean destination of each `x`: `Σ_j P[i][j] y[j] / Σ_j P[i][j]`, or its limit for a point without mass.
    pub fn barycentric_map(&self) -> Result<Matrix<f64>> {
        let mut values = self.runtime.copy_to_host(self.get_points(Axis::Columns, "the barycentric map")?)?;
        // Means are taken about one of the points, so that clouds far from the origin lose no precision.
        let pivot = self.marginals[1].weights.iter().position(|&weight| weight > 0.0).unwrap_or(0);
        let origin: Vec<f64> = values.row(pivot).to_vec();
        let shift = |points: &mut Matrix<f64>, sign: f64| {
            for point in points.as_mut_slice().chunks_exact_mut(origin.len()) {
                point.iter_mut().zip(&origin).for_each(|(x, origin)| *x += sign * origin);
            }
        };
        shift(&mut values, -1.0);
        let mut means = Matrix::zeroed(self.problem.geometry.shape().0, values.cols(), "the result")?;
        self.load().compute_means(Axis::Rows, Dtype::F32, ((&values).into(), 0.0), means.as_mut_slice())?;
        shift(&mut means, 1.0);
        Ok(means)
    }

    /// The `k` largest entries of each row, or all `m` if there are fewer.
    pub fn matches(&self, k: usize) -> Result<Matches> {
        if k == 0 {
            return Err(Error::invalid("k", "must be at least 1"));
        }
        let (n, m) = self.problem.geometry.shape();
        let k = k.min(m);
        let mut entries = Matrix::zeroed(n, k, "the matches")?;
        let (mut columns, mut mass) =
            (Matrix::zeroed(n, k, "the matches")?, Matrix::zeroed(n, k, "the matches")?);
        self.load().reduce(Axis::Rows, Dtype::F32, PlanReduction::TopK { k, out: entries.as_mut_slice() })?;
        for ((column, mass), &entry) in
            columns.as_mut_slice().iter_mut().zip(mass.as_mut_slice()).zip(entries.as_slice())
        {
            (*column, *mass) = entry;
        }
        Ok(Matches { columns, mass })
    }

    /// The gradient of the value in `x`, with `eps` held constant.
    pub fn gradient_x(&self) -> Result<Matrix<f64>> {
        self.compute_position_gradient(Axis::Rows)
    }

    /// The gradient of the value in `y`, with `eps` held constant.
    pub fn gradient_y(&self) -> Result<Matrix<f64>> {
        self.compute_position_gradient(Axis::Columns)
    }

    /// [`Self::gradient_x`] into a caller's memory.
    pub fn gradient_x_into<'o>(&self, out: impl Into<Destination<'o>>) -> Result<()> {
        write_point_gradients(&[self], [Some(out.into()), None])
    }

    /// [`Self::gradient_y`] into a caller's memory.
    pub fn gradient_y_into<'o>(&self, out: impl Into<Destination<'o>>) -> Result<()> {
        write_point_gradients(&[self], [None, Some(out.into())])
    }

    /// The gradient of the value in `a`. In a balanced problem only changes that keep the totals equal have meaning.
    pub fn gradient_a(&self) -> Vec<f64> {
        self.compute_weight_gradient(&self.solution.f, &self.marginals[0], &self.marginals[1])
    }

    /// The gradient of the value in `b`; see [`Self::gradient_a`].
    pub fn gradient_b(&self) -> Vec<f64> {
        self.compute_weight_gradient(&self.solution.g, &self.marginals[1], &self.marginals[0])
    }

    fn compute_weight_gradient(
        &self,
        potential: &[f64],
        marginal: &Marginal<'_>,
        other: &Marginal<'_>,
    ) -> Vec<f64> {
        let eps = self.solution.eps;
        let compute_term = |f: f64| match marginal.penalty {
            MarginalPenalty::Exact => f,
            MarginalPenalty::Kl { rho } => -(rho + eps) * (-f / rho).exp_m1(),
        };
        potential.iter().map(|&f| compute_term(f) + eps * (other.total - 1.0)).collect()
    }

    pub(super) fn load(&self) -> LoadedCoupling<'_> {
        LoadedCoupling { coupling: self, plans: [None, None] }
    }

    /// The points along `axis`. `operation` is for the error if there are none.
    pub(super) fn get_points(&self, axis: Axis, operation: &str) -> Result<View<'_>> {
        match self.problem.geometry.as_point_clouds() {
            Some(PointClouds { x, y, .. }) => Ok([x, y][axis as usize]),
            None => Err(Error::invalid("c", format!("{operation} needs point clouds, not a cost matrix"))),
        }
    }

    /// The plan with `axis` as its rows.
    fn get_implicit_plan(&self, axis: Axis, min_precision: Dtype) -> ImplicitPlan<'_> {
        let (geometry, [a, b], Solution { f, g, eps, precision, .. }) =
            (self.problem.geometry, &self.marginals, self.solution);
        let precision = geometry.dtype().max(*precision).max(min_precision);
        let (a, b) = (&*a.weights, &*b.weights);
        let plan = ImplicitPlan { geometry, a, b, f, g, eps: *eps, precision, is_ordered: false };
        if axis == Axis::Rows { plan } else { plan.transposed() }
    }

    pub(super) fn diagnose_error(&self, error: Error) -> Error {
        self.problem.diagnose_error(error, self.solution.global_totals, &self.runtime)
    }

    /// Replaces the softmins along `axis` by the plan's sums, and fails unless those fit the solution.
    pub(super) fn convert_to_masses(&self, axis: Axis, softmins: &mut [f64]) -> Result<()> {
        let plan = self.get_implicit_plan(axis, Dtype::F32);
        softmins
            .iter_mut()
            .enumerate()
            .for_each(|(i, softmin)| *softmin = plan.compute_row_mass(i, *softmin));
        if !softmins.iter().all(|mass| mass.is_finite()) {
            let reason = "its plan overflows; it is unconverged, or belongs to another problem";
            return Err(Error::invalid("solution", reason));
        }
        self.check_marginal(axis, softmins)
    }

    /// Fails if the plan's sums along `axis` are further from their targets than the solve left them.
    fn check_marginal(&self, axis: Axis, masses: &[f64]) -> Result<()> {
        // A shard has only a part of each column sum.
        if self.solution.global_totals.is_some() && axis == Axis::Columns {
            return Ok(());
        }
        let Marginal { weights, penalty, .. } = &self.marginals[axis as usize];
        let potential = [&self.solution.f, &self.solution.g][axis as usize];
        let (mut residual, mut total) = (0.0, 0.0);
        for ((mass, &weight), f) in masses.iter().zip(&**weights).zip(potential) {
            let target = match penalty {
                MarginalPenalty::Kl { rho } if weight > 0.0 => weight * (-f / rho).exp(),
                _ => weight,
            };
            (residual, total) = (residual + (mass - target).abs(), total + target);
        }
        let mean_total = self.marginals[0].total.midpoint(self.marginals[1].total);
        let rounding = (0.01 + self.tol) * total;
        if residual <= 2.0 * self.solution.marginal_error * mean_total + rounding + f64::MIN_POSITIVE {
            return Ok(());
        }
        let reason = format!(
            "its plan has a marginal error of {:.2e} on this problem, not {:.2e}; the input has changed since the solve",
            residual / mean_total,
            self.solution.marginal_error,
        );
        Err(Error::invalid("solution", reason))
    }

    fn multiply(&self, axis: Axis, v: View<'_>) -> Result<Matrix<f64>> {
        let shape = self.get_implicit_plan(axis, Dtype::F32).geometry.shape();
        Error::check_shapes(v.rows() == shape.1, "applying the plan to v", shape, v.shape())?;
        v.check_finite("v")?;
        let mut product = Matrix::zeroed(shape.0, v.cols(), "the result")?;
        self.load().apply(axis, v, product.as_mut_slice())?;
        Ok(product)
    }

    fn compute_position_gradient(&self, axis: Axis) -> Result<Matrix<f64>> {
        let points = self.get_points(axis, "a gradient in the positions")?;
        let mut gradient = Matrix::zeroed(points.rows(), points.cols(), "the gradient")?;
        let mut outputs = [None, None];
        outputs[axis as usize] = Some((&mut gradient).into());
        write_point_gradients(&[self], outputs)?;
        Ok(gradient)
    }
}

impl LoadedCoupling<'_> {
    /// Runs a reduction with `axis` as the rows, and returns the mass of each.
    pub fn reduce(
        &mut self,
        axis: Axis,
        min_precision: Dtype,
        reduction: PlanReduction<'_>,
    ) -> Result<Vec<f64>> {
        let runtime = &self.coupling.runtime;
        let plan = self.coupling.get_implicit_plan(axis, min_precision);
        let cached = &mut self.plans[axis as usize];
        cached.take_if(|(precision, _)| *precision != plan.precision);
        let (_, loaded) = cached.get_or_insert_with(|| (plan.precision, load_plan(plan, runtime)));
        let softmins = runtime.install(|| loaded.reduce(reduction));
        let mut masses = softmins.map_err(|error| self.coupling.diagnose_error(error))?;
        self.coupling.convert_to_masses(axis, &mut masses).map(|()| masses)
    }

    /// Writes each row's weighted mean of `values` into zeros, and returns each row's mass.
    fn compute_means(
        &mut self,
        axis: Axis,
        min_precision: Dtype,
        (values, range_bits): (View<'_>, f64),
        out: &mut [f64],
    ) -> Result<Vec<f64>> {
        let needs_f64 = values.find_entry(|value| value.abs() > MAX_F32_VALUE).is_some();
        let min_precision = if needs_f64 { Dtype::F64 } else { min_precision };
        self.reduce(axis, min_precision, PlanReduction::Mean { values, range_bits, out })
    }
}

/// The log2 of the largest ratio between two magnitudes in one column. A small entry of the plan counts if its value is
/// that much larger than those of the large entries.
fn measure_range_bits(values: View<'_>) -> f64 {
    let mut ranges = vec![(f64::INFINITY, 0.0f64); values.cols()];
    with_view!(values, values => for j in 0..values.rows() {
        for (k, (min, max)) in ranges.iter_mut().enumerate() {
            let magnitude = values.get(j, k).to_f64().abs();
            (*min, *max) = (min.min(magnitude), max.max(magnitude));
        }
    });
    // `max` ignores the NaN of a column of zeros.
    ranges.iter().map(|(min, max)| max / min).fold(1.0, f64::max).log2().min(MAX_RANGE_BITS)
}

impl PlanOperator for LoadedCoupling<'_> {
    fn apply(&mut self, axis: Axis, values: View<'_>, out: &mut [f64]) -> Result<()> {
        if values.cols() == 0 {
            return Ok(());
        }
        out.fill(0.0);
        let masses = self.compute_means(axis, values.dtype(), (values, measure_range_bits(values)), out)?;
        for (row, mass) in out.chunks_exact_mut(values.cols()).zip(masses) {
            row.iter_mut().for_each(|entry| *entry *= mass);
        }
        Ok(())
    }
}

//! Sinkhorn and its divergence.

use std::ffi::c_char;

use wasserkern::{Error, MatrixBatch, MatrixView, Problem, Result, Sinkhorn, Solution, View};

use crate::context::wk_context;
use crate::data::{borrow_optional_slice, parse_or_default, require_non_null, wk_buffer, wk_matrix};
use crate::status::{build_invalid_error, catch_batch_errors, catch_errors, wk_status};

/// A transport problem and its solver options. A field that is zero or null takes its default value.
#[repr(C)]
pub struct wk_problem {
    /// Source points, n x d, and target points, m x d.
    pub x: wk_matrix,
    pub y: wk_matrix,
    /// Alternatively, an n x m cost matrix, in which +inf forbids a pair.
    pub c: wk_matrix,
    /// The cost between points: "sqeuclidean" (the default), "euclidean", "l1" or "cosine".
    pub cost: *const c_char,
    /// n weights and m weights. The default is uniform, with a total of 1.
    pub a: *const f64,
    pub b: *const f64,
    /// The weight of the KL penalty that replaces each marginal constraint. Zero keeps the constraint.
    pub rho_a: f64,
    pub rho_b: f64,
    /// The entropic regularisation: `eps` in the units of the cost, or else `relative_eps` as a fraction of the cost's
    /// standard deviation (default 0.05).
    pub eps: f64,
    pub relative_eps: f64,
    /// The tolerance on the marginal error (default 1e-3).
    pub tol: f64,
    /// The iteration limit (default 100,000).
    pub max_iterations: usize,
    /// Runs exactly this many iterations, each scaling the columns and then the rows, regardless of `tol`.
    pub fixed_iterations: usize,
    /// The initial potentials of a warm start, of lengths n and m.
    pub start_f: *const f64,
    pub start_g: *const f64,
}

/// The outputs of `wk_sinkhorn`. Set the buffers to compute, and zero the others.
#[repr(C)]
pub struct wk_solution {
    pub value: f64,
    pub transport_cost: f64,
    pub marginal_error: f64,
    pub eps: f64,
    pub iterations: usize,
    /// The potentials, of lengths n and m.
    pub f: wk_buffer,
    pub g: wk_buffer,
    /// n x m.
    pub plan: wk_buffer,
    /// For point clouds: the gradients of `value` with respect to `x` and `y`, and the barycentric map of `x`.
    pub gradient_x: wk_buffer,
    pub gradient_y: wk_buffer,
    pub barycentric_map: wk_buffer,
    /// The m x k input `v`, and the n x k output `applied`, which is the plan times `v`.
    pub v: wk_matrix,
    pub applied: wk_buffer,
}

/// Maps zero, which selects the default, to `None`.
pub fn filter_nonzero<T: Default + PartialEq>(value: T) -> Option<T> {
    (value != T::default()).then_some(value)
}

pub fn build_geometry_error() -> Error {
    build_invalid_error("c", "cannot be combined with x; specify either points or a cost matrix")
}

pub fn build_warm_start_error() -> Error {
    build_invalid_error("start_f", "a warm start requires both start_f and start_g, but one is null")
}

/// The fields that `wk_problem` and `wk_loss_batch` share.
pub struct SolverOptions {
    pub eps: f64,
    pub relative_eps: f64,
    pub tol: f64,
    pub max_iterations: usize,
    pub fixed_iterations: usize,
}

impl wk_problem {
    unsafe fn to_problem(&self) -> Result<Problem<'_>> {
        // SAFETY: the caller upholds the crate's pointer contract.
        unsafe {
            let (problem, n, m) = match (self.c.to_optional_view("c")?, self.x.to_optional_view("x")?) {
                (Some(_), Some(_)) => return Err(build_geometry_error()),
                (Some(c), None) => (Problem::matrix(c), c.rows(), c.cols()),
                _ => (Problem::points(self.x.to_view("x")?, self.y.to_view("y")?), self.x.rows, self.y.rows),
            };
            let problem = problem
                .cost(parse_or_default(self.cost)?)
                .weights(borrow_optional_slice("a", self.a, n)?, borrow_optional_slice("b", self.b, m)?)
                .unbalanced(filter_nonzero(self.rho_a), filter_nonzero(self.rho_b));
            match (
                borrow_optional_slice("start_f", self.start_f, n)?,
                borrow_optional_slice("start_g", self.start_g, m)?,
            ) {
                (Some(f), Some(g)) => Ok(problem.warm_start(f, g)),
                (None, None) => Ok(problem),
                _ => Err(build_warm_start_error()),
            }
        }
    }

    unsafe fn to_batch(&self, count: usize) -> Result<MatrixBatch<'_>> {
        // SAFETY: the caller upholds the crate's pointer contract.
        unsafe {
            if self.x.to_optional_view("x")?.is_some() {
                return Err(build_invalid_error(
                    "x",
                    "is set, but wk_solve_plans takes only the cost matrices c",
                ));
            }
            let batch = MatrixBatch::stacked(self.c.to_view("c")?, count)?;
            let [_, n, m] = batch.shape();
            let to_row = |name, data, len| {
                let values = borrow_optional_slice::<f64>(name, data, len)?;
                Result::Ok(values.map(|values| View::from(MatrixView::column(values).transposed())))
            };
            let batch = batch
                .weights(to_row("a", self.a, n)?, to_row("b", self.b, m)?)
                .unbalanced(filter_nonzero(self.rho_a), filter_nonzero(self.rho_b));
            match (to_row("start_f", self.start_f, n)?, to_row("start_g", self.start_g, m)?) {
                (Some(f), Some(g)) => Ok(batch.warm_start(f, g)),
                (None, None) => Ok(batch),
                _ => Err(build_warm_start_error()),
            }
        }
    }

    fn build_solver<'c>(&self, context: Option<&'c wk_context>) -> Result<Sinkhorn<'c>> {
        let &Self { eps, relative_eps, tol, max_iterations, fixed_iterations, .. } = self;
        SolverOptions { eps, relative_eps, tol, max_iterations, fixed_iterations }.build_solver(context)
    }
}

impl SolverOptions {
    pub fn build_solver(self, context: Option<&wk_context>) -> Result<Sinkhorn<'_>> {
        let context = require_non_null("context", context)?;
        let solver = Sinkhorn::new().device(context.device.clone()).observer(context);
        let solver = filter_nonzero(self.relative_eps).into_iter().fold(solver, Sinkhorn::relative_eps);
        let solver = filter_nonzero(self.eps).into_iter().fold(solver, Sinkhorn::eps);
        let solver = filter_nonzero(self.tol).into_iter().fold(solver, Sinkhorn::tol);
        let solver = filter_nonzero(self.max_iterations).into_iter().fold(solver, Sinkhorn::max_iterations);
        Ok(filter_nonzero(self.fixed_iterations).into_iter().fold(solver, Sinkhorn::fixed_iterations))
    }
}

impl wk_solution {
    unsafe fn write_solution(&mut self, solution: &Solution) -> Result<()> {
        Solution {
            value: self.value,
            transport_cost: self.transport_cost,
            marginal_error: self.marginal_error,
            eps: self.eps,
            iterations: self.iterations,
            ..
        } = *solution;
        // SAFETY: the caller upholds the crate's pointer contract.
        unsafe {
            self.f.write_if_requested("f", |out| out.copy_from(MatrixView::column(&solution.f)))?;
            self.g.write_if_requested("g", |out| out.copy_from(MatrixView::column(&solution.g)))
        }
    }
}

/// Solves entropic optimal transport. After `WK_NOT_CONVERGED`, the scalar outputs, `f` and `g` are those of the last
/// iterate.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wk_sinkhorn(
    context: Option<&wk_context>,
    problem: Option<&wk_problem>,
    solution: Option<&mut wk_solution>,
) -> wk_status {
    // SAFETY: the caller upholds the crate's pointer contract.
    catch_errors(|| unsafe {
        let (descriptor, out) =
            (require_non_null("problem", problem)?, require_non_null("solution", solution)?);
        let (solver, problem) = (descriptor.build_solver(context)?, descriptor.to_problem()?);
        let result = solver.solve(&problem);
        if let Err(Error::NotConverged { last, .. }) = &result {
            out.write_solution(last)?;
        }
        let solution = result?;
        out.write_solution(&solution)?;
        let coupling = solver.coupling(&problem, &solution)?;
        out.plan.write_if_requested("plan", |out| coupling.plan_into(out))?;
        out.gradient_x.write_if_requested("gradient_x", |out| coupling.gradient_x_into(out))?;
        out.gradient_y.write_if_requested("gradient_y", |out| coupling.gradient_y_into(out))?;
        out.barycentric_map
            .write_if_requested("barycentric_map", |out| out.copy_from(&coupling.barycentric_map()?))?;
        out.applied
            .write_if_requested("applied", |applied| applied.copy_from(&coupling.apply(out.v.to_view("v")?)?))
    })
}

/// value(x, y) - value(x, x) / 2 - value(y, y) / 2 + eps / 2 (sum a - sum b)^2, with the requested gradients.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wk_sinkhorn_divergence(
    context: Option<&wk_context>,
    problem: Option<&wk_problem>,
    value: Option<&mut f64>,
    gradient_x: wk_buffer,
    gradient_y: wk_buffer,
) -> wk_status {
    // SAFETY: the caller upholds the crate's pointer contract.
    catch_errors(|| unsafe {
        let (descriptor, value) = (require_non_null("problem", problem)?, require_non_null("value", value)?);
        let (solver, problem) = (descriptor.build_solver(context)?, descriptor.to_problem()?);
        let outputs = [gradient_x.to_destination("gradient_x")?, gradient_y.to_destination("gradient_y")?];
        let divergence = solver.divergence(&problem)?;
        *value = divergence.value;
        solver.divergence_gradients_into(&problem, &divergence, outputs).map(drop)
    })
}

/// Writes the plans of `count` problems, one after another, and computes nothing else. `problem->c` has their n x m cost
/// matrices one below another, and they share every other field. With `fixed_iterations` it is faster than `wk_sinkhorn`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wk_solve_plans(
    context: Option<&wk_context>,
    problem: Option<&wk_problem>,
    count: usize,
    plans: wk_buffer,
) -> wk_status {
    catch_batch_errors(|| {
        let problem = require_non_null("problem", problem)?;
        // SAFETY: the caller upholds the crate's pointer contract.
        let (batch, plans) = unsafe { (problem.to_batch(count)?, plans.to_destination("plans")?) };
        problem.build_solver(context)?.solve_plans(&batch, require_non_null("plans", plans)?)
    })
}

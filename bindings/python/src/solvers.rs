//! The Sinkhorn solvers' Python functions.

use std::sync::Arc;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use wasserkern::Problem;

use crate::array::{convert_vector, to_real_array};
use crate::error::{make_value_error, with_argument_name, with_problem_index};
use crate::inputs::ProblemInputs;
use crate::matrix_batch::{BatchInputs, BatchStart, find_batch_len};
use crate::options::SolverOptions;
use crate::retained::Retention;
use crate::solution::{Divergence, Solution};
use crate::threads;
use crate::types::{Object, OptionalArgument};

/// The initial potentials (f, g), if any.
pub struct WarmStart(Option<(Vec<f64>, Vec<f64>)>);

impl WarmStart {
    pub fn parse(argument: OptionalArgument<'_, '_>) -> PyResult<Self> {
        let Some(argument) = argument else { return Ok(Self(None)) };
        if let Ok(previous) = argument.cast::<Solution>() {
            let previous = &previous.get().solution;
            return Ok(Self(Some((previous.f.clone(), previous.g.clone()))));
        }
        let [f, g]: [Bound<'_, PyAny>; 2] = argument
            .extract()
            .map_err(|_| make_value_error("warm_start", "expected a Solution or a pair (f, g)"))?;
        Ok(Self(Some((convert_vector("warm_start", &f)?, convert_vector("warm_start", &g)?))))
    }

    pub fn build_problem<'a>(&'a self, py: Python<'a>, inputs: &'a ProblemInputs) -> PyResult<Problem<'a>> {
        let problem = inputs.build_problem(py)?;
        Ok(self.0.as_ref().map_or(problem, |(f, g)| problem.warm_start(f, g)))
    }
}

fn solve_single(
    py: Python<'_>,
    inputs: ProblemInputs,
    warm_start: OptionalArgument<'_, '_>,
) -> PyResult<Solution> {
    let (inputs, start) = (Arc::new(inputs), WarmStart::parse(warm_start)?);
    let problem = start.build_problem(py, &inputs)?;
    let result =
        threads::run_solver(py, &inputs.options.solver, problem.is_small(), |solver| solver.solve(&problem))?;
    Solution::from_result(py, result, &inputs)
}

/// Solves entropic transport between points x (n x d) and y (m x d), with weights a and b.
///
/// Weights default to uniform. `warm_start` is an earlier Solution or a pair (f, g). The options are:
///
/// eps: the regularisation, in the cost's units. It overrides relative_eps.
/// relative_eps (0.05): the regularisation, as a fraction of the cost's standard deviation without outliers.
/// cost ("sqeuclidean"): or "euclidean", "l1", "cosine".
/// rho: the KL penalty on the marginals, a number or a pair. None keeps a marginal exact.
/// tol (1e-3): the marginal error to reach. Values and costs are then within 10 * tol, relatively.
/// max_iterations (100000): raise NotConverged after this many.
/// fixed_iterations: scale the columns and then the rows this many times, regardless of the error.
/// copy (True): whether the solution copies the points. If not, its methods raise once x or y changes.
/// device ("cpu"): or "cuda", "cuda:N", "cpu:avx512", "cpu:avx2", "cpu:portable", "reference".
#[pyfunction]
#[pyo3(signature = (x, y, a=None, b=None, *, warm_start=None, **options))]
pub fn sinkhorn(
    x: &Bound<'_, PyAny>,
    y: &Bound<'_, PyAny>,
    a: OptionalArgument<'_, '_>,
    b: OptionalArgument<'_, '_>,
    warm_start: OptionalArgument<'_, '_>,
    options: Option<&Bound<'_, PyDict>>,
) -> PyResult<Solution> {
    solve_single(x.py(), ProblemInputs::new(x, Some(y), [a, b], SolverOptions::parse(options)?)?, warm_start)
}

/// Solves entropic transport for an n x m cost matrix, in which +inf forbids a pair.
///
/// The other arguments are those of `sinkhorn`, without `cost`. The solution refers to `c` and does
/// not copy it, so its methods raise a ValueError once `c` has been modified.
///
/// A 3-D c, or 2-D weights, are a batch along the first axis, and give a SolutionBatch. An argument without
/// that axis is shared by all problems.
#[pyfunction]
#[pyo3(signature = (c, a=None, b=None, *, warm_start=None, **options))]
pub fn sinkhorn_matrix<'py>(
    c: &Object<'py>,
    a: OptionalArgument<'_, '_>,
    b: OptionalArgument<'_, '_>,
    warm_start: OptionalArgument<'_, '_>,
    options: Option<&Bound<'_, PyDict>>,
) -> PyResult<Object<'py>> {
    let (py, options, c) = (c.py(), SolverOptions::parse(options)?, to_real_array("c", c, &[2, 3])?);
    let Some(count) = find_batch_len(&c, [a, b])? else {
        return solve_single(py, ProblemInputs::new(&c, None, [a, b], options)?, warm_start)?
            .into_bound_py_any(py);
    };
    let start = BatchStart::parse(warm_start, count)?;
    BatchInputs::new(&c, [a, b], count, options, Retention::Borrow)?.solve(py, &start)?.into_bound_py_any(py)
}

/// The plan of `sinkhorn_matrix`, or those of a batch, in the precision of c.
///
/// With `fixed_iterations` it is faster than `sinkhorn_matrix(...).plan()`, since it computes no potentials.
#[pyfunction]
#[pyo3(signature = (c, a=None, b=None, *, warm_start=None, **options))]
pub fn sinkhorn_plan<'py>(
    c: &Object<'py>,
    a: OptionalArgument<'_, '_>,
    b: OptionalArgument<'_, '_>,
    warm_start: OptionalArgument<'_, '_>,
    options: Option<&Bound<'_, PyDict>>,
) -> PyResult<Object<'py>> {
    let (py, options, c) = (c.py(), SolverOptions::parse(options)?, to_real_array("c", c, &[2, 3])?);
    let batch_len = find_batch_len(&c, [a, b])?;
    let (count, is_batched) = (batch_len.unwrap_or(1), batch_len.is_some());
    let start = BatchStart::parse(warm_start, count)?;
    BatchInputs::new(&c, [a, b], count, options, Retention::Transient)?.solve_plans(py, &start, is_batched)
}

/// Solves many problems, of any sizes, in parallel, and returns a list of solutions.
///
/// x, y, a, b and warm_start each hold one item per problem. The options are those of `sinkhorn`.
/// A problem that fails raises its error, with its index in the batch.
#[pyfunction]
#[pyo3(signature = (x, y, a=None, b=None, *, warm_start=None, **options))]
pub fn sinkhorn_batch<'py>(
    x: &Bound<'py, PyAny>,
    y: &Bound<'py, PyAny>,
    a: OptionalArgument<'_, 'py>,
    b: OptionalArgument<'_, 'py>,
    warm_start: OptionalArgument<'_, 'py>,
    options: Option<&Bound<'py, PyDict>>,
) -> PyResult<Vec<Solution>> {
    let (py, options) = (x.py(), SolverOptions::parse(options)?);
    let x = collect_items("x", x)?;
    let split_per_problem = |name, argument: OptionalArgument<'_, 'py>| {
        let Some(argument) = argument else { return Ok(vec![py.None().into_bound(py); x.len()]) };
        match collect_items(name, argument)? {
            items if items.len() == x.len() => Ok(items),
            items => {
                Err(make_value_error(name, format!("it has {} items, but x has {}", items.len(), x.len())))
            }
        }
    };
    let (y, a, b) =
        (split_per_problem("y", Some(y))?, split_per_problem("a", a)?, split_per_problem("b", b)?);
    let warm_start = split_per_problem("warm_start", warm_start)?;

    let parse = |i: usize| {
        threads::yield_in_batch(py, i)?;
        let inputs = Arc::new(ProblemInputs::new(
            &x[i],
            Some(&y[i]),
            [to_optional(&a[i]), to_optional(&b[i])],
            options.clone(),
        )?);
        Ok((inputs, WarmStart::parse(to_optional(&warm_start[i]))?))
    };
    let batch = collect_batch(py, (0..x.len()).map(parse))?;
    let problems = collect_batch(py, batch.iter().map(|(inputs, start)| start.build_problem(py, inputs)))?;
    let results = threads::run_solver(py, &options.solver, false, |solver| solver.solve_batch(&problems))?;
    let solutions = results.into_iter().zip(&batch);
    collect_batch(py, solutions.map(|(result, (inputs, _))| Solution::from_result(py, result, inputs)))
}

fn collect_items<'py>(name: &str, iterable: &Bound<'py, PyAny>) -> PyResult<Vec<Bound<'py, PyAny>>> {
    with_argument_name(iterable.py(), name, iterable.try_iter())?.collect()
}

fn to_optional<'a, 'py>(item: &'a Bound<'py, PyAny>) -> OptionalArgument<'a, 'py> {
    (!item.is_none()).then_some(item)
}

fn collect_batch<T>(py: Python<'_>, results: impl Iterator<Item = PyResult<T>>) -> PyResult<Vec<T>> {
    results
        .enumerate()
        .map(|(index, result)| result.map_err(|error| with_problem_index(py, index, error)))
        .collect()
}

/// The Sinkhorn divergence value(x, y) - value(x, x) / 2 - value(y, y) / 2 + eps / 2 * (sum(a) - sum(b)) ** 2.
///
/// The options are those of `sinkhorn`. All three solves use the same eps and tol.
#[pyfunction]
#[pyo3(signature = (x, y, a=None, b=None, **options))]
pub fn sinkhorn_divergence(
    x: &Bound<'_, PyAny>,
    y: &Bound<'_, PyAny>,
    a: OptionalArgument<'_, '_>,
    b: OptionalArgument<'_, '_>,
    options: Option<&Bound<'_, PyDict>>,
) -> PyResult<Divergence> {
    let (py, inputs) =
        (x.py(), Arc::new(ProblemInputs::new(x, Some(y), [a, b], SolverOptions::parse(options)?)?));
    let (problem, is_small) = (inputs.build_problem(py)?, inputs.is_small_divergence(py)?);
    let result =
        threads::run_solver(py, &inputs.options.solver, is_small, |solver| solver.divergence(&problem))?;
    Divergence::from_result(py, result, inputs)
}

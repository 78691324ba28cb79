//! Batches of cost matrices in NumPy arrays: their inputs, their plans and their solutions.

use std::sync::Arc;

use numpy::prelude::*;
use numpy::{Element, PyArray1, PyReadonlyArray1, PyUntypedArray};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyIterator, PyList, PySlice};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use wasserkern::{BatchError, Dtype, MatrixBatch, MatrixView, Precision, Problem, Real, View, WeightTotal};

use crate::array::{allocate_uninitialised, convert_rows, is_f32_requested, to_real_array};
use crate::device::restore_device;
use crate::error::{make_value_error, to_exception};
use crate::inputs::{ProblemInputs, ProblemParameters};
use crate::options::{SolverOptions, SolverSettings};
use crate::retained::{RetainedArray, Retention};
use crate::solution::{Solution, convert_batch_error};
use crate::state::{ReduceValue, decode_state, encode_state, reduce_to_restore};
use crate::threads;
use crate::types::{Float64Matrix, Float64Vector, Object, OptionalArgument};

/// A vector for each problem, or one that they share.
#[derive(Serialize, Deserialize)]
struct Rows {
    values: Vec<f64>,
    row_count: usize,
}

impl Rows {
    fn get_row(&self, index: usize) -> &[f64] {
        let len = self.values.len() / self.row_count;
        &self.values[index.min(self.row_count - 1) * len..][..len]
    }

    fn view(&self) -> View<'_> {
        let view = MatrixView::new(&self.values, self.row_count, self.get_row(0).len());
        view.expect("the rows have equal lengths").into()
    }
}

/// The serialisable part of a batch.
#[derive(Serialize, Deserialize)]
struct BatchParameters {
    count: usize,
    /// Whether the costs are one matrix for all problems, and not their matrices one below another.
    is_shared: bool,
    weights: [Option<Rows>; 2],
    settings: SolverSettings,
}

pub struct BatchInputs {
    costs: RetainedArray,
    parameters: BatchParameters,
    options: SolverOptions,
}

/// The initial potentials f and g, if any.
pub struct BatchStart(Option<[Rows; 2]>);

/// The length of the batch dimension of `c` and the weights, if one has it.
pub fn find_batch_len(
    c: &Bound<'_, PyUntypedArray>,
    weights: [OptionalArgument<'_, '_>; 2],
) -> PyResult<Option<usize>> {
    let mut lengths = Vec::from_iter((c.ndim() == 3).then(|| ("c", c.shape()[0])));
    for (name, weights) in ["a", "b"].into_iter().zip(weights) {
        let weights = weights.map(|weights| to_real_array(name, weights, &[1, 2])).transpose()?;
        lengths
            .extend(weights.filter(|weights| weights.ndim() == 2).map(|weights| (name, weights.shape()[0])));
    }
    let count = lengths.iter().map(|&(_, len)| len).max();
    lengths
        .into_iter()
        .try_for_each(|(name, len)| check_batch_len(name, len, count.unwrap_or(1)))
        .map(|()| count)
}

fn check_batch_len(name: &str, len: usize, count: usize) -> PyResult<()> {
    match len {
        0 => Err(make_value_error(name, "the batch is empty")),
        _ if len == 1 || len == count => Ok(()),
        _ => Err(make_value_error(name, format!("its batch dimension is {len}; it must be 1 or {count}"))),
    }
}

/// Applies [`WeightTotal::equalize`] to each problem.
fn equalize_weights(
    weights: &mut [Option<Rows>; 2],
    precisions: [Precision; 2],
    count: usize,
    rho: [Option<f64>; 2],
) {
    let mut expanded = [Vec::new(), Vec::new()];
    for index in 0..count {
        let mut rows = weights.each_ref().map(|rows| rows.as_ref().map(|rows| rows.get_row(index).to_vec()));
        let totals = [0, 1].map(|side| {
            rows[side].as_ref().map_or(WeightTotal::UNIFORM, |row| WeightTotal::new(row, precisions[side]))
        });
        WeightTotal::equalize(totals, rows.each_mut().map(Option::as_deref_mut), rho);
        expanded.iter_mut().zip(rows).for_each(|(values, row)| values.extend(row.into_iter().flatten()));
    }
    for (rows, values) in weights.iter_mut().zip(expanded).filter(|(rows, _)| rows.is_some()) {
        *rows = Some(Rows { values, row_count: count });
    }
}

impl BatchStart {
    pub fn parse(argument: OptionalArgument<'_, '_>, count: usize) -> PyResult<Self> {
        let Some(argument) = argument else { return Ok(Self(None)) };
        let potentials =
            if argument.is_instance_of::<Solution>() || argument.is_instance_of::<SolutionBatch>() {
                [argument.getattr("f")?, argument.getattr("g")?]
            } else {
                let reason = "expected a Solution, a SolutionBatch or a pair (f, g)";
                argument.extract::<[Object<'_>; 2]>().map_err(|_| make_value_error("warm_start", reason))?
            };
        let [f, g] = potentials.map(|potential| {
            let (values, row_count, _) = convert_rows("warm_start", &potential, &[1, 2])?;
            check_batch_len("warm_start", row_count, count).map(|()| Rows { values, row_count })
        });
        Ok(Self(Some([f?, g?])))
    }
}

impl BatchInputs {
    /// `count` is from [`find_batch_len`].
    pub fn new(
        c: &Bound<'_, PyUntypedArray>,
        weights: [OptionalArgument<'_, '_>; 2],
        count: usize,
        options: SolverOptions,
        retention: Retention,
    ) -> PyResult<Self> {
        options.check_no_cost()?;
        let (costs, is_shared) = match (c.shape(), c.strides()) {
            ([1, _, _], _) | (_, [0, _, _]) => (c.get_item(0)?, true),
            (&[count, n, m], _) => (c.call_method1("reshape", (count * n, m))?, false),
            _ => (c.clone().into_any(), true),
        };
        let (mut rows, mut precisions) = ([None, None], [Precision::F64; 2]);
        for (side, name) in ["a", "b"].into_iter().enumerate() {
            if let Some(weights) = weights[side] {
                let (values, row_count, precision) = convert_rows(name, weights, &[1, 2])?;
                (rows[side], precisions[side]) = (Some(Rows { values, row_count }), precision);
            }
        }
        if precisions != [Precision::F64; 2] {
            equalize_weights(&mut rows, precisions, count, options.settings.rho);
        }
        let parameters =
            BatchParameters { count, is_shared, weights: rows, settings: options.settings.clone() };
        Ok(Self { costs: RetainedArray::new("c", &costs, &[2], retention)?, parameters, options })
    }

    fn view_costs<'a>(&'a self, py: Python<'a>) -> PyResult<MatrixBatch<'a>> {
        let (costs, BatchParameters { count, is_shared, .. }) = (self.costs.view(py)?, &self.parameters);
        let batch =
            if *is_shared { MatrixBatch::shared(costs, *count) } else { MatrixBatch::stacked(costs, *count) };
        batch.map_err(|error| to_exception(&error))
    }

    fn get_weights(&self, index: usize) -> [Option<&[f64]>; 2] {
        self.parameters.weights.each_ref().map(|rows| rows.as_ref().map(|rows| rows.get_row(index)))
    }

    fn build_problem<'a>(&'a self, costs: &MatrixBatch<'a>, index: usize) -> Problem<'a> {
        let ([a, b], [rho_a, rho_b]) = (self.get_weights(index), self.parameters.settings.rho);
        Problem::matrix(costs.get_costs(index)).weights(a, b).unbalanced(rho_a, rho_b)
    }

    /// The plans in the dtype of the costs, with a batch dimension if `is_batched`.
    pub fn solve_plans<'py>(
        &self,
        py: Python<'py>,
        start: &BatchStart,
        is_batched: bool,
    ) -> PyResult<Object<'py>> {
        let [a, b] = self.parameters.weights.each_ref().map(|rows| rows.as_ref().map(Rows::view));
        let [rho_a, rho_b] = self.parameters.settings.rho;
        let batch = self.view_costs(py)?.weights(a, b).unbalanced(rho_a, rho_b);
        let batch = start.0.as_ref().map_or(batch, |[f, g]| batch.warm_start(f.view(), g.view()));
        let shape = &batch.shape()[usize::from(!is_batched)..];
        let solve = |plans: wasserkern::Destination<'_>| {
            threads::run_solver(py, &self.options.solver, batch.is_small(), |solver| {
                solver.solve_plans(&batch, plans)
            })?
            .map_err(|failure| convert_batch_error(py, failure, self.parameters.count, &self.options.device))
        };
        match batch.get_costs(0).dtype() {
            Dtype::F32 => fill_new_array::<f32>(py, shape, |plans| solve(plans.into())),
            _ => fill_new_array::<f64>(py, shape, |plans| solve(plans.into())),
        }
    }

    pub fn solve(self, py: Python<'_>, start: &BatchStart) -> PyResult<SolutionBatch> {
        let (costs, count) = (self.view_costs(py)?, self.parameters.count);
        let build_problem = |index| {
            let problem = self.build_problem(&costs, index);
            start.0.as_ref().map_or(problem, |[f, g]| problem.warm_start(f.get_row(index), g.get_row(index)))
        };
        let solutions = threads::run_solver(py, &self.options.solver, costs.is_small(), |solver| {
            let results = solver.solve_batch(&(0..count).map(build_problem).collect::<Vec<_>>()).into_iter();
            results
                .enumerate()
                .map(|(index, result)| result.map_err(|error| BatchError::at_index(index, error)))
                .collect::<Result<_, _>>()
        })?;
        let solutions =
            solutions.map_err(|failure| convert_batch_error(py, failure, count, &self.options.device))?;
        Ok(SolutionBatch { solutions, inputs: self, items: PyOnceLock::new() })
    }
}

/// A new array, all of whose elements `fill` writes.
fn fill_new_array<'py, T: Element>(
    py: Python<'py>,
    shape: &[usize],
    fill: impl FnOnce(&mut [T]) -> PyResult<()>,
) -> PyResult<Object<'py>> {
    let array = allocate_uninitialised::<T>(py, shape)?;
    fill(array.readwrite().as_slice_mut()?).map(|()| array.into_any())
}

/// The solutions of a batch of cost matrices. Each attribute has one entry, or one row, for each problem.
///
/// Indexing or iterating gives each problem's `Solution`.
#[pyclass(frozen, sequence, module = "wasserkern")]
pub struct SolutionBatch {
    solutions: Vec<wasserkern::Solution>,
    inputs: BatchInputs,
    items: PyOnceLock<Py<PyList>>,
}

impl SolutionBatch {
    fn collect_scalars<'py, T: Element>(
        &self,
        py: Python<'py>,
        select: fn(&wasserkern::Solution) -> T,
    ) -> Bound<'py, PyArray1<T>> {
        PyArray1::from_iter(py, self.solutions.iter().map(select))
    }

    fn stack_vectors<'py>(
        &self,
        py: Python<'py>,
        select: fn(&wasserkern::Solution) -> &[f64],
    ) -> PyResult<Float64Matrix<'py>> {
        let values = self.solutions.iter().map(select).collect::<Vec<_>>().concat();
        PyArray1::from_vec(py, values).reshape([self.solutions.len(), select(&self.solutions[0]).len()])
    }

    fn compute_plans<'py, T: Element + Real>(
        &self,
        py: Python<'py>,
        costs: MatrixBatch<'_>,
    ) -> PyResult<Object<'py>> {
        let (shape @ [_, n, m], solver) = (costs.shape(), &self.inputs.options.solver);
        fill_new_array::<T>(py, &shape, |plans| {
            let result = threads::run_solver(py, solver, costs.is_small(), |solver| {
                let write_plan = |(index, plan): (usize, &mut [T])| {
                    solver
                        .coupling(&self.inputs.build_problem(&costs, index), &self.solutions[index])?
                        .plan_into(plan)
                };
                match costs.is_small() || solver.get_device().is_gpu() {
                    true => plans.chunks_mut(n * m).enumerate().try_for_each(write_plan),
                    false => plans.par_chunks_mut(n * m).enumerate().try_for_each(write_plan),
                }
            })?;
            result.map_err(|error| to_exception(&error))
        })
    }

    /// Each problem's `Solution`, which detects changes to its own cost from then on.
    fn get_items<'py>(&self, py: Python<'py>) -> PyResult<&Bound<'py, PyList>> {
        let build_items = || {
            let BatchInputs { costs, parameters, options } = &self.inputs;
            let (array, items, n) = (costs.export_array(py)?, PyList::empty(py), self.solutions[0].f.len());
            for (index, solution) in self.solutions.iter().enumerate() {
                threads::yield_in_batch(py, index)?;
                let start = if parameters.is_shared { 0 } else { index * n };
                let c = array.get_item(PySlice::new(py, start as isize, (start + n) as isize, 1))?;
                let parameters = ProblemParameters::for_matrix(
                    self.inputs.get_weights(index),
                    parameters.settings.clone(),
                );
                let inputs = ProblemInputs::restore(
                    &(c, None),
                    parameters,
                    options.device.clone(),
                    Retention::Borrow,
                )?;
                items.append(Solution::new(solution.clone(), &Arc::new(inputs)))?;
            }
            PyResult::Ok(items.unbind())
        };
        Ok(self.items.get_or_try_init(py, build_items)?.bind(py))
    }
}

#[pymethods]
impl SolutionBatch {
    /// The row potentials: count x n.
    #[getter]
    fn f<'py>(&self, py: Python<'py>) -> PyResult<Float64Matrix<'py>> {
        self.stack_vectors(py, |solution| &solution.f)
    }

    /// The column potentials: count x m.
    #[getter]
    fn g<'py>(&self, py: Python<'py>) -> PyResult<Float64Matrix<'py>> {
        self.stack_vectors(py, |solution| &solution.g)
    }

    /// See `Solution.value`.
    #[getter]
    fn value<'py>(&self, py: Python<'py>) -> Float64Vector<'py> {
        self.collect_scalars(py, |solution| solution.value)
    }

    /// See `Solution.transport_cost`.
    #[getter]
    fn transport_cost<'py>(&self, py: Python<'py>) -> Float64Vector<'py> {
        self.collect_scalars(py, |solution| solution.transport_cost)
    }

    /// See `Solution.marginal_error`.
    #[getter]
    fn marginal_error<'py>(&self, py: Python<'py>) -> Float64Vector<'py> {
        self.collect_scalars(py, |solution| solution.marginal_error)
    }

    /// See `Solution.iterations`.
    #[getter]
    fn iterations<'py>(&self, py: Python<'py>) -> Bound<'py, PyArray1<isize>> {
        self.collect_scalars(py, |solution| solution.iterations as isize)
    }

    /// See `Solution.eps`.
    #[getter]
    fn eps<'py>(&self, py: Python<'py>) -> Float64Vector<'py> {
        self.collect_scalars(py, |solution| solution.eps)
    }

    /// The device that solved them, such as "cpu:avx2".
    #[getter]
    fn device(&self) -> String {
        self.inputs.options.device.to_string()
    }

    /// The plans: count x n x m. `dtype` is float32 or float64; by default, that of the input.
    #[pyo3(signature = (dtype=None))]
    fn plan<'py>(&self, py: Python<'py>, dtype: OptionalArgument<'_, 'py>) -> PyResult<Object<'py>> {
        self.inputs.costs.check_unchanged(py)?;
        let costs = self.inputs.view_costs(py)?;
        match is_f32_requested(py, dtype, costs.get_costs(0).dtype() == Dtype::F32)? {
            true => self.compute_plans::<f32>(py, costs),
            false => self.compute_plans::<f64>(py, costs),
        }
    }

    fn __len__(&self) -> usize {
        self.solutions.len()
    }

    fn __getitem__<'py>(&self, index: &Object<'py>) -> PyResult<Object<'py>> {
        self.get_items(index.py())?.as_any().get_item(index)
    }

    fn __iter__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyIterator>> {
        self.get_items(py)?.try_iter()
    }

    #[staticmethod]
    fn _restore(state: PyReadonlyArray1<'_, u8>, costs: &Object<'_>, device: &Object<'_>) -> PyResult<Self> {
        let (solutions, parameters): (_, BatchParameters) = decode_state(&state)?;
        let options =
            SolverOptions::new(parameters.settings.clone(), restore_device(device)?, Retention::Borrow)?;
        let inputs = BatchInputs {
            costs: RetainedArray::new("c", costs, &[2], Retention::Borrow)?,
            parameters,
            options,
        };
        Ok(Self { solutions, inputs, items: PyOnceLock::new() })
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<ReduceValue<'py>> {
        let state = encode_state(py, &(&self.solutions, &self.inputs.parameters))?;
        reduce_to_restore::<Self>(py, (state, self.inputs.costs.export_array(py)?, self.device()))
    }

    fn __repr__(&self) -> String {
        let wasserkern::Solution { f, g, .. } = &self.solutions[0];
        format!("SolutionBatch(count={}, n={}, m={})", self.solutions.len(), f.len(), g.len())
    }
}

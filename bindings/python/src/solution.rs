//! The result classes.

use std::sync::Arc;

use numpy::prelude::*;
use numpy::{PyArray1, PyArray2, PyReadonlyArray1};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use serde::Serialize;
use serde::de::DeserializeOwned;
use wasserkern::{BatchError, Coupling, Device, Error, Matrix, View};

use crate::array::{Array, compute_plan_as, to_numpy};
use crate::device::restore_device;
use crate::error::{to_exception, with_problem_index};
use crate::inputs::{Operands, ProblemInputs};
use crate::options::parse_count;
use crate::retained::Retention;
use crate::state::{ReduceValue, decode_state, encode_state, reduce_to_restore};
use crate::threads;
use crate::types::{Float64Matrix, Float64Vector, OptionalArgument};

/// The potentials of a solved problem, and the quantities derived from them.
///
/// The plan is P[i, j] = a[i] b[j] exp((f[i] + g[j] - C[i, j]) / eps). Only `plan` materialises it.
#[pyclass(frozen, module = "wasserkern")]
pub struct Solution {
    pub solution: wasserkern::Solution,
    device: Device,
    /// The problem that it solves. A solution without it has no plan.
    inputs: Option<Arc<ProblemInputs>>,
}

impl Solution {
    pub fn new(solution: wasserkern::Solution, inputs: &Arc<ProblemInputs>) -> Self {
        Self { solution, device: inputs.options.device.clone(), inputs: Some(inputs.clone()) }
    }

    pub fn from_result(
        py: Python<'_>,
        result: wasserkern::Result<wasserkern::Solution>,
        inputs: &Arc<ProblemInputs>,
    ) -> PyResult<Self> {
        let wrap = |solution| Self::new(solution, inputs);
        result.map(wrap).map_err(|error| with_last_iterate(py, error, wrap))
    }

    /// A solution that has only potentials and statistics: a term of a divergence, or a last iterate of a batch.
    pub fn without_plan(solution: wasserkern::Solution, device: &Device) -> Self {
        Self { solution, device: device.clone(), inputs: None }
    }

    fn get_inputs(&self) -> PyResult<&ProblemInputs> {
        self.inputs.as_deref().ok_or_else(|| {
            let message = "this term of a divergence or last iterate of a batch has no plan; \
                pass it to sinkhorn as warm_start to get one";
            PyValueError::new_err(message)
        })
    }

    fn with_coupling<T: Send>(
        &self,
        py: Python<'_>,
        operation: impl FnOnce(&Coupling<'_>) -> wasserkern::Result<T> + Send,
    ) -> PyResult<T> {
        let inputs = self.get_inputs()?;
        let problem = inputs.get_unchanged_problem(py)?;
        threads::run_solver(py, &inputs.options.solver, problem.is_small(), |solver| {
            operation(&solver.coupling(&problem, &self.solution)?)
        })?
        .map_err(|error| to_exception(&error))
    }

    /// The product of the plan or its transpose with `v`. It has as many dimensions as `v`.
    fn multiply_plan<'py>(
        &self,
        v: &Bound<'py, PyAny>,
        multiply: fn(&Coupling<'_>, View<'_>) -> wasserkern::Result<Matrix<f64>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = v.py();
        let v = Array::borrow_or_copy("v", v, &[1, 2])?;
        let view = v.view(py)?;
        let product = self.with_coupling(py, |coupling| multiply(coupling, view))?;
        Ok(if v.is_vector(py) {
            PyArray1::from_vec(py, product.into_vec()).into_any()
        } else {
            to_numpy(py, product)?.into_any()
        })
    }
}

/// The exception for an error, with `last` set if it is `NotConverged`.
pub fn with_last_iterate(
    py: Python<'_>,
    error: Error,
    wrap: impl Fn(wasserkern::Solution) -> Solution,
) -> PyErr {
    let py_error = to_exception(&error);
    match error {
        Error::NotConverged { last, .. } => {
            py_error.value(py).setattr("last", wrap(*last)).err().unwrap_or(py_error)
        }
        _ => py_error,
    }
}

/// The exception for a failure among `count` problems. It has the problem's index if there is more than one.
pub fn convert_batch_error(py: Python<'_>, failure: BatchError, count: usize, device: &Device) -> PyErr {
    let error = with_last_iterate(py, failure.error, |last| Solution::without_plan(last, device));
    match failure.index {
        Some(index) if count > 1 => with_problem_index(py, index, error),
        _ => error,
    }
}

/// Implements `__reduce__` for the result class `T`, from its `state` and its `inputs`.
fn reduce_result<'py, T: pyo3::PyTypeInfo>(
    py: Python<'py>,
    state: impl Serialize,
    inputs: &ProblemInputs,
) -> PyResult<ReduceValue<'py>> {
    let state = encode_state(py, &(state, &inputs.parameters))?;
    reduce_to_restore::<T>(py, (state, inputs.export_operands(py)?, inputs.options.device.to_string()))
}

/// The inverse of [`reduce_result`].
fn restore_result<S: DeserializeOwned>(
    state: &PyReadonlyArray1<'_, u8>,
    operands: &Operands<'_>,
    device: &Bound<'_, PyAny>,
) -> PyResult<(S, Arc<ProblemInputs>)> {
    let (state, parameters) = decode_state(state)?;
    Ok((
        state,
        Arc::new(ProblemInputs::restore(operands, parameters, restore_device(device)?, Retention::Borrow)?),
    ))
}

#[pymethods]
impl Solution {
    /// The potential on x, as a new float64 array.
    #[getter]
    fn f<'py>(&self, py: Python<'py>) -> Float64Vector<'py> {
        self.solution.f.to_pyarray(py)
    }

    /// The potential on y, as a new float64 array.
    #[getter]
    fn g<'py>(&self, py: Python<'py>) -> Float64Vector<'py> {
        self.solution.g.to_pyarray(py)
    }

    /// <P, C> + eps KL(P | a x b), plus the marginal penalties of an unbalanced problem.
    #[getter]
    fn value(&self) -> f64 {
        self.solution.value
    }

    /// <P, C>.
    #[getter]
    fn transport_cost(&self) -> f64 {
        self.solution.transport_cost
    }

    /// The L1 error of both marginals, divided by the total mass.
    #[getter]
    fn marginal_error(&self) -> f64 {
        self.solution.marginal_error
    }

    /// The number of iterations that ran.
    #[getter]
    fn iterations(&self) -> usize {
        self.solution.iterations
    }

    /// The absolute eps.
    #[getter]
    fn eps(&self) -> f64 {
        self.solution.eps
    }

    /// "f32" or "f64": the precision that the kernels finished in.
    #[getter]
    fn precision(&self) -> String {
        self.solution.precision.to_string()
    }

    /// The device that solved it, such as "cpu:avx2".
    #[getter]
    fn device(&self) -> String {
        self.device.to_string()
    }

    /// The n x m plan, which is also the gradient of `value` with respect to the cost matrix.
    ///
    /// `dtype` is float32 or float64; by default, that of the input.
    #[pyo3(signature = (dtype=None))]
    fn plan<'py>(&self, py: Python<'py>, dtype: OptionalArgument<'_, 'py>) -> PyResult<Bound<'py, PyAny>> {
        let compute_f32 = || self.with_coupling(py, |coupling| coupling.plan());
        let compute_f64 = || self.with_coupling(py, |coupling| coupling.plan());
        compute_plan_as(py, dtype, self.get_inputs()?.is_f32(py)?, compute_f32, compute_f64)
    }

    /// P @ v, for v of shape (m,) or (m, k).
    fn apply<'py>(&self, v: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        self.multiply_plan(v, |coupling, v| coupling.apply(v))
    }

    /// P.T @ v, for v of shape (n,) or (n, k).
    fn apply_transposed<'py>(&self, v: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        self.multiply_plan(v, |coupling, v| coupling.apply_transposed(v))
    }

    /// The barycentric projection (P @ y) / P.sum(axis=1)[:, None]: n x d.
    fn barycentric_map<'py>(&self, py: Python<'py>) -> PyResult<Float64Matrix<'py>> {
        to_numpy(py, self.with_coupling(py, |coupling| coupling.barycentric_map())?)
    }

    /// (columns, mass) of each row's k largest plan entries, in descending order: both n x min(k, m).
    #[pyo3(signature = (k=None), text_signature = "($self, k=1)")]
    fn matches<'py>(
        &self,
        py: Python<'py>,
        k: OptionalArgument<'_, 'py>,
    ) -> PyResult<(Bound<'py, PyArray2<isize>>, Float64Matrix<'py>)> {
        let k = k.map_or(Ok(1), |k| parse_count("k", k))?;
        let matches = self.with_coupling(py, |coupling| coupling.matches(k))?;
        Ok((to_numpy(py, matches.columns)?.cast_array(false)?, to_numpy(py, matches.mass)?))
    }

    /// The gradient of `value` with respect to x: n x d.
    fn gradient_x<'py>(&self, py: Python<'py>) -> PyResult<Float64Matrix<'py>> {
        to_numpy(py, self.with_coupling(py, |coupling| coupling.gradient_x())?)
    }

    /// The gradient of `value` with respect to y: m x d.
    fn gradient_y<'py>(&self, py: Python<'py>) -> PyResult<Float64Matrix<'py>> {
        to_numpy(
            py,
            self.get_inputs()?.restore_y_columns(self.with_coupling(py, |coupling| coupling.gradient_y())?),
        )
    }

    /// The gradient of `value` with respect to the weights a.
    fn gradient_a<'py>(&self, py: Python<'py>) -> PyResult<Float64Vector<'py>> {
        Ok(self.with_coupling(py, |coupling| Ok(coupling.gradient_a()))?.into_pyarray(py))
    }

    /// The gradient of `value` with respect to the weights b.
    fn gradient_b<'py>(&self, py: Python<'py>) -> PyResult<Float64Vector<'py>> {
        Ok(self.with_coupling(py, |coupling| Ok(coupling.gradient_b()))?.into_pyarray(py))
    }

    #[staticmethod]
    fn _restore(
        state: PyReadonlyArray1<'_, u8>,
        operands: Option<Operands<'_>>,
        device: &Bound<'_, PyAny>,
    ) -> PyResult<Self> {
        let Some(operands) = operands else {
            return Ok(Self::without_plan(decode_state(&state)?, &restore_device(device)?));
        };
        restore_result(&state, &operands, device).map(|(solution, inputs)| Self::new(solution, &inputs))
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<ReduceValue<'py>> {
        match &self.inputs {
            Some(inputs) => reduce_result::<Self>(py, &self.solution, inputs),
            None => reduce_to_restore::<Self>(
                py,
                (encode_state(py, &self.solution)?, py.None(), self.device.to_string()),
            ),
        }
    }

    fn __repr__(&self) -> String {
        let wasserkern::Solution { f, g, value, marginal_error, iterations, eps, .. } = &self.solution;
        format!(
            "Solution(n={}, m={}, value={value:?}, eps={eps:?}, marginal_error={marginal_error:.1e}, \
             iterations={iterations})",
            f.len(),
            g.len()
        )
    }
}

/// A Sinkhorn divergence and its three terms.
#[pyclass(frozen, module = "wasserkern")]
pub struct Divergence {
    divergence: wasserkern::Divergence,
    inputs: Arc<ProblemInputs>,
}

impl Divergence {
    pub fn from_result(
        py: Python<'_>,
        result: wasserkern::Result<wasserkern::Divergence>,
        inputs: Arc<ProblemInputs>,
    ) -> PyResult<Self> {
        match result {
            Ok(divergence) => Ok(Self { divergence, inputs }),
            Err(error) => {
                Err(with_last_iterate(py, error, |last| Solution::without_plan(last, &inputs.options.device)))
            }
        }
    }
}

#[pymethods]
impl Divergence {
    /// xy.value - xx.value / 2 - yy.value / 2.
    #[getter]
    fn value(&self) -> f64 {
        self.divergence.value
    }

    /// The absolute eps of all three terms.
    #[getter]
    fn eps(&self) -> f64 {
        self.divergence.eps
    }

    /// The solution between x and y.
    #[getter]
    fn xy(&self) -> Solution {
        Solution::new(self.divergence.xy.clone(), &self.inputs)
    }

    /// The potentials and statistics of x against itself.
    #[getter]
    fn xx(&self) -> Solution {
        Solution::without_plan(self.divergence.xx.clone(), &self.inputs.options.device)
    }

    /// The potentials and statistics of y against itself.
    #[getter]
    fn yy(&self) -> Solution {
        Solution::without_plan(self.divergence.yy.clone(), &self.inputs.options.device)
    }

    /// The gradients of `value` with respect to x, y, a and b.
    fn gradients<'py>(
        &self,
        py: Python<'py>,
    ) -> PyResult<(Float64Matrix<'py>, Float64Matrix<'py>, Float64Vector<'py>, Float64Vector<'py>)> {
        let problem = self.inputs.get_unchanged_problem(py)?;
        let is_small = self.inputs.is_small_divergence(py)?;
        let gradients = threads::run_solver(py, &self.inputs.options.solver, is_small, |solver| {
            solver.divergence_gradients(&problem, &self.divergence)
        })?;
        let wasserkern::Gradients { x, y, a, b, .. } = gradients.map_err(|error| to_exception(&error))?;
        Ok((
            to_numpy(py, x)?,
            to_numpy(py, self.inputs.restore_y_columns(y))?,
            a.into_pyarray(py),
            b.into_pyarray(py),
        ))
    }

    #[staticmethod]
    fn _restore(
        state: PyReadonlyArray1<'_, u8>,
        operands: Operands<'_>,
        device: &Bound<'_, PyAny>,
    ) -> PyResult<Self> {
        restore_result(&state, &operands, device).map(|(divergence, inputs)| Self { divergence, inputs })
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<ReduceValue<'py>> {
        reduce_result::<Self>(py, &self.divergence, &self.inputs)
    }

    fn __repr__(&self) -> String {
        format!("Divergence(value={:?}, eps={:?})", self.divergence.value, self.divergence.eps)
    }
}

//! Conditional-softmax transport. `_conditional.py` validates and encodes the support and the prior.

mod batch;
mod options;

pub use batch::ConditionalSolver;
use numpy::prelude::*;
use options::{ConditionalOptions, ConditionalProblem, CostArgument, PriorArgument, SupportArgument};
use pyo3::prelude::*;
use wasserkern::{Device, Dtype, Runtime, Support};

use crate::array::{compute_plan_as, convert_vector, to_numpy};
use crate::columns::{ColumnNames, ColumnOrder, restore_columns};
use crate::device::{parse_device, restore_device};
use crate::retained::{RetainedArray, Retention};
use crate::state::{ReduceValue, reduce_to_restore};
use crate::threads;
use crate::types::{Float64Matrix, Float64Vector, Object, OptionalArgument};

/// x, y, lam, cost, target_costs, support, prior, normalize and copy.
type Arguments<'py> = (
    Object<'py>,
    Option<Object<'py>>,
    f64,
    CostArgument,
    Option<Object<'py>>,
    Option<SupportArgument<'py>>,
    Option<PriorArgument<'py>>,
    bool,
    bool,
);

/// The result of `conditional_softmax`. Only `plan` takes n x m memory.
#[pyclass(frozen, module = "wasserkern")]
pub struct Conditional {
    x: RetainedArray,
    y: Option<RetainedArray>,
    y_order: ColumnOrder,
    target_costs: Option<RetainedArray>,
    options: ConditionalOptions,
    device: Device,
    values: Vec<f64>,
}

impl Conditional {
    /// Parses the problem, and leaves `values` empty.
    fn parse(
        (x, y, lambda, cost, target_costs, support, prior, normalise, copy): Arguments<'_>,
        device: Device,
    ) -> PyResult<Self> {
        let retention = Retention::from_copy(copy);
        let retain = |name, object: Object<'_>| RetainedArray::new(name, &object, &[1, 2], retention);
        let (y, y_order) = y.map(|y| ColumnNames::new(&x)?.align_columns("y", &y)).transpose()?.unzip();
        Ok(Self {
            x: retain("x", x)?,
            y: y.map(|y| retain("y", y)).transpose()?,
            y_order: y_order.flatten(),
            target_costs: target_costs.map(|costs| retain("target_costs", costs)).transpose()?,
            options: ConditionalOptions::parse(lambda, cost, support, prior, normalise, retention)?,
            device,
            values: Vec::new(),
        })
    }

    /// [`Self::run_unchecked`] after the solve. It is an error if the caller has modified an array since.
    fn run_checked<T: Send>(
        &self,
        py: Python<'_>,
        operation: impl FnOnce(&ConditionalProblem<'_>, &Runtime<'_>) -> wasserkern::Result<T> + Send,
    ) -> PyResult<T> {
        let (first, second) = self.options.get_prior().map(|(_, first, second)| (first, second)).unzip();
        let arrays = [Some(&self.x), self.y.as_ref(), self.target_costs.as_ref(), first, second.flatten()];
        arrays.into_iter().flatten().try_for_each(|array| array.check_unchanged(py))?;
        self.run_unchecked(py, operation)
    }

    fn run_unchecked<T: Send>(
        &self,
        py: Python<'_>,
        operation: impl FnOnce(&ConditionalProblem<'_>, &Runtime<'_>) -> wasserkern::Result<T> + Send,
    ) -> PyResult<T> {
        let (x, y) = (self.x.view(py)?, self.y.as_ref().map(|y| y.view(py)).transpose()?);
        let target_costs = self.target_costs.as_ref().map(|costs| costs.view(py)).transpose()?;
        let problem = self.options.build_problem(py, x, y, target_costs)?;
        let multiply_adds = self.options.estimate_work(x, y);
        threads::run_kernel(py, &self.device, multiply_adds, |runtime| operation(&problem, runtime))
    }
}

#[pymethods]
impl Conditional {
    #[new]
    #[allow(clippy::too_many_arguments, reason = "only `conditional_softmax` calls it")]
    fn new<'py>(
        x: Object<'py>,
        y: Option<Object<'py>>,
        lam: f64,
        cost: CostArgument,
        target_costs: Option<Object<'py>>,
        support: Option<SupportArgument<'py>>,
        prior: Option<PriorArgument<'py>>,
        normalize: bool,
        copy: bool,
        device: OptionalArgument<'_, 'py>,
    ) -> PyResult<Self> {
        let py = x.py();
        let arguments = (x, y, lam, cost, target_costs, support, prior, normalize, copy);
        let mut result = Self::parse(arguments, parse_device(device)?)?;
        result.values = result.run_unchecked(py, |problem, runtime| problem.values(runtime))?;
        Ok(result)
    }

    /// Rebuilds the result without a forward pass, for unpickling.
    #[staticmethod]
    fn _restore(
        arguments: Arguments<'_>,
        device: &Object<'_>,
        values: &Object<'_>,
        y_order: ColumnOrder,
    ) -> PyResult<Self> {
        let values = convert_vector("values", values)?;
        Ok(Self { values, y_order, ..Self::parse(arguments, restore_device(device)?)? })
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<ReduceValue<'py>> {
        let export = |array: Option<&RetainedArray>| array.map(|array| array.export_array(py)).transpose();
        let support = match &self.options.support {
            Support::All => None,
            Support::Labels { x, y } => Some((false, x.to_pyarray(py), y.to_pyarray(py))),
            Support::Lists { starts, targets } => Some((true, starts.to_pyarray(py), targets.to_pyarray(py))),
        };
        let prior = match self.options.get_prior() {
            Some((kind, first, second)) => Some((kind, first.export_array(py)?, export(second)?)),
            None => None,
        };
        let (x, y, costs) =
            (self.x.export_array(py)?, export(self.y.as_ref())?, export(self.target_costs.as_ref())?);
        let ConditionalOptions { lambda, cost, normalise, .. } = &self.options;
        let arguments = (x, y, lambda, cost.clone(), costs, support, prior, normalise, false);
        reduce_to_restore::<Self>(
            py,
            (arguments, self.device.to_string(), self.values(py), self.y_order.clone()),
        )
    }

    /// F, with one value per point, as a new float64 array. A point without targets has 0.
    #[getter]
    fn values<'py>(&self, py: Python<'py>) -> Float64Vector<'py> {
        self.values.to_pyarray(py)
    }

    /// The n x m matrix p, whose rows sum to 1. It has the points' precision by default.
    #[pyo3(signature = (dtype=None))]
    fn plan<'py>(&self, py: Python<'py>, dtype: OptionalArgument<'_, 'py>) -> PyResult<Bound<'py, PyAny>> {
        let is_f32 =
            self.x.view(py)?.dtype().max(self.y.as_ref().unwrap_or(&self.x).view(py)?.dtype()) == Dtype::F32;
        compute_plan_as(
            py,
            dtype,
            is_f32,
            || self.run_checked(py, |problem, runtime| problem.plan(runtime)),
            || self.run_checked(py, |problem, runtime| problem.plan(runtime)),
        )
    }

    /// p for each entry of `neighbours`, with the lists concatenated.
    fn listed_plan<'py>(&self, py: Python<'py>) -> PyResult<Float64Vector<'py>> {
        Ok(self.run_checked(py, |problem, runtime| problem.listed_plan(runtime))?.into_pyarray(py))
    }

    /// The gradients of sum(weights * values) with respect to x, y and target_costs.
    ///
    /// If y was None, the gradient with respect to x is the sum of the first two.
    #[pyo3(signature = (weights=None))]
    fn gradients<'py>(
        &self,
        py: Python<'py>,
        weights: OptionalArgument<'_, 'py>,
    ) -> PyResult<(Float64Matrix<'py>, Float64Matrix<'py>, Float64Vector<'py>)> {
        let weights = weights.map(|weights| convert_vector("weights", weights)).transpose()?;
        let gradients =
            self.run_checked(py, |problem, runtime| problem.gradients(runtime, weights.as_deref()))?;
        let grad_y = restore_columns(gradients.y, &self.y_order);
        Ok((to_numpy(py, gradients.x)?, to_numpy(py, grad_y)?, gradients.target_costs.into_pyarray(py)))
    }

    /// (anchors, masses): for each target, the plan-weighted mean of the points, and the mass that it receives.
    ///
    /// A target that receives no mass is its own anchor.
    #[pyo3(signature = (weights=None))]
    fn anchors<'py>(
        &self,
        py: Python<'py>,
        weights: OptionalArgument<'_, 'py>,
    ) -> PyResult<(Float64Matrix<'py>, Float64Vector<'py>)> {
        let weights = weights.map(|weights| convert_vector("weights", weights)).transpose()?;
        let (anchors, masses) =
            self.run_checked(py, |problem, runtime| problem.anchors(runtime, weights.as_deref()))?;
        Ok((to_numpy(py, restore_columns(anchors, &self.y_order))?, masses.into_pyarray(py)))
    }
}

/// The weights proportional to prior * exp(-losses / lam), which sum to 1.
#[pyfunction]
#[pyo3(signature = (losses, lam, prior=None))]
pub fn sample_weights<'py>(
    losses: &Bound<'py, PyAny>,
    lam: f64,
    prior: OptionalArgument<'_, 'py>,
) -> PyResult<Float64Vector<'py>> {
    let (py, losses, prior) = (
        losses.py(),
        convert_vector("losses", losses)?,
        prior.map(|prior| convert_vector("prior", prior)).transpose()?,
    );
    let weights = threads::run_on_caller(py, &parse_device(None)?, |runtime| {
        runtime.compute_sample_weights(&losses, prior.as_deref(), lam)
    })?;
    Ok(weights.into_pyarray(py))
}

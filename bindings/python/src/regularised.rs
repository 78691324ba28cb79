//! `wdwd` and `log_squared`.

use numpy::PyUntypedArray;
use numpy::prelude::*;
use pyo3::prelude::*;
use wasserkern::{Dtype, Runtime, View};

use crate::array::{
    Array, TensorDescriptor, copy_as, is_f32_requested, split_tensor_destination, to_numpy, to_real_array,
};
use crate::device::parse_device;
use crate::state::{ReduceValue, reduce_to_restore};
use crate::threads;
use crate::types::OptionalArgument;

/// The solution of `wdwd` or `log_squared`.
#[pyclass(frozen, module = "wasserkern")]
pub struct Regularised {
    value: f64,
    transport_cost: f64,
    iterations: usize,
    plan: Py<PyUntypedArray>,
    input_is_f32: bool,
}

#[pymethods]
impl Regularised {
    /// <P, C> plus the penalty.
    #[getter]
    fn value(&self) -> f64 {
        self.value
    }

    /// <P, C>.
    #[getter]
    fn transport_cost(&self) -> f64 {
        self.transport_cost
    }

    /// The number of evaluations of the Lambert W function over the whole matrix.
    #[getter]
    fn iterations(&self) -> usize {
        self.iterations
    }

    /// P, in the input's precision by default. It is also the gradient of `value` with respect to c.
    #[pyo3(signature = (dtype=None))]
    fn plan<'py>(&self, py: Python<'py>, dtype: OptionalArgument<'_, 'py>) -> PyResult<Bound<'py, PyAny>> {
        let plan = self.plan.bind(py);
        Ok(match is_f32_requested(py, dtype, self.input_is_f32)? {
            true => copy_as::<f32>(plan)?.into_any(),
            false => copy_as::<f64>(plan)?.into_any(),
        })
    }

    #[staticmethod]
    fn _restore(
        value: f64,
        transport_cost: f64,
        iterations: usize,
        plan: &Bound<'_, PyAny>,
        input_is_f32: bool,
    ) -> PyResult<Self> {
        let plan = to_real_array("plan", plan, &[2])?.unbind();
        Ok(Self { value, transport_cost, iterations, plan, input_is_f32 })
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<ReduceValue<'py>> {
        let Self { value, transport_cost, iterations, plan, input_is_f32 } = self;
        reduce_to_restore::<Self>(py, (value, transport_cost, iterations, plan, input_is_f32))
    }

    fn __repr__(&self) -> String {
        format!("Regularised(value={}, transport_cost={})", self.value, self.transport_cost)
    }
}

fn solve_regularised(
    c: &Bound<'_, PyAny>,
    device: OptionalArgument<'_, '_>,
    solver: impl FnOnce(&Runtime<'_>, View<'_>) -> wasserkern::Result<wasserkern::Regularised> + Send,
) -> PyResult<Regularised> {
    let (py, c) = (c.py(), Array::borrow_or_copy("c", c, &[2])?);
    let c = c.view(py)?;
    let wasserkern::Regularised { value, transport_cost, iterations, plan, .. } =
        threads::run_on_caller(py, &parse_device(device)?, |runtime| solver(runtime, c))?;
    let plan = to_numpy(py, plan)?.as_untyped().clone().unbind();
    Ok(Regularised { value, transport_cost, iterations, plan, input_is_f32: c.dtype() == Dtype::F32 })
}

/// The weight-decay Wasserstein distance of the cost matrix c, to near machine precision.
///
/// It has no marginal constraints, and is not a metric. Its plan cannot form a matching.
#[pyfunction]
#[pyo3(signature = (c, lam, *, device=None))]
pub fn wdwd(c: &Bound<'_, PyAny>, lam: f64, device: OptionalArgument<'_, '_>) -> PyResult<Regularised> {
    solve_regularised(c, device, |runtime, c| wasserkern::wdwd(runtime, c, lam))
}

/// Minimises <P, C> + lam sum(ln(P) ** 2) over plans with uniform marginals.
#[pyfunction]
#[pyo3(signature = (c, lam, *, device=None))]
pub fn log_squared(
    c: &Bound<'_, PyAny>,
    lam: f64,
    device: OptionalArgument<'_, '_>,
) -> PyResult<Regularised> {
    solve_regularised(c, device, |runtime, c| wasserkern::log_squared(runtime, c, lam))
}

/// The values of either solver on a batch, with its plans written to `plans`, for `wasserkern.torch`.
#[pyfunction]
pub fn regularised_into(
    is_wdwd: bool,
    c: TensorDescriptor,
    lam: f64,
    plans: TensorDescriptor,
    device: &Bound<'_, PyAny>,
) -> PyResult<Vec<f64>> {
    let (batch, solver) =
        (c.to_batch("c", 2)?, if is_wdwd { wasserkern::wdwd_into } else { wasserkern::log_squared_into });
    let (costs, plans) =
        (batch.collect_views()?, split_tensor_destination("plans", &plans, batch.count_items())?);
    threads::run_on_caller(device.py(), &parse_device(Some(device))?, |runtime| {
        costs.into_iter().zip(plans).map(|(c, plan)| Ok(solver(runtime, c, lam, plan)?.value)).collect()
    })
}

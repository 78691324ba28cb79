//! The inputs of a Sinkhorn problem, which its solution retains.

use pyo3::prelude::*;
use serde::{Deserialize, Serialize};
use wasserkern::{Device, Dtype, Loss, Matrix, Problem, WeightTotal};

use crate::array::convert_weights;
use crate::columns::{ColumnNames, ColumnOrder, restore_columns};
use crate::options::{SolverOptions, SolverSettings};
use crate::retained::{RetainedArray, Retention};
use crate::types::OptionalArgument;

/// The points x and y, or a cost matrix and `None`.
pub type Operands<'py> = (Bound<'py, PyAny>, Option<Bound<'py, PyAny>>);

enum Geometry {
    Points(RetainedArray, RetainedArray),
    Matrix(RetainedArray),
}

impl Geometry {
    fn new(x: &Bound<'_, PyAny>, y: OptionalArgument<'_, '_>, retention: Retention) -> PyResult<Self> {
        let Some(y) = y else {
            return RetainedArray::new("c", x, &[2], retention.without_copy()).map(Self::Matrix);
        };
        Ok(Self::Points(
            RetainedArray::new("x", x, &[1, 2], retention)?,
            RetainedArray::new("y", y, &[1, 2], retention)?,
        ))
    }
}

/// The serialisable part of a problem: everything except its points or costs, and its device.
#[derive(Serialize, Deserialize)]
pub struct ProblemParameters {
    a: Option<Vec<f64>>,
    b: Option<Vec<f64>>,
    y_order: ColumnOrder,
    settings: SolverSettings,
}

impl ProblemParameters {
    pub fn for_matrix(weights: [Option<&[f64]>; 2], settings: SolverSettings) -> Self {
        let [a, b] = weights.map(|weights| weights.map(<[f64]>::to_vec));
        Self { a, b, y_order: None, settings }
    }
}

pub struct ProblemInputs {
    geometry: Geometry,
    pub parameters: ProblemParameters,
    pub options: SolverOptions,
}

impl ProblemInputs {
    /// Without `y`, `x` is a cost matrix.
    pub fn new(
        x: &Bound<'_, PyAny>,
        y: OptionalArgument<'_, '_>,
        weights: [OptionalArgument<'_, '_>; 2],
        options: SolverOptions,
    ) -> PyResult<Self> {
        let (mut inputs, totals) = Self::parse(x, y, weights, options)?;
        inputs.equalize_weights(totals.map(|total| total.unwrap_or(WeightTotal::UNIFORM)));
        Ok(inputs)
    }

    /// [`Self::new`] before [`Self::equalize_weights`]. It also returns the totals of the weights that are given.
    pub fn parse(
        x: &Bound<'_, PyAny>,
        y: OptionalArgument<'_, '_>,
        [a, b]: [OptionalArgument<'_, '_>; 2],
        options: SolverOptions,
    ) -> PyResult<(Self, [Option<WeightTotal>; 2])> {
        if y.is_none() {
            options.check_no_cost()?;
        }
        let (y, y_order) = y.map(|y| ColumnNames::new(x)?.align_columns("y", y)).transpose()?.unzip();
        let geometry = Geometry::new(x, y.as_ref(), options.retention)?;
        let (a, a_total) = a.map(|a| convert_weights("a", a)).transpose()?.unzip();
        let (b, b_total) = b.map(|b| convert_weights("b", b)).transpose()?.unzip();
        let parameters =
            ProblemParameters { a, b, y_order: y_order.flatten(), settings: options.settings.clone() };
        Ok((Self { geometry, parameters, options }, [a_total, b_total]))
    }

    pub fn equalize_weights(&mut self, totals: [WeightTotal; 2]) {
        let ProblemParameters { a, b, settings, .. } = &mut self.parameters;
        WeightTotal::equalize(totals, [a.as_deref_mut(), b.as_deref_mut()], settings.rho);
    }

    /// Rebuilds the inputs from deserialised `parameters` and arrays that equal the original operands.
    pub fn restore(
        (x, y): &Operands<'_>,
        parameters: ProblemParameters,
        device: Device,
        retention: Retention,
    ) -> PyResult<Self> {
        let options = SolverOptions::new(parameters.settings.clone(), device, retention)?;
        Ok(Self { geometry: Geometry::new(x, y.as_ref(), retention)?, parameters, options })
    }

    /// The NumPy arrays to pickle.
    pub fn export_operands<'py>(&self, py: Python<'py>) -> PyResult<Operands<'py>> {
        match &self.geometry {
            Geometry::Points(x, y) => Ok((x.export_array(py)?, Some(y.export_array(py)?))),
            Geometry::Matrix(c) => Ok((c.export_array(py)?, None)),
        }
    }

    /// Builds the problem without checking for modification. After the solve, use [`Self::get_unchanged_problem`].
    pub fn build_problem<'a>(&'a self, py: Python<'a>) -> PyResult<Problem<'a>> {
        let problem = match &self.geometry {
            Geometry::Points(x, y) => {
                Problem::points(x.view(py)?, y.view(py)?).cost(self.options.cost.unwrap_or_default())
            }
            Geometry::Matrix(c) => Problem::matrix(c.view(py)?),
        };
        let ProblemParameters { a, b, settings: SolverSettings { rho: [rho_a, rho_b], .. }, .. } =
            &self.parameters;
        Ok(problem.weights(a.as_deref(), b.as_deref()).unbalanced(*rho_a, *rho_b))
    }

    /// The problem that was solved. It is an error if the caller has modified its arrays since.
    pub fn get_unchanged_problem<'a>(&'a self, py: Python<'a>) -> PyResult<Problem<'a>> {
        match &self.geometry {
            Geometry::Points(x, y) => x.check_unchanged(py).and_then(|()| y.check_unchanged(py))?,
            Geometry::Matrix(c) => c.check_unchanged(py)?,
        }
        self.build_problem(py)
    }

    /// Permutes the columns of a gradient with respect to y into the order of the caller's y.
    pub fn restore_y_columns(&self, gradient: Matrix<f64>) -> Matrix<f64> {
        restore_columns(gradient, &self.parameters.y_order)
    }

    /// Whether all three problems of a divergence are small.
    pub fn is_small_divergence(&self, py: Python<'_>) -> PyResult<bool> {
        let Geometry::Points(x, y) = &self.geometry else { return Ok(false) };
        Ok(Loss::points(x.view(py)?, y.view(py)?).debias(true).is_small())
    }

    /// Whether the points or costs are all f32.
    pub fn is_f32(&self, py: Python<'_>) -> PyResult<bool> {
        let is_f32 = |array: &RetainedArray| array.view(py).map(|view| view.dtype() == Dtype::F32);
        match &self.geometry {
            Geometry::Points(x, y) => Ok(is_f32(x)? && is_f32(y)?),
            Geometry::Matrix(c) => is_f32(c),
        }
    }
}

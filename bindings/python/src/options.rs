//! The keyword options that all solvers share.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyString, PyTuple};
use serde::{Deserialize, Serialize};
use wasserkern::{Cost, Device, Sinkhorn};

use crate::device::parse_device;
use crate::error::{make_value_error, to_exception, with_argument_name};
use crate::retained::Retention;

#[derive(Clone, Copy, Serialize, Deserialize)]
enum IterationLimit {
    Max(usize),
    Fixed(usize),
}

/// The options that define a solve, as plain data.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SolverSettings {
    eps: Option<f64>,
    relative_eps: Option<f64>,
    tol: Option<f64>,
    limit: Option<IterationLimit>,
    cost: Option<String>,
    pub rho: [Option<f64>; 2],
}

#[derive(Clone)]
pub struct SolverOptions {
    pub settings: SolverSettings,
    pub solver: Sinkhorn<'static>,
    pub device: Device,
    pub cost: Option<Cost>,
    /// Whether a result copies or borrows the points.
    pub retention: Retention,
}

impl SolverOptions {
    pub fn new(settings: SolverSettings, device: Device, retention: Retention) -> PyResult<Self> {
        let mut solver = Sinkhorn::new().device(device.clone());
        if let Some(fraction) = settings.relative_eps {
            solver = solver.relative_eps(fraction);
        }
        if let Some(eps) = settings.eps {
            solver = solver.eps(eps);
        }
        if let Some(tol) = settings.tol {
            solver = solver.tol(tol);
        }
        solver = match settings.limit {
            Some(IterationLimit::Max(count)) => solver.max_iterations(count),
            Some(IterationLimit::Fixed(count)) => solver.fixed_iterations(count),
            None => solver,
        };
        let cost =
            settings.cost.as_deref().map(str::parse).transpose().map_err(|error| to_exception(&error))?;
        Ok(Self { settings, solver, device, cost, retention })
    }

    /// Fails if the `cost` option is given for a cost matrix.
    pub fn check_no_cost(&self) -> PyResult<()> {
        match self.cost {
            Some(_) => {
                Err(make_value_error("cost", "applies only to point clouds; omit it for a cost matrix"))
            }
            None => Ok(()),
        }
    }

    /// Reads `**options`. `None` leaves an option at its default.
    pub fn parse(keywords: Option<&Bound<'_, PyDict>>) -> PyResult<Self> {
        let (mut settings, mut device, mut copy) = (SolverSettings::default(), None, true);
        for (key, value) in keywords.into_iter().flatten() {
            let name = key.cast::<PyString>()?.to_str()?;
            let extract_float = || with_argument_name(key.py(), name, value.extract::<f64>());
            match name {
                "eps" | "relative_eps" | "tol" | "max_iterations" | "fixed_iterations" | "rho" | "cost"
                | "device" | "copy"
                    if value.is_none() => {}
                "eps" => settings.eps = Some(extract_float()?),
                "relative_eps" => settings.relative_eps = Some(extract_float()?),
                "tol" => settings.tol = Some(extract_float()?),
                "max_iterations" => settings.limit = Some(IterationLimit::Max(parse_count(name, &value)?)),
                "fixed_iterations" => {
                    settings.limit = Some(IterationLimit::Fixed(parse_count(name, &value)?))
                }
                "rho" => settings.rho = with_argument_name(key.py(), name, parse_rho(&value))?,
                "cost" => settings.cost = Some(with_argument_name(key.py(), name, value.extract())?),
                "device" => device = Some(value),
                "copy" => copy = value.is_truthy()?,
                _ => return Err(PyTypeError::new_err(format!("unexpected keyword argument '{name}'"))),
            }
        }
        Self::new(settings, parse_device(device.as_ref())?, Retention::from_copy(copy))
    }
}

pub fn parse_count(name: &str, value: &Bound<'_, PyAny>) -> PyResult<usize> {
    value
        .extract()
        .map_err(|_| make_value_error(name, format!("expected a non-negative integer, got {value:?}")))
}

fn parse_rho(value: &Bound<'_, PyAny>) -> PyResult<[Option<f64>; 2]> {
    if value.is_instance_of::<PyTuple>() || value.is_instance_of::<PyList>() {
        return value.extract();
    }
    Ok([Some(value.extract()?); 2])
}

//! Output arrays.

use numpy::prelude::*;
use numpy::{Element, PyArray1, PyArray2, PyArrayDescr, PyArrayDyn};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyTuple;
use wasserkern::Matrix;

use crate::error::{make_value_error, with_argument_name};

/// Transfers ownership of `matrix` to NumPy without a copy.
pub fn to_numpy<T: Element + Copy>(py: Python<'_>, matrix: Matrix<T>) -> PyResult<Bound<'_, PyArray2<T>>> {
    let shape = [matrix.rows(), matrix.cols()];
    PyArray1::from_vec(py, matrix.into_vec()).reshape(shape)
}

/// Allocates a row-major array with `numpy.empty`, so that an allocation failure raises `MemoryError`.
pub fn allocate_uninitialised<'py, T: Element>(
    py: Python<'py>,
    shape: &[usize],
) -> PyResult<Bound<'py, PyArrayDyn<T>>> {
    static EMPTY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    Ok(EMPTY
        .import(py, "numpy", "empty")?
        .call1((PyTuple::new(py, shape)?, T::get_dtype(py)))?
        .cast_into()?)
}

/// Computes a plan in the precision that `dtype` names. The default is f32 if `input_is_f32`, and otherwise f64.
pub fn compute_plan_as<'py>(
    py: Python<'py>,
    dtype: Option<&Bound<'py, PyAny>>,
    input_is_f32: bool,
    compute_f32: impl FnOnce() -> PyResult<Matrix<f32>>,
    compute_f64: impl FnOnce() -> PyResult<Matrix<f64>>,
) -> PyResult<Bound<'py, PyAny>> {
    Ok(match is_f32_requested(py, dtype, input_is_f32)? {
        true => to_numpy(py, compute_f32()?)?.into_any(),
        false => to_numpy(py, compute_f64()?)?.into_any(),
    })
}

/// Whether a `dtype` argument names f32 and not f64.
pub fn is_f32_requested(py: Python<'_>, dtype: Option<&Bound<'_, PyAny>>, default: bool) -> PyResult<bool> {
    Ok(
        match dtype
            .map(|dtype| with_argument_name(py, "dtype", PyArrayDescr::new(dtype.py(), dtype)))
            .transpose()?
        {
            None => default,
            Some(dtype) if dtype.is_equiv_to(&f32::get_dtype(py)) => true,
            Some(dtype) if dtype.is_equiv_to(&f64::get_dtype(py)) => false,
            Some(dtype) => {
                return Err(make_value_error("dtype", format!("expected float32 or float64, got {dtype}")));
            }
        },
    )
}

//! Validation and dtype conversion of input arrays.

use numpy::prelude::*;
use numpy::{Element, PyArrayDyn, PyUntypedArray};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PySlice;
use wasserkern::{Precision, WeightTotal};

use super::{ARRAYS_MODULE, allocate_uninitialised};
use crate::error::make_value_error;
use crate::threads::yield_to_python;

/// Elements converted between two signal checks. Larger blocks have less overhead, but delay Ctrl-C for longer.
const COPY_BLOCK_LEN: usize = 1 << 22;

/// A copy of a one-dimensional array, in f64.
pub fn convert_vector(name: &str, object: &Bound<'_, PyAny>) -> PyResult<Vec<f64>> {
    copy_to_vec(&to_real_array(name, object, &[1])?)
}

fn copy_to_vec(array: &Bound<'_, PyUntypedArray>) -> PyResult<Vec<f64>> {
    let (copy, mut values) = (copy_as::<f64>(array)?.readonly(), Vec::with_capacity(array.len()));
    for_each_block(array.py(), copy.as_slice()?, |block| {
        values.extend_from_slice(block);
        Ok(())
    })?;
    Ok(values)
}

/// Calls `visit` on consecutive blocks, between which signal handlers run.
fn for_each_block(
    py: Python<'_>,
    values: &[f64],
    mut visit: impl FnMut(&[f64]) -> PyResult<()>,
) -> PyResult<()> {
    for (index, block) in values.chunks(COPY_BLOCK_LEN).enumerate() {
        if index > 0 {
            yield_to_python(py)?;
        }
        visit(block)?;
    }
    Ok(())
}

/// [`convert_vector`] for the weights of a marginal, and their total in the precision that `object` stores them in.
pub fn convert_weights(name: &str, object: &Bound<'_, PyAny>) -> PyResult<(Vec<f64>, WeightTotal)> {
    let (weights, _, precision) = convert_rows(name, object, &[1])?;
    let total = WeightTotal::new(&weights, precision);
    Ok((weights, total))
}

/// A row-major copy in f64, its number of rows, and the half precision that `object` stores it in, or else f64. A vector
/// is one row.
pub fn convert_rows(
    name: &str,
    object: &Bound<'_, PyAny>,
    allowed_ndims: &[usize],
) -> PyResult<(Vec<f64>, usize, Precision)> {
    static IS_BFLOAT16: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let array = to_real_array(name, object, allowed_ndims)?;
    let precision = match (array.dtype().kind(), array.dtype().itemsize()) {
        (b'f', 2) => Precision::F16,
        // NumPy has no bfloat16, so such a tensor has been converted to float32.
        (b'f', 4)
            if !array.is(object)
                && IS_BFLOAT16
                    .import(object.py(), ARRAYS_MODULE, "is_bfloat16")?
                    .call1((object,))?
                    .is_truthy()? =>
        {
            Precision::Bf16
        }
        _ => Precision::F64,
    };
    Ok((copy_to_vec(&array)?, if array.ndim() == 1 { 1 } else { array.shape()[0] }, precision))
}

/// Converts `object` to a NumPy array, and checks that its dtype is real and its `ndim` is in `allowed_ndims`.
pub fn to_real_array<'py>(
    name: &str,
    object: &Bound<'py, PyAny>,
    allowed_ndims: &[usize],
) -> PyResult<Bound<'py, PyUntypedArray>> {
    static CONVERT: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let py = object.py();
    let array = match object.cast_exact::<PyUntypedArray>() {
        Ok(array) => array.clone(),
        Err(_) => CONVERT.import(py, ARRAYS_MODULE, "convert_array")?.call1((name, object))?.cast_into()?,
    };
    if !b"biuf".contains(&array.dtype().kind()) {
        return Err(make_value_error(name, format!("expected real numbers, got dtype {}", array.dtype())));
    }
    check_ndim(name, array.shape(), allowed_ndims).map(|()| array)
}

pub(super) fn check_ndim(name: &str, shape: &[usize], allowed_ndims: &[usize]) -> PyResult<()> {
    if allowed_ndims.contains(&shape.len()) {
        return Ok(());
    }
    let expected: Vec<_> = allowed_ndims.iter().map(|ndim| format!("{ndim}-D")).collect();
    Err(make_value_error(name, format!("expected a {} array, got shape {shape:?}", expected.join(" or "))))
}

/// A row-major copy. A large array is copied in blocks of rows, between which signal handlers run.
pub fn copy_as<'py, T: Element>(array: &Bound<'py, PyUntypedArray>) -> PyResult<Bound<'py, PyArrayDyn<T>>> {
    let py = array.py();
    if array.len() <= COPY_BLOCK_LEN {
        return Ok(array
            .call_method1(intern!(py, "astype"), (T::get_dtype(py), intern!(py, "C")))?
            .cast_into()?);
    }
    let (copy, row_count) = (allocate_uninitialised::<T>(py, array.shape())?, array.shape()[0]);
    let block_rows = (COPY_BLOCK_LEN / (array.len() / row_count)).max(1);
    for start in (0..row_count).step_by(block_rows) {
        yield_to_python(py)?;
        let rows = PySlice::new(py, start as isize, (start + block_rows) as isize, 1);
        copy.set_item(&rows, array.get_item(&rows)?)?;
    }
    Ok(copy)
}

/// A row-major copy in the narrowest of f32 and f64 that holds every value of the dtype.
pub(super) fn copy_as_float<'py>(
    name: &str,
    array: &Bound<'py, PyUntypedArray>,
) -> PyResult<Bound<'py, PyUntypedArray>> {
    const EXACT_INTEGER_LIMIT: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;
    let (is_float, item_size) = (array.dtype().kind() == b'f', array.dtype().itemsize());
    if item_size <= if is_float { 4 } else { 2 } {
        return Ok(copy_as::<f32>(array)?.as_untyped().clone());
    }
    let copy = copy_as::<f64>(array)?;
    if !is_float && item_size >= 8 {
        for_each_block(array.py(), copy.readonly().as_slice()?, |block| {
            match block.iter().any(|value| value.abs() >= EXACT_INTEGER_LIMIT) {
                true => Err(make_value_error(
                    name,
                    "integers from 2^53 up are not exact in f64; pass floats to round them",
                )),
                false => Ok(()),
            }
        })?;
    }
    Ok(copy.as_untyped().clone())
}

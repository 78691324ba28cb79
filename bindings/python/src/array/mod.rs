//! Conversion between Python arrays and the library's matrices.

mod convert;
mod output;
mod strided;
mod view;

use convert::{check_ndim, copy_as_float};
pub use convert::{convert_rows, convert_vector, convert_weights, copy_as, to_real_array};
use numpy::PyUntypedArray;
use numpy::prelude::*;
pub use output::{allocate_uninitialised, compute_plan_as, is_f32_requested, to_numpy};
use pyo3::prelude::*;
pub use strided::{StridedBatch, TensorDescriptor, split_tensor_destination, to_tensor_destination};
use view::{get_float_bytes, get_float_view};
use wasserkern::View;

use crate::cuda::CudaArray;
use crate::error::make_value_error;

/// The Python module that converts every input which is not a plain NumPy array.
pub const ARRAYS_MODULE: &str = "wasserkern._arrays";
const LAYOUT_CHANGED: &str = "the array's dtype, shape or strides changed after the solve";

/// A float matrix in a NumPy array or in GPU memory. A 1-D array is one column.
pub enum Array {
    Host(&'static str, Py<PyUntypedArray>),
    Cuda(Py<CudaArray>),
}

impl Array {
    /// `object` itself if the kernels can read it in place, or else a copy.
    pub fn borrow_or_copy(
        name: &'static str,
        object: &Bound<'_, PyAny>,
        allowed_ndims: &[usize],
    ) -> PyResult<Self> {
        Self::convert(name, object, allowed_ndims, false).map(|(array, _)| array)
    }

    /// [`Self::borrow_or_copy`], or with `force_copy` a copy of any host array. It also returns whether it made a copy.
    pub fn convert(
        name: &'static str,
        object: &Bound<'_, PyAny>,
        allowed_ndims: &[usize],
        force_copy: bool,
    ) -> PyResult<(Self, bool)> {
        if let Ok(array) = object.cast_exact::<CudaArray>() {
            check_ndim(name, &array.get().shape, allowed_ndims)?;
            return Ok((Self::Cuda(array.clone().unbind()), false));
        }
        let array = to_real_array(name, object, allowed_ndims)?;
        let is_copy = force_copy || get_float_view(&array).is_none();
        let array = if is_copy { copy_as_float(name, &array)? } else { array };
        Ok((Self::Host(name, array.unbind()), is_copy))
    }

    /// A value for detecting modification: a host array's checksum, or a CUDA tensor's version counter.
    pub fn compute_fingerprint(&self, py: Python<'_>) -> PyResult<u64> {
        match self {
            Self::Host(name, array) => {
                let bytes =
                    get_float_bytes(array.bind(py)).ok_or_else(|| make_value_error(name, LAYOUT_CHANGED))?;
                bytes.compute_checksum(py).map(u64::from)
            }
            Self::Cuda(array) => Ok(array.get().get_version(py)),
        }
    }

    /// The NumPy array, or a CUDA tensor's copy on the host.
    pub fn to_host<'py>(&self, name: &str, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        match self {
            Self::Host(_, array) => Ok(array.bind(py).clone().into_any()),
            Self::Cuda(array) => {
                to_real_array(name, array.get().owner.bind(py), &[1, 2]).map(Bound::into_any)
            }
        }
    }

    pub fn is_vector(&self, py: Python<'_>) -> bool {
        match self {
            Self::Host(_, array) => array.bind(py).ndim() == 1,
            Self::Cuda(array) => array.get().shape.len() == 1,
        }
    }

    pub fn view<'a>(&'a self, py: Python<'a>) -> PyResult<View<'a>> {
        match self {
            Self::Host(name, array) => {
                get_float_view(array.bind(py)).ok_or_else(|| make_value_error(name, LAYOUT_CHANGED))
            }
            Self::Cuda(array) => Ok(array.get().view()),
        }
    }
}

//! GPU memory and CUDA streams that another library owns.
//!
//! Only `wasserkern._tensors` constructs these classes, and it guarantees that their addresses and handles are valid.

use std::panic::RefUnwindSafe;
use std::sync::Arc;

use pyo3::prelude::*;
use wasserkern::{Device, DeviceAllocator, Dtype, MatrixView, View};

use crate::device::get_cached_device;
use crate::error::{make_value_error, to_exception};
use crate::threads::defer_exception;

/// A vector or matrix of float32 or float64, with strides in elements. `owner` keeps its memory alive.
#[pyclass(frozen, module = "wasserkern._native")]
pub struct CudaArray {
    address: u64,
    pub shape: Vec<usize>,
    strides: Vec<usize>,
    dtype: Dtype,
    pub owner: Py<PyAny>,
}

#[pymethods]
impl CudaArray {
    #[new]
    fn new(
        address: u64,
        shape: Vec<usize>,
        strides: Vec<usize>,
        itemsize: usize,
        owner: Py<PyAny>,
    ) -> PyResult<Self> {
        if !matches!((shape.len(), strides.len(), itemsize), (1, 1, 4 | 8) | (2, 2, 4 | 8)) {
            return Err(make_value_error(
                "tensor",
                format!(
                    "expected a 1-D or 2-D float32 or float64 array, got shape {shape:?}, \
                     strides {strides:?} and itemsize {itemsize}"
                ),
            ));
        }
        // The library treats a view whose device address is 0 as host memory.
        if address == 0 && !shape.contains(&0) {
            return Err(make_value_error(
                "tensor",
                format!("the device address is 0, but shape {shape:?} is not empty"),
            ));
        }
        let dtype = if itemsize == 4 { Dtype::F32 } else { Dtype::F64 };
        Ok(Self { address, shape, strides, dtype, owner })
    }
}

impl CudaArray {
    /// The tensor's version counter, which counts in-place writes. An inference tensor has none, so
    /// `wasserkern.distributed` copies it.
    pub fn get_version(&self, py: Python<'_>) -> u64 {
        self.owner.bind(py).getattr("_version").and_then(|version| version.extract()).unwrap_or(0)
    }

    pub fn view(&self) -> View<'_> {
        let [shape, strides] =
            [&self.shape, &self.strides].map(|pair| (pair[0], pair.get(1).copied().unwrap_or(1)));
        // SAFETY: `owner` keeps the memory alive. The Python caller takes the address, shape and strides from that
        // tensor, and passes the array only with a stream of the same GPU.
        unsafe {
            match self.dtype {
                Dtype::F32 => View::F32(MatrixView::on_card(self.address, shape, strides)),
                _ => View::F64(MatrixView::on_card(self.address, shape, strides)),
            }
        }
    }
}

/// `allocate(bytes)` and `free(address)` of a stream-ordered allocator, bound to one GPU and stream. `allocate` returns
/// None if the GPU is out of memory.
#[derive(FromPyObject)]
struct PythonAllocator(Py<PyAny>, Py<PyAny>);

// Its callbacks hold no Rust state that a panic could leave inconsistent.
impl RefUnwindSafe for PythonAllocator {}

impl PythonAllocator {
    /// Runs `callback`. If it raises, this returns `None`, and the current native call raises that exception.
    fn run_callback<T>(callback: impl FnOnce(Python<'_>) -> PyResult<T>) -> Option<T> {
        Python::try_attach(|py| {
            // A pending signal's handler would otherwise raise at the start of the callback, and skip it.
            py.check_signals().unwrap_or_else(defer_exception);
            callback(py).map_err(defer_exception).ok()
        })?
    }
}

// SAFETY: `wasserkern._tensors` passes PyTorch's caching allocator for the stream, which keeps a graph's memory in the
// graph's own pool.
unsafe impl DeviceAllocator for PythonAllocator {
    fn allocate(&self, bytes: usize, _: usize) -> Option<u64> {
        Self::run_callback(|py| self.0.bind(py).call1((bytes,))?.extract())?
    }

    fn free(&self, address: u64, _: usize, _: usize) {
        Self::run_callback(|py| self.1.call1(py, (address,)).map(drop));
    }
}

/// A GPU whose work is enqueued on the CUDA stream `handle`. It is accepted as a `device` argument.
#[pyclass(frozen, module = "wasserkern._native")]
pub struct CudaStream(pub Device);

#[pymethods]
impl CudaStream {
    #[new]
    #[pyo3(signature = (device_name, handle, allocator=None))]
    fn new(device_name: &str, handle: usize, allocator: Option<PythonAllocator>) -> PyResult<Self> {
        // SAFETY: PyTorch's streams are in the primary context, and last as long as the process.
        let device = unsafe { get_cached_device(device_name)?.on_stream(handle) };
        let device = match allocator {
            Some(allocator) => device.and_then(|device| device.with_allocator(Arc::new(allocator))),
            None => device,
        };
        device.map(Self).map_err(|error| to_exception(&error))
    }
}

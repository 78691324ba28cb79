//! Matrices, views and output buffers, in host or device memory.

mod destination;
mod matrix;
mod memory;
#[cfg(feature = "ndarray")]
mod ndarray;
mod precision;
mod tensor;

pub use destination::Destination;
pub(crate) use matrix::with_view;
pub use matrix::{Matrix, MatrixView, View};
pub(crate) use memory::{CACHE_LINE, allocate_zeroed, request_huge_pages};
pub(crate) use precision::round_to_tf32;
pub use precision::{Operand, Precision};
#[cfg(all(feature = "cuda", target_pointer_width = "64"))]
pub(crate) use tensor::DeviceStorage;
pub(crate) use tensor::{Output, Tensor, with_dtype, with_output};

pub use crate::dtype::{Dtype, Real};

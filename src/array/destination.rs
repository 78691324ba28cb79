//! Output buffers that the caller owns.

use super::matrix::{Matrix, View};
use super::tensor::{Output, with_output};
use crate::dtype::{Dtype, Real};
use crate::error::{Error, Result};

/// A row-major output buffer, in host or device memory. `&mut [T]` and `&mut Matrix<T>` convert to it.
///
/// ```
/// use wasserkern::{MatrixView, Problem, Sinkhorn};
///
/// let problem = Problem::points(MatrixView::column(&[0.0, 4.0]), MatrixView::column(&[1.0]));
/// let (solver, mut gradient) = (Sinkhorn::new(), [0.0f32; 2]);
/// let solution = solver.solve(&problem)?;
/// solver.coupling(&problem, &solution)?.gradient_x_into(&mut gradient[..])?;
/// assert_eq!(gradient, [-1.0, 3.0]);
/// # Ok::<(), wasserkern::Error>(())
/// ```
pub struct Destination<'a>(pub(crate) Output<'a>);

impl std::fmt::Debug for Destination<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Destination({} {})", self.0.len(), self.0.dtype())
    }
}

impl<'a> Destination<'a> {
    /// Wraps `len` elements of GPU memory at `address`.
    ///
    /// # Safety
    /// The memory must be aligned and writable, in the primary context of the GPU that runs the call, and not otherwise
    /// accessed until the call's kernels have finished. See [`Device::on_stream`](crate::Device::on_stream) for stream
    /// ordering.
    pub unsafe fn on_card(address: u64, len: usize, dtype: Dtype) -> Self {
        Self(Output::Device { address, len, dtype })
    }

    /// Copies a host matrix into this host buffer, converting its dtype.
    pub fn copy_from<'m>(self, matrix: impl Into<View<'m>>) -> Result<()> {
        let matrix = matrix.into();
        match self.into_output(matrix.shape(), Dtype::F32)? {
            Output::Device { .. } => {
                Err(Error::invalid("out", "is in GPU memory, but copy_from writes only to host memory"))
            }
            out => {
                with_output!(out, out => matrix.copy_rows(0..matrix.rows(), out));
                Ok(())
            }
        }
    }

    /// Checks that the buffer has `rows × cols` elements, with at least the precision of `min_dtype`.
    pub(crate) fn into_output(self, shape: (usize, usize), min_dtype: Dtype) -> Result<Output<'a>> {
        self.into_named_output("out", shape, min_dtype)
    }

    /// [`Self::into_output`], for the argument `name`.
    pub(crate) fn into_named_output(
        self,
        name: &'static str,
        (rows, cols): (usize, usize),
        min_dtype: Dtype,
    ) -> Result<Output<'a>> {
        let (len, dtype) = (self.0.len(), self.0.dtype());
        if rows.checked_mul(cols) == Some(len) && dtype >= min_dtype {
            return Ok(self.0);
        }
        let expected_dtype = dtype.max(min_dtype);
        Err(Error::invalid(
            name,
            format!("holds {len} {dtype}, but the result is {rows} x {cols} {expected_dtype}"),
        ))
    }
}

impl<'a, T: Real> From<&'a mut [T]> for Destination<'a> {
    fn from(elements: &'a mut [T]) -> Self {
        Self(elements.into())
    }
}

impl<'a, T: Real> From<&'a mut Matrix<T>> for Destination<'a> {
    fn from(matrix: &'a mut Matrix<T>) -> Self {
        matrix.as_mut_slice().into()
    }
}

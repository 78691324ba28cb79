//! Borrowed strided views and owned row-major matrices.

use std::ops::Range;

use super::memory::allocate_zeroed;
use super::tensor::Tensor;
use crate::dtype::{Dtype, Real};
use crate::error::{Error, Result};

/// A borrowed matrix with any non-negative strides.
#[derive(Debug, Clone, Copy)]
pub struct MatrixView<'a, T> {
    data: &'a [T],
    rows: usize,
    cols: usize,
    row_stride: usize,
    col_stride: usize,
    /// The address of the first element in GPU memory, in which case `data` is empty; 0 for host memory.
    device_address: u64,
}

impl<'a, T: Copy> MatrixView<'a, T> {
    /// Views `data`, which must hold exactly `rows × cols` elements, in row-major order.
    pub fn new(data: &'a [T], rows: usize, cols: usize) -> Result<Self> {
        check_len(data.len(), rows, cols)?;
        Ok(Self { data, rows, cols, row_stride: cols, col_stride: 1, device_address: 0 })
    }

    /// Views `data` as one column.
    pub fn column(data: &'a [T]) -> Self {
        Self { data, rows: data.len(), cols: 1, row_stride: 1, col_stride: 1, device_address: 0 }
    }

    /// Views element `(i, j)` at `data[i * row_stride + j * col_stride]`.
    pub fn strided(
        data: &'a [T],
        rows: usize,
        cols: usize,
        row_stride: usize,
        col_stride: usize,
    ) -> Result<Self> {
        let compute_last_index =
            || (rows - 1).checked_mul(row_stride)?.checked_add((cols - 1).checked_mul(col_stride)?);
        if rows > 0 && cols > 0 && compute_last_index().is_none_or(|index| index >= data.len()) {
            let layout = format!("{rows} x {cols} matrix with strides {row_stride} and {col_stride}");
            return Err(Error::invalid(
                "data",
                format!("{} elements are too few for a {layout}", data.len()),
            ));
        }
        Ok(Self { data, rows, cols, row_stride, col_stride, device_address: 0 })
    }

    /// Views GPU memory, with element `(i, j)` at `i * strides.0 + j * strides.1` elements past `address`.
    ///
    /// It can be any matrix of a [`Problem`](crate::Problem), a [`Loss`](crate::Loss) or a
    /// [`Conditional`](crate::Conditional), or the cost of [`wdwd`](crate::wdwd) or [`log_squared`](crate::log_squared).
    /// The host cannot read it: [`Self::get`] panics.
    ///
    /// # Safety
    /// The elements must be aligned and readable, in the GPU's primary context, and stay unchanged for `'a` and until
    /// the kernels that read them have finished. The view may be passed only to those calls, on that GPU. See
    /// [`Device::on_stream`](crate::Device::on_stream) for stream ordering.
    pub unsafe fn on_card(address: u64, shape: (usize, usize), strides: (usize, usize)) -> Self {
        Self::from_device_address(address, shape, strides)
    }

    /// [`Self::on_card`], for memory that the crate owns.
    pub(crate) fn from_device_address(
        device_address: u64,
        (rows, cols): (usize, usize),
        strides: (usize, usize),
    ) -> Self {
        Self { data: &[], rows, cols, row_stride: strides.0, col_stride: strides.1, device_address }
    }

    /// `None` for a view of host memory.
    pub(crate) fn device_address(&self) -> Option<u64> {
        (self.device_address != 0).then_some(self.device_address)
    }

    pub(crate) fn is_on_device(&self) -> bool {
        self.device_address != 0
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The number of columns.
    pub fn cols(&self) -> usize {
        self.cols
    }

    /// Element `(i, j)`.
    ///
    /// # Panics
    /// If an index is out of range.
    #[inline(always)]
    pub fn get(&self, i: usize, j: usize) -> T {
        assert!(i < self.rows && j < self.cols, "index out of range");
        self.data[i * self.row_stride + j * self.col_stride]
    }

    /// The transpose, without a copy.
    pub fn transposed(self) -> Self {
        let Self { rows, cols, row_stride, col_stride, .. } = self;
        Self { rows: cols, cols: rows, row_stride: col_stride, col_stride: row_stride, ..self }
    }

    pub(crate) fn has_contiguous_rows(&self) -> bool {
        self.col_stride == 1 || self.cols <= 1
    }

    /// Row `i` of a non-empty view with contiguous rows.
    #[inline(always)]
    pub(crate) fn row(&self, i: usize) -> &'a [T] {
        debug_assert!(self.has_contiguous_rows());
        &self.data[i * self.row_stride..][..self.cols]
    }

    /// `(row_stride, col_stride)`, in elements.
    pub(crate) fn strides(&self) -> (usize, usize) {
        (self.row_stride, self.col_stride)
    }

    /// The underlying slice, which starts at element `(0, 0)`.
    pub(crate) fn data(&self) -> &'a [T] {
        self.data
    }

    /// All elements, if the view is contiguous and row-major.
    pub(crate) fn as_slice(&self) -> Option<&'a [T]> {
        let is_packed = self.has_contiguous_rows() && (self.row_stride == self.cols || self.rows <= 1);
        is_packed.then(|| &self.data[..self.rows * self.cols])
    }

    /// The submatrix `rows × cols`, which must not be empty.
    #[inline(always)]
    pub(crate) fn slice_block(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        assert!(rows.end <= self.rows && cols.end <= self.cols, "block out of range");
        let data = &self.data[rows.start * self.row_stride + cols.start * self.col_stride..];
        Self { data, rows: rows.len(), cols: cols.len(), ..self }
    }

    /// A non-empty range of rows, in host or device memory.
    fn slice_rows(self, rows: Range<usize>) -> Self {
        if !self.is_on_device() {
            return self.slice_block(rows, 0..self.cols);
        }
        assert!(rows.end <= self.rows, "rows out of range");
        let offset = rows.start * self.row_stride * size_of::<T>();
        Self { rows: rows.len(), device_address: self.device_address + offset as u64, ..self }
    }

    /// The rows whose index is a multiple of `step`.
    pub(crate) fn step_rows(self, step: usize) -> Self {
        Self { rows: self.rows.div_ceil(step), row_stride: self.row_stride * step, ..self }
    }

    /// Repeats a single row or column to fill `shape`.
    pub(crate) fn broadcast(self, (rows, cols): (usize, usize)) -> Self {
        assert!([1, rows].contains(&self.rows) && [1, cols].contains(&self.cols), "shapes do not broadcast");
        let row_stride = if self.rows == rows { self.row_stride } else { 0 };
        let col_stride = if self.cols == cols { self.col_stride } else { 0 };
        Self { rows, cols, row_stride, col_stride, ..self }
    }

    fn cast<U: Real>(self) -> MatrixView<'a, U>
    where
        T: Real,
    {
        let Self { data, rows, cols, row_stride, col_stride, device_address } = self;
        MatrixView { data: bytemuck::cast_slice(data), rows, cols, row_stride, col_stride, device_address }
    }
}

fn check_len(len: usize, rows: usize, cols: usize) -> Result<()> {
    if rows.checked_mul(cols) == Some(len) {
        return Ok(());
    }
    Err(Error::invalid("data", format!("{len} elements were given, but the shape is {rows} x {cols}")))
}

/// An owned row-major matrix.
#[derive(Debug, Clone, PartialEq)]
pub struct Matrix<T> {
    data: Vec<T>,
    rows: usize,
    cols: usize,
}

impl<T: Copy> Matrix<T> {
    /// Takes `data`, which must hold exactly `rows × cols` elements, in row-major order.
    pub fn from_vec(data: Vec<T>, rows: usize, cols: usize) -> Result<Self> {
        check_len(data.len(), rows, cols)?;
        Ok(Self { data, rows, cols })
    }

    pub(crate) fn zeroed(rows: usize, cols: usize, purpose: &'static str) -> Result<Self>
    where
        T: bytemuck::Zeroable,
    {
        Ok(Self { data: allocate_zeroed(rows, cols, purpose)?, rows, cols })
    }

    /// Borrows the whole matrix.
    pub fn view(&self) -> MatrixView<'_, T> {
        MatrixView {
            data: &self.data,
            rows: self.rows,
            cols: self.cols,
            row_stride: self.cols,
            col_stride: 1,
            device_address: 0,
        }
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The number of columns.
    pub fn cols(&self) -> usize {
        self.cols
    }

    /// Row `i`.
    ///
    /// # Panics
    /// If `i` is out of range.
    pub fn row(&self, i: usize) -> &[T] {
        &self.data[i * self.cols..][..self.cols]
    }

    /// The rows, in order.
    pub fn each_row(&self) -> std::slice::ChunksExact<'_, T> {
        self.data.chunks_exact(self.cols.max(1))
    }

    /// The rows, in order, for writing.
    pub fn rows_mut(&mut self) -> std::slice::ChunksExactMut<'_, T> {
        self.data.chunks_exact_mut(self.cols.max(1))
    }

    /// All elements in row-major order.
    pub fn as_slice(&self) -> &[T] {
        &self.data
    }

    /// All elements in row-major order, mutably.
    pub fn as_mut_slice(&mut self) -> &mut [T] {
        &mut self.data
    }

    /// Returns the row-major buffer.
    pub fn into_vec(self) -> Vec<T> {
        self.data
    }
}

/// A [`MatrixView`] that carries its element type at run time.
#[derive(Debug, Clone, Copy)]
pub enum View<'a> {
    /// Single precision.
    F32(MatrixView<'a, f32>),
    /// Double precision.
    F64(MatrixView<'a, f64>),
}

/// Evaluates `$body` with `$typed` bound to the typed view inside a [`View`].
macro_rules! with_view {
    ($view:expr, $typed:ident => $body:expr) => {
        match $view {
            $crate::array::View::F32($typed) => $body,
            $crate::array::View::F64($typed) => $body,
        }
    };
}
pub(crate) use with_view;

impl<'a> View<'a> {
    /// The number of rows.
    pub fn rows(&self) -> usize {
        with_view!(self, view => view.rows)
    }

    /// The number of columns.
    pub fn cols(&self) -> usize {
        with_view!(self, view => view.cols)
    }

    /// The element type.
    pub fn dtype(&self) -> Dtype {
        match self {
            Self::F32(_) => Dtype::F32,
            Self::F64(_) => Dtype::F64,
        }
    }

    /// Element `(i, j)`, converted to f64.
    ///
    /// # Panics
    /// If an index is out of range.
    #[inline(always)]
    pub fn get(&self, i: usize, j: usize) -> f64 {
        with_view!(self, view => view.get(i, j).to_f64())
    }

    /// The transpose, without a copy.
    pub fn transposed(self) -> Self {
        with_view!(self, view => view.transposed().into())
    }

    /// Rows and columns.
    pub fn shape(&self) -> (usize, usize) {
        (self.rows(), self.cols())
    }

    pub(crate) fn has_contiguous_rows(&self) -> bool {
        with_view!(self, view => view.has_contiguous_rows())
    }

    pub(crate) fn is_on_device(&self) -> bool {
        with_view!(self, view => view.is_on_device())
    }

    /// A non-empty range of rows.
    pub(crate) fn slice_rows(self, rows: Range<usize>) -> Self {
        with_view!(self, view => view.slice_rows(rows).into())
    }

    /// Whether both view the same host memory in the same way.
    pub(crate) fn is_same_view(self, other: View<'_>) -> bool {
        let get_layout = |view: View<'_>| {
            (
                view.dtype(),
                view.shape(),
                with_view!(view, view => (view.data.as_ptr().addr(), view.strides())),
            )
        };
        !self.is_on_device() && !other.is_on_device() && get_layout(self) == get_layout(other)
    }

    /// The same shape and strides, `offset` elements further into the host memory, which must be long enough.
    #[inline]
    pub(crate) fn advance(self, offset: usize) -> Self {
        with_view!(self, view => MatrixView { data: &view.data[offset..], ..view }.into())
    }

    /// A row-major copy of the listed `rows` and `columns` of a host view, in its own dtype.
    pub(crate) fn gather_block(self, rows: &[usize], columns: &[usize]) -> Result<Tensor> {
        let mut block = Tensor::zeroed((rows.len(), columns.len()), self.dtype())?;
        with_view!(self, view => {
            for (out, &i) in block.as_output().elements().chunks_exact_mut(columns.len()).zip(rows) {
                let row = &view.data[i * view.row_stride..];
                out.iter_mut().zip(columns).for_each(|(out, &j)| *out = row[j * view.col_stride]);
            }
        });
        Ok(block)
    }

    /// Whether both have the same elements. Device views are equal only if their dtype, address and strides are.
    pub(crate) fn equals(self, other: View<'_>) -> bool {
        let get_layout =
            |view: View<'_>| (view.dtype(), with_view!(view, view => (view.device_address, view.strides())));
        let is_row_equal = |i| (0..self.cols()).all(|k| self.get(i, k) == other.get(i, k));
        self.shape() == other.shape()
            && match self.is_on_device() || other.is_on_device() {
                true => get_layout(self) == get_layout(other),
                false => (0..self.rows()).all(is_row_equal),
            }
    }

    /// The typed view, if its elements are `T`.
    #[inline(always)]
    pub fn typed<T: Real>(self) -> Option<MatrixView<'a, T>> {
        (self.dtype() == T::DTYPE).then(|| with_view!(self, view => view.cast()))
    }

    /// A row-major copy, converted to `T`.
    pub fn to_matrix<T: Real>(self) -> Result<Matrix<T>> {
        self.gather(0..self.rows())
    }

    /// A row-major copy of the listed rows, converted to `T`.
    pub fn select_rows<T: Real>(self, rows: &[usize]) -> Result<Matrix<T>> {
        match rows.iter().position(|&row| row >= self.rows()) {
            Some(i) => {
                Err(Error::at_row("rows", i, format!("is {}; it must be below {}", rows[i], self.rows())))
            }
            None => self.gather(rows.iter().copied()),
        }
    }

    /// The elements of an internal buffer, which must be contiguous, row-major and of type `T`.
    pub(crate) fn elements<T: Real>(self) -> &'a [T] {
        self.typed().and_then(|view| view.as_slice()).expect("the crate's own buffers are row-major")
    }

    /// Fails with the index of the first entry that is NaN or infinite.
    pub(crate) fn check_finite(self, name: &'static str) -> Result<()> {
        match self.find_entry(|x| !x.is_finite()) {
            Some((i, j)) => {
                Err(Error::at_entry(name, i, j, format!("is {}; it must be finite", self.get(i, j))))
            }
            None => Ok(()),
        }
    }

    pub(crate) fn check_not_empty(self, name: &'static str) -> Result<()> {
        match self.shape() {
            (rows @ 0, cols) | (rows, cols @ 0) => {
                Err(Error::invalid(name, format!("is empty ({rows} x {cols})")))
            }
            _ => Ok(()),
        }
    }

    /// A row-major copy of the listed rows.
    pub(crate) fn gather<T: Real>(self, rows: impl ExactSizeIterator<Item = usize>) -> Result<Matrix<T>> {
        let mut copy = Matrix::zeroed(rows.len(), self.cols(), "a copy of a matrix")?;
        self.copy_rows(rows, &mut copy.data);
        Ok(copy)
    }

    /// Copies the listed rows to the row-major `out`.
    pub(crate) fn copy_rows<T: Real>(self, rows: impl Iterator<Item = usize>, out: &mut [T]) {
        with_view!(self, view => for (out, i) in out.chunks_exact_mut(view.cols.max(1)).zip(rows) {
            if view.has_contiguous_rows() {
                out.iter_mut().zip(view.row(i)).for_each(|(out, x)| *out = T::from_f64(x.to_f64()));
            } else {
                out.iter_mut().enumerate().for_each(|(j, out)| *out = T::from_f64(view.get(i, j).to_f64()));
            }
        })
    }

    /// The index of the first entry, in row-major order, that satisfies `predicate`.
    pub(crate) fn find_entry(self, predicate: impl Fn(f64) -> bool) -> Option<(usize, usize)> {
        // A scan in memory order without an early exit is vectorised, and usually shows that there is none.
        let has_match = with_view!(self, view => {
            let view = if view.has_contiguous_rows() { view } else { view.transposed() };
            let scan_row = |i| view.row(i).iter().fold(false, |found, entry| found | predicate(entry.to_f64()));
            view.cols < 16 || !view.has_contiguous_rows() || (0..view.rows).any(scan_row)
        });
        (0..if has_match { self.rows() } else { 0 })
            .find_map(|i| (0..self.cols()).find(|&j| predicate(self.get(i, j))).map(|j| (i, j)))
    }
}

impl<'a, T: Real> From<MatrixView<'a, T>> for View<'a> {
    fn from(view: MatrixView<'a, T>) -> Self {
        match T::DTYPE {
            Dtype::F32 => Self::F32(view.cast()),
            Dtype::F64 => Self::F64(view.cast()),
        }
    }
}

impl<'a, T: Real> From<&'a Matrix<T>> for View<'a> {
    fn from(matrix: &'a Matrix<T>) -> Self {
        matrix.view().into()
    }
}

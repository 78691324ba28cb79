//! A batch of matrices or vectors as one strided tensor, in host or device memory.

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use wasserkern::half::{bf16, f16};
use wasserkern::{Destination, Dtype, MatrixBatch, MatrixView, Operand, View};

use crate::error::{make_value_error, to_exception};

/// A tensor's address, shape, strides in elements and dtype, and whether it is on a GPU.
///
/// Only `wasserkern._tensors.describe_tensor` builds one. Its caller keeps the tensor alive for the call, and passes a
/// CUDA tensor only with a stream of the same GPU.
#[derive(FromPyObject)]
pub struct TensorDescriptor(usize, Vec<usize>, Vec<usize>, PyBackedStr, bool);

#[derive(Clone, Copy)]
enum ElementType {
    F32,
    F64,
    Bf16,
    F16,
}

/// A validated [`TensorDescriptor`] with three axes: the batch, the rows and the columns.
#[derive(Clone, Copy)]
pub struct StridedBatch {
    name: &'static str,
    address: usize,
    shape: [usize; 3],
    strides: [usize; 3],
    element_type: ElementType,
    is_on_device: bool,
}

impl TensorDescriptor {
    /// Each item has `item_ndim` dimensions, which is 1 for a column or 2. A tensor with no more is a batch of one.
    pub fn to_batch(&self, name: &'static str, item_ndim: usize) -> PyResult<StridedBatch> {
        let Self(address, shape, strides, dtype, is_on_device) = self;
        let (element_type, item_size) = match &**dtype {
            "float32" => (ElementType::F32, 4),
            "float64" => (ElementType::F64, 8),
            "bfloat16" => (ElementType::Bf16, 2),
            "float16" => (ElementType::F16, 2),
            _ => return Err(make_value_error(name, format!("expected floats, got dtype {}", &**dtype))),
        };
        if !(item_ndim..=item_ndim + 1).contains(&shape.len()) || strides.len() != shape.len() {
            let reason = format!("expected {item_ndim} or {} dimensions, got shape {shape:?}", item_ndim + 1);
            return Err(make_value_error(name, reason));
        }
        // The library treats a view whose device address is 0 as host memory.
        if !shape.contains(&0) && (*address == 0 || !address.is_multiple_of(item_size)) {
            return Err(make_value_error(name, format!("the address {address:#x} is null or not aligned")));
        }
        let [shape, strides] = [shape, strides].map(|values| {
            let mut padded = [1; 3];
            padded[item_ndim + 1 - values.len()..=item_ndim].copy_from_slice(values);
            padded
        });
        Ok(StridedBatch {
            name,
            address: *address,
            shape,
            strides,
            element_type,
            is_on_device: *is_on_device,
        })
    }

    /// A vector or a scalar, as a batch of one column.
    pub fn to_column(&self, name: &'static str) -> PyResult<StridedBatch> {
        self.to_batch(name, self.1.len().min(1))
    }
}

impl StridedBatch {
    pub fn count_items(&self) -> usize {
        self.shape[0]
    }

    /// Item `index`, in any float type.
    pub fn get_operand(&self, index: usize) -> PyResult<Operand<'_>> {
        if index >= self.shape[0] {
            let reason = format!("it has {} items, but the batch has more", self.shape[0]);
            return Err(make_value_error(self.name, reason));
        }
        // SAFETY: `index` is in range, and each arm names the element type.
        Ok(unsafe {
            match self.element_type {
                ElementType::F32 => Operand::Real(View::F32(self.get_typed_view(index))),
                ElementType::F64 => Operand::Real(View::F64(self.get_typed_view(index))),
                ElementType::Bf16 => self.get_typed_view::<bf16>(index).into(),
                ElementType::F16 => self.get_typed_view::<f16>(index).into(),
            }
        })
    }

    /// Item `index`, in f32 or f64.
    pub fn get_view(&self, index: usize) -> PyResult<View<'_>> {
        match self.get_operand(index)? {
            Operand::Real(view) => Ok(view),
            _ => Err(make_value_error(self.name, "expected float32 or float64, got half precision")),
        }
    }

    /// Each item, in f32 or f64. There is at least one.
    pub fn collect_views(&self) -> PyResult<Vec<View<'_>>> {
        (0..self.shape[0].max(1)).map(|index| self.get_view(index)).collect()
    }

    /// Every item, which must be f32 or f64 and in host memory.
    pub fn as_matrix_batch(&self) -> PyResult<MatrixBatch<'_>> {
        fn view_batch<T: wasserkern::Real>(batch: &StridedBatch) -> wasserkern::Result<MatrixBatch<'_>> {
            let offsets = batch.shape.iter().zip(batch.strides).map(|(len, stride)| (len - 1) * stride);
            let address = std::ptr::with_exposed_provenance::<T>(batch.address);
            // SAFETY: as in `get_typed_view`, for all items. The match below checked the type, the memory and the shape.
            let elements = unsafe { std::slice::from_raw_parts(address, offsets.sum::<usize>() + 1) };
            MatrixBatch::strided(elements, batch.shape, batch.strides)
        }
        let batch = match self.get_view(0)? {
            first if self.is_on_device || self.shape.contains(&0) => {
                MatrixBatch::shared(first, self.shape[0])
            }
            View::F32(_) => view_batch::<f32>(self),
            View::F64(_) => view_batch::<f64>(self),
        };
        batch.map_err(|error| to_exception(&error))
    }

    /// A batch of vectors, as the one matrix that has them as its rows.
    pub fn stack_vectors(self) -> Self {
        let ([count, len, _], [item_stride, stride, _]) = (self.shape, self.strides);
        Self { shape: [1, count, len], strides: [0, item_stride, stride], ..self }
    }

    /// # Safety
    /// `T` must be the element type, and `index` less than the number of items.
    unsafe fn get_typed_view<T: Copy>(&self, index: usize) -> MatrixView<'_, T> {
        let ([_, rows, cols], [item_stride, row_stride, col_stride]) = (self.shape, self.strides);
        if rows == 0 || cols == 0 {
            return MatrixView::new(&[], rows, cols).expect("an empty matrix has no elements");
        }
        let address = self.address + index * item_stride * size_of::<T>();
        let span = (rows - 1) * row_stride + (cols - 1) * col_stride + 1;
        // SAFETY: `to_batch` checked the address, and `span` runs from the item's first element to its last, within a
        // live tensor. As for PyTorch's own operations, no other thread may write to it during the call.
        unsafe {
            if self.is_on_device {
                return MatrixView::on_card(address as u64, (rows, cols), (row_stride, col_stride));
            }
            let elements = std::slice::from_raw_parts(std::ptr::with_exposed_provenance(address), span);
            MatrixView::strided(elements, rows, cols, row_stride, col_stride).expect("`span` covers the item")
        }
    }
}

/// Wraps a tensor that `wasserkern.torch` has just allocated, and that is therefore row-major and has no aliases.
pub fn to_tensor_destination<'a>(
    name: &'static str,
    tensor: &'a TensorDescriptor,
) -> PyResult<Destination<'a>> {
    Ok(split_tensor_destination(name, tensor, 1)?.next().expect("there is one item"))
}

/// [`to_tensor_destination`] for each of the `count` equal parts of the tensor.
pub fn split_tensor_destination<'a>(
    name: &'static str,
    tensor: &'a TensorDescriptor,
    count: usize,
) -> PyResult<impl Iterator<Item = Destination<'a>> + Send> {
    let &TensorDescriptor(address, ref shape, _, ref dtype, is_on_device) = tensor;
    let len = shape.iter().product::<usize>() / count.max(1);
    let dtype = match &**dtype {
        "float32" => Dtype::F32,
        "float64" => Dtype::F64,
        dtype => return Err(make_value_error(name, format!("expected float32 or float64, got {dtype}"))),
    };
    // SAFETY: a new tensor of `count · len > 0` elements is aligned, writable and not aliased, its parts are disjoint,
    // and any bits are a valid float.
    Ok((0..count).map(move |index| unsafe {
        let address = address + index * len * if dtype == Dtype::F32 { 4 } else { 8 };
        match (is_on_device, dtype) {
            _ if len == 0 => Destination::from(&mut [0.0f64; 0][..]),
            (true, _) => Destination::on_card(address as u64, len, dtype),
            (false, Dtype::F32) => {
                std::slice::from_raw_parts_mut::<f32>(std::ptr::with_exposed_provenance_mut(address), len)
                    .into()
            }
            (false, _) => {
                std::slice::from_raw_parts_mut::<f64>(std::ptr::with_exposed_provenance_mut(address), len)
                    .into()
            }
        }
    }))
}

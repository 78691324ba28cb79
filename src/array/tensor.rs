//! Owned buffers and kernel outputs, whose element type is known at run time.

use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::OnceLock;

use super::matrix::{MatrixView, View};
use super::memory::{CACHE_LINE, allocate_zeroed};
use crate::dtype::{Dtype, Real};
use crate::error::Result;

/// Evaluates `$body` with `$T` as an alias for the type that a [`Dtype`] names.
macro_rules! with_dtype {
    ($dtype:expr, $T:ident => $body:expr) => {
        match $dtype {
            $crate::array::Dtype::F32 => {
                type $T = f32;
                $body
            }
            $crate::array::Dtype::F64 => {
                type $T = f64;
                $body
            }
        }
    };
}
pub(crate) use with_dtype;

/// Evaluates `$body` with `$elements` bound to the slice inside an [`Output`] on the host.
macro_rules! with_output {
    ($output:expr, $elements:ident => $body:expr) => {
        match $output {
            $crate::array::Output::F32($elements) => $body,
            $crate::array::Output::F64($elements) => $body,
            $crate::array::Output::Device { .. } => {
                unreachable!("a host kernel received an output in device memory")
            }
        }
    };
}
pub(crate) use with_output;

/// The owner of a device allocation, which it frees on drop.
pub(crate) trait DeviceStorage: Send + Sync + RefUnwindSafe + UnwindSafe {
    fn address(&self) -> u64;

    /// Synchronises the allocation's stream, and copies its first `out.len()` bytes to the host.
    fn download(&self, out: &mut [u8]) -> Result<()>;
}

enum Storage {
    /// The elements begin at `start`, which is aligned to a cache line.
    Host { memory: Vec<f64>, start: usize },
    /// `host_copy` is filled on demand, and invalidated by the next write.
    Device { memory: Box<dyn DeviceStorage>, host_copy: OnceLock<Box<Tensor>> },
}

/// A row-major matrix, in host or device memory. The default is empty, and owns no memory.
pub(crate) struct Tensor {
    storage: Storage,
    shape: (usize, usize),
    dtype: Dtype,
}

impl Default for Tensor {
    fn default() -> Self {
        Self { storage: Storage::Host { memory: Vec::new(), start: 0 }, shape: (0, 0), dtype: Dtype::F32 }
    }
}

impl Tensor {
    /// Zeros on the host.
    pub fn zeroed(shape: (usize, usize), dtype: Dtype) -> Result<Self> {
        let word_count = shape.0.saturating_mul(shape.1).div_ceil(size_of::<f64>() / dtype.size_in_bytes());
        let memory: Vec<f64> =
            allocate_zeroed(word_count.saturating_add(CACHE_LINE / size_of::<f64>()), 1, "a tensor")?;
        Ok(Self {
            storage: Storage::Host { start: memory.as_ptr().align_offset(CACHE_LINE), memory },
            shape,
            dtype,
        })
    }

    pub fn from_device_storage(
        memory: impl DeviceStorage + 'static,
        shape: (usize, usize),
        dtype: Dtype,
    ) -> Self {
        Self {
            storage: Storage::Device { memory: Box::new(memory), host_copy: OnceLock::new() },
            shape,
            dtype,
        }
    }

    /// Reallocates the tensor as zeros on the host, unless it has this shape and type already.
    pub fn ensure_shape(&mut self, shape: (usize, usize), dtype: Dtype) -> Result<()> {
        if (self.shape, self.dtype) != (shape, dtype) {
            *self = Self::zeroed(shape, dtype)?;
        }
        Ok(())
    }

    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    pub fn shape(&self) -> (usize, usize) {
        self.shape
    }

    /// A view for kernels, possibly of device memory. To read the elements, use [`Self::view_on_host`].
    pub fn view(&self) -> View<'_> {
        let (rows, cols) = self.shape;
        with_dtype!(self.dtype, T => match &self.storage {
            Storage::Host { memory, start } => {
                let elements = &bytemuck::cast_slice::<_, T>(&memory[*start..])[..rows * cols];
                MatrixView::new(elements, rows, cols).expect("the slice has rows x cols elements").into()
            }
            Storage::Device { memory, .. } => MatrixView::<T>::from_device_address(memory.address(), self.shape, (cols, 1)).into(),
        })
    }

    /// A view that the host can read.
    pub fn view_on_host(&self) -> Result<View<'_>> {
        let Storage::Device { memory, host_copy } = &self.storage else { return Ok(self.view()) };
        if let Some(host_copy) = host_copy.get() {
            return Ok(host_copy.view());
        }
        let mut downloaded = Self::zeroed(self.shape, self.dtype)?;
        with_output!(downloaded.as_output(), elements => memory.download(bytemuck::cast_slice_mut(elements)))?;
        Ok(host_copy.get_or_init(|| Box::new(downloaded)).view())
    }

    pub fn as_output(&mut self) -> Output<'_> {
        let len = self.shape.0 * self.shape.1;
        match &mut self.storage {
            Storage::Host { memory, start } => with_dtype!(self.dtype, T => {
                (&mut bytemuck::cast_slice_mut::<_, T>(&mut memory[*start..])[..len]).into()
            }),
            Storage::Device { memory, host_copy } => {
                host_copy.take();
                Output::Device { address: memory.address(), len, dtype: self.dtype }
            }
        }
    }
}

/// A kernel's row-major output buffer.
pub(crate) enum Output<'a> {
    F32(&'a mut [f32]),
    F64(&'a mut [f64]),
    Device { address: u64, len: usize, dtype: Dtype },
}

impl<'a> Output<'a> {
    pub fn dtype(&self) -> Dtype {
        match self {
            Self::F32(_) => Dtype::F32,
            Self::F64(_) => Dtype::F64,
            Self::Device { dtype, .. } => *dtype,
        }
    }

    pub fn len(&self) -> usize {
        match self {
            Self::Device { len, .. } => *len,
            host => with_output!(host, elements => elements.len()),
        }
    }

    pub fn is_on_device(&self) -> bool {
        matches!(self, Self::Device { .. })
    }

    /// The elements as one column.
    pub fn view(&self) -> View<'_> {
        match self {
            &Self::Device { address, len, dtype } => {
                with_dtype!(dtype, T => MatrixView::<T>::from_device_address(address, (len, 1), (1, 1)).into())
            }
            host => with_output!(host, elements => MatrixView::column(elements).into()),
        }
    }

    /// Removes the first `count` elements, and returns them.
    pub fn split_off_front(&mut self, count: usize) -> Self {
        assert!(count <= self.len(), "count out of range");
        match self {
            Self::Device { address, len, dtype } => {
                let front = Self::Device { address: *address, len: count, dtype: *dtype };
                *address += (count * dtype.size_in_bytes()) as u64;
                *len -= count;
                front
            }
            host => {
                with_output!(host, elements => elements.split_off_mut(..count).unwrap_or_default().into())
            }
        }
    }

    pub fn reborrow(&mut self) -> Output<'_> {
        match self {
            &mut Self::Device { address, len, dtype } => Output::Device { address, len, dtype },
            host => with_output!(host, elements => (&mut **elements).into()),
        }
    }

    /// The elements, which must be `T`.
    pub fn elements<T: Real>(self) -> &'a mut [T] {
        assert_eq!(self.dtype(), T::DTYPE);
        with_output!(self, elements => bytemuck::cast_slice_mut(elements))
    }

    #[inline(always)]
    pub fn get(&self, index: usize) -> f64 {
        with_output!(self, elements => elements[index].to_f64())
    }

    /// Sets an element to `value`, or adds `value` to it if `accumulate`. Returns whether the result is finite.
    #[inline(always)]
    pub fn write(&mut self, index: usize, value: f64, accumulate: bool) -> bool {
        let value = if accumulate { self.get(index) + value } else { value };
        with_output!(self, elements => elements[index] = Real::from_f64(value));
        self.get(index).is_finite()
    }
}

impl<'a, T: Real> From<&'a mut [T]> for Output<'a> {
    fn from(elements: &'a mut [T]) -> Self {
        match T::DTYPE {
            Dtype::F32 => Self::F32(bytemuck::cast_slice_mut(elements)),
            Dtype::F64 => Self::F64(bytemuck::cast_slice_mut(elements)),
        }
    }
}

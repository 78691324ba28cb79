//! Memory, streams and tuning limits of a device, and the host resources of one kernel call.

use std::ops::BitAndAssign;
use std::panic::RefUnwindSafe;

use rayon::ThreadPool;

use crate::array::{Dtype, Tensor};
use crate::error::Result;
use crate::observer::Observer;

/// A stream-ordered allocator of GPU memory, such as PyTorch's caching allocator. See
/// [`Device::with_allocator`](crate::Device::with_allocator).
///
/// Both methods may be called on any thread, and may block: the library holds no lock while they run.
///
/// # Safety
/// An allocation must be memory of the device's GPU that only the library's work on `stream` accesses, from the call to
/// `allocate` to the call to `free` in stream order. If `stream` is being captured, this must hold for every replay.
pub unsafe trait DeviceAllocator: Send + Sync + RefUnwindSafe {
    /// Returns the address of `bytes` bytes, aligned to 128, or `None` if the GPU is out of memory.
    fn allocate(&self, bytes: usize, stream: usize) -> Option<u64>;

    /// Releases an allocation, with the arguments that `allocate` received. Work that is already enqueued on `stream`
    /// may still use it.
    fn free(&self, address: u64, bytes: usize, stream: usize);
}

pub(crate) trait DeviceControl: Send + Sync {
    /// The name that selects this backend.
    fn get_name(&self) -> String;

    /// A zeroed tensor in this device's memory. Kernels also accept host memory, which they copy.
    fn allocate_zeros(&self, shape: (usize, usize), dtype: Dtype) -> Result<Tensor> {
        Tensor::zeroed(shape, dtype)
    }

    /// Waits for all kernels, and reports on everything that the deferred ones wrote since the previous call.
    fn synchronize(&self) -> Result<Finiteness> {
        Ok(Finiteness::Finite)
    }

    /// Whether the caller is capturing this device's stream into a graph, so that no call may wait.
    fn is_capturing(&self) -> Result<bool> {
        Ok(false)
    }

    fn get_tuning_limits(&self) -> TuningLimits {
        TuningLimits::HOST
    }
}

impl Tensor {
    /// Reallocates the tensor as zeros on `device`, unless it has this shape and type already.
    pub fn ensure_shape_on(
        &mut self,
        device: &dyn DeviceControl,
        shape: (usize, usize),
        dtype: Dtype,
    ) -> Result<()> {
        if (self.shape(), self.dtype()) != (shape, dtype) {
            *self = device.allocate_zeros(shape, dtype)?;
        }
        Ok(())
    }
}

/// Whether a kernel's output is free of NaN and infinity.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Finiteness {
    Finite,
    NonFinite,
}

impl Finiteness {
    pub fn from_flag(is_finite: bool) -> Self {
        if is_finite { Self::Finite } else { Self::NonFinite }
    }

    pub fn is_finite(self) -> bool {
        self == Self::Finite
    }
}

/// The result for several outputs together.
impl BitAndAssign for Finiteness {
    fn bitand_assign(&mut self, other: Self) {
        *self = Self::from_flag(self.is_finite() && other.is_finite());
    }
}

/// The device-dependent thresholds of the code above the backend. They select algorithms and schedules.
#[derive(Debug, Clone, Copy)]
pub(crate) struct TuningLimits {
    /// Whether kernels run on the host's thread pool.
    pub uses_thread_pool: bool,
    /// The smallest `n · m` at which a multiscale solve is faster than a dense one.
    pub min_multiscale_pairs: u64,
    /// The smallest `n · m` at which truncating one plan reduction saves more time than sorting the points takes.
    pub min_truncated_pairs: u64,
    /// The rows of a truncated plan that share one list of columns. Fewer skip more pairs, and more fill the device.
    pub cluster_row_count: usize,
}

impl TuningLimits {
    /// Fuzzing lowers the thresholds, so that its small inputs reach the multiscale code.
    pub const HOST: Self = Self {
        uses_thread_pool: true,
        min_multiscale_pairs: if cfg!(fuzzing) { 256 } else { 3_000_000 },
        min_truncated_pairs: if cfg!(fuzzing) { 1024 } else { 50_000_000 },
        cluster_row_count: 256,
    };

    /// A dense pass takes time proportional to `n² / sm_count`. The coarse levels of a solve take a constant time, and
    /// the host's sorting for a plan reduction takes about `n`, so that its break-even `n²` grows as `sm_count²`.
    pub fn for_gpu(sm_count: usize) -> Self {
        let sm_count_squared = (sm_count as u64).pow(2);
        Self {
            uses_thread_pool: false,
            min_multiscale_pairs: Self::HOST
                .min_multiscale_pairs
                .max((sm_count as u64).saturating_sub(1) * 3_000_000),
            min_truncated_pairs: Self::HOST.min_truncated_pairs.max(sm_count_squared << 22),
            cluster_row_count: 8192,
        }
    }
}

/// The host resources that one kernel call may use.
#[derive(Clone, Copy, Default)]
pub(crate) struct Context<'a> {
    pub observer: Option<&'a dyn Observer>,
    /// Whether other threads may be used. Results do not depend on it.
    pub parallel: bool,
    /// The source of those threads, if not the current rayon pool. Sinkhorn's kernels always use the current one.
    pub pool: Option<&'a ThreadPool>,
    /// Whether a backend with a private stream may return before its kernels finish. They then report
    /// [`Finiteness::Finite`], and [`DeviceControl::synchronize`] gives the real result. Optimiser steps that follow a
    /// non-finite output are skipped.
    pub deferred: bool,
}

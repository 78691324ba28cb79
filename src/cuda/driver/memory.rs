//! A caching allocator for device memory, which reuses buffers within size classes.
//!
//! Repeated work gets the same addresses each time, so its launches can be replayed as a graph.

use std::collections::BTreeMap;
use std::ops::Add;
use std::sync::{Arc, Mutex};

use cudarc::driver::{DriverError, result, sys};

use super::allocator::ExternalBlock;
use super::capture::RelaxedCaptureGuard;
use super::context::{ContextGuard, CudaContext, Handle};
use super::fence::Fence;
use super::lock_mutex;
use crate::array::Dtype;
use crate::error::Result;

/// Every sub-allocation starts on a cache line.
pub(super) const ALIGNMENT: usize = 128;
/// No GPU has 64 TiB, and an allocator may reject such a size with an error other than out-of-memory.
pub(super) const MAX_BUFFER_BYTES: usize = 1 << 46;
const MAX_IDLE_BUFFERS: usize = 2048;
const MIN_SIZE_CLASS: usize = 512;
/// The size classes between two powers of two, so a buffer is padded by at most an eighth.
const CLASSES_PER_DOUBLING: usize = 8;

/// An address in device memory. The default is null.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, bytemuck::Pod, bytemuck::Zeroable,
)]
#[repr(transparent)]
pub(in crate::cuda) struct DevicePtr(pub u64);

impl Add<usize> for DevicePtr {
    type Output = Self;

    fn add(self, bytes: usize) -> Self {
        Self(self.0.saturating_add(bytes as u64))
    }
}

/// The size of a matrix. It saturates on overflow, so that the allocation fails.
pub(in crate::cuda) fn count_bytes((rows, cols): (usize, usize), dtype: Dtype) -> usize {
    rows.saturating_mul(cols).saturating_mul(dtype.size_in_bytes())
}

fn round_to_size_class(bytes: usize) -> usize {
    bytes.next_multiple_of((bytes.next_power_of_two() / (2 * CLASSES_PER_DOUBLING)).max(MIN_SIZE_CLASS))
}

/// Whether `WASSERKERN_EXACT_ALLOCATIONS` is 1. Padding would hide an overrun from a memory checker.
pub(in crate::cuda) fn requires_exact_sizes() -> bool {
    std::env::var_os("WASSERKERN_EXACT_ALLOCATIONS").is_some_and(|value| value == "1")
}

#[derive(Default)]
struct IdleBuffers {
    /// The index of each buffer's release, by its capacity and its address.
    release_indices: BTreeMap<(usize, DevicePtr), u64>,
    release_count: u64,
    total_bytes: usize,
}

pub(in crate::cuda) struct MemoryPool {
    gpu: &'static CudaContext,
    max_idle_bytes: usize,
    has_exact_sizes: bool,
    idle: Mutex<IdleBuffers>,
    /// Follows every call that did not wait, and whose kernels may therefore still use an idle buffer. The number is
    /// its generation, which each such call increments.
    fence: Mutex<(Fence, u64)>,
}

pub(super) enum BufferOwner {
    Pool { pool: Arc<MemoryPool>, capacity: usize },
    External { _block: Arc<ExternalBlock> },
}

/// Returns to its owner when dropped. A pool keeps it allocated until it frees its idle buffers.
pub(in crate::cuda) struct Buffer {
    owner: BufferOwner,
    address: DevicePtr,
    bytes: usize,
}

impl MemoryPool {
    pub fn new(gpu: &'static CudaContext, max_idle_bytes: usize, has_exact_sizes: bool) -> Self {
        Self { gpu, max_idle_bytes, has_exact_sizes, idle: Mutex::default(), fence: Mutex::default() }
    }

    /// A separate pool that frees nothing until it is dropped, except to avoid running out of memory or buffers.
    pub fn create_private_pool(&self) -> Arc<Self> {
        Arc::new(Self::new(self.gpu, usize::MAX, self.has_exact_sizes))
    }

    /// Returns an uninitialised buffer, or `None` if the GPU is out of memory. A stream may use it after
    /// [`Self::order_stream`].
    pub(super) fn acquire_buffer(self: &Arc<Self>, _: &ContextGuard, bytes: usize) -> Result<Option<Buffer>> {
        if bytes > MAX_BUFFER_BYTES {
            return Ok(None);
        }
        let bytes = bytes.max(1);
        let class_bytes = if self.has_exact_sizes { bytes } else { round_to_size_class(bytes) };
        let build_buffer = |(capacity, address)| {
            Some(Buffer::new(address, bytes, BufferOwner::Pool { pool: self.clone(), capacity }))
        };
        {
            let mut idle = lock_mutex(&self.idle);
            let candidates = (bytes, DevicePtr(0))..=(class_bytes, DevicePtr(u64::MAX));
            if let Some((&key, _)) = idle.release_indices.range(candidates).next() {
                idle.release_indices.remove(&key);
                idle.total_bytes -= key.0;
                return Ok(build_buffer(key));
            }
        }
        // A buffer that fits only without its padding is allocated without it.
        for capacity in [class_bytes, bytes] {
            // SAFETY: the `ContextGuard` proves that the context is current, and the host never dereferences the address.
            match unsafe { result::malloc_sync(capacity) } {
                Err(DriverError(sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY)) => {}
                status => return Ok(build_buffer((capacity, DevicePtr(self.gpu.check_result(status)?)))),
            }
        }
        Ok(None)
    }

    /// Orders `stream` after every call that did not wait, and returns whether one is in flight. `generation` starts at
    /// 0, and records the calls that `stream` already follows.
    pub(super) fn order_stream(&self, stream: Handle, generation: &mut u64) -> Result<bool> {
        let (fence, current_generation) = &mut *lock_mutex(&self.fence);
        let is_outdated = std::mem::replace(generation, *current_generation) != *current_generation;
        Ok(is_outdated && self.gpu.check_result(fence.order_stream(stream))?)
    }

    /// Lets the buffers of the work on `stream` be released before it is complete.
    pub(super) fn record_fence(&self, stream: Handle) -> Result<()> {
        let (fence, generation) = &mut *lock_mutex(&self.fence);
        *generation += 1;
        self.gpu.check_result(fence.order_stream(stream).and_then(|_| fence.record(stream)))
    }

    /// Frees the least recently released buffers beyond the pool's limits, or all idle ones. No operation that has yet
    /// to be submitted may use an idle buffer.
    pub(super) fn free_idle_buffers(&self, _: &ContextGuard, free_all: bool) {
        let max_bytes = if free_all { 0 } else { self.max_idle_bytes };
        let is_within_limits = |idle: &IdleBuffers| {
            idle.total_bytes <= max_bytes && idle.release_indices.len() <= MAX_IDLE_BUFFERS
        };
        let mut idle = lock_mutex(&self.idle);
        if is_within_limits(&idle) {
            return;
        }
        let mut oldest_first: Vec<_> =
            idle.release_indices.iter().map(|(&key, &index)| (index, key)).collect();
        oldest_first.sort_unstable();
        let mut excess_addresses = Vec::new();
        for (_, (capacity, address)) in oldest_first {
            if is_within_limits(&idle) {
                break;
            }
            idle.release_indices.remove(&(capacity, address));
            idle.total_bytes -= capacity;
            excess_addresses.push(address);
        }
        drop(idle);
        let _ = lock_mutex(&self.fence).0.synchronize();
        for address in excess_addresses {
            // SAFETY: an address enters `idle` only when its `Buffer` is dropped, and this one has been removed.
            let _ = unsafe { result::free_sync(address.0) };
        }
    }
}

impl Drop for MemoryPool {
    fn drop(&mut self) {
        if let Ok(guard) = self.gpu.make_current() {
            let _relaxed = RelaxedCaptureGuard::new();
            self.free_idle_buffers(&guard, true);
        }
    }
}

impl Buffer {
    pub(super) fn new(address: DevicePtr, bytes: usize, owner: BufferOwner) -> Self {
        Self { owner, address, bytes }
    }

    pub fn address(&self) -> DevicePtr {
        self.address
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let BufferOwner::Pool { pool, capacity } = &self.owner {
            let idle = &mut *lock_mutex(&pool.idle);
            idle.release_count += 1;
            idle.total_bytes += capacity;
            idle.release_indices.insert((*capacity, self.address), idle.release_count);
        }
    }
}

/// Divides one buffer into consecutive sub-allocations.
#[derive(Default)]
pub(in crate::cuda) struct BumpAllocator {
    pub base: DevicePtr,
    pub used_bytes: usize,
}

impl BumpAllocator {
    pub fn allocate_bytes(&mut self, bytes: usize) -> DevicePtr {
        let start = self.used_bytes.checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX);
        self.used_bytes = start.saturating_add(bytes);
        self.base + start
    }

    pub fn allocate_vector(&mut self, len: usize, dtype: Dtype) -> DevicePtr {
        self.allocate_bytes(count_bytes((len, 1), dtype))
    }
}

//! The number of a kernel's blocks that can be resident at once.

use std::collections::BTreeMap;
use std::sync::Mutex;

use cudarc::driver::sys;

use super::context::{ContextGuard, CudaContext, Handle};
use super::launch_config::BLOCK_THREADS;
use super::lock_mutex;
use crate::error::Result;

/// The count for one SM. A kernel's handle identifies its GPU, and is never reused.
pub(super) fn count_blocks_per_sm(
    gpu: &CudaContext,
    _: &ContextGuard,
    kernel: Handle,
    shared_bytes: usize,
) -> Result<usize> {
    static BLOCK_COUNTS: Mutex<BTreeMap<(usize, usize), usize>> = Mutex::new(BTreeMap::new());
    if let Some(&block_count) = lock_mutex(&BLOCK_COUNTS).get(&(kernel.0, shared_bytes)) {
        return Ok(block_count);
    }
    let mut block_count = 0;
    // SAFETY: the handle is from `get_kernel`, and `block_count` is valid for a write of one integer.
    let status = unsafe {
        sys::cuOccupancyMaxActiveBlocksPerMultiprocessor(
            &mut block_count,
            kernel.as_ptr(),
            BLOCK_THREADS as i32,
            shared_bytes,
        )
    };
    gpu.check_result(status.result())?;
    lock_mutex(&BLOCK_COUNTS).insert((kernel.0, shared_bytes), block_count as usize);
    Ok(block_count as usize)
}

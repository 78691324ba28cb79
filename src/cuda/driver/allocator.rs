//! Scratch memory from a caller's [`DeviceAllocator`], in few requests.

use std::sync::Arc;

use super::context::{CudaContext, Handle};
use super::memory::{ALIGNMENT, Buffer, BufferOwner, DevicePtr, MAX_BUFFER_BYTES};
use crate::backend::DeviceAllocator;
use crate::error::Result;

/// Smaller buffers share a block. Each further block of a call is twice as large, up to the maximum.
const MIN_SHARED_BLOCK_BYTES: usize = 1 << 20;
const MAX_SHARED_BLOCK_BYTES: usize = 32 << 20;

/// One allocation, which is freed with the last of its buffers.
pub(super) struct ExternalBlock {
    allocator: Arc<dyn DeviceAllocator>,
    stream: Handle,
    address: DevicePtr,
    bytes: usize,
}

impl Drop for ExternalBlock {
    fn drop(&mut self) {
        self.allocator.free(self.address.0, self.bytes, self.stream.0);
    }
}

/// Serves one call. No lock may be held while it runs or while a buffer is dropped: the allocator may need Python's GIL.
pub(super) struct ExternalScratch<'a> {
    allocator: &'a Arc<dyn DeviceAllocator>,
    stream: Handle,
    /// The block that small buffers share, and its used bytes.
    shared_block: Option<(Arc<ExternalBlock>, usize)>,
}

impl<'a> ExternalScratch<'a> {
    pub fn new(allocator: &'a Arc<dyn DeviceAllocator>, stream: Handle) -> Self {
        Self { allocator, stream, shared_block: None }
    }

    /// Returns an uninitialised buffer, or `None` if the allocator is out of memory.
    pub fn acquire_buffer(&mut self, gpu: &CudaContext, bytes: usize) -> Result<Option<Buffer>> {
        if bytes > MAX_BUFFER_BYTES {
            return Ok(None);
        }
        let padded_bytes = bytes.max(1).next_multiple_of(ALIGNMENT);
        let build_buffer = |block: Arc<ExternalBlock>, offset| {
            Buffer::new(block.address + offset, bytes, BufferOwner::External { _block: block })
        };
        let mut block_bytes = MIN_SHARED_BLOCK_BYTES;
        if let Some((block, used_bytes)) = &mut self.shared_block {
            if *used_bytes + padded_bytes <= block.bytes {
                let offset = std::mem::replace(used_bytes, *used_bytes + padded_bytes);
                return Ok(Some(build_buffer(block.clone(), offset)));
            }
            block_bytes = MAX_SHARED_BLOCK_BYTES.min(2 * block.bytes);
        }
        if padded_bytes < block_bytes
            && let Some(block) = self.allocate_block(gpu, block_bytes)?
        {
            self.shared_block = Some((block.clone(), padded_bytes));
            return Ok(Some(build_buffer(block, 0)));
        }
        Ok(self.allocate_block(gpu, padded_bytes)?.map(|block| build_buffer(block, 0)))
    }

    fn allocate_block(&self, gpu: &CudaContext, bytes: usize) -> Result<Option<Arc<ExternalBlock>>> {
        let Some(address) = self.allocator.allocate(bytes, self.stream.0) else { return Ok(None) };
        let (allocator, stream) = (self.allocator.clone(), self.stream);
        let block = ExternalBlock { allocator, stream, address: DevicePtr(address), bytes };
        if address == 0 || !address.is_multiple_of(ALIGNMENT as u64) {
            return Err(gpu.build_error(format!(
                "the allocator returned the address {address:#x}, which is not a nonzero multiple of {ALIGNMENT}"
            )));
        }
        Ok(Some(Arc::new(block)))
    }
}

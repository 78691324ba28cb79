//! Pinned host memory, and the buffer through which a queue uploads its small inputs in one copy.

use cudarc::driver::{DriverError, result, sys};

use super::capture::RelaxedCaptureGuard;
use super::context::{CudaContext, Handle};
use super::fence::Fence;
use super::memory::{Buffer, DevicePtr};
use crate::error::{Error, Result};

/// The alignment of staged and uploaded inputs, which is that of the widest load.
pub(super) const INPUT_ALIGNMENT: usize = 16;

/// Uninitialised pinned memory. No copy may be in flight when it is dropped.
pub(super) struct PinnedBuffer {
    gpu: &'static CudaContext,
    address: Handle,
    bytes: usize,
}

impl PinnedBuffer {
    pub fn new(gpu: &'static CudaContext, bytes: usize) -> Result<Self> {
        // SAFETY: no reference to the uninitialised memory is created.
        match unsafe { result::malloc_host(bytes, 0) } {
            Err(DriverError(sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY)) => {
                Err(Error::Allocation { what: "pinned host memory", bytes: bytes as u128 })
            }
            status => Ok(Self { gpu, address: Handle::from_ptr(gpu.check_result(status)?), bytes }),
        }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn get_pointer(&self, offset: usize) -> *mut u8 {
        self.address.as_ptr::<u8>().wrapping_add(offset)
    }

    /// With unified addressing, the device accesses pinned memory at its host address.
    pub fn get_device_address(&self) -> DevicePtr {
        DevicePtr(self.address.0 as u64)
    }

    pub fn write_bytes(&mut self, offset: usize, bytes: &[u8]) {
        assert!(offset + bytes.len() <= self.bytes);
        // SAFETY: the assertion keeps the range inside the allocation.
        unsafe { self.get_pointer(offset).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    }
}

impl Drop for PinnedBuffer {
    fn drop(&mut self) {
        let Ok(_guards) = self.gpu.make_current().map(|guard| (guard, RelaxedCaptureGuard::new())) else {
            return;
        };
        // SAFETY: the buffer owns the allocation.
        let _ = unsafe { result::free_host(self.address.as_ptr()) };
    }
}

/// A device buffer, and a window of pinned memory that mirrors it. Both begin with a header.
///
/// Every call stages from the start of the device buffer, so repeated work has the same addresses. After a call that
/// does not wait, the window advances past the bytes that its copy will read.
pub(super) struct UploadStaging {
    device: Buffer,
    pinned: PinnedBuffer,
    /// Replaces `pinned` once half of that is in flight. The fence follows the last copy from it.
    spare: Option<PinnedBuffer>,
    spare_fence: Fence,
    header_bytes: usize,
    window_start: usize,
    /// The filled prefix of the window, and the prefix of that whose upload has been enqueued.
    staged_bytes: usize,
    uploaded_bytes: usize,
}

impl UploadStaging {
    pub fn new(gpu: &'static CudaContext, device: Buffer, header_bytes: usize) -> Result<Self> {
        Ok(Self {
            pinned: PinnedBuffer::new(gpu, device.bytes())?,
            device,
            spare: None,
            spare_fence: Fence::default(),
            header_bytes,
            window_start: 0,
            staged_bytes: header_bytes,
            uploaded_bytes: 0,
        })
    }

    pub fn get_header_address(&self) -> DevicePtr {
        self.device.address()
    }

    pub fn is_header_uploaded(&self) -> bool {
        self.uploaded_bytes > 0
    }

    pub fn has_pending_inputs(&self) -> bool {
        self.staged_bytes > self.uploaded_bytes.max(self.header_bytes)
    }

    /// Returns the device address that `bytes` will have, or `None` if they do not fit.
    pub fn stage_bytes(&mut self, bytes: &[u8]) -> Option<DevicePtr> {
        let offset = self.staged_bytes.next_multiple_of(INPUT_ALIGNMENT);
        (self.window_start + offset + bytes.len() < self.pinned.bytes()).then(|| {
            self.pinned.write_bytes(self.window_start + offset, bytes);
            self.staged_bytes = offset + bytes.len();
            self.device.address() + offset
        })
    }

    /// Enqueues the copy of the bytes staged since the previous one. The window's first copy includes `header`.
    pub fn upload_pending(&mut self, header: &[u8], stream: Handle) -> Result<(), DriverError> {
        if self.uploaded_bytes == 0 {
            self.pinned.write_bytes(self.window_start, header);
        }
        let start = std::mem::replace(&mut self.uploaded_bytes, self.staged_bytes);
        if start == self.staged_bytes {
            return Ok(());
        }
        let (destination, source) =
            (self.device.address() + start, self.pinned.get_pointer(self.window_start + start));
        // SAFETY: `stage_bytes` keeps the range inside both buffers, and writes only after it. The range is reused only
        // after a synchronisation: that before `reset_window`, or that in `advance_window`.
        unsafe {
            sys::cuMemcpyHtoDAsync_v2(
                destination.0,
                source.cast(),
                self.staged_bytes - start,
                stream.as_ptr(),
            )
        }
        .result()
    }

    /// Empties the window. Every copy must be complete.
    pub fn reset_window(&mut self) {
        (self.window_start, self.staged_bytes, self.uploaded_bytes) = (0, self.header_bytes, 0);
    }

    /// Starts an empty window, while `stream` may still read this one. It blocks only if both buffers are in flight.
    pub fn advance_window(&mut self, stream: Handle) -> Result<()> {
        let gpu = self.pinned.gpu;
        let mut next_start = (self.window_start + self.uploaded_bytes).next_multiple_of(INPUT_ALIGNMENT);
        if next_start > self.pinned.bytes() / 2 {
            gpu.check_result(self.spare_fence.synchronize().and_then(|()| self.spare_fence.record(stream)))?;
            let spare = self.spare.take().map_or_else(|| PinnedBuffer::new(gpu, self.pinned.bytes()), Ok)?;
            (self.spare, next_start) = (Some(std::mem::replace(&mut self.pinned, spare)), 0);
        }
        (self.window_start, self.staged_bytes, self.uploaded_bytes) = (next_start, self.header_bytes, 0);
        Ok(())
    }
}

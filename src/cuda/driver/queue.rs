//! A stream, with its pending operations and its staging buffers.
//!
//! Launches are recorded until the host needs a result, or the call ends. Their small inputs are collected in a pinned
//! staging buffer, and uploaded by one copy.

use cudarc::driver::{result, sys};

use super::capture::{RelaxedCaptureGuard, attach_to_graph, build_capture_error};
use super::context::{CudaContext, Handle};
use super::fence::Fence;
use super::graphs::LaunchRecorder;
use super::memory::{Buffer, DevicePtr, MemoryPool};
use super::staging::{PinnedBuffer, UploadStaging};
use crate::error::Result;

/// The capacity for small inputs between two synchronisations. Larger inputs are copied one by one.
pub(super) const UPLOAD_STAGING_BYTES: usize = 4 << 20;
/// The capacity for a captured call, whose graph keeps the buffer.
pub(super) const CAPTURE_STAGING_BYTES: usize = 64 << 10;
/// The size range of the pinned buffer for downloads, which grows on demand. A download that does not fit goes directly
/// to the caller's memory, which blocks the host.
const MIN_READBACK_BYTES: usize = 256 << 10;
const MAX_READBACK_BYTES: usize = 64 << 20;

mirror_struct! {
    pub(in crate::cuda) struct ErrorFlags { non_finite: u64, inverted_zero_prior_row: u64 }
}

impl ErrorFlags {
    pub fn is_finite(self) -> bool {
        self.non_finite == 0
    }

    pub fn get_zero_prior_row(self) -> Option<usize> {
        (self.inverted_zero_prior_row != 0).then_some(!self.inverted_zero_prior_row as usize)
    }
}

/// The header of the upload staging buffer: the flags of all deferred calls, and those of the current other call.
type FlagsHeader = [ErrorFlags; 2];

/// Its methods require the GPU's context to be current.
pub(in crate::cuda) struct Queue {
    gpu: &'static CudaContext,
    /// The active stream: a caller's, or `own_stream`.
    stream: Handle,
    own_stream: Option<Handle>,
    staging: UploadStaging,
    readback: Option<PinnedBuffer>,
    /// Set if the queue serves one captured call: the sources of its large uploads, which every replay reads.
    captured_inputs: Option<Vec<PinnedBuffer>>,
    /// Follows the last call that did not wait, whose kernels read the staging buffer.
    fence: Fence,
    /// Whether the stream has received work that neither a synchronisation nor `fence` has followed.
    is_busy: bool,
    /// Whether a kernel has received the address of the deferred calls' flags, and of the current call's.
    uses_deferred_flags: bool,
    uses_call_flags: bool,
    pub(super) launches: LaunchRecorder,
    /// The flags of deferred calls, as of the last [`Self::finish_call`].
    pub deferred_flags: ErrorFlags,
}

impl Queue {
    pub(super) fn new(gpu: &'static CudaContext, upload_staging: Buffer, is_capturing: bool) -> Result<Self> {
        Ok(Self {
            gpu,
            stream: Handle(0),
            own_stream: None,
            staging: UploadStaging::new(gpu, upload_staging, size_of::<FlagsHeader>())?,
            readback: None,
            captured_inputs: is_capturing.then(Vec::new),
            fence: Fence::default(),
            is_busy: false,
            uses_deferred_flags: false,
            uses_call_flags: false,
            launches: LaunchRecorder::default(),
            deferred_flags: ErrorFlags::default(),
        })
    }

    /// Whether `stream`, or the queue's own for `None`, was the last one that it used.
    pub(super) fn is_bound_to(&self, stream: Option<Handle>) -> bool {
        stream.or(self.own_stream).is_some_and(|stream| stream.0 == self.stream.0)
    }

    pub(super) fn is_idle(&mut self) -> bool {
        self.fence.is_complete()
    }

    /// Selects the stream, and orders it after the queue's work in flight.
    ///
    /// Only a backend with a private stream has pending operations between calls, and its stream never changes.
    pub(super) fn bind_stream(&mut self, stream: Option<Handle>) -> Result<()> {
        self.stream = match stream.or(self.own_stream) {
            Some(stream) => stream,
            None => {
                let status = result::stream::create(result::stream::StreamKind::NonBlocking);
                *self.own_stream.insert(Handle::from_ptr(self.gpu.check_result(status)?))
            }
        };
        self.is_busy |= self.gpu.check_result(self.fence.order_stream(self.stream))?;
        Ok(())
    }

    /// See [`MemoryPool::order_stream`].
    pub(super) fn order_after_pool(&mut self, pool: &MemoryPool, generation: &mut u64) -> Result<()> {
        self.is_busy |= pool.order_stream(self.stream, generation)?;
        Ok(())
    }

    pub(super) fn mark_busy(&mut self) {
        self.is_busy = true;
    }

    pub(super) fn is_capturing(&self) -> bool {
        self.captured_inputs.is_some()
    }

    pub(super) fn get_error_flags(&mut self, deferred: bool) -> DevicePtr {
        *(if deferred { &mut self.uses_deferred_flags } else { &mut self.uses_call_flags }) = true;
        self.staging.get_header_address() + if deferred { 0 } else { size_of::<ErrorFlags>() }
    }

    /// Stages `bytes` until the call finishes. Returns `None` if they do not fit.
    pub(super) fn stage_bytes(&mut self, bytes: &[u8]) -> Option<DevicePtr> {
        self.staging.stage_bytes(bytes)
    }

    /// Copies to `offset` in `buffer` after all pending operations, without synchronising. `bytes` have been read when
    /// it returns.
    pub(super) fn copy_to_device(&mut self, buffer: &Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        let destination = buffer.address() + offset;
        if bytes.is_empty() {
            return Ok(());
        }
        if let Some(source) = self.stage_bytes(bytes) {
            match offset {
                0 => self.launches.push_copy(destination, source, bytes.len()),
                _ => self.launches.merge_copy(destination, source, bytes.len()),
            }
            return Ok(());
        }
        if let Some(inputs) = &mut self.captured_inputs {
            let source = inputs.push_mut(PinnedBuffer::new(self.gpu, bytes.len())?);
            source.write_bytes(0, bytes);
            self.launches.push_copy(destination, source.get_device_address(), bytes.len());
            return Ok(());
        }
        self.submit_pending()?;
        self.is_busy = true;
        let copy_pageable = |offset: usize, source: &[u8]| {
            // SAFETY: `is_pageable` holds for `source`, so the driver has read it when the call returns.
            let status =
                unsafe { result::memcpy_htod_async((destination + offset).0, source, self.stream.as_ptr()) };
            self.gpu.check_result(status)
        };
        if is_pageable(bytes) {
            return copy_pageable(0, bytes);
        }
        let mut chunks = bytes.chunks(UPLOAD_STAGING_BYTES).enumerate();
        chunks.try_for_each(|(index, chunk)| copy_pageable(index * UPLOAD_STAGING_BYTES, &Vec::from(chunk)))
    }

    /// Copies each `(source, out)` after all pending operations, and synchronises once.
    pub(super) fn copy_to_host(&mut self, copies: &mut [(DevicePtr, &mut [u8])]) -> Result<()> {
        self.check_may_synchronize()?;
        let mut readback_bytes = 0;
        let mut reserve_readback = |bytes: usize| {
            let offset = readback_bytes;
            (offset + bytes <= MAX_READBACK_BYTES).then(|| readback_bytes += bytes).map(|()| offset)
        };
        let offsets: Vec<_> = copies.iter().map(|(_, out)| reserve_readback(out.len())).collect();
        if self.readback.as_ref().is_none_or(|readback| readback.bytes() < readback_bytes) {
            let bytes = readback_bytes.next_power_of_two().max(MIN_READBACK_BYTES);
            self.readback = Some(PinnedBuffer::new(self.gpu, bytes)?);
        }
        let readback = self.readback.as_ref().expect("it is allocated above").get_pointer(0);
        self.submit_pending()?;
        let copy_status = copies.iter_mut().zip(&offsets).try_for_each(|((source, out), offset)| {
            if out.is_empty() {
                return Ok(());
            }
            let destination = offset.map_or(out.as_mut_ptr(), |offset| readback.wrapping_add(offset));
            // SAFETY: `reserve_readback` gave an offset only to a range inside the pinned buffer, and both destinations
            // outlive `synchronize_stream` below, which also runs after a failure.
            unsafe {
                sys::cuMemcpyDtoHAsync_v2(destination.cast(), source.0, out.len(), self.stream.as_ptr())
            }
            .result()
        });
        self.gpu.check_result(copy_status).and(self.synchronize_stream())?;
        for ((_, out), offset) in copies.iter_mut().zip(offsets) {
            if let Some(offset) = offset {
                // SAFETY: the synchronised copy has initialised these `out.len()` bytes.
                out.copy_from_slice(unsafe { std::slice::from_raw_parts(readback.add(offset), out.len()) });
            }
        }
        Ok(())
    }

    /// Submits the pending operations, and waits for the stream.
    pub(super) fn synchronize(&mut self) -> Result<()> {
        self.check_may_synchronize()?;
        self.submit_pending()?;
        if self.is_busy { self.synchronize_stream() } else { Ok(()) }
    }

    fn check_may_synchronize(&self) -> Result<()> {
        if self.is_capturing() { Err(build_capture_error(self.gpu)) } else { Ok(()) }
    }

    fn synchronize_stream(&mut self) -> Result<()> {
        self.is_busy = false;
        // SAFETY: the queue owns the stream, or the safety contract of `Device::on_stream` keeps it valid.
        self.gpu.check_result(unsafe { result::stream::synchronize(self.stream.as_ptr()) })
    }

    /// Downloads `outputs` and the flags with one synchronisation, empties the upload staging buffer, and returns the
    /// flags of the current call.
    pub(super) fn finish_call(&mut self, outputs: Vec<(DevicePtr, &mut [u8])>) -> Result<ErrorFlags> {
        self.check_may_synchronize()?;
        let mut flags: FlagsHeader = [self.deferred_flags, ErrorFlags::default()];
        let status = self.submit_pending().and_then(|()| {
            let mut copies = outputs;
            if self.uses_flags() && self.staging.is_header_uploaded() {
                copies.insert(0, (self.staging.get_header_address(), bytemuck::bytes_of_mut(&mut flags)));
            }
            if copies.is_empty() { Ok(()) } else { self.copy_to_host(&mut copies) }
        });
        // After a failure, an upload from the pinned memory may still be in flight.
        let sync_status = self.synchronize();
        self.staging.reset_window();
        (self.uses_deferred_flags, self.uses_call_flags, self.deferred_flags) = (false, false, flags[0]);
        status.and(sync_status).map(|()| flags[1])
    }

    /// Submits the pending operations, and discards the flags of the current call. The fence of `pool`, if there is
    /// one, then follows them.
    pub(super) fn finish_without_waiting(&mut self, pool: Option<&MemoryPool>) -> Result<()> {
        // The deferred calls' flags are on the device, so the window stays until `finish_call` has read them.
        let keeps_window = self.uses_deferred_flags;
        if keeps_window && self.uses_call_flags {
            let address = self.get_error_flags(false);
            self.launches.push_fill(address, size_of::<ErrorFlags>());
        }
        self.submit_pending()?;
        pool.map_or(Ok(()), |pool| pool.record_fence(self.stream))?;
        self.gpu.check_result(self.fence.record(self.stream))?;
        if !keeps_window {
            self.staging.advance_window(self.stream)?;
        }
        (self.is_busy, self.uses_call_flags) = (false, false);
        Ok(())
    }

    /// Submits the pending operations to the capture, whose graph then owns the queue and its memory pool.
    pub(super) fn finish_capture(mut self) -> Result<()> {
        let (gpu, status) = (self.gpu, self.submit_pending());
        self.is_busy = false;
        status.and(gpu.check_result(attach_to_graph(self.stream, self)))
    }

    fn uses_flags(&self) -> bool {
        self.uses_deferred_flags || self.uses_call_flags
    }

    fn submit_pending(&mut self) -> Result<()> {
        let mut status = Ok(());
        if self.staging.has_pending_inputs() || (self.uses_flags() && !self.launches.is_empty()) {
            let header: FlagsHeader = [self.deferred_flags, ErrorFlags::default()];
            self.is_busy = true;
            status = self.staging.upload_pending(bytemuck::bytes_of(&header), self.stream);
        }
        if !self.launches.is_empty() {
            // A captured call has a new queue and submits once, so it never launches a cached graph.
            self.is_busy = true;
            status = status.and_then(|()| self.launches.submit_pending(self.stream));
            self.launches.clear();
        }
        self.gpu.check_result(status)
    }
}

/// Whether `bytes` are unknown to the driver. It reads pinned and managed memory only when a copy runs.
fn is_pageable(bytes: &[u8]) -> bool {
    let (mut attribute, mut memory_type) = (sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 0u32);
    let (mut output, address) = ((&raw mut memory_type).cast(), bytes.as_ptr().addr() as u64);
    // SAFETY: there is one attribute, and one output of its type.
    let status = unsafe { sys::cuPointerGetAttributes(1, &mut attribute, &mut output, address) };
    status == sys::CUresult::CUDA_SUCCESS && memory_type == 0
}

impl Drop for Queue {
    fn drop(&mut self) {
        let Ok(_guards) = self.gpu.make_current().map(|guard| (guard, RelaxedCaptureGuard::new())) else {
            return;
        };
        self.launches.clear_graph_cache();
        // A queue that is not busy may have outlived the last caller's stream.
        if self.is_busy {
            let _ = self.synchronize_stream();
        }
        let _ = self.fence.synchronize();
        if let Some(stream) = self.own_stream {
            // SAFETY: the queue owns the stream.
            let _ = unsafe { result::stream::destroy(stream.as_ptr()) };
        }
    }
}

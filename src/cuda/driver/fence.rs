//! An event after the work for which the host has not waited.

use cudarc::driver::{DriverError, result, sys};

use super::context::Handle;

/// Its methods require the GPU's context to be current.
#[derive(Default)]
pub(super) struct Fence {
    /// Created by the first [`Self::record`].
    event: Option<Handle>,
    /// Cleared once the event is known to be complete.
    is_pending: bool,
}

impl Fence {
    /// Moves the fence to the end of `stream`, which must be ordered after its previous position.
    pub fn record(&mut self, stream: Handle) -> Result<(), DriverError> {
        let event = match self.event {
            Some(event) => event,
            None => Handle::from_ptr(result::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)?),
        };
        (self.event, self.is_pending) = (Some(event), true);
        // SAFETY: the fence owns the event, and a `Queue` passes only its valid stream.
        unsafe { result::event::record(event.as_ptr(), stream.as_ptr()) }
    }

    /// The event, unless the work before it is complete. It does not block.
    fn get_pending_event(&mut self) -> Option<Handle> {
        let event = self.event.filter(|_| self.is_pending)?;
        // SAFETY: the fence owns the event.
        self.is_pending = unsafe { sys::cuEventQuery(event.as_ptr()) } != sys::CUresult::CUDA_SUCCESS;
        self.is_pending.then_some(event)
    }

    pub fn is_complete(&mut self) -> bool {
        self.get_pending_event().is_none()
    }

    /// Orders later work on `stream` after the fence, without blocking. Returns whether the fence was pending.
    pub fn order_stream(&mut self, stream: Handle) -> Result<bool, DriverError> {
        let Some(event) = self.get_pending_event() else { return Ok(false) };
        // SAFETY: the fence owns the event, and a `Queue` passes only its valid stream.
        unsafe { sys::cuStreamWaitEvent(stream.as_ptr(), event.as_ptr(), 0) }.result().map(|()| true)
    }

    /// Blocks until the work before the fence is complete.
    pub fn synchronize(&mut self) -> Result<(), DriverError> {
        // SAFETY: the fence owns the event.
        self.get_pending_event()
            .map_or(Ok(()), |event| unsafe { sys::cuEventSynchronize(event.as_ptr()) }.result())
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        if let Some(event) = self.event {
            // SAFETY: the fence owns the event, and the driver defers the release of one that is pending.
            let _ = unsafe { result::event::destroy(event.as_ptr()) };
        }
    }
}

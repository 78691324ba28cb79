//! Calls on a stream that the caller is capturing into a graph.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ptr::null_mut;

use cudarc::driver::DriverError;
use cudarc::driver::sys::{self, CUstreamCaptureMode, CUstreamCaptureStatus};

use super::context::{CudaContext, Handle};
use crate::error::{Error, Result};

/// The first driver with `cuStreamGetCaptureInfo_v3`.
const MIN_DRIVER_VERSION: i32 = 12030;

/// While this lives, this thread may allocate memory and query events without invalidating a capture. Even another
/// thread's capture would otherwise prohibit those calls.
pub(super) struct RelaxedCaptureGuard(CUstreamCaptureMode, PhantomData<*const ()>);

impl RelaxedCaptureGuard {
    pub fn new() -> Self {
        let mut guard = Self(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED, PhantomData);
        guard.exchange_mode();
        guard
    }

    fn exchange_mode(&mut self) {
        // SAFETY: the pointer is to a valid mode, which the driver replaces with another.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut self.0) };
    }
}

impl Drop for RelaxedCaptureGuard {
    fn drop(&mut self) {
        self.exchange_mode();
    }
}

/// Whether `stream` is being captured. Fails if it is, and the driver is too old for [`attach_to_graph`].
pub(in crate::cuda) fn is_capturing(gpu: &CudaContext, stream: Handle) -> Result<bool> {
    let (mut status, mut version) = (CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE, 0);
    // SAFETY: the safety contract of `Device::on_stream` keeps the stream valid.
    gpu.check_result(unsafe { sys::cuStreamIsCapturing(stream.as_ptr(), &mut status) }.result())?;
    match status {
        CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE => return Ok(false),
        CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE => {}
        _ => return Err(gpu.build_error("an earlier error has invalidated the stream's capture".into())),
    }
    // SAFETY: `version` is valid for a write of one integer.
    gpu.check_result(unsafe { sys::cuDriverGetVersion(&mut version) }.result())?;
    if version < MIN_DRIVER_VERSION {
        return Err(gpu.build_error("stream capture requires a driver for CUDA 12.3 or later".into()));
    }
    Ok(true)
}

pub(super) fn build_capture_error(gpu: &CudaContext) -> Error {
    gpu.build_error(
        "this call must synchronise with the GPU, which is not permitted during stream capture; \
         make the call outside the capture"
            .into(),
    )
}

/// Drops `resources` once the graph that `stream` is captured into, and every copy and launch of it, have ended. On
/// failure they are leaked, because the graph may use them.
pub(super) fn attach_to_graph<T: Send + 'static>(stream: Handle, resources: T) -> Result<(), DriverError> {
    /// A user object's destructor must not call the driver, so another thread drops the resources.
    extern "C" fn release_resources<T: Send + 'static>(resources: *mut c_void) {
        let resources = Handle::from_ptr(resources);
        // SAFETY: the pointer is from `Box::into_raw`, and the driver calls a destructor once.
        let release = move || drop(unsafe { Box::from_raw(resources.as_ptr::<T>()) });
        let _ = std::thread::Builder::new().spawn(release);
    }

    let resources = Box::into_raw(Box::new(resources)).cast();
    let (mut status, mut graph, mut object) =
        (CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE, null_mut(), null_mut());
    let object_flags = sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
    let move_reference = sys::CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE as u32;
    // SAFETY: `is_capturing` has checked the driver's version. The null outputs are optional, and each handle is used
    // only after `?` has checked the call that wrote it.
    unsafe {
        sys::cuStreamGetCaptureInfo_v3(
            stream.as_ptr(),
            &mut status,
            null_mut(),
            &mut graph,
            null_mut(),
            null_mut(),
            null_mut(),
        )
        .result()?;
        sys::cuUserObjectCreate(&mut object, resources, Some(release_resources::<T>), 1, object_flags)
            .result()?;
        sys::cuGraphRetainUserObject(graph, object, 1, move_reference).result()
    }
}

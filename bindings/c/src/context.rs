//! The execution context: a device and a cancellation callback.

use std::ffi::{c_char, c_void};
use std::ops::ControlFlow;

use wasserkern::{Device, Observer, Progress, Result, Runtime};

use crate::data::{parse_or_default, require_non_null};
use crate::status::{catch_errors, wk_status};

/// A device and its scratch memory. It is safe to use from several threads concurrently.
pub struct wk_context {
    pub(crate) device: Device,
    cancel: wk_cancel,
    argument: *mut c_void,
}

/// The cancellation callback, polled from any thread during long calls. Returning true ends the call with
/// `WK_CANCELLED`.
pub type wk_cancel = Option<unsafe extern "C" fn(argument: *mut c_void) -> bool>;

// SAFETY: `argument` is only passed to `cancel`, which the caller guarantees to be callable from any thread.
unsafe impl Sync for wk_context {}

impl Observer for wk_context {
    fn observe(&self, _: Progress) -> ControlFlow<()> {
        // SAFETY: the caller passed `cancel` and `argument` together to `wk_context_new`.
        let is_cancelled = self.cancel.is_some_and(|cancel| unsafe { cancel(self.argument) });
        if is_cancelled { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}

pub fn create_runtime(context: Option<&wk_context>) -> Result<Runtime<'_>> {
    require_non_null("context", context).map(|context| Runtime::new(context.device.clone()).observer(context))
}

/// Creates a context on `device`: "cpu" (or null), "cuda", "cuda:N", "cpu:avx512", "cpu:avx2", "cpu:portable" or
/// "reference". `cancel` may be null; it is called with `argument`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wk_context_new(
    device: *const c_char,
    cancel: wk_cancel,
    argument: *mut c_void,
    context: Option<&mut *mut wk_context>,
) -> wk_status {
    catch_errors(|| {
        let out = require_non_null("context", context)?;
        *out = std::ptr::null_mut();
        // SAFETY: the caller upholds the crate's pointer contract.
        let device = unsafe { parse_or_default(device) }?;
        *out = Box::into_raw(Box::new(wk_context { device, cancel, argument }));
        Ok(())
    })
}

/// Creates a context that shares the GPU, the scratch memory and the callback of `parent`, and enqueues its work on
/// `stream`: a `cudaStream_t` or `CUstream` of the GPU's primary context, which must outlive it. Null is the default
/// stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wk_context_new_on_stream(
    parent: Option<&wk_context>,
    stream: *mut c_void,
    context: Option<&mut *mut wk_context>,
) -> wk_status {
    catch_errors(|| {
        let out = require_non_null("context", context)?;
        *out = std::ptr::null_mut();
        let parent = require_non_null("parent", parent)?;
        // SAFETY: the caller guarantees the stream's context and lifetime.
        let device = unsafe { parent.device.on_stream(stream.expose_provenance()) }?;
        *out = Box::into_raw(Box::new(wk_context { device, ..*parent }));
        Ok(())
    })
}

/// Frees `context`, which no call may be using. Null is ignored.
#[unsafe(no_mangle)]
pub extern "C" fn wk_context_free(context: Option<Box<wk_context>>) {
    catch_errors(|| {
        drop(context);
        Ok(())
    });
}

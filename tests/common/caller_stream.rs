//! Another library's use of the CUDA driver: its stream, its memory and its graphs. Include this file with `#[path]`.

#![allow(dead_code, reason = "each suite uses only some of the methods")]

use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUstreamCaptureMode};
use cudarc::driver::{DriverError, result};

/// A stream of a GPU that the library has opened. Its memory and its handle live until the process exits.
#[derive(Clone, Copy)]
pub struct CallerStream {
    ordinal: i32,
    pub handle: usize,
}

/// An executable graph, whose template has been destroyed.
pub struct CallerGraph(sys::CUgraphExec);

impl CallerStream {
    pub fn get_default(ordinal: i32) -> Self {
        Self { ordinal, handle: 0 }
    }

    pub fn create(ordinal: i32) -> Self {
        let create_stream = |_| result::stream::create(result::stream::StreamKind::NonBlocking);
        Self { ordinal, handle: Self::get_default(ordinal).call_driver(create_stream).expose_provenance() }
    }

    /// Runs `body` in the primary context, and in relaxed capture mode, so that it invalidates no other test's capture.
    pub fn call_driver<T>(self, body: impl FnOnce(sys::CUstream) -> Result<T, DriverError>) -> T {
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the context is from the driver, and every pointer is to a local variable.
        unsafe {
            let context = result::primary_ctx::retain(result::device::get(self.ordinal).unwrap()).unwrap();
            sys::cuCtxPushCurrent_v2(context).result().unwrap();
            sys::cuThreadExchangeStreamCaptureMode(&mut mode).result().unwrap();
            let output = body(std::ptr::with_exposed_provenance_mut(self.handle));
            sys::cuThreadExchangeStreamCaptureMode(&mut mode).result().unwrap();
            sys::cuCtxPopCurrent_v2(&mut null_mut()).result().unwrap();
            output.unwrap()
        }
    }

    pub fn allocate_bytes(self, bytes: usize) -> u64 {
        // SAFETY: the host never dereferences the address.
        self.call_driver(|_| unsafe { result::malloc_sync(bytes) })
    }

    /// Enqueues the copy, without synchronising.
    pub fn write_values(self, address: u64, values: &[f32]) {
        // SAFETY: the driver has read pageable memory when the call returns.
        self.call_driver(|stream| unsafe { result::memcpy_htod_async(address, values, stream) });
    }

    pub fn upload_values(self, values: &[f32]) -> u64 {
        let address = self.allocate_bytes(size_of_val(values));
        self.write_values(address, values);
        address
    }

    pub fn download_values(self, address: u64, len: usize) -> Vec<f32> {
        let mut values = vec![0.0; len];
        // SAFETY: `values` outlives the synchronisation.
        self.call_driver(|stream| unsafe {
            result::memcpy_dtoh_async(&mut values, address, stream)?;
            result::stream::synchronize(stream)
        });
        values
    }

    /// Captures `body` in global mode, as `torch.cuda.graph` does. Panics if that invalidates the capture.
    pub fn capture_graph(self, body: impl FnOnce()) -> CallerGraph {
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
        // SAFETY: the stream is valid.
        self.call_driver(|stream| unsafe { sys::cuStreamBeginCapture_v2(stream, mode) }.result());
        body();
        let (mut graph, mut executable) = (null_mut(), null_mut());
        // SAFETY: each handle is used only after `?` has checked the call that wrote it.
        self.call_driver(|stream| unsafe {
            sys::cuStreamEndCapture(stream, &mut graph).result()?;
            sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0).result()?;
            result::graph::destroy(graph)
        });
        CallerGraph(executable)
    }

    pub fn launch_graph(self, graph: &CallerGraph) {
        // SAFETY: only `drop` destroys the graph.
        self.call_driver(|stream| unsafe { result::graph::launch(graph.0, stream) });
    }
}

impl Drop for CallerGraph {
    fn drop(&mut self) {
        // SAFETY: this is the only copy of the handle, and the driver completes launches in flight.
        CallerStream::get_default(0).call_driver(|_| unsafe { result::graph::exec_destroy(self.0) });
    }
}

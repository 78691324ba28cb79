//! Pending launches, fills and copies, and CUDA graphs of the launch sequences that repeat.
//!
//! Per-iteration parameters are written to the queue's staging buffer, not passed as kernel arguments. Successive
//! launch sequences are therefore byte-identical, and can be replayed as one graph. The cache key is the whole sequence
//! with its arguments, so a graph is never stale.

use std::collections::HashMap;
use std::ffi::c_void;
use std::ptr::{null, null_mut};

use cudarc::driver::{DriverError, result, sys};

use super::context::Handle;
use super::launch_config::{BLOCK_THREADS, LaunchConfig};
use super::memory::DevicePtr;
use super::staging::INPUT_ALIGNMENT;

/// A sequence becomes a graph after this many direct submissions, so that one-off work pays for no instantiation.
const GRAPH_CAPTURE_THRESHOLD: u32 = 3;
/// Shorter sequences are always launched directly: a graph would save at most one driver call.
const MIN_GRAPH_OPERATIONS: usize = 3;
/// Bounds the memory of the cache, which is cleared when it is full.
const MAX_CACHED_SEQUENCES: usize = 256;
/// The 4 KiB that a kernel's parameters may occupy.
const MAX_ARG_WORDS: usize = 512;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct KernelLaunch {
    kernel: usize,
    grid: [u32; 3],
    shared_bytes: u32,
    is_cooperative: bool,
    /// The start and the end of this launch's words in the sequence's `args`.
    arg_range: [usize; 2],
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Operation {
    Launch(KernelLaunch),
    FillZeros { destination: DevicePtr, bytes: usize },
    Copy { destination: DevicePtr, source: DevicePtr, bytes: usize },
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
struct LaunchSequence {
    operations: Vec<Operation>,
    args: Vec<u64>,
}

enum GraphCacheEntry {
    RepeatCount(u32),
    Graph(Handle),
}

/// Its methods require the GPU's context to be current.
#[derive(Default)]
pub(super) struct LaunchRecorder {
    pending: LaunchSequence,
    graph_cache: HashMap<LaunchSequence, GraphCacheEntry>,
}

impl LaunchRecorder {
    pub fn push_launch(&mut self, kernel: Handle, config: LaunchConfig, args: &[u64]) {
        let start = self.pending.args.len();
        self.pending.args.extend(args);
        self.pending.operations.push(Operation::Launch(KernelLaunch {
            kernel: kernel.0,
            grid: config.grid.map(|count| count as u32),
            shared_bytes: config.shared_bytes as u32,
            is_cooperative: config.is_cooperative,
            arg_range: [start, start + args.len()],
        }));
    }

    pub fn push_fill(&mut self, destination: DevicePtr, bytes: usize) {
        self.pending.operations.push(Operation::FillZeros { destination, bytes });
    }

    pub fn push_copy(&mut self, destination: DevicePtr, source: DevicePtr, bytes: usize) {
        self.pending.operations.push(Operation::Copy { destination, source, bytes });
    }

    /// As [`Self::push_copy`], but extends the previous copy if both ranges follow it after alignment. Neither range may
    /// start an allocation, because a copy must stay inside one.
    pub fn merge_copy(&mut self, destination: DevicePtr, source: DevicePtr, bytes: usize) {
        if let Some(Operation::Copy {
            destination: first_destination,
            source: first_source,
            bytes: total_bytes,
        }) = self.pending.operations.last_mut()
            && let offset = total_bytes.next_multiple_of(INPUT_ALIGNMENT)
            && (*first_destination + offset, *first_source + offset) == (destination, source)
        {
            *total_bytes = offset + bytes;
        } else {
            self.push_copy(destination, source, bytes);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.pending.operations.is_empty()
    }

    pub fn clear(&mut self) {
        self.pending.operations.clear();
        self.pending.args.clear();
    }

    pub fn submit_pending(&mut self, stream: Handle) -> Result<(), DriverError> {
        match self.find_graph() {
            // SAFETY: `find_graph` returns only graphs that `graph_cache` owns, and nothing has cleared it since.
            Some(graph) => unsafe { result::graph::launch(graph.as_ptr(), stream.as_ptr()) },
            None => self.pending.enqueue_operations(stream),
        }
    }

    /// Counts the pending sequence, and returns its graph from the threshold on. If instantiation fails, the count
    /// restarts.
    fn find_graph(&mut self) -> Option<Handle> {
        if self.pending.operations.len() < MIN_GRAPH_OPERATIONS {
            return None;
        }
        match self.graph_cache.get_mut(&self.pending) {
            Some(GraphCacheEntry::Graph(graph)) => return Some(*graph),
            Some(entry @ GraphCacheEntry::RepeatCount(GRAPH_CAPTURE_THRESHOLD..)) => {
                let graph = self.pending.instantiate_graph().ok();
                *entry = graph.map_or(GraphCacheEntry::RepeatCount(0), GraphCacheEntry::Graph);
                return graph;
            }
            Some(GraphCacheEntry::RepeatCount(count)) => *count += 1,
            None => {
                if self.graph_cache.len() == MAX_CACHED_SEQUENCES {
                    self.clear_graph_cache();
                }
                self.graph_cache.insert(self.pending.clone(), GraphCacheEntry::RepeatCount(1));
            }
        }
        None
    }

    #[cfg(test)]
    pub fn count_cached_graphs(&self) -> usize {
        self.graph_cache.values().filter(|entry| matches!(entry, GraphCacheEntry::Graph(_))).count()
    }

    pub fn clear_graph_cache(&mut self) {
        for (_, entry) in self.graph_cache.drain() {
            if let GraphCacheEntry::Graph(graph) = entry {
                // SAFETY: `drain` removed the only copy of the handle, and the driver completes launches in flight.
                let _ = unsafe { result::graph::exec_destroy(graph.as_ptr()) };
            }
        }
    }
}

impl LaunchSequence {
    /// Calls `visit` with the launch's parameters, whose pointers are valid only during that call.
    fn with_kernel_params(
        &self,
        launch: KernelLaunch,
        visit: impl FnOnce(&sys::CUDA_KERNEL_NODE_PARAMS) -> sys::CUresult,
    ) -> sys::CUresult {
        let args = &self.args[launch.arg_range[0]..launch.arg_range[1]];
        let params = sys::CUDA_KERNEL_NODE_PARAMS {
            func: Handle(launch.kernel).as_ptr(),
            gridDimX: launch.grid[0],
            gridDimY: launch.grid[1],
            gridDimZ: launch.grid[2],
            blockDimX: BLOCK_THREADS as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: launch.shared_bytes,
            kernelParams: null_mut(),
            extra: null_mut(),
            kern: null_mut(),
            ctx: null_mut(),
        };
        if launch.is_cooperative {
            // `kernelParams` has no size, so the padding keeps the driver from reading past the end of the arguments.
            let mut padded_args = [0; MAX_ARG_WORDS];
            padded_args[..args.len()].copy_from_slice(args);
            let mut first_param = padded_args.as_mut_ptr().cast();
            return visit(&sys::CUDA_KERNEL_NODE_PARAMS { kernelParams: &mut first_param, ..params });
        }
        // Passing one buffer with its size keeps the driver from reading past the end of the arguments.
        let mut bytes = size_of_val(args);
        let mut extra: [*mut c_void; 5] = [
            Handle(sys::CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT as usize).as_ptr(),
            args.as_ptr().cast_mut().cast(),
            Handle(sys::CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT as usize).as_ptr(),
            (&raw mut bytes).cast(),
            null_mut(),
        ];
        visit(&sys::CUDA_KERNEL_NODE_PARAMS { extra: extra.as_mut_ptr(), ..params })
    }

    fn enqueue_operations(&self, stream: Handle) -> Result<(), DriverError> {
        let stream = stream.as_ptr();
        let enqueue_operation = |operation| match operation {
            Operation::Launch(launch) => self.with_kernel_params(launch, |params| {
                let (kernel, [x, y, z], threads) = (params.func, launch.grid, params.blockDimX);
                let (shared_bytes, args) = (launch.shared_bytes, params.kernelParams);
                // SAFETY: `with_kernel_params` keeps the arguments valid for this call, in which the driver copies
                // them. Kernels access no host memory.
                unsafe {
                    if launch.is_cooperative {
                        sys::cuLaunchCooperativeKernel(
                            kernel,
                            x,
                            y,
                            z,
                            threads,
                            1,
                            1,
                            shared_bytes,
                            stream,
                            args,
                        )
                    } else {
                        sys::cuLaunchKernel(
                            kernel,
                            x,
                            y,
                            z,
                            threads,
                            1,
                            1,
                            shared_bytes,
                            stream,
                            args,
                            params.extra,
                        )
                    }
                }
            }),
            // SAFETY: the destination is device memory, whose range the driver checks.
            Operation::FillZeros { destination, bytes } => unsafe {
                sys::cuMemsetD8Async(destination.0, 0, bytes, stream)
            },
            // SAFETY: the destination is device memory, and the queue owns the source.
            Operation::Copy { destination, source, bytes } => unsafe {
                sys::cuMemcpyAsync(destination.0, source.0, bytes, stream)
            },
        };
        self.operations.iter().try_for_each(|&operation| enqueue_operation(operation).result())
    }

    /// Builds a linear graph node by node. Stream capture would make other libraries' context synchronisations fail.
    fn instantiate_graph(&self) -> Result<Handle, DriverError> {
        let (mut graph, mut executable) = (null_mut(), null_mut());
        // SAFETY: each call writes one local handle. `graph` is used only after `?` has checked its creation, and an
        // executable graph does not depend on its template.
        unsafe {
            sys::cuGraphCreate(&mut graph, 0).result()?;
            let add_node =
                |previous, &operation| self.add_node(Handle::from_ptr(graph), previous, operation).map(Some);
            let status = self
                .operations
                .iter()
                .try_fold(None, add_node)
                .and_then(|_| sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0).result());
            let _ = result::graph::destroy(graph);
            status.map(|()| Handle::from_ptr(executable))
        }
    }

    fn add_node(
        &self,
        graph: Handle,
        previous: Option<Handle>,
        operation: Operation,
    ) -> Result<Handle, DriverError> {
        let (graph, previous): (_, Option<sys::CUgraphNode>) = (graph.as_ptr(), previous.map(Handle::as_ptr));
        let (dependencies, count) =
            previous.as_ref().map_or((null(), 0), |node| (std::ptr::from_ref(node), 1));
        let (mut node, mut context) = (null_mut(), null_mut());
        // SAFETY: `instantiate_graph` passes its graph and a node of it. Each call writes one local handle and copies
        // its inputs, and all-zero bytes are a valid attribute value.
        unsafe {
            sys::cuCtxGetCurrent(&mut context).result()?;
            match operation {
                Operation::Launch(launch) => {
                    let add_kernel = |params: &_| {
                        sys::cuGraphAddKernelNode_v2(&mut node, graph, dependencies, count, params)
                    };
                    self.with_kernel_params(launch, add_kernel).result()?;
                    if launch.is_cooperative {
                        let mut value: sys::CUkernelNodeAttrValue = std::mem::zeroed();
                        value.cooperative = 1;
                        let attribute = sys::CUkernelNodeAttrID::CU_LAUNCH_ATTRIBUTE_COOPERATIVE;
                        sys::cuGraphKernelNodeSetAttribute(node, attribute, &value).result()?;
                    }
                }
                Operation::FillZeros { destination, bytes } => {
                    let params = sys::CUDA_MEMSET_NODE_PARAMS {
                        dst: destination.0,
                        pitch: 0,
                        value: 0,
                        elementSize: 1,
                        width: bytes,
                        height: 1,
                    };
                    sys::cuGraphAddMemsetNode(&mut node, graph, dependencies, count, &params, context)
                        .result()?;
                }
                Operation::Copy { destination, source, bytes } => {
                    let params = describe_copy(destination, source, bytes);
                    sys::cuGraphAddMemcpyNode(&mut node, graph, dependencies, count, &params, context)
                        .result()?;
                }
            }
        }
        Ok(Handle::from_ptr(node))
    }
}

/// A copy within device memory, as one row.
fn describe_copy(destination: DevicePtr, source: DevicePtr, bytes: usize) -> sys::CUDA_MEMCPY3D {
    sys::CUDA_MEMCPY3D {
        srcXInBytes: 0,
        srcY: 0,
        srcZ: 0,
        srcLOD: 0,
        srcMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_DEVICE,
        srcHost: null(),
        srcDevice: source.0,
        srcArray: null_mut(),
        reserved0: null_mut(),
        srcPitch: 0,
        srcHeight: 0,
        dstXInBytes: 0,
        dstY: 0,
        dstZ: 0,
        dstLOD: 0,
        dstMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_DEVICE,
        dstHost: null_mut(),
        dstDevice: destination.0,
        dstArray: null_mut(),
        reserved1: null_mut(),
        dstPitch: 0,
        dstHeight: 0,
        WidthInBytes: bytes,
        Height: 1,
        Depth: 1,
    }
}

//! The state of one backend call: its queue, its scratch memory, and its transfers from and to the host.

use std::ffi::CStr;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;

use super::allocator::ExternalScratch;
use super::capture::{RelaxedCaptureGuard, build_capture_error, is_capturing};
use super::context::ContextGuard;
use super::launch_config::LaunchConfig;
use super::lock_mutex;
use super::memory::{Buffer, BumpAllocator, DevicePtr, MemoryPool, count_bytes};
use super::occupancy::count_blocks_per_sm;
use super::queue::{CAPTURE_STAGING_BYTES, ErrorFlags, Queue, UPLOAD_STAGING_BYTES};
use super::staging::INPUT_ALIGNMENT;
use crate::array::{Dtype, MatrixView, Operand, Output, View, allocate_zeroed, with_output};
use crate::backend::Context;
use crate::cuda::Cuda;
use crate::cuda::matrix::{ElementType, Matrix};
use crate::cuda::mirror::MirrorStruct;
use crate::cuda::modules::Module;
use crate::error::{Error, Result};
use crate::observer::{Progress, notify};

/// After this many uploads, as in a batch, small ones share an arena, which saves a driver allocation for each.
const MAX_SEPARATE_UPLOADS: usize = 8;
const UPLOAD_ARENA_BYTES: usize = 16 << 20;
/// With this many queues in flight on other streams, a call follows one of them instead of creating another.
const MAX_QUEUES_IN_FLIGHT: usize = 8;

#[derive(PartialEq)]
enum CallState {
    Running,
    Deferred,
    /// The call's work is on the stream, and may be incomplete.
    Submitted,
    Synchronized,
}

pub(in crate::cuda) struct LaunchContext<'a> {
    cuda: &'a Cuda,
    context: Context<'a>,
    /// Returned to the backend on drop.
    queue: Option<Queue>,
    /// The backend's pool or, for a captured call, one that its graph will own.
    pool: Arc<MemoryPool>,
    /// See [`MemoryPool::order_stream`].
    pool_generation: u64,
    /// If set, it replaces the pool for all but the queue's own memory.
    external_scratch: Option<ExternalScratch<'a>>,
    live_buffers: Vec<Arc<Buffer>>,
    /// Released scratch memory. Only this queue may reuse it, because earlier launches may not have run yet.
    reusable_buffers: Vec<Arc<Buffer>>,
    /// Each host output, with the device memory in which it is computed.
    host_outputs: Vec<(DevicePtr, &'a mut [u8])>,
    upload_count: usize,
    /// The buffer that small uploads share, and its used bytes.
    upload_arena: Option<(Arc<Buffer>, usize)>,
    state: CallState,
    _relaxed_capture: RelaxedCaptureGuard,
    guard: ContextGuard,
}

impl<'a> LaunchContext<'a> {
    pub fn begin(cuda: &'a Cuda, context: Context<'a>) -> Result<Self> {
        let (guard, relaxed_capture) = (cuda.gpu.make_current()?, RelaxedCaptureGuard::new());
        let is_captured = cuda.stream.map_or(Ok(false), |stream| is_capturing(cuda.gpu, stream))?;
        if is_captured && context.deferred {
            return Err(build_capture_error(cuda.gpu));
        }
        let mut ctx = Self {
            cuda,
            context,
            queue: if is_captured { None } else { take_queue(cuda) },
            pool: if is_captured { cuda.pool.create_private_pool() } else { cuda.pool.clone() },
            pool_generation: 0,
            external_scratch: None,
            live_buffers: Vec::new(),
            reusable_buffers: Vec::new(),
            host_outputs: Vec::new(),
            upload_count: 0,
            upload_arena: None,
            state: CallState::Running,
            _relaxed_capture: relaxed_capture,
            guard,
        };
        let is_new_queue = ctx.queue.is_none();
        if is_new_queue {
            let staging =
                ctx.acquire_buffer(if is_captured { CAPTURE_STAGING_BYTES } else { UPLOAD_STAGING_BYTES })?;
            ctx.queue = Some(Queue::new(cuda.gpu, staging, is_captured)?);
        }
        ctx.queue().bind_stream(cuda.stream)?;
        // This also orders the call after the results of earlier calls, which another queue may have submitted.
        if is_new_queue || cuda.allocator.is_none() {
            ctx.order_after_pool()?;
        }
        ctx.external_scratch = cuda
            .allocator
            .as_ref()
            .zip(cuda.stream)
            .map(|(allocator, stream)| ExternalScratch::new(allocator, stream));
        Ok(ctx)
    }

    /// Copies the outputs to the host. Unless the call is deferred, it also returns the error flags. It synchronises
    /// once, or not at all if the call is deferred and has no host outputs.
    pub fn finish(mut self) -> Result<ErrorFlags> {
        let mut outputs = std::mem::take(&mut self.host_outputs);
        if self.is_deferred() {
            self.copy_many_to_host(&mut outputs)?;
            self.state = CallState::Deferred;
            return Ok(ErrorFlags::default());
        }
        self.state = CallState::Synchronized;
        self.queue().finish_call(outputs)
    }

    /// Makes [`Self::finish`] copy `source` to `out`, in the same wait as the error flags.
    pub fn add_host_output(&mut self, source: DevicePtr, out: &'a mut [u8]) {
        self.host_outputs.push((source, out));
    }

    /// Submits the call's work to the stream, or to its capture, and discards the error flags. A deferred call ends as
    /// with [`Self::finish`]. There must be no host outputs.
    pub fn finish_without_waiting(mut self) -> Result<()> {
        if self.is_deferred() {
            return self.finish().map(drop);
        }
        assert!(self.host_outputs.is_empty(), "a call with host outputs must synchronise");
        if let Some(queue) = self.queue.take_if(|queue| queue.is_capturing()) {
            return queue.finish_capture();
        }
        let pool = self.external_scratch.is_none().then_some(&self.cuda.pool);
        self.queue().finish_without_waiting(pool.map(|pool| &**pool))?;
        self.state = CallState::Submitted;
        Ok(())
    }

    /// Synchronises. Returns `false` if a deferred call since the previous synchronisation wrote NaN or infinity.
    pub fn synchronize_deferred(mut self) -> Result<bool> {
        self.state = CallState::Synchronized;
        // With a caller's allocator, no fence follows the work that other queues have submitted to the stream.
        if self.external_scratch.is_some() {
            self.queue().mark_busy();
        }
        let status = self.queue().finish_call(Vec::new());
        status.and(Ok(std::mem::take(&mut self.queue().deferred_flags).is_finite()))
    }

    /// Whether the caller is capturing the stream. Every method that would synchronise then fails.
    pub fn is_capturing(&self) -> bool {
        self.queue.as_ref().is_some_and(Queue::is_capturing)
    }

    /// See [`Context::deferred`].
    pub fn is_deferred(&self) -> bool {
        self.context.deferred
    }

    #[cfg(test)]
    pub(super) fn get_pool(&self) -> &Arc<MemoryPool> {
        &self.pool
    }

    fn queue(&mut self) -> &mut Queue {
        self.queue.as_mut().expect("`begin` has set the queue")
    }

    pub fn sm_count(&self) -> usize {
        self.cuda.gpu.sm_count
    }

    pub fn architecture(&self) -> i32 {
        self.cuda.gpu.architecture
    }

    /// The address of the [`ErrorFlags`] for this call's kernels.
    pub fn get_error_flags(&mut self) -> DevicePtr {
        let deferred = self.context.deferred;
        self.queue().get_error_flags(deferred)
    }

    /// Synchronises, and returns whether no kernel has set `non_finite`. At least one must have been launched.
    pub fn check_finite_so_far(&mut self) -> Result<bool> {
        let (address, mut error_flags) = (self.get_error_flags(), [ErrorFlags::default()]);
        self.copy_to_host(address, &mut error_flags).map(|()| error_flags[0].is_finite())
    }

    /// If there is an observer, lets it cancel the call. Except during capture, it first synchronises.
    pub fn poll_observer(&mut self) -> Result<()> {
        if self.context.observer.is_some() && !self.is_capturing() {
            self.queue().synchronize()?;
        }
        notify(self.context.observer, Progress::Working)
    }

    /// The blocks of a kernel that can be resident at once on the whole GPU: the limit for a cooperative launch.
    pub fn count_resident_blocks(
        &self,
        module: Module,
        name: &'static CStr,
        shared_bytes: usize,
    ) -> Result<usize> {
        let kernel = self.cuda.gpu.get_kernel(&self.guard, module, name, shared_bytes)?;
        Ok(count_blocks_per_sm(self.cuda.gpu, &self.guard, kernel, shared_bytes)? * self.sm_count())
    }

    pub fn launch_kernel(
        &mut self,
        module: Module,
        name: &'static CStr,
        config: LaunchConfig,
        args: &impl MirrorStruct,
    ) -> Result<()> {
        let LaunchConfig { grid, shared_bytes, .. } = config;
        if grid.contains(&0) {
            return Ok(());
        }
        if grid[0] > i32::MAX as usize {
            return Err(self.cuda.gpu.build_error(format!(
                "the input is too large for one launch of {name:?}: {} blocks exceed 2^31 - 1",
                grid[0]
            )));
        }
        let kernel = self.cuda.gpu.get_kernel(&self.guard, module, name, shared_bytes)?;
        self.queue().launches.push_launch(kernel, config, bytemuck::cast_slice(std::slice::from_ref(args)));
        Ok(())
    }

    fn order_after_pool(&mut self) -> Result<()> {
        self.queue
            .as_mut()
            .map_or(Ok(()), |queue| queue.order_after_pool(&self.pool, &mut self.pool_generation))
    }

    fn try_acquire_buffer(&mut self, bytes: usize) -> Result<Option<Buffer>> {
        if let Some(scratch) = &mut self.external_scratch {
            return scratch.acquire_buffer(self.cuda.gpu, bytes.max(1));
        }
        let buffer = self.pool.acquire_buffer(&self.guard, bytes)?;
        self.order_after_pool().map(|()| buffer)
    }

    fn acquire_buffer(&mut self, bytes: usize) -> Result<Buffer> {
        let mut buffer = self.try_acquire_buffer(bytes)?;
        if buffer.is_none() && !self.is_capturing() {
            self.queue.as_mut().map_or(Ok(()), Queue::synchronize)?;
            self.reusable_buffers.clear();
            self.pool.free_idle_buffers(&self.guard, true);
            buffer = self.try_acquire_buffer(bytes)?;
        }
        buffer.ok_or(Error::Allocation { what: "data on the GPU", bytes: bytes as u128 })
    }

    /// Uninitialised memory, which lives until the call finishes and the returned reference is dropped.
    pub fn allocate_buffer(&mut self, bytes: usize) -> Result<Arc<Buffer>> {
        let buffer = match self.reusable_buffers.iter().position(|buffer| buffer.bytes() == bytes) {
            Some(index) => self.reusable_buffers.remove(index),
            None => Arc::new(self.acquire_buffer(bytes)?),
        };
        self.live_buffers.push(buffer.clone());
        Ok(buffer)
    }

    /// Allocates one buffer for the sub-allocations of `layout`, which runs twice: to measure, and to assign addresses.
    pub fn allocate_arena<R>(
        &mut self,
        layout: impl Fn(&mut BumpAllocator) -> R,
    ) -> Result<(Arc<Buffer>, R)> {
        let mut dry_run = BumpAllocator::default();
        layout(&mut dry_run);
        let buffer = self.allocate_buffer(dry_run.used_bytes)?;
        let addresses = layout(&mut BumpAllocator { base: buffer.address(), used_bytes: 0 });
        Ok((buffer, addresses))
    }

    /// Uninitialised memory, which lives until the call finishes.
    pub fn allocate_scratch(&mut self, bytes: usize) -> Result<DevicePtr> {
        self.allocate_buffer(bytes).map(|buffer| buffer.address())
    }

    /// Runs `body`, and makes its allocations reusable by the rest of the call. `body` must not retain any.
    pub fn with_scratch_scope(&mut self, body: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let live_count = self.live_buffers.len();
        body(self)?;
        self.upload_arena = None;
        self.reusable_buffers.extend(self.live_buffers.drain(live_count..));
        Ok(())
    }

    pub fn allocate_matrix(&mut self, shape: (usize, usize), dtype: Dtype) -> Result<Matrix> {
        Ok(Matrix::new(self.allocate_scratch(count_bytes(shape, dtype))?, shape, dtype))
    }

    pub fn fill_zeros(&mut self, buffer: &Buffer) -> Result<()> {
        self.queue().launches.push_fill(buffer.address(), buffer.bytes());
        Ok(())
    }

    /// Copies `values` to the device without synchronising. The address is valid while the returned buffer lives.
    pub fn upload_buffer<T: Pod>(&mut self, values: &[T]) -> Result<(Arc<Buffer>, DevicePtr)> {
        let bytes = size_of_val(values);
        self.upload_count += 1;
        let (buffer, offset) = match self.upload_arena.take() {
            _ if self.upload_count <= MAX_SEPARATE_UPLOADS || bytes > UPLOAD_ARENA_BYTES / 8 => {
                (self.allocate_buffer(bytes)?, 0)
            }
            Some((upload_arena, used_bytes)) if used_bytes + bytes <= UPLOAD_ARENA_BYTES => {
                (upload_arena, used_bytes)
            }
            _ => (self.allocate_buffer(UPLOAD_ARENA_BYTES)?, 0),
        };
        let address = buffer.address() + offset;
        self.upload_arena = (buffer.bytes() == UPLOAD_ARENA_BYTES)
            .then(|| (buffer.clone(), (offset + bytes).next_multiple_of(INPUT_ALIGNMENT)));
        self.queue().copy_to_device(&buffer, offset, bytemuck::cast_slice(values)).map(|()| (buffer, address))
    }

    /// Copies `values` to the device, through the staging buffer if they fit. The address is valid until the call
    /// finishes.
    pub fn stage_slice<T: Pod>(&mut self, values: &[T]) -> Result<DevicePtr> {
        match self.queue().stage_bytes(bytemuck::cast_slice(values)) {
            Some(address) => Ok(address),
            None => self.upload_buffer(values).map(|(_, address)| address),
        }
    }

    /// Synchronises, and copies from the device.
    pub fn copy_to_host<T: Pod>(&mut self, source: DevicePtr, out: &mut [T]) -> Result<()> {
        self.copy_many_to_host(&mut [(source, bytemuck::cast_slice_mut(out))])
    }

    /// Copies each `(source, out)` from the device, with one synchronisation, or none if every `out` is empty.
    pub fn copy_many_to_host(&mut self, copies: &mut [(DevicePtr, &mut [u8])]) -> Result<()> {
        if copies.iter().all(|(_, out)| out.is_empty()) { Ok(()) } else { self.queue().copy_to_host(copies) }
    }

    /// `operand` in device memory, valid until the call finishes.
    pub fn stage_matrix<'o>(&mut self, operand: impl Into<Operand<'o>>) -> Result<Matrix> {
        describe_operand(operand.into(), |bytes| self.stage_slice(bytes))
    }

    /// `view` in device memory, valid while the returned buffer and the view live.
    pub fn upload_matrix<'o>(
        &mut self,
        view: impl Into<Operand<'o>>,
    ) -> Result<(Option<Arc<Buffer>>, Matrix)> {
        let mut buffer = None;
        let matrix = describe_operand(view.into(), |bytes| {
            let (memory, address) = self.upload_buffer(bytes)?;
            buffer = Some(memory);
            Ok(address)
        })?;
        Ok((buffer, matrix))
    }

    /// The device memory in which to compute `out`, as one column. With `reads_output`, it starts with `out`'s values.
    /// The caller copies it to a host output.
    pub fn allocate_output<'o>(&mut self, out: Output<'o>, reads_output: bool) -> Result<BoundOutput<'o>> {
        let (shape, dtype) = ((out.len(), 1), out.dtype());
        if let Output::Device { address, .. } = out {
            return Ok(BoundOutput { matrix: Matrix::new(DevicePtr(address), shape, dtype), host: None });
        }
        let bytes: &mut [u8] = with_output!(out, elements => bytemuck::cast_slice_mut(elements));
        let address =
            if reads_output { self.stage_slice(bytes)? } else { self.allocate_scratch(bytes.len())? };
        Ok(BoundOutput { matrix: Matrix::new(address, shape, dtype), host: Some(bytes) })
    }

    /// [`Self::allocate_output`], for an output that [`Self::finish`] copies.
    pub fn bind_output(&mut self, out: Output<'a>, reads_output: bool) -> Result<Matrix> {
        let BoundOutput { matrix, host } = self.allocate_output(out, reads_output)?;
        self.host_outputs.extend(host.map(|bytes| (matrix.data, bytes)));
        Ok(matrix)
    }
}

/// An output in device memory, with its destination if that is on the host.
pub(in crate::cuda) struct BoundOutput<'o> {
    pub matrix: Matrix,
    pub host: Option<&'o mut [u8]>,
}

impl BoundOutput<'_> {
    /// The copy of `elements` to the host, for [`LaunchContext::copy_many_to_host`].
    pub fn get_download(&mut self, elements: Range<usize>) -> Option<(DevicePtr, &mut [u8])> {
        let size = self.matrix.dtype().size_in_bytes();
        let bytes = &mut self.host.as_mut()?[size * elements.start..size * elements.end];
        Some((self.matrix.slice_rows(elements).data, bytes))
    }
}

impl Drop for LaunchContext<'_> {
    fn drop(&mut self) {
        // A captured call that fails has submitted nothing.
        let Some(mut queue) = self.queue.take().filter(|queue| !queue.is_capturing()) else { return };
        match self.state {
            // After an error, pending kernels must finish before their memory is released.
            CallState::Running => drop(queue.finish_call(Vec::new())),
            // This precedes the release, because freeing the call's own buffers would wait for it.
            CallState::Submitted => self.pool.free_idle_buffers(&self.guard, false),
            CallState::Deferred | CallState::Synchronized => {}
        }
        self.live_buffers.clear();
        self.reusable_buffers.clear();
        self.upload_arena = None;
        if !self.is_deferred() && self.state != CallState::Submitted {
            self.pool.free_idle_buffers(&self.guard, false);
        }
        lock_mutex(&self.cuda.queues).push(queue);
    }
}

/// Prefers a queue that last used the backend's stream, and then one with no work in flight, so that a call does not
/// follow the work of another stream.
fn take_queue(cuda: &Cuda) -> Option<Queue> {
    let mut queues = lock_mutex(&cuda.queues);
    let index = (queues.iter().rposition(|queue| queue.is_bound_to(cuda.stream)))
        .or_else(|| queues.iter_mut().rposition(Queue::is_idle))
        .or((queues.len() >= MAX_QUEUES_IN_FLIGHT).then_some(0))?;
    Some(queues.remove(index))
}

/// Describes an operand to the kernels. If it is on the host, `upload` copies its bytes to the device.
fn describe_operand(operand: Operand<'_>, upload: impl FnOnce(&[u8]) -> Result<DevicePtr>) -> Result<Matrix> {
    match operand {
        Operand::Real(View::F32(view)) => describe_view(view, ElementType::F32, upload),
        Operand::Real(View::F64(view)) => describe_view(view, ElementType::F64, upload),
        Operand::Bf16(view) => describe_view(view, ElementType::Bf16, upload),
        Operand::F16(view) => describe_view(view, ElementType::F16, upload),
    }
}

fn describe_view<T: Pod>(
    view: MatrixView<'_, T>,
    element_type: ElementType,
    upload: impl FnOnce(&[u8]) -> Result<DevicePtr>,
) -> Result<Matrix> {
    let (rows, cols, (row_stride, col_stride)) = (view.rows(), view.cols(), view.strides());
    let build_matrix =
        |data, row_stride, col_stride| Matrix { data, element_type, rows, cols, row_stride, col_stride };
    if let Some(address) = view.device_address() {
        return Ok(build_matrix(DevicePtr(address), row_stride, col_stride));
    }
    let span = if rows == 0 || cols == 0 { 0 } else { (rows - 1) * row_stride + (cols - 1) * col_stride + 1 };
    // Uploading the whole strided span is faster than compacting it, unless it is over three times the size of the
    // elements.
    if span / 3 <= rows.saturating_mul(cols) {
        return Ok(build_matrix(upload(bytemuck::cast_slice(&view.data()[..span]))?, row_stride, col_stride));
    }
    let mut contiguous: Vec<T> = allocate_zeroed(rows, cols, "a copy of a matrix")?;
    for (i, row) in contiguous.chunks_exact_mut(cols).enumerate() {
        row.iter_mut().enumerate().for_each(|(j, element)| *element = view.get(i, j));
    }
    Ok(build_matrix(upload(bytemuck::cast_slice(&contiguous))?, cols, 1))
}

//! Stream ordering, capture and the number of driver calls, on a GPU or the emulator. Only the emulator counts calls.

#[path = "../../../tests/common/caller_stream.rs"]
mod caller_stream;
#[path = "../../../tests/common/driver_counts.rs"]
mod driver_counts;

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use caller_stream::CallerStream;
use cudarc::driver::result;
use driver_counts::{DriverCounts, count_driver_calls, is_emulated};

use super::queue::UPLOAD_STAGING_BYTES;
use super::staging::PinnedBuffer;
use super::{BLOCK_THREADS, CudaContext, DevicePtr, Handle, LaunchConfig, LaunchContext, MemoryPool};
use crate::array::{Dtype, Tensor, View};
use crate::backend::{Context, DeviceAllocator, DeviceControl, Finiteness};
use crate::cuda::modules::Module;
use crate::cuda::{Cuda, MAX_IDLE_BYTES};
use crate::error::{Error, Result};

const MODULE: Module = Module::Elementwise(Dtype::F32);
const DEFERRED: Context<'_> = Context { observer: None, parallel: false, pool: None, deferred: true };

#[expect(dead_code, reason = "the launcher's own mirror asserts the layout")]
mod gather {
    use super::DevicePtr;

    mirror_struct! {
        pub struct RowIndexArgs {
            pub source: DevicePtr,
            pub destination: DevicePtr,
            pub rows: DevicePtr,
            pub order: DevicePtr,
            pub row_count: usize,
            pub cols: usize,
            pub error_flags: DevicePtr,
        }
    }
}

fn get_address(tensor: &Tensor) -> u64 {
    let View::F32(view) = tensor.view() else { panic!("the tensor is not f32") };
    view.device_address().unwrap()
}

fn open_backend() -> Cuda {
    Cuda::open(0).unwrap()
}

fn bind_stream(cuda: &Cuda, stream: CallerStream) -> Cuda {
    Cuda { stream: Some(Handle(stream.handle)), ..cuda.clone() }
}

fn begin_call(cuda: &Cuda) -> LaunchContext<'_> {
    LaunchContext::begin(cuda, Context::default()).unwrap()
}

/// A sequence whose graph the driver rejects is launched directly, so its results do not show the failure.
fn count_cached_graphs(cuda: &Cuda) -> usize {
    cuda.queues.lock().unwrap().iter().map(|queue| queue.launches.count_cached_graphs()).sum()
}

fn generate_values(first: usize, len: usize) -> Vec<f32> {
    (first..first + len).map(|value| value as f32).collect()
}

/// Runs `body`, and on the emulator checks its driver calls.
#[track_caller]
fn assert_counts(body: impl FnOnce() + Send, is_expected: impl FnOnce(DriverCounts) -> bool) {
    if !is_emulated() {
        return body();
    }
    let counts = count_driver_calls(body);
    assert!(is_expected(counts), "{counts:?}");
}

/// Keeps a GPU's stream busy for milliseconds, to expose a missing dependency. An emulated stream is always late.
fn delay_stream(stream: CallerStream) {
    const BYTES: usize = 1 << 28;
    if !is_emulated() {
        static ADDRESS: std::sync::OnceLock<u64> = std::sync::OnceLock::new();
        let address = *ADDRESS.get_or_init(|| stream.allocate_bytes(BYTES));
        for _ in 0..200 {
            // SAFETY: the range is that of one allocation.
            stream.call_driver(|handle| unsafe { result::memset_d8_async(address, 0, BYTES, handle) });
        }
    }
}

/// Copies `len` values with a kernel, which also reads a staged index and sets the error flags.
fn launch_copy(
    ctx: &mut LaunchContext<'_>,
    config: LaunchConfig,
    [source, destination]: [DevicePtr; 2],
    len: usize,
) -> Result<()> {
    let (rows, error_flags) = (ctx.stage_slice(&[0u32])?, ctx.get_error_flags());
    let args = gather::RowIndexArgs {
        source,
        destination,
        rows,
        order: DevicePtr(0),
        row_count: 1,
        cols: len,
        error_flags,
    };
    ctx.launch_kernel(MODULE, c"gather_rows", config, &args)
}

fn copy_on_device(ctx: &mut LaunchContext<'_>, source: DevicePtr, destination: DevicePtr, len: usize) {
    launch_copy(ctx, LaunchConfig::for_threads(len), [source, destination], len).unwrap();
}

/// Writes `values` to `destination` through the staging buffer and scratch memory, without waiting.
fn write_without_waiting(cuda: &Cuda, values: &[f32], destination: u64) {
    let mut ctx = begin_call(cuda);
    let (staged, scratch) =
        (ctx.stage_slice(values).unwrap(), ctx.allocate_scratch(size_of_val(values)).unwrap());
    copy_on_device(&mut ctx, staged, scratch, values.len());
    copy_on_device(&mut ctx, scratch, DevicePtr(destination), values.len());
    ctx.finish_without_waiting().unwrap();
}

fn read_values(cuda: &Cuda, source: u64, len: usize) -> Vec<f32> {
    let (mut ctx, mut values) = (begin_call(cuda), vec![f32::NAN; len]);
    ctx.copy_to_host(DevicePtr(source), &mut values).unwrap();
    ctx.finish().unwrap();
    values
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn call_waits_once_for_all_uploads_outputs_and_flags() {
    let cuda = open_backend();
    let large = generate_values(1, UPLOAD_STAGING_BYTES / 4 + 1);
    let run_call = || {
        let mut outputs = [vec![0.0f32; 3], vec![0.0; 70_000], vec![0.0; 1]];
        let mut ctx = begin_call(&cuda);
        let sources = [
            ctx.upload_buffer(&[7.0f32, 8.0, 9.0]).unwrap().1,
            ctx.stage_slice(&large).unwrap(),
            ctx.stage_slice(&[f32::INFINITY]).unwrap(),
        ];
        for (source, out) in sources.into_iter().zip(&mut outputs) {
            let out = ctx.bind_output(out.as_mut_slice().into(), false).unwrap();
            copy_on_device(&mut ctx, source, out.data, out.rows);
        }
        assert!(!ctx.finish().unwrap().is_finite());
        assert_eq!(outputs, [vec![7.0, 8.0, 9.0], large[..70_000].to_vec(), vec![f32::INFINITY]]);
    };
    run_call();
    assert_counts(run_call, |counts| (counts.waits, counts.kernel_launches, counts.allocations) == (1, 3, 0));
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn small_uploads_fills_and_launches_form_one_copy_and_one_graph() {
    let cuda = open_backend();
    let run_call = |first| {
        let mut ctx = begin_call(&cuda);
        let inputs: Vec<_> = (1..30).map(|len| generate_values(first + len, len)).collect();
        let addresses: Vec<_> = inputs.iter().map(|values| ctx.upload_buffer(values).unwrap().1).collect();
        let buffer = ctx.allocate_buffer(5 * size_of::<f32>()).unwrap();
        copy_on_device(&mut ctx, addresses[4], buffer.address(), 5);
        ctx.fill_zeros(&buffer).unwrap();
        copy_on_device(&mut ctx, addresses[1], buffer.address(), 2);
        let mut expected = inputs.clone();
        expected.push([&inputs[1][..], &[0.0; 3]].concat());
        let mut outputs: Vec<_> = expected.iter().map(|values| vec![f32::NAN; values.len()]).collect();
        let sources = addresses.into_iter().chain([buffer.address()]);
        let mut copies: Vec<_> =
            sources.zip(outputs.iter_mut().map(|out| bytemuck::cast_slice_mut(out))).collect();
        ctx.copy_many_to_host(&mut copies).unwrap();
        ctx.finish_without_waiting().unwrap();
        assert_eq!(outputs, expected);
    };
    (0..5).for_each(run_call);
    assert_eq!(count_cached_graphs(&cuda), 1);
    let is_expected = |counts: DriverCounts| {
        (counts.uploads, counts.graph_launches, counts.kernel_launches, counts.waits) == (1, 1, 0, 1)
    };
    assert_counts(|| run_call(5), is_expected);
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn pinned_source_may_be_overwritten_after_its_upload() {
    let (cuda, stream) = (open_backend(), CallerStream::create(0));
    let (cuda, values) = (bind_stream(&cuda, stream), generate_values(1, UPLOAD_STAGING_BYTES / 4 + 9));
    let mut ctx = begin_call(&cuda);
    let mut pinned = PinnedBuffer::new(cuda.gpu, size_of_val(&values[..])).unwrap();
    pinned.write_bytes(0, bytemuck::cast_slice(&values));
    // SAFETY: `write_bytes` has initialised the whole buffer.
    let source = unsafe { std::slice::from_raw_parts_mut(pinned.get_pointer(0), pinned.bytes()) };
    delay_stream(stream);
    let address = ctx.upload_buffer(source).unwrap().1;
    source.fill(0);
    let mut uploaded = vec![f32::NAN; values.len()];
    ctx.copy_to_host(address, &mut uploaded).unwrap();
    assert!(uploaded == values);
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn zeroed_tensor_is_allocated_without_waiting() {
    let cuda = open_backend();
    let dirty = cuda.allocate_zeros((3, 5), Dtype::F32).unwrap();
    write_without_waiting(&cuda, &[1.0; 15], get_address(&dirty));
    drop(dirty);
    let mut tensor = None;
    assert_counts(|| tensor = cuda.allocate_zeros((3, 5), Dtype::F32).ok(), |counts| counts.waits == 0);
    assert_eq!(read_values(&cuda, get_address(tensor.as_ref().unwrap()), 15), [0.0; 15]);
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn cooperative_grid_is_limited_to_resident_blocks() {
    let cuda = open_backend();
    let count_blocks =
        |shared_bytes| begin_call(&cuda).count_resident_blocks(MODULE, c"gather_rows", shared_bytes).unwrap();
    let (shared_bytes, sm_count) = (60 << 10, cuda.gpu.sm_count);
    let max_blocks = count_blocks(shared_bytes);
    assert!(sm_count <= max_blocks && max_blocks < count_blocks(0));
    let run_call = |block_count: usize| {
        let values = generate_values(1, block_count * BLOCK_THREADS);
        let (mut copy, mut ctx) = (vec![f32::NAN; values.len()], begin_call(&cuda));
        let config = LaunchConfig::for_blocks(block_count).with_min_shared_bytes(shared_bytes).cooperative();
        let out = ctx.bind_output(copy.as_mut_slice().into(), false)?;
        let path = [
            ctx.stage_slice(&values)?,
            ctx.allocate_scratch(4 * out.rows)?,
            ctx.allocate_scratch(4 * out.rows)?,
            out.data,
        ];
        path.array_windows().try_for_each(|&pair| launch_copy(&mut ctx, config, pair, out.rows))?;
        ctx.finish().map(|_| assert!(copy == values))
    };
    (0..5).for_each(|_| run_call(max_blocks).unwrap());
    assert_eq!(count_cached_graphs(&cuda), 1);
    assert_counts(
        || run_call(max_blocks).unwrap(),
        |counts| (counts.graph_launches, counts.kernel_launches) == (1, 0),
    );
    // The fourth attempt builds a graph.
    for _ in 0..4 {
        assert!(run_call(max_blocks + 1).unwrap_err().to_string().contains("COOPERATIVE_LAUNCH_TOO_LARGE"));
    }
    run_call(1).unwrap();
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn many_calls_without_waiting_keep_their_inputs_in_bounded_memory() {
    const CALL_COUNT: usize = 10_000;
    let (cuda, stream) = (open_backend(), CallerStream::create(0));
    let (cuda, destination) = (bind_stream(&cuda, stream), stream.allocate_bytes(4 * CALL_COUNT));
    // Each call stages `padding_bytes`, so that the larger size fills both pinned buffers several times.
    for (padding_bytes, call_count, max_waits) in [(256, CALL_COUNT, 0), (1 << 19, 40, 10)] {
        let padding = vec![0u8; padding_bytes];
        let run_call = |index: usize| {
            let mut ctx = begin_call(&cuda);
            let (source, _) = (
                ctx.stage_slice(&[(padding_bytes + index) as f32]).unwrap(),
                ctx.stage_slice(&padding).unwrap(),
            );
            let scratch = ctx.allocate_buffer(1000).unwrap();
            ctx.fill_zeros(&scratch).unwrap();
            copy_on_device(&mut ctx, source, DevicePtr(destination) + 4 * index, 1);
            ctx.finish_without_waiting().unwrap();
        };
        run_call(0);
        delay_stream(stream);
        assert_counts(
            || (1..call_count).for_each(run_call),
            |counts| counts.waits <= max_waits && counts.allocations <= 1,
        );
        assert!(
            stream.download_values(destination, call_count) == generate_values(padding_bytes, call_count)
        );
    }
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn released_scratch_is_not_reused_before_its_stream_has_run() {
    let (cuda, streams) = (open_backend(), [(); 2].map(|()| CallerStream::create(0)));
    let backends = streams.map(|stream| bind_stream(&cuda, stream));
    let destination = streams[0].allocate_bytes(400);
    write_without_waiting(&backends[0], &[0.0; 100], destination);
    // This call begins before the other releases its buffer, and its stream is synchronised first.
    let mut second = begin_call(&backends[1]);
    let mut first = begin_call(&backends[0]);
    let scratch = first.upload_buffer(&[1.0f32; 100]).unwrap().1;
    first.check_finite_so_far().unwrap();
    delay_stream(streams[0]);
    copy_on_device(&mut first, scratch, DevicePtr(destination), 100);
    first.finish_without_waiting().unwrap();
    assert_eq!(second.upload_buffer(&[2.0f32; 100]).unwrap().1, scratch);
    second.finish().unwrap();
    assert_eq!(streams[0].download_values(destination, 100), [1.0; 100]);
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn calls_without_waiting_on_more_streams_than_queues_keep_their_inputs() {
    let cuda = open_backend();
    let streams: Vec<_> = (0..12).map(|_| CallerStream::create(0)).collect();
    let destination = streams[0].allocate_bytes(4 * streams.len());
    delay_stream(streams[0]);
    for (index, &stream) in streams.iter().enumerate() {
        // With a caller's allocator, only the queue orders the streams. A call that waits resets its staging window.
        let (_, cuda) = attach_allocator(&cuda, stream);
        begin_call(&cuda).finish().unwrap();
        write_without_waiting(&cuda, &[index as f32], destination + 4 * index as u64);
    }
    assert!(cuda.queues.lock().unwrap().len() <= 8);
    drop(cuda);
    for (index, stream) in streams.iter().enumerate().rev() {
        assert_eq!(stream.download_values(destination + 4 * index as u64, 1), [index as f32]);
    }
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn later_call_on_another_queue_sees_results() {
    let cuda = open_backend();
    let destination = CallerStream::get_default(0).allocate_bytes(12);
    write_without_waiting(&cuda, &[1.0, 2.0, 3.0], destination);
    let _holds_first_queue = begin_call(&cuda);
    let values =
        std::thread::scope(|scope| scope.spawn(|| read_values(&cuda, destination, 3)).join().unwrap());
    assert_eq!(values, [1.0, 2.0, 3.0]);
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn call_without_waiting_keeps_deferred_flags_and_discards_its_own() {
    let cuda = open_backend();
    let destination = CallerStream::get_default(0).allocate_bytes(4);
    let run_call = |context, value: f32| {
        let mut ctx = LaunchContext::begin(&cuda, context).unwrap();
        let source = ctx.stage_slice(&[value]).unwrap();
        copy_on_device(&mut ctx, source, DevicePtr(destination), 1);
        ctx
    };
    for deferred_value in [f32::NAN, 1.0] {
        run_call(DEFERRED, deferred_value).finish_without_waiting().unwrap();
        write_without_waiting(&cuda, &[f32::NAN], destination);
        assert!(run_call(Context::default(), 1.0).finish().unwrap().is_finite());
        assert_eq!(cuda.synchronize().unwrap(), Finiteness::from_flag(deferred_value.is_finite()));
    }
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn captured_calls_replay_between_other_calls_and_outlive_their_device() {
    let (cuda, [stream, replay_stream]) = (open_backend(), [(); 2].map(|()| CallerStream::create(0)));
    let cuda = bind_stream(&cuda, stream);
    // The second input exceeds a captured call's staging buffer.
    let inputs = [generate_values(1, 10), generate_values(5, 20_000)];
    let [small, large, other] = [10, 20_000, 10].map(|len| stream.allocate_bytes(4 * len));
    let mut scratch_pool = None;
    let graph = stream.capture_graph(|| {
        write_without_waiting(&cuda, &inputs[0], small);
        write_without_waiting(&cuda, &inputs[1], large);
        // Each replay must restore staged memory that a kernel overwrites. No other test loads this module.
        let mut ctx = begin_call(&cuda);
        assert!(ctx.is_capturing());
        ctx.count_resident_blocks(Module::Signs(Dtype::F64), c"multiply_signs", 0).unwrap();
        let staged = ctx.stage_slice(&[-1.0f32]).unwrap();
        launch_copy(&mut ctx, LaunchConfig::for_blocks(1).cooperative(), [staged, DevicePtr(other)], 1)
            .unwrap();
        copy_on_device(&mut ctx, DevicePtr(small), staged, 1);
        scratch_pool = Some(Arc::downgrade(ctx.get_pool()));
        ctx.finish_without_waiting().unwrap();
    });
    let mut cuda = Some(cuda);
    for replay_index in 0..4 {
        cuda.take_if(|_| replay_index == 2);
        for address in [small, large, other] {
            match &cuda {
                Some(cuda) => write_without_waiting(cuda, &[9.0; 10], address),
                None => stream.write_values(address, &[9.0; 10]),
            }
        }
        assert_eq!(stream.download_values(small, 10), [9.0; 10]);
        replay_stream.launch_graph(&graph);
        assert_eq!(replay_stream.download_values(small, 10), inputs[0]);
        assert!(replay_stream.download_values(large, 20_000) == inputs[1]);
        assert_eq!(replay_stream.download_values(other, 2), [-1.0, 9.0]);
    }
    let (scratch_pool, start) = (scratch_pool.unwrap(), Instant::now());
    assert!(scratch_pool.strong_count() > 0);
    drop(graph);
    while scratch_pool.strong_count() > 0 {
        assert!(start.elapsed() < Duration::from_secs(20), "the graph's memory was not released");
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn call_that_must_wait_fails_without_invalidating_the_capture() {
    let (cuda, stream) = (open_backend(), CallerStream::create(0));
    let (captured, destination) = (bind_stream(&cuda, stream), stream.upload_values(&[0.0; 2]));
    let assert_rejected = |result: Result<()>| {
        assert!(
            matches!(&result, Err(Error::Device { reason, .. }) if reason.contains("stream capture")),
            "{result:?}"
        );
    };
    let graph = stream.capture_graph(|| {
        let mut ctx = begin_call(&captured);
        let source = ctx.stage_slice(&[5.0f32; 2]).unwrap();
        copy_on_device(&mut ctx, source, DevicePtr(destination), 2);
        assert_rejected(ctx.copy_to_host(source, &mut [0.0f32]));
        assert_rejected(ctx.check_finite_so_far().map(drop));
        assert_rejected(ctx.finish().map(drop));
        assert_rejected(captured.synchronize().map(drop));
        assert_rejected(LaunchContext::begin(&captured, DEFERRED).map(drop));
        // A call on another stream may wait, and a device may be dropped.
        let other = open_backend();
        let tensor = other.allocate_zeros((1, 1), Dtype::F32).unwrap();
        assert_eq!(read_values(&other, get_address(&tensor), 1), [0.0]);
        drop((other, tensor));
        write_without_waiting(&captured, &[1.0], destination);
    });
    stream.launch_graph(&graph);
    assert_eq!(stream.download_values(destination, 2), [1.0, 0.0]);
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn varying_sizes_reuse_few_buffers() {
    let gpu = CudaContext::open(0).unwrap();
    let cuda = Cuda::new(gpu, Arc::new(MemoryPool::new(gpu, MAX_IDLE_BYTES, false)));
    let mut addresses = std::collections::BTreeSet::new();
    for bytes in (1 << 16..1 << 18).step_by(97) {
        let mut ctx = begin_call(&cuda);
        let buffer = ctx.allocate_buffer(bytes).unwrap();
        ctx.fill_zeros(&buffer).unwrap();
        addresses.insert(buffer.address());
        ctx.finish().unwrap();
    }
    assert_eq!(addresses.len(), 17);
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn idle_memory_beyond_the_limit_is_freed_after_its_last_use() {
    let gpu = CudaContext::open(0).unwrap();
    let cuda = Cuda::new(gpu, Arc::new(MemoryPool::new(gpu, 10_000, false)));
    let destination = CallerStream::get_default(0).allocate_bytes(40_000);
    let write_prefix = |len| write_without_waiting(&cuda, &generate_values(len, len), destination);
    write_prefix(10_000);
    // The call's own buffer is kept, although it exceeds the limit.
    assert_counts(|| write_prefix(10_000), |counts| (counts.waits, counts.allocations) == (0, 0));
    write_prefix(1000);
    assert_eq!(read_values(&cuda, destination, 1001)[999..], [1999.0, 11_000.0]);
    assert_counts(|| write_prefix(10_000), |counts| counts.allocations == 1);
}

/// Records the size of each request, and never frees.
struct RecordingAllocator(CallerStream, Mutex<Vec<usize>>);

// SAFETY: every allocation is new memory of the GPU, and is never reused.
unsafe impl DeviceAllocator for RecordingAllocator {
    fn allocate(&self, bytes: usize, _: usize) -> Option<u64> {
        self.1.lock().unwrap().push(bytes);
        Some(self.0.allocate_bytes(bytes))
    }

    fn free(&self, _: u64, _: usize, _: usize) {}
}

fn attach_allocator(cuda: &Cuda, stream: CallerStream) -> (Arc<RecordingAllocator>, Cuda) {
    let allocator = Arc::new(RecordingAllocator(stream, Mutex::default()));
    (allocator.clone(), Cuda { allocator: Some(allocator), ..bind_stream(cuda, stream) })
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn small_buffers_share_the_blocks_of_a_callers_allocator() {
    let (cuda, stream) = (open_backend(), CallerStream::create(0));
    let ((allocator, cuda), destination) = (attach_allocator(&cuda, stream), stream.allocate_bytes(4));
    let graph = stream.capture_graph(|| write_without_waiting(&cuda, &[3.0], destination));
    stream.launch_graph(&graph);
    assert_eq!(read_values(&cuda, destination, 1), [3.0]);

    let mut ctx = begin_call(&cuda);
    let mut addresses: Vec<_> = (0..100).map(|_| ctx.allocate_scratch(50_000).unwrap()).collect();
    addresses.sort();
    assert!(addresses.array_windows().all(|&[first, second]| first + 50_000 <= second));
    ctx.allocate_scratch(9 << 20).unwrap();
    assert_eq!(*allocator.1.lock().unwrap(), [1 << 20, 1 << 20, 2 << 20, 4 << 20, 9 << 20]);
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn synchronize_waits_for_the_calls_of_every_queue() {
    let (cuda, [stream, reader]) = (open_backend(), [(); 2].map(|()| CallerStream::create(0)));
    let backends = [attach_allocator(&open_backend(), stream).1, bind_stream(&open_backend(), stream), cuda];
    for cuda in &backends {
        let destination = reader.allocate_bytes(4);
        let first_call = begin_call(cuda);
        write_without_waiting(cuda, &[0.0], destination);
        cuda.synchronize().unwrap();
        delay_stream(stream);
        write_without_waiting(cuda, &[4.0], destination);
        // The next call takes this call's queue, which has no work in flight.
        first_call.finish().unwrap();
        cuda.synchronize().unwrap();
        assert_eq!(reader.download_values(destination, 1), [4.0]);
    }
}

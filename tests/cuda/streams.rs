//! A caller's streams, threads, allocator and devices, through the public API.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use wasserkern::{Cost, Device, DeviceAllocator, Error, Matrix, MatrixView, Problem, Result, Sinkhorn};

use crate::caller_stream::CallerStream;
use crate::comparisons::generate_points;

fn open_on_stream(ordinal: usize, stream: CallerStream) -> Device {
    // SAFETY: the stream is of that GPU's primary context, and is never destroyed.
    unsafe { Device::cuda(ordinal).unwrap().on_stream(stream.handle) }.unwrap()
}

fn solve_problem(device: &Device, problem: &Problem<'_>) -> Result<f64> {
    Sinkhorn::new().fixed_iterations(3).device(device.clone()).solve(problem).map(|solution| solution.value)
}

/// Solves between `x` and itself, after an upload on `stream` for which nothing has waited.
fn solve_uploaded(device: &Device, stream: CallerStream, x: &Matrix<f32>) -> Result<f64> {
    // SAFETY: the memory has this shape, and is never freed.
    let view = unsafe {
        MatrixView::<f32>::on_card(stream.upload_values(x.as_slice()), (x.rows(), x.cols()), (x.cols(), 1))
    };
    solve_problem(device, &Problem::points(view, view))
}

#[track_caller]
fn assert_matches_host_solve(value: Result<f64>, x: &Matrix<f32>) {
    let (value, expected) = (value.unwrap(), solve_problem(&Device::cpu(), &Problem::points(x, x)).unwrap());
    assert!((value - expected).abs() <= 1e-4 * expected.abs(), "{value} != {expected}");
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn threads_share_the_default_stream_or_a_created_one() {
    Device::cuda(0).unwrap();
    for stream in [CallerStream::get_default(0), CallerStream::create(0)] {
        let device = &open_on_stream(0, stream);
        std::thread::scope(|scope| {
            for seed in 0..4 {
                scope.spawn(move || {
                    let x = generate_points(seed, 20, 3);
                    assert_matches_host_solve(solve_uploaded(device, stream, &x), &x);
                });
            }
        });
    }
}

/// Poisons freed memory in stream order, so that a buffer that is freed before its last use gives NaN.
struct TestAllocator {
    stream: CallerStream,
    max_bytes: usize,
    misalignment: u64,
    /// The size of each live allocation, and of each request.
    state: Mutex<(BTreeMap<u64, usize>, Vec<usize>)>,
}

impl TestAllocator {
    fn attach(max_bytes: usize, misalignment: u64) -> (Arc<Self>, Device) {
        Device::cuda(0).unwrap();
        let stream = CallerStream::create(0);
        let allocator = Arc::new(Self { stream, max_bytes, misalignment, state: Mutex::default() });
        (allocator.clone(), open_on_stream(0, stream).with_allocator(allocator).unwrap())
    }
}

// SAFETY: every allocation is new memory of the GPU, and is never reused.
unsafe impl DeviceAllocator for TestAllocator {
    fn allocate(&self, bytes: usize, stream: usize) -> Option<u64> {
        assert_eq!(stream, self.stream.handle);
        let (live, requests) = &mut *self.state.lock().unwrap();
        requests.push(bytes);
        let address =
            (bytes <= self.max_bytes).then(|| self.stream.allocate_bytes(bytes + 128))? + self.misalignment;
        live.insert(address, bytes);
        Some(address)
    }

    fn free(&self, address: u64, bytes: usize, stream: usize) {
        assert_eq!(
            (self.state.lock().unwrap().0.remove(&address), stream),
            (Some(bytes), self.stream.handle)
        );
        self.stream.write_values(address, &vec![f32::NAN; bytes / 4]);
    }
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn solve_makes_few_allocator_requests_and_frees_all() {
    let ((allocator, device), x) = (TestAllocator::attach(usize::MAX, 0), generate_points(1, 40, 3));
    assert_matches_host_solve(solve_uploaded(&device, allocator.stream, &x), &x);
    let (live, requests) = &*allocator.state.lock().unwrap();
    assert!(live.is_empty() && (1..=4).contains(&requests.len()), "{live:?} after the requests {requests:?}");
}

/// A solve whose allocator refuses the memory for the stored cost computes the cost in every pass.
#[test]
#[ignore = "needs a GPU or the emulator"]
fn stored_cost_gives_the_bits_of_computed_cost() {
    const STORED_BYTES: usize = 2 * 384 * 384 * size_of::<f32>();
    for (cost, d) in [(Cost::L1, 17), (Cost::SqEuclidean, 128)] {
        let (x, y) = (generate_points(1, 270, d), generate_points(2, 260, d));
        let [stored, computed] = [usize::MAX, STORED_BYTES - 1].map(|max_bytes| {
            let (allocator, device) = TestAllocator::attach(max_bytes, 0);
            let solver = Sinkhorn::new().relative_eps(0.5).device(device);
            let solution = solver.solve(&Problem::points(&x, &y).cost(cost)).unwrap();
            let requests = &allocator.state.lock().unwrap().1;
            assert!(requests.iter().any(|&bytes| bytes >= STORED_BYTES), "{cost}: {requests:?}");
            solution
        });
        assert!(stored.iterations > 1);
        assert_eq!(stored, computed, "{cost}");
    }
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn allocator_failures_are_errors() {
    let x = generate_points(1, 40, 3);
    let solve_with = |max_bytes, misalignment| {
        let (allocator, device) = TestAllocator::attach(max_bytes, misalignment);
        let result = solve_problem(&device, &Problem::points(&x, &x));
        assert!(allocator.state.lock().unwrap().0.is_empty());
        result
    };
    assert!(matches!(solve_with(0, 0), Err(Error::Allocation { .. })));
    assert!(solve_with(usize::MAX, 16).unwrap_err().to_string().contains("not a nonzero multiple of 128"));
    // No shared block fits, but each buffer does.
    assert_matches_host_solve(solve_with((1 << 20) - 1, 0), &x);

    let (allocator, _) = TestAllocator::attach(0, 0);
    for device in [Device::cpu(), Device::cuda(0).unwrap()] {
        assert!(device.with_allocator(allocator.clone()).unwrap_err().to_string().contains("on_stream"));
    }
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn solve_with_host_results_fails_during_capture() {
    Device::cuda(0).unwrap();
    let (stream, x) = (CallerStream::create(0), generate_points(1, 20, 3));
    let device = open_on_stream(0, stream);
    stream.capture_graph(|| {
        let error = solve_problem(&device, &Problem::points(&x, &x)).unwrap_err();
        assert!(error.to_string().contains("not permitted during stream capture"), "{error}");
    });
    assert_matches_host_solve(solve_uploaded(&device, stream, &x), &x);
}

/// `scripts/test-cuda` emulates two GPUs.
#[test]
#[ignore = "needs a GPU or the emulator"]
fn every_gpu_uses_its_own_memory_and_kernels() {
    let x = generate_points(1, 20, 3);
    let gpu_count = (0..).take_while(|&ordinal| Device::cuda(ordinal).is_ok()).count();
    assert!(gpu_count >= std::env::var("EMULATOR_GPU_COUNT").map_or(1, |count| count.parse().unwrap()));
    for ordinal in (0..gpu_count).chain([0]) {
        let stream = CallerStream::create(ordinal as i32);
        assert_matches_host_solve(solve_uploaded(&open_on_stream(ordinal, stream), stream, &x), &x);
    }
}

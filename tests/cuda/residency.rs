//! Sinkhorn's data stays on the GPU: the waits and transfers of warm calls, and losses in a caller's graph.

use wasserkern::tape::{Axis, Optimizer, Tape, Transport};
use wasserkern::{
    BatchError, Completion, Conditional, Destination, Device, Dtype, Error, Loss, LossGradients, MatrixView,
    Precision, Problem, Runtime, Sinkhorn,
};

use crate::caller_stream::CallerStream;
use crate::comparisons::{generate_points, open_gpu};
use crate::driver_counts::{DriverCounts, count_driver_calls, is_emulated};

/// The counts of `body` after `warm_up_count` calls, or `None` on a real GPU, which has no counters.
fn count_warm_call(warm_up_count: usize, mut body: impl FnMut() + Send) -> Option<DriverCounts> {
    (0..warm_up_count).for_each(|_| body());
    is_emulated().then(|| count_driver_calls(body))
}

#[track_caller]
fn assert_max_waits(max_waits: u64, body: impl FnMut() + Send) {
    if let Some(counts) = count_warm_call(1, body) {
        assert!((1..=max_waits).contains(&counts.waits), "{counts:?}");
    }
}

#[track_caller]
fn assert_all_close(actual: &[f32], expected: &[f32]) {
    let tolerance = 2e-3 * expected.iter().fold(0.0, |max, value| value.abs().max(max));
    assert_eq!(actual.len(), expected.len());
    assert!(
        actual.iter().zip(expected).all(|(a, e)| (a - e).abs() <= tolerance),
        "{actual:?} != {expected:?}"
    );
}

const DIMENSION: usize = 3;
const BATCH_SIZE: usize = 2;

/// Divergences between point clouds of `n` points, with every array in device memory.
struct DeviceBatch {
    stream: CallerStream,
    solver: Sinkhorn<'static>,
    n: usize,
    /// The addresses of x, y and the weights of x, which hold each problem's one after another.
    inputs: [u64; 3],
    records: u64,
    /// The addresses of the values, and of the gradients in x and in its weights.
    outputs: [u64; 3],
}

impl DeviceBatch {
    fn new(n: usize, solver: Sinkhorn<'static>) -> Self {
        let device = open_gpu();
        let stream = CallerStream::create(0);
        // SAFETY: the stream is of that GPU's primary context, and is never destroyed.
        let solver = solver.device(unsafe { device.on_stream(stream.handle) }.unwrap());
        let inputs = generate_inputs(n, 0).map(|values| stream.upload_values(&values));
        let outputs = get_output_lengths(n).map(|len| stream.allocate_bytes(4 * len));
        let mut batch = Self { stream, solver, n, inputs, records: 0, outputs };
        batch.records = stream.allocate_bytes(8 * batch.count_record_elements());
        batch
    }

    fn build_losses(&self) -> [Loss<'static>; BATCH_SIZE] {
        let (n, [x, y, a]) = (self.n, self.inputs);
        // SAFETY: each input holds `BATCH_SIZE` matrices of `n` rows, and is never freed.
        let view = |address: u64, index: usize, cols: usize| unsafe {
            MatrixView::<f32>::on_card(address + (4 * index * n * cols) as u64, (n, cols), (cols, 1))
        };
        std::array::from_fn(|k| build_loss(view(x, k, DIMENSION), view(y, k, DIMENSION), view(a, k, 1)))
    }

    fn count_record_elements(&self) -> usize {
        self.build_losses().iter().map(Loss::count_record_elements).sum()
    }

    fn view_records(&self) -> MatrixView<'static, f64> {
        // SAFETY: `new` allocated this length, and it is never freed.
        unsafe { MatrixView::on_card(self.records, (self.count_record_elements(), 1), (1, 1)) }
    }

    /// The values and their gradients.
    fn run_passes(&self) -> Result<Completion, BatchError> {
        let lengths = get_output_lengths(self.n);
        // SAFETY: `new` allocated these lengths, and only this stream accesses the memory.
        let (records, [values, x, a]) = unsafe {
            (
                Destination::on_card(self.records, self.count_record_elements(), Dtype::F64),
                std::array::from_fn(|k| Some(Destination::on_card(self.outputs[k], lengths[k], Dtype::F32))),
            )
        };
        let (losses, outputs) = (self.build_losses(), LossGradients { x, a, ..Default::default() });
        let completion = self.solver.solve_losses(&losses, records, values)?;
        self.solver.compute_loss_gradients(&losses, self.view_records(), None, outputs).map(|()| completion)
    }

    fn check_status(&self) -> Result<(), BatchError> {
        self.solver.check_losses(&self.build_losses(), self.view_records())
    }

    fn write_inputs(&self, inputs: &[Vec<f32>; 3]) {
        self.inputs
            .iter()
            .zip(inputs)
            .for_each(|(&address, values)| self.stream.write_values(address, values));
    }

    fn download_outputs(&self) -> [Vec<f32>; 3] {
        let lengths = get_output_lengths(self.n);
        std::array::from_fn(|k| self.stream.download_values(self.outputs[k], lengths[k]))
    }

    #[track_caller]
    fn assert_matches_cpu(&self, inputs: &[Vec<f32>; 3]) {
        let expected = compute_host_outputs(&self.solver.clone().device(Device::cpu()), self.n, inputs);
        self.download_outputs()
            .iter()
            .zip(&expected)
            .for_each(|(actual, expected)| assert_all_close(actual, expected));
    }
}

fn build_loss<'a>(x: MatrixView<'a, f32>, y: MatrixView<'a, f32>, a: MatrixView<'a, f32>) -> Loss<'a> {
    Loss::points(x, y).debias(true).weights(Some(a.into()), None)
}

fn get_output_lengths(n: usize) -> [usize; 3] {
    [1, n * DIMENSION, n].map(|len| BATCH_SIZE * len)
}

/// x, y and the weights of x, for an even `n`.
fn generate_inputs(n: usize, seed: u64) -> [Vec<f32>; 3] {
    let [x, y] = [0, 1].map(|side| generate_points(2 * seed + side, BATCH_SIZE * n, DIMENSION));
    [x.into_vec(), y.into_vec(), [0.5 / n as f32, 1.5 / n as f32].repeat(BATCH_SIZE * n / 2)]
}

/// [`DeviceBatch::run_passes`] in host memory.
fn compute_host_outputs(solver: &Sinkhorn<'_>, n: usize, [x, y, a]: &[Vec<f32>; 3]) -> [Vec<f32>; 3] {
    fn view(values: &[f32], index: usize, n: usize, cols: usize) -> MatrixView<'_, f32> {
        MatrixView::new(&values[index * n * cols..][..n * cols], n, cols).unwrap()
    }
    let losses: [_; BATCH_SIZE] = std::array::from_fn(|k| {
        build_loss(view(x, k, n, DIMENSION), view(y, k, n, DIMENSION), view(a, k, n, 1))
    });
    let mut records = vec![0.0; losses.iter().map(Loss::count_record_elements).sum()];
    let mut results = get_output_lengths(n).map(|len| vec![f32::NAN; len]);
    let [values, x, a] = results.each_mut().map(|out| Some(out.as_mut_slice().into()));
    solver.solve_losses(&losses, records.as_mut_slice().into(), values).unwrap();
    let outputs = LossGradients { x, a, ..Default::default() };
    solver.compute_loss_gradients(&losses, MatrixView::column(&records), None, outputs).unwrap();
    results
}

fn create_solver() -> Sinkhorn<'static> {
    Sinkhorn::new().relative_eps(0.3).tol(1e-4)
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn host_inputs_wait_at_most_twice_and_a_divergence_with_gradients_four_times() {
    let solver = create_solver().device(open_gpu());
    let (x, y) = (generate_points(0, 40, DIMENSION), generate_points(1, 42, DIMENSION));
    let (problem, inputs) = (Problem::points(&x, &y), generate_inputs(40, 0));
    assert_max_waits(2, || drop(solver.solve(&problem).unwrap()));
    assert_max_waits(2, || assert!(solver.solve_batch(&[problem; 8]).iter().all(Result::is_ok)));
    assert_max_waits(4, || {
        drop(solver.divergence_gradients(&problem, &solver.divergence(&problem).unwrap()).unwrap())
    });
    assert_max_waits(4, || drop(compute_host_outputs(&solver, 40, &inputs)));
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn device_inputs_have_constant_transfers_and_no_wait_under_fixed_iterations() {
    for (solver, expected_completion, expected_waits) in [
        (create_solver(), Completion::Completed, 1),
        (create_solver().fixed_iterations(4), Completion::Pending, 0),
    ] {
        let [small, large] = [10, 100].map(|n| {
            let batch = DeviceBatch::new(n, solver.clone());
            let counts = count_warm_call(1, || assert_eq!(batch.run_passes().unwrap(), expected_completion));
            let check_counts = count_warm_call(1, || batch.check_status().unwrap());
            batch.assert_matches_cpu(&generate_inputs(n, 0));
            counts.zip(check_counts)
        });
        let Some(((small, small_check), (large, large_check))) = small.zip(large) else { continue };
        assert_eq!((small.waits, large.waits), (expected_waits, expected_waits));
        for (small, large) in [(small, large), (small_check, large_check)] {
            assert_eq!(
                (small.uploaded_bytes, small.downloaded_bytes),
                (large.uploaded_bytes, large.downloaded_bytes)
            );
        }
    }
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn captured_losses_replay_on_new_inputs_and_report_each_replay() {
    let batch = DeviceBatch::new(20, create_solver());
    batch.run_passes().unwrap();
    let graph = batch.stream.capture_graph(|| assert_eq!(batch.run_passes().unwrap(), Completion::Pending));
    let mut invalid_inputs = generate_inputs(20, 1);
    invalid_inputs[1][(20 + 7) * DIMENSION + 2] = f32::NAN;
    batch.write_inputs(&invalid_inputs);
    batch.stream.launch_graph(&graph);
    assert!(batch.check_status().unwrap_err().to_string().starts_with("problem 1: y[7, 2]: is NaN"));
    for output in batch.download_outputs() {
        let (first, second) = output.split_at(output.len() / 2);
        assert!(first.iter().all(|value| value.is_finite()) && second.iter().all(|value| value.is_nan()));
    }

    batch.write_inputs(&generate_inputs(20, 2));
    batch.stream.launch_graph(&graph);
    batch.check_status().unwrap();
    batch.assert_matches_cpu(&generate_inputs(20, 2));
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn captured_solve_that_misses_tol_reports_the_error_of_a_waiting_call() {
    let batch = DeviceBatch::new(20, create_solver().max_iterations(2));
    let expected = batch.run_passes().unwrap_err();
    assert!(matches!(expected.error, Error::NotConverged { .. }));
    let graph = batch.stream.capture_graph(|| assert_eq!(batch.run_passes().unwrap(), Completion::Pending));
    batch.stream.launch_graph(&graph);
    assert_eq!(batch.check_status().unwrap_err().to_string(), expected.to_string());
    assert!(batch.download_outputs().iter().flatten().all(|value| value.is_nan()));
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn step_with_sinkhorn_nodes_is_one_graph_and_one_wait() {
    let (mut tape, mut optimizer) = (Tape::new(open_gpu(), Precision::F32), Optimizer::sgd(0.1, 0.0));
    let x = tape.parameter(&generate_points(0, 12, DIMENSION)).unwrap();
    let y = tape.constant(&generate_points(1, 10, DIMENSION)).unwrap();
    let divergence = tape.sinkhorn_divergence(&create_solver(), Transport::points(x, y)).unwrap();
    let costs = tape.squared_distances(x, y).unwrap();
    let plan = tape.sinkhorn_plan(&create_solver().fixed_iterations(3), Transport::matrix(costs)).unwrap();
    let point_plan = tape.sinkhorn_plan(&create_solver(), Transport::points(x, y)).unwrap();
    let plans = tape.add(plan, point_plan).unwrap();
    let loss = tape.dot(plans, costs, Axis::All).and_then(|cost| tape.add(divergence, cost)).unwrap();
    let mut losses = Vec::new();
    if let Some(counts) = count_warm_call(6, || losses.push(tape.step(loss, &mut optimizer).unwrap())) {
        assert_eq!((counts.graph_launches, counts.kernel_launches, counts.waits), (1, 0, 1), "{counts:?}");
    }
    assert!(losses.is_sorted_by(|previous, next| next < previous), "{losses:?}");
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn labels_in_device_memory_have_constant_transfers() {
    let (stream, runtime) = (CallerStream::get_default(0), Runtime::new(open_gpu()));
    let [small, large] = [20, 700].map(|n| {
        let points = generate_points(0, n, DIMENSION);
        let labels: Vec<f32> = (0..n).map(|i| (i * i % 23) as f32 - 7.5).collect();
        let labelled = |x, labels| Conditional::within(x, 0.5).label_columns(labels, labels);
        let expected = labelled(points.view(), MatrixView::column(&labels)).values(&Runtime::default());
        let addresses =
            [points.as_slice(), &labels, &vec![0.0; n]].map(|values| stream.upload_values(values));
        stream.download_values(addresses[2], n);
        // SAFETY: the buffers have these shapes, `download_values` has waited for their uploads, and they are never freed.
        let (x, labels) = unsafe {
            (
                MatrixView::<f32>::on_card(addresses[0], (n, DIMENSION), (DIMENSION, 1)),
                MatrixView::<f32>::on_card(addresses[1], (n, 1), (1, 1)),
            )
        };
        let counts = count_warm_call(1, || {
            // SAFETY: as above.
            let out = unsafe { Destination::on_card(addresses[2], n, Dtype::F32) };
            labelled(x, labels).values_into(&runtime, out).unwrap();
        });
        let expected: Vec<f32> = expected.unwrap().into_iter().map(|value| value as f32).collect();
        assert_all_close(&stream.download_values(addresses[2], n), &expected);
        counts.map(|counts| (counts.waits, counts.uploaded_bytes, counts.downloaded_bytes))
    });
    // The larger sort has a team of blocks, and uploads its barrier.
    if let Some((small, large)) = small.zip(large) {
        assert_eq!((small.0, large.0, small.1 + 128, small.2), (1, 1, large.1, large.2));
    }
}

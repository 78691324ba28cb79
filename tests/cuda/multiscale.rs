//! Large, low-dimensional point clouds, which the GPU sorts and coarsens itself.

use wasserkern::half::bf16;
use wasserkern::{
    Completion, Destination, Device, Dtype, Loss, LossGradients, Matrix, MatrixView, Problem, Sinkhorn,
};

use crate::caller_stream::CallerStream;
use crate::comparisons::{assert_matches_cpu, generate_points, open_gpu};
use crate::driver_counts::{count_driver_calls, is_emulated};

/// Sizes just above the multiscale threshold of the emulator's 2 SMs, or of up to 160.
fn get_shape() -> (usize, usize) {
    open_gpu();
    if is_emulated() { (1700, 1800) } else { (22_000, 23_000) }
}

/// Whether the emulator has so many SMs that every problem here is below the thresholds, and is solved densely.
fn has_many_emulated_sms() -> bool {
    open_gpu();
    is_emulated() && std::env::var("EMULATOR_SM_COUNT").is_ok_and(|count| count != "2")
}

/// Points in the plane with `distinct_count` different values, if there are that many.
fn generate_duplicates(seed: u64, len: usize, distinct_count: usize) -> Matrix<f32> {
    let indices: Vec<_> = (0..len).map(|i| i * 7 % distinct_count).collect();
    wasserkern::View::from(&generate_points(seed, distinct_count, 2)).select_rows(&indices).unwrap()
}

/// The values, and the gradients in `x`, `y`, `a` and `b`.
fn compute_losses(solver: &Sinkhorn<'_>, losses: &[Loss<'_>], lens: [usize; 2]) -> Vec<Vec<f64>> {
    let mut records = vec![0.0; losses.iter().map(Loss::count_record_elements).sum()];
    let mut outputs =
        [losses.len(), 2 * lens[0], 2 * lens[1], lens[0], lens[1]].map(|len| vec![f64::NAN; len]);
    let [values, x, y, a, b] = outputs.each_mut().map(|out| Some(out.as_mut_slice().into()));
    solver.solve_losses(losses, records.as_mut_slice().into(), values).unwrap();
    let factors: Vec<_> = (0..losses.len()).map(|index| 1.5 - index as f64).collect();
    let grad_output = Some(MatrixView::column(&factors).into());
    solver
        .compute_loss_gradients(
            losses,
            MatrixView::column(&records),
            grad_output,
            LossGradients { x, y, a, b },
        )
        .unwrap();
    outputs.into()
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn batch_of_sorted_and_dense_losses_matches_cpu() {
    // A dense solve of this size still has a team of many blocks.
    let (n, m) = if has_many_emulated_sms() { (570, 600) } else { get_shape() };
    let (x, y, z) =
        (generate_duplicates(1, n, 300), generate_duplicates(2, m, 200), generate_points(3, 9, 2));
    let a: Vec<_> = (0..n).map(|i| (i % 4) as f64 / n as f64).collect();
    let large =
        Loss::points(&x, &y).weights(Some(MatrixView::column(&a).into()), None).unbalanced(Some(1.0), None);
    let losses = [
        Loss::points(&z, &y).unbalanced(Some(1.0), None),
        large.debias(true),
        Loss::points(&x, &z).unbalanced(None, Some(1.0)),
    ];
    assert_matches_cpu(2e-3, |device| {
        compute_losses(&Sinkhorn::new().eps(0.02).tol(3e-5).device(device), &losses, [2 * n + 9, 2 * m + 9])
    });
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn fixed_iterations_on_duplicates_and_their_gradients_match_cpu() {
    let (n, m) = get_shape();
    let (x, y) = (generate_duplicates(1, n, 300), generate_duplicates(2, m, 200));
    let a: Vec<_> = (0..n).map(|i| (i % 7) as f64 / n as f64).collect();
    let problem = Problem::points(&x, &y).weights(Some(&a), None).unbalanced(Some(2.0), None);
    assert_matches_cpu(1e-3, |device| {
        let solver = Sinkhorn::new().fixed_iterations(2).device(device);
        let solution = solver.solve(&problem).unwrap();
        let gradient = solver.coupling(&problem, &solution).unwrap().gradient_y().unwrap();
        vec![vec![solution.eps], vec![solution.value], solution.f, solution.g, gradient.into_vec()]
    });
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn merging_duplicates_hides_no_invalid_entry() {
    let (n, m) = get_shape();
    let (x, y) = (generate_duplicates(1, n, 10), generate_duplicates(2, m, 10));
    let (mut a, mut g, zeros) = (vec![1.0 / n as f64; n], vec![0.0; m], vec![0.0; n]);
    (a[0], a[900], g[901]) = (3.0 / n as f64, -1.0 / n as f64, f64::NAN);
    let (solver, loss) = (Sinkhorn::new().device(open_gpu()), Loss::points(&x, &y));
    for (loss, entry) in [
        (loss.weights(Some(MatrixView::column(&a).into()), None), "a[900]"),
        (loss.warm_start(MatrixView::column(&zeros), MatrixView::column(&g)), "g[901]"),
    ] {
        let mut record = vec![0.0; loss.count_record_elements()];
        let message =
            solver.solve_losses(&[loss], record.as_mut_slice().into(), None).unwrap_err().to_string();
        assert!(message.contains(entry), "{message}");
    }
}

/// Points, a record, a value and a gradient in `x` in device memory.
struct ResidentLoss {
    stream: CallerStream,
    shape: (usize, usize),
    addresses: [u64; 5],
}

impl ResidentLoss {
    fn new(x: &Matrix<f32>, y: &Matrix<f32>) -> Self {
        let stream = CallerStream::create(0);
        let [record, value, gradient] = [8 * Loss::points(x, y).count_record_elements(), 4, 8 * x.rows()]
            .map(|bytes| stream.allocate_bytes(bytes));
        let addresses =
            [stream.upload_values(x.as_slice()), stream.upload_values(y.as_slice()), record, value, gradient];
        Self { stream, shape: (x.rows(), y.rows()), addresses }
    }

    fn get_device(&self) -> Device {
        // SAFETY: the stream lives until the process exits.
        unsafe { open_gpu().on_stream(self.stream.handle) }.unwrap()
    }

    fn get_loss(&self) -> Loss<'_> {
        // SAFETY: `new` has uploaded points of these shapes, and nothing frees them.
        let view_points = |index: usize, len| unsafe {
            MatrixView::<f32>::on_card(self.addresses[index], (len, 2), (2, 1))
        };
        Loss::points(view_points(0, self.shape.0), view_points(1, self.shape.1))
    }

    fn solve_loss(&self, solver: &Sinkhorn<'_>, loss: Loss<'_>) -> Completion {
        let [_, _, record, value, _] = self.addresses;
        // SAFETY: `new` has allocated both with these sizes.
        let (record, value) = unsafe {
            (
                Destination::on_card(record, loss.count_record_elements(), Dtype::F64),
                Destination::on_card(value, 1, Dtype::F32),
            )
        };
        solver.solve_losses(&[loss], record, Some(value)).unwrap()
    }

    fn compute_gradient(&self, solver: &Sinkhorn<'_>) {
        let (loss, [_, _, record, _, gradient]) = (self.get_loss(), self.addresses);
        // SAFETY: `new` has allocated both with these sizes.
        let (record, x) = unsafe {
            (
                MatrixView::on_card(record, (loss.count_record_elements(), 1), (1, 1)),
                Destination::on_card(gradient, 2 * self.shape.0, Dtype::F32),
            )
        };
        solver
            .compute_loss_gradients(&[loss], record, None, LossGradients { x: Some(x), ..Default::default() })
            .unwrap();
    }

    fn download_results(&self) -> Vec<Vec<f64>> {
        let download = |(index, len): (usize, _)| {
            self.stream.download_values(self.addresses[index], len).into_iter().map(f64::from).collect()
        };
        [(3, 1), (4, 2 * self.shape.0)].map(download).into()
    }
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn multiscale_solve_and_gradient_of_device_inputs_transfer_no_vector() {
    let (n, m) = get_shape();
    let (x, y) = (generate_points(1, n, 2), generate_points(2, m, 2));
    let (resident, solver) = (ResidentLoss::new(&x, &y), Sinkhorn::new().eps(0.004).tol(3e-3));
    assert_matches_cpu(0.05, |device| {
        if !device.is_gpu() {
            let results = compute_losses(&solver, &[Loss::points(&x, &y)], [n, m]);
            return vec![results[0].clone(), results[1].iter().map(|entry| entry / 1.5).collect()];
        }
        let solver = solver.clone().device(resident.get_device());
        let solve = || assert_eq!(resident.solve_loss(&solver, resident.get_loss()), Completion::Completed);
        if is_emulated() {
            let counts =
                [count_driver_calls(solve), count_driver_calls(|| resident.compute_gradient(&solver))];
            // One column of f32 has more bytes than either total.
            assert!(
                counts[0].uploaded_bytes < 4 * n as u64 && counts[0].downloaded_bytes < 2000,
                "{counts:?}"
            );
            assert!(counts[0].waits <= 8, "{counts:?}");
            assert!(counts[1].uploaded_bytes < 4 * n as u64 && counts[1].kernel_launches <= 5, "{counts:?}");
            assert_eq!((counts[1].waits, counts[1].downloaded_bytes), (0, 0));
        } else {
            solve();
            resident.compute_gradient(&solver);
        }
        resident.download_results()
    });
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn captured_solve_sorts_the_points_of_each_replay() {
    let (n, m) = get_shape();
    let (x, y) = (generate_points(1, n, 2), generate_points(2, m, 2));
    let (resident, solver) =
        (ResidentLoss::new(&generate_points(3, n, 2), &y), Sinkhorn::new().eps(0.004).fixed_iterations(1));
    assert_matches_cpu(1e-3, |device| {
        if !device.is_gpu() {
            let results = compute_losses(&solver, &[Loss::points(&x, &y)], [n, m]);
            return vec![results[0].clone(), results[1].iter().map(|entry| entry / 1.5).collect()];
        }
        let solver = solver.clone().device(resident.get_device());
        let graph = resident.stream.capture_graph(|| {
            assert_eq!(resident.solve_loss(&solver, resident.get_loss()), Completion::Pending);
            resident.compute_gradient(&solver);
        });
        resident.stream.write_values(resident.addresses[0], x.as_slice());
        resident.stream.launch_graph(&graph);
        resident.download_results()
    });
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn sorted_half_precision_weights_are_equalised() {
    let (n, m) = get_shape();
    let (x, y) = (generate_duplicates(1, n, n / 2), generate_points(2, m, 2));
    let a: Vec<_> = (0..n).map(|i| bf16::from_f64([0.499, 1.497][i % 2] / n as f64)).collect();
    assert!((a.iter().map(|weight| weight.to_f64()).sum::<f64>() - 1.0).abs() > 2e-4);
    let loss = Loss::points(&x, &y).weights(Some(MatrixView::column(&a).into()), None);
    assert_matches_cpu(0.01, |device| {
        let (mut record, mut value) = (vec![0.0; loss.count_record_elements()], vec![0.0]);
        let solver = Sinkhorn::new().eps(0.01).tol(0.01).device(device);
        solver
            .solve_losses(&[loss], record.as_mut_slice().into(), Some(value.as_mut_slice().into()))
            .unwrap();
        vec![value]
    });
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn plan_product_of_large_clouds_sorts_on_the_device() {
    if has_many_emulated_sms() {
        return;
    }
    let (n, m) = if is_emulated() { (7100, 7200) } else { (330_000, 340_000) };
    let (x, y, v) =
        (generate_duplicates(1, n, 300), generate_duplicates(2, m, 200), generate_points(3, m, 1));
    let b: Vec<_> = (0..m).map(|j| (j % 4) as f64 / (1.5 * m as f64)).collect();
    let (problem, solver) =
        (Problem::points(&x, &y).weights(None, Some(&b)), Sinkhorn::new().eps(0.01).tol(0.01));
    let solution = solver.clone().device(Device::cpu()).solve(&problem).unwrap();
    assert_matches_cpu(1e-4, |device| {
        let solver = solver.clone().device(device.clone());
        let coupling = solver.coupling(&problem, &solution).unwrap();
        let product = coupling.apply(&v).unwrap();
        if device.is_gpu() && is_emulated() {
            // A sort, a merge of each side's duplicates, two copies and the product.
            let counts = count_driver_calls(|| drop(coupling.apply(&v).unwrap()));
            assert_eq!((counts.kernel_launches, counts.waits), (6, 3), "{counts:?}");
            assert!(counts.downloaded_bytes < 9 * (n + m) as u64, "{counts:?}");
        }
        vec![product.into_vec(), coupling.barycentric_map().unwrap().into_vec()]
    });
}

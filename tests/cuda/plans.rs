//! The waits of plan reductions and gradients, and their fallback to f64.

use wasserkern::{Device, Loss, LossGradients, Matrix, MatrixView, Problem, Sinkhorn};

use crate::comparisons::generate_points;
use crate::driver_counts::{count_driver_calls, is_emulated};

fn create_solver(device: Device) -> Sinkhorn<'static> {
    Sinkhorn::new().eps(0.1).device(device)
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn each_reduction_and_the_gradients_of_a_divergence_launch_and_wait_once() {
    let (x, y, solver) =
        (generate_points(1, 30, 3), generate_points(2, 40, 3), create_solver(Device::cuda(0).unwrap()));
    let problem = Problem::points(&x, &y).unbalanced(Some(1.0), None);
    let divergence = create_solver(Device::cpu()).divergence(&problem).unwrap();
    let coupling = solver.coupling(&problem, &divergence.xy).unwrap();
    let calls: [(&str, &(dyn Fn() + Sync)); _] = [
        ("plan", &|| drop(coupling.plan::<f32>().unwrap())),
        ("plan_into", &|| coupling.plan_into(&mut [0.0f32; 1200][..]).unwrap()),
        ("apply", &|| drop(coupling.apply(&y).unwrap())),
        ("barycentric_map", &|| drop(coupling.barycentric_map().unwrap())),
        ("gradient_y", &|| drop(coupling.gradient_y().unwrap())),
        ("divergence_gradients", &|| drop(solver.divergence_gradients(&problem, &divergence).unwrap())),
    ];
    for (name, call) in calls {
        call();
        if is_emulated() {
            // A second launch would be that of the f64 module.
            let counts = count_driver_calls(call);
            assert_eq!((counts.waits, counts.kernel_launches + counts.graph_launches), (1, 1), "{name}");
        }
    }
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn gradients_reject_points_modified_after_the_solve() {
    let (x, y, solver) =
        (generate_points(1, 30, 3), generate_points(2, 40, 3), create_solver(Device::cuda(0).unwrap()));
    let divergence = create_solver(Device::cpu()).divergence(&Problem::points(&x, &y)).unwrap();
    let mut invalid = x.clone();
    invalid.as_mut_slice()[4] = f32::NAN;
    for (x, expected) in [(generate_points(3, 30, 3), "has changed since the solve"), (invalid, "NaN")] {
        let error = solver.divergence_gradients(&Problem::points(&x, &y), &divergence).unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
}

/// The outlier has no weight, so the record does not ask for f64. But scaled with it, the other points underflow in f16.
#[test]
#[ignore = "needs a GPU or the emulator"]
fn points_beyond_the_range_of_the_f32_tiles_fall_back_to_f64() {
    let (mut x, y) = (generate_points(1, 30, 6), generate_points(2, 40, 6));
    let mut a = [1.0 / 29.0; 30];
    a[0] = 0.0;
    let (cpu, cuda) = (create_solver(Device::cpu()), create_solver(Device::cuda(0).unwrap()));
    fn build_loss<'a>(x: &'a Matrix<f32>, y: &'a Matrix<f32>, a: &'a [f64]) -> [Loss<'a>; 1] {
        [Loss::points(x, y).weights(Some(MatrixView::column(a).into()), None)]
    }
    let mut record = vec![0.0; build_loss(&x, &y, &a)[0].count_record_elements()];
    cpu.solve_losses(&build_loss(&x, &y, &a), record.as_mut_slice().into(), None).unwrap();
    let solution = cpu.solve(&Problem::points(&x, &y).weights(Some(&a), None)).unwrap();
    let compute_results = |solver: &Sinkhorn<'_>, x: &Matrix<f32>| {
        let mut gradient = vec![0.0; 40 * 6];
        let outputs = LossGradients { y: Some(gradient.as_mut_slice().into()), ..Default::default() };
        solver
            .compute_loss_gradients(&build_loss(x, &y, &a), MatrixView::column(&record), None, outputs)
            .unwrap();
        let problem = Problem::points(x, &y).weights(Some(&a), None);
        [gradient, solver.coupling(&problem, &solution).unwrap().apply(&y).unwrap().into_vec()].concat()
    };
    let expected = compute_results(&cpu, &x);
    x.as_mut_slice()[0] = 1e12;
    for (actual, expected) in compute_results(&cuda, &x).into_iter().zip(expected) {
        assert!((actual - expected).abs() < 1e-6, "{actual} != {expected}");
    }
}

//! Batches of cost matrices: plans, tiny problems in SIMD lanes, and a cost that the problems share.

use std::ops::ControlFlow;
use std::sync::Mutex;

use approx::assert_relative_eq;
use wasserkern::{
    Destination, Device, Error, Loss, Matrix, MatrixBatch, MatrixView, Problem, Progress, Sinkhorn, View,
};

use crate::support::*;

fn solve_plans(solver: &Sinkhorn<'_>, batch: &MatrixBatch<'_>) -> Vec<f32> {
    let mut plans = vec![f32::NAN; batch.shape().iter().product()];
    solver.solve_plans(batch, plans.as_mut_slice().into()).unwrap();
    plans
}

/// Compares each plan of `batch` with that of the reference backend, under uniform weights.
fn assert_plans_match_reference(solver: &Sinkhorn<'_>, batch: &MatrixBatch<'_>, tolerance: f64) {
    let ([_, n, m], reference) = (batch.shape(), solver.clone().device(Device::reference()));
    for (index, plan) in solve_plans(solver, batch).chunks(n * m).enumerate() {
        let expected = solve_plan(&reference, &Problem::matrix(batch.get_costs(index)));
        assert_l1_close(
            &plan.iter().map(|&entry| entry.into()).collect::<Vec<_>>(),
            expected.as_slice(),
            tolerance,
        );
    }
}

#[test]
fn plans_match_reference_where_scaling_needs_absorption_or_declines() {
    for (n, m) in [(5, 3), (37, 33)] {
        for (eps, iteration_count) in [(0.5, 3), (0.02, 60)] {
            let solver = create_test_solver().eps(eps).fixed_iterations(iteration_count);
            // A GPU has only the log-domain solver, which resolves costs of up to 1e12 · eps.
            let mask = if solver.get_device().is_gpu() { 1e12 * eps } else { 1e12 };
            // The problems need, in turn: nothing special, f64, masked rows and columns, and the log domain.
            let c: Matrix<f32> =
                map_entries(&draw_matrix::<f32>(1, 4 * n, m), |row, j, c| match (row / n, row % n) {
                    (1, i) => c + 1e4 * i as f64,
                    (2, i) if i < 3 || j == 0 => mask,
                    (3, _) => 100.0 * c,
                    _ => c,
                });
            assert_plans_match_reference(&solver, &MatrixBatch::stacked(&c, 4).unwrap(), 1e-3);
        }
    }
}

#[test]
fn plans_match_reference_to_tolerance_and_at_default_eps() {
    let c = draw_matrix::<f32>(1, 3 * 6, 7);
    let batch = MatrixBatch::stacked(&c, 3).unwrap();
    assert_plans_match_reference(&create_test_solver().tol(1e-7), &batch, 1e-5);
    assert_plans_match_reference(&create_test_solver().fixed_iterations(4), &batch, 1e-4);
}

#[test]
fn large_plan_has_same_bits_on_any_thread_count() {
    let (c, solver) = (draw_matrix::<f32>(1, 701, 603), create_test_solver().eps(0.1).fixed_iterations(2));
    let batch = MatrixBatch::shared(&c, 1).unwrap();
    let [serial, parallel] = [1, 3].map(|thread_count| {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(thread_count).build().unwrap();
        pool.install(|| solve_plans(&solver, &batch))
    });
    assert_eq!(serial, parallel);
    assert_plans_match_reference(&solver, &batch, 1e-5);
}

#[test]
fn tiny_solutions_meet_tolerances_with_same_bits_in_any_batch() {
    let shapes = [(4, 4), (3, 9), (12, 5)];
    let inputs: Vec<_> =
        (0..27)
            .map(|seed| {
                let (n, m) = shapes[seed as usize % 3];
                // A penalty leaves some problems to the general solver.
                let c: Matrix<f32> = map_entries(&draw_matrix::<f32>(seed, n, m), |i, j, c| {
                    if seed % 4 == 0 && i == j { 1e6 } else { c }
                });
                (c, draw_weights(seed, n), [draw_weights(seed + 1, m - 1), vec![0.0]].concat())
            })
            .collect();
    let problems: Vec<_> =
        inputs.iter().map(|(c, a, b)| Problem::matrix(c).weights(Some(a), Some(b))).collect();
    let (solver, reference) = (create_test_solver(), Sinkhorn::new().device(Device::reference()).tol(1e-5));
    for ((problem, (c, a, b)), result) in problems.iter().zip(&inputs).zip(solver.solve_batch(&problems)) {
        let (actual, expected) = (result.unwrap(), reference.solve(problem).unwrap());
        assert_eq!(actual, solver.solve(problem).unwrap());
        assert!(compute_marginal_error(&actual, &map_entries(c, |_, _, c| c), a, b) <= 1e-3);
        assert_relative_eq!(actual.eps, expected.eps, max_relative = 1e-5);
        assert_relative_eq!(actual.value, expected.value, max_relative = 1e-2);
        assert_relative_eq!(actual.transport_cost, expected.transport_cost, max_relative = 1e-2);
    }
}

#[test]
fn invalid_batch_names_problem_and_entry() {
    let solver = create_test_solver().eps(1.0).fixed_iterations(2);
    for (n, m, value) in
        [(3, 4, f64::NAN), (40, 41, f64::NAN), (3, 4, f64::NEG_INFINITY), (40, 41, f64::NEG_INFINITY)]
    {
        // The entry is in a row without weight.
        let c: Matrix<f32> = build_matrix(3 * n, m, |i, j| if (i, j) == (n, 2) { value } else { 1.0 });
        let a = [vec![0.0], build_uniform_weights(n - 1)].concat();
        let batch = MatrixBatch::stacked(&c, 3)
            .unwrap()
            .weights(Some(MatrixView::new(&a, 1, n).unwrap().into()), None);
        let error = solver.solve_plans(&batch, vec![0.0f32; 3 * n * m].as_mut_slice().into()).unwrap_err();
        assert!(error.to_string().starts_with("problem 1: c[0, 2]: is"), "{error}");
    }
    let c = draw_matrix::<f32>(1, 6, 2);
    let get_message = |batch: MatrixBatch<'_>, len: usize| {
        solver.solve_plans(&batch, vec![0.0f32; len].as_mut_slice().into()).unwrap_err().to_string()
    };
    let batch = MatrixBatch::stacked(&c, 3).unwrap();
    assert!(get_message(batch, 11).starts_with("plans: holds 11"));
    assert!(get_message(batch.weights(Some((&c).into()), None), 12).starts_with("a: has 6 rows"));
    assert!(MatrixBatch::stacked(&c, 4).is_err() && MatrixBatch::shared(&c, 0).is_err());
    assert!(MatrixBatch::strided(c.as_slice(), [3, 2, 2], [5, 2, 1]).is_err());
}

#[test]
fn scaling_reports_every_iteration_and_can_be_cancelled() {
    for n in [4, 40] {
        let (c, reported) = (draw_matrix::<f32>(1, n, n), Mutex::new(Vec::new()));
        let observer = |progress| {
            let Progress::Iteration { iterations, .. } = progress else { return ControlFlow::Continue(()) };
            reported.lock().unwrap().push(iterations);
            if iterations == 5 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        let solver = create_test_solver().fixed_iterations(9).observer(&observer);
        assert!(matches!(solver.solve(&Problem::matrix(&c)), Err(Error::Cancelled)));
        assert_eq!(reported.into_inner().unwrap(), [1, 2, 3, 4, 5]);
    }
}

#[test]
fn shared_cost_gradient_is_weighted_sum_of_plans() {
    let (n, m, factors) = (40, 30, [2.0, -1.0, 0.5]);
    let c = draw_matrix::<f64>(1, n, m);
    let weights =
        [0, 25, 39].map(|zero_count| [vec![0.0; zero_count], draw_weights(2, n - zero_count)].concat());
    let losses =
        weights.each_ref().map(|a| Loss::matrix(&c).weights(Some(MatrixView::column(a).into()), None));
    let (solver, mut records) =
        (create_test_solver().eps(0.1), vec![0.0; 3 * losses[0].count_record_elements()]);
    solver.solve_losses(&losses, records.as_mut_slice().into(), None).unwrap();
    let (mut actual, mut expected) = (vec![f64::NAN; n * m], vec![0.0; n * m]);
    let (records, grad_output) =
        (MatrixView::column(&records), Some(View::from(MatrixView::column(&factors))));
    solver
        .compute_shared_cost_gradient(&losses, records, grad_output, Destination::from(&mut actual[..]))
        .unwrap();
    for (a, factor) in weights.iter().zip(factors) {
        let plan = solve_plan(&solver, &Problem::matrix(&c).weights(Some(a), None));
        expected.iter_mut().zip(plan.as_slice()).for_each(|(sum, entry)| *sum += factor * entry);
    }
    assert_l1_close(&actual, &expected, 1e-12);
}

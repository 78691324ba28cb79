//! Batches of losses, against single solves and their couplings.

use wasserkern::half::bf16;
use wasserkern::{
    BatchError, Completion, Cost, Error, Loss, LossGradients, Matrix, MatrixView, Problem, Sinkhorn,
};

use crate::support::*;

/// The values and the records.
fn solve_losses(solver: &Sinkhorn<'_>, losses: &[Loss<'_>]) -> Result<(Vec<f64>, Vec<f64>), BatchError> {
    let mut values = vec![f64::NAN; losses.len()];
    let mut records = vec![f64::NAN; losses.iter().map(Loss::count_record_elements).sum()];
    let completion =
        solver.solve_losses(losses, records.as_mut_slice().into(), Some(values.as_mut_slice().into()))?;
    assert_eq!(completion, Completion::Completed);
    Ok((values, records))
}

#[track_caller]
fn assert_batch_error<T>(result: Result<T, BatchError>, expected_prefix: &str) {
    let message = result.map(drop).unwrap_err().to_string();
    assert!(message.starts_with(expected_prefix), "{message:?} does not start with {expected_prefix:?}");
}

#[test]
fn mixed_batch_matches_single_solves() {
    let (x, y, z): (Matrix<f64>, Matrix<f64>, Matrix<f64>) =
        (draw_matrix(1, 9, 3), draw_matrix(2, 14, 3), draw_matrix(3, 5, 3));
    let (a, b, factors) = (draw_weights(4, 9), draw_weights(5, 5), [2.0, -0.5]);
    let losses = [
        Loss::points(&x, &y).cost(Cost::L1).weights(Some(MatrixView::column(&a).into()), None),
        Loss::points(&y, &z)
            .debias(true)
            .weights(None, Some(MatrixView::column(&b).into()))
            .unbalanced(Some(2.0), None),
    ];
    let solver = create_test_solver().eps(0.3).tol(1e-9);
    let (values, records) = solve_losses(&solver, &losses).unwrap();
    solver.check_losses(&losses, MatrixView::column(&records)).unwrap();
    let mut actual = [23 * 3, 19 * 3, 23, 19].map(|len| vec![f64::NAN; len]);
    let [out_x, out_y, out_a, out_b] = actual.each_mut().map(|out| Some(out.as_mut_slice().into()));
    let outputs = LossGradients { x: out_x, y: out_y, a: out_a, b: out_b };
    let grad_output = Some(MatrixView::column(&factors).into());
    solver.compute_loss_gradients(&losses, MatrixView::column(&records), grad_output, outputs).unwrap();

    let problem = Problem::points(&x, &y).cost(Cost::L1).weights(Some(&a), None);
    let solution = solver.solve(&problem).unwrap();
    let coupling = solver.coupling(&problem, &solution).unwrap();
    let first = [
        coupling.gradient_x().unwrap().into_vec(),
        coupling.gradient_y().unwrap().into_vec(),
        coupling.gradient_a(),
        coupling.gradient_b(),
    ];
    let problem = Problem::points(&y, &z).weights(None, Some(&b)).unbalanced(Some(2.0), None);
    let divergence = solver.divergence(&problem).unwrap();
    let gradients = solver.divergence_gradients(&problem, &divergence).unwrap();
    let second = [gradients.x.into_vec(), gradients.y.into_vec(), gradients.a, gradients.b];
    assert_l1_close(&values, &[solution.value, divergence.value], 1e-9);
    for ((actual, first), second) in actual.iter().zip(first).zip(second) {
        let expected: Vec<f64> =
            first.iter().map(|g| g * factors[0]).chain(second.iter().map(|g| g * factors[1])).collect();
        assert_l1_close(actual, &expected, 1e-7);
    }
}

#[test]
fn matrix_gradient_is_the_plan_of_a_warm_start() {
    let (c, solver): (Matrix<f64>, _) = (draw_matrix(1, 6, 8), create_test_solver().eps(0.05).tol(1e-9));
    let solution = solver.solve(&Problem::matrix(&c)).unwrap();
    let (losses, limited) = ([Loss::matrix(&c)], solver.clone().max_iterations(3));
    let error = solve_losses(&limited, &losses).unwrap_err();
    assert!(
        matches!((error.index, error.error), (Some(0), Error::NotConverged { last, .. }) if last.iterations == 3)
    );

    let losses =
        losses.map(|loss| loss.warm_start(MatrixView::column(&solution.f), MatrixView::column(&solution.g)));
    let (records, mut plan) = (solve_losses(&limited, &losses).unwrap().1, vec![f64::NAN; 48]);
    let outputs = LossGradients { x: Some(plan.as_mut_slice().into()), ..Default::default() };
    solver.compute_loss_gradients(&losses, MatrixView::column(&records), None, outputs).unwrap();
    assert_l1_close(&plan, solve_plan(&solver, &Problem::matrix(&c)).as_slice(), 1e-8);
}

#[test]
fn half_precision_weights_are_equalised() {
    let (x, solver): (Matrix<f64>, _) = (draw_matrix(1, 7, 2), create_test_solver().eps(0.3).tol(1e-9));
    let weights = [bf16::from_f64(1.0 / 7.0); 7];
    let loss = Loss::points(&x, &x);
    let losses = [loss, loss.weights(Some(MatrixView::column(&weights).into()), None)];
    let values = solve_losses(&solver, &losses).unwrap().0;
    assert_l1_close(&values[..1], &values[1..], 1e-9);
}

#[test]
fn failed_loss_has_nan_results_and_leaves_the_others() {
    let (x, solver) = (MatrixView::column(&[0.0, 1.0]), create_test_solver().eps(1.0).tol(1e-9));
    let losses = [&[2.0, 3.0], &[2.0, f64::NAN]].map(|y| Loss::points(x, MatrixView::column(y)).debias(true));
    let (mut records, mut values, mut gradient) =
        (vec![0.0; 2 * losses[0].count_record_elements()], [0.0; 2], [0.0; 4]);
    let result =
        solver.solve_losses(&losses, records.as_mut_slice().into(), Some(values.as_mut_slice().into()));
    assert_batch_error(result, "problem 1: y[1, 0]: is NaN");
    assert_batch_error(
        solver.check_losses(&losses, MatrixView::column(&records)),
        "problem 1: y[1, 0]: is NaN",
    );
    let outputs = LossGradients { x: Some(gradient.as_mut_slice().into()), ..Default::default() };
    solver.compute_loss_gradients(&losses, MatrixView::column(&records), None, outputs).unwrap();
    assert_l1_close(&[values[0], gradient[0], gradient[1]], &[4.0, -2.0, -2.0], 1e-6);
    assert!([values[1], gradient[2], gradient[3]].iter().all(|value: &f64| value.is_nan()));
}

#[test]
fn invalid_shapes_and_options_are_named() {
    let (c, solver): (Matrix<f64>, _) = (draw_matrix(1, 3, 2), create_test_solver());
    let (loss, pair) = (Loss::matrix(&c), MatrixView::column(&[0.5, 0.5]));
    for (invalid, expected) in [
        (loss.weights(Some(pair.into()), None), "problem 1: a: has 2 entries for 3 points"),
        (loss.weights(None, Some(pair.transposed().into())), "problem 1: b: is 1 x 2; it must be 2 x 1"),
        (loss.warm_start(pair, pair), "problem 1: f: has 2 entries"),
        (loss.unbalanced(None, Some(-1.0)), "problem 1: rho_b: must be positive"),
        (loss.debias(true), "problem 1: c: a divergence needs point clouds"),
        (Loss::points(&c, pair), "problem 1: x and y need the same number of columns"),
    ] {
        assert_batch_error(solve_losses(&solver, &[loss, invalid]), expected);
    }
    assert_batch_error(solve_losses(&solver.clone().eps(0.0), &[loss]), "eps: must be positive");
    let mut narrow_records = vec![0.0f32; loss.count_record_elements()];
    assert_batch_error(
        solver.solve_losses(&[loss], narrow_records.as_mut_slice().into(), None),
        "records: holds",
    );

    let (records, mut out) = (solve_losses(&solver, &[loss]).unwrap().1, [0.0; 5]);
    let compute = |records, grad_output, outputs: LossGradients<'_>| {
        solver.compute_loss_gradients(&[loss], MatrixView::column(records), grad_output, outputs)
    };
    assert_batch_error(compute(&records[1..], None, LossGradients::default()), "records: is");
    assert_batch_error(
        compute(&records, Some(pair.into()), LossGradients::default()),
        "grad_output: is 2 x 1",
    );
    let outputs = LossGradients { x: Some(out.as_mut_slice().into()), ..Default::default() };
    assert_batch_error(compute(&records, None, outputs), "gradient_x: holds 5");
    let outputs = LossGradients { y: Some(out.as_mut_slice().into()), ..Default::default() };
    assert_batch_error(compute(&records, None, outputs), "problem 0: y: a gradient in y needs point clouds");
    assert!(solve_losses(&solver, &[]).unwrap().0.is_empty());
}

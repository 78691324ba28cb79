//! WDWD and log-squared transport: known values, optimality conditions and input validation.

use approx::{assert_abs_diff_eq, assert_relative_eq};
use wasserkern::{Device, Matrix, MatrixView, Regularised, Runtime, log_squared, wdwd};

use crate::common::create_test_runtime;
use crate::{assert_error_contains, draw_matrix};

/// `count` cost matrices with at most `max_rows` rows. The entries are uniform, skewed, heavy-tailed, tied or nearly
/// tied.
fn draw_cost_matrices(count: u64, max_rows: u64) -> impl Iterator<Item = Matrix<f64>> {
    let transforms: [fn(f64) -> f64; 5] = [
        |u| u,
        |u| u.powi(6),
        |u| 0.01 / (1.005 - u),
        |u| (4.0 * u).floor() / 4.0,
        |u| (3.0 * u).floor() / 3.0 + 1e-9 * u,
    ];
    (0..count).map(move |seed| {
        draw_matrix(
            seed,
            (1 + seed * 7 % max_rows) as usize,
            (2 + seed * 5 % (max_rows + 1)) as usize,
            transforms[seed as usize % 5],
        )
    })
}

/// Iterates the paper's update `phi -= lambda phi + p (c - <p, c>)`, with `p = softmax(phi)`, from `phi = 0` until the
/// step's L1 norm is below `1e-11 lambda`. Returns `p` and the objective.
fn run_paper_iteration(c: &[f64], lambda: f64) -> (Vec<f64>, f64) {
    let mut phi = vec![0.0f64; c.len()];
    loop {
        let normaliser: f64 = phi.iter().map(|phi| phi.exp()).sum();
        let p: Vec<f64> = phi.iter().map(|phi| phi.exp() / normaliser).collect();
        let (mean_cost, mut step_norm) = (p.iter().zip(c).map(|(p, c)| p * c).sum::<f64>(), 0.0);
        for ((phi, p), c) in phi.iter_mut().zip(&p).zip(c) {
            let step = lambda * *phi + p * (c - mean_cost);
            (*phi, step_norm) = (*phi - step, step_norm + step.abs());
        }
        assert!(step_norm.is_finite());
        if step_norm < 1e-11 * lambda {
            return (p, mean_cost + lambda / 2.0 * phi.iter().map(|phi| phi * phi).sum::<f64>());
        }
    }
}

#[test]
fn transport_costs_match_published_values() {
    let c = MatrixView::new(&[0.0, 1.0, 4.0, 2.0, 0.5, 3.0], 2, 3).unwrap();
    for runtime in [create_test_runtime(), Runtime::new(Device::reference())] {
        assert_abs_diff_eq!(wdwd(&runtime, c, 1.0).unwrap().transport_cost, 1.4506646057, epsilon = 1e-10);
        assert_abs_diff_eq!(wdwd(&runtime, c, 0.1).unwrap().transport_cost, 0.3206690575, epsilon = 1e-10);
        assert_abs_diff_eq!(log_squared(&runtime, c, 0.1).unwrap().transport_cost, 1.629880, epsilon = 1e-6);
    }
}

#[test]
fn wdwd_matches_paper_iteration_on_both_sides_of_discontinuity() {
    for c in draw_cost_matrices(60, 9) {
        let entry_count = c.as_slice().len() as f64;
        for lambda in [1.5, 0.9, 0.4, 0.1].map(|factor| factor / entry_count) {
            let (solution, (expected_plan, expected_value)) = (
                wdwd(&create_test_runtime(), &c, lambda).unwrap(),
                run_paper_iteration(c.as_slice(), lambda),
            );
            assert_abs_diff_eq!(solution.plan.as_slice(), &expected_plan[..], epsilon = 1e-8);
            assert_abs_diff_eq!(solution.value, expected_value, epsilon = 1e-10);
        }
    }
}

#[test]
fn wdwd_satisfies_fixed_point_equation_for_all_lambdas() {
    for (c, exponent) in
        draw_cost_matrices(60, 40).flat_map(|c| (-12..=12).map(move |exponent| (c.clone(), exponent)))
    {
        let lambda = 10f64.powi(exponent);
        let Regularised { plan, transport_cost, iterations, .. } =
            wdwd(&create_test_runtime(), &c, lambda).unwrap();
        let (p, entry_count) = (plan.as_slice(), plan.as_slice().len() as f64);
        let mean_log_p = p.iter().map(|p| p.ln()).sum::<f64>() / entry_count;
        for (p, c) in p.iter().zip(c.as_slice()) {
            assert_abs_diff_eq!(
                lambda * (p.ln() - mean_log_p),
                p * (transport_cost - c),
                epsilon = 1e-8 * lambda + 1e-15
            );
        }
        assert_abs_diff_eq!(p.iter().sum::<f64>(), 1.0, epsilon = 1e-12);
        assert!(iterations < 100, "iterations = {iterations}, lambda = {lambda}");
    }
}

#[test]
fn wdwd_of_large_matrix_matches_reference() {
    // Uniform, tied and nearly tied entries. On a CPU, the search starts on their histogram.
    let transforms: [fn(f64) -> f64; 3] =
        [|u| u, |u| (4.0 * u).floor() / 4.0, |u| 1.0 + (3.0 * u).floor() * (1.0 + 1e-9 * u)];
    for (transform, factor) in
        transforms.into_iter().flat_map(|f| [100.0, 1.0, 0.3, 1e-3].map(|factor| (f, factor)))
    {
        let (c, lambda) = (draw_matrix::<f64>(1, 83, 71, transform), factor / 5893.0);
        let [actual, expected] = [Device::cpu(), Device::reference()]
            .map(|device| wdwd(&Runtime::new(device), &c, lambda).unwrap());
        // The reference identifies the root, but its search may end at a relative error of 1e-9.
        let (p, transport_cost) = (actual.plan.as_slice(), actual.transport_cost);
        assert_relative_eq!(p, expected.plan.as_slice(), epsilon = 0.0, max_relative = 1e-8);
        assert_relative_eq!(actual.value, expected.value, max_relative = 1e-8);
        let mean_log_p = p.iter().map(|p| p.ln()).sum::<f64>() / p.len() as f64;
        for (p, c) in p.iter().zip(c.as_slice()) {
            assert_abs_diff_eq!(p.ln() - mean_log_p, p * (transport_cost - c) / lambda, epsilon = 1e-10);
        }
        assert!(actual.iterations <= 3, "iterations = {}, lambda = {lambda}", actual.iterations);
    }
}

#[test]
fn log_squared_is_feasible_and_stationary_for_all_lambdas() {
    for (c, exponent) in
        draw_cost_matrices(40, 40).flat_map(|c| (-7..=3).map(move |exponent| (c.clone(), 2 * exponent)))
    {
        let (lambda, (n, m)) = (10f64.powi(exponent), (c.rows(), c.cols()));
        let plan = log_squared(&create_test_runtime(), &c, lambda).unwrap().plan;
        (0..n).for_each(|i| {
            assert_abs_diff_eq!(plan.row(i).iter().sum::<f64>(), 1.0 / n as f64, epsilon = 1e-11)
        });
        (0..m).for_each(|j| {
            assert_abs_diff_eq!((0..n).map(|i| plan.row(i)[j]).sum::<f64>(), 1.0 / m as f64, epsilon = 1e-11)
        });
        // Stationarity: the objective's gradient has the form `f[i] + g[j]`.
        let compute_derivative =
            |i: usize, j: usize| c.row(i)[j] + 2.0 * lambda * plan.row(i)[j].ln() / plan.row(i)[j];
        for (i, j) in (0..n).flat_map(|i| (0..m).map(move |j| (i, j))) {
            assert_relative_eq!(
                compute_derivative(i, j) + compute_derivative(0, 0),
                compute_derivative(i, 0) + compute_derivative(0, j),
                epsilon = 1e-11,
                max_relative = 1e-11
            );
        }
    }
}

#[test]
fn constant_cost_gives_uniform_plan_and_invalid_input_is_rejected() {
    let runtime = create_test_runtime();
    type Solver<'a> = &'a dyn Fn(MatrixView<'_, f64>, f64) -> wasserkern::Result<Regularised>;
    let solvers: [Solver<'_>; 2] =
        [&|c, lambda| wdwd(&runtime, c, lambda), &|c, lambda| log_squared(&runtime, c, lambda)];
    for solve in solvers {
        for (entry_count, row_count) in [(1, 1), (6, 2)] {
            let solution = solve(
                MatrixView::new(&[-3.0; 6][..entry_count], row_count, entry_count / row_count).unwrap(),
                0.01,
            )
            .unwrap();
            assert_abs_diff_eq!(
                solution.plan.as_slice(),
                &vec![1.0 / entry_count as f64; entry_count][..],
                epsilon = 1e-14
            );
            assert_abs_diff_eq!(solution.transport_cost, -3.0, epsilon = 1e-13);
        }
        assert_error_contains(solve(MatrixView::column(&[0.0, f64::NAN]), 1.0), &["c[1, 0]"]);
        assert_error_contains(solve(MatrixView::column(&[f64::INFINITY]), 1.0), &["c[0, 0]"]);
        assert_error_contains(solve(MatrixView::column(&[]), 1.0), &["c", "empty"]);
        assert_error_contains(solve(MatrixView::column(&[1.0]), 0.0), &["lambda"]);
    }
    let extreme_costs = MatrixView::new(&[0.0, 1e100, 1e100, 0.0], 2, 2).unwrap();
    assert_error_contains(log_squared(&runtime, extreme_costs, 1e-300), &["lambda", "resolve"]);
    assert_abs_diff_eq!(
        wdwd(&runtime, extreme_costs, 1e-300).unwrap().plan.as_slice(),
        &[0.5, 0.0, 0.0, 0.5][..],
        epsilon = 1e-12
    );
}

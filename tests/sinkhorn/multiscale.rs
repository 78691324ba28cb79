//! Compares the multiscale solver on large point clouds with the dense solver on their cost matrix.

use std::ops::ControlFlow;

use wasserkern::{Cost, Error, Matrix, MatrixView, Problem, Progress, Real, Solution};

use crate::support::*;

#[path = "../common/driver_counts.rs"]
mod driver_counts;

const N: usize = 1750;
const M: usize = 1800;

/// `x` lies on a parabolic surface, apart from two outliers. `y` is uniform in a cube, and every tenth point is a
/// duplicate.
fn draw_point_clouds<T: Real>() -> [Matrix<T>; 2] {
    let (x, y) = (draw_matrix::<f32>(1, N, 3), draw_matrix::<f32>(2, M, 3));
    let map_to_surface = |i: usize, k, u: f64| {
        if i % 1000 == 7 {
            3.0 + u
        } else if k == 2 {
            f64::from(x.row(i)[0]).powi(2)
        } else {
            u
        }
    };
    [
        map_entries(&x, map_to_surface),
        map_entries(&y, |j, k, u| 0.3 + if j % 10 == 9 { y.row(j - 5)[k].into() } else { u }),
    ]
}

/// `N` x `M` points take the multiscale path on the CPU and on a GPU of up to 2 SMs, which only the emulator has.
fn is_solved_densely() -> bool {
    let read_sm_count = || std::env::var("EMULATOR_SM_COUNT").map_or(2, |count| count.parse().unwrap());
    get_test_device().is_gpu() && !(driver_counts::is_emulated() && read_sm_count() <= 2)
}

/// The marginal error of the untruncated plan, from one dense pass in f64.
fn compute_dense_marginal_error(
    problem: Problem<'_>,
    solution: &Solution,
    weights: [&[f64]; 2],
    rho: [Option<f64>; 2],
) -> f64 {
    let (solver, ones) = (create_test_solver(), [1.0; M]);
    let coupling = solver.coupling(&problem, solution).unwrap();
    let sums = [
        coupling.apply(MatrixView::column(&ones)),
        coupling.apply_transposed(MatrixView::column(&ones[..N])),
    ];
    let compute_side_error = |side: usize| {
        let compute_target = |(w, f): (&f64, &f64)| rho[side].map_or(*w, |rho| w * (-f / rho).exp());
        let target_marginal: Vec<f64> =
            weights[side].iter().zip([&solution.f, &solution.g][side]).map(compute_target).collect();
        compute_l1_distance(sums[side].as_ref().unwrap().as_slice(), &target_marginal)
    };
    compute_side_error(0) + compute_side_error(1)
}

#[test]
fn untruncated_plan_meets_marginal_tolerance() {
    let ([x, y], a, mut b) = (draw_point_clouds::<f32>(), draw_weights(3, N), draw_weights(4, M));
    (b[500], b[0]) = (b[..=500].iter().sum(), 0.0);
    b[..500].fill(0.0);
    let rhos = [[None, None], [Some(0.5), Some(0.1)], [None, Some(1.0)], [None, None]];
    for (cost, rho) in Cost::ALL.into_iter().zip(rhos) {
        let configure_problem =
            |problem| Problem::weights(problem, Some(&a), Some(&b)).unbalanced(rho[0], rho[1]);
        let solver = create_test_solver().relative_eps(if cost == Cost::L1 { 0.03 } else { 0.003 }).tol(3e-3);
        let (solution, c) = (
            solver.solve(&configure_problem(Problem::points(&x, &y).cost(cost))).unwrap(),
            compute_cost_matrix(&x, &y, cost),
        );
        let error =
            compute_dense_marginal_error(configure_problem(Problem::matrix(&c)), &solution, [&a, &b], rho);
        assert!(error <= 3e-3 && (error - solution.marginal_error).abs() <= 3e-3 / 8.0, "{cost}: {error}");
    }
}

#[test]
fn solution_matches_dense_solver_at_tight_tolerance() {
    let ([x, y], solver) = (draw_point_clouds::<f64>(), create_test_solver().eps(0.01).tol(1e-7));
    let (point_problem, c) = (Problem::points(&x, &y), compute_cost_matrix(&x, &y, Cost::SqEuclidean));
    let solution = solver.solve(&point_problem).unwrap();
    let dense_solution = solver.solve(&Problem::matrix(&c).warm_start(&solution.f, &solution.g)).unwrap();
    assert_eq!(dense_solution.iterations, 1);
    assert_l1_close(
        &[solution.value, solution.transport_cost],
        &[dense_solution.value, dense_solution.transport_cost],
        1e-7,
    );
}

#[test]
#[ignore = "native tier: dozens of passes over 5e7 pairs"]
fn truncated_coupling_matches_dense_coupling_on_row_subset() {
    const SUBSET_ROW_COUNT: usize = 200;
    let (x, y, solver) = (
        draw_matrix::<f64>(1, 7000, 2),
        draw_matrix::<f64>(2, 7200, 2),
        create_test_solver().eps(3e-4).tol(0.01),
    );
    let problem = Problem::points(&x, &y).unbalanced(Some(9.0), None);
    let solution = solver.solve(&problem).unwrap();
    let (mut subset_solution, a) = (solution.clone(), build_uniform_weights(7000));
    subset_solution.f.truncate(SUBSET_ROW_COUNT);
    let subset_problem = Problem::points(
        MatrixView::new(&x.as_slice()[..2 * SUBSET_ROW_COUNT], SUBSET_ROW_COUNT, 2).unwrap(),
        &y,
    );
    let subset_problem =
        subset_problem.weights(Some(&a[..SUBSET_ROW_COUNT]), None).unbalanced(Some(9.0), None);
    let couplings = [
        solver.coupling(&problem, &solution).unwrap(),
        solver.coupling(&subset_problem, &subset_solution).unwrap(),
    ];
    let assert_rows_match = |[full, subset]: [Matrix<f64>; 2]| {
        assert_l1_close(&full.as_slice()[..subset.as_slice().len()], subset.as_slice(), 1e-11)
    };
    assert_rows_match(couplings.each_ref().map(|coupling| coupling.apply(&y).unwrap()));
    assert_rows_match(couplings.each_ref().map(|coupling| coupling.gradient_x().unwrap()));
    // The 1000th largest entry of a row lies beyond the truncation radius.
    for k in [3, 1000] {
        let [full, subset] = couplings.each_ref().map(|coupling| coupling.matches(k).unwrap());
        assert_eq!(&full.columns.as_slice()[..SUBSET_ROW_COUNT * k], subset.columns.as_slice());
        assert_rows_match([full.mass, subset.mass]);
    }
    let invalid_y: Matrix<f64> = map_entries(&y, |j, _, u| if j == 4000 { f64::NAN } else { u });
    assert_error_contains(
        solver.coupling(&Problem::points(&x, &invalid_y), &solution).unwrap().gradient_x(),
        &["y[4000, 0]"],
    );
}

#[test]
fn multiscale_solve_supports_thread_pools_warm_starts_limits_and_cancellation() {
    let ([x, y], solver) = (draw_point_clouds::<f32>(), create_test_solver().relative_eps(0.003).tol(0.01));
    let problem = Problem::points(&x, &y);
    let solution = solver.solve(&problem).unwrap();
    let single_thread_pool = rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap();
    assert_eq!(single_thread_pool.install(|| solver.solve(&problem)).unwrap(), solution);
    assert_eq!(solver.solve(&problem.warm_start(&solution.f, &solution.g)).unwrap().iterations, 1);
    let mut restarted = solver.solve(&problem.warm_start(&[0.0; N], &[0.0; M])).unwrap();
    // A dense solve counts the evaluation of the rejected warm start.
    if is_solved_densely() && restarted.iterations == solution.iterations + 1 {
        restarted.iterations -= 1;
    }
    assert_eq!(restarted, solution);
    assert!(solver.divergence(&Problem::points(&y, &y)).unwrap().value.abs() <= 0.01 * solution.eps);

    let Err(Error::NotConverged { last, .. }) = solver.clone().tol(1e-5).max_iterations(2).solve(&problem)
    else {
        panic!("expected NotConverged with max_iterations = 2")
    };
    assert_eq!((last.f.len(), last.g.len(), last.iterations), (N, M, 2));
    assert_error_contains(
        solver.clone().observer(&|_: Progress| ControlFlow::Break(())).solve(&problem),
        &["cancelled"],
    );
    let invalid_y: Matrix<f32> = map_entries(&y, |j, _, u| if j == 1400 { f64::NAN } else { u });
    assert_error_contains(solver.solve(&Problem::points(&x, &invalid_y)), &["y[1400, 0]"]);
}

#[test]
fn duplicated_points_match_problem_on_distinct_points() {
    let [x, y] = [N, M].map(|point_count| {
        build_matrix::<f32>(point_count, 2, |i, k| (i % 2 * (point_count % 11 + k)) as f64)
    });
    let distinct_points = [&x, &y].map(|points| MatrixView::new(&points.as_slice()[..4], 2, 2).unwrap());
    let [actual, expected] =
        [Problem::points(&x, &y), Problem::points(distinct_points[0], distinct_points[1])]
            .map(|problem| create_test_solver().solve(&problem).unwrap());
    assert_l1_close(
        &[actual.value, actual.eps, actual.f[N - 1]],
        &[expected.value, expected.eps, expected.f[1]],
        1e-5,
    );
}

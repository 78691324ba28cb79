//! Iteration limits, warm starts, batches and observers.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicUsize, Ordering};

use approx::assert_abs_diff_eq;
use wasserkern::{Cost, Error, Matrix, Problem, Progress, Sinkhorn};

use crate::support::*;

#[test]
fn not_converged_error_holds_last_iterate_at_requested_eps() {
    let (x, y) = (draw_matrix::<f32>(1, 200, 2), draw_matrix::<f32>(2, 170, 2));
    let (problem, solver) = (Problem::points(&x, &y), create_test_solver().eps(3e-4));
    for max_iterations in [1, 2, 7, 20] {
        let Err(Error::NotConverged { last, .. }) =
            solver.clone().max_iterations(max_iterations).solve(&problem)
        else {
            panic!("expected NotConverged with max_iterations = {max_iterations}");
        };
        assert_eq!((last.iterations, last.eps), (max_iterations, 3e-4));
        let error = compute_marginal_error(
            &last,
            &compute_cost_matrix(&x, &y, Cost::SqEuclidean),
            &build_uniform_weights(200),
            &build_uniform_weights(170),
        );
        assert_abs_diff_eq!(last.marginal_error, error, epsilon = 1e-3);
        assert!(solver.solve(&problem.warm_start(&last.f, &last.g)).unwrap().marginal_error <= 1e-3);
    }
}

#[test]
fn warm_start_saves_iterations_and_bad_start_at_most_doubles_them() {
    for (n, m) in [(300, 200), (200, 300)] {
        let (x, y) = (draw_matrix::<f32>(1, n, 3), draw_matrix::<f32>(2, m, 3));
        let (problem, solver) = (Problem::points(&x, &y), create_test_solver().eps(2e-3));
        let cold = solver.solve(&problem).unwrap();
        assert!(solver.solve(&problem.warm_start(&cold.f, &cold.g)).unwrap().iterations <= 2);

        let perturbed_x: Matrix<f32> = map_entries(&x, |i, _, x| x + 1e-4 * (i as f64).sin());
        let warm = solver.solve(&Problem::points(&perturbed_x, &y).warm_start(&cold.f, &cold.g)).unwrap();
        assert!(
            2 * warm.iterations < cold.iterations,
            "iterations: warm {}, cold {}",
            warm.iterations,
            cold.iterations
        );

        for magnitude in [50.0, 1e30, 1e300] {
            let [f, g] = [n, m].map(|n| (0..n).map(|i| magnitude * (i as f64).sin()).collect::<Vec<_>>());
            let from_bad_start = solver.solve(&problem.warm_start(&f, &g)).unwrap();
            assert!(
                compute_marginal_error(
                    &from_bad_start,
                    &compute_cost_matrix(&x, &y, Cost::SqEuclidean),
                    &build_uniform_weights(n),
                    &build_uniform_weights(m)
                ) <= 1e-3
            );
            assert!(from_bad_start.iterations <= 2 * cold.iterations);
        }
    }
}

/// A CPU solve with this many rows for each column starts from a sample of them.
#[test]
fn many_rows_converge_in_fewer_iterations_than_their_cost_matrix() {
    let (n, m) = (9001, 4);
    let (x, y) = (draw_matrix::<f32>(1, n, 3), draw_matrix::<f32>(2, m, 3));
    let (mut a, b) = (draw_weights(3, n), draw_weights(4, m));
    (a[0], a[1]) = (a[0] + a[1], 0.0);
    let costs = compute_cost_matrix(&x, &y, Cost::SqEuclidean);
    let solver = Sinkhorn::new().eps(1e-3);
    for rho in [None, Some(0.5)] {
        let problems = [Problem::points(&x, &y), Problem::matrix(&costs)];
        let [sampled, unsampled] = problems
            .map(|problem| solver.solve(&problem.weights(Some(&a), Some(&b)).unbalanced(rho, rho)).unwrap());
        let transposed =
            solver.solve(&Problem::points(&y, &x).weights(Some(&b), Some(&a)).unbalanced(rho, rho)).unwrap();
        assert!(
            sampled.iterations < unsampled.iterations,
            "iterations: {} and {}",
            sampled.iterations,
            unsampled.iterations
        );
        assert_eq!((transposed.iterations, &transposed.f), (sampled.iterations, &sampled.g));
        let plans = [&sampled, &unsampled].map(|solution| reconstruct_plan(solution, &costs, &a, &b));
        assert_l1_close(plans[0].as_slice(), plans[1].as_slice(), 5e-3);
        assert!(rho.is_some() || compute_marginal_error(&sampled, &costs, &a, &b) <= 1e-3);
    }
}

#[test]
fn batch_results_match_individual_solves() {
    let sizes = [(5, 9), (130, 70), (1, 1), (1200, 1000), (33, 400)];
    let point_clouds = sizes.map(|(n, m)| (draw_matrix::<f32>(n as u64, n, 3), draw_matrix::<f32>(7, m, 3)));
    let mut problems: Vec<_> = point_clouds.iter().map(|(x, y)| Problem::points(x, y)).collect();
    problems.insert(2, problems[0].weights(Some(&[1.0]), None));
    let solver = create_test_solver().relative_eps(0.01);
    let results = solver.solve_batch(&problems);
    assert_eq!(results.iter().map(Result::is_ok).collect::<Vec<_>>(), [true, true, false, true, true, true]);
    for (problem, result) in problems.iter().zip(results) {
        assert_eq!(result.ok(), solver.solve(problem).ok());
    }
}

#[test]
fn observer_receives_every_iteration_and_can_cancel() {
    let (x, y) = (draw_matrix::<f32>(1, 100, 2), draw_matrix::<f32>(2, 100, 2));
    for cancel_iteration in [3, usize::MAX] {
        let observed_count = AtomicUsize::new(0);
        let observer = |progress| {
            if let Progress::Iteration { iterations, .. } = progress {
                assert_eq!(iterations, observed_count.fetch_add(1, Ordering::Relaxed) + 1);
            }
            if observed_count.load(Ordering::Relaxed) == cancel_iteration {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        };
        match create_test_solver().observer(&observer).solve(&Problem::points(&x, &y)) {
            Ok(solution) => {
                assert_eq!((solution.iterations, cancel_iteration), (observed_count.into_inner(), usize::MAX))
            }
            Err(error) => {
                assert!(matches!(error, Error::Cancelled) && observed_count.into_inner() == cancel_iteration)
            }
        }
    }
}

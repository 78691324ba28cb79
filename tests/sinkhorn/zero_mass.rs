//! Points that transport little or no mass: zero-weight padding, and mass dropped under a KL marginal penalty.

use approx::assert_relative_eq;
use wasserkern::{Cost, Matrix, MatrixView, Problem};

use crate::support::*;

#[test]
fn forbidden_row_or_column_adds_kl_penalty() {
    let (base_costs, eps, rho) = (draw_matrix::<f32>(1, 20, 20), 0.1, 1.0);
    let solver = create_test_solver().eps(eps).tol(1e-4);
    let (full_weights, reduced_weights) = ([0.05; 20], [0.05; 19]);
    let reduced_costs = MatrixView::new(&base_costs.as_slice()[..19 * 20], 19, 20).unwrap();
    for other_rho in [Some(rho), None] {
        let reduced_problem = Problem::matrix(reduced_costs)
            .weights(Some(&reduced_weights), Some(&full_weights))
            .unbalanced(Some(rho), other_rho);
        let expected = solver.solve(&reduced_problem).unwrap();
        let expected_plan = [solve_plan(&solver, &reduced_problem).into_vec(), vec![0.0; 20]].concat();
        for forbidden_cost in [f64::INFINITY, 1e4, 1e30] {
            let c: Matrix<f32> = map_entries(&base_costs, |i, _, c| if i == 19 { forbidden_cost } else { c });
            let transposed = build_matrix::<f32>(20, 20, |j, i| c.row(i)[j].into());
            let problems = [
                Problem::matrix(&c).unbalanced(Some(rho), other_rho),
                Problem::matrix(&transposed).unbalanced(other_rho, Some(rho)),
            ];
            for (is_transposed, problem) in [false, true].into_iter().zip(problems) {
                let actual = solver.solve(&problem).unwrap();
                assert_relative_eq!(actual.transport_cost, expected.transport_cost, max_relative = 1e-3);
                // The dropped mass 0.05 adds `0.05 rho` to the marginal penalty and `0.05 eps` to the entropic term.
                assert_relative_eq!(actual.value, expected.value + 0.05 * (rho + eps), max_relative = 1e-3);
                let coupling = solver.coupling(&problem, &actual).unwrap();
                let actual_plan = coupling.plan::<f64>().unwrap();
                let actual_plan = build_matrix::<f64>(20, 20, |i, j| {
                    if is_transposed { actual_plan.row(j)[i] } else { actual_plan.row(i)[j] }
                });
                assert_l1_close(actual_plan.as_slice(), &expected_plan, 1e-3);
                let gradient = if is_transposed { coupling.gradient_b() } else { coupling.gradient_a() };
                assert_relative_eq!(gradient[19], rho + eps, max_relative = 1e-9);
            }
        }
    }
}

#[test]
fn unbalanced_solve_converges_for_extreme_mass_ratios() {
    let (x, y) = (draw_matrix::<f64>(1, 30, 2), draw_matrix::<f64>(2, 30, 2));
    let c = compute_cost_matrix(&x, &y, Cost::SqEuclidean);
    for (total_mass, rho) in [(1e5, 1e6), (1e8, 100.0), (1e10, 1.0), (1e-9, 1.0)] {
        let (a, b) = (vec![total_mass / 30.0; 30], build_uniform_weights(30));
        let problem = Problem::points(&x, &y).weights(Some(&a), None).unbalanced(None, Some(rho));
        let solution = create_test_solver().solve(&problem).unwrap();
        let [row_sums, column_sums] = compute_marginals(&reconstruct_plan(&solution, &c, &a, &b));
        let target_marginal: Vec<f64> = solution.g.iter().map(|g| (-g / rho).exp() / 30.0).collect();
        assert!(
            compute_l1_distance(&row_sums, &a) + compute_l1_distance(&column_sums, &target_marginal)
                <= 1e-3 * total_mass
        );
    }
}

#[test]
fn zero_weight_padding_preserves_cosine_divergence() {
    let [x, y] = [1, 2].map(|seed| map_entries::<f32, f32>(&draw_matrix(seed, 20, 3), |_, _, x| x - 0.3));
    let pad_points = |points: &Matrix<f32>| {
        build_matrix::<f32>(25, 3, |i, k| if i < 20 { points.row(i)[k].into() } else { 0.0 })
    };
    let (padded_x, padded_y, weights) =
        (pad_points(&x), pad_points(&y), [build_uniform_weights(20), vec![0.0; 5]].concat());
    let solver = create_test_solver().tol(1e-5);
    let [expected, actual] = [
        Problem::points(&x, &y),
        Problem::points(&padded_x, &padded_y).weights(Some(&weights), Some(&weights)),
    ]
    .map(|problem| {
        let problem = problem.cost(Cost::Cosine);
        let divergence = solver.divergence(&problem).unwrap();
        (divergence.value, solver.divergence_gradients(&problem, &divergence).unwrap())
    });
    assert_relative_eq!(actual.0, expected.0, max_relative = 1e-4);
    for (actual, expected) in [(actual.1.x, expected.1.x), (actual.1.y, expected.1.y)] {
        assert_l1_close(actual.as_slice(), &[expected.as_slice(), &[0.0; 15]].concat(), 1e-4);
    }
    assert!(actual.1.a.iter().chain(&actual.1.b).all(|entry| entry.is_finite()));
}

/// Weights of which two in three are zero.
fn draw_sparse_weights(seed: u64, len: usize) -> Vec<f64> {
    draw_weights(seed, len / 3).into_iter().flat_map(|weight| [0.0, weight, 0.0]).collect()
}

#[test]
fn dropped_points_get_softmin_of_other_potential() {
    let (x, y) = (draw_matrix::<f64>(1, 60, 2), draw_matrix::<f64>(2, 45, 2));
    let (c, a, b) = (
        compute_cost_matrix(&x, &y, Cost::SqEuclidean),
        draw_sparse_weights(3, 60),
        draw_sparse_weights(4, 45),
    );
    let (eps, solver) = (0.05, create_test_solver().eps(0.05));
    for (solver, rho) in [
        (solver.clone().tol(1e-9), None),
        (solver.clone().tol(1e-9), Some(0.5)),
        (solver.fixed_iterations(3), None),
    ] {
        for problem in [Problem::points(&x, &y), Problem::matrix(&c)] {
            let solution = solver.solve(&problem.weights(Some(&a), Some(&b)).unbalanced(rho, rho)).unwrap();
            let compute_potential = |terms: &mut dyn Iterator<Item = (f64, f64)>| {
                let sum: f64 = terms.map(|(weight, exponent)| weight * (exponent / eps).exp()).sum();
                -eps * sum.ln() / (1.0 + eps / rho.unwrap_or(f64::INFINITY))
            };
            for i in (0..60).filter(|&i| a[i] == 0.0) {
                let expected = compute_potential(&mut (0..45).map(|j| (b[j], solution.g[j] - c.row(i)[j])));
                assert_relative_eq!(solution.f[i], expected, epsilon = 1e-10);
            }
            for j in (0..45).filter(|&j| b[j] == 0.0) {
                let expected = compute_potential(&mut (0..60).map(|i| (a[i], solution.f[i] - c.row(i)[j])));
                assert_relative_eq!(solution.g[j], expected, epsilon = 1e-10);
            }
        }
    }
}

#[test]
fn errors_index_the_problem_with_its_dropped_points() {
    let (a, b) = (draw_sparse_weights(3, 60), draw_sparse_weights(4, 45));
    let solve = |solver: wasserkern::Sinkhorn<'_>, c: &Matrix<f32>| {
        solver.solve(&Problem::matrix(c).weights(Some(&a), Some(&b))).unwrap_err()
    };
    let base_costs = draw_matrix::<f32>(1, 60, 45);
    let with_nan = map_entries(&base_costs, |i, j, c| if (i, j) == (9, 6) { f64::NAN } else { c });
    assert!(solve(create_test_solver(), &with_nan).to_string().starts_with("c[9, 6]: is NaN"));
    let with_forbidden_row = map_entries(&base_costs, |i, _, c| if i == 10 { f64::INFINITY } else { c });
    assert!(solve(create_test_solver(), &with_forbidden_row).to_string().starts_with("c[10]"));
    let wasserkern::Error::NotConverged { last, .. } =
        solve(create_test_solver().max_iterations(1), &base_costs)
    else {
        panic!("expected NotConverged");
    };
    assert_eq!((last.f.len(), last.g.len()), (60, 45));
}

//! Operations of a `Coupling` on a solved problem.

use wasserkern::{Cost, Matrix, Problem};

use crate::support::*;

#[test]
fn coupling_operations_match_dense_plan() {
    let (x, y, v, w) = (
        draw_matrix::<f64>(1, 45, 2),
        draw_matrix::<f64>(2, 160, 2),
        draw_matrix::<f64>(3, 160, 5),
        draw_matrix::<f64>(4, 45, 3),
    );
    let (problem, solver) = (Problem::points(&x, &y).unbalanced(Some(1.0), None), create_test_solver());
    let solution = solver.solve(&problem).unwrap();
    let coupling = solver.coupling(&problem, &solution).unwrap();
    let p = reconstruct_plan(
        &solution,
        &compute_cost_matrix(&x, &y, Cost::SqEuclidean),
        &build_uniform_weights(45),
        &build_uniform_weights(160),
    );
    let apply_plan = |v: &Matrix<f64>| {
        build_matrix::<f64>(45, v.cols(), |i, k| (0..160).map(|j| p.row(i)[j] * v.row(j)[k]).sum())
    };
    let transposed_product =
        build_matrix::<f64>(160, 3, |j, k| (0..45).map(|i| p.row(i)[j] * w.row(i)[k]).sum());
    let barycentres: Matrix<f64> =
        map_entries(&apply_plan(&y), |i, _, sum| sum / p.row(i).iter().sum::<f64>());
    assert_l1_close(coupling.plan::<f64>().unwrap().as_slice(), p.as_slice(), 1e-12);
    assert_l1_close(coupling.apply(&v).unwrap().as_slice(), apply_plan(&v).as_slice(), 1e-12);
    assert_l1_close(coupling.apply_transposed(&w).unwrap().as_slice(), transposed_product.as_slice(), 1e-12);
    assert_l1_close(coupling.barycentric_map().unwrap().as_slice(), barycentres.as_slice(), 1e-11);

    let matches = coupling.matches(3).unwrap();
    for i in 0..45 {
        let mut ranked_columns: Vec<usize> = (0..160).collect();
        ranked_columns.sort_by(|&left, &right| p.row(i)[right].total_cmp(&p.row(i)[left]));
        assert_eq!(matches.columns.row(i), &ranked_columns[..3]);
        assert_l1_close(
            matches.mass.row(i),
            &ranked_columns[..3].iter().map(|&j| p.row(i)[j]).collect::<Vec<_>>(),
            1e-14,
        );
    }
}

#[test]
fn coupling_rejects_cost_modified_after_solve() {
    let (solver, [original_costs, modified_costs]) =
        (create_test_solver(), [1, 2].map(|seed| draw_matrix::<f64>(seed, 20, 20)));
    let solution = solver.solve(&Problem::matrix(&original_costs)).unwrap();
    let coupling = solver.coupling(&Problem::matrix(&modified_costs), &solution).unwrap();
    assert_error_contains(coupling.plan::<f64>(), &["solution", "has changed since the solve"]);
    assert_error_contains(
        coupling.apply_transposed(&original_costs),
        &["solution", "has changed since the solve"],
    );
}

/// Each point keeps its mass, and its neighbours receive about e^-45 of it.
#[test]
fn products_keep_small_entries_whose_values_are_large() {
    // The longer side is truncated, and the wider values are multiplied as a matrix.
    for (n, width) in [(100, 1), (100, 40), (7100, 1)] {
        let x = Matrix::from_vec((0..n).map(|i| i as f64).collect(), n, 1).unwrap();
        let (problem, solver) = (Problem::points(&x, &x), create_test_solver().eps(1.0 / 45.0));
        let solution = solver.solve(&problem).unwrap();
        let coupling = solver.coupling(&problem, &solution).unwrap();
        for (background, peak) in [(0.0, 1.0), (1.0, 1e24)] {
            let values = (0..n * width).map(|index| if index / width == 64 { peak } else { background });
            let product = coupling.apply(&Matrix::from_vec(values.collect(), n, width).unwrap()).unwrap();
            for i in [63, 65] {
                let ratio = product.row(i)[width - 1] * n as f64 / (background + peak * (-45f64).exp());
                assert!((ratio - 1.0).abs() < 0.01, "{n} x {width}, row {i}: {ratio}");
            }
        }
    }
}

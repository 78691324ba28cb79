//! Sinkhorn: end-to-end solves, single iterations, and reductions over a solved plan.

use criterion::{Criterion, Throughput};
use wasserkern::{Cost, Loss, LossGradients, Matrix, MatrixView, Problem, Sinkhorn};

use crate::common::{create_test_solver, list_test_devices};
use crate::generate_matrix;

fn generate_point_clouds<T: wasserkern::Real>(n: usize, m: usize, d: usize) -> [Matrix<T>; 2] {
    [generate_matrix(1, n, d), generate_matrix(2, m, d)]
}

/// Measures the time from the input data to convergence.
pub fn bench_solves(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("solve");
    let mut bench_solve = |name: String, solver: Sinkhorn<'_>, problem: Problem<'_>| {
        group.bench_function(name, |bencher| bencher.iter(|| solver.solve(&problem).unwrap()));
    };
    for (n, m, d) in [(251, 249, 2), (2003, 1999, 3), (1001, 999, 64), (1001, 999, 784), (100_003, 10, 3)] {
        let [x, y] = generate_point_clouds::<f32>(n, m, d);
        for relative_eps in [0.05, 0.001] {
            bench_solve(
                format!("{n}x{m} d={d} eps={relative_eps}"),
                create_test_solver().relative_eps(relative_eps),
                Problem::points(&x, &y),
            );
        }
    }
    let [x, y] = generate_point_clouds::<f32>(40_009, 39_989, 3);
    bench_solve(
        "multiscale".into(),
        create_test_solver().relative_eps(0.001).tol(0.01),
        Problem::points(&x, &y),
    );
    // With 64 distinct points, the time is that of sorting, merging the duplicates and gathering the potentials.
    let [x, y] = generate_point_clouds::<f32>(1_000_003, 999_983, 3).map(|mut points| {
        points.as_mut_slice().iter_mut().for_each(|x| *x = (4.0 * *x).floor());
        points
    });
    bench_solve(
        "sort and merge".into(),
        create_test_solver().eps(1.0).fixed_iterations(1),
        Problem::points(&x, &y),
    );
    let ([x, y], c, solver) = (
        generate_point_clouds::<f32>(1001, 999, 3),
        generate_matrix::<f32>(1, 1001, 999),
        create_test_solver().relative_eps(0.01),
    );
    for cost in Cost::ALL {
        bench_solve(format!("{cost}"), solver.clone(), Problem::points(&x, &y).cost(cost));
    }
    bench_solve("matrix".into(), solver.clone(), Problem::matrix(&c));
    // With these outliers, the default eps is estimated from the maximum number of sampled entries.
    let penalised = c.as_slice().iter().map(|&c| if c > 0.7 { 1e9 } else { c }).collect();
    let penalised = Matrix::from_vec(penalised, 1001, 999).unwrap();
    bench_solve("matrix with penalties".into(), create_test_solver(), Problem::matrix(&penalised));
    bench_solve(
        "unbalanced".into(),
        solver.clone(),
        Problem::points(&x, &y).unbalanced(Some(0.1), Some(0.1)),
    );
    let [x, y] = generate_point_clouds::<f64>(1001, 999, 3);
    bench_solve("f64 to 1e-8".into(), solver.clone().tol(1e-8), Problem::points(&x, &y));

    group.bench_function("divergence", |bencher| {
        bencher.iter(|| solver.divergence(&Problem::points(&x, &y)).unwrap())
    });
    let ragged_batch: Vec<_> =
        (0..64).map(|k| generate_point_clouds::<f32>(100 + 3 * k, 300 - k, 3)).collect();
    let problems: Vec<_> = ragged_batch.iter().map(|[x, y]| Problem::points(x, y)).collect();
    group.bench_function("batch of 64", |bencher| bencher.iter(|| solver.solve_batch(&problems)));
}

/// Measures unaccelerated iterations, in cost entries per second. Each shape selects a different kernel variant. A
/// single iteration at d = 784 is dominated by the GEMM tile.
pub fn bench_iterations(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("iteration");
    for (name, (n, m, d), relative_eps, iteration_count) in [
        ("streamed", (9001, 8999, 5), 0.5, 3),
        ("row clusters", (100_003, 99_991, 3), 0.001, 1),
        ("dense", (1001, 999, 3), 0.5, 50),
        ("sparse", (4001, 3999, 2), 0.002, 50),
        ("narrow", (100_003, 10, 3), 0.05, 50),
        ("tile", (2001, 1999, 784), 0.5, 1),
    ] {
        let [x, y] = generate_point_clouds::<f32>(n, m, d);
        let eps = create_test_solver()
            .relative_eps(relative_eps)
            .fixed_iterations(1)
            .solve(&Problem::points(&x, &y))
            .unwrap()
            .eps;
        group.throughput(Throughput::Elements((n * m * iteration_count) as u64));
        for device in list_test_devices() {
            let solver = Sinkhorn::new().device(device.clone()).eps(eps).fixed_iterations(iteration_count);
            group.bench_function(format!("{name} {device}"), |bencher| {
                bencher.iter(|| solver.solve(&Problem::points(&x, &y)).unwrap())
            });
        }
    }
}

pub fn bench_plan_reductions(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("plan_reduction");
    group.throughput(Throughput::Elements(2003 * 1999));
    for d in [3, 64] {
        let ([x, y], solver) = (generate_point_clouds::<f32>(2003, 1999, d), create_test_solver());
        let problem = Problem::points(&x, &y);
        let solution = solver.solve(&problem).unwrap();
        let coupling = solver.coupling(&problem, &solution).unwrap();
        group.bench_function(format!("plan d={d}"), |bencher| {
            bencher.iter(|| coupling.plan::<f32>().unwrap())
        });
        group.bench_function(format!("apply d={d}"), |bencher| bencher.iter(|| coupling.apply(&y).unwrap()));
        group.bench_function(format!("gradient d={d}"), |bencher| {
            bencher.iter(|| coupling.gradient_x().unwrap())
        });
        group.bench_function(format!("matches d={d}"), |bencher| {
            bencher.iter(|| coupling.matches(5).unwrap())
        });
    }
    for cost in Cost::ALL {
        let ([x, y], solver) = (generate_point_clouds::<f32>(2003, 1999, 128), create_test_solver());
        let problem = Problem::points(&x, &y).cost(cost);
        let solution = solver.solve(&problem).unwrap();
        // Only the device that solved the problem has its stored cost.
        for (name, solver) in [("cached", solver), ("recomputed", create_test_solver())] {
            let coupling = solver.coupling(&problem, &solution).unwrap();
            group.bench_function(format!("gradient d=128 {cost} {name}"), |bencher| {
                bencher.iter(|| coupling.gradient_y().unwrap())
            });
        }
    }
    for (d, is_divergence) in [(3, false), (64, false), (64, true)] {
        const BATCH_SIZE: usize = 64;
        let ([x, y], solver) = (generate_point_clouds::<f32>(251, 249, d), create_test_solver());
        let losses = [Loss::points(&x, &y).debias(is_divergence); BATCH_SIZE];
        let mut records = vec![0.0; BATCH_SIZE * losses[0].count_record_elements()];
        solver.solve_losses(&losses, records.as_mut_slice().into(), None).unwrap();
        let mut gradient = vec![0.0f32; BATCH_SIZE * x.as_slice().len()];
        group.throughput(Throughput::Elements((BATCH_SIZE * 251 * 249) as u64));
        group.bench_function(format!("batch gradient d={d} debias={is_divergence}"), |bencher| {
            bencher.iter(|| {
                let outputs = LossGradients { x: Some(gradient.as_mut_slice().into()), ..Default::default() };
                solver.compute_loss_gradients(&losses, MatrixView::column(&records), None, outputs).unwrap();
            })
        });
    }
}

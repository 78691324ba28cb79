//! Matrix scaling: plans after fixed iterations, and tiny problems in SIMD lanes.

use criterion::{Criterion, Throughput};
use wasserkern::{MatrixBatch, Problem};

use crate::common::create_test_solver;
use crate::generate_matrix;

pub fn bench_matrix_scaling(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("scaling");
    for (count, n, m, iterations) in
        [(1, 1001, 999, 50), (1, 300, 2999, 3), (100, 63, 67, 50), (5000, 5, 3, 20)]
    {
        let (c, mut plans) = (generate_matrix::<f32>(1, count * n, m), vec![0.0f32; count * n * m]);
        let batch = MatrixBatch::stacked(&c, count).unwrap();
        let solver = create_test_solver().eps(0.1).fixed_iterations(iterations);
        group.throughput(Throughput::Elements((plans.len() * iterations) as u64));
        group.bench_function(format!("plans {count} x {n} x {m}"), |bencher| {
            bencher.iter(|| solver.solve_plans(&batch, plans.as_mut_slice().into()).unwrap())
        });
    }
    let (count, solver) = (1000, create_test_solver());
    for n in [5, 15] {
        let c = generate_matrix::<f32>(1, count * n, n);
        let batch = MatrixBatch::stacked(&c, count).unwrap();
        let problems: Vec<_> = (0..count).map(|index| Problem::matrix(batch.get_costs(index))).collect();
        group.throughput(Throughput::Elements(count as u64));
        group.bench_function(format!("to tolerance {count} x {n} x {n}"), |bencher| {
            bencher.iter(|| solver.solve_batch(&problems))
        });
    }
}

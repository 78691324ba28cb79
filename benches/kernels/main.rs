//! Criterion benchmarks of every kernel. `cargo bench -- iteration` runs one group.
//!
//! They run on the CPU, or on the device that `WASSERKERN_TEST_DEVICE` specifies.

#[path = "../../tests/common/mod.rs"]
mod common;
mod losses;
mod math;
mod matrix_batches;
mod models;
mod ops;
mod sinkhorn;
mod tape;

use std::time::Duration;

use criterion::{Criterion, criterion_group, criterion_main};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use wasserkern::{Matrix, Real};

/// Generates a matrix with seeded uniform entries in `[0, 1)`.
fn generate_matrix<T: Real>(seed: u64, rows: usize, cols: usize) -> Matrix<T> {
    let mut rng = StdRng::seed_from_u64(seed);
    Matrix::from_vec((0..rows * cols).map(|_| T::from_f64(rng.random())).collect(), rows, cols).unwrap()
}

fn configure_criterion() -> Criterion {
    Criterion::default()
        .sample_size(10)
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_secs(1))
}

criterion_group! {
    name = kernels;
    config = configure_criterion();
    targets = math::bench_exp_and_ln,
        sinkhorn::bench_solves, sinkhorn::bench_iterations, sinkhorn::bench_plan_reductions,
        matrix_batches::bench_matrix_scaling,
        ops::bench_dense_layers, ops::bench_nearest_neighbours, ops::bench_sign_products,
        losses::bench_conditional_softmax, losses::bench_regularised_transport,
        tape::bench_elementwise_nodes, tape::bench_training_steps,
        models::bench_fit_and_predict
}
criterion_main!(kernels);

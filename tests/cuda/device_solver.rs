//! The solver that runs on the device, against the host's: iteration counts, the choice of eps, and suspended solves.

use std::ops::ControlFlow;
use std::sync::Mutex;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use wasserkern::{Cost, Device, Dtype, Error, Matrix, Problem, Progress, Sinkhorn};

use crate::comparisons::{generate_points, open_gpu};
use crate::driver_counts::{count_driver_calls, is_emulated};

/// Points around `centre_count` centres, which are `spread` times as far apart as a cluster is wide.
fn generate_mixture(seed: u64, (n, d): (usize, usize), centre_count: usize, spread: f32) -> Matrix<f32> {
    let (rng, centres) = (&mut StdRng::seed_from_u64(seed), generate_points(seed + 100, centre_count, d));
    let mut points = generate_points(seed, n, d);
    for point in points.as_mut_slice().chunks_exact_mut(d) {
        let centre = centres.row(rng.random_range(0..centre_count));
        for (x, centre) in point.iter_mut().zip(centre) {
            *x += rng.random_range(-1.0..1.0) + spread * centre;
        }
    }
    points
}

fn compute_squared_distances(x: &Matrix<f32>, y: &Matrix<f32>) -> Matrix<f32> {
    let (n, m) = (x.rows(), y.rows());
    let compute_entry =
        |index: usize| x.row(index / m).iter().zip(y.row(index % m)).map(|(x, y)| (x - y).powi(2)).sum();
    Matrix::from_vec((0..n * m).map(compute_entry).collect(), n, m).unwrap()
}

/// A single solve's count depends on rounding, so the counts are summed over each family.
#[test]
#[ignore = "needs a GPU or the emulator"]
fn iteration_counts_are_within_ten_percent_of_cpu() {
    let ((n, m), gpu) = (if is_emulated() { (60, 47) } else { (1000, 810) }, open_gpu());
    let weights: Vec<f64> = (0..n).map(|i| (1 + i % 5) as f64 / (3 * n) as f64).collect();
    for family in [
        "uniform",
        "mixture",
        "high dimension",
        "l1",
        "cosine",
        "weighted",
        "unbalanced",
        "matrix",
        "divergence",
    ] {
        let count_iterations = |device: &Device, seed: u64| {
            let d = if matches!(family, "high dimension" | "cosine") { 24 } else { 2 + seed as usize % 2 };
            let spread = if family == "uniform" { 0.0 } else { 3.0 };
            let (x, y) =
                (generate_mixture(seed, (n, d), 5, spread), generate_mixture(seed + 50, (m, d), 5, spread));
            let (problem, c) = (Problem::points(&x, &y), compute_squared_distances(&x, &y));
            let solver =
                Sinkhorn::new().device(device.clone()).relative_eps(if seed < 3 { 0.05 } else { 0.01 });
            let problem = match family {
                "l1" => problem.cost(Cost::L1),
                "cosine" => problem.cost(Cost::Cosine),
                "weighted" => problem.weights(Some(&weights), None),
                "unbalanced" => problem.unbalanced(Some(10.0), Some(10.0)),
                "matrix" => Problem::matrix(&c),
                "divergence" => {
                    let divergence = solver.divergence(&problem).unwrap();
                    return divergence.xy.iterations + divergence.xx.iterations + divergence.yy.iterations;
                }
                _ => problem,
            };
            solver.solve(&problem).unwrap().iterations
        };
        let [actual, expected] = [&gpu, &Device::cpu()]
            .map(|device| (0..6).map(|seed| count_iterations(device, seed)).sum::<usize>());
        println!("{family}: {actual} iterations, and {expected} on the CPU");
        assert!(actual * 10 <= expected * 11, "{family}: {actual} iterations, and {expected} on the CPU");
    }
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn default_eps_matches_cpu_with_outliers_and_penalties() {
    // The sizes select an exhaustive sample in the first, second and third tier, and a partial one.
    for (n, m) in [(9, 10), (25, 30), (60, 50), (200, 170)] {
        let (mut x, y) = (generate_points(1, n, 2), generate_points(2, m, 2));
        let mut c = compute_squared_distances(&x, &y);
        c.as_mut_slice().iter_mut().step_by(3).for_each(|cost| *cost += 1e4);
        x.as_mut_slice()[0] = 500.0;
        let weights: Vec<f64> = (0..m).map(|j| (j % 5) as f64 / (2 * m) as f64).collect();
        for problem in [
            Problem::points(&x, &y),
            Problem::points(&x, &y).weights(None, Some(&weights)),
            Problem::matrix(&c),
        ] {
            let [actual, expected] = [open_gpu(), Device::cpu()].map(|device| {
                Sinkhorn::new().device(device).fixed_iterations(1).solve(&problem).unwrap().eps
            });
            assert!(
                (actual / expected - 1.0).abs() < 1e-5,
                "{n} x {m}: eps is {actual}, and {expected} on the CPU"
            );
            assert!(expected < 1.0, "{n} x {m}: eps is {expected}");
        }
    }
}

/// A launch has at most 1,024 iterations, and the promotion to f64 suspends the solve too.
#[test]
#[ignore = "needs a GPU or the emulator"]
fn suspended_solve_reports_every_iteration_and_matches_cpu() {
    let (x, y) = (generate_points(1, 5, 2), generate_points(2, 6, 2));
    let (problem, counts) = (Problem::points(&x, &y), Mutex::new(Vec::new()));
    let observer = |progress| {
        if let Progress::Iteration { iterations, .. } = progress {
            counts.lock().unwrap().push(iterations);
        }
        ControlFlow::Continue(())
    };
    let solver = Sinkhorn::new().eps(1e-4).tol(1e-4).fixed_iterations(1030);
    let actual = solver.clone().device(open_gpu()).observer(&observer).solve(&problem).unwrap();
    let expected = solver.solve(&problem).unwrap();
    assert_eq!((actual.precision, actual.iterations), (Dtype::F64, 1030));
    assert_eq!(counts.into_inner().unwrap(), Vec::from_iter(1..=1030));
    assert!((actual.transport_cost / expected.transport_cost - 1.0).abs() < 1e-6);
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn large_solve_waits_at_most_once_for_every_16_iterations() {
    if !is_emulated() {
        return;
    }
    let (x, y) = (generate_mixture(1, (520, 3), 5, 3.0), generate_mixture(2, (300, 3), 5, 3.0));
    let solver = Sinkhorn::new().device(open_gpu()).relative_eps(0.01);
    let problem = Problem::points(&x, &y);
    assert!(matches!(solver.clone().max_iterations(1).solve(&problem), Err(Error::NotConverged { .. })));
    let mut iterations = 0;
    let counts = count_driver_calls(|| iterations = solver.solve(&problem).unwrap().iterations as u64);
    assert!(iterations > 16 && counts.waits <= 2 + iterations / 16, "{iterations} iterations: {counts:?}");
}

//! Sequences of evaluations that reach each stored form of the kernel, against the definition in f64.

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::{CostTiles, Evaluator, KernelSource, PassOutput, SemiDualRequest};
use crate::array::MatrixView;
use crate::backend::Context;
use crate::cpu::simd::{Simd, with_simd};
use crate::cpu::sinkhorn::permute_and_pad;
use crate::cpu::{Cpu, Isa};
use crate::geometry::{Cost, Geometry};

/// How an evaluation obtained its kernel.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Source {
    Dense { is_partial: bool, is_rounded: bool },
    Scanned,
    Rescored,
    Other,
}

#[derive(Clone, Copy)]
struct Step {
    eps: f64,
    accuracy: f64,
    certify: bool,
    /// Each element of `g` changes by up to this multiple of `eps`, and one column's by `outlier_change` more.
    max_change: f64,
    outlier_change: f64,
}

/// The column sums and the transport cost of the plan of mass 1 at `g`, with uniform row weights.
fn compute_expected(costs: &[f64], b: &[f64], g: &[f64], eps: f64) -> (Vec<f64>, f64) {
    let (mut column_sums, mut transport_cost) = (vec![0.0; b.len()], 0.0);
    let row_count = costs.len() / b.len();
    for row in costs.chunks_exact(b.len()) {
        let logits: Vec<f64> = (0..b.len()).map(|j| b[j].ln() + (g[j] - row[j]) / eps).collect();
        let max_logit = logits.iter().copied().fold(f64::MIN, f64::max);
        let row_sum: f64 = logits.iter().map(|logit| (logit - max_logit).exp()).sum();
        for ((column_sum, logit), cost) in column_sums.iter_mut().zip(&logits).zip(row) {
            let mass = (logit - max_logit).exp() / row_sum / row_count as f64;
            (*column_sum, transport_cost) = (*column_sum + mass, transport_cost + mass * cost);
        }
    }
    (column_sums, transport_cost)
}

/// Asserts that each of `steps` is within its reported error of the definition.
fn run_steps<I: Simd>(simd: I, backend: &Cpu, [n, m, d]: [usize; 3], steps: &[Step]) -> Vec<Source> {
    let mut rng = StdRng::seed_from_u64(1);
    let [x, y] = [n, m].map(|count| (0..count * d).map(|_| rng.random()).collect::<Vec<f32>>());
    let (x, y) = (MatrixView::new(&x, n, d).unwrap(), MatrixView::new(&y, m, d).unwrap());
    let geometry = Geometry::Points { x: x.into(), y: y.into(), cost: Cost::SqEuclidean };
    let pairs: Vec<[u32; 2]> = (0..n * m).map(|index| [(index / m) as u32, (index % m) as u32]).collect();
    let costs = geometry.evaluate_costs(&pairs);
    let (a, mut b, order) = (vec![1.0 / n as f64; n], vec![1.0 / (m - 1) as f64; m], Vec::from_iter(0..m));
    b[3] = 0.0;
    let cpu = backend.bind_context(Context::default());
    let tiles = CostTiles::<I, f32>::new(simd, geometry, [&a, &b], order.clone(), cpu).unwrap();
    let padded_b = permute_and_pad::<I>(&b, &order, 0.0);
    let mut evaluator = Evaluator::new(tiles, &a, &padded_b, f64::INFINITY, false).unwrap();
    let (mut g, mut output) = (vec![0.0; padded_b.len()], PassOutput::default());
    let run_step = |(index, step): (usize, &Step)| {
        let &Step { eps, accuracy, certify, max_change, outlier_change } = step;
        g[..m].iter_mut().for_each(|g| *g += max_change * eps * rng.random::<f64>());
        g[m / 2] += outlier_change * eps;
        let request =
            SemiDualRequest { certify, update: Some([2, 3]), ..SemiDualRequest::for_gradient(eps, accuracy) };
        evaluator.evaluate_rows(&g, &request, 5.0, &mut output).unwrap();
        let (expected_sums, expected_cost) = compute_expected(&costs, &b, &g, eps);
        let distance: f64 =
            output.column_sums.iter().zip(&expected_sums).map(|(sum, expected)| (sum - expected).abs()).sum();
        let bound = output.truncation + output.rounding;
        assert!(distance <= bound, "step {index}: the L1 distance {distance:e} exceeds {bound:e}");
        assert!(
            !certify || output.truncation <= accuracy / 8.0,
            "step {index}: truncation {:e}",
            output.truncation
        );
        let source = match &evaluator.kernel {
            KernelSource::Dense(layout, _) => {
                assert!(
                    distance <= 0.2 * output.truncation + output.rounding,
                    "step {index}: rounding is biased"
                );
                Source::Dense {
                    is_partial: layout.rows_per_chunk.is_some(),
                    is_rounded: output.truncation > 0.0,
                }
            }
            KernelSource::Sparse(sparse) if sparse.rescoring_magnitude > 0.0 => Source::Rescored,
            KernelSource::Sparse(_) => Source::Scanned,
            _ => Source::Other,
        };
        if certify {
            let cost = evaluator.compute_transport_cost(&request, &mut output).unwrap();
            assert!(
                (cost / expected_cost - 1.0).abs() <= bound,
                "step {index}: cost {cost}, expected {expected_cost}"
            );
        }
        source
    };
    steps.iter().enumerate().map(run_step).collect()
}

fn assert_sources(shape: [usize; 3], steps: &[Step], expected: &[Source]) {
    for isa in Isa::available() {
        let sources = with_simd!(isa, simd => run_steps(simd, &Cpu::new(isa), shape, steps));
        assert_eq!(sources, expected, "{isa}");
    }
}

#[test]
fn candidates_serve_later_stages_until_another_entry_may_be_active() {
    let first = Step { eps: 2e-3, accuracy: 0.02, certify: false, max_change: 0.0, outlier_change: 0.0 };
    let later = Step { eps: first.eps / 9.0, accuracy: 1e-3, certify: true, max_change: 10.0, ..first };
    // The outlier column becomes the largest entry of rows that do not have it as a candidate.
    let steps = [
        Step { eps: 0.3, ..first },
        first,
        later,
        Step { max_change: 60.0, ..later },
        Step { outlier_change: 3000.0, ..later },
    ];
    let dense = Source::Dense { is_partial: false, is_rounded: false };
    let expected = [dense, Source::Scanned, Source::Rescored, Source::Rescored, Source::Scanned];
    assert_sources([60, 900, 12], &steps, &expected);
}

#[test]
fn quantised_kernel_reports_its_rounding_and_is_recomputed_to_certify() {
    let step = Step { eps: 0.3, accuracy: 1e-3, certify: false, max_change: 1.0, outlier_change: 0.0 };
    let (certified, tight) = (Step { certify: true, ..step }, Step { accuracy: 1e-4, ..step });
    // The second shape exceeds the budget of a test build.
    for (shape, is_partial) in [([53, 201, 12], false), ([371, 490, 12], true)] {
        let expected = [false, true, false, true].map(|is_rounded| Source::Dense { is_partial, is_rounded });
        assert_sources(shape, &[step, step, certified, step], &expected);
    }
    let expected =
        [false, true, false, false, false].map(|is_rounded| Source::Dense { is_partial: false, is_rounded });
    assert_sources([53, 201, 12], &[step, step, tight, tight, Step { certify: true, ..tight }], &expected);
}

#[test]
fn dense_kernel_gives_transport_cost_at_any_eps() {
    let step = Step { eps: 0.05, accuracy: 1e-4, certify: true, max_change: 0.0, outlier_change: 0.0 };
    let expected = [Source::Dense { is_partial: false, is_rounded: false }; 3];
    assert_sources(
        [21, 50, 12],
        &[step, Step { max_change: 3.0, ..step }, Step { eps: 1e7, ..step }],
        &expected,
    );
}

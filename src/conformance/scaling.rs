//! Matrix scaling against Sinkhorn's iteration in the log domain, in f64.

use proptest::prelude::*;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::{
    CONTEXT, TestMatrix, assert_entries_close, assert_l1_distance, build_proptest_config, capture_output,
    generate_dtypes, generate_layouts, list_backends, to_vec,
};
use crate::array::Dtype;
use crate::backend::sinkhorn::{Eps, IterationLimit, ScalingProblem, Settings, softmin};

/// Unit weights, of which about a fifth are zero if `has_zeros`.
fn draw_weights(rng: &mut StdRng, len: usize, has_zeros: bool) -> Vec<f64> {
    let mut draw_weight =
        |i| if has_zeros && i > 0 && rng.random_bool(0.2) { 0.0 } else { rng.random_range(0.1..1.0) };
    let weights: Vec<f64> = (0..len).map(&mut draw_weight).collect();
    let total: f64 = weights.iter().sum();
    weights.iter().map(|weight| weight / total).collect()
}

/// The potential that is optimal against `other`, for the rows of `problem`, or else for its columns.
fn update_potential(problem: &ScalingProblem<'_>, is_rows: bool, other: &[f64]) -> Vec<f64> {
    let (costs, weights) =
        if is_rows { (problem.costs, problem.b) } else { (problem.costs.transposed(), problem.a) };
    let subtract_other =
        |i| -> Vec<f64> { other.iter().enumerate().map(|(j, g)| costs.get(i, j) - g).collect() };
    (0..costs.rows()).map(|i| softmin(&subtract_other(i), weights, problem.eps)).collect()
}

fn evaluate_plan(
    &ScalingProblem { costs, a, b, eps, .. }: &ScalingProblem<'_>,
    f: &[f64],
    g: &[f64],
) -> Vec<f64> {
    let evaluate_entry = |(i, j): (usize, usize)| match a[i] * b[j] {
        0.0 => 0.0,
        weight => weight * ((f[i] + g[j] - costs.get(i, j)) / eps).exp(),
    };
    (0..a.len() * b.len()).map(|index| (index / b.len(), index % b.len())).map(evaluate_entry).collect()
}

fn iterate_in_log_domain(problem: &ScalingProblem<'_>, count: usize) -> Vec<f64> {
    let mut f = match problem.start {
        Some(g) => update_potential(problem, true, g),
        None => problem.a.iter().map(|a| -problem.eps * a.ln()).collect(),
    };
    let mut g = Vec::new();
    for _ in 0..count {
        g = update_potential(problem, false, &f);
        f = update_potential(problem, true, &g);
    }
    evaluate_plan(problem, &f, &g)
}

fn build_settings(limit: IterationLimit) -> Settings {
    Settings { eps: Eps::Absolute(1.0), tol: 1e-3, limit, starts_from_zero: false }
}

proptest! {
    #![proptest_config(build_proptest_config())]

    #[test]
    fn fixed_iterations_match_log_domain(
        seed: u64,
        (n, m, problem_count) in prop_oneof![(1..10usize, 1..10usize, 1..20usize), (1..45usize, 20..70usize, 1..3usize)],
        (dtype, plan_dtype, layout) in (generate_dtypes(), generate_dtypes(), generate_layouts()),
        (count, log_eps) in (1..10usize, -6.0..0.0f64),
        (has_zeros, has_start, shares_cost) in any::<(bool, bool, bool)>(),
    ) {
        let rng = &mut StdRng::seed_from_u64(seed);
        let mut draw_inputs = || {
            let mut indices = 0..;
            // The first row and column have no forbidden pair, so that every point has a finite cost.
            let costs = TestMatrix::from_fn([n, m], layout, || match indices.next() {
                Some(index) if index > m && index % m > 0 && rng.random_bool(0.1) => [1e12, f64::INFINITY][index % 2],
                _ => rng.random_range(-1.0..1.0),
            });
            let start: Vec<f64> = (0..m).map(|_| rng.random()).collect();
            (costs, draw_weights(rng, n, has_zeros), draw_weights(rng, m, has_zeros), start)
        };
        let inputs: Vec<_> = (0..problem_count).map(|_| draw_inputs()).collect();
        let problems: Vec<_> = inputs.iter().map(|(costs, a, b, start)| ScalingProblem {
            costs: if shares_cost { &inputs[0].0 } else { costs }.view(dtype),
            a,
            b,
            eps: log_eps.exp(),
            mass: 3.0,
            start: has_start.then_some(start),
        }).collect();
        let expected: Vec<_> = problems.iter().map(|problem| iterate_in_log_domain(problem, count)).collect();
        let settings = build_settings(IterationLimit::Exactly(count));
        for backend in list_backends() {
            let Some(solver) = backend.get_scaling_solver() else { continue };
            let mut roundings = Vec::new();
            let plans = capture_output(&vec![f64::NAN; problem_count * n * m], plan_dtype, |out| {
                let results = solver.scale_problems(&problems, settings, Some(out), CONTEXT).unwrap();
                roundings.extend(results.iter().map(|result| result.as_ref().map(|result| result.rounding)));
            });
            let iterates = solver.scale_problems(&problems, settings, None, CONTEXT).unwrap();
            for (index, (problem, expected)) in problems.iter().zip(&expected).enumerate() {
                // Only a kernel whose range exceeds that of f64 may be declined.
                let (Some(rounding), Some(scaled)) = (roundings[index], &iterates[index]) else {
                    assert!(problem.eps < 0.01, "problem {index} is declined at eps = {}", problem.eps);
                    continue;
                };
                let plan: Vec<f64> = plans[index * n * m..][..n * m].iter().map(|entry| entry / 3.0).collect();
                assert_l1_distance("plan", &plan, expected, 4.0 * rounding + plan_dtype.epsilon());
                let iterate = &scaled.iterate;
                let plan = evaluate_plan(problem, &iterate.row_softmin, &iterate.g);
                assert_l1_distance("plan of the potentials", &plan, expected, 4.0 * scaled.rounding);
                let residual: Vec<f64> = (0..m).map(|j| problem.b[j] - expected[j..].iter().step_by(m).sum::<f64>()).collect();
                assert_l1_distance("residual", &iterate.residual, &residual, 4.0 * scaled.rounding);
                let cost = expected.iter().zip(to_vec(problem.costs)).filter(|(entry, _)| **entry > 0.0).map(|(entry, cost)| entry * cost).sum();
                assert_entries_close("transport_cost", &[iterate.transport_cost], &[cost], |_| 4.0 * scaled.rounding);
            }
        }
    }

    #[test]
    fn newton_lanes_meet_tolerance(
        seed: u64,
        (n, m, problem_count) in (1..14usize, 1..12usize, 1..11usize),
        (dtype, layout, has_zeros) in (generate_dtypes(), generate_layouts(), any::<bool>()),
        log_eps in -4.0..1.0f64,
    ) {
        let rng = &mut StdRng::seed_from_u64(seed);
        let mut draw_inputs = || {
            (TestMatrix::new(rng, [n, m], layout), draw_weights(rng, n, has_zeros), draw_weights(rng, m, has_zeros))
        };
        let inputs: Vec<_> = (0..problem_count).map(|_| draw_inputs()).collect();
        let problems: Vec<_> = inputs.iter().map(|(costs, a, b)| {
            ScalingProblem { costs: costs.view(dtype), a, b, eps: log_eps.exp(), mass: 1.0, start: None }
        }).collect();
        for backend in list_backends() {
            let Some(solver) = backend.get_scaling_solver() else { continue };
            let results = solver.scale_problems(&problems, build_settings(IterationLimit::AtMost(1000)), None, CONTEXT).unwrap();
            for (problem, result) in problems.iter().zip(results) {
                let scaled = result.expect("a well-conditioned problem is declined");
                assert_eq!(scaled.precision, Dtype::F64);
                let plan = evaluate_plan(problem, &scaled.iterate.row_softmin, &scaled.iterate.g);
                let row_sums: Vec<f64> = plan.chunks(m).map(|row| row.iter().sum()).collect();
                let column_sums: Vec<f64> = (0..m).map(|j| plan[j..].iter().step_by(m).sum()).collect();
                assert_l1_distance("row sums", &row_sums, problem.a, scaled.rounding);
                assert_l1_distance("column sums", &column_sums, problem.b, 1e-3 / 32.0 + scaled.rounding);
            }
        }
    }
}

//! Conditional softmax, with every support, prior and cost, from `lambda = 0` to infinity.

use super::*;
use crate::backend::{Conditional, ConditionalPass, Finiteness, PairCost, Prior, Support};
use crate::error::Result;
use crate::reference::Reference;

const COSTS: [PairCost; 8] = [
    PairCost::Power(Cost::Euclidean, 2.0),
    PairCost::Power(Cost::Euclidean, 1.0),
    PairCost::Power(Cost::Euclidean, 1.5),
    PairCost::Power(Cost::SqEuclidean, 1.2),
    PairCost::Power(Cost::L1, 1.0),
    PairCost::Power(Cost::L1, 2.0),
    PairCost::Power(Cost::Cosine, 1.0),
    PairCost::LogOnePlusSquare,
];

/// The values, the plan and the three gradients.
fn run_passes(
    backend: &dyn Backend,
    problem: &Conditional<View<'_>, &[u32]>,
    weights: View<'_>,
    dtype: Dtype,
) -> Result<[Vec<f64>; 5]> {
    let ((n, d), m) = (problem.x.shape(), problem.y.rows());
    let plan_len = if let Support::Lists { targets, .. } = problem.support { targets.len() } else { n * m };
    let mut result = Ok(Finiteness::Finite);
    let values = capture_output(&vec![f64::NAN; n], dtype, |out| {
        result = backend.conditional_softmax(problem, ConditionalPass::Values(out), CONTEXT)
    });
    assert!(result?.is_finite());
    let run_pass = |pass: ConditionalPass<'_>| {
        assert!(backend.conditional_softmax(problem, pass, CONTEXT).unwrap().is_finite())
    };
    let plan = capture_output(&vec![0.0; plan_len], dtype, |out| run_pass(ConditionalPass::Plan(out)));
    let (mut gradient_y, mut gradient_costs) = (Vec::new(), Vec::new());
    let gradient_x = capture_output(&vec![f64::NAN; n * d], dtype, |x| {
        gradient_y = capture_output(&vec![f64::NAN; m * d], dtype, |y| {
            gradient_costs = capture_output(&vec![f64::NAN; m], dtype, |costs| {
                run_pass(ConditionalPass::Gradients { weights, x, y, target_costs: Some(costs) })
            });
        })
    });
    Ok([values, plan, gradient_x, gradient_y, gradient_costs])
}

/// On a CPU, only some groups of these pairs are expanded into products. The others are near-duplicates, whose
/// squared distances are 1e-8 of the points' squared norms.
#[test]
fn near_duplicates_keep_their_relative_accuracy() {
    let (mut rng, [n, m, d]) = (StdRng::seed_from_u64(1), [70, 270, 35]);
    let y: Vec<f32> = (0..m * d).map(|_| rng.random_range(9.0..11.0)).collect();
    let x: Vec<f32> = y[50 * d..][..n * d].iter().map(|y| y + rng.random_range(-1e-4..1e-4)).collect();
    let [x, y] =
        [(&x, n), (&y, m)].map(|(points, rows)| View::from(MatrixView::new(points, rows, d).unwrap()));
    let weights = TestMatrix::new_signed(&mut rng, [n, 1], Layout::RowMajor);
    for lambda in [0.1, 20.0] {
        let mut problem = Conditional::between(x, y, lambda);
        problem.normalise = false;
        let expected = run_passes(&Reference, &problem, weights.view(Dtype::F32), Dtype::F64).unwrap();
        for backend in list_backends() {
            let actual = run_passes(&*backend, &problem, weights.view(Dtype::F32), Dtype::F64).unwrap();
            assert_entries_close("values", &actual[0], &expected[0], |i| 1e-5 * expected[0][i].abs());
            for (actual, expected) in actual[1..].iter().zip(&expected[1..]) {
                assert_l1_distance(
                    "a result",
                    actual,
                    expected,
                    1e-5 * expected.iter().map(|x| x.abs()).sum::<f64>(),
                );
            }
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 400, ..build_proptest_config() })]

    #[test]
    fn conditional_passes_match_reference(
        seed: u64,
        (n, m, d) in (prop_oneof![9 => 1..70usize, 1 => 250..300usize], prop_oneof![1..12usize, 12..300usize], select(vec![2, 3, 10, 17, 40])),
        (dtype, out_dtype, layout) in (generate_dtypes(), generate_dtypes(), generate_layouts()),
        (cost, prior_cost) in (select(&COSTS[..]), select(&COSTS[..])),
        lambda in select(vec![0.0, 0.02, 0.3, 3.0, 50.0, 1e7, f64::INFINITY]),
        (support, prior, class_count) in (0..3, 0..5, 1..12u32),
        [within, has_target_costs, unnormalised, frozen, has_tiny_priors]: [bool; 5],
    ) {
        let (mut rng, m) = (StdRng::seed_from_u64(seed), if within { n } else { m });
        let out_dtype = out_dtype.max(dtype);
        let [x, y, frozen_x, frozen_y, prior_x, prior_y, costs, weights] =
            [[n, d], [m, d], [n, d], [m, d], [n, 5], [m, 5], [m, 1], [n, 1]].map(|shape| TestMatrix::new_signed(&mut rng, shape, layout));
        let labels = [n, m].map(|len| (0..len).map(|_| rng.random_range(0..class_count) * 1000).collect::<Vec<_>>());
        let mut starts = vec![0];
        (0..n).for_each(|i| starts.push(starts[i] + rng.random_range(0..class_count)));
        let targets: Vec<u32> = (0..starts[n]).map(|_| rng.random_range(0..m as u32)).collect();
        let mut draw_weight = || match rng.random_range(0..12) {
            0 if class_count > 8 => 0.0,
            1..4 if has_tiny_priors => 1e-30f32.into(),
            _ => rng.random_range(0.1..3.0f32).into(),
        };
        let priors = [[m, 1], [n, m], [targets.len(), 1]].map(|shape| TestMatrix::from_fn(shape, layout, &mut draw_weight));

        let view = |matrix| TestMatrix::view(matrix, dtype);
        let mut problem = if within { Conditional::within(view(&x), lambda) } else { Conditional::between(view(&x), view(&y), lambda) };
        problem = problem.cost(cost).support(match support {
            0 => Support::All,
            1 => Support::Labels { x: &labels[0][..], y: &labels[usize::from(!within || has_tiny_priors)][..] },
            _ => Support::Lists { starts: &starts[..], targets: &targets[..] },
        });
        problem = problem.prior(match prior {
            1 => Prior::Targets(view(&priors[0])),
            2 => Prior::Pairs(priors[1].view(out_dtype)),
            3 if support == 2 => Prior::Edges(view(&priors[2])),
            4 => Prior::StudentT { x: view(&prior_x), y: view(&prior_y), cost: prior_cost },
            _ => Prior::Uniform,
        });
        problem.target_costs = has_target_costs.then(|| view(&costs));
        problem.normalise = !unnormalised || lambda > 100.0;
        problem.frozen = frozen.then(|| (view(&frozen_x), view(&frozen_y), has_tiny_priors.then(|| view(&costs))));

        let expected = run_passes(&Reference, &problem, view(&weights), Dtype::F64);
        // A cost has an error of a few ulps, and a probability has the relative error of that divided by lambda.
        let max_cost = 2.0 + if cost == COSTS[5] { d * d } else { 2 * d } as f64;
        let relative_bound = 8.0 * dtype.epsilon() * (8.0 + if lambda > 0.0 { max_cost / lambda } else { 0.0 } + if has_tiny_priors { 70.0 } else { 0.0 });
        for backend in list_backends() {
            let actual = run_passes(&*backend, &problem, view(&weights), out_dtype);
            assert_eq!(actual.is_ok(), expected.is_ok());
            let (Ok(actual), Ok(expected)) = (actual, &expected) else { continue };
            let offset = if problem.normalise { 0.0 } else { lambda };
            let bound = |i: usize| if frozen { relative_bound * max_cost } else { 32.0 * dtype.epsilon() * (max_cost + expected[0][i].abs() + offset) };
            assert_entries_close("values", &actual[0], &expected[0], bound);
            assert_entries_close("plan", &actual[1], &expected[1], |i| relative_bound * (expected[1][i] + 1e-6));
            for (actual, expected) in actual[2..].iter().zip(&expected[2..]) {
                assert_l1_distance("a gradient", actual, expected, relative_bound * (n as f64 + expected.iter().map(|x| x.abs()).sum::<f64>()));
            }
        }
    }
}

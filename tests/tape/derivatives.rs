//! Compares every derivative rule with central finite differences in f64.

use wasserkern::tape::{Axis, Mlp, Tape, Transport, Var};
use wasserkern::{Conditional, Cost, Device, PairCost, Precision, Prior, Result, Support};

use crate::common::{create_test_solver, get_test_device};
use crate::{copy_entries, create_indices, generate_matrix};

const AXES: [Axis; 3] = [Axis::EachRow, Axis::EachColumn, Axis::All];

/// Calls `record` on random parameters with the given `shapes`, and asserts that the gradients of a randomly weighted
/// sum of its output match central finite differences.
#[track_caller]
fn assert_gradients_match<const N: usize>(
    shapes: [(usize, usize); N],
    record: impl Fn(&mut Tape, [Var; N]) -> Result<Var>,
) {
    const STEP_SIZE: f64 = 1e-5;
    for device in [get_test_device(), Device::reference()] {
        let (mut tape, mut seeds) = (Tape::new(device, Precision::F64), 1..);
        let values = shapes.map(|(rows, cols)| generate_matrix(seeds.next().unwrap(), rows, cols));
        let parameters = values.each_ref().map(|values| tape.parameter(values).unwrap());
        let result = record(&mut tape, parameters).unwrap();
        let (rows, cols) = tape.shape(result).unwrap();
        let weights = tape.constant(&generate_matrix(0, rows, cols)).unwrap();
        let loss = tape.dot(result, weights, Axis::All).unwrap();
        // Run twice: the second pass must not accumulate onto the gradients of the first.
        tape.backward(loss).unwrap();
        tape.backward(loss).unwrap();

        for (parameter_index, (parameter, values)) in parameters.into_iter().zip(&values).enumerate() {
            let gradient = copy_entries(tape.gradient(parameter).unwrap());
            assert!(
                gradient.iter().any(|entry| entry.abs() > 1e-6),
                "parameter {parameter_index} has a zero gradient"
            );
            for (index, actual) in gradient.into_iter().enumerate() {
                let [loss_plus, loss_minus, _] = [STEP_SIZE, -STEP_SIZE, 0.0].map(|step| {
                    let mut perturbed = values.clone();
                    perturbed.as_mut_slice()[index] += step;
                    tape.set(parameter, &perturbed).unwrap();
                    tape.evaluate(loss).unwrap().get(0, 0)
                });
                let expected = (loss_plus - loss_minus) / (2.0 * STEP_SIZE);
                assert!(
                    (actual - expected).abs() <= 1e-6 * (1.0 + actual.abs()),
                    "parameter {parameter_index}[{index}]: gradient is {actual}, expected {expected}"
                );
            }
        }
    }
}

#[test]
fn unary_gradients_match_finite_differences() {
    for function in [Tape::relu, Tape::exp, Tape::transpose, Tape::lengths, Tape::unit_length] {
        assert_gradients_match([(3, 4)], |tape, [a]| function(tape, a));
    }
    for function in [Tape::ln, Tape::sqrt] {
        assert_gradients_match([(3, 4)], |tape, [a]| tape.shift(a, 1.5).and_then(|a| function(tape, a)));
    }
    assert_gradients_match([(3, 4)], |tape, [a]| tape.scale(a, -2.5));
    for function in [Tape::sum, Tape::mean, Tape::log_sum_exp, Tape::log_softmax, Tape::softmax] {
        AXES.into_iter()
            .for_each(|axis| assert_gradients_match([(3, 4)], |tape, [a]| function(tape, a, axis)));
    }
}

#[test]
fn binary_gradients_match_finite_differences() {
    for shapes in [[(3, 4), (3, 4)], [(3, 4), (1, 4)], [(3, 1), (3, 4)], [(1, 1), (3, 4)], [(3, 1), (1, 4)]] {
        for function in [Tape::add, Tape::sub, Tape::mul, Tape::div, Tape::mean_squared_error] {
            assert_gradients_match(shapes, |tape, [a, b]| {
                tape.shift(b, 2.0).and_then(|b| function(tape, a, b))
            });
        }
        for function in [Tape::dot, Tape::squared_error] {
            AXES.into_iter()
                .for_each(|axis| assert_gradients_match(shapes, |tape, [a, b]| function(tape, a, b, axis)));
        }
    }
    assert_gradients_match([(3, 4)], |tape, [a]| tape.mul(a, a));
    assert_gradients_match([(3, 4), (4, 5)], |tape, [a, b]| tape.matmul(a, b));
    assert_gradients_match([(3, 3)], |tape, [a]| tape.matmul(a, a));
    assert_gradients_match([(3, 4), (5, 4)], |tape, [x, y]| tape.squared_distances(x, y));
}

#[test]
fn indexing_gradients_match_finite_differences() {
    for function in [Tape::pick, Tape::cross_entropy, Tape::gather] {
        assert_gradients_match([(4, 3)], |tape, [a]| {
            let indices = create_indices(tape, &[2, 0, 2, 1]);
            function(tape, a, indices)
        });
    }
}

#[test]
fn dense_gradients_match_finite_differences() {
    for relu in [false, true] {
        assert_gradients_match([(5, 3), (4, 3), (1, 4)], |tape, [x, w, bias]| {
            tape.dense(x, w, Some(bias), relu)
        });
        assert_gradients_match([(5, 3), (4, 3)], |tape, [x, w]| tape.dense(x, w, None, relu));
    }
    // A trainable bias with constant weights.
    assert_gradients_match([(1, 4)], |tape, [bias]| {
        let (x, w) = (tape.constant(&generate_matrix(7, 5, 3))?, tape.constant(&generate_matrix(8, 4, 3))?);
        tape.dense(x, w, Some(bias), true)
    });
    assert_gradients_match([(6, 3)], |tape, [x]| Mlp::new(tape, &[3, 9, 7, 2], 1)?.forward(tape, x));
}

#[test]
fn shared_relu_output_accumulates_masked_and_unmasked_gradients() {
    for dense_first in [false, true] {
        assert_gradients_match([(5, 4), (4, 4), (1, 4)], |tape, [x, w, bias]| {
            let hidden = tape.dense(x, w, Some(bias), true)?;
            let exp_before = tape.exp(hidden)?;
            let second_layer = tape.dense(hidden, w, Some(bias), true)?;
            let exp_after = tape.exp(hidden)?;
            tape.add(second_layer, if dense_first { exp_after } else { exp_before })
        });
    }
}

#[test]
fn conditional_softmax_gradients_match_finite_differences() {
    let powers = [(Cost::Euclidean, 2.0), (Cost::Euclidean, 1.0), (Cost::L1, 1.5), (Cost::Cosine, 1.0)];
    for cost in
        powers.map(|(cost, r)| PairCost::Power(cost, r)).into_iter().chain([PairCost::LogOnePlusSquare])
    {
        for lambda in [0.0, 0.4, f64::INFINITY] {
            assert_gradients_match([(5, 3), (4, 3), (4, 1)], |tape, [x, y, costs]| {
                tape.conditional_softmax(Conditional::between(x, y, lambda).cost(cost).target_costs(costs))
            });
        }
    }
    assert_gradients_match([(6, 2)], |tape, [x]| {
        let (labels, inputs) =
            (create_indices(tape, &[1, 0, 1, 7, 0, 1]), tape.constant(&generate_matrix(9, 6, 4))?);
        let problem = Conditional::within(x, 0.5).support(Support::Labels { x: labels, y: labels });
        tape.conditional_softmax(problem.prior(Prior::StudentT {
            x: inputs,
            y: inputs,
            cost: PairCost::default(),
        }))
    });
    assert_gradients_match([(3, 2), (4, 2), (4, 1)], |tape, [x, y, costs]| {
        let support = Support::Lists {
            starts: create_indices(tape, &[0, 3, 3, 5]),
            targets: create_indices(tape, &[3, 1, 0, 2, 3]),
        };
        let (frozen_x, frozen_y) =
            (tape.constant(&generate_matrix(7, 3, 2))?, tape.constant(&generate_matrix(8, 4, 2))?);
        let problem = Conditional::between(x, y, 0.5).support(support).target_costs(costs);
        tape.conditional_softmax(problem.frozen(frozen_x, frozen_y, None))
    });
}

#[test]
fn sinkhorn_and_divergence_gradients_match_finite_differences() {
    let solver = create_test_solver().eps(0.3).tol(1e-12);
    for function in [Tape::sinkhorn, Tape::sinkhorn_divergence] {
        assert_gradients_match([(4, 2), (5, 2)], |tape, [x, y]| {
            function(tape, &solver, Transport::points(x, y).cost(Cost::Cosine))
        });
        assert_gradients_match([(4, 2), (5, 2), (4, 1), (5, 1)], |tape, [x, y, a, b]| {
            let (a, b) = (tape.softmax(a, Axis::All)?, tape.softmax(b, Axis::All)?);
            function(tape, &solver, Transport::points(x, y).weights(Some(a), Some(b)))
        });
    }
    assert_gradients_match([(4, 5), (5, 1)], |tape, [c, b]| {
        let b = tape.exp(b)?;
        tape.sinkhorn(&solver, Transport::matrix(c).weights(None, Some(b)).unbalanced(Some(1.0), Some(2.0)))
    });
}

#[test]
fn wdwd_and_log_squared_gradients_match_finite_differences() {
    for function in [Tape::wdwd, Tape::log_squared] {
        [1.0, 0.1, 0.003]
            .into_iter()
            .for_each(|lambda| assert_gradients_match([(4, 5)], |tape, [c]| function(tape, c, lambda)));
    }
}

#[test]
fn plans_and_detached_values_propagate_no_gradient() {
    type RecordFn = fn(&mut Tape, Var) -> Result<Var>;
    let constants: [RecordFn; 4] = [
        Tape::detach,
        |tape, c| tape.sinkhorn_plan(&create_test_solver(), Transport::matrix(c)),
        |tape, c| tape.wdwd_plan(c, 0.1),
        |tape, c| tape.log_squared_plan(c, 0.1),
    ];
    for record in constants {
        let mut tape = Tape::new(get_test_device(), Precision::F64);
        let c = tape.parameter(&generate_matrix(1, 4, 5)).unwrap();
        let plan = record(&mut tape, c).unwrap();
        let loss = tape.dot(plan, c, Axis::All).unwrap();
        tape.backward(loss).unwrap();
        assert_eq!(copy_entries(tape.gradient(c).unwrap()), copy_entries(tape.value(plan).unwrap()));
    }
}

#[test]
fn plan_of_point_clouds_equals_that_of_their_costs() {
    let (mut tape, solver) =
        (Tape::new(get_test_device(), Precision::F64), create_test_solver().eps(0.3).tol(1e-10));
    let (x, y) = (
        tape.constant(&generate_matrix(1, 4, 2)).unwrap(),
        tape.constant(&generate_matrix(2, 5, 2)).unwrap(),
    );
    let c = tape.squared_distances(x, y).unwrap();
    let [actual, expected] = [Transport::points(x, y), Transport::matrix(c)].map(|transport| {
        let plan = tape.sinkhorn_plan(&solver, transport).unwrap();
        copy_entries(tape.evaluate(plan).unwrap())
    });
    assert!(actual.iter().zip(&expected).all(|(actual, expected)| (actual - expected).abs() < 1e-9));
}

#[test]
fn noise_is_gaussian_resampled_and_has_unit_derivative() {
    let sample_noise = |seed| {
        let mut tape = Tape::new(get_test_device(), Precision::F32);
        let zeros = wasserkern::Matrix::from_vec(vec![0.0f32; 200_000], 400, 500).unwrap();
        let x = tape.parameter(&zeros).unwrap();
        let noisy = tape.noise(x, 2.0, seed).unwrap();
        let loss = tape.sum(noisy, Axis::All).unwrap();
        tape.backward(loss).unwrap();
        assert!(copy_entries(tape.gradient(x).unwrap()).iter().all(|&entry| entry == 1.0));
        [(); 2].map(|()| copy_entries(tape.evaluate(noisy).unwrap()))
    };
    let ([first, second], [other_seed, _]) = (sample_noise(1), sample_noise(2));
    assert_eq!(first, sample_noise(1)[0]);
    let compute_mean =
        |term: &dyn Fn(usize) -> f64| (0..first.len()).map(term).sum::<f64>() / first.len() as f64;
    // Each bound is five standard errors.
    assert!(
        compute_mean(&|i| first[i]).abs() < 0.023
            && (compute_mean(&|i| first[i].powi(2)) - 4.0).abs() < 0.064
    );
    assert!((compute_mean(&|i| first[i].powi(4)) - 48.0).abs() < 1.8);
    for independent in [&second, &other_seed, &[&first[1..], &first[..1]].concat()] {
        assert!(compute_mean(&|i| first[i] * independent[i]).abs() < 0.045);
    }
}

#[test]
fn row_norms_and_normalization_have_zero_gradient_at_a_zero_row() {
    let mut tape = Tape::new(get_test_device(), Precision::F32);
    let x = tape.parameter(wasserkern::MatrixView::new(&[0.0, 0.0, 3.0, 4.0], 2, 2).unwrap()).unwrap();
    for (function, expected) in
        [(Tape::lengths as fn(&mut Tape, Var) -> _, [0.6, 0.8]), (Tape::unit_length, [0.032, -0.024])]
    {
        let result = function(&mut tape, x).unwrap();
        let loss = tape.sum(result, Axis::All).unwrap();
        tape.backward(loss).unwrap();
        let gradient = copy_entries(tape.gradient(x).unwrap());
        approx::assert_abs_diff_eq!(gradient[..], [0.0, 0.0, expected[0], expected[1]][..], epsilon = 1e-6);
    }
}

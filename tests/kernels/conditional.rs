//! Conditional softmax and sample weights: limits, closed forms and input validation.

use approx::assert_abs_diff_eq;
use wasserkern::{Matrix, MatrixView, Prior, Runtime, Support, View, sample_weights};

use crate::common::create_test_runtime;
use crate::{assert_error_contains, draw_matrix};

type Conditional<'a> = wasserkern::Conditional<View<'a>, &'a [u32]>;

fn view_as_column(values: &[f64]) -> View<'_> {
    MatrixView::column(values).into()
}

#[test]
fn values_increase_with_lambda_from_min_to_mean_cost() {
    let (runtime, x, y) =
        (create_test_runtime(), draw_matrix::<f32>(1, 50, 3, |u| u), draw_matrix::<f32>(2, 70, 3, |u| u));
    let compute_row_costs = |i| {
        (0..70)
            .map(move |j| (i, j))
            .map(|(i, j)| x.row(i).iter().zip(y.row(j)).map(|(x, y)| f64::from(x - y).powi(2)).sum::<f64>())
    };
    let lambdas = [0.0, 1e-30, 1e-4, 0.1, 1.0, 10.0, 1e4, 1e30, 1e39, f64::INFINITY];
    let values = lambdas.map(|lambda| Conditional::between(&x, &y, lambda).values(&runtime).unwrap());
    for i in 0..50 {
        assert_abs_diff_eq!(values[0][i], compute_row_costs(i).fold(f64::INFINITY, f64::min), epsilon = 1e-6);
        assert_abs_diff_eq!(values[9][i], compute_row_costs(i).sum::<f64>() / 70.0, epsilon = 1e-6);
        assert!(values.windows(2).all(|pair| pair[1][i] >= pair[0][i] - 1e-6));
    }
}

#[test]
fn translated_integer_grid_gives_bit_identical_results() {
    let evaluate_at_offset = |offset: f64| {
        let x = draw_matrix::<f32>(1, 200, 3, |u| (20.0 * u).floor() + offset);
        let problem = Conditional::within(&x, 3.0);
        (
            problem.values(&create_test_runtime()).unwrap(),
            problem.gradients(&create_test_runtime(), None).unwrap(),
        )
    };
    assert_eq!(evaluate_at_offset(0.0), evaluate_at_offset(1e5));
}

#[test]
fn self_pairs_are_excluded_and_singleton_class_has_zero_value() {
    let (runtime, labels) = (create_test_runtime(), &[4, 9, 4][..]);
    let problem = Conditional::within(view_as_column(&[0.0, 1.0, 3.0]), 0.5);
    let with_labels = problem.support(Support::Labels { x: labels, y: labels });
    assert_eq!(with_labels.values(&runtime).unwrap(), [9.0, 0.0, 9.0]);
    assert_eq!(
        with_labels.plan::<f64>(&runtime).unwrap().as_slice(),
        [0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0]
    );
    let with_lists = problem.support(Support::Lists { starts: &[0, 3, 3, 4], targets: &[0, 1, 1, 0] });
    assert_eq!(with_lists.listed_plan(&runtime).unwrap(), [0.0, 0.5, 0.5, 1.0]);
    assert_eq!(with_lists.plan::<f32>(&runtime).unwrap().row(0), [0.0, 1.0, 0.0]);
}

#[test]
fn block_coordinate_updates_decrease_objective() {
    let (runtime, x) = (create_test_runtime(), draw_matrix::<f64>(1, 300, 2, |u| u));
    let (mut anchors, mut previous_objective): (Matrix<f64>, _) =
        (draw_matrix(2, 5, 2, |u| u), f64::INFINITY);
    for _ in 0..10 {
        let problem = Conditional::between(&x, &anchors, 0.02);
        let values = problem.values(&runtime).unwrap();
        let weights = sample_weights(&values, None, 0.5).unwrap();
        let objective: f64 =
            weights.iter().zip(&values).map(|(p, value)| p * (value + 0.5 * (300.0 * p).ln())).sum();
        assert!(objective < previous_objective);
        let ((next_anchors, masses), plan) =
            (problem.anchors(&runtime, Some(&weights)).unwrap(), problem.plan::<f64>(&runtime).unwrap());
        let compute_moment =
            |power| (0..300).map(|i| weights[i] * plan.row(i)[3] * x.row(i)[1].powi(power)).sum::<f64>();
        assert_abs_diff_eq!(
            [masses[3], next_anchors.row(3)[1]][..],
            [compute_moment(0), compute_moment(1) / compute_moment(0)][..],
            epsilon = 1e-12
        );
        (anchors, previous_objective) = (next_anchors, objective);
    }
    let (updated_anchors, _) =
        Conditional::between(view_as_column(&[0.0, 2.0]), view_as_column(&[0.0, 99.0]), 0.0)
            .anchors(&runtime, None)
            .unwrap();
    assert_eq!(updated_anchors.as_slice(), [1.0, 99.0]);
}

#[test]
fn sample_weights_match_closed_form_and_limits() {
    let (losses, prior) = ([1e3, 1e3 + 2f64.ln(), 0.0], [1.0, 6.0, 0.0]);
    for (lambda, expected) in
        [(1.0, [0.25, 0.75, 0.0]), (0.0, [1.0, 0.0, 0.0]), (f64::INFINITY, [1.0 / 7.0, 6.0 / 7.0, 0.0])]
    {
        assert_abs_diff_eq!(
            sample_weights(&losses, Some(&prior), lambda).unwrap()[..],
            expected[..],
            epsilon = 1e-12
        );
    }
    assert_error_contains(sample_weights(&[0.0, f64::NAN], None, 1.0), &["losses[1"]);
}

#[test]
fn errors_identify_invalid_input() {
    let (runtime, x, y) =
        (create_test_runtime(), view_as_column(&[0.0, 1.0]), view_as_column(&[0.0, 1.0, 2.0]));
    let problem = Conditional::between(x, y, 1.0);
    let assert_rejected =
        |problem: Conditional<'_>, substrings| assert_error_contains(problem.values(&runtime), substrings);
    assert_rejected(Conditional::between(x, y.transposed(), 1.0), &["2 x 1", "1 x 3"]);
    assert_rejected(Conditional::between(x, y, -1.0), &["lambda"]);
    assert_rejected(Conditional::between(x, view_as_column(&[]), 1.0), &["y", "0 x 1"]);
    assert_rejected(Conditional::between(view_as_column(&[0.0, f64::NAN]), y, 1.0), &["x[1, 0]"]);
    assert_rejected(Conditional::between(x, view_as_column(&[0.0, f64::INFINITY]), 1.0), &["y[1, 0]"]);
    assert_rejected(Conditional::within(MatrixView::column(&[0.0f32, 1e30]), 1.0), &["f64"]);
    assert_rejected(problem.target_costs(view_as_column(&[0.0, 0.0, f64::NAN])), &["target_costs[2"]);
    assert_rejected(problem.prior(Prior::Targets(view_as_column(&[1.0, -1.0, 1.0]))), &["prior[1]"]);
    assert_rejected(problem.prior(Prior::Targets(view_as_column(&[1.0, f64::NAN, 1.0]))), &["prior[1]"]);
    assert_rejected(problem.prior(Prior::Targets(view_as_column(&[0.0; 3]))), &["prior", "row 0"]);
    assert_rejected(problem.prior(Prior::Pairs(x)), &["prior", "2 x 1", "2 x 3"]);
    assert_rejected(problem.support(Support::Lists { starts: &[0, 2, 1], targets: &[0] }), &["starts[2]"]);
    assert_rejected(
        problem.support(Support::Lists { starts: &[0, 1, 1], targets: &[3] }),
        &["targets[0]", "below 3"],
    );
    assert_rejected(problem.support(Support::Labels { x: &[0, 0], y: &[0] }), &["labels of y"]);
    assert_error_contains(problem.gradients(&runtime, Some(&[1.0])), &["weights"]);
    assert_error_contains(problem.gradients(&runtime, Some(&[1.0, f64::NAN])), &["weights[1"]);
}

#[test]
fn zero_lambda_finds_nearest_target_across_blocks() {
    const TARGET_COUNT: usize = 1_100_000;
    let y = Matrix::from_vec((0..TARGET_COUNT).map(|j| j as f64).collect(), TARGET_COUNT, 1).unwrap();
    let y_labels: Vec<u32> = (0..TARGET_COUNT as u32).map(|j| j % 2).collect();
    let x = MatrixView::column(&[0.25, 65_536.25, 777_777.25, 1_099_999.25]);
    let problem = Conditional::between(x, &y, 0.0);
    assert_eq!(problem.values(&Runtime::default()).unwrap(), [0.0625; 4]);
    let problem = problem.support(Support::Labels { x: &[1, 0, 0, 0][..], y: &y_labels[..] });
    assert_eq!(problem.values(&Runtime::default()).unwrap(), [0.5625, 0.0625, 0.5625, 1.5625]);
}

#[test]
fn label_columns_match_label_lists() {
    let (runtime, x, y) =
        (create_test_runtime(), draw_matrix::<f32>(1, 37, 3, |u| u), draw_matrix::<f32>(2, 70, 3, |u| u));
    let classes = [37, 70].map(|len| (0..len).map(|i| (i * i + len) % 5).collect::<Vec<u32>>());
    // The two zeros are one label.
    let [x_labels, mut y_labels] = [(&classes[0], 0.0), (&classes[1], -0.0)].map(|(classes, zero)| {
        classes.iter().map(|&class| [-1e300, zero, 0.5, 3.0, 1e18][class as usize]).collect::<Vec<f64>>()
    });
    let problem = Conditional::between(&x, &y, 0.3);
    let expected =
        problem.support(Support::Labels { x: &classes[0], y: &classes[1] }).gradients(&runtime, None);
    let compute_gradients = |y_labels: &[f64]| {
        problem.label_columns(view_as_column(&x_labels), view_as_column(y_labels)).gradients(&runtime, None)
    };
    assert_eq!(compute_gradients(&y_labels).unwrap(), expected.unwrap());
    assert_error_contains(compute_gradients(&y_labels[1..]), &["the labels of y"]);
    y_labels[9] = f64::NAN;
    assert_error_contains(compute_gradients(&y_labels), &["labels", "9"]);
}

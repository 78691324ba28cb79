//! Element-wise passes, the optimiser step, gather and scatter.

use super::*;
use crate::backend::{Formula, Input, Map, OptimizerRule, OptimizerStep, ParameterUpdate, ReduceOp};
use crate::reference::Reference;

const FORMULAS: [Formula; 12] = {
    use Formula::*;
    [
        MulAdd,
        MulDiv,
        MulDivPositive,
        DivSum,
        MulDifference,
        SquaredDifference,
        SelectPositive,
        SelectEqual,
        Exp,
        Ln,
        Sqrt,
        Lambert,
    ]
};

fn run_map(backend: &dyn Backend, map: &Map<'_>, initial_output: &[f64], dtype: Dtype) -> (Vec<f64>, bool) {
    let mut is_finite = false;
    (
        capture_output(initial_output, dtype, |out| {
            is_finite = backend.map(map, out, CONTEXT).unwrap().is_finite()
        }),
        is_finite,
    )
}

/// Checks one formula on a column of inputs, to a relative bound. The results include NaN and infinity.
#[track_caller]
fn check_column(
    formula: Formula,
    inputs: [Input<'_>; 3],
    len: usize,
    dtype: Dtype,
    bound: impl Fn(usize) -> f64,
) {
    let (map, zeros) = (Map::new(formula, inputs, (len, 1)), vec![0.0; len]);
    let replace_nan = |(values, is_finite): (Vec<f64>, bool)| {
        (
            values.into_iter().map(|value| if value.is_nan() { -7.0 } else { value }).collect::<Vec<_>>(),
            is_finite,
        )
    };
    let (expected, is_finite) = replace_nan(run_map(&Reference, &map, &zeros, dtype));
    for backend in list_backends() {
        let actual = replace_nan(run_map(&*backend, &map, &zeros, dtype));
        assert_entries_close(&backend.get_name(), &actual.0, &expected, |i| {
            if expected[i].is_finite() { bound(i) * expected[i].abs() } else { 0.0 }
        });
        assert_eq!(actual.1, is_finite);
    }
}

#[test]
fn exp_and_ln_match_reference_over_full_range() {
    let special = [0.0, -1.0, f64::INFINITY, f64::NEG_INFINITY, f64::NAN, 1.0];
    for (dtype, [low, high]) in [(Dtype::F32, [-148.0, 127.9]), (Dtype::F64, [-1073.0, 1023.9])] {
        let round = |x: f64| crate::Precision::from(dtype).round(x);
        let linspace =
            |low: f64, high: f64| (0..2000).map(move |k| low + (high - low) * f64::from(k) / 1999.0);
        let ln_inputs: Vec<f64> = linspace(low, high).map(|x| round(x.exp2())).chain(special).collect();
        let exp_inputs: Vec<f64> =
            linspace(-0.67 * high, 0.693 * high).map(round).chain(special).chain([1e30, -1e30]).collect();
        let (column, bound) =
            (|values| Input::Matrix(MatrixView::column(values).into()), |_| 8.0 * dtype.epsilon());
        check_column(
            Formula::Ln,
            [column(&ln_inputs[..]), 0.0.into(), 0.0.into()],
            ln_inputs.len(),
            dtype,
            bound,
        );
        check_column(
            Formula::Exp,
            [1.0.into(), column(&exp_inputs[..]), 0.0.into()],
            exp_inputs.len(),
            dtype,
            bound,
        );
    }
}

#[test]
fn lambert_w_matches_reference_to_rounding_error() {
    let positive =
        (-3000..2500).map(|k| 10f64.powf(f64::from(k) / 10.0)).chain((1..2000).map(|k| f64::from(k) / 100.0));
    let negative = (1..2000)
        .map(|k| f64::from(k) / 2000.0)
        .chain((10..120).map(|k| 1.0 - 10f64.powf(f64::from(k) / -10.0)));
    let z: Vec<f64> = positive.chain(negative.map(|fraction| -fraction / std::f64::consts::E)).collect();
    // Near the branch point, the rounding error of `z` is amplified.
    let bound = |i: usize| 4.0 * f64::EPSILON / (1.0 + std::f64::consts::E * z[i]).min(1.0).sqrt();
    let inputs = [1.0.into(), Input::Matrix(MatrixView::column(&z).into()), 0.0.into()];
    check_column(Formula::Lambert, inputs, z.len(), Dtype::F64, bound);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 400, ..build_proptest_config() })]

    #[test]
    fn maps_match_reference(
        seed: u64,
        formula in select(&FORMULAS[..]),
        (rows, cols) in prop_oneof![4 => (1..40usize, 1..40usize), 1 => (1..40usize, 1000..2500usize), 1 => (500..9000usize, 1..12usize)],
        (dtype, input_dtype, layout) in (generate_dtypes(), generate_dtypes(), generate_layouts()),
        kinds in [0..8usize, 0..8usize, 0..8usize],
        [keep_rows, keep_cols, accumulate, use_max]: [bool; 4],
    ) {
        let mut rng = StdRng::seed_from_u64(seed);
        let out_shape = (if keep_rows { rows } else { 1 }, if keep_cols { cols } else { 1 });
        let is_signed = matches!(formula, Formula::MulAdd | Formula::SelectPositive | Formula::MulDifference | Formula::SquaredDifference);
        let mut draw_entry = || match formula {
            Formula::SelectEqual => f64::from(rng.random_range(0..3)),
            _ => f64::from(rng.random_range(if is_signed { -2.0 } else { 0.5 }..2.0f32)),
        };
        let shapes = kinds.map(|kind| [if kind & 1 == 0 { rows } else { 1 }, if kind & 2 == 0 { cols } else { 1 }]);
        let (matrices, constant) = (shapes.map(|shape| TestMatrix::from_fn(shape, layout, &mut draw_entry)), draw_entry());
        let initial_output: Vec<f64> = (0..out_shape.0 * out_shape.1).map(|_| draw_entry()).collect();
        let (labels, key): (Vec<u32>, _) = ((0..rows as u32).map(|i| 1 + i * i % 3).collect(), [seed as u32, 1, 2, 3]);
        let inputs = [0, 1, 2].map(|k| match kinds[k] {
            4 if out_shape == (rows, cols) => Input::Current,
            5 => Input::Indices(&labels),
            6 if formula == Formula::SelectEqual => Input::Columns,
            6 if formula == Formula::MulAdd => Input::Noise(&key),
            7 => Input::Constant(constant),
            _ => Input::Matrix(matrices[k].view(input_dtype)),
        });
        let reduce_op = if use_max { ReduceOp::Max } else { ReduceOp::Sum };
        let map = Map { scale: -0.75, out_shape, reduce_op, accumulate, ..Map::new(formula, inputs, (rows, cols)) };
        let (expected, _) = run_map(&Reference, &map, &initial_output, dtype);
        // The last term is the rounding error of the reference's own sum.
        let term_count = (rows * cols / initial_output.len()) as f64;
        let bound = |i: usize| 16.0 * dtype.epsilon() * (term_count + 2.0 + expected[i].abs()) + f64::EPSILON * term_count * expected[i].abs();
        for backend in list_backends() {
            let (actual, is_finite) = run_map(&*backend, &map, &initial_output, dtype);
            assert_entries_close(&backend.get_name(), &actual, &expected, bound);
            assert!(is_finite);
        }
    }

    #[test]
    fn optimizer_steps_match_reference(
        seed: u64,
        len in prop_oneof![9 => 1..200usize, 1 => 16_000..40_000usize],
        parameter_count in prop_oneof![1..4usize, 1..40usize],
        dtype in generate_dtypes(),
        rule in select(vec![OptimizerRule::Sgd { momentum: 0.9 }, OptimizerRule::Adam { betas: [0.8, 0.99], epsilon: 1e-3 }]),
        step in 1..50usize,
        [l2_penalty, weight_decay] in [0.0..0.1, 0.0..0.1],
    ) {
        let mut rng = StdRng::seed_from_u64(seed);
        let [gradient, weights, first_moment] = [(); 3].map(|()| to_vec(TestMatrix::new_signed(&mut rng, [len, 1], Layout::RowMajor).view(dtype)));
        let second_moment: Vec<f64> = (0..len).map(|_| rng.random_range(0.1..1.0f32).into()).collect();
        // Each parameter is a chunk of the vectors, with its own step number.
        let chunk_len = len.div_ceil(parameter_count);
        let run_kernel = |backend: &dyn Backend| with_dtype!(dtype, T => {
            let [g, mut w, mut m, mut v] = [&gradient, &weights, &first_moment, &second_moment]
                .map(|values| values.iter().map(|&value| T::from_f64(value)).collect::<Vec<T>>());
            let mut updates = (g.chunks(chunk_len).zip(w.chunks_mut(chunk_len)))
                .zip(m.chunks_mut(chunk_len).zip(v.chunks_mut(chunk_len)))
                .zip(step..)
                .map(|(((g, w), (m, v)), step)| {
                    let gradient = MatrixView::new(g, g.len(), 1).unwrap().into();
                    let step = OptimizerStep { rule, gradient, rate_and_step: [0.1, step as f64], l2_penalty, weight_decay };
                    ParameterUpdate { step, weights: w.into(), moments: [m.into(), v.into()] }
                });
            backend.step_optimizer(&mut updates, CONTEXT).unwrap();
            [w, m, v].concat().iter().map(|value| value.to_f64()).collect::<Vec<_>>()
        });
        let expected = run_kernel(&Reference);
        list_backends().for_each(|backend| assert_entries_close(&backend.get_name(), &run_kernel(&*backend), &expected, |_| 4.0 * dtype.epsilon()));
    }

    #[test]
    fn gather_and_scatter_match_reference(seed: u64, [rows, index_count, cols] in [1..9usize, 1..20usize, 1..40usize], dtype in generate_dtypes()) {
        let mut rng = StdRng::seed_from_u64(seed);
        let [source, gathered] = [rows, index_count].map(|rows| TestMatrix::new_signed(&mut rng, [rows, cols], Layout::RowMajor));
        let indices: Vec<u32> = (0..index_count).map(|_| rng.random_range(0..rows as u32)).collect();
        let run_kernel = |backend: &dyn Backend| [
            capture_output(&to_vec(gathered.view(dtype)), dtype, |out| assert!(backend.gather(source.view(dtype), &indices, out, CONTEXT).unwrap().is_finite())),
            capture_output(&to_vec(source.view(dtype)), dtype, |out| assert!(backend.scatter(gathered.view(dtype), &indices, out, CONTEXT).unwrap().is_finite())),
        ];
        list_backends().for_each(|backend| assert_eq!(run_kernel(&*backend), run_kernel(&Reference)));
    }
}

//! `wdwd` and the conditional softmax: results against the CPU, and the driver calls of a call and of a training step.

use wasserkern::tape::{Axis, Optimizer, Tape, Var};
use wasserkern::{
    Conditional, Device, Error, Matrix, PairCost, Precision, Prior, Runtime, Support, View, wdwd,
};

use crate::comparisons::{assert_matches_cpu, generate_points, open_gpu};
use crate::driver_counts::{count_driver_calls, is_emulated};

type Problem<'a> = Conditional<View<'a>, &'a [u32]>;

fn compute_values_and_gradients(problem: Problem<'_>, device: Device) -> Vec<Vec<f64>> {
    let runtime = Runtime::new(device);
    let gradients = problem.gradients(&runtime, None).unwrap();
    let values = problem.values(&runtime).unwrap();
    vec![values, gradients.x.into_vec(), gradients.y.into_vec(), gradients.target_costs]
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn conditional_with_unequal_classes_matches_cpu() {
    let (x, y) = (generate_points(1, 700, 3), generate_points(2, 500, 3));
    // Classes span several tiles or share one. Class 0 has no targets, and class 9 no rows.
    let row_labels: Vec<u32> = (0..700u32).map(|i| (i * 37 % 700).max(1).ilog2().saturating_sub(1)).collect();
    let target_labels: Vec<u32> = (0..500u32).map(|j| 9 - (j * 13 % 500).max(1).ilog2()).collect();
    let support = Support::Labels { x: &row_labels[..], y: &target_labels[..] };
    for lambda in [0.1, 100.0] {
        let problem = Problem::between(&x, &y, lambda).support(support);
        assert_matches_cpu(2e-5, |device| compute_values_and_gradients(problem, device));
    }
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn conditional_with_tight_distant_classes_matches_cpu() {
    // The expansion of the squared distance cancels for every pair in a class.
    let (n, d) = (150, 40);
    let (centres, noise) = (generate_points(1, 3, d), generate_points(2, n, d));
    let compute_entry =
        |index: usize| 100.0 * centres.row(index / d % 3)[index % d] + 0.1 * noise.as_slice()[index];
    let x = Matrix::from_vec((0..n * d).map(compute_entry).collect(), n, d).unwrap();
    let labels: Vec<u32> = (0..n as u32).map(|i| i % 3).collect();
    let support = Support::Labels { x: &labels[..], y: &labels[..] };
    for lambda in [0.0, 0.05] {
        let problem = Problem::within(&x, lambda).support(support);
        assert_matches_cpu(2e-5, |device| compute_values_and_gradients(problem, device));
    }
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn conditional_with_long_rows_matches_cpu() {
    // On the emulator, each block has more tiles than it adds in sequence.
    let (x, y) = (generate_points(1, 2, 1), generate_points(2, 102_400, 1));
    for lambda in [0.01, 1e4] {
        assert_matches_cpu(2e-6, |device| {
            vec![Problem::between(&x, &y, lambda).values(&Runtime::new(device)).unwrap()]
        });
    }
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn wdwd_matches_cpu_on_one_block_and_on_several() {
    for (rows, cols) in [(1, 1), (9, 7), (41, 30)] {
        let c = generate_points(1, cols, rows);
        for scaled_lambda in [1e-200, 1e-3, 0.3, 4.0, 1e290] {
            assert_matches_cpu(1e-10, |device| {
                let lambda = scaled_lambda / (rows * cols) as f64;
                let result = wdwd(&Runtime::new(device), View::from(&c).transposed(), lambda).unwrap();
                vec![vec![result.value], vec![result.transport_cost], result.plan.into_vec()]
            });
        }
    }
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn wdwd_step_reports_invalid_cost_and_keeps_parameters() {
    let mut tape = Tape::new(open_gpu(), Precision::F64);
    let (initial, scale) = (generate_points(1, 30, 20), tape.input(1, 1).unwrap());
    let parameter = tape.parameter(&initial).unwrap();
    let loss = tape.mul(parameter, scale).and_then(|c| tape.wdwd(c, 0.01)).unwrap();
    let mut adam = Optimizer::adam(0.1);
    tape.set(scale, &Matrix::from_vec(vec![1e200], 1, 1).unwrap()).unwrap();
    assert!(matches!(tape.step(loss, &mut adam), Err(Error::InvalidEntry { argument: "c", .. })));
    assert_eq!(tape.value(parameter).unwrap().get(0, 0), f64::from(initial.row(0)[0]));
    tape.set(scale, &Matrix::from_vec(vec![1.0], 1, 1).unwrap()).unwrap();
    let expected = wdwd(&Runtime::default(), &initial, 0.01).unwrap().value;
    assert!((tape.step(loss, &mut adam).unwrap() - expected).abs() < 1e-12);
}

/// Returns the waits and the launches outside a graph of a second call of `body`.
fn count_warm_call(body: impl Fn() + Sync) -> (u64, u64) {
    body();
    let counts = count_driver_calls(&body);
    (counts.waits, counts.kernel_launches)
}

#[test]
#[ignore = "needs the emulator"]
fn loss_call_waits_once() {
    if !is_emulated() {
        return;
    }
    let (runtime, x) = (Runtime::new(open_gpu()), generate_points(1, 60, 10));
    assert_eq!(count_warm_call(|| drop(wdwd(&runtime, &x, 0.01).unwrap())).0, 1);
    let labels: Vec<u32> = (0..60).map(|i| i % 7).collect();
    for (support, sort_launches) in
        [(Support::All, 0), (Support::Labels { x: &labels[..], y: &labels[..] }, 1)]
    {
        let problem = Problem::within(&x, 0.3).support(support);
        assert_eq!(count_warm_call(|| drop(problem.values(&runtime).unwrap())), (1, 3 + sort_launches));
        assert_eq!(
            count_warm_call(|| drop(problem.gradients(&runtime, None).unwrap())),
            (1, 5 + sort_launches)
        );
    }
    let starts: Vec<u32> = (0..=60).collect();
    let problem = Problem::within(&x, 0.3).support(Support::Lists { starts: &starts, targets: &labels });
    assert_eq!(count_warm_call(|| drop(problem.gradients(&runtime, None).unwrap())).0, 1);
}

/// A warm step must be one graph, and wait no more often than a step with a sum in place of the loss.
fn assert_step_is_one_graph(record_loss: impl Fn(&mut Tape, Var) -> Var) {
    let count_step = |record_loss: &dyn Fn(&mut Tape, Var) -> Var| {
        let (mut tape, mut adam) = (Tape::new(open_gpu(), Precision::F32), Optimizer::adam(0.01));
        let parameter = tape.parameter(&generate_points(1, 60, 10)).unwrap();
        let loss = record_loss(&mut tape, parameter);
        (0..5).for_each(|_| assert!(tape.step(loss, &mut adam).unwrap().is_finite()));
        count_driver_calls(|| assert!(tape.step(loss, &mut adam).unwrap().is_finite()))
    };
    let (actual, expected) =
        (count_step(&record_loss), count_step(&|tape, x| tape.sum(x, Axis::All).unwrap()));
    assert_eq!((actual.graph_launches, actual.kernel_launches, actual.allocations), (1, 0, 0));
    assert_eq!((actual.waits, actual.downloaded_bytes), (expected.waits, expected.downloaded_bytes));
}

#[test]
#[ignore = "needs the emulator"]
fn step_with_loss_node_is_one_graph() {
    if !is_emulated() {
        return;
    }
    assert_step_is_one_graph(|tape, c| tape.wdwd(c, 0.01).unwrap());
    assert_step_is_one_graph(|tape, x| {
        let (inputs, labels) =
            (tape.constant(&generate_points(2, 60, 32)).unwrap(), tape.indices(60).unwrap());
        tape.set_indices(labels, &(0..60).map(|i| i % 7).collect::<Vec<_>>()).unwrap();
        let problem = Conditional::within(x, 0.3)
            .prior(Prior::StudentT { x: inputs, y: inputs, cost: PairCost::default() })
            .support(Support::Labels { x: labels, y: labels });
        tape.conditional_softmax(problem).and_then(|values| tape.sum(values, Axis::All)).unwrap()
    });
}

//! Invalid input returns an error that names its cause, and leaves the parameters unchanged.

use wasserkern::tape::{Axis, Mlp, Optimizer, Tape, Transport};
use wasserkern::{Conditional, MatrixView, Precision, Support};

use crate::common::{assert_error_contains, create_test_solver, get_test_device};
use crate::{copy_entries, create_indices, generate_matrix};

fn create_tape() -> Tape {
    Tape::new(get_test_device(), Precision::F32)
}

#[test]
fn mismatched_shapes_name_the_operation_and_both_shapes() {
    let tape = &mut create_tape();
    let (a, b, labels) = (tape.input(3, 4).unwrap(), tape.input(5, 6).unwrap(), tape.indices(5).unwrap());
    let expect_shapes = |name| [name, "3 x 4", "5 x 6"];
    assert_error_contains(tape.add(a, b), &expect_shapes("add"));
    assert_error_contains(tape.matmul(a, b), &expect_shapes("matmul"));
    assert_error_contains(tape.dense(a, b, None, true), &expect_shapes("dense"));
    assert_error_contains(tape.dense(a, a, Some(b), true), &expect_shapes("bias"));
    assert_error_contains(tape.squared_distances(a, b), &expect_shapes("squared_distances"));
    assert_error_contains(
        tape.sinkhorn(&create_test_solver(), Transport::points(a, b)),
        &expect_shapes("sinkhorn"),
    );
    assert_error_contains(
        tape.conditional_softmax(Conditional::between(a, b, 1.0)),
        &expect_shapes("x and y"),
    );
    assert_error_contains(tape.set(a, &generate_matrix(0, 5, 6)), &expect_shapes("set"));
    assert_error_contains(tape.cross_entropy(a, labels), &["cross_entropy", "3 x 4", "5 x 1"]);
    assert_error_contains(tape.backward(a), &["loss", "3 x 4", "1 x 1"]);
    assert_error_contains(tape.input(0, 3), &["0 x 3"]);
    assert_error_contains(Mlp::new(tape, &[3], 0), &["widths"]);
}

#[test]
fn invalid_data_errors_name_the_argument() {
    let tape = &mut create_tape();
    let (x, w, rows) = (
        tape.input(2, 1).unwrap(),
        tape.parameter(&generate_matrix(0, 2, 1)).unwrap(),
        tape.indices(2).unwrap(),
    );
    let (sum, gathered, picked) =
        (tape.add(x, w).unwrap(), tape.gather(w, rows).unwrap(), tape.pick(w, rows).unwrap());
    assert_error_contains(tape.evaluate(sum), &["input", "not been set"]);
    assert_error_contains(tape.evaluate(gathered), &["rows", "not been set"]);
    tape.set_indices(rows, &[1, 2]).unwrap();
    assert_error_contains(tape.evaluate(gathered), &["rows[1]", "below 2"]);
    assert_error_contains(tape.evaluate(picked), &["labels[0]", "below 1"]);
    let support = Support::Lists { starts: create_indices(tape, &[0, 1, 2]), targets: rows };
    let values = tape.conditional_softmax(Conditional::within(w, 1.0).support(support)).unwrap();
    assert_error_contains(tape.evaluate(values), &["targets[1]"]);

    let initial_values = copy_entries(tape.value(w).unwrap());
    assert_error_contains(tape.set(w, MatrixView::column(&[0.0, f64::NAN])), &["values[1, 0]", "NaN"]);
    assert_error_contains(tape.set(x, MatrixView::column(&[1e300, 0.0])), &["values[0, 0]", "f32"]);
    assert_eq!(copy_entries(tape.value(w).unwrap()), initial_values);
    assert_error_contains(create_tape().exp(x), &["another tape"]);
}

#[test]
fn non_finite_step_names_the_operation_and_updates_no_parameter() {
    let tape = &mut create_tape();
    let w = tape.parameter(MatrixView::column(&[1e-30, -1.0])).unwrap();
    let (log, one) = (tape.ln(w).unwrap(), tape.constant(MatrixView::column(&[1.0])).unwrap());
    let inverse = tape.div(one, w).unwrap();
    let values = tape.conditional_softmax(Conditional::within(log, 1.0)).unwrap();
    let wdwd_value = tape.wdwd(log, 1.0).unwrap();
    let initial_values = copy_entries(tape.value(w).unwrap());
    for (var, name) in [(log, "ln gave"), (values, "ln gave"), (wdwd_value, "ln gave"), (inverse, "div gave")]
    {
        let loss = tape.sum(var, Axis::All).unwrap();
        assert_error_contains(tape.step(loss, &mut Optimizer::sgd(0.1, 0.0)), &[name]);
        assert_eq!(copy_entries(tape.value(w).unwrap()), initial_values);
    }
}

#[test]
fn failed_sinkhorn_node_returns_its_error_and_updates_no_parameter() {
    let solver = create_test_solver().eps(0.3);
    for record in [Tape::sinkhorn, Tape::sinkhorn_divergence, Tape::sinkhorn_plan] {
        for (solver, weights, expected) in [
            (solver.clone().max_iterations(1), [0.9, 0.1], "max_iterations was reached"),
            (solver.clone(), [1.5, -0.5], "a[1]: is -0.5"),
            (solver.clone().fixed_iterations(3), [1.5, -0.5], "a[1]: is -0.5"),
        ] {
            let tape = &mut create_tape();
            let (x, y) = (
                tape.parameter(&generate_matrix(0, 2, 2)).unwrap(),
                tape.constant(&generate_matrix(1, 2, 2)).unwrap(),
            );
            let a = tape.constant(MatrixView::column(&weights)).unwrap();
            let result = record(tape, &solver, Transport::points(x, y).weights(Some(a), None)).unwrap();
            let loss = tape.add(x, result).and_then(|sum| tape.sum(sum, Axis::All)).unwrap();
            let initial_values = copy_entries(tape.value(x).unwrap());
            assert_error_contains(tape.step(loss, &mut Optimizer::sgd(0.1, 0.0)), &[expected]);
            assert_eq!(copy_entries(tape.value(x).unwrap()), initial_values);
        }
    }
}

#[test]
fn invalid_optimizers_are_rejected() {
    let [(mut first_tape, loss), (mut second_tape, second_loss)] = [(); 2].map(|()| {
        let mut tape = create_tape();
        let w = tape.parameter(&generate_matrix(0, 1, 1)).unwrap();
        (tape, w)
    });
    assert_error_contains(first_tape.step(loss, &mut Optimizer::adam(f64::NAN)), &["learning_rate"]);
    assert_error_contains(first_tape.step(loss, &mut Optimizer::sgd(0.1, 1.0)), &["momentum"]);
    assert_error_contains(
        first_tape.step(loss, &mut Optimizer::adam_with(0.1, [0.9, 0.9], 0.0)),
        &["epsilon"],
    );
    let mut adam = Optimizer::adam(0.1);
    first_tape.step(loss, &mut adam).unwrap();
    assert_error_contains(second_tape.step(second_loss, &mut adam), &["optimizer", "another tape"]);
}

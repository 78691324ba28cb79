//! Plan products in f32 whose terms span many orders of magnitude, against explicit sums in f64.

use wasserkern::{Cost, Device, Dtype, Matrix, Problem, Real, Sinkhorn};

use crate::comparisons::open_gpu;

/// More than one tile of rows and of columns.
const POINT_COUNT: usize = 140;
const DIMENSION: usize = 10;

type ComputeValue = fn(usize, usize) -> f64;

fn build_matrix<T: Real>(cols: usize, compute_entry: impl Fn(usize, usize) -> f64) -> Matrix<T> {
    let entries = (0..POINT_COUNT * cols).map(|index| T::from_f64(compute_entry(index / cols, index % cols)));
    Matrix::from_vec(entries.collect(), POINT_COUNT, cols).unwrap()
}

fn draw_factor(i: usize, k: usize) -> f64 {
    1.0 + ((i * 37 + k * 11) % 101) as f64 / 101.0
}

/// Corners of a hypercube. Coordinate 8 is zero in all points but one, and coordinate 9 is about `last_scale`.
fn compute_coordinate(i: usize, k: usize, last_scale: f64) -> f64 {
    match k {
        8 => (i == 127).into(),
        9 => last_scale * draw_factor(i, k),
        _ => (i >> k & 1) as f64,
    }
}

#[track_caller]
fn assert_relatively_close(name: &str, actual: &Matrix<f64>, expected: &Matrix<f64>, first_column: usize) {
    for i in 0..POINT_COUNT {
        for (k, (actual, expected)) in
            actual.row(i).iter().zip(expected.row(i)).enumerate().skip(first_column)
        {
            assert!(
                (actual / expected - 1.0).abs() < 1e-4,
                "{name}[{i}, {k}] is {actual:e}, not {expected:e}"
            );
        }
    }
}

/// The plan is near the identity, and its entries fall by a factor of about 3,000 for each coordinate that differs.
#[test]
#[ignore = "needs a GPU or the emulator"]
fn products_and_gradients_resolve_each_entry() {
    let [x, y] =
        [1e-20, -1e-20].map(|scale| build_matrix::<f32>(DIMENSION, |i, k| compute_coordinate(i, k, scale)));
    let compute_cost = |i, j| x.row(i).iter().zip(y.row(j)).map(|(x, y)| f64::from((x - y).powi(2))).sum();
    let (c, c_f64) =
        (build_matrix::<f32>(POINT_COUNT, compute_cost), build_matrix::<f64>(POINT_COUNT, compute_cost));
    let cpu = Sinkhorn::new().eps(0.125).device(Device::cpu());
    let solution = cpu.solve(&Problem::matrix(&c)).unwrap();
    assert_eq!(solution.precision, Dtype::F32);
    let plan = cpu.coupling(&Problem::matrix(&c_f64), &solution).unwrap().plan::<f64>().unwrap();
    let sum_terms = |compute_term: &dyn Fn(usize) -> f64| (0..POINT_COUNT).map(compute_term).sum::<f64>();
    let cuda = cpu.device(open_gpu());

    let operands: [(&str, ComputeValue); _] = [
        ("one large row", |j, k| if j == 3 { 1e20 } else { 1.0 } * draw_factor(j, k)),
        ("one-hot labels", |j, k| (j == 15 * k).into()),
        ("the range of f32", |j, k| if j == 0 { 1e24 } else { 1e-36 } * draw_factor(j, k)),
    ];
    for problem in [Problem::points(&x, &y), Problem::points(&x, &y).cost(Cost::L1), Problem::matrix(&c)] {
        let coupling = cuda.coupling(&problem, &solution).unwrap();
        for (name, compute_value) in operands {
            let v = build_matrix::<f32>(9, compute_value);
            let expected = build_matrix(9, |i, k| sum_terms(&|j| plan.row(i)[j] * compute_value(j, k)));
            assert_relatively_close(name, &coupling.apply(&v).unwrap(), &expected, 0);
            let expected = build_matrix(9, |j, k| sum_terms(&|i| plan.row(i)[j] * compute_value(i, k)));
            assert_relatively_close(name, &coupling.apply_transposed(&v).unwrap(), &expected, 0);
        }
    }

    let coupling = cuda.coupling(&Problem::points(&x, &y), &solution).unwrap();
    let sum_row = |i: usize, k: usize| sum_terms(&|j| plan.row(i)[j] * f64::from(y.row(j)[k]));
    let compute_mass = |i: usize| plan.row(i).iter().sum::<f64>();
    let expected = build_matrix(DIMENSION, |i, k| sum_row(i, k) / compute_mass(i));
    assert_relatively_close("barycentric_map", &coupling.barycentric_map().unwrap(), &expected, 0);
    // The other coordinates cancel.
    let expected =
        build_matrix(DIMENSION, |i, k| 2.0 * (compute_mass(i) * f64::from(x.row(i)[k]) - sum_row(i, k)));
    assert_relatively_close("gradient_x", &coupling.gradient_x().unwrap(), &expected, 9);
}

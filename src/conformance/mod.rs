//! One property suite for every backend: each kernel against the reference, on seeded random problems.

mod conditional;
mod elementwise;
mod gradients;
mod matmul;
mod neighbours;
mod plan;
mod plan_cache;
mod scaling;
mod signs;
mod sinkhorn;
mod spatial_kernels;

use std::sync::Arc;

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::array::{Dtype, MatrixView, Output, Real, View, with_dtype};
use crate::backend::sinkhorn::MAX_TRUNCATION_DIMENSION;
use crate::backend::{Backend, Context};
use crate::cpu::{Cpu, Isa};
use crate::geometry::{Cost, Geometry, spatial_order};
use crate::runtime::Device;

const CONTEXT: Context<'static> = Context { observer: None, parallel: true, pool: None, deferred: false };

pub(crate) fn build_proptest_config() -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() }
}

/// The device that `WASSERKERN_TEST_DEVICE` names. If it is unset, each constructor on every instruction set.
fn select_backends(constructors: &[fn(Isa) -> Cpu]) -> Vec<Arc<dyn Backend>> {
    if let Ok(name) = std::env::var("WASSERKERN_TEST_DEVICE") {
        return vec![name.parse::<Device>().unwrap().0];
    }
    Isa::available()
        .flat_map(|isa| constructors.iter().map(move |constructor| Arc::new(constructor(isa)) as _))
        .collect()
}

fn list_backends() -> impl Iterator<Item = Arc<dyn Backend>> {
    select_backends(&[Cpu::new]).into_iter()
}

/// The backends with and without their caches of the cost and the kernel.
fn list_sinkhorn_backends() -> impl Iterator<Item = Arc<dyn Backend>> {
    select_backends(&[Cpu::new, Cpu::without_storage]).into_iter()
}

/// Fails unless the L1 distance is at most `bound`. NaN fails.
#[track_caller]
fn assert_l1_distance(name: &str, actual: &[f64], expected: &[f64], bound: f64) {
    assert_eq!(actual.len(), expected.len());
    let distance: f64 = actual.iter().zip(expected).map(|(actual, expected)| (actual - expected).abs()).sum();
    assert!(distance <= bound, "{name}: L1 distance {distance:e} from the reference exceeds {bound:e}");
}

/// Fails unless each entry is within its bound. NaN fails.
#[track_caller]
fn assert_entries_close(name: &str, actual: &[f64], expected: &[f64], bound: impl Fn(usize) -> f64) {
    assert_eq!(actual.len(), expected.len());
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        let bound = bound(index);
        assert!(
            actual == expected || (actual - expected).abs() <= bound,
            "{name}[{index}] is {actual:e}, not {expected:e} ± {bound:e}"
        );
    }
}

/// Runs `kernel` on an output that starts as `values`, and returns the output's final contents.
fn capture_output(values: &[f64], dtype: Dtype, kernel: impl FnOnce(Output<'_>)) -> Vec<f64> {
    with_dtype!(dtype, T => {
        // Guard elements on both sides detect out-of-bounds writes.
        let mut buffer: Vec<T> = [7.0].iter().chain(values).chain(&[7.0; 16]).map(|&value| T::from_f64(value)).collect();
        kernel((&mut buffer[1..=values.len()]).into());
        assert!(buffer[0] == 7.0 && buffer[1 + values.len()..] == [7.0; 16]);
        buffer[1..=values.len()].iter().map(|value| value.to_f64()).collect()
    })
}

fn to_vec(view: View<'_>) -> Vec<f64> {
    view.to_matrix().unwrap().into_vec()
}

#[derive(Debug, Clone, Copy)]
enum Layout {
    RowMajor,
    Padded,
    ColumnMajor,
    /// Neither rows nor columns are contiguous.
    Strided,
}

fn generate_layouts() -> impl Strategy<Value = Layout> {
    select(vec![Layout::RowMajor, Layout::Padded, Layout::ColumnMajor, Layout::Strided])
}

fn generate_dtypes() -> impl Strategy<Value = Dtype> {
    select(vec![Dtype::F32, Dtype::F64])
}

/// A random matrix with entries in `[0, 1)`, padded with NaN to detect out-of-bounds reads.
struct TestMatrix {
    data_f32: Vec<f32>,
    data_f64: Vec<f64>,
    shape: [usize; 2],
    strides: [usize; 2],
}

impl TestMatrix {
    fn new(rng: &mut StdRng, shape: [usize; 2], layout: Layout) -> Self {
        Self::from_fn(shape, layout, || rng.random())
    }

    /// Entries in `[-1, 1)` that are exact in f32.
    fn new_signed(rng: &mut StdRng, shape: [usize; 2], layout: Layout) -> Self {
        Self::from_fn(shape, layout, || rng.random_range(-1.0..1.0f32).into())
    }

    fn from_fn(
        shape @ [rows, cols]: [usize; 2],
        layout: Layout,
        mut draw_entry: impl FnMut() -> f64,
    ) -> Self {
        let strides = match layout {
            Layout::RowMajor => [cols, 1],
            Layout::Padded => [cols + 3, 1],
            Layout::ColumnMajor => [1, rows + 1],
            Layout::Strided => [2 * cols + 1, 2],
        };
        let mut data_f64 = vec![f64::NAN; (rows + 1) * (2 * cols + 3)];
        for index in 0..rows * cols {
            data_f64[index / cols * strides[0] + index % cols * strides[1]] = draw_entry();
        }
        Self { data_f32: data_f64.iter().map(|&entry| entry as f32).collect(), data_f64, shape, strides }
    }

    /// The rows in spatial order, every fifth a duplicate of the previous one, mapped by `transform(row, column, value)`.
    fn to_spatial_order(&self, layout: Layout, transform: impl Fn(usize, usize, f64) -> f64) -> Self {
        let (view, cols) = (self.view(Dtype::F64), self.shape[1]);
        let order = spatial_order::compute_order(view, 4, None).unwrap();
        let rows = (0..order.len()).map(|i| (i, order[i - usize::from(i % 5 == 4)]));
        let mut entries = rows.flat_map(|(i, row)| (0..cols).map(move |k| (i, k, view.get(row, k))));
        Self::from_fn(self.shape, layout, || entries.next().map(|(i, k, x)| transform(i, k, x)).unwrap())
    }

    fn view(&self, dtype: Dtype) -> View<'_> {
        let ([rows, cols], [row_stride, col_stride]) = (self.shape, self.strides);
        match dtype {
            Dtype::F32 => {
                MatrixView::strided(&self.data_f32, rows, cols, row_stride, col_stride).unwrap().into()
            }
            Dtype::F64 => {
                MatrixView::strided(&self.data_f64, rows, cols, row_stride, col_stride).unwrap().into()
            }
        }
    }
}

#[derive(Debug, Clone, Copy)]
struct ProblemShape {
    seed: u64,
    n: usize,
    m: usize,
    d: usize,
    /// `None` for a given matrix.
    cost: Option<Cost>,
    dtype: Dtype,
    layout: Layout,
    /// `eps` divided by the scale of the costs.
    relative_eps: f64,
    /// Whether the points are in spatial order, which enables truncation.
    is_ordered: bool,
}

fn generate_unordered_shapes() -> impl Strategy<Value = ProblemShape> {
    let sizes = (1..70usize, prop_oneof![1..20usize, 20..280usize], select(vec![1, 2, 3, 4, 7, 16, 33, 70]));
    let cost = select(Cost::ALL.map(Some).into_iter().chain([None]).collect::<Vec<_>>());
    (any::<u64>(), sizes, cost, generate_dtypes(), generate_layouts(), -7.0..0.0f64).prop_map(
        |(seed, (n, m, d), cost, dtype, layout, log_eps)| ProblemShape {
            seed,
            n,
            m,
            d,
            cost,
            dtype,
            layout,
            relative_eps: log_eps.exp(),
            is_ordered: false,
        },
    )
}

/// Low-dimensional point clouds, with several row clusters and column tiles.
fn generate_ordered_shapes() -> impl Strategy<Value = ProblemShape> {
    (
        generate_unordered_shapes(),
        1..200usize,
        1..300usize,
        1..=MAX_TRUNCATION_DIMENSION,
        select(Cost::ALL.to_vec()),
    )
        .prop_map(|(shape, n, m, d, cost)| ProblemShape {
            n,
            m,
            d,
            cost: Some(cost),
            relative_eps: shape.relative_eps.min(0.02),
            is_ordered: true,
            ..shape
        })
}

fn generate_shapes() -> impl Strategy<Value = ProblemShape> {
    prop_oneof![2 => generate_unordered_shapes(), 1 => generate_ordered_shapes()]
}

/// A problem with a random potential `g`.
struct TestProblem {
    shape: ProblemShape,
    matrices: [TestMatrix; 2],
    a: Vec<f64>,
    b: Vec<f64>,
    g: Vec<f64>,
    eps: f64,
    rng: StdRng,
}

impl TestProblem {
    fn new(shape: ProblemShape) -> Self {
        let ProblemShape { seed, n, m, d, cost, layout, .. } = shape;
        let mut rng = StdRng::seed_from_u64(seed);
        let sizes = if cost.is_some() { [[n, d], [m, d]] } else { [[n, m], [0, 0]] };
        let mut matrices = sizes.map(|size| TestMatrix::new(&mut rng, size, layout));
        if shape.is_ordered {
            // Tight row clusters have few active columns.
            let move_to_cluster =
                |i: usize, k: usize, x: f64| 0.05 * x + 0.1 * k as f64 + if i < 128 { 0.6 } else { 0.0 };
            matrices = [
                matrices[0].to_spatial_order(layout, move_to_cluster),
                matrices[1].to_spatial_order(layout, |_, _, y| y),
            ];
        }
        let [a, b] = [n, m].map(|len| {
            let draw_weight = |i| if i % 7 == 3 && seed % 2 == 0 { 0.0 } else { 0.01 + rng.random::<f64>() };
            let weights: Vec<f64> = (0..len).map(draw_weight).collect();
            let total: f64 = weights.iter().sum();
            weights.into_iter().map(|weight| weight / total).collect::<Vec<_>>()
        });
        let scale = if matches!(cost, Some(Cost::SqEuclidean | Cost::L1)) { (d as f64).sqrt() } else { 1.0 };
        let g = (0..m).map(|_| 0.2 * scale * rng.random::<f64>() - 3.0).collect();
        Self { shape, matrices, a, b, g, eps: scale * shape.relative_eps, rng }
    }

    fn to_geometry(&self) -> Geometry<'_> {
        let [x, y] = self.matrices.each_ref().map(|matrix| matrix.view(self.shape.dtype));
        self.shape.cost.map_or(Geometry::Matrix(x), |cost| Geometry::Points { x, y, cost })
    }

    /// The relative error allowed in a plan's entries: a few ulps of a cost, divided by `eps`.
    fn compute_rounding_bound(&self, dtype: Dtype) -> f64 {
        // In f64 the reference's own rounding error is comparable.
        let ulp_count = if dtype == Dtype::F32 { 4.0 } else { 32.0 };
        ulp_count * dtype.epsilon() * (8.0 + (1.0 + self.shape.d as f64).sqrt() / self.shape.relative_eps)
    }
}

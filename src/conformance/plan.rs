//! Every reduction of a plan.

use proptest::prelude::*;
use rand::RngExt;

use super::{
    CONTEXT, Layout, ProblemShape, TestMatrix, TestProblem, assert_l1_distance, build_proptest_config,
    generate_shapes, generate_unordered_shapes, list_sinkhorn_backends,
};
use crate::array::{Dtype, MatrixView};
use crate::backend::Backend;
use crate::backend::sinkhorn::{ImplicitPlan, LoadedPlan, PlanReduction};
use crate::geometry::{Cost, Geometry};
use crate::reference::Reference;
use crate::runtime::{Device, Runtime};
use crate::transport::truncation::TruncatedPlan;

/// Runs a reduction on one backend, and returns the softmins.
type RunReduction<'r> = &'r dyn Fn(&ImplicitPlan<'_>, PlanReduction<'_>) -> Vec<f64>;

fn reduce_once(backend: &dyn Backend, plan: &ImplicitPlan<'_>, reduction: PlanReduction<'_>) -> Vec<f64> {
    backend.load_plan(*plan, CONTEXT).reduce(reduction).unwrap()
}

/// Runs `reduce` on every backend, and compares its outputs and the softmins with the reference's. A relative
/// error of `delta` in one row's probabilities may change the outputs by `scale · delta` in L1 norm.
fn assert_reduction_matches(
    instance: &TestProblem,
    len: usize,
    scale: f64,
    reduce: impl Fn(RunReduction<'_>, &ImplicitPlan<'_>, &mut [f64]) -> Vec<f64>,
) {
    let (geometry, TestProblem { a, b, g, eps, shape, .. }) = (instance.to_geometry(), instance);
    let plan = ImplicitPlan { geometry, a, b, f: a, g, eps: *eps, precision: shape.dtype, is_ordered: false };
    // With the softmins as `f`, the plan's row sums equal `a`.
    let f = reduce_once(&Reference, &plan, PlanReduction::Softmins);
    let plan = ImplicitPlan { f: &f, ..plan };
    let mut expected = vec![0.0; len];
    reduce(&|plan, reduction| reduce_once(&Reference, plan, reduction), &plan, &mut expected);
    for backend in list_sinkhorn_backends() {
        let (mut actual, bound) =
            (vec![0.0; len], shape.n as f64 * instance.compute_rounding_bound(shape.dtype));
        let run_reduction: RunReduction<'_> = &|plan, reduction| match reduction {
            PlanReduction::Entries(_) => reduce_once(&*backend, plan, reduction),
            _ if shape.is_ordered => {
                let (clouds, runtime) =
                    (geometry.as_point_clouds().unwrap(), &Runtime::new(Device(backend.clone())));
                TruncatedPlan { plan: *plan, clouds, runtime }.reduce(reduction).unwrap()
            }
            _ => reduce_once(&*backend, plan, reduction),
        };
        assert_l1_distance("the softmins", &reduce(run_reduction, &plan, &mut actual), &f, eps * bound);
        assert_l1_distance("the reduction", &actual, &expected, scale * bound);
    }
}

fn assert_entries_match(shape: ProblemShape) {
    let (instance, len) = (TestProblem::new(shape), shape.n * shape.m);
    assert_reduction_matches(&instance, len, 1.0 / shape.n as f64, |run_reduction, plan, out| {
        let mut entries_f32 = vec![0.0f32; len];
        run_reduction(plan, PlanReduction::Entries(entries_f32.as_mut_slice().into()));
        let softmins = run_reduction(plan, PlanReduction::Entries((&mut *out).into()));
        assert!(entries_f32.iter().zip(&*out).all(|(&single, &double)| single == double as f32));
        softmins
    });
}

fn assert_means_match(shape: ProblemShape, k: usize) {
    let mut instance = TestProblem::new(shape);
    let values = TestMatrix::new(&mut instance.rng, [shape.m, k], shape.layout);
    assert_reduction_matches(&instance, shape.n * k, k as f64, |run_reduction, plan, out| {
        run_reduction(plan, PlanReduction::Mean { values: values.view(shape.dtype), range_bits: 0.0, out })
    });
}

fn assert_gradients_match(shape: ProblemShape) {
    let instance = TestProblem::new(shape);
    let Geometry::Points { x, cost, .. } = instance.to_geometry() else { unreachable!() };
    // The cosine cost's gradient grows as a point nears the origin.
    let compute_norm = |i| (0..shape.d).map(|k| x.get(i, k)).fold(0.0, f64::hypot);
    let max_derivative =
        if cost == Cost::Cosine { 1.0 / (0..shape.n).map(compute_norm).fold(1.0, f64::min) } else { 2.0 };
    assert_reduction_matches(
        &instance,
        shape.n * shape.d,
        max_derivative * shape.d as f64,
        |run_reduction, plan, out| run_reduction(plan, PlanReduction::Gradient(out.into())),
    );
}

fn build_shape((n, m, d): (usize, usize, usize), cost: Option<Cost>, dtype: Dtype) -> ProblemShape {
    ProblemShape {
        seed: 2,
        n,
        m,
        d,
        cost,
        dtype,
        layout: Layout::RowMajor,
        relative_eps: 0.01,
        is_ordered: false,
    }
}

/// On a GPU, these shapes have several row blocks and column splits, and a team of several blocks.
#[test]
fn reductions_with_column_splits_match_reference() {
    for (d, cost, dtype) in [
        (9, Cost::SqEuclidean, Dtype::F32),
        (9, Cost::Cosine, Dtype::F64),
        (3, Cost::SqEuclidean, Dtype::F32),
        (3, Cost::Euclidean, Dtype::F32),
    ] {
        let shape = build_shape((260, 530, d), Some(cost), dtype);
        assert_gradients_match(shape);
        assert_means_match(shape, 12 - d);
    }
    let truncated = build_shape((260, 530, 2), Some(Cost::L1), Dtype::F32);
    assert_gradients_match(ProblemShape { is_ordered: true, relative_eps: 0.002, ..truncated });
}

/// On a CPU, these shapes have several blocks of rows and of columns, and lists that are long, short or replaced by a
/// matrix product.
#[test]
fn wide_gradients_match_reference() {
    for (shape, cost, relative_eps) in [
        ((3, 1100, 35), Cost::Euclidean, 0.5),
        ((3, 1100, 35), Cost::SqEuclidean, 0.005),
        ((3, 1100, 35), Cost::SqEuclidean, 0.5),
        ((100, 20, 35), Cost::L1, 0.02),
    ] {
        assert_gradients_match(ProblemShape { relative_eps, ..build_shape(shape, Some(cost), Dtype::F32) });
    }
}

/// In f64, this plan exceeds the buffer through which a GPU with two SMs copies it to the host.
#[test]
fn plan_copied_in_chunks_matches_reference() {
    assert_entries_match(build_shape((700, 764, 1), None, Dtype::F32));
}

#[test]
fn mean_resolves_each_column_at_its_own_scale() {
    let shape = build_shape((20, 40, 9), Some(Cost::SqEuclidean), Dtype::F32);
    let mut instance = TestProblem::new(shape);
    let scales = [1e-20, 1e-9, 1.0, 1e5, 1e20, 1e-3];
    // A point without weight must not set a column's scale.
    let draw_value = |index: usize| {
        let magnitude =
            if instance.b[index / scales.len()] == 0.0 { 1e24 } else { scales[index % scales.len()] };
        magnitude * instance.rng.random::<f64>()
    };
    let values: Vec<f64> = (0..shape.m * scales.len()).map(draw_value).collect();
    let values = MatrixView::new(&values, shape.m, scales.len()).unwrap().into();
    assert_reduction_matches(
        &instance,
        shape.n * scales.len(),
        scales.len() as f64,
        |run_reduction, plan, out| {
            let softmins = run_reduction(plan, PlanReduction::Mean { values, range_bits: 0.0, out });
            out.iter_mut().zip(scales.iter().cycle()).for_each(|(mean, scale)| *mean /= scale);
            softmins
        },
    );
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 128, ..build_proptest_config() })]

    #[test]
    fn softmins_match_reference(shape in generate_shapes()) {
        assert_reduction_matches(&TestProblem::new(shape), 0, 0.0, |run_reduction, plan, _| run_reduction(plan, PlanReduction::Softmins));
    }

    #[test]
    fn plan_entries_match_reference(shape in generate_unordered_shapes()) {
        assert_entries_match(shape);
    }

    #[test]
    fn repeated_reductions_of_a_loaded_plan_match_single_ones(shape in generate_unordered_shapes()) {
        let mut instance = TestProblem::new(shape);
        let matrix = TestMatrix::new(&mut instance.rng, [shape.m, 2], shape.layout);
        let (geometry, TestProblem { a, b, g, eps, .. }) = (instance.to_geometry(), &instance);
        let plan = ImplicitPlan { geometry, a, b, f: a, g, eps: *eps, precision: shape.dtype, is_ordered: false };
        let reduce = |loaded: &mut dyn LoadedPlan, is_mean: bool| {
            let (values, mut out) = (matrix.view(shape.dtype), vec![0.0; 2 * shape.n]);
            let reduction = if is_mean { PlanReduction::Mean { values, range_bits: 0.0, out: &mut out } } else { PlanReduction::Softmins };
            (loaded.reduce(reduction).unwrap(), out)
        };
        for backend in list_sinkhorn_backends() {
            let mut loaded = backend.load_plan(plan, CONTEXT);
            for is_mean in [true, true, false, true] {
                let expected = reduce(&mut *backend.load_plan(plan, CONTEXT), is_mean);
                prop_assert_eq!(reduce(&mut *loaded, is_mean), expected);
            }
        }
    }

    #[test]
    fn means_match_reference(shape in generate_shapes(), k in prop_oneof![1..6usize, 30..70usize]) {
        assert_means_match(shape, k);
    }

    #[test]
    fn gradients_match_reference(shape in generate_shapes().prop_filter("a matrix has no positions", |shape| shape.cost.is_some())) {
        assert_gradients_match(shape);
    }

    #[test]
    fn top_k_matches_reference(shape in generate_shapes(), k in 1..40usize) {
        let (instance, k) = (TestProblem::new(shape), k.min(shape.m));
        // Near ties may swap, so each column is compared through its entry in the reference's plan.
        assert_reduction_matches(&instance, 2 * shape.n * k, 3.0 / shape.n as f64, |run_reduction, plan, out| {
            let (mut top_k, mut entries) = (vec![(0, 0.0); shape.n * k], vec![0.0; shape.n * shape.m]);
            reduce_once(&Reference, plan, PlanReduction::Entries(entries.as_mut_slice().into()));
            let softmins = run_reduction(plan, PlanReduction::TopK { k, out: &mut top_k });
            for (index, (out, &(column, mass))) in out.chunks_mut(2).zip(&top_k).enumerate() {
                assert!(column < shape.m && top_k[index / k * k..index].iter().all(|other| other.0 != column));
                out.copy_from_slice(&[mass, entries[index / k * shape.m + column]]);
            }
            softmins
        });
    }
}

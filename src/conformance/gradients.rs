//! The gradients that a device solver computes from records, against the reference's plan reductions.

use proptest::prelude::*;

use super::{
    CONTEXT, ProblemShape, TestProblem, assert_l1_distance, build_proptest_config, capture_output,
    generate_dtypes, generate_shapes, list_backends,
};
use crate::array::{Dtype, MatrixView, View};
use crate::backend::TransportKernels;
use crate::backend::sinkhorn::{
    Accuracy, DeviceProblem, GradientOutputs, ImplicitPlan, LevelHints, MarginalPenalty, PlanReduction,
    SolveStatus, TermSummary,
};
use crate::geometry::{Cost, Geometry, PointClouds};
use crate::reference::Reference;

/// One problem of a batch.
#[derive(Debug, Clone, Copy)]
struct LossCase {
    shape: ProblemShape,
    is_divergence: bool,
    rho: [Option<f64>; 2],
    needs_f64: bool,
    has_failed: bool,
    grad_output: f64,
}

fn generate_cases() -> impl Strategy<Value = LossCase> {
    let rho = prop::sample::select(vec![[None, None], [Some(0.7), Some(0.7)], [None, Some(2.0)]]);
    let flags = (any::<bool>(), prop::bool::weighted(0.25), prop::bool::weighted(0.1));
    (generate_shapes(), rho, flags, -2.0..2.0f64).prop_map(
        |(shape, rho, (is_divergence, needs_f64, has_failed), grad_output)| LossCase {
            shape,
            is_divergence: is_divergence && shape.cost.is_some(),
            rho,
            needs_f64,
            has_failed,
            grad_output,
        },
    )
}

fn reduce_on_reference(plan: ImplicitPlan<'_>, reduction: PlanReduction<'_>) -> Vec<f64> {
    Reference.load_plan(plan, CONTEXT).reduce(reduction).unwrap()
}

/// The gradient of the plan's value in its rows' points, or in its cost matrix.
fn compute_row_gradient(plan: ImplicitPlan<'_>) -> Vec<f64> {
    let ((n, m), clouds) = (plan.geometry.shape(), plan.geometry.as_point_clouds());
    let mut gradient = vec![0.0; n * clouds.map_or(m, |clouds| clouds.x.cols())];
    let Some(clouds) = clouds else {
        reduce_on_reference(plan, PlanReduction::Entries(gradient.as_mut_slice().into()));
        return gradient;
    };
    let softmins = reduce_on_reference(plan, PlanReduction::Gradient(gradient.as_mut_slice().into()));
    for (i, row) in gradient.chunks_exact_mut(clouds.x.cols()).enumerate() {
        row.iter_mut().for_each(|entry| *entry *= plan.compute_row_mass(i, softmins[i]));
    }
    gradient
}

/// A problem with unnormalised weights, a record whose plans have the row sums `a`, and its gradients in x, y, a and b.
struct TestLoss {
    case: LossCase,
    instance: TestProblem,
    record: Vec<f64>,
    expected: [Vec<f64>; 4],
}

impl TestLoss {
    fn new(case: LossCase) -> Self {
        let mut instance = TestProblem::new(case.shape);
        let totals = [1.5, if case.rho == [None, None] { 1.5 } else { 0.6 }];
        instance.a.iter_mut().for_each(|weight| *weight *= totals[0]);
        instance.b.iter_mut().for_each(|weight| *weight *= totals[1]);
        let mut loss = Self { case, instance, record: Vec::new(), expected: Default::default() };
        let (layout, TestProblem { a, b, g, eps, .. }) =
            (loss.to_problem().get_record_layout(), &loss.instance);
        let (geometry, weights, eps) = (loss.instance.to_geometry(), [a, b], *eps);
        let mut record = vec![0.0; layout.count_elements()];
        record[0] =
            f64::from(if case.has_failed { SolveStatus::Stalled } else { SolveStatus::Completed } as u8);
        let lens = [a.len(), b.len()];
        let [x_len, y_len] = if case.shape.cost.is_some() {
            lens.map(|len| len * case.shape.d)
        } else {
            [lens[0] * lens[1], 0]
        };
        let mut expected = [x_len, y_len, lens[0], lens[1]].map(|len| vec![0.0; len]);
        let terms = [([0, 1], 1.0), ([0, 0], -0.5), ([1, 1], -0.5)];
        for (term, &(inputs, coefficient)) in terms[..layout.count_terms()].iter().enumerate() {
            let geometry = geometry.as_point_clouds().map_or(geometry, |PointClouds { x, y, cost }| {
                PointClouds { x: [x, y][inputs[0]], y: [x, y][inputs[1]], cost }.into()
            });
            let [a, b] = inputs.map(|input| &weights[input][..]);
            let g: Vec<f64> = g.iter().cycle().take(b.len()).map(|g| g + 3.0).collect();
            let plan =
                ImplicitPlan { geometry, a, b, f: a, g: &g, eps, precision: Dtype::F64, is_ordered: false };
            let f = reduce_on_reference(plan, PlanReduction::Softmins);
            let plan = ImplicitPlan { f: &f, ..plan };
            let needs_f64 = f64::from(case.needs_f64 && term + 1 == layout.count_terms());
            let summary = TermSummary { eps, needs_f64, ..TermSummary::default() };
            record[layout.get_summary_range(term)].copy_from_slice(bytemuck::cast_slice(&[summary]));
            for (side, input) in inputs.into_iter().enumerate() {
                let sides = [plan, plan.transposed()];
                record[layout.get_potential_ranges(term)[side].clone()].copy_from_slice(sides[side].f);
                // Equal penalties promise a symmetric plan, so the solver may use either side for both.
                let is_symmetric = term > 0 && case.rho[0] == case.rho[1];
                if !expected[input].is_empty() {
                    let gradient = compute_row_gradient(sides[if is_symmetric { input } else { side }]);
                    expected[input]
                        .iter_mut()
                        .zip(gradient)
                        .for_each(|(sum, entry)| *sum += coefficient * entry);
                }
                for (sum, &f) in expected[2 + input].iter_mut().zip(sides[side].f) {
                    let penalty_term = case.rho[side].map_or(f, |rho| (rho + eps) * (1.0 - (-f / rho).exp()));
                    *sum += coefficient * (penalty_term + eps * (totals[inputs[1 - side]] - 1.0));
                }
            }
        }
        for input in (0..2).filter(|_| case.is_divergence) {
            expected[2 + input].iter_mut().for_each(|sum| *sum += eps * (totals[input] - totals[1 - input]));
        }
        expected.iter_mut().flatten().for_each(|entry| *entry *= case.grad_output);
        (loss.record, loss.expected) = (record, expected);
        loss
    }

    fn to_problem(&self) -> DeviceProblem<'_> {
        DeviceProblem {
            geometry: self.instance.to_geometry(),
            weights: [&self.instance.a, &self.instance.b]
                .map(|weights| Some(View::from(MatrixView::column(weights)).into())),
            penalties: self.case.rho.map(MarginalPenalty::from_rho),
            warm_start: None,
            is_divergence: self.case.is_divergence,
            eps: None,
            row_counts: None,
            level: LevelHints { is_ordered: self.case.shape.is_ordered, ..LevelHints::default() },
            accuracy: Accuracy::default(),
        }
    }

    /// The L1 error allowed in output `index`.
    fn compute_error_bound(&self, index: usize, output_dtype: Dtype) -> f64 {
        let magnitude: f64 = self.expected[index].iter().map(|entry| entry.abs() + 1e-2).sum();
        let rounding = 4.0 * output_dtype.epsilon() * magnitude;
        let shape = self.case.shape;
        let derivative_norm = match self.instance.to_geometry() {
            _ if index >= 2 => return rounding + 1e-13 * magnitude,
            Geometry::Matrix(_) => 1.0,
            // The cosine cost's gradient grows as a point nears the origin.
            Geometry::Points { x, y, cost: Cost::Cosine } => {
                let points = [x, y][index];
                let compute_norm = |i| (0..shape.d).map(|k| points.get(i, k)).fold(0.0, f64::hypot);
                shape.d as f64 / (0..points.rows()).map(compute_norm).fold(1.0, f64::min)
            }
            Geometry::Points { .. } => 2.0 * shape.d as f64,
        };
        // The plans have a mass of at most 3 in all.
        let plan_error = 3.0
            * self.instance.compute_rounding_bound(if self.case.needs_f64 {
                Dtype::F64
            } else {
                shape.dtype
            });
        rounding + self.case.grad_output.abs() * derivative_norm * plan_error
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: build_proptest_config().cases.min(48), ..build_proptest_config() })]

    #[test]
    fn batched_gradients_match_reference(
        cases in prop::collection::vec(generate_cases(), 1..4),
        is_requested in prop::array::uniform4(prop::bool::weighted(0.75)),
        dtype in generate_dtypes(),
    ) {
        for backend in list_backends() {
            let Some(solver) = backend.get_device_solver() else { continue };
            let losses: Vec<_> = cases.iter().copied().map(TestLoss::new).collect();
            let problems: Vec<_> = losses.iter().map(TestLoss::to_problem).collect();
            let records: Vec<f64> = losses.iter().flat_map(|loss| &loss.record).copied().collect();
            let grad_output: Vec<f64> = cases.iter().map(|case| case.grad_output).collect();
            let lens: [usize; 4] = std::array::from_fn(|index| losses.iter().map(|loss| loss.expected[index].len()).sum());
            let actual = capture_output(&vec![7.0; lens.iter().sum()], dtype, |mut out| {
                let [x, y, a, b] = std::array::from_fn(|index| Some(out.split_off_front(lens[index])).filter(|_| is_requested[index]));
                let [records, grad_output] = [&records, &grad_output].map(|values| MatrixView::column(values).into());
                let outputs = GradientOutputs { geometry: [x, y], weights: [a, b] };
                solver.compute_gradients(&problems, records, Some(grad_output), outputs, CONTEXT).unwrap();
            });
            let mut remaining = &actual[..];
            for (index, name) in ["x", "y", "a", "b"].into_iter().enumerate() {
                for loss in &losses {
                    let actual = remaining.split_off(..loss.expected[index].len()).unwrap();
                    match (is_requested[index], loss.case.has_failed) {
                        (false, _) => prop_assert!(actual.iter().all(|&entry| entry == 7.0)),
                        (true, true) => prop_assert!(actual.iter().all(|entry| entry.is_nan())),
                        (true, false) => assert_l1_distance(name, actual, &loss.expected[index], loss.compute_error_bound(index, dtype)),
                    }
                }
            }
        }
    }
}

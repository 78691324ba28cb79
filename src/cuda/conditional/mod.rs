//! Launches the conditional softmax, and mirrors `kernels/ops/conditional_softmax.cuh`.

mod dense;
mod grouping;
mod labels;
mod lists;

pub(super) use dense::{LAYOUTS as DENSE_LAYOUTS, TILE_LAYOUTS};
pub(super) use labels::LAYOUTS as LABEL_LAYOUTS;
pub(super) use lists::LAYOUTS as LIST_LAYOUTS;

use super::driver::{DevicePtr, LaunchContext};
use super::elementwise;
use super::matrix::{Matrix, OutputBuffer, PairwiseOp};
use super::mirror::TypeLayout;
use super::points::{ZeroVectors, normalise_points, normalise_points_backward};
use crate::array::{Dtype, MatrixView, View};
use crate::backend::{
    Conditional, ConditionalPass, CoordinateSum, CostTransform, Map, PairCost, Prior, Support,
};
use crate::error::Result;

pub(super) const LAYOUTS: &[TypeLayout] = &[
    enum_layout!(PointSetIndex, PointSetIndex { PriorPoints, PlanPoints, CurrentPoints }),
    PriorKind::LAYOUT,
    OutputKind::LAYOUT,
    SoftmaxParams::LAYOUT,
];

#[expect(clippy::enum_variant_names, reason = "the variants mirror unscoped enumerators")]
enum PointSetIndex {
    PriorPoints,
    PlanPoints,
    CurrentPoints,
}

mirror_enum! {
    enum PriorKind { Uniform, Targets, Pairs, Edges, StudentT }
}

mirror_enum! {
    enum OutputKind { Values, Plan, Gradients }
}

mirror_struct! {
    struct SoftmaxParams {
        lambda: f64,
        within: usize,
        normalise: usize,
        is_frozen: usize,
        prior_kind: PriorKind,
        output_kind: OutputKind,
        prior: Matrix,
        weights: Matrix,
        out: OutputBuffer,
        error_flags: DevicePtr,
    }
}

/// A pair of point clouds, and the cost between them.
#[derive(Clone, Copy)]
struct CostInputs {
    /// Normalised, for the cosine cost.
    points: [Matrix; 2],
    target_costs: Option<Matrix>,
    pairwise_op: PairwiseOp,
    /// The cost is `sum^power`, or `ln(1 + sum)` if this is 0.
    power: f64,
}

impl CostInputs {
    fn new(
        ctx: &mut LaunchContext<'_>,
        (x, y, target_costs): (Matrix, Matrix, Option<Matrix>),
        cost: PairCost,
    ) -> Result<Self> {
        let (sum_kind, transform) = cost.decompose();
        let points = if sum_kind == CoordinateSum::NormalisedSquares {
            [normalise_points(ctx, x, ZeroVectors::None)?, normalise_points(ctx, y, ZeroVectors::None)?]
        } else {
            [x, y]
        };
        let pairwise_op = if sum_kind == CoordinateSum::AbsoluteDifferences {
            PairwiseOp::L1
        } else {
            PairwiseOp::SquaredL2
        };
        let power = if let CostTransform::Power(power) = transform { power } else { 0.0 };
        Ok(Self { points, target_costs, pairwise_op, power })
    }
}

/// One pass, with its inputs and outputs in device memory.
struct DevicePass {
    dtype: Dtype,
    /// `(n, m, d)`.
    shape: (usize, usize, usize),
    params: SoftmaxParams,
    /// Indexed by [`PointSetIndex`].
    sets: [Option<CostInputs>; 3],
    /// The outputs for the gradients in `x`, `y` and the target costs. An absent one is the default.
    gradients: [Matrix; 3],
}

/// Sets the error flag if `matrix` has NaN or infinity, by a sum of `0 · x`.
fn check_finite(ctx: &mut LaunchContext<'_>, matrix: Matrix) -> Result<()> {
    if matrix.rows == 0 {
        return Ok(());
    }
    let zero = ctx.allocate_matrix((1, 1), Dtype::F64)?;
    let map = Map { scale: 0.0, out_shape: (1, 1), ..Map::copy(matrix.view(), matrix.shape()) };
    elementwise::launch_map(ctx, &map, zero)
}

pub(super) fn launch_conditional_softmax<'a>(
    ctx: &mut LaunchContext<'a>,
    problem: &Conditional<View<'_>, &[u32]>,
    pass: ConditionalPass<'a>,
) -> Result<()> {
    ctx.poll_observer()?;
    let (dtype, has_lists) = (problem.dtype(), matches!(problem.support, Support::Lists { .. }));
    let has_host_pair_prior = matches!(problem.prior, Prior::Pairs(q) if !q.is_on_device());
    // A host input is checked in full, even where the support leaves it unread. The dense kernels read all but a prior
    // of pairs.
    let stage_input = |view: View<'_>| {
        let matrix = ctx.stage_matrix(view)?;
        if has_lists && !view.is_on_device() { check_finite(ctx, matrix) } else { Ok(()) }.map(|()| matrix)
    };
    let problem = problem.try_convert(stage_input, Ok)?;
    let Conditional { x, y, cost, .. } = problem;

    let mut sets = [None; 3];
    let current = (x, y, problem.target_costs);
    sets[PointSetIndex::PlanPoints as usize] =
        Some(CostInputs::new(ctx, problem.frozen.unwrap_or(current), cost)?);
    if problem.frozen.is_some() {
        sets[PointSetIndex::CurrentPoints as usize] = Some(CostInputs::new(ctx, current, cost)?);
    }
    let (prior_kind, prior) = match problem.prior {
        Prior::Uniform => (PriorKind::Uniform, Matrix::default()),
        Prior::Targets(q) => (PriorKind::Targets, q),
        Prior::Pairs(q) => (PriorKind::Pairs, q),
        Prior::Edges(q) => (PriorKind::Edges, q),
        Prior::StudentT { x, y, cost } => {
            sets[PointSetIndex::PriorPoints as usize] = Some(CostInputs::new(ctx, (x, y, None), cost)?);
            (PriorKind::StudentT, Matrix::default())
        }
    };
    if has_host_pair_prior && !has_lists {
        check_finite(ctx, prior)?;
    }
    let mut params = SoftmaxParams {
        lambda: problem.lambda,
        within: problem.within.into(),
        normalise: problem.normalise.into(),
        is_frozen: problem.frozen.is_some().into(),
        prior_kind,
        prior,
        error_flags: ctx.get_error_flags(),
        ..SoftmaxParams::default()
    };

    // For the cosine cost: each side's points, the gradient in their normalised copy, and the output.
    let (mut gradients, mut normalised_gradients) = ([Matrix::default(); 3], Vec::new());
    match pass {
        ConditionalPass::Values(values) => params.out = ctx.bind_output(values, false)?.to_output_buffer(),
        ConditionalPass::Plan(plan) => {
            (params.output_kind, params.out) =
                (OutputKind::Plan, ctx.bind_output(plan, false)?.to_output_buffer());
        }
        ConditionalPass::Gradients { weights, x: x_output, y: y_output, target_costs } => {
            (params.output_kind, params.weights) = (OutputKind::Gradients, ctx.stage_matrix(weights)?);
            for (gradient, (points, output)) in gradients.iter_mut().zip([(x, x_output), (y, y_output)]) {
                *gradient = ctx.bind_output(output, false)?;
                if cost.decompose().0 == CoordinateSum::NormalisedSquares {
                    let output =
                        std::mem::replace(gradient, ctx.allocate_matrix(points.shape(), Dtype::F64)?);
                    normalised_gradients.push((points, *gradient, output));
                }
            }
            gradients[2] = target_costs.map_or(Ok(Matrix::default()), |out| ctx.bind_output(out, false))?;
        }
    }

    let pass = DevicePass { dtype, shape: (x.rows, y.rows, x.cols), params, sets, gradients };
    match problem.support {
        Support::All => dense::launch_pass(ctx, &pass, problem.label_columns)?,
        Support::Labels { x, y } => {
            let [x, y] = [x, y].map(|labels| {
                let labels: Vec<f64> = labels.iter().map(|&label| label.into()).collect();
                ctx.stage_matrix(View::from(MatrixView::column(&labels)))
            });
            dense::launch_pass(ctx, &pass, Some([x?, y?]))?
        }
        Support::Lists { starts, targets } => lists::launch_pass(ctx, &pass, starts, targets)?,
    }
    (normalised_gradients.into_iter())
        .try_for_each(|(points, gradient, output)| normalise_points_backward(ctx, points, gradient, output))
}

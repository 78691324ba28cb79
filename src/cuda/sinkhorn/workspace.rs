//! The mirrors of `kernels/sinkhorn/{problem,record}.cuh`, and the device memory and team of a problem.

use crate::array::{Dtype, Operand};
use crate::backend::sinkhorn::{DeviceProblem, LossSummary, RecordLayout, SolveStatus, TermSummary};
use crate::cuda::cost_tile::{CostKernelKind, CostTiling, pad_to_tile};
use crate::cuda::driver::{BumpAllocator, DevicePtr, LaunchContext};
use crate::cuda::matrix::{Matrix, PairwiseOp};
use crate::cuda::mirror::TypeLayout;
use crate::cuda::points::{PointCloudPair, PointTransform};
use crate::cuda::splits::choose_team_splits;
use crate::error::Result;
use crate::geometry::{Cost, Geometry};

pub(in crate::cuda) const PROBLEM_LAYOUTS: &[TypeLayout] =
    &[ProblemInput::LAYOUT, PassBuffers::LAYOUT, ProblemDescriptor::LAYOUT];
pub(in crate::cuda) const RECORD_LAYOUTS: &[TypeLayout] = &[
    enum_layout!(
        SolveStatus,
        SolveStatus { Completed, IterationLimit, Stalled, RoundingLimit, InvalidInput, EpsOutOfRange }
    ),
    struct_layout!(LossSummary { status: f64, last_term: f64, value: f64 }),
    struct_layout!(TermSummary {
        value: f64,
        transport_cost: f64,
        marginal_error: f64,
        eps: f64,
        iterations: f64,
        needs_f64: f64,
        min_divergence: f64
    }),
    Record::LAYOUT,
];

/// The work of a pass, in pairs at a low dimension, up to which one block is as fast as a team with its barriers.
const MAX_SINGLE_BLOCK_WORK: usize = 160_000;
/// The work of a pass for each block of a larger team.
const WORK_PER_BLOCK: usize = 24_000;

mirror_struct! {
    pub(super) struct ProblemInput {
        pub operand: Matrix,
        weights: Matrix,
        host_total: f64,
        rho: f64,
        normalised_weights: DevicePtr,
        log2_weights: DevicePtr,
        num_splits: [usize; 2],
        pub stored_tiles: DevicePtr,
    }
}

mirror_struct! {
    pub(super) struct PassBuffers { pub bias: DevicePtr, pub terms: DevicePtr, partials: DevicePtr, log_sums: DevicePtr }
}

mirror_struct! {
    pub(super) struct ProblemDescriptor {
        pub inputs: [ProblemInput; 2],
        pub clouds: PointCloudPair,
        pub buffers: [PassBuffers; 2],
        pub pairwise_op: PairwiseOp,
        is_cosine: usize,
        is_ordered: usize,
    }
}

mirror_struct! {
    pub(super) struct Record { pub data: DevicePtr, n: usize, m: usize, term_count: usize }
}

impl Record {
    pub fn new(data: DevicePtr, layout: RecordLayout) -> Self {
        Self { data, n: layout.shape.0, m: layout.shape.1, term_count: layout.count_terms() }
    }
}

fn get_pairwise_op(geometry: Geometry<'_>) -> PairwiseOp {
    match geometry.get_cost_function() {
        Some(Cost::SqEuclidean | Cost::Cosine) => PairwiseOp::DotProduct,
        Some(Cost::L1) => PairwiseOp::L1,
        Some(Cost::Euclidean) | None => PairwiseOp::L2,
    }
}

/// The module that computes this geometry's tiles in `dtype`.
pub(super) fn choose_tiling(geometry: Geometry<'_>, dtype: Dtype) -> CostTiling {
    match geometry {
        Geometry::Points { x, .. } => CostTiling::for_points(dtype, get_pairwise_op(geometry), x.cols()),
        Geometry::Matrix(_) => CostTiling { dtype, kind: CostKernelKind::CostMatrix },
    }
}

/// The time of one pair in a pass, relative to that at a low dimension.
pub(super) fn estimate_pair_work(geometry: Geometry<'_>) -> f64 {
    let dimension = geometry.as_point_clouds().map_or(0, |clouds| clouds.x.cols()) as f64;
    match choose_tiling(geometry, Dtype::F32).kind {
        CostKernelKind::TensorCore => 1.0 + dimension / 64.0,
        CostKernelKind::Simt => 0.5 + dimension / 6.0,
        CostKernelKind::CostMatrix => 2.0,
    }
}

/// The blocks of a problem's team, before the GPU's limit. It depends on nothing but the shape, so neither do the bits
/// of a result. Powers of two let the problems of a ragged batch share launches.
pub(super) fn choose_team_size(geometry: Geometry<'_>) -> usize {
    let (n, m) = geometry.shape();
    let work = (pad_to_tile(n) as f64 * pad_to_tile(m) as f64 * estimate_pair_work(geometry)) as usize;
    let tile_count = (pad_to_tile(n) / 128).saturating_mul(pad_to_tile(m) / 64);
    if work <= MAX_SINGLE_BLOCK_WORK {
        return 1;
    }
    (work / WORK_PER_BLOCK).min(tile_count).clamp(1, 1 << 16).next_power_of_two()
}

/// A problem's inputs in device memory.
#[derive(Clone, Copy)]
pub(super) struct StagedProblem<'p> {
    pub problem: &'p DeviceProblem<'p>,
    pub operands: [Matrix; 2],
    pub weights: [Matrix; 2],
}

impl<'p> StagedProblem<'p> {
    pub fn new(ctx: &mut LaunchContext<'_>, problem: &'p DeviceProblem<'p>) -> Result<Self> {
        Self::with_upload(problem, |operand| ctx.stage_matrix(operand))
    }

    /// `upload` returns an input in device memory.
    pub fn with_upload(
        problem: &'p DeviceProblem<'p>,
        mut upload: impl FnMut(Operand<'p>) -> Result<Matrix>,
    ) -> Result<Self> {
        let operands = match problem.geometry {
            Geometry::Points { x, y, .. } => [upload(x.into())?, upload(y.into())?],
            Geometry::Matrix(c) => upload(c.into()).map(|c| [c, c.transposed()])?,
        };
        let [a, b] = problem.weights.map(|weights| weights.map(&mut upload));
        let weights = [a.transpose()?.unwrap_or_default(), b.transpose()?.unwrap_or_default()];
        Ok(Self { problem, operands, weights })
    }

    /// Allocates what `load.cuh` and the passes need, for every term in either orientation. The splits suit `tiling`
    /// and `team_size`, and the buffers also fit the f64 module with a team of up to that size.
    pub fn allocate_descriptor(
        &self,
        allocator: &mut BumpAllocator,
        (tiling, team_size): (CostTiling, usize),
    ) -> ProblemDescriptor {
        let (problem, lens) = (self.problem, self.operands.map(|operand| operand.rows));
        let (pairwise_op, cost) = (get_pairwise_op(problem.geometry), problem.geometry.get_cost_function());
        let inputs = [0, 1].map(|index| ProblemInput {
            operand: self.operands[index],
            weights: self.weights[index],
            host_total: match problem.weights[index] {
                Some(Operand::Real(weights)) if !weights.is_on_device() => {
                    (0..weights.rows()).map(|i| weights.get(i, 0)).sum()
                }
                _ => 0.0,
            },
            rho: problem.penalties[index].rho(),
            normalised_weights: allocator.allocate_vector(lens[index], Dtype::F64),
            log2_weights: allocator.allocate_vector(lens[index], Dtype::F64),
            num_splits: [0, 1].map(|other| match other != index || problem.is_divergence {
                true => choose_num_splits((lens[index], lens[other]), (tiling, team_size)),
                false => 1,
            }),
            stored_tiles: DevicePtr::default(),
        });
        let mut clouds = PointCloudPair::default();
        if cost.is_some() {
            let points = self.operands.map(|operand| match cost {
                Some(Cost::Cosine) => {
                    let data = allocator.allocate_vector(operand.rows * operand.cols, Dtype::F64);
                    Matrix::new(data, operand.shape(), Dtype::F64)
                }
                _ => operand,
            });
            let is_centred = pairwise_op == PairwiseOp::DotProduct;
            let transform = if is_centred { PointTransform::OwnCentre } else { PointTransform::ScaleOnly };
            let f64_tiling = CostTiling { dtype: Dtype::F64, ..tiling };
            clouds = PointCloudPair::allocate(allocator, points, transform, (f64_tiling, team_size));
            clouds
                .sides
                .iter_mut()
                .zip(inputs)
                .for_each(|(side, input)| side.weights = input.normalised_weights);
        }
        let len = pad_to_tile(lens[0].max(lens[1]));
        let count_partials =
            |input: &ProblemInput| input.operand.rows * input.num_splits[0].max(input.num_splits[1]);
        let partial_count = count_partials(&inputs[0]).max(count_partials(&inputs[1]));
        let buffers = [(); 2].map(|()| {
            let [bias, terms, partials, log_sums] =
                [len, len, 4 * partial_count, len].map(|len| allocator.allocate_vector(len, Dtype::F64));
            PassBuffers { bias, terms, partials, log_sums }
        });
        let (is_cosine, is_ordered) = ((cost == Some(Cost::Cosine)).into(), problem.level.is_ordered.into());
        ProblemDescriptor { inputs, clouds, buffers, pairwise_op, is_cosine, is_ordered }
    }
}

/// The column splits of a pass that leave the busiest block of a team the fewest tiles. A block tile costs about one
/// more tile, to fill the pipeline and to merge its partial.
fn choose_num_splits(
    (row_count, column_count): (usize, usize),
    (tiling, team_size): (CostTiling, usize),
) -> usize {
    let (row_blocks, tile_count) =
        (row_count.div_ceil(CostTiling::BLOCK_M), column_count.div_ceil(tiling.get_block_n()));
    // With 8 splits or more, the tensor cores' rows of concurrent blocks fit in the L2 cache.
    let is_large = tiling.kind == CostKernelKind::TensorCore && row_blocks > 64 && team_size > 64;
    let min_splits = if is_large { 8.min(tile_count) } else { 1 };
    let max_splits =
        (8 * team_size).div_ceil(row_blocks).clamp(min_splits, 256).max(2 * min_splits).min(tile_count);
    choose_team_splits(
        min_splits..=if team_size == 1 { 1 } else { max_splits },
        (row_blocks, tile_count),
        team_size,
    )
}
